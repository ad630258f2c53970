"""Classes with few degrees of freedom: the sieve must find them, and must never lose a winner."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jfqi
from jfqi._base.packing import Entries
from jfqi._base.precision import entry_point
from jfqi._model.bellman import Bellman
from jfqi._search import problem, ragged, settle, sieve, storage
from tests import oracles
from tests.instances import random_mdp
from tests.routes import route
from tests.test_kernel import A, N, S, assert_exact, visited

MDP = random_mdp(4, S, A, gamma=0.9)
# Every pair stays where it is, so the backup shrinks nothing and the targets lie all over the class.
STAYING = jfqi.MDP.from_arrays(np.eye(S)[:, None].repeat(A, 1), np.zeros((S, A)), gamma=1 - 2**-10)


def logged(mdp, scale=1.0):
    data = jfqi.sample(jax.random.key(0), mdp, 400)
    return dataclasses.replace(data, reward=data.reward * scale)


def low_rank(rng, rank):
    features = rng.normal(size=(rank, S, 1)) + 0.1 * rng.normal(size=(rank, S, A))
    return np.tensordot(rng.uniform(-1, 1, (N, rank)), features, 1)


def assert_map_is_exact(F, data, gamma, targets=None):
    targets = F if targets is None else targets
    update = jfqi.empirical_update(F, targets, data, gamma)
    losses = oracles.losses(F, targets, data, gamma)
    assert_exact(update.index, losses, F, visited(data, (S, A)))
    np.testing.assert_allclose(update.loss, losses.min(1), rtol=1e-8, atol=1e-13 * np.abs(targets).max() ** 2)
    return update


@pytest.mark.parametrize("name", ["sieved", "both"])
@given(
    seed=st.integers(0, 2**31),
    rank=st.sampled_from([1, 2, 3, 6, 7]),
    noise=st.sampled_from([0, 1e-15, 1e-7, 1e-3, 0.1]),
    outlier=st.sampled_from([1, 1e3, 1e9]),
    offset=st.sampled_from([0, 1e3]),
    scale=st.sampled_from([1e-100, 1, 1e120]),
    mdp=st.sampled_from([MDP, STAYING]),
)
def test_nearly_low_rank_classes_with_outliers_at_any_scale(name, seed, rank, noise, outlier, offset, scale, mdp):
    rng = np.random.default_rng(seed)
    F = low_rank(rng, rank) + noise * rng.normal(size=(N, S, A))
    F[rng.integers(N, size=3)] = outlier * rng.normal(size=(3, S, A))
    with route(name):
        assert_map_is_exact(scale * (F + offset), logged(mdp, scale), mdp.gamma)


@pytest.mark.parametrize("name", ["sieved", "both"])
@pytest.mark.parametrize("gap", [0, 1e-13, 1e-10, 1e-7])
@pytest.mark.parametrize("side", [-1, 1])
def test_near_ties_at_the_corners_of_the_boxes(name, gap, side):
    """Each backup lies between two members on a line, so a box's last target sits on the sieve's very margin."""
    steps = np.random.default_rng(0).permutation(N)
    F = steps[:, None, None] * np.ones((S, A))
    # Few distinct targets make boxes that are points.
    for places in (np.arange(N - 1), np.arange(0, N - 1, 60)):
        between = np.resize(places, N)
        with route(name):
            update = assert_map_is_exact(F, logged(STAYING), 0.5, (2 * between + 1 + side * gap)[:, None, None] + 0 * F)
        if gap:
            np.testing.assert_array_equal(steps[update.index], between + (side > 0))


@pytest.mark.parametrize("name", ["sieved", "both"])
def test_a_class_that_differs_only_off_its_axes(name):
    """Along the axes, all of a cluster's members are alike. What the axes leave out decides."""
    rng = np.random.default_rng(0)
    F = 1e4 * low_rank(rng, 6)[rng.integers(12, size=N)] + rng.normal(size=(N, S, A))
    F = F[..., :1].repeat(A, 2)
    with route(name):
        assert len(set(assert_map_is_exact(F, logged(STAYING), 1.0).index)) > N / 2


EVALUATED = []


@pytest.fixture
def evaluated(monkeypatch):
    """The sizes of the batches of pairs for which the definition is evaluated. Compiled programs keep the one list."""
    usual = settle.Contest.distances

    def counting(contest, member, backups):
        jax.debug.callback(lambda: EVALUATED.append(len(member)))
        return usual(contest, member, backups)

    monkeypatch.setattr(settle.Contest, "distances", counting)
    EVALUATED.clear()
    return EVALUATED


@pytest.mark.parametrize("name", ["plain", "both"])
def test_tight_clusters_far_apart_are_not_searched_pair_by_pair(name, evaluated):
    """As at the end of an orbit. No one origin is near both, so the scores cannot part their members."""
    rng = np.random.default_rng(0)
    F = (rng.normal(size=(2, S, 1))[np.arange(N - 2) % 2] + 1e-11 * rng.normal(size=(N - 2, S, 1))).repeat(A, 2)
    targets = F[::2] + 1e-12 * rng.normal(size=(len(F[::2]), S, 1))
    with route(name):
        update = jfqi.empirical_update(F, targets, logged(STAYING), 1.0)
    np.testing.assert_array_equal(update.index, np.arange(0, len(F), 2))
    assert 0 < sum(evaluated) < 0.4 * len(targets) * len(F) / 2


def test_targets_that_differ_only_where_no_backup_looks_are_searched_once(evaluated):
    """All members tie, so each search evaluates them all."""
    F = np.random.default_rng(0).choice([-1.0, 1.0], (N - 2, S, A))
    with route("plain"):
        update = jfqi.empirical_update(F, F[::2], logged(STAYING), 0.0)
    np.testing.assert_array_equal(update.index, 0)
    assert 0 < sum(evaluated) < 10 * N


def test_a_loss_has_its_slope_in_gamma_at_zero():
    F = low_rank(np.random.default_rng(0), 2)[:20]
    data = logged(MDP)
    with route("plain"):
        loss, slope = jax.jvp(lambda gamma: jfqi.empirical_update(F, F, data, gamma).loss, (0.0,), (1.0,))
    np.testing.assert_allclose(loss, oracles.losses(F, F, data, 0).min(1), rtol=1e-6)
    around = [oracles.losses(F, F, data, gamma).min(1) for gamma in (-1e-6, 1e-6)]
    np.testing.assert_allclose(slope, (around[1] - around[0]) / 2e-6, rtol=1e-4)


def test_the_sieve_leaves_few_products(monkeypatch):
    products = []
    usual = sieve.Sketch.settle

    def counting(sketch, contest, candidates, targets, found):
        jax.debug.callback(products.append, candidates.length * targets.length)
        return usual(sketch, contest, candidates, targets, found)

    monkeypatch.setattr(sieve.Sketch, "settle", counting)
    F = low_rank(np.random.default_rng(0), 2)[1:]
    for mdp in (MDP, STAYING):
        products.clear()
        with route("sieved"):
            assert_map_is_exact(F, logged(mdp), mdp.gamma)
        assert 0 < sum(products) < 0.2 * N * N


def test_a_loss_far_below_the_spread_of_the_class_keeps_its_digits():
    F = 1e9 + low_rank(np.random.default_rng(0), 2)
    F[7] = 1e-3
    data = logged(STAYING)
    with route("both"):
        update = jfqi.empirical_update(F, 0 * F, data, 0.5)
    np.testing.assert_allclose(update.loss, 1e-6, rtol=1e-12)


def test_a_small_target_among_large_ones_keeps_the_digits_of_its_loss():
    F = low_rank(np.random.default_rng(0), 7)
    F[5:] *= 1e9
    data = logged(MDP)
    with route("both"):
        update = jfqi.empirical_update(F, F, data, MDP.gamma)
    np.testing.assert_allclose(update.loss, oracles.losses(F, F, data, MDP.gamma).min(1), rtol=1e-10)


@pytest.mark.parametrize("name", ["direct", "plain"])
def test_twins_in_different_parts_tie_though_each_backup_is_rounded_anew(name, monkeypatch, tmp_path):
    """As on a GPU, whose sums are in no fixed order."""
    rng = np.random.default_rng(0)
    usual = Bellman.backup_columns

    def unordered(bellman, v):
        backups = usual(bellman, v)
        noise = jax.ShapeDtypeStruct((*backups.shape,), np.float32)
        wobble = jax.experimental.io_callback(lambda: np.float32(1e-15 * rng.normal(size=noise.shape)), noise)
        return backups * (1 + wobble.astype(np.float64))

    monkeypatch.setattr(Bellman, "backup_columns", unordered)
    monkeypatch.setattr(storage, "STREAM_ENTRIES", 23 * S * A)
    F = np.tile(rng.normal(size=(23, S, A)), (3, 1, 1))
    np.save(tmp_path / "F.npy", F)
    with route(name):
        assert_map_is_exact(np.load(tmp_path / "F.npy", mmap_mode="r"), logged(MDP), 0.9)


@pytest.mark.parametrize("size", [1, 40, 3000])
def test_a_traced_matrix_is_packed_whole(size):
    rng = np.random.default_rng(size)
    row = np.int32(30 * rng.random(size) ** 3)
    column = rng.integers(200, size=size, dtype=np.int32)
    weight = np.float32(rng.random(size) * (rng.random(size) < 0.9))
    expected = np.zeros((30, 200))
    np.add.at(expected, (row, column), weight)

    @entry_point
    @jax.jit
    def both_ways(row, column, weight):
        packed = ragged.Ragged.of(Entries(row, column, weight.astype(np.float64), (30, 200)), None)
        return packed.to_dense(), packed.transpose().to_dense().T

    for matrix in both_ways(row, column, weight):
        np.testing.assert_allclose(matrix, expected, rtol=1e-14)


@pytest.mark.parametrize(("branching", "rows"), [(2, 1500), (2, 6000), (100, 6000)], ids=["sparse", "repeats", "full"])
def test_a_long_log_through_the_callers_jit(branching, rows, monkeypatch):
    packed = []
    monkeypatch.setattr(ragged, "_SORTING", 0)
    monkeypatch.setattr(problem, "packed_for", lambda *given: packed.append(ragged.packed_for(*given)) or packed[-1])
    mdp = jfqi.problems.random_sparse(jax.random.key(0), 100, 2, branching=branching)
    data = jfqi.sample(jax.random.key(1), mdp, rows)
    data = dataclasses.replace(data, reward=np.float32(data.reward))
    F = np.random.default_rng(0).normal(size=(50, 100, 2)).astype(np.float32)
    with route("plain"):
        update = jax.jit(lambda data: jfqi.empirical_update(F, F, data, 0.5))(data)
    losses = oracles.losses(F, F, data, 0.5)
    assert [matrix.dense is not None for matrix in packed] == [rows > 1500]
    np.testing.assert_array_equal(update.index, losses.argmin(1))
    np.testing.assert_allclose(update.loss, losses.min(1), rtol=1e-6)
