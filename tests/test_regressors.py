import dataclasses
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor

import jfqi
from jfqi import Dataset
from jfqi.regressors import (
    KNN,
    MLP,
    Kernel,
    Learner,
    Linear,
    Radial,
    RegressionFitter,
    RowBackup,
    Sklearn,
    Solver,
    Table,
    Tiles,
    contraction,
)
from tests import oracles
from tests.instances import random_mdp


def random_log(seed=0, rows=300):
    """Actions 0 and 2 of three, and only negative rewards, so that a value of 0 would win."""
    rng = np.random.default_rng(seed)
    state, action = rng.normal(size=(rows, 2)), 2 * rng.integers(2, size=rows)
    reward = np.tanh(state[:, 0]) * (action - 1) - 2
    return Dataset(state, action, reward, 0.7 * state + rng.normal(0, 0.3, (rows, 2)), rng.random(rows) < 0.2)


LOG, PROBES = random_log(), np.random.default_rng(1).normal(size=(20, 2))
SMALL_MLP = MLP((16,), steps=100, batch_size=64, learning_rate=0.01)
REGRESSORS = {
    "knn": KNN(),
    "kernel": Kernel(),
    "linear": Linear(),
    "tiles": Linear(Tiles(2, 3), ridge=0.1),
    "radial": Linear(Radial(10)),
    "mlp": SMALL_MLP,
    "sklearn": Sklearn(ExtraTreesRegressor(3, max_depth=3, random_state=0)),
}
EVERY = pytest.mark.parametrize("regressor", REGRESSORS.values(), ids=REGRESSORS)


def by_definition(regress, log, iterations, shares=None):
    """FQI at PROBES for actions 0 and 2, where regress(x, y, queries) is one fit on standardised states."""
    x, onward, probes = (
        (s - log.state.mean(0)[None]) / log.state.std(0)[None] for s in (log.state, log.next_state, PROBES)
    )
    targets = log.reward
    for _ in range(iterations - 1):
        q = np.stack([regress(x[log.action == a], targets[log.action == a], onward) for a in (0, 2)], 1)
        targets = log.reward + 0.9 * ~log.done * (q.max(1) if shares is None else q @ shares)
    return np.stack([regress(x[log.action == a], targets[log.action == a], probes) for a in (0, 2)], 1)


def with_sklearn(estimator):
    return lambda x, y, queries: estimator.fit(x, y).predict(queries)


def gaussian(bandwidth=None, neighbours=None):
    def regress(x, y, queries):
        distance = np.linalg.norm(queries[:, None] - x[None], axis=2)
        ranked = np.sort(distance, 1)
        weight = np.exp(-((distance / (bandwidth or ranked[:, 3:4] / 2)) ** 2) / 2)
        weight *= distance <= ranked[:, [(neighbours or 0) - 1]]
        return weight @ y / weight.sum(1)

    return regress


DEFINITIONS = {
    "knn": (KNN(3), with_sklearn(KNeighborsRegressor(3))),
    "knn 11": (KNN(11), with_sklearn(KNeighborsRegressor(11))),
    "kernel": (Kernel(0.4), gaussian(0.4)),
    "default kernel": (Kernel(), gaussian(None, 24)),
    "linear": (Linear(), with_sklearn(LinearRegression())),
    "sklearn": (Sklearn(Ridge(5)), with_sklearn(Ridge(5))),
}


@pytest.mark.parametrize(("regressor", "regress"), DEFINITIONS.values(), ids=DEFINITIONS)
def test_control_and_evaluation_match_the_definition(regressor, regress):
    fit = jfqi.fqi(regressor, LOG, 0.9, 6, keep=True)
    np.testing.assert_allclose(fit.predict(PROBES)[:, ::2], by_definition(regress, LOG, 6), rtol=1e-6)
    np.testing.assert_allclose(fit.iterates[1](PROBES)[:, ::2], by_definition(regress, LOG, 2), rtol=1e-6)
    scored = jfqi.fqi(regressor, LOG, 0.9, 6, policy=lambda states: np.tile([0.25, 0, 0.75], (len(states), 1)))
    shares = np.array([0.25, 0.75])
    np.testing.assert_allclose(scored.values(PROBES), by_definition(regress, LOG, 6, shares) @ shares, rtol=1e-6)


@EVERY
def test_every_regressor_learns_at_any_scale_and_shuns_an_action_without_data(regressor):
    def distort(states):
        return states * np.array([[1e-200, 1e6]]) + np.array([[0, 1e9]])

    fit = jfqi.fqi(regressor, LOG, 0.5, 8)
    assert fit.act([[-1.5, 0], [1.5, 0]]).tolist() == [0, 2]
    assert np.isneginf(fit.predict(PROBES)[:, 1]).all() and fit.q is None and fit.predict(PROBES[:0]).shape == (0, 3)
    distorted = Dataset(distort(LOG.state), LOG.action, 1e5 * LOG.reward, distort(LOG.next_state), LOG.done)
    scaled = jfqi.fqi(regressor, distorted, 0.5, 8).predict(distort(PROBES))
    np.testing.assert_allclose(scaled / 1e5, fit.predict(PROBES), rtol=0.05 if regressor is SMALL_MLP else 1e-6)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(PROBES), fit.predict(PROBES))


@EVERY
def test_one_truncated_row_with_a_constant_feature(regressor):
    fit = jfqi.fqi(regressor, Dataset([[3.0]], [0], [1.0], [[3.0]]), 0.9, 150)
    assert fit.predict([[3.0]]).item() == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize("regressor", [KNN(), Kernel(), Linear(), Sklearn(LinearRegression())])
def test_on_plain_ids_a_regressor_is_the_table(regressor):
    mdp = random_mdp(0, endings=True, barred=True)
    log = jfqi.sample(jax.random.key(0), mdp, 500)
    expected = np.where(mdp.allowed, oracles.optimal_q(jfqi.count(log).as_mdp(0.5)), -np.inf)
    fit = jfqi.fqi(regressor, log, 0.5, 1000)
    np.testing.assert_allclose(fit.q, expected, rtol=1e-8)
    assert fit.status == "converged" and (fit.policy == expected.argmax(1)).all()


@pytest.mark.parametrize("features", [lambda s: np.eye(2)[s[:, 0].astype(int)], Tiles(2, 4)])
def test_least_squares_does_not_value_a_region_without_data_at_zero(features):
    log = Dataset([[0.0], [1.0]], [1, 0], [-1.0, -1.0], [[0.0], [1.0]], [True, True])
    fit = jfqi.fqi(Linear(features), log, 0.9, 10)
    assert fit.act(log.state).tolist() == [1, 0]
    np.testing.assert_allclose(fit.values(log.state), -1)


def test_dependent_and_badly_scaled_features_change_nothing():
    def features(s):
        return np.column_stack([1e12 * s[:, 0], 1e-12 * s[:, 1], s[:, 0] + s[:, 1], 0 * s[:, 0], np.ones(len(s))])

    fits = (jfqi.fqi(Linear(phi), LOG, 0.9, 20).predict(PROBES) for phi in (features, None))
    np.testing.assert_allclose(*fits, rtol=1e-8)


@pytest.mark.parametrize("ridge", [0, 0.5])
def test_sparse_tiles_agree_with_dense_least_squares(ridge):
    code = Tiles(3, 3).adapt(LOG.state)
    assert (code(PROBES).sum(1) == 3).all()
    fitted = jfqi.fqi(Linear(Tiles(3, 3), ridge), LOG, 0.9, 1).predict(LOG.state[LOG.action == 0])[:, 0]
    x, y, least = code(LOG.state[LOG.action == 0]), LOG.reward[LOG.action == 0], LOG.reward.min()
    weights = np.linalg.lstsq(np.vstack([x, ridge**0.5 * np.eye(27)]), np.append(y - least, np.zeros(27)))[0]
    np.testing.assert_allclose(fitted, least + x @ weights, rtol=1e-6)


@given(st.integers(0, 2**31), st.sampled_from([KNN(), Linear(), Linear(Radial(5), 1.0)]))
def test_no_step_stretches_distances_by_more_than_the_contraction(seed, regressor):
    log, rng = random_log(seed % 3, 40), np.random.default_rng(seed)
    first, second = rng.choice([-1.0, 1.0], (2, 40, 1)) * np.ones((1, 1, 3))
    f, g = (
        jfqi.fqi(regressor, log, 0.9, 1, lambda _, q=q: q).predict(log.next_state[~log.done]) for q in (first, second)
    )
    assert abs(f[:, ::2] - g[:, ::2]).max() <= 2 * contraction(regressor, log, 0.9) + 1e-7


def test_the_contraction_of_the_two_state_example():
    log, features = jfqi.problems.two_state_divergence()
    regressors = Linear(features), Linear(), Table(), Kernel(), SMALL_MLP
    assert [contraction(r, log, 0.9) for r in regressors] == pytest.approx([1.08, 0.9, 0.9, 0.9, np.inf])


def test_an_averagers_tolerance_holds_away_from_the_log():
    log = dataclasses.replace(LOG, done=None)
    exact = jfqi.fqi(KNN(), log, 0.99, 10_000).values(9 * PROBES)
    assert 0.05 < abs(jfqi.fqi(KNN(), log, 0.99, 10_000, tolerance=0.1).values(9 * PROBES) - exact).max() <= 0.1


def test_rows_in_one_state_all_count():
    log = Dataset([[0.0]] * 4 + [[1.0]], [0] * 5, [1, 1, 1, 5, 7], [[0.0]] * 5, [True] * 5)
    assert jfqi.fqi(KNN(2), log, 0.9, 5).values([[0.0], [1.0]]).tolist() == [2, 3]
    assert jfqi.fqi(Kernel(1e-3), log, 0.9, 5).values([[-1e6], [1e6]]).tolist() == [2, 7]


@pytest.mark.parametrize("regressor", [KNN(1), Kernel(), SMALL_MLP])
def test_pessimism_turns_down_a_step_out_of_the_log(regressor):
    state, action = np.repeat(np.linspace(0, 1, 50), 2)[:, None], np.arange(100) % 2
    log = Dataset(state, action, 0.1 * action, state + 5 * action[:, None])
    for pessimism, best in [(0, 1), (0.1, 0)]:
        assert jfqi.fqi(dataclasses.replace(regressor, pessimism=pessimism), log, 0.5, 8).act([[0.5]]) == best


def test_the_network_approaches_the_counted_optimum_and_runs_under_jit():
    mdp = random_mdp(0, endings=True)
    log = jfqi.sample(jax.random.key(0), mdp, 500)
    q = jax.jit(lambda gamma: jfqi.fqi(MLP((16,)), log, gamma, 20).q)(0.5)
    np.testing.assert_allclose(q, oracles.optimal_q(jfqi.count(log).as_mdp(0.5)), atol=0.02)


def test_the_networks_seed_decides_its_run():
    first, again, other = (jfqi.fqi(dataclasses.replace(SMALL_MLP, seed=s), LOG, 0.5, 2) for s in (0, 0, 1))
    assert (first.values(PROBES) == again.values(PROBES)).all() and (first.values(PROBES) != other.values(PROBES)).all()
    np.testing.assert_array_equal(jax.jit(first.act)(PROBES), first.act(PROBES))


class Shrunk(Learner, Solver):
    """Half the mean target, for one action."""

    def bind(self, data, gamma, policy=None):
        return RegressionFitter.of(self, RowBackup.of(data, policy), gamma)

    def first(self):
        return 0

    def fit(self, model, targets):
        return targets.mean() / 2, np.full((len(targets), 1), targets.mean() / 2)

    def function(self, model):
        return lambda states: np.full((len(states), 1), model)

    def gain(self, backup):
        return 0.5


def test_a_learner_from_outside_has_all_that_the_built_in_ones_have():
    log = Dataset(np.zeros((9, 1)), [0] * 9, np.arange(9), np.zeros((9, 1)))
    fit = jfqi.fqi(Shrunk(), log, 0.8, 100)
    assert fit.status == "converged" and fit.values([[0.0]]) == pytest.approx(2 / 0.6)
    assert jfqi.fqi(Shrunk(), log, 0.8, 100, init=fit).steps == 1 and contraction(Shrunk(), log, 0.8) == 0.4


class Misshapen:
    def fit(self, states, actions, targets):
        return lambda states: targets


def run(regressor, data=LOG, **options):
    return jfqi.fqi(regressor, data, 0.9, 2, **options)


FAULTS = {
    "pass an instance": lambda: run(KNN),
    "k must be": lambda: run(KNN(0)),
    "bandwidth is -1": lambda: run(Kernel(-1)),
    "ridge is -1": lambda: run(Linear(ridge=-1)),
    "pessimism is nan": lambda: run(KNN(pessimism=np.nan)),
    "hidden must be": lambda: run(MLP((0,))),
    "tolerance is -1": lambda: run(KNN(), tolerance=-1),
    "feature vectors": lambda: run(Table()),
    "use Table or Linear": lambda: run(KNN(), jfqi.count(Dataset([0], [0], [0], [0]))),
    r"for plain state ids, use Table\(\)": lambda: run(Linear(), Dataset([10**6], [0], [0], [0])),
    r"Wrap the Ridge": lambda: run(Ridge()),
    "scikit-learn regressor": lambda: run(Sklearn(LogisticRegression())),
    r"returns has shape \(300,\)": lambda: run(Misshapen()),
    r"features\(states\).* is inf": lambda: run(Linear(lambda s: s + np.inf)),
    "tiles is 80,000, over the limit": lambda: run(Linear(Tiles(8, 100))),
    "over the limit.* Ask for fewer": lambda: run(Kernel(5.0), random_log(rows=12_000)),
    "plays action 1, which the log": lambda: run(KNN(), policy=lambda s: np.ones(len(s), int)),
    "policy must be a Fit or a function": lambda: run(KNN(), policy=[0, 1]),
    "init must be a function": lambda: run(KNN(), init=np.zeros((300, 3))),
    r"features \[m, 2\]": lambda: run(KNN()).predict([1.0, 2.0]),
    r"states\[0, 1\] is nan": lambda: run(KNN()).act([[1.0, np.nan]]),
    "cannot be traced": lambda: jax.jit(lambda log: run(KNN(), log).steps)(LOG),
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_error_names_the_cause(message):
    with pytest.raises(ValueError, match=message):
        FAULTS[message]()


@pytest.mark.parametrize("as_function", [False, True])
def test_features_of_pairs_share_one_weight_vector(as_function):
    log = jfqi.sample(jax.random.key(0), random_mdp(0, endings=True), 100)
    features = np.random.default_rng(0).normal(size=(*log.allowed.shape, 3))
    q = np.zeros(log.allowed.shape)
    for _ in range(4):
        targets = log.reward + 0.9 * ~log.done * q.max(1)[log.next_state]
        q = features @ np.linalg.lstsq(features[log.state, log.action], targets)[0]
    regressor = Linear((lambda ids: features[ids]) if as_function else features)
    np.testing.assert_allclose(jfqi.fqi(regressor, log, 0.9, 4).q, q, rtol=1e-10)
    hat = features[np.where(log.done, log.state, log.next_state)] @ np.linalg.pinv(features[log.state, log.action])
    assert contraction(regressor, log, 0.9) == pytest.approx(0.9 * abs(hat[..., ~log.done]).sum(-1).max())
    with pytest.raises(ValueError, match="Only Linear"):
        jfqi.fqi(KNN(features=features), log, 0.9, 4)
