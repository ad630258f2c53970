"""A log as episodes: their returns, and how far a mean of returns can stray."""

import dataclasses

import jax
import numpy as np

from jfqi._base import Array, checks
from jfqi._base.precision import is_concrete, namespace
from jfqi._model.data import Dataset
from jfqi._model.ranges import ROUNDING, with_ending


@dataclasses.dataclass(frozen=True)
class Episodes:
    """A log, episode by episode in order of first appearance.

    Attributes:
        log: The rows in that order.
        row: The place of each in the original log, `[n]`.
        first: Whether the row opens an episode, `[n]`.
        last: The row that closes its episode, `[n]`.
        valid: False if a traced log is not made of episodes. There, episode ids must not fall.
    """

    log: Dataset
    row: Array
    first: Array
    last: Array
    valid: Array

    @classmethod
    def of(cls, data: Dataset) -> "Episodes":
        """Without an episode column, the rows are taken in order, and each ending closes an episode."""
        xp, valid = namespace(data), np.True_
        row: Array = np.arange(len(data))
        log = jax.tree.map(xp.asarray, data)
        if log.episode is not None and xp is not np:
            valid = (log.episode[1:] >= log.episode[:-1]).all()
        elif log.episode is not None and (log.episode[1:] < log.episode[:-1]).any():
            _, opening, label = np.unique(log.episode, return_index=True, return_inverse=True)
            row = np.argsort(opening[label], kind="stable")
            log = log.take(row)
        breaks = log.done[:-1] if log.episode is None else log.episode[1:] != log.episode[:-1]

        def describe(k: int) -> str:
            fate = "ends its episode" if log.done[k] else f"leads to state {log.next_state[k]}"
            return (
                f"The log is not made of episodes: row {row[k]} {fate}, but row {row[k + 1]} goes on from state "
                f"{log.state[k + 1]}. Give each unbroken run of rows its own `episode` id, and keep its rows in order."
            )

        follows = (log.next_state[:-1] == log.state[1:]).all(tuple(range(1, log.state.ndim)))
        valid &= checks.require(breaks | (~log.done[:-1] & follows), describe)
        first = xp.concatenate([np.ones(1, bool), breaks])
        owner = xp.cumsum(first, dtype=np.int32)
        return cls(log, row, first, xp.searchsorted(owner, owner, side="right") - 1, valid)

    @classmethod
    def if_any(cls, data: Dataset) -> "Episodes | None":
        """None unless the log has an episode column, and its rows chain as that column says."""
        try:
            return None if data.episode is None else cls.of(data)
        except ValueError:
            return None

    @classmethod
    def of_single_rows(cls, data: Dataset) -> "Episodes":
        """Each row as an episode of its own, which is cut unless it ends."""
        row = np.arange(len(data))
        return cls(jax.tree.map(np.asarray, data), row, np.ones(len(data), bool), row, np.True_)

    @property
    def ended(self) -> Array:
        """Whether the row's episode truly ends, `[n]`. The others are cut."""
        return self.log.done[self.last]

    @property
    def ahead(self) -> Array:
        """How many rows of its episode follow each row, `[n]`."""
        return self.last - np.arange(len(self.last), dtype=np.int32)

    def returns(self, gamma: Array) -> Array:
        """The discounted sum of the logged rewards from each row on, `[n]`. Each pass doubles the reach."""
        xp, ahead = namespace(self.log, gamma), self.ahead
        total, reach = self.log.reward.astype(np.float64), 1
        while reach <= (ahead.max() if is_concrete(ahead) else len(ahead)):
            total = total + xp.where(ahead >= reach, gamma**reach * xp.roll(total, -reach), 0)
            reach *= 2
        return total

    def onward(self, gamma: Array) -> Array:
        """The weight, as of the next step, of the value at which the row's episode is cut; 0 if it ends."""
        return namespace(self.log, gamma).where(self.ended, 0, gamma ** self.ahead.astype(np.float64))

    def mean(self, values: Array) -> Array:
        """The mean over episodes of `values` `[n]` at their first rows."""
        return namespace(values, self.first).where(self.first, values, 0).sum() / self.first.sum()

    def require_within(self, gamma: Array, span: tuple[float, float]) -> Array:
        """Checks each return against a declared `value_range`. After a cut, some remainder must bring it inside."""
        returns, margin = self.returns(gamma), ROUNDING * max(map(abs, span))
        least, most = (returns + gamma * self.onward(gamma) * end for end in with_ending(span))

        def describe(k: int) -> str:
            side, value = ("at least", least[k]) if least[k] > span[1] else ("at most", most[k])
            size = f"{value:.8g}" if self.ended[k] else f"{side} {value:.8g}"
            return f"The return from row {self.row[k]} on is {size}, outside value_range {span}; widen it."

        return checks.require((most >= span[0] - margin) & (least <= span[1] + margin), describe)

    def interval(self, returns: Array, gamma: float, span: tuple[float, float], delta: float) -> tuple[Array, Array]:
        """Hoeffding's interval on the expected return. What follows a cut is given its worst and best value."""
        xp, (low, high) = namespace(returns), span
        radius = (high - low) * xp.sqrt(np.log(2 / delta) / (2 * self.first.sum()))
        least, most = (self.mean(xp.clip(returns + gamma * self.onward(gamma) * end, low, high)) for end in span)
        return xp.maximum(least - radius, low), xp.minimum(most + radius, high)
