"""Scores in float64 name each target's winner. Where their errors leave a doubt, the definition decides.

The winner's score is at most any other's upper bound, called the ceiling. So a member whose floor, its score less its
error, is above the ceiling cannot win, nor even tie.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, Bool, Float, Int, Scalar, record
from jfqi._base.loops import take, window
from jfqi._base.precision import dot
from jfqi._base.types import QStack
from jfqi._search.prepare import Members, Origin
from jfqi._search.problem import Nearest, Problem, Targets, nearer
from jfqi._search.queues import Queue, put
from jfqi._search.tuning import Tuning

NOBODY = np.int32(2**31 - 1)
_PIECE = 2048
# Up to this many near ties in a tile are simply evaluated.
_CROWD = 8
# Each target's member, or `NOBODY` so far.
type Winners = Int[Array, " M"]


class Lead(NamedTuple):
    """For each target: the member with the least floor so far, that floor, and the least of the others'."""

    member: Int[Array, " B"]
    floor: Float[Array, " B"]
    rival: Float[Array, " B"]

    @classmethod
    def empty(cls, size: int) -> "Lead":
        return cls(jnp.zeros(size, jnp.int32), jnp.full(size, jnp.inf), jnp.full(size, jnp.inf))

    def against(self, member: Int[Array, "K _"], floors: Float[Array, "K B"]) -> "Lead":
        """The lead once K more members have been seen. They may repeat each other."""
        floor = floors.min(0)
        best = jnp.where(floors == floor[None], member, NOBODY).min(0)
        second = jnp.where(member == best[None], jnp.inf, floors).min(0)
        rival = jnp.minimum(jnp.minimum(self.rival, second), jnp.maximum(self.floor, floor))
        return Lead(jnp.where(floor < self.floor, best, self.member), jnp.minimum(self.floor, floor), rival)

    @classmethod
    def among(cls, candidates: Queue, floors: Callable[[Array], Array], tile: int, targets: int) -> "Lead":
        """The lead once all candidates have been seen, `tile` at a time."""

        def on_tile(member: Array, _: Array, lead: "Lead") -> "Lead":
            return lead.against(member[:, None], floors(member))

        return candidates.fold(tile, on_tile, cls.empty(targets))

    def ceiling(self, error: Float[Array, " B"]) -> Float[Array, " B"]:
        """An upper bound on the winner's score, given the bound on the leader's error."""
        return self.floor + 2 * error


@record
class Contest:
    """All that the stages of one search share. `size` is each target's |v|."""

    F: QStack
    problem: Problem
    targets: Targets
    origin: Origin
    members: Members
    size: Float[Array, " M"]
    tuning: Tuning

    def shift(self, targets: Int[Array, " B"]) -> Float[Array, "B S"]:
        return self.origin.shift(take(self.targets.values, targets))

    def backups(self, targets: Int[Array, " B"]) -> Float[Array, "pairs B"]:
        return self.targets.backup_columns(self.problem.bellman, targets)

    def distances(self, member: Int[Array, " B"], backups: Float[Array, "pairs B"]) -> Float[Array, " B"]:
        """The definition, for a member against each backup."""
        return self.problem.norm.paired_distances(take(self.F.reshape(len(self.F), -1), member), backups)

    def floors(self, member: Int[Array, " K"], targets: Int[Array, " B"]) -> Float[Array, "K B"]:
        members = self.members
        S = len(self.origin.values)

        def products(start: Scalar, states: int) -> Array:
            values = _patch(self.targets.values, targets, start, states)
            shift = values - window(self.origin.values, start, states)[None]
            return dot(_patch(members.slope, member, start, states), shift, 1)

        # Long rows go in pieces that stay in the cache.
        pieces = (S - 1) // _PIECE if S > 4 * _PIECE else 0
        total = products(np.int32(pieces * _PIECE), S - pieces * _PIECE)
        if pieces:
            total = lax.fori_loop(
                np.int32(0), np.int32(pieces), lambda k, so_far: so_far + products(k * _PIECE, _PIECE), total
            )
        error = members.error(member[:, None], take(self.size, targets)[None])
        return total + (take(members.bias, member)[:, None] - error)

    def settle(self, candidates: Queue, targets: Queue, found: Winners) -> Winners:
        """Adds the winners of these targets, which are known to be among the `candidates`."""

        def on_block(block: Array, real: Array, found: Winners) -> Winners:
            lead = Lead.among(candidates, partial(self.floors, targets=block), self.tuning.tile, len(block))
            ceiling = lead.ceiling(self.members.error(lead.member, take(self.size, block)))

            def on_doubts(places: Array, is_real: Array, found: Winners) -> Winners:
                doubted = take(block, places)
                return put(found, doubted, is_real, self._by_definition(candidates, doubted, take(ceiling, places)))

            doubts = Queue.of(real & (lead.rival <= ceiling))
            return doubts.fold(self.tuning.doubts, on_doubts, put(found, block, real, lead.member))

        return targets.fold(self.tuning.block, on_block, found)

    def _by_definition(self, candidates: Queue, targets: Array, ceiling: Float[Array, " B"]) -> Int[Array, " B"]:
        backups = self.backups(targets)

        def try_next(state: tuple[Array, Nearest]) -> tuple[Array, Nearest]:
            pending, best = state
            member = pending.min(0)
            distance = self.distances(jnp.where(member == NOBODY, 0, member), backups)
            tried = Nearest(member, jnp.where(member == NOBODY, jnp.inf, distance))
            return jnp.where(pending == member[None], NOBODY, pending), nearer(best, tried)

        def on_tile(member: Array, _: Array, best: Nearest) -> Nearest:
            possible = self.floors(member, targets) <= ceiling[None]
            is_crowded = possible.sum(0).max() > _CROWD
            possible &= lax.cond(is_crowded, lambda: self._may_win(member, backups, best.distance), lambda: possible)
            pending: Array = jnp.where(possible, member[:, None], NOBODY)
            return lax.while_loop(lambda state: (state[0] != NOBODY).any(), try_next, (pending, best))[1]

        nobody = Nearest(jnp.full(len(targets), NOBODY), jnp.full(len(targets), jnp.inf))
        return candidates.fold(self.tuning.tile, on_tile, nobody).member

    def _may_win(self, member: Int[Array, " K"], backups: Array, to_beat: Float[Array, " B"]) -> Bool[Array, "K B"]:
        """Expands the distances anew, around the first backup. That parts a tight cluster far from the origin."""
        norm = self.problem.norm
        offsets = norm.errors(take(self.F.reshape(len(self.F), -1), member), backups[:, 0])
        aims = backups - backups[:, :1]
        squares = norm.square(offsets)[:, None] + norm.square(aims, 0)[None]
        distance = squares - 2 * dot(offsets, aims * norm.rho.reshape(-1, 1))
        error = 4 * (self.origin.rounding * squares + len(aims) * np.finfo(np.float64).tiny)
        return ~(distance - error > jnp.minimum(to_beat, (distance + error).min(0))[None])


def _patch(matrix: Array, rows: Int[Array, " K"], start: Scalar, columns: int) -> Float[Array, "K _"]:
    return take(window(matrix, start, columns, 1), rows)
