"""How a log's state columns became finite features, so that later rows and other logs become the same ones.

Between a cell and its features stands a reading: the cell's number with NaN for a blank, or its category's place.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import numpy as np

from jfqi._base import Array, Float, InputError, checks
from jfqi._base.errors import option, quoted
from jfqi._base.loops import spoil
from jfqi._base.precision import namespace
from jfqi._model.spelling import NUMBER, Spellings, is_missing

Kind = Literal["number", "flag", "category"]
type Readings = Float[Array, " m"]

BLANK = ""
UNSEEN = -1
NO_BLANKS = "the log has no blank in this column, so nothing says what one means. Fill it in"


@dataclasses.dataclass(frozen=True)
class Column:
    """One of a log's state columns. A flag is a number that is 0 or 1, and may be written as a word.

    Attributes:
        categories: Each has an indicator feature. `BLANK` is one of them if the log has blanks here.
        commonest: The place of the category that stands in for one that the log never had.
        median: What a blank number becomes, with one more feature to mark it; None if the log has no blank here.
    """

    name: str
    kind: Kind = "number"
    categories: tuple[str, ...] = ()
    commonest: int = 0
    median: float | None = None

    @property
    def has_blanks(self) -> bool:
        return self.median is not None or BLANK in self.categories

    @property
    def feature_names(self) -> list[str]:
        marker = f"{self.name} is blank"
        if self.categories:
            return [marker if category == BLANK else f"{self.name}={category}" for category in self.categories]
        return [self.name] if self.median is None else [self.name, marker]

    def place_of(self, text: str, exact: bool) -> int:
        """The reading of a category; `UNSEEN` for a new one."""
        if (place := self._spellings.find(text, exact)) is not None:
            return place
        if is_missing(text):
            # One program writes NA where another leaves a blank.
            blanks = [category for category in self.categories if is_missing(category)]
            if not blanks:
                raise InputError(f"A cell is blank; {NO_BLANKS}.")
            return self.categories.index(min(blanks))
        if NUMBER.fullmatch(text.strip()) and not any(map(NUMBER.fullmatch, self.categories)):
            raise InputError(f"Found {text}, but the log has words such as {quoted(self.categories, 3)}, not codes.")
        if not exact:
            self._spellings.refuse_look_alike(text)
        return UNSEEN

    def features(self, readings: Readings) -> list[Array]:
        xp = namespace(readings)
        if self.categories:
            places = xp.where(readings == UNSEEN, self.commonest, readings)
            return [places == place for place in range(len(self.categories))]
        if self.median is None:
            return [readings]
        is_blank = xp.isnan(readings)
        return [xp.where(is_blank, self.median, readings), is_blank]

    def readings(self, features: Float[Array, "m _"]) -> Readings:
        """The inverse of `features`."""
        if self.categories:
            return (features * np.arange(len(self.categories), dtype=np.float32)[None]).sum(1)
        if self.median is None:
            return features[:, 0]
        return namespace(features).where(features[:, 1] > 0, np.nan, features[:, 0])

    def cells(self, readings: Readings) -> list[object]:
        """What the log had, with None for a blank."""
        if self.categories:
            return [self.categories[int(place)] or None for place in readings]
        is_blank = np.isnan(readings)
        cells = readings > 0 if self.kind == "flag" else readings
        return np.where(is_blank, None, cells.astype(object)).tolist()  # type: ignore[call-overload]

    def readings_for(self, other: Column, readings: Readings, owner: str) -> Readings:
        """The same cells, as another log's column of this name reads them."""
        where = f"{owner} cannot read column {self.name!r}"
        if bool(self.categories) != bool(other.categories):
            raise InputError(
                f"{where}: one log has the categories {quoted(self.categories or other.categories, 4)} there, and the "
                f"other numbers or flags. Read both with {option('categorical', self.name)}."
            )
        xp = namespace(readings)
        if self.categories:
            try:
                places = [other.place_of(category, exact=False) for category in self.categories]
            except InputError as error:
                raise InputError(f"{where}. {error}") from None
            return xp.asarray(places, np.int32)[readings.astype(np.int32)]
        if self.median is None or other.median is not None:
            return readings
        is_known = ~xp.isnan(readings)
        valid = checks.require(is_known, lambda row: f"{where}: state {row} is blank, but its own log has no blank.")
        return spoil(valid, readings)

    @functools.cached_property
    def _spellings(self) -> Spellings:
        return Spellings("category", self.categories)


@dataclasses.dataclass(frozen=True)
class Encoding:
    """A log's state columns, in the order of their features."""

    columns: tuple[Column, ...]

    @classmethod
    def of_numbers(cls, names: Iterable[str]) -> Self:
        return cls(tuple(map(Column, names)))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(name for column in self.columns for name in column.feature_names)

    @property
    def markers(self) -> list[int]:
        """The features that mark a blank number or flag."""
        ends = itertools.accumulate(len(column.feature_names) for column in self.columns)
        return [end - 1 for column, end in zip(self.columns, ends, strict=True) if column.median is not None]

    @property
    def is_plain(self) -> bool:
        """Whether each column is a feature as it stands."""
        return self == self.of_numbers(self.names)

    def features(self, readings: Sequence[Readings], dtype: np.typing.DTypeLike = np.float64) -> Float[Array, "m d"]:
        pairs = zip(self.columns, readings, strict=True)
        features = [feature for column, own in pairs for feature in column.features(own)]
        return namespace(features).stack(features, axis=1, dtype=dtype)

    def readings(self, features: Float[Array, "m d"]) -> list[Readings]:
        checks.require_shape("states", features, (len(features), len(self.feature_names)), "features [m, d]")
        edges = np.cumsum([0, *(len(column.feature_names) for column in self.columns)])
        spans = zip(self.columns, itertools.pairwise(edges), strict=True)
        return [column.readings(features[:, start:stop]) for column, (start, stop) in spans]

    def cells(self, features: Float[Array, "m d"]) -> dict[str, list[object]]:
        """The user's own columns, by name."""
        pairs = zip(self.columns, self.readings(features), strict=True)
        return {column.name: column.cells(readings) for column, readings in pairs}

    def features_for(self, other: Encoding, features: Float[Array, "m d"], owner: str) -> Float[Array, "m _"]:
        """The same states, as `owner` has them under its `other` encoding."""
        if missing := [name for name in other.names if name not in self.names]:
            raise InputError(f"{owner} needs the features {quoted(missing)}, but there are {quoted(self.names)}.")
        own = self.readings(features)
        readings = []
        for column in other.columns:
            at = self.names.index(column.name)
            readings.append(self.columns[at].readings_for(column, own[at], owner))
        return other.features(readings, np.result_type(features.dtype, np.float32))
