"""The search for many targets: the sieve and the screen rule members out, and float64 settles the rest."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, Flag
from jfqi._base.loops import map_blocks, or_zeros, take
from jfqi._base.precision import dot
from jfqi._base.types import QStack
from jfqi._search.prepare import Origin, lengths, prepare
from jfqi._search.problem import Nearest, Problem, Targets, Variance
from jfqi._search.queues import Queue, distinct, fingerprint_weights, put, up_to
from jfqi._search.screen import screen
from jfqi._search.settle import NOBODY, Contest, Winners
from jfqi._search.sieve import Sketch, sieve
from jfqi._search.sketch import Axes
from jfqi._search.tree import leaves
from jfqi._search.tuning import Tuning

# A loss is read off its score unless it is less than this share of the terms that cancel in it.
_CANCELLATION = 2.0**-12


def search(F: QStack, problem: Problem, targets: Targets, tuning: Tuning) -> Nearest:
    contest, sketch, key = _set_up(F, problem, targets, tuning)
    # Targets with equal values in the states that matter are searched once.
    order, fresh = distinct(key, targets.values, contest.origin.reached > 0, tuning.rows)
    wanted = fresh & take(jnp.isfinite(contest.size), order) & contest.members.finite

    def unsettled(found: Winners, attend: Flag) -> Queue:
        return Queue.of(attend & wanted & (take(found, order) == NOBODY), order)

    def attempt(number: Array, found: Winners) -> Winners:
        """The first attempt gives each target to the sieve or the screen; the second takes whatever they left."""
        is_last = number == (tuning.screening is not None)
        if sketch is None:
            found = contest.settle(contest.members.distinct, unsettled(found, is_last), found)
        else:
            found = sieve(contest, sketch, unsettled(found, is_last | sketch.fit), is_last, found)
        if tuning.screening is None:
            return found
        queue = unsettled(found, ~is_last)
        return lax.cond(queue.length > 0, lambda: screen(contest, queue, found), lambda: found)

    attempts = np.int32(1 + (tuning.screening is not None))
    found = lax.fori_loop(np.int32(0), attempts, attempt, jnp.full(len(order), NOBODY))
    twin = take(order, lax.cummax(jnp.where(fresh, up_to(len(order)), 0)))
    return _with_losses(contest, jnp.zeros_like(order).at[order].set(take(found, twin)))


def _set_up(F: QStack, problem: Problem, targets: Targets, tuning: Tuning) -> tuple[Contest, Sketch | None, Array]:
    """Reads the members and the targets once. The targets' keys put them in the order of the tree, twins together."""
    values = targets.values
    sizes = tuning.sieving
    origin = Origin.of(F, problem, values)
    axes = None if sizes is None else Axes.of(F, values, problem.norm, origin, sizes.rank)
    members = prepare(F, problem, origin, (lambda rows: rows[:, :0]) if axes is None else axes.project, tuning.rows)
    fingerprint = fingerprint_weights(values.shape[1])

    def describe(block: Array) -> tuple[Array, Array]:
        shift = origin.shift(block)
        return dot(shift, fingerprint), lengths(shift)[:, None] if axes is None else axes.of_targets(shift)

    mark, rows = map_blocks(describe, tuning.rows, values)
    contest = Contest(F, problem, targets, origin, members, rows[:, -1], tuning)
    if sizes is None or axes is None:
        return contest, None, _fraction(mark)
    leaf = leaves(rows[:, :-1], sizes.depth, axes.fit)
    sketch = Sketch(axes.of_members(members, origin.rounding, tuning.rows), rows, leaf, axes.fit, axes.complete, sizes)
    return contest, sketch, leaf + _fraction(mark)


def _fraction(mark: Array) -> Array:
    """The digits of a float, as a number in [0, 1) that does not depend on its scale. The last few are dropped."""
    return ((lax.bitcast_convert_type(mark, jnp.int64) >> 16) & np.int64(2**36 - 1)) * 2.0**-36


def _with_losses(contest: Contest, found: Winners) -> Nearest:
    """Evaluates the definition for each winner, unless only its loss is wanted and its score gives that well."""
    problem = contest.problem
    origin = contest.origin
    variance = Variance.around(problem, origin.values)
    settled = found != NOBODY
    result = Nearest(found, jnp.full(len(settled), jnp.nan), jnp.zeros(len(settled)))
    if problem.noise is not None and contest.targets.backups is None:
        # The loss of f₀ is a quadratic in v, and each member's exceeds it by the score.
        constant = variance.constant + problem.norm.square(origin.residual)
        linear = variance.linear - origin.to_slope.apply(origin.residual)

        def read_off(block: Array, member: Array) -> Array:
            # Every state is kept, since a derivative in γ or ρ may depend on one that is not reached.
            shift = block - origin.values[None]
            even = constant + (shift * shift * variance.quadratic[None]).sum(1)
            odd = (shift * (linear[None] + take(contest.members.slope, member))).sum(1)
            loss = even + odd + take(contest.members.bias, member)
            return jnp.where(loss > _CANCELLATION * even, loss, jnp.nan)

        loss = map_blocks(read_off, contest.tuning.rows, contest.targets.values, jnp.where(settled, found, 0))
        result = result._replace(distance=jnp.where(settled, loss, jnp.nan))

    unknown = settled & jnp.isnan(result.distance)
    from_zero = or_zeros(unknown.any(), lambda: Variance.around(problem, jnp.zeros_like(origin.values)))

    def measure(targets: Array, real: Array, result: Nearest) -> Nearest:
        backups = contest.backups(targets)
        distance = put(result.distance, targets, real, contest.distances(take(found, targets), backups))
        if problem.noise is None:
            return result._replace(distance=distance)
        assert result.variance is not None
        values = take(contest.targets.values, targets)
        # A small target in a class of large ones would lose its digits around V₀.
        is_small = from_zero.terms(values) < variance.terms(values)
        around_zero = from_zero.at(problem.norm, values, backups)
        spread = jnp.where(is_small, around_zero, variance.at(problem.norm, values, backups))
        return Nearest(found, distance, put(result.variance, targets, real, spread))

    return Queue.of(unknown).fold(contest.tuning.rows, measure, result)
