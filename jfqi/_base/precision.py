"""Float64 inside jfqi, whatever the caller's JAX flags, and without changing them.

With x64 off, a caller's `jit` or `vmap` revisits our float64 operations after the scope has closed.
`argmin`, `argmax`, `@`, `einsum` and 64-bit random draws then fail, so traced code uses the stand-ins below.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Array: TypeAlias = Any
"""A NumPy array, a JAX array or a tracer."""

EPS = float(np.finfo(np.float64).eps)

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def is_concrete(*trees: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: Any) -> Any:
    """NumPy where every value is concrete, so that one formula serves both and set-up compiles nothing."""
    return np if is_concrete(*trees) else jnp


def as_array(value: Any, dtype: Any = None) -> Array:
    """A NumPy array if `value` is concrete, else a tracer."""
    return namespace(value).asarray(value, dtype=dtype)


def in_float64(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Runs `function` with x64 on. For constructors, whose results come back to jfqi unrounded."""

    @functools.wraps(function)
    def scoped(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        if not jax.enable_x64.value:
            args, kwargs = _admit(args, kwargs)
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return scoped


def float64(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Runs `function` with x64 on, and returns arrays that are safe in the caller's precision.

    Concrete results become NumPy arrays; traced ones take the caller's default widths.
    """

    @functools.wraps(function)
    def scoped(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        narrow = not jax.enable_x64.value
        result = in_float64(function)(*args, **kwargs)
        with jax.enable_x64(True):
            return jax.tree.map(functools.partial(_export, narrow=narrow), result)

    return scoped


def _admit(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """An eager `vmap` over 64-bit NumPy arrays labels them 32-bit but rounds them only on first use: use them."""
    admitted: dict[int, Any] = {}

    def use(leaf: Any) -> Any:
        mislabelled = isinstance(leaf, jax.core.Tracer) and leaf.dtype in (np.float32, np.int32, np.uint32)
        return jnp.copy(leaf) if mislabelled else leaf

    def is_opaque(value: Any) -> bool:
        return isinstance(value, Iterable) and not isinstance(value, list | tuple | dict)

    def admit(value: Any) -> Any:
        if id(value) not in admitted:
            leaves, structure = jax.tree.flatten(value, is_leaf=is_opaque)
            traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
            admitted[id(value)] = jax.tree.unflatten(structure, map(use, leaves)) if traced else value
        return admitted[id(value)]

    return tuple(map(admit, args)), {name: admit(value) for name, value in kwargs.items()}


def _export(leaf: Any, narrow: bool) -> Any:
    if not isinstance(leaf, jax.Array) or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    if not isinstance(leaf, jax.core.Tracer):
        return np.asarray(leaf)[()]
    return leaf.astype(f"{leaf.dtype.kind}4") if narrow and leaf.dtype.itemsize == 8 else leaf


def first_true(mask: Array, axis: int = -1) -> Array:
    """The lowest int32 index along `axis` at which `mask` holds; the axis's length if there is none."""
    axis %= mask.ndim
    index = lax.broadcasted_iota(jnp.int32, mask.shape, axis)
    return jnp.min(jnp.where(mask, index, np.int32(mask.shape[axis])), axis)


def argmin(values: Array, axis: int = -1) -> Array:
    return first_true(values == jnp.min(values, axis, keepdims=True), axis)


def argmax(values: Array, axis: int = -1) -> Array:
    return first_true(values == jnp.max(values, axis, keepdims=True), axis)


def dot(left: Array, right: Array, right_axis: int = 0, dtype: Any = None) -> Array:
    """Contracts the last axis of `left` with one axis of `right`, at the operands' full precision."""
    axes = (((left.ndim - 1,), (right_axis % right.ndim,)), ((), ()))
    return lax.dot_general(left, right, axes, precision=lax.Precision.HIGHEST, preferred_element_type=dtype)


def uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Float64 draws from [0, 1), with all 53 bits."""
    high, low = jax.random.bits(key, (2, *shape), jnp.uint32)
    return high.astype(jnp.float64) * 2.0**-32 + (low >> 11).astype(jnp.float64) * 2.0**-53
