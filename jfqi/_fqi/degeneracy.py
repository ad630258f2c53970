"""Telling a fit that ignores the state, or the action, from a log in which that makes no difference."""

import numpy as np

from jfqi._base import EPS, Array, Bool, Float, Int
from jfqi._base.precision import namespace
from jfqi._model.bellman import mask_barred, state_values

# Values that differ by less than this share of their size differ only by rounding.
_TIE = 64 * EPS
# A fit is flat if its values span less than this share of its targets' standard deviation.
_FLAT = 0.01
# A difference counts once it is this many standard errors.
_SIGNIFICANT = 4
_MOST_ROWS = 2**15
_PROBES = 256


def are_best(q: Float[Array, "m A"], playable: Bool[Array, "m A"]) -> Bool[Array, "m A"]:
    """The actions that have their state's highest value, up to rounding."""
    best = state_values(q, playable)[:, None]
    return playable & (best - q <= _TIE * namespace(best).abs(best) + np.finfo(np.float64).tiny)


def all_tie(q: Float[Array, "m A"], playable: Bool[Array, "m A"]) -> Bool[Array, " m"]:
    """The states that offer a choice, and give every action the same value."""
    return (playable.sum(1) > 1) & (are_best(q, playable) == playable).all(1)


def is_mostly_tied(q: Float[Array, "m A"], playable: Bool[Array, "m A"]) -> bool:
    return bool(2 * all_tie(q, playable).sum() > (playable.sum(1) > 1).sum())


@np.errstate(over="ignore", invalid="ignore")
def is_flat(q: Float[Array, "m A"], playable: Bool[Array, "m A"], targets: Float[Array, " n"]) -> bool:
    """Whether each action has all but the same value in every state."""
    span = mask_barred(q, playable).max(0) + mask_barred(-q, playable).max(0)
    unit = np.abs(targets).max() or 1.0
    return bool(span.max() < _FLAT * unit * (targets / unit).std())


def sample_rows(count: int) -> Int[Array, " _"]:
    """Enough rows for the tests below, in an order that owes nothing to time."""
    return np.random.default_rng(0).choice(count, min(count, _MOST_ROWS), replace=False)


def states_matter(states: Array, action: Int[Array, " n"], targets: Float[Array, " n"]) -> bool:
    """Whether, for one action, rows that are neighbours along some feature have similar targets."""
    ranks = _ranks(targets)
    ranks -= (np.bincount(action, ranks) / np.maximum(np.bincount(action), 1))[action]
    orders = (np.lexsort((column, action)) for column in states.reshape(len(states), -1).T)
    return any(_is_positive(ranks[order[1:]] * ranks[order[:-1]]) for order in orders)


@np.errstate(over="ignore", invalid="ignore")
def actions_matter(states: Array, action: Int[Array, " n"], outcomes: Float[Array, "n _"], rows: Array) -> bool:
    """Whether at these `rows` some outcome depends on the action.

    Each is compared with the nearest row that took another action, and with a row that took its own and is no nearer.
    If the actions are alike, the first tends to have the closer outcome, however the behaviour chose.
    """
    points = np.column_stack([_ranks(column) for column in states.T]) if states.ndim == 2 else None
    rng = np.random.default_rng(0)
    signs = []
    for row in rows[:_PROBES]:
        distance = 1.0 * (states != states[row]) if points is None else np.square(points - points[row, None]).sum(1)
        is_other = action != action[row]
        nearest = distance[is_other].min(initial=np.inf)
        is_own = ~is_other & (distance >= nearest)
        is_own[row] = False
        if is_own.any():
            other = rng.choice(np.flatnonzero(is_other & (distance == nearest)))
            own = rng.choice(np.flatnonzero(is_own & (distance == distance[is_own].min())))
            signs.append(np.sign(abs(outcomes[other] - outcomes[row]) - abs(outcomes[own] - outcomes[row])))
    return any(map(_is_positive, np.transpose(signs)))


def _ranks(values: Array) -> Float[Array, " n"]:
    """Equal values share a rank."""
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[place]


def _is_positive(terms: Float[Array, " _"]) -> bool:
    return bool(terms.sum() > _SIGNIFICANT * np.sqrt(np.square(terms).sum()))
