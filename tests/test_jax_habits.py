"""What users of JAX take for granted, and growth in time, memory and compilations."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jfqi
from jfqi._model import counts as counting
from jfqi._search import storage
from jfqi.regressors import Table
from tests import oracles
from tests.compiling import compilations
from tests.instances import random_mdp

MDP = jfqi.problems.chain(3, gamma=0.7)
F = jfqi.closed_class(MDP)
DATA = jfqi.sample(jax.random.key(0), MDP, 2000)


def test_a_sweep_over_gamma_logs_and_sizes_compiles_once():
    def experiment(rows, gamma):
        data = jfqi.sample(jax.random.key(0), MDP, rows)
        return jfqi.fqi(F[1:], data, gamma, rows % 20 + 1), jfqi.empirical_update(F[1:], F[1:], data, gamma)

    with compilations() as first:
        experiment(1100, 0.5)
    with compilations() as later:
        for rows in range(1101, 1120):
            experiment(rows, rows / 2000)
    assert first and not later


def test_one_numpy_array_on_both_sides_of_a_call():
    q = F[1].copy()
    assert jax.jit(lambda i: jfqi.empirical_update(F, jnp.asarray(F)[i], DATA, 0.7).index)(0) == 1
    assert jax.jit(lambda i: jfqi.fqi(F, DATA, 0.7, 1, init=jnp.asarray(F)[i]).path)(1) == 2
    residual = jax.jit(lambda gamma: jfqi.bellman_backup(MDP.with_gamma(gamma), q) - q)(0.7)
    np.testing.assert_allclose(residual, F[2] - F[1], atol=1e-6)
    value = jax.jit(lambda gamma: jfqi.solve(MDP.with_gamma(gamma)).v @ MDP.start + MDP.mean_reward.sum())(0.7)
    assert value == pytest.approx(jfqi.solve(MDP).value + MDP.mean_reward.sum())

    def step(index, _):
        return (jfqi.empirical_update(F, jnp.asarray(F)[index], DATA, 0.7).index,) * 2

    assert jax.lax.scan(step, np.int32(0), length=4)[1].tolist() == [1, 2, 3, 3]


def test_a_callers_compiled_function_does_not_round_our_input():
    close = np.array([[[1.0]], [[1 + 1e-12]]])
    theirs = jax.jit(lambda x: x * close)
    assert theirs(1.0).dtype == np.float32
    assert jfqi.empirical_update(close, close[0], jfqi.Dataset([0], [0], [1 + 1e-12], [0], [True]), 0.9).index == 1
    assert jax.jit(lambda x: x + close)(1.0).dtype == np.float32


@settings(max_examples=10)
@given(st.integers(0, 2**16), st.booleans())
def test_eager_and_traced_calls_give_the_same_verdicts(seed, whole):
    mdp = jfqi.problems.random_layered(jax.random.key(seed), 3, 2, 2)
    members = oracles.orbit(mdp, 4)
    members[3] += 1e-3 * (not whole)
    data = jfqi.sample(jax.random.key(seed), mdp, 50)
    eager = verdicts(mdp, data, members)
    assert eager[0] == eager[1] == whole
    with jax.enable_x64():
        mixed = traced_verdicts(jax.tree.map(lambda x: np.float32(x) if x.dtype == float else x, mdp), data, members)
    for traced in (traced_verdicts(mdp, data, members), mixed):
        assert traced[:3] == eager[:3]
        np.testing.assert_array_equal(traced[3], eager[3])


def verdicts(mdp, data, members):
    fit = jfqi.fqi(members, data, mdp.gamma, 6)
    return (
        jfqi.check_closure(members, mdp).closed,
        jfqi.check_realizability(members, mdp).realizable,
        fit.status,
        fit.path,
    )


traced_verdicts = jax.jit(verdicts)


def test_a_closed_class_stays_closed_when_only_the_model_is_traced():
    assert jax.jit(lambda m: jfqi.check_closure(F, m).closed)(MDP)
    assert jax.jit(lambda m: jfqi.check_realizability(F, m).realizable)(MDP)
    assert jax.jit(lambda gamma: jfqi.check_closure(F, MDP.with_gamma(gamma)).closed)(0.7)


def test_the_status_behaves_alike_under_a_trace():
    def run(gamma):
        return jfqi.fqi(F, DATA, gamma, 10).status

    assert jax.jit(run)(0.7) is run(0.7) is jfqi.Status.CONVERGED
    assert jax.jit(lambda gamma: run(gamma) == "converged")(0.7)
    assert jax.vmap(jax.jit(run))(np.float32([0.7, 2])).tolist() == ["converged", "invalid"]


def test_valid_input_makes_no_nan():
    grid = jfqi.GridClass(np.linspace(0, 1, 3), [0, 0, 1], 2)
    many = np.random.default_rng(0).normal(size=(900, 3, 2))
    with jax.debug_nans(True):
        for members in (F, grid, many):
            assert jfqi.fqi(members, DATA, 0.7, 10, keep=True).residuals[0] > 0
            assert jfqi.closure_witness(members, MDP).closed == (members is F)
            assert jfqi.check_realizability(members, MDP).realizable == (members is F)
        fits = jax.vmap(lambda gamma: jfqi.fqi(F, jfqi.sample(jax.random.key(0), MDP, 99), gamma, 9))(jnp.ones(2) / 2)
        assert np.isfinite(fits.residuals).all()


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("copies", [1, 800], ids=["direct", "screened"])
def test_subnormal_members_are_told_apart(dtype, copies):
    members = np.tile(np.array([0, 1e-39, 2e-39, -2e-39, 1], dtype), copies).reshape(-1, 1, 1)
    stay = jfqi.Dataset([0], [0], [0.0], [0])
    assert jfqi.empirical_update(members, members, stay, 1).index.tolist() == [0, 1, 2, 3, 4] * copies
    assert jfqi.fqi(members[:5], stay, 1, 2, init=members[2]).path.tolist() == [2, 2]


@pytest.mark.parametrize("backend", ["tpu", "METAL"])
def test_a_device_without_float64_is_refused(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    with pytest.raises(jfqi.InputError, match=f"float64, which JAX's {backend}"):
        jfqi.solve(MDP)


def test_a_huge_reward_elsewhere_does_not_stop_a_table_early():
    data = jfqi.Dataset([0, 0, 1, 2, 2], [0, 1, 0, 0, 1], [1, 0, 0.05, -1e9, 0], [0, 1, 1, 0, 3], [1, 0, 0, 1, 0])
    fit = jfqi.fqi(Table(), data, 0.999, 100_000)
    assert fit.status == "converged"
    np.testing.assert_allclose(fit.q[0], [1, 49.95], rtol=1e-9)


def test_a_huge_value_elsewhere_does_not_make_a_class_realizable():
    mdp = jfqi.MDP.from_outcomes([0, 1], [0, 0], [0, 1], [1, 1], [1, -1e12], gamma=0.99)
    best = jfqi.solve(mdp).q
    assert jfqi.check_realizability(best[None], mdp).realizable
    assert not jfqi.check_realizability(best[None] + [[[1e-3], [0]]], mdp).realizable


def test_counting_many_parts_merges_each_row_a_few_times(monkeypatch):
    mdp = random_mdp(0, S=3000, A=2, branching=20)
    data = jfqi.sample(jax.random.key(0), mdp, 40_000)
    merged = []
    merge = counting._merge
    monkeypatch.setattr(counting, "_merge", lambda cells, shape: merged.append(len(cells.pair)) or merge(cells, shape))
    parts = jfqi.count((data.take(slice(start, start + 100)) for start in range(0, len(data), 100)), mdp.shape)
    assert sum(merged) < 4 * len(data)
    members = np.random.default_rng(0).normal(size=(2, 3000, 2))
    np.testing.assert_allclose(
        jfqi.empirical_loss(members, members, parts, 0.9), oracles.losses(members, members, data, 0.9)
    )


def test_a_short_rollout_draws_no_more_than_it_needs():
    tracemalloc.start()
    data = jfqi.rollout(jax.random.key(0), MDP, [1, 1, 1], 200_000, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(data) == 200_000 and peak < 150 * len(data)


def test_a_rollout_follows_a_policy_that_changes_with_time():
    mdp = random_mdp(1, S=4, A=2)
    schedule = np.random.default_rng(0).dirichlet(np.ones(2), (3, 4))
    data = jfqi.rollout(jax.random.key(0), mdp, schedule, 20_000, 3)
    seen = np.bincount((np.arange(len(data)) % 3 * 4 + data.state) * 2 + data.action).reshape(3, 4, 2) / 20_000
    np.testing.assert_allclose(seen, jfqi.occupancy(mdp, schedule, 3), atol=0.012)


def test_a_memory_mapped_class_of_integers_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "STREAM_ENTRIES", 2**16)
    members = np.random.default_rng(0).integers(-3, 3, (100_000, 3, 2), np.int8)
    np.save(tmp_path / "F.npy", members)
    stored = np.load(tmp_path / "F.npy", mmap_mode="r")
    expected = oracles.losses(members, [F[1]], DATA.take(slice(20)), 0.7).argmin()
    assert jfqi.empirical_update(stored, F[1], DATA.take(slice(20)), 0.7).index == expected
    tracemalloc.start()
    jfqi.empirical_update(stored, F[1], DATA.take(slice(20)), 0.7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < members.nbytes


def test_gradients_pass_through_float32_tables():
    q = jnp.arange(6.0).reshape(3, 2)
    np.testing.assert_allclose(jax.grad(lambda q: jfqi.bellman_backup(MDP, q).sum())(q), [[0, 0], [0, 0.63], [0, 0.63]])
    fast, plain = (
        jax.grad(lambda q, loss=loss: loss(q[None], q, DATA, 0.7)[0])(q)
        for loss in (jfqi.empirical_loss, jfqi.definitions.empirical_loss)
    )
    np.testing.assert_allclose(fast, plain, rtol=1e-4)
