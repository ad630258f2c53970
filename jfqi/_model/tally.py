"""A short cut from a long, sparse log to its backup, for runs whose every step is one product.

`count` carries each row's reward through its sort, because losses need the reward of each outcome. A backup needs
only that of each pair, so here bare integers are sorted. FQI on a grid, from a million rows of ICU-Sepsis, is
3.3 times faster this way (`python -m benchmarks.classes`).
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base import Array, ArrayLike, Flag, Float, Int, checks, record
from jfqi._base.loops import bucket, pad_rows, power_of_two, take
from jfqi._base.operators import SLAB, Dense, Operator, Sparse
from jfqi._base.packing import resident
from jfqi._base.precision import is_concrete
from jfqi._base.types import QTable
from jfqi._model.bellman import Bellman
from jfqi._model.counts import Counts, check_ids
from jfqi._model.data import Dataset

LONG_LOG = 2**16


@record
class Frequencies(Operator):
    """P̂ as counts over visits. With rows ranked by length, each slab spans only the rows that reach it.

    Attributes:
        slabs: Counts. Each holds the next few entries of the longest rows; their sum is the whole matrix.
        rank: The place of each pair among the rows.
        visits: The rows of the log for each pair, or 1 if it has none.
    """

    slabs: tuple[Sparse, ...]
    rank: Int[Array, " pairs"]
    visits: Float[Array, " pairs"]

    @property
    def longest_sum(self) -> int:
        return sum(slab.longest_sum for slab in self.slabs)

    def times(self, columns: Array) -> jax.Array:
        total = jnp.zeros((0, columns.shape[1]))
        for slab in reversed(self.slabs):
            total = slab.times(columns) + pad_rows(total, slab.shape[0], 0)
        return take(total, self.rank) / self.visits[:, None]

    def scale_columns(self, factor: Array) -> Frequencies:
        return dataclasses.replace(self, slabs=tuple(slab.scale_columns(factor) for slab in self.slabs))

    def mix_rows(self, choice: Array) -> Dense:
        return Dense(self.to_dense()).mix_rows(choice)

    def to_dense(self) -> Array:
        return self.times(jnp.eye(self.slabs[0].shape[1]))


def tally(
    data: Dataset | Counts, shape: tuple[int, int], gamma: ArrayLike, valid: Flag
) -> tuple[Bellman, QTable] | None:
    """The counted backup and ρ̂; None unless the log is concrete, long and sparse."""
    S, A = shape
    if not (isinstance(data, Dataset) and is_concrete(data) and LONG_LOG <= len(data) < S * S * A / 4):
        return None
    allowed, _ = check_ids(data, shape)
    shift = S.bit_length()
    dtype = np.dtype(np.uint32 if (S * A) << shift < 2**32 else np.uint64)
    pair = np.asarray(data.state) * A + np.asarray(data.action)
    keys = pair.astype(dtype) << shift
    # Within a pair the endings come first, and are left out of P̂.
    keys |= (np.asarray(data.next_state).astype(np.uint32) + 1) * ~np.asarray(data.done)
    keys.sort()
    bounds = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]]))
    keys = keys[bounds[:-1]]
    first = np.arange(S * A + 1, dtype=dtype) << shift
    edges = np.searchsorted(keys, first)
    starts = np.searchsorted(keys, first[:-1] + 1)
    visits = np.diff(bounds[edges])
    if visits[~np.ravel(allowed)].any():
        # The usual way names the row.
        return None
    divisor = np.maximum(visits, 1).astype(np.float64)
    mean_reward = np.bincount(pair, data.reward, S * A) / divisor
    counts = np.diff(bounds)
    columns = np.maximum((keys & (2**shift - 1)).astype(np.int32) - 1, 0)
    slabs, rank = _slabs(counts.astype(np.min_scalar_type(counts.max())), columns, starts, edges[1:] - starts, S)
    transitions = resident(Frequencies(slabs, rank, divisor))
    bellman = Bellman(transitions, mean_reward.reshape(shape), allowed, checks.as_gamma(gamma, valid))
    return bellman, visits.reshape(shape) / len(data)


def _slabs(counts: Array, columns: Array, starts: Array, sizes: Array, states: int) -> tuple[tuple[Sparse, ...], Array]:
    order = np.argsort(-sizes, kind="stable")
    starts = starts[order]
    sizes = sizes[order]
    longest = max(int(sizes[0]), 1)
    slabs = []
    offset = 0
    while offset < longest:
        depth = power_of_two(offset / 2, SLAB) if offset else min(longest, SLAB)
        # Rounded sizes let similar logs share a compilation.
        rows = min(bucket(max(int(np.count_nonzero(sizes > offset)), 256)), len(sizes)) if offset else len(sizes)
        place = np.arange(offset, offset + depth)[:, None]
        entry = starts[None, :rows] + place
        weight = counts.take(entry, mode="clip") * (place < sizes[None, :rows])
        slabs.append(Sparse(weight, columns.take(entry, mode="clip"), None, (rows, states)))
        offset += depth
    rank = np.empty(len(order), np.int32)
    rank[order] = np.arange(len(order))
    return tuple(slabs), rank
