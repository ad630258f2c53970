"""Chooses the fastest `Operator` for a list of entries."""

import enum
from typing import NamedTuple

import jax
import numpy as np

from jfqi._base import Array, Float, Int
from jfqi._base.loops import bucket, segment_sum
from jfqi._base.operators import SLAB, Dense, Operator, Product, Sparse
from jfqi._base.precision import is_concrete

_ALWAYS_DENSE = 2**14
NEVER_DENSE = 2**25
# Looking for equal rows pays only on many long rows. A policy's rows are then made dense, so they must be short.
_LEAST_SHARED_ENTRIES = 2**17
_LEAST_SHARED_LENGTH = 12
_MOST_SHARED_COLUMNS = 1024


class Use(enum.Enum):
    """How an operator will be used. The value is how many dense cells then cost as much as one sparse entry."""

    ONCE = 0
    VECTORS = 3
    BATCHES = 12


class Entries(NamedTuple):
    """A sparse matrix. Repeated entries add up."""

    row: Int[Array, " K"]
    column: Int[Array, " K"]
    weight: Float[Array, " K"]
    shape: tuple[int, int]

    def transpose(self) -> Entries:
        return Entries(self.column, self.row, self.weight, (self.shape[1], self.shape[0]))


def pack(entries: Entries, use: Use) -> Operator:
    """Dense, or in lines. Traced entries, and those that are used once, stay as they are: one line each."""
    row, column, weight, shape = entries
    cells = shape[0] * shape[1]
    packable = is_concrete(row, column, weight) and use is not Use.ONCE
    # Scattering costs more than gathering.
    break_even = 40 if use is Use.BATCHES and not packable else use.value
    if cells <= max(_ALWAYS_DENSE, min(break_even * len(weight), NEVER_DENSE)):
        dense = Dense(segment_sum(weight, row.astype(np.int32) * shape[1] + column, cells).reshape(shape))
        return resident(dense) if packable and cells > _ALWAYS_DENSE else dense
    if not packable:
        return Sparse(weight[None], column[None], row, shape)
    return resident(pack_lines(entries, most_padding=2 if use is Use.BATCHES else 3))


def pack_transpose(forward: Operator, entries: Entries, use: Use) -> Operator:
    """The transpose of `forward`, which holds these `entries`. Dense weights are shared, not copied."""
    match forward:
        case Dense(weight, transposed):
            return Dense(weight, not transposed)
        case Product(Sparse() as select, Dense(weight)):
            rows = np.arange(select.shape[0], dtype=np.int32)
            gather = Sparse(select.weight, rows[None], np.asarray(select.column)[0], select.shape[::-1])
            return Product(Dense(weight, transposed=True), resident(gather))
    return pack(entries.transpose(), use)


def resident[T](tree: T) -> T:
    """Concrete arrays, copied to the device now, even inside a caller's `jit`."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(tree)


def pack_lines(entries: Entries, most_padding: float) -> Sparse:
    """One line for each row if that pads by at most this factor; otherwise lines of the rows' mean length."""
    rows = entries.shape[0]
    kept = np.flatnonzero(entries.weight)
    # NumPy sorts 16-bit keys by radix, several times faster.
    kept = kept[np.argsort(entries.row[kept].astype(np.min_scalar_type(rows)), kind="stable")]
    row = np.asarray(entries.row)[kept]
    sizes = np.bincount(row, minlength=rows)
    place = np.arange(len(row)) - (np.cumsum(sizes) - sizes)[row]
    whole = sizes.max() * rows <= most_padding * max(len(row), rows)
    length = max(int(sizes.max() if whole else np.ceil(sizes[sizes > 0].mean())), 1)
    if length > SLAB:
        length = SLAB * bucket(-(-length // SLAB))
    line = row
    owner = None
    if not whole:
        pieces = -(-sizes // length)
        line = (np.cumsum(pieces) - pieces)[row] + place // length
        place %= length
        owner = np.zeros(bucket(int(pieces.sum())), np.int32)
        owner[line] = row
    weight = np.zeros((length, rows if owner is None else len(owner)))
    column = np.zeros(weight.shape, np.int32)
    weight[place, line] = entries.weight[kept]
    column[place, line] = entries.column[kept]
    return Sparse(weight, column, owner, entries.shape)


def pack_shared_rows(entries: Entries) -> Product | None:
    """Concrete entries, sorted by row, with each distinct row stored once; None unless that is quicker."""
    row, column, weight = map(np.asarray, entries[:3])
    rows, columns = entries.shape
    if columns > _MOST_SHARED_COLUMNS or len(row) < max(_LEAST_SHARED_ENTRIES, _LEAST_SHARED_LENGTH * rows):
        return None
    if (row[1:] < row[:-1]).any():
        return None
    edges = np.searchsorted(row, np.arange(rows + 1, dtype=row.dtype))
    sizes = np.diff(edges)
    salt = np.random.default_rng(0).bit_generator.random_raw(columns) | np.uint64(1)
    running = np.append(np.uint64(0), np.cumsum((weight.view(np.uint64) + np.uint64(1)) * salt[column]))
    _, first, source = np.unique(np.diff(running[edges]), return_index=True, return_inverse=True)
    if len(first) * columns > 3 * len(row) or (sizes != sizes[first][source]).any():
        return None
    # Equal hashes only raise the suspicion; the entries decide.
    original = np.arange(len(row)) + np.repeat(edges[first][source] - edges[:-1], sizes)
    if (column != column.take(original)).any() or (weight != weight.take(original)).any():
        return None
    kept = np.flatnonzero(original == np.arange(len(row)))
    distinct = np.bincount(source[row[kept]] * columns + column[kept], weight[kept], len(first) * columns)
    select = Sparse(np.ones((1, rows)), source.astype(np.int32)[None], None, (rows, len(first)))
    return resident(Product(select, Dense(distinct.reshape(len(first), -1))))
