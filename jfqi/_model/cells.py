"""Features from a user's own columns in memory: a frame, a dict, records or an array."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from jfqi._base import Array, Float, InputError
from jfqi._base.errors import quoted
from jfqi._model.encoding import NO_BLANKS, Column, Encoding, Readings
from jfqi._model.labels import Frame
from jfqi._model.spelling import FLAGS, NUMBER, PRINTED_ENTRY, is_missing

type Table = Frame | Mapping[Any, Any]
type Features = Float[Array, "m d"]


def features_of_table(encoding: Encoding, table: Table, exact: bool = False) -> Features:
    """Columns are found by name, and any others are ignored."""
    keys = _keys(table)
    return features_of_columns(encoding, [_column(table, keys, name) for name in encoding.names], exact)


def features_of_records(encoding: Encoding, records: Sequence[Mapping[Any, Any]], exact: bool) -> Features:
    tables = [{str(name): [cell] for name, cell in record.items()} for record in records]
    keyed = [(table, _keys(table)) for table in tables]
    columns = [[_column(table, keys, name)[0] for table, keys in keyed] for name in encoding.names]
    return features_of_columns(encoding, columns, exact)


def features_of_columns(encoding: Encoding, columns: Sequence[Any], exact: bool) -> Features:
    """`columns` has the cells of each of the encoding's columns, in their order."""
    readings = [_readings(column, cells, exact) for column, cells in zip(encoding.columns, columns, strict=True)]
    if len(set(map(len, readings))) > 1:
        raise InputError(f"The state's columns differ in length: {quoted(map(len, readings))}.")
    return encoding.features(readings)


def is_record(encoding: Encoding, table: Mapping[Any, Any]) -> bool:
    """Whether a dict holds one row's cells, and not columns."""
    row = {name: [cell] for name, cell in table.items()}
    with contextlib.suppress(InputError):
        name = encoding.names[0]
        (cell,) = _column(row, _keys(row), name)
        is_printed_vector = name not in row and isinstance(cell, str) and cell.lstrip().startswith(("[", "("))
        return _is_cell(cell) and not is_printed_vector
    return all(map(_is_cell, table.values()))


def _is_cell(value: Any) -> bool:
    return not isinstance(value, list | tuple) and np.ndim(value) == 0


def _keys(table: Table) -> dict[str, Any]:
    names = list(table if isinstance(table, Mapping) else table.columns)
    return {str(name): name for name in names}


def _column(table: Table, keys: Mapping[str, Any], name: str) -> Any:
    """A column by its name, also from inside a column of vectors, `x[0]`, or of records, `x.speed`."""
    if name in keys:
        return table[keys[name]]
    outer, mark, inner = name.removesuffix("]").rpartition("[" if name.endswith("]") else ".")
    if not mark or not any(name.startswith((f"{key}[", f"{key}.")) for key in keys):
        raise InputError(f"The states need a column {name!r}, one of the log's; they have {quoted(keys)}.")
    cells = _column(table, keys, outer)
    try:
        return [_entry(cell, int(inner) if mark == "[" else inner) for cell in cells]
    except LookupError, TypeError, ValueError:
        raise InputError(f"The states need {name!r}, but a cell of column {outer!r} has no such entry.") from None


def _entry(cell: Any, key: int | str) -> object:
    if _is_cell(cell) and not isinstance(cell, Mapping) and is_missing(_text(cell)):
        return None
    return (re.findall(PRINTED_ENTRY, cell) if isinstance(cell, str) else cell)[key]  # type: ignore[index]


def _text(cell: object) -> str:
    if cell is None or (isinstance(cell, float) and np.isnan(cell)):
        return ""
    return cell.hex() if isinstance(cell, bytes) else str(cell)


def _readings(column: Column, given: Any, exact: bool) -> Readings:
    cells = _as_cells(column.name, given)
    if column.categories:
        return _each(column, cells, lambda text: column.place_of(text, exact))
    if cells.dtype.kind in "biuf":
        numbers = cells.astype(np.float64)
    else:
        numbers = _each(column, cells, lambda text: _number(column, text))
    for holds, mend in requirements(column, numbers):
        if not holds.all():
            row = int(np.argmin(holds))
            found = "The cell is blank" if np.isnan(numbers[row]) else f"Found {numbers[row]}"
            _refuse(column, row, f"{found}; {mend}.")
    return numbers


def requirements(column: Column, numbers: Readings) -> list[tuple[np.ndarray, str]]:
    """What each later number must meet, with the words for one that does not."""
    is_blank = np.isnan(numbers)
    checks = [(~np.isinf(numbers), "it must be a finite number")]
    if column.median is None:
        checks.append((~is_blank, NO_BLANKS))
    if column.kind == "flag":
        checks.append((is_blank | (numbers == 0) | (numbers == 1), "a flag must be true, false, 1 or 0"))
    return checks


def _as_cells(name: str, given: Any) -> np.ndarray:
    """Numbers stay an array of numbers, which is quick to read."""
    is_listed = isinstance(given, list | tuple)
    if is_listed and not all(isinstance(cell, int | float | np.number) for cell in given):
        cells = np.fromiter(given, object, len(given))
    else:
        cells = np.asarray(given)
    if cells.ndim == 2 and cells.shape[1] == 1:
        cells = cells[:, 0]
    if cells.ndim != 1:
        raise InputError(f"Column {name!r} has shape {cells.shape}, but must have one cell for each row.")
    return cells


def _each(column: Column, cells: np.ndarray, read: Callable[[str], float]) -> np.ndarray:
    """Reads each distinct cell once."""
    found: dict[str, float] = {}
    readings = np.empty(len(cells))
    for row, cell in enumerate(cells):
        if not isinstance(cell, str) and (isinstance(cell, Mapping) or not _is_cell(cell)):
            _refuse(column, row, "Found several values, but the log has one in each cell.")
        # A float32 is its value in a column of numbers, and a truth value is 0 or 1.
        is_number = not column.categories and isinstance(cell, bool | np.bool_ | np.floating)
        text = _text(float(cell) if is_number else cell)
        if text not in found:
            try:
                found[text] = read(text)
            except InputError as error:
                _refuse(column, row, str(error))
        readings[row] = found[text]
    return readings


def _number(column: Column, text: str) -> float:
    if is_missing(text):
        return np.nan
    text = text.strip()
    if column.kind == "flag":
        text = FLAGS.get(text.lower(), text)
    if not NUMBER.fullmatch(text):
        raise InputError(f"Found {text[:60]!r}; it must be a {column.kind}, as in the log.")
    return float(text)


def _refuse(column: Column, row: int, problem: str) -> NoReturn:
    raise InputError(f"Row {row}, column {column.name!r}: {problem}") from None
