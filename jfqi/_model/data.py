"""Logs of transitions."""

import dataclasses

import numpy as np

from jfqi._base.checks import as_flags, as_ids, as_numbers, require, require_finite, require_shape
from jfqi._base.precision import Array, in_float64
from jfqi._base.records import record


@record
class Dataset:
    """A log of n transitions. It keeps its own copy of each column.

    Attributes:
        state: Ids `[n]`, or features `[n, d]`.
        action: Ids, `[n]`.
        reward: `[n]`.
        next_state: Like `state`. It is never read where `done` holds.
        done: Whether the episode truly ended, `[n]`; by default never. A time limit is not an ending.
        episode: The episode of each row, `[n]`, with an episode's rows in order; None for independent rows.
        allowed: For ids, the pairs that may enter a max, `[S, A]`; None for all. `sample` and `rollout`
            copy it from the model.

    >>> len(Dataset(state=[0, 1], action=[0, 0], reward=[0.0, 1.0], next_state=[1, 1], done=[0, 1]))
    2
    """

    state: Array
    action: Array
    reward: Array
    next_state: Array
    done: Array = None
    episode: Array = None
    allowed: Array = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        vars(self).update(self._checked_columns())

    @in_float64
    def _checked_columns(self) -> dict[str, Array]:
        state = as_numbers("state", self.state)
        if state.ndim not in (1, 2) or 0 in state.shape[1:]:
            raise ValueError(f"state has shape {state.shape}, but must be ids [n] or features [n, d].")
        rows = len(state)
        if rows == 0:
            raise ValueError("The log is empty: it needs at least one row.")

        def column(name: str) -> Array:
            values = as_numbers(name, getattr(self, name))
            values = values[:, 0] if values.shape == (rows, 1) else values
            require_shape(name, values, (rows,), "one entry per row, [n]")
            return values

        action, reward = as_ids("action", column("action")), column("reward").astype(np.float64)
        done = np.zeros(rows, bool) if self.done is None else as_flags("done", column("done"))
        next_state = as_numbers("next_state", self.next_state)
        require_shape("next_state", next_state, state.shape, "shaped like state")
        require_finite("reward", reward)
        _require_not_negative("action", action)
        if state.ndim == 1:
            state, next_state = as_ids("state", state), as_ids("next_state", next_state)
            _require_not_negative("state", state)
            _require_not_negative("next_state", next_state, unless=done)
        else:
            dtype = np.result_type(state.dtype, next_state.dtype, np.float32)
            state, next_state = state.astype(dtype), next_state.astype(dtype)
            require_finite("state", state)
            require_finite("next_state", next_state)
        columns = {"state": state, "action": action, "reward": reward, "next_state": next_state, "done": done}
        if self.episode is not None:
            columns["episode"] = as_ids("episode", column("episode"))
        if self.allowed is not None:
            columns["allowed"] = as_flags("allowed", self.allowed)
        return columns

    def __len__(self) -> int:
        return self.action.shape[-1]

    @property
    def has_features(self) -> bool:
        return self.state.ndim > self.action.ndim

    def take(self, rows: Array) -> "Dataset":
        """The log made of the given rows: a slice, indices or a mask. Labels and a file's summary are kept."""
        names = ("state", "action", "reward", "next_state", "done", *["episode"] * (self.episode is not None))
        return dataclasses.replace(self, **{name: getattr(self, name)[rows] for name in names})


def _require_not_negative(name: str, ids: Array, unless: Array = False) -> None:
    require((ids >= 0) | unless, lambda row: f"{name}[{row}] is {ids[row]}, out of range: ids start at 0.")
