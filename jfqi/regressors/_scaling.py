"""Standardised features whose scale a few far values, such as 999 for "unknown", do not set."""

from typing import Self

import numpy as np

from jfqi._base import Array, Float, Int, record, static
from jfqi._base.precision import namespace

# At most one value in this many is an outlier.
_RARITY = 10
# How many of the farthest ordinary values show how heavy the tail is.
_TAIL = 32
# An outlier is at least the first, and need be at most the second, times as far out as any ordinary value.
_JUMPS = (4, 16)
# Even without a gap, a value is an outlier if it is this many times as far out as the nearest that could be one.
_FAR = 64
# No standardised feature is larger, so that squares and float32 products stay finite.
_FARTHEST = 1e15
LINEAR_REACH = 256.0


@np.errstate(over="ignore", invalid="ignore")
def fences(column: Float[np.ndarray, " n"]) -> tuple[float, float]:
    """The lowest and the highest ordinary value; -inf or inf on a side that has no outliers.

    Going out from the median, outliers start where the distance jumps by more than the square of its growth over
    the tail just before. Values at the median are not counted, so a rare binary feature has no outliers.
    """
    middle = np.partition(column, len(column) // 2)[len(column) // 2]
    distance = abs(column - middle)
    varied = int(np.count_nonzero(distance))
    most = min(len(column) // _RARITY, varied // 2)
    tail = min(_TAIL, (varied - most) // 4)
    count = most + tail + 1
    farthest = np.sort(np.partition(distance, -count)[-count:])[::-1]
    jump = farthest[:most] / farthest[1 : most + 1]
    growth = farthest[1 : most + 1] / farthest[tail + 1 :]
    cuts = np.flatnonzero((jump > np.clip(growth**2, *_JUMPS)) | (farthest[:most] > _FAR * farthest[most]))
    if not len(cuts):
        return -np.inf, np.inf
    ordinary = column[distance < farthest[cuts[-1]]]
    low = ordinary.min() if column.min() < ordinary.min() else -np.inf
    high = ordinary.max() if column.max() > ordinary.max() else np.inf
    return low, high


@record
class Scaled:
    """Each feature at mean 0 and variance 1 on the log, with its outliers moved to the fences. A constant becomes 0.

    A feature with outliers gets one more column: what was cut off, exactly up to `reach`, and its logarithm beyond.
    So a line through a far cluster is still a line, and a sentinel of any size has little leverage.

    Attributes:
        limits: The fences, standardised.
        fenced: The features that have outliers.
    """

    centre: Float[Array, "1 d"]
    factor: Float[Array, "1 d"]
    limits: Float[Array, "2 d"]
    fenced: Int[Array, " _"]
    reach: float = static()

    @classmethod
    def to(cls, points: Float[Array, "n d"], *others: Float[Array, "_ d"], reach: float = LINEAR_REACH) -> Self:
        """Outliers are also looked for in `others`."""
        columns = np.concatenate([rows.T for rows in (points, *others)], 1).copy("C")
        ends = np.array([fences(column) for column in columns])
        columns = np.clip(columns[:, : len(points)], ends[:, :1], ends[:, 1:])
        low = columns.min(1)
        span = columns.max(1) - low
        # Squares of the raw features could overflow or underflow.
        unit = (columns - low[:, None]) / np.where(span > 0, span, 1)[:, None]
        centre = (low + unit.mean(1) * span)[None]
        factor = ((span > 0) / np.where(span > 0, unit.std(1) * span, 1))[None]
        limits = (ends.T - centre) * np.where(factor > 0, factor, 1)
        return cls(centre, factor, limits, np.flatnonzero(np.isfinite(ends).any(1)).astype(np.int32), reach)

    @np.errstate(over="ignore")
    def __call__(self, points: Float[Array, "m d"]) -> Float[Array, "m _"]:
        xp = namespace(self, points)
        scaled = xp.clip((points - self.centre) * self.factor, -_FARTHEST, _FARTHEST)
        if not len(self.fenced):
            return scaled
        inside = xp.clip(scaled, self.limits[:1], self.limits[1:])
        excess = (scaled - inside)[:, self.fenced]
        stretch = 1 + xp.log(xp.maximum(abs(excess) / self.reach, 1))
        return xp.concatenate([inside, xp.clip(excess, -self.reach, self.reach) * stretch], 1)
