"""A user's file of transition probabilities, as an `MDP`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jfqi._base import ArrayLike, Float, InputError, checks, record, static
from jfqi._base.errors import option, quoted
from jfqi._io.files import ARCHIVES, FilePath, format_of, read_arrays, read_sheet
from jfqi._io.labels import encode, require_label, state_columns
from jfqi._io.moves import Visited
from jfqi._io.names import ColumnNames, Parts, listed, plain
from jfqi._io.sheet import Sheet
from jfqi._io.suspects.endings import ENDING_WORDS, refuse_model_flags
from jfqi._io.suspects.spare import has_word, spare_columns
from jfqi._model.labels import Labels, Names
from jfqi._model.mdp import MDP, require_table_fits

_ARRAYS = {
    "P": ("p", "t", "transitions", "transition", "transitionmatrix"),
    "R": ("r", "rewards", "reward"),
    "start": ("start", "d0", "initial"),
    "terminal": ("terminal", "terminals"),
    "allowed": ("allowed",),
    "continues": (),
}


@record
class Model(MDP):
    """An `MDP` that remembers the user's labels.

    Attributes:
        unused_columns: The file's columns that play no part.
    """

    unused_columns: tuple[str, ...] = static(repr=False)


def read_mdp(
    path: FilePath,
    *,
    gamma: ArrayLike,
    start: object = None,
    state: ColumnNames = None,
    action: ColumnNames = None,
    next_state: ColumnNames = None,
    probability: str | None = None,
    reward: str | None = None,
    done: ColumnNames = None,
    continues: str | None = None,
    allowed: str | None = None,
    ignore: ColumnNames = None,
    layout: str | None = None,
    exact_labels: bool = False,
    encoding: str = "utf-8",
    decimal: str | None = None,
) -> Model:
    """Reads a model from a table with one row for each outcome, or from the arrays P and R of an archive.

    In a table, repeated rows add up, a pair with no row is barred, and a state with no row is terminal.
    Probabilities that do not sum to 1 are refused, never rescaled.

    Args:
        path: A local file; its suffix names the format.
        gamma: The discount, in [0, 1].
        start: The label of the first state, or a mapping from labels to probabilities. By default it is
            uniform over non-terminal states.
        state: The column of the state that is left, if its name is not a usual one; likewise `action`,
            `next_state`, `done`, `continues` and `ignore`, as in `LogOptions`.
        probability: The column of the probability, or the array P.
        reward: The column of the reward, or the array R.
        allowed: The column, or the array, of flags that are false where an action is barred.
        layout: The order of P's axes: "sas", "ass", or MATLAB's "ssa". It is needed only if S = A.
        exact_labels: Whether "a" and "A" are different labels, and NA among numbers is a label.
        encoding: Of a text file.
        decimal: "." or ",", where numbers such as 1,234 cannot tell.
    """
    path = Path(path)
    gamma = checks.as_gamma(gamma)
    named: dict[str, ColumnNames] = {"state": state, "action": action, "next_state": next_state, "reward": reward}
    named |= {"probability": probability, "done": done, "continues": continues, "allowed": allowed, "ignore": ignore}
    if format_of(path) in ARCHIVES:
        arrays, unread = read_arrays(path)
        if any(np.ndim(array) == 3 or _is_cell_of_matrices(array) for array in arrays.values()):
            return _of_arrays(path, arrays, unread, named, gamma, start, layout)
    sheet = read_sheet(path, named, encoding, decimal)
    parts = sheet.parts(named)
    for part in ("probability", "reward", "action"):
        parts = parts.finding(part, needed=True)
    parts = parts.finding_states().finding("next_state", needed=True).finding("done")
    return _of_sheet(sheet, parts, gamma, start, exact_labels)


def _of_sheet(sheet: Sheet, parts: Parts, gamma: ArrayLike, start: object, exact: bool) -> Model:
    probability = sheet.finite(parts["probability"][0])
    reward = sheet.finite(parts["reward"][0])
    done = sheet.endings(parts)
    sheet, columns = state_columns(sheet, parts, as_labels=True)
    states, (state, next_state) = encode(sheet, columns, exact)
    actions, (action,) = encode(sheet, [parts["action"]], exact)
    labels = Labels(states, actions)
    sheet.require(probability >= 0, parts["probability"][0], "a probability cannot be negative")
    require_label(sheet, state >= 0, columns[0][0], "each outcome needs a state")
    require_label(sheet, action >= 0, parts["action"][0], "each outcome needs an action")
    require_label(sheet, (next_state >= 0) | done, columns[1][0], "an outcome that is not done needs a next state")

    shape = require_table_fits((len(states), len(actions)))
    pair = state * shape[1] + action
    total = np.bincount(pair, probability)[pair]
    kept = sheet.flags(parts["allowed"]) | (not parts["allowed"])
    if parts["allowed"]:
        sheet.require(kept | ~np.isin(pair, pair[kept]), parts["allowed"][0], "other rows allow this action here")
    wrong = kept & (np.abs(total - 1) > checks.SUM_TOLERANCE)
    if wrong.any():
        row = int(np.argmax(wrong))
        where = sheet.place(*np.flatnonzero(pair == pair[row])[:6])
        problem = f"probabilities sum to {total[row]:.8g}, not 1 ({where})."
        if total[row] == 0:
            problem = (
                f"every probability is 0 ({where}). If the action is barred, leave out its rows. If it pays its reward "
                "and ends the episode, give it probability 1 and a terminal next state: a new label, with no rows."
            )
        elif parts.unused and total[row] > 1:
            problem += f" Not used: column {quoted(parts.unused)}. If it tells models apart, keep one model's rows."
        raise InputError(f"{sheet.source}: {labels.pair(state[row], action[row])}: {problem}")
    rows = np.flatnonzero(kept)
    visited = Visited(state[rows], next_state[rows], ~done[rows], states)
    refuse_model_flags(parts, spare_columns(sheet, parts), rows, visited, pair[rows])

    outcomes = (state, action, np.where(next_state < 0, state, next_state), probability, reward, done)
    law = start_law(sheet.source, start, states)
    mdp = MDP.from_outcomes(*(column[rows] for column in outcomes), gamma=gamma, start=law, shape=shape)
    return _labelled(mdp, labels, (*parts.unused, *sheet.unread))


def _is_cell_of_matrices(array: Any) -> bool:
    """MATLAB's way to hold one matrix, often sparse, for each action."""
    return isinstance(array, np.ndarray) and array.dtype == object and array.size > 0 and np.ndim(array.flat[0]) == 2


def _of_arrays(
    path: Path,
    arrays: dict[str, Any],
    unread: dict[str, str],
    named: Mapping[str, ColumnNames],
    gamma: ArrayLike,
    start: object,
    layout: str | None,
) -> Model:
    found = {}
    chosen = {"P": "probability", "R": "reward", "terminal": "done", "allowed": "allowed", "continues": "continues"}
    if isinstance(named["done"], Mapping):
        raise InputError(f"{path}: among arrays, done names one of flags, and takes no values.")
    for part, usual in _ARRAYS.items():
        wanted = set(map(plain, listed(named.get(chosen.get(part, "")))))
        names = [name for name in (*arrays, *unread) if plain(name) in (wanted or usual)]
        names = [name for name in names if name not in listed(named["ignore"])]
        if len(names) > 1 or (not names and (wanted or part in ("P", "R"))):
            mend = f" Name it with {option(chosen[part])}." if part in chosen else ""
            raise InputError(f"{path}: exactly one array must be {part}, but there are {quoted(arrays)}.{mend}")
        if names and names[0] in unread:
            raise InputError(f"{path}: {names[0]!r} {unread[names[0]]}.")
        if names:
            array = arrays.pop(names[0])
            found[part] = list(array) if _is_cell_of_matrices(array) else array
    if "continues" in found:
        found["terminal"] = np.logical_not(found.pop("continues")) | np.asarray(found.get("terminal", False), bool)
    if isinstance(found["P"], list):
        layout = "ass"
    elif layout is None and format_of(path) == "MATLAB" and len(set(np.shape(found["P"])[:2])) == 1:
        if len(set(np.shape(found["P"]))) == 1:
            ways = " or ".join(f"{option('layout', way)}" for way in ("ssa", "sas", "ass"))
            raise InputError(f"{path}: P cannot tell states from actions. Say {ways}; the first is P(s, s', a).")
        layout = "ssa"
    if layout == "ssa":
        found |= {part: np.swapaxes(found[part], 1, 2) for part in "PR" if np.ndim(found[part]) == 3}
        layout = "sas"
    try:
        mdp = MDP.from_arrays(**found, gamma=gamma, layout=layout)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    _refuse_spare_flags(path, arrays, listed(named["ignore"]), mdp)
    labels = Labels(Names(tuple(range(mdp.num_states))), Names(tuple(range(mdp.num_actions))))
    if (law := start_law(str(path), start, labels.states)) is not None:
        mdp = dataclasses.replace(mdp, start=checks.as_law("start", law, law.shape, "[S]")[0])
    return _labelled(mdp, labels, (*arrays, *unread))


def _refuse_spare_flags(path: Path, arrays: dict[str, Any], ignored: list[str], mdp: MDP) -> None:
    """Flags for each state may mark terminal ones, and flags for each pair barred actions."""
    for name, array in arrays.items():
        if name in ignored or np.asarray(array).dtype.kind not in "biuf":
            continue
        shape = np.shape(array)
        are_flags = set(np.unique(array)) == {0, 1}
        if are_flags and shape == (mdp.num_states,):
            advice = f"is true at terminal states, say {option('done', name)}; if false, {option('continues', name)}"
        elif are_flags and sorted(shape) == sorted(mdp.allowed.shape):
            advice = f"is false at barred actions, say {option('allowed', name)}; if it marks endings, save a table"
        elif has_word(name, ENDING_WORDS) and (are_flags or (len(shape) < 2 and np.asarray(array).dtype.kind in "iu")):
            advice = "marks endings, save a flag for each state as 'terminal', or a table with a done column"
        else:
            continue
        harmless = f"if it plays no part, say {option('ignore', [*ignored, name])}"
        raise InputError(f"{path}: the array {name!r} is not used. If it {advice}; {harmless}.")


def start_law(source: str, start: object, states: Names) -> Float[np.ndarray, " S"] | None:
    """The law that a label, or a mapping from labels to probabilities, stands for; None for None."""
    if start is None:
        return None
    weights = start if isinstance(start, Mapping) else {str(start): 1.0}
    ids = states.find(weights)
    if (ids < 0).any():
        absent = list(weights)[int(np.argmin(ids))]
        raise InputError(f"{source}: the start {absent!r} is not one of its states: {quoted(states.labels)}.")
    return np.bincount(ids, list(weights.values()), len(states))


def _labelled(mdp: MDP, labels: Labels, unused: tuple[str, ...]) -> Model:
    return Model(mdp.outcomes, mdp.mean_reward, mdp.allowed, mdp.start, mdp.gamma, unused, labels=labels)
