"""The batch value-function tournament of Xie and Jiang, with the grid of resolutions of Zhang and Jiang."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array
from jfqi._base.loops import bucket, take
from jfqi._base.precision import namespace
from jfqi._model.counts import Counts

# A table of cells costs less than sorting the rows until it has this many cells for each row.
_CELLS_PER_ROW, _LEAST_CELLS = 16, 2**10
# So many rivals are met at every resolution, to guess which resolution will win.
_PROBES = 3
_HALVINGS = np.arange(3, 8)


@dataclasses.dataclass(frozen=True)
class Rows:
    """The distinct transitions of a log on places, with the share of the rows that each has."""

    place: Array
    next_place: Array
    reward: Array
    discount: Array
    weight: Array

    @classmethod
    def of(cls, counts: Counts, gamma: float) -> "Rows":
        outcomes = counts.outcomes
        seen = np.flatnonzero(outcomes.probability)
        weight = (counts.rho.ravel()[outcomes.pair] * outcomes.probability)[seen]
        padding = (0, bucket(len(seen)) - len(seen))
        seen = np.pad(seen, padding, "edge")
        columns = (outcomes.pair, outcomes.next_state, outcomes.reward, gamma * ~outcomes.done)
        return cls(*(column[seen] for column in columns), np.pad(weight, padding))  # type: ignore[call-arg]

    def residuals(self, f: Array) -> Array:
        """r + γ max f(s′, ·) − f(s, a), for the values `f` of the places."""
        return self.reward + self.discount * f[self.next_place] - f[self.place]


def default_resolutions(F: Array, rows: Rows) -> Array:
    """1/8 to 1/128 of the median spread of a candidate's values, which one that blew up does not move."""
    spreads = np.array([np.ptp(f[rows.place]) for f in F])
    return (np.median(spreads[spreads > 0]) if spreads.any() else 1.0) / 2.0**_HALVINGS


def tournament(F: Array, rows: Rows, resolutions: Array) -> tuple[Array, Array]:
    """For each of `F` `[N, places]`: its largest error against any rival, at the resolution where that is least.

    A resolution is dropped as soon as one rival shows that it cannot be the least, which changes no result.
    """
    grids = [_Grid.of(F, rows, resolution) for resolution in resolutions]
    losses, chosen = np.full(len(F), np.inf), np.zeros(len(F), int)
    for index, f in enumerate(F):
        q, residual = f[rows.place], rows.residuals(f)
        entrants = [grid.enter(index, q, residual, rows.weight) for grid in grids]
        probes = [
            grid.worst(entrant, grid.rivals[:_PROBES], 0.0, np.inf)
            for grid, entrant in zip(grids, entrants, strict=True)
        ]
        for k in np.argsort(probes, kind="stable"):
            worst = grids[k].worst(entrants[k], grids[k].rivals[_PROBES:], probes[k], losses[index])
            if worst < losses[index]:
                losses[index], chosen[index] = worst, k
    return np.sqrt(losses), resolutions[chosen]


@dataclasses.dataclass(frozen=True)
class _Entrant:
    """One candidate at one resolution.

    Attributes:
        index: Its place in F.
        terms: For each row its weight w, w × (q − the mean q of its bin), and w × its residual, `[rows, 3]`.
        spread: The mean square of q about the means of its bins.
    """

    index: int
    terms: Array
    spread: float


@dataclasses.dataclass(frozen=True)
class _Grid:
    """Every candidate's bins `[N, rows]` at one resolution, numbered without gaps, and how many it has."""

    bins: Array
    sizes: Array
    rivals: Array

    @classmethod
    def of(cls, F: Array, rows: Rows, resolution: float) -> "_Grid":
        bins = np.empty((len(F), len(rows.place)), np.min_scalar_type(len(rows.place)))
        for index, f in enumerate(F):
            bins[index] = _renumber(np.floor(f[rows.place] / resolution))
        sizes = bins.max(1).astype(np.int64) + 1
        # Rivals that cut the rows finely tend to expose the most.
        return cls(jax.device_put(bins), sizes, np.argsort(-sizes, kind="stable").astype(np.int32))

    def enter(self, index: int, q: Array, residual: Array, weight: Array) -> _Entrant:
        return _Entrant(index, *_terms(self.bins, index, q, residual, weight))

    def worst(self, entrant: _Entrant, rivals: Array, so_far: float, enough: float) -> float:
        """The largest squared error against `rivals` and `so_far`, or any one that reaches `enough`."""
        own, rows = self.sizes[entrant.index], self.bins.shape[1]
        needed = np.maximum(own * self.sizes[rivals], _LEAST_CELLS)
        tabled = needed <= max(_CELLS_PER_ROW * rows, _LEAST_CELLS)
        tables = 4 ** np.ceil(np.log2(needed) / 2).astype(np.int64)
        for cells in np.unique(tables[tabled])[::-1]:
            if so_far < enough:
                group = rivals[tabled & (tables == cells)]
                queue = np.zeros(len(self.sizes), np.int32)
                queue[: len(group)] = group
                fields = (entrant.index, entrant.terms, entrant.spread)
                so_far = float(_worst(self.bins, *fields, own, queue, len(group), so_far, enough, int(cells)))
        for rival in rivals[~tabled]:
            if so_far < enough:
                bins = np.asarray(self.bins)
                cell = _renumber(bins[rival].astype(np.int64) * own + bins[entrant.index])
                sums = [np.bincount(cell, term) for term in np.asarray(entrant.terms).T]
                so_far = max(so_far, float(_square_error(float(entrant.spread), *sums)))
        return so_far


def _renumber(codes: Array) -> Array:
    """Whole numbers as their ranks 0, 1, …."""
    low = codes.min()
    if not codes.max() - low < 4 * len(codes):
        return np.unique(codes, return_inverse=True)[1]
    codes = (codes - low).astype(np.intp)
    return (np.cumsum(np.bincount(codes) > 0) - 1)[codes]


def _square_error(spread: Array, weight: Array, offset: Array, residual: Array) -> Array:
    """The mean of (q − its cell's mean target)²: q's variance within cells, plus the squared mean residual."""
    xp = namespace(weight)
    return spread + ((residual * residual - offset * offset) / xp.where(weight > 0, weight, 1)).sum()


def _sums(cell: Array, terms: Array, cells: int) -> Array:
    return jnp.zeros((cells, terms.shape[1])).at[cell].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)


@jax.jit
def _terms(bins: Array, index: Array, q: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
    own = take(bins, index).astype(jnp.int32)
    totals = take(_sums(own, jnp.stack([weight, weight * q], 1), len(q)), own)
    offset = q - totals[:, 1] / totals[:, 0]
    return jnp.stack([weight, weight * offset, weight * residual], 1), (weight * offset * offset).sum()


@partial(jax.jit, static_argnames="cells")
def _worst(
    bins: Array,
    index: Array,
    terms: Array,
    spread: Array,
    size: Array,
    queue: Array,
    length: Array,
    so_far: Array,
    enough: Array,
    cells: int,
) -> Array:
    own, size = take(bins, index).astype(jnp.int32), size.astype(jnp.int32)

    def meet(carry: Any) -> Any:
        turn, worst = carry
        sums = _sums(take(bins, queue[turn]).astype(jnp.int32) * size + own, terms, cells)
        return turn + 1, jnp.maximum(worst, _square_error(spread, sums[:, 0], sums[:, 1], sums[:, 2]))

    return lax.while_loop(lambda carry: (carry[0] < length) & (carry[1] < enough), meet, (np.int32(0), so_far))[1]
