"""Trained Q-functions, of any library and on any states, as a finite class."""

import dataclasses
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jfqi._base import Array, InputError, checks, record
from jfqi._base.precision import is_concrete
from jfqi._model.data import Dataset
from jfqi._model.labels import Labels

MAX_VALUES = 2**30


@record
class Candidates:
    """Q-functions and a log, reduced to all that a Bellman loss reads of them.

    Pass `F` and `data` together to `empirical_loss`, `empirical_update`, `fqi` or `select`: every loss is that
    of the original functions on the original log.

    Attributes:
        F: `[N, places, 1]`. A place holds f(s, a) for a logged pair, or the max of f(s′, ·) for a next state.
        data: The log, with places for states and one action.
        filled: Where a candidate gave -inf, `[N, places, 1]`. There `F` has the least of its other values.
    """

    F: Array
    data: Dataset
    filled: Array


def candidates(functions: Iterable[Any], data: Dataset, *, batch_size: int = 8192) -> Candidates:
    """Evaluates Q-functions on a log's distinct states, in batches and under the caller's own JAX flags.

    A value of -inf keeps an action out of the max. Where the log takes that action all the same, or a next
    state has no other, it is read as the least value that the candidate has on the log.

    Args:
        functions: Each maps states (ids `[m]` or features `[m, d]`, as NumPy) to `[m, A]`. It is a callable, a
            PyTorch module, an object with `predict` such as a `Fit`, or for ids a table `[S, A]`.
        data: The log.
        batch_size: The most states in one call.

    >>> from jfqi import empirical_update
    >>> data = Dataset(state=[[0.5]], action=[0], reward=[1.0], next_state=[[1.0]])
    >>> found = candidates([lambda x: 0 * x, lambda x: 2 * x, lambda x: 4 * x], data)
    >>> empirical_update(found.F, found.F, found.data, gamma=0.5).index.tolist()
    [1, 2, 2]
    """
    if not isinstance(data, Dataset):
        raise InputError(f"The log must be a jfqi.Dataset, not a {type(data).__name__}.")
    if not is_concrete(data) or data.action.ndim != 1:
        raise InputError("Candidates are evaluated on one concrete log; call this outside jit and vmap.")
    if not isinstance(functions, Iterable):
        raise InputError(f"Pass a list of Q-functions, not one {type(functions).__name__}.")
    functions, batch_size = list(functions), checks.as_count("batch_size", batch_size)
    if not functions:
        raise InputError("There are no candidates: pass at least one Q-function.")
    done, action = np.asarray(data.done), np.asarray(data.action)
    states, where = _distinct(np.concatenate([np.asarray(data.state), np.asarray(data.next_state)[~done]]))
    least_actions = int(action.max()) + 1
    pairs, pair_place = np.unique(where[: len(data)] * least_actions + action, return_inverse=True)
    followers, follower_place = np.unique(where[len(data) :], return_inverse=True)
    size = (len(functions), len(pairs) + len(followers), 1)
    if size[0] * size[1] > MAX_VALUES:
        raise InputError(
            f"{size[0]:,} candidates × {size[1]:,} logged pairs and next states is over the limit of "
            f"{MAX_VALUES:,} values. Pass fewer candidates, or part of the log."
        )
    allowed = None
    if data.allowed is not None:
        checks.require_ids("The log's states", states, len(data.allowed))
        allowed = np.asarray(data.allowed)[states[followers]]

    F, filled, actions = np.empty(size), np.empty(size, bool), None if allowed is None else allowed.shape[1]
    at_pairs = divmod(pairs, least_actions)
    for index, function in enumerate(functions):
        q = _evaluate(f"Candidate {index}", function, states, batch_size)
        actions = actions or max(q.shape[1], least_actions)
        if q.shape[1] != actions:
            raise InputError(f"Candidate {index} gives {q.shape[1]} action values, but there are {actions} actions.")
        values = np.concatenate([q[at_pairs], _best(q[followers], allowed)])
        barred = np.isneginf(values)
        if barred.all():
            raise InputError(f"Candidate {index} is -inf on the whole log, so it cannot be scored; leave it out.")
        F[index, :, 0], filled[index, :, 0] = np.where(barred, values[~barred].min(), values), barred

    next_place = np.zeros(len(data), np.int32)
    next_place[~done] = len(pairs) + follower_place
    # A log that was read keeps its summary, which says whether bounds may rest on it, but not its labels.
    renumbered = {"state": pair_place, "action": 0 * action, "next_state": next_place, "done": done, "allowed": None}
    return Candidates(F, dataclasses.replace(data, **renumbered, labels=Labels()), filled)


def _distinct(states: Array) -> tuple[Array, Array]:
    """The distinct ids or rows of features, and the place of each state among them."""
    keys = states if states.ndim == 1 else np.ascontiguousarray(states).view(f"V{states[0].nbytes}")[:, 0]
    _, first, where = np.unique(keys, return_index=True, return_inverse=True)
    return states[first], where


def _best(q: Array, allowed: Array) -> Array:
    # NumPy reduces a short last axis slowly.
    columns = np.ascontiguousarray(q.T)
    if allowed is None:
        return columns.max(0)
    return np.where(allowed.any(1), np.where(allowed.T, columns, -np.inf).max(0), 0)


def _evaluate(name: str, function: Any, states: Array, batch_size: int) -> Array:
    call, parts = _as_callable(name, function, states), []
    for start in range(0, len(states), batch_size):
        batch = states[start : start + batch_size].copy()
        values = call(batch)
        if hasattr(values, "detach"):
            values = values.detach().cpu().double().numpy()
        values = checks.as_numbers(name, values).astype(np.float64)
        if values.ndim != 2 or len(values) != len(batch):
            raise InputError(f"{name} gave shape {values.shape} for {len(batch)} states, but must give [m, A].")
        parts.append(values)
    q = np.concatenate(parts)
    checks.require(
        q < np.inf,
        lambda s, a: f"{name} is {q[s, a]} in state {states[s]}, action {a}. If its training diverged, leave it out.",
    )
    return q


def _as_callable(name: str, function: Any, states: Array) -> Callable[[Array], Any]:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(function, torch.nn.Module):
        return lambda batch: _call_module(torch, function, batch)
    if hasattr(function, "predict") or callable(function):
        return getattr(function, "predict", function)
    table = checks.as_numbers(name, function)
    if table.ndim != 2 or states.ndim != 1:
        raise InputError(f"{name} must be a function from states to [m, A], or for state ids a table [S, A].")
    if states[-1] >= len(table):
        raise InputError(f"{name} is a table of {len(table)} states, but the log has state {states[-1]}.")
    return table.__getitem__


def _call_module(torch: Any, module: Any, batch: Array) -> Any:
    """On the module's device and in its precision, with dropout off. Its training flags are put back."""
    like = next(module.parameters(), torch.empty(0))
    inputs = torch.as_tensor(batch).to(like.device, like.dtype if batch.ndim == 2 else torch.int64)
    modes = [(part, part.training) for part in module.modules()]
    try:
        with torch.no_grad():
            return module.eval()(inputs)
    finally:
        for part, training in modes:
            part.training = training
