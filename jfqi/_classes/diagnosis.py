"""Does a class hold Q*, and where does it fail to be closed?"""

import jax
import jax.numpy as jnp

from jfqi._base import Array, ArrayLike, Bool, Float, Int, Scalar, record
from jfqi._base.loops import map_blocks, power_of_two, spoil, take
from jfqi._base.precision import argmax, entry_point
from jfqi._base.types import QStack, QTable
from jfqi._exact import ClassLike, check_closure
from jfqi._model.bellman import Bellman, on_allowed
from jfqi._model.mdp import MDP, require_mdp
from jfqi._model.policy import PolicyLike
from jfqi._planning.planning import fixed_point
from jfqi._search.closure import Closure
from jfqi._search.function_class import Member, require_answer
from jfqi._search.problem import Problem
from jfqi._search.storage import as_class


@record
class Realizability:
    """How far Q* lies from F. Under a trace, bad input gives NaN, -1 and `realizable` false.

    Attributes:
        realizable: Whether Q* is a member, on every allowed pair and up to rounding.
        nearest: The index of the member nearest to Q* under ρ; None for a grid too large to number.
        distance: Its squared distance under ρ.
        q: Its table.
    """

    realizable: Bool[Array, ""]
    nearest: Int[Array, ""] | None
    distance: Float[Array, ""]
    q: QTable


@entry_point
def check_realizability(
    F: ClassLike, mdp: MDP, rho: ArrayLike | None = None, *, policy: PolicyLike | None = None
) -> Realizability:
    """Finds the member nearest to Q*, and tests Q* ∈ F. That is weaker than closure, which FQI needs.

    Args:
        F: The class: `[N, S, A]`, or a `FunctionClass`.
        mdp: The model.
        rho: Weights for the distance, `[S, A]`; by default uniform. `realizable` does not depend on them.
        policy: A policy π, as `evaluate` takes it. Q^π then takes the place of Q*.

    >>> mdp = MDP.from_arrays([[[1.0]]], [[1.0]], gamma=0.5)
    >>> report = check_realizability([[[0.0]], [[2.0]]], mdp)
    >>> bool(report.realizable), int(report.nearest)
    (True, 1)
    """
    require_mdp(mdp)
    members = as_class(F, mdp.shape, labels=mdp.labels)
    problem = Problem.of(mdp, rho, policy=policy)
    optimum = fixed_point(mdp, policy)
    optimal = on_allowed(optimum.q, mdp.allowed)
    member = members.nearest_now(optimal, problem.norm)
    # The nearest member can fail on a pair of small values while another passes, so a stack shows them all.
    if members.is_listed:
        matches = members.listed().map_members(_matches, problem, optimal, optimum.rounding)
    else:
        everywhere = members.nearest_now(optimal, Problem.of(mdp, None).norm)
        matches = _matches(everywhere.q[None], problem, optimal, optimum.rounding)
    report = _realizability(problem, optimal, member, matches.any(), members.valid)
    require_answer(report.distance, mdp.allowed, F=members)
    return report


@jax.jit
def _matches(members: QStack, problem: Problem, optimal: QTable, rounding: Float[Array, " S"]) -> Bool[Array, " N"]:
    bellman = problem.bellman
    allowance = problem.allowance(bellman.magnitudes(optimal), members.dtype) + bellman.expected_next(rounding)

    def on_block(block: QStack) -> Array:
        return (jnp.abs(on_allowed(block, bellman.allowed) - optimal[None]) <= allowance[None]).all((1, 2))

    return map_blocks(on_block, power_of_two(2**20 / optimal.size), members)


@jax.jit
def _realizability(problem: Problem, optimal: QTable, member: Member, matches: Array, valid: Array) -> Realizability:
    distance = problem.norm.distances(member.q[None], optimal)[0]
    valid &= jnp.isfinite(distance) & (problem.bellman.gamma >= 0)
    return spoil(valid, Realizability(matches, member.place, distance, member.q))


@record
class Witness:
    """A backup that F lacks. If F is closed, indices are -1, and the rest 0; for bad traced input, NaN.

    Attributes:
        closed: As in `check_closure`.
        member: The index of a member whose backup is missing; None for a grid too large to number.
        target: That member.
        backup: Its backup, the table to add.
        nearest: The index of the member nearest to the backup; None likewise.
        state: The state of the pair at which those two differ most, beyond rounding.
        action: Its action.
        gap: The size of the difference there.
    """

    closed: Bool[Array, ""]
    member: Scalar | None
    target: QTable
    backup: QTable
    nearest: Int[Array, ""] | None
    state: Int[Array, ""]
    action: Int[Array, ""]
    gap: Float[Array, ""]


@entry_point
def closure_witness(F: ClassLike, mdp: MDP, *, policy: PolicyLike | None = None) -> Witness:
    """Shows why a class is not closed, under T or a `policy`'s T^π. All allowed pairs weigh the same.

    >>> mdp = MDP.from_arrays([[[1.0]]], [[1.0]], gamma=0.5)
    >>> witness = closure_witness([[[0.0]], [[2.0]]], mdp)
    >>> int(witness.member), witness.backup.tolist(), float(witness.gap)
    (0, [[1.0]], 1.0)
    """
    closure = check_closure(F, mdp, policy=policy)
    problem = Problem.of(mdp, None, policy=policy)
    backup = jax.jit(Bellman.__call__)(problem.bellman, closure.target)
    return _witness(problem, closure, backup, as_class(F, labels=mdp.labels).nearest_now(backup, problem.norm))


@jax.jit
def _witness(problem: Problem, closure: Closure, backup: QTable, nearest: Member) -> Witness:
    gaps = jnp.abs(on_allowed(nearest.q, problem.bellman.allowed) - backup)
    allowance = problem.allowance(problem.bellman.magnitudes(closure.target), nearest.q.dtype)
    pair = argmax(jnp.where(gaps > allowance, gaps, 0).ravel())
    state, action = divmod(pair, backup.shape[1])
    member, substitute, state, action = spoil(~closure.closed, (closure.missing, nearest.place, state, action))
    target, backup, gap = (jnp.where(closure.closed, 0, x) for x in (closure.target, backup, take(gaps.ravel(), pair)))
    witness = Witness(jnp.asarray(closure.closed), member, target, backup, substitute, state, action, gap)
    return spoil(jnp.isfinite(closure.error), witness)
