"""Least squares on fixed features, factorised once."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jfqi._base import EPS, Array, ArrayLike, Float, InputError, Int, checks, record
from jfqi._base.operators import Dense, Operator
from jfqi._base.packing import Entries, Use, pack
from jfqi._base.precision import in_float64, namespace
from jfqi._fqi.custom import Regressor
from jfqi._fqi.fitter import Learner
from jfqi._fqi.regression import Chain, Function, RegressionFitter, RowBackup, Solver, as_rows
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.policy import Policy
from jfqi.regressors._features import Features, Radial, TileCode, Tiles, feature_map, product, require_size
from jfqi.regressors._network import possible_returns
from jfqi.regressors._scaling import Scaled

# A NumPy array or a SciPy sparse one; in the loop, an `Operator`.
type Matrix = Any

# An untried action loses a tie by this share of the least target, and by the rounding of the largest.
_MARGIN = EPS**0.5
_ROUNDING = 2**10 * EPS
_BLOCK = 2**21
# Up to this many weights, all eigenvalues of a step are found; above, only the largest.
_ALL_EIGENVALUES = 512


@dataclasses.dataclass(frozen=True, eq=False)
class Linear(Learner):
    """q(s, a) = φ(s) · w_a, or φ(s, a) · w, by least squares. It may diverge; `contraction` can rule that out.

    The features may be dependent. Weights that an action's rows leave free are set so that its value falls
    to the least target where it has no data, rather than to 0.

    Args:
        features: φ: `Tiles()`, `Radial()`, a function from states to `[m, d]` or `[m, A, d]`, or for ids a table
            `[S, d]` or `[S, A, d]`. By default a constant and the standardised states; for ids, an indicator of each.
        ridge: Adds ridge × |w_a − w_free|² to each action's sum of squares, where w_free gives that least
            target everywhere, as nearly as φ can. By default 0; but 1 for `Tiles` and `Radial`, whose rarely visited
            features make plain least squares diverge. With those two and a ridge, next values are also clipped to the
            returns that the log's rewards allow.

    >>> import jfqi
    >>> log, features = jfqi.problems.two_state_divergence()
    >>> [jfqi.fqi(Linear(features), log, gamma, 1000, init=features).status for gamma in (0.8, 0.84)]
    ['converged', 'diverged']
    """

    features: Features = None
    ridge: float | None = None

    def bind(self, data: Dataset | Counts, gamma: ArrayLike, policy: Policy | None = None) -> RegressionFitter:
        is_supplied = isinstance(self.features, Tiles | Radial)
        ridge = float(is_supplied) if self.ridge is None else checks.as_scalar("ridge", self.ridge, 0)
        number = None
        if isinstance(data, Counts):
            checks.require_concrete("Linear is set up outside JAX", data)
            data, number = data.distinct_rows()
        data = as_rows(data)
        backup = RowBackup.of(data, policy, generalises=self.features is not None)
        phi = feature_map(self.features, data, len(backup.tried))
        both = (data.state, backup.next_state)
        if isinstance(phi, TileCode):
            design, onward = map(phi.sparse, both)
            phi = Partial(TileCode.active, phi)
        else:
            design, onward = map(phi, both)
        if self.features is None and data.has_features:
            scaled = Chain((Scaled.to(design, onward), Partial(_with_constant)))
            design, onward = map(scaled, (design, onward))
            phi = Chain((phi, scaled))
        solver = _LeastSquares.of(design, onward, data.action, backup.num_actions, ridge, number)
        fitter = RegressionFitter.of(solver, backup, gamma, Chain((phi,)))
        if is_supplied and ridge > 0:
            return dataclasses.replace(fitter, limits=possible_returns(backup, fitter.gamma))
        return fitter


@in_float64
def contraction(regressor: Learner | Regressor, data: Dataset | Counts, gamma: ArrayLike) -> float:
    """A factor c with sup |step(f) − step(g)| ≤ c sup |f − g| over the log's next states, for all f and g.

    Below 1, FQI converges from every start, with or without `policy`. At 1 or above it may or may not.
    The table and the averagers have c = γ. For `Linear`, c is γ times the largest sum of absolute weights that a
    fitted value puts on the targets, which takes n² d operations. Where no factor is known it is inf.

    >>> import jfqi
    >>> log, features = jfqi.problems.two_state_divergence()
    >>> round(contraction(Linear(features), log, 0.9), 9), contraction(jfqi.regressors.KNN(1), log, 0.9)
    (1.08, 0.9)
    """
    return regressor.bind(data, gamma).contraction() if isinstance(regressor, Learner) else np.inf


def _with_constant(points: Array) -> Array:
    return namespace(points).pad(points, ((0, 0), (0, 1)), constant_values=1)


def _values(weights: Float[Array, "d groups"], actions: Int[Array, " A"], points: Array) -> Float[Array, "m A"]:
    """`points` are features of states or of pairs, or the numbers of the tiles that are active."""
    if points.dtype.kind == "i":
        return namespace(points, weights).asarray(weights)[points].sum(1)
    return product(points, weights).reshape(len(points), -1)[:, : len(actions)]


@record
class _LeastSquares(Solver[Array]):
    """w_g = inverse_g · gather · (the targets, with 0 on other groups' rows) + the least target × free_g.

    A group is the rows that share weights: those of one action, or with features of pairs all of them.

    Attributes:
        gather: `[d, n]`. For dense features it holds each group's left singular vectors; for sparse, Φᵀ.
        onward: φ at the next states, `[n, d]` or `[n·A, d]`.
        free: The part of the constant function's weights that each group's rows leave open.
    """

    gather: Matrix
    onward: Matrix
    inverse: Float[Array, "groups d d"]
    free: Float[Array, "d groups"]
    group: Int[Array, " n"]
    actions: Int[Array, " A"]

    is_traceable = True

    @classmethod
    def of(
        cls,
        design: Matrix,
        onward: Matrix,
        action: Int[Array, " n"],
        num_actions: int,
        ridge: float,
        number: Float[Array, " n"] | None,
    ) -> Self:
        """`design` and `onward` are φ at the states and the next states. A row of ids may count `number` times."""
        width = design.shape[-1]
        group = action
        groups = num_actions
        if design.ndim == 3:
            if design.shape[1] < num_actions:
                raise InputError(f"The features cover {design.shape[1]} actions, but the log has {num_actions}.")
            design = design[np.arange(len(action)), action]
            onward = onward[:, :num_actions].reshape(-1, width)
            group = 0 * action
            groups = 1
        is_dense = isinstance(design, np.ndarray)
        require_size(max(groups * width, onward.shape[0] * is_dense), width)
        inverse = np.zeros((groups, width, width))
        gather = np.zeros((width, len(group))) if is_dense else design.T
        free = np.zeros((width, groups))
        number = np.ones(len(group)) if number is None else number
        constant = None
        for index in np.flatnonzero(np.bincount(group)):
            own = np.flatnonzero(group == index)
            features = design[own]
            if is_dense:
                root = np.sqrt(number[own])
                left, right = _pseudo_inverse(root[:, None] * features, ridge)
                rank = len(left)
                gather[:rank, own] = left * root
                inverse[index, :, :rank] = right
            else:
                inverse[index], rank = _symmetric_inverse((features.T @ features).toarray() + ridge * np.eye(width))
            if rank < width or ridge > 0:
                constant = _constant_weights(design, onward) if constant is None else constant
                free[:, index] = constant - inverse[index] @ (gather[:, own] @ (features @ constant))
        return cls(gather, onward, inverse, free, group, np.arange(num_actions))

    def first(self) -> Array:
        return np.zeros(self.free.shape)

    def fit(self, model: Array, targets: Array) -> tuple[Array, Array]:
        own = self.group[:, None] == jnp.arange(len(self.inverse))[None]
        gathered = self.gather.times(jnp.where(own, targets[:, None], 0))
        least = jnp.where(self.group >= 0, targets, jnp.inf).min()
        weights = (self.inverse * gathered.T[:, None]).sum(2).T + least * self.free
        margin = _MARGIN * abs(least) + _ROUNDING * jnp.abs(targets).max()
        values = self.onward.times(weights).reshape(len(targets), -1)
        return weights - jnp.where(margin > 0, margin, _MARGIN) * self.free, values

    def function(self, model: Array) -> Function:
        return Partial(_values, model, self.actions)

    def for_loop(self, backup: RowBackup) -> Self:
        gather = _padded(self.gather, (len(self.free), backup.padded_size))
        onward = _padded(self.onward, (backup.padded_size * backup.num_actions // len(self.inverse), len(self.free)))
        return dataclasses.replace(self, gather=gather, onward=onward, group=backup.pad(self.group, -1))

    def gain_cost(self) -> int:
        return self.onward.shape[0] * len(self.group) * len(self.free)

    def gain(self, backup: RowBackup) -> float:
        """The most absolute weight that any value at a next state puts on the targets that can change."""
        playable = backup.playable.reshape(-1, len(self.inverse))
        gain = 0.0
        for index in np.flatnonzero(np.bincount(self.group)):
            own = np.flatnonzero((self.group == index) & ~backup.done)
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


def _padded(matrix: Matrix, shape: tuple[int, int]) -> Operator:
    if isinstance(matrix, np.ndarray):
        return Dense(np.pad(matrix, ((0, shape[0] - matrix.shape[0]), (0, shape[1] - matrix.shape[1]))))
    entries = matrix.tocoo()
    return pack(Entries(entries.row, entries.col, entries.data, shape), Use.VECTORS)
