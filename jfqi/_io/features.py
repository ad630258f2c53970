"""A sheet's state columns as features: the encoding that a log's cells call for, and later files under it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jfqi._base import Array, Float, InputError
from jfqi._base.errors import option, quoted
from jfqi._io.files import FilePath, read_sheet
from jfqi._io.labels import SAMPLE, encode, is_continuous, spread_vectors
from jfqi._io.lazy import pl
from jfqi._io.names import plain
from jfqi._io.sheet import RowIds, RowMask, RowNumbers, Sheet, distinct_cells, flag_values
from jfqi._model.cells import requirements
from jfqi._model.encoding import BLANK, UNSEEN, Column, Encoding, Kind
from jfqi._model.spelling import FLAGS, MISSING

MOST_CATEGORIES = 100
# Among fewer different words than this, that none repeats says little.
_FEWEST_IDS = 20
_LIKE_A_NUMBER = r"^[-+−]?([\d\s.,]*\d[\d\s.,]*(e[-+]?\d+)?|inf|infinity)$"


class Side(NamedTuple):
    """The columns of the states, or of the next states, and the rows that hold one."""

    names: list[str]
    rows: RowIds


def are_features(sheet: Sheet, columns: list[str]) -> bool:
    """Several columns, a vector, or fractions that seldom repeat."""
    spread, names = sheet.spread(columns)
    if len(names) == 1:
        return is_continuous(spread, names[0])
    sheet, names = spread_vectors(sheet, columns)
    words = [name for name in names if _is_text(sheet.frame[name])]
    if words and all(_kind([sheet.scalars(name).drop_nulls().head(SAMPLE)]) != "number" for name in names):
        mend = (
            f"no column of the state holds numbers. To join the columns into one label, say "
            f"{option('states_are', 'labels')}; to give each category a feature, {option('states_are', 'features')}"
        )
        sheet.require(sheet.frame[words[0]].is_null().to_numpy(), words[0], mend)
    return True


def are_blank(sheet: Sheet, names: Sequence[str], rows: RowIds) -> RowMask:
    """Whether each of some rows has nothing in any of these columns."""
    blank = np.ones(len(rows), bool)
    for name in names:
        cells = sheet.scalars(name).gather(rows[blank])
        if _is_text(cells):
            cells = cells.cast(pl.String)
            unread = cells.cast(pl.Float64, strict=False).fill_nan(None).is_null().to_numpy(writable=True)
            unread[unread] = _folded(cells.filter(unread)).is_in(MISSING).to_numpy()
            blank[blank] = unread
        else:
            blank[blank] = (cells.fill_nan(None) if cells.dtype.is_float() else cells).is_null().to_numpy()
    return blank


def learn_features(
    sheet: Sheet, sides: Sequence[Side], categorical: Collection[str], exact: bool
) -> tuple[Encoding, list[np.ndarray]]:
    """The encoding, and each side's features. Medians are those of the first side. Float32 stays float32."""
    columns = []
    readings = []
    is_narrow = True
    for names in zip(*(side.names for side in sides), strict=True):
        parts = [(name, side.rows) for name, side in zip(names, sides, strict=True)]
        kind = "category" if names[0] in categorical else _kind([sheet.scalars(name).gather(at) for name, at in parts])
        if kind == "category":
            column, own = _learn_categories(sheet, parts, exact)
        else:
            column, own = _learn_numbers(sheet, parts, kind)
            is_narrow &= all(sheet.frame[name].dtype == pl.Float32 for name in names)
        columns.append(column)
        readings.append(own)
    encoding = Encoding(tuple(columns))
    dtype = np.float32 if is_narrow else np.float64
    return encoding, [np.asarray(encoding.features(side, dtype)) for side in zip(*readings, strict=True)]


def _is_text(cells: pl.Series) -> bool:
    return cells.dtype in (pl.String, pl.Categorical, pl.Enum)


def _folded(text: pl.Series) -> pl.Series:
    return text.fill_null("").str.strip_chars().str.to_lowercase()


def _kind(parts: list[pl.Series]) -> Kind:
    """Words among numbers are slips, which the reading of numbers then refuses."""
    if not any(map(_is_text, parts)):
        dtypes = {part.dtype for part in parts} - {pl.Null}
        return "flag" if dtypes == {pl.Boolean} else "number"
    text = pl.concat([part.cast(pl.String).alias("text") for part in parts])
    if text.cast(pl.Float64, strict=False).null_count() == text.null_count():
        return "number"
    counts = _folded(text).value_counts().filter(~pl.col("text").is_in(MISSING))
    if counts["text"].is_in(list(FLAGS)).any() and counts["text"].is_in([*FLAGS, "0", "1"]).all():
        return "flag"
    numbers = counts.filter(pl.col("text").str.contains(_LIKE_A_NUMBER))
    fill_half = 2 * numbers["count"].sum() >= counts["count"].sum()
    return "number" if fill_half or 2 * len(numbers) >= len(counts) else "category"


def _numbers(sheet: Sheet, name: str, kind: Kind) -> RowNumbers:
    if kind == "number" or not _is_text(sheet.scalars(name)):
        return sheet.numbers(name)
    cells, index = distinct_cells(sheet.scalars(name))
    value, blank = flag_values(cells)
    # A word that is no flag must not pass for a blank.
    return np.where(np.isnan(value) & ~blank, -1, value)[index]


def _learn_numbers(sheet: Sheet, parts: list[tuple[str, RowIds]], kind: Kind) -> tuple[Column, list[RowNumbers]]:
    first = parts[0][0]
    numbers = {}
    for name in dict(parts):
        try:
            numbers[name] = _numbers(sheet, name, kind)
        except InputError as error:
            raise InputError(f"{error} If the column holds categories, say {option('categorical', first)}.") from None
    readings = [numbers[name][rows] for name, rows in parts]
    for (name, rows), own in zip(parts, readings, strict=True):
        sheet.require(~sheet.mask(rows[np.isinf(own)]), name, "it must be a finite number")
    if not any(np.isnan(own).any() for own in readings):
        return Column(first, kind), readings
    known = readings[0][~np.isnan(readings[0])]
    if not len(known):
        raise _all_blank(sheet, first)
    median = np.median(known)
    if sheet.frame[first].dtype == pl.Float32:
        median = np.float32(median)
    return Column(first, kind, median=float(median > 0.5 if kind == "flag" else median)), readings


def _all_blank(sheet: Sheet, name: str) -> InputError:
    return InputError(f"{sheet.source}: column {name!r} is blank in every state. {_leave_out()}.")


def _leave_out() -> str:
    return f"Leave it out of {option('state', placeholder='NAMES')}"


def _learn_categories(sheet: Sheet, parts: list[tuple[str, RowIds]], exact: bool) -> tuple[Column, list[RowNumbers]]:
    first = parts[0][0]
    # What stands for the next state after an ending is no category.
    used = []
    for name in dict(parts):
        holds_state = sheet.mask(np.concatenate([rows for other, rows in parts if other == name]))
        used.append(sheet.scalars(name).cast(pl.String).alias(name).set(pl.Series(~holds_state), None))
    _refuse_ids(sheet, used)
    labels, ids = encode(sheet.with_columns(used), [[name] for name, _ in parts], exact)
    places = [own[rows] for own, (_, rows) in zip(ids, parts, strict=True)]
    if (places[0] < 0).all():
        raise _all_blank(sheet, first)
    commonest = int(np.bincount(places[0][places[0] >= 0]).argmax())
    categories = (*labels, BLANK) if any((own < 0).any() for own in places) else labels.labels
    return Column(first, "category", categories, commonest), [np.where(own < 0, len(labels), own) for own in places]


def _refuse_ids(sheet: Sheet, sides: list[pl.Series]) -> None:
    states = sides[0].drop_nulls()
    cells = pl.concat([side.alias("text") for side in sides]).drop_nulls()
    different = cells.str.strip_chars().unique(maintain_order=True)
    examples = quoted(different.head(3))
    found = f"{sheet.source}: column {states.name!r} has {len(different):,} different values ({examples}, …)"
    if states.n_unique() > max(_FEWEST_IDS, len(states) / 2):
        raise InputError(f"{found} that seldom repeat, like ids, times or notes. {_leave_out()}, or make it numbers.")
    if len(different) > MOST_CATEGORIES:
        raise InputError(
            f"{found}, over the limit of {MOST_CATEGORIES} categories. "
            f"{_leave_out()} if it is an id; otherwise group the rare ones."
        )


class Scored(NamedTuple):
    """A later file's rows under a log's encoding.

    Attributes:
        sheet: The file as it was read.
        cells: Its state columns under the log's names, with None for a blank.
        unseen: For each column that has any, which rows hold a category that the log never had.
    """

    sheet: Sheet
    features: Float[Array, "m d"]
    cells: dict[str, list[object]]
    unseen: dict[str, RowMask]


def read_scored(path: FilePath, encoding: Encoding, text_encoding: str, decimal: str | None, exact: bool) -> Scored:
    """A file that has a log's state columns among its own, in any order."""
    stems = {name.partition(mark)[0] for name in encoding.names for mark in "[."}
    whole = read_sheet(path, {"state": [*encoding.names, *stems]}, text_encoding, decimal, only_named=True)
    holders = set(map(plain, stems)) - set(map(plain, encoding.names))
    sheet, _ = spread_vectors(whole, [name for name in whole.frame.columns if plain(name) in holders])
    names = sheet.parts({"state": encoding.names})["state"]
    sheet.require_once(names)
    readings = []
    cells = {}
    unseen = {}
    for column, name in zip(encoding.columns, names, strict=True):
        if column.categories:
            text = sheet.scalars(name).cast(pl.String)
            own = _places(sheet, name, text, column, exact)
            cells[column.name] = text.to_list()
            if (own == UNSEEN).any():
                unseen[column.name] = own == UNSEEN
        else:
            own = _numbers(sheet, name, column.kind)
            for holds, mend in requirements(column, own):
                sheet.require(holds, name, mend)
            cells[column.name] = column.cells(own)
        readings.append(own)
    return Scored(whole, encoding.features(readings), cells, unseen)


def _places(sheet: Sheet, name: str, text: pl.Series, column: Column, exact: bool) -> RowIds:
    cells, index = distinct_cells(text)
    places = []
    for cell in cells.fill_null(BLANK):
        try:
            places.append(column.place_of(cell, exact))
        except InputError as error:
            row = int(np.argmax(index == len(places)))
            raise InputError(f"{sheet.source}: {sheet.place(row)}, column {name!r}: {error}") from None
    return np.array(places)[index]
