"""Does a class hold Q*, and where does it fail to be closed?"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base.loops import map_blocks, power_of_two, take
from jfqi._base.precision import EPS, Array, argmax, float64, namespace
from jfqi._base.records import record
from jfqi._classes.grid import GridClass
from jfqi._classes.projection import Projection
from jfqi._kernel.classes import as_class, require_answer
from jfqi._kernel.closure import check_closure, rounding_allowance
from jfqi._kernel.parts import by_member, member, part_size
from jfqi._kernel.problem import Problem
from jfqi._kernel.search import nearest
from jfqi._kernel.tuning import tune
from jfqi._model.bellman import require_mdp, state_values
from jfqi._model.mdp import MDP
from jfqi._model.planning import solve

# The rounding of Q* grows with the horizon, 1/(1 − γ). At γ = 1 this stands in for it.
_LONGEST_HORIZON = 2**12


@record
class Realizability:
    """How far Q* lies from F. Under a trace, bad input gives NaN, -1 and `realizable` false.

    Attributes:
        realizable: Whether Q* is a member, on every allowed pair and up to rounding.
        nearest: The index of the member nearest to Q* under ρ; None for a grid too large to number.
        distance: Its squared distance under ρ.
        q: Its table, `[S, A]`.
    """

    realizable: Array
    nearest: Array
    distance: Array
    q: Array


@float64
def check_realizability(F: Any, mdp: MDP, rho: Array = None) -> Realizability:
    """Finds the member nearest to Q*, and tests Q* ∈ F. That is weaker than closure, which FQI needs.

    Args:
        F: The class: `[N, S, A]`, or a `GridClass`.
        mdp: The model.
        rho: Weights for the distance, `[S, A]`; by default uniform. `realizable` does not depend on them.

    >>> mdp = MDP.from_arrays([[[1.0]]], [[1.0]], gamma=0.5)
    >>> report = check_realizability([[[0.0]], [[2.0]]], mdp)
    >>> bool(report.realizable), int(report.nearest)
    (True, 1)
    """
    require_mdp(mdp)
    if isinstance(F, GridClass):
        problem, optimal = F.problem(mdp, rho), solve(mdp).q
        update, everywhere = F.update(problem, optimal[None]), F.projection(mdp.allowed.astype(np.float64))
        index, distance, table = jax.tree.map(lambda field: field[0], (update.index, update.loss, update.q))
        matches = _matches((problem, optimal), _project(everywhere, problem, optimal, F.levels))
        require_answer(distance, mdp.allowed)
    else:
        F = as_class(F, mdp.shape)
        problem, optimal = Problem.of_model(mdp, rho, variance=False), solve(mdp).q
        found = nearest(problem, F, optimal, tune(part_size(F), 1, mdp.shape))
        require_answer(found.distance, mdp.allowed, F=F)
        index, distance = found.index[0], found.distance[0]
        table, matches = member(F, index), by_member(_matches, F, (problem, optimal))
    return _realizability(matches, index, distance, table)


@jax.jit
def _project(projection: Projection, problem: Problem, table: Array, levels: Array) -> Array:
    return take(levels, projection.choose(problem.members(table)))[None]


@jax.jit
def _matches(shared: tuple[Problem, Array], F: Array) -> Array:
    problem, optimal = shared
    values = state_values(optimal, problem.bellman.allowed)
    horizon = 1 / jnp.maximum(1 - problem.bellman.gamma, 1 / _LONGEST_HORIZON)
    solving = EPS * (32 + len(values) ** 0.5) * horizon * jnp.abs(values).max()
    allowance = rounding_allowance(problem, values, F.dtype) + solving

    def on_block(block: Array) -> Array:
        return (jnp.abs(problem.members(block) - problem.members(optimal)[None]) <= allowance[None]).all((1, 2))

    return map_blocks(on_block, power_of_two(2**20 / optimal.size), F)


@jax.jit
def _realizability(matches: Array, index: Array, distance: Array, table: Array) -> Realizability:
    valid = jnp.isfinite(distance)
    index = None if index is None else jnp.where(valid, index, -1)
    return Realizability(matches.any() & valid, index, distance, jnp.where(valid, table, jnp.nan))


@record
class Witness:
    """A backup that F lacks. If F is closed, indices are -1, tables NaN and the gap 0; for bad traced input, NaN.

    Attributes:
        closed: As in `check_closure`.
        member: The index of a member whose backup is missing; None for a grid too large to number.
        target: That member, `[S, A]`.
        backup: Its backup, the table to add, `[S, A]`.
        nearest: The index of the member nearest to the backup; None likewise.
        state: The state of the pair at which those two differ most, beyond rounding.
        action: Its action.
        gap: The size of the difference there.
    """

    closed: Array
    member: Array
    target: Array
    backup: Array
    nearest: Array
    state: Array
    action: Array
    gap: Array


@float64
def closure_witness(F: Any, mdp: MDP) -> Witness:
    """Shows why a class, stacked or a `GridClass`, is not closed. All allowed pairs weigh the same.

    >>> mdp = MDP.from_arrays([[[1.0]]], [[1.0]], gamma=0.5)
    >>> witness = closure_witness([[[0.0]], [[2.0]]], mdp)
    >>> int(witness.member), witness.backup.tolist(), float(witness.gap)
    (0, [[1.0]], 1.0)
    """
    require_mdp(mdp)
    F = F if isinstance(F, GridClass) else as_class(F, mdp.shape)
    report: Any = check_closure(F, mdp)
    problem = Problem.of_model(mdp, None, variance=False)
    if isinstance(F, GridClass):
        target, update = report.target, F.update(problem, report.target[None])
        index = _index_in(F, F.projection(np.ones(mdp.shape)), target)
        substitute, table = jax.tree.map(lambda field: field[0], (update.index, update.q))
    else:
        index = report.missing
        target, substitute = member(F, index), namespace(report).asarray(report.nearest)[index]
        table = member(F, substitute)
    return _witness(problem, report.closed, report.error, index, target, substitute, table)


@jax.jit
def _index_in(grid: GridClass, projection: Projection, table: Array) -> Array:
    return grid.index_of(projection.choose(table.astype(jnp.float64)))


@jax.jit
def _witness(
    problem: Problem, closed: Array, error: Array, index: Array, target: Array, substitute: Array, table: Array
) -> Witness:
    values = state_values(target, problem.bellman.allowed)
    backup, shown = problem.bellman.backup(values), ~closed & jnp.isfinite(error)
    gaps = jnp.abs(problem.members(table) - backup)
    pair = argmax(jnp.where(gaps > rounding_allowance(problem, values, table.dtype), gaps, 0).ravel())
    ids = jax.tree.map(lambda i: jnp.where(shown, i, -1), (index, substitute, *divmod(pair, backup.shape[1])))
    target, backup = jnp.where(shown, target, jnp.nan), jnp.where(shown, backup, jnp.nan)
    gap = jnp.where(shown, take(gaps.ravel(), pair), jnp.where(closed, 0, jnp.nan))
    return Witness(closed, ids[0], target, backup, ids[1], ids[2], ids[3], gap)
