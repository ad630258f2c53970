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

    def next_group(floors: Array, after: tuple[Array, Array]) -> tuple[Array, Array]:
        """Each target's least (floor, group) beyond `after`; so nothing needs to mark the opened groups."""
        group = lax.broadcasted_iota(jnp.int32, floors.shape, 0)
        ahead = (floors > after[0][None]) | ((floors == after[0][None]) & (group > after[1][None]))
        floors = jnp.where(ahead, floors, jnp.inf)
        floor = floors.min(0)
        return floor, first_true(floors == floor[None], 0)

    def open_group(carry: Any) -> Any:
        floors, cursor, ceiling, best, rounds = carry
        slots = jnp.minimum(cursor[1], len(floors) - 1)[:, None] * tuning.group + places
        index = take(members.index, slots)
        score = take(members.bias, slots) + (take(members.slope, index) * shift[:, None]).sum(2)
        error = take(members.bias_error, slots) + take(members.slope_error, slots) * size[:, None]
        ceiling = jnp.minimum(ceiling, (score + error).min(1))
        best = _evaluate(problem, F, backups, index, score - error <= ceiling[:, None], best)
        return floors, next_group(floors, cursor), ceiling, best, rounds + 1

    def is_open(cursor: tuple[Array, Array], ceiling: Array) -> Array:
        return (cursor[0] <= ceiling) & (cursor[0] < jnp.inf)

    def run_pass(carry: Any) -> Any:
        floors, ceiling, best, refine, _ = carry
        open_groups = lax.cond(refine, lambda: (floors <= ceiling[None]).any(1), lambda: no_groups)
        floors = fine_floors(floors, open_groups, members, shift, size, tuning)
        floor = floors.min(0)
        first = (floors, (floor, first_true(floors == floor[None], 0)), ceiling, best, np.int32(0))
        _, cursor, ceiling, best, _ = lax.while_loop(
            lambda c: is_open(c[1], c[2]).any() & (refine | (c[4] < tuning.patience)), open_group, first
        )
        return floors, ceiling, best, np.True_, is_open(cursor, ceiling).any()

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
        distance = problem.square_norm(problem.columns(take(F, jnp.minimum(member, len(F) - 1))) - backups, 0)
        best = closer(best, (member, jnp.where(member < len(F), distance, jnp.inf)))
        return pending & (index != member[:, None]), best

    return lax.while_loop(lambda carry: carry[0].any(), try_next, (pending & (index != best[0][:, None]), best))[1]
