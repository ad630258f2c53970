"""The linear system of `chains.py` on the host, for sparse chains that may end very slowly."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jfqi._base import EPS
from jfqi._model.graphs import reached_from, rows_of
from jfqi._planning.chains import DENSE_STATES, TINY, invert

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Takes b, and whether to transpose the system. A state that float64 cannot solve for gets NaN.
type Solver = Callable[[np.ndarray, bool], np.ndarray]
_MOST_BYPASSES = 25
_MOST_REFINEMENTS = 40
_LEAST_PART = 2000


def factor(moves: "csr_array", leak: np.ndarray, rounds: int = 64) -> Solver:
    """Eliminates states with few neighbours, many at a time and without subtracting, as `invert` does.

    Corridors and trees vanish in linear time. What stays is well connected, and goes to `_by_parts`.
    """
    size = len(leak)
    if size <= DENSE_STATES:
        inverse, ends = invert(moves.toarray(), leak)
        return lambda b, transposed: np.where(ends, (inverse.T if transposed else inverse) @ b, np.nan)
    source = rows_of(moves)
    moves.data[source == moves.indices] = 0
    apart = _apart(moves, source)
    if apart.sum() < min(size / 16, 8) or not rounds:
        return _by_parts(moves, leak)
    gone = np.flatnonzero(apart)
    kept = np.flatnonzero(~apart)
    from_gone = moves[gone]
    from_kept = moves[kept]
    diagonal = leak[gone] + from_gone @ np.ones(size)
    out = from_gone[:, kept]
    out.data /= np.repeat(diagonal, np.diff(out.indptr))
    into = from_kept[:, gone]
    inner = factor(from_kept[:, kept] + into @ out, leak[kept] + into @ (leak[gone] / diagonal), rounds - 1)

    def solve(b: np.ndarray, transposed: bool) -> np.ndarray:
        x = np.empty(size)
        if transposed:
            x[kept] = rest = inner(b[kept] + out.T @ b[gone], True)
            x[gone] = (b[gone] + into.T @ rest) / diagonal
        else:
            own = b[gone] / diagonal
            x[kept] = rest = inner(b[kept] + into @ own, False)
            x[gone] = own + out @ rest
        return x

    return solve


def _by_parts(moves: "csr_array", leak: np.ndarray) -> Solver:
    """Solves a large strongly connected part by itself, since the method that suits it may not suit the rest."""
    from scipy.sparse.csgraph import connected_components

    part = connected_components(moves, connection="strong")[1]
    largest = part == np.bincount(part).argmax()
    if largest.all() or largest.sum() < _LEAST_PART:
        return _Core(moves, leak).solve
    late = reached_from(moves, largest)
    if late.all():
        late = ~largest
    across = moves[~late][:, late]
    solve_early = factor(moves[~late][:, ~late], leak[~late] + across.sum(1), 0)
    solve_late = factor(moves[late][:, late], leak[late], 0)

    def solve(b: np.ndarray, transposed: bool) -> np.ndarray:
        x = np.empty(len(b))
        if transposed:
            x[~late] = solve_early(b[~late], True)
            x[late] = solve_late(b[late] + across.T @ x[~late], True)
        else:
            x[late] = solve_late(b[late], False)
            x[~late] = solve_early(b[~late] + across @ x[late], False)
        return x

    return solve


def _apart(moves: "csr_array", source: np.ndarray) -> np.ndarray:
    """States that are cheap to eliminate, of which no two are neighbours."""
    size = moves.shape[0]
    target = moves.indices.astype(np.intp)
    cheap = np.diff(moves.indptr) * np.bincount(target, minlength=size) <= _MOST_BYPASSES
    # Even states go first, which halves a corridor. Multiples of the golden ratio scatter the rest of the order.
    state = np.arange(size, dtype=np.uint32)
    rank = np.where(cheap, (state << 31) | (state * np.uint32(2654435769) >> 2), np.uint32(2**32 - 1))
    later = np.where(rank[source] > rank[target], source, target)
    cheap[later[source != target]] = False
    return cheap


class _Core:
    """Krylov steps where the chain mixes, since a factorisation would fill in there; else SuperLU's factors."""

    def __init__(self, moves: "csr_array", leak: np.ndarray) -> None:
        from scipy.sparse import csgraph, diags_array, linalg

        self.moves = moves
        self.leak = leak
        self.diagonal = leak + moves @ np.ones(len(leak))
        # The slight excess keeps rounding from making the system singular. Refinement takes it out again.
        self.system = diags_array(self.diagonal * (1 + 4 * EPS) + TINY) - moves
        self.mixes = True
        # Krylov steps get about as long as a factorisation would take, which the width of a banded order foretells.
        place = np.argsort(csgraph.reverse_cuthill_mckee(moves))
        width = np.abs(place[rows_of(moves)] - place[moves.indices]).astype(float)
        steps = int(np.clip(len(leak) * (width**2).sum() / (1 + moves.nnz) ** 2 / 100, 50, 2000))
        self.krylov = functools.partial(linalg.bicgstab, rtol=1e-10, maxiter=steps, M=diags_array(1 / self.diagonal))
        # Diagonal pivots keep each state's value free of the states that it cannot reach.
        system = self.system
        self.factors = functools.cache(lambda: linalg.splu(system.tocsc(), diag_pivot_thresh=0))

    def _approximate(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        if self.mixes:
            scale = np.abs(b).max() + TINY
            system = self.system.T if transposed else self.system
            x, _ = self.krylov(system, b / scale)
            self.mixes = np.abs(system @ x - b / scale).max() < 1e-3 + 1e-14 * min(np.abs(x).max(), 1e13)
            if self.mixes:
                return scale * x
        return self.factors().solve(b, "T" if transposed else "N")

    def _apply(self, x: np.ndarray, transposed: bool) -> np.ndarray:
        if transposed:
            return self.diagonal * x - self.moves.T @ x
        # Differences between neighbours are nearly exact, so refinement wins back what a long horizon costs.
        source = rows_of(self.moves)
        return self.leak * x + np.bincount(source, self.moves.data * (x[source] - x[self.moves.indices]), len(x))

    def solve(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        """Refines until each state has settled to its own rounding."""
        moves = self.moves.T if transposed else self.moves
        unit = EPS * (4 + (moves.astype(bool) @ np.ones(len(b))) ** 0.5)
        x = np.zeros(len(b))
        residual = b
        for attempt in range(_MOST_REFINEMENTS):
            change = self._approximate(residual, transposed)
            x += change
            residual = b - self._apply(x, transposed)
            size = np.abs(b) + self.diagonal * np.abs(x) + moves @ np.abs(x)
            unsettled = (np.abs(residual) > unit * size + TINY) | (self.diagonal * np.abs(change) > 1e-7 * size + TINY)
            if not unsettled.any():
                break
            residual = np.where(unsettled, residual, 0)
            self.mixes &= attempt < _MOST_REFINEMENTS - 8
        return np.where(unsettled, np.nan, x)
