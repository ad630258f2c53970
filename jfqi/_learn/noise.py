"""The targets r + γ V(s′) of each pair: their mean, and how far that may be from the truth."""

from typing import NamedTuple, Self

import numpy as np

from jfqi._learn.counted import ByPair, ByState, Counted, ratio

# A few rows that happen to agree say little of the variance. So a pair's is pooled with this many rows of its
# state's, and that with this many of the log's.
_STATE_ROWS = 100
_LOG_ROWS = 50
_PLAIN_ERRORS = 4


class Targets(NamedTuple):
    """Statistics of each pair's targets.

    Attributes:
        noise: The pooled variance of one target.
        error: That of their mean.
        raw_error: An unbiased estimate of the same, which is noisy itself.
        size: The standard deviation of all the targets in the pair's state, against that in a usual state.
    """

    mean: ByPair
    noise: ByPair
    error: ByPair
    raw_error: ByPair
    size: ByPair

    @classmethod
    def of(cls, model: Counted, values: ByState) -> Self:
        cells = model.cells
        mean = model.backup(values)
        freedom = np.maximum(model.number - 1, 0)
        squares = model.number * model.spread(values)
        state_freedom = cells.by_state(freedom)
        state_squares = cells.by_state(squares)
        overall = squares.sum() / max(freedom.sum(), 1)
        local = (state_squares + _LOG_ROWS * overall) / (state_freedom + _LOG_ROWS)
        noise = (squares + _STATE_ROWS * local[cells.state]) / (freedom + _STATE_ROWS)
        raw_local = np.where(state_freedom > 0, ratio(state_squares, state_freedom), overall)
        raw = np.where(freedom > 0, ratio(squares, freedom), raw_local[cells.state])

        total = cells.by_state(model.rows * (cells.centred(mean, model.behaviour) ** 2 + noise))
        usual = total.sum() / model.rows.sum() or 1.0
        size = np.sqrt((total / usual + _LOG_ROWS) / (model.state_rows + _LOG_ROWS))
        number = np.maximum(model.number, 1)
        return cls(mean, noise, noise / number, raw / number, size[cells.state])

    def plainness(self, model: Counted) -> ByPair:
        """The share of each pair's gap from its state's mean that is too far beyond chance for any prior to undo."""
        gap = model.cells.centred(self.mean, model.behaviour)
        chance = model.cells.variance_of_centred(self.error, model.behaviour)
        return ratio(np.maximum(gap**2 - _PLAIN_ERRORS**2 * chance, 0), gap**2).clip(0, 1) * (model.rows > 0)
