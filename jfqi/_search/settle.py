"""Branch and bound: opens the groups that the screen cannot rule out, and lets the definition decide.

The winner's score is at most any other's upper bound, called the ceiling. So a group whose floor is above the
ceiling, or a member whose float64 score is above it by more than its error, cannot win, nor even tie.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, Bool, Flag, Float, Int, Scalar
from jfqi._base.loops import take
from jfqi._base.precision import first_true
from jfqi._base.types import QStack
from jfqi._search.prepare import Members
from jfqi._search.problem import Nearest, Norm, nearer
from jfqi._search.screen import fine_floors
from jfqi._search.tuning import Tuning


class _Pass(NamedTuple):
    """Groups are opened in order of (floor, number), so nothing needs to mark the opened ones.

    Attributes:
        floor: That of the next group to open.
        after: The last opened group with that floor, or -1.
        rounds: The groups opened so far for each target.
        refined: Whether the floors were redone in float64.
    """

    floors: Float[Array, "groups B"]
    floor: Float[Array, " B"]
    after: Int[Array, " B"]
    ceiling: Float[Array, " B"]
    best: Nearest
    rounds: Scalar
    refined: Flag

    @property
    def is_open(self) -> Flag:
        return ((self.floor <= self.ceiling) & (self.floor < jnp.inf)).any()


class _Trials(NamedTuple):
    pending: Bool[Array, "B group"]
    best: Nearest


def settle(
    F: QStack, norm: Norm, members: Members, floors: Array, shift: Float[Array, "B S"], backups: Array, tuning: Tuning
) -> Nearest:
    """The nearest member to each of the `backups` `[S·A, B]`, whose state values are V₀ + `shift`."""
    size = jnp.sqrt((shift * shift).sum(1))
    places = jnp.arange(tuning.group, dtype=jnp.int32)[None]
    none_opened = jnp.full(len(size), -1, jnp.int32)

    def open_group(state: _Pass) -> _Pass:
        number = lax.broadcasted_iota(jnp.int32, floors.shape, 0)
        level = state.floors == state.floor[None]
        group = first_true(level & (number > state.after[None]), 0)
        slots = jnp.minimum(group, len(floors) - 1)[:, None] * tuning.group + places
        index = take(members.index, slots)
        score = take(members.bias, slots) + (take(members.slope, index) * shift[:, None]).sum(2)
        error = take(members.bias_error, slots) + take(members.slope_error, slots) * size[:, None]
        ceiling = jnp.minimum(state.ceiling, (score + error).min(1))
        best = _evaluate(F, norm, backups, index, score - error <= ceiling[:, None], state.best)
        ahead = (state.floors > state.floor[None]) | (level & (number > group[None]))
        floor = jnp.where(ahead, state.floors, jnp.inf).min(0)
        after = jnp.where(floor == state.floor, group, -1)
        return _Pass(state.floors, floor, after, ceiling, best, state.rounds + 1, state.refined)

    def run_pass(last: _Pass) -> _Pass:
        """The first pass soon gives up. A second one tightens the floors that are in doubt, and sees it through."""
        refined = jnp.greater(last.rounds, 0)
        doubtful = lax.cond(refined, lambda: (last.floors <= last.ceiling[None]).any(1), lambda: no_groups)
        tighter = fine_floors(last.floors, doubtful, members, shift, tuning)
        first = _Pass(tighter, tighter.min(0), none_opened, last.ceiling, last.best, np.int32(0), refined)
        return lax.while_loop(lambda at: at.is_open & (at.refined | (at.rounds < tuning.patience)), open_group, first)

    no_groups = jnp.zeros(len(floors), bool)
    unbounded = jnp.full(len(size), jnp.inf)
    nobody = Nearest(jnp.full(len(size), len(F), jnp.int32), unbounded)
    start = _Pass(floors, -unbounded, none_opened, unbounded, nobody, np.int32(0), np.False_)
    return lax.while_loop(lambda state: state.is_open, run_pass, start).best


def _evaluate(
    F: QStack, norm: Norm, backups: Array, index: Int[Array, "B group"], pending: Array, best: Nearest
) -> Nearest:
    """Tries the `pending` ones of the members `index`, one for each target at a time."""

    def try_next(trials: _Trials) -> _Trials:
        member = jnp.where(trials.pending, index, len(F)).min(1)
        distance = norm.paired_distances(take(F.reshape(len(F), -1), jnp.minimum(member, len(F) - 1)), backups)
        tried = Nearest(member, jnp.where(member < len(F), distance, jnp.inf))
        return _Trials(trials.pending & (index != member[:, None]), nearer(trials.best, tried))

    first = _Trials(pending & (index != best.member[:, None]), best)
    return lax.while_loop(lambda trials: trials.pending.any(), try_next, first).best
