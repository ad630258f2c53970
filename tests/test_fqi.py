import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jfqi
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
    np.testing.assert_array_equal(fit.q, f)
    np.testing.assert_array_equal(fit.policy, np.where(mdp.allowed, f, -np.inf).argmax(1))
    np.testing.assert_array_equal(fit.predict([2, 0]), np.where(mdp.allowed, f, -np.inf)[[2, 0]])
    earlier = [k for k, index in enumerate(path[:-1]) if index == path[-1]]
    assert fit.cycle_length == (iterations - 1 - earlier[-1] if earlier else 0)
