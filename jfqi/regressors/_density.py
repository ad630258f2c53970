"""How near a state is to the log, and the two uses that regressors make of it."""

import dataclasses
from typing import Any

import numpy as np

from jfqi._base import Array, Bool, Float, Int, checks
from jfqi._fqi.regression import RowBackup
from jfqi.regressors._features import Encoded

_NEIGHBOURS = 8
# Lone states must not fill the batches: a spacing counts for at most this many times the median one.
_WIDEST_SPACING = 100
# A k-d tree prunes poorly above this dimension. Distances are then taken to a sample of the log.
_TREE_DIMENSION = 8
_SAMPLE = 2048


def search_tree(points: Float[Array, "n d"], *, compact: bool = True) -> Any:
    from scipy.spatial import cKDTree

    return cKDTree(points, balanced_tree=False, compact_nodes=compact)


def neighbours_in(tree: Any, points: Array, count: int) -> tuple[Float[Array, "count m"], Int[Array, "count m"]]:
    """Distances and indices, nearest first."""
    distance, index = tree.query(points, np.arange(1, count + 1), workers=-1 if len(points) > 4096 else 1)
    return distance.T, index.T


def distinct_points(points: Float[Array, "n d"]) -> tuple[Float[Array, "_ d"], Int[Array, " n"]]:
    """The distinct points in an order that keeps near ones together, and the place of each row among them."""
    # Most logs have few ties, so sorting by the first feature alone is 1.8 times as fast as `distinct_rows`.
    order = np.argsort(points[:, 0])
    equal = points[order[1:], 0] == points[order[:-1], 0]
    tied = np.flatnonzero(np.append(equal, False) | np.append(False, equal))
    order[tied] = order[tied][np.lexsort(points[order[tied]].T[::-1])]
    ordered = points[order]
    is_new = np.append(True, (ordered[1:] != ordered[:-1]).any(1))
    distinct = ordered[is_new]
    nearby = search_tree(distinct, compact=False).indices
    rank = np.empty(len(nearby), np.int32)
    rank[nearby] = np.arange(len(nearby))
    place = np.empty(len(points), np.int32)
    place[order] = rank[np.cumsum(is_new) - 1]
    return distinct[nearby], place


def _distances(logged: Array, points: Array, count: int) -> Float[Array, "count m"]:
    if logged.shape[1] > _TREE_DIMENSION:
        logged = logged[:: -(-len(logged) // _SAMPLE)]
    return neighbours_in(search_tree(logged), points, min(count, len(logged)))[0]


def wary_backup(log: Encoded, pessimism: float) -> RowBackup:
    """Charges each row `pessimism` × the mean distance from its next state to the 8 nearest logged ones."""
    cost = checks.as_scalar("pessimism", pessimism, 0)
    if cost == 0:
        return log.backup
    logged, place = distinct_points(log.points)
    onward, onward_place = distinct_points(log.onward)
    # A state that the log holds 8 times is its own 8 nearest.
    logged = np.repeat(logged, np.minimum(np.bincount(place), _NEIGHBOURS), 0)
    distance = _distances(logged, onward, _NEIGHBOURS).mean(0)[onward_place]
    return dataclasses.replace(log.backup, reward=log.backup.reward - cost * np.where(log.backup.done, 0, distance))


def balanced_pool(
    points: Float[Array, "m d"], is_outlier: Bool[Array, " m"], power: float, rows: Array | slice = slice(None)
) -> Int[Array, " _"]:
    """Row numbers, in which a state appears the more often, the farther away its 8th nearest neighbour is.

    The weight depends on the state alone, so the regression's answer at each state stays the same. In the plane, a
    `power` of 0 follows the log, and 2 covers its area evenly. `rows` picks each row's state from the `points`.
    """
    logged, place = distinct_points(points)
    spacing = _distances(logged, logged, _NEIGHBOURS + 1)[-1]
    spacing = spacing / np.median(spacing) if spacing.all() else np.ones(len(logged))
    spacing[place[is_outlier]] = 1
    place = place[rows]
    weight = np.minimum(spacing, _WIDEST_SPACING)[place] ** power / np.bincount(place)[place] ** (power / 2)
    # Rows in one state get the same number of copies, and at least one.
    return np.repeat(np.arange(len(place), dtype=np.int32), np.ceil(8 * weight / weight.mean()).astype(np.int64))
