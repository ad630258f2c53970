"""The linear system of a Markov chain, (D − N) x = b, in compiled code.

N holds the discounted chances of moving to another state, and `leak` is the mass that ends or is discounted away.
The diagonal D is formed as leak + Σ N, never as 1 − γ P(s | s), so a state that seldom moves loses no digits.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import EPS, Array, Bool, Flag, Float, Scalar
from jfqi._base.operators import Operator
from jfqi._base.precision import is_concrete, namespace
from jfqi._base.types import Values

DENSE_STATES = 64
# The rounding of numbers that have underflowed.
TINY = 1e-320
_KRYLOV_STEPS = 12


def invert(moves: Float[Array, "S S"], leak: Values) -> tuple[Float[Array, "S S"], Bool[Array, " S"]]:
    """(D − N)⁻¹, and the states that surely end, by the elimination of Grassmann, Taksar and Heyman.

    It never subtracts or swaps rows. So it is accurate however slowly the chain ends, and a state's value takes
    nothing from a state that it cannot reach.
    """
    xp = namespace(moves, leak)
    size = len(leak)
    column = np.arange(size + 1, dtype=np.int32)[None]

    def bypass(state: int, table: Array) -> Array:
        """Columns before `state` hold the inverse so far, and the others the moves that are left."""
        row = xp.where(column == state, 1, table[state][None])
        total = xp.where(column > state, row, 0).sum()
        row = row / xp.where(total > 0, total, 1)
        return xp.where(column.T[:-1] == state, row, xp.where(column == state, 0, table) + table[:, state, None] * row)

    table = xp.concatenate([moves, leak[:, None]], 1)
    if is_concrete(table):
        table = functools.reduce(lambda table, state: bypass(state, table), range(size), table)
    else:
        table = lax.fori_loop(np.int32(0), np.int32(size), bypass, table)
    return table[:, :-1], table[:, -1] > 1 - 4 * size * EPS


class Iterate(NamedTuple):
    """An approximate solution.

    Attributes:
        excess: The residual, but 0 where rounding explains it, so that large values do not hide small ones.
        enough: The residual that is accepted in each state.
        budget: The matrix products that may still be spent.
    """

    x: Array
    excess: Array
    enough: Array
    budget: Scalar

    @property
    def solved(self) -> Flag:
        return (jnp.abs(self.excess) <= self.enough).all() & jnp.isfinite(self.x).all()


def iterate(chain: Operator, scale: Array, side: Array, guess: Array, slack: Scalar, budget: Scalar) -> Iterate:
    """Solves x = side + scale ⊙ (chain x) until each state's residual is within `slack`, or its own rounding."""
    unit = EPS * (2 + min(chain.longest_sum, 1024) ** 0.5)

    def step(x: Array) -> Array:
        return scale * chain.apply(x)

    def measure(x: Array, budget: Scalar) -> Iterate:
        onward = step(x)
        residual = side + onward - x
        cancels = (x > 0).any() & (x < 0).any()
        onward_size = lax.cond(cancels, lambda: step(jnp.abs(x)), lambda: jnp.abs(onward))
        rounding = unit * jnp.abs(side) + unit * jnp.abs(x) + unit * onward_size + TINY
        excess = jnp.where(jnp.abs(residual) < rounding / 2, 0, residual)
        return Iterate(x, excess, jnp.maximum(slack, rounding), budget - 2)

    def improve(last: Iterate) -> Iterate:
        size = jnp.abs(last.excess).max()
        change, steps = _bicgstab(lambda x: x - step(x), last.excess / size, last.enough / size / 2)
        trial = measure(last.x + size * change, last.budget - 2 * steps)

        def sweep() -> Iterate:
            swept = lax.fori_loop(np.int32(0), np.int32(4 * _KRYLOV_STEPS), lambda _, x: side + step(x), last.x)
            return measure(swept, trial.budget - 4 * _KRYLOV_STEPS)

        # Krylov steps are fast on chains that mix. On long paths they fail, and plain sweeps cannot.
        return lax.cond(trial.solved | (jnp.abs(trial.excess) < size / 2).all(), lambda: trial, sweep)

    return lax.while_loop(lambda last: ~last.solved & (last.budget > 0), improve, measure(guess, budget))


class _Krylov(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    overlap: Array
    steps: Scalar


def _bicgstab(operator: Callable[[Array], Array], target: Array, tolerance: Array) -> tuple[Array, Scalar]:
    """A few steps of van der Vorst's BiCGSTAB, and their number. JAX's own has no tolerance for each entry."""

    def ratio(top: Array, bottom: Array) -> Array:
        return jnp.where(bottom == 0, 0, top / bottom)

    def advance(last: _Krylov) -> _Krylov:
        image = operator(last.direction)
        alpha = ratio(last.overlap, (target * image).sum())
        half = last.residual - alpha * image
        half_image = operator(half)
        omega = ratio((half_image * half).sum(), (half_image * half_image).sum())
        residual = half - omega * half_image
        overlap = (target * residual).sum()
        direction = residual + ratio(overlap * alpha, last.overlap * omega) * (last.direction - omega * image)
        return _Krylov(last.x + alpha * last.direction + omega * half, residual, direction, overlap, last.steps + 1)

    def unfinished(last: _Krylov) -> Array:
        return (last.steps < _KRYLOV_STEPS) & (jnp.abs(last.residual) > tolerance).any() & (last.overlap != 0)

    first = _Krylov(jnp.zeros_like(target), target, target, (target * target).sum(), np.int32(0))
    last = lax.while_loop(unfinished, advance, first)
    return last.x, last.steps
