"""A policy for states that are labels: one action for each, and one more for all others."""

import functools
from typing import Any, Self

import numpy as np

from jfqi._base import Array, Bool, Flag, Float, InputError, Int, record, static
from jfqi._base.errors import quoted
from jfqi._base.precision import namespace
from jfqi._io.matching import Finder
from jfqi._io.rows import state_cells
from jfqi._learn.policy import Method, Policy
from jfqi._learn.storage import Contents, packed_names, unpacked_names
from jfqi._learn.verdict import Estimate
from jfqi._model.labels import Labels
from jfqi._model.policy import TablePolicy


@record
class LookupPolicy(Policy):
    """The `Policy` of a log whose states are labels. Its arrays are in the ids of `labels`.

    Attributes:
        action: For each state.
        value: Of each state; NaN if the log never acts in it.
        visits: The log's rows for each pair.
        columns: The log's state columns, in the order in which their cells make a label.
    """

    KIND = "table"

    action: Int[np.ndarray, " S"]
    value: Float[np.ndarray, " S"]
    visits: Int[np.ndarray, "S A"]
    _fallback: int = static()
    columns: tuple[str, ...] = static()

    def __repr__(self) -> str:
        head, _, rest = Policy.__repr__(self).partition("\n")
        return f"{head}, for {self.is_seen.sum():,} state(s); in any other it plays {self.fallback!r}\n{rest}"

    @property
    def fallback(self) -> Any:
        """The label of the action that it plays in a state that the log never acts in."""
        return self.labels.actions[self._fallback]

    @property
    def is_seen(self) -> Bool[np.ndarray, " S"]:
        """Whether the log acts in each state."""
        return self.visits.sum(1) > 0

    @property
    def num_states(self) -> int:
        return len(self.action)

    def act(self, rows: Any, *, exact_labels: bool = False) -> Any:
        states, is_single = self._states(rows, exact_labels)
        return self._named(self.choose(states), is_single)

    def values(self, rows: Any, *, exact_labels: bool = False) -> Any:
        states, is_single = self._states(rows, exact_labels)
        values = np.where(states >= 0, self.value[states], np.nan)
        return float(values[0]) if is_single else values

    def support(self, rows: Any, *, exact_labels: bool = False) -> Any:
        """How many of the log's rows took the policy's action in each row's state. With 0, it plays the `fallback`."""
        states, is_single = self._states(rows, exact_labels)
        counts = np.where(states >= 0, self.visits[states, self.action[states]], 0)
        return int(counts[0]) if is_single else counts

    def choose(self, states: Array) -> Array:
        if states.ndim != 1:
            raise InputError("The states are feature vectors, but the policy was learned on labels.")
        xp = namespace(states, self.action)
        is_listed = (states >= 0) & (states < self.num_states)
        return xp.where(is_listed, xp.asarray(self.action)[states * is_listed], self._fallback)

    def choices(
        self, states: Array, labels: Labels, num_actions: int, needed: Flag = np.True_, occurs: Flag = np.True_
    ) -> Array:
        if states.ndim == 1:
            states = self._own_ids(states, labels)
        rows = np.arange(len(states), dtype=np.int32)
        by_row = TablePolicy(self.choose(states), Labels(actions=self.labels.actions))
        return by_row.choices(rows, Labels(actions=labels.actions), num_actions, needed)

    def table_for(self, labels: Labels, num_states: int) -> TablePolicy:
        """Its actions in another log's states, with the fallback in those that it never saw."""
        states = self._own_ids(np.arange(num_states, dtype=np.int32), labels)
        return TablePolicy(self.choose(states), Labels(labels.states, self.labels.actions))

    def _own_ids(self, states: Array, labels: Labels) -> Array:
        """-1 for a state that it lacks. A policy that lacks them all was made for something else."""
        own = self.labels.states
        if (own.ids_in(labels.states, self.num_states) < 0).all():
            known = quoted(own.labels, 4) or "only ids"
            theirs = quoted(labels.states.labels, 4) or "only ids"
            raise InputError(f"The policy knows none of the states: it has {known}, and there are {theirs}.")
        return labels.states_in(self.labels, states, "The policy", np.False_)

    def _states(self, rows: Any, exact: bool) -> tuple[Int[np.ndarray, " m"], bool]:
        cells, is_single = state_cells(rows, self.columns)
        return np.array(self._finder.find_all(cells, exact), np.int32), is_single

    @functools.cached_property
    def _finder(self) -> Finder:
        return Finder("state", self.labels.states, self.num_states)

    def _contents(self) -> Contents:
        header = {
            "columns": self.columns,
            "shape": self.visits.shape,
            "fallback": self._fallback,
            "actions": packed_names(self.labels.actions),
            "states": packed_names(self.labels.states),
        }
        return Contents(header, {"action": self.action, "value": self.value, "visits": self.visits})

    @classmethod
    def _restored(cls, contents: Contents, estimate: Estimate, method: Method, source: str) -> Self:
        header = contents.header
        S, A = header["shape"]
        labels = Labels(unpacked_names(header["states"], S), unpacked_names(header["actions"], A))
        action = contents.array("action", "i", (S,))
        fallback = range(A).index(header["fallback"])
        if action.min() < 0 or action.max() >= A:
            raise ValueError("an action is out of range")
        value = contents.array("value", "f", (S,))
        visits = contents.array("visits", "i", (S, A))
        columns = tuple(map(str, header["columns"]))
        return cls(labels, estimate, method, source, action, value, visits, fallback, columns)
