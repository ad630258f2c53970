"""A class of exponential size that is searched without being listed."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base import checks
from jfqi._base.loops import power_of_two, take
from jfqi._base.precision import Array, float64, in_float64, is_concrete, namespace
from jfqi._base.records import record, static
from jfqi._classes.grid_closure import GridClosure, grid_closure
from jfqi._classes.limits import require_stack_fits
from jfqi._classes.projection import Projection
from jfqi._classes.tally import backup_problem
from jfqi._fitting.loop import fingerprint
from jfqi._fitting.policies import expected_values
from jfqi._fitting.result import TableQ
from jfqi._fitting.stacked import first_table, policy_table
from jfqi._kernel import direct
from jfqi._kernel.classes import MAX_MEMBERS
from jfqi._kernel.parts import target_values
from jfqi._kernel.problem import Problem
from jfqi._kernel.updates import Update
from jfqi._model.bellman import as_tables, require_mdp, state_values
from jfqi._model.counts import count
from jfqi._model.mdp import MDP, require_table_fits

# The longest cycle that FQI on a grid recognises. A longer one is simply iterated.
_LONGEST_CYCLE = 1024


@record
class GridClass:
    """Every table that gives each cell, a (group of states, action), one of K levels: K^(G·A) members.

    It stands in for F, with the answers of its `stack()` at a cost that does not depend on the number of
    members. Ties go to the level that is listed first, so a cell with no data takes `levels[0]`.

    An update gives the member as `.q`. Its `.index` is the place in `stack()`, or None for a grid with too many
    members to number in int32. `check_closure` brackets the inherent Bellman error.

    Attributes:
        levels: The values, in any order, `[K]`.
        groups: The group of each state, `[S]`. `np.arange(S)` gives the quantised table. Any whole numbers
            will do: they are renumbered from 0, in order.
        num_actions: A.
        num_groups: G. Pass it only if `groups` is traced, which must then hold ids below it.

    >>> grid = GridClass([0.0, 1.0], groups=[0, 0, 1], num_actions=1)
    >>> grid.stack()[:, :, 0].tolist()
    [[0.0, 0.0, 0.0], [0.0, 0.0, 1.0], [1.0, 1.0, 0.0], [1.0, 1.0, 1.0]]
    """

    levels: Array
    groups: Array
    num_actions: int = static()
    num_groups: int = static(default=None, kw_only=True)
    _pooled: bool = static(default=True, init=False, repr=False)

    def __post_init__(self) -> None:
        vars(self).update(self._checked_fields())

    @in_float64
    def _checked_fields(self) -> dict[str, Any]:
        levels, groups = as_tables("levels", checks.as_numbers("levels", self.levels)), self.groups
        groups = checks.as_ids("groups", groups)
        for name, array, meaning in (("levels", levels, "values, [K]"), ("groups", groups, "one id per state, [S]")):
            if array.ndim != 1 or array.size == 0:
                raise ValueError(f"{name} has shape {array.shape}, but must be a non-empty list of {meaning}.")
        checks.require_finite("levels", levels)
        _, num_actions = require_table_fits((len(groups), checks.as_count("num_actions", self.num_actions)))
        if self.num_groups is not None:
            num_groups = checks.as_count("num_groups", self.num_groups)
            if num_groups > len(groups):
                raise ValueError(f"num_groups is {num_groups:,}, but can be at most the {len(groups):,} states.")
            checks.require_ids("groups", groups, num_groups)
        elif is_concrete(groups):
            labels, groups = np.unique(groups, return_inverse=True)
            num_groups, groups = len(labels), groups.astype(np.int32)
        else:
            raise ValueError("Traced groups cannot tell their number; pass num_groups=G.")
        pooled = not is_concrete(groups) or bool(np.bincount(groups).max() > 1)
        sizes = {"num_actions": num_actions, "num_groups": num_groups, "_pooled": pooled}
        return {"levels": levels.copy(), "groups": groups, **sizes}

    @property
    def table_shape(self) -> tuple[int, int]:
        """(S, A)."""
        if self.levels.ndim != 1 or self.groups.ndim != 1:
            raise ValueError("The grid is a batch of grids; map over it with jax.vmap.")
        return len(self.groups), self.num_actions

    @property
    def log_size(self) -> float:
        """The natural logarithm of the number of members, G·A·log K."""
        return self.num_groups * self.num_actions * math.log(self.levels.shape[-1])

    @float64
    def stack(self) -> Array:
        """All members, `[K^(G·A), S, A]`. Cells are the digits of the index, the last cell turning fastest."""
        require_stack_fits(self.log_size, self.table_shape, "Pass the GridClass itself, or use fewer cells or levels.")
        xp, places = namespace(self), self._place_values()
        levels, groups = xp.asarray(self.levels), xp.asarray(self.groups)
        index = np.arange(len(levels) ** places.size, dtype=np.int32)
        members = levels[index[:, None, None] // places[None] % len(levels)][:, groups]
        return members if xp is np else xp.where(self._valid(), members, np.nan)

    def update(self, problem: Problem, targets: Array) -> Update:
        """What the updates call."""
        return _update(self, self.projection(problem.rho), problem, targets)

    def closure(self, mdp: MDP, rho: Array) -> GridClosure:
        """What `check_closure` calls."""
        return grid_closure(self, self.problem(mdp, rho, wide=True), mdp.outcomes)

    def bind(self, data: Any, gamma: Array, policy: Any = None) -> "GridFitter":
        """What `fqi` calls."""
        shares = None
        if policy is not None:
            data = count(data, self.table_shape)
            shares = policy_table(policy, data.as_mdp(gamma))
        problem = self._spoil(backup_problem(data, self.table_shape, gamma))
        return GridFitter(self.projection(problem.rho), problem, shares)

    def problem(self, mdp: MDP, rho: Array, *, wide: bool = False) -> Problem:
        require_mdp(mdp)
        if self.table_shape != mdp.shape:
            raise ValueError(f"The grid's members have shape {self.table_shape}, but the model has {mdp.shape}.")
        return self._spoil(Problem.of_model(mdp, rho, wide=wide, variance=False))

    def projection(self, rho: Array) -> Projection:
        levels, groups = (namespace(leaf).asarray(leaf) for leaf in (self.levels, self.groups))
        return Projection.of(levels, groups, self.num_groups, self._pooled, rho)

    def index_of(self, choice: Array) -> Array:
        """The place in `stack()` of the member whose pairs take the levels `choice` `[S, A]`; None if too large."""
        if self.log_size > math.log(MAX_MEMBERS):
            return None
        digits = jnp.zeros((self.num_groups, self.num_actions), jnp.int32).at[self.groups].set(choice)
        return (digits * self._place_values()).sum(dtype=jnp.int32)

    def _place_values(self) -> Array:
        powers = np.arange(self.num_groups * self.num_actions, dtype=np.int32)[::-1]
        return (len(self.levels) ** powers).reshape(self.num_groups, self.num_actions)

    def _valid(self) -> Array:
        levels, groups = (namespace(leaf).asarray(leaf) for leaf in (self.levels, self.groups))
        return checks.require_finite("levels", levels) & checks.require_ids("groups", groups, self.num_groups)

    def _spoil(self, problem: Problem) -> Problem:
        """Marks the problem as bad if this grid was traced from bad input."""
        gamma = checks.as_gamma(problem.bellman.gamma, self._valid())
        return dataclasses.replace(problem, bellman=dataclasses.replace(problem.bellman, gamma=gamma))


@jax.jit
def _update(grid: GridClass, projection: Projection, problem: Problem, targets: Array) -> Update:
    problem = grid._spoil(problem)

    def fit(backup: Array, variance: Array) -> Update:
        choice = projection.choose(backup)
        q = take(grid.levels, choice)
        return Update(
            grid.index_of(choice), problem.square_norm((problem.members(q) - backup).ravel(), 0) + variance, q
        )

    outcomes = 0 if problem.outcomes is None else len(problem.outcomes.pair)
    at_once = power_of_two(2**20 / (problem.rho.size + outcomes))
    values = target_values(problem, targets, at_once)
    update = direct.for_each_target(fit, problem, values, at_once)
    valid = jnp.isfinite(values).all(1) & jnp.isfinite(update.loss)
    index = None if update.index is None else jnp.where(valid, update.index, -1)
    return Update(index, jnp.where(valid, update.loss, jnp.nan), jnp.where(valid[:, None, None], update.q, jnp.nan))


@record
class GridFitter:
    """An iterate is the table, which is NaN once anything was not finite."""

    projection: Projection
    problem: Problem
    policy: Array

    @property
    def memory(self) -> int:
        return _LONGEST_CYCLE

    @property
    def valid(self) -> Array:
        return self.problem.bellman.gamma == self.problem.bellman.gamma

    def start(self, init: Array) -> Array:
        return first_table(init, self.problem)

    def step(self, iterate: Array) -> Array:
        bellman = self.problem.bellman
        greedy = self.policy is None
        values = state_values(iterate, bellman.allowed) if greedy else expected_values(iterate, self.policy)
        backup = bellman.backup(values)
        finite = jnp.isfinite(backup + self.watch(iterate)).all()
        return jnp.where(finite, self.projection(backup), jnp.nan)

    def watch(self, iterate: Array) -> Array:
        return self.problem.members(iterate)

    def identity(self, iterate: Array) -> Array:
        return fingerprint(iterate)

    def finish(self, iterate: Array) -> TableQ:
        return TableQ(iterate, self.problem.bellman.allowed)
