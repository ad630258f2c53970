"""Every member against each target, in float64: the whole loss matrix, and searches too small to screen."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jfqi._base import EPS, Array, Float
from jfqi._base.loops import map_blocks, spoil, take
from jfqi._base.precision import argmin, first_true, widen
from jfqi._base.types import QStack, QTable
from jfqi._search.problem import Nearest, Norm, Problem, Targets, Variance
from jfqi._search.tuning import Tuning


def search(members: QStack, problem: Problem, targets: Targets, tuning: Tuning) -> Nearest:
    def settle(backup: QTable, variance: Array) -> Nearest:
        return least(members, problem.norm, backup, tuning.rows)._replace(variance=variance)

    found = for_each_target(settle, problem, targets, tuning.rows // len(members))
    return found._replace(distance=spoil(jnp.isfinite(targets.values).all(1), found.distance))


def losses(members: QStack, problem: Problem, targets: QStack, tuning: Tuning) -> Float[Array, "M N"]:
    def of_target(backup: QTable, variance: Array) -> Array:
        return distances(members, problem.norm, backup, tuning.rows) + variance

    values = problem.values(targets, tuning.rows)
    found = for_each_target(of_target, problem, Targets(values), tuning.rows // len(members))
    return spoil(jnp.isfinite(values).all(1) & jnp.isfinite(found).all(1), found)


def for_each_target[T](use: Callable[[QTable, Array], T], problem: Problem, targets: Targets, at_once: int) -> T:
    """Stacks `use(backup, variance)` over the targets."""

    def of_target(values: Array, backup: Array | None) -> T:
        variance = Variance.around(problem, values)
        return use(variance.centre_backup if backup is None else backup.reshape(len(values), -1), variance.constant)

    if len(targets.values) == 1:
        return jax.tree.map(lambda result: result[None], of_target(*jax.tree.map(lambda rows: rows[0], (*targets,))))
    if len(targets.values) <= at_once:
        return jax.vmap(of_target)(*targets)
    return lax.map(lambda target: of_target(*target), (*targets,), batch_size=at_once if at_once > 1 else None)


def distances(members: QStack, norm: Norm, table: QTable, rows: int) -> Float[Array, " N"]:
    return map_blocks(partial(norm.distances, reference=table), rows, members.reshape(len(members), -1))


def least(members: QStack, norm: Norm, table: QTable, rows: int) -> Nearest:
    """The member nearest to `table`. Its distance is NaN unless all are finite."""
    distance = distances(members, norm, table, rows)
    best = argmin(distance)
    # A product may sum equal rows in different orders, so look for an earlier twin among the near ties.
    near = distance <= distance.min() * (1 + 2 * EPS * norm.rho.size)
    places = jnp.arange(len(members), dtype=jnp.int32)

    def member(index: Array) -> QTable:
        return widen(take(members, jnp.minimum(index, len(members) - 1)))

    def is_stranger(index: Array) -> Array:
        return (index < best) & ((member(index) != member(best)) & (norm.rho > 0)).any()

    twin = lax.while_loop(is_stranger, lambda index: first_true(near & (places > index)), first_true(near))
    # Measured alone, twins in different parts of a class get the very same distance.
    alone = norm.distances(member(twin)[None], table)[0]
    return Nearest(twin, spoil(jnp.isfinite(distance).all(), alone))
