"""The Markov chain that a policy makes of a counted model."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from jfqi._base import Bool, Int
from jfqi._learn.counted import ByPair, ByState, Counted, ratio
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
        from scipy.sparse import csr_array

        S = model.cells.shape[0]
        self.model = model
        self.shares = shares
        self.tolerance = tolerance
        mixer = csr_array((shares, np.arange(len(shares), dtype=np.int32), model.cells.state_edges), copy=True)
        mixer.eliminate_zeros()
        mixed = mixer @ model.moves
        ends = mixed.indices == S
        self.ending = np.append(mixed @ (np.arange(S + 1) == S), 0)
        mixed.data[ends] = 0
        mixed.resize((S + 1, S + 1))
        self.known = np.append(model.state_rows > 0, False)
        self.moves = mixed
        self.links = _links(model.state_rows)

    @functools.cached_property
    def traps(self) -> Int[np.ndarray, " S+1"]:
        """For each state, the number of the loop with no way out that it lies on; -1 if there is none."""
        from scipy.sparse.csgraph import connected_components

        graph = self.moves + self.links
        count, part = connected_components(graph, connection="strong")
        source = part[rows_of(graph)]
        is_open = np.zeros(count, bool)
        is_open[source[source != part[graph.indices]]] = True
        is_open[part[self.ending > 0]] = True
        return np.where(is_open[part], -1, part)

    @functools.cached_property
    def stopped(self) -> Bool[np.ndarray, " S+1"]:
        return self.traps >= 0 if self.model.gamma == 1 else np.zeros(len(self.known), bool)

    @functools.cached_property
    def _discounted(self) -> csr_array:
        moves = self.model.gamma * self.moves + self.links
        if self.stopped.any():
            moves.data[self.stopped[rows_of(moves)]] = 0
        return moves

    @functools.cached_property
    def _exact_solver(self) -> Solver:
        gamma = self.model.gamma
        leak = np.where(self.stopped, 1, self.known * (1 - gamma + gamma * self.ending))
        return factor(self._discounted.copy(), leak)

    def _solve(self, side: np.ndarray, transposed: bool, guess: np.ndarray | None = None) -> np.ndarray:
        from scipy.sparse.linalg import LinearOperator, bicgstab

        moves = self._discounted.T if transposed else self._discounted
        if len(side) <= _MOST_DENSE:
            return np.linalg.solve(np.eye(len(side)) - moves.toarray(), side)
        system = LinearOperator(moves.shape, lambda x: x - moves @ x, dtype=np.float64)
        with np.errstate(all="ignore"):
            x, _ = bicgstab(system, side, guess, rtol=self.tolerance, maxiter=_KRYLOV_STEPS)
            if np.linalg.norm(system @ x - side) <= 100 * self.tolerance * np.linalg.norm(side):
                return x
        return self._exact_solver(side, transposed)

    def values(self, reward: ByPair, guess: ByState | None = None) -> ByState:
        side = np.append(self.model.cells.by_state(self.shares * reward), 0) * ~self.stopped
        return self._solve(side, False, None if guess is None else np.append(guess, guess.mean()))[:-1]

    def occupancy(self, start: ByState) -> ByState:
        """The discounted number of visits to each state."""
        return np.maximum(self._solve(np.append(start, 0), True)[:-1], 0)


def _links(rows: ByState) -> csr_array:
    """The moves to and from the hub, which take no time."""
    from scipy.sparse import csr_array

    S = len(rows)
    unknown = np.flatnonzero(rows == 0)
    known = np.flatnonzero(rows)
    rarity = ratio(np.ones(S), rows)[known]
    columns = np.concatenate([np.full(len(unknown), S), known]).astype(np.int32)
    edges = np.concatenate([[0], np.cumsum(rows == 0), [S]]).astype(np.int32)
    return csr_array((np.append(np.ones(len(unknown)), rarity / rarity.sum()), columns, edges), shape=(S + 1, S + 1))
