import dataclasses
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jfqi
from jfqi.regressors import KNN, Kernel, Linear, Table
from tests import oracles
from tests.instances import balanced_log, cyc, random_mdp, trap


def test_trap_stops_at_a_bad_policy():
    mdp, F = trap()
    fit = jfqi.fqi(F, balanced_log(mdp), 0.9, 5)
    assert (fit.path.tolist(), fit.cycle_length, fit.status) == ([1] * 5, 1, "converged")
    assert jfqi.solve(mdp).value - jfqi.evaluate(mdp, fit.policy).value == pytest.approx(4)
    assert jfqi.fqi(F, balanced_log(mdp), 0.9, 5, init=F[2]).path.tolist() == [2] * 5


@pytest.mark.parametrize(("iterations", "loss"), [(1, 0), (2, 1), (7, 0), (10**9, 1), (10**9 + 1, 0)])
def test_cyc_alternates_at_no_further_cost(iterations, loss):
    mdp, F = cyc()
    fit = jfqi.fqi(F, balanced_log(mdp), 0.5, iterations)
    assert jfqi.solve(mdp).value - jfqi.evaluate(mdp, fit.policy).value == pytest.approx(loss)
    assert (fit.cycle_length, fit.status) == ((2, "cycled") if iterations > 2 else (0, "ran out"))
    assert fit.steps <= 4


def test_a_model_stands_for_unlimited_data():
    mdp, F = cyc()
    assert jfqi.fqi(F, mdp, 0.5, 3).path.tolist() == [1, 2, 1]
    mdp = random_mdp(0, endings=True, barred=True)
    table = jfqi.fqi(jfqi.regressors.Table(), mdp, 0.9, 1000).q
    np.testing.assert_allclose(table[mdp.allowed], oracles.optimal_q(mdp)[mdp.allowed], atol=1e-8)


def test_law_reuses_the_one_row():
    F = np.arange(4.0).reshape(4, 1, 1)
    ends = [jfqi.fqi(F, jfqi.Dataset([0], [0], [1], [0], [done]), 0.9, 3).path[-1] for done in (True, False)]
    np.testing.assert_array_equal(np.bincount(ends) / 2, [0, 0.5, 0, 0.5])


@given(st.integers(0, 2**31), st.integers(1, 60))
def test_the_path_is_the_repeated_argmin(seed, iterations):
    mdp = random_mdp(seed, 3, 2, gamma=1.0, barred=True)
    data = jfqi.sample(jax.random.key(seed), mdp, 8)
    F = 5 * np.random.default_rng(seed).normal(size=(25, 3, 2))
    f, path = np.zeros((3, 2)), []
    for _ in range(iterations):
        path.append(oracles.losses(F, [f], data, 1.0).argmin())
        f = F[path[-1]]
    fit = jfqi.fqi(F, data, 1.0, iterations)
    np.testing.assert_array_equal(fit.path, path)
    np.testing.assert_array_equal(fit.q, np.where(mdp.allowed, f, -np.inf))
    np.testing.assert_array_equal(fit.policy, np.where(mdp.allowed, f, -np.inf).argmax(1))
    np.testing.assert_array_equal(fit.predict([2, 0]), np.where(mdp.allowed, f, -np.inf)[[2, 0]])
    earlier = [k for k, index in enumerate(path[:-1]) if index == path[-1]]
    assert fit.cycle_length == (iterations - 1 - earlier[-1] if earlier else 0)


def test_kept_iterates_follow_the_path_eagerly_and_under_jit():
    mdp, F = cyc()
    states = np.arange(2)
    fit = jfqi.fqi(F, balanced_log(mdp), 0.5, 7, keep=True)
    np.testing.assert_array_equal([f(states) for f in fit.iterates], F[fit.path[: fit.steps]])
    traced = jax.jit(lambda F: [f(states) for f in jfqi.fqi(F, balanced_log(mdp), 0.5, 7, keep=True).iterates])(F)
    np.testing.assert_array_equal(traced, F[fit.path])
    assert jfqi.fqi(F, balanced_log(mdp), 0.5, 7).iterates is None


def test_a_finite_class_stops_on_a_tolerance_and_evaluates_a_policy():
    mdp, F = trap()
    assert jfqi.fqi(F, balanced_log(mdp), 0.9, 5, tolerance=2).steps == 1
    # Staying is worth 5, which a start at (1, 4) finds, and leaving makes staying worth 1.4.
    F = np.array([[[1, 1.4]], [[1, 5]]])
    assert jfqi.fqi(F, balanced_log(mdp), 0.9, 5, [[1, 4]], policy=[1]).values([0]) == 5
    assert jfqi.fqi(F, balanced_log(mdp), 0.9, 5, [[1, 4]], policy=[0]).q.tolist() == [[1, 1.4]]


LOG, PHI = jfqi.problems.two_state_divergence()


class LeastSquares:
    def fit(self, states, actions, targets):
        weight = np.linalg.lstsq(PHI[states], targets)[0]
        return lambda states: PHI[states] * weight[0]


LINEAR_FITS = pytest.mark.parametrize("regressor", [Linear(PHI), LeastSquares()], ids=["linear", "custom"])


def test_div_has_the_worked_weights():
    fit = jfqi.fqi(Linear(PHI), LOG, 0.9, 10, PHI, keep=True)
    assert fit.iterates[9]([0]).item() == pytest.approx(2.158925, abs=1e-6)
    np.testing.assert_allclose(fit.residuals, 0.16 * 1.08 ** np.arange(10))
    weighted = jfqi.fqi(Linear(PHI), LOG.take([0, 1, 1, 1, 1]), 0.9, 10, PHI)
    assert weighted.q[0, 0] == pytest.approx(0.617534, abs=1e-6)
    assert jfqi.fqi(Linear(PHI), LOG, 0.9, 10).q.tolist() == [[0], [0]]


@LINEAR_FITS
@pytest.mark.parametrize(("gamma", "iterations"), [(0.834, 20), (0.84, 10), (0.84, 300), (0.9, 10**9), (1, 50)])
def test_divergence_is_reported_above_five_sixths(regressor, gamma, iterations):
    fit = jfqi.fqi(regressor, LOG, gamma, iterations, 1e-20 * PHI, tolerance=1e-6)
    assert fit.status == "diverged" and fit.steps < 1000
    assert np.isnan(fit.q).all() and np.isnan(fit.predict([0])).all() and (fit.policy == -1).all()
    with pytest.raises(ValueError, match="diverged"):
        fit.act([0])


@LINEAR_FITS
@pytest.mark.parametrize("reward", [0.0, 1.0])
@pytest.mark.parametrize(("gamma", "status"), [(0.5, "converged"), (0.83, "ran out"), (0.8333, "ran out")])
def test_divergence_is_not_reported_below(regressor, reward, gamma, status):
    # With a reward, the fixed point lies far beyond every possible value.
    assert jfqi.fqi(regressor, dataclasses.replace(LOG, reward=[reward] * 2), gamma, 200, PHI).status == status


@pytest.mark.parametrize("averager", [KNN(2, features=PHI), Kernel(features=PHI)])
def test_an_averager_converges_where_least_squares_diverges(averager):
    fit = jfqi.fqi(averager, LOG, 0.9, 1000, PHI)
    assert fit.status == "converged" and abs(fit.q).max() < 1e-9


def test_growth_that_will_end_is_not_divergence():
    # Each state leads to one that has twice the next feature, so the values double until the chain runs out.
    size = 30
    features = np.concatenate([np.eye(size), 2 * np.eye(size, k=1)])
    log = jfqi.Dataset(np.arange(size), [0] * size, [0.0] * size, size + np.arange(size))
    init = features.sum(1, keepdims=True)
    early = jfqi.fqi(Linear(features), log, 0.9, 20, init)
    assert early.status == "ran out" and (np.diff(early.residuals[1:]) > 0).all()
    assert jfqi.fqi(Linear(features), log, 0.9, 100, init).status == "converged"


def test_a_sweep_over_gamma_finds_the_threshold():
    fits = jax.vmap(lambda gamma: jfqi.fqi(Linear(PHI), LOG, gamma, 100, PHI))(np.float32([0.5, 0.83, 0.84]))
    assert fits.status.tolist() == ["converged", "ran out", "diverged"]


def test_a_regressor_that_fails_or_cycles_says_so():
    class Scripted:
        def __init__(self, *values):
            self.values = itertools.cycle(values)

        def fit(self, states, actions, targets):
            value = next(self.values)
            return lambda states: np.full((len(states), 1), value)

    assert jfqi.fqi(Scripted(1, np.nan), LOG, 0.9, 10).status == "diverged"
    fit = jfqi.fqi(Scripted(1, 2, 3), LOG, 0.9, 3 * 10**6 + 2)
    assert (fit.status, fit.cycle_length, fit.q[0, 0]) == ("cycled", 3, 2)


def test_a_long_run_keeps_its_last_residuals():
    fit = jfqi.fqi(Table(), jfqi.Dataset([0], [0], [1.0], [0]), 1 - 1e-6, 2**18 + 5)
    np.testing.assert_allclose(fit.residuals, (1 - 1e-6) ** np.arange(5, 2**18 + 5), rtol=1e-8)
