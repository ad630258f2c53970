"""Who reaches what in a concrete model. SciPy is slow to import, so each function loads what it needs."""

from typing import TYPE_CHECKING

import numpy as np

from jfqi._base import Bool, Int
from jfqi._base.packing import Entries
from jfqi._model.mdp import MDP

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def as_matrix(entries: Entries) -> "csr_array":
    """With repeated entries added up, and no stored zeros."""
    from scipy.sparse import csr_array

    matrix = csr_array((entries.weight, (entries.row, entries.column)), shape=entries.shape)
    matrix.eliminate_zeros()
    return matrix


def transition_matrix(mdp: MDP) -> "csr_array":
    """P as `[S·A, S]`, without the mass that ends. It is shared: do not change it."""
    return mdp.outcomes.cached("matrix", lambda: as_matrix(mdp.outcomes.entries()))


def rows_of(matrix: "csr_array") -> Int[np.ndarray, " K"]:
    """The row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def state_graph(matrix: "csr_array") -> "csr_array":
    """The moves `[S, S]` that some action allows. A state's rows of `matrix` are adjacent, so they merge."""
    from scipy.sparse import csr_array

    pairs, states = matrix.shape
    return csr_array(
        (matrix.data, matrix.indices, matrix.indptr[:: pairs // states]), shape=(states, states), copy=True
    )


def reached_from(graph: "csr_array", sources: Bool[np.ndarray, " S"]) -> Bool[np.ndarray, " S"]:
    """The sources, and all that a path leads to from one. Pass `graph.T` for all that lead to one."""
    from scipy.sparse.csgraph import dijkstra

    if sources.all() or not sources.any():
        return sources
    return np.isfinite(dijkstra(graph, indices=np.flatnonzero(sources), unweighted=True, min_only=True))


def reachable_states(mdp: MDP) -> Int[np.ndarray, " _"]:
    """The ids of the non-terminal states that some policy visits, in rising order."""
    visited = reached_from(state_graph(transition_matrix(mdp)), np.asarray(mdp.start) > 0)
    return np.flatnonzero(visited & ~np.asarray(mdp.terminal))


def can_recur(mdp: MDP) -> bool:
    """Whether some policy can return to some state."""
    from scipy.sparse.csgraph import connected_components

    graph = state_graph(transition_matrix(mdp))
    # SciPy's search for strong components needs each edge to be listed once.
    graph.sum_duplicates()
    return bool(graph.diagonal().any() or connected_components(graph, connection="strong")[0] < mdp.num_states)
