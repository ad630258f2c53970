"""The textbook's model of a log, and a short cut to its optimum."""

import numpy as np

from jfqi._learn.chain import iterated
from jfqi._learn.counted import Actions, ByPair, ByState, Counted
from jfqi._model.counts import Counts
from jfqi._model.labels import Labels
from jfqi._model.mdp import MDP
from jfqi._model.outcomes import Outcomes
from jfqi.regressors._table import CountedModel

_LEAST_STATES = 2000
_MOST_ROUNDS = 15
_ROUGH = 1e-3
_FINE = 1e-12
# The bound on each value's error, relative to the size of its terms.
_ACCURACY = 1e-7


def textbook_model(model: Counted, labels: Labels) -> MDP:
    cells = model.cells
    done = cells.target == cells.shape[0]
    flat = (cells.state * cells.shape[1] + cells.action).astype(np.int32)
    outcomes = Outcomes(flat[cells.pair], cells.target * ~done, model.moves.data, model.cell_reward, done, cells.shape)
    counts = Counts(outcomes, cells.table(model.rows, 0), np.ones(cells.shape, bool), np.float64(0), labels=labels)
    return CountedModel.of(counts, model.gamma, None).mdp


def clear_optimum(model: Counted) -> tuple[Actions, ByPair, ByState] | None:
    """Policy iteration by Krylov steps alone, which spares a large model the exact planner's eliminations.

    Returns:
        The actions, q and values; None unless the Bellman residual proves every value accurate.
    """
    cells = model.cells
    if cells.shape[0] < _LEAST_STATES or model.gamma == 1:
        return None
    acts = model.state_rows > 0
    floor = np.zeros(len(acts))
    if not acts.all():
        floor[~acts] = np.asarray(textbook_model(model, Labels()).mean_reward)[~acts, 0]
    values: ByState | None = floor
    chosen = _first_best(model, model.reward, 0)
    tolerance = _ROUGH
    for _ in range(_MOST_ROUNDS):
        values = _values(model, chosen, floor, values, tolerance)
        if values is None:
            return None
        q = model.backup(values)
        previous = chosen
        chosen = _first_best(model, q, 0)
        is_changed = q[chosen] - q[previous] > _FINE * np.abs(values).max()
        if tolerance == _FINE and not is_changed.any():
            return _verified(model, q, values, floor)
        tolerance = max(min(_ROUGH * is_changed.mean(), tolerance / 4), _FINE)
    return None


def _verified(model: Counted, q: ByPair, values: ByState, floor: ByState) -> tuple[Actions, ByPair, ByState] | None:
    """A value that is tiny beside the others, as far from any reward, needs the exact planner."""
    cells = model.cells
    acts = model.state_rows > 0
    best = floor.copy()
    best[acts] = q[_first_best(model, q, 0)]
    error = np.abs(best - values).max() / (1 - model.gamma)
    size = cells.highest(np.abs(model.reward) + np.abs(q - model.reward))
    if not error < _ACCURACY * size[acts].min():
        return None
    action = np.full(len(acts), -1, np.int32)
    action[acts] = cells.action[_first_best(model, q, error + _FINE * np.abs(q))]
    return action, q, best


def _first_best(model: Counted, q: ByPair, slack: ByPair | float) -> np.ndarray:
    """The first pair that is within `slack` of the best, in each state that has rows."""
    cells = model.cells
    q = np.where(model.rows > 0, q, -np.inf)
    best = np.flatnonzero((model.rows > 0) & (q + slack >= cells.highest(q)[cells.state]))
    return best[np.diff(cells.state[best], prepend=-1) > 0]


def _values(
    model: Counted, pairs: np.ndarray, floor: ByState, guess: ByState | None, tolerance: float
) -> ByState | None:
    states = model.cells.state[pairs]
    moves = model.moves[pairs]
    side = floor.copy()
    side[states] = model.reward[pairs]

    def onward(values: ByState) -> ByState:
        result = np.zeros(len(values))
        result[states] = moves @ np.append(model.gamma * values, 0)
        return result

    return iterated(onward, side, guess, tolerance)
