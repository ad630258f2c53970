"""A user's file of transition probabilities, as an `MDP`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jfqi._base import Array, InputError, checks, record, static
from jfqi._io.files import FilePath, format_of, read_arrays, read_table
from jfqi._io.labels import encode, positions
from jfqi._io.names import Names, Parts, plain, quoted
from jfqi._io.table import Table
from jfqi._model.labels import Labels
from jfqi._model.labels import Names as Ids
from jfqi._model.mdp import MDP, require_table_fits

_ARRAYS = {
    "P": ("p", "t", "transitions", "transition", "transitionmatrix"),
    "R": ("r", "rewards", "reward"),
    "start": ("start", "d0", "initial"),
    "terminal": ("terminal", "terminals"),
    "allowed": ("allowed",),
}


@record
class Model(MDP):
    """An `MDP` that remembers the user's labels.

    Attributes:
        states: The label of each state id.
        actions: The label of each action id.
        unused_columns: The file's columns that play no part.
    """

    unused_columns: tuple[str, ...] = static(repr=False)

    @property
    def states(self) -> tuple[Any, ...]:
        return self.labels.states.labels

    @property
    def actions(self) -> tuple[Any, ...]:
        return self.labels.actions.labels


def read_mdp(
    path: FilePath,
    *,
    gamma: Array,
    start: Any = None,
    state: Names = None,
    action: Names = None,
    next_state: Names = None,
    probability: str | None = None,
    reward: str | None = None,
    done: str | None = None,
    ignore: Names = None,
    layout: str | None = None,
    exact_labels: bool = False,
    encoding: str = "utf-8",
    decimal: str | None = None,
) -> Model:
    """Reads a model from a table with one row for each outcome, or from the arrays P and R of an npz or HDF5 file.

    In a table, repeated rows add up, a pair with no row is barred, and a state with no row is terminal.
    Probabilities that do not sum to 1 are refused, never rescaled.

    Args:
        path: A local file; its suffix names the format.
        gamma: The discount, in [0, 1].
        start: The label of the first state, or a mapping from labels to probabilities. By default it is
            uniform over non-terminal states.
        state: The column of the state that is left, if its name is not a usual one.
        action: Likewise.
        next_state: Likewise.
        probability: Likewise.
        reward: Likewise.
        done: Likewise, for the optional flags of outcomes that end the episode.
        ignore: Columns to set aside.
        layout: For arrays, the order of P's axes: "sas" or "ass". It is needed only if S = A.
        exact_labels: Whether labels such as "a" and "A" are different ones.
        encoding: Of a text file.
        decimal: "." or ",", where numbers such as 1,234 cannot tell.
    """
    path, gamma = Path(path), checks.as_gamma(gamma)
    if format_of(path) in ("npz", "HDF5"):
        arrays, unread = read_arrays(path)
        if any(np.ndim(array) == 3 for array in arrays.values()):
            return _of_arrays(str(path), arrays, unread, gamma, start, layout)
    named: dict[str, Names] = {"state": state, "action": action, "next_state": next_state}
    named |= {"probability": probability, "reward": reward, "done": done, "ignore": ignore}
    table = read_table(path, named, encoding, decimal)
    return _of_table(table, Parts(table.source, table.frame.columns, named, table.unread), gamma, start, exact_labels)


def _of_table(table: Table, parts: Parts, gamma: Array, start: Any, exact: bool) -> Model:
    chance, paid = parts.need("probability")[0], parts.need("reward")[0]
    acting, leaving, entering = parts.need("action"), parts.states()[0], parts.need("next_state")
    probability, reward, done = table.finite(chance), table.finite(paid), table.flags(parts.find("done"))
    states, (state, next_state) = encode(table, [leaving, entering], exact)
    actions, (action,) = encode(table, [acting], exact)
    table.require(probability >= 0, chance, "a probability cannot be negative")
    table.require(state >= 0, leaving[0], "each outcome needs a state")
    table.require(action >= 0, acting[0], "each outcome needs an action")
    table.require((next_state >= 0) | done, entering[0], "an outcome that is not flagged as done needs a next state")

    shape = require_table_fits((len(states), len(actions)))
    pair = state * shape[1] + action
    total = np.bincount(pair, probability)[pair]
    wrong = np.abs(total - 1) > checks.SUM_TOLERANCE
    if wrong.any():
        row = int(np.argmax(wrong))
        where = table.place(*np.flatnonzero(pair == pair[row])[:6])
        problem = f"probabilities sum to {total[row]:.8g}, not 1 ({where})."
        if total[row] == 0:
            problem = (
                f"every probability is 0 ({where}). If the action is barred, leave out its rows; "
                "if the state is terminal, leave out all the rows that start from it."
            )
        elif parts.unused and total[row] > 1:
            problem += f" Not used: column {quoted(parts.unused)}. If it tells models apart, keep one model's rows."
        raise InputError(f"{table.source}: state {states[state[row]]}, action {actions[action[row]]}: {problem}")

    outcomes = (state, action, np.where(next_state < 0, state, next_state), probability, reward, done)
    mdp = MDP.from_outcomes(*outcomes, gamma=gamma, start=start_law(table.source, start, states), shape=shape)
    return _labelled(mdp, states, actions, (*parts.unused, *table.unread))


def _of_arrays(
    source: str, arrays: dict[str, Array], unread: dict[str, str], gamma: Array, start: Any, layout: str | None
) -> Model:
    found = {}
    for part, usual in _ARRAYS.items():
        names = [name for name in (*arrays, *unread) if plain(name) in usual]
        if len(names) > 1 or (not names and part in ("P", "R")):
            raise InputError(f"{source}: exactly one array must be named {part}, but there are {quoted(arrays)}.")
        if names and names[0] in unread:
            raise InputError(f"{source}: {names[0]!r} {unread[names[0]]}.")
        if names:
            found[part] = arrays.pop(names[0])
    shape = np.shape(found["P"])
    if len(shape) != 3:
        raise InputError(f"{source}: P has shape {shape}, but must be [S, A, S] or [A, S, S].")
    if layout is None and shape[0] == shape[1] > 1:
        raise InputError(
            f"{source}: P has shape {shape}, which cannot tell states from actions. "
            "Say layout='sas' for [S, A, S], or layout='ass' for [A, S, S]."
        )
    if start is not None:
        found["start"] = start_law(source, start, tuple(range(shape[2])))
    try:
        mdp = MDP.from_arrays(**found, gamma=gamma, layout=layout or ("sas" if shape[0] == shape[2] else "ass"))
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
    return _labelled(mdp, tuple(range(mdp.num_states)), tuple(range(mdp.num_actions)), (*arrays, *unread))


def start_law(source: str, start: Any, states: tuple[Any, ...]) -> Array:
    """The law `[S]` that a label, or a mapping from labels to probabilities, stands for; None for None."""
    if start is None:
        return None
    weights = start if isinstance(start, Mapping) else {str(start): 1.0}
    ids = positions(weights, states)
    if (ids < 0).any():
        absent = list(weights)[int(np.argmin(ids))]
        raise InputError(f"{source}: the start {absent!r} is not one of its states: {quoted(states)}.")
    return np.bincount(ids, list(weights.values()), len(states))


def _labelled(mdp: MDP, states: tuple[Any, ...], actions: tuple[Any, ...], unused: tuple[str, ...]) -> Model:
    return Model(
        mdp.outcomes,
        mdp.mean_reward,
        mdp.allowed,
        mdp.start,
        mdp.gamma,
        unused,
        labels=Labels(Ids(states), Ids(actions)),
    )
