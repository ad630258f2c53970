import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jfqi
from jfqi import Dataset
from jfqi.regressors import Table
from tests import oracles
from tests.instances import balanced_log, random_mdp

MDP = random_mdp(0, endings=True, barred=True)
LOG = jfqi.sample(jax.random.key(0), MDP, 2000)
COUNTED = jfqi.count(LOG).as_mdp(0.9)


def run(*columns, gamma=0.9, table=None, **options):
    return jfqi.fqi(table or Table(), Dataset(*columns), gamma, 1000, **options)


@pytest.mark.parametrize(("reward", "done", "value"), [(1, False, 10), (1, True, 1), (5, True, 5), (0, False, 0)])
def test_a_time_limit_is_not_an_ending(reward, done, value):
    fit = run([0], [0], [reward], [0], [done])
    assert fit.status == "converged" and fit.q.item() == pytest.approx(value, rel=1e-9)


def test_an_untried_action_is_never_preferred_and_never_enters_a_max():
    fit = run([0, 1], [0, 1], [0, -1], [1, 1], [False, True])
    assert fit.q.tolist() == [[-0.9, -np.inf], [-np.inf, -1]]
    assert fit.policy.tolist() == fit.act([0, 1]).tolist() == [0, 1]


def test_a_state_that_is_never_acted_in_has_the_lowest_value():
    columns = [0, 0], [0, 1], [0, -1], [1, 0], [False, True]
    np.testing.assert_allclose(run(*columns).q, [[-9, -1], [-10, -10]])
    assert run([0], [0], [2], [1]).q[0, 0] == pytest.approx(2 + 0.9 * 2)
    with pytest.raises(ValueError, match=r"state 1 .* Table\(floor"):
        run(*columns, gamma=1)
    assert run(*columns, gamma=1, table=Table(floor=-7)).q[0].tolist() == [-7, -1]


def test_gamma_one_converges_or_says_that_it_cannot():
    assert run([0, 0], [0, 1], [-1, -1], [0, 0], [False, True], gamma=1).q.tolist() == [[-2, -1]]
    assert [run([0], [0], [reward], [0], gamma=1).status for reward in (1, -1)] == ["ran out"] * 2
    slow = np.arange(5000) == 0
    assert run(0 * slow, 0 * slow, 1 + 0 * slow, 0 * slow, slow, gamma=1).status == "ran out"


@given(st.integers(0, 2**31), st.sampled_from([0.0, 0.5, 0.99]), st.sampled_from([1, 1e-3, 1e-8]))
def test_the_tolerance_bounds_the_distance_to_the_fixed_point(seed, gamma, tolerance):
    counts = jfqi.count(jfqi.sample(jax.random.key(seed), MDP, 2000))
    fit = jfqi.fqi(Table(), counts, gamma, 10_000, tolerance=tolerance)
    assert fit.status == "converged" and len(fit.residuals) == fit.steps
    assert abs(fit.q - oracles.optimal_q(counts.as_mdp(gamma)))[MDP.allowed].max() <= tolerance


def test_the_iterates_are_value_iteration_on_the_counted_model():
    fit = jfqi.fqi(Table(), LOG, 0.9, 6, keep=True)
    orbit = oracles.orbit(COUNTED, 7)
    np.testing.assert_allclose([f(np.arange(6)) for f in fit.iterates], np.where(MDP.allowed, orbit[1:], -np.inf))
    np.testing.assert_allclose(fit.residuals, abs(np.diff(orbit, axis=0)).max((1, 2)))
    assert fit.status == "ran out"
    np.testing.assert_allclose(
        jfqi.fqi(Table(), LOG, 0.9, 2, fit).q[MDP.allowed], oracles.orbit(COUNTED, 9)[8][MDP.allowed]
    )


def test_evaluation_takes_every_form_of_policy():
    learned, uniform = jfqi.fqi(Table(), LOG, 0.9, 1), MDP.allowed / MDP.allowed.sum(1, keepdims=True)
    for policy, table in [(learned, learned.policy), (learned.act, learned.policy), (uniform, uniform)]:
        values = jfqi.fqi(Table(), LOG, 0.9, 1000, policy=policy).values(np.arange(6))
        np.testing.assert_allclose(values, oracles.policy_values(COUNTED, table), rtol=1e-8)


def test_held_out_rows_may_lack_what_the_policy_plays():
    columns = [0, 1, 1, 1], [0, 0, 2, 2], [0, -1, -4, -4], [1] * 4, [False, True, True, True]
    np.testing.assert_allclose(run(*columns, policy=[0, 1, 0]).values([0, 1]), [-2.7, -3])
    np.testing.assert_allclose(run(*columns, policy=[0, 1, 0], table=Table(floor=-10)).values([0, 1]), [-9, -10])


def test_an_evaluated_policy_gets_the_usual_value_where_the_log_stops():
    fit = run([0, 0], [0, 1], [1, 3], [1, 0], gamma=0.5, policy=[0, 0])
    np.testing.assert_allclose(fit.values([0, 1]), [1 + 0.5 * 4, 4])


def test_one_row_that_stays_put_in_a_noisy_log_is_no_trap():
    fit = run([0, 0, 0], [0, 1, 1], [0, 0, 1], [0, 0, 0], [False, False, True], gamma=1, policy=[0])
    assert fit.values([0])[0] == pytest.approx(1)


@pytest.mark.parametrize("policy", [None, np.zeros(30_000, int)], ids=["greedy", "evaluated"])
def test_a_large_table_jumps_to_the_same_fixed_point(policy):
    counts = jfqi.count(balanced_log(jfqi.problems.random_sparse(jax.random.key(0), 30_000, 3)))
    jumped = jfqi.fqi(Table(), counts, 0.5, 1000, policy=policy)
    stepped = jfqi.fqi(Table(), counts, 0.5, 30, policy=policy)
    assert jumped.status == "converged" and jumped.steps < 3 and stepped.steps == 30
    np.testing.assert_allclose(jumped.q, stepped.q, atol=1e-8)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_logs_and_gamma_may_be_traced(self):
        q = self.variant(lambda log, gamma: jfqi.fqi(Table(), log, gamma, 1000).q)(LOG, 0.9)
        np.testing.assert_allclose(np.asarray(q)[MDP.allowed], oracles.optimal_q(COUNTED)[MDP.allowed], rtol=1e-5)


def test_bad_traced_input_gives_no_policy():
    fit = jax.jit(lambda policy: jfqi.fqi(Table(), LOG, 0.9, 5, policy=policy))(np.full(6, 7))
    assert fit.status == "invalid" and (fit.policy == -1).all()
