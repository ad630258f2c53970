"""Puts a table's rows in the order of time, episode by episode."""

from typing import NamedTuple

import numpy as np

from jfqi._base import Array, InputError
from jfqi._io.labels import groups
from jfqi._io.names import CLOCKS, OWNER, Parts, plain
from jfqi._io.table import Table, distinct

_DATE = r"^\s*\d+([-/.]\d+[-/.]|:)\d|^\s*\d{4}-\d|\p{L}{3}.*\d\d"


class Order(NamedTuple):
    """The table's rows in the order of time, episode by episode.

    Attributes:
        rows: Positions in the table, `[n]`.
        starts: Whether each opens an episode, flags of endings aside.
        gaps: Whether steps are missing just before each.
        is_marked: Whether the table tells episodes apart.
    """

    rows: Array
    starts: Array
    gaps: Array
    is_marked: bool


def in_time_order(table: Table, parts: Parts, linked: bool) -> Order:
    """`linked` says that a row's next state is in the following row, so that the order must be right."""
    if linked and not parts.find("episode"):
        owners = [name for name in parts.free if OWNER.fullmatch(plain(name))]
        # An id that never repeats names rows.
        parts.taken["episode"] = [
            name for name in owners if plain(name) != "id" or table.frame[name].n_unique() < len(table)
        ]
    starts, is_marked = table.flags(parts.find("first")), bool(parts.find("episode") or parts.find("first"))
    episode = groups(table, parts.find("episode")) if parts.find("episode") else np.cumsum(starts, dtype=np.int32)
    rows: Array = np.arange(len(table), dtype=np.int32)
    if (episode[1:] < episode[:-1]).any():
        rows = np.argsort(episode, kind="stable")
    order = Order(rows, _changes(episode[rows]), np.zeros(len(table), bool), is_marked)
    if (linked or is_marked) and parts.find("step"):
        if linked or plain(parts.find("step")[0]) not in CLOCKS or "step" in parts.named or not parts.find("done"):
            order = _by_step(table, parts, order, linked)
        else:
            # Transitions with their own flags need no order, so their dates are not worth refusing.
            parts.taken["step"] = []
    return order._replace(starts=order.starts | starts[order.rows])


def _changes(values: Array) -> Array:
    return np.append(True, values[1:] != values[:-1])


def _by_step(table: Table, parts: Parts, order: Order, linked: bool) -> Order:
    rows, starts, gaps, is_marked = order
    name = parts.find("step")[0]
    time, is_date = _times(table, name)
    given = time[~np.isnan(time)]
    is_counter = plain(name) not in CLOCKS and not is_date and (given % 1 == 0).all()
    # A row with no time, such as one that only closes an episode, keeps its place.
    filled = np.where(starts & np.isnan(time[rows]), -np.inf, time[rows])
    filled = filled[np.maximum.accumulate(np.where(np.isnan(filled), 0, np.arange(len(rows))))]
    goes_back = ((filled[1:] < filled[:-1]) & ~starts[1:]).any()
    if not is_marked and len(np.unique(given)) < len(given):
        restarts = time[1:] <= filled[:-1] if is_counter else time[1:] < filled[:-1]
        starts, is_marked = np.append(True, restarts), bool(restarts.any())
    elif goes_back:
        rows = rows[np.lexsort((filled, np.cumsum(starts)))]
    if not linked:
        return Order(rows, starts, gaps, is_marked)

    stride = np.where(starts[1:], np.nan, np.diff(time[rows]))
    uneven = stride > np.min(stride, where=stride > 0, initial=np.inf)
    if is_counter:
        mend = "its episode has this step twice. Name the columns that tell episodes apart with episode=NAMES"
        table.require(~table.mask(rows[1:][stride == 0]), name, mend)
        gaps = np.append(False, uneven)
    is_surely_time = is_date or "step" in parts.named or plain(name) == "timestamp" or (stride == 1)[stride > 0].all()
    if goes_back and not is_surely_time:
        raise InputError(
            f"{table.source}: column {name!r} is not in rising order. If it is the time of each row, say "
            f"step={name!r}; if the rows are already in order, say ignore={name!r}."
        )
    return Order(rows, starts, gaps, is_marked)


def _times(table: Table, name: str) -> tuple[Array, bool]:
    """Numbers that rise with time, NaN where blank, and whether they come from dates."""
    import polars as pl

    column = table.frame[name]
    if column.dtype == pl.String and column.str.contains(_DATE).any():
        cells, index = distinct(column)
        text = cells.str.strip_chars()
        mend = f"write all dates alike, as 2024-01-31, or keep the file's order of rows with ignore={name!r}"
        table.require(text.str.contains(r"^\d{4}[-/]\d\d?[-/]\d").fill_null(True).to_numpy()[index], name, mend)
        try:
            moments = text.str.to_datetime(strict=False, time_zone="UTC")
        except pl.exceptions.ComputeError:
            moments = text.clear(len(text))
        table.require((moments.is_not_null() | text.is_null()).to_numpy()[index], name, mend)
        column = moments.gather(index)
    if column.dtype.is_temporal():
        return column.to_physical().rank("dense").cast(pl.Float64).to_numpy(), True
    time = table.numbers(name)
    table.require(~np.isinf(time), name, "it must be a finite number")
    return time, False
