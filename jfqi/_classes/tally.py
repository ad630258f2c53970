"""A short cut from a long, sparse log to its backup, for runs whose every step is one product.

There, counting costs more than iterating. `count` carries each row's reward through its sort, because losses
need the reward of each outcome. A backup needs only that of each pair, so here bare integers are sorted.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base.checks import as_gamma
from jfqi._base.loops import bucket, power_of_two, take
from jfqi._base.matrix import Matrix
from jfqi._base.precision import Array, is_concrete
from jfqi._base.records import record
from jfqi._kernel.problem import Problem
from jfqi._model.bellman import Bellman
from jfqi._model.data import Dataset

LONG_LOG = 2**16
_LEAST_DEPTH = 8


@record
class Frequencies:
    """P̂ as counts over visits. With rows ranked by length, each slab spans only the rows that reach it.

    Attributes:
        slabs: Counts. Each holds the next few entries of the longest rows; their sum is the whole matrix.
        rank: The place of each pair among the rows, `[S·A]`.
        visits: The rows of the log for each pair, or 1 if it has none, `[S·A]`.
    """

    slabs: tuple[Matrix, ...]
    rank: Array
    visits: Array

    def times(self, columns: Array) -> Array:
        """As `Matrix.times`."""
        total = jnp.zeros((0, columns.shape[1]))
        for slab in reversed(self.slabs):
            total = slab.times(columns) + jnp.pad(total, ((0, slab.shape[0] - len(total)), (0, 0)))
        return take(total, self.rank) / self.visits[:, None]


def backup_problem(data: Any, shape: tuple[int, int], gamma: Array) -> Problem:
    """`Problem.of_log` for a caller that only backs up. Whatever is unusual or wrong takes the usual way."""
    tallied = _tally(data, shape) if _is_long_and_sparse(data, shape) else None
    if tallied is None:
        return Problem.of_log(data, shape, gamma, variance=False)
    transitions, mean_reward, allowed, rho = tallied
    return Problem.of(Bellman(transitions, mean_reward, allowed, as_gamma(gamma)), rho)


def _is_long_and_sparse(data: Any, shape: tuple[int, int]) -> bool:
    if not (isinstance(data, Dataset) and is_concrete(data) and data.state.ndim == 1):
        return False
    fits = data.allowed is None or data.allowed.shape == shape
    return fits and LONG_LOG <= len(data) < shape[0] ** 2 * shape[1] / 4


def _tally(data: Dataset, shape: tuple[int, int]) -> Any:
    """P̂, the mean rewards, the allowed pairs and ρ̂; None if a row does not fit the table."""
    (S, A), shift = shape, shape[0].bit_length()
    state, action, next_state, done = map(np.asarray, (data.state, data.action, data.next_state, data.done))
    onward = (next_state.astype(np.uint32) + 1) * ~done
    if min(state.min(), action.min()) < 0 or state.max() >= S or action.max() >= A or onward.max() > S:
        return None
    dtype: Any = np.uint32 if (S * A) << shift < 2**32 else np.uint64
    pair = state * A + action
    keys = pair.astype(dtype) << shift
    keys |= onward
    keys.sort()
    bounds = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1], [True]]))
    keys = keys[bounds[:-1]]

    # Within a pair the endings come first, and are left out of P̂.
    first = np.arange(S * A + 1, dtype=dtype) << shift
    edges, starts = np.searchsorted(keys, first), np.searchsorted(keys, first[:-1] + 1)
    visits = np.diff(bounds[edges])
    allowed = np.ones(shape, bool) if data.allowed is None else np.asarray(data.allowed)
    divisor = np.maximum(visits, 1).astype(np.float64)
    mean_reward = np.bincount(pair, data.reward, S * A) / divisor
    if visits[~allowed.ravel()].any() or not np.isfinite(mean_reward).all():
        return None
    counts, columns = np.diff(bounds), (keys & (2**shift - 1)).astype(np.int32) - 1
    slabs, rank = _pack(counts.astype(np.min_scalar_type(counts.max())), columns, starts, edges[1:] - starts, S)
    with jax.ensure_compile_time_eval():
        transitions = jax.device_put(Frequencies(slabs, rank, divisor))
    return transitions, mean_reward.reshape(shape), allowed, visits.reshape(shape) / len(data)


def _pack(counts: Array, columns: Array, starts: Array, sizes: Array, states: int) -> tuple[Any, Array]:
    order = np.argsort(-sizes, kind="stable")
    starts, sizes, columns = starts[order], sizes[order], np.maximum(columns, 0)
    longest, slabs, offset = max(int(sizes[0]), 1), [], 0
    while offset < longest:
        depth = power_of_two(offset / 2, _LEAST_DEPTH) if offset else min(longest, _LEAST_DEPTH)
        # Rounded sizes let similar logs share a compilation.
        rows = min(bucket(max(int(np.count_nonzero(sizes > offset)), 256)), len(sizes)) if offset else len(sizes)
        place = np.arange(offset, offset + depth)[:, None]
        entry = starts[None, :rows] + place
        weight = counts.take(entry, mode="clip") * (place < sizes[None, :rows])
        slabs.append(Matrix(weight, columns.take(entry, mode="clip"), None, (rows, states)))
        offset += depth
    rank = np.empty(len(order), np.int32)
    rank[order] = np.arange(len(order))
    return tuple(slabs), rank
