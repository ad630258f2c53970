"""The analysis of a fixed policy, of episodes that must end, of unlimited data and of a linear class."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jfqi
from jfqi import MDP, bounds
from jfqi._classes.decoys import path_with_decoys
from jfqi._theory import expansion
from jfqi._theory.uniform import largest_sum
from jfqi.regressors import KNN, Linear
from tests import oracles
from tests.instances import balanced_log, random_mdp, random_policy, trap

KEY = jax.random.key(0)
TINY = 1e-9


def ending_mdp(seed, gamma):
    """Every pair ends with some chance, and the states form cycles."""
    rng = np.random.default_rng(seed)
    P = rng.dirichlet(np.ones(5), (5, 2))
    start = [*rng.dirichlet(np.ones(4)), 0]
    mdp = MDP.from_arrays(P, rng.uniform(-1, 1, P.shape), gamma=gamma, terminal=np.arange(5) == 4, start=start)
    rho = rng.uniform(0.1, 1, mdp.shape) * mdp.allowed
    return mdp, rng.normal(size=(10, 5, 2)) * mdp.allowed, rho / rho.sum()


def laws(mdp, policy, steps):
    found = [mdp.start[:, None] * policy]
    while len(found) < steps:
        found.append(np.einsum("sa,sat->t", found[-1], oracles.dense(mdp)[0])[:, None] * policy)
    return np.array(found)


@pytest.mark.parametrize(("seed", "gamma"), [(0, 0.9), (1, 1), (2, 0.5), (3, 1)])
def test_the_analysis_of_a_policy(seed, gamma):
    mdp, F, rho = ending_mdp(seed, gamma)
    policy = random_policy(seed, mdp)
    data = jfqi.sample(jax.random.key(seed), mdp, 60, rho)
    result = jfqi.analyze(mdp, F, data, rho=rho, iterations=4, policy=policy)
    truth = mdp.start @ oracles.policy_values(mdp, policy)
    losses = abs(oracles.values(F, policy=policy) @ mdp.start - truth)
    path = result.fit.path
    assert (result.optimal_value, result.suboptimality) == pytest.approx((truth, losses[path[-1]]))
    assert result.worst_loss == pytest.approx(losses.max())
    assert result.sharp_bound == pytest.approx(losses[result.sharp.members].max())
    assert (np.delete(np.diff(result.ladder), 8) >= -TINY).all() and np.isfinite(result.ladder).all()
    assert result.suboptimality <= min(result.norm_bound, result.residual_bound, result.sup_bound) + TINY

    targets = np.concatenate([F, 0 * F[:1]])
    distances = oracles.distances(F, targets, mdp, rho, policy)
    before = np.append([len(F)], path[:-1])
    assert_allclose(result.errors.approximation**2, distances[before].min(1))
    chosen = oracles.losses(F, targets, data, gamma, policy).argmin(1)
    assert result.worst_error**2 == pytest.approx(distances[np.arange(11), chosen].max())
    chi = np.sqrt((laws(mdp, policy, 4)[:, :4] ** 2 / rho[:4]).sum((1, 2)))
    felt = gamma ** np.arange(4) * chi @ np.sqrt(distances[before, path])[::-1]
    assert result.ladder[5] - result.assumptions.init_term(gamma, 4) == pytest.approx(felt)


def test_only_a_policys_own_pairs_need_data():
    mdp, _, rho = ending_mdp(0, 0.9)
    policy = np.array([[1, 0], [0.3, 0.7], [0, 1], [0.5, 0.5], [0, 0]])
    rho = rho * (policy > 0) / rho[policy > 0].sum()
    found = jfqi.concentrability(mdp, rho, policy=policy)
    ratios = (laws(mdp, policy, 200)[:, policy > 0] / rho[policy > 0]).max(1)
    assert jfqi.concentrability(mdp, rho).upper == np.inf
    assert (found.lower, found.upper) == pytest.approx((ratios.max(),) * 2)
    assert_allclose(found.per_step, ratios[: found.horizon + 1])
    assert len(jfqi.concentrability(mdp, rho, policy=mdp.allowed / 2).uncovered) == (policy[:4] == 0).sum()


@pytest.mark.parametrize("seed", range(3))
def test_episodes_that_must_end_get_a_bound_at_gamma_one(seed):
    mdp, F, rho = ending_mdp(seed, 1)
    result = jfqi.analyze(mdp, F, jfqi.sample(KEY, mdp, 60, rho), rho=rho, iterations=6, sharp=False)
    assert np.isfinite(result.ladder).all() and not result.refusals
    assert (np.delete(np.diff(result.ladder), 8) >= -TINY).all()
    assert result.ladder[6] - TINY <= result.discounted_bound <= result.bound
    assert result.suboptimality <= result.residual_bound < np.inf
    rows = result.rows_needed(1.01 * result.bound)
    known = result.assumptions
    assert known.loss_bound(known.radius(rows, 0.05).best, 1, 6) <= 1.01 * result.bound and rows <= 60


@pytest.mark.parametrize("mdp", [ending_mdp(0, 1)[0], jfqi.problems.random_walk(9), jfqi.problems.chain(3, gamma=1)])
def test_the_chance_of_going_on_is_bounded_for_all_time(mdp):
    P = oracles.dense(mdp)[0]
    w = 1.0 * ~mdp.terminal
    chances = []
    for _ in range(1000):
        chances.append(mdp.start @ w)
        w = (P @ w).max(1)
    survival = jfqi.concentrability(mdp).survival
    assert (survival.terms(1000) >= chances).all()
    assert survival.remainders().at(0) == pytest.approx(sum(chances), rel=1e-4)


def test_unlimited_data_under_any_rho():
    mdp, F, rho = ending_mdp(4, 0.9)
    rho = rho**4 / (rho**4).sum()
    successor = oracles.distances(F, F, mdp, rho).argmin(1)
    assert (successor != oracles.distances(F, F, mdp).argmin(1)).any()
    assert [jfqi.fqi(F, mdp, 0.9, 1, f, rho=rho).path[0] for f in F] == successor.tolist()
    result = jfqi.analyze(mdp, F, rho=rho, iterations=4, init=F[0])
    assert result.fit.path[0] == successor[0]
    assert (result.errors.estimation.max(), result.deviation, result.n) == (0, 0, np.inf)
    assert result.bound == pytest.approx(result.ladder[8]) and result.sharp_bound == result.suboptimality
    assert result.verdict.startswith("With unlimited data")
    with pytest.raises(jfqi.InputError, match="a log has its own weights"):
        jfqi.fqi(F, jfqi.sample(KEY, mdp, 60), 0.9, 1, rho=rho)
    with pytest.raises(jfqi.InputError, match="another model"):
        jfqi.analyze(mdp, F, ending_mdp(5, 0.9)[0], iterations=4)


def test_a_linear_class_diverges_or_not_by_rho():
    mdp = MDP.from_outcomes([0, 1], [0, 0], [1, 1], [1, 1], [0, 0], gamma=0.9)
    features = np.array([[1.0], [2.0]])
    fit = jfqi.fqi(Linear(features), mdp, 0.9, 10, init=features, rho=[[0.2], [0.8]])
    assert fit.q[0, 0] == pytest.approx(0.617534, abs=1e-6)
    result = jfqi.analyze(mdp, Linear(features), iterations=1000, init=features)
    assert "the fits diverge" in result.verdict and result.realizability.realizable
    assert_allclose(result.errors.distance[:10], 1.08 ** np.arange(1, 11) * 2.5**0.5)


def test_the_errors_of_a_linear_class_add_in_squares():
    mdp, _, rho = ending_mdp(0, 0.5)
    features = np.random.default_rng(0).normal(size=(5, 2, 3))
    data = jfqi.sample(KEY, mdp, 60, rho)
    result = jfqi.analyze(mdp, Linear(features), data, rho=rho, iterations=3)
    errors = result.errors
    assert_allclose(errors.total**2, errors.estimation**2 + errors.approximation**2)
    root = np.sqrt(rho).ravel()
    tables = [np.zeros(mdp.shape), *(f.table for f in result.fit.iterates[:2])]
    backups = np.array([oracles.backup(mdp, f).ravel() * root for f in tables]).T
    assert_allclose(errors.approximation**2, np.linalg.lstsq(features.reshape(10, 3) * root[:, None], backups)[1])
    assert errors.estimation.min() > 0 and not result.realizability.realizable
    assert (np.diff(result.ladder[:8]) >= -TINY).all() and result.bound == result.sharp_bound == np.inf
    assert_allclose(jfqi.fqi(Linear(features), jfqi.count(data), 0.5, 3).q, result.fit.q)
    with pytest.raises(jfqi.InputError, match="not a finite class"):
        jfqi.analyze(mdp, KNN(), data, iterations=3)


def test_the_rest_runs_without_the_sharp_bound():
    mdp, _ = trap()
    result = jfqi.analyze(mdp, jfqi.GridClass(np.linspace(0, 5, 1001), [0], 2), balanced_log(mdp), iterations=99)
    assert (result.sharp, result.sharp_bound, result.suboptimality) == (None, np.inf, 0)
    assert "No sharp guarantee: the class has 1,002,001 members" in result.verdict


@pytest.mark.parametrize(("rank", "share"), [(3, 0.2), (40, 1.2)])
def test_the_largest_deviation_skips_most_pairs_of_a_structured_class(rank, share):
    rng = np.random.default_rng(0)
    left, right = (rng.normal(size=(2000, rank)) @ rng.normal(size=(rank, 40)) for _ in range(2))
    own, other = rng.normal(size=(2, 2000))
    largest, formed = largest_sum(own, left, other, right, 0.0)
    assert largest == pytest.approx((own[:, None] + other + left @ right.T).max(), rel=1e-12)
    assert formed < share * 2000**2


@pytest.mark.parametrize("rows", [5, 300])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_the_maxima_over_a_class_break_ties_as_the_definition_does(rows, offset, monkeypatch):
    mdp, F, rho = ending_mdp(0, 0.9)
    F = offset * (np.arange(10) > 4)[:, None, None] + F[[0, 1, 0, 2, 1, 3, 3, 4, 4, 3]]
    F[[2, 6], 0, 0] += 3
    F[9] += 1e-7
    data = jfqi.sample(KEY, mdp, rows, rho)
    targets = np.concatenate([F, 0 * F[:1]])
    distances = oracles.distances(F, targets, mdp, rho)
    chosen = jfqi.empirical_update(F, targets, data, 0.9).index
    for work in (expansion._PRODUCT_WORK, 0)[: 1 + (rows == 5)]:
        monkeypatch.setattr(expansion, "_PRODUCT_WORK", work)
        result = jfqi.analyze(mdp, F, data, rho=rho, iterations=2, sharp=False)
        assert result.assumptions.closure.nearest.tolist() == distances[:10].argmin(1).tolist()
        assert result.worst_error**2 == pytest.approx(distances[np.arange(11), chosen].max(), rel=1e-12)


def test_states_that_are_dropped_from_the_sweep_change_nothing():
    mdp = random_mdp(0, S=30, branching=8, endings=True)
    P = oracles.dense(mdp)[0]
    W = np.eye(30)
    found = jfqi.concentrability(mdp, horizon=64)
    for c in found.per_step:
        assert c == pytest.approx(90 * (mdp.start @ W).max(), rel=1e-12)
        W = (P @ W).max(1)


def test_the_default_class_is_closed_and_needs_rows():
    mdp = jfqi.problems.gridworld(3, 3, slip=0, gamma=0.9)
    F = path_with_decoys(mdp, 200, 50)
    assert len(F) <= 200 and oracles.distances(F, F, mdp).min(1).max() < 1e-30
    losses = {}
    for n in (10, 1000):
        logs = [jfqi.sample(key, mdp, n) for key in jax.random.split(KEY, 10)]
        last = [F[iterate(F, log)] for log in logs]
        losses[n] = [0.9**3 - oracles.policy_values(mdp, f.argmax(1))[0] > TINY for f in last]
    assert sum(losses[10]) >= 7 and sum(losses[1000]) == 0


def iterate(F, log):
    f = 0 * F[0]
    for _ in range(8):
        index = oracles.losses(F, [f], log, 0.9).argmin()
        f = F[index]
    return index


def test_lemma_one_for_any_two_functions():
    mdp = random_mdp(0, S=40, barred=True)
    f, g = np.random.default_rng(0).normal(size=(2, *mdp.shape))
    found = bounds.value_gap(mdp, np.where(mdp.allowed, f, -np.inf), g)
    assert_allclose(found.gap, abs(oracles.values(f, mdp.allowed) - oracles.values(g, mdp.allowed)))
    assert_allclose(found.bound, abs(f - g)[np.arange(40), np.where(mdp.allowed, np.maximum(f, g), -9).argmax(1)])
    assert (found.gap <= found.bound).all()
    assert np.isnan(jax.jit(lambda f: bounds.value_gap(mdp, f, g).bound)(f * np.nan)).all()


def test_singh_and_yees_bound_is_tight_for_the_greedy_policy_of_a_v():
    mdp = MDP.from_outcomes([0, 0, 1], [0, 1, 0], [0, 1, 1], [1, 1, 1], [-1, 0, 0], gamma=0.5, start=[1, 0])
    assert -jfqi.evaluate(mdp, jfqi.greedy_policy(mdp, [1, -1])).value == pytest.approx(bounds.singh_yee_v(1, 0.5))
    assert jfqi.greedy_policy(mdp, [0.9, -1]).tolist() == [1, 0]
    with pytest.raises(jfqi.InputError, match=r"v has shape \(3,\)"):
        jfqi.greedy_policy(mdp, [1, 2, 3])


def test_behaviour_that_changes_with_time():
    mdp = MDP.from_arrays([[[1.0], [1.0]]], [[1.0, 4.0]], gamma=0.5)
    rules = [[1], [0], [1]]
    assert jfqi.rollout(KEY, mdp, rules, 2, 3).action.tolist() == [1, 0, 1] * 2
    assert jfqi.evaluate(mdp, rules, horizon=3).value == 4 + 1 / 2 + 4 / 4


def test_a_counted_model_has_the_labels_that_errors_advise():
    rows = {"state": ["b", "a"], "action": ["x", "y"], "reward": [0, 1], "next_state": ["a", "b"], "done": [0, 0]}
    pandas = pytest.importorskip("pandas")
    model = jfqi.count(jfqi.from_frame(pandas.DataFrame(rows), states=["b", "a"])).as_mdp(0.9)
    again = jfqi.from_frame(pandas.DataFrame(rows)[::-1], states=model.states, actions=model.actions)
    assert again.state.tolist() == [1, 0]
