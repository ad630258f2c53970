"""A float64 matrix, laid out so that XLA multiplies by it quickly, however sparse it is."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base.loops import bucket, row_major, segment_sum, take
from jfqi._base.precision import Array, dot, is_concrete
from jfqi._base.records import record, static

_ALWAYS_DENSE = 2**14
_NEVER_DENSE = 2**25
# Gathers that are unrolled into one fused loop.
_SLAB = 8


@record
class Matrix:
    """Dense, or sparse as lines of equal length. A long row is cut into several lines.

    Attributes:
        weight: `[rows, columns]` if dense, else `[length, lines]`, padded with zeros.
        column: `[length, lines]`; None if dense.
        row: The row that each line adds to, `[lines]`; None if line i is row i.
        transposed: Whether a dense `weight` is stored as `[columns, rows]`.
    """

    weight: Array
    column: Array
    row: Array
    shape: tuple[int, int] = static()
    transposed: bool = static(default=False)

    @classmethod
    def from_entries(
        cls, row: Array, column: Array, weight: Array, shape: tuple[int, int], *, wide: bool, once: bool = False
    ) -> "Matrix":
        """Repeated entries add up. `wide` says that products will take many vectors at once, and `once` that
        there will be too few products to repay any packing.
        """
        cells, concrete = shape[0] * shape[1], is_concrete(row, column, weight)
        # How many dense cells cost as much as one gathered, or one scattered, entry.
        break_even = (12 if concrete else 40) if wide else 0 if once else 3
        if cells <= max(_ALWAYS_DENSE, min(break_even * len(weight), _NEVER_DENSE)):
            dense = segment_sum(weight, row.astype(np.int32) * shape[1] + column, cells)
            parts = (dense.reshape(shape), None, None)
        elif concrete and not once:
            parts = pack_lines(row, column, weight, shape[0], most_padding=2 if wide else 3)
        else:
            parts = (weight[None], column[None], row)
        if concrete and cells > _ALWAYS_DENSE and not once:
            with jax.ensure_compile_time_eval():
                parts = jax.device_put(parts)
        return cls(*parts, shape)

    @property
    def is_dense(self) -> bool:
        return self.column is None

    @property
    def longest_sum(self) -> int:
        """A bound on the number of terms in one entry of a product."""
        if self.is_dense:
            return self.shape[1]
        return len(self.weight) + (0 if self.row is None else len(self.row))

    def apply(self, vectors: Array) -> Array:
        """The product with each vector: `[..., columns]` to `[..., rows]`."""
        if self.is_dense:
            return dot(vectors, self.weight, 0 if self.transposed else 1)
        product = self.times(vectors.reshape(-1, self.shape[1]).T)
        return product.T.reshape(*vectors.shape[:-1], self.shape[0])

    def times(self, columns: Array) -> Array:
        """The matrix product, `[columns, B]` to `[rows, B]`. Here each gather moves a contiguous run."""
        if self.is_dense:
            return dot(self.to_dense(), columns)
        length, lines = self.weight.shape
        source = row_major(columns)

        def add_slab(total: Array, slab: Any) -> tuple[Array, None]:
            for weight, column in zip(*slab, strict=True):
                total += weight[:, None] * take(source, column)
            return total, None

        slabs = [jnp.reshape(part, (-1, min(length, _SLAB), lines)) for part in (self.weight, self.column)]
        total = row_major(lax.scan(add_slab, jnp.zeros((lines, columns.shape[1])), slabs)[0])
        if self.row is None:
            return total
        return jnp.zeros((self.shape[0], columns.shape[1])).at[self.row].add(total)

    def scale_columns(self, factor: Array) -> "Matrix":
        if self.is_dense:
            return Matrix(self.to_dense() * factor[None], None, None, self.shape)
        return dataclasses.replace(self, weight=self.weight * take(factor, self.column))

    def mix_rows(self, choice: Array) -> "Matrix":
        """One row for each run of rows: picked by ids `[runs]`, or averaged by weights `[runs, run]`."""
        runs = len(choice)
        run, shape = self.shape[0] // runs, (runs, self.shape[1])
        if choice.ndim == 1 and self.row is None:
            picked = jnp.arange(runs, dtype=jnp.int32) * run + choice
            if self.is_dense:
                return Matrix(take(self.weight, picked), None, None, shape)
            return Matrix(jnp.take(self.weight, picked, 1), jnp.take(self.column, picked, 1), None, shape)
        share = choice if choice.ndim == 2 else choice[:, None] == jnp.arange(run)[None]
        if self.is_dense:
            return Matrix((self.weight.reshape(runs, run, -1) * share[..., None]).sum(1), None, None, shape)
        row = jnp.arange(self.shape[0], dtype=jnp.int32) if self.row is None else self.row
        return Matrix(self.weight * take(share.ravel(), row)[None], self.column, row // run, shape)

    def transpose_dense(self) -> "Matrix":
        return dataclasses.replace(self, shape=self.shape[::-1], transposed=not self.transposed)

    def to_dense(self) -> Array:
        if self.is_dense:
            return self.weight.T if self.transposed else self.weight
        row = jnp.arange(self.shape[0], dtype=jnp.int32) if self.row is None else self.row
        return jnp.zeros(self.shape).at[row[None], self.column].add(self.weight)


def pack_lines(row: Array, column: Array, weight: Array, rows: int, most_padding: float) -> tuple[Any, Any, Any]:
    """The `weight`, `column` and `row` of a sparse `Matrix`."""
    kept = np.flatnonzero(weight)
    # NumPy sorts 16-bit keys by radix, several times faster.
    kept = kept[np.argsort(row[kept].astype(np.min_scalar_type(rows)), kind="stable")]
    row, sizes = row[kept], np.bincount(row[kept], minlength=rows)
    place = np.arange(len(row)) - (np.cumsum(sizes) - sizes)[row]
    whole = sizes.max() * rows <= most_padding * max(len(row), rows)
    length = max(int(sizes.max() if whole else np.ceil(len(row) / max(int(np.count_nonzero(sizes)), 1))), 1)
    if length > _SLAB:
        length = _SLAB * bucket(-(-length // _SLAB))
    if whole:
        line, lines, owner = row, rows, None
    else:
        pieces = -(-sizes // length)
        line, place = (np.cumsum(pieces) - pieces)[row] + place // length, place % length
        lines = bucket(int(pieces.sum()))
        owner = np.zeros(lines, np.int32)
        owner[line] = row
    weights, columns = np.zeros((length, lines)), np.zeros((length, lines), np.int32)
    weights[place, line], columns[place, line] = weight[kept], column[kept]
    return weights, columns, owner
