"""States with a blank or a sentinel. Their values are only averages, which a backup should not lean on."""

from typing import NamedTuple, Self

import numpy as np

from jfqi._base import Array, Bool, Float, Int
from jfqi._model.data import Dataset
from jfqi._model.distinct import Distinct
from jfqi.regressors._smooth import is_far

# A gap that lasts longer than this many steps is a kind of state, and not a glitch.
_LONGEST = 3


def missing(log: Dataset, states: Float[Array, "m d"], points: Float[Array, "m d"]) -> Bool[Array, "m _"]:
    """For each state, which of its cells that can be blank are so, and which of its features are sentinels."""
    is_sentinel = is_far(points)
    return np.column_stack([states[:, log.labels.state_columns.markers] > 0, is_sentinel[:, is_sentinel.any(0)]])


class Leaps(NamedTuple):
    """Each row, continued along the log past any glitch in its next state.

    Attributes:
        last: The row with which it ends; mostly itself.
        earlier: The discounted sum of the rewards before that row.
        discount: The weight of that row's target.
    """

    last: Int[Array, " n"]
    earlier: Float[Array, " n"]
    discount: Float[Array, " n"]

    @classmethod
    def of(cls, log: Dataset, distinct: Distinct, is_missing: Bool[Array, "m _"], gamma: float) -> Self:
        rows = np.arange(len(log), dtype=np.int32)
        leaps = cls(rows.copy(), np.zeros(len(log)), np.ones(len(log)))
        is_lost = is_missing[distinct.next_state] & ~is_missing[distinct.state]
        going: Array = np.flatnonzero(is_lost.any(1))
        after = _following(distinct)
        last: Array = going
        earlier: Array = np.zeros(len(going))
        for step in range(1, _LONGEST + 1):
            goes_on = ~log.done[last] & (after[last] >= 0)
            earlier = (earlier + gamma ** (step - 1) * log.reward[last])[goes_on]
            going = going[goes_on]
            last = after[last[goes_on]]
            is_lost = is_missing[distinct.next_state[last]] & ~is_missing[distinct.state[going]]
            is_over = log.done[last] | ~is_lost.any(1)
            for column, value in zip(leaps, (last[is_over], earlier[is_over], gamma**step), strict=True):
                column[going[is_over]] = value
            going, last, earlier = (part[~is_over] for part in (going, last, earlier))
        return leaps


def _following(distinct: Distinct) -> Int[Array, " n"]:
    """The row that goes on from each row's next state: the next row, or else the only one in that state; or -1."""
    rows = np.arange(len(distinct.state))
    only = np.full(len(distinct.states), -1)
    only[distinct.state] = np.where(np.bincount(distinct.state)[distinct.state] == 1, rows, -1)
    is_next = np.append(distinct.next_state[:-1] == distinct.state[1:], False)
    return np.where(is_next, rows + 1, only[distinct.next_state])
