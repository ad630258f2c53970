"""The argmin over a grid. The loss is a sum over cells, so each takes the level nearest to its mean target."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jfqi._base import Array, Float, Int, record, static
from jfqi._base.loops import segment_max, segment_sum, take
from jfqi._base.precision import is_concrete, namespace, widen
from jfqi._base.types import PairMask, QTable


@record
class Ladder:
    """A grid's levels in ascending order.

    Attributes:
        values: In float64.
        index: Where each value first stands among the levels as they were given.
        even: Whether the steps are so nearly equal that a division can replace a search.
    """

    values: Float[Array, " K"]
    index: Int[Array, " K"]
    even: bool = static()

    @classmethod
    def of(cls, levels: Float[Array, " K"]) -> "Ladder":
        xp = namespace(levels)
        order = xp.argsort(widen(levels), stable=True).astype(np.int32)
        values = widen(levels)[order]
        even = False
        if is_concrete(values) and len(values) > 1:
            ideal, step = np.linspace(values[0], values[-1], len(values), retstep=True)
            even = bool(np.abs(values - ideal).max() < step / 8)
        return cls(values, order[xp.searchsorted(values, values)], even)

    def around(self, points: Array) -> tuple[Array, Array]:
        """The rungs below and above each point; the outer steps take all that lies beyond."""
        last = len(self.values) - 1
        if self.even:
            rung = jnp.nan_to_num((points - self.values[0]) * (last / (self.values[-1] - self.values[0])))
        else:
            rung = jnp.searchsorted(self.values, points, method="scan_unrolled") - 1
        below = jnp.clip(rung, 0, max(last - 1, 0)).astype(jnp.int32)
        return below, jnp.minimum(below + 1, last)

    def nearest(self, points: Array) -> Array:
        """The index of the level nearest to each point; the lowest, at a midpoint."""
        below, above = self.around(points)
        down = points - take(self.values, below)
        up = take(self.values, above) - points
        lower = take(self.index, below)
        upper = take(self.index, above)
        return jnp.where(down == up, jnp.minimum(lower, upper), jnp.where(down < up, lower, upper))


@record
class Projection:
    """Takes a table to the nearest member of a grid under ρ.

    Attributes:
        levels: In float64, and in the given order.
        weighted: Whether each pair's cell has any weight.
        share: Each pair's part of its cell's weight; None if no group has two states.
        anchor: A weighted pair in each cell, as state × A + action; None likewise.
    """

    levels: Float[Array, " K"]
    ladder: Ladder
    groups: Int[Array, " S"]
    weighted: PairMask
    share: QTable | None
    anchor: Int[Array, "G A"] | None

    @classmethod
    def of(cls, levels: Array, ladder: Ladder, groups: Array, num_groups: int | None, rho: QTable) -> "Projection":
        """`num_groups` is None if each state is alone in its group."""
        ladder = dataclasses.replace(ladder, values=widen(ladder.values))
        if num_groups is None:
            return cls(widen(levels), ladder, groups, rho > 0, None, None)
        xp = namespace(groups, rho)
        cell = cell_of_pairs(groups, rho.shape[1])
        cells = num_groups * rho.shape[1]
        total = xp.asarray(segment_sum(rho.ravel(), cell, cells))[cell].reshape(rho.shape)
        anchor = segment_max(xp.where(rho.ravel() > 0, np.arange(rho.size, dtype=np.int32), 0), cell, cells)
        share = rho / xp.where(total > 0, total, 1)
        return cls(widen(levels), ladder, groups, total > 0, share, anchor.reshape(num_groups, -1))

    def mean(self, table: QTable) -> QTable:
        """The weighted mean of each pair's cell. A cell of equal entries keeps their exact value."""
        if self.share is None or self.anchor is None:
            return table
        base = take(table.ravel(), self.anchor)
        return take(base.at[self.groups].add(self.share * (table - take(base, self.groups))), self.groups)

    def choose(self, table: QTable) -> Int[Array, "S A"]:
        """The index of each pair's level. In a cell with no weight all levels tie, and the first wins."""
        return jnp.where(self.weighted, self.ladder.nearest(self.mean(table)), 0)

    def __call__(self, table: QTable) -> QTable:
        return take(self.levels, self.choose(table))


def cell_of_pairs(groups: Int[Array, " S"], num_actions: int) -> Int[Array, " pairs"]:
    """group × A + action for each pair."""
    return (groups[:, None] * num_actions + np.arange(num_actions, dtype=np.int32)[None]).ravel()
