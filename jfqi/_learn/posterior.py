"""Empirical Bayes inside the backup: how much of each action's lead over its state's mean is to be believed."""

from typing import NamedTuple

import numpy as np

from jfqi._learn.counted import ByPair, ByState, Counted, ratio

_PRIOR_ROWS = 4.0


class Posterior(NamedTuple):
    """Beliefs about the action values.

    Attributes:
        mean: Of each pair's value.
        trust: The weight that its own rows have in that.
        pool: The weights, within each state, of the mean toward which it is pulled.
        noise: The variance of one of its targets.
        diversity: The variance of true values around their state's mean.
    """

    mean: ByPair
    trust: ByPair
    pool: ByPair
    noise: ByPair
    diversity: ByPair


def noise_of(model: Counted, values: ByState) -> ByPair:
    """The variance of each pair's targets, pooled toward its state's, and that toward the log's."""
    cells = model.cells
    freedom = np.maximum(model.number - 1, 0)
    squares = model.number * model.spread(values)
    overall = squares.sum() / max(freedom.sum(), 1)
    local = (cells.by_state(squares) + _PRIOR_ROWS * overall) / (cells.by_state(freedom) + _PRIOR_ROWS)
    return (squares + _PRIOR_ROWS * local[cells.state]) / (freedom + _PRIOR_ROWS)


def posterior(model: Counted, values: ByState) -> Posterior:
    cells = model.cells
    target = model.backup(values)
    noise = noise_of(model, values)
    error = ratio(noise, model.number)
    pool = model.behaviour
    centre = cells.by_state(pool * target)[cells.state]
    gap = target - centre
    excess = model.rows @ (gap**2 - error * (1 - pool))
    diversity = np.full(len(gap), max(excess / max(model.rows @ (1 - pool), 1), 1e-3 * error.mean()))
    trust = (1 - ratio(error, error + diversity)) * (model.rows > 0)
    return Posterior(centre + trust * gap, trust, pool, noise, diversity)
