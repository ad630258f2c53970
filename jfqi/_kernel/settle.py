"""Branch and bound: opens the groups that the screen cannot rule out, and lets the definition decide."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base.loops import take
from jfqi._base.precision import Array, first_true
from jfqi._kernel.prepare import Members
from jfqi._kernel.problem import Problem
from jfqi._kernel.screen import fine_floors
from jfqi._kernel.tuning import Tuning


def closer(best: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
    """The better of two (index, distance) pairs. The lower index wins a tie, and NaN spreads."""
    wins = (other[1] < best[1]) | ((other[1] == best[1]) & (other[0] < best[0])) | jnp.isnan(other[1])
    return jnp.where(wins, other[0], best[0]), jnp.where(wins, other[1], best[1])


def settle(
    problem: Problem, F: Array, members: Members, floors: Array, shift: Array, backups: Array, tuning: Tuning
) -> tuple[Array, Array]:
    """The nearest member to each backup `[S·A, B]`, and its distance.

    `floors` `[groups, B]` are the screen's lower bounds, and `shift` `[B, S]` is V − V₀.
    """
    size = jnp.sqrt((shift * shift).sum(1))
    places = jnp.arange(tuning.group, dtype=jnp.int32)[None]

    def open_group(carry: Any) -> Any:
        floors, floor, after, ceiling, best, rounds = carry
        # Groups are opened in order of (floor, number), so nothing needs to mark the opened ones.
        number = lax.broadcasted_iota(jnp.int32, floors.shape, 0)
        group = first_true((floors == floor[None]) & (number > after[None]), 0)
        slots = jnp.minimum(group, len(floors) - 1)[:, None] * tuning.group + places
        index = take(members.index, slots)
        score = take(members.bias, slots) + (take(members.slope, index) * shift[:, None]).sum(2)
        error = take(members.bias_error, slots) + take(members.slope_error, slots) * size[:, None]
        ceiling = jnp.minimum(ceiling, (score + error).min(1))
        best = _evaluate(problem, F, backups, index, score - error <= ceiling[:, None], best)
        ahead = (floors > floor[None]) | ((floors == floor[None]) & (number > group[None]))
        following = jnp.where(ahead, floors, jnp.inf).min(0)
        return floors, following, jnp.where(following == floor, group, -1), ceiling, best, rounds + 1

    def is_open(floor: Array, ceiling: Array) -> Array:
        return ((floor <= ceiling) & (floor < jnp.inf)).any()

    def run_pass(carry: Any) -> Any:
        floors, ceiling, best, refine, _ = carry
        open_groups = lax.cond(refine, lambda: (floors <= ceiling[None]).any(1), lambda: no_groups)
        floors = fine_floors(floors, open_groups, members, shift, size, tuning)
        first = (floors, floors.min(0), jnp.full(len(size), -1, jnp.int32), ceiling, best, np.int32(0))
        _, floor, _, ceiling, best, _ = lax.while_loop(
            lambda c: is_open(c[1], c[3]) & (refine | (c[5] < tuning.patience)), open_group, first
        )
        return floors, ceiling, best, np.True_, is_open(floor, ceiling)

    no_groups, unbounded = jnp.zeros(len(floors), bool), jnp.full(len(size), jnp.inf)
    nobody = (jnp.full(len(size), len(F), jnp.int32), unbounded)
    return lax.while_loop(lambda carry: carry[4], run_pass, (floors, unbounded, nobody, np.False_, np.True_))[2]


def _evaluate(
    problem: Problem, F: Array, backups: Array, index: Array, pending: Array, best: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Tries the `pending` `[B, group]` of the members `index`, one for each target at a time."""

    def try_next(carry: Any) -> Any:
        pending, best = carry
        member = jnp.where(pending, index, len(F)).min(1)
        distance = problem.square_norm(
            problem.columns(take(F.reshape(len(F), -1), jnp.minimum(member, len(F) - 1))) - backups, 0
        )
        best = closer(best, (member, jnp.where(member < len(F), distance, jnp.inf)))
        return pending & (index != member[:, None]), best

    return lax.while_loop(lambda carry: carry[0].any(), try_next, (pending & (index != best[0][:, None]), best))[1]
