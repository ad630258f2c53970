"""Blocks and branches that keep memory bounded and compilation rare."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jfqi._base.precision import Array, is_concrete


def bucket(size: int) -> int:
    """`size` rounded up by at most a quarter, so that inputs of similar size share a compilation."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


def power_of_two(size: float, least: int = 1, most: int = 2**30) -> int:
    """The largest power of two up to `size`, kept within the limits."""
    return min(max(1 << max(int(size).bit_length() - 1, 0), least), most)


def map_blocks(function: Callable[..., Any], block: int, *arrays: Array) -> Any:
    """Applies a row-wise `function` to `block` rows at a time. The last block overlaps: nothing is padded."""
    rows = len(arrays[0])
    if rows <= block:
        return function(*arrays)

    def on_block(start: Array) -> Any:
        return function(*(window(array, start, block) for array in arrays))

    def fill(step: Array, results: Any) -> Any:
        start = jnp.minimum(step * block, rows - block)
        return jax.tree.map(
            lambda whole, part: overwrite(whole, part, start),
            results,
            on_block(start),
        )

    # Tracing through one jitted function gives the shapes and the body for the price of one.
    function = jax.jit(function)
    shapes = jax.eval_shape(on_block, np.int32(0))
    empty = jax.tree.map(lambda part: jnp.zeros((rows, *part.shape[1:]), part.dtype), shapes)
    return lax.fori_loop(np.int32(0), np.int32(-(-rows // block)), fill, empty)


def branch(condition: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`lax.cond`, but a concrete condition compiles only the side that it takes."""
    if is_concrete(condition):
        return if_true() if condition else if_false()
    return lax.cond(condition, if_true, if_false)


def loop(unfinished: Callable[[Any], Array], step: Callable[[Any], Any], state: Any) -> Any:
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


def take(array: Array, index: Array) -> Array:
    """Rows of `array` at indices known to be in range, which spares XLA a test for each element."""
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def window(array: Array, start: Array, rows: int, axis: int = 0) -> Array:
    return lax.dynamic_slice_in_dim(array, jnp.asarray(start, jnp.int32), rows, axis, allow_negative_indices=False)


def overwrite(array: Array, rows: Array, start: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(array, rows, jnp.asarray(start, jnp.int32), 0, allow_negative_indices=False)


def row_major(array: Array) -> Array:
    """Makes a transpose happen here, once. XLA would otherwise stride through it in every later read."""
    return with_layout_constraint(array, Layout(major_to_minor=tuple(range(array.ndim))))
