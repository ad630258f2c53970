import itertools
import pickle

import gymnasium
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jfqi
from jfqi import MDP, problems
from tests import oracles
from tests.instances import icu_sepsis, random_mdp


def test_icu_sepsis():
    mdp, clinicians = icu_sepsis(gamma=1)
    uniform = np.full(mdp.shape, 1 / 25)
    returns = [jfqi.solve(mdp).value, jfqi.evaluate(mdp, clinicians).value, jfqi.evaluate(mdp, uniform).value]
    np.testing.assert_allclose(returns, [0.875142, 0.781845, 0.780071], atol=5e-7)
    assert jfqi.solve(mdp.with_gamma(0.99)).value == pytest.approx(0.8013343903, abs=1e-9)


@pytest.mark.parametrize(
    ("name", "gamma", "value", "digits"),
    [
        ("FrozenLake-v1", 0.99, 0.5420259320, 1e-9),
        ("FrozenLake-v1", 1, 14 / 17, 1e-12),
        ("CliffWalking-v1", 0.9, -7.458134, 1e-6),
        ("CliffWalking-v1", 1, -13, 1e-12),
    ],
)
def test_gymnasium(name, gamma, value, digits):
    mdp = MDP.from_gymnasium(gymnasium.make(name), gamma=gamma)
    solution = jfqi.solve(mdp)
    assert solution.value == pytest.approx(value, abs=digits)
    assert jfqi.evaluate(mdp, solution.policy).value == pytest.approx(value, abs=digits)


def test_forest():
    P = [[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3]
    mdp = MDP.from_arrays(P, [[0, 0], [0, 1], [4, 2]], gamma=0.9, layout="ass")
    np.testing.assert_allclose(jfqi.solve(mdp).v, [26.244, 29.484, 33.484], atol=1e-12)


def test_riverswim():
    values = [56687.648917, 58596.323965, 61205.489182, 64136.001802, 67272.300683, 70582.794272]
    np.testing.assert_allclose(jfqi.solve(problems.riverswim()).v, values, atol=1e-6, rtol=0)


def test_small_problems_have_their_closed_forms():
    assert jfqi.solve(problems.gridworld(3, 4, slip=0)).value == pytest.approx(0.9**4)
    assert jfqi.solve(problems.chain(5, slip=0.1)).value == pytest.approx(0.9**4 * 0.9**5)


def test_float32_thirds_and_repeated_outcomes():
    thirds = MDP.from_arrays(np.full((3, 1, 3), 1 / 3, np.float32), np.ones((3, 1)), gamma=0.999)
    np.testing.assert_allclose(jfqi.solve(thirds).v, 1000, rtol=1e-12)
    twice = MDP.from_outcomes([0, 0], [0, 0], [0, 0], [0.5, 0.5], [1, 1], gamma=0.5)
    assert jfqi.solve(twice).value == 2


@pytest.mark.parametrize("bar", [{"R": [[-1, 9]], "allowed": [[1, 0]]}, {"R": [[-1, -np.inf]]}])
def test_a_barred_action_never_enters_a_max(bar):
    solution = jfqi.solve(MDP.from_arrays([[[1], [0]]], gamma=0.5, **bar))
    assert (solution.q.tolist(), solution.v, solution.policy) == ([[-2, -np.inf]], -2, 0)


def one_state(loop, leave):
    return MDP.from_outcomes([0, 0], [0, 1], [0, 0], [1, 1], [loop, leave], [False, True], gamma=1)


def test_loops_at_gamma_one():
    assert jfqi.solve(one_state(-1, -1)).q.tolist() == [[-2, -1]]
    assert jfqi.evaluate(one_state(-1, -1), [0]).q.tolist() == [[-np.inf, -1]]
    for leave, value, action in ((-1, 0, 0), (1, 1, 1)):
        solution = jfqi.solve(one_state(0, leave))
        assert (solution.value, solution.policy) == (value, action)
    for mdp in (one_state(1, 5), *(MDP.from_arrays([[[1]]], [[r]], gamma=1) for r in (1, -1))):
        with pytest.raises(ValueError, match="unbounded"):
            jfqi.solve(mdp)
    with pytest.raises(ValueError, match="unbounded"):
        jfqi.evaluate(one_state(1, 5), [0])


@given(st.integers(0, 2**31))
def test_gamma_one_matches_brute_force_over_policies(seed):
    rng = np.random.default_rng(seed)
    state, action, _ = np.indices((4, 2, 2)).reshape(3, -1)
    done = rng.random(16) < 0.2
    reward = np.where(done, rng.integers(-3, 4, 16), -1.0 * (rng.random(16) < 0.3))
    mdp = MDP.from_outcomes(state, action, rng.integers(4, size=16), np.full(16, 0.5), reward, done, gamma=1)
    P, R = oracles.dense(mdp)
    totals = []
    for policy in itertools.product(range(2), repeat=4):
        step = np.block([[P[range(4), policy], R[range(4), policy][:, None]], [np.zeros((1, 4)), np.ones((1, 1))]])
        total = np.linalg.matrix_power(step, 2**24)[:4, 4]
        totals.append(np.where(total < -1e4, -np.inf, total))
        np.testing.assert_allclose(jfqi.evaluate(mdp, policy).v, totals[-1], atol=1e-9)
    best = np.max(totals, axis=0)
    if np.isfinite(best).all():
        np.testing.assert_allclose(jfqi.evaluate(mdp, jfqi.solve(mdp).policy).v, best, atol=1e-9)
    else:
        with pytest.raises(ValueError, match="unbounded"):
            jfqi.solve(mdp)


def test_values_are_right_where_stopping_on_the_span_is_not():
    mdp = MDP.from_arrays([[[0.6, 0.4]], [[0.4, 0.6]]], [[1], [0]], gamma=0.99)
    np.testing.assert_allclose(jfqi.solve(mdp).v, [50.62344, 49.37656], atol=1e-5)


@pytest.mark.parametrize("reward", [0, 1])
def test_constant_rewards(reward):
    mdp = MDP.from_arrays(np.full((2, 2, 2), 0.5), np.full((2, 2), reward), gamma=0.9)
    np.testing.assert_allclose(jfqi.solve(mdp).v, 10 * reward)


@given(st.integers(0, 2**31), st.sampled_from([0, 0.5, 0.99]))
def test_solve_and_evaluate_match_the_oracles(seed, gamma):
    mdp = random_mdp(seed, gamma=gamma, endings=True, barred=True)
    np.testing.assert_allclose(jfqi.solve(mdp).q[mdp.allowed], oracles.optimal_q(mdp)[mdp.allowed], atol=1e-11)
    policy = mdp.allowed / mdp.allowed.sum(1, keepdims=True)
    np.testing.assert_allclose(jfqi.evaluate(mdp, policy).v, oracles.policy_values(mdp, policy), atol=1e-11)


@pytest.mark.parametrize(
    "build",
    [
        lambda: problems.random_sparse(jax.random.key(0), 100_000, 2, gamma=0.99),
        lambda: problems.gridworld(40, 40, gamma=0.999),
        lambda: problems.gridworld(40, 40, gamma=1),
        lambda: problems.riverswim(1500),
        lambda: problems.chain(3000, slip=1e-4, gamma=1),
    ],
)
def test_large_sparse_models_satisfy_the_bellman_equation(build):
    mdp = build()
    solution, o = jfqi.solve(mdp), mdp.outcomes
    q = np.bincount(o.pair, o.probability * (o.reward + mdp.gamma * ~o.done * solution.v[o.next_state]))
    best = q.reshape(-1, mdp.num_actions).max(1)
    scale = np.abs(best).max()
    np.testing.assert_allclose(solution.v[: len(best)], best, atol=1e-13 * scale, rtol=0)
    np.testing.assert_allclose(jfqi.evaluate(mdp, solution.policy).v, solution.v, atol=1e-10 * scale, rtol=0)


def test_a_pickled_model_keeps_its_precision():
    mdp = random_mdp(0, 300, 3)
    value = jfqi.solve(mdp).value
    assert jfqi.solve(pickle.loads(pickle.dumps(mdp))).value == value


def test_samples_follow_rho_and_the_model():
    mdp = random_mdp(0, 3, 2, endings=True)
    rho = np.array([[0.5, 0], [0.1, 0.1], [0.05, 0.25]])
    data = jfqi.sample(jax.random.key(0), mdp, 200_000, rho)
    counts = jfqi.count(data)
    np.testing.assert_allclose(counts.rho, rho, atol=0.004)
    for counted, true in zip(oracles.dense(counts.as_mdp(0.9)), oracles.dense(mdp), strict=True):
        np.testing.assert_allclose(counted[rho > 0], true[rho > 0], atol=0.02)
    assert set(data.reward) <= set(mdp.outcomes.reward)


def test_rollouts_are_trajectories_whose_returns_average_to_the_value():
    mdp, policy = problems.gridworld(3, 3, gamma=0.95), np.full((9, 4), 0.25)
    data = jfqi.rollout(jax.random.key(0), mdp, policy, 5000, 1000)
    same = data.episode[1:] == data.episode[:-1]
    np.testing.assert_array_equal(data.state[1:], np.where(same, data.next_state[:-1], 0))
    np.testing.assert_array_equal(data.done, np.append(~same, True))
    mean = np.mean(0.95 ** (np.bincount(data.episode) - 1))
    assert mean == pytest.approx(jfqi.evaluate(mdp, policy).value, abs=0.012)


def test_a_horizon_cuts_without_ending():
    data = jfqi.rollout(jax.random.key(0), problems.riverswim(), np.ones(6, int), 3, 40)
    assert np.bincount(data.episode).tolist() == [40] * 3 and not data.done.any()


def test_a_log_counted_in_parts_gives_the_same_losses():
    data = jfqi.sample(jax.random.key(0), random_mdp(0, 60, 3, endings=True), 3000)
    parts = (data.take(slice(start, start + 700)) for start in range(0, 3000, 700))
    F = np.random.default_rng(0).normal(size=(3, 60, 3))
    losses = jfqi.empirical_loss(F, F, jfqi.count(parts, (60, 3)), 0.9)
    np.testing.assert_allclose(losses, oracles.losses(F, F, data, 0.9), rtol=1e-13)
