"""Walks down the targets' tree, and hands each node only those members that may win somewhere in it.

In the coordinates of `sketch`, a target's winner has the least d(t) = |c − t|² + β, give or take its margins. A few
good members bound that least value from above for each target. Those bounds lie below a plane κ + ⟨g, t⟩, tilted to
fit them, and a member survives only if its own d dips below the plane somewhere in the box around the node's targets.
That test takes each coordinate by itself. Without the tilt, it would be weak for targets far outside the class.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import EPS, Array, Flag, Float, Int, Scalar, record
from jfqi._base.loops import overwrite, take
from jfqi._base.precision import argmin, dot, first_true
from jfqi._search.queues import Queue, put, up_to
from jfqi._search.settle import Contest, Lead, Winners
from jfqi._search.tuning import Sieving

_POOL = 1024
_SEEDS = 64
_PROBES = 64
# A node's children keep at least about a third of its members, so one with more than this many times the limit is lost.
_HOPELESS = 3


@record
class Sketch:
    """The rows of `Axes.of_members` and `Axes.of_targets`, each target's leaf, and the axes' verdicts."""

    members: Float[Array, "N _"]
    targets: Float[Array, "M _"]
    leaf: Int[Array, " M"]
    fit: Flag
    complete: Flag
    sizes: Sieving

    def settle(self, contest: Contest, candidates: Queue, targets: Queue, found: Winners) -> Winners:
        """`Contest.settle`, which is asked only about the targets that the coordinates leave in doubt."""

        sizes = self.sizes
        tried = candidates._replace(stop=jnp.where(self.complete, candidates.stop, candidates.start))

        def on_block(block: Array, real: Array, found: Winners) -> Winners:
            rows = take(self.targets, block)
            columns = _columns(rows, -1)
            lead = Lead.among(tried, lambda ids: dot(take(self.members, ids), columns), sizes.tile, len(block))
            spread, _, margin = take(self.members, lead.member)[:, -3:].T
            is_plain = lead.rival > lead.ceiling(margin + spread * rows[:, -1])
            return contest.settle(candidates, Queue.of(real & ~is_plain, block), put(found, block, real, lead.member))

        return targets.fold(sizes.block, on_block, found)


def _columns(targets: Float[Array, "B _"], side: int) -> Float[Array, "_ B"]:
    """Their product with members' rows bounds the scores from above, if `side` is 1, or from below, if it is -1."""
    scale = np.append(np.full(targets.shape[1] - 1, -2), [side, 1, side])
    return jnp.pad(targets, ((0, 0), (0, 2)), constant_values=1).T * scale[:, None]


class _Region(NamedTuple):
    """The box around some targets' (t, |v|), and the plane `height` + ⟨`tilt`, t⟩ above their least d."""

    low: Float[Array, " _"]
    high: Float[Array, " _"]
    tilt: Float[Array, " r"]
    height: Scalar


class _Walk(NamedTuple):
    """The node at `level` that begins with the target at `start`. `lists` holds the survivors of its ancestors.

    Attributes:
        edges: Where each level's list starts, and the next.
    """

    start: Int[Array, ""]
    level: Int[Array, ""]
    lists: Int[Array, " capacity"]
    edges: Int[jax.Array, " _"]


def sieve(contest: Contest, sketch: Sketch, targets: Queue, must_finish: Flag, found: Winners) -> Winners:
    """Adds the winners of the targets, which come in the order of their leaves.

    Unless it `must_finish`, it leaves out a run of targets for which the screen would be quicker.
    """
    members = contest.members.distinct
    sizes = sketch.sizes
    limit = jnp.where(must_finish, jnp.inf, sizes.most_kept * members.length)
    # A node at each level spans this many leaves.
    spans = 2 ** np.array(
        [sizes.depth, *range((sizes.depth - 1) // sizes.step * sizes.step, -1, -sizes.step)], np.int32
    )
    real = up_to(len(targets.ids)) < targets.stop
    ends = jnp.cumsum(jnp.zeros(spans[0], jnp.int32).at[take(sketch.leaf, targets.ids)].add(real), dtype=jnp.int32)

    def visit(state: tuple[_Walk, Winners]) -> tuple[_Walk, Winners]:
        walk, found = state
        nodes = take(sketch.leaf, targets.at(walk.start)) // spans
        own = Queue(targets.ids, walk.start, take(ends, take((nodes + 1) * spans, walk.level) - 1))
        inherited = Queue(walk.lists, walk.edges[walk.level], walk.edges[walk.level + 1])
        kept = _survivors(sketch, inherited, _region(sketch, inherited, own), sizes.chunk)
        levels_left = len(spans) - 1 - walk.level
        is_leaf = (levels_left == 0) | (kept.length <= sizes.tile) | (own.length <= sizes.block)
        is_lost = (kept.length > limit) & (is_leaf | ((levels_left == 1) & (kept.length > _HOPELESS * limit)))
        ready = own._replace(stop=jnp.where(is_leaf & ~is_lost, own.stop, own.start))
        found = sketch.settle(contest, kept, ready, found)
        next_level = first_true(take(sketch.leaf, targets.at(jnp.asarray(own.stop))) // spans != nodes)
        is_done = is_leaf | is_lost
        start = jnp.where(is_done, own.stop, own.start)
        level = jnp.where(is_done, next_level, walk.level + 1)
        return _Walk(start, level, kept.ids, walk.edges.at[walk.level + 2].set(kept.stop)), found

    lists = jnp.pad(members.ids, (0, len(spans) * len(members.ids) + sizes.chunk))
    zero = jnp.zeros((), jnp.int32)
    root = _Walk(zero, zero, lists, jnp.zeros(len(spans) + 2, jnp.int32).at[1].set(members.stop))
    return lax.while_loop(lambda state: state[0].start < targets.stop, visit, (root, found))[1]


def _region(sketch: Sketch, members: Queue, targets: Queue) -> _Region:
    probes = take(sketch.targets, targets.sample(_PROBES))
    level = _Region(probes.min(0), probes.max(0), jnp.zeros(probes.shape[1] - 1), 0.0)
    pool = take(sketch.members, members.sample(_POOL))
    best = argmin(_floors(pool, level).reshape(-1, _SEEDS), 0)
    seeds = take(pool, best * _SEEDS + up_to(_SEEDS))

    def ceilings(rows: Array) -> Array:
        return dot(seeds, _columns(rows, 1))

    # The gradient of the least d, averaged over the probes.
    tilt = 2 * (probes[:, :-1] - take(seeds[:, :-3], argmin(ceilings(probes), 0))).mean(0)

    def include(ids: Array, _: Array, region: _Region) -> _Region:
        rows = take(sketch.targets, ids)
        t = rows[:, :-1]
        height = (ceilings(rows).min(0) + (t * (t - tilt[None])).sum(1)).max()
        low = jnp.minimum(region.low, rows.min(0))
        high = jnp.maximum(region.high, rows.max(0))
        return _Region(low, high, tilt, jnp.maximum(region.height, height))

    region = targets.fold(sketch.sizes.block, include, level._replace(tilt=tilt, height=-jnp.inf))
    # The sums here and in `_floors` have about r terms. Beyond the members' margins, those are of these sizes.
    terms = jnp.abs(region.height) + (jnp.maximum(region.low**2, region.high**2)[:-1] + tilt**2).sum()
    return region._replace(height=region.height + 8 * EPS * (len(tilt) + 8) * terms)


def _survivors(sketch: Sketch, members: Queue, region: _Region, chunk: int) -> Queue:
    """The members that pass, written after the others in their own array."""

    def add(number: Array, kept: Queue) -> Queue:
        places = number * chunk + up_to(chunk)
        ids = members._replace(ids=kept.ids).at(places)
        # A bound that has overflowed rules out nothing.
        passed = Queue.of(
            (places < members.length) & ~(_floors(take(sketch.members, ids), region) > region.height), ids
        )
        return Queue(overwrite(kept.ids, passed.ids, kept.stop), kept.start, kept.stop + passed.stop)

    empty = Queue(members.ids, members.stop, members.stop)
    return lax.fori_loop(np.int32(0), (members.length + chunk - 1) // chunk, add, empty)


def _floors(members: Float[Array, "K _"], region: _Region) -> Float[Array, " K"]:
    """The least that d(t) − ⟨tilt, t⟩ can be in the box, for each member."""
    spread, level, margin = members[:, -3:].T
    best = members[:, :-3] + region.tilt[None] / 2
    t = jnp.clip(best, region.low[None, :-1], region.high[None, :-1])
    return dot(t * (t - 2 * best), jnp.ones(t.shape[1])) + level - margin - spread * region.high[-1]
