"""The inherent Bellman error of a grid: a maximum over all its members, listed in parts or bracketed."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base.loops import power_of_two, segment_sum, take
from jfqi._base.precision import EPS, Array, argmax, uniform
from jfqi._base.records import record
from jfqi._classes.dials import Dials, law_gaps
from jfqi._classes.projection import Ladder, Projection, cell_of_pairs, segment_max
from jfqi._kernel.classes import require_answer
from jfqi._kernel.closure import rounding_allowance
from jfqi._kernel.problem import Problem
from jfqi._model.bellman import state_values
from jfqi._model.outcomes import Outcomes

if TYPE_CHECKING:
    from jfqi._classes.grid import GridClass

_CLIMBS = 48


@record
class GridClosure:
    """How far T F lies from a grid F. Under a trace, bad input gives NaN, and false for both flags.

    Attributes:
        closed: Whether each T f is a member, on every pair and up to the rounding of the levels' dtype.
        error: `upper`, the only end that may enter a guarantee.
        lower: The squared distance under ρ from the backup of `target` to the grid.
        upper: No member's backup is further away than this.
        exact: Whether the two ends meet.
        target: The worst member that was found, `[S, A]`.
    """

    closed: Array
    error: Array
    lower: Array
    upper: Array
    exact: Array
    target: Array


def grid_closure(grid: "GridClass", problem: Problem, outcomes: Outcomes) -> GridClosure:
    projection = grid.projection(problem.rho)
    dials = Dials.of(projection.groups, grid.num_groups, len(grid.levels), problem, outcomes)
    gaps = None if dials.complete else law_gaps(projection, problem, outcomes)
    everywhere = grid.projection(problem.bellman.allowed.astype(np.float64))
    report = _report(grid, projection, everywhere, problem, outcomes, dials, gaps)
    require_answer(report.upper, problem.bellman.allowed)
    return report


@jax.jit
def _report(
    grid: "GridClass",
    projection: Projection,
    everywhere: Projection,
    problem: Problem,
    outcomes: Outcomes,
    dials: Dials,
    gaps: Array,
) -> GridClosure:
    rungs, found = _search(projection, problem, dials)
    lower = upper = found.sum()
    if not dials.complete:
        ceiling = _by_part(_ceilings(projection, problem, gaps), projection, dials)
        upper = jnp.where(dials.listed, found, jnp.maximum(ceiling, found)).sum()
    valid = jnp.isfinite(upper) & ~jnp.isnan(problem.bellman.gamma)
    exact = upper <= lower * (1 + 4 * EPS * problem.rho.size)
    target = _target(take(projection.ladder.values, rungs), projection, dials).astype(grid.levels.dtype)
    lower, upper, target = (jnp.where(valid, x, jnp.nan) for x in (jnp.where(exact, upper, lower), upper, target))
    closed = _is_closed(grid, everywhere, problem, outcomes)
    return GridClosure(closed & valid, upper, lower, upper, exact & valid, target)


def _target(values: Array, projection: Projection, dials: Dials) -> Array:
    """The member `[S, A]` whose dials have the `values` `[C]`."""
    return take(take(values, dials.dial).reshape(-1, projection.weighted.shape[1]), projection.groups)


def _by_part(errors: Array, projection: Projection, dials: Dials) -> Array:
    part = take(dials.cell_part, cell_of_pairs(projection.groups, errors.shape[1]))
    return segment_sum(errors.ravel(), part, len(dials.dial))


def _search(projection: Projection, problem: Problem, dials: Dials) -> tuple[Array, Array]:
    """The worst setting found, as each dial's rung, and the error of each part there."""
    ladder, size = projection.ladder.values, len(dials.dial)
    batch, top = power_of_two(2**19 / problem.rho.size, 8, 256), len(ladder) - 1
    rows = np.arange(batch, dtype=np.int32)[:, None]

    def errors(values: Array) -> Array:
        targets = jax.vmap(lambda one: _target(one, projection, dials))(values)
        backups = problem.bellman.backup(state_values(targets, problem.bellman.allowed))
        return jax.vmap(lambda y: _by_part(problem.rho * (projection(y) - y) ** 2, projection, dials))(backups)

    def keep_worst(best: tuple[Array, Array], trials: Array) -> tuple[Array, Array]:
        """Parts are independent, so each takes its dials from the trial that suits it."""
        trial_errors = errors(take(ladder, trials))
        winner, error = argmax(trial_errors, 0), trial_errors.max(0)
        rungs = jnp.where(rows == take(winner, dials.dial_part)[None], trials, 0).max(0)
        return jnp.where(take(error > best[1], dials.dial_part), rungs, best[0]), jnp.maximum(error, best[1])

    def list_settings(step: Array, best: Any) -> Any:
        counted = (step * batch + rows) // dials.place_value[None] % len(ladder)
        level = np.linspace(0, top, batch).round().astype(np.int32)[:, None]
        return keep_worst(best, jnp.where(take(dials.listed, dials.dial_part)[None], counted, level))

    def climb(step: Array, best: Any) -> Any:
        """Moves some dials: to any rung, which finds midpoints, or to the end that the slope points to."""
        slope = jax.grad(lambda values: errors(values[None]).sum())(take(ladder, best[0]))
        chance, spot = uniform(jax.random.fold_in(jax.random.key(np.uint32(0)), step), (2, batch, size))
        moved = jnp.where(rows % 2, (spot * len(ladder)).astype(jnp.int32), jnp.where(slope > 0, top, 0)[None])
        share = float(max(len(projection.groups), 2)) ** -(rows // 2 / (batch // 2 - 1))
        return keep_worst(best, jnp.where(chance < share, moved, best[0][None]).astype(jnp.int32))

    best = (jnp.zeros(size, jnp.int32), jnp.zeros(size))
    best = lax.fori_loop(np.int32(0), (dials.settings + batch - 1) // batch, list_settings, best)
    return best if dials.complete else lax.fori_loop(np.int32(0), np.int32(_CLIMBS), climb, best)


def _ceilings(projection: Projection, problem: Problem, gaps: Array) -> Array:
    """Terms `[S, A]` whose sum over each cell bounds its error, whatever the target.

    A cell's error is its weight times the squared distance from its mean backup to a level, plus the spread of
    the backups around that mean. Each is bounded over all state values between the least and the largest level.
    """
    bellman, ladder = problem.bellman, projection.ladder
    middle, radius = (ladder.values[-1] + ladder.values[0]) / 2, (ladder.values[-1] - ladder.values[0]) / 2
    onward = bellman.gamma * bellman.expected_next(bellman.allowed.any(1))
    centre = bellman.mean_reward + onward * middle
    rounding = 4 * EPS * (jnp.abs(bellman.mean_reward) + onward * jnp.abs(ladder.values).max())
    mean, reach = projection.mean(centre), projection.mean(onward * radius + rounding)
    distance = _furthest_from_levels(ladder, mean - reach, mean + reach)
    if projection.share is None:
        return problem.rho * distance**2

    def spread(swing: Array) -> Array:
        return projection.mean((jnp.abs(centre - mean) + swing * radius + rounding) ** 2)

    # The spread around the mean is at most that around any fixed point. With like laws, it is far less.
    least = spread(onward) if gaps is None else jnp.minimum(spread(onward), spread(bellman.gamma * gaps))
    return problem.rho * (distance**2 + least)


def _furthest_from_levels(ladder: Ladder, low: Array, high: Array) -> Array:
    """The largest distance to the nearest level within each interval: at an end, or at a midpoint inside."""
    values = ladder.values

    def distance(points: Array) -> Array:
        return jnp.abs(points[..., None] - take(values, _neighbours(ladder, points))).min(-1)

    furthest = jnp.maximum(distance(low), distance(high))
    midpoints, widest, span = (values[1:] + values[:-1]) / 2, jnp.diff(values) / 2, 1
    if len(midpoints) == 0:
        return furthest
    first, stop = jnp.searchsorted(midpoints, low), jnp.searchsorted(midpoints, high, side="right")
    # widest[i] is the largest of `span` half-steps from i on. Two such runs cover any range up to twice as long.
    while len(widest):
        covered = jnp.maximum(widest.at[first].get(mode="clip"), widest.at[stop - span].get(mode="clip"))
        furthest = jnp.where(stop - first >= span, jnp.maximum(furthest, covered), furthest)
        widest, span = jnp.maximum(widest[span:], widest[:-span]), 2 * span
    return furthest


def _neighbours(ladder: Ladder, points: Array) -> Array:
    below = ladder.step_under(points)
    return jnp.stack([below, jnp.minimum(below + 1, len(ladder.values) - 1)], -1)


def _is_closed(grid: "GridClass", everywhere: Projection, problem: Problem, outcomes: Outcomes) -> Array:
    """Decides closure from the K constant members.

    A backup that mixes two state values which can differ takes at least 2K − 1 values, too many for K levels.
    So in a closed grid each cell reads one value, and the constant members give it every value that it can have.
    """
    bellman, levels, groups = problem.bellman, everywhere.ladder.values, everywhere.groups

    def passes(rung: Array) -> Array:
        values = jnp.where(bellman.allowed.any(1), take(levels, jnp.minimum(rung, len(levels) - 1)), 0)
        backup = bellman.backup(values)
        gap = jnp.abs(problem.members(everywhere(backup)) - backup)
        return (rung < len(levels)) & (gap <= rounding_allowance(problem, values, grid.levels.dtype)).all()

    def reads_one_value() -> Array:
        onward, following = (outcomes.probability > 0) & ~outcomes.done, outcomes.next_state
        cell = take(cell_of_pairs(groups, grid.num_actions), outcomes.pair)
        other = take(segment_max(jnp.where(onward, following, 0), cell, problem.rho.size), cell)
        same_actions = (take(bellman.allowed, following) == take(bellman.allowed, other)).all(1)
        alike = (take(groups, following) == take(groups, other)) & same_actions
        return (alike | ~onward).all() | (bellman.gamma == 0) | (levels[0] == levels[-1])

    passed = lax.while_loop(passes, lambda rung: rung + 1, np.int32(0))
    return lax.cond(passed == len(levels), reads_one_value, lambda: np.False_)
