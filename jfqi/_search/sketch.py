"""Finds the few directions along which a class varies, and gives members and targets coordinates along them.

Let c be a member's products with r tables E_k, and t those of T f′ − f₀. Then t = t₀ − ½ U(E) v, and exactly

    b + ⟨U, v⟩ = |c − t|² − |t|² + β + ⟨R, v⟩,    β = b − |c|² + 2⟨c, t₀⟩,    R = U − c U(E).

This holds for any tables, so a poor choice costs time and never an answer. If they are orthonormal and span the class,
β and R vanish, and the search is one for the nearest point in r dimensions. Otherwise |R| |v| bounds the rest.
A member's level is |c|² + β.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, Bool, Float, record
from jfqi._base.loops import map_blocks, or_zeros, take
from jfqi._base.precision import argmax, dot, widen
from jfqi._base.types import QStack
from jfqi._search.prepare import Members, Origin, lengths, with_columns
from jfqi._search.problem import Norm
from jfqi._search.queues import spread_sample

_SAMPLE = 64
# A direction with less than this share of one member's square is the rounding of float32.
_NEGLIGIBLE = 1e-10
# A class has structure if the axes leave out less than a tenth of each square, for a quarter of the sample.
_WELL_HELD = 0.1
_ENOUGH = 0.25
_WHOLLY_HELD = 1e-9


@record
class Axes:
    """The class's principal directions, turned so that the targets' own lie along them.

    Attributes:
        probes: ρ E.
        slopes: U(E).
        start: t₀.
        fit: Whether they hold enough of the class for the sieve to be worth a try. If not, all coordinates are 0.
        complete: Whether they hold nearly all of it, so that the coordinates alone will name most winners.
    """

    probes: Float[Array, "r pairs"]
    slopes: Float[Array, "r S"]
    start: Float[Array, " r"]
    fit: Bool[Array, ""]
    complete: Bool[Array, ""]

    @classmethod
    def of(cls, F: QStack, values: Float[Array, "M S"], norm: Norm, origin: Origin, rank: int) -> "Axes":
        rho = norm.rho.reshape(1, -1)
        offsets = _finite(norm.errors(spread_sample(F, _SAMPLE), origin.table))
        mixes, left = _principal(dot(offsets * rho, offsets, 1), rank)
        fit = (left < _WELL_HELD).sum() >= _ENOUGH * _SAMPLE
        complete = (left < _WHOLLY_HELD).sum() > _SAMPLE // 2

        def turned() -> tuple[Array, Array, Array]:
            tables = dot(mixes, offsets)
            slopes = origin.to_slope.apply(tables)
            moves = dot(_finite(origin.shift(widen(spread_sample(values, _SAMPLE)))), slopes, 1)
            # The unit vectors complete the turn where the targets do not move.
            moves = jnp.concatenate([moves, jnp.eye(rank)])
            turn = dot(_principal(dot(moves, moves, 1), rank, np.repeat([1, 1e-3], [_SAMPLE, rank]))[0], moves)
            probes = dot(turn, tables) * rho
            return probes, dot(turn, slopes), dot(probes, origin.residual)

        return lax.stop_gradient(cls(*or_zeros(fit, turned), fit, complete))

    def project(self, offsets: Float[Array, "B pairs"]) -> Float[Array, "B r"]:
        """c."""
        return or_zeros(self.fit, lambda: dot(offsets, self.probes, 1))

    def of_targets(self, shift: Float[Array, "B S"]) -> Float[Array, "B _"]:
        """Rows (t, |v|)."""
        return with_columns(self.start[None] - dot(shift, self.slopes, 1) / 2, lengths(shift))

    def of_members(self, members: Members, rounding: float, rows: int) -> Float[Array, "N _"]:
        """Rows (c, spread, level, margin). A score is within margin + spread × |v| of level − 2⟨c, t⟩."""

        def on_block(c: Array, slope: Array, bias: Array, slope_size: Array, *errors: Array) -> Array:
            size = lengths(c)
            rest = lengths(slope - dot(c, self.slopes))
            # The identity is rounded in β, in R and in t. This also covers the member's share of the sieve's sums.
            margin = rounding * (jnp.abs(bias) + 4 * size * (size + lengths(self.start[None])))
            spread = rounding * (rest + slope_size + 4 * size * lengths(self.slopes.reshape(1, -1)))
            return with_columns(c, rest + errors[1] + spread, bias + 2 * dot(c, self.start), errors[0] + margin)

        columns = (members.slope, members.bias, members.slope_size, members.bias_error, members.slope_error)
        return or_zeros(self.fit, lambda: map_blocks(on_block, rows, members.coordinates, *columns))


def _principal(
    gram: Float[Array, "k k"], rank: int, weight: Float[np.ndarray, " k"] | float = 1.0
) -> tuple[Float[Array, "r k"], Float[Array, " k"]]:
    """Mixes of k vectors that are orthonormal and roughly their principal axes; and the share of each square left out.

    Vectors count alike at every scale, so that neither outliers nor an orbit's first steps take all the axes.
    LAPACK's eigenvectors would be no better, and its threads go on spinning on the cores that the search needs.
    """
    gram = lax.stop_gradient(gram)
    scale = _finite(weight * lax.rsqrt(jnp.diagonal(gram)))

    def remove_axis(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        rest, mixes = state
        power = dot(rest, rest)
        power = dot(power, power)
        axis = take(power, argmax(jnp.diagonal(power)))
        along = dot(rest, axis)
        square = dot(along, axis)
        unit = jnp.where(square > _NEGLIGIBLE * dot(axis, axis), lax.rsqrt(square), 0)
        along = unit * along
        mix = unit * dot(axis, mixes)
        return (rest - jnp.outer(along, along), mixes - jnp.outer(along, mix)), mix

    first: tuple[Array, Array] = (_finite(gram * jnp.outer(scale, scale)), jnp.diag(scale))
    (rest, _), mixes = lax.scan(remove_axis, first, length=rank)
    return mixes, jnp.diagonal(rest)


def _finite(values: Array) -> jax.Array:
    return jnp.where(jnp.isfinite(values), values, 0)
