"""The plain definitions against the oracles, and the fast paths against the plain definitions."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jfqi
from jfqi import definitions
from tests import oracles
from tests.instances import cyc, random_mdp, trap

SEEDS = st.integers(0, 2**16)
FEW = settings(max_examples=10)


def instance(seed, members=12, S=5, A=3):
    """Of one shape for each seed, so that nothing is compiled again. The class has twins, and is in float32."""
    mdp = random_mdp(seed, S, A, gamma=0.75, endings=True)
    rng = np.random.default_rng(seed)
    F = rng.normal(size=(members, S, A))[rng.integers(members, size=members)].astype(np.float32)
    return mdp, F, jfqi.sample(jax.random.key(seed), mdp, 40)


class TestFastPathsAgree(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_losses_and_updates(self):
        losses = self.variant(jfqi.empirical_loss)
        update = self.variant(jfqi.empirical_update)

        @FEW
        @given(SEEDS)
        def holds(seed):
            _, F, data = instance(seed)
            with jax.enable_x64():
                for log in (data, jfqi.count(data)):
                    plain = definitions.empirical_update(F, F, log, 0.75)
                    chex.assert_trees_all_close(losses(F, F, log, 0.75), definitions.empirical_loss(F, F, log, 0.75))
                    chex.assert_trees_all_close(update(F, F, log, 0.75), plain, rtol=1e-12)

        holds()

    @chex.variants(with_jit=True, without_jit=True)
    def test_closure(self):
        check = self.variant(jfqi.check_closure)

        @FEW
        @given(SEEDS, st.booleans())
        def holds(seed, closed):
            mdp = jfqi.problems.random_layered(jax.random.key(seed), 3, 2, 2)
            F = oracles.orbit(mdp, 5)
            F[2] += np.random.default_rng(seed).normal(size=mdp.shape) * (not closed)
            rho = np.random.default_rng(seed).dirichlet(np.ones(12)).reshape(6, 2)
            with jax.enable_x64():
                fast = check(F, mdp, rho)
                plain = definitions.check_closure(F, mdp, rho)
            assert fast.closed == plain.closed == closed
            chex.assert_trees_all_equal((fast.nearest, fast.missing), (plain.nearest, plain.missing))
            chex.assert_trees_all_close(np.asarray(fast.distance), np.asarray(plain.distance), atol=1e-25)

        holds()

    @chex.variants(with_jit=True, without_jit=True)
    def test_fqi(self):
        run = self.variant(lambda F, data, init: jfqi.fqi(F, data, 0.75, 9, init))

        @FEW
        @given(SEEDS)
        def holds(seed):
            _, F, data = instance(seed)
            with jax.enable_x64():
                fast = run(F, data, F[0] + 1)
                plain = definitions.fqi(F, data, 0.75, 9, F[0] + 1)
                chex.assert_trees_all_close((fast.path, fast.q, fast.policy), tuple(plain), rtol=0)

        holds()


@FEW
@given(SEEDS)
def test_the_screened_search_agrees(seed):
    _, F, data = instance(seed, members=400, S=9, A=3)
    with jax.enable_x64():
        plain = definitions.empirical_update(F, F, data, 0.75)
        chex.assert_trees_all_close(jfqi.empirical_update(F, F, data, 0.75), plain, rtol=1e-12)


def test_the_definitions_match_the_oracles_in_the_default_precision():
    mdp = random_mdp(3, endings=True, barred=True)
    data = jfqi.sample(jax.random.key(0), mdp, 300)
    F = np.random.default_rng(0).normal(size=(7, 6, 3))
    np.testing.assert_allclose(definitions.empirical_loss(F, F, data, 0.9), oracles.losses(F, F, data, 0.9), rtol=1e-5)
    np.testing.assert_allclose(
        definitions.check_closure(F, mdp).distance, oracles.distances(F, F, mdp).min(1), rtol=1e-5
    )


def test_worked_instances():
    mdp, F = trap()
    assert definitions.check_closure(F, mdp).error == pytest.approx(0.405)
    mdp, F = cyc()
    assert definitions.fqi(F, mdp, 0.5, 3).path.tolist() == [1, 2, 1]
    assert definitions.fqi(F, jfqi.sample(jax.random.key(0), mdp, 4000), 0.5, 4).path.tolist() == [1, 2, 1, 2]


def test_the_loss_and_the_inherent_error_are_differentiable():
    data = jfqi.Dataset([0], [0], [1.0], [0])
    F = jnp.array([[[0.0]], [[3.0]]])
    # L = (f − 1 − γ f′)², at f = f′ = 3.
    assert jax.grad(lambda gamma: definitions.empirical_loss(F, F[1], data, gamma)[1])(0.5) == pytest.approx(-3)
    mdp, F = trap()
    # The error is (0.5 + γ − 0.5)² / 2.
    assert jax.grad(lambda gamma: definitions.check_closure(F, mdp.with_gamma(gamma)).error)(0.9) == pytest.approx(0.9)
