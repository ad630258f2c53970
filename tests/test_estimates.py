"""The rule for noisy tables, and the estimates, against true values."""

import dataclasses
import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jfqi
from jfqi import Dataset, estimate
from jfqi._learn.tabular import learn_table
from tests import oracles
from tests.instances import balanced_log, random_mdp

MDP = random_mdp(3, endings=True)
UNIFORM = np.full(MDP.shape, 1 / 3)
BEST = oracles.optimal_q(MDP).argmax(1)


def played(mdp, behaviour, episodes, horizon, seed):
    """Episodes by a plain loop."""
    rng = np.random.default_rng(seed)
    o = mdp.outcomes
    chance = np.ravel(behaviour)[o.pair] * o.probability
    mass = [np.cumsum(chance * (o.pair // mdp.num_actions == state)) for state in range(mdp.num_states)]
    rows = []
    for episode, state in enumerate(rng.choice(mdp.num_states, episodes, p=mdp.start)):
        for _ in range(horizon):
            k = np.searchsorted(mass[state], rng.random())
            rows.append((state, o.pair[k] % mdp.num_actions, o.reward[k], o.next_state[k], o.done[k], episode))
            state = o.next_state[k]
            if o.done[k]:
                break
    return Dataset(*map(np.array, zip(*rows, strict=True)))


def bandit(state, action, reward, **options):
    return Dataset(state, action, reward, state, np.ones(len(state), bool), **options)


def true_value(policy, mdp=MDP, start=None):
    return (mdp.start if start is None else start) @ oracles.policy_values(mdp, policy)


LOG = played(MDP, UNIFORM, 400, 100, 0)


@pytest.mark.parametrize("horizon", [100, 2], ids=["whole", "cut"])
def test_the_intervals_hold_the_true_values_and_are_not_idly_wide(horizon):
    found = [estimate(played(MDP, UNIFORM, 300, horizon, seed), 0.9, BEST) for seed in range(40)]
    truths = {"": true_value(BEST), "behaviour_": true_value(UNIFORM), "gain_": true_value(BEST) - true_value(UNIFORM)}
    for prefix, truth in truths.items():
        lower, upper = (np.array([vars(each)[prefix + end] for each in found]) for end in ("lower", "upper"))
        assert ((lower <= truth) & (truth <= upper)).sum() >= 35
        assert (upper - lower).mean() < 2 * 3.92 * (upper + lower).std() / 2


@pytest.mark.parametrize("textbook", [False, True])
def test_luck_is_not_claimed_where_all_actions_are_alike(textbook):
    runs = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        log = bandit(rng.integers(20, size=1000), rng.integers(5, size=1000), rng.normal(size=1000))
        runs.append(learn_table(log, 1.0, textbook=textbook))
    assert sum(run.estimate.lower < 0 < run.estimate.upper for run in runs) >= 36
    assert sum(run.estimate.verdict == "better" for run in runs) <= 2
    assert abs(np.mean([run.estimate.value for run in runs])) < 0.05
    claimed = np.mean([run.value for run in runs])
    assert claimed > 0.3 if textbook else abs(claimed) < 0.05


@pytest.mark.parametrize(("textbook", "pay", "sink"), [(False, 1, False), (True, -1, False), (True, 1, True)])
def test_pairs_that_happened_not_to_end_do_not_bias_the_estimate(textbook, pay, sink):
    """Every row ends with the chance 0.1, and leads anywhere, so a policy is worth ten times its mean reward."""
    rng = np.random.default_rng(0)
    reward = pay * rng.random((2500, 4))
    state, following = rng.integers(2500, size=(2, 100_000))
    action = rng.integers(4, size=100_000)
    done = rng.random(100_000) < 0.1
    columns = [state, action, reward[state, action], following, done]
    if sink:
        columns[3:] = np.where(done, 2500, following), np.zeros_like(done)
        columns = map(np.append, columns, [[cell] * 50 for cell in (2500, 0, 0, 2500, False)], strict=True)
    found = learn_table(Dataset(*columns), 1.0, textbook=textbook)
    truth = 10 * reward[np.arange(2500), found.action[:2500]].mean()
    assert found.estimate.lower < truth < found.estimate.upper
    assert found.estimate.value == pytest.approx(truth, abs=0.45)


@pytest.mark.parametrize("kind", ["noisy", "ties", "faint"])
def test_a_large_textbook_table_is_that_of_value_iteration(kind):
    rng = np.random.default_rng(0)
    state, action, following = rng.integers([[2000], [3], [2100]], size=(3, 12_000))
    done = rng.random(12_000) < 0.3
    reward = {"noisy": rng.normal(size=12_000), "ties": np.ones(12_000), "faint": 1.0 * (state == 0)}[kind]
    log = Dataset(state, action, reward, following, done)
    found = learn_table(log, 0.5, textbook=True)
    q = np.asarray(jfqi.fqi(jfqi.regressors.Table(), log, 0.5, 100).q)
    acts = found.action >= 0
    np.testing.assert_allclose(found.q[found.visits > 0], q[found.visits > 0], atol=1e-8)
    if kind != "faint":
        assert (found.action == (q >= q.max(1, keepdims=True) - 1e-12).argmax(1))[acts].all()


def test_a_real_gain_is_found_and_shown():
    found = learn_table(LOG, 0.9)
    assert true_value(found.action) > true_value(BEST) - 0.05 * (true_value(BEST) - true_value(UNIFORM))
    assert found.estimate.lower < true_value(found.action) < found.estimate.upper
    assert found.estimate.verdict == "better" and found.status == "converged"
    assert estimate(LOG, 0.9, oracles.optimal_q(MDP).argmin(1)).verdict == "worse"


def test_a_good_behaviour_is_kept_against_a_few_lucky_rows():
    rng = np.random.default_rng(0)
    state = rng.integers(60, size=6000)
    is_habit = rng.random(6000) < 0.94
    action = np.where(is_habit, state, state + rng.integers(1, 4, size=6000)) % 4
    log = bandit(state, action, is_habit + 2 * rng.normal(size=6000))
    assert (learn_table(log, 1.0).action == np.arange(60) % 4).all()
    assert (learn_table(log, 1.0, textbook=True).action == np.arange(60) % 4).mean() < 0.7


def test_an_action_that_is_best_everywhere_is_found_though_no_one_state_shows_it():
    rng = np.random.default_rng(0)
    action = rng.integers(4, size=8000)
    log = bandit(rng.integers(200, size=8000), action, 0.2 * (action == 2) + rng.normal(size=8000))
    assert (learn_table(log, 1.0).action == 2).mean() > 0.6
    assert (learn_table(log, 1.0, textbook=True).action == 2).mean() < 0.55


@pytest.mark.parametrize("length", [60, 3000])
def test_a_reward_at_the_end_of_a_long_corridor_is_found(length):
    state, action = np.indices((length, 2, 10)).reshape(3, -1)[:2]
    is_last = state == length - 1
    reward = np.where(action, is_last, 0.1) + 1e-4 * np.random.default_rng(0).normal(size=len(state))
    found = learn_table(Dataset(state, action, reward, state + ~is_last, is_last | (action == 0)), 1.0)
    assert found.action.all() and found.value[0] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("repeats", [1, 7])
def test_without_noise_it_is_the_textbook(seed, repeats):
    mdp = random_mdp(seed, S=12, branching=1, endings=True, barred=True)
    found = learn_table(balanced_log(mdp, repeats), 0.9)
    q = np.where(mdp.allowed, oracles.optimal_q(mdp), np.nan)
    np.testing.assert_allclose(found.q, q, rtol=1e-9)
    assert (found.action == np.nanargmax(q, 1)).all() and (found.visits == repeats * mdp.allowed).all()


@pytest.mark.parametrize("unit", [1e-200, 3.0, 1e200])
def test_the_units_of_the_reward_change_nothing(unit):
    plain = learn_table(LOG, 0.9)
    scaled = learn_table(dataclasses.replace(LOG, reward=unit * LOG.reward), 0.9)
    assert (scaled.action == plain.action).all()
    np.testing.assert_allclose(scaled.q / unit, plain.q, rtol=1e-6)
    assert scaled.estimate.lower / unit == pytest.approx(plain.estimate.lower)


def test_episodes_are_found_without_their_column_and_among_each_other():
    expected = dataclasses.astuple(estimate(LOG, 0.9, BEST))
    step = np.arange(len(LOG)) - np.searchsorted(LOG.episode, LOG.episode)
    for log in dataclasses.replace(LOG, episode=None), LOG.take(np.argsort(step, kind="stable")):
        assert dataclasses.astuple(estimate(log, 0.9, BEST)) == pytest.approx(expected)


@pytest.mark.parametrize("shuffled", [False, True], ids=["one trajectory", "rows in no order"])
def test_without_episodes_the_value_is_from_the_logged_states(shuffled):
    mdp = random_mdp(3)
    log = played(mdp, UNIFORM, 1, 3000, 0)
    if shuffled:
        log = dataclasses.replace(log.take(np.random.default_rng(0).permutation(3000)), episode=None)
    start = np.bincount(log.state, minlength=6) / 3000
    learned = learn_table(log, 0.9)
    for policy, found in (BEST, estimate(log, 0.9, BEST)), (learned.action, learned.estimate):
        assert found.start == "logged states" and "logged states" in repr(found)
        assert found.lower < true_value(policy, mdp, start) < found.upper < found.lower + 0.7
        assert found.behaviour_lower < true_value(UNIFORM, mdp, start) < found.behaviour_upper


def test_a_large_chain_is_solved_like_a_small_one():
    mdp = random_mdp(0, S=200, branching=1)
    found = estimate(balanced_log(mdp, 2), 0.9, np.zeros(200, int))
    assert found.value == pytest.approx(true_value(np.zeros(200, int), mdp), rel=1e-8)


@pytest.mark.parametrize(
    ("log", "gamma", "words"),
    [
        (LOG.take(LOG.episode < 4), 0.9, "only 4 episode"),
        (Dataset([0, 1, 0], [0, 0, 0], [1, 2, 3], [0, 0, 1]), 0.9, "only 3 row"),
        (dataclasses.replace(LOG, reward=0 * LOG.reward), 0.9, "every logged reward is 0"),
        (played(random_mdp(3), UNIFORM, 20, 20, 0), 1.0, "for ever"),
    ],
)
def test_a_log_that_cannot_support_a_number_says_why(log, gamma, words):
    learned = learn_table(log, gamma)
    assert (learned.action[log.state] >= 0).all()
    for found in learned.estimate, estimate(log, gamma, lambda states: 0 * states):
        assert words in found.reason and words in repr(found)
        assert np.isnan([found.value, found.lower, found.gain]).all() and found.verdict == "not shown"


def test_what_the_log_never_tried_is_counted_and_widens_the_interval():
    state = np.arange(1000) % 10
    log = bandit(state, 0 * state, np.random.default_rng(0).random(1000))
    whole = estimate(log, 1.0, [0] * 10)
    for policy in [0] * 8 + [5, 5], [0] * 8, [0] * 8 + [-1, -1], dict.fromkeys(range(8), 0):
        found = estimate(log, 1.0, policy)
        assert found.unsupported == pytest.approx(0.2) and found.value == pytest.approx(whole.value)
        assert found.lower < whole.value - 0.1 < whole.lower
    blind = estimate(log, 1.0, [1] * 10)
    assert "100%" in blind.reason and np.isnan(blind.value) and blind.behaviour == whole.behaviour


def corridor(cost):
    """Action 0 stays, and action 1 ends half of the time, with a pay of 1."""
    return jfqi.MDP.from_outcomes([0, 0, 0], [0, 1, 1], [0] * 3, [1, 0.5, 0.5], [cost, cost, 1], [0, 0, 1], gamma=1)


def test_at_gamma_one_a_loop_is_worth_what_it_pays_and_is_not_chosen():
    free, costly = (played(corridor(cost), [[0.9, 0.1]], 100, 1000, 0) for cost in (0, -1))
    assert estimate(free, 1.0, [0]).value == 0
    assert "loop for ever" in estimate(costly, 1.0, [0]).reason
    assert learn_table(free, 1.0).action.tolist() == learn_table(costly, 1.0).action.tolist() == [1]


def test_a_loop_of_one_row_is_an_accident():
    log = Dataset([0] * 101, [0] + [1] * 100, [0] + [0, 1] * 50, [0] * 101, [0] + [1] * 100)
    found = estimate(Dataset(*(np.append(x, x[1:]) for x in dataclasses.astuple(log)[:5])), 1.0, [[0.2, 0.8]])
    assert found.value == pytest.approx(0.5)
    assert estimate(log, 1.0, [0]).unsupported == pytest.approx(1)


def confounded():
    """The ill do worse, and are mostly treated, which helps everyone by 0.2. The state does not say who is ill."""
    rng = np.random.default_rng(0)
    is_ill = rng.random(4000) < 0.5
    chance = np.where(is_ill, 0.8, 0.2)
    action = (rng.random(4000) < chance).astype(int)
    columns = {"state": "a", "action": action, "reward": 0.2 * action - is_ill, "next_state": "b", "done": True}
    return pl.DataFrame(columns | {"Propensity": np.where(action, chance, 1 - chance), "treated": chance})


def test_propensities_undo_what_the_state_leaves_out():
    frame = confounded().drop("treated")
    log = jfqi.from_frame(frame)
    found = estimate(log, 1.0, {"a": 1})
    assert found.lower < -0.3 < found.upper and found.behaviour_lower < -0.4 < found.behaviour_upper
    assert found.verdict == "better" and learn_table(log, 1.0).action[0] == 1
    assert estimate(jfqi.from_frame(frame, ignore="Propensity"), 1.0, {"a": 1}).verdict == "worse"
    assert (log.take(slice(5, 9)).propensity == frame["Propensity"][5:9].to_numpy()).all()


def test_what_cannot_be_propensities_is_refused():
    frame = confounded()
    with pytest.raises(jfqi.InputError, match="chance of its own row's action"):
        estimate(jfqi.from_frame(frame, propensity="treated", ignore="Propensity"), 1.0, {"a": 1})
    with pytest.raises(jfqi.InputError, match=r"row 0, column 'Propensity'.*ignore"):
        jfqi.from_frame(frame.with_columns(Propensity=0.0))
    with pytest.raises(jfqi.InputError, match=r"propensity\[1\] is 1.5"):
        bandit([0, 0], [0, 0], [0, 0], propensity=[1, 1.5])


@pytest.mark.parametrize(
    ("policy", "words"), [({"x": 0}, "none of the log's states"), (UNIFORM / 2, "sum to 0.5"), ([0.5] * 6, "whole")]
)
def test_a_bad_policy_is_refused(policy, words):
    with pytest.raises(jfqi.InputError, match=words):
        estimate(LOG, 0.9, policy)


def test_an_estimate_is_plain_data():
    found = estimate(LOG, 0.9, BEST, delta=0.5)
    assert jfqi.Estimate(**json.loads(json.dumps(dataclasses.asdict(found)))) == found
    assert "estimate" in repr(found) and found.lower > estimate(LOG, 0.9, BEST).lower


@settings(max_examples=60)
@given(st.integers(0, 2**31), st.sampled_from([1, 5, 40, 100]), st.sampled_from([0, 0.9, 1]))
def test_any_small_log_gets_a_tried_action_and_an_interval_or_a_reason(seed, rows, gamma):
    rng = np.random.default_rng(seed)
    states = rng.choice([1, 3, 200])
    state = rng.integers(states, size=rows)
    action = rng.integers(3, size=rows)
    following = rng.choice([rng.integers(states, size=rows), (state + action) % states, np.roll(state, -1)])
    reward = rng.choice([rng.normal(size=rows), -np.ones(rows), 1e9 + rng.random(rows)])
    log = Dataset(state, action, reward, following, rng.random(rows) < rng.choice([0, 0.1, 1]))
    learned = learn_table(log, gamma)
    assert (learned.visits[state, learned.action[state]] > 0).all()
    for found in learned.estimate, estimate(log, gamma, lambda states: 0 * states):
        assert found.reason or -np.inf < found.lower <= found.value <= found.upper < np.inf
