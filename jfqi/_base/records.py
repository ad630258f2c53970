"""Frozen dataclasses that are pytrees, and that print in a few lines."""

import dataclasses
from collections.abc import Iterable
from typing import Any, dataclass_transform

import jax
import numpy as np

_MOST_SHOWN = 4


def static(**options: Any) -> Any:
    """A field that is part of the pytree's structure, not one of its leaves."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def record[T](cls: type[T]) -> type[T]:
    """JAX rebuilds pytrees around placeholders and batches, so rebuilding skips `__post_init__`."""
    made: Any = dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    fields = dataclasses.fields(made)
    fixed = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in fixed]

    def flatten(self: T) -> tuple[list[object], tuple[object, ...]]:
        return [getattr(self, name) for name in leaves], tuple(getattr(self, name) for name in fixed)

    def flatten_with_keys(self: T) -> tuple[list[Any], tuple[object, ...]]:
        children, structure = flatten(self)
        return list(zip(map(jax.tree_util.GetAttrKey, leaves), children, strict=True)), structure

    def unflatten(structure: Any, children: Iterable[object]) -> T:
        self = object.__new__(cls)
        vars(self).update(zip(fixed + leaves, (*structure, *children), strict=True))
        return self

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    if cls.__repr__ is object.__repr__:
        made.__repr__ = _describe_fields
    return cls


def describe(self: object, names: Iterable[str]) -> str:
    """The named attributes, with each large one reduced to its type and shape."""
    values = {name: getattr(self, name) for name in names}
    entries = [f"{name}={_brief(value)}" for name, value in values.items() if value is not None]
    return f"{type(self).__name__}({', '.join(entries)})"


def _describe_fields(self: Any) -> str:
    return describe(self, (field.name for field in dataclasses.fields(self) if field.repr and field.name[0] != "_"))


def _brief(value: object) -> str:
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}(…)"
    if isinstance(value, tuple | list) and len(value) > _MOST_SHOWN:
        return f"({len(value):,} items)"
    if not isinstance(value, np.ndarray | np.generic | jax.Array | float):
        return repr(value)
    if not isinstance(value, float) and (isinstance(value, jax.core.Tracer) or value.size > _MOST_SHOWN):
        return f"{value.dtype}{list(value.shape)}"
    text = np.array2string(np.asarray(value), separator=", ", formatter={"float_kind": "{:.6g}".format})
    return " ".join(text.split())
