"""Logs of transitions."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jfqi._base import Array, ArrayLike, Bool, Flag, Float, InputError, Int, checks, record, static
from jfqi._base.checks import as_flags, as_ids, as_numbers, require_finite, require_shape
from jfqi._base.precision import in_float64
from jfqi._base.types import PairMask
from jfqi._model.labels import Frame, Labels, mend_labels


@record
class Dataset:
    """A log of n transitions. It keeps its own copy of each column.

    Attributes:
        state: Ids `[n]`, or features `[n, d]`. The columns of a frame name the features.
        action: Ids.
        next_state: Like `state`. It is never read where `done` holds.
        done: Whether the episode truly ended; by default never. A time limit is not an ending.
        episode: The episode of each row, with an episode's rows in order; None for independent rows.
        propensity: The chance with which the behaviour chose each row's action; None if it was not logged.
        allowed: For ids, the pairs that may enter a max; None for all. `sample` and `rollout` copy it from the model.
        labels: What the ids and features stand for. The readers set them, and so does sampling from a read model.

    >>> len(Dataset(state=[0, 1], action=[0, 0], reward=[0.0, 1.0], next_state=[1, 1], done=[0, 1]))
    2
    """

    state: Array
    action: Int[Array, " n"]
    reward: Float[Array, " n"]
    next_state: Array
    done: Bool[Array, " n"] = None  # type: ignore[assignment]
    episode: Int[Array, " n"] | None = None
    propensity: Float[Array, " n"] | None = dataclasses.field(default=None, kw_only=True)
    allowed: PairMask | None = dataclasses.field(default=None, kw_only=True)
    labels: Labels = static(default=Labels(), kw_only=True, repr=False)

    if TYPE_CHECKING:
        # The fields are checked arrays, but the constructor takes anything that makes one.
        def __init__(
            self, state: Any, action: Any, reward: Any, next_state: Any, done: Any = None, episode: Any = None, **_: Any
        ) -> None: ...

    def __post_init__(self) -> None:
        if isinstance(self.state, Frame):
            vars(self).update(_named_features(self.state, self.next_state))
        vars(self).update(self._checked_columns())

    @in_float64
    def _checked_columns(self) -> dict[str, Array]:
        state = as_numbers("state", self.state)
        if state.ndim not in (1, 2) or 0 in state.shape[1:]:
            raise InputError(f"state has shape {state.shape}, but must be ids [n] or features [n, d].")
        rows = len(state)
        if rows == 0:
            raise InputError("The log is empty: it needs at least one row.")

        def column(name: str) -> Array:
            values = as_numbers(name, getattr(self, name))
            values = values[:, 0] if values.shape == (rows, 1) else values
            require_shape(name, values, (rows,), "one entry per row, [n]")
            return values

        done = np.zeros(rows, bool) if self.done is None else as_flags("done", column("done"))
        columns = {"state": state, "next_state": as_numbers("next_state", self.next_state), "done": done}
        columns["action"] = _as_log_ids("action", column("action"))
        columns["reward"] = column("reward").astype(np.float64)
        require_finite("reward", columns["reward"])
        require_shape("next_state", columns["next_state"], state.shape, "shaped like state")
        if state.ndim == 1:
            columns["state"] = _as_log_ids("state", state)
            columns["next_state"] = _as_log_ids("next_state", columns["next_state"], unless=done)
        else:
            dtype = np.result_type(state.dtype, columns["next_state"].dtype, np.float32)
            for name in ("state", "next_state"):
                columns[name] = columns[name].astype(dtype)
                require_finite(name, columns[name])
        if self.episode is not None:
            columns["episode"] = as_ids("episode", column("episode"))
        if self.propensity is not None:
            chance = columns["propensity"] = column("propensity").astype(np.float64)
            checks.require(
                (chance > 0) & (chance <= 1),
                lambda row: f"propensity[{row}] is {chance[row]}; it must be a probability above 0.",
            )
        if self.allowed is not None:
            columns["allowed"] = as_flags("allowed", self.allowed)
        return columns

    def __len__(self) -> int:
        return self.action.shape[-1]

    @property
    def has_features(self) -> bool:
        return self.state.ndim > self.action.ndim

    @property
    def doubt(self) -> str | None:
        """Why no bound may rest on this log's endings, if its reader had to guess at them."""
        return None

    def take(self, rows: ArrayLike | slice) -> Self:
        """The log made of the given rows: a slice, indices or a mask. Labels and a file's summary are kept."""
        names = ("state", "action", "reward", "next_state", "done", "episode", "propensity")
        columns = {name: getattr(self, name) for name in names}
        return dataclasses.replace(self, **{name: kept[rows] for name, kept in columns.items() if kept is not None})

    def in_ids_of(self, labels: Labels, shape: tuple[int, int], owner: str) -> Self:
        """The same rows under other labels, those of `owner`, which has (S, A) pairs."""
        if (labels.states.labels, labels.actions.labels) == (self.labels.states.labels, self.labels.actions.labels):
            return self
        action = self.labels.actions.ids_in(labels.actions, int(self.action.max()) + 1)[self.action]
        checks.require(
            action >= 0,
            lambda row: f"{owner} has no action {self.labels.actions[self.action[row]]!r}. {mend_labels('actions')}",
        )
        state = self.labels.states_in(labels, self.state, owner)
        next_state = self.labels.states_in(labels, np.where(self.done, self.state, self.next_state), owner)
        allowed = np.ones(shape, bool)
        if self.allowed is not None:
            barred = np.argwhere(~self.allowed)
            states = self.labels.states.ids_in(labels.states, self.allowed.shape[0])[barred[:, 0]]
            actions = self.labels.actions.ids_in(labels.actions, self.allowed.shape[1])[barred[:, 1]]
            shared = (states >= 0) & (states < shape[0]) & (actions >= 0) & (actions < shape[1])
            allowed[states[shared], actions[shared]] = False
        return dataclasses.replace(
            self, state=state, action=action, next_state=next_state, allowed=allowed, labels=labels
        )


def _named_features(state: Frame, next_state: object) -> dict[str, object]:
    """A frame of states names the features. Next states under the same names are put in the same order."""
    names = list(state.columns)
    if isinstance(next_state, Frame) and set(next_state.columns) == set(names):
        next_state = next_state[names]
    is_named = names != list(range(len(names)))
    return {"next_state": next_state, "labels": Labels(features=tuple(map(str, names)) * is_named)}


def _as_log_ids(name: str, values: Array, unless: Flag = np.False_) -> Array:
    ids = as_ids(name, values)
    checks.require((ids >= 0) | unless, lambda row: f"{name}[{row}] is {ids[row]}, out of range: ids start at 0.")
    return ids


def require_log(data: Dataset) -> None:
    checks.require_type("The log", data, Dataset)
    if data.action.ndim != 1:
        raise InputError(f"The log is a batch of shape {data.action.shape}; map over it with jax.vmap.")
