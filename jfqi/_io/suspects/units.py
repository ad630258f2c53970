"""Columns that may say which rows follow one another: ids of patients or machines, and times."""

from __future__ import annotations

import enum
import re
from typing import NamedTuple

import numpy as np

from jfqi._base import Float
from jfqi._base.errors import option
from jfqi._io.labels import SAMPLE
from jfqi._io.lazy import pl
from jfqi._io.moves import MoveIds, MoveMask
from jfqi._io.names import KNOWN, Parts, plain
from jfqi._io.order import read_dates, read_months, read_numbered
from jfqi._io.sheet import distinct_cells, flag_values
from jfqi._io.suspects.spare import TELLING_COUNT, Chain, ask, has_fractions

type Times = Float[np.ndarray, " moves"]

_ID = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[dD]$")
_TIME_UNIT = re.compile(r"(second|minute|hour|day|weekday|week|month|quarter|year)s?")
_WEEKDAY = r"(?i)^\s*(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?\s*$"
_MOST_BLANK_IDS = 0.1
# From December to January is one month on, not eleven back.
_MOST_MONTHS_ON = 3
_STRIDE_TOLERANCE = 1e-3
_FIRST_CELLS = 100


class Evidence(enum.IntEnum):
    """How surely a column tells units apart."""

    NONE = 0
    BLOCKS = 1
    TURNS_OR_NAME = 2
    EXPLAINS = 3


class Groups(NamedTuple):
    """A column as ids: a code for each move, and the next move with that code and episode key, or -1."""

    code: MoveIds
    successor: MoveIds

    @classmethod
    def of(cls, column: pl.Series, chain: Chain) -> Groups | None:
        """None for what cannot be ids: fractions, many blanks, one value, or values that never repeat."""
        rows = chain.moves.state
        if has_fractions(chain.sample(column)) or column.head(10 * SAMPLE).n_unique() == 10 * SAMPLE:
            return None
        cells, code = distinct_cells(column.gather(rows))
        if len(cells) in (1, len(code)) or flag_values(cells)[1][code].mean() > _MOST_BLANK_IDS:
            return None
        unit = chain.moves.order.key[rows].astype(np.int64) * len(cells) + code
        order = np.argsort(unit, kind="stable")
        same = np.diff(unit[order]) == 0
        successor = np.full(len(code), -1)
        successor[order[:-1][same]] = order[1:][same]
        return cls(code, successor)


def refuse_ids(parts: Parts, columns: list[pl.Series], chain: Chain) -> None:
    """In steps: ids across which rows would be chained. The surest is asked about."""
    found = [
        (evidence, groups.code.max(), column.name)
        for column in columns
        if (groups := Groups.of(column, chain)) and (evidence := _evidence(parts, column, groups, chain))
    ]
    if found:
        name = max(found)[-1]
        advice = f"If it tells patients, machines or the like apart, say {parts.adding('episode', name)}"
        if not parts.flags_endings:
            advice += f"; if some of its values mark endings, list them as in {option('done', {name: ['VALUE']})}"
        ask(parts, name, "looks like an id, but changes between rows that would be chained as steps", advice)


def _evidence(parts: Parts, column: pl.Series, groups: Groups, chain: Chain) -> Evidence:
    code, successor = groups
    moves = chain.moves
    stays = chain.links & (code == np.roll(code, -1))
    crosses = chain.links & ~stays
    goes_on = successor >= 0
    repeats = _are_many(goes_on)
    key = moves.order.key[moves.state]
    same_key = np.append(key[1:] == key[:-1], False)
    if repeats and _explains_times(successor, same_key, chain):
        return Evidence.EXPLAINS
    if moves.order.is_counted or not crosses.any():
        return Evidence.NONE
    overruns = (chain.flagged & same_key).any()
    if repeats and overruns and _explains_flags(goes_on, chain.flagged):
        return Evidence.EXPLAINS

    episode = np.cumsum(moves.last) - moves.last
    returns = crosses & goes_on & (episode[successor] == episode)
    mostly_stays = stays.sum() >= crosses.sum()
    parts_runs = mostly_stays and not returns.any() and (crosses & np.roll(stays, 1) & np.roll(stays, -1)).any()
    in_blocks = repeats and np.count_nonzero(np.diff(code[np.argsort(moves.state)])) == code.max()
    is_reordered = (np.diff(moves.state) < 0).any()
    is_called_id = _ID.search(column.name) and plain(column.name) not in KNOWN
    # Where flags say how episodes end, a change of the day or the year is just time passing.
    is_passing_time = chain.flagged.any() and _is_calendar(column)
    if moves.order.is_marked and chain.flagged.any() and not overruns:
        # A key that one flag closes vouches for its episode, unless ids that no other key shares divide it further.
        divides = is_reordered or is_called_id or (parts_runs and key.max() > key.min() and not is_passing_time)
        return Evidence.BLOCKS if in_blocks and mostly_stays and divides else Evidence.NONE
    takes_turns = returns.sum() >= max(chain.links.sum() / 2, 2) and (np.diff(successor[goes_on]) > 0).all()
    if takes_turns or is_called_id:
        return Evidence.TURNS_OR_NAME
    is_one_run = repeats and not (moves.order.is_marked or parts.flags_endings or chain.flagged.any())
    is_blocked = parts_runs or (in_blocks and (mostly_stays or (is_reordered and not parts["episode"])))
    return Evidence.BLOCKS if is_one_run or (is_blocked and not is_passing_time) else Evidence.NONE


def _are_many(goes_on: MoveMask) -> bool:
    """Ids repeat: a third of the moves, or more, have a later one in their group."""
    return bool(3 * goes_on.sum() >= len(goes_on))


def _explains_times(successor: MoveIds, same_key: MoveMask, chain: Chain) -> bool:
    """The time stalls from row to row, but rises within each group."""
    if chain.moves.order.time is None:
        return False
    time = chain.moves.order.time[chain.moves.state]
    goes_on = (successor >= 0) & ~chain.flagged
    skips = goes_on & (successor > np.arange(len(successor)) + 1)
    return bool(skips.any() and (np.roll(time, -1) <= time)[same_key].any() and (time[successor] > time)[goes_on].all())


def _explains_flags(goes_on: MoveMask, flagged: MoveMask) -> bool:
    """Every flag falls on the last row of a group, and there are too many for that to be chance."""
    return bool(not goes_on[flagged].any() and flagged.sum() >= np.clip((~goes_on).sum() / 2, 2, TELLING_COUNT))


def _is_calendar(column: pl.Series) -> bool:
    cells = column.head(_FIRST_CELLS).cast(pl.String)
    return bool(_TIME_UNIT.fullmatch(plain(column.name)) or cells.str.contains(_WEEKDAY).all() or read_months(cells))


def refuse_chains(parts: Parts, columns: list[pl.Series], chain: Chain) -> None:
    """In transitions whose episodes' ends are to count as endings: ids that part the rows into other episodes."""
    if (chain.links | chain.moves.last | chain.visited.dead_ends())[:-1].all():
        return
    for column in columns:
        if groups := Groups.of(column, chain):
            goes_on = (groups.successor >= 0) & ~chain.flagged
            if _are_many(goes_on) and chain.visited.leads_to(groups.successor[goes_on], goes_on).all():
                advice = f"If it tells episodes apart, say {parts.adding('episode', column.name)}"
                ask(parts, column.name, "parts the rows into unbroken chains of states", advice)


def refuse_clocks(parts: Parts, columns: list[pl.Series], chain: Chain) -> None:
    """In steps that are chained in the file's order: dates or step numbers that give another order."""
    for column in columns:
        if _gives_another_order(column, chain):
            advice = f"If it rises all through each true episode, say {option('step', column.name)}"
            advice += "; if it counts down to the end, it plays no part"
            ask(parts, column.name, "looks like a time, but falls between rows that would be chained", advice)


def _gives_another_order(column: pl.Series, chain: Chain) -> bool:
    # Within one episode's key, a flag in the wrong place is no reason for time to go back.
    follows = chain.links[:-1]
    if chain.moves.order.is_marked:
        follows = np.diff(chain.moves.order.key[chain.moves.state]) == 0

    def times(cells: pl.Series) -> Times:
        return cells.to_physical().cast(pl.Float64, strict=False).to_numpy()[chain.moves.state]

    def strides(cells: pl.Series) -> Times:
        return np.diff(times(cells))[follows]

    if column.dtype.is_temporal():
        return bool((strides(column) < 0).any())
    if column.dtype in (pl.String, pl.Categorical):
        column = column.cast(pl.String)
        head = column.head(_FIRST_CELLS)
        if read_dates(head) and (dates := read_dates(column)):
            return all((strides(reading) < 0).any() for reading in dates)
        if read_months(head) and (months := read_months(column)):
            stride = strides(months[0])
            return bool(((stride < 0) & (stride + 12 > _MOST_MONTHS_ON)).any())
        if read_numbered(head) and (numbers := read_numbered(column)):
            column = numbers[0]
    return bool((strides(column) < 0).any()) and _counts_steps(column.name, times(column), chain)


def _counts_steps(name: str, time: Times, chain: Chain) -> bool:
    """Numbers are a time if they restart, or never repeat in an episode and are regular or put its flag last."""
    links = chain.links[:-1]
    strides = np.diff(time)[links]
    if not chain.moves.order.is_marked and (strides == 1).mean() > 0.5 and np.ptp(time[1:][links][strides != 1]) == 0:
        return True
    key = chain.moves.order.key[chain.moves.state]
    same_key = np.diff(key) == 0
    overruns = chain.flagged[:-1][same_key].any()
    # The first episodes rule most columns out, and spare the sorting of all.
    for moves in slice(SAMPLE), slice(None):
        order = np.lexsort((time[moves], key[moves]))
        within = same_key[: len(order) - 1]
        sorted_strides = np.diff(time[order])[within]
        if not (sorted_strides > 0).all() or chain.flagged[order][:-1][within].any():
            return False
    if overruns or _TIME_UNIT.fullmatch(plain(name)):
        return True
    is_regular = len(strides) > 1 and np.ptp(sorted_strides) <= _STRIDE_TOLERANCE * sorted_strides.min()
    firsts = time[order][np.append(True, ~same_key)]
    return bool(is_regular or (len(firsts) >= TELLING_COUNT and np.ptp(firsts) == 0))
