"""The argmin over a grid. The loss is a sum over cells, so each takes the level nearest to its mean target."""

import jax.numpy as jnp
import numpy as np

from jfqi._base.loops import segment_sum, take
from jfqi._base.precision import Array, is_concrete, namespace
from jfqi._base.records import record, static


@record
class Ladder:
    """A grid's levels in ascending order.

    Attributes:
        values: In float64, `[K]`.
        index: Where each value first stands among the levels as they were given, `[K]`.
        even: Whether the steps are so nearly equal that a division can replace a search.
    """

    values: Array
    index: Array
    even: bool = static()

    @classmethod
    def of(cls, levels: Array) -> "Ladder":
        xp = namespace(levels)
        order = xp.argsort(levels, stable=True).astype(np.int32)
        values = levels.astype(np.float64)[order]
        even = False
        if is_concrete(values) and len(values) > 1:
            ideal, step = np.linspace(values[0], values[-1], len(values), retstep=True)
            even = bool(np.abs(values - ideal).max() < step / 8)
        return cls(values, order[xp.searchsorted(values, values)], even)

    def step_under(self, points: Array) -> Array:
        """The rung at which the step around each point starts; the outer steps take all that lies beyond."""
        last = len(self.values) - 1
        if self.even:
            rung = jnp.nan_to_num((points - self.values[0]) * (last / (self.values[-1] - self.values[0])))
        else:
            rung = jnp.searchsorted(self.values, points, method="scan_unrolled") - 1
        return jnp.clip(rung, 0, max(last - 1, 0)).astype(jnp.int32)

    def nearest(self, points: Array) -> Array:
        """The index of the level nearest to each point; the lowest, at a midpoint."""
        below = self.step_under(points)
        above = jnp.minimum(below + 1, len(self.values) - 1)
        down, up = points - take(self.values, below), take(self.values, above) - points
        lower, upper = take(self.index, below), take(self.index, above)
        return jnp.where(down == up, jnp.minimum(lower, upper), jnp.where(down < up, lower, upper))


@record
class Projection:
    """Takes a table to the nearest member of a grid under ρ.

    Attributes:
        levels: In float64 and in the given order, `[K]`.
        ladder: The same, sorted.
        groups: `[S]`.
        weighted: Whether each pair's cell has any weight, `[S, A]`.
        share: Each pair's part of its cell's weight, `[S, A]`; None if no group has two states.
        anchor: A weighted pair in each cell, as state × A + action, `[G, A]`; None likewise.
    """

    levels: Array
    ladder: Ladder
    groups: Array
    weighted: Array
    share: Array
    anchor: Array

    @classmethod
    def of(cls, levels: Array, groups: Array, num_groups: int, pooled: bool, rho: Array) -> "Projection":
        common = (levels.astype(np.float64), Ladder.of(levels), groups)
        if not pooled:
            return cls(*common, rho > 0, None, None)
        xp, cell, size = namespace(groups, rho), cell_of_pairs(groups, rho.shape[1]), num_groups * rho.shape[1]
        total = xp.asarray(segment_sum(rho.ravel(), cell, size))[cell].reshape(rho.shape)
        anchor = segment_max(xp.where(rho.ravel() > 0, np.arange(rho.size, dtype=np.int32), 0), cell, size)
        return cls(*common, total > 0, rho / xp.where(total > 0, total, 1), anchor.reshape(num_groups, -1))

    def mean(self, table: Array) -> Array:
        """The weighted mean of each pair's cell, `[S, A]`. A cell of equal entries keeps their exact value."""
        if self.share is None:
            return table
        base = take(table.ravel(), self.anchor)
        return take(base.at[self.groups].add(self.share * (table - take(base, self.groups))), self.groups)

    def choose(self, table: Array) -> Array:
        """The index of each pair's level, `[S, A]`. In a cell with no weight all levels tie, and the first wins."""
        return jnp.where(self.weighted, self.ladder.nearest(self.mean(table)), 0)

    def __call__(self, table: Array) -> Array:
        return take(self.levels, self.choose(table))


def cell_of_pairs(groups: Array, num_actions: int) -> Array:
    """group × A + action for each pair, `[S·A]`."""
    return (groups[:, None] * num_actions + np.arange(num_actions, dtype=np.int32)[None]).ravel()


def segment_max(values: Array, ids: Array, count: int) -> Array:
    """The largest of 0 and the entries of `values` that share an id."""
    if not is_concrete(values, ids):
        return jnp.zeros(count, values.dtype).at[ids].max(values)
    largest = np.zeros(count, values.dtype)
    np.maximum.at(largest, ids, values)
    return largest
