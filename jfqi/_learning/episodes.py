"""A log as episodes: their returns, and how far a mean of returns can stray."""

import dataclasses
from typing import Any

import numpy as np

from jfqi._base import checks
from jfqi._base.precision import Array
from jfqi._model.data import Dataset

# A long sum of rewards may pass a declared end of its range by this share of the range.
_ROUNDING = 1e-9


@dataclasses.dataclass(frozen=True)
class Episodes:
    """The rows of a log of state ids, episode by episode in order of first appearance.

    Attributes:
        row: The place of each row in the log, `[n]`.
        first: Whether the row opens an episode, `[n]`.
        ended: For each episode, whether it truly ended. The others were cut.
    """

    row: Array
    first: Array
    ended: Array

    @classmethod
    def of(cls, data: Dataset) -> "Episodes":
        """Without an episode column, the rows are taken in order, and each ending closes an episode."""
        state, next_state, done = map(np.asarray, (data.state, data.next_state, data.done))
        if data.episode is None:
            row, first = np.arange(len(data)), np.append(True, done[:-1])
        else:
            _, opening, label = np.unique(np.asarray(data.episode), return_index=True, return_inverse=True)
            row = np.argsort(opening[label], kind="stable")
            first = np.append(True, np.diff(label[row]) != 0)
        before, after = row[:-1], row[1:]

        def describe(k: int) -> str:
            fate = "ends its episode" if done[before[k]] else f"leads to state {next_state[before[k]]}"
            return (
                f"The log is not made of episodes: row {before[k]} {fate}, but row {after[k]} goes on from state "
                f"{state[after[k]]}. Give each unbroken run of rows its own `episode` id, and keep its rows in order."
            )

        checks.require(first[1:] | (~done[before] & (next_state[before] == state[after])), describe)
        return cls(row, first, done[row[np.append(first[1:], True)]])

    @property
    def lengths(self) -> Array:
        return np.diff(np.flatnonzero(self.first), append=len(self.first))

    @property
    def owner(self) -> Array:
        """The episode of each row, `[n]`."""
        return np.cumsum(self.first) - 1

    def returns(self, data: Dataset, gamma: float) -> Array:
        """The discounted sum of the logged rewards from each row on, `[n]`."""
        total, owner, reach = np.asarray(data.reward, np.float64)[self.row], self.owner, 1
        longest = self.lengths.max()
        while reach < longest:
            total[:-reach] += np.where(owner[:-reach] == owner[reach:], gamma**reach * total[reach:], 0)
            reach *= 2
        return total

    def require_within(self, returns: Array, span: tuple[float, float]) -> None:
        """Checks the returns of the episodes that ended against a declared `value_range`."""
        low, high = span
        margin = _ROUNDING * max(abs(low), abs(high))
        checks.require(
            ~self.ended[self.owner] | ((returns >= low - margin) & (returns <= high + margin)),
            lambda k: (
                f"The return from row {self.row[k]} on is {returns[k]:.8g}, outside value_range {span}; widen it."
            ),
        )

    def mean_return_interval(
        self, returns: Array, gamma: float, span: tuple[float, float], delta: float
    ) -> tuple[float, float]:
        """Hoeffding's interval on the expected return. What follows a cut is given its worst and best value."""
        low, high = span
        logged, rest = returns[self.first], np.where(self.ended, 0, gamma ** self.lengths.astype(np.float64))
        radius = (high - low) * np.sqrt(np.log(2 / delta) / (2 * len(logged)))
        least, most = (np.clip(logged + rest * end, low, high).mean() for end in span)
        return float(max(least - radius, low)), float(min(most + radius, high))


def as_range(name: str, value: Any) -> tuple[float, float]:
    ends = checks.as_numbers(name, value, np.float64)
    if ends.shape != (2,) or not np.isfinite(ends).all() or ends[0] > ends[1]:
        raise ValueError(f"{name} is {value!r}; it must be two finite numbers, (lowest, highest).")
    return float(ends[0]), float(ends[1])


def as_delta(delta: Any) -> float:
    value = checks.as_numbers("delta", delta, np.float64)
    if value.ndim or not 0 < value < 1:
        raise ValueError(f"delta is {delta!r}; it must be one number strictly between 0 and 1.")
    return float(value)


def require_rewards_within(data: Dataset, reward_range: Any) -> tuple[float, float]:
    low, high = as_range("reward_range", reward_range)
    reward = np.asarray(data.reward)
    checks.require(
        (reward >= low) & (reward <= high),
        lambda row: (
            f"reward[{row}] is {reward[row]}, outside reward_range {(low, high)}. "
            "Declare a range that holds every reward that can ever be paid."
        ),
    )
    return low, high


def range_of_returns(gamma: float, rewards: tuple[float, float] | None, value_range: Any) -> tuple[float, float]:
    """Where the return from any step on must lie, given the declared ranges of rewards and of returns."""
    low, high = -np.inf, np.inf
    if rewards is not None:
        steps = 1 / (1 - gamma) if gamma < 1 else np.inf
        low = rewards[0] if rewards[0] >= 0 else rewards[0] * steps
        high = rewards[1] if rewards[1] <= 0 else rewards[1] * steps
    if value_range is not None:
        declared = as_range("value_range", value_range)
        if declared[0] > high or declared[1] < low:
            raise ValueError(f"value_range is {declared}, but reward_range puts every return in {(low, high)}.")
        low, high = max(low, declared[0]), min(high, declared[1])
    if not np.isfinite(high - low):
        raise ValueError(
            f"At gamma {gamma:g} the range of the rewards does not bound a return. Use a lower gamma, or declare "
            "value_range=(lowest, highest), which must hold the return from any step on, under any policy."
        )
    return low, high
