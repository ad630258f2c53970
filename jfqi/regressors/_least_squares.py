"""The factorisation behind `Linear`, and what it tells about the iteration. Plain NumPy and SciPy."""

import dataclasses
from typing import Any, Self, TypeAlias

import numpy as np

from jfqi._base import EPS, Array, Float, Int
from jfqi._fqi.regression import RowBackup
from jfqi.regressors._features import require_size

# A NumPy array, or a SciPy sparse one.
Matrix: TypeAlias = Any

_BLOCK = 2**21
# Up to this many weights, all eigenvalues of a step are found; above, only the largest.
_ALL_EIGENVALUES = 512


@dataclasses.dataclass(frozen=True, eq=False)
class Factors:
    """w_g = inverse_g · gather · (the targets, with 0 on other groups' rows) + the least target × free_g.

    A group is the rows that share weights: those of one action, or with features of (s, a) all of them.

    Attributes:
        gather: `[d, n]`. For dense features it holds each group's left singular vectors; for sparse, Φᵀ.
        free: The part of the constant function's weights that each group's rows leave open.
        onward: φ at the next states, `[n, d]` or `[n·A, d]`.
    """

    gather: Matrix
    inverse: Float[np.ndarray, "groups d d"]
    free: Float[np.ndarray, "d groups"]
    onward: Matrix
    group: Int[Array, " n"]
    backup: RowBackup

    @classmethod
    def of(cls, design: Matrix, onward: Matrix, group: Int[Array, " n"], backup: RowBackup, ridge: float) -> Self:
        """`design` is like `onward`, at the states, and `group` starts as each row's action."""
        groups = backup.num_actions
        if design.shape[0] > len(group):
            design = design[np.arange(len(group)) * groups + group]
            group = np.zeros_like(group)
            groups = 1
        width = design.shape[1]
        is_dense = isinstance(design, np.ndarray)
        require_size(max(groups * width, onward.shape[0] * is_dense), width)
        inverse = np.zeros((groups, width, width))
        gather = np.zeros((width, len(group))) if is_dense else design.T
        free = np.zeros((width, groups))
        constant = None
        for index in np.flatnonzero(np.bincount(group)):
            own = np.flatnonzero(group == index)
            features = design[own]
            if is_dense:
                left, right = _pseudo_inverse(features, ridge)
                rank = len(left)
                gather[:rank, own] = left
                inverse[index, :, :rank] = right
            else:
                inverse[index], rank = _symmetric_inverse((features.T @ features).toarray() + ridge * np.eye(width))
            if rank < width or ridge > 0:
                constant = _constant_weights(design, onward) if constant is None else constant
                free[:, index] = constant - inverse[index] @ (gather[:, own] @ (features @ constant))
        return cls(gather, inverse, free, onward, group, backup)

    def gain(self) -> float:
        """The most absolute weight that any value at a next state puts on the targets that can change."""
        playable = self.backup.playable.reshape(-1, len(self.inverse))
        gain = 0.0
        for index in np.flatnonzero(np.bincount(self.group)):
            own = np.flatnonzero((self.group == index) & ~self.backup.done)
            onto_targets = self.inverse[index] @ self.gather[:, own]
            at = np.flatnonzero(playable[:, index])
            for block in np.array_split(at, len(at) * len(own) // _BLOCK + 1):
                onward = self.onward[block]
                sums = abs(onward @ onto_targets).sum(1) + abs(onward @ self.free[:, index])
                gain = max(gain, sums.max(initial=0))
        return gain

    def radius(self, slopes: Float[Array, "n A"], targets: Float[Array, " n"]) -> float:
        """The spectral radius of an undiscounted step, while the next actions and the least target stay put."""
        from scipy.sparse.linalg import LinearOperator, eigs

        own = self.group[:, None] == np.arange(len(self.inverse))
        lowest = targets.argmin()
        size = self.free.size

        def step(weights: np.ndarray) -> np.ndarray:
            moved = ((self.onward @ weights.reshape(self.free.shape)).reshape(slopes.shape) * slopes).sum(1)
            gathered = self.gather @ (own * moved[:, None])
            return (np.einsum("gde,eg->dg", self.inverse, gathered) + moved[lowest] * self.free).ravel()

        if size <= _ALL_EIGENVALUES:
            return abs(np.linalg.eigvals(np.stack([step(unit) for unit in np.eye(size)]))).max()
        first = np.random.default_rng(0).normal(size=size)
        operator = LinearOperator((size, size), step, dtype=np.float64)
        return abs(eigs(operator, 1, v0=first, tol=EPS**0.5, return_eigenvectors=False)).max()


def _column_sizes(features: np.ndarray) -> Float[np.ndarray, " d"]:
    sizes = abs(features).max(0)
    return np.where(sizes > 0, sizes, 1)


def _pseudo_inverse(features: np.ndarray, ridge: float) -> tuple[np.ndarray, np.ndarray]:
    """Factors `[rank, n]` and `[d, rank]`. The normal equations would square the condition number."""
    # The rank must not depend on the features' units. A ridge does, by its definition.
    sizes = np.ones(features.shape[1]) if ridge else _column_sizes(features)
    left, singular, right = np.linalg.svd(features / sizes, full_matrices=False)
    kept = singular > singular[0] * max(features.shape) * EPS
    return left[:, kept].T, right[kept].T * (singular[kept] / (singular[kept] ** 2 + ridge)) / sizes[:, None]


def _symmetric_inverse(gram: np.ndarray) -> tuple[np.ndarray, int]:
    values, vectors = np.linalg.eigh(gram)
    kept = values > values[-1] * len(gram) * EPS
    return vectors[:, kept] / values[kept] @ vectors[:, kept].T, int(kept.sum())


def _constant_weights(design: Matrix, onward: Matrix) -> Float[np.ndarray, " d"]:
    """The weights that come nearest to the function 1, on the states and the next states."""
    if not isinstance(design, np.ndarray):
        # Each tiling has one active tile.
        return np.full(design.shape[1], design.shape[0] / design.nnz)
    both = np.concatenate([design, onward])
    sizes = _column_sizes(both)
    return np.linalg.lstsq(both / sizes, np.ones(len(both)))[0] / sizes
