"""The factorisation behind `Linear`, and what it tells about the iteration. Plain NumPy and SciPy."""

import dataclasses

import numpy as np

from jfqi._base import EPS, Array, InputError
from jfqi._fqi.regression import Rows
from jfqi.regressors._features import MAX_ENTRIES, require_size

_BLOCK = 2**21
# Up to this many weights, all eigenvalues of a step are found; above, only the largest.
_ALL_EIGENVALUES = 512


@dataclasses.dataclass(frozen=True, eq=False)
class Factors:
    """w_a = inverse_a · gather · (the targets, with 0 on other actions' rows) + the least target × free_a.

    Attributes:
        gather: `[d, n]`. For dense features it holds each action's left singular vectors; for sparse, Φᵀ.
        inverse: `[A, d, d]`.
        free: The part of the constant function's weights that each action's rows leave open, `[d, A]`.
        onward: φ at the next states, `[n, d]`.
    """

    gather: Array
    inverse: Array
    free: Array
    onward: Array
    action: Array
    rows: Rows

    @classmethod
    def of(cls, design: Array, onward: Array, action: Array, rows: Rows, ridge: Array) -> "Factors":
        (count, width), actions, dense = design.shape, rows.num_actions, isinstance(design, np.ndarray)
        require_size(count if dense else 1, width)
        if actions * width**2 > MAX_ENTRIES:
            raise InputError(
                f"{actions:,} actions × {width:,}² features is over the limit of {MAX_ENTRIES:,}; use fewer features."
            )
        inverse, free, constant = np.zeros((actions, width, width)), np.zeros((width, actions)), None
        gather = np.zeros((width, count)) if dense else design.T
        for taken in np.unique(action):
            own = np.flatnonzero(action == taken)
            features = design[own]
            if dense:
                left, right = _pseudo_inverse(features, ridge)
                gather[: len(left), own], inverse[taken, :, : len(left)] = left, right
                rank = len(left)
            else:
                inverse[taken], rank = _symmetric_inverse((features.T @ features).toarray() + ridge * np.eye(width))
            if rank < width or ridge > 0:
                constant = _constant_weights(design, onward) if constant is None else constant
                free[:, taken] = constant - inverse[taken] @ (gather[:, own] @ (features @ constant))
        return cls(gather, inverse, free, onward, action, rows)

    @property
    def gain_cost(self) -> int:
        return self.onward.shape[0] ** 2 * self.onward.shape[1]

    def gain(self) -> Array:
        """The most absolute weight that any value at a next state puts on the targets that can change."""
        gain = 0.0
        for taken in np.unique(self.action):
            own = np.flatnonzero((self.action == taken) & ~self.rows.done)
            onto_targets = self.inverse[taken] @ self.gather[:, own]
            at = np.flatnonzero(self.rows.open[:, taken])
            for block in np.array_split(at, len(at) * len(own) // _BLOCK + 1):
                onward = self.onward[block]
                sums = abs(onward @ onto_targets).sum(1) + abs(onward @ self.free[:, taken])
                gain = max(gain, sums.max(initial=0))
        return np.float64(gain)

    def radius(self, shares: Array, targets: Array) -> float:
        """The spectral radius of an undiscounted step, while the next actions and the least target stay put."""
        from scipy.sparse.linalg import LinearOperator, eigs

        own, lowest, size = self.action[:, None] == np.arange(len(self.inverse)), targets.argmin(), self.free.size

        def step(weights: Array) -> Array:
            moved = (self.onward @ weights.reshape(self.free.shape) * shares).sum(1)
            gathered = self.gather @ (own * moved[:, None])
            return (np.einsum("ade,ea->da", self.inverse, gathered) + moved[lowest] * self.free).ravel()

        if size <= _ALL_EIGENVALUES:
            return abs(np.linalg.eigvals(np.stack([step(unit) for unit in np.eye(size)]))).max()
        first = np.random.default_rng(0).normal(size=size)
        operator = LinearOperator((size, size), step, dtype=np.float64)
        return abs(eigs(operator, 1, v0=first, tol=EPS**0.5, return_eigenvectors=False)).max()


def _pseudo_inverse(features: Array, ridge: Array) -> tuple[Array, Array]:
    """Factors `[rank, n]` and `[d, rank]`. The normal equations would square the condition number."""
    # The rank must not depend on the features' units. A ridge does, by its definition.
    size = np.ones(features.shape[1]) if ridge else abs(features).max(0)
    size[size == 0] = 1
    left, singular, right = np.linalg.svd(features / size, full_matrices=False)
    kept = singular > singular[0] * max(features.shape) * EPS
    return left[:, kept].T, right[kept].T * (singular[kept] / (singular[kept] ** 2 + ridge)) / size[:, None]


def _symmetric_inverse(gram: Array) -> tuple[Array, int]:
    values, vectors = np.linalg.eigh(gram)
    kept = values > values[-1] * len(gram) * EPS
    return vectors[:, kept] / values[kept] @ vectors[:, kept].T, int(kept.sum())


def _constant_weights(design: Array, onward: Array) -> Array:
    """The weights that come nearest to the function 1, on the states and the next states."""
    if not isinstance(design, np.ndarray):
        # Each tiling has one active tile.
        return np.full(design.shape[1], design.shape[0] / design.nnz)
    both = np.concatenate([design, onward])
    size = abs(both).max(0)
    size[size == 0] = 1
    return np.linalg.lstsq(both / size, np.ones(len(both)))[0] / size
