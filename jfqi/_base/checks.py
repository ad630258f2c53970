"""Input checks. Each raises where values are concrete; under a trace it returns whether it holds."""

import importlib
import numbers
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jfqi._base.precision import Array, as_array, is_concrete, namespace

# Float32 probabilities, and ones printed with six digits, miss 1 by about this much.
SUM_TOLERANCE = 1e-5


def require(holds: Array, message: Callable[..., str]) -> Array:
    """Checks every entry of `holds`. `message` gets the position of the first that fails."""
    if not is_concrete(holds):
        return holds.all()
    holds = np.asarray(holds)
    if not holds.all():
        raise ValueError(message(*map(int, np.unravel_index(np.argmin(holds), holds.shape))))
    return np.True_


def entry(name: str, position: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, position))}]" if position else name


def as_numbers(name: str, value: Any, dtype: Any = None) -> Array:
    try:
        array = as_array(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise ValueError(f"{name} must hold real numbers, not values of type {array.dtype}.")
    return array if dtype is None else array.astype(dtype, copy=False)


def require_shape(name: str, array: Array, shape: tuple[int, ...], meaning: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but must be {meaning} = {shape}.")


def require_finite(name: str, array: Array, where: Array = None) -> Array:
    finite = namespace(array).isfinite(array)
    return require(
        finite if where is None else finite | ~where,
        lambda *at: f"{entry(name, at)} is {array[at]}; it must be finite.",
    )


def require_ids(name: str, ids: Array, count: int, where: Array = None) -> Array:
    inside = (ids >= 0) & (ids < count)
    return require(
        inside if where is None else inside | ~where,
        lambda *at: f"{entry(name, at)} is {ids[at]}, out of range: ids run from 0 to {count - 1}.",
    )


def as_ids(name: str, value: Any) -> Array:
    """Int32 ids. A traced value that is no such id becomes -1, which every range check refuses."""
    ids = as_numbers(name, value)
    if ids.dtype.kind == "b" or np.can_cast(ids.dtype, np.int32):
        return ids.astype(np.int32)
    with np.errstate(invalid="ignore"):
        narrow = ids.astype(np.int32)
    whole = narrow == ids
    require(whole, lambda *at: f"{entry(name, at)} is {ids[at]}; ids must be whole numbers below 2^31.")
    return narrow if is_concrete(ids) else namespace(ids).where(whole, narrow, -1)


def as_flags(name: str, value: Any) -> Array:
    flags = as_numbers(name, value)
    if flags.dtype.kind != "b":
        require((flags == 0) | (flags == 1), lambda *at: f"{entry(name, at)} is {flags[at]}, not 0 or 1.")
    return flags.astype(bool)


def as_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not isinstance(value, numbers.Real) or value % 1 != 0 or value < least:
        raise ValueError(f"{name} must be a plain whole number, at least {least}; got {value!r}.")
    return int(value)  # type: ignore[call-overload]


def require_key(key: Any) -> None:
    dtype = getattr(key, "dtype", None)
    if dtype is None or not (jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or dtype == np.uint32):
        raise ValueError(f"key must be a JAX random key, such as jax.random.key(0); got a {type(key).__name__}.")


def as_gamma(gamma: Any, valid: Array = True) -> Array:
    """The discount in float64. Under a trace, NaN stands for any failed check and spoils what follows."""
    gamma = as_numbers("gamma", gamma, np.float64)
    if gamma.ndim:
        raise ValueError(f"gamma must be one number, not shape {gamma.shape}; use jax.vmap to sweep it.")
    valid = valid & require((gamma >= 0) & (gamma <= 1), lambda: f"gamma is {gamma}; it must lie in [0, 1].")
    return namespace(gamma, valid).where(valid, gamma, np.nan)


def require_weights(name: str, weights: Array) -> Array:
    return require_finite(name, weights) & require(
        weights >= 0, lambda *at: f"{entry(name, at)} is {weights[at]}; probabilities cannot be negative."
    )


def as_law(name: str, value: Any, shape: tuple[int, ...], meaning: str) -> tuple[Array, Array]:
    """A probability distribution over all entries, freed of its rounding, and whether it is valid."""
    law = as_numbers(name, value, np.float64)
    require_shape(name, law, shape, meaning)
    valid, total = require_weights(name, law), law.sum()
    valid &= require(abs(total - 1) <= SUM_TOLERANCE, lambda: f"{name} sums to {total:.8g}, not 1.")
    return law / total, valid


def optional_import(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = {"sklearn": "scikit-learn"}.get(root := module.split(".")[0], root)
        raise ModuleNotFoundError(
            f"This needs {package}, from jfqi's '{extra}' extra. Install it with: pip install {package}"
        ) from error
