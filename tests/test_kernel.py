"""Every index against the definition, evaluated row by row in float64."""

import contextlib
import dataclasses

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jfqi
from jfqi._base.precision import entry_point
from jfqi._search import prepare, screen
from jfqi._search.problem import Problem
from tests import oracles
from tests.instances import balanced_log, cyc, random_mdp, trap
from tests.routes import ROUTES, route

S, A, N = 11, 3, 301


def assert_exact(index, losses, F, weighted):
    """The least loss up to the oracle's own rounding, and never the later of two members that tie."""
    index = np.asarray(index)
    chosen, best = losses[np.arange(len(index)), index], losses.min(1)
    wobble = 8e-16 * np.abs(F[index]).max((1, 2))
    np.testing.assert_array_less(chosen - best, 1e-14 * best + wobble * (2 * np.sqrt(best) + wobble) + 1e-300)
    _, first, kind = np.unique(F[:, weighted], axis=0, return_index=True, return_inverse=True)
    np.testing.assert_array_equal(index, first[kind.ravel()][index])


def visited(data, shape):
    seen = np.zeros(shape, bool)
    seen[data.state, data.action] = True
    return seen


def hard_case(kind, dtype):
    rng = np.random.default_rng(1)
    mdp = random_mdp(2, S, A, gamma=0.999 if kind in ("close", "slow orbit") else 0.8, endings=kind == "random")
    rho = np.ones((S, A))
    rho[::2, 1] = 0
    rho /= rho.sum()
    data = jfqi.sample(jax.random.key(0), mdp, 400, rho)
    noise, best = rng.normal(size=(N, S, A)), jfqi.solve(mdp).q
    F = {
        "random": lambda: noise,
        "close": lambda: np.concatenate([np.zeros((1, S, A)), best + 1e-3 * noise[1:]]),
        "orbit": lambda: rng.permutation(oracles.orbit(mdp, N)),
        "slow orbit": lambda: oracles.orbit(mdp, N),
        "duplicates": lambda: (best + 0.1 * noise)[rng.integers(20, size=N)],
        "unvisited": lambda: np.where(rho > 0, (best + 0.1 * noise)[rng.integers(9, size=N)], best - noise**2),
        "scales": lambda: best + noise * 10.0 ** rng.integers(-9, 9, size=(N, 1, 1)),
        "clusters": lambda: 1e3 * noise[rng.integers(4, size=N)] + 1e-4 * noise,
    }[kind]()
    return mdp, rho, data, F.astype(dtype)


KINDS = ["random", "close", "orbit", "slow orbit", "duplicates", "unvisited", "scales", "clusters"]


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, np.float64) for name in ROUTES] + [("direct", np.float32), ("both", np.float32)]
)
@pytest.mark.parametrize("kind", KINDS)
def test_map_and_closure_match_the_definition(kind, name, dtype):
    mdp, rho, data, F = hard_case(kind, dtype)
    losses = oracles.losses(F, F, data, mdp.gamma)
    with route(name):
        update = jfqi.empirical_update(F, F, data, mdp.gamma)
    assert_exact(update.index, losses, F, visited(data, (S, A)))
    np.testing.assert_allclose(update.loss, losses.min(1), rtol=1e-8)
    distances = oracles.distances(F, F, mdp, rho)
    with route(name if name == "both" else "direct"):
        closure = jfqi.check_closure(F, mdp, rho)
    assert_exact(closure.nearest, distances, F, rho > 0)
    np.testing.assert_allclose(closure.distance, distances.min(1), rtol=1e-6, atol=1e-24)
    assert closure.error == closure.distance[closure.worst] == closure.distance.max()


class UnderTheCallersJit(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_float32_classes_stay_exact(self):
        mdp, rho, data, F = hard_case("close", np.float32)

        @self.variant
        def both(F):
            with route("both"):
                update = jfqi.empirical_update(F, F, data, mdp.gamma)
            return update.index, jfqi.check_closure(F, mdp, rho).nearest

        for members in (F, hard_case("slow orbit", np.float32)[3], F[np.arange(N) % 9]):
            index, nearest = both(members)
            assert_exact(index, oracles.losses(members, members, data, mdp.gamma), members, visited(data, (S, A)))
            assert_exact(nearest, oracles.distances(members, members, mdp, rho), members, rho > 0)

    @chex.variants(with_jit=True, without_jit=True)
    def test_members_a_hundredth_apart_near_a_thousand(self):
        F = np.float32([[[1000]], [[1000.01]]])
        data = jfqi.Dataset([0], [0], np.float32([1000.01]), [0], [True])
        assert self.variant(jfqi.empirical_update)(F, F[0], data, 0.9).index == 1


@given(st.integers(0, 2**31), st.sampled_from([1e-100, 1e-6, 1.0, 1e120]), st.sampled_from([0.0, 0.5, 1.0]))
def test_any_scale_and_discount_with_barred_actions(seed, scale, gamma):
    rng = np.random.default_rng(seed)
    data = jfqi.sample(jax.random.key(seed), random_mdp(seed, S, A, endings=True, barred=True), 60)
    data = dataclasses.replace(data, reward=data.reward * scale)
    F = scale * rng.normal(size=(N, S, A))
    with route("both"):
        update = jfqi.empirical_update(np.where(data.allowed, F, np.inf), F[:20], data, gamma)
    np.testing.assert_array_equal(update.index, oracles.losses(F, F[:20], data, gamma).argmin(1))


@pytest.mark.parametrize(("name", "batch_size"), [(None, None), (None, 3), (None, 10**9), ("both", None)])
def test_members_at_equal_distances_tie_to_the_lowest_index(name, batch_size):
    corners = np.indices((2,) * 6).reshape(6, -1).T.reshape(-1, 3, 2).astype(np.float32)
    F = np.random.default_rng(0).permutation(corners)
    data = jfqi.Dataset([0, 0, 1, 1, 2, 2, 2, 2], [0, 1] * 4, [0.5, 0.5, 0, 0.5, 0, 1, 0, 1], [0, 1, 2, 0] * 2)
    with route(name) if name else contextlib.nullcontext():
        index = jfqi.empirical_update(F, F, data, 0.5, batch_size=batch_size).index
    np.testing.assert_array_equal(index, oracles.losses(F, F, data, 0.5).argmin(1))


@pytest.mark.parametrize(("members", "states", "actions"), [(1, 1, 1), (1, 4, 2), (9, 1, 5), (1031, 150, 2)])
def test_sizes_that_fit_no_tile(members, states, actions):
    mdp = random_mdp(0, states, actions, endings=True)
    data = jfqi.sample(jax.random.key(1), mdp, 500)
    F = np.random.default_rng(0).normal(size=(members, states, actions)).astype(np.float32)
    expected = oracles.losses(F, F[:37], data, 0.9).argmin(1)
    np.testing.assert_array_equal(jfqi.empirical_update(F, F, data, 0.9).index[:37], expected)
    traced = jax.jit(jfqi.empirical_update)(F, F[:37], data, 0.9)
    np.testing.assert_array_equal(traced.index, expected)


def test_a_sparse_model_with_one_crowded_row_and_column():
    states, rng = 400, np.random.default_rng(0)
    P = np.zeros((states, 2, states))
    P[np.arange(states), 0, rng.integers(states, size=states)] = P[:, 1, 0] = 1
    P[3, 0] = 1 / states
    mdp = jfqi.MDP.from_arrays(P, rng.random((states, 2)), gamma=0.9)
    F = rng.normal(size=(90, states, 2))
    np.testing.assert_allclose(jfqi.check_closure(F, mdp).distance, oracles.distances(F, F, mdp).min(1))
    np.testing.assert_allclose(jfqi.solve(mdp).q, oracles.optimal_q(mdp), atol=1e-11)


def test_a_model_whose_actions_share_rows():
    rng = np.random.default_rng(0)
    P = (rng.random((300, 2, 300)) * (rng.random((300, 2, 300)) < 0.2))[:, [0, 1, 1, 0, 1, 1, 1, 1]]
    mdp = jfqi.MDP.from_arrays(P / P.sum(2, keepdims=True), rng.random((300, 8)), gamma=0.9)
    assert len(mdp.outcomes.transitions().inner.weight) == 600
    F, policy = rng.normal(size=(60, 300, 8)), rng.dirichlet(np.ones(8), 300)
    np.testing.assert_allclose(jfqi.check_closure(F, mdp).distance, oracles.distances(F, F, mdp).min(1))
    np.testing.assert_allclose(jfqi.solve(mdp).q, oracles.optimal_q(mdp), atol=1e-11)
    np.testing.assert_allclose(jfqi.evaluate(mdp, policy).v, oracles.policy_values(mdp, policy), atol=1e-11)


def test_losses_match_the_rows_and_their_expectation():
    mdp = random_mdp(3, endings=True, barred=True)
    data = jfqi.sample(jax.random.key(0), mdp, 300)
    F = np.random.default_rng(0).normal(size=(7, 6, 3))
    expected = oracles.losses(F, F[:4], data, 0.9)
    np.testing.assert_allclose(jfqi.empirical_loss(F, F[:4], data, 0.9), expected, rtol=1e-13)
    np.testing.assert_allclose(jfqi.empirical_loss(F, F[2], jfqi.count(data), 0.9), expected[2], rtol=1e-13)
    o = mdp.outcomes
    each = [jfqi.Dataset([p // 3], [p % 3], [r], [t], [d], allowed=mdp.allowed)
            for p, r, t, d in zip(o.pair, o.reward, o.next_state, o.done, strict=True)]  # fmt: skip
    mean = sum(p * oracles.losses(F, F, row, 0.9) for p, row in zip(o.probability, each, strict=True))
    np.testing.assert_allclose(jfqi.population_loss(F, F, mdp), mean / mdp.allowed.sum(), rtol=1e-13)


def test_float64_input_is_not_rounded():
    F = np.array([[[1.0]], [[1 + 1e-12]]])
    data = jfqi.Dataset([0], [0], [1 + 1e-12], [0], [True])
    assert jfqi.empirical_update(F, F[0], data, 0.9).index == 1
    assert not jax.config.jax_enable_x64


def test_trap():
    mdp, F = trap()
    assert jfqi.population_update(F, F, mdp).index.tolist() == [1, 1, 2]
    closure = jfqi.check_closure(F, mdp)
    assert (closure.closed, closure.worst, closure.missing) == (False, 1, 1)
    assert closure.error == pytest.approx(0.405)
    losses = jfqi.empirical_loss(F, F, balanced_log(mdp), 0.9)
    np.testing.assert_allclose(np.diag(losses) - losses.min(1), [0.625, 0, 0])


def test_cyc():
    mdp, F = cyc()
    assert jfqi.population_update(F, F, mdp).index.tolist() == [1, 2, 1]
    assert jfqi.check_closure(F, mdp).error == 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_closed_means_every_pair_whatever_rho_weights(dtype):
    mdp = jfqi.problems.random_layered(jax.random.key(0), 4, 3, 2)
    F = oracles.orbit(mdp, 5).astype(dtype)
    last_pair = np.arange(24).reshape(12, 2) == 23
    assert jfqi.check_closure(F, mdp).closed
    assert jfqi.check_closure(F, mdp, last_pair).closed
    F[2, 0, 0] *= 1 + 200 * np.finfo(dtype).eps
    hidden = jfqi.check_closure(F, mdp, last_pair)
    assert (hidden.closed, hidden.missing) == (False, 1)
    assert hidden.error < 1e-14
    assert not jax.jit(lambda F: jfqi.check_closure(F, mdp).closed)(F[:-1])


def test_a_policys_values_may_cancel_in_a_closed_class():
    mdp = jfqi.MDP.from_outcomes([0, 0, 1, 1], [0, 1] * 2, [1] * 4, [1] * 4, [0, 0, 0.3, -0.1], [0, 0, 1, 1], gamma=0.9)
    F = np.float32([[[0, 0], [0.3, -0.1]]])
    assert jfqi.check_closure(F, mdp, policy=np.array([[0.25, 0.75]] * 2)).closed
    assert not jfqi.check_closure(F, mdp, policy=np.array([[0.251, 0.749]] * 2)).closed


def test_a_large_value_does_not_hide_a_gap_at_a_small_one():
    mdp = jfqi.MDP.from_outcomes([0, 1], [0, 0], [0, 0], [1, 1], [1e8, 1], [True, True], gamma=0.9)
    assert not jfqi.check_closure(np.float32([[[1e8], [1.5]]]), mdp).closed
    assert jfqi.check_closure(np.float32([[[1e8], [1.5]], [[1e8 + 8], [1]]]), mdp).closed


@pytest.mark.parametrize("name", ["screened", "tensor cores"])
def test_the_screen_never_claims_more_than_the_true_score(name):
    mdp, _, _, F = hard_case("close", np.float64)
    sizes = ROUTES[name].screening
    values = oracles.values(F)

    @entry_point
    @jax.jit
    def bounds(problem):
        origin = prepare.Origin.of(F, problem, values)
        members = prepare.prepare(F, problem, origin, lambda rows: rows[:, :0], 16)
        shift = origin.shift(values)
        built = screen.Screen.of(members, origin.radius, prepare.lengths(shift).max(), sizes)
        return members, members.distinct.at(np.arange(len(built.rows))), shift, built.floor(built.scan(shift))

    members, slots, shift, floors = bounds(Problem.of(mdp, None).for_search(N))
    scores = members.bias[slots, None] + members.slope[slots] @ shift.T
    scores[N:] = np.inf
    scores = scores.reshape(-1, sizes.group, N).min(1)
    # A group that was skipped holds no winner.
    assert np.where(floors < 1e9, floors <= scores, scores > scores.min(0)).all()
    # The zero function, far from the rest, must not blunt the bounds: few groups stay in doubt.
    assert (floors <= scores.min(0)).sum(0).mean() < 1.2
