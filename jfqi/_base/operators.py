"""Linear operators in float64, such as P, each laid out so that XLA multiplies by it quickly."""

import dataclasses
from abc import ABC, abstractmethod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, Float, Int, record, static
from jfqi._base.loops import row_major, take
from jfqi._base.precision import dot

# Gathers that are unrolled into one fused loop.
SLAB = 8


class Operator(ABC):
    """A matrix `[rows, columns]`, as a pytree."""

    @property
    @abstractmethod
    def longest_sum(self) -> int:
        """A bound on the number of terms in one entry of a product."""

    @abstractmethod
    def times(self, columns: Float[Array, "columns B"]) -> Float[jax.Array, "rows B"]:
        """The matrix product. With the batch last, each gather moves a contiguous run."""

    @abstractmethod
    def scale_columns(self, factor: Float[Array, " columns"]) -> "Operator": ...

    @abstractmethod
    def mix_rows(self, choice: Array) -> "Operator":
        """One row for each run of rows: picked by ids `[runs]`, or averaged by weights `[runs, run]`."""

    @abstractmethod
    def to_dense(self) -> Float[Array, "rows columns"]: ...

    def apply(self, vectors: Float[Array, "*batch columns"]) -> Float[jax.Array, "*batch rows"]:
        """The product with each vector."""
        product = self.times(vectors.reshape(-1, vectors.shape[-1]).T)
        return product.T.reshape(*vectors.shape[:-1], -1)


@record
class Dense(Operator):
    """A plain matrix. If `transposed`, it is stored as `[columns, rows]`."""

    weight: Float[Array, "_ _"]
    transposed: bool = static(default=False)

    @property
    def longest_sum(self) -> int:
        return self.weight.shape[0 if self.transposed else 1]

    def times(self, columns: Array) -> jax.Array:
        return dot(self.to_dense(), columns)

    def apply(self, vectors: Array) -> jax.Array:
        return dot(vectors, self.weight, 0 if self.transposed else 1)

    def scale_columns(self, factor: Array) -> "Dense":
        return Dense(self.to_dense() * factor[None])

    def mix_rows(self, choice: Array) -> "Dense":
        rows = self.to_dense()
        if choice.ndim == 1:
            return Dense(take(rows, _picked(choice, len(rows))))
        return Dense((rows.reshape(*choice.shape, -1) * choice[..., None]).sum(1))

    def to_dense(self) -> Array:
        return self.weight.T if self.transposed else self.weight


@record
class Sparse(Operator):
    """Entries in lines of equal length, padded with zeros. A long row is cut into several lines.

    Attributes:
        weight: Its length is at most `SLAB`, or a multiple of it.
        row: The row that each line adds to; None if line i is row i.
    """

    weight: Float[Array, "length lines"]
    column: Int[Array, "length lines"]
    row: Int[Array, " lines"] | None
    shape: tuple[int, int] = static()

    @property
    def longest_sum(self) -> int:
        return len(self.weight) + (0 if self.row is None else len(self.row))

    @property
    def owner(self) -> Int[Array, " lines"]:
        return jnp.arange(self.shape[0], dtype=jnp.int32) if self.row is None else self.row

    def times(self, columns: Array) -> jax.Array:
        length, lines = self.weight.shape
        source = row_major(columns)

        def add_slab(total: jax.Array, slab: list[jax.Array]) -> tuple[jax.Array, None]:
            for weight, column in zip(*slab, strict=True):
                total += weight[:, None] * take(source, column)
            return total, None

        slabs = [jnp.reshape(part, (-1, min(length, SLAB), lines)) for part in (self.weight, self.column)]
        total = row_major(lax.scan(add_slab, jnp.zeros((lines, columns.shape[1])), slabs)[0])
        if self.row is None:
            return total
        return jnp.zeros((self.shape[0], columns.shape[1])).at[self.row].add(total)

    def scale_columns(self, factor: Array) -> "Sparse":
        return dataclasses.replace(self, weight=self.weight * take(factor, self.column))

    def mix_rows(self, choice: Array) -> "Sparse":
        run = self.shape[0] // len(choice)
        shape = (len(choice), self.shape[1])
        if choice.ndim == 1 and self.row is None:
            picked = _picked(choice, self.shape[0])
            return Sparse(jnp.take(self.weight, picked, 1), jnp.take(self.column, picked, 1), None, shape)
        share = choice if choice.ndim == 2 else choice[:, None] == jnp.arange(run)[None]
        return Sparse(self.weight * take(share.ravel(), self.owner)[None], self.column, self.owner // run, shape)

    def to_dense(self) -> Array:
        return jnp.zeros(self.shape).at[self.owner[None], self.column].add(self.weight)


@record
class Product(Operator):
    """`outer` × `inner`. Models that were estimated from data often copy one row of P to many actions."""

    outer: Operator
    inner: Operator

    @property
    def longest_sum(self) -> int:
        return self.outer.longest_sum + self.inner.longest_sum

    def times(self, columns: Array) -> jax.Array:
        return self.outer.times(self.inner.times(columns))

    def scale_columns(self, factor: Array) -> "Product":
        return Product(self.outer, self.inner.scale_columns(factor))

    def mix_rows(self, choice: Array) -> Dense:
        return Dense(self.outer.mix_rows(choice).times(self.inner.to_dense()))

    def to_dense(self) -> Array:
        return self.outer.times(self.inner.to_dense())


def _picked(choice: Array, rows: int) -> Array:
    return np.arange(0, rows, rows // len(choice), dtype=np.int32) + choice
