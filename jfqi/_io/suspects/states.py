"""Columns that may be the next state, or part of the state."""

from __future__ import annotations

import re

import numpy as np

from jfqi._base.errors import option, quoted
from jfqi._io.lazy import pl
from jfqi._io.moves import MoveIds
from jfqi._io.names import KNOWN, Parts, name_both, plain, twins
from jfqi._io.sheet import Sheet
from jfqi._io.suspects.spare import Chain, ask, has_fractions

_OTHER_STATE = re.compile(r"next(?!act)|(prev|previous|old|new|last)(s$|state|obs)|(state|obs)(after|before)")
# Fewer different numbers than this agree by chance.
_TELLING_VALUES = 3


def refuse_next_states(sheet: Sheet, parts: Parts, columns: list[pl.Series], chain: Chain) -> None:
    """In what seemed to be steps: a second column of states."""
    first = sheet.frame[parts["state"][0]]
    alike = set()
    if first.dtype in (pl.Array, pl.Struct):
        alike = {name for name in parts.free if sheet.frame[name].dtype == first.dtype}
    elif not first.dtype.is_nested():
        state = chain.sample(first)
        at = chain.first_links
        alike = {column.name for column in columns if _holds_states(parts, chain.sample(column), state, at)}
    for name in parts.free:
        if name in alike or _OTHER_STATE.match(plain(name)):
            advice = f"If it is, name the two with {name_both()}"
            if len(parts["state"]) == 1:
                earlier = f"{option('state', name)} and {option('next_state', first.name)}"
                advice = f"If it holds the next state, say {option('next_state', name)}; if the one before, {earlier}"
            ask(parts, name, "looks like a column of states", advice)


def _holds_states(parts: Parts, cells: np.ndarray, state: np.ndarray, at: MoveIds) -> bool:
    """It foretells the next row's state; or, where no episodes vouch for steps, it draws on the same labels."""
    own = set(cells)
    shared = own & set(state)
    are_words = cells.dtype == object and bool(shared) and list(cells) != list(state)
    if len(at) and list(cells[at]) == list(state[at + 1]) and (are_words or len(set(cells[at])) >= _TELLING_VALUES):
        return True
    # A trait or a count overlaps with numbered states by chance.
    if parts["episode"] or (cells.dtype == float and set(np.diff(cells)[at]) in ({0}, {1})):
        return False
    adds_final_states = are_words and len(shared) < len(own) <= 2 * len(shared)
    return adds_final_states or (len(shared) >= _TELLING_VALUES and 2 * len(shared) > len(own | set(state)))


def refuse_twins(parts: Parts, columns: list[pl.Series], chain: Chain) -> None:
    """In transitions: two columns that hold a value and the next one, by their names or by their cells."""
    at = chain.first_links
    spare = {column.name: chain.sample(column) for column in columns}
    pairs = twins(parts.free, parts.free)
    foretold = {tuple(cells[at]): name for name, cells in spare.items()}
    for name, cells in spare.items():
        later = foretold.get(tuple(cells[at + 1]), name)
        if later != name and len(set(cells[at + 1])) >= _TELLING_VALUES and not (cells[at + 1] > cells[at]).all():
            pairs[name] = later
    for name, later in pairs.items():
        if plain(name) not in KNOWN:
            both = f"{parts.adding('state', name)} and {parts.adding('next_state', later)}"
            ask(parts, name, f"has its next value in {later!r}", f"If it is part of the state, say {both}")


def refuse_features(parts: Parts, columns: list[pl.Series], chain: Chain) -> None:
    """Numbers between the features; or, in steps, a measurement right beside them."""
    at = chain.first_links
    places = [parts.columns.index(name) for name in parts["state"]]
    for column in columns:
        cells = chain.sample(column)
        place = parts.columns.index(column.name)
        if cells.dtype != float or len(np.unique(cells)) < 2:
            continue
        is_chance_or_time = ((cells >= 0) & (cells <= 1)).all() or (cells[at + 1] >= cells[at]).all()
        is_beside = place in (min(places) - 1, max(places) + 1) and not parts["next_state"]
        if min(places) < place < max(places) or (is_beside and has_fractions(cells) and not is_chance_or_time):
            advice = f"If it is one of them, say {parts.adding('state', column.name)}"
            advice += f" and {parts.adding('next_state', column.name)}" * bool(parts["next_state"])
            ask(parts, column.name, f"holds numbers, and sits among the features {quoted(parts['state'], 4)}", advice)
