"""The states to act in, from memory or from a file, and a policy that someone wrote as a table."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import jax
import numpy as np

from jfqi._base import Float, InputError, checks
from jfqi._base.errors import quoted
from jfqi._io.files import FilePath, read_sheet
from jfqi._io.labels import Coded, encode, require_label, state_columns
from jfqi._io.matching import Finder
from jfqi._io.names import USUAL, plain
from jfqi._io.sheet import Sheet
from jfqi._io.summary import Log
from jfqi._model.labels import Frame, Labels, Names

# A spreadsheet is kept from computing a label by a ' before it, and commands write labels so.
_GUARD = "'"


def state_names(label_columns: Sequence[str], present: Iterable[Any]) -> list[Any]:
    """Among the names `present`, those of the log's state columns, or else one that is usual for a state, or none."""
    present = list(present)
    for wanted in (label_columns, *([name] for tier in USUAL["state"] for name in tier)):
        if wanted and all(name in present for name in wanted):
            return list(wanted)
        found = [other for name in wanted for other in present if plain(str(other)) == plain(name)]
        if len(found) > len(wanted):
            raise InputError(f"Each of {quoted(found)} could be the state column; rename all but one.")
        if wanted and len(found) == len(wanted):
            return found
    return []


def state_cells(rows: Any, label_columns: Sequence[str]) -> tuple[list[object], bool]:
    """The cell, or the cells, of each row's state; and whether `rows` is a single row and not a collection of them."""
    if _is_scalar(rows):
        return [rows], True
    if isinstance(rows, Frame | Mapping):
        present = rows if isinstance(rows, Mapping) else rows.columns
        columns = [rows[name] for name in _required(label_columns, present, "The rows")]
        if isinstance(rows, Mapping) and not all(map(_is_column, columns)):
            return [_joined(columns)], True
        if len(set(map(len, columns))) > 1:
            raise InputError(f"The state's columns differ in length: {quoted(map(len, columns))}.")
        return [_joined(cells) for cells in zip(*map(_listed, columns), strict=True)], False
    if type(rows).__module__.startswith("pandas") and (names := _names_in_row(rows, label_columns)):
        return [_joined([rows[name] for name in names])], True
    return [_of_record(cell, label_columns) if isinstance(cell, Mapping) else cell for cell in _listed(rows)], False


def _required(label_columns: Sequence[str], present: Iterable[Any], source: str) -> list[Any]:
    names = state_names(label_columns, present)
    if not names:
        raise InputError(
            f"{source} must have the log's state column(s), {quoted(label_columns or ['state'])}, "
            f"but there are {quoted(present)}."
        )
    return names


def _names_in_row(series: Any, label_columns: Sequence[str]) -> list[Any]:
    """A pandas series is one row of a frame if its index holds the state's columns."""
    index = series.axes[0] if type(series).__name__ == "Series" else ()
    return list(label_columns) if all(name in index for name in label_columns) else []


def _of_record(record: Mapping[Any, object], label_columns: Sequence[str]) -> object:
    """A row with the state's columns among its fields, or a state that is itself a record."""
    names = state_names(label_columns, record)
    return _joined([record[name] for name in names]) if names else record


def _is_scalar(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim == 0
    return isinstance(value, str | bytes) or not isinstance(value, Iterable)


def _is_column(value: object) -> bool:
    return not (_is_scalar(value) or isinstance(value, tuple | Mapping))


def _joined(cells: Sequence[object]) -> object:
    return cells[0] if len(cells) == 1 else tuple(cells)


def _listed(column: Any) -> list[object]:
    if type(column).__module__.startswith("polars") and not column.dtype.is_float():
        return column.to_list()
    if isinstance(column, list | tuple) or not isinstance(column, Sized) or isinstance(column, set | range):
        return list(column)
    cells = np.asarray(column)
    # As Python's own values, a float32 would gain digits and a time would become a number.
    return list(cells) if cells.dtype.kind in "fM" else cells.tolist()


def read_rows(path: FilePath, label_columns: Sequence[str], encoding: str, named: bool) -> Sheet:
    """A file with a log's state columns among its own. If the user `named` them, no others will do."""
    sheet = read_sheet(path, {"state": [*label_columns, *USUAL["state"][0]]}, encoding, None, only_named=True)
    sheet.parts({"state": label_columns if named else None})
    return sheet


def states_of(sheet: Sheet, label_columns: Sequence[str], exact: bool) -> Coded:
    """The distinct states of a sheet that has a log's state columns, and each row's place among them."""
    names = _required(label_columns, sheet.frame.columns, sheet.source)
    sheet.require_once(names)
    sheet, columns = state_columns(sheet, sheet.parts({"state": names}), as_labels=True)
    coded = encode(sheet, columns, exact)
    require_label(sheet, coded.ids[0] >= 0, columns[0][0], "each row needs a state")
    return coded


class PolicyFile(NamedTuple):
    """A policy in a log's ids, with any actions that the log lacks after its own.

    Attributes:
        shares: The probability of each action; all 0 in a state that the file does not list.
        has_values: Whether it has a column of values, as the files of `jfqi fit` have.
    """

    shares: Float[np.ndarray, "S A"]
    labels: Labels
    has_values: bool


def read_policy_table(path: FilePath, log: Log, exact: bool, encoding: str, decimal: str | None) -> PolicyFile:
    """Rows of state, action and perhaps probability, in columns that have usual names or those of the log."""
    label_columns = log.summary.label_columns or ()
    action_columns = dict(log.summary.columns)["action"]
    sheet = read_sheet(path, {"state": label_columns, "action": action_columns}, encoding, decimal)
    states, (state,) = states_of(sheet, label_columns, exact)
    present = set(map(plain, sheet.frame.columns))
    named = {"state": state_names(label_columns, sheet.frame.columns)}
    if present.issuperset(map(plain, action_columns)):
        named["action"] = list(action_columns)
    parts = sheet.parts(named).finding("action", needed=True).finding("probability")
    sheet, columns = sheet.spread(parts["action"], by_name=True)
    actions, (action,) = encode(sheet, [columns], exact)
    require_label(sheet, action >= 0, columns[0], "each row needs an action")

    chance = np.ones(len(sheet))
    if parts["probability"]:
        chance = sheet.finite(parts["probability"][0])
        sheet.require(chance >= 0, parts["probability"][0], "a probability cannot be negative")
    else:
        # A row that is only repeated says nothing new.
        chance[np.setdiff1d(np.arange(len(sheet)), np.unique([state, action], axis=1, return_index=True)[1])] = 0
    total = np.bincount(state, chance)[state]
    if (wrong := np.abs(total - 1) > checks.SUM_TOLERANCE).any():
        row = int(np.argmax(wrong))
        problem = f"its probabilities sum to {total[row]:.8g}, not 1"
        if not parts["probability"]:
            problem = "it has several actions, so the file needs a column called probability"
        where = sheet.place(*np.flatnonzero(state == state[row])[:6])
        raise InputError(f"{sheet.source}: state {states[state[row]]!r}: {problem} ({where}).")

    state_ids = _ids_in_log(sheet, "state", states, log.labels.states, exact)
    action_ids = _ids_in_log(sheet, "action", actions, log.labels.actions, exact)
    listed = state_ids[state_ids >= 0]
    if len(set(listed)) < len(listed):
        twice = log.states[np.bincount(listed).argmax()]
        raise InputError(f"{sheet.source} lists the state {twice!r} under two spellings; keep one.")
    new = np.flatnonzero(action_ids < 0)
    action_ids[new] = len(log.actions) + np.arange(len(new))
    labels = Labels(log.labels.states, Names((*log.actions, *(actions[index] for index in new))))
    shares = np.zeros((len(log.states) + 1, len(labels.actions)))
    np.add.at(shares, (state_ids[state], action_ids[action]), chance / total)
    return PolicyFile(shares[:-1], labels, "value" in present)


def _ids_in_log(sheet: Sheet, kind: str, own: Names, logged: Names, exact: bool) -> np.ndarray:
    finder = Finder(kind, logged, len(logged))
    try:
        ids = np.array(finder.find_all(own, exact))
        for place in np.flatnonzero(ids < 0):
            if (label := str(own[place])).startswith(_GUARD) and label != _GUARD:
                ids[place] = finder.find(label.removeprefix(_GUARD), exact)
    except InputError as error:
        raise InputError(f"{sheet.source}: {error}") from None
    if (ids < 0).all():
        raise InputError(f"{sheet.source} has none of the log's {kind}s: {quoted(own, 4)} against {quoted(logged, 4)}.")
    return ids
