"""Turns a class into vectors whose products with a target's state values rank its members.

With x = f − f₀ and v = V − V₀ around a centre, and up to a term that is the same for every member,

    ‖f − T f′‖² = b + ⟨U, v⟩,    b = ‖x‖² − 2⟨x, T f₀ − f₀⟩,    U = −2γ Pᵀ(ρ x).

The inner dimension is S, not S × A.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base.loops import map_blocks, power_of_two, take, window
from jfqi._base.precision import EPS, Array, argmin, dot
from jfqi._base.records import record
from jfqi._kernel.problem import Problem
from jfqi._kernel.tuning import Tuning


@record
class Members:
    """A class ready to be searched. Its distinct members fill the slots, the most promising first.

    A score b + ⟨U, v⟩ computed in float64 is within `bias_error + slope_error × ‖v‖` of the truth.

    Attributes:
        slope: U, by member, `[N, S]`.
        index: The member in each slot, `[slots]`, like all that follow.
        bias: b; +inf in an empty slot.
        norm: ‖U‖.
        finite: Whether every member was finite.
    """

    slope: Array
    index: Array
    bias: Array
    norm: Array
    bias_error: Array
    slope_error: Array
    finite: Array


def centre_of(sample: Array) -> tuple[Array, Array]:
    """A point in the bulk of some vectors `[k, d]`, and their distance from it. Outliers pull neither."""
    few = sample[:: -(-len(sample) // 7)]
    anchor = take(few, argmin(jnp.abs(few[:, None] - few[None]).sum((1, 2))))
    apart = jnp.abs(sample - anchor[None]).sum(1)
    median = jnp.where((apart[None] < apart[:, None]).sum(1) <= len(sample) // 2, apart, 0).max()
    share = (apart <= 1.5 * median) / (apart <= 1.5 * median).sum()
    centre = anchor + dot(share, sample - anchor[None])
    return centre, dot(share, jnp.sqrt(jnp.square(sample - centre[None]).sum(1)))


def spread_sample(array: Array) -> Array:
    rows = min(power_of_two(len(array) / 128, 16, 256), len(array))
    return take(array, np.linspace(0, len(array) - 1, rows).astype(np.int32))


def fingerprint_weights(size: int) -> Array:
    """Fixed irregular weights in [-1, 1]: distinct vectors almost never share a product with them."""
    return jnp.sin(jnp.square(jnp.arange(1, size + 1, dtype=jnp.float64)))


def distinct(key: Array, rows: Array, matters: Array, block: int) -> tuple[Array, Array]:
    """Sorts rows by key, and flags in that order each one that differs from its predecessor where it matters.

    Equal keys only raise the suspicion; the rows themselves decide. Equal rows keep their order.
    """
    size = len(key)
    # XLA sorts bare integers several times faster than pairs, so the row's number replaces the key's last bits.
    bits, low = lax.bitcast_convert_type(key, jnp.int64), np.int64(2 ** size.bit_length() - 1)
    rising = jnp.where(bits < 0, bits ^ np.int64(2**63 - 1), bits)
    packed = lax.sort((rising & ~low) | jnp.arange(size, dtype=jnp.int32), is_stable=False)
    key, order = packed & ~low, (packed & low).astype(jnp.int32)
    suspect = jnp.concatenate([np.zeros(1, bool), key[1:] == key[:-1]])
    queue = compact(suspect, jnp.arange(size, dtype=jnp.int32), size + block, fill=size)

    def compare(step: Array, fresh: Array) -> Array:
        place = window(queue, step * block, block)
        this, previous = (take(rows, take(order, jnp.minimum(place, size - 1) - back)) for back in (0, 1))
        differs = ((this != previous) & jnp.broadcast_to(matters, this.shape)).reshape(block, -1).any(1)
        return fresh.at[place].set(differs, mode="drop")

    steps = (suspect.sum(dtype=jnp.int32) + block - 1) // block
    return order, lax.fori_loop(np.int32(0), steps, compare, jnp.ones(size, bool))


def compact(keep: Array, ids: Array, size: int, fill: Array) -> Array:
    """The kept ids, in order, padded to `size`."""
    place = jnp.where(keep, jnp.cumsum(keep, dtype=jnp.int32) - 1, size)
    return jnp.full(size, fill, jnp.int32).at[place].set(ids, mode="drop")


def prepare(problem: Problem, F: Array, centre_values: Array, radius: Array, tuning: Tuning) -> Members:
    """`radius` is a typical ‖v‖. It only orders the members, so that the least promising come last."""
    assert problem.reverse is not None
    rho, (N, S, A) = problem.rho.ravel(), F.shape
    reverse = problem.reverse.scale_columns(-2 * problem.bellman.gamma * rho)
    sample = jnp.where(problem.rho[None] > 0, spread_sample(F), 0).astype(jnp.float64)
    centre, _ = centre_of(sample.reshape(-1, S * A))
    centre_backup = problem.bellman.backup(centre_values).ravel()
    residual = centre_backup - centre
    probes = jnp.stack([residual, fingerprint_weights(S * A)]) * rho[None]

    def summarise(block: Array) -> tuple[Array, Array, Array, Array]:
        offset = problem.errors(block, centre)
        slope = reverse.apply(offset)
        return slope, (slope * slope).sum(1), problem.square_norm(offset, 1), dot(offset, probes, 1)

    slope, square_norm, square_size, probed = map_blocks(summarise, tuning.rows, F.reshape(N, -1))
    bias, size = square_size - 2 * probed[:, 0], jnp.sqrt(square_size)
    norm = jnp.sqrt(square_norm)
    order, fresh = distinct(bias - norm * radius + 2.0**-10 * size * probed[:, 1], F, problem.rho > 0, tuning.rows)
    slots = -(-N // tuning.tile) * tuning.tile
    index = compact(fresh, order, slots, fill=0)
    filled = jnp.arange(slots, dtype=jnp.int32) < fresh.sum(dtype=jnp.int32)

    # Each sum of k terms is within k ε of the sum of their sizes, which Cauchy-Schwarz bounds by these norms.
    # The last term is the rounding of a backup, which a direct evaluation suffers as well.
    rounding = EPS * (S * A + S + reverse.longest_sum + 16)
    residual_size = jnp.sqrt((rho * residual * residual).sum())
    backup_size = jnp.sqrt((rho * centre_backup * centre_backup).sum())
    size = take(size, index)
    return Members(
        slope=slope,
        index=index,
        bias=jnp.where(filled, take(bias, index), jnp.inf),
        norm=take(norm, index),
        bias_error=size * (rounding * (size + 2 * residual_size) + 4 * EPS * backup_size),
        slope_error=2 * rounding * size,
        finite=jnp.isfinite(bias + square_norm).all(),
    )
