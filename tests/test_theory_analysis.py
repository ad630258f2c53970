"""The ladder, the assumptions, and the conditions under which the guarantee is withheld."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jfqi
from jfqi import MDP, Dataset, bounds
from tests import oracles
from tests.instances import balanced_log, cyc, random_mdp, trap

KEY = jax.random.key(0)


def test_the_worked_ladder():
    mdp, F = cyc()
    result = jfqi.analyze(mdp, F, balanced_log(mdp, 2500), iterations=2, reward_range=(0, 2))
    expected = [1, 2, 4, 8, 12, 14.721349, 18.236068, 24.472136, 28, 29.500028, 29.500028]
    np.testing.assert_allclose(result.ladder, expected, atol=1e-6)
    known = result.assumptions
    assert (known.spread, known.init_error, known.inherent_error, result.norm_bound) == (4, 4, 4, 4)
    assert (result.suboptimality, result.bound, result.vacuous, result.refusals) == (1, result.ladder[9], True, ())
    assert result.sharp is None and "reward_range" in result.sharp_refusal
    # Left to the model, the values lie in [0, 3]. The rows are not random, so the sharp bound is the loss.
    own = jfqi.analyze(mdp, F, balanced_log(mdp, 2500), iterations=100_001)
    assert (*own.assumptions.value_range, own.assumptions.init_error) == pytest.approx((0, 3, 3))
    assert (own.suboptimality, own.sharp_bound, own.sharp.members.tolist()) == (0, 0, [1])


def test_realizability_is_not_enough():
    mdp, F = trap()
    result = jfqi.analyze(mdp, F, balanced_log(mdp, 50), iterations=30)
    assert (result.realizability.realizable, result.assumptions.closure.closed) == (True, False)
    assert (result.suboptimality, result.assumptions.inherent_error) == pytest.approx((4, 0.405))
    assert result.errors.estimation.max() == 0
    assert result.errors.approximation[-1] ** 2 == pytest.approx(0.405)


def test_the_spread_comes_from_the_class_and_not_from_the_rewards():
    mdp = MDP.from_outcomes([0, 1], [0, 0], [0, 0], [1, 1], [1, 1], [1, 1], gamma=0.5, start=[1, 0])
    F, rho = np.array([[0, 0], [1, 1000], [1, 1]], float)[..., None], [[0.9999], [0.0001]]
    runs = jfqi.replicate(KEY, mdp, F, 1000, iterations=1, repeats=20_000, rho=rho)
    assert np.isclose(runs.step_error**2, 99.8001).mean() == pytest.approx(0.904833, abs=0.01)
    assert bounds.radius(3, 1000, spread=2, inherent_error=0, holds_init=True).fast ** 2 == pytest.approx(
        0.218048, 1e-5
    )
    assert (runs.assumptions.spread, runs.radius_failures.best[0]) == (999, 0)


def random_instance(seed, closed, gamma):
    """Endings, rewards of both signs and barred actions. Shapes stay fixed, so that examples share compilations."""
    rng, (S, A) = np.random.default_rng(seed), (4, 2)
    P = rng.dirichlet(np.full(S + 1, 0.4), (S + 1, A))
    if closed:
        P = P * (np.arange(S + 1)[None] > np.arange(S + 1)[:, None])[:, None] + 1e-3 * (np.arange(S + 1) == S)
    allowed = (rng.random((S + 1, A)) < 0.7) | np.eye(A, dtype=bool)[rng.integers(A, size=S + 1)]
    options = {"terminal": np.arange(S + 1) == S, "allowed": allowed, "start": rng.dirichlet(np.ones(S + 1))}
    mdp = MDP.from_arrays(P / P.sum(2, keepdims=True), rng.uniform(-1, 1, P.shape), gamma=gamma, **options)
    seeds = oracles.optimal_q(mdp) + rng.normal(size=(10, S + 1, A)) * rng.choice([0.05, 0.3, 1], (10, 1, 1))
    F = np.concatenate([oracles.orbit(mdp, 5, seed) for seed in seeds[:2]]) if closed else seeds
    rho = rng.uniform(0.05, 1, mdp.shape) * mdp.allowed
    return mdp, np.where(mdp.allowed, F, 99.0), rho / rho.sum(), rng.normal(size=mdp.shape) * (seed % 2)


@given(st.integers(0, 10**6), st.booleans(), st.sampled_from([0, 0.5, 0.9]), st.integers(1, 12))
def test_the_deterministic_rungs_are_in_order(seed, closed, gamma, iterations):
    mdp, F, rho, init = random_instance(seed, closed, gamma)
    data = jfqi.sample(jax.random.key(seed), mdp, 60, rho)
    result = jfqi.analyze(mdp, F, data, rho=rho, iterations=iterations, init=init, sharp=False)
    ladder, errors, tiny = result.ladder, result.errors, 1e-9
    assert np.isfinite(ladder).all()
    assert (np.delete(np.diff(ladder), 8) >= -tiny).all()
    assert ladder[2] - tiny <= result.norm_bound <= ladder[6] + tiny
    assert result.assumptions.closure.closed or not closed

    q_star = oracles.optimal_q(mdp)
    loss = mdp.start @ (oracles.values(q_star, mdp.allowed) - oracles.policy_values(mdp, result.fit.policy))
    assert (result.suboptimality, ladder[0], result.regret.sum()) == pytest.approx((loss,) * 3, abs=tiny)
    assert loss <= min(result.residual_bound, result.sup_bound) + tiny
    assert (result.value_gap <= result.value_gap_bound + tiny).all()
    assert result.discounted_bound <= result.bound

    targets = np.concatenate([F, init[None]])
    distances, losses = oracles.distances(F, targets, mdp, rho), oracles.losses(F, targets, data, gamma)
    before = np.append([len(F)], result.fit.path[:-1])
    np.testing.assert_allclose(errors.total**2, distances[before, result.fit.path], atol=tiny)
    np.testing.assert_allclose(errors.approximation**2, distances[before].min(1), atol=tiny)
    assert (errors.total <= errors.estimation + errors.approximation + tiny).all()
    assert result.assumptions.inherent_error == pytest.approx(distances.min(1).max())
    assert result.worst_error**2 == pytest.approx(distances[np.arange(len(targets)), losses.argmin(1)].max())

    residuals, mass = every_residual(mdp, F, targets, rho)
    assert result.deviation == pytest.approx(abs(losses - residuals**2 @ mass).max())
    assert abs(residuals).max() == pytest.approx(result.assumptions.spread)
    assert abs(init - q_star)[mdp.allowed].max() <= result.assumptions.init_error + tiny


def every_residual(mdp, F, targets, rho):
    """f(s, a) − y for each target, member and possible row, and each row's chance."""
    o = jax.tree.map(lambda column: column[mdp.outcomes.probability > 0], mdp.outcomes)
    y = o.reward + mdp.gamma * ~o.done * oracles.values(targets, mdp.allowed)[:, o.next_state]
    return F.reshape(len(F), -1)[None, :, o.pair] - y[:, None], rho.ravel()[o.pair] * o.probability


def test_a_pair_without_data_voids_the_bound_even_without_error():
    mdp, _ = cyc()
    F, rho = jfqi.closed_class(mdp), [[0.25, 0.25], [0, 0.5]]
    F = F[[-1, 0, 1]]
    result = jfqi.analyze(mdp, F, balanced_log(mdp).take([0, 1, 3, 3]), rho=rho, iterations=2)
    assert result.errors.total.max() == 0
    assert np.isfinite(result.ladder).tolist() == [True] * 5 + [False] * 6
    assert "action 0 in the reachable state 1" in result.refusals[0]


@pytest.fixture(scope="module")
def chain():
    mdp = jfqi.problems.chain(2, slip=0.3, gamma=0.5)
    return mdp, jfqi.closed_class(mdp), jfqi.sample(KEY, mdp, 40_000)


def test_a_log_that_refutes_the_stated_law_gets_no_guarantee(chain):
    mdp, F, data = chain
    skewed, other = np.array([[0.3, 0.2], [0.25, 0.25]]), jfqi.problems.chain(2, slip=0.4, gamma=0.5)
    logs = {
        "not drawn from rho: state 0": jfqi.sample(KEY, mdp, 40_000, skewed),
        "not drawn from rho": data.take(np.tile(np.arange(40), 1000)),
        "does not follow the model: state 0, action 1 leads": jfqi.sample(KEY, other, 40_000),
        "does not follow the model: state 0, action 0 pays": dataclasses.replace(data, reward=data.reward**2),
        "declare their `reward_range`": dataclasses.replace(data, reward=data.reward + 0.01 * np.sin(range(40_000))),
        "pass independent=True": jfqi.count(data),
    }
    for reason, log in logs.items():
        result = jfqi.analyze(mdp, F, log, iterations=20)
        assert reason in result.refusals[0]
        assert result.bound == result.discounted_bound == result.radius.best == result.deviation_bound == np.inf
        assert np.isfinite(result.ladder[:9]).all()
    honest = jfqi.analyze(mdp, F, data, iterations=20)
    assert honest.worst_loss == pytest.approx(0.245 - 0.035) and honest.bound < 1 and honest.vacuous
    assert jfqi.analyze(mdp, F, jfqi.count(data), iterations=20, independent=True).bound == honest.bound
    narrow = dataclasses.replace(data, reward=data.reward.astype(np.float32))
    assert jfqi.analyze(mdp, F, narrow, iterations=20).bound == honest.bound
    assert not jfqi.analyze(mdp, F, logs["not drawn from rho: state 0"], rho=skewed, iterations=20).refusals
    declared = jfqi.analyze(mdp, F, logs["declare their `reward_range`"], iterations=20, reward_range=(-0.1, 1.1))
    assert honest.bound < declared.bound < np.inf


def test_a_trajectory_without_its_episode_column_is_not_independent_rows(chain):
    # The walk visits both states and actions evenly, so its counts alone look like independent rows.
    mdp = MDP.from_arrays(np.full((2, 2, 2), 0.5), [[0, 1], [1, 0]], gamma=0.5)
    F, trip = jfqi.solve(mdp).q[None], jfqi.rollout(KEY, mdp, np.full((2, 2), 0.5), 1, 500)
    rows = dataclasses.replace(trip, episode=None)
    result = jfqi.analyze(mdp, F, rows, iterations=20)
    assert result.bound == np.inf and "look like trajectories" in result.refusals[0]
    assert jfqi.analyze(mdp, F, rows, iterations=20, independent=True).bound < np.inf
    mdp, F, data = chain
    assert not jfqi.analyze(mdp, F, data.take(np.lexsort((data.next_state, data.state))), iterations=20).refusals


def test_trajectories_count_as_episodes(chain):
    mdp, F, _ = chain
    behaviour = np.full((2, 2), 0.5)
    data = jfqi.rollout(KEY, mdp, behaviour, 5000, 2)
    result = jfqi.analyze(mdp, F, data, iterations=20, behaviour=behaviour, horizon=2)
    rho = np.array([[0.5, 0.5], [0.175, 0.175]]) / 2
    np.testing.assert_allclose(result.rho, rho)
    assert (result.n, result.episodic, result.refusals) == (5000, True, ())
    assert result.assumptions.coverage.upper == pytest.approx(0.7 / rho[1, 0])
    u = result.assumptions.spread**2 * math.log(len(F) ** 2 / 0.05) / 5000
    assert result.radius.fast == pytest.approx((2 * u) ** 0.5 + (10 * u / 3) ** 0.5)
    residuals, mass = every_residual(mdp, F, F, rho)
    losses = oracles.losses(F, F, data, 0.5) * len(data) / (5000 * 2)
    assert result.deviation == pytest.approx(abs(losses - residuals**2 @ mass).max())
    assert jfqi.analyze(mdp, F, data, iterations=20, rho=rho, horizon=2).bound == pytest.approx(result.bound)
    assert "made of episodes" in jfqi.analyze(mdp, F, data, iterations=20).refusals[0]
    assert "not drawn from rho" in jfqi.analyze(mdp, F, data, iterations=20, rho=rho / rho.sum(), horizon=2).refusals[0]


def test_gamma_one_keeps_the_exact_quantities():
    mdp, F = cyc()
    ending = jfqi.analyze(mdp.with_gamma(1), F, balanced_log(mdp, 5), iterations=2)
    assert ending.ladder[0] == ending.suboptimality == 2
    # Two steps, each with c = 4: errors are felt 2 + 1 times by each of two policies, and f₀ is forgotten.
    assert ending.bound == pytest.approx(2 * 3 * 2 * ending.radius.best)
    idle = MDP.from_outcomes([0, 0], [0, 1], [0, 0], [1, 1], [1, 0], [True, False], gamma=1)
    result = jfqi.analyze(idle, [[[0, 0]], [[1, 0]], [[1, 1]]], balanced_log(idle, 5), iterations=2)
    assert (np.diff(result.ladder[:4]) >= 0).all()
    assert np.isfinite(result.ladder).tolist() == [True] * 4 + [False] * 7
    assert "gamma is 1" in result.refusals[0]
    loop = MDP.from_outcomes([0, 0], [0, 1], [0, 0], [1, 1], [-1, -1], [False, True], gamma=1)
    endless = jfqi.analyze(loop, np.zeros((3, 1, 2)), balanced_log(loop), iterations=2)
    assert (endless.suboptimality, endless.ladder.min(), endless.optimal_value) == (np.inf, np.inf, -1)


@pytest.mark.parametrize("reward", [0, 1])
def test_the_ladder_under_constant_rewards(reward):
    # For a reward of 1: Q* = D₀ = 2, d = 2, every iterate is 0 with η = B = ε = 1, C = 2 and I₀ = 2.
    mdp = MDP.from_outcomes([0, 0], [0, 1], [0, 0], [1, 1], [reward] * 2, gamma=0.5)
    result = jfqi.analyze(mdp, np.zeros((3, 1, 2)), balanced_log(mdp), iterations=2)
    slow = math.sqrt(1 + math.sqrt(math.log(9 / 0.05)))
    expected = [0, 0, 8, 8, 8, *[6 * math.sqrt(2) + 2] * 5, 6 * math.sqrt(2) * slow + 2]
    np.testing.assert_allclose(result.ladder, reward * np.array(expected))
    assert result.worst_loss == 0 and result.vacuous


def test_a_grid_stands_in_for_its_stack(chain):
    mdp, _, data = chain
    grid = jfqi.GridClass([0.05, 0.3, 0.7], [0, 1], 2)
    whole, stacked = (jfqi.analyze(mdp, F, data, iterations=7) for F in (grid, grid.stack()))
    np.testing.assert_allclose(whole.ladder[:9], stacked.ladder[:9])
    assert whole.bound >= stacked.bound * (1 - 1e-12)
    fine = jfqi.analyze(mdp, jfqi.GridClass(np.linspace(0, 1, 201), [0, 1], 2), data, iterations=7)
    assert np.isnan(fine.ladder).tolist() == [False] * 8 + [True, False, False]
    known = fine.assumptions
    assert known.inherent_error >= known.closure.upper > 0
    expected = bounds.radius(201**4, len(data), spread=1, inherent_error=known.inherent_error)
    assert fine.radius.fast == pytest.approx(expected.fast)


def test_the_model_bars_actions_for_a_log_that_does_not():
    mdp = MDP.from_arrays([[[1.0], [1.0]]], [[-1, -np.inf]], gamma=0.5)
    F = np.array([[[-1.0, 50]], [[-1.5, 50]], [[-2, 50]]])
    result = jfqi.analyze(mdp, F, Dataset([0], [0], [-1.0], [0]), iterations=2)
    assert (result.fit.path.tolist(), result.suboptimality) == ([0, 1], 0)
    with pytest.raises(ValueError, match="does not allow: state 0, action 1"):
        jfqi.analyze(mdp, F, Dataset([0], [1], [-1.0], [0]), iterations=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delta": 0}, "delta is 0"),
        ({"reward_range": (0, 0.5)}, "the model pays from 0.0 to 1.0"),
        ({"horizon": 3}, "no `episode` column"),
        ({"iterations": 10**7}, "over the limit"),
        ({"mdp": random_mdp(0)}, "but must have"),
    ],
)
def test_bad_input_is_named(chain, options, message):
    with pytest.raises(ValueError, match=message):
        jfqi.analyze(**dict(zip(("mdp", "F", "data"), chain, strict=True)) | {"iterations": 2} | options)
