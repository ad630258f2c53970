"""The search for many targets: prepare the class once, then screen and settle one block of targets at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, Float
from jfqi._base.loops import map_blocks, overwrite, take, window
from jfqi._base.precision import dot
from jfqi._base.types import QStack
from jfqi._search.prepare import centre_of, compact, distinct, fingerprint_weights, prepare, spread_sample
from jfqi._search.problem import Nearest, Problem, Variance
from jfqi._search.screen import build_screen, coarse_floors, difficulty
from jfqi._search.settle import settle
from jfqi._search.tuning import Tuning


def search(F: QStack, problem: Problem, values: Float[Array, "M S"], tuning: Tuning) -> Nearest:
    M, S = values.shape
    block = tuning.targets
    finite = jnp.isfinite(values).all(1)
    centre, radius = centre_of(jnp.nan_to_num(spread_sample(values), posinf=0, neginf=0))
    members = prepare(F, problem, centre, radius, tuning)
    variance = Variance.around(problem, centre)

    def shifted(values: Array, finite: Array) -> Array:
        return jnp.where(finite[:, None], values - centre[None], 0)

    reach = map_blocks(lambda *part: jnp.square(shifted(*part)).sum(1), 8 * block, values, finite).max() ** 0.5
    screen = build_screen(members, radius, reach, tuning)

    def sort_key(*part: Array) -> Array:
        shift = shifted(*part)
        return difficulty(screen, shift, tuning) + 2.0**-16 * screen.swing * dot(shift, fingerprint_weights(S))

    # Targets with equal state values are searched once, and a block's targets can skip the same tiles.
    order, fresh = distinct(map_blocks(sort_key, block, values, finite), values, np.ones((), bool), tuning.rows)
    queue = compact(fresh, order, -(-M // block) * block, fill=order[-1])

    def search_block(step: Array, found: Nearest) -> Nearest:
        targets = window(queue, step * block, block)
        block_values = jnp.where(take(finite, targets)[:, None], take(values, targets), centre[None])
        floors = coarse_floors(screen, block_values - centre[None], tuning)

        def settle_rows(start: Array) -> Nearest:
            v = window(block_values, start, tuning.rows)
            backups = problem.bellman.backup_columns(v.T)
            own_floors = window(floors, start, tuning.rows, 1)
            best = settle(F, problem.norm, members, own_floors, v - centre[None], backups, tuning)
            noisy = problem.noise is not None
            return best._replace(variance=variance.at(problem.norm, v, backups) if noisy else jnp.zeros(len(v)))

        settled = lax.map(settle_rows, np.arange(0, block, tuning.rows, dtype=np.int32))
        return jax.tree.map(lambda whole, part: overwrite(whole, part.ravel(), step * block), found, settled)

    usable = members.finite & jnp.isfinite(screen.reach + screen.unit)
    blocks = jnp.where(usable, (fresh.sum(dtype=jnp.int32) + block - 1) // block, 0)
    empty = Nearest(jnp.zeros_like(queue), jnp.full(len(queue), jnp.nan), jnp.zeros(len(queue)))
    found = lax.fori_loop(np.int32(0), blocks, search_block, empty)
    place = jnp.zeros(M, jnp.int32).at[order].set(jnp.cumsum(fresh, dtype=jnp.int32) - 1)
    return jax.tree.map(lambda column: take(column, place), found)
