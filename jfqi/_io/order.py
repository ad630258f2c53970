"""Puts a sheet's rows in the order of time, episode by episode."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from jfqi._base import InputError
from jfqi._base.errors import option
from jfqi._io.labels import encode, require_label
from jfqi._io.lazy import pl
from jfqi._io.names import CLOCKS, KNOWN, Parts, plain
from jfqi._io.sheet import RowIds, RowMask, RowNumbers, Sheet, distinct_cells

_DATE = r"^\s*\d+([-/.]\d+[-/.]|:)\d|^\s*\d{4}-\d|\p{L}{3}.*\d\d"
_YEAR_FIRST = r"^\s*\d{4}[-/]\d\d?([-/]\d|$)"
_MONTHS = "january february march april may june july august september october november december"
_NUMBER = r"(?:(?:^|\s)-)?\d+(?:\.\d+)?"
_DAYS = ("%d %m %Y", "%m %d %Y", "%d %B %Y", "%B %d %Y")
_HOURS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


class Order(NamedTuple):
    """The sheet's rows in the order of time, episode by episode.

    Attributes:
        rows: Positions in the sheet.
        starts: Whether each opens an episode, flags of endings aside.
        gaps: Whether steps are missing just before each.
        is_marked: Whether the sheet tells episodes apart.
        key: For each row of the sheet, a number for what its episode columns hold.
        time: Likewise for its step columns, if there are any.
        is_counted: Whether step numbers vouch that each row follows the one before it.
    """

    rows: RowIds
    starts: RowMask
    gaps: RowMask
    is_marked: bool
    key: RowIds
    time: RowNumbers | None = None
    is_counted: bool = False


def in_time_order(sheet: Sheet, parts: Parts, exact: bool) -> Order:
    firsts = sheet.flags(parts["first"])
    key = np.cumsum(firsts, dtype=np.int32)
    if parts["episode"]:
        key = np.zeros(len(sheet), np.int32)
    for name in parts["episode"]:
        labels, (ids,) = encode(sheet, [[name]], exact)
        require_label(sheet, ids >= 0, name, "every row needs its episode")
        key = distinct_cells(pl.Series(key.astype(np.int64) * len(labels) + ids))[1]
    rows: RowIds = np.arange(len(sheet), dtype=np.int32)
    if (key[1:] < key[:-1]).any():
        rows = np.argsort(key, kind="stable")
    starts = np.diff(key[rows], prepend=-1) != 0
    order = Order(rows, starts, np.zeros(len(sheet), bool), bool(parts["episode"] or parts["first"]), key)
    if parts["step"]:
        order = _by_step(sheet, parts, order)
    return order._replace(starts=order.starts | firsts[order.rows])


def _by_step(sheet: Sheet, parts: Parts, order: Order) -> Order:
    rows, starts, gaps, is_marked, key, *_ = order
    name = parts["step"][0]
    time, is_date = _times(sheet, parts)
    given = time[~np.isnan(time)]
    is_counter = plain(name) not in CLOCKS and not is_date and bool((given % 1 == 0).all())
    # A row with no time, such as one that only closes an episode, keeps its place.
    filled = np.where(starts & np.isnan(time[rows]), -np.inf, time[rows])
    filled = filled[np.maximum.accumulate(np.where(np.isnan(filled), 0, np.arange(len(rows))))]
    goes_back = ((filled[1:] < filled[:-1]) & ~starts[1:]).any()
    if not is_marked and len(np.unique(given)) < len(given):
        restarts = time[1:] <= filled[:-1] if is_counter else time[1:] < filled[:-1]
        starts = np.append(True, restarts)
        is_marked = bool(restarts.any())
    elif goes_back:
        rows = rows[np.lexsort((filled, np.cumsum(starts)))]
    if parts["next_state"]:
        return Order(rows, starts, gaps, is_marked, key, time)

    stride = np.where(starts[1:], np.nan, np.diff(time[rows]))
    if is_counter:
        mend = f"its episode has this step twice. Name all that tell episodes apart with {option('episode')}"
        mend += f", or all that give the time with {option('step')}"
        sheet.require(~sheet.mask(rows[1:][stride == 0]), name, mend)
        gaps = np.append(False, stride > np.min(stride, where=stride > 0, initial=np.inf))
        if plain(name) not in KNOWN and 2 * gaps.sum() > (stride > 0).sum():
            # Mostly uneven numbers, such as days since admission, measure time and miss no steps.
            gaps[:] = False
    is_surely_time = is_date or "step" in parts.named or plain(name) == "timestamp" or (stride == 1)[stride > 0].all()
    if goes_back and not is_surely_time:
        raise InputError(
            f"{sheet.source}: column {name!r} is not in rising order. If it rises through each true episode, say "
            f"{option('step', name)}; if the rows are already in order, say {parts.adding('ignore', name)}."
        )
    start_together = starts.sum() > 1 and np.ptp(time[rows[starts]]) == 0
    is_counted = (start_together and not (stride == 0).any()) or (is_counter and order.is_marked)
    return Order(rows, starts, gaps, is_marked, key, time, bool(is_counted))


def _times(sheet: Sheet, parts: Parts) -> tuple[RowNumbers, bool]:
    """Numbers that rise with time, NaN where blank, and whether they only give an order, as dates do."""
    columns = [_time_column(sheet, parts, name) for name in parts["step"]]
    if len(columns) == 1 and not columns[0].dtype.is_temporal():
        return columns[0].to_numpy(), False
    frame = pl.DataFrame([column.alias(str(k)) for k, column in enumerate(columns)])
    rank = pl.struct(pl.all()).rank("dense").cast(pl.Float64)
    time = frame.select(pl.when(pl.all_horizontal(pl.all().is_not_null())).then(rank)).to_series()
    # A time of day starts again at midnight, so alone it proves no order.
    return time.to_numpy(), frame.dtypes != [pl.Time]


def _time_column(sheet: Sheet, parts: Parts, name: str) -> pl.Series:
    column = sheet.frame[name]
    if column.dtype.is_temporal():
        return column
    if column.dtype == pl.Categorical:
        column = column.cast(pl.String)
    if column.dtype == pl.Enum:
        return _as_order(column.to_physical())
    if column.dtype == pl.String and column.head(1).str.contains(r"\p{L}").any():
        if months := read_months(column):
            return _as_order(months[0])
        if numbers := read_numbered(column):
            return numbers[0]
    if column.dtype != pl.String or not column.str.contains(_DATE).any():
        time = sheet.numbers(name)
        sheet.require(~np.isinf(time), name, "it must be a finite number")
        return pl.Series(time).fill_nan(None)
    cells, index = distinct_cells(column)
    readings = read_dates(cells)
    mend = f"write all dates alike, as 2024-01-31; if the rows are already in order, say {parts.adding('ignore', name)}"
    if not readings:
        year_first = cells.str.contains(_YEAR_FIRST).fill_null(True).to_numpy()
        sheet.require((year_first & ~year_first.all())[index], name, mend)
    agree = readings[0].eq_missing(readings[-1]).to_numpy()
    sheet.require(agree[index], name, f"the day may come first, or the month, so {mend}")
    return readings[0].gather(index)


def _as_order(ranks: pl.Series) -> pl.Series:
    """Like dates, ranks give an order but count no steps."""
    return ranks.cast(pl.Int64).cast(pl.Duration)


def read_months(cells: pl.Series) -> list[pl.Series]:
    """The cells as numbers of months, if they all name one."""
    numbers = {name: number for number, month in enumerate(_MONTHS.split()) for name in (month, month[:3])}
    months = cells.str.strip_chars().str.to_lowercase().replace_strict(numbers, default=None)
    return [months] if months.null_count() == cells.null_count() < len(cells) else []


def read_numbered(cells: pl.Series) -> list[pl.Series]:
    """The numbers in cells such as "week 2", if the words around them are always the same."""
    numbers = cells.str.extract(_NUMBER, 0).str.strip_chars().cast(pl.Float64)
    words = cells.str.replace(_NUMBER, "").str.replace_all(r"\s|s\b", "").drop_nulls().unique()
    is_numbered = len(words) == 1 and words.str.contains(r"^\D*\p{L}\D*$").all()
    return [numbers] if is_numbered and numbers.null_count() == cells.null_count() else []


def read_dates(cells: pl.Series) -> list[pl.Series]:
    """Each way to read all the cells as dates, or as times of day."""
    text = cells.str.strip_chars().replace("", None)
    if text.str.contains(_YEAR_FIRST).all():
        try:
            readings = [text.str.replace(r"^\d{4}.\d\d?$", "${0}-01").str.to_datetime(strict=False, time_zone="UTC")]
        except pl.exceptions.ComputeError:
            return []
    elif text.str.contains(r"\b\d{4}\b").all():
        text = text.str.replace_all(r"[-/.,\s]+", " ")
        forms = map("".join, itertools.product(_DAYS, _HOURS))
        readings = [text.str.to_datetime(form, strict=False) for form in forms]
    else:
        readings = [text.str.to_time(form.strip(), strict=False) for form in _HOURS[1:]]
    return [reading for reading in readings if reading.null_count() == text.null_count()]
