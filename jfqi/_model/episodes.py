"""A log as episodes: their returns, and how far a mean of returns can stray."""

import dataclasses
from typing import Self

import jax
import numpy as np

from jfqi._base import Array, ArrayLike, Bool, Flag, Float, InputError, Int, Scalar, checks
from jfqi._base.precision import is_concrete, namespace
from jfqi._model import ranges
from jfqi._model.data import Dataset


@dataclasses.dataclass(frozen=True)
class Episodes:
    """A log, episode by episode in order of first appearance.

    Attributes:
        log: The rows in that order.
        row: The place of each in the original log.
        first: Whether the row opens an episode.
        last: The row that closes its episode.
        valid: False if a traced log is not made of episodes. There, episode ids must not fall.
    """

    log: Dataset
    row: Int[Array, " n"]
    first: Bool[Array, " n"]
    last: Int[Array, " n"]
    valid: Flag = np.True_

    @classmethod
    def of(cls, data: Dataset) -> Self:
        """Without an episode column, the rows are taken in order, and each ending closes an episode."""
        xp = namespace(data)
        valid: Flag = np.True_
        row: np.ndarray = np.arange(len(data))
        log = jax.tree.map(xp.asarray, data)
        if log.episode is not None and xp is not np:
            valid = (log.episode[1:] >= log.episode[:-1]).all()
        elif log.episode is not None and (log.episode[1:] < log.episode[:-1]).any():
            _, opening, label = np.unique(log.episode, return_index=True, return_inverse=True)
            row = np.argsort(opening[label], kind="stable")
            log = log.take(row)
        breaks = log.done[:-1] if log.episode is None else log.episode[1:] != log.episode[:-1]

        def describe(k: int) -> str:
            fate = "ends its episode" if log.done[k] else f"leads to state {log.labels.state(log.next_state[k])}"
            return (
                f"The log is not made of episodes: row {row[k]} {fate}, but row {row[k + 1]} goes on from state "
                f"{log.labels.state(log.state[k + 1])}. Give each unbroken run of rows its own `episode` id, "
                "and keep its rows in order."
            )

        follows = (log.next_state[:-1] == log.state[1:]).all(tuple(range(1, log.state.ndim)))
        valid &= checks.require(breaks | (~log.done[:-1] & follows), describe)
        first = xp.concatenate([np.ones(1, bool), breaks])
        owner = xp.cumsum(first, dtype=np.int32)
        return cls(log, row, first, xp.searchsorted(owner, owner, side="right") - 1, valid)

    @classmethod
    def if_any(cls, data: Dataset) -> Self | None:
        """None unless the log has an episode column, and its rows chain as that column says."""
        try:
            return None if data.episode is None else cls.of(data)
        except InputError:
            return None

    @property
    def ended(self) -> Bool[Array, " n"]:
        """Whether the row's episode truly ends. The others are cut."""
        return self.log.done[self.last]

    @property
    def ahead(self) -> Int[Array, " n"]:
        """How many rows of its episode follow each row."""
        return self.last - np.arange(len(self.last), dtype=np.int32)

    def returns(self, gamma: Scalar, rewards: Float[Array, " n"] | None = None) -> Float[Array, " n"]:
        """The discounted sum of the rewards, by default those logged, from each row on. Each pass doubles the reach."""
        xp = namespace(self.log, gamma)
        ahead = self.ahead
        total = (self.log.reward if rewards is None else rewards).astype(np.float64)
        for power in range(int(ahead.max() if is_concrete(ahead) else len(ahead)).bit_length()):
            total = total + xp.where(ahead >= 2**power, gamma**2**power * xp.roll(total, -(2**power)), 0)
        return total

    def onward(self, gamma: Scalar) -> Float[Array, " n"]:
        """The weight, as of the next step, of the value at which the row's episode is cut; 0 if it ends."""
        return namespace(self.log, gamma).where(self.ended, 0, gamma ** self.ahead.astype(np.float64))

    def mean(self, values: Float[Array, " n"]) -> Array:
        """The mean over episodes of `values` at their first rows."""
        return namespace(values, self.first).where(self.first, values, 0).sum() / self.first.sum()

    def require_within(self, gamma: Scalar, span: tuple[float, float]) -> Flag:
        """Checks each return against a declared `value_range`. After a cut, some remainder must bring it inside."""
        returns = self.returns(gamma)
        least, most = (returns + gamma * self.onward(gamma) * end for end in ranges.with_ending(span))
        xp = namespace(returns)
        excess = xp.maximum(least - span[1], span[0] - most)
        if is_concrete(excess) and (excess <= 0).all():
            return np.True_

        def describe(k: int) -> str:
            side, value = ("at least", least[k]) if least[k] > span[1] else ("at most", most[k])
            size = f"{value:.8g}" if self.ended[k] else f"{side} {value:.8g}"
            return f"The return from row {self.row[k]} on is {size}, outside value_range {span}; widen it."

        return checks.require(excess <= ranges.ROUNDING * self.returns(gamma, xp.abs(self.log.reward)), describe)

    def interval(self, returns: Array, gamma: Scalar, span: tuple[float, float], delta: float) -> tuple[Array, Array]:
        """Hoeffding's interval on the expected return. What follows a cut is given its worst and best value."""
        xp = namespace(returns)
        low, high = span
        radius = (high - low) * xp.sqrt(np.log(2 / delta) / (2 * self.first.sum()))
        least, most = (self.mean(xp.clip(returns + gamma * self.onward(gamma) * end, low, high)) for end in span)
        return xp.maximum(least - radius, low), xp.minimum(most + radius, high)


def declared_ranges(
    data: Dataset, episodes: Episodes | None, gamma: float, reward_range: ArrayLike, value_range: ArrayLike | None
) -> tuple[tuple[float, float], tuple[float, float]]:
    """The ranges of the rewards and of the returns, checked against the log. Without episodes, each row is one."""
    rewards = ranges.as_range("reward_range", reward_range)
    ranges.require_rewards_within(data, rewards)
    ranges.require_faithful(data)
    span = ranges.range_of_returns(gamma, rewards, value_range)
    if value_range is not None:
        row = np.arange(len(data))
        (episodes or Episodes(data, row, row >= 0, row)).require_within(gamma, span)
    return rewards, span
