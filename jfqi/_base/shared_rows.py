"""P with each distinct row stored once. Models that were estimated from data often copy one row to many actions."""

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base.loops import take
from jfqi._base.matrix import Matrix
from jfqi._base.precision import Array, dot
from jfqi._base.records import record

_LEAST_ENTRIES, _LEAST_MEAN_LENGTH, _MOST_STATES = 2**17, 12, 1024


@record
class SharedRows:
    """Row i of the matrix is row `source[i]` of `distinct`, which is dense. It stands in for a `Matrix` in backups."""

    distinct: Matrix
    source: Array

    @classmethod
    def find(cls, row: Array, column: Array, weight: Array, shape: tuple[int, int]) -> "SharedRows | None":
        """From concrete entries that are sorted by row; None unless sharing makes products quicker."""
        # The rows of a policy are made dense, so there must be few states.
        if shape[1] > _MOST_STATES:
            return None
        if len(row) < max(_LEAST_ENTRIES, _LEAST_MEAN_LENGTH * shape[0]) or (row[1:] < row[:-1]).any():
            return None
        edges = np.searchsorted(row, np.arange(shape[0] + 1, dtype=row.dtype))
        sizes = np.diff(edges)
        salt = np.random.default_rng(0).bit_generator.random_raw(shape[1]) | np.uint64(1)
        running = np.concatenate(
            [np.zeros(1, np.uint64), np.cumsum((weight.view(np.uint64) + np.uint64(1)) * salt[column])]
        )
        key = np.diff(running[edges])
        _, first, source = np.unique(key, return_index=True, return_inverse=True)
        if len(first) * shape[1] > 3 * len(row) or (sizes != sizes[first][source]).any():
            return None
        # Equal keys only raise the suspicion; the entries decide.
        original = np.arange(len(row)) + np.repeat(edges[first][source] - edges[:-1], sizes)
        if (column != column.take(original)).any() or (weight != weight.take(original)).any():
            return None
        kept = np.flatnonzero(original == np.arange(len(row)))
        dense = np.bincount(source[row[kept]] * shape[1] + column[kept], weight[kept], len(first) * shape[1])
        distinct = Matrix(dense.reshape(len(first), -1), None, None, (len(first), shape[1]))
        with jax.ensure_compile_time_eval():
            return jax.device_put(cls(distinct, source.astype(np.int32)))

    def apply(self, vectors: Array) -> Array:
        return jnp.take(self.distinct.apply(vectors), self.source, -1, mode="clip")

    def times(self, columns: Array) -> Array:
        return take(self.distinct.times(columns), self.source)

    def mix_rows(self, choice: Array) -> Matrix:
        """As `Matrix.mix_rows`; the result is dense."""
        runs, rows = len(choice), self.distinct.weight
        source = jnp.reshape(self.source, (runs, -1))
        if choice.ndim == 1:
            mixed = take(rows, source[jnp.arange(runs, dtype=jnp.int32), choice])
        else:
            mixed = dot(
                jnp.zeros((runs, len(rows))).at[np.arange(runs, dtype=np.int32)[:, None], source].add(choice), rows
            )
        return Matrix(mixed, None, None, (runs, rows.shape[1]))

    def transpose(self) -> "SharedColumns":
        return SharedColumns(self.distinct.transpose_dense(), self.source, None)


@record
class SharedColumns:
    """The transpose of `SharedRows`: entries that share a column are scaled by `factor` and added up first."""

    distinct: Matrix
    source: Array
    factor: Array

    @property
    def longest_sum(self) -> int:
        return len(self.source)

    def scale_columns(self, factor: Array) -> "SharedColumns":
        return SharedColumns(self.distinct, self.source, factor if self.factor is None else factor * self.factor)

    def apply(self, vectors: Array) -> Array:
        return self.times(vectors.reshape(-1, len(self.source)).T).T.reshape(*vectors.shape[:-1], -1)

    def times(self, columns: Array) -> Array:
        columns = columns if self.factor is None else self.factor[:, None] * columns
        return self.distinct.times(jnp.zeros((self.distinct.shape[1], columns.shape[1])).at[self.source].add(columns))
