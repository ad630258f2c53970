"""Columns that may mark where episodes end, or where they are cut."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from jfqi._base import Bool
from jfqi._base.errors import option, quoted
from jfqi._io.lazy import pl
from jfqi._io.moves import MoveIds, MoveMask, Visited
from jfqi._io.names import Parts
from jfqi._io.suspects.spare import TELLING_COUNT, Chain, Levels, ask, has_word

type LevelMask = Bool[np.ndarray, " levels"]

# Words decide only where the cells are too few to.
ENDING_WORDS = (
    "end ends ended ending done over final terminal terminated absorbing finished closed died dead death discharged "
    "won lost churned status outcome reason alive mask discount continues"
)
_CUT_WORDS = "censored censor censoring cut truncated timeout timed limit dropout"
_FEW_MOVES = 12
_FEW_LEVELS = 8
# Unless episodes are marked, the next may start where the last ended, so not every ending breaks the chain.
_BREAKS_AT_ENDINGS = 0.4
_BREAKS_AT_KNOWN_ENDS = 0.9
_TIMES_RARER_ELSEWHERE = 4
_SIGNIFICANCE = 0.01
# Flags: how much likelier a break is under one value, how linked a telling chain is, how large a minority is.
_CLEAR_LEAD = 0.25
_MOSTLY_LINKED = 0.6
_MINORITY = 0.4


def refuse_endings(parts: Parts, columns: list[pl.Series], chain: Chain) -> None:
    dead_ends = chain.visited.dead_ends()
    is_one_run = bool(chain.moves.alignment) and not chain.moves.order.is_marked
    is_open = ~chain.flagged if parts.flags_endings or chain.moves.alignment else ~(chain.flagged | dead_ends)
    flags_close_all = chain.moves.order.is_marked and chain.links[is_open].all()
    if parts.flags_endings and (is_one_run or flags_close_all):
        return
    for name, levels in _few_valued(columns, chain.moves.state):
        if _is_trait(name, levels, chain.links) or (parts.flags_endings and has_word(name, _CUT_WORDS)):
            continue
        marks = levels.flags()
        if marks is not None and not parts.flags_endings:
            if _flags_may_end(name, marks, chain.links, chain.visited):
                _ask_about_flags(parts, name, marks, chain.links)
        elif marks is not None and _may_end_too(name, marks, chain):
            ask(parts, name, "may mark further endings", f"If true or 1 does, say {parts.adding_ending(name)}")
        elif is_one_run:
            if (ends := _values_that_stand_alone(levels)).any():
                otherwise = f"; if it tells episodes apart, say {parts.adding('episode', name)}"
                _ask_about_values(parts, name, levels, ends, "now and then, and on the last row", otherwise)
        elif not _is_counter(levels, chain) and (ends := _values_at_breaks(name, levels, chain, is_open)).any():
            _ask_about_values(parts, name, levels, ends, "where the chain of states breaks")


def refuse_model_flags(parts: Parts, columns: list[pl.Series], rows: MoveIds, visited: Visited, pair: MoveIds) -> None:
    """A model's rows make no chain, so only flags and words can tell."""
    links = np.zeros(len(rows), bool)
    for name, levels in _few_valued(columns, rows):
        marks = levels.flags()
        if marks is None:
            ends = _worded(levels, ENDING_WORDS) | ((levels.value == 0) & has_word(name, "discount"))
            if not (parts.flags_endings or ends.all() or visited.dead_ends()[ends[levels.code]].all()):
                _ask_about_values(parts, name, levels, ends, "on some outcomes")
            continue
        barring = f"false or 0 marks a barred action, leave those rows out or say {option('allowed', name)}"
        is_of_pairs = not parts["allowed"] and _is_fixed_by(pair, marks)
        if is_of_pairs and not _is_fixed_by(visited.state, marks):
            endings = f"{parts.adding_ending(name)} if they are true, or {option('continues', name)} if false"
            ask(parts, name, "holds a flag for each action", f"If {barring}; for endings, say {endings}")
        if not parts.flags_endings and _flags_may_end(name, marks, links, visited):
            _ask_about_flags(parts, name, marks, links, f"; if {barring}" * is_of_pairs)
        if parts.flags_endings and has_word(name, ENDING_WORDS) and 0 < marks[visited.has_next].mean() <= 0.5:
            ask(parts, name, "may mark further endings", f"If true or 1 does, say {parts.adding_ending(name)}")


def refuse_cuts(parts: Parts, columns: list[pl.Series], chain: Chain) -> None:
    """In steps that only flags part into episodes: more flags, across which rows would be chained."""
    for name, levels in _few_valued(columns, chain.moves.state):
        marks = levels.flags()
        if marks is None:
            stops = _worded(levels, f"{_CUT_WORDS} {ENDING_WORDS}")
            stops[levels.code[chain.flagged]] = False
            if (stops[levels.code] & chain.links).any() and _stands_alone(stops[levels.code]):
                otherwise = f"; if a cut, make a column of flags for it and name that with {option('truncated')}"
                _ask_about_values(parts, name, levels, stops, "between rows that would be chained", otherwise)
            continue
        if not (marks & chain.links).any():
            continue
        cut = option("truncated", name)
        if limit := _time_limit(marks, chain):
            finding = f"is true whenever an episode has run for {limit:,} steps"
            ask(parts, name, finding, f"If it marks a time limit, say {cut}")
        if _is_other_way_out(name, marks, chain):
            advice = f"If it marks where an episode was cut short, say {cut}; if an ending, {parts.adding_ending(name)}"
            ask(parts, name, "is true now and then, but never at an ending", advice)


def _few_valued(columns: list[pl.Series], rows: MoveIds) -> Iterator[tuple[str, Levels]]:
    return ((column.name, levels) for column in columns if (levels := Levels.of(column, rows)))


def _is_trait(name: str, levels: Levels, links: MoveMask) -> bool:
    """What never changes along the chain describes whole episodes, unless a word says that it ends short ones."""
    if has_word(name, ENDING_WORDS) and np.count_nonzero(np.bincount(levels.code[links])) < 2:
        return False
    return bool(3 * links.sum() >= len(links) and (levels.code == np.roll(levels.code, -1))[links].all())


def _is_counter(levels: Levels, chain: Chain) -> bool:
    """A step number peaks at the breaks, yet marks no ending. In steps, one that falls is asked about as a time."""
    if len(levels.text) < 3 or np.isnan(levels.value).any():
        return False
    strides = np.diff(levels.value[levels.code])[chain.links[:-1]]
    rises = (strides > 0).mean() > 0.9 if len(strides) else False
    return bool(rises or (chain.moves.alignment and (strides < 0).all()))


def _worded(levels: Levels, words: str) -> LevelMask:
    return np.array([has_word(text, words) for text in levels.text])


def _stands_alone(marks: MoveMask) -> bool:
    """Few episodes are one step long, so their ends seldom come twice running."""
    return bool(2 * (marks[1:] & marks[:-1]).sum() < marks.sum())


def _is_fixed_by(ids: MoveIds, marks: MoveMask) -> bool:
    return not np.isin(ids[marks], ids[~marks]).any()


def _values_at_breaks(name: str, levels: Levels, chain: Chain, is_open: MoveMask) -> LevelMask:
    """The values at which the chain breaks, if it seldom does elsewhere and chance cannot explain that."""
    from scipy.special import chdtrc

    links = chain.links
    none = np.zeros(len(levels.text), bool)
    count = np.bincount(levels.code[is_open], minlength=len(none))
    breaks = np.bincount(levels.code[is_open & ~links], minlength=len(none))
    if breaks.sum() in (0, count.sum()):
        return none
    usual = breaks.sum() / count.sum()
    rate = breaks / np.maximum(count, 1)
    ends = rate > max(usual, _BREAKS_AT_KNOWN_ENDS if chain.moves.order.is_marked else _BREAKS_AT_ENDINGS)
    if not ends.any():
        return none
    if _TIMES_RARER_ELSEWHERE * breaks[~ends].sum() / count[~ends].sum() > breaks[ends].sum() / count[ends].sum():
        return none
    chi_squared = (count * (rate - usual) ** 2).sum() / (usual * (1 - usual))
    is_worded = has_word(name, ENDING_WORDS) or _worded(levels, ENDING_WORDS)[ends].any()
    # Alone, the file's last row is no evidence: the chain always stops there.
    is_significant = (is_open & ~links)[:-1].any() and chdtrc(np.count_nonzero(count) - 1, chi_squared) < _SIGNIFICANCE
    return ends if is_worded or is_significant else none


def _values_that_stand_alone(levels: Levels) -> LevelMask:
    """Steps never break their chain. Endings are then a minority that stands alone and closes the file."""
    ends = np.full(len(levels.text), len(levels.text) <= _FEW_LEVELS)
    ends[np.bincount(levels.code).argmax()] = False
    if levels.code[0] != levels.code[-1]:
        ends[levels.code[0]] = False
    marks = ends[levels.code]
    return ends & bool(marks[-1] and marks.mean() <= _MINORITY and _stands_alone(marks))


def _may_end_too(name: str, marks: MoveMask, chain: Chain) -> bool:
    """Beside a done column, where neither episodes nor a long chain of states can show a second kind of ending."""
    chain_tells = chain.links.mean() > _MOSTLY_LINKED and not has_word(name, ENDING_WORDS)
    return not (chain.moves.order.is_marked or chain_tells) and _is_other_way_out(name, marks, chain)


def _lead(marks: MoveMask, links: MoveMask) -> float:
    """How much likelier the chain is to break at a mark than elsewhere."""
    return float(links[~marks].mean() - links[marks].mean())


def _flags_may_end(name: str, marks: MoveMask, links: MoveMask, visited: Visited) -> bool:
    """With no done column: flags that go with the breaks, are fixed by the next state, or else are rare."""
    dead_ends = visited.dead_ends()
    if len(np.unique(marks == dead_ends)) == 1 or len(np.unique(marks[dead_ends])) == 2:
        # They add nothing to the states that are never acted in, or they contradict them.
        return False
    is_short_chain = len(marks) < _FEW_MOVES and links.mean() > _MOSTLY_LINKED
    if is_short_chain and links[marks].any() and links[~marks].any() and not has_word(name, ENDING_WORDS):
        # In so few rows any flag looks rare or fixed, and the chain goes on under both values.
        return False
    if abs(_lead(marks, links)) >= _CLEAR_LEAD or (not visited.features and _is_fixed_by(visited.next_state, marks)):
        return True
    breaks_tell = links.mean() > _MOSTLY_LINKED and not links[:-1].all()
    return not breaks_tell and (bool(visited.features) or not _MINORITY <= marks.mean() <= 1 - _MINORITY)


def _time_limit(marks: MoveMask, chain: Chain) -> int | None:
    """The greatest length of an episode, if the marks come just when it is reached."""
    closing = np.flatnonzero(marks | chain.moves.last)
    lengths = np.diff(closing, prepend=-1)
    return int(lengths.max()) if lengths[marks[closing]].min() == lengths.max() > 1 else None


def _is_other_way_out(name: str, marks: MoveMask, chain: Chain) -> bool:
    """An episode stops in one way only, so such flags shun the endings, which an unrelated flag would meet."""
    if (marks & chain.flagged).any() or not _stands_alone(marks):
        return False
    if has_word(name, f"{_CUT_WORDS} {ENDING_WORDS}"):
        return True
    marks_starts = np.roll(chain.moves.last, 1)[marks].all()
    describes_state = not chain.visited.features and _is_fixed_by(chain.visited.state, marks)
    describes_move = describes_state or _is_fixed_by(chain.action, marks)
    return bool(marks.sum() * chain.flagged.mean() >= TELLING_COUNT and not (marks_starts or describes_move))


def _ask_about_flags(parts: Parts, name: str, marks: MoveMask, links: MoveMask, otherwise: str = "") -> NoReturn:
    lead = _lead(marks, links)
    ones = f"true or 1 marks an ending, say {option('done', name)}"
    zeros = f"false or 0 marks an ending, say {option('continues', name)}"
    ones_end = lead > 0 if links.mean() >= 0.5 and abs(lead) >= _CLEAR_LEAD else marks.mean() < 0.5
    advice = f"If {ones}; if {zeros}" if ones_end else f"If {zeros}; if {ones}"
    ask(parts, name, "holds flags, and there is no done column", advice + otherwise)


def _ask_about_values(
    parts: Parts, name: str, levels: Levels, ends: LevelMask, where: str, otherwise: str = ""
) -> NoReturn:
    values = sorted(set(np.array(levels.text)[ends].tolist()))
    others = sorted(set(levels.text) - set(values))
    are_flags = levels.flags() is not None and (levels.value[ends] == 1).all()
    advice = f"If just that marks an ending, say {parts.adding_ending(name, None if are_flags else values)}{otherwise}"
    ask(parts, name, f"holds {quoted(values)} {where}, and elsewhere {quoted(others, 6)}", advice)
