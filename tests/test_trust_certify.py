import itertools
import math
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import jfqi
from jfqi import MDP, Dataset
from jfqi._trust.intervals import Budget, Laws
from tests import oracles
from tests.instances import balanced_log, icu_sepsis, random_mdp, trap


def repeat(rows, times, **options):
    return Dataset(*(np.repeat(column, times) for column in zip(*rows, strict=True)), **options)


def draw(mdp, n, rng):
    o = mdp.outcomes
    k = rng.choice(len(o.pair), n, p=o.probability / o.probability.sum())
    return Dataset(*np.divmod(o.pair[k], mdp.num_actions), o.reward[k], o.next_state[k], o.done[k], allowed=mdp.allowed)


def test_box():
    log = balanced_log(trap()[0], 10_000)
    known = {"reward_range": (0, 1), "start": [1], "shape": (1, 2)}
    stop, stay, best = (jfqi.certify(log, 0.9, policy, **known) for policy in ([0], [1], None))
    assert (stop.lower, stay.lower) == pytest.approx((0.997613, 4.556809), abs=1e-6)
    assert stop.optimal_upper == pytest.approx(5.345285, abs=1e-6)
    assert best.policy.tolist() == [1] and best.lower == stay.lower
    assert best.suboptimality == pytest.approx(5.345285 - 4.556809, abs=2e-6)
    assert best.beats_behaviour is None and not best.vacuous


def dense_bounds(log, shape, gamma, policy, rewards, delta):
    """Every interval by root finding, and every worst case by filling a dense row."""
    (S, A), (low, high) = shape, rewards

    def interval(x, m):
        level = math.log((2 * (S + 2) + 1) * S * A * m * (m + 1) / delta)

        def excess(q):
            return m * (special.rel_entr(x, q) + special.rel_entr(1 - x, 1 - q)) - level

        return [optimize.brentq(excess, x, end, xtol=1e-14) if excess(end) > 0 else end for end in (1e-300, 1 - 1e-16)]

    box = {}
    for s, a in np.ndindex(shape):
        rows = (log.state == s) & (log.action == a)
        seen = np.where(log.done, S, log.next_state)[rows]
        means = [*(np.mean(seen == t) for t in range(S + 1)), np.mean((log.reward[rows] - low) / (high - low))]
        box[s, a] = np.array([interval(x, rows.sum()) for x in means])

    def backup(v, side):
        q, v = np.zeros(shape), np.append(v, 0)
        for pair, ends in box.items():
            p = ends[:-1, 0].copy()
            for t in np.argsort(-v if side else v):
                p[t] += min(ends[t, 1] - p[t], 1 - p.sum())
            q[pair] = low + (high - low) * ends[-1, side] + gamma * p @ v
        return q

    lower, upper, best, optimal = np.zeros((4, S))
    for _ in range(70):
        lower, upper = (policy * backup(lower, 0)).sum(1), (policy * backup(upper, 1)).sum(1)
        best, optimal = backup(best, 0).max(1), backup(optimal, 1).max(1)
    return lower, upper, best, optimal


@pytest.mark.parametrize("seed", range(3))
def test_matches_the_dense_definition_when_every_state_follows_every_pair(seed):
    rng = np.random.default_rng(seed)
    mdp = random_mdp(seed, S=3, A=2, gamma=0.7, branching=40, endings=seed > 0)
    log, policy = draw(mdp, 30_000, rng), rng.dirichlet([1, 1], 3)
    known = {"reward_range": (-0.5, 1), "start": mdp.start, "shape": (3, 2)}
    lower, upper, best, optimal = dense_bounds(log, (3, 2), 0.7, policy, (-0.5, 1), 0.05)
    found = jfqi.certify(log, 0.7, policy, **known)
    np.testing.assert_allclose([found.v_lower, found.v_upper], [lower, upper], atol=1e-8)
    assert found.optimal_upper == pytest.approx(optimal.mean(), abs=1e-8)
    np.testing.assert_allclose(jfqi.certify(log, 0.7, **known).v_lower, best, atol=1e-8)


@given(st.integers(0, 99), st.sampled_from([5, 300, 30_000]), st.sampled_from([0, 0.6, 0.999]), st.booleans())
def test_every_policy_is_bracketed(seed, n, gamma, declared):
    mdp = random_mdp(seed, S=3, A=2, gamma=gamma, branching=2, endings=seed % 2, barred=seed % 3 == 0)
    log = draw(mdp, n, np.random.default_rng(seed))
    known = {"reward_range": (-0.5, 1), "start": mdp.start, "shape": mdp.shape if declared else None}
    best = jfqi.certify(log, gamma, **known)
    for policy in itertools.product(*map(np.flatnonzero, mdp.allowed)):
        found, v = jfqi.certify(log, gamma, policy, **known), oracles.policy_values(mdp, policy)
        assert (found.v_lower <= v).all() and (v <= found.v_upper).all()
        assert found.lower <= best.lower + 1e-5 and mdp.start @ v <= best.optimal_upper


def test_two_thousand_trajectory_logs_fail_no_more_often_than_delta():
    from benchmarks.trust import coverage

    failures, width = coverage(2000, delta=0.05)
    assert failures <= 0.05 * 2000
    # Intervals as wide as the range, which is 2, would never fail either.
    assert width < 0.9


def test_intervals_for_an_unknown_number_of_states_fail_within_their_share():
    # Exactly, for one count m: 20 outcomes of chance 1/40 and one of 1/2, whose ends have 2 of 5 shares.
    m, budget = 60, Budget(0.5, 1, None)
    hits = np.arange(1, m + 1)
    laws = Laws.of_counts(np.tile(hits - 1, 2)[:-1], np.repeat([0, 1], m)[:-1], np.r_[hits, m - hits[:-1]], 2, budget)
    floor, room = laws.floor[laws.edges], laws.room[laws.edges]
    chance = sum(
        k * stats.binom.pmf(hits, m, p) @ ((p < floor) | (p > floor + room)) for k, p in [(20, 1 / 40), (1, 0.5)]
    )
    assert 0 < chance <= 0.5 * 2 / 5 / (m * (m + 1))


def test_a_rare_trap_that_the_log_never_shows_stays_inside_the_interval():
    # Staying pays 1, but once in 2,000 steps it leads to a state that pays -1 for ever.
    mdp = MDP.from_outcomes(
        [0, 0, 1], [0, 0, 0], [0, 1, 1], [0.9995, 0.0005, 1], [1, 1, -1], gamma=0.9999, start=[1, 0]
    )
    log, truth = repeat([(0, 0, 1.0, 0)], 2000), oracles.policy_values(mdp, [0, 0])[0]
    assert jfqi.certify(log, 0.9999, reward_range=(-1, 1), start=[1]).lower <= truth < -6000
    assert jfqi.certify(log, 0.9999, reward_range=(-1, 1), start=[1, 0], shape=(2, 1)).lower <= truth
    assert jfqi.certify(log, 0.9999, reward_range=(-1, 1), start=[1], shape=(1, 1)).lower > 0


def test_untried_actions_and_unvisited_states_may_be_worth_anything():
    log = repeat([(0, 1, -1.0, 1, False), (0, 1, -1.0, 0, True)], 5000)
    found = jfqi.certify(log, 0.5, reward_range=(-2, 3), start=[1, 0])
    assert found.policy[0] == 1 and found.optimal_upper == 6
    assert (found.v_lower[1], found.v_upper[1]) == (-4, 6)
    assert found.lower < -2 and found.upper > 0.5 and not found.vacuous
    assert jfqi.certify(log, 0.5, [2, 0, 0], reward_range=(-2, 3), start=[1, 0, 0]).vacuous


def test_where_the_bounds_cannot_choose_the_most_tried_action_is_taken():
    log = repeat([(0, 0, 0.0, 0), (0, 1, 0.0, 0), (0, 2, 0.0, 0)], [1, 5, 2])
    assert jfqi.certify(log, 0.9, reward_range=(0, 1), start=[1]).policy.tolist() == [1]


@pytest.fixture(scope="module")
def chain_log():
    mdp = jfqi.problems.chain(2, slip=0.1)
    return mdp, jfqi.rollout(jax.random.key(0), mdp, np.full((2, 2), 0.5), 20_000, 10)


def test_the_comparison_with_the_behaviour(chain_log):
    mdp, log = chain_log
    behaviour = oracles.policy_values(mdp, np.full((2, 2), 0.5))[0]
    ranges = {"reward_range": (0, 1), "value_range": (0, 1)}
    best, known = jfqi.certify(log, 0.9, **ranges), jfqi.certify(log, 0.9, start=mdp.start, **ranges)
    assert best.behaviour_lower < behaviour < best.behaviour_upper < behaviour + 0.04
    assert best.beats_behaviour and known.beats_behaviour and best.lower < known.lower < 0.9**3
    assert jfqi.certify(log, 0.9, [0, 0], **ranges).beats_behaviour is False
    # From another start, or from rows out of order, the logged returns say nothing.
    assert jfqi.certify(log, 0.9, start=[0.5, 0.5], **ranges).beats_behaviour is None
    backwards = log.take(slice(None, None, -1))
    assert jfqi.certify(backwards, 0.9, start=mdp.start, **ranges).beats_behaviour is None
    with pytest.raises(ValueError, match=r"not made of episodes.*start="):
        jfqi.certify(backwards, 0.9, **ranges)


def test_a_cut_episode_is_not_a_finished_one():
    # The only policy is worth 10, and each logged episode shows 1 of it.
    found = jfqi.certify(repeat([(0, 0, 1.0, 0)], 5000, episode=np.arange(5000)), 0.9, reward_range=(0, 1))
    assert found.behaviour_upper >= 10 and found.lower > 9 and found.beats_behaviour is False


def test_an_estimated_start_allows_for_first_states_that_were_not_seen():
    log = repeat([(0, 0, 1.0, 0, True)], 1000, episode=np.arange(1000))
    estimated, known = (jfqi.certify(log, 0, reward_range=(-1, 1), start=start) for start in (None, [1]))
    assert 0.8 < estimated.lower < known.lower - 0.03


def test_gamma_one_needs_a_range_of_returns(chain_log):
    _, log = chain_log
    with pytest.raises(ValueError, match="declare value_range"):
        jfqi.certify(log, 1, reward_range=(0, 1))
    found = jfqi.certify(log, 1, reward_range=(0, 1), value_range=(0, 1))
    assert 0.65 < found.lower < 0.81 < found.upper < 0.95
    with pytest.raises(ValueError, match="outside value_range"):
        jfqi.certify(log, 1, reward_range=(0, 1), value_range=(0, 0.5))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_value_range_that_the_log_contradicts_is_refused(sign):
    # Staying is worth 10 times the sign, and the range of one reward is mistaken for that of a return.
    one, right, side = sorted((0, sign)), sorted((0, 10 * sign)), "at least" if sign > 0 else "at most"
    rows, cut = (repeat([(0, 0, sign, 0)], 5000, episode=ids) for ids in (None, np.arange(5000) // 5))
    with pytest.raises(ValueError, match=f"state 0, action 0 is worth {side}"):
        jfqi.certify(rows, 0.9, reward_range=one, value_range=one, start=[1])
    found = jfqi.certify(rows, 0.9, reward_range=one, value_range=right, start=[1])
    assert found.lower <= 10 * sign <= found.upper

    def select(*both, **ranges):
        return jfqi.select(np.zeros((1, 1, 1)), *both, **ranges)

    for bound in jfqi.certify, jfqi.monte_carlo, select:
        with pytest.raises(ValueError, match=f"from row 0 on is {side} {sign * 4.0951}, outside value_range"):
            bound(cut, 0.9, reward_range=one, value_range=one)
        bound(cut, 0.9, reward_range=one, value_range=right)
    ending, ranges = repeat([(0, 0, sign, 0, True)], 2), {"reward_range": one, "value_range": np.divide(one, 2)}
    for bound in lambda *both, **ranges: jfqi.certify(*both, start=[1], **ranges), select:
        with pytest.raises(ValueError, match=f"from row 0 on is {sign}, outside value_range"):
            bound(ending, 0.9, **ranges)


@pytest.mark.parametrize(("rewards", "returns"), [((1, 2), (1, 4)), ((-2, -1), (-4, -1))])
def test_an_interval_that_repeats_the_declared_ranges_is_vacuous(rewards, returns):
    found = jfqi.certify(repeat([(0, 0, np.mean(rewards), 0)], 1), 0.5, reward_range=rewards, start=[1])
    assert found.value_range == returns and (found.lower, found.upper) == pytest.approx(returns, abs=0.01)
    exact = jfqi.certify(repeat([(0, 0, rewards[0], 0)], 1), 0.5, reward_range=rewards[:1] * 2, start=[1])
    assert exact.vacuous


def test_at_gamma_one_an_idle_loop_is_not_credited_with_the_exit():
    log = repeat([(0, 0, 0.0, 0, False), (0, 1, 1.0, 0, True)], [20_000, 10_000])
    known = {"reward_range": (0, 1), "value_range": (0, 1), "start": [1], "shape": (1, 2)}
    assert jfqi.certify(log, 1, [0], **known).lower == 0
    assert jfqi.certify(log, 1, **known).lower > 0.99


def test_icu_sepsis():
    mdp, clinicians = icu_sepsis(1.0)
    log = jfqi.rollout(jax.random.key(0), mdp, clinicians, 20_000, 500)
    found = jfqi.certify(log, 1, reward_range=(0, 1), value_range=(0, 1), shape=mdp.shape)
    assert 0.75 < found.behaviour_lower < 0.781845 < found.behaviour_upper < 0.81
    assert found.optimal_upper >= 0.875142 and found.lower < 0.78 and found.beats_behaviour is False


def test_constant_rewards():
    log = repeat([(0, 0, 0.0, 0)], 10)
    found = jfqi.certify(log, 0.9, reward_range=(0, 0), start=[1])
    assert (found.lower, found.upper, found.suboptimality) == (0, 0, 0)


def test_a_hundred_thousand_states_take_memory_in_step_with_the_log():
    S, rng = 100_000, np.random.default_rng(0)
    state = np.append(np.arange(S), np.zeros(20_000, int))
    log = Dataset(state, 0 * state, np.full(len(state), 0.5), np.where(state > 0, rng.permutation(state), 0))
    tracemalloc.start()
    found = jfqi.certify(log, 0.9, reward_range=(0, 1), start=np.arange(S) == 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 4 < found.lower < 5 < found.upper < 6 and peak < 1000 * len(log)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward_range": (0, 0.9)}, r"reward\[0\] is 1.0, outside reward_range"),
        ({"reward_range": (1, 0)}, "two finite numbers"),
        ({"reward_range": (0, np.inf)}, "two finite numbers"),
        ({"value_range": (20, 30)}, "puts every return"),
        ({"start": None}, "no episodes"),
        ({"start": [0.5]}, "start sums to 0.5"),
        ({"delta": 0}, "delta is 0"),
        ({"shape": (1, 1)}, "out of range"),
        ({"policy": [[0.5, 0.2]]}, "sum to 0.7"),
        ({"data": Dataset([[0.0]], [0], [0.0], [[1.0]])}, "feature vectors"),
        ({"data": jfqi.count(balanced_log(trap()[0]))}, "must be a jfqi.Dataset"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        jfqi.certify(**{"data": balanced_log(trap()[0]), "gamma": 0.9, "reward_range": (0, 1), "start": [1]} | change)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("state,action,reward,next_state\na,x,0,b\nb,x,1,c\n", "only a guess"),
        ("state,action,reward,done,truncated\na,x,0,0,0\nb,x,0,0,1\na,x,0,0,0\nb,x,1,1,0\n", "endings look likelier"),
    ],
)
def test_a_file_whose_endings_are_guessed_or_favoured_gets_no_bounds(tmp_path, text, message):
    (tmp_path / "log.csv").write_text(text)
    log = jfqi.read_log(tmp_path / "log.csv")
    tables = np.zeros((2, *log.allowed.shape))
    for bound in jfqi.certify, jfqi.monte_carlo, lambda *both, **ranges: jfqi.select(tables, *both, **ranges):
        with pytest.raises(ValueError, match=message):
            bound(log, 0.9, reward_range=(0, 1))


def test_a_log_from_a_file(tmp_path):
    (tmp_path / "log.csv").write_text("state,action,reward,next_state,done\n" + "a,x,0,b,0\nb,y,1,c,1\n" * 5000)
    found = jfqi.certify(jfqi.read_log(tmp_path / "log.csv"), 0.5, reward_range=(0, 1))
    assert 0.45 < found.lower < 0.5 < found.upper < 0.55 and found.policy[:2].tolist() == [0, 1]
    assert found.optimal_upper == 2


def test_a_part_of_a_log_with_guessed_endings_is_refused_too():
    log = jfqi.from_frame({"state": [0, 0], "action": [0, 0], "reward": [1, 0], "next_state": [1, 0]})
    part = log.take(slice(1))
    assert (len(part), part.states) == (1, log.states)
    with pytest.raises(ValueError, match="only a guess"):
        jfqi.certify(part, 0.9, reward_range=(0, 1), start=[1, 0])
    finite = jfqi.candidates([np.zeros((2, 1))], part)
    with pytest.raises(ValueError, match="only a guess"):
        jfqi.select(finite.F, finite.data, 0.9, reward_range=(0, 1))
