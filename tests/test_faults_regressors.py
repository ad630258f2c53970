"""Outliers, labels, other libraries' habits, NaN and compilations, for the regressors and the online methods."""

import dataclasses
import itertools

import jax
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.ensemble import StackingRegressor
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jfqi
from jfqi import Dataset
from jfqi.regressors import KNN, MLP, Kernel, Linear, Radial, Sklearn, Table, Tiles
from tests.compiling import compilations


class Means:
    def fit(self, states, actions, targets):
        means = np.bincount(actions, targets) / np.bincount(actions)
        return lambda states: np.tile(means, (len(states), 1))


REGRESSORS = {
    "knn": KNN(),
    "kernel": Kernel(),
    "linear": Linear(),
    "tiles": Linear(Tiles(4, 5), ridge=0.1),
    "radial": Linear(Radial(20)),
    "mlp": MLP((16,), steps=150, batch_size=128),
    "sklearn": Sklearn(Ridge()),
}
EVERY = pytest.mark.parametrize("regressor", REGRESSORS.values(), ids=REGRESSORS)
WITH_CUSTOM = pytest.mark.parametrize("regressor", [*REGRESSORS.values(), Means()], ids=[*REGRESSORS, "custom"])
PROBES = np.random.default_rng(1).uniform(-1, 1, (400, 2))


def walk(rows=1000, seed=0):
    """One trajectory. Action 1 is the better where x + y / 2 is positive."""
    rng = np.random.default_rng(seed)
    states = rng.uniform(-1, 1, (rows + 1, 2))
    action = rng.integers(2, size=rows)
    return Dataset(states[:-1], action, (2 * action - 1) * (states[:-1] @ [1, 0.5]), states[1:])


def id_log(rng, states=4, rows=40, first=0):
    """Whole episodes, of which the last is cut in a state that is never acted in."""
    state = first + rng.permutation(np.arange(rows) % (states - 1))
    done = np.append(rng.random(rows - 1) < 0.3, False)
    next_state = np.append(state[1:], first + states - 1)
    return Dataset(state, rng.integers(2, size=rows), rng.normal(size=rows), next_state, done, np.cumsum(done) - done)


# One large value


@EVERY
@pytest.mark.parametrize("cells", [[1e9], [999, 999, 999, -999], [999, np.finfo(float).max]], ids=["1e9", "999", "max"])
def test_a_few_wild_cells_leave_the_policy_alone(regressor, cells):
    log = walk()
    states = np.concatenate([log.state, log.next_state[-1:]])
    states[[1000, 100, 200, 300][: len(cells)][::-1], 0] = cells
    states[500, 0] = cells[0]
    spoilt = dataclasses.replace(log, state=states[:-1], next_state=states[1:])
    clean, found = (jfqi.fqi(regressor, data, 0.5, 5).act(PROBES) for data in (log, spoilt))
    assert (found == clean).mean() > 0.96 and (found == (PROBES @ [1, 0.5] > 0)).mean() > 0.94


COLUMNS = {
    "rare binary": lambda rng, rare: 1.0 * rare,
    "rare binary with a wild cell": lambda rng, rare: np.where(np.arange(len(rare)) == 1, 1e9, rare),
    "rare binary with jitter": lambda rng, rare: rare + rng.normal(0, 1e-3, len(rare)),
    "mostly constant": lambda rng, rare: 5 + rare * rng.uniform(1, 2, len(rare)),
    "heavy tail": lambda rng, rare: np.where(rare, 30 + 10 * rng.pareto(3, len(rare)), rng.lognormal(0, 1, len(rare))),
}


@EVERY
@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_rare_values_that_matter_are_not_erased(regressor, column):
    rng = np.random.default_rng(0)
    rare = np.arange(1000) % 40 == 0
    states = np.column_stack([column(rng, rare), rng.uniform(-1, 1, 1000)])
    action = np.arange(1000) // 40 % 2
    log = Dataset(states, action, np.where(action == rare, 1.0, 0), states, np.ones(1000, bool))
    right = jfqi.fqi(regressor, log, 0.5, 3).act(states) == rare
    assert right[rare].mean() > 0.75 and right[~rare].mean() > 0.98


@given(st.integers(0, 999))
def test_a_heavy_tail_is_still_fitted_exactly_by_a_line(seed):
    states = np.random.default_rng(seed).lognormal(0, 1.5, (1000, 1))
    log = Dataset(states, np.zeros(1000, int), 3 * states[:, 0], states, np.ones(1000, bool))
    np.testing.assert_allclose(jfqi.fqi(Linear(), log, 0.5, 1).predict(states), 3 * states, atol=1e-8)


def test_the_tables_tolerance_is_local():
    log = Dataset([0, 0, 1, 2, 2], [0, 1, 0, 0, 1], [1, 0, 0.05, -1e9, 0], [0, 1, 1, 0, 3], [1, 0, 0, 1, 0])
    for regressor in Table(), KNN(), Kernel():
        np.testing.assert_allclose(jfqi.fqi(regressor, log, 0.999, 100_000).q[0], [1, 49.95], rtol=1e-8)


METHODS = {
    "table": lambda log: jfqi.fqi(Table(), log, 0.9, 1000).q,
    "traced table": lambda log: jax.jit(lambda counts: jfqi.fqi(Table(), counts, 0.9, 1000).q)(jfqi.count(log)),
    "evaluation": lambda log: jfqi.fqi(Table(), log, 0.9, 1000, policy=lambda states: states % 2).q,
    "knn": lambda log: jfqi.fqi(KNN(), log, 0.9, 1000).q,
    "td0": lambda log: jfqi.td0(log, 0.9).v,
    "td0 steps": lambda log: jfqi.td0(log, 0.9, step=0.1).v,
    "monte carlo": lambda log: jfqi.monte_carlo(log, 0.9).v,
    "q learning": lambda log: jfqi.q_learning(log, 0.9).q,
}


@pytest.mark.parametrize("method", [METHODS[name] for name in METHODS if name != "traced table"])
@settings(max_examples=6)
@given(st.integers(0, 999), st.sampled_from([-1e15, 1e15]))
def test_adding_an_unreachable_part_changes_nothing_else(method, seed, size):
    rng = np.random.default_rng(seed)
    log = id_log(rng)
    other = id_log(rng, first=4)
    other = dataclasses.replace(other, reward=size * other.reward, episode=100 + other.episode)
    both = jax.tree.map(lambda *columns: np.concatenate(columns), log, other)
    np.testing.assert_allclose(method(both)[:4], method(log), rtol=1e-8)


def test_the_floor_is_local_under_a_trace_too():
    log = Dataset([0, 1, 3], [0, 0, 0], [-1, 2, -1e9], [1, 2, 3])
    for name in "table", "traced table":
        np.testing.assert_allclose(METHODS[name](log)[:3, 0], [-7.3, -7, -10], rtol=1e-5)


@pytest.mark.parametrize("regressor", [KNN(), Kernel()])
def test_an_averager_does_not_feel_a_reward_that_it_cannot_reach(regressor):
    log = walk(200)
    far = dataclasses.replace(log, state=log.state + 9, next_state=log.next_state + 9)

    def values(reward):
        both = jax.tree.map(lambda *parts: np.concatenate(parts), log, dataclasses.replace(far, reward=reward))
        return jfqi.fqi(regressor, both, 0.99, 10_000).predict(PROBES)

    np.testing.assert_allclose(values(1e15 * (np.arange(200) == 7)), values(np.zeros(200)), rtol=1e-8)


def test_linears_margin_does_not_grow_with_a_reward_elsewhere():
    log = Dataset([0, 1], [0, 0], [1.0, 1e9], [0, 1], [True, True])
    # With a ridge of 1, a value is the mean of its target and the least target.
    assert jfqi.fqi(Linear(np.eye(2), ridge=1), log, 0.9, 5).q[0, 0] == pytest.approx(1, abs=1e-3)


def test_a_large_table_does_not_jump_before_its_small_values_have_settled():
    states = np.arange(2**18)
    log = Dataset(states, 0 * states, np.where(states == 0, 1e15, 1), states - 1, states == 0)
    # The large reward is 41 steps from state 40.
    assert jfqi.fqi(Table(), log, 0.5, 40).q[40, 0] == pytest.approx(2)


# Labels


def frame_log(rows):
    names = ["state", "action", "reward", "next_state", "done"]
    return jfqi.from_frame(pl.DataFrame(rows, names, orient="row"))


TRAIN = [
    ("a", "left", 0.0, "b", 0),
    ("a", "jump", -9.0, "a", 1),
    ("b", "right", 1.0, "c", 0),
    ("b", "left", 0.0, "c", 1),
]
TRAIN += [("c", "left", 2.0, "c", 1), ("c", "right", 0.0, "c", 1), ("d", "jump", 5.0, "d", 1)]
TEST = [
    ("c", "right", 7.0, "out", 1),
    ("c", "left", 4.0, "c", 1),
    ("b", "right", 1.0, "c", 0),
    ("b", "left", 9.0, "c", 1),
]


@pytest.mark.parametrize("regressor", [Table(), KNN(), Linear(), Sklearn(LinearRegression())])
def test_a_policy_and_a_start_from_another_log_are_matched_by_label(regressor):
    fit = jfqi.fqi(Table(), frame_log(TRAIN), 0.5, 50)
    test = frame_log(TEST)
    for policy, init in (fit, fit), (fit.policy, fit.q):
        scored = jfqi.fqi(regressor, test, 0.5, 50, policy=policy)
        np.testing.assert_allclose(scored.values(["b", "c"]), [3, 4])
        first = jfqi.fqi(regressor, test, 0.5, 1, init)
        assert first.predict(["b"])[0, test.actions.index("right")] == pytest.approx(1 + 0.5 * 2)


def test_the_table_gives_its_floor_to_an_action_that_held_out_rows_lack():
    fit = jfqi.fqi(Table(), frame_log(TRAIN), 0.5, 50)
    test = frame_log([("b", "right", 1.0, "d", 0), ("d", "left", -1.0, "d", 1)])
    for data in test, jfqi.count(test):
        np.testing.assert_allclose(jfqi.fqi(Table(-2), data, 0.5, 50, policy=fit).values(["b", "d"]), [0, -2])
    with pytest.raises(jfqi.InputError, match="has no state 'z'"):
        jfqi.fqi(Table(), frame_log([("b", "right", 1.0, "z", 0), ("z", "left", 0.0, "z", 1)]), 0.5, 50, policy=fit)


def named(log, order, actions):
    columns = {"xy"[axis]: log.state[:, axis] for axis in order}
    columns |= {"next_" + "xy"[axis]: log.next_state[:, axis] for axis in order}
    frame = pl.DataFrame(
        columns | {"action": np.array(["down", "up"])[log.action], "reward": log.reward, "done": log.done}
    )
    return jfqi.from_frame(frame, state=list(columns)[:2], next_state=list(columns)[2:], actions=actions)


@WITH_CUSTOM
def test_a_fit_is_matched_to_features_and_actions_in_another_order(regressor):
    log = named(walk(), (0, 1), ["down", "up"])
    same, swapped = (
        jfqi.fqi(Linear(), named(walk(seed=1), *order), 0.5, 3)
        for order in [((0, 1), ["down", "up"]), ((1, 0), ["up", "down"])]
    )
    for option in "policy", "init":
        found, expected = (
            jfqi.fqi(regressor, log, 0.5, 1 + (option == "policy"), **{option: fit}) for fit in (swapped, same)
        )
        np.testing.assert_allclose(found.values(PROBES), expected.values(PROBES), atol=1e-6)
    assert abs(found.values(PROBES) - jfqi.fqi(regressor, log, 0.5, 1).values(PROBES)).mean() > 0.1


def test_a_list_of_logs_is_matched_by_label():
    logs = [frame_log(TEST), frame_log(TRAIN)]
    for method, name in (jfqi.td0, "v"), (jfqi.q_learning, "q"):
        together = method(logs, 0.5)
        for run, log in enumerate(logs):
            found = getattr(together, name)[run][together.labels.states.find(log.states)]
            found = found[:, together.labels.actions.find(log.actions)] if name == "q" else found
            np.testing.assert_allclose(found, getattr(method(log, 0.5), name))


def test_the_online_methods_results_are_matched_by_label():
    train, test = frame_log(TRAIN), frame_log(TEST)
    b, right = test.states.index("b"), test.actions.index("right")
    learned = jfqi.q_learning(train, 0.5)
    assert jfqi.fqi(Table(), test, 0.5, 50, policy=learned.policy).values(["c"]) == 4
    fit = jfqi.fqi(Table(), train, 0.5, 50)
    one_row = test.take([2])
    for init in fit, fit.q:
        assert jfqi.q_learning(test.take([2, 0, 1]), 0.5, init=init).q[b, right] == 1 + 0.5 * 2
    assert jfqi.td0(one_row, 0.5, init=fit).v[b] == pytest.approx(1 + 0.5 * 2)
    assert jfqi.monte_carlo(one_row, 0.5, init=jfqi.td0(train, 0.5).v).v[b] == pytest.approx(1 + 0.5 * 1)


# Other people's code


def scramble(*arrays):
    for array in arrays:
        array[...] = 0


class Careless(Means):
    def fit(self, states, actions, targets):
        means = super().fit(states, actions, targets)
        slope = states[:, 0] @ targets / len(targets)
        self.after(states, actions, targets)

        def predict(states):
            q = means(states) + slope * states[:, :1]
            self.after(states)
            return q

        return predict

    def __init__(self, after):
        self.after = after


@pytest.mark.parametrize("standardise", [True, False])
def test_an_estimator_may_work_in_place(standardise):
    log, probes = walk(), 3 + PROBES
    in_place, copying = (
        jfqi.fqi(Sklearn(make_pipeline(StandardScaler(copy=copy), Ridge()), standardise=standardise), log, 0.9, 3)
        for copy in (False, True)
    )
    np.testing.assert_array_equal(in_place.predict(probes), copying.predict(3 + PROBES))
    assert (probes == 3 + PROBES).all() and (log.state == walk().state).all()


def test_a_users_functions_may_work_in_place():
    def values(after):
        def twice(states):
            result = 2 * states
            after(states)
            return result

        log, probes = walk(100), PROBES.copy()
        options = {"init": twice, "policy": lambda states: twice(states).argmax(1)}
        regressors = Careless(after), Linear(twice), KNN(features=twice)
        found = [jfqi.fqi(regressor, log, 0.9, 3, **options).predict(probes) for regressor in regressors]
        assert (probes == PROBES).all() and (log.state == walk(100).state).all()
        return found

    np.testing.assert_array_equal(values(scramble), values(lambda *_: None))


def test_sklearn_says_what_is_a_regressor():
    with pytest.raises(jfqi.InputError, match="scikit-learn regressor"):
        jfqi.fqi(Sklearn(KMeans()), walk(100), 0.9, 2)
    stacked = jfqi.fqi(Sklearn(StackingRegressor([("line", Ridge())])), walk(100), 0.5, 2)
    assert (stacked.act(PROBES) == (PROBES @ [1, 0.5] > 0)).mean() > 0.9


# JAX's habits


@pytest.mark.parametrize("name", ["linear", "tiles", "radial"])
def test_a_fit_with_outliers_predicts_the_same_under_a_trace(name):
    log = walk()
    log.state[7] = log.next_state[6] = 999
    fit = jfqi.fqi(REGRESSORS[name], log, 0.5, 3)
    np.testing.assert_allclose(jax.jit(fit.predict)(log.state[:9]), fit.predict(log.state[:9]), atol=1e-5)


@EVERY
def test_a_regressor_makes_no_nan(regressor):
    with jax.debug_nans(True):
        assert np.isfinite(jfqi.fqi(regressor, walk(), 1, 7).predict(PROBES)).all()


def test_the_table_and_the_online_methods_make_no_nan():
    log = dataclasses.replace(id_log(np.random.default_rng(0)), allowed=np.arange(10).reshape(5, 2) < 8)
    with jax.debug_nans(True):
        for method in METHODS.values():
            assert not np.isnan(method(log)).any()
        assert not np.isnan(jfqi.q_learning(log, 0.9, key=jax.random.key(0), history=7).history).any()
        assert not np.isnan(jax.vmap(lambda step: jfqi.td0(log, 0.9, step=step).v)(np.float32([0.5, 1]))).any()


def test_compilations_are_counted():
    with compilations() as events:
        jax.jit(lambda x: x + 1)(1.0)
    assert len(events) == 1


@WITH_CUSTOM
def test_feature_logs_of_similar_length_share_their_compilations(regressor):
    def run(rows):
        fit = jfqi.fqi(regressor, walk(rows, rows), 0.5 + rows / 1e4, 2)
        fit.act(PROBES[: rows - 900])

    run(1000)
    with compilations() as events:
        for rows in range(990, 1020):
            run(rows)
    assert len(events) <= 2


def test_logs_of_ids_of_similar_size_share_their_compilations():
    def run(rows, states):
        log = id_log(np.random.default_rng(rows), states, rows)
        for name in METHODS.keys() - {"traced table"}:
            METHODS[name](log)
        jfqi.q_learning(log, 0.9, key=jax.random.key(0), history=10)

    run(1000, 36)
    with compilations() as events:
        for rows, states in zip(range(990, 1020), itertools.cycle(range(33, 41)), strict=False):
            run(rows, states)
    assert len(events) <= 8


@pytest.mark.parametrize("regressor", [Linear(), Sklearn(LinearRegression())])
def test_a_line_through_a_far_cluster_is_still_a_line(regressor):
    x = np.append(np.linspace(-1, 1, 95), [20, 22, 25, 28, 30])[:, None]
    fit = jfqi.fqi(regressor, Dataset(x, np.zeros(100, int), x[:, 0], x, np.ones(100, bool)), 0.5, 2)
    np.testing.assert_allclose(fit.values([[0.5], [20], [60]]), [0.5, 20, 60], rtol=1e-6)


def test_wild_cells_with_no_gap_between_them_do_not_set_the_scale():
    rng = np.random.default_rng(0)
    clean = rng.uniform(-1, 1, (2000, 2))
    action = rng.integers(2, size=2000)
    spoiled = clean.copy()
    spoiled[:19, 0] = 3.0 ** np.arange(1, 20)
    fit = jfqi.fqi(KNN(), Dataset(spoiled, action, 1.0 * (action == (clean[:, 0] > 0)), clean[::-1]), 0.5, 3)
    assert np.mean(fit.act(clean) == (clean[:, 0] > 0)) > 0.95


@pytest.mark.parametrize("traced", [False, True])
def test_at_gamma_one_the_table_gives_a_policy_that_earns_its_values(traced):
    def run(data):
        counts = jfqi.count(data)
        fit = lambda gamma: jfqi.fqi(Table(), counts, gamma, 100)  # noqa: E731
        return (jax.jit(fit) if traced else fit)(1.0)

    state, action = np.indices((5, 2)).reshape(2, -1)
    goal = (state == 4) & (action == 1)
    corridor = run(Dataset(state, action, 1.0 * goal, np.clip(state + 2 * action - 1, 0, 4), goal))
    assert corridor.policy.tolist() == corridor.act(np.arange(5)).tolist() == [1] * 5
    np.testing.assert_allclose(corridor.q, 1, rtol=1e-6)
    bait = run(Dataset([0, 0, 1, 1], [0, 1, 0, 1], [0, 1, -2, -2], [0, 1, 1, 1], [0, 0, 1, 1]))
    np.testing.assert_allclose(bait.q[0], [0, -1])
