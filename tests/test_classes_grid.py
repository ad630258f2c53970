import itertools

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jfqi
from jfqi import MDP, Dataset, GridClass
from jfqi._model import tally
from tests import oracles
from tests.instances import icu_sepsis, random_mdp

seeds = st.integers(0, 2**31)
groupings = pytest.mark.parametrize("groups", [(0, 1, 2), (1, 0, 1)])


def members(levels, groups, actions):
    cells = np.array(list(itertools.product(levels, repeat=(max(groups) + 1) * actions)))
    return cells.reshape(len(cells), -1, actions)[:, list(groups)]


def dyadic_log(rng):
    """Losses are exact in binary and many means are midpoints. Eight rows leave cells unvisited."""
    state, action = rng.integers(3, size=4).repeat(2), rng.integers(2, size=4).repeat(2)
    return Dataset(state, action, rng.integers(-2, 5, 8) / 2, rng.integers(3, size=8), rng.random(8) < 0.5)


@groupings
@pytest.mark.parametrize("values", [(0.0, 1.0, 2.0), (-1.0, 0.0, 3.0), (0.0, 1.0, 1.0)])
@given(seed=seeds)
def test_updates_and_fqi_equal_the_stack(groups, values, seed):
    rng = np.random.default_rng(seed)
    levels = rng.permutation(values)
    grid, F, data = GridClass(levels, groups, 2), members(levels, groups, 2), dyadic_log(rng)
    np.testing.assert_array_equal(grid.stack(), F)
    assert grid.log_size == pytest.approx(np.log(len(F)))
    targets = F[rng.integers(len(F), size=2)]
    update, losses = jfqi.empirical_update(grid, targets, data, 0.5), oracles.losses(F, targets, data, 0.5)
    np.testing.assert_array_equal(update.index, losses.argmin(1))
    np.testing.assert_array_equal(update.q, F[update.index])
    np.testing.assert_allclose(update.loss, losses.min(1), atol=1e-14)
    q = np.zeros((3, 2))
    for _ in range(4):
        q = F[oracles.losses(F, [q], data, 0.5).argmin()]
    np.testing.assert_array_equal(jfqi.fqi(grid, data, 0.5, 4).q, q)


def small_model(seed, barred=True):
    rng = np.random.default_rng(seed)
    P = (
        rng.dirichlet(np.ones(3), (3, 2)) * (rng.random((3, 2, 3)) < 0.5)
        + 0.1 * np.eye(3)[rng.integers(3, size=(3, 2))]
    )
    allowed = (rng.random((3, 2)) < (0.6 if barred else 1)) | np.eye(2, dtype=bool)[rng.integers(2, size=3)]
    mdp = MDP.from_arrays(P / P.sum(2, keepdims=True), rng.random((3, 2)), gamma=0.7, allowed=allowed)
    rho = rng.random((3, 2)) * allowed * (rng.random((3, 2)) < 0.8) + 0.1 * allowed * (np.arange(3) == 0)[:, None]
    return mdp, rho / rho.sum(), np.array([1.5, 0.0, 4.0]) * rng.uniform(0.3, 1.5)


@groupings
@given(seed=seeds)
def test_closure_and_population_update_equal_enumeration(groups, seed):
    mdp, rho, levels = small_model(seed)
    grid, F = GridClass(levels, groups, 2), members(levels, groups, 2)
    distances, report = oracles.distances(F, F, mdp, rho), jfqi.check_closure(grid, mdp, rho)
    assert report.exact and not report.closed
    assert report.lower == report.upper == report.error == pytest.approx(distances.min(1).max(), rel=1e-12)
    assert jfqi.population_update(grid, F[17], mdp, rho).index == distances[17].argmin()


@groupings
def test_bracket_holds_the_enumerated_error(groups, monkeypatch):
    monkeypatch.setattr("jfqi._grid.dials._LEAST_SETTINGS", 1)
    monkeypatch.setattr("jfqi._grid.dials._WORK", 1)
    open_brackets = 0
    for seed in range(40):
        mdp, rho, levels = small_model(seed, barred=seed % 2)
        F, report = members(levels, groups, 2), jfqi.check_closure(GridClass(levels, groups, 2), mdp, rho)
        error = oracles.distances(F, F, mdp, rho).min(1).max()
        assert 0.8 * error <= report.lower <= error * (1 + 1e-12) <= report.upper * (1 + 2e-12)
        assert report.lower == pytest.approx(oracles.distances(F, [report.target], mdp, rho).min())
        open_brackets += not report.exact
    assert open_brackets > 10


def test_a_deterministic_model_is_exact_at_any_size():
    mdp, levels = random_mdp(0, S=200, A=3, branching=1), np.linspace(0, 10, 50)
    P, R = oracles.dense(mdp)
    errors = ((R[..., None, None] + 0.9 * levels[:, None] - levels) ** 2).min(-1)
    report = jfqi.check_closure(GridClass(levels, np.arange(200), 3), mdp)
    assert report.exact
    assert report.error == pytest.approx(np.einsum("sat,sak->tk", P, errors).max(1).sum() / 600)


@pytest.mark.parametrize(("split", "closed"), [(1.0, True), (0.5, False)])
def test_closed_is_about_every_member_and_pair(split, closed):
    # Every constant member has a constant backup, so only a mixed one shows that the split breaks closure.
    mdp = MDP.from_arrays([[[0, split, 1 - split]], [[0, 1, 0]], [[0, 0, 1]]], np.zeros((3, 1)), gamma=1)
    grid = GridClass([0, 1], np.arange(3), 1)
    report, witness = jfqi.check_closure(grid, mdp, [[0], [1], [0]]), jfqi.closure_witness(grid, mdp)
    assert report.closed == witness.closed == closed and report.error == 0
    assert (witness.state, witness.gap) == ((-1, 0) if closed else (0, 0.5))
    assert closed or np.array_equal(grid.stack()[witness.member], witness.target)


class TestTransforms(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_grid_is_an_argument_like_any_other(self):
        (mdp, rho, levels), data = small_model(1), dyadic_log(np.random.default_rng(1))
        grid = GridClass(levels.astype(np.float32), (1, 0, 1), 2)
        F = grid.stack()

        @self.variant
        def run(grid, data):
            return jfqi.fqi(grid, data, 0.5, 5).q, jfqi.check_closure(grid, mdp, rho).error, grid.stack()

        q, error, stack = run(grid, data)
        np.testing.assert_array_equal(q, jfqi.fqi(F, data, 0.5, 5).q)
        np.testing.assert_array_equal(stack, F)
        assert error == pytest.approx(oracles.distances(F, F, mdp, rho).min(1).max(), rel=1e-6)


def test_vmap_over_levels_marks_bad_ones():
    data, levels = dyadic_log(np.random.default_rng(2)), np.array([[2, 0, 1], [0, np.nan, 1]], np.float32)
    target, F = np.ones((3, 2)), members(levels[0], (1, 0, 1), 2)
    update = jax.jit(jax.vmap(lambda row: jfqi.empirical_update(GridClass(row, (1, 0, 1), 2), target, data, 0.5)))(
        levels
    )
    assert update.index.tolist() == [oracles.losses(F, [target], data, 0.5).argmin(), -1]
    assert np.isnan(update.q[1]).all() and np.isnan(update.loss[1])


def test_a_policy_is_evaluated_as_on_the_stack():
    grid, data = GridClass([0, 1, 2], (1, 0, 1), 2), dyadic_log(np.random.default_rng(5))
    fits = [jfqi.fqi(F, data, 0.9, 6, policy=[1, 0, 0]).q for F in (grid, grid.stack())]
    np.testing.assert_array_equal(*fits)


def test_a_long_log_on_icu_sepsis():
    mdp, grid = icu_sepsis(0.99)[0], GridClass(np.linspace(0, 1, 256), np.arange(716), 25)
    data = jfqi.sample(jax.random.key(0), mdp, 3 * tally.LONG_LOG)
    assert tally.tally(data, mdp.shape, 0.99, np.True_) is not None
    fit, pair = jfqi.fqi(grid, data, 0.99, 200), data.state * 25 + data.action
    targets = data.reward + 0.99 * ~data.done * oracles.values(fit.q, mdp.allowed)[data.next_state]
    means = np.bincount(pair, targets, 17900) / np.maximum(np.bincount(pair, minlength=17900), 1)
    assert fit.status == "converged" and np.abs(fit.q.ravel() - means).max() <= 0.5 / 255 + 1e-14
    assert fit.q.max() > 0.9 and jfqi.empirical_update(grid, fit.q, data, 0.99).index is None
    with pytest.raises(ValueError, match="out of range"):
        jfqi.fqi(grid, Dataset(data.state, data.action, data.reward, data.next_state + 9), 0.99, 1)
    with pytest.raises(ValueError, match=r"about 10\^43,107 members"):
        grid.stack()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], [0], 1), "levels has shape"),
        (([np.inf], [0], 1), r"levels\[0\] is inf"),
        (([0], [0.5], 1), "whole numbers"),
        (([0], [0], 0), "num_actions"),
    ],
)
def test_bad_grids(arguments, message):
    with pytest.raises(ValueError, match=message):
        GridClass(*arguments)


def test_groups_are_labels():
    assert GridClass([0, 1], [290112, 7, 290112], 1).groups.tolist() == [1, 0, 1]


def test_a_bracket_under_jit_and_vmap():
    mdp, levels = random_mdp(0, S=12, A=2, barred=True, endings=True), np.float32([[3, 0, 1, 7], [0, 1, np.nan, 3]])
    reports = jax.jit(jax.vmap(lambda row: jfqi.check_closure(GridClass(row, np.arange(12), 2), mdp)))(levels)
    eager = jfqi.check_closure(GridClass(levels[0], np.arange(12), 2), mdp)
    assert eager.lower < reports.upper[0] == pytest.approx(eager.upper, rel=1e-6)
    assert np.isnan(reports.error[1]) and not reports.exact.any()


@pytest.mark.parametrize("states", [400, 70_000])
def test_a_long_log_equals_its_counts(states):
    # One pair has a long row among short ones, and 70,000 states need 64-bit sort keys.
    rng, rows = np.random.default_rng(0), tally.LONG_LOG
    state = rng.integers(states, size=rows) * (rng.random(rows) < 0.99)
    following = np.where(state, state - rng.integers(2, size=rows), rng.integers(states, size=rows))
    data = Dataset(state, rng.integers(2, size=rows), rng.random(rows), following, rng.random(rows) < 0.1)
    grid = GridClass(rng.uniform(0, 5, 500), np.arange(states) // 2, 2)
    assert tally.tally(data, (states, 2), 0.9, np.True_) is not None
    fits = [jfqi.fqi(grid, log, 0.9, 5).q for log in (data, jfqi.count(data, (states, 2)))]
    np.testing.assert_array_equal(*fits)
