"""Turns a class into vectors whose products with a target's state values rank its members.

Take a table f₀ in the bulk of the class, and state values V₀ in the bulk of the targets. With x = f − f₀,
v = V′ − V₀ and e = T V₀ − f₀, the backup is affine in v, so f − T f′ = x − e − γ P v. Expanding its square,

    ‖f − T f′‖² = b + ⟨U, v⟩ + ‖e + γ P v‖²,    b = ‖x‖² − 2⟨x, e⟩,    U = −2γ Pᵀ(ρ x).

The last term is the same for every member, so the score b + ⟨U, v⟩ ranks them. Its inner dimension is S, not S × A.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import EPS, Array, Bool, Float, Int, Scalar, record
from jfqi._base.loops import map_blocks, power_of_two, take, window
from jfqi._base.precision import argmin, dot, widen
from jfqi._base.types import QStack
from jfqi._search.problem import Problem
from jfqi._search.tuning import Tuning


@record
class Members:
    """A class ready to be searched. Its distinct members fill the slots, the most promising first.

    A score b + ⟨U, v⟩ computed in float64 is within `bias_error + slope_error × |v|` of the truth.

    Attributes:
        slope: U, by member.
        index: The member in each slot.
        bias: b; +inf in an empty slot.
        slope_size: |U|, the plain Euclidean length.
        finite: Whether every member was finite.
    """

    slope: Float[Array, "N S"]
    index: Int[Array, " slots"]
    bias: Float[Array, " slots"]
    slope_size: Float[Array, " slots"]
    bias_error: Float[Array, " slots"]
    slope_error: Float[Array, " slots"]
    finite: Bool[Array, ""]


def prepare(F: QStack, problem: Problem, centre_values: Array, radius: Scalar, tuning: Tuning) -> Members:
    """`radius` is a typical |v|. It only orders the members, so that the least promising come last."""
    assert problem.reverse is not None
    N, S, A = F.shape
    norm = problem.norm
    rho = norm.rho.ravel()
    reverse = problem.reverse.scale_columns(-2 * problem.bellman.gamma * rho)
    sample = widen(spread_sample(F)).reshape(-1, S * A)
    centre, _ = centre_of(jnp.where(rho[None] > 0, sample, 0))
    centre_backup = problem.bellman.backup(centre_values).ravel()
    residual = centre_backup - centre
    probes = jnp.stack([residual, fingerprint_weights(S * A)]) * rho[None]

    def summarise(block: Array) -> tuple[Array, Array, Array, Array]:
        offset = norm.errors(block, centre)
        slope = reverse.apply(offset)
        return slope, (slope * slope).sum(1), norm.square(offset), dot(offset, probes, 1)

    slope, square_slope, square_size, probed = map_blocks(summarise, tuning.rows, F.reshape(N, -1))
    bias = square_size - 2 * probed[:, 0]
    size = jnp.sqrt(square_size)
    slope_size = jnp.sqrt(square_slope)
    promise = bias - slope_size * radius + 2.0**-10 * size * probed[:, 1]
    order, fresh = distinct(promise, F, norm.rho > 0, tuning.rows)
    slots = -(-N // tuning.tile) * tuning.tile
    index = compact(fresh, order, slots, fill=0)
    filled = jnp.arange(slots, dtype=jnp.int32) < fresh.sum(dtype=jnp.int32)

    # A sum of k terms errs by at most k ε times the sum of their sizes. For b those are ‖x‖² and, by Cauchy-Schwarz,
    # 2 ‖x‖ ‖e‖. For ⟨U, v⟩ they are 2γ ⟨|x|, P |v|⟩ ≤ 2 ‖x‖ |v|, since ρ and each row of P sum to at most 1.
    # The backup T V₀ is itself rounded, here as in a direct evaluation, which moves b by up to 4ε ‖x‖ ‖T V₀‖.
    rounding = EPS * (S * A + S + reverse.longest_sum + 16)
    residual_size = jnp.sqrt(norm.square(residual))
    backup_size = jnp.sqrt(norm.square(centre_backup))
    size = take(size, index)
    return Members(
        slope=slope,
        index=index,
        bias=jnp.where(filled, take(bias, index), jnp.inf),
        slope_size=take(slope_size, index),
        bias_error=size * (rounding * (size + 2 * residual_size) + 4 * EPS * backup_size),
        slope_error=2 * rounding * size,
        finite=jnp.isfinite(bias + square_slope).all(),
    )


def centre_of(sample: Float[Array, "k d"]) -> tuple[Float[Array, " d"], Float[Array, ""]]:
    """A point in the bulk of some vectors, and their mean distance from it. Outliers pull neither."""
    few = sample[:: -(-len(sample) // 7)]
    anchor = take(few, argmin(jnp.abs(few[:, None] - few[None]).sum((1, 2))))
    apart = jnp.abs(sample - anchor[None]).sum(1)
    rank = (apart[None] < apart[:, None]).sum(1)
    median = jnp.where(rank <= len(sample) // 2, apart, 0).max()
    inside = apart <= 1.5 * median
    share = inside / inside.sum()
    centre = anchor + dot(share, sample - anchor[None])
    return centre, dot(share, jnp.sqrt(jnp.square(sample - centre[None]).sum(1)))


def spread_sample(array: Array) -> Array:
    rows = min(power_of_two(len(array) / 128, 16, 256), len(array))
    return take(array, np.linspace(0, len(array) - 1, rows).astype(np.int32))


def fingerprint_weights(size: int) -> Float[Array, " size"]:
    """Fixed irregular weights in [-1, 1]: distinct vectors almost never share a product with them."""
    return jnp.sin(jnp.square(jnp.arange(1, size + 1, dtype=jnp.float64)))


def distinct(key: Float[Array, " n"], rows: Array, matters: Array, block: int) -> tuple[Array, Bool[Array, " n"]]:
    """Sorts rows by key, and flags in that order each one that differs from its predecessor where it matters.

    Equal keys only raise the suspicion; the rows themselves decide. Equal rows keep their order.
    """
    size = len(key)
    places = jnp.arange(size, dtype=jnp.int32)
    # XLA sorts bare integers several times faster than pairs, so the row's number replaces the key's last bits.
    last_bits = np.int64(2 ** size.bit_length() - 1)
    bits = lax.bitcast_convert_type(key, jnp.int64)
    rising = jnp.where(bits < 0, bits ^ np.int64(2**63 - 1), bits)
    packed = lax.sort((rising & ~last_bits) | places, is_stable=False)
    order = (packed & last_bits).astype(jnp.int32)
    suspect = jnp.concatenate([np.zeros(1, bool), jnp.diff(packed & ~last_bits) == 0])
    queue = compact(suspect, places, size + block, fill=size)

    def compare(step: Array, fresh: Array) -> Array:
        place = window(queue, step * block, block)
        this, previous = (widen(take(rows, take(order, jnp.minimum(place, size - 1) - back))) for back in (0, 1))
        differs = (this != previous) & jnp.broadcast_to(matters, this.shape)
        return jnp.asarray(fresh).at[place].set(differs.reshape(block, -1).any(1), mode="drop")

    steps = (suspect.sum(dtype=jnp.int32) + block - 1) // block
    return order, lax.fori_loop(np.int32(0), steps, compare, jnp.ones(size, bool))


def compact(keep: Bool[Array, " n"], ids: Int[Array, " n"], size: int, fill: Scalar) -> Int[Array, " size"]:
    """The kept ids, in order, padded to `size`."""
    place = jnp.where(keep, jnp.cumsum(keep, dtype=jnp.int32) - 1, size)
    return jnp.full(size, fill, jnp.int32).at[place].set(ids, mode="drop")
