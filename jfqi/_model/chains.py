"""Markov chains: who reaches what, and the linear system of a chain's values."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import EPS, Array
from jfqi._base.operators import Operator

# A dense factorisation is indifferent to conditioning. For few states it is also the quickest way, and for
# some more it takes over if a short iteration fails.
DIRECT_STATES, _FACTORISABLE_STATES, _TRIAL_ROUNDS = 256, 1024, 3
_FIRST_STEPS, _MOST_STEPS, _MOST_ROUNDS = 12, 2**14, 200


def reaches(chain: Operator, goal: Array) -> Array:
    """The states `[S]` from which a state in `goal` is entered with positive probability, or is held."""

    def grow(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        found = carry[0] | (chain.apply(carry[0].astype(jnp.float64)) > 0)
        return found, (found != carry[0]).any() & ~found.all()

    return lax.while_loop(lambda carry: carry[1], grow, (goal, goal.any() & ~goal.all()))[0]


def chain_values(chain: Operator, discount: Array, reward: Array, guess: Array, slack: Array = 0.0) -> Array:
    """Solves v = reward + discount ⊙ (chain v), for a chain that is discounted or ends; NaN on failure.

    Args:
        chain: `[S, S]`.
        discount: For each state, `[S]`; 0 stops the chain there.
        reward: `[S]`.
        guess: Where an iterative solve starts, `[S]`.
        slack: The sup-norm residual that is good enough; rounding level is always enough.
    """

    def factorise() -> Array:
        return jnp.linalg.solve(jnp.eye(len(reward)) - discount[:, None] * chain.to_dense(), reward)

    if len(reward) <= DIRECT_STATES:
        return factorise()
    if len(reward) > _FACTORISABLE_STATES:
        return _iterate(chain, discount, reward, guess, slack, _MOST_ROUNDS)
    v = _iterate(chain, discount, reward, guess, slack, _TRIAL_ROUNDS)
    return lax.cond(jnp.isfinite(v).all(), lambda: v, factorise)


def _iterate(chain: Operator, discount: Array, reward: Array, guess: Array, slack: Array, most_rounds: int) -> Array:
    def step(v: Array) -> Array:
        return discount * chain.apply(v)

    def enough(v: Array) -> Array:
        rounding = (4 + np.sqrt(min(chain.longest_sum, len(reward), 1024))) * EPS * jnp.maximum(_size(v), _size(reward))
        return jnp.maximum(slack, rounding)

    def improve(carry: Any) -> Any:
        v, residual, steps, rounds = carry
        # Krylov steps are fast on chains that mix. On long paths they fail, and plain sweeps cannot.
        scale = _size(residual)
        trial = v + scale * _bicgstab(lambda x: x - step(x), residual / scale, steps, enough(v) / scale / 2)
        trial_residual = reward + step(trial) - trial
        better = jnp.isfinite(trial_residual).all() & (_size(trial_residual) < scale / 2)

        def sweep() -> tuple[Array, Array]:
            swept = lax.fori_loop(np.int32(0), 2 * steps, lambda _, x: reward + step(x), v)
            return swept, reward + step(swept) - swept

        v, residual = lax.cond(better, lambda: (trial, trial_residual), sweep)
        return v, residual, jnp.where(better, steps, jnp.minimum(2 * steps, _MOST_STEPS)), rounds + 1

    def unfinished(carry: Any) -> Array:
        return (_size(carry[1]) > enough(carry[0])) & (carry[3] < most_rounds)

    start = (guess, reward + step(guess) - guess, np.int32(_FIRST_STEPS), np.int32(0))
    v, residual, _, _ = lax.while_loop(unfinished, improve, start)
    return jnp.where(_size(residual) <= enough(v), v, jnp.nan)


def _size(vector: Array) -> Array:
    return jnp.abs(vector).max()


def _bicgstab(operator: Any, target: Array, steps: Array, tolerance: Array) -> Array:
    """At most `steps` of van der Vorst's BiCGSTAB. JAX's own cannot take a traced limit or a sup norm."""

    def ratio(top: Array, bottom: Array) -> Array:
        return jnp.where(bottom == 0, 0, top / bottom)

    def advance(carry: Any) -> Any:
        x, residual, direction, overlap, done = carry
        image = operator(direction)
        alpha = ratio(overlap, (target * image).sum())
        half = residual - alpha * image
        half_image = operator(half)
        omega = ratio((half_image * half).sum(), (half_image * half_image).sum())
        x, residual = x + alpha * direction + omega * half, half - omega * half_image
        new_overlap = (target * residual).sum()
        direction = residual + ratio(new_overlap * alpha, overlap * omega) * (direction - omega * image)
        return x, residual, direction, new_overlap, done + 1

    def unfinished(carry: Any) -> Array:
        return (carry[4] < steps) & (_size(carry[1]) > tolerance) & (carry[3] != 0)

    start = (jnp.zeros_like(target), target, target, (target * target).sum(), np.int32(0))
    return lax.while_loop(unfinished, advance, start)[0]
