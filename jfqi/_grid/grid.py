"""The grid as a `FunctionClass`."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jfqi._base import Array, Flag, Float, InputError, Int, checks, record, static
from jfqi._base.loops import spoil, take
from jfqi._base.precision import as_array, entry_point, in_float64, is_concrete, namespace, widen
from jfqi._base.types import PairMask, QStack, QTable
from jfqi._grid.closure import grid_closure
from jfqi._grid.projection import Ladder, Projection
from jfqi._model.bellman import as_tables
from jfqi._model.mdp import require_table_fits
from jfqi._search.closure import Closure
from jfqi._search.function_class import FunctionClass, Member
from jfqi._search.problem import Norm, Problem
from jfqi._search.storage import MAX_MEMBERS, require_stack_fits


@record
class GridClass(FunctionClass):
    """Every table that gives each cell, a (group of states, action), one of K levels: K^(G·A) members.

    It stands in for F, with the answers of its `stack()` at a cost that does not depend on the number of
    members. Ties go to the level that is listed first, so a cell with no data takes `levels[0]`.

    An update gives the member as `.q`. Its `.index` is the place in `stack()`, or None for a grid with too many
    members to number in int32. `check_closure` brackets the inherent Bellman error. Grids work under `jit`
    and `vmap`.

    Attributes:
        levels: The values, in any order.
        groups: The group of each state. `np.arange(S)` gives the quantised table. Any whole numbers
            will do: they are renumbered from 0, in order.
        num_actions: A.
        num_groups: G. Pass it only if `groups` is traced, which must then hold ids below it.

    >>> grid = GridClass([0.0, 1.0], groups=[0, 0, 1], num_actions=1)
    >>> grid.stack()[:, :, 0].tolist()
    [[0.0, 0.0, 0.0], [0.0, 0.0, 1.0], [1.0, 1.0, 0.0], [1.0, 1.0, 1.0]]
    """

    levels: Float[Array, " K"]
    groups: Int[Array, " S"]
    num_actions: int = static()
    num_groups: int = static(default=None, kw_only=True)
    _pooled: bool = static(default=True, init=False)
    _ladder: Ladder = dataclasses.field(init=False)

    if TYPE_CHECKING:

        def __init__(self, levels: Any, groups: Any, num_actions: int, *, num_groups: int | None = None) -> None: ...

    def __post_init__(self) -> None:
        vars(self).update(_checked_fields(self.levels, self.groups, self.num_actions, self.num_groups))

    @property
    def table_shape(self) -> tuple[int, int]:
        """(S, A)."""
        if self.levels.ndim != 1 or self.groups.ndim != 1:
            raise InputError("The grid is a batch of grids; map over it with jax.vmap.")
        return len(self.groups), self.num_actions

    @property
    def log_size(self) -> float:
        """The natural logarithm of the number of members, G·A·log K."""
        return self.num_groups * self.num_actions * math.log(self.levels.shape[-1])

    @property
    def valid(self) -> Flag:
        valid = checks.require_finite("levels", as_array(self.levels))
        return valid & checks.require_ids("groups", as_array(self.groups), self.num_groups)

    @entry_point
    def stack(self) -> QStack:
        """All members. Cells are the digits of the index, the last cell turning fastest."""
        require_stack_fits(self.log_size, self.table_shape, "Pass the GridClass itself, or use fewer cells or levels.")
        levels = namespace(self).asarray(self.levels)
        places = self._place_values()
        index = np.arange(len(levels) ** places.size, dtype=np.int32)
        return spoil(self.valid, levels[index[:, None, None] // places[None] % len(levels)][:, as_array(self.groups)])

    def nearest(self, table: QTable, norm: Norm) -> Member:
        choice = self.projection(norm.rho).choose(table)
        if self.log_size > math.log(MAX_MEMBERS):
            return Member(take(self.levels, choice))
        digits = jnp.zeros((self.num_groups, self.num_actions), jnp.int32).at[self.groups].set(choice)
        return Member(take(self.levels, choice), (digits * self._place_values()).sum(dtype=jnp.int32))

    def closure(self, problem: Problem, batch_size: int | None) -> Closure:
        return grid_closure(self, problem)

    def value_ranges(self, allowed: PairMask) -> tuple[tuple[float, float], tuple[float, float]]:
        span: Any = (widen(self.levels).min(), widen(self.levels).max())
        return span, span

    def projection(self, rho: QTable) -> Projection:
        num_groups = self.num_groups if self._pooled else None
        return Projection.of(self.levels, self._ladder, as_array(self.groups), num_groups, rho)

    def _place_values(self) -> Int[np.ndarray, "G A"]:
        powers = np.arange(self.num_groups * self.num_actions, dtype=np.int32)[::-1]
        return (len(self.levels) ** powers).reshape(self.num_groups, self.num_actions)


@in_float64
def _checked_fields(levels: Array, groups: Array, num_actions: int, num_groups: int | None) -> dict[str, Any]:
    levels = as_tables("levels", checks.as_numbers("levels", levels))
    groups = checks.as_ids("groups", groups)
    for name, array, meaning in (("levels", levels, "values, [K]"), ("groups", groups, "one id per state, [S]")):
        if array.ndim != 1 or array.size == 0:
            raise InputError(f"{name} has shape {array.shape}, but must be a non-empty list of {meaning}.")
    checks.require_finite("levels", levels)
    _, num_actions = require_table_fits((len(groups), checks.as_count("num_actions", num_actions)))
    if num_groups is not None:
        num_groups = checks.as_count("num_groups", num_groups)
        if num_groups > len(groups):
            raise InputError(f"num_groups is {num_groups:,}, but can be at most the {len(groups):,} states.")
        checks.require_ids("groups", groups, num_groups)
    elif is_concrete(groups):
        groups = np.unique(groups, return_inverse=True)[1].astype(np.int32)
        num_groups = int(groups.max()) + 1
    else:
        raise InputError("Traced groups cannot tell their number; pass num_groups=G.")
    pooled = not is_concrete(groups) or bool(np.bincount(groups).max() > 1)
    sizes = {"num_actions": num_actions, "num_groups": num_groups, "_pooled": pooled}
    return {"levels": levels.copy(), "groups": groups, "_ladder": Ladder.of(levels), **sizes}
