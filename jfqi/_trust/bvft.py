"""The batch value-function tournament of Xie and Jiang, with the grid of resolutions of Zhang and Jiang."""

import dataclasses
from functools import partial
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, Float, Int, Scalar
from jfqi._base.loops import bucket, pad_rows, take
from jfqi._base.precision import namespace
from jfqi._model.counts import Counts
from jfqi._trust.finite_class import outlier_gap

# A table of cells costs less than sorting the rows until it has this many cells for each row.
_CELLS_PER_ROW = 16
_LEAST_CELLS = 2**10
# So many rivals are met at every resolution, to guess which resolution will win.
_PROBES = 3


class Rows(NamedTuple):
    """The distinct transitions of a log on places, with the share of the rows that each has."""

    place: Int[Array, " K"]
    next_place: Int[Array, " K"]
    reward: Float[Array, " K"]
    discount: Float[Array, " K"]
    weight: Float[Array, " K"]

    @classmethod
    def of(cls, counts: Counts, gamma: float) -> Self:
        outcomes = counts.outcomes
        seen = np.flatnonzero(outcomes.probability)
        weight = (counts.rho.ravel()[outcomes.pair] * outcomes.probability)[seen]
        columns = (outcomes.pair, outcomes.next_state, outcomes.reward, gamma * ~outcomes.done)
        size = bucket(len(seen))
        return cls._make([*(pad_rows(column[seen], size) for column in columns), pad_rows(weight, size, 0)])

    def residuals(self, f: Float[Array, " places"]) -> Float[Array, " K"]:
        """r + γ max f(s′, ·) − f(s, a)."""
        return self.reward + self.discount * f[self.next_place] - f[self.place]

    def offset(self, f: Float[Array, " places"], slack: float) -> float:
        """How far f must be shifted to bring its mean residual within `slack` of 0; or 0, if no shift changes that."""
        leak = self.weight @ (1 - self.discount)
        excess = max(abs(float(self.weight @ self.residuals(f))) - slack, 0)
        return float(excess / leak) if leak > 0 else 0.0

    def best_constant(self) -> float:
        """The value, the same for all states and actions, that has the least mean square residual."""
        leak = 1 - self.discount
        return float(self.weight @ (leak * self.reward) / (self.weight @ leak**2)) if self.weight @ leak > 0 else 0.0


def default_resolutions(F: Float[Array, "N places"], rows: Rows) -> Float[Array, " 5"]:
    """1/8 to 1/128 of the median spread of a candidate's values. The gaps around outliers do not count in it."""
    grain = np.median([np.median(np.abs(rows.residuals(f))[rows.weight > 0]) for f in F])
    gaps = (np.diff(np.sort(f[rows.place])) for f in F)
    spreads = np.array([own[own < outlier_gap(own, grain)].sum() for own in gaps])
    return (np.median(spreads[spreads > 0]) if spreads.any() else grain or 1.0) / 2.0 ** np.arange(3, 8)


def tournament(F: Float[Array, "N places"], rows: Rows, resolutions: Array) -> tuple[Array, Array]:
    """Each candidate's largest error against any rival, at the resolution where that is least; and that resolution.

    A resolution is dropped as soon as one rival shows that it cannot be the least, which changes no result.
    """
    grids = [_Grid.of(F, rows, float(resolution)) for resolution in resolutions]
    losses = np.full(len(F), np.inf)
    chosen = np.zeros(len(F), int)
    for index, f in enumerate(F):
        columns = (f[rows.place], rows.residuals(f), rows.weight)
        entries = [(grid, _enter(grid.bins, index, *columns)) for grid in grids]
        probes = [grid.worst(index, entry, grid.rivals[:_PROBES], 0.0, np.inf) for grid, entry in entries]
        for k in np.argsort(probes, kind="stable"):
            grid, entry = entries[k]
            worst = grid.worst(index, entry, grid.rivals[_PROBES:], probes[k], losses[index])
            if worst < losses[index]:
                losses[index] = worst
                chosen[index] = k
    return np.sqrt(losses), resolutions[chosen]


class _Entry(NamedTuple):
    """One candidate at one resolution.

    Attributes:
        terms: For each row its weight w, w × (q − the mean q of its bin), and w × its residual.
        spread: The mean square of q about the means of its bins.
    """

    bins: Int[Array, " K"]
    terms: Float[Array, "K 3"]
    spread: Float[Array, ""]


class _Round(NamedTuple):
    """Meets the rivals in `queue[:waiting]`, last first, until the `worst` squared error is `enough`."""

    queue: Int[Array, " N"]
    waiting: Scalar
    worst: Scalar
    enough: Scalar


@dataclasses.dataclass(frozen=True)
class _Grid:
    """Every candidate's bins at one resolution, numbered without gaps, and how many it has."""

    bins: Int[Array, "N K"]
    sizes: Int[Array, " N"]
    rivals: Int[Array, " N"]

    @classmethod
    def of(cls, F: Float[Array, "N places"], rows: Rows, resolution: float) -> Self:
        dtype = np.min_scalar_type(len(rows.place))
        bins = np.stack([_renumber(np.floor(f[rows.place] / resolution)).astype(dtype) for f in F])
        sizes = bins.max(1).astype(np.int64) + 1
        # Rivals that cut the rows finely tend to expose the most.
        return cls(jax.device_put(bins), sizes, np.argsort(-sizes, kind="stable").astype(np.int32))

    def worst(self, index: int, entry: _Entry, rivals: Array, so_far: float, enough: float) -> float:
        """The largest squared error against `rivals` and `so_far`, or any one that reaches `enough`."""
        needed = np.maximum(self.sizes[index] * self.sizes[rivals], _LEAST_CELLS)
        tabled = needed <= max(_CELLS_PER_ROW * self.bins.shape[1], _LEAST_CELLS)
        tables = 4 ** np.ceil(np.log2(needed) / 2).astype(np.int64)
        for cells in np.unique(tables[tabled])[::-1]:
            if so_far < enough:
                group = rivals[tabled & (tables == cells)]
                first = _Round(pad_rows(group[::-1], len(self.sizes)), len(group), so_far, enough)
                so_far = float(_meet(self.bins, entry, first, int(cells)))
        for rival in rivals[~tabled]:
            if so_far < enough:
                own, terms, spread = jax.device_get(entry)
                cell = _renumber(np.asarray(self.bins)[rival].astype(np.int64) * self.sizes[index] + own)
                so_far = max(so_far, float(_square_error(spread, *(np.bincount(cell, term) for term in terms.T))))
        return so_far


def _renumber(codes: Array) -> Int[Array, " K"]:
    """Whole numbers as their ranks 0, 1, …."""
    low = codes.min()
    if not codes.max() - low < 4 * len(codes):
        return np.unique(codes, return_inverse=True)[1]
    codes = (codes - low).astype(np.intp)
    return (np.cumsum(np.bincount(codes) > 0) - 1)[codes]


def _square_error(spread: Array, weight: Array, offset: Array, residual: Array) -> Float[Array, ""]:
    """The mean of (q − its cell's mean target)²: q's variance within cells, plus the squared mean residual."""
    return spread + ((residual * residual - offset * offset) / namespace(weight).where(weight > 0, weight, 1)).sum()


def _sums(cell: Int[Array, " K"], terms: Float[Array, "K _"], cells: int) -> Float[Array, "cells _"]:
    return jnp.zeros((cells, terms.shape[1])).at[cell].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)


@jax.jit
def _enter(bins: Int[Array, "N K"], index: int, q: Array, residual: Array, weight: Array) -> _Entry:
    chex.assert_shape([q, residual, weight], bins.shape[1:])
    own = take(bins, index).astype(jnp.int32)
    totals = take(_sums(own, jnp.stack([weight, weight * q], 1), len(q)), own)
    offset = q - totals[:, 1] / totals[:, 0]
    return _Entry(own, jnp.stack([weight, weight * offset, weight * residual], 1), (weight * offset * offset).sum())


@partial(jax.jit, static_argnames="cells")
def _meet(bins: Int[Array, "N K"], entry: _Entry, first: _Round, cells: int) -> Scalar:
    size = entry.bins.max() + 1

    def meet(round: _Round) -> _Round:
        rival = take(bins, take(round.queue, round.waiting - 1)).astype(jnp.int32)
        sums = _sums(rival * size + entry.bins, entry.terms, cells)
        error = _square_error(entry.spread, sums[:, 0], sums[:, 1], sums[:, 2])
        return round._replace(waiting=round.waiting - 1, worst=jnp.maximum(round.worst, error))

    return lax.while_loop(lambda round: (round.waiting > 0) & (round.worst < round.enough), meet, first).worst
