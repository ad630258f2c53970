"""Frozen dataclasses that are pytrees."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

_T = TypeVar("_T")


def static(**options: Any) -> Any:
    """A field that is part of the pytree's structure, not one of its leaves."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def record(cls: type[_T]) -> type[_T]:
    """JAX rebuilds pytrees around placeholders and batches, so rebuilding skips `__post_init__`."""
    fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in fixed]

    def flatten(self: _T) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(self, name) for name in leaves], tuple(getattr(self, name) for name in fixed)

    def flatten_with_keys(self: _T) -> tuple[list[Any], tuple[Any, ...]]:
        children, structure = flatten(self)
        return list(zip(map(jax.tree_util.GetAttrKey, leaves), children, strict=True)), structure

    def unflatten(structure: Any, children: Any) -> _T:
        self = object.__new__(cls)
        vars(self).update(zip(fixed + leaves, (*structure, *children), strict=True))
        return self

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls
