import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jfqi
from jfqi import MDP, GridClass
from tests import oracles
from tests.instances import balanced_log, cyc, random_mdp, trap


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(4))
def test_layered_classes_are_closed_and_need_every_backup(seed, dtype):
    mdp = jfqi.problems.random_layered(jax.random.key(seed), 4, 3, 2)
    seeds = np.random.default_rng(seed).uniform(1, 3, (2, 12, 2)).astype(dtype)
    F = jfqi.closed_class(mdp, seeds, tolerance=0.5)
    # Zero, two seeds, three backups of each, and Q*.
    assert F.shape == (13, 12, 2) and F.dtype == dtype and not F[0].any() and (F[1:3] == seeds).all()
    assert jfqi.check_closure(F, mdp).closed and jfqi.check_realizability(F, mdp).realizable
    assert jfqi.closure_witness(F, mdp).member == -1
    for needed in range(3, len(F)):
        rest = np.delete(F, needed, 0)
        report, witness = jfqi.check_closure(rest, mdp), jfqi.closure_witness(rest, mdp)
        assert not report.closed and not witness.closed and witness.member == report.missing
        np.testing.assert_allclose(oracles.backup(mdp, rest[witness.member]), F[needed], rtol=1e-6)
        np.testing.assert_allclose(witness.backup, F[needed], rtol=1e-6)
        gaps = np.abs(witness.backup - rest[witness.nearest])
        assert witness.gap == gaps.max() == gaps[witness.state, witness.action]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_endless_orbits_run_to_rounding(dtype):
    mdp = random_mdp(0, barred=True, endings=True)
    F = jfqi.closed_class(mdp, np.stack([jfqi.solve(mdp).q, np.ones(mdp.shape)]), dtype=dtype)
    assert jfqi.check_closure(F, mdp).closed and jfqi.check_realizability(F, mdp).realizable
    assert len(jfqi.union(F)) == len(F)


def test_a_tolerance_reports_what_it_leaves():
    mdp = random_mdp(0)
    F, error = jfqi.closed_class(mdp, tolerance=1e-3, return_error=True)
    np.testing.assert_allclose(F, oracles.orbit(mdp, len(F)), atol=1e-13)
    assert 0.8e-3 < error <= 1e-3 and error == pytest.approx(np.abs(oracles.backup(mdp, F[-1]) - F[-1]).max())
    report = jfqi.check_closure(F, mdp)
    assert not report.closed and 0 < report.error <= error**2


@pytest.mark.parametrize(("gamma", "max_size"), [(1, 10**9), (1 - 1e-9, 10**9), (0.9, 5)])
def test_long_orbits_are_refused_without_being_followed(gamma, max_size):
    with pytest.raises(ValueError, match="max_size"):
        jfqi.closed_class(MDP.from_arrays([[[1.0]]], [[1.0]], gamma=gamma), max_size=max_size)


def test_linear_class():
    features, weights = np.random.default_rng(0).random((4, 2, 2)), [[0, 1, 2], [-1, 5]]
    expected = [features @ w for w in itertools.product(*weights)]
    np.testing.assert_allclose(jfqi.linear_class(features, weights), expected)
    np.testing.assert_allclose(jax.jit(lambda x: jfqi.linear_class(x, weights))(features), expected, atol=1e-6)
    with pytest.raises(ValueError, match="over the limit"):
        jfqi.linear_class(np.ones((4, 2, 40)), [0, 1])
    with pytest.raises(ValueError, match="each of the 2 features"):
        jfqi.linear_class(features, [[0], [1], [2]])


def test_perturbed_class():
    center = np.array([[100, -np.inf], [0, 1]], np.float32)
    F = jfqi.perturbed_class(jax.random.key(0), center, 2000, 0.5)
    assert F.dtype == np.float32 and (F[0] == center).all() and (F[:, 0, 1] == -np.inf).all()
    noise = F[:, 1] - center[None, 1]
    assert 0.49 < np.abs(noise).max() <= 0.5 and noise.std() == pytest.approx(12**-0.5, rel=0.05)
    with pytest.raises(ValueError, match="scale is -1"):
        jfqi.perturbed_class(jax.random.key(0), center, 2, -1)


def test_union_keeps_first_appearances():
    F = jfqi.union([[2.0]], np.float32([[[-0.0]], [[2.0]]]), GridClass([1, 0], [0], 1))
    assert F.ravel().tolist() == [2, 0, 1]
    with pytest.raises(ValueError, match="Class 1 has shape"):
        jfqi.union([[0.0]], [[0.0, 1.0]])


def test_realizability():
    mdp, F = trap()
    report = jfqi.check_realizability(F, mdp, [[1, 0]])
    assert report.realizable and report.nearest == 1 and not jfqi.check_closure(F, mdp).closed
    report = jax.jit(jfqi.check_realizability)(F[:2], mdp)
    assert not report.realizable and report.nearest == 1 and report.distance == pytest.approx(4.5**2 / 2)
    assert jfqi.check_realizability(GridClass([5, 1], [0], 2), mdp).realizable
    report = jfqi.check_realizability(GridClass([4, 1], [0], 2), mdp)
    assert not report.realizable and report.nearest == 2 and report.q.tolist() == [[1, 4]]
    assert report.distance == pytest.approx(0.5)


@given(st.integers(0, 2**31), st.integers(1, 70), st.booleans())
def test_basins_equal_a_walk_from_each_start(seed, size, permutation):
    rng = np.random.default_rng(seed)
    successor = rng.permutation(size) if permutation else rng.integers(size, size=size)
    found, ends = jfqi.basins(None, successor), []
    for start in range(size):
        path = [start]
        while successor[path[-1]] not in path:
            path.append(successor[path[-1]])
        cycle = path[path.index(successor[path[-1]]) :]
        assert found.steps[start] == len(path) - len(cycle)
        assert found.cycles[found.basin[start]].tolist() == np.roll(cycle, -np.argmin(cycle)).tolist()
        ends.append(min(cycle))
    assert found.size.tolist() == np.unique(ends, return_counts=True)[1].tolist()


def test_basins_of_the_worked_instances():
    mdp, F = trap()
    found = jfqi.basins(F, mdp)
    assert found.fixed_points.tolist() == [1, 2] and found.size.tolist() == [2, 1]
    np.testing.assert_allclose(found.value[found.basin], [1, 1, 5])
    mdp, F = cyc()
    for source in (balanced_log(mdp), jfqi.population_update(F, F, mdp)):
        found = jfqi.basins(F, source, mdp=mdp)
        assert found.members.tolist() == [1, 2] and found.member_value.tolist() == [3, 2] and found.value == 2
    with pytest.raises(ValueError, match="pass gamma"):
        jfqi.basins(F, balanced_log(mdp))
    with pytest.raises(ValueError, match=r"map\[1\] is -1"):
        jfqi.basins(F, [0, -1, 0])


def test_basins_value_many_policies():
    mdp, F = random_mdp(1), np.random.default_rng(0).random((150, 6, 3))
    expected = [mdp.start @ oracles.policy_values(mdp, f.argmax(1)) for f in F]
    np.testing.assert_allclose(jfqi.basins(F, np.arange(150), mdp=mdp).value, expected)
