"""Least squares on fixed features, factorised once."""

import dataclasses
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jfqi._base import EPS, Array, InputError, checks, record
from jfqi._base.operators import Dense, Operator
from jfqi._base.packing import Entries, Use, pack
from jfqi._base.precision import namespace
from jfqi._fqi.fitter import Learner
from jfqi._fqi.regression import RegressionFitter
from jfqi._model.data import Dataset
from jfqi.regressors._features import Encoder, TileCode, prepare, product
from jfqi.regressors._least_squares import Factors

# `fqi` works out the contraction factor unasked only while that takes no more multiplications than this.
_CHEAP = 2**28
# Untried actions lose ties by this share of the targets' magnitude.
_MARGIN = EPS**0.5


@dataclasses.dataclass(frozen=True, eq=False)
class Linear(Learner):
    """q(s, a) = φ(s) · w_a, by least squares. It may diverge; `contraction` can rule that out beforehand.

    The features may be dependent. Weights that an action's rows leave free are set so that its value falls
    to the least target where it has no data, rather than to 0.

    Args:
        features: φ: `Tiles()`, `Radial()`, a function from states to `[m, d]`, or for ids a table `[S, d]`.
            By default a constant and the standardised states; for ids, an indicator of each.
        ridge: Adds ridge × |w_a − w_free|² to each action's sum of squares, where w_free gives that least
            target everywhere, as nearly as φ can.

    >>> import jfqi
    >>> log, features = jfqi.problems.two_state_divergence()
    >>> [jfqi.fqi(Linear(features), log, gamma, 1000, init=features).status for gamma in (0.8, 0.84)]
    ['converged', 'diverged']
    """

    features: Any = None
    ridge: float = 0.0

    def bind(self, data: Dataset, gamma: Array, policy: Any = None) -> RegressionFitter:
        gamma, ridge = checks.as_gamma(gamma), checks.as_numbers("ridge", self.ridge, np.float64)
        if ridge.ndim or not 0 <= ridge < np.inf:
            raise InputError(f"ridge must be one number, 0 or more; got {self.ridge!r}.")
        rows, encoder = prepare(self.features, data, policy, scale=self.features is None)
        basis = _Basis(encoder)
        factors = Factors.of(basis.design(data.state), basis.design(rows.next_state), data.action, rows, ridge)
        gain = factors.gain() if factors.gain_cost <= _CHEAP else np.float64(np.inf)
        gather, onward = _as_matrix(factors.gather), _as_matrix(factors.onward)
        solver = _LinearSolver(gather, onward, factors.inverse, factors.free, data.action, gain)
        return RegressionFitter(solver, rows, gamma, partial(_LinearQ, basis=basis), factors)


@record
class _Basis:
    encoder: Encoder

    def design(self, states: Array) -> Array:
        """φ(states): an array, or for tiles a SciPy sparse one."""
        tiles = self.encoder.features
        if not isinstance(tiles, TileCode):
            return self.dense(states)
        from scipy.sparse import csr_array

        active = tiles.active(states)
        starts = np.arange(len(active) + 1) * active.shape[1]
        return csr_array((np.ones(active.size), active.ravel(), starts), shape=(len(active), tiles.width))

    def dense(self, states: Array) -> Array:
        points = self.encoder(states)
        if self.encoder.scaled is None:
            return points
        return namespace(points).pad(points, ((0, 0), (0, 1)), constant_values=1)


@record
class _LinearQ:
    weights: Array
    basis: _Basis

    def __call__(self, states: Array) -> Array:
        tiles = self.basis.encoder.features
        if isinstance(tiles, TileCode):
            active = tiles.active(states)
            return namespace(active, self.weights).asarray(self.weights)[active].sum(1)
        return product(self.basis.dense(states), self.weights)


@record
class _LinearSolver:
    """`Factors` in the form that jitted code takes. A model is the weights, `[d, A]`."""

    gather: Operator
    onward: Operator
    inverse: Array
    free: Array
    action: Array
    gain: Array

    def first(self) -> Array:
        return np.zeros(self.free.shape)

    def fit(self, model: Array, targets: Array) -> tuple[Array, Array]:
        own = self.action[:, None] == jnp.arange(len(self.inverse))[None]
        gathered = self.gather.times(jnp.where(own, targets[:, None], 0))
        weights = (self.inverse * gathered.T[:, None]).sum(2).T + targets.min() * self.free
        size = jnp.abs(targets).max()
        return weights - _MARGIN * jnp.where(size > 0, size, 1) * self.free, self.onward.times(weights)


def _as_matrix(array: Array) -> Operator:
    if isinstance(array, np.ndarray):
        return Dense(array)
    entries = array.tocoo()
    return pack(Entries(entries.row, entries.col, entries.data, array.shape), Use.VECTORS)
