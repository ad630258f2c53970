"""Is a stacked class closed under the Bellman backup, and if not, by how much does it miss?"""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base import Array, Bool, Flag, Float, Int, Scalar, record
from jfqi._base.loops import branch, loop, map_blocks, spoil, take
from jfqi._base.precision import argmax, as_array, namespace
from jfqi._base.types import QStack, QTable
from jfqi._model.bellman import on_allowed
from jfqi._search.problem import Nearest, Part, Problem, Targets
from jfqi._search.tuning import Tuning

if TYPE_CHECKING:
    from jfqi._search.function_class import Stack


@record
class Closure:
    """How far T F lies from F. Under a trace, bad input gives NaN, -1 and `closed` false.

    Attributes:
        closed: Whether each T f is a member, on every pair and up to the rounding of F and of the model.
        error: The inherent Bellman error, a squared distance under ρ. For a grid it is an upper bound.
        lower: The distance of the worst member that was found. For a stack it equals `error`.
        worst: That member's index; None for a grid too large to number.
        missing: A member whose backup is not in F: `worst`, unless ρ hides the gap. -1 if closed; None likewise.
        target: The table of `missing`, or in a closed class that of `worst`.
        nearest: For each member j, the member nearest to T F[j]; None for a grid.
        distance: Its squared distance; None for a grid.
    """

    closed: Flag
    error: Scalar
    lower: Scalar
    worst: Scalar | None
    missing: Scalar | None
    target: QTable
    nearest: Int[Array, " N"] | None = None
    distance: Float[Array, " N"] | None = None

    @property
    def upper(self) -> Scalar:
        """`error`, the only end that may enter a guarantee."""
        return self.error

    @property
    def exact(self) -> Flag:
        """Whether the two ends meet."""
        return as_array(self.lower) == self.error


class _Inquiry(NamedTuple):
    """`doubts` holds the distance of each member whose backup may be missing, and -1 for the others."""

    doubts: Float[Array, " N"]
    missing: Scalar


def stack_closure(F: "Stack", problem: Problem, batch_size: int | None) -> Closure:
    found: Nearest = jax.tree.map(as_array, F.search(problem, F, batch_size))
    xp = namespace(found)
    valid = xp.isfinite(found.distance).all()
    worst = argmax(found.distance)
    error = found.distance.max()
    plausible = valid & as_array(_within_rounding(problem, F.member(worst), error))

    def verify() -> Scalar:
        allowed = problem.bellman.allowed
        everywhere = dataclasses.replace(problem.norm, rho=allowed / allowed.sum(dtype=np.float64))
        likely = branch(
            (problem.norm.rho == everywhere.rho).all(),
            lambda: found.member,
            lambda: F.search(dataclasses.replace(problem, norm=everywhere), F, batch_size).member,
        )
        return _find_missing(F, problem, likely, found.distance, F.tuning(F, batch_size))

    missing = as_array(branch(plausible, verify, lambda: worst))
    target = F.member(namespace(missing).where(missing < 0, worst, missing))
    return spoil(valid, Closure(missing < 0, error, error, worst, missing, target, found.member, found.distance))


@jax.jit
def _within_rounding(problem: Problem, target: QTable, distance: Scalar) -> Bool[Array, ""]:
    """A test that every closed class passes, and that spares most others a look at each pair."""
    return jnp.sqrt(distance) <= 2 * problem.allowance(problem.bellman.magnitudes(target), target.dtype).max()


def _find_missing(F: "Stack", problem: Problem, likely: Int[Array, " N"], distance: Array, tuning: Tuning) -> Scalar:
    """A member whose backup no member matches on every pair, or -1. The `likely` matches are tried first."""
    # Only a policy's state values are sums, whose terms can be larger than they are.
    sizes = None if problem.bellman.shares is None else F.map_members(_magnitudes, problem, tuning).T
    matched = as_array(F.sweep(_likely_matches, jnp.logical_or, problem, F, (likely, sizes), tuning))

    # The nearest member can fail on a pair of small values while another passes, so look through them all.
    def examine(inquiry: _Inquiry) -> _Inquiry:
        gravest = argmax(inquiry.doubts)
        present = as_array(F.reduce(_any_matches, jnp.logical_or, problem, F.member(gravest), tuning))
        xp = namespace(inquiry, present)
        doubts = xp.where(np.arange(len(F), dtype=np.int32) == gravest, -1, inquiry.doubts)
        return _Inquiry(doubts, xp.where(present, -1, gravest))

    first = _Inquiry(namespace(matched, distance).where(matched, -1, distance), np.int32(-1))
    return loop(lambda inquiry: (inquiry.doubts >= 0).any() & (inquiry.missing < 0), examine, first).missing


def _magnitudes(members: QStack, problem: Problem, tuning: Tuning) -> Float[Array, "S N"]:
    return map_blocks(problem.bellman.magnitudes, tuning.rows, members).T


def _matches(problem: Problem, tables: QStack, values: Array, sizes: Array) -> Bool[Array, " _"]:
    gap = jnp.abs(on_allowed(tables, problem.bellman.allowed) - problem.bellman.backup(values))
    return (gap <= problem.allowance(sizes, tables.dtype)).all((1, 2))


def _likely_matches(part: Part, problem: Problem, targets: Targets, notes: tuple, tuning: Tuning) -> Array:
    def on_block(values: Array, sizes: Array, place: Array) -> Array:
        return _matches(problem, take(part.members, jnp.clip(place, 0, len(part.members) - 1)), values, sizes)

    likely, sizes = notes
    values = targets.values
    return map_blocks(on_block, tuning.rows, values, values if sizes is None else sizes, likely - part.offset)


def _any_matches(part: Part, problem: Problem, target: QTable, tuning: Tuning) -> Flag:
    values = problem.bellman.values(target[None])
    sizes = problem.bellman.magnitudes(target[None])
    return map_blocks(lambda block: _matches(problem, block, values, sizes), tuning.rows, part.members).any()
