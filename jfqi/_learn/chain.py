"""The Markov chain that a policy makes of a counted model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jfqi._base import Bool, Float, Int
from jfqi._learn.counted import ByPair, ByState, Counted
from jfqi._model.graphs import rows_of
from jfqi._planning.sparse_chains import Solver, factor

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MOST_DENSE = 128
_KRYLOV_STEPS = 300


class Chain:
    """A state that was never acted in leads to a hub, state S, and from there to the states that are seldom seen.

    At γ = 1, a loop with no way out is solved as if it stopped.

    Args:
        shares: The chance of each pair in its state. They sum to 1 in each state that has rows.
        tolerance: The relative residual at which a large system counts as solved.
    """

    def __init__(self, model: Counted, shares: ByPair, tolerance: float = 1e-11) -> None:
        self.model = model
        self.shares = shares
        self.tolerance = tolerance
        self.known = np.append(model.state_rows > 0, False)

    @functools.cached_property
    def _mixed(self) -> "csr_array":
        """Each state's moves, `[S + 1, S + 1]`, whose last column holds the endings. An entry may come in parts."""
        from scipy.sparse import csr_array

        cells = self.model.cells
        chance = np.repeat(self.shares, np.diff(cells.edges))
        chance *= self.model.moves.data
        edges = cells.edges[np.append(cells.state_edges, np.int64(len(self.shares)))]
        shape = (len(self.known),) * 2
        if 2 * np.count_nonzero(self.shares) > len(self.shares):
            return csr_array((chance, cells.target, edges), shape)
        mixed = csr_array((chance, cells.target.copy(), edges), shape)
        mixed.eliminate_zeros()
        return mixed

    @functools.cached_property
    def _ending(self) -> Float[np.ndarray, " S+1"]:
        return self._mixed @ (np.arange(len(self.known)) == len(self.known) - 1)

    def _linked(self, gamma: float) -> "csr_array":
        moves = self._mixed.copy()
        moves.data *= gamma * (moves.indices < len(self.known) - 1)
        return moves + _links(self.model)

    @functools.cached_property
    def traps(self) -> Int[np.ndarray, " S+1"]:
        """For each state, the number of the loop with no way out that it lies on; -1 if there is none."""
        from scipy.sparse.csgraph import connected_components

        graph = self._linked(1)
        count, part = connected_components(graph, connection="strong")
        source = part[rows_of(graph)]
        is_open = np.zeros(count, bool)
        is_open[source[source != part[graph.indices]]] = True
        is_open[part[self._ending > 0]] = True
        return np.where(is_open[part], -1, part)

    @functools.cached_property
    def stopped(self) -> Bool[np.ndarray, " S+1"]:
        return self.traps >= 0 if self.model.gamma == 1 else np.zeros(len(self.known), bool)

    @functools.cached_property
    def _discounted(self) -> "csr_array":
        moves = self._linked(self.model.gamma)
        if self.stopped.any():
            moves.data[self.stopped[rows_of(moves)]] = 0
        return moves

    @functools.cached_property
    def _exact_solver(self) -> Solver:
        gamma = self.model.gamma
        leak = np.where(self.stopped, 1, self.known * (1 - gamma + gamma * self._ending))
        return factor(self._discounted.copy(), leak)

    def _onward(self, x: np.ndarray) -> np.ndarray:
        """`_discounted @ x`. Building that matrix would take as long as a solve."""
        onward = self._mixed @ np.append(self.model.gamma * x[:-1], 0)
        onward[self.model.unknown] = x[-1]
        onward[-1] = (self.model.rarity * x[:-1]).sum()
        onward[self.stopped] = 0
        return onward

    def _inward(self, x: np.ndarray) -> np.ndarray:
        """Likewise, `x @ _discounted`."""
        x = x * ~self.stopped
        inward = self.model.gamma * (x @ self._mixed)
        inward[:-1] += x[-1] * self.model.rarity
        inward[-1] = x[self.model.unknown].sum()
        return inward

    def _solve(self, side: np.ndarray, transposed: bool, guess: np.ndarray | None = None) -> np.ndarray:
        if len(side) <= _MOST_DENSE:
            moves = self._discounted.toarray()
            return np.linalg.solve(np.eye(len(side)) - (moves.T if transposed else moves), side)
        x = iterated(self._inward if transposed else self._onward, side, guess, self.tolerance)
        return self._exact_solver(side, transposed) if x is None else x

    def values(self, reward: ByPair, guess: ByState | None = None) -> ByState:
        side = np.append(self.model.cells.by_state(self.shares * reward), 0) * ~self.stopped
        return self._solve(side, False, None if guess is None else np.append(guess, guess.mean()))[:-1]

    def occupancy(self, start: ByState) -> ByState:
        """The discounted number of visits to each state."""
        return np.maximum(self._solve(np.append(start, 0), True)[:-1], 0)


def iterated(
    step: Callable[[np.ndarray], np.ndarray], side: np.ndarray, guess: np.ndarray | None, tolerance: float
) -> np.ndarray | None:
    """Solves x = side + step(x) by Krylov steps; None if they do not get there."""
    from scipy.sparse.linalg import LinearOperator, bicgstab

    system = LinearOperator((len(side),) * 2, lambda x: x - step(x), dtype=np.float64)
    with np.errstate(all="ignore"):
        x, _ = bicgstab(system, side, guess, rtol=tolerance, maxiter=_KRYLOV_STEPS)
        return x if np.linalg.norm(system @ x - side) <= 100 * tolerance * np.linalg.norm(side) else None


def _links(model: Counted) -> "csr_array":
    """The moves to and from the hub, which take no time."""
    from scipy.sparse import csr_array

    S = len(model.rarity)
    known = np.flatnonzero(model.state_rows)
    chance = np.append(np.ones(len(model.unknown)), model.rarity[known])
    columns = np.concatenate([np.full(len(model.unknown), S), known]).astype(np.int32)
    edges = np.concatenate([[0], np.cumsum(model.state_rows == 0), [S]]).astype(np.int32)
    return csr_array((chance, columns, edges), shape=(S + 1, S + 1))
