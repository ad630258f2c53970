"""How near a state is to the log, and the two uses that regressors make of it."""

import dataclasses
from typing import Any

import numpy as np

from jfqi._base import Array, InputError, checks
from jfqi._fqi.regression import Rows

_NEIGHBOURS = 8
# Outliers must not fill the batches: a spacing counts for at most this many times the median one.
_WIDEST_SPACING = 100
# In the plane, 0 follows the log and 2 covers its area evenly.
_BALANCE = 2
# A k-d tree prunes poorly above this dimension. Distances are then taken to a sample of the log.
_TREE_DIMENSION, _SAMPLE = 8, 2048


def distinct_rows(points: Array) -> tuple[Array, Array]:
    """The distinct rows in an order that keeps near ones together, and the place of each row among them."""
    from scipy.spatial import cKDTree

    # Most logs of features have few ties, and sorting by the first feature alone is much faster.
    order = np.argsort(points[:, 0])
    equal = points[order[1:], 0] == points[order[:-1], 0]
    tied = np.flatnonzero(np.append(equal, False) | np.append(False, equal))
    order[tied] = order[tied][np.lexsort(points[order[tied]].T[::-1])]
    ordered = points[order]
    is_new = np.append(True, (ordered[1:] != ordered[:-1]).any(1))
    distinct = ordered[is_new]
    nearby = cKDTree(distinct, balanced_tree=False, compact_nodes=False).indices
    rank, place = np.empty(len(nearby), np.int32), np.empty(len(points), np.int32)
    rank[nearby] = np.arange(len(nearby))
    place[order] = rank[np.cumsum(is_new) - 1]
    return distinct[nearby], place


def nearest(tree: Any, points: Array, count: int) -> tuple[Array, Array]:
    """Distances and indices `[count, m]`, nearest first."""
    distance, index = tree.query(points, np.arange(1, count + 1), workers=-1 if len(points) > 4096 else 1)
    checks.require(index < tree.n, lambda *_: "A state is so far from the log that its distances overflow.")
    return distance.T, index.T


def _distances(logged: Array, points: Array, count: int) -> Array:
    from scipy.spatial import cKDTree

    if logged.shape[1] > _TREE_DIMENSION:
        logged = logged[:: -(-len(logged) // _SAMPLE)]
    return nearest(cKDTree(logged, balanced_tree=False), points, min(count, len(logged)))[0]


def wary_rows(rows: Rows, points: Array, onward: Array, pessimism: float) -> Rows:
    """Charges each row `pessimism` × the mean distance from its next state to the 8 nearest logged ones."""
    cost = checks.as_numbers("pessimism", pessimism, np.float64)
    if cost.ndim or not 0 <= cost < np.inf:
        raise InputError(f"pessimism must be one number, 0 or more; got {pessimism!r}.")
    if cost == 0:
        return rows
    (logged, place), (onward, onward_place) = distinct_rows(points), distinct_rows(onward)
    # A state that the log holds 8 times is its own 8 nearest.
    logged = np.repeat(logged, np.minimum(np.bincount(place), _NEIGHBOURS), 0)
    distance = _distances(logged, onward, _NEIGHBOURS).mean(0)[onward_place]
    return dataclasses.replace(rows, reward=rows.reward - cost * np.where(rows.done, 0, distance))


def balanced_pool(points: Array) -> Array:
    """Row numbers, in which a state appears the more often, the farther away its 8th nearest neighbour is.

    The weight depends on the state alone, so the regression's answer at each state stays the same.
    """
    logged, place = distinct_rows(points)
    spacing = _distances(logged, logged, _NEIGHBOURS + 1)[-1]
    spacing = np.minimum(spacing, _WIDEST_SPACING * np.median(spacing)) if spacing.all() else np.ones(len(logged))
    weight = (spacing**_BALANCE / np.bincount(place))[place]
    # Rows in one state get the same number of copies, and at least one.
    return np.repeat(np.arange(len(points), dtype=np.int32), np.ceil(8 * weight / weight.mean()).astype(np.int64))
