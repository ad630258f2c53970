"""What the checks share: the columns that play no part, the chain of moves that they are held against, the question."""

from __future__ import annotations

import re
from typing import NamedTuple, NoReturn

import numpy as np

from jfqi._base import Bool, Float, InputError
from jfqi._io.labels import SAMPLE
from jfqi._io.lazy import pl
from jfqi._io.moves import MoveIds, MoveMask, Moves, Visited
from jfqi._io.names import Parts
from jfqi._io.sheet import RowNumbers, Sheet, distinct_cells, flag_values

# What chance would do this many times, and the file never does, is a pattern.
TELLING_COUNT = 5
_MOST_LEVELS = 100


class Chain(NamedTuple):
    """The moves as they would be read.

    Attributes:
        links: Whether each move's next state is where the following move of its episode starts.
        flagged: Whether a flag ends or cuts the episode there.
    """

    moves: Moves
    visited: Visited
    action: MoveIds
    reward: Float[np.ndarray, " moves"]
    links: MoveMask
    flagged: MoveMask

    @classmethod
    def of(cls, moves: Moves, visited: Visited, action: MoveIds, reward: RowNumbers) -> Chain:
        links = ~moves.last & np.append(visited.leads_to(slice(1, None)), False)
        return cls(moves, visited, action[moves.action], reward[moves.reward], links, moves.done | moves.cut)

    @property
    def first_links(self) -> MoveIds:
        """The linked moves among those of a `sample`."""
        return np.flatnonzero(self.links[:SAMPLE][:-1])

    def sample(self, column: pl.Series) -> np.ndarray:
        """The cells of the first moves: numbers, with NaN for a blank, if they all are; else text."""
        cells = column.gather(self.moves.state[:SAMPLE])
        value, blank = flag_values(cells)
        if (np.isfinite(value) | blank).all():
            return value
        return np.array(cells.cast(pl.String).fill_null("").str.strip_chars().to_list(), object)


class Levels(NamedTuple):
    """A column with few different cells: their text, their value as by `flag_values`, and each move's place in them."""

    text: list[str]
    value: Float[np.ndarray, " levels"]
    blank: Bool[np.ndarray, " levels"]
    code: MoveIds

    @classmethod
    def of(cls, column: pl.Series, rows: MoveIds) -> Levels | None:
        if column.head(SAMPLE).n_unique() > _MOST_LEVELS:
            return None
        cells, index = distinct_cells(column.gather(rows))
        if not 1 < len(cells) <= _MOST_LEVELS:
            return None
        text = cells.cast(pl.String).fill_null("").str.strip_chars().to_list()
        return cls(text, *flag_values(cells), index)

    def flags(self) -> MoveMask | None:
        """Where it is true, if it holds flags, or else 0 and one discount."""
        found = np.unique(np.where(self.blank, 0, self.value))
        if len(found) == 2 and found[0] == 0 and (found[1] == 1 or (found[1] < 1 and not self.blank.any())):
            return (self.value > 0)[self.code]
        return None


def spare_columns(sheet: Sheet, parts: Parts) -> list[pl.Series]:
    """The free columns that hold one value in each row."""
    columns = []
    for column in map(sheet.frame.get_column, parts.free):
        if column.dtype == pl.Binary or (isinstance(column.dtype, pl.Array) and column.dtype.size == 1):
            column = sheet.scalars(column.name).alias(column.name)
        if not column.dtype.is_nested() and column.dtype != pl.Object:
            columns.append(column.to_physical() if column.dtype == pl.Duration else column)
    return columns


def ask(parts: Parts, name: str, finding: str, advice: str) -> NoReturn:
    harmless = f"if it plays no part, say {parts.adding('ignore', name)}"
    raise InputError(f"{parts.source}: column {name!r} {finding}. {advice}; {harmless}.")


def has_fractions(cells: np.ndarray) -> bool:
    return cells.dtype == float and bool((np.nan_to_num(cells) % 1 != 0).any())


def has_word(text: str, words: str) -> bool:
    """Whether a name or a cell, in snake case, camel case or prose, has one of some words."""
    return not set(words.split()).isdisjoint(map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+", text)))
