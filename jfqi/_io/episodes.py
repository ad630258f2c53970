"""From rows to moves: which rows hold each move's state, action, reward and next state."""

from typing import NamedTuple

import numpy as np

from jfqi._base import Array, InputError
from jfqi._io.names import Parts
from jfqi._io.order import Order, in_time_order
from jfqi._io.table import Table

# How many rows below a state its action and its reward lie.
ALIGNMENTS = {"same-row": (0, 0), "next-row": (1, 1), "reward-next-row": (0, 1)}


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
        raise InputError(f"{table.source}: alignment is for steps, but each row here has its own next state.")
    order = in_time_order(table, parts, linked)
    return _of_steps(table, parts, order, idle, reward, alignment) if linked else _of_transitions(table, parts, order)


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
        raise InputError(f"{table.source} has no transition: no state is followed by an action and a reward.")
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
        raise InputError(f"{table.source}: the file does not show which row owns each reward. {_ALIGN}.")
    return "same-row"
