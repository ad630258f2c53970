"""Replications: exact draws, exact argmins, the law of the iterates, and the rate."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats

import jfqi
from jfqi import MDP, Dataset
from jfqi._replicate import replication
from jfqi._replicate.draws import Multinomial, Quantiles, possible_rows
from tests import oracles
from tests.instances import cyc, random_mdp, random_policy

KEY = jax.random.key(0)


def signs(depth):
    """An exactly closed class with members at every distance from Q*."""
    state, good, following = np.indices((2, 2, 2)).reshape(3, -1)
    reward = (1 - 2 * state) * (2 * good - 1)
    mdp = MDP.from_outcomes(state, 0 * state, following, (0.25 + good / 2) / 2, reward, gamma=0.5)
    steps = 2.0 ** (-np.arange(3, depth + 1) / 2)
    return mdp, np.concatenate([[0, 0.5], 0.5 + steps, 0.5 - steps])[:, None, None] * np.array([[[1], [-1]]])


def test_the_error_falls_as_the_root_of_n():
    n = 10 ** np.arange(2, 7)
    runs = jfqi.replicate(KEY, *signs(30), n, iterations=5, repeats=2000)
    assert runs.assumptions.closure.closed
    assert runs.slope == pytest.approx(-0.5, abs=0.02)
    assert runs.slope_interval[0] < runs.slope < runs.slope_interval[1] < runs.slope + 0.01
    np.testing.assert_allclose(runs.rms * n**0.5, 0.9, atol=0.06)
    np.testing.assert_allclose(runs.radius.fast / runs.rms, 27, atol=2)
    assert runs.radius_failures.fast.max() == runs.bound_failures.max() == 0


def test_the_error_collapses_once_the_class_is_resolved():
    runs = jfqi.replicate(KEY, *signs(8), [10**4, 10**9, 10**15], iterations=5, repeats=500)
    assert (runs.index[1:] == 1).all()
    assert (runs.index[0] == 1).mean() > 0.99
    assert np.isnan(runs.slope)


def test_the_slope_interval_covers():
    n, rng = np.array([10, 100, 1000]), np.random.default_rng(0)
    draws = abs(rng.normal(size=(1000, 3, 300))) / n[:, None] ** 0.5
    slope, margin = np.transpose([replication._rate(n, error, 0.1) for error in draws])
    assert (abs(slope + 0.5) < margin).mean() == pytest.approx(0.9, abs=0.03)


def test_the_loss_of_two_close_arms():
    n, gap = 10_000, 0.005
    means = np.array([0.5 + gap, 0.5 - gap])
    chances = [means[0], 1 - means[0], means[1], 1 - means[1]]
    mdp = MDP.from_outcomes([0] * 4, [0, 0, 1, 1], [0] * 4, chances, [1, 0, 1, 0], [1] * 4, gamma=0.5)
    runs = jfqi.replicate(KEY, mdp, np.array([[means], [means[::-1]]]), n, iterations=1, repeats=20_000)
    assert n**0.5 * runs.suboptimality.mean() == pytest.approx(0.1587, abs=0.01)


def test_each_run_reuses_its_log():
    mdp = MDP.from_outcomes([0, 0], [0, 0], [0, 0], [0.5, 0.5], [1, 1], [0, 1], gamma=0.9)
    runs = jfqi.replicate(KEY, mdp, np.arange(4.0).reshape(4, 1, 1), 1, iterations=3, repeats=4000)
    shares = np.bincount(runs.index[0], minlength=4) / 4000
    assert shares[0] == shares[2] == 0
    assert shares[1] == pytest.approx(0.5, abs=0.03)


def test_a_cycle_is_followed_to_any_length():
    for iterations, member, loss in ((10**9, 2, 1), (10**9 + 1, 1, 0)):
        runs = jfqi.replicate(KEY, *cyc(), 10**6, iterations=iterations, repeats=4)
        assert (runs.index.tolist(), runs.suboptimality.tolist()) == ([[member] * 4], [[loss] * 4])


@pytest.mark.parametrize("kind", ["random", "ties", "close", "uneven"])
def test_every_run_agrees_with_fqi_by_the_definition(kind, monkeypatch):
    rng, gamma = np.random.default_rng(0), 0.999 if kind == "close" else 0.9
    mdp = random_mdp(3, 4, 2, gamma, endings=kind != "close", barred=True)
    q_star, noise = jfqi.solve(mdp).q.clip(-9), rng.normal(size=(40, 4, 2))
    offsets = {"ties": (noise > 0) / 3, "close": noise * np.geomspace(1, 1e-9, 40)[:, None, None]}
    F, rho = q_star + offsets.get(kind, noise), mdp.allowed * 1.0
    if kind == "uneven":
        # Most pairs have no rows, and the targets are too many to list.
        rho.flat[np.flatnonzero(rho)[3:]] = 0
        monkeypatch.setattr("jfqi._replicate.runs._MOST_LISTED", 0)
    rho /= rho.sum()
    F[-1] = 1e5
    drawn, draw = [], Multinomial.draw
    monkeypatch.setattr(Multinomial, "draw", lambda *arguments: drawn.append(draw(*arguments)) or drawn[-1])
    runs = jfqi.replicate(KEY, mdp, F, [3, 200], iterations=6, repeats=32, init=q_star, rho=rho)
    rows, _ = possible_rows(mdp, rho)
    columns, targets = (*np.divmod(rows.pair, 2), rows.reward, rows.next_state, rows.done), np.append(F, [q_star], 0)
    distances = oracles.distances(F, targets, mdp, rho)
    for counts, index, error in zip(np.concatenate(drawn), runs.index.flat, runs.step_error.flat, strict=True):
        data = Dataset(*(np.repeat(column, counts.astype(int)) for column in columns), allowed=mdp.allowed)
        update, path = oracles.losses(F, targets, data, gamma).argmin(1), [40]
        for _ in range(6):
            path.append(update[path[-1]])
        assert index == path[-1]
        assert error**2 == pytest.approx(distances[path[:-1], path[1:]].max())


def test_a_fixed_policy_is_evaluated_by_the_definition(monkeypatch):
    mdp = random_mdp(3, 2, 2, 0.7, branching=2, endings=True)
    policy = random_policy(0, mdp)
    grid = jfqi.GridClass(np.array([-0.9, -0.2, 0.4, 1.1]), np.arange(2), 2)
    F = np.asarray(grid.stack(), np.float64)
    drawn, draw = [], Multinomial.draw
    monkeypatch.setattr(Multinomial, "draw", lambda *arguments: drawn.append(draw(*arguments)) or drawn[-1])
    options = {"iterations": 3, "repeats": 8, "policy": policy}
    runs = jfqi.replicate(KEY, mdp, F, 60, **options)
    rows, _ = possible_rows(mdp, np.full((2, 2), 0.25))
    columns = (*np.divmod(rows.pair, 2), rows.reward, rows.next_state, rows.done)
    truth = mdp.start @ oracles.policy_values(mdp, policy)
    for counts, loss in zip(drawn[0], runs.suboptimality[0], strict=True):
        data = Dataset(*(np.repeat(column, counts.astype(int)) for column in columns))
        f = np.zeros((2, 2))
        for _ in range(3):
            f = F[oracles.losses(F, f[None], data, 0.7, policy).argmin()]
        assert loss == pytest.approx(abs(mdp.start @ (f * policy).sum(1) - truth))
    unlisted = jfqi.replicate(KEY, mdp, grid, 60, **options)
    np.testing.assert_allclose(unlisted.suboptimality, runs.suboptimality)
    np.testing.assert_allclose(unlisted.step_error, runs.step_error)


def test_near_ties_are_settled_beyond_the_products_rounding():
    mdp = MDP.from_outcomes([0], [0], [0], [1], [1000.0], [True], gamma=0.5)
    other = MDP.from_outcomes([0], [0], [0], [1], [1000.0], gamma=0.999)
    F = 1000 + 1e-9 * np.array([5.0, -3, 2, -1, 1.5, 4]).reshape(-1, 1, 1)
    for model in (mdp, other):
        assert jfqi.replicate(KEY, model, F, 7, iterations=1, repeats=1).index.item() == 3


@pytest.mark.parametrize(("n", "looked_up"), [(1, True), (9, True), (100, True), (10**9, False)])
def test_draws_are_multinomial(n, looked_up):
    mass = np.array([0.5, 0.25, 0.13, 0.1, 0.0199, 0.0001])
    law = Multinomial(n, mass, 200_000)
    counts = law.draw(np.random.default_rng(0), 200_000)
    assert (law.poisson is not None) == looked_up
    assert (counts.sum(1) == n).all()
    for cells in ([0], [1], [4], [5], [0, 2], [1, 3, 4]):
        exact = stats.binom(n, mass[cells].sum())
        edges = np.unique(exact.ppf(np.linspace(0.001, 0.999, 30)))
        seen = np.bincount(np.searchsorted(edges, counts[:, cells].sum(1)), minlength=len(edges) + 1)
        expected = np.diff(exact.cdf(edges), prepend=0, append=1) * 200_000
        assert stats.chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 1e-4


def test_inversion_is_exact_when_buckets_are_split():
    weights = np.array([[0.1, 0, 0.15, 0.75], [0, 0.6, 0.4, 0]])
    drawn = Quantiles(weights, bits=2).draw(np.random.default_rng(0), 400_000)
    shares = np.array([np.bincount(row, minlength=4) / 400_000 for row in drawn.T])
    np.testing.assert_allclose(shares, weights, rtol=0.02)


def test_a_mesh_gives_identical_results():
    script = """
import jax, numpy as np, jfqi
from tests.test_theory_replication import KEY, signs
meshes = None, jax.make_mesh((2, 4), ("a", "b")), jax.sharding.Mesh(jax.devices()[:3], "logs")
runs = [jfqi.replicate(KEY, *signs(30), [4, 1000], iterations=5, repeats=5000, mesh=mesh) for mesh in meshes]
assert jax.device_count() == 8 and len(np.unique(runs[0].index)) > 9
for other in runs[1:]:
    jax.tree.map(np.testing.assert_array_equal, runs[0], other)
"""
    env = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=8", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], env=env, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b""), done.stderr.decode()
    assert b"replicating" not in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": [10, 0]}, "n holds 0"),
        ({"n": 2.5}, "n holds 2.5"),
        ({"repeats": 10**9}, "over the limit"),
        ({"mesh": 8}, "mesh must be"),
        ({"key": 0}, "key must be"),
        ({"iterations": None}, "Pass iterations"),
        ({"algorithm": lambda F, counts: 0}, "must be a function"),
        ({"F": np.full((1, 2, 2), np.nan)}, r"F\[0, 0, 0\] is nan"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        jfqi.replicate(**{"key": KEY, "mdp": cyc()[0], "F": cyc()[1], "n": 5, "iterations": 2} | options)


def test_an_algorithm_gets_the_same_logs_as_fqi():
    mdp = random_mdp(3, S=3, A=2, endings=True, barred=True)
    F = jfqi.perturbed_class(KEY, jfqi.solve(mdp).q, 12, 0.5)

    def own(F, counts, gamma):
        return jfqi.fqi(F, counts, gamma, 4).path[-1]

    built_in = jfqi.replicate(KEY, mdp, F, [20, 200], iterations=4, repeats=40)
    runs = jfqi.replicate(KEY, mdp, F, [20, 200], algorithm=own, repeats=40)
    assert len(np.unique(runs.index)) > 3
    np.testing.assert_array_equal(runs.index, built_in.index)
    np.testing.assert_array_equal(runs.suboptimality, built_in.suboptimality)
    assert np.isinf(runs.bound).all() and np.isnan(runs.step_error).all()
    for algorithm, message in (
        (lambda F, counts, gamma: 12, "returned 12 on a log of 20 rows"),
        (lambda F, counts, gamma: F[0], "one whole number"),
        (lambda F, counts, gamma: np.argmin(np.asarray(counts.visits)), "must use jax.numpy"),
        ("minimax", "must be a function"),
    ):
        with pytest.raises(jfqi.InputError, match=message):
            jfqi.replicate(KEY, mdp, F, 20, algorithm=algorithm, repeats=2)


def test_a_grid_is_replicated_like_its_stack_and_needs_none():
    mdp = random_mdp(3, S=3, A=2, endings=True, barred=True)
    grid = jfqi.GridClass([0.13, 0.71, 1.57], [0, 1, 1], 2)
    runs, listed = (jfqi.replicate(KEY, mdp, F, [5, 50], iterations=6, repeats=40) for F in (grid, grid.stack()))
    assert len(np.unique(runs.index)) > 3
    np.testing.assert_array_equal(runs.index, listed.index)
    for field in ("error", "step_error", "suboptimality"):
        np.testing.assert_allclose(getattr(runs, field), getattr(listed, field), atol=1e-12)
    fine = jfqi.GridClass(np.linspace(-5, 10, 30_001), np.arange(3), 2)
    runs = jfqi.replicate(KEY, mdp, fine, [1e3, 1e5], iterations=100, repeats=40)
    assert runs.index is None
    assert -0.6 < runs.slope < -0.4
