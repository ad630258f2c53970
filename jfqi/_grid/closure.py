"""The inherent Bellman error of a grid: a maximum over all its members, listed in parts or bracketed."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import EPS, Array, Bool, Float, Int
from jfqi._base.loops import power_of_two, segment_max, segment_sum, spoil, take
from jfqi._base.precision import argmax, uniform
from jfqi._base.types import QTable
from jfqi._grid.dials import Dials, law_gaps
from jfqi._grid.projection import Ladder, Projection, cell_of_pairs
from jfqi._model.bellman import on_allowed
from jfqi._search.closure import Closure
from jfqi._search.problem import Norm, Problem

if TYPE_CHECKING:
    from jfqi._grid.grid import GridClass

_CLIMBS = 48


class _Worst(NamedTuple):
    """The worst setting so far, as each dial's rung, and the error of each part there."""

    rungs: Int[Array, " C"]
    errors: Float[Array, " C"]


def grid_closure(grid: "GridClass", problem: Problem) -> Closure:
    projection = grid.projection(problem.norm.rho)
    dials = Dials.of(projection.groups, grid.num_groups, len(grid.levels), problem)
    gaps = None if dials.complete else law_gaps(projection, problem)
    return _report(grid, projection, problem, dials, gaps)


@jax.jit
def _report(grid: "GridClass", projection: Projection, problem: Problem, dials: Dials, gaps: QTable | None) -> Closure:
    worst = _search(projection, problem, dials)
    lower = upper = worst.errors.sum()
    if not dials.complete:
        ceiling = _by_part(_ceilings(projection, problem, gaps), projection, dials)
        upper = jnp.where(dials.listed, worst.errors, jnp.maximum(ceiling, worst.errors)).sum()
    lower = jnp.where(upper <= lower * (1 + 4 * EPS * problem.norm.rho.size), upper, lower)
    target = _target(take(projection.ladder.values, worst.rungs), projection, dials)
    member = grid.nearest(target, Norm.of(jnp.ones_like(target), problem.bellman.allowed))
    closed = _is_closed(grid, problem)
    missing = None if member.place is None else jnp.where(closed, -1, member.place)
    valid = grid.valid & jnp.isfinite(upper) & (problem.bellman.gamma >= 0)
    return spoil(valid, Closure(closed, upper, lower, member.place, missing, member.q))


def _target(values: Float[Array, " C"], projection: Projection, dials: Dials) -> QTable:
    """The member whose dials have these values."""
    return take(take(values, dials.dial).reshape(-1, projection.weighted.shape[1]), projection.groups)


def _by_part(errors: QTable, projection: Projection, dials: Dials) -> Float[Array, " C"]:
    part = take(dials.cell_part, cell_of_pairs(projection.groups, errors.shape[1]))
    return segment_sum(errors.ravel(), part, len(dials.dial))


def _search(projection: Projection, problem: Problem, dials: Dials) -> _Worst:
    rho = problem.norm.rho
    ladder = projection.ladder.values
    top = len(ladder) - 1
    size = len(dials.dial)
    batch = power_of_two(2**19 / rho.size, 8, 256)
    rows = np.arange(batch, dtype=np.int32)[:, None]

    def errors(values: Float[Array, "B C"]) -> Float[Array, "B C"]:
        backups = problem.bellman(jax.vmap(lambda one: _target(one, projection, dials))(values))
        return jax.vmap(lambda y: _by_part(rho * (projection(y) - y) ** 2, projection, dials))(backups)

    def keep_worst(worst: _Worst, trials: Int[Array, "B C"]) -> _Worst:
        """Parts are independent, so each takes its dials from the trial that suits it."""
        trial_errors = errors(take(ladder, trials))
        error = trial_errors.max(0)
        rungs = jnp.where(rows == take(argmax(trial_errors, 0), dials.dial_part)[None], trials, 0).max(0)
        is_worse = take(error > worst.errors, dials.dial_part)
        return _Worst(jnp.where(is_worse, rungs, worst.rungs), jnp.maximum(error, worst.errors))

    def list_settings(step: Array, worst: _Worst) -> _Worst:
        counted = (step * batch + rows) // dials.place_value[None] % len(ladder)
        level = np.linspace(0, top, batch).round().astype(np.int32)[:, None]
        return keep_worst(worst, jnp.where(take(dials.listed, dials.dial_part)[None], counted, level))

    def climb(step: Array, worst: _Worst) -> _Worst:
        """Moves some dials: to any rung, which finds midpoints, or to the end that the slope points to."""
        slope = jax.grad(lambda values: errors(values[None]).sum())(take(ladder, worst.rungs))
        chance, spot = uniform(jax.random.fold_in(jax.random.key(np.uint32(0)), step), (2, batch, size))
        moved = jnp.where(rows % 2, (spot * len(ladder)).astype(jnp.int32), jnp.where(slope > 0, top, 0)[None])
        share = float(max(len(projection.groups), 2)) ** -(rows // 2 / (batch // 2 - 1))
        return keep_worst(worst, jnp.where(chance < share, moved, worst.rungs[None]).astype(jnp.int32))

    worst = _Worst(jnp.zeros(size, jnp.int32), jnp.zeros(size))
    worst = lax.fori_loop(np.int32(0), (dials.settings + batch - 1) // batch, list_settings, worst)
    return worst if dials.complete else lax.fori_loop(np.int32(0), np.int32(_CLIMBS), climb, worst)


def _ceilings(projection: Projection, problem: Problem, gaps: QTable | None) -> QTable:
    """Terms whose sum over each cell bounds its error, whatever the target.

    A cell's error is its weight times the squared distance from its mean backup to a level, plus the spread of
    the backups around that mean. Each is bounded over all state values between the least and the largest level.
    """
    bellman = problem.bellman
    levels = projection.ladder.values
    radius = (levels[-1] - levels[0]) / 2
    onward = bellman.gamma * bellman.expected_next(bellman.allowed.any(1))
    centre = bellman.mean_reward + onward * (levels[-1] + levels[0]) / 2
    rounding = 4 * EPS * (jnp.abs(bellman.mean_reward) + onward * jnp.abs(levels).max())
    mean = projection.mean(centre)
    reach = projection.mean(onward * radius + rounding)
    distance = _furthest_from_levels(projection.ladder, mean - reach, mean + reach)
    if projection.share is None:
        return problem.norm.rho * distance**2

    def spread(swing: QTable) -> QTable:
        return projection.mean((jnp.abs(centre - mean) + swing * radius + rounding) ** 2)

    # The spread around the mean is at most that around any fixed point. With like laws, it is far less.
    least = spread(onward) if gaps is None else jnp.minimum(spread(onward), spread(bellman.gamma * gaps))
    return problem.norm.rho * (distance**2 + least)


def _furthest_from_levels(ladder: Ladder, low: QTable, high: QTable) -> QTable:
    """The largest distance to the nearest level within each interval: at an end, or at a midpoint inside."""
    values = jnp.asarray(ladder.values)

    def distance(points: QTable) -> QTable:
        return jnp.minimum(*(jnp.abs(points - take(values, rung)) for rung in ladder.around(points)))

    furthest = jnp.maximum(distance(low), distance(high))
    if len(values) == 1:
        return furthest
    midpoints = (values[1:] + values[:-1]) / 2
    first = jnp.searchsorted(midpoints, low)
    stop = jnp.searchsorted(midpoints, high, side="right")
    # widest[i] is the largest of `span` half-steps from i on. Two such runs cover any range up to twice as long.
    widest = jnp.diff(values) / 2
    span = 1
    while len(widest):
        covered = jnp.maximum(widest.at[first].get(mode="clip"), widest.at[stop - span].get(mode="clip"))
        furthest = jnp.where(stop - first >= span, jnp.maximum(furthest, covered), furthest)
        widest = jnp.maximum(widest[span:], widest[:-span])
        span *= 2
    return furthest


def _is_closed(grid: "GridClass", problem: Problem) -> Bool[Array, ""]:
    """Decides closure from the K constant members.

    A backup that mixes two state values which can differ takes at least 2K − 1 values, too many for K levels.
    So in a closed grid each cell reads one value, and the constant members give it every value that it can have.
    """
    bellman = problem.bellman
    outcomes = problem.outcomes
    everywhere = grid.projection(bellman.allowed.astype(np.float64))
    levels = everywhere.ladder.values

    def passes(rung: Array) -> Array:
        values = jnp.where(bellman.allowed.any(1), take(levels, jnp.minimum(rung, len(levels) - 1)), 0)
        backup = bellman.backup(values)
        gap = jnp.abs(on_allowed(everywhere(backup), bellman.allowed) - backup)
        return (rung < len(levels)) & (gap <= problem.allowance(values, grid.levels.dtype)).all()

    def reads_one_value() -> Array:
        onward = (outcomes.probability > 0) & ~outcomes.done
        following = outcomes.next_state
        cell = take(cell_of_pairs(grid.groups, grid.num_actions), outcomes.pair)
        other = take(segment_max(jnp.where(onward, following, 0), cell, bellman.allowed.size), cell)
        reads = take(bellman.reads, following)
        same_actions = (reads == take(bellman.reads, other)).all(1)
        if bellman.shares is not None:
            # The mean of two actions is such a mixture too.
            same_actions &= reads.sum(1) == 1
        alike = (take(grid.groups, following) == take(grid.groups, other)) & same_actions
        return (alike | ~onward).all() | (bellman.gamma == 0) | (levels[0] == levels[-1])

    passed = lax.while_loop(passes, lambda rung: rung + 1, jnp.zeros((), jnp.int32))
    return lax.cond(passed == len(levels), reads_one_value, lambda: np.False_)
