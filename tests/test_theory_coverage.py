"""Concentrability and occupancies, against brute force and worked values."""

import itertools

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jfqi
from jfqi import MDP
from jfqi._theory import coverage as coverage_module
from tests import oracles
from tests.instances import cyc, random_mdp, trap


def just_above(value):
    return pytest.approx(value * (1 + 1e-12), rel=1e-12, abs=0)


def markov_chain(P, start, gamma=0.9):
    return MDP.from_arrays(np.array(P, float)[:, None], np.zeros((len(P), 1)), gamma=gamma, start=start)


def nonstationary():
    columns = [0, 0, 1, 1, 2], [0, 0, 0, 1, 0], [0, 1, 1, 2, 2], [0.5, 0.5, 1, 1, 1], [0] * 5, [0, 0, 0, 0, 1]
    return MDP.from_outcomes(*columns, gamma=0.9, start=[1, 0, 0])


def brute_force(mdp, horizon):
    """m_t(s), `[horizon + 1, S]`, as a max over every sequence of deterministic rules."""
    P, states = oracles.dense(mdp)[0], np.arange(mdp.num_states)
    chains = [P[states, rule] for rule in itertools.product(*map(np.flatnonzero, mdp.allowed))]
    laws, chances = mdp.start[None], [mdp.start]
    for _ in range(horizon):
        laws = np.concatenate([laws @ chain for chain in chains])
        chances.append(laws.max(0))
    return np.array(chances)


def long_sweep(mdp, horizon):
    P, W, chances = oracles.dense(mdp)[0], np.eye(mdp.num_states), []
    for _ in range(horizon):
        chances.append(mdp.start @ W)
        W = (P @ W).max(1)
    return np.array(chances)


def random_case(seed, S, A, branching, endings):
    mdp, rng = random_mdp(seed, S, A, 0.8, branching, endings, barred=True), np.random.default_rng(seed)
    mdp = MDP(mdp.outcomes, mdp.mean_reward, mdp.allowed, rng.dirichlet(np.full(S, 0.3)), mdp.gamma)
    rho = rng.uniform(0.1, 1, (S, A)) * mdp.allowed
    return mdp, rho / rho.sum(), np.where(mdp.allowed, rho / rho.sum(), np.inf).min(1)


@given(st.integers(0, 10**6), st.integers(1, 3), st.booleans())
def test_it_agrees_with_brute_force_over_nonstationary_policies(seed, branching, endings):
    mdp, rho, scarcest = random_case(seed, 3, 2, branching, endings)
    chances, found = brute_force(mdp, 5), jfqi.concentrability(mdp, rho, horizon=5)
    np.testing.assert_allclose(found.per_step, (chances / scarcest).max(1), rtol=1e-12)
    np.testing.assert_allclose(found.reach.lower, chances.max(0), rtol=1e-12)
    assert found.state.lower == pytest.approx((chances / rho.sum(1)).max())
    assert found.lower == pytest.approx(chances[found.worst_time, found.worst_state] / scarcest[found.worst_state])


@given(st.integers(0, 10**6), st.integers(1, 2), st.booleans(), st.sampled_from([1, 3, None]))
def test_the_bracket_holds_at_all_later_times(seed, branching, endings, horizon):
    mdp, rho, scarcest = random_case(seed, 7, 2, branching, endings)
    chances, found = long_sweep(mdp, 600), jfqi.concentrability(mdp, rho, horizon=horizon)
    per_step, times = (chances / scarcest).max(1), np.arange(600)
    discounted = (0.2**2 * ((times + 1) * 0.8**times) @ per_step**0.5) ** 2
    assert (chances.max(0) <= found.reach.upper * (1 + 1e-13)).all()
    assert found.discounted.lower - 1e-9 <= discounted <= found.discounted.upper + 1e-9 <= found.upper + 1e-9
    later = per_step[found.horizon + 1 :]
    assert ((found.tail.lower - 1e-9 <= later) & (later <= found.tail.upper + 1e-9)).all()
    assert found.slack < 1e-10
    if horizon is None:
        assert found.upper == pytest.approx(found.lower, rel=1e-4)


def test_a_supremum_that_is_never_attained():
    mdp = markov_chain([[0.5, 0.25, 0.25], [0, 1, 0], [0, 0, 1]], [1, 0, 0])
    reach = jfqi.concentrability(mdp, horizon=2).reach
    assert (reach.lower[1], reach.upper[1]) == (3 / 8, just_above(1 / 2))


def test_periodic_chains():
    mdp = markov_chain([[0, 1], [1, 0]], [0.75, 0.25])
    found = jfqi.concentrability(mdp, horizon=2)
    assert (found.lower, found.upper) == (1.5, just_above(1.5))
    ring = jfqi.concentrability(markov_chain(np.roll(np.eye(11), 1, 1), np.arange(11) / 55))
    assert (ring.lower, ring.upper) == (pytest.approx(2), just_above(2))


def test_a_slow_leak_is_bounded_by_its_limit():
    mdp = markov_chain([[1 - 4e-7, 1e-7, 3e-7], [0, 1, 0], [0, 0, 1]], [1, 0, 0])
    np.testing.assert_allclose(jfqi.concentrability(mdp, horizon=16).reach.upper, [1, 0.25, 0.75], rtol=1e-8)


def test_stationary_policies_reach_less():
    mdp, rho = nonstationary(), np.array([[0.33, 0], [0.33, 0.33], [0.01, 0]])
    found = jfqi.concentrability(mdp, rho)
    np.testing.assert_allclose(found.per_step[2:5] * 0.01, [1 / 2, 3 / 4, 7 / 8])
    assert (found.worst_state, found.upper) == (2, pytest.approx(100))
    assert max(jfqi.occupancy(mdp, [0, action, 0], 40)[:, 2].max() for action in (0, 1)) == 0.5
    wait_then_go = [[0, 0, 0], [0, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert jfqi.occupancy(mdp, wait_then_go, 4)[3, 2, 0] == 3 / 4


def test_the_discounted_form():
    found = jfqi.concentrability(cyc()[0])
    assert found.per_step[:4].tolist() == [4, 4, 0, 0]
    assert (found.discounted.lower, found.discounted.upper, found.upper) == (1, just_above(1), just_above(4))
    assert jfqi.concentrability(trap()[0]).upper == just_above(2)


def test_only_reachable_pairs_need_data():
    columns = [0, 0, 1, 2], [0, 1, 0, 0], [0, 1, 3, 2], [1, 1, 1, 1], [0] * 4
    mdp = MDP.from_outcomes(*columns, gamma=0.9, start=[1, 0, 0, 0])
    assert jfqi.concentrability(mdp, [[0.25, 0.25], [0.5, 0], [0, 0], [0, 0]]).upper == just_above(4)
    found = jfqi.concentrability(mdp, [[0.5, 0], [0.5, 0], [0, 0], [0, 0]])
    assert (found.lower, found.discounted.upper, found.state.upper) == (np.inf, np.inf, just_above(2))
    assert found.uncovered.tolist() == [[0, 1]]
    ended = MDP.from_outcomes(*columns, gamma=0.9, start=[0, 0, 0, 1])
    assert jfqi.concentrability(ended).upper == 0


def test_a_pair_without_data_counts_however_late_and_unlikely():
    mdp = jfqi.problems.chain(400, slip=0.99)
    rho = np.ones(mdp.shape)
    rho[-1, 0] = 0
    found = jfqi.concentrability(mdp, rho / rho.sum(), horizon=3)
    assert (found.lower, found.worst_state, found.worst_time) == (np.inf, 399, -1)


def test_a_model_too_large_to_sweep_still_gets_a_bracket(monkeypatch):
    mdp, rho, scarcest = random_case(0, 30, 3, 5, True)
    monkeypatch.setattr(coverage_module, "MAX_SWEPT_STATES", 8)
    found, per_step = jfqi.concentrability(mdp, rho), (long_sweep(mdp, 99) / scarcest).max(1)
    np.testing.assert_allclose(found.per_step, per_step[:2])
    assert per_step[2:].max() <= found.tail.upper <= found.upper
    with pytest.raises(ValueError, match="over the limit"):
        jfqi.concentrability(mdp, horizon=5)


class Occupancies(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_against_matrix_powers(self):
        mdp = random_mdp(1, endings=True, barred=True)
        rules = np.random.default_rng(0).random((4, *mdp.shape)) * mdp.allowed
        rules /= rules.sum(2, keepdims=True)
        (P, R), law = oracles.dense(mdp), mdp.start
        for rule, pairs in zip(rules, self.variant(lambda rules: jfqi.occupancy(mdp, rules, 4))(rules), strict=True):
            np.testing.assert_allclose(pairs, law[:, None] * rule, rtol=1e-5)
            law = np.einsum("s,sa,sat->t", law, rule, P)
        visits = np.asarray(self.variant(jfqi.occupancy)(mdp, rules[0]))
        assert (visits * R).sum() == pytest.approx(mdp.start @ oracles.policy_values(mdp, rules[0]), rel=1e-5)

    @chex.variants(with_jit=True, without_jit=True)
    def test_weighted_norms(self):
        values, weights = np.array([[3e30, -4e30, np.inf], [0, 0, 1]]), np.array([0.25, 0.25, 0])
        for p, norm in ((1, 1.75e30), (2, 2.5e30), (40, 4e30 * 0.25**0.025), (np.inf, 4e30)):
            found = self.variant(lambda values, p=p: jfqi.weighted_norm(values, weights, p))(values)
            np.testing.assert_allclose(found, [norm, 0], rtol=1e-5)


def test_visits_on_a_large_sparse_model():
    mdp = random_mdp(0, S=1500, A=2, endings=True)
    policy = np.arange(1500) % 2
    assert (jfqi.occupancy(mdp, policy) * mdp.mean_reward).sum() == pytest.approx(jfqi.evaluate(mdp, policy).value)


def test_bad_input_is_named():
    mdp = trap()[0]
    with pytest.raises(ValueError, match="never ends"):
        jfqi.occupancy(mdp.with_gamma(1), [1])
    with pytest.raises(ValueError, match=r"could be \[H, S\] or \[S, A\]"):
        jfqi.occupancy(cyc()[0], [[0, 1], [1, 0]], 2)
    with pytest.raises(ValueError, match="pass its length"):
        jfqi.occupancy(mdp, [[0], [1], [0]])
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.jit(jfqi.concentrability)(mdp)
    with pytest.raises(ValueError, match=r"p is 0\.5"):
        jfqi.weighted_norm([1.0], [1.0], 0.5)
