"""m_t(s), the largest chance that any policy has of being in state s at time t, for every t.

With (U w)(x) = max_a Σ_z P(z | x, a) w(z) and W₀ the indicator of s, m_t(s) = d₀ · Uᵗ W₀. Sweeps give it up to a
horizon H. Since U is monotone, any w ≥ W_H with Uᵖ w ≤ w then bounds all later times. This runs on the host.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from jfqi._base import EPS, Array
from jfqi._model.mdp import MDP

# Sweeps hold a few matrices of states × states.
MAX_SWEPT_STATES = 4096
_PERIODS = (1, 2, 3, 4)


def transition_matrix(mdp: MDP) -> Any:
    """P as a SciPy `[S·A, S]` matrix, without the mass that ends and without stored zeros."""
    from scipy import sparse

    outcomes, (S, A) = mdp.outcomes, mdp.shape
    kept = (np.asarray(outcomes.probability) > 0) & ~np.asarray(outcomes.done)
    weight, pair, state = (np.asarray(x)[kept] for x in (outcomes.probability, outcomes.pair, outcomes.next_state))
    return sparse.csr_array((weight.astype(np.float64), (pair, state)), shape=(S * A, S))


def densify(matrix: Any) -> Any:
    """The faster form for multiplying many vectors at once."""
    cells = matrix.shape[0] * matrix.shape[1]
    return matrix.toarray() if cells <= max(2**12, min(32 * matrix.nnz, 2**25)) else matrix


def reachable_states(mdp: MDP, P: Any) -> Array:
    """The ids of the non-terminal states that some policy visits."""
    from scipy import sparse
    from scipy.sparse import csgraph

    S, first = mdp.num_states, np.flatnonzero(mdp.start)
    # A state's rows are adjacent, so they merge into one. The extra state S leads to every start.
    targets, edges = np.concatenate([P.indices, first]), np.append(P.indptr[:: mdp.num_actions], [P.nnz + len(first)])
    graph = sparse.csr_array((np.ones(len(targets)), targets, edges), shape=(S + 1, S + 1))
    found = np.sort(csgraph.breadth_first_order(graph, S, return_predecessors=False))[:-1]
    return found[~np.asarray(mdp.terminal)[found]]


@dataclasses.dataclass(frozen=True)
class Steering:
    """U on the reachable states, with each state's distinct actions only.

    Attributes:
        states: Their ids in the model. Those with more distinct actions come first.
        start: d₀ on them.
        layers: Layer j holds the j-th distinct row of P of every state that has one.
    """

    states: Array
    start: Array
    layers: list[Any]

    @classmethod
    def of(cls, mdp: MDP) -> "Steering":
        P, A = transition_matrix(mdp), mdp.num_actions
        states = reachable_states(mdp, P)

        def distinct_rows(state: int) -> list[int]:
            spans = {row: slice(P.indptr[row], P.indptr[row + 1]) for row in range(state * A, state * A + A)}
            rows = {(P.indices[at].tobytes(), P.data[at].tobytes()): row for row, at in spans.items()}
            # An empty row, of a barred action or one that always ends, never beats another.
            return [row for content, row in rows.items() if content[0]] or [state * A]

        rows = sorted(map(distinct_rows, states.tolist()), key=len, reverse=True) or [[0]]
        states = np.array([own[0] // A for own in rows])[: len(states)]
        picks = ([own[j] for own in rows[: len(states)] if j < len(own)] for j in range(len(rows[0])))
        return cls(states, np.asarray(mdp.start, np.float64)[states], [P[pick][:, states] for pick in picks])

    @functools.cached_property
    def _fast_layers(self) -> list[Any]:
        return [densify(layer) for layer in self.layers]

    @property
    def rounding(self) -> float:
        """The relative error of one application of U."""
        return EPS * (4 + len(self.states) ** 0.5)

    @property
    def sweep_work(self) -> float:
        """The cost of applying U to all targets, in passes over one number."""
        size = len(self.states)
        products = (min(layer.nnz, layer.shape[0] * size / 32) + 2 * layer.shape[0] for layer in self.layers)
        return size * (sum(products) + 4 * size) + 20_000 * len(self.layers)

    def apply(self, w: Array) -> Array:
        """U w, for `[states]` or `[states, targets]`."""
        best = self._fast_layers[0] @ w
        for layer in self._fast_layers[1:]:
            np.maximum(best[: layer.shape[0]], layer @ w, out=best[: layer.shape[0]])
        return best

    def best_law(self, w: Array) -> Any:
        """The one-step law `[states, states]` of the actions that attain U w."""
        from scipy import sparse

        worth = np.stack([np.pad(layer @ w, (0, len(w) - layer.shape[0]), constant_values=-1) for layer in self.layers])
        offsets = np.cumsum([0] + [layer.shape[0] for layer in self.layers])
        return sparse.vstack(self.layers, format="csr")[offsets[worth.argmax(0)] + np.arange(len(w))]


class Sweep:
    """Advances W_t for all targets, and keeps `floor` ≤ m_t ≤ `tail` for every t beyond those in `chances`."""

    def __init__(self, steering: Steering) -> None:
        self.steering, self.chances, self.slack = steering, [steering.start], 0.0
        self.floor, self.tail = np.zeros_like(steering.start), np.ones_like(steering.start)
        self._W: Array = None

    @property
    def horizon(self) -> int:
        return len(self.chances) - 1

    def first_step_only(self) -> None:
        """For models too large to sweep: W₁ is as sparse as P."""
        size, layers = len(self.tail), [layer.copy() for layer in self.steering.layers]
        for layer in layers:
            layer.resize((size, size))
        W = functools.reduce(lambda best, layer: best.maximum(layer), layers)
        self.chances.append(W.T @ self.steering.start)
        self.tail = W.max(0).toarray().ravel()

    def advance(self, horizon: int) -> None:
        """Sweeps on to `horizon`. If W never rises above, or falls below, an earlier W, then neither will m."""
        W = anchor = np.eye(len(self.tail)) if self._W is None else self._W
        most = least = self.chances[-1]
        rounding = self.steering.rounding
        above, below = anchor * (1 + rounding), anchor - rounding * anchor.max(0)
        while self.horizon < horizon:
            W = self.steering.apply(W)
            tighter = (above >= W).all(0) & (most < self.tail)
            self.tail = np.where(tighter, most, self.tail)
            self.slack = float((W[:, tighter] - anchor[:, tighter]).max(initial=self.slack))
            self.floor = np.where((below <= W).all(0), np.maximum(self.floor, least), self.floor)
            self.chances.append(self.steering.start @ W)
            most, least = np.maximum(most, self.chances[-1]), np.minimum(least, self.chances[-1])
        # Subnormal numbers are slow to multiply, and far below any rounding.
        self._W = np.where(W < 1e-150, 0, W)
        self.tail = np.minimum(self.tail, W.max(0))

    def tighten(self, target: int, enough: float) -> None:
        """Lowers one target's tail by optimal stopping, until it is at most `enough`."""
        for period in _PERIODS:
            tail, slack = stopping_tail(self.steering, self._W[:, target], period)
            if tail < self.tail[target]:
                self.tail[target], self.slack = tail, max(self.slack, slack)
            if tail <= enough:
                return


def stopping_tail(steering: Steering, last: Array, period: int, rounds: int = 32) -> tuple[float, float]:
    """Bounds d₀ · Uᵗ `last` for all t, through the least w ≥ `last` with Uᵖ w ≤ w, found by policy iteration.

    Returns the bound, or inf if w was not found; and z, the rounding by which Uᵖ w may exceed w.
    """
    w, moving, law = last, np.zeros(len(last), bool), np.zeros((len(last),) * 2)
    for _ in range(rounds):
        images = [w]
        for _ in range(period):
            images.append(steering.apply(images[-1]))
        gain = images.pop() - w
        better = gain > period * steering.rounding * w.max()
        if not better.any():
            return max(float(steering.start @ image) for image in images), max(float(gain.max()), 0.0)
        steps = functools.reduce(lambda left, right: left @ right, map(steering.best_law, images[::-1]))
        law[better], moving = steps[better].toarray(), moving | better
        w = last.copy()
        system = np.eye(moving.sum()) - law[np.ix_(moving, moving)]
        try:
            w[moving] = np.linalg.solve(system, law[np.ix_(moving, ~moving)] @ last[~moving])
        except np.linalg.LinAlgError:
            break
        # The test above is what certifies w, so it is enough that w be finite and cover `last`.
        w = np.fmin(np.fmax(w, last), last.max())
    return np.inf, 0.0
