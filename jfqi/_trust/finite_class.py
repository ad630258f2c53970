"""Trained Q-functions, of any library and on any states, as a finite class."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jfqi._base import Array, Bool, Flag, Float, InputError, checks, record
from jfqi._base.loops import bucket, distinct_rows, pad_rows
from jfqi._fqi.functions import QFunction
from jfqi._model.bellman import state_values
from jfqi._model.data import Dataset, require_log
from jfqi._model.labels import Labels, mend_labels
from jfqi._trust.foreign import as_candidate

MAX_VALUES = 2**30


@record
class Candidates:
    """Q-functions and a log, reduced to all that a Bellman loss reads of them.

    Pass `F` and `data` together to `empirical_loss`, `empirical_update`, `fqi` or `select`: every loss is that
    of the original functions on the original log.

    Attributes:
        F: A place holds f(s, a) for a logged pair, or the max of f(s′, ·) for a next state. Some spare places
            follow, so that logs of similar size share a compilation.
        data: The log, with places for states and one action.
        filled: Where a candidate gave -inf. There `F` has the least of its other values, outliers aside.
    """

    F: Float[np.ndarray, "N places 1"]
    data: Dataset
    filled: Bool[np.ndarray, "N places 1"]


def candidates(functions: Iterable[Any], data: Dataset, *, batch_size: int = 8192) -> Candidates:
    """Evaluates Q-functions on a log's distinct states, in batches and under the caller's own JAX flags.

    A value of -inf keeps an action out of the max. Where the log takes that action all the same, or a next
    state has no other, it is read as the least value that the candidate has on the log, outliers aside.
    NaN and +inf are errors.

    - A `Fit`, its iterates and its `q` are matched to the log by label and by feature name, and refused if they lack
      a state, a logged action or a feature. An action that only they know stays in their max.
    - Any other function, or for ids a table `[S, A]`, is in the log's ids and order of features.
    - A PyTorch module may be plain, scripted, frozen, or from `torch.export`, whose program will also do. It runs on
      its own device, in its own precision and batch size, with dropout off. One that was exported or traced with
      dropout on is refused.
    - A d3rlpy algorithm with discrete actions is read by `predict_value`, for each action.
    - Any other object is read by its `predict`. A scikit-learn model that was fitted on a frame gets its columns by
      name.

    Args:
        functions: Each maps states (ids `[m]` or features `[m, d]`, as NumPy) to `[m, A]`.
        data: The log.
        batch_size: The most states in one call.

    >>> from jfqi import empirical_update
    >>> data = Dataset(state=[[0.5]], action=[0], reward=[1.0], next_state=[[1.0]])
    >>> found = candidates([lambda x: 0 * x, lambda x: 2 * x, lambda x: 4 * x], data)
    >>> empirical_update(found.F, found.F, found.data, gamma=0.5).index.tolist()
    [1, 2, 2]
    """
    require_log(data)
    checks.require_concrete("Candidates are evaluated on the host", data)
    batch_size = checks.as_count("batch_size", batch_size)
    if isinstance(functions, Mapping | str) or not isinstance(functions, Iterable):
        raise InputError(f"Pass a list of Q-functions, not one {type(functions).__name__}.")
    functions = list(functions)
    if not functions:
        raise InputError("There are no candidates: pass at least one Q-function.")
    data = jax.device_get(data)
    visited = np.concatenate([data.state, data.next_state[~data.done]])
    first, where = distinct_rows(visited) if data.has_features else np.unique(visited, True, True)[1:]
    states = visited[first]
    allowed = np.ones((len(states), data.action.max() + 1), bool)
    if data.allowed is not None:
        checks.require_ids("The log's states", states, len(data.allowed))
        allowed = np.asarray(data.allowed)[states]
    actions = allowed.shape[1]
    pairs, pair_place = np.unique(where[: len(data)] * actions + data.action, return_inverse=True)
    pair_state, pair_action = np.divmod(pairs, actions)
    followers, follower_place = np.unique(where[len(data) :], return_inverse=True)
    places = len(pairs) + len(followers)
    thing = f"{len(functions):,} candidates × {places:,} logged pairs and next states"
    checks.require_at_most(thing, len(functions) * places, MAX_VALUES, "Pass fewer candidates, or part of the log.")

    F = np.zeros((len(functions), bucket(places), 1))
    filled = np.zeros(F.shape, bool)
    width = None if data.allowed is None else actions
    for index, given in enumerate(functions):
        name = f"Candidate {index}"
        function = as_candidate(name, given, data.labels)
        q = _evaluate(name, function, data.labels, states, allowed.any(1), batch_size)
        column = data.labels.actions.ids_in((function.labels or data.labels).actions, actions)
        is_known = (column >= 0) & (column < q.shape[1])
        if function.labels is None and q.shape[1] != (width := width or max(q.shape[1], actions)):
            raise InputError(f"{name} gives {q.shape[1]} action values, but there are {width} actions.")
        for action in pair_action[~is_known[pair_action]][:1]:
            raise InputError(f"{name} has no action {data.labels.actions[action]!r}. {mend_labels('actions')}")
        # An action that only the candidate knows stays in its max. NumPy reduces a short last axis slowly.
        playable = np.tile(allowed.any(1), (q.shape[1], 1)).T
        playable[:, column[is_known]] = allowed[:, is_known]
        best = state_values(np.asfortranarray(q), playable)
        values = np.concatenate([q[pair_state, column[pair_action]], best[followers]])
        barred = np.isneginf(values)
        if barred.all():
            raise InputError(f"{name} is -inf on the whole log, so it cannot be scored; leave it out.")
        if barred.any():
            values[barred] = _least_ordinary(np.unique(values[~barred]))
        F[index, :places, 0] = values
        filled[index, :places, 0] = barred

    next_place = np.zeros(len(data), np.int32)
    next_place[~data.done] = len(pairs) + follower_place
    # A log that was read keeps its summary, which says whether bounds may rest on it, but not its labels.
    columns: dict[str, Any] = {"state": pair_place, "action": 0 * data.action, "next_state": next_place}
    return Candidates(F, dataclasses.replace(data, **columns, allowed=None, labels=Labels()), filled)


def outlier_gap(gaps: Float[np.ndarray, " _"], grain: float) -> float:
    """The least gap between values that dwarfs `grain` and all smaller gaps together; inf if there is none."""
    gaps = np.sort(gaps)
    smaller = grain + np.append(np.float64(0), gaps[:-1]).cumsum()
    return gaps[(gaps > 8 * smaller) & (smaller > 0)].min(initial=np.inf) if len(gaps) else np.inf


def _least_ordinary(values: Float[np.ndarray, " _"]) -> float:
    """The least of some rising values that no outlier's gap parts from the middle one."""
    gaps = np.diff(values)
    is_cut = gaps >= outlier_gap(gaps, np.sort(abs(values))[(len(values) - 1) // 2])
    return values[np.flatnonzero(np.append(True, is_cut[: len(values) // 2]))[-1]]


def _evaluate(
    name: str, function: QFunction, labels: Labels, states: Array, needed: Flag, batch_size: int
) -> Float[np.ndarray, "m A"]:
    """The values at a log's states, of the candidate's own actions."""
    own = labels.states_in(function.labels or labels, states, name, needed)
    if states.ndim == 1:
        own = np.where(needed, own, 0)
    if function.table is not None and states.ndim == 2:
        raise InputError(f"{name} must be a function from states to [m, A], or for state ids a table [S, A].")
    if function.table is not None:
        rows = len(function.table)
        if own.max() >= rows:
            missing = labels.states[states[own.argmax()]]
            raise InputError(f"{name} is a table of {rows} states, but the log has state {missing}.")
        if function.labels is None and len(labels.states) not in (0, rows):
            raise InputError(f"{name} is a table of {rows} states without labels; the log has {len(labels.states)}.")
    parts = []
    for batch in np.split(own, range(batch_size, len(own), batch_size)):
        # Padded, batches of similar size share a compilation. A fit runs in float64, and all else as the caller has it.
        padded = pad_rows(batch, min(bucket(len(batch)), batch_size)).copy()
        values: Any = function.model(padded) if function.labels is None else function(ids=padded)
        if hasattr(values, "detach"):
            values = values.detach().cpu().double().numpy()
        values = checks.as_numbers(name, values, np.float64)
        if values.ndim != 2 or len(values) != len(padded):
            raise InputError(f"{name} gave shape {values.shape} for {len(padded)} states, but must give [m, A].")
        parts.append(values[: len(batch)])
    q = np.concatenate(parts)
    checks.require(
        q < np.inf,
        lambda s, a: (
            f"{name} is {q[s, a]} in state {labels.state(states[s])}, action {(function.labels or labels).actions[a]}. "
            "If its training diverged, leave it out."
        ),
    )
    return q
