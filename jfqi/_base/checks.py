"""Input checks. Each raises where values are concrete; under a trace it returns whether it holds."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

import jax
import numpy as np
from jax.typing import DTypeLike

from jfqi._base.errors import InputError
from jfqi._base.precision import as_array, is_concrete, namespace
from jfqi._base.types import Array, ArrayLike, Flag

# Float32 probabilities, and ones printed with six digits, miss 1 by about this much.
SUM_TOLERANCE = 1e-5


def require(holds: Flag | bool, message: Callable[..., str]) -> Flag:
    """Checks every entry of `holds`. `message` gets the position of the first that fails."""
    if not is_concrete(holds):
        return as_array(holds).all()
    holds = np.asarray(holds)
    if not holds.all():
        raise InputError(message(*map(int, np.unravel_index(np.argmin(holds), holds.shape))))
    return np.True_


def require_at_most(thing: str, size: float, limit: int, mend: str = "") -> None:
    """Refuses a job past one of the stated limits."""
    if size > limit:
        raise InputError(f"{thing} is {size:,.0f}, over the limit of {limit:,}. {mend}".strip())


def require_concrete(reason: str, *inputs: object) -> None:
    if not is_concrete(inputs):
        raise InputError(f"{reason}, so it cannot be traced; call it outside jit and vmap.")


def require_type(name: str, value: object, *kinds: type) -> None:
    if not isinstance(value, kinds):
        wanted = " or ".join(f"jfqi.{kind.__name__}" for kind in kinds)
        raise InputError(f"{name} must be a {wanted}, not a {type(value).__name__}.")


def entry(name: str, position: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, position))}]" if position else name


def as_numbers(name: str, value: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    try:
        array = as_array(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise InputError(f"{name} must hold real numbers, not values of type {array.dtype}.")
    return as_array(array, dtype)


def rank_of(name: str, value: ArrayLike) -> int:
    """The number of axes. An array stays where it is, on its device or on disk."""
    return (value if isinstance(value, jax.Array | np.ndarray) else as_numbers(name, value)).ndim


def as_scalar(name: str, value: ArrayLike, low: float = -np.inf, high: float = np.inf, *, ends: bool = True) -> float:
    """One finite concrete number from `low` to `high`; without `ends`, strictly between them."""
    require_concrete(f"{name} must be a plain number", value)
    number = as_numbers(name, value, np.float64)
    if number.ndim == 0 and np.isfinite(number) and (low < number < high or (ends and number in (low, high))):
        return float(number)
    opening = "[" if ends and low > -np.inf else "("
    closing = "]" if ends and high < np.inf else ")"
    raise InputError(f"{name} is {value!r}; it must be one finite number in {opening}{low:g}, {high:g}{closing}.")


def as_delta(delta: ArrayLike) -> float:
    return as_scalar("delta", delta, 0, 1, ends=False)


def require_shape(name: str, array: Array, shape: tuple[int, ...], meaning: str) -> None:
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}, but must be {meaning} = {shape}.")


def require_finite(name: str, array: Array, where: Array | None = None) -> Flag:
    finite = namespace(array).isfinite(array)
    return require(
        finite if where is None else finite | ~where,
        lambda *at: f"{entry(name, at)} is {array[at]}; it must be finite.",
    )


def require_ids(name: str, ids: Array, count: int, where: Array | None = None) -> Flag:
    if is_concrete(ids) and ids.size and 0 <= ids.min() <= ids.max() < count:
        return np.True_
    inside = (ids >= 0) & (ids < count)
    return require(
        inside if where is None else inside | ~where,
        lambda *at: f"{entry(name, at)} is {ids[at]}, out of range: ids run from 0 to {count - 1}.",
    )


def as_ids(name: str, value: ArrayLike) -> Array:
    """Int32 ids. A traced value that is no such id becomes -1, which every range check refuses."""
    ids = as_numbers(name, value)
    if ids.dtype.kind == "b" or np.can_cast(ids.dtype, np.int32):
        return ids.astype(np.int32)
    with np.errstate(invalid="ignore"):
        narrow = ids.astype(np.int32)
    whole = narrow == ids
    require(whole, lambda *at: f"{entry(name, at)} is {ids[at]}; ids must be whole numbers below 2^31.")
    return narrow if is_concrete(ids) else namespace(ids).where(whole, narrow, -1)


def as_flags(name: str, value: ArrayLike) -> Array:
    flags = as_numbers(name, value)
    if flags.dtype.kind != "b":
        require((flags == 0) | (flags == 1), lambda *at: f"{entry(name, at)} is {flags[at]}, not 0 or 1.")
    return flags.astype(bool)


def as_count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not isinstance(value, int | float | np.integer | np.floating) or value % 1 != 0 or value < least:
        raise InputError(f"{name} must be a plain whole number, at least {least}; got {value!r}.")
    return int(value)


def as_switch(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def require_key(key: object) -> None:
    if not (isinstance(key, jax.Array | np.ndarray) and (str(key.dtype).startswith("key") or key.dtype == np.uint32)):
        raise InputError(f"key must be a JAX random key, such as jax.random.key(0); got a {type(key).__name__}.")


def as_gamma(gamma: ArrayLike, valid: Flag = np.True_) -> Array:
    """The discount in float64. Under a trace, NaN stands for any failed check and spoils what follows."""
    gamma = as_numbers("gamma", gamma, np.float64)
    if gamma.ndim:
        raise InputError(f"gamma must be one number, not shape {gamma.shape}; use jax.vmap to sweep it.")
    valid = valid & require((gamma >= 0) & (gamma <= 1), lambda: f"gamma is {gamma}; it must lie in [0, 1].")
    return namespace(gamma, valid).where(valid, gamma, np.nan)


def require_weights(name: str, weights: Array) -> Flag:
    return require_finite(name, weights) & require(
        weights >= 0, lambda *at: f"{entry(name, at)} is {weights[at]}; probabilities cannot be negative."
    )


def as_law(name: str, value: ArrayLike, shape: tuple[int, ...], meaning: str) -> tuple[Array, Flag]:
    """A probability distribution over all entries, freed of its rounding, and whether it is valid."""
    law = as_numbers(name, value, np.float64)
    require_shape(name, law, shape, meaning)
    total = law.sum()
    valid = require_weights(name, law)
    valid &= require(abs(total - 1) <= SUM_TOLERANCE, lambda: f"{name} sums to {total:.8g}, not 1.")
    return law / total, valid


def optional_import(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = {"sklearn": "scikit-learn"}.get(root := module.split(".")[0], root)
        # A bare `pip` belongs to another Python unless this one's environment is activated.
        python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
        raise ModuleNotFoundError(
            f"This needs {package}, from jfqi's '{extra}' extra. Install it with: {python} -m pip install {package}"
        ) from error
