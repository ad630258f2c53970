"""m_t(s), the largest chance that any policy has of being in state s at time t, for every t.

With (U w)(x) = max_a Σ_z P(z | x, a) w(z) and W₀ the indicator of s, m_t(s) = d₀ · Uᵗ W₀. Sweeps give it up to a
horizon H, and `Exits` bounds all later times. Every sum has terms of one sign, so its rounding is relative and known.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any, Self

import numpy as np

from jfqi._base import EPS, Bool, Float, Int
from jfqi._model.graphs import reachable_states, rows_of, transition_matrix
from jfqi._model.mdp import MDP
from jfqi._theory.series import Series

# Sweeps hold a few matrices of states × states.
MAX_SWEPT_STATES = 4096
# The chance of going on is followed until this little is left of it, or this many entries of P have been read.
_FADED = 1e-6
_SURVIVAL_WORK = 2**28


def _densify(matrix: Any) -> Any:
    """The faster form of a SciPy matrix for multiplying many vectors at once."""
    cells = matrix.shape[0] * matrix.shape[1]
    return matrix.toarray() if cells <= max(2**12, min(32 * matrix.nnz, 2**25)) else matrix


@dataclasses.dataclass(frozen=True)
class Steering:
    """U on n states, as the K distinct rows of P. States with more distinct rows come first.

    Attributes:
        rows: A SciPy matrix, in layers: layer j holds the j-th row of every state that has one.
        owner: The state of each row.
        ending: The mass that each row lacks.
        rounding: A bound on the relative error of one application of U.
    """

    rows: Any
    owner: Int[np.ndarray, " K"]
    ending: Float[np.ndarray, " K"]
    rounding: float

    @classmethod
    def of(cls, mdp: MDP) -> tuple[Self, Int[np.ndarray, " n"]]:
        """U on the reachable states, and their ids in the model."""
        P = transition_matrix(mdp)
        ending = np.ravel(mdp.outcomes.expectation(mdp.outcomes.done)) + P @ mdp.terminal + (np.diff(P.indptr) == 0)

        def distinct_rows(state: int) -> list[int]:
            first = state * mdp.num_actions
            spans = {row: slice(*P.indptr[row : row + 2]) for row in range(first, first + mdp.num_actions)}
            rows = {(P.indices[at].tobytes(), P.data[at].tobytes(), ending[row]): row for row, at in spans.items()}
            # An empty row, of a barred action or one that always ends, never beats another.
            return [row for content, row in rows.items() if content[0]] or [first]

        choices = sorted(map(distinct_rows, reachable_states(mdp).tolist()), key=len, reverse=True)
        entries = sorted((layer, owner, row) for owner, own in enumerate(choices) for layer, row in enumerate(own))
        _, owner, picked = np.array(entries, np.intp).reshape(-1, 3).T
        states = picked[: len(choices)] // mdp.num_actions
        rounding = EPS * (np.bincount(mdp.outcomes.pair).max() + 4)
        rows = P[picked][:, states]
        total = rows.sum(1) + ending[picked]
        rows.data /= total[rows_of(rows)]
        return cls(rows, owner, ending[picked] / total, rounding), states

    @functools.cached_property
    def layers(self) -> list[Any]:
        edges = np.append(np.flatnonzero(self.owner == 0), len(self.owner))
        return [_densify(self.rows[start:stop]) for start, stop in itertools.pairwise(edges)]

    @property
    def work(self) -> float:
        """The cost of applying U to all targets, in passes over one number."""
        rows, size = self.rows.shape
        return size * (min(self.rows.nnz, rows * size / 32) + 2 * rows + 4 * size) + 20_000 * np.sum(self.owner == 0)

    def apply(self, w: Float[np.ndarray, "n M"]) -> Float[np.ndarray, "n M"]:
        best = self.layers[0] @ w
        for layer in self.layers[1:]:
            np.maximum(best[: layer.shape[0]], layer @ w, out=best[: layer.shape[0]])
        return best

    def survival(self, start: Float[np.ndarray, " n"], gamma: float) -> Series:
        """Bounds on σ_t = d₀ · Uᵗ 1, the largest chance that an episode is still going at time t.

        With w = Uᵀ 1 and h = Σ_{t<T} Uᵗ 1, U h ≤ h − 1 + w. So once w < 1, U shrinks h by a known factor, and w is
        at most a multiple of h. That gives a geometric tail, also on a periodic chain.
        """
        if not len(start):
            return Series(start, 0.0, 0.0)
        w = np.ones(len(start))
        h = np.zeros(len(start))
        chances = []
        for time in range(1, 2 + _SURVIVAL_WORK // (self.rows.nnz + 4096)):
            chances.append(start @ w)
            h += w
            before = w
            w = self.apply(w)
            if gamma**time * w.max() <= _FADED or (before - w).max() <= _FADED**2:
                break
        raised = np.exp(time * (self.rounding + EPS) + EPS * (len(start) + 8))
        head = raised * np.array(chances)
        ratio = 1 + EPS - ((1 - raised * w) / (raised * h)).min()
        if ratio >= 1:
            return Series(head, raised * (start @ w), 1.0)
        return Series(head, raised**3 * (w / h).max() * (start @ h), ratio)

    def with_phases(self, period: int) -> Steering:
        """The same moves on the pairs (state, steps left mod `period`)."""
        from scipy.sparse import kron

        rows = kron(self.rows, np.roll(np.eye(period), -1, 1), "csr")
        rows.eliminate_zeros()
        owner = np.add.outer(self.owner * period, np.arange(period)).ravel()
        return Steering(rows, owner, np.repeat(self.ending, period), self.rounding)

    def end_components(self) -> tuple[Int[np.ndarray, " n"], Bool[np.ndarray, " K"], int]:
        """Each state's group, the rows that keep to their group for ever, and a period of all such cycling."""
        from scipy.sparse import csgraph, csr_array

        row, target = self.rows.nonzero()
        source = self.owner[row]
        stays = self.ending == 0
        while True:
            kept = stays[row]
            graph = csr_array((np.ones(kept.sum()), (source[kept], target[kept])), shape=self.rows.shape[1:] * 2)
            group = csgraph.connected_components(graph, connection="strong")[1]
            leaving = kept & (group[source] != group[target])
            if not leaving.any():
                break
            stays[row[leaving]] = False
        roots = np.unique(group, return_index=True)[1]
        depth = csgraph.dijkstra(graph, indices=roots, unweighted=True, min_only=True).astype(int)
        periods = np.zeros(len(roots), int)
        np.gcd.at(periods, group[source[kept]], depth[source[kept]] + 1 - depth[target[kept]])
        return group, stays, math.lcm(*periods[periods > 0].tolist())


@dataclasses.dataclass(frozen=True)
class Exits:
    """U between groups of (state, phase), where a group is an end component or a single state.

    A w that is constant on groups has U w ≤ w if no row exceeds it on average given that the row leaves its group.
    Then W_H ≤ w gives W_t ≤ w for all later t. Conditioning takes no difference, so the slowest leak counts in full.
    """

    steering: Steering
    period: int
    group: Int[np.ndarray, " n"]
    can_stay: Bool[np.ndarray, " n"]

    @classmethod
    def of(cls, steering: Steering) -> Self:
        period = steering.end_components()[2]
        if period * max(steering.rows.shape[1], 256) ** 2 > MAX_SWEPT_STATES**2:
            period = 1
        phased = steering.with_phases(period)
        group, stays, _ = phased.end_components()
        rows = phased.rows
        rows.data *= group[phased.owner[rows_of(rows)]] != group[rows.indices]
        rows.data /= np.where(stays, 1, rows.sum(1) + phased.ending)[rows_of(rows)]
        return cls(phased, period, group, np.isin(group, group[phased.owner[stays]]))

    def bracket(self, last: Float[np.ndarray, "n M"], sweeps: int) -> Float[np.ndarray, "2 n period M"]:
        """Bounds on Uᵗ `last` in each phase of t, for all t. Every sweep leaves bounds, and narrows them."""
        first_phase = (np.arange(len(self.group)) % self.period == 0)[:, None]
        phased = np.repeat(last, self.period, 0)
        top = self._pool(np.maximum, phased * first_phase)
        bottom = self._pool(np.minimum, np.where(first_phase, phased, np.inf))
        upper = np.broadcast_to(last.max(0), top.shape)
        lower = np.where(self.can_stay[:, None], bottom, 0)
        for _ in range(sweeps):
            gap = upper - lower
            best_exit = self._pool(np.maximum, self.steering.apply(upper))
            upper = np.clip(best_exit * (1 + self.steering.rounding), top, upper)
            if lower.any():
                lower = np.clip(self.steering.apply(lower), lower, bottom)
            if (upper - lower >= gap - 1e-9 * upper).all():
                break
        return np.reshape([lower, upper], (2, len(last), self.period, -1))

    def _pool(self, extreme: np.ufunc, w: Float[np.ndarray, "n M"]) -> Float[np.ndarray, "n M"]:
        """Gives each state the extreme of its group."""
        for group in np.flatnonzero(np.bincount(self.group) > 1):
            w[self.group == group] = extreme.reduce(w[self.group == group])
        return w
