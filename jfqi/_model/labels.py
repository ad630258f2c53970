"""The user's names for states, actions and features, and how two sets of them are matched.

Things that both have labels are matched by label. A log, model or fit without labels has ids: whole-number labels
are then read as those ids, a list that the user gave is read in its order, and anything else is refused.
A bare array or function is always in the ids of whatever it is passed with.
"""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from jfqi._base import Array, ArrayLike, Flag, InputError, Int, checks
from jfqi._base.precision import annotate, is_concrete, namespace, note_on
from jfqi._model.encoding import Encoding
from jfqi._model.spelling import label_key


@dataclasses.dataclass(frozen=True)
class Names:
    """The labels of states or of actions, in the order of their ids; none, where there are only ids.

    Attributes:
        given: Whether the user chose this order.
    """

    labels: tuple[Any, ...] = ()
    given: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.labels)

    def __getitem__(self, index: Any) -> Any:
        """The label of an id; the id itself if it has none."""
        return self.labels[int(index)] if 0 <= index < len(self) else int(index)

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        ids = {label_key(label): index for index, label in enumerate(self.labels)}
        # Each library and file format has its own way to write a truth value.
        truths = [key for key in ids if key.lower() in ("true", "false")]
        return {spelling: ids[key] for key in truths for spelling in (key.lower(), key.title(), key.upper())} | ids

    @functools.cached_property
    def look_like_ids(self) -> bool:
        """Whether a whole number could mean one thing as a label, and another as an id."""
        return any(re.fullmatch("-?[0-9]+", key) and int(key) != index for key, index in self._ids.items())

    def find(self, labels: Iterable[object]) -> Int[np.ndarray, " m"]:
        """The id of each label, however it is typed; -1 if there is no such label."""
        keys = map(label_key, labels)
        if self.labels:
            return np.array([self._ids.get(key, -1) for key in keys], np.int32)
        return np.array([int(key) if re.fullmatch("[0-9]{1,9}", key) else -1 for key in keys], np.int32)

    def union(self, other: Names) -> Names:
        """These labels, and after them those that only `other` has."""
        if self.labels == other.labels:
            return self
        added = tuple(label for label, index in zip(other, self.find(other), strict=True) if index < 0)
        return Names(self.labels + added) if added else self

    def ids_in(self, other: Names, count: int) -> Int[np.ndarray, " count"]:
        """For each of the first `count` ids here, the id in `other` of the same thing; -1 if it has none."""
        by_position = (self.given and not other) or (other.given and not self)
        if by_position or self.labels == other.labels:
            return np.arange(count, dtype=np.int32)
        return other.find(self[index] for index in range(count))


@dataclasses.dataclass(frozen=True, repr=False)
class Labels:
    """What the ids and the columns of a log, a model or a fit stand for.

    Attributes:
        states: `states[i]` is the label of state i.
        actions: Likewise.
        features: The name of each feature.
        encoding: How the log's state columns became those features; None if each is a column of numbers.
    """

    states: Names = dataclasses.field(default_factory=Names)
    actions: Names = dataclasses.field(default_factory=Names)
    features: tuple[str, ...] = ()
    encoding: Encoding | None = None

    @classmethod
    def of_features(cls, encoding: Encoding, actions: Names) -> Self:
        return cls(Names(), actions, encoding.feature_names, None if encoding.is_plain else encoding)

    def __repr__(self) -> str:
        return f"Labels({len(self.states)} states, {len(self.actions)} actions, {len(self.features)} features)"

    @property
    def state_columns(self) -> Encoding:
        """The user's columns behind the features; none if those have no names."""
        return self.encoding or Encoding.of_numbers(self.features)

    def state(self, state: Any) -> Any:
        """An id's label, or features as they are."""
        return state if np.ndim(state) else self.states[state]

    def pair(self, state: Any, action: Any) -> str:
        return f"state {self.states[state]}, action {self.actions[action]}"

    def states_in(self, other: Labels, states: Array, owner: str, needed: Flag = np.True_) -> Array:
        """Ids `[m]` or features `[m, d]` as `other` has them. A state that it lacks is -1, or refused if `needed`."""
        if states.ndim == 2:
            # A user's function may change the array that it is given.
            return self._features_for(other, states, owner).copy()
        if self.states.labels == other.states.labels:
            return states
        count = len(self.states) or int(np.max(states)) + 1
        ids = namespace(states).asarray(self.states.ids_in(other.states, count))[states]
        checks.require(
            (ids >= 0) | ~needed,
            lambda row: f"{owner} has no state {self.states[states[row]]!r}. {mend_labels('states')}",
        )
        return ids

    def _features_for(self, other: Labels, features: Array, owner: str) -> Array:
        if not (self.features and other.features) or self.state_columns == other.state_columns:
            return features
        # Features that were copied out of a log keep their names, but not its encoding.
        if None in (self.encoding, other.encoding) and set(self.features) == set(other.features):
            return features[:, np.array([self.features.index(name) for name in other.features])]
        return self.state_columns.features_for(other.state_columns, features, owner)

    def arrange(self, name: str, table: ArrayLike, shape: tuple[int, int], needed: Flag, fill: float) -> ArrayLike:
        """A table in these ids. If it has labels of its own, it must hold the `needed` pairs; others get `fill`."""
        if isinstance(table, list | tuple) and any(map(labels_of, table)):
            return [self.arrange(name, item, shape, needed, fill) for item in table]  # type: ignore[return-value]
        own = labels_of(table)
        if own is None or own == self:
            return table
        values = checks.as_numbers(name, table)
        if values.ndim != 2:
            raise InputError(f"{name} has shape {values.shape}, but must be a table [S, A].")
        states = self.states.ids_in(own.states, shape[0])[:, None]
        actions = self.actions.ids_in(own.actions, shape[1])[None]
        has = (states >= 0) & (states < values.shape[0]) & (actions >= 0) & (actions < values.shape[1])
        checks.require(has | ~needed, lambda s, a: f"{name} lacks {self.pair(s, a)}. {mend_labels('states')}")
        return namespace(values).where(has, values[states * has, actions * has], fill)

    def tag(self, table: Any) -> Any:
        """A result with a row for each state, as an array that remembers these labels if there are any."""
        if table is None or not self.states:
            return table
        if not is_concrete(table):
            return annotate(table, self)
        tagged = np.asarray(table).view(LabelledArray)
        tagged.labels = self
        return tagged


def mend_labels(kind: str) -> str:
    return f"Read each log with {kind}=[…], a list of them all; beside a model, that is {kind}=model.{kind}."


class LabelledArray(np.ndarray):
    """A policy or a table of values that remembers its labels. Whatever is computed from it is a bare array."""

    labels: Labels | None = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return (self.labels or Labels()).tag, (np.asarray(self),)

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return (self.labels or Labels()).tag(np.asarray(self).astype(*args, **kwargs))

    def __deepcopy__(self, memo: object = None, /) -> Self:
        return self.copy()

    __copy__ = __deepcopy__

    def copy(self, order: Any = "C") -> Self:
        return (self.labels or Labels()).tag(np.array(self, order=order))


@runtime_checkable
class Frame(Protocol):
    """A pandas or Polars frame."""

    columns: Any

    def __getitem__(self, name: Any, /) -> Any: ...


def labels_of(table: Any) -> Labels | None:
    """The labels that a result remembers, or those of a pandas frame or series with a row for each state."""
    if isinstance(table, LabelledArray):
        return table.labels
    if not type(table).__module__.startswith("pandas"):
        return note_on(table)
    axes = [_names_of(axis) for axis in getattr(table, "axes", ())]
    return Labels(*axes) if axes else None  # type: ignore[arg-type]


def _names_of(axis: Any) -> Names:
    """Beside bare ids, numbers are those ids, and words go by their order. pandas' default axis holds ids."""
    if type(axis).__name__ == "RangeIndex" and (axis.start, axis.step) == (0, 1):
        return Names()
    return Names(tuple(axis), given=axis.dtype.kind not in "iuf")
