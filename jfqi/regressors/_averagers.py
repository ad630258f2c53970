"""Averagers: each value is a fixed weighted mean of targets, so FQI contracts by γ.

The weights are found once, with a k-d tree. An iteration is then one sparse product.
"""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from jfqi._base import Array, InputError, checks, record, static
from jfqi._base.loops import segment_sum, take
from jfqi._base.operators import Sparse
from jfqi._base.precision import is_concrete, namespace
from jfqi._fqi.fitter import Learner
from jfqi._fqi.regression import RegressionFitter, Rows
from jfqi._model.data import Dataset
from jfqi.regressors._density import distinct_rows, nearest, wary_rows
from jfqi.regressors._features import Encoder, as_positive, prepare

MAX_WEIGHTS = 2**27
_BLOCK_WEIGHTS = 2**20
# A Gaussian this many bandwidths beyond the nearest point weighs under 4e-6 of it.
_REACH = 5
_PROBES = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class KNN(Learner):
    """The mean target of the k nearest rows that took the action, in standardised features.

    Rows in one and the same state are all taken or all left, so there may be more than k.

    Args:
        k: The number of neighbours.
        features: A function from states to `[m, d]`, or for ids a table `[S, d]`. By default the states.
        pessimism: Keeps the policy near the log. A row's reward is lowered by this much for each unit of the
            mean distance, in standardised features, from its next state to the 8 nearest logged states.

    >>> import jfqi
    >>> log = jfqi.Dataset([[0.0], [1.0], [4.0]], [0, 0, 0], [1.0, 3.0, 8.0], [[0.0]] * 3, done=[1, 1, 1])
    >>> jfqi.fqi(KNN(2), log, gamma=0.9, iterations=10).predict([[0.2], [5.0]]).tolist()
    [[2.0], [5.5]]
    """

    k: int = 4
    _: dataclasses.KW_ONLY
    features: Any = None
    pessimism: float = 0.0

    def bind(self, data: Dataset, gamma: Array, policy: Any = None) -> RegressionFitter:
        k = checks.as_count("k", self.k)
        rows, encoder = prepare(self.features, data, policy, scale=True)
        rows = wary_rows(rows, encoder(data.state), encoder(rows.next_state), self.pessimism)
        sites = _Sites(encoder(data.state), data.action, rows.num_actions)
        return _bind(_Smoother(sites, k, None), encoder, rows, gamma)


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel(Learner):
    """Ormoneit and Sen's smoother: the mean of the action's targets, weighted by exp(−distance² / 2 h²).

    Args:
        bandwidth: h, in standardised features. By default it follows the density of the log: at each
            state, half the distance to the fourth nearest state in which the action was taken.
        neighbours: Only this many nearest states get a weight. By default 24; with a given bandwidth, enough
            to reach 5 h beyond the nearest, as judged on 1024 of the next states.
        features: As in `KNN`.
        pessimism: As in `KNN`.
    """

    bandwidth: float | None = None
    neighbours: int | None = None
    _: dataclasses.KW_ONLY
    features: Any = None
    pessimism: float = 0.0

    def bind(self, data: Dataset, gamma: Array, policy: Any = None) -> RegressionFitter:
        bandwidth = np.nan if self.bandwidth is None else as_positive("bandwidth", self.bandwidth)
        rows, encoder = prepare(self.features, data, policy, scale=True)
        rows = wary_rows(rows, encoder(data.state), encoder(rows.next_state), self.pessimism)
        sites = _Sites(encoder(data.state), data.action, rows.num_actions)
        if self.neighbours is not None:
            neighbours = checks.as_count("neighbours", self.neighbours)
        elif self.bandwidth is None:
            # Distinct ids are all equally far apart, so none says anything about another.
            neighbours = 24 if data.has_features or self.features is not None else 1
        else:
            probes = encoder(rows.next_state[:: -(-len(data) // _PROBES)])
            neighbours = sites.most_within(probes, _REACH * bandwidth)
        return _bind(_Smoother(sites, neighbours, bandwidth), encoder, rows, gamma)


class _Sites:
    """The distinct (state, action) of a log, numbered action by action, with a search tree for each action."""

    def __init__(self, points: Array, action: Array, num_actions: int) -> None:
        from scipy.spatial import cKDTree

        self.num_actions, self.of_row = num_actions, np.empty(len(points), np.int32)
        self.trees: dict[int, tuple[int, Any]] = {}
        first = 0
        for taken in np.unique(action):
            distinct, place = distinct_rows(points[action == taken])
            self.of_row[action == taken] = first + place
            self.trees[taken] = first, cKDTree(distinct, balanced_tree=False)
            first += len(distinct)
        self.rows = np.bincount(self.of_row).astype(np.float64)

    def most_within(self, points: Array, reach: float) -> int:
        return max(
            int(tree.query_ball_point(points, np.hypot(tree.query(points)[0], reach), return_length=True).max())
            for _, tree in self.trees.values()
        )


class _Smoother:
    """A bandwidth of None takes the nearest `neighbours` rows evenly; one of NaN follows the density."""

    def __init__(self, sites: _Sites, neighbours: int, bandwidth: float | None) -> None:
        self.sites, self.bandwidth = sites, bandwidth
        self.least_rows = neighbours
        self.neighbours = min(neighbours, max(tree.n for _, tree in sites.trees.values()))

    def blocks(self, count: int) -> list[slice]:
        size = max(_BLOCK_WEIGHTS // (self.neighbours * self.sites.num_actions), 1)
        return [slice(start, start + size) for start in range(0, count, size)]

    def weights(self, points: Array) -> tuple[Array, Array]:
        """Weights and their sites, `[neighbours, m, A]`. They sum to 1 for each action that has rows."""
        shape = (self.neighbours, len(points), self.sites.num_actions)
        weight, site = np.zeros(shape), np.zeros(shape, np.int32)
        for action, (first, tree) in self.sites.trees.items():
            found = min(self.neighbours, tree.n)
            distance, index = nearest(tree, points, found)
            mass = self._mass(distance, self.sites.rows[first + index])
            weight[:found, :, action], site[:found, :, action] = mass / mass.sum(0), first + index
        return weight, site

    def _mass(self, distance: Array, rows: Array) -> Array:
        if self.bandwidth is None:
            return np.where(np.cumsum(rows, 0) - rows < self.least_rows, rows, 0)
        bandwidth = distance[:4][-1] / 2 if np.isnan(self.bandwidth) else np.float64(self.bandwidth)
        # Measuring from the nearest point keeps the weights from all underflowing, far from the log.
        excess, variance = distance**2 - distance[:1] ** 2, np.maximum(bandwidth**2, np.finfo(np.float64).tiny)
        with np.errstate(over="ignore"):
            return rows * np.exp(-excess / variance / 2)


@record
class _Average:
    means: Array
    encoder: Encoder
    smoother: _Smoother = static()

    def __call__(self, states: Array) -> Array:
        if not is_concrete(states):
            raise InputError("An averager searches for neighbours outside JAX, so its states cannot be traced.")
        points, means = self.encoder(states), self.means
        found = (self.smoother.weights(points[block]) for block in self.smoother.blocks(len(points)))
        xp = namespace(means)
        return xp.concatenate([(weight * xp.asarray(means)[site]).sum(0) for weight, site in found])


@record
class _AveragingSolver:
    """A model is the mean target at each site.

    Attributes:
        matrix: From those means to the values at the distinct next states, flattened.
        place: Each row's next state among the distinct ones, `[n]`.
    """

    matrix: Sparse
    place: Array
    site: Array
    rows: Array
    num_actions: int = static()

    gain = 1.0

    def first(self) -> Array:
        return np.zeros(len(self.rows))

    def fit(self, model: Array, targets: Array) -> tuple[Array, Array]:
        means = segment_sum(targets, self.site, len(self.rows)) / self.rows
        return means, take(self.matrix.apply(means).reshape(-1, self.num_actions), self.place)


def _bind(smoother: _Smoother, encoder: Encoder, rows: Rows, gamma: Array) -> RegressionFitter:
    gamma, sites = checks.as_gamma(gamma), smoother.sites
    points, place = distinct_rows(encoder(rows.next_state))
    shape = (smoother.neighbours, len(points), rows.num_actions)
    if np.prod(shape) > MAX_WEIGHTS:
        raise InputError(
            f"{shape[0]:,} neighbours × {shape[1]:,} next states × {shape[2]} actions is over the limit of "
            f"{MAX_WEIGHTS:,} weights. Ask for fewer neighbours, or a smaller bandwidth."
        )
    # Sparse takes long lines in slabs of 8.
    length = shape[0] if shape[0] <= 8 else -(-shape[0] // 8) * 8
    weight, site = np.zeros((length, *shape[1:])), np.zeros((length, *shape[1:]), np.int32)
    for block in smoother.blocks(len(points)):
        weight[: shape[0], block], site[: shape[0], block] = smoother.weights(points[block])
    matrix = Sparse(weight.reshape(length, -1), site.reshape(length, -1), None, (weight[0].size, len(sites.rows)))
    solver = _AveragingSolver(matrix, place, sites.of_row, sites.rows, rows.num_actions)
    return RegressionFitter(solver, rows, gamma, partial(_Average, encoder=encoder, smoother=smoother))
