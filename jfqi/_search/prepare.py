"""Turns a class into vectors whose products with a target's state values rank its members.

Take a table f₀ in the bulk of the class, and state values V₀ in the bulk of the targets. With x = f − f₀,
v = V′ − V₀ and e = T V₀ − f₀, the backup is affine in v, so f − T f′ = x − e − γ P v. Expanding its square,

    ‖f − T f′‖² = b + ⟨U, v⟩ + ‖f₀ − T f′‖²,    b = ‖x‖² − 2⟨x, e⟩,    U = −2γ Pᵀ(ρ x).

The last term is the same for every member, so the score b + ⟨U, v⟩ ranks them. Its inner dimension is S, not S × A.
"""

from collections.abc import Callable

import jax.numpy as jnp

from jfqi._base import EPS, Array, Bool, Float, Scalar, record
from jfqi._base.loops import map_blocks, power_of_two, row_major, take
from jfqi._base.operators import Operator
from jfqi._base.precision import argmin, dot, widen
from jfqi._base.types import QStack
from jfqi._search.problem import Problem
from jfqi._search.queues import Queue, distinct, fingerprint_weights, spread_sample


@record
class Origin:
    """The point (f₀, V₀) around which scores are expanded.

    Attributes:
        table: f₀.
        values: V₀.
        residual: e.
        radius: A typical |v|.
        to_slope: The map from x to U.
        reached: 1 for each state whose value enters the backup of a weighted pair. U is 0 in the others.
    """

    table: Float[Array, " pairs"]
    values: Float[Array, " S"]
    residual: Float[Array, " pairs"]
    radius: Float[Array, ""]
    to_slope: Operator
    reached: Float[Array, " S"]

    @classmethod
    def of(cls, F: QStack, problem: Problem, values: Float[Array, "M S"]) -> "Origin":
        assert problem.reverse is not None
        rho = problem.norm.rho.ravel()
        table, _ = _centre_of(jnp.where(rho[None] > 0, _some(F).reshape(-1, len(rho)), 0))
        to_slope = problem.reverse.scale_columns(-2 * problem.bellman.gamma * rho)
        reached = (to_slope.apply(jnp.ones(len(rho))) != 0).astype(jnp.float64)
        centre, radius = _centre_of(jnp.nan_to_num(_some(values), posinf=0, neginf=0) * reached[None])
        residual = problem.bellman.backup(centre).ravel() - table
        return cls(table, centre, residual, radius, to_slope, reached)

    @property
    def rounding(self) -> float:
        """A sum of k terms errs by at most k ε times the sum of their sizes. This is k ε for the longest here."""
        return EPS * (len(self.table) + len(self.values) + self.to_slope.longest_sum + 64)

    def shift(self, values: Float[Array, "B S"]) -> Float[Array, "B S"]:
        """v, and 0 in the states that no score depends on. A target that is not finite stays so."""
        return (values - self.values[None]) * self.reached[None]


@record
class Members:
    """A class ready to be searched. A score computed in float64 is within `bias_error + slope_error × |v|` of true.

    Attributes:
        slope: U.
        bias: b.
        slope_size: |U|, the plain Euclidean length.
        coordinates: The products under ρ of x with some given tables.
        distinct: One of each set of twins, the first; the most promising members come first.
        finite: Whether every member was finite.
    """

    slope: Float[Array, "N S"]
    bias: Float[Array, " N"]
    slope_size: Float[Array, " N"]
    bias_error: Float[Array, " N"]
    slope_error: Float[Array, " N"]
    coordinates: Float[Array, "N r"]
    distinct: Queue
    finite: Bool[Array, ""]

    def error(self, member: Array, size: Scalar) -> Array:
        """That bound for these members, where |v| is `size`."""
        return take(self.bias_error, member) + take(self.slope_error, member) * size


def prepare(F: QStack, problem: Problem, origin: Origin, project: Callable[[Array], Array], rows: int) -> Members:
    """`project` turns rows x into their coordinates."""
    norm = problem.norm
    probes = jnp.stack([origin.residual, fingerprint_weights(norm.rho.size)]) * norm.rho.reshape(1, -1)

    def summarise(block: Array) -> tuple[Array, ...]:
        offset = norm.errors(block, origin.table)
        slope = row_major(origin.to_slope.apply(offset))
        return slope, lengths(slope), norm.square(offset), dot(offset, probes, 1), project(offset)

    slope, slope_size, square_size, probed, coordinates = map_blocks(summarise, rows, F.reshape(len(F), -1))
    bias = square_size - 2 * probed[:, 0]
    size = jnp.sqrt(square_size)
    promise = bias - slope_size * origin.radius + 2.0**-10 * size * probed[:, 1]
    order, fresh = distinct(promise, F, norm.rho > 0, rows)

    # The terms of b sum to ‖x‖² and, by Cauchy-Schwarz, 2 ‖x‖ ‖e‖. Those of ⟨U, v⟩ sum to 2γ ⟨|x|, P |v|⟩, which is
    # at most 2 ‖x‖ |v|, since ρ and each row of P sum to at most 1. The backup T V₀ is itself rounded, here as in
    # a direct evaluation, which moves b by up to 4ε ‖x‖ ‖T V₀‖.
    residual_size = jnp.sqrt(norm.square(origin.residual))
    backup_size = jnp.sqrt(norm.square(origin.table + origin.residual))
    return Members(
        slope=slope,
        bias=bias,
        slope_size=slope_size,
        bias_error=size * (origin.rounding * (size + 2 * residual_size) + 4 * EPS * backup_size),
        slope_error=2 * origin.rounding * size,
        coordinates=coordinates,
        distinct=Queue.of(fresh, order),
        finite=jnp.isfinite(bias + slope_size).all(),
    )


def lengths(vectors: Float[Array, "B d"]) -> Float[Array, " B"]:
    return jnp.sqrt((vectors * vectors).sum(1))


def with_columns(vectors: Array, *columns: Array) -> Array:
    return jnp.concatenate([vectors, *(column[..., None] for column in columns)], -1)


def _some(rows: Array) -> Array:
    return widen(spread_sample(rows, min(power_of_two(len(rows) / 128, 16, 256), len(rows))))


def _centre_of(sample: Float[Array, "k d"]) -> tuple[Float[Array, " d"], Float[Array, ""]]:
    """A point in the bulk of some vectors, and their mean distance from it. Outliers pull neither."""
    few = sample[:: -(-len(sample) // 7)]
    anchor = take(few, argmin(jnp.abs(few[:, None] - few[None]).sum((1, 2))))
    apart = jnp.abs(sample - anchor[None]).sum(1)
    rank = (apart[None] < apart[:, None]).sum(1)
    median = jnp.where(rank <= len(sample) // 2, apart, 0).max()
    inside = apart <= 1.5 * median
    share = inside / inside.sum()
    centre = anchor + dot(share, sample - anchor[None])
    return centre, dot(share, lengths(sample - centre[None]))
