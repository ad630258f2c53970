"""Finds a log's labels in cells that come later, from other files and programs. Plain Python, so one row is quick."""

import functools
from collections.abc import Iterable, Mapping

import numpy as np

from jfqi._base import InputError
from jfqi._base.errors import quoted
from jfqi._model.labels import Names
from jfqi._model.spelling import MISSING, NUMBER, Spellings, label_key


def _parts(cell: object) -> list[object]:
    """The entries of a vector or a record, in the order in which the readers join them."""
    if isinstance(cell, Mapping):
        cell = [cell[name] for name in sorted(cell, key=str)]
    if isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim):
        return [part for entry in cell for part in _parts(entry)]
    return [cell.hex() if isinstance(cell, bytes) else cell]


class Finder:
    """The ids of one kind of label, "state" or "action". Without labels, the ids below `count` stand for themselves."""

    def __init__(self, kind: str, names: Names, count: int) -> None:
        self._kind = kind
        self._labels = names.labels or tuple(range(count))
        self._ids = {label_key(label): index for index, label in enumerate(self._labels)}
        self._spellings = Spellings(kind, self._labels)

    def find(self, cell: object, exact: bool = False) -> int:
        """The id of a label, or of the cells that join into one; -1 if it is new.

        Unless `exact`, or the log itself tells such labels apart, 07 is 7, and Low for low is refused.
        """
        if (index := self._ids.get(label_key(cell))) is not None:
            return index
        parts = _parts(cell)
        text = "|".join(map(str, parts))
        if (index := self._spellings.find(text, exact)) is not None:
            return index
        self._require_plausible(cell, parts)
        if not exact:
            self._spellings.refuse_look_alike(text)
        return -1

    def find_all(self, cells: Iterable[object], exact: bool = False) -> list[int]:
        """`find`, once for each distinct cell."""
        found: dict[str, int] = {}
        ids = []
        for cell in cells:
            text = str(cell)
            if text not in found:
                found[text] = self.find(cell, exact)
            ids.append(found[text])
        return ids

    def _require_plausible(self, cell: object, parts: list[object]) -> None:
        """A blank, an id, or the wrong number of cells is a mistake, and not a new label."""
        for part in parts:
            is_word = isinstance(part, str) and not all(self._are_numbers)
            if str(part).strip().lower() in ([""] if is_word else [*MISSING, "nat"]):
                raise InputError(f"The {self._kind} {cell!r} is blank, or has a blank entry.")
        is_number = len(parts) == 1 and isinstance(parts[0], int | float | np.number)
        if (is_number and not any(self._are_numbers)) or (len(parts) > 1 and len(parts) not in self._widths):
            raise InputError(
                f"{cell!r} cannot be a {self._kind}: the log's are like {quoted(self._labels[:3])}. "
                "Give labels as the log has them, and not ids."
            )

    @functools.cached_property
    def _are_numbers(self) -> set[bool]:
        return {NUMBER.fullmatch(key) is not None for key in self._ids}

    @functools.cached_property
    def _widths(self) -> set[int]:
        return {len(label) if isinstance(label, tuple) else str(label).count("|") + 1 for label in self._labels}
