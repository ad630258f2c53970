"""Least squares on fixed features, factorised once."""

import dataclasses
from typing import Self

import chex
import jax.numpy as jnp
import numpy as np

from jfqi._base import EPS, Array, ArrayLike, Float, InputError, Int, checks, record, static
from jfqi._base.operators import Dense, Operator
from jfqi._base.packing import Entries, Use, pack
from jfqi._base.precision import in_float64, namespace
from jfqi._fqi.custom import Regressor
from jfqi._fqi.fitter import Learner
from jfqi._fqi.regression import Function, RegressionFitter, RowBackup, Solver, as_rows
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.policy import Policy
from jfqi.regressors._features import Features, TileCode, feature_map, product
from jfqi.regressors._least_squares import Factors, Matrix
from jfqi.regressors._scaling import Scaled

# An untried action loses a tie by this share of the least target, and by the rounding of the largest.
_MARGIN = EPS**0.5
_ROUNDING = 2**10 * EPS


@dataclasses.dataclass(frozen=True, eq=False)
class Linear(Learner):
    """q(s, a) = φ(s) · w_a, or φ(s, a) · w, by least squares. It may diverge; `contraction` can rule that out.

    The features may be dependent. Weights that an action's rows leave free are set so that its value falls
    to the least target where it has no data, rather than to 0.

    Args:
        features: φ: `Tiles()`, `Radial()`, a function from states to `[m, d]` or `[m, A, d]`, or for ids a table
            `[S, d]` or `[S, A, d]`. By default a constant and the standardised states; for ids, an indicator of each.
        ridge: Adds ridge × |w_a − w_free|² to each action's sum of squares, where w_free gives that least
            target everywhere, as nearly as φ can.

    >>> import jfqi
    >>> log, features = jfqi.problems.two_state_divergence()
    >>> [jfqi.fqi(Linear(features), log, gamma, 1000, init=features).status for gamma in (0.8, 0.84)]
    ['converged', 'diverged']
    """

    features: Features = None
    ridge: float = 0.0

    def bind(self, data: Dataset | Counts, gamma: ArrayLike, policy: Policy | None = None) -> RegressionFitter:
        ridge = checks.as_scalar("ridge", self.ridge, 0)
        data = as_rows(data)
        backup = RowBackup.of(data, policy, generalises=self.features is not None)
        basis = _Basis(feature_map(self.features, data, len(backup.tried)), None, backup.num_actions)
        if self.features is None and data.has_features:
            scaled = Scaled.to(basis.dense(data.state), basis.dense(backup.next_state))
            basis = dataclasses.replace(basis, scaled=scaled)
        factors = Factors.of(basis.design(data.state), basis.design(backup.next_state), data.action, backup, ridge)
        width = len(factors.free)
        gather = _padded(factors.gather, (width, backup.padded_size))
        onward = _padded(factors.onward, (backup.padded_size * backup.num_actions // len(factors.inverse), width))
        group = backup.pad(factors.group, -1)
        solver = _LeastSquares(gather, onward, factors.inverse, factors.free, group, basis, factors)
        return RegressionFitter.of(solver, backup, gamma)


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


@record
class _Basis:
    """φ: the user's features as they are, or the `scaled` states and a constant."""

    features: Function
    scaled: Scaled | None
    num_actions: int = static()

    def dense(self, states: Array) -> Float[Array, "_ d"]:
        """A row for each state, or for each state and action."""
        points = self.features(states)
        if self.scaled is not None:
            return namespace(points).pad(self.scaled(points), ((0, 0), (0, 1)), constant_values=1)
        if points.ndim == 3 and points.shape[1] < self.num_actions:
            raise InputError(f"The features have shape {points.shape}, but the log has {self.num_actions} actions.")
        return points if points.ndim == 2 else points[:, : self.num_actions].reshape(-1, points.shape[2])

    def design(self, states: Array) -> Matrix:
        """The same, but sparse for tiles."""
        if not isinstance(self.features, TileCode):
            return self.dense(states)
        from scipy.sparse import csr_array

        active = self.features.active(states)
        rows, tilings = active.shape
        starts = np.arange(rows + 1) * tilings
        return csr_array((np.ones(active.size), active.ravel(), starts), shape=(rows, tilings * self.features.cells))


@record
class _LinearQ:
    weights: Float[Array, "d groups"]
    basis: _Basis

    def __call__(self, states: Array) -> Float[Array, "m A"]:
        if isinstance(self.basis.features, TileCode):
            active = self.basis.features.active(states)
            return namespace(active, self.weights).asarray(self.weights)[active].sum(1)
        return product(self.basis.dense(states), self.weights).reshape(len(states), -1)


@record
class _LeastSquares(Solver[Array]):
    """`Factors` in the form that compiled code takes. A model is the weights. The padding's group is -1."""

    gather: Operator
    onward: Operator
    inverse: Float[Array, "groups d d"]
    free: Float[Array, "d groups"]
    group: Int[Array, " n"]
    basis: _Basis | None
    factors: Factors | None = static()

    is_traceable = True

    def first(self) -> Array:
        return np.zeros(self.free.shape)

    def fit(self, model: Array, targets: Array) -> tuple[Array, Array]:
        chex.assert_equal_shape([targets, self.group])
        own = self.group[:, None] == jnp.arange(len(self.inverse))[None]
        gathered = self.gather.times(jnp.where(own, targets[:, None], 0))
        least = jnp.where(self.group >= 0, targets, jnp.inf).min()
        weights = (self.inverse * gathered.T[:, None]).sum(2).T + least * self.free
        margin = _MARGIN * abs(least) + _ROUNDING * jnp.abs(targets).max()
        values = self.onward.times(weights).reshape(len(targets), -1)
        return weights - jnp.where(margin > 0, margin, _MARGIN) * self.free, values

    def function(self, model: Array) -> _LinearQ:
        assert self.basis is not None
        return _LinearQ(model, self.basis)

    def for_loop(self) -> Self:
        return dataclasses.replace(self, basis=None, factors=None)

    def gain(self) -> float:
        return np.inf if self.factors is None else self.factors.gain()

    def gain_cost(self) -> int:
        return 0 if self.factors is None else self.factors.onward.shape[0] * len(self.factors.group) * len(self.free)

    def radius(self, slopes: Array, targets: Array) -> float | None:
        return None if self.factors is None else self.factors.radius(slopes, targets)


def _padded(matrix: Matrix, shape: tuple[int, int]) -> Operator:
    if isinstance(matrix, np.ndarray):
        return Dense(np.pad(matrix, ((0, shape[0] - matrix.shape[0]), (0, shape[1] - matrix.shape[1]))))
    entries = matrix.tocoo()
    return pack(Entries(entries.row, entries.col, entries.data, shape), Use.VECTORS)
