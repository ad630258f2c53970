"""Stops at a column that plays no part, but whose cells suggest one that would change the answer."""

from __future__ import annotations

import re
from typing import NoReturn

import numpy as np

from jfqi._base import InputError
from jfqi._base.errors import option, quoted
from jfqi._io.labels import SAMPLE
from jfqi._io.lazy import pl
from jfqi._io.moves import MoveIds, MoveMask, Moves, Visited
from jfqi._io.names import KNOWN, Parts, name_both, plain, twins
from jfqi._io.order import read_dates
from jfqi._io.sheet import Sheet, distinct_cells, flag_values


def require_nothing_overlooked(
    sheet: Sheet, parts: Parts, moves: Moves, visited: Visited, episode_ends: str | None, time_limit: int | None
) -> None:
    columns = spare_columns(sheet, parts)
    if not parts.free:
        return
    # A link joins a move to the next one.
    links = ~moves.last & np.append(visited.leads_to(slice(1, None)), False)
    spare = {column.name: _cells(column, moves.state[:SAMPLE]) for column in columns}
    linked = np.flatnonzero(links[:SAMPLE][:-1])
    if moves.alignment:
        _refuse_next_states(sheet, parts, spare, moves.state[:SAMPLE], linked)
    elif "state" not in parts.named:
        _refuse_twins(parts, spare, linked)
    if visited.features and "state" not in parts.named:
        _refuse_features(parts, spare, linked)
    told = (episode_ends or time_limit) and (moves.order.is_marked or not moves.alignment)
    if not (parts.flags_endings or told):
        refuse_endings(parts, columns, moves.state, links, visited)
    if not moves.alignment:
        if time_limit or episode_ends == "terminal":
            _refuse_chains(parts, columns, moves, visited, links)
        return
    if not parts["step"]:
        _refuse_clocks(parts, columns, moves, links)
    if not (moves.order.is_counted and parts["episode"]):
        _refuse_units(parts, columns, moves, links)
    if not moves.order.is_marked:
        _refuse_time_limits(parts, columns, moves, links)


def refuse_weights(sheet: Sheet, parts: Parts, rows: MoveIds, visited: Visited, action: MoveIds) -> None:
    """In transitions between labels, each of which counts once: probabilities or counts that say otherwise."""
    for column in spare_columns(sheet, parts):
        cells = _cells(column, rows[:SAMPLE])
        is_count = plain(column.name) in ("count", "counts", "freq", "frequency")
        if cells.dtype != float or not (is_count or ((cells >= 0) & (cells <= 1)).all()):
            continue
        weight = column.cast(pl.String).str.replace(",", ".").cast(pl.Float64, strict=False).to_numpy()[rows]
        pair = visited.state.astype(np.int64) * (action.max() + 1) + action
        total = np.bincount(pair, weight)[pair]
        if np.allclose(weight * np.bincount(pair)[pair], total):
            continue
        if is_count:
            _ask(parts, column.name, "may say how often each row was seen", "If so, repeat each row that many times")
        if np.allclose(total, 1, atol=1e-3) and _has_fractions(cells):
            advice = "If the file is a model, read it with read_mdp or jfqi solve"
            _ask(parts, column.name, "sums to 1 for each state and action", advice)


def spare_columns(sheet: Sheet, parts: Parts) -> list[pl.Series]:
    """The free columns that hold one value in each row."""
    columns = []
    for column in map(sheet.frame.get_column, parts.free):
        if column.dtype == pl.Binary or (isinstance(column.dtype, pl.Array) and column.dtype.size == 1):
            column = sheet.scalars(column.name).alias(column.name)
        if not column.dtype.is_nested() and column.dtype != pl.Object:
            columns.append(column.to_physical() if column.dtype == pl.Duration else column)
    return columns


def _ask(parts: Parts, name: str, finding: str, advice: str) -> NoReturn:
    harmless = f"if it plays no part, say {parts.adding('ignore', name)}"
    raise InputError(f"{parts.source}: column {name!r} {finding}. {advice}; {harmless}.")


def _cells(column: pl.Series, rows: MoveIds) -> np.ndarray:
    """Numbers, with NaN for a blank, if they all are; else text."""
    cells = column.gather(rows)
    value, blank = flag_values(cells)
    if (np.isfinite(value) | blank).all():
        return value
    return np.array(cells.cast(pl.String).fill_null("").str.strip_chars().to_list(), object)


def _has_fractions(cells: np.ndarray) -> bool:
    return cells.dtype == float and bool((np.nan_to_num(cells) % 1 != 0).any())


def _refuse_next_states(sheet: Sheet, parts: Parts, spare: dict[str, np.ndarray], rows: MoveIds, at: MoveIds) -> None:
    """In what seemed to be steps: a second column of states. `at` lists the moves that are linked to the next."""
    first = sheet.frame[parts["state"][0]]
    state = np.zeros(len(rows)) if first.dtype.is_nested() else _cells(first, rows)
    for name in parts.free:
        is_like = first.dtype in (pl.Array, pl.Struct) and sheet.frame[name].dtype == first.dtype
        if (cells := spare.get(name)) is not None:
            foretells = len(set(state[at + 1])) > 2 and list(cells[at]) == list(state[at + 1])
            overlaps = len(set(cells) & set(state)) > max(2, len(set(cells) | set(state)) / 2)
            # A trait or a count overlaps with numbered states by chance.
            is_plain = cells.dtype == float and set(np.diff(cells)[at]) in ({0}, {1})
            is_like = foretells or (overlaps and not (is_plain or parts["episode"]))
        if is_like or re.match(r"next(?!act)|(prev|previous|old|new|last)(s$|state|obs)", plain(name)):
            _ask(parts, name, "looks like a column of states", f"If it is, name the two with {name_both()}")


def _refuse_twins(parts: Parts, spare: dict[str, np.ndarray], at: MoveIds) -> None:
    """In transitions: two columns that hold a value and the next one, by their names or by their cells."""
    pairs = twins(parts.free, parts.free)
    foretold = {tuple(cells[at]): name for name, cells in spare.items()}
    for name, cells in spare.items():
        later = foretold.get(tuple(cells[at + 1]), name)
        if later != name and len(set(cells[at + 1])) > 2 and not (cells[at + 1] > cells[at]).all():
            pairs[name] = later
    for name, later in pairs.items():
        if plain(name) not in KNOWN:
            both = f"{parts.adding('state', name)} and {parts.adding('next_state', later)}"
            _ask(parts, name, f"has its next value in {later!r}", f"If it is part of the state, say {both}")


def _refuse_features(parts: Parts, spare: dict[str, np.ndarray], at: MoveIds) -> None:
    """Numbers between the features; or, in steps, a measurement right beside them."""
    places = [parts.columns.index(name) for name in parts["state"]]
    for name, cells in spare.items():
        place = parts.columns.index(name)
        if cells.dtype != float or len(np.unique(cells)) < 2:
            continue
        is_chance_or_time = ((cells >= 0) & (cells <= 1)).all() or (cells[at + 1] >= cells[at]).all()
        is_beside = place in (min(places) - 1, max(places) + 1) and not parts["next_state"]
        if min(places) < place < max(places) or (is_beside and _has_fractions(cells) and not is_chance_or_time):
            advice = f"If it is one of them, say {parts.adding('state', name)}"
            advice += f" and {parts.adding('next_state', name)}" * bool(parts["next_state"])
            _ask(parts, name, f"holds numbers, and sits among the features {quoted(parts['state'], 4)}", advice)


def _two_valued(column: pl.Series, rows: MoveIds) -> tuple[MoveMask, bool] | None:
    """Where a column of two values holds the one that is not 0, and whether it can be read as flags."""
    if column.head(SAMPLE).n_unique() > 8:
        return None
    cells, index = distinct_cells(column.gather(rows))
    value, blank = flag_values(cells)
    levels = np.unique(np.where(blank, 0, value))
    if len(levels) == 2 and levels[0] == 0 and (levels[1] == 1 or (levels[1] < 1 and not blank.any())):
        return (value > 0)[index], True
    return (index > 0, False) if len(cells) == 2 and not (blank.any() or _has_fractions(value)) else None


def refuse_endings(parts: Parts, columns: list[pl.Series], rows: MoveIds, links: MoveMask, visited: Visited) -> None:
    """With no column of endings: two values that may mark them."""
    dead_ends = visited.dead_ends()
    for column in columns:
        if (found := _two_valued(column, rows)) is None:
            continue
        marks, are_flags = found
        is_trait = 3 * links.sum() >= len(links) and (marks == np.roll(marks, -1))[links].all()
        # Whether each move's next state is also entered under the other value.
        mixed = ~dead_ends
        if not visited.features:
            mixed = np.isin(visited.next_state, np.intersect1d(visited.next_state[marks], visited.next_state[~marks]))
        if is_trait or len(np.unique(marks == dead_ends)) == 1 or (mixed & dead_ends).any():
            continue
        # How much likelier the chain of states is to break at a mark than elsewhere.
        lead = links[~marks].mean() - links[marks].mean()
        done = option("done", column.name)
        if not are_flags:
            ends = marks == (lead > 0)
            if abs(lead) > 0.5 and not links[ends].any() and not dead_ends[ends].all():
                finding = f"holds {column[int(rows[np.argmax(ends)])]!r} just where the chain of states breaks"
                _ask(parts, column.name, finding, f"If that marks an ending, make it 1, the other 0, and say {done}")
            continue
        breaks_tell = links.mean() > 0.6 and not links[:-1].all()
        is_lopsided = abs(marks.mean() - 0.5) > 0.1
        if abs(lead) >= 0.25 or not mixed.any() or (not breaks_tell and (is_lopsided or visited.features)):
            ones = f"true or 1 marks an ending, say {done}"
            zeros = f"false or 0 marks an ending, say {option('continues', column.name)}"
            ones_end = lead > 0 if links.mean() >= 0.5 and abs(lead) >= 0.25 else marks.mean() < 0.5
            advice = f"If {ones}; if {zeros}" if ones_end else f"If {zeros}; if {ones}"
            _ask(parts, column.name, "holds flags, and there is no done column", advice)


def _refuse_time_limits(parts: Parts, columns: list[pl.Series], moves: Moves, links: MoveMask) -> None:
    """Flags that are raised just when an episode has reached the greatest length."""
    for column in columns:
        marks, are_flags = _two_valued(column, moves.state) or (links, False)
        if are_flags and (marks & links).any():
            closing = np.flatnonzero(marks | moves.last)
            lengths = np.diff(closing, prepend=-1)
            if lengths[marks[closing]].min() == lengths.max() > 1:
                advice = f"If it marks a time limit, say {option('truncated', column.name)}"
                _ask(parts, column.name, f"is true whenever an episode has run for {lengths.max():,} steps", advice)


def _groups(column: pl.Series, moves: Moves) -> tuple[MoveIds, MoveIds] | None:
    """If a column could hold ids: a code for each move, and the next move with that code and episode key, or -1."""
    if _has_fractions(_cells(column, moves.state[:SAMPLE])) or column.head(10 * SAMPLE).n_unique() == 10 * SAMPLE:
        return None
    cells, code = distinct_cells(column.gather(moves.state))
    if len(cells) in (1, len(code)) or flag_values(cells)[1][code].mean() > 0.1:
        return None
    unit = moves.order.key[moves.state].astype(np.int64) * len(cells) + code
    order = np.argsort(unit, kind="stable")
    same = np.diff(unit[order]) == 0
    successor = np.full(len(code), -1)
    successor[order[:-1][same]] = order[1:][same]
    return code, successor


def _refuse_units(parts: Parts, columns: list[pl.Series], moves: Moves, links: MoveMask) -> None:
    """In steps: ids of patients or machines, across which rows would be chained. The surest is asked about."""
    found = [
        (evidence, groups[0].max(), column.name)
        for column in columns
        if (groups := _groups(column, moves)) and (evidence := _evidence(parts, column.name, *groups, moves, links))
    ]
    if found:
        name = max(found)[-1]
        advice = f"If it tells patients, machines or the like apart, say {parts.adding('episode', name)}"
        _ask(parts, name, "looks like an id, but changes between rows that would be chained as steps", advice)


def _evidence(parts: Parts, name: str, code: MoveIds, successor: MoveIds, moves: Moves, links: MoveMask) -> int:
    """How surely a column tells units apart: 0 if it varies as a note or a reading does, and at most 3."""
    stays = links & (code == np.roll(code, -1))
    crosses = links & ~stays
    goes_on = successor >= 0
    repeats = 3 * goes_on.sum() >= len(code)
    flagged = moves.done | moves.cut
    key = moves.order.key[moves.state]
    same_key = np.append(key[1:] == key[:-1], False)
    skips = goes_on & ~flagged & (successor > np.arange(len(code)) + 1)
    if moves.order.time is not None and repeats and skips.any():
        time = moves.order.time[moves.state]
        if (np.roll(time, -1) <= time)[same_key].any() and (time[successor] > time)[goes_on & ~flagged].all():
            return 3
    if moves.order.is_counted or not crosses.any():
        return 0

    episode = np.cumsum(moves.last) - moves.last
    returns = crosses & goes_on & (episode[successor] == episode)
    mostly_stays = stays.sum() >= crosses.sum()
    parts_runs = mostly_stays and not returns.any() and (crosses & np.roll(stays, 1) & np.roll(stays, -1)).any()
    in_blocks = repeats and np.count_nonzero(np.diff(code[np.argsort(moves.state)])) == code.max()
    is_reordered = (np.diff(moves.state) < 0).any()
    is_called_id = re.search(r"(?i:(^|[\W_])id)$|[a-z]I[dD]$", name) and plain(name) not in KNOWN
    overruns = (flagged & same_key).any()
    if key.max() > key.min() and flagged.any() and not overruns:
        # Several keys, each closed by at most one flag, vouch for their episodes, unless an id divides them further.
        return int(in_blocks and mostly_stays and bool(is_reordered or parts_runs or is_called_id))
    if repeats and overruns and not goes_on[flagged].any() and flagged.sum() >= np.clip((~goes_on).sum() / 2, 2, 5):
        return 3
    takes_turns = returns.sum() >= max(links.sum() / 2, 2) and (np.diff(successor[goes_on]) > 0).all()
    if takes_turns or is_called_id:
        return 2
    is_one_run = repeats and not (moves.order.is_marked or parts.flags_endings or flagged.any())
    return int(is_one_run or parts_runs or (in_blocks and (mostly_stays or (is_reordered and not parts["episode"]))))


def _refuse_chains(parts: Parts, columns: list[pl.Series], moves: Moves, visited: Visited, links: MoveMask) -> None:
    """In transitions whose episodes' ends are to count as endings: ids that part the rows into other episodes."""
    unexplained = ~(links | moves.last | visited.dead_ends())[:-1]
    for column in columns:
        if unexplained.any() and (groups := _groups(column, moves)):
            successor = groups[1]
            goes_on = (successor >= 0) & ~(moves.done | moves.cut)
            if 3 * goes_on.sum() >= len(goes_on) and visited.leads_to(successor[goes_on], goes_on).all():
                advice = f"If it tells episodes apart, say {parts.adding('episode', column.name)}"
                _ask(parts, column.name, "parts the rows into unbroken chains of states", advice)


def _refuse_clocks(parts: Parts, columns: list[pl.Series], moves: Moves, links: MoveMask) -> None:
    """In steps that are chained in the file's order: dates or step numbers that give another order."""
    for column in columns:
        dates = [column] if column.dtype.is_temporal() else []
        if column.dtype == pl.String and read_dates(column.head(100)):
            dates = read_dates(column)
        readings = dates or [column]
        times = [cells.to_physical().cast(pl.Float64, strict=False).to_numpy()[moves.state] for cells in readings]
        falls = all((np.diff(time)[links[:-1]] < 0).any() for time in times)
        if falls and (dates or _counts_steps(times[0], moves, links[:-1])):
            advice = f"If it rises all through each true episode, say {option('step', column.name)}"
            _ask(parts, column.name, "looks like a time, but falls between rows that would be chained", advice)


def _counts_steps(time: np.ndarray, moves: Moves, links: MoveMask) -> bool:
    strides = np.diff(time)[links]
    if not moves.order.is_marked and (strides == 1).mean() > 0.5 and np.ptp(time[1:][links][strides != 1]) == 0:
        return True
    key = moves.order.key[moves.state]
    same_key = np.diff(key) == 0
    flagged = moves.done | moves.cut
    overruns = flagged[:-1][same_key].any()
    counts_down = flagged.any() and (strides == -1).all()
    if not overruns and (len(strides) < 3 or counts_down or _has_fractions(time[:SAMPLE])):
        return False
    order = np.lexsort((time, key))
    sorted_strides = np.diff(time[order])[same_key]
    ends_last = overruns and (sorted_strides > 0).all() and not flagged[order][:-1][same_key].any()
    return bool(ends_last or (sorted_strides.min() > 0 and np.ptp(sorted_strides) == 0))
