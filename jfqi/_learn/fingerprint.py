"""Tells whether a log is the one that a policy was learned from."""

import zlib
from typing import Any

import numpy as np

from jfqi._base import Array
from jfqi._model.data import Dataset
from jfqi._model.distinct import hashed, hashed_numbers
from jfqi._model.labels import Labels, Names, label_key

_ROWS_AT_ONCE = 2**16


@np.errstate(over="ignore")
def fingerprint(log: Dataset, labels: Labels) -> str:
    """A checksum that depends neither on the order of the log's rows, nor on its ids or file format.

    Features are first put as `labels` has them. A file may have kept any number in float32.
    """
    if log.has_features:

        def codes(states: Array) -> Array:
            return hashed_numbers(log.labels.states_in(labels, states, "The policy").astype(np.float32))
    else:
        last = max(log.state.max(), np.max(log.next_state, where=~log.done, initial=0))
        codes = _codes(log.labels.states, last).__getitem__  # type: ignore[assignment]
    actions = _codes(log.labels.actions, log.action.max())
    total = 0
    for start in range(0, len(log), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        goes_on = ~log.done[rows]
        following = np.zeros(len(goes_on), np.uint64)
        following[goes_on] = codes(log.next_state[rows][goes_on])
        reward = (log.reward[rows] + 0.0).astype(np.float32).view(np.uint32)
        total += int(hashed([codes(log.state[rows]), actions[log.action[rows]], following, reward]).sum())
    return f"{len(log)}-{total % 2**64:016x}"


def _codes(names: Names, last: Any) -> np.ndarray:
    keys = map(label_key, names.labels or range(last + 1))
    return np.array([zlib.crc32(key.encode(errors="replace")) for key in keys], np.uint64)
