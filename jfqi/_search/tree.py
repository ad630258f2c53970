"""A k-d tree over the targets' coordinates, grown on a sample."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, Flag, Float, Int
from jfqi._base.loops import take
from jfqi._base.precision import argmax
from jfqi._search.queues import rising_bits, sort_by, spread_sample, up_to

# Each leaf has 2⁴ points of the sample.
_LEAF_BITS = 4


def leaves(points: Float[Array, "M r"], depth: int, wanted: Flag) -> Int[Array, " M"]:
    """Each point's leaf, among 2^`depth` of about equal size. Leaves that share leading bits lie close together.

    Every node is cut at the median of its widest coordinate. Unless the tree is `wanted`, all points are in leaf 0.
    """
    bits = depth + _LEAF_BITS
    nodes = up_to(2 ** max(depth - 1, 0))

    def along(rows: Array, axis: Array) -> Array:
        return jnp.asarray(rows).at[up_to(len(rows)), axis].get(mode="promise_in_bounds")

    def split(level: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        sample, leaf = state
        node = up_to(len(sample)) >> (bits - level)
        runs = sample.reshape(len(nodes), -1, sample.shape[1])
        owner = node[:: runs.shape[1]]
        unbounded = jnp.full((len(nodes), sample.shape[1]), jnp.inf)
        axis = argmax((-unbounded).at[owner].max(runs.max(1)) - unbounded.at[owner].min(runs.min(1)))
        value = along(sample, take(axis, node))
        order, _ = sort_by((node.astype(jnp.int64) << (62 - depth)) + (rising_bits(value) >> (depth + 2)))
        middle = jnp.minimum((2 * nodes + 1) << (bits - level - 1), len(sample) - 1)
        cut = (take(value, take(order, middle - 1)) + take(value, take(order, middle))) / 2
        return take(sample, order), 2 * leaf + (along(points, take(axis, leaf)) > take(cut, leaf))

    root = (spread_sample(points, 2**bits), jnp.zeros(len(points), jnp.int32))
    return lax.fori_loop(np.int32(0), jnp.where(wanted, np.int32(depth), 0), split, root)[1]
