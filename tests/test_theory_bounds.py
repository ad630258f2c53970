"""The formulas, against worked values and against each other."""

import math

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jfqi
from jfqi import MDP, bounds
from tests import oracles
from tests.instances import random_mdp


class Radii(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_worked_values(self):
        radii = self.variant(lambda e: bounds.radius(10, 1000, spread=1, inherent_error=e, holds_init=True))
        found = radii(np.array([0, 0.01, 0.25]))
        np.testing.assert_allclose(found.slow, [0.351135, 0.365097, 0.610979], atol=1e-6)
        np.testing.assert_allclose(found.fast, [0.282470, 0.368235, 0.754669], atol=1e-6)
        np.testing.assert_allclose(found.best, [0.282470, 0.365097, 0.610979], atol=1e-6)

    @chex.variants(with_jit=True, without_jit=True)
    def test_the_plain_form(self):
        plain = self.variant(lambda n: bounds.jiang(10, n, max_reward=1, concentrability=4, gamma=0.9, iterations=50))
        assert plain(1e8).best == pytest.approx(4.585329, rel=1e-6)
        assert plain(1e7).best == pytest.approx(12.27, abs=5e-3)
        deviation = 100 * math.sqrt(math.log(100 / 0.05) / 2e8)
        assert plain(1e8).slow == pytest.approx(20 * ((1 - 0.9**50) * 20 * (2 * deviation) ** 0.5 + 10 * 0.9**50))


def test_a_class_counts_by_its_size_alone():
    setting = {"spread": 2.0, "inherent_error": 0.1}
    assert bounds.radius(np.zeros((81, 2, 2)), 50, **setting).fast == bounds.radius(81, 50, **setting).fast
    grid = jfqi.GridClass([0.0, 1.0, 2.0], [0, 1], 2)
    assert bounds.radius(grid, 50, **setting).fast == pytest.approx(bounds.radius(81, 50, **setting).fast)
    assert bounds.hoeffding_deviation(9, 50, spread=3) == pytest.approx(9 * math.sqrt(math.log(180 / 0.05) / 100))
    assert bounds.radius(10**400, 1, **setting).best == 2


def test_the_plain_form_refuses_members_outside_its_range():
    setting = {"max_reward": 1, "concentrability": 4, "gamma": 0.5, "iterations": 5}
    for F in np.array([[0, 0], [1, 1000], [1, 1]])[..., None], jfqi.GridClass([-1.0, 0.0, 2.0], [0], 1):
        with pytest.raises(ValueError, match=r"value (1000|-1), but these bounds need members in \[0, Vmax\]"):
            bounds.jiang(F, 1000, **setting)
    inside = np.array([[[0, -np.inf]], [[2, -np.inf]]])
    assert bounds.jiang(inside, 1000, **setting).best == bounds.jiang(2, 1000, **setting).best


def test_no_coverage_means_no_bound_even_without_error():
    assert bounds.loss_bound(0.0, concentrability=np.inf, gamma=0.5, iterations=9, init_error=1) == np.inf
    assert bounds.iterations_needed(99, 0.0, concentrability=np.inf, gamma=0.5, init_error=1) == np.inf


@given(st.floats(0.01, 30), st.sampled_from([0, 1e-8, 1e-4, 0.05]), st.sampled_from([0, 0.3, 0.8]), st.integers(1, 60))
def test_rows_needed_is_the_least_that_is_enough(loss, inherent_error, gamma, iterations):
    spread = {"spread": 2.0, "inherent_error": inherent_error}
    setting = {"concentrability": 3.0, "gamma": gamma, "iterations": iterations, "init_error": 2.0}

    def bound(n):
        return bounds.loss_bound(bounds.radius(40, n, **spread).best, **setting)

    n = bounds.rows_needed(loss, 40, **spread, **setting)
    if n == np.inf:
        assert bound(1e40) > loss
    else:
        assert bound(n) <= loss * (1 + 1e-12)
        assert n == 1 or bound(n - 1) > loss * (1 - 1e-12)


@given(st.floats(0.01, 30), st.sampled_from([0, 1e-3, 0.1, 3]), st.sampled_from([0, 0.3, 0.95]))
def test_iterations_needed_is_the_least_that_is_enough(loss, eta, gamma):
    setting = {"concentrability": 3.0, "gamma": gamma, "init_error": 2.0}
    enough = np.flatnonzero(bounds.loss_bound(eta, iterations=np.arange(2000), **setting) <= loss)
    assert bounds.iterations_needed(loss, eta, **setting) == (enough[0] if len(enough) else np.inf)


def test_singh_and_yee_are_tight():
    mdp = MDP.from_outcomes([0, 0, 1], [0, 1, 0], [0, 1, 1], [1, 1, 1], [-1, 0, 0], gamma=0.5, start=[1, 0])
    P, R = oracles.dense(mdp)
    policy = jfqi.greedy_policy(mdp, R + 0.5 * P @ [1, -1])
    assert jfqi.solve(mdp).value - jfqi.evaluate(mdp, policy).value == bounds.singh_yee_v(1, 0.5) == 2
    mdp = MDP.from_arrays([[[1], [1]]], [[-2, 0]], gamma=0.5)
    result = jfqi.analyze(mdp, [[[-1.0, -1.0]]], jfqi.sample(jax.random.key(0), mdp, 9), iterations=1)
    assert result.suboptimality == result.sup_bound == bounds.singh_yee_q(1, 0.5) == 4


def test_sup_norm_errors_propagate():
    mdp, rng = random_mdp(0), np.random.default_rng(0)
    q_star, f, errors = oracles.optimal_q(mdp), np.zeros(mdp.shape), rng.random(12)
    for error in errors:
        f = oracles.backup(mdp, f) + error * rng.choice([-1, 1], mdp.shape)
    assert abs(f - q_star).max() <= bounds.propagate(errors, 0.9, abs(q_star).max())
    f = q_star + 3
    for error in errors:
        f = oracles.backup(mdp, f) + error
    assert abs(f - q_star).max() == pytest.approx(bounds.propagate(errors, 0.9, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bounds.singh_yee_q(1, 1.0), "gamma is 1.0"),
        (lambda: bounds.radius(0, 5, spread=1, inherent_error=0), "size of the class"),
        (lambda: bounds.radius(3, [5, 0], spread=1, inherent_error=0), r"n\[1\] is 0"),
        (lambda: bounds.radius(3, 5, spread=np.nan, inherent_error=0), "spread is nan"),
        (lambda: bounds.hoeffding_deviation(3, 5, spread=1, delta=1), "delta is 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_bad_traced_input_gives_nan():
    assert np.isnan(jax.jit(lambda gamma: bounds.singh_yee_q(1, gamma))(1.5))
