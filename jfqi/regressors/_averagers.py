"""Averagers: each value is a fixed weighted mean of targets, so FQI contracts by γ.

The weights are found once, with a k-d tree. An iteration is then one sparse product.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from jfqi._base import EPS, Array, ArrayLike, Float, Int, checks, record, static
from jfqi._base.loops import bucket, pad_rows, segment_sum, take
from jfqi._base.operators import SLAB, Sparse
from jfqi._base.precision import namespace
from jfqi._fqi.degeneracy import are_best
from jfqi._fqi.fitter import Fitter, Learner
from jfqi._fqi.regression import RegressionFitter, RowBackup, Solver, as_rows
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.policy import Policy
from jfqi.regressors._density import distinct_points, neighbours_in, search_tree, wary_backup
from jfqi.regressors._features import Encoded, Features
from jfqi.regressors._table import Table

MAX_WEIGHTS = 2**27
_BLOCK_WEIGHTS = 2**20
# A Gaussian this many bandwidths beyond the nearest point weighs under 4e-6 of it.
_REACH = 5
_PROBES = 1024

# From the distances to some sites and their numbers of rows, nearest first, to their weights.
type _Mass = Callable[[Float[Array, "k m"], Float[Array, "k m"]], Float[Array, "k m"]]


@dataclasses.dataclass(frozen=True, eq=False)
class KNN(Learner):
    """The mean target of the k nearest rows that took the action, in standardised features.

    Rows in one and the same state are all taken or all left, so there may be more than k. No plain id is nearer
    than another, so without `features` or `pessimism` a log of ids is fitted by `Table()`.

    Among actions that tie, the policy takes the one whose neighbours are nearest, which the log supports best.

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
    features: Features = None
    pessimism: float = 0.0

    def bind(self, data: Dataset | Counts, gamma: ArrayLike, policy: Policy | None = None) -> Fitter:
        k = checks.as_count("k", self.k)
        if not as_rows(data).has_features and self.features is None and self.pessimism == 0:
            return Table().bind(data, gamma, policy)
        log = Encoded.of(data, policy, self.features)
        solver = _Averaging.of(log, _Smoother(log, partial(_nearest_rows, k), k))
        return RegressionFitter.of(solver, wary_backup(log, self.pessimism), gamma, log.encoder)


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel(Learner):
    """Ormoneit and Sen's smoother: the mean of the action's targets, weighted by exp(−distance² / 2 h²).

    Ties are broken as in `KNN`.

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
    features: Features = None
    pessimism: float = 0.0

    def bind(self, data: Dataset | Counts, gamma: ArrayLike, policy: Policy | None = None) -> Fitter:
        if not as_rows(data).has_features and self.features is None and self.bandwidth is self.neighbours is None:
            return KNN(1, pessimism=self.pessimism).bind(data, gamma, policy)
        bandwidth = None if self.bandwidth is None else checks.as_scalar("bandwidth", self.bandwidth, 0, ends=False)
        neighbours = 24 if self.neighbours is None else checks.as_count("neighbours", self.neighbours)
        log = Encoded.of(data, policy, self.features)
        smoother = _Smoother(log, partial(_gaussian, bandwidth), neighbours)
        if bandwidth is not None and self.neighbours is None:
            smoother.reach(log.onward[:: -(-len(log.onward) // _PROBES)], _REACH * bandwidth)
        return RegressionFitter.of(_Averaging.of(log, smoother), wary_backup(log, self.pessimism), gamma, log.encoder)


def _nearest_rows(k: int, distance: Array, rows: Array) -> Array:
    return np.where(np.cumsum(rows, 0) - rows < k, rows, 0)


@np.errstate(over="ignore")
def _gaussian(bandwidth: float | None, distance: Array, rows: Array) -> Array:
    width = distance[:4][-1] / 2 if bandwidth is None else np.float64(bandwidth)
    variance = np.maximum(width**2, np.finfo(np.float64).tiny)
    # Measuring from the nearest point keeps the weights from all underflowing, far from the log.
    return rows * np.exp((distance[:1] ** 2 - distance**2) / variance / 2)


class _Neighbours(NamedTuple):
    """Those of a block of points.

    Attributes:
        weight: Sums to 1 for each action that has rows.
        distance: The mean one to an action's neighbours; inf if it has no rows.
    """

    block: slice
    weight: Float[Array, "k m A"]
    site: Int[Array, "k m A"]
    distance: Float[Array, "m A"]


class _Smoother:
    """Weights on the sites, which are the distinct (state, action) of a log, numbered action by action."""

    def __init__(self, log: Encoded, mass: _Mass, neighbours: int) -> None:
        self.mass = mass
        self.num_actions = log.backup.num_actions
        self.site = np.empty(len(log.action), np.int32)
        self.trees = []
        first = 0
        for action in np.flatnonzero(np.bincount(log.action)):
            distinct, place = distinct_points(log.points[log.action == action])
            self.site[log.action == action] = first + place
            self.trees.append((action, first, search_tree(distinct)))
            first += len(distinct)
        self.rows = np.bincount(self.site).astype(np.float64)
        self.neighbours = min(neighbours, max(tree.n for *_, tree in self.trees))

    def reach(self, points: Array, distance: float) -> None:
        """Takes enough neighbours to go this `distance` beyond the nearest site of each of these points."""
        self.neighbours = max(
            int(tree.query_ball_point(points, np.hypot(tree.query(points)[0], distance), return_length=True).max())
            for *_, tree in self.trees
        )

    def weights(self, points: Array) -> Iterator[_Neighbours]:
        size = max(_BLOCK_WEIGHTS // (self.neighbours * self.num_actions), 1)
        for start in range(0, len(points), size):
            block = slice(start, min(start + size, len(points)))
            weight = np.zeros((self.neighbours, block.stop - start, self.num_actions))
            site = np.zeros(weight.shape, np.int32)
            mean_distance = np.full(weight.shape[1:], np.inf)
            for action, first, tree in self.trees:
                distance, index = neighbours_in(tree, points[block], min(self.neighbours, tree.n))
                mass = self.mass(distance, self.rows[first + index])
                weight[: len(mass), :, action] = mass / mass.sum(0)
                site[: len(mass), :, action] = first + index
                mean_distance[:, action] = distance.mean(0)
            yield _Neighbours(block, weight, site, mean_distance)


def _favour_nearest(q: Float[Array, "m A"], distance: Float[Array, "m A"]) -> Float[Array, "m A"]:
    """Lowers by a last bit the best actions that would otherwise win a tie against one with nearer neighbours."""
    xp = namespace(q)
    is_best = are_best(q, distance < np.inf)
    nearest = xp.where(is_best, distance, np.inf).argmin(1, keepdims=True)
    value = xp.take_along_axis(q, nearest, 1)
    # XLA reads a subnormal number as 0.
    just_below = value - xp.maximum(EPS * abs(value), np.finfo(np.float64).tiny)
    is_earlier = np.arange(q.shape[1])[None] < nearest
    return xp.where(is_best & ((q > value) | (is_earlier & (q == value))), just_below, q)


@record
class _Average:
    means: Float[Array, " sites"]
    smoother: _Smoother = static()

    def __call__(self, points: Array) -> Float[Array, "m A"]:
        checks.require_concrete("An averager searches for a state's neighbours outside JAX", points)
        xp = namespace(self.means)
        means = xp.asarray(self.means)
        blocks = [
            _favour_nearest((near.weight * means[near.site]).sum(0), near.distance)
            for near in self.smoother.weights(points)
        ]
        return xp.concatenate(blocks)


@record
class _Averaging(Solver[Array]):
    """A model is the mean target at each site.

    Attributes:
        matrix: From those means to the values at the distinct next states, flattened.
        place: Each row's next state among the distinct ones.
    """

    matrix: Sparse
    place: Int[Array, " n"]
    site: Int[Array, " n"]
    rows: Float[Array, " sites"]
    num_actions: int = static()
    smoother: _Smoother | None = static()

    is_traceable = True
    is_local = True

    @classmethod
    def of(cls, log: Encoded, smoother: _Smoother) -> Self:
        points, place = distinct_points(log.onward)
        count = smoother.neighbours
        checks.require_at_most(
            f"{count:,} neighbours × {len(points):,} next states × {smoother.num_actions} actions",
            count * len(points) * smoother.num_actions,
            MAX_WEIGHTS,
            "Ask for fewer neighbours, or a smaller bandwidth.",
        )
        length = count if count <= SLAB else SLAB * bucket(-(-count // SLAB))
        weights = np.zeros((length, bucket(len(points)), smoother.num_actions))
        sites = np.zeros(weights.shape, np.int32)
        for block, weight, site, _ in smoother.weights(points):
            weights[:count, block] = weight
            sites[:count, block] = site
        rows = pad_rows(smoother.rows, bucket(len(smoother.rows)), 1)
        matrix = Sparse(weights.reshape(length, -1), sites.reshape(length, -1), None, (weights[0].size, len(rows)))
        pad = log.backup.pad
        return cls(matrix, pad(place), pad(smoother.site), rows, smoother.num_actions, smoother)

    def first(self) -> Array:
        return np.zeros(len(self.rows))

    def fit(self, model: Array, targets: Array) -> tuple[Array, Array]:
        means = segment_sum(targets, self.site, len(self.rows)) / self.rows
        return means, take(self.matrix.apply(means).reshape(-1, self.num_actions), self.place)

    def function(self, model: Array) -> _Average:
        assert self.smoother is not None
        return _Average(model, self.smoother)

    def for_loop(self, backup: RowBackup) -> Self:
        return dataclasses.replace(self, smoother=None)

    def gain(self, backup: RowBackup) -> float:
        return 1.0
