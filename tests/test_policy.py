"""The exact core under a fixed policy: fitted Q evaluation."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jfqi
from jfqi import definitions
from tests import oracles
from tests.instances import random_mdp, random_policy

MODEL = random_mdp(1, endings=True, barred=True)
POLICY = random_policy(1, MODEL)


@pytest.mark.parametrize("members", [9, 400])
def test_losses_and_updates_take_the_policys_mean(members):
    F = np.random.default_rng(0).normal(size=(members, *MODEL.shape))
    data = jfqi.sample(jax.random.key(0), MODEL, 200)
    losses = oracles.losses(F, F, data, 0.9, POLICY)
    distances = oracles.distances(F, F, MODEL, policy=POLICY)
    assert (losses.argmin(1) != oracles.losses(F, F, data, 0.9).argmin(1)).any()
    update = jfqi.empirical_update(F, F, data, 0.9, policy=POLICY)
    assert_array_equal(update.index, losses.argmin(1))
    assert_allclose(update.loss, losses.min(1))
    assert_allclose(jfqi.check_closure(F, MODEL, policy=POLICY).distance, distances.min(1))
    if members == 9:
        assert_array_equal(jfqi.population_update(F, F, MODEL, policy=POLICY).index, distances.argmin(1))
        assert_allclose(jfqi.empirical_loss(F, F, data, 0.9, policy=POLICY), losses)
        assert_allclose(np.diff(jfqi.population_loss(F, F, MODEL, policy=POLICY)), np.diff(distances))
        assert_allclose(jfqi.bellman_backup(MODEL, F[0], policy=POLICY), oracles.backup(MODEL, F[0], POLICY))
        assert_allclose(definitions.empirical_loss(F, F, data, 0.9, policy=POLICY), losses, rtol=1e-5)
        assert_allclose(definitions.check_closure(F, MODEL, policy=POLICY).distance, distances.min(1), rtol=1e-5)
        actions = POLICY.argmax(1)
        plain = definitions.fqi(F, data, 0.9, 5, policy=actions)
        assert_array_equal(plain.path, jfqi.fqi(F, data, 0.9, 5, policy=actions).path)


def test_a_bad_policy_raises_or_spoils():
    F = np.random.default_rng(0).normal(size=(9, *MODEL.shape))
    with pytest.raises(jfqi.InputError, match="sum to"):
        jfqi.check_closure(F, MODEL, policy=2 * POLICY)
    index = jax.jit(lambda policy: jfqi.population_update(F, F[0], MODEL, policy=policy).index)
    assert index(2 * POLICY) == -1
    assert index(POLICY) == oracles.distances(F, F[:1], MODEL, policy=POLICY).argmin()


def test_a_closed_class_evaluates_its_policy():
    F = jfqi.closed_class(MODEL, policy=POLICY)
    assert jfqi.check_closure(F, MODEL, policy=POLICY).closed
    assert jfqi.check_realizability(F, MODEL, policy=POLICY).realizable
    assert not jfqi.check_realizability(F[:5], MODEL, policy=POLICY).realizable
    assert_allclose(oracles.values(F[-1], policy=POLICY), oracles.policy_values(MODEL, POLICY))
    witness = jfqi.closure_witness(F[:5], MODEL, policy=POLICY)
    assert witness.member == 4
    assert_allclose(witness.backup, F[5])


@pytest.mark.parametrize("groups", [[0, 1, 2], [0, 0, 1]])
def test_a_grids_closure_is_that_of_its_stack(groups):
    grid = jfqi.GridClass([-1.0, 0.2, 1.0], groups, 2)
    for seed in range(6):
        mdp = random_mdp(seed, 3, 2, endings=True)
        policy = random_policy(seed, mdp)
        error = oracles.distances(grid.stack(), grid.stack(), mdp, policy=policy).min(1).max()
        assert_allclose(jfqi.check_closure(grid, mdp, policy=policy).error, error)


def test_a_grid_is_closed_for_one_action_but_not_for_a_mixture():
    mdp = jfqi.MDP.from_outcomes([0, 0, 1, 1], [0, 1, 0, 1], [1] * 4, [1] * 4, [0] * 4, [0, 0, 1, 1], gamma=1)
    grid = jfqi.GridClass([0.0, 1.0], [0, 1], 2)
    assert jfqi.check_closure(grid, mdp, policy=np.eye(2)).closed
    assert not jfqi.check_closure(grid, mdp, policy=np.full((2, 2), 0.5)).closed
