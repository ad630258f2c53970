"""Packs a traced P for a search. How many distinct entries it has is known only when the program runs."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jfqi._base import Array, Float, Int, record, static
from jfqi._base.loops import power_of_two, row_major, take
from jfqi._base.operators import SLAB, Dense, Operator, Sparse
from jfqi._base.packing import NEVER_DENSE, Entries, Use
from jfqi._search.queues import Queue, put, sort_by, up_to

# Sorting an entry takes about as long as this many multiply-adds in a dense product.
_SORTING = 2**13


@record
class Ragged(Operator):
    """Distinct entries, sorted by row and followed by zeros. They are taken in lines of `SLAB`, as far as they go.

    Attributes:
        lines: The first entry of each line. A line lies within one row.
        dense: The same matrix, if it could be full enough for a dense product to be quicker.
    """

    row: Int[Array, " K"]
    column: Int[Array, " K"]
    weight: Float[Array, " K"]
    lines: Queue
    dense: Dense | None
    shape: tuple[int, int] = static()

    @classmethod
    def of(cls, entries: Entries, dense: Dense | None) -> "Ragged":
        """Entries that share a cell are merged."""
        rows, columns = entries.shape
        size = len(entries.weight)
        cell = jnp.where(entries.weight != 0, entries.row.astype(jnp.int64) * columns + entries.column, rows * columns)
        order, keys = sort_by(cell << size.bit_length())
        cell = jnp.asarray(keys >> size.bit_length())
        slot = jnp.cumsum(jnp.append(False, cell[1:] != cell[:-1]), dtype=jnp.int32)
        weight = jnp.zeros(size).at[slot].add(take(entries.weight, order))
        cell = jnp.full(size, rows * columns, jnp.int64).at[slot].set(cell)
        row = (cell // columns).astype(jnp.int32)
        first = put(jnp.zeros(rows, jnp.int32), row, jnp.append(True, row[1:] != row[:-1]), up_to(size))
        lines = Queue.of((row < rows) & ((up_to(size) - take(first, jnp.minimum(row, rows - 1))) % SLAB == 0))
        return cls(row, (cell % columns).astype(jnp.int32), weight, lines, dense, entries.shape)

    @property
    def longest_sum(self) -> int:
        return self.shape[1]

    def transpose(self) -> "Ragged":
        dense = self.dense and Dense(self.dense.weight, not self.dense.transposed)
        return Ragged.of(Entries(self.row, self.column, self.weight, self.shape).transpose(), dense)

    def times(self, columns: Array) -> jax.Array:
        source = row_major(columns)

        def add_lines(first: Array, real: Array, total: jax.Array) -> jax.Array:
            row = take(self.row, first)
            places = first[None] + up_to(SLAB)[:, None]
            entry = jnp.minimum(places, len(self.row) - 1)
            inside = real[None] & (entry == places) & (take(self.row, entry) == row[None])
            weight = jnp.where(inside, take(self.weight, entry), 0)
            slab = Sparse(weight, take(self.column, entry), None, (len(row), self.shape[1]))
            return total.at[row].add(slab.times(source), mode="drop")

        def by_lines() -> jax.Array:
            at_once = power_of_two(self.shape[0] / 2, 64, 1024)
            return self.lines.fold(at_once, add_lines, jnp.zeros((self.shape[0], columns.shape[1])))

        dense = self.dense
        if dense is None:
            return by_lines()
        is_full = self.lines.length > self.shape[0] * self.shape[1] // (SLAB * Use.BATCHES.value)
        return lax.cond(is_full, lambda: dense.times(columns), by_lines)

    def scale_columns(self, factor: Array) -> "Ragged":
        weight = self.weight * take(factor, self.column)
        return dataclasses.replace(self, weight=weight, dense=self.dense and self.dense.scale_columns(factor))

    def mix_rows(self, choice: Array) -> Dense:
        return Dense(self.to_dense()).mix_rows(choice)

    def to_dense(self) -> Array:
        return self.times(jnp.eye(self.shape[1]))


def packed_for(products: int, entries: Entries, plain: Operator) -> Ragged | None:
    """Traced entries, packed; or None if the `plain` operator makes this many products sooner."""
    rows, columns = entries.shape
    cells = rows * columns
    size = len(entries.weight)
    is_narrow = isinstance(plain, Dense) and columns <= SLAB * Use.BATCHES.value
    if is_narrow or products * min(cells, 64 * size) < _SORTING * size or cells * size >= 2**61:
        return None
    may_be_full = cells <= min(Use.BATCHES.value * size, NEVER_DENSE)
    return Ragged.of(entries, plain if may_be_full and isinstance(plain, Dense) else None)
