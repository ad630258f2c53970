"""Standardised features whose scale a few far values, such as 999 for "unknown", do not set."""

from typing import Self

import numpy as np

from jfqi._base import Array, Float, Int, record, static
from jfqi._base.precision import namespace

# At most one value in this many is an outlier.
_RARITY = 10
# Even a feature with few distinct values may have this many sentinels.
_SENTINELS = 3
# How many of the farthest ordinary values show how heavy the tail is.
_TAIL = 32
# An outlier is at least the first, and need be at most the second, times as far out as any ordinary value.
_JUMPS = (4, 16)
# Even without a gap, a value is an outlier if it is this many times as far out as the nearest that could be one.
_FAR = 64
# No standardised feature is larger, so that squares and float32 products stay finite.
_FARTHEST = 1e15
LINEAR_REACH = 256.0


def fences(column: Float[np.ndarray, " n"]) -> tuple[float, float]:
    """The lowest and the highest ordinary value; -inf or inf on a side that has no outliers.

    A sentinel that is too common to be an outlier among the rows is still one among the distinct values.
    """
    distinct = np.unique(column)
    usual = _ordinary(distinct, max(len(distinct) // _RARITY, _SENTINELS), least_jump=_JUMPS[1])
    rest = column[(column >= usual[0]) & (column <= usual[-1])]
    if len(column) - len(rest) <= len(column) // _RARITY:
        rest = column
    ordinary = _ordinary(rest, len(rest) // _RARITY, least_jump=_JUMPS[0])
    low = ordinary.min() if distinct[0] < ordinary.min() else -np.inf
    high = ordinary.max() if distinct[-1] > ordinary.max() else np.inf
    return low, high


@np.errstate(over="ignore", invalid="ignore")
def _ordinary(column: Float[np.ndarray, " n"], most: int, least_jump: float) -> Float[np.ndarray, " _"]:
    """The values in their order, less at `most` so many outliers.

    Going out from the median, outliers start where the distance jumps by more than the square of its growth over
    the tail just before. Values at the median are not counted, so a rare binary feature has no outliers.
    """
    middle = np.partition(column, len(column) // 2)[len(column) // 2]
    distance = abs(column - middle)
    varied = int(np.count_nonzero(distance))
    most = min(most, varied // 2)
    tail = min(_TAIL, (varied - most) // 4)
    count = most + tail + 1
    farthest = np.sort(np.partition(distance, -count)[-count:])[::-1]
    jump = farthest[:most] / farthest[1 : most + 1]
    growth = farthest[1 : most + 1] / farthest[tail + 1 :]
    is_gap = jump > np.clip(growth**2, least_jump, _JUMPS[1])
    cuts = np.flatnonzero(is_gap | (farthest[:most] > _FAR * farthest[most]))
    return column[distance < farthest[cuts[-1]]] if len(cuts) else column


def _standardised(points: Float[Array, "m d"], centre: Array, factor: Array) -> Float[Array, "m d"]:
    return namespace(points, centre).clip((points - centre) * factor, -_FARTHEST, _FARTHEST)


@record
class Scaled:
    """Each feature at mean 0 and variance 1 on the log, with its outliers moved to the fences. A constant becomes 0.

    A feature with outliers gets one more column: what was cut off, exactly up to `reach`, and its logarithm beyond.
    So a line through a far cluster is still a line, and a sentinel of any size has little leverage. A value
    that would be an outlier beside all that the log holds counts as the nearest end of the log's range.

    Attributes:
        limits: The fences, standardised.
        extremes: The ends of the log's range, standardised.
        horizon: Beyond these, a value is replaced by that end.
        fenced: The features that have outliers.
    """

    centre: Float[Array, "1 d"]
    factor: Float[Array, "1 d"]
    limits: Float[Array, "2 d"]
    extremes: Float[Array, "2 d"]
    horizon: Float[Array, "2 d"]
    fenced: Int[Array, " _"]
    reach: float = static()

    @classmethod
    @np.errstate(over="ignore")
    def to(cls, points: Float[Array, "n d"], *others: Float[Array, "_ d"], reach: float = LINEAR_REACH) -> Self:
        """Outliers are also looked for in `others`."""
        columns = np.concatenate([rows.T for rows in (points, *others)], 1).copy("C")
        ends = np.array([fences(column) for column in columns])
        whole = np.stack([columns.min(1), columns.max(1)])
        columns = np.clip(columns[:, : len(points)], ends[:, :1], ends[:, 1:])
        low = columns.min(1)
        span = columns.max(1) - low
        # Squares of the raw features could overflow or underflow.
        unit = (columns - low[:, None]) / np.where(span > 0, span, 1)[:, None]
        centre = (low + unit.mean(1) * span)[None]
        factor = ((span > 0) / np.where(span > 0, unit.std(1) * span, 1))[None]
        limits = (ends.T - centre) * np.where(factor > 0, factor, 1)
        extremes = _standardised(whole, centre, factor)
        radius = np.abs(np.clip(extremes, limits[:1], limits[1:])).max(0, keepdims=True)
        horizon = _JUMPS[1] * np.array([[-1], [1]]) * np.maximum(np.abs(extremes), radius)
        fenced = np.flatnonzero(np.isfinite(ends).any(1)).astype(np.int32)
        return cls(centre, factor, limits, extremes, horizon, fenced, reach)

    @np.errstate(over="ignore")
    def __call__(self, points: Float[Array, "m d"]) -> Float[Array, "m _"]:
        xp = namespace(self, points)
        scaled = _standardised(points, self.centre, self.factor)
        scaled = xp.where(scaled < self.horizon[:1], self.extremes[:1], scaled)
        scaled = xp.where(scaled > self.horizon[1:], self.extremes[1:], scaled)
        if not len(self.fenced):
            return scaled
        inside = xp.clip(scaled, self.limits[:1], self.limits[1:])
        excess = (scaled - inside)[:, self.fenced]
        stretch = 1 + xp.log(xp.maximum(abs(excess) / self.reach, 1))
        return xp.concatenate([inside, xp.clip(excess, -self.reach, self.reach) * stretch], 1)
