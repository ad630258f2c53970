"""The one operation behind the updates and the closure check."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base.loops import map_blocks, overwrite, take, window
from jfqi._base.precision import Array, dot
from jfqi._base.records import record
from jfqi._kernel import direct
from jfqi._kernel.parts import sweep
from jfqi._kernel.prepare import centre_of, compact, distinct, fingerprint_weights, prepare, spread_sample
from jfqi._kernel.problem import Problem, Variance
from jfqi._kernel.screen import build_screen, coarse_floors, difficulty
from jfqi._kernel.settle import closer, settle
from jfqi._kernel.tuning import Tuning


@record
class Nearest:
    """For each target, `[M]`: the nearest member, its distance (NaN on bad input), and the variance."""

    index: Array
    distance: Array
    variance: Array


def nearest(problem: Problem, F: Any, targets: Any, tuning: Tuning) -> Nearest:
    """For each target, `[S, A]` or `[M, S, A]`, the member nearest to its backup under ρ. None stands for F."""
    return sweep(_search, _nearer, problem, F, targets, None, tuning)


def _nearer(one: Nearest, other: Nearest) -> Nearest:
    return Nearest(*closer((one.index, one.distance), (other.index, other.distance)), one.variance)


def _search(problem: Problem, F: Array, offset: Array, values: Array, _: None, tuning: Tuning) -> Nearest:
    def keep(backup: Array, variance: Array) -> Nearest:
        return Nearest(*direct.least(problem, F, backup, tuning.rows), variance)

    if tuning.screened:
        found = _screened(problem, F, values, tuning)
    else:
        found = direct.for_each_target(keep, problem, values, tuning.rows // len(F))
    distance = jnp.where(jnp.isfinite(values).all(1), found.distance, jnp.nan)
    return Nearest(found.index + offset, distance, found.variance)


def _screened(problem: Problem, F: Array, values: Array, tuning: Tuning) -> Nearest:
    (M, S), block = values.shape, tuning.targets
    finite = jnp.isfinite(values).all(1)
    sample = jnp.nan_to_num(spread_sample(values), posinf=0, neginf=0).astype(jnp.float64)
    centre, radius = centre_of(sample)
    members, variance = prepare(problem, F, centre, radius, tuning), Variance.around(problem, centre)

    def shifted(values: Array, finite: Array) -> Array:
        return jnp.where(finite[:, None], values - centre[None], 0)

    reach = map_blocks(lambda *part: jnp.square(shifted(*part)).sum(1), 8 * block, values, finite).max() ** 0.5
    screen = build_screen(members, radius, reach, tuning)

    def sort_key(*part: Array) -> Array:
        shift = shifted(*part)
        return difficulty(screen, shift, tuning) + 2.0**-16 * screen.swing * dot(shift, fingerprint_weights(S))

    # Targets with equal state values are searched once, and a block's targets can skip the same tiles.
    order, fresh = distinct(map_blocks(sort_key, block, values, finite), values, np.True_, tuning.rows)
    total = fresh.sum(dtype=jnp.int32)
    queue = compact(fresh, order, -(-M // block) * block, fill=order[-1])

    def search_block(step: Array, found: Nearest) -> Any:
        targets = window(queue, step * block, block)
        v = jnp.where(take(finite, targets)[:, None], take(values, targets), centre[None])
        floors = coarse_floors(screen, v - centre[None], tuning)

        def settle_rows(start: Array) -> Nearest:
            part = window(v, start, tuning.rows)
            backups, bounds = problem.bellman.backup_columns(part.T), window(floors, start, tuning.rows, 1)
            best = settle(problem, F, members, bounds, part - centre[None], backups, tuning)
            return Nearest(*best, jnp.zeros(len(part)) if variance is None else variance.at(problem, part, backups))

        settled = lax.map(settle_rows, np.arange(0, block, tuning.rows, dtype=np.int32))
        return jax.tree.map(lambda whole, part: overwrite(whole, part.ravel(), step * block), found, settled)

    usable = members.finite & jnp.isfinite(screen.reach + screen.unit)
    empty = Nearest(jnp.zeros_like(queue), jnp.full(len(queue), jnp.nan), jnp.zeros(len(queue)))
    found = lax.fori_loop(np.int32(0), jnp.where(usable, (total + block - 1) // block, 0), search_block, empty)
    place = jnp.zeros(M, jnp.int32).at[order].set(jnp.cumsum(fresh, dtype=jnp.int32) - 1)
    return jax.tree.map(lambda column: take(column, place), found)
