"""Polars, imported at its first use: only a reader needs it."""

import importlib
from typing import TYPE_CHECKING


class _LazyPolars:
    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module("polars"), name)


if TYPE_CHECKING:
    import polars as pl
else:
    pl = _LazyPolars()

__all__ = ["pl"]
