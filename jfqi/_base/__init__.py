"""Plumbing that knows nothing of MDPs: types, errors, precision, records, checks, loops and linear operators."""

from jaxtyping import Bool, Float, Int

from jfqi._base.errors import InputError
from jfqi._base.records import record, static
from jfqi._base.types import EPS, Array, ArrayLike, Flag, Scalar

__all__ = ["EPS", "Array", "ArrayLike", "Bool", "Flag", "Float", "InputError", "Int", "Scalar", "record", "static"]
