"""How a run ended."""

import enum
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jfqi._base import Array, Flag


class Status(enum.StrEnum):
    """How a run of FQI ended. Each member equals its text, so `fit.status == "converged"` works, traced or not.

    A regressor's fit is flat if it ignores the state, and tied if it mostly ignores the action, although the log shows
    that these matter. Such a fit keeps its values and its policy.
    """

    RAN_OUT = "ran out"
    CONVERGED = "converged"
    CYCLED = "cycled"
    DIVERGED = "diverged"
    INVALID = "invalid"
    FLAT = "flat"
    TIED = "tied"

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def code(self) -> np.int32:
        """The number that stands for it in arrays."""
        return np.int32(list(Status).index(self))


def is_usable(code: Array) -> Flag:
    return (code != Status.DIVERGED.code) & (code != Status.INVALID.code)


def status_of(code: Any) -> Any:
    """A `Status`; for a batch, an array of their texts; under a trace, a stand-in that compares with them."""
    if isinstance(code, jax.core.Tracer) or not isinstance(code, jax.Array | np.ndarray | np.generic):
        return _TracedStatus(code)
    names = np.array(list(Status))[np.asarray(code)]
    return names if names.ndim else Status(str(names))


@jax.tree_util.register_pytree_node_class
class _TracedStatus:
    """On its way out of `jit` or `vmap`, it turns into what an eager call gives."""

    def __init__(self, code: Array) -> None:
        self.code = code

    def __eq__(self, other: Any) -> Any:
        return self.code == (other if isinstance(other, _TracedStatus) else Status(other)).code

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def tree_flatten(self) -> tuple[list[Array], None]:
        return [self.code], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Iterable[Array]) -> Any:
        return status_of(*children)
