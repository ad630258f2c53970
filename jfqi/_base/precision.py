"""Float64 inside jfqi, whatever the caller's JAX flags, and without changing them.

With x64 off, a caller's `jit` or `vmap` revisits our float64 operations after the scope has closed.
`argmin`, `argmax`, `@`, `einsum` and 64-bit random draws then fail, so traced code uses the stand-ins below.
"""

import contextvars
import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jfqi._base.errors import InputError
from jfqi._base.types import EPS, Array, ArrayLike

_CALLER_HAS_X64 = contextvars.ContextVar("caller_has_x64", default=True)
_NOTES: dict[int, object] = {}


def is_concrete(*trees: object) -> bool:
    for leaf in jax.tree_util.tree_leaves(trees):
        if type(leaf) is not np.ndarray and isinstance(leaf, jax.core.Tracer):
            return False
    return True


def namespace(*trees: object) -> ModuleType:
    """NumPy where every value is concrete, so that one formula serves both and set-up compiles nothing."""
    return np if is_concrete(*trees) else jnp


def as_array(value: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """A NumPy array if `value` is concrete, else a tracer."""
    return namespace(value).asarray(value, dtype=dtype)


def rounding_of(*trees: object) -> float:
    """The relative rounding that these inputs may have suffered. With x64 off, tracing rounds to float32."""
    dtypes = {as_array(leaf).dtype for leaf in jax.tree.leaves(trees)}
    if not (_CALLER_HAS_X64.get() or is_concrete(trees)):
        dtypes.add(np.dtype(np.float32))
    return max((float(jnp.finfo(dtype).eps) for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)), default=EPS)


def annotate(tracer: Array, note: object) -> Array:
    """Keeps a note on a tracer for as long as it lives, also through the scope's conversions."""
    if note is not None:
        _NOTES[id(tracer)] = note
        weakref.finalize(tracer, _NOTES.pop, id(tracer), None)
    return tracer


def note_on(tracer: object) -> Any:
    return _NOTES.get(id(tracer))


def in_float64[**Args, Result](function: Callable[Args, Result]) -> Callable[Args, Result]:
    """Runs `function` with x64 on. For constructors, whose results come back to jfqi unrounded."""

    @functools.wraps(function)
    def scoped(*args: Any, **kwargs: Any) -> Result:
        if jax.enable_x64.value:
            return function(*args, **kwargs)
        admitted: dict[int, object] = {}
        args = _admit(args, admitted)
        kwargs = {name: _admit(value, admitted) for name, value in kwargs.items()}
        token = _CALLER_HAS_X64.set(False)
        try:
            with jax.enable_x64(True):
                return function(*args, **kwargs)
        finally:
            _CALLER_HAS_X64.reset(token)

    return scoped


def entry_point[**Args, Result](function: Callable[Args, Result]) -> Callable[Args, Result]:
    """Runs a public `function` in float64, and returns arrays that are safe in the caller's precision.

    Concrete results become NumPy arrays; traced ones take the caller's default widths.
    """
    scoped = in_float64(function)

    @functools.wraps(function)
    def entry(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        if jax.default_backend().lower() in ("tpu", "metal", "mps"):
            raise InputError(
                f"jfqi computes in float64, which JAX's {jax.default_backend()} backend lacks. "
                "Run on a CPU or a GPU, as with JAX_PLATFORMS=cpu."
            )
        return in_callers_precision(scoped(*args, **kwargs))

    return entry


def in_callers_precision[Result](tree: Result) -> Result:
    export = functools.partial(_export, narrow=not jax.enable_x64.value)
    with jax.enable_x64(True):
        return jax.tree.map(export, tree)


def _admit(value: Any, admitted: dict[int, object]) -> Any:
    """An argument as it may enter the scope. One object that is passed twice stays one object."""
    if id(value) in admitted:
        return admitted[id(value)]
    twin: Any
    if type(value) is np.ndarray and value.itemsize == 8:
        # JAX remembers the width that it gave an array by the array's identity, so each side needs its own object.
        twin = value.view()
    elif isinstance(value, jax.core.Tracer) and value.dtype in (np.float32, np.int32, np.uint32):
        # An eager `vmap` over 64-bit NumPy arrays labels them 32-bit, but rounds them only on first use.
        twin = annotate(jnp.copy(value), note_on(value))
    elif type(value) in (list, tuple):
        return type(value)([_admit(item, admitted) for item in value])
    elif dataclasses.is_dataclass(type(value)) and not jax.tree_util.all_leaves([value]):
        twin = copy.copy(value)
        leaves = [field.name for field in dataclasses.fields(value) if not field.metadata.get("static")]
        vars(twin).update({name: _admit(getattr(value, name), admitted) for name in leaves})
    else:
        return value
    return admitted.setdefault(id(value), twin)


def _export(leaf: object, narrow: bool) -> object:
    if not isinstance(leaf, jax.Array) or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    if not isinstance(leaf, jax.core.Tracer):
        return np.asarray(leaf)[()]
    if narrow and leaf.dtype.itemsize == 8:
        return annotate(leaf.astype(f"{leaf.dtype.kind}4"), note_on(leaf))
    return leaf


def widen(values: Array) -> Array:
    """The same numbers in float64. XLA's own conversion would turn float32's subnormal numbers into 0."""
    if is_concrete(values) or values.dtype not in (np.float32, jnp.bfloat16):
        return as_array(values, np.float64)
    return _widen_float32(values.astype(np.float32))


@jax.custom_jvp
def _widen_float32(values: Array) -> Array:
    bits = lax.bitcast_convert_type(values, np.int32)
    # With the least normal exponent set, a subnormal number reads as itself plus the least normal one of its sign.
    lift = jnp.where(bits & 0x7F800000 == 0, bits & np.int32(-(2**31)) | 0x00800000, 0)
    lifted, normal = (lax.bitcast_convert_type(part, np.float32).astype(np.float64) for part in (bits | lift, lift))
    return lifted - normal


# Bits have no derivative.
_widen_float32.defjvps(in_float64(lambda change, *_: change.astype(np.float64)))


def first_true(mask: Array, axis: int = -1) -> Array:
    """The lowest int32 index along `axis` at which `mask` holds; the axis's length if there is none."""
    axis %= mask.ndim
    if is_concrete(mask):
        return np.where(np.any(mask, axis), np.argmax(mask, axis), mask.shape[axis]).astype(np.int32)
    index = lax.broadcasted_iota(jnp.int32, mask.shape, axis)
    return jnp.min(jnp.where(mask, index, np.int32(mask.shape[axis])), axis)


def argmin(values: Array, axis: int = -1) -> Array:
    return first_true(values == values.min(axis, keepdims=True), axis)


def argmax(values: Array, axis: int = -1) -> Array:
    return first_true(values == values.max(axis, keepdims=True), axis)


def dot(left: Array, right: Array, right_axis: int = 0) -> jax.Array:
    """Contracts the last axis of `left` with one axis of `right`, at the operands' full precision."""
    contracted = ((left.ndim - 1,), (right_axis % right.ndim,))
    return lax.dot_general(left, right, (contracted, ((), ())), precision=lax.Precision.HIGHEST)


def uniform(key: Array, shape: tuple[int, ...]) -> jax.Array:
    """Float64 draws from [0, 1), with all 53 bits."""
    return uniform_of(*jax.random.bits(key, (2, *shape), jnp.uint32))


def uniform_of(high: Array, low: Array) -> jax.Array:
    """The float64 in [0, 1) that two random uint32 make."""
    return jnp.asarray(high, jnp.float64) * 2.0**-32 + jnp.asarray(low >> 11, jnp.float64) * 2.0**-53
