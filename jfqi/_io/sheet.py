"""Named columns that know where each cell came from, read as numbers or as flags."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jfqi._base import Bool, Float, InputError, Int
from jfqi._base.errors import option, quoted
from jfqi._io.lazy import pl
from jfqi._io.names import USUAL, ColumnNames, Parts, known_names, listed, plain
from jfqi._model.spelling import FLAGS, MISSING

type RowMask = Bool[np.ndarray, " rows"]
type RowIds = Int[np.ndarray, " rows"]
type RowNumbers = Float[np.ndarray, " rows"]


@dataclasses.dataclass(frozen=True)
class Sheet:
    """The rows of a file or a frame.

    Attributes:
        source: What messages call it.
        frame: The cells. Those of a text file are text.
        lines: The line of the file on which each row starts; None where rows are just counted from 0.
        decimal: The decimal mark of numbers that are written as text; None if they must tell.
        separator: Of a text file's fields.
        unread: Why each entry of an archive that is no column was left out.
    """

    source: str
    frame: pl.DataFrame
    lines: RowIds | None = None
    decimal: str | None = None
    separator: str | None = None
    unread: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return self.frame.height

    def parts(self, named: Mapping[str, ColumnNames]) -> Parts:
        """The columns that the user named. Refuses a sheet with no rows, or one that lost an array that matters."""
        ignored = listed(named.get("ignore"))
        wanted = known_names(named) - set(map(plain, ignored))
        for name, reason in self.unread.items():
            if plain(name) in wanted:
                mend = f"Mend it or, if it plays no part, say {option('ignore', [*ignored, name])}"
                raise InputError(f"{self.source}: {name!r} {reason}. {mend}.")
        if not len(self):
            raise InputError(f"{self.source} has no rows.")
        columns = self.frame.columns + [name for name in ignored if name in self.unread]
        return Parts.of(self.source, columns, named)

    def place(self, *rows: int) -> str:
        numbers = [str(row if self.lines is None else self.lines[row]) for row in rows[:5]]
        unit = ("row" if self.lines is None else "line") + "s" * (len(rows) > 1)
        return f"{unit} {', '.join(numbers)}{', …' * (len(rows) > 5)}"

    def require(self, holds: RowMask, column: str, mend: str) -> None:
        """Refuses the first cell of a column at which `holds` fails."""
        if not holds.all():
            row = int(np.argmin(holds))
            cell = self.frame[column][row]
            shown = "the cell is blank" if cell is None or not str(cell).strip() else f"found {str(cell)[:60]!r}"
            raise InputError(f"{self.source}: {self.place(row)}, column {column!r}: {shown}; {mend}.")

    def require_once(self, columns: list[str]) -> None:
        if twice := [name for name in columns if f"{name} (again)" in self.frame.columns]:
            raise InputError(f"{self.source} has two columns called {quoted(twice)}; rename one.")

    def mask(self, rows: RowIds) -> RowMask:
        """Flags for the given rows, among which -1 stands for none."""
        mask = np.zeros(len(self) + 1, bool)
        mask[rows] = True
        return mask[:-1]

    def with_columns(self, columns: list[pl.Series]) -> Sheet:
        return dataclasses.replace(self, frame=self.frame.with_columns(columns))

    def spread(self, columns: list[str], by_name: bool = False) -> tuple[Sheet, list[str]]:
        """Gives each entry of a column of vectors or of records a column of its own. `by_name` sorts the fields."""
        sheet = self
        names = []
        for name in columns:
            column = self.frame[name]
            if not column.dtype.is_nested():
                names.append(name)
                continue
            if column.dtype == pl.Struct:
                entries = [field.alias(f"{name}.{field.name}") for field in column.struct.unnest()]
                if by_name:
                    entries.sort(key=lambda entry: entry.name)
            else:
                vectors = column.arr.to_list() if column.dtype == pl.Array else column
                lengths = vectors.list.len().fill_null(0).to_numpy()
                width = max(int(lengths[np.argmax(lengths > 0)]), 1)
                self.require((lengths == width) | (lengths == 0), name, f"earlier rows have {width} entries")
                entries = [vectors.list.get(k, null_on_oob=True).alias(f"{name}[{k}]") for k in range(width)]
            sheet, inner = sheet.with_columns(entries).spread([entry.name for entry in entries], by_name)
            names += inner
        return sheet, names

    def scalars(self, name: str) -> pl.Series:
        """A column with one value in each row. Vectors of one entry count."""
        sheet, names = self.spread([name])
        if len(names) > 1:
            raise InputError(f"{self.source}: column {name!r} has {len(names)} values in each row, but needs one.")
        column = sheet.frame[names[0]]
        if column.dtype == pl.Binary:
            return column.bin.encode("hex")
        if column.dtype in (pl.Object, pl.Duration):
            raise InputError(f"{self.source}: column {name!r} must hold numbers or text, not {column.dtype} values.")
        return column

    def numbers(self, name: str) -> RowNumbers:
        """A column in float64, with NaN for missing values."""
        column = self.scalars(name)
        if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
            return column.cast(pl.Float64).to_numpy()
        if column.dtype.is_temporal():
            raise InputError(f"{self.source}: column {name!r} must hold numbers, not {column.dtype} values.")
        text = column.cast(pl.String)
        values = text.cast(pl.Float64, strict=False)
        if values.null_count() > text.null_count() or self.decimal == "," or self.separator == ";":
            text = text.str.strip_chars().str.replace("−", "-", literal=True)
            spaced = text.str.contains(r"^[+-]?[1-9]\d{0,2}(\s\d{3})+([.,]\d*)?$").fill_null(False)
            text = text.str.replace_all(r"\s", "").zip_with(spaced, text) if spaced.any() else text
            values = self._with_point(name, text).cast(pl.Float64, strict=False)
            readable = values.is_not_null() | text.fill_null("").str.to_lowercase().is_in(MISSING)
            mend = "it must be a plain number" + f", with {self.decimal!r} as its decimal mark" * bool(self.decimal)
            self.require(readable.to_numpy(), name, mend)
        return values.to_numpy()

    def _with_point(self, name: str, text: pl.Series) -> pl.Series:
        """Rewrites numbers with a decimal point and no mark between thousands."""

        def matches(pattern: str) -> RowMask:
            return text.str.contains(pattern).fill_null(False).to_numpy()

        mend = f"say which mark is the decimal one, with {option('decimal', '.')} or {option('decimal', ',')}"
        if self.decimal is None:
            commas = matches(r"^[+-]?[\d.]*,[\d,.]+([eE][+-]?\d+)?$")
            points = matches(r"^[+-]?\d*\.\d")
            marked = commas if commas.any() else points & (self.separator == ";")
            both_marks = commas.any() and (points | matches(r",.*[,.]")).any()
            if both_marks or matches(r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$")[marked].all():
                self.require(~marked, name, mend)
            return text.str.replace(",", ".", literal=True)
        group = "." if self.decimal == "," else ","
        grouped = text.str.contains(rf"^[+-]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{self.decimal}]\d*)?$")
        # A stray mark becomes "?", which no number holds.
        text = text.str.replace_all(f"[{group}]", "").zip_with(grouped, text.str.replace(f"[{group}]", "?"))
        return text.str.replace(",", ".", literal=True)

    def finite(self, name: str, where: RowMask | bool = True) -> RowNumbers:
        values = self.numbers(name)
        self.require(np.isfinite(values) | ~np.asarray(where), name, "it must be a finite number")
        return values

    def flags(self, names: list[str], may_be_blank: RowMask | bool = False) -> RowMask:
        """A column of truth values; all false if `names` is empty."""
        if not names:
            return np.zeros(len(self), bool)
        cells, index = distinct_cells(self.scalars(names[0]))
        value, blank = flag_values(cells)
        # A column that only ever says "true" leaves the other rows blank.
        excused = np.asarray(may_be_blank) | ((value == 1).any() and not (value == 0).any())
        readable = np.isin(value, (0, 1))[index] | (blank[index] & excused)
        self.require(readable, names[0], "a flag must be true, false, 1 or 0")
        return (value == 1)[index]

    def endings(self, parts: Parts, may_be_blank: RowMask | bool = False) -> RowMask:
        """The rows that `done` flags, or that `continues` does not."""
        ends = np.zeros(len(self), bool)
        for name in parts["done"]:
            if name in parts.ending_values:
                ends |= self._holding(name, parts.ending_values[name])
            else:
                ends |= self.flags([name], may_be_blank)
        if not parts["continues"]:
            return ends
        (name,) = parts["continues"]
        cells, index = distinct_cells(self.scalars(name))
        value, blank = flag_values(cells)
        discount = np.max(value, initial=0, where=value <= 1)
        readable = np.isin(value, (0, discount))[index] | (blank[index] & may_be_blank)
        self.require(readable, name, "it must be false or 0 at an ending, and elsewhere true, 1 or one discount")
        return ends | (value == 0)[index]

    def _holding(self, name: str, values: list[Any]) -> RowMask:
        """The rows with one of some values, compared as numbers or flags, or else as text in any letter case."""
        cells, index = distinct_cells(self.scalars(name))
        text = cells.cast(pl.String).fill_null("").str.strip_chars()
        wanted = pl.Series(["" if value is None else str(value).strip() for value in values], dtype=pl.String)
        same = text.str.to_lowercase().to_numpy()[:, None] == wanted.str.to_lowercase().to_numpy()
        same |= flag_values(cells)[0][:, None] == flag_values(wanted)[0]
        if not (values and same.any(0).all()):
            absent = quoted(wanted.filter(~same.any(0))) or "an empty list"
            raise InputError(f"{self.source}: done names {absent} in column {name!r}, which holds only {quoted(text)}.")
        return same.any(1)[index]


def flag_values(cells: pl.Series) -> tuple[RowNumbers, RowMask]:
    """Cells as numbers, with true as 1, false as 0 and other words as NaN; and which are blank."""
    text = cells.cast(pl.String).fill_null("").str.strip_chars().str.to_lowercase()
    value = text.replace(FLAGS).str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return value.to_numpy(), text.is_in(MISSING).to_numpy()


def distinct_cells(column: pl.Series) -> tuple[pl.Series, RowIds]:
    """The different cells of a column in the order of their first rows, and each row's place among them."""
    if column.dtype == pl.String:
        codes = column.cast(pl.Categorical(pl.Categories.random())).to_physical()
    else:
        codes = column.cast(pl.UInt8).rank("dense") if column.dtype in (pl.Boolean, pl.Null) else column.rank("dense")
    slot = (codes + 1).fill_null(0).to_numpy()
    first = np.full(int(slot.max(initial=0)) + 1, len(slot), np.int32)
    np.minimum.at(first, slot, np.arange(len(slot), dtype=np.int32))
    order = np.argsort(first)[: np.count_nonzero(first < len(slot))]
    place = np.zeros(len(first), np.int32)
    place[order] = np.arange(len(order))
    return column.gather(first[order]), place[slot]


def sheet_of_arrays(source: str, given: Mapping[str, Any], unread: Mapping[str, str] | None = None) -> Sheet:
    """The arrays with one entry for each action, as columns. Observations of any shape become vectors."""
    arrays = {name: np.asarray(array) for name, array in given.items()}
    unread = dict(unread or {})
    lengths = {name: len(array) for name, array in arrays.items() if array.ndim}
    acting = [length for name, length in lengths.items() if any(plain(name) in tier for tier in USUAL["action"])]
    rows = acting[0] if acting else max(lengths.values(), default=0)
    columns = []
    for name, array in arrays.items():
        if lengths.get(name) != rows:
            unread[name] = f"has shape {array.shape}, not one entry for each of the {rows:,} steps"
        elif array.dtype.kind not in "biufUS" and not array.dtype.names:
            unread[name] = f"holds values of type {array.dtype}"
        else:
            columns.append(_as_series(name, array))
    return Sheet(source, pl.DataFrame(columns), unread=unread)


def _as_series(name: str, array: np.ndarray) -> pl.Series:
    if array.dtype.names:
        return pl.DataFrame([_as_series(field, array[field]) for field in array.dtype.names]).to_struct(name)
    if array.dtype.kind == "S":
        array = np.strings.decode(array, "utf-8")
    array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype in (np.float16, np.longdouble):
        array = array.astype(np.float64)
    return pl.Series(name, array.reshape(len(array), -1) if array.ndim > 1 and len(array) else array.ravel())
