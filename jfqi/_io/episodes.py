"""Which rows follow each other, which row owns an action and a reward, and how each episode stops."""

from typing import NamedTuple

import numpy as np

from jfqi._base.precision import Array
from jfqi._io.labels import groups
from jfqi._io.names import CLOCKS, OWNER, Parts, plain
from jfqi._io.table import Table, distinct

# How many rows below a state its action and its reward lie.
ALIGNMENTS = {"same-row": (0, 0), "next-row": (1, 1), "reward-next-row": (0, 1)}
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


class Moves(NamedTuple):
    """One entry for each action taken, in the order of time.

    Attributes:
        state: The table's row that holds the state.
        action: Likewise.
        reward: Likewise.
        next_state: Likewise; -1 if there is none.
        done: Whether a flag calls the move an ending.
        cut: Whether a flag calls it a cut.
        last: Whether it closes its episode.
        alignment: None if each row is a transition.
        is_marked: Whether a column tells episodes apart.
        has_gaps: Whether step numbers show that some rows are missing.
    """

    state: Array
    action: Array
    reward: Array
    next_state: Array
    done: Array
    cut: Array
    last: Array
    alignment: str | None
    is_marked: bool
    has_gaps: bool


def read_moves(table: Table, parts: Parts, idle: Array, reward: Array, alignment: str | None) -> Moves:
    """`idle` marks the rows with no action, and `reward` is NaN where it is blank."""
    linked = not parts.states()[1]
    if alignment and not linked:
        raise ValueError(f"{table.source}: alignment is for steps, but each row here has its own next state.")
    order = _in_time_order(table, parts, linked)
    return _of_steps(table, parts, order, idle, reward, alignment) if linked else _of_transitions(table, parts, order)


def _in_time_order(table: Table, parts: Parts, linked: bool) -> Order:
    """`linked` says that a row's next state is in the following row, so that the order must be right."""
    if not parts.find("episode") and linked:
        owners = [name for name in parts.free if OWNER.fullmatch(plain(name))]
        parts.taken["episode"] = [name for name in owners if table.frame[name].n_unique() < len(table)]
    rows: Array = np.arange(len(table), dtype=np.int32)
    gaps = np.zeros(len(table), bool)
    starts = table.flags(parts.find("first"))
    is_marked = bool(parts.find("episode") or parts.find("first"))
    episode = groups(table, parts.find("episode")) if parts.find("episode") else np.cumsum(starts, dtype=np.int32)
    if (episode[1:] < episode[:-1]).any():
        rows = np.argsort(episode, kind="stable")
    time = _times(table, parts) if linked or is_marked else None
    if time is not None:
        name = parts.find("step")[0]
        is_counter = plain(name) not in CLOCKS and (time[~np.isnan(time)] % 1 == 0).all()
        # A row with no time, such as one that only closes an episode, keeps its place.
        filled = time[rows][np.maximum.accumulate(np.where(np.isnan(time[rows]), 0, np.arange(len(rows))))]
        opens = np.diff(episode[rows], prepend=-1) != 0
        filled[opens & np.isnan(time[rows])] = -np.inf
        if not is_marked and len(np.unique(time[~np.isnan(time)])) < np.count_nonzero(~np.isnan(time)):
            previous = np.append(-np.inf, filled[:-1])
            episode, is_marked = np.cumsum(time <= previous if is_counter else time < previous), True
        elif ((filled[1:] < filled[:-1]) & ~opens[1:]).any():
            rows = rows[np.lexsort((filled, episode[rows]))]
        if linked and is_counter:
            stride = np.where(np.diff(episode[rows]) == 0, np.diff(time[rows]), np.nan)
            once = np.ones(len(table), bool)
            once[rows[1:]] = stride != 0
            mend = "its episode has this step twice. Name the columns that tell episodes apart with episode=NAMES"
            table.require(once, name, mend)
            gaps[1:] = stride > np.min(stride, where=stride > 0, initial=np.inf)
    return Order(rows, starts[rows] | (np.diff(episode[rows], prepend=-1) != 0), gaps, is_marked)


def _times(table: Table, parts: Parts) -> Array:
    import polars as pl

    if not parts.find("step"):
        return None
    name = parts.find("step")[0]
    column = table.scalars(name)
    if column.dtype == pl.String and column.str.contains(_DATE).any():
        cells, index = distinct(column)
        text = cells.str.strip_chars()
        moments = text.str.to_datetime(strict=False) if text.str.contains(r"^\d{4}-").any() else None
        readable = np.zeros(len(cells), bool) if moments is None else moments.is_not_null().to_numpy()
        mend = f"write dates as 2024-01-31, or keep the file's order of rows with ignore={name!r}"
        table.require((readable | cells.is_null().to_numpy())[index], name, mend)
        column = column if moments is None else moments.gather(index)
    if column.dtype.is_temporal():
        return column.to_physical().rank("dense").cast(pl.Float64).to_numpy() + 0.5
    return table.numbers(name)


def _of_transitions(table: Table, parts: Parts, order: Order) -> Moves:
    """Each row is a whole move."""
    done, cut, last = (table.flags(parts.find(part))[order.rows] for part in ("done", "truncated", "last"))
    last |= done | cut | np.append(order.starts[1:], order.is_marked)
    return Moves(order.rows, order.rows, order.rows, order.rows, done, cut, last, None, order.is_marked, False)


def _of_steps(table: Table, parts: Parts, order: Order, idle: Array, reward: Array, alignment: str | None) -> Moves:
    """Each row is a state, and the next row of its episode is the next state."""
    rows = order.rows
    done, cut, last = (table.flags(parts.find(part), idle)[rows] for part in ("done", "truncated", "last"))
    idle, reward = idle[rows], reward[rows]
    action_lag = ALIGNMENTS[alignment][0] if alignment else int(idle[0] and np.isnan(reward[0]))
    stops = done | cut | last
    if not action_lag:
        # A row with no action holds the final state of the episode above it, even after a flag.
        stops = (stops & ~np.append(idle[1:], False)) | (idle & (stops | (not order.is_marked)))
    starts = order.starts | np.append(True, stops[:-1]) | (idle & bool(action_lag) & (not order.is_marked))
    ends = np.append(starts[1:], True)
    alignment = alignment or _alignment(table, idle, reward, starts, ends)
    action_lag, reward_lag = ALIGNMENTS[alignment]

    fine = np.ones(len(rows), bool)
    fine[rows] = ~idle | (starts if action_lag else ends)
    table.require(fine, parts.need("action")[0], "each step needs an action")
    if not reward_lag:
        fine[rows] = ~idle | (np.nan_to_num(reward) == 0)
        table.require(fine, parts.need("reward")[0], f"no action on this row earns it. {_ALIGN}")

    followed = ~ends & ~np.append(order.gaps[1:], False)
    if reward_lag and order.gaps.any():
        fine[rows] = ~order.gaps
        table.require(fine, parts.need("step")[0], "the step before it is missing, so its reward belongs to no state")
    at = np.flatnonzero(followed if reward_lag else ~idle)
    if not len(at):
        raise ValueError(f"{table.source} has no transition: no state is followed by an action and a reward.")
    after = np.minimum(at + 1, len(rows) - 1)
    closing = followed[at] & ends[after] & (idle[after] | bool(reward_lag))
    done, cut = (flag[at] | (closing & flag[after]) for flag in (done, cut))
    next_state = np.where(followed[at], rows[after], -1)
    state, action, paid = rows[at], rows[at + action_lag], rows[at + reward_lag]
    last = np.diff(np.cumsum(starts)[at], append=-1) != 0
    return Moves(state, action, paid, next_state, done, cut, last, alignment, order.is_marked, order.gaps.any())


_ALIGN = (
    "Say where a state's action and reward lie: alignment='same-row', alignment='next-row' or "
    "alignment='reward-next-row'"
)


def _alignment(table: Table, idle: Array, reward: Array, starts: Array, ends: Array) -> str:
    """Blanks at the edges of every episode show the layout."""
    unpaid = np.isnan(reward)
    if (idle & unpaid)[starts].all():
        return "next-row"
    if unpaid[starts].all() and idle[ends].all() and not unpaid[ends & ~starts].any():
        return "reward-next-row"
    padded = (np.nan_to_num(reward[starts]) == 0).all() and idle[ends].all() and not unpaid[ends].any()
    if padded or idle[starts].all():
        raise ValueError(f"{table.source}: the file does not show which row owns each reward. {_ALIGN}.")
    return "same-row"
