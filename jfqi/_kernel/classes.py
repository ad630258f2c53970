"""What may stand for F: a stacked array, or a class with enough structure to search itself."""

import dataclasses
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jfqi._base.precision import Array, in_float64, is_concrete
from jfqi._kernel.parts import ShardedClass, member
from jfqi._kernel.problem import Problem
from jfqi._model.bellman import as_tables

if TYPE_CHECKING:
    from jfqi._model.mdp import MDP

MAX_MEMBERS = 2**31 - 2**20
# At this scale, the square of a rounding error is near the least float64.
_LEAST_SCALE = 1e-137


@runtime_checkable
class StructuredClass(Protocol):
    """A class that is too large to stack. Its methods run with x64 on."""

    @property
    def table_shape(self) -> tuple[int, int]: ...

    @property
    def log_size(self) -> float: ...

    def stack(self) -> Array: ...

    def update(self, problem: Problem, targets: Array) -> Any:
        """An `Update` for targets `[M, S, A]`, each field with a leading M; NaN loss on bad input."""

    def closure(self, mdp: "MDP", rho: Array) -> Any:
        """What `check_closure` returns."""


@in_float64
def shard(F: Array, mesh: Mesh) -> ShardedClass:
    """Spreads a class over all the devices of `mesh`. The result stands in for F, with the same answers.

    N need not divide. Each process reads only the members of its own devices, so F may be memory-mapped.
    """
    if not is_concrete(F):
        raise ValueError("shard places a class on devices, so call it outside jit and pass its result in.")
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, not a {type(mesh).__name__}.")
    F = as_class(F)
    spread = ShardedClass.spread(F.members if isinstance(F, ShardedClass) else F, mesh)
    return dataclasses.replace(spread, size=len(F))


def as_stack(name: str, tables: Any, shape: tuple[int, int] | None = None) -> Any:
    """`as_tables`, which also recognises a stack that is spread over devices."""
    if isinstance(tables, ShardedClass):
        as_tables(name, tables.members, shape)
        return tables
    tables = as_tables(name, tables, shape)
    if isinstance(tables, jax.Array) and tables.ndim == 3:
        sharding = tables.sharding if is_concrete(tables) else jax.typeof(tables).sharding
        if isinstance(sharding, NamedSharding) and any(sharding.spec):
            if not is_concrete(tables):
                raise ValueError(f"{name} is a traced array that is sharded; pass jfqi.shard({name}, mesh) into jit.")
            return ShardedClass.spread(tables, sharding.mesh)  # type: ignore[arg-type]
    return tables


def as_class(F: Array, shape: tuple[int, int] | None = None) -> Array:
    F = as_stack("F", F)
    if F.ndim != 3 or 0 in F.shape[1:]:
        empty = "The class is empty. " if 0 in F.shape else ""
        raise ValueError(f"{empty}F has shape {F.shape}, but must be a stack of tables, [N, S, A].")
    if len(F) == 0:
        raise ValueError("The class is empty: F needs at least one member.")
    if len(F) > MAX_MEMBERS:
        raise ValueError(f"The class has {len(F):,} members, over the limit of {MAX_MEMBERS:,}.")
    _require_squarable(F)
    return as_stack("F", F, shape)


def _require_squarable(F: Any) -> None:
    """Refuses a class so small that every squared error would be 0, and all members would tie."""
    if F.dtype != np.float64 or not is_concrete(F):
        return
    # One ordinary member settles it, so a large class is not read.
    with jax.core.eval_context():
        if not np.abs(np.asarray(member(F, np.int32(len(F) - 1)))).max() < _LEAST_SCALE:
            return
        members = F.members if isinstance(F, ShardedClass) else F
        size = max(float(members.max()), -float(members.min()))
    if 0 < size < _LEAST_SCALE:
        raise ValueError(
            f"No value in F is larger than {size:.3g}, so the squared errors underflow float64; "
            "scale the values and the rewards up."
        )


def require_answer(result: Array, allowed: Array, **inputs: Array) -> None:
    """Names the cause of a concrete result that is not finite. Good input is never read a second time."""
    if not is_concrete(result) or np.isfinite(np.asarray(result)).all():
        return
    for name, tables in inputs.items():
        tables = tables.members if isinstance(tables, ShardedClass) else tables
        if not getattr(tables, "is_fully_addressable", True):
            raise ValueError(f"{' or '.join(inputs)} holds a value that is not finite, or whose square overflows.")
        stack = tables.reshape(-1, *tables.shape[-2:])
        step = max(2**22 // allowed.size, 1)
        for start in range(0, len(stack), step):
            block = np.asarray(stack[start : start + step])
            for row, state, action in np.argwhere(~np.isfinite(block) & np.asarray(allowed))[:1]:
                at = f"{start + row}, " if tables.ndim == 3 else ""
                value = block[row, state, action]
                raise ValueError(f"{name}[{at}{state}, {action}] is {value}; values must be finite.")
    raise ValueError("The squared errors overflow float64; scale the values and the rewards down.")
