"""Lists of ids whose length depends on the data, held in arrays of a fixed size."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, Bool, Float, Int, Scalar
from jfqi._base.loops import take
from jfqi._base.precision import widen


class Queue(NamedTuple):
    """The ids `ids[start:stop]`."""

    ids: Int[Array, " capacity"]
    start: Scalar
    stop: Scalar

    @classmethod
    def of(cls, keep: Bool[Array, " n"], ids: Int[Array, " n"] | None = None) -> "Queue":
        """The kept ids, in order. By default they are 0 … n − 1."""
        total = jnp.cumsum(keep, dtype=jnp.int32)
        place = jnp.where(keep, total - 1, len(keep))
        kept = jnp.zeros(len(keep), jnp.int32).at[place].set(up_to(len(keep)) if ids is None else ids, mode="drop")
        return cls(kept, np.int32(0), total[-1])

    @property
    def length(self) -> Scalar:
        return self.stop - self.start

    def at(self, places: Int[Array, "..."]) -> Int[Array, "..."]:
        """The ids at these places in the queue. Its last id stands in for any beyond the end."""
        return take(self.ids, jnp.maximum(jnp.minimum(self.start + places, self.stop - 1), 0))

    def sample(self, size: int) -> Int[Array, " size"]:
        """Ids from all along the queue; each id, if there is room."""
        stride = jnp.maximum(self.length / size, 1)
        return self.at(((np.arange(size) + irregular(size)) * stride).astype(jnp.int32))

    def fold[T](self, size: int, step: Callable[[Array, Array, T], T], state: T) -> T:
        """Calls `step(ids, real, state)` on `size` ids at a time. Those that only fill the last call are not `real`."""

        def on_block(number: Array, state: T) -> T:
            places = number * size + up_to(size)
            return step(self.at(places), places < self.length, state)

        return lax.fori_loop(np.int32(0), (self.length + size - 1) // size, on_block, state)


def up_to(size: int) -> Int[Array, " size"]:
    return jnp.arange(size, dtype=jnp.int32)


def irregular(size: int) -> Float[np.ndarray, " size"]:
    """Fixed numbers in [0, 1) with no pattern. Even steps would fall in with the order of a grid."""
    return np.random.default_rng(0).random(size)


def spread_sample(array: Array, size: int) -> Array:
    """Rows from all along an array."""
    return take(array, ((np.arange(size) + irregular(size)) * len(array) / size).astype(np.int32))


def put(whole: Array, ids: Int[Array, " B"], where: Bool[Array, " B"], values: Array) -> Array:
    return jnp.asarray(whole).at[jnp.where(where, ids, len(whole))].set(values, mode="drop")


def rising_bits(key: Float[Array, " n"]) -> Int[Array, " n"]:
    """Integers in the same order as the float64 keys."""
    bits = lax.bitcast_convert_type(key, jnp.int64)
    return jnp.where(bits < 0, bits ^ np.int64(2**63 - 1), bits)


def sort_by(key: Int[Array, " n"]) -> tuple[Int[Array, " n"], Int[Array, " n"]]:
    """The order of int64 keys, and the keys in that order. Their last log₂ n bits are ignored.

    XLA sorts bare integers several times faster than pairs, so the row's number takes the place of those bits.
    """
    last_bits = np.int64(2 ** len(key).bit_length() - 1)
    packed = lax.sort((key & ~last_bits) | up_to(len(key)), is_stable=False)
    return (packed & last_bits).astype(jnp.int32), packed & ~last_bits


def fingerprint_weights(size: int) -> Float[Array, " size"]:
    """Fixed irregular weights in [-1, 1]: distinct vectors almost never share a product with them."""
    return jnp.sin(jnp.square(jnp.arange(1, size + 1, dtype=jnp.float64)))


def distinct(key: Float[Array, " n"], rows: Array, matters: Array, block: int) -> tuple[Array, Bool[Array, " n"]]:
    """Sorts rows by key, and flags in that order each one that differs from its predecessor where it matters.

    Equal keys only raise the suspicion; the rows themselves decide. Equal rows keep their order.
    """
    order, keys = sort_by(rising_bits(key))
    suspects = Queue.of(jnp.concatenate([np.zeros(1, bool), jnp.diff(keys) == 0]))

    def compare(places: Array, real: Array, fresh: Array) -> Array:
        this, previous = (widen(take(rows, take(order, places - back))) for back in (0, 1))
        differs = (this != previous) & jnp.broadcast_to(matters, this.shape)
        return put(fresh, places, real, differs.reshape(block, -1).any(1))

    all_fresh: Array = jnp.ones(len(key), bool)
    return order, suspects.fold(block, compare, all_fresh)
