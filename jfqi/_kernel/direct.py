"""Every member against each target, in float64: the whole loss matrix, and searches too small to screen."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jfqi._base.loops import map_blocks, take
from jfqi._base.precision import EPS, Array, argmin, first_true
from jfqi._kernel.problem import Problem, Variance


def distances(problem: Problem, F: Array, backup: Array, rows: int) -> Array:
    """‖f − backup‖² under ρ for every member, `[N]`. One that is not finite spoils its own entry."""
    # Flat rows give XLA one long inner loop, where a short axis of actions would not vectorise.
    return map_blocks(
        lambda block: problem.square_norm(problem.errors(block, backup.ravel()), 1), rows, F.reshape(len(F), -1)
    )


def for_each_target(keep: Callable[[Array, Array], Any], problem: Problem, values: Array, at_once: int) -> Any:
    """Stacks `keep(backup [S, A], variance)` over the state values `[M, S]`."""

    def one(v: Array) -> Any:
        variance = Variance.around(problem, v)
        if variance is None:
            return keep(problem.bellman.backup(v), jnp.zeros(()))
        return keep(variance.centre_backup, variance.constant)

    if len(values) == 1:
        return jax.tree.map(lambda result: result[None], one(values[0]))
    return map_blocks(jax.vmap(one), at_once, values) if at_once > 1 else lax.map(one, values)


def least(problem: Problem, F: Array, backup: Array, rows: int) -> tuple[Array, Array]:
    """The member nearest to `backup`, and its distance; NaN unless all are finite."""
    distance = distances(problem, F, backup, rows)
    best, smallest = argmin(distance), distance.min()
    # A product may sum equal rows in different orders, so look for an earlier twin among the near ties.
    near = distance <= smallest * (1 + 2 * EPS * problem.rho.size)
    members = jnp.arange(len(F), dtype=jnp.int32)

    def is_stranger(member: Array) -> Array:
        this, winner = (take(F, jnp.minimum(index, len(F) - 1)) for index in (member, best))
        return (member < best) & ((this != winner) & (problem.rho > 0)).any()

    twin = lax.while_loop(is_stranger, lambda member: first_true(near & (members > member)), first_true(near))
    # Measured alone, twins in different parts of a class get the very same distance.
    alone = distances(problem, take(F, jnp.minimum(twin, len(F) - 1))[None], backup, 1)[0]
    return twin, jnp.where(jnp.isfinite(distance).all(), alone, jnp.nan)
