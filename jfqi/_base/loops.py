"""Blocks and branches that keep memory bounded and compilation rare."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jfqi._base.precision import as_array, in_float64, is_concrete, namespace
from jfqi._base.types import Array, ArrayLike, Flag, Scalar


def bucket(size: int) -> int:
    """`size` rounded up by at most a quarter, so that inputs of similar size share a compilation."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


def power_of_two(size: float, least: int = 1, most: int = 2**30) -> int:
    """The largest power of two up to `size`, kept within the limits."""
    return min(max(1 << max(int(size).bit_length() - 1, 0), least), most)


def pad_rows(array: Array, size: int, fill: float | None = None) -> Array:
    """`array` with `size` rows. The added ones hold `fill`, or by default repeat the last."""
    if size == len(array):
        return array
    xp = namespace(array)
    last = array[-1] if fill is None else np.array(fill, array.dtype)
    return xp.concatenate([array, xp.broadcast_to(last, (size - len(array), *array.shape[1:]))])


def in_padded_blocks[T](function: Callable[[Array], T], block: int, rows: Array) -> T:
    """Applies a row-wise compiled `function` from the host. Blocks have one size, so it compiles once."""
    starts = range(0, len(rows), block)
    parts = [jax.device_get(function(pad_rows(rows[start : start + block], block))) for start in starts]
    return jax.tree.map(lambda *columns: np.concatenate(columns)[: len(rows)], *parts)


def distinct_rows(rows: Array) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct row first stands, in rising order, and each row's place among those. On the host."""
    # Adding 0 turns -0.0 into 0.0, so that equal rows have equal bytes.
    flat = np.ascontiguousarray(np.reshape(rows, (len(rows), -1)) + rows.dtype.type(0))
    _, first, place = np.unique(flat.view(f"V{flat[0].nbytes}")[:, 0], return_index=True, return_inverse=True)
    order = np.argsort(first)
    return first[order], np.argsort(order)[place]


def map_blocks[T](function: Callable[..., T], block: int, *arrays: Array) -> T:
    """Applies a row-wise `function` to `block` rows at a time. The last block overlaps: nothing is padded."""
    rows = len(arrays[0])
    if rows <= block:
        return function(*arrays)

    def on_block(start: Scalar) -> T:
        return function(*(window(array, start, block) for array in arrays))

    def fill(step: Array, results: T) -> T:
        start = jnp.minimum(step * block, rows - block)
        return jax.tree.map(lambda whole, part: overwrite(whole, part, start), results, on_block(start))

    # Tracing through one jitted function gives the shapes and the body for the price of one.
    function = jax.jit(function)
    shapes = jax.eval_shape(on_block, np.int32(0))
    empty = jax.tree.map(lambda part: jnp.zeros((rows, *part.shape[1:]), part.dtype), shapes)
    return lax.fori_loop(np.int32(0), np.int32(-(-rows // block)), fill, empty)


def branch[T](condition: Flag, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond`, but a concrete condition compiles only the side that it takes."""
    if is_concrete(condition):
        return if_true() if condition else if_false()
    return lax.cond(condition, if_true, if_false)


def or_zeros[T](condition: Flag, function: Callable[[], T]) -> T:
    """The function's result if the condition holds. Otherwise zeros, and it does not run."""
    function = jax.jit(function)
    return lax.cond(condition, function, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(function)))


def loop[T](unfinished: Callable[[T], Flag], step: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`, but from a concrete state it runs in Python, and compiles only the steps it takes."""
    if not is_concrete(state):
        return lax.while_loop(unfinished, step, state)
    while unfinished(state):
        state = step(state)
    return state


def segment_sum(values: Array, ids: Array, count: int) -> Array:
    """Float64 sums of the entries of `values` that share an id."""
    if is_concrete(values, ids):
        return np.bincount(ids, values, count).astype(np.float64, copy=False)
    return jnp.zeros(count, jnp.float64).at[ids].add(values)


def segment_max(values: Array, ids: Array, count: int) -> Array:
    """The largest of 0 and the entries of `values` that share an id."""
    if not is_concrete(values, ids):
        return jnp.zeros(count, values.dtype).at[ids].max(values)
    largest = np.zeros(count, values.dtype)
    np.maximum.at(largest, ids, values)
    return largest


def spoil[T](valid: Flag, tree: T) -> T:
    """`tree` where `valid` holds along the leading axes; elsewhere NaN, -1 or false, never a plausible answer."""

    def spoil_leaf(leaf: ArrayLike) -> Array:
        leaf = as_array(leaf)
        mark = {"b": False, "i": -1}.get(leaf.dtype.kind, np.nan)
        holds = as_array(valid).reshape(valid.shape + (1,) * (leaf.ndim - valid.ndim))
        return namespace(valid, leaf).where(holds, leaf, np.array(mark, leaf.dtype))[()]

    return tree if is_concrete(valid) and np.all(valid) else jax.tree.map(spoil_leaf, tree)


@jax.custom_jvp
def take(array: Array, index: Scalar) -> jax.Array:
    """Rows of `array` at indices known to be in range, which spares XLA a test for each element."""
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@take.defjvp
@in_float64
def _take_tangent(point: tuple[Array, Scalar], change: tuple[Array, object]) -> tuple[jax.Array, Any]:
    """With x64 off, JAX cannot transpose a float64 gather. A linear solve is the one way to bring a transpose along."""
    array, index = point
    rows = take(array, index)
    if not jnp.issubdtype(rows.dtype, jnp.floating):
        return rows, np.zeros(rows.shape, jax.dtypes.float0)

    def gather(_: object, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.zeros_like(array), take(pair[0], index)

    def scatter(_: object, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.zeros_like(array).at[index].add(pair[1]), jnp.zeros_like(rows)

    ignored = jnp.broadcast_to(change[0].sum(), rows.shape)
    return rows, lax.custom_linear_solve(lambda pair: pair, (change[0], ignored), gather, scatter)[1]


def pick(array: Array, index: Array) -> Array:
    """`take`, but in NumPy if both are concrete."""
    return np.asarray(array)[index] if is_concrete(array, index) else take(array, index)


def window(array: Array, start: Scalar, rows: int, axis: int = 0) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, jnp.asarray(start, jnp.int32), rows, axis, allow_negative_indices=False)


def overwrite(array: Array, rows: Array, start: Scalar) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(array, rows, jnp.asarray(start, jnp.int32), 0, allow_negative_indices=False)


def row_major(array: Array) -> jax.Array:
    """Makes a transpose happen here, once. XLA would otherwise stride through it in every later read."""
    return with_layout_constraint(array, Layout(major_to_minor=tuple(range(array.ndim))))
