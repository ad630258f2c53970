"""Dead fits, ties, false alarms of divergence, and common sentinels."""

import dataclasses

import numpy as np
import pytest
from sklearn.dummy import DummyRegressor

import jfqi
from jfqi import Dataset
from jfqi.regressors import KNN, MLP, Kernel, Linear, Radial, Sklearn, Table, Tiles


def ledge(rows=1000):
    """Each step pays 1 until the walker falls off either end. It mostly steps towards the middle."""
    rng = np.random.default_rng(0)
    state = rng.uniform(-1, 1, (rows, 1))
    action = 1 * ((state[:, 0] < 0) ^ (rng.random(rows) < 0.3))
    following = state + 0.25 * (2 * action[:, None] - 1)
    return Dataset(state, action, np.ones(rows), following, abs(following[:, 0]) > 1)


LEDGE = ledge()


class Blind:
    """Fits the state, and gives both actions its value."""

    def fit(self, states, actions, targets):
        cubic = np.polynomial.Polynomial.fit(states[:, 0], targets, 3)
        return lambda states: np.tile(cubic(states[:, :1]), (1, 2))


def test_a_network_survives_first_targets_that_are_all_alike():
    fit = jfqi.fqi(MLP(steps=100), LEDGE, 0.9, 8)
    assert fit.status == "ran out" and fit.act([[-0.9], [0.9]]).tolist() == [1, 0]
    np.testing.assert_allclose(fit.predict([[0.9]])[0], [(1 - 0.9**8) / 0.1, 1], atol=0.7)


def test_a_modest_overshoot_is_not_divergence():
    class Eager:
        def fit(self, states, actions, targets):
            return lambda states: np.full((len(states), 1), min(1.05 * targets.mean(), 100))

    fit = jfqi.fqi(Eager(), Dataset([[0.0]], [0], [1.0], [[0.0]]), 0.99, 8)
    assert (np.diff(fit.residuals) > 0).all() and fit.values([[0.0]]) > 9
    assert fit.status == "ran out" and fit.act([[0.0]]) == 0


def test_a_fit_that_ignores_the_state_is_flat():
    dead = Sklearn(DummyRegressor())
    assert jfqi.fqi(dead, LEDGE, 0.9, 5).status == "flat"
    ids = np.arange(400) % 10
    assert jfqi.fqi(dead, Dataset(ids, 0 * ids, 1.0 * ids, ids), 0.9, 5).status == "flat"
    by_chance = dataclasses.replace(LEDGE, done=np.random.default_rng(1).random(len(LEDGE)) < 0.1)
    assert jfqi.fqi(dead, by_chance, 0.9, 5).status == "ran out"


def test_a_fit_that_ignores_the_action_is_tied():
    assert jfqi.fqi(Blind(), LEDGE, 0.9, 5).status == "tied"
    paid = Dataset(LEDGE.state, LEDGE.action, LEDGE.state[:, 0] + LEDGE.action, LEDGE.state)
    assert jfqi.fqi(Blind(), paid, 0.9, 5).status == "tied"
    assert jfqi.fqi(Blind(), paid, 0.9, 5, policy=lambda states: np.zeros(len(states), int)).status == "ran out"


def test_true_ties_have_an_ordinary_status():
    following = np.sin(3 * LEDGE.state)
    alike = Dataset(LEDGE.state, LEDGE.action, LEDGE.state[:, 0] ** 2, following, following[:, 0] > 0.9)
    assert jfqi.fqi(Blind(), alike, 0.9, 5).status == "ran out"
    assert jfqi.fqi(KNN(), dataclasses.replace(LEDGE, done=None), 0.5, 100).status == "converged"
    state, action = np.indices((50, 2)).reshape(2, -1)
    ring = Dataset(state, action, np.ones(100), (state + action) % 50)
    assert jfqi.fqi(Table(), ring, 0.5, 100).status == jfqi.fqi(Linear(), ring, 0.5, 100).status == "converged"


@pytest.mark.parametrize("averager", [KNN(16), Kernel()])
def test_an_averager_breaks_ties_towards_the_log_and_says_that_it_tied(averager):
    inner = LEDGE.state[abs(abs(LEDGE.state[:, 0]) - 0.4) < 0.2]
    fit = jfqi.fqi(averager, LEDGE, 0.5, 100)
    assert fit.status == "tied" and (fit.act(inner) == (inner[:, 0] < 0)).mean() > 0.9
    np.testing.assert_allclose(fit.predict(inner), 2)
    assert jfqi.learn(LEDGE, 0.5, regressor=averager).method.status == "tied"


@pytest.mark.parametrize("features", [Tiles(), Radial()])
def test_the_supplied_features_are_stable_where_plain_least_squares_is_not(features):
    rng = np.random.default_rng(0)
    state = rng.normal(size=(300, 2))
    following = 1.2 * state + rng.normal(0, 0.2, state.shape)
    log = Dataset(state, rng.integers(2, size=300), np.ones(300), following, abs(following[:, 0]) > 2)
    assert jfqi.fqi(Linear(features, ridge=0), log, 0.95, 1000).status == "diverged"
    fit = jfqi.fqi(Linear(features), log, 0.95, 1000)
    assert fit.status == "converged" and fit.values(state).min() > 0 and fit.values(state).max() < 20


SCALED = {"knn": KNN(), "kernel": Kernel(), "linear": Linear(), "tiles": Linear(Tiles()), "radial": Linear(Radial(20))}


def choice(x):
    """Action 1 is the better where x + y is positive. An x of 999 is unknown, and counts as 0."""
    rng = np.random.default_rng(0)
    state = np.column_stack([x, rng.uniform(-1, 1, len(x))])
    action = rng.integers(2, size=len(x))
    gain = np.where(x == 999, 0, x) + state[:, 1]
    return Dataset(state, action, (2 * action - 1) * gain, state, np.ones(len(x), bool)), gain > 0


@pytest.mark.parametrize("regressor", [*SCALED.values(), MLP(steps=100)], ids=[*SCALED, "mlp"])
@pytest.mark.parametrize(("share", "levels"), [(0.3, 1000), (0.7, 1000), (0.3, 4)])
def test_a_common_sentinel_does_not_set_the_scale(regressor, share, levels):
    rng = np.random.default_rng(1)
    x = np.where(rng.random(1000) < share, 999, rng.choice(np.linspace(-1, 1, levels), 1000))
    log, best = choice(x)
    is_right = jfqi.fqi(regressor, log, 0.9, 3).act(log.state) == best
    assert is_right[x != 999].mean() > 0.88 and is_right[x == 999].mean() > 0.88


@pytest.mark.parametrize("regressor", SCALED.values(), ids=SCALED)
def test_a_sentinel_that_the_log_lacks_counts_as_the_nearest_end(regressor):
    fit = jfqi.fqi(regressor, choice(np.linspace(-1, 1, 1000))[0], 0.9, 3)
    np.testing.assert_allclose(fit.predict([[999, -0.5], [-1e300, 0.5]]), fit.predict([[1, -0.5], [-1, 0.5]]))
