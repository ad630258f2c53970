"""Tells whether a log is the one that a policy was learned from."""

import zlib
from typing import Any

import numpy as np

from jfqi._model.data import Dataset
from jfqi._model.labels import Names, label_key

_ROWS_AT_ONCE = 2**16
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def fingerprint(log: Dataset) -> str:
    """A checksum of a log of labels that depends neither on the order of its rows, nor on its ids or file format."""
    states = _codes(log.labels.states, max(log.state.max(), np.max(log.next_state, where=~log.done, initial=0)))
    actions = _codes(log.labels.actions, log.action.max())
    total = 0
    for start in range(0, len(log), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        goes_on = ~log.done[rows]
        following = np.where(goes_on, states[log.next_state[rows] * goes_on], 0)
        # A file may have kept the rewards in float32.
        with np.errstate(over="ignore"):
            reward = (log.reward[rows] + 0.0).astype(np.float32).view(np.uint32)
        mixed = np.zeros(len(reward), np.uint64)
        for column in (states[log.state[rows]], actions[log.action[rows]], following, reward):
            mixed = (mixed + column) * _MIXER
            mixed ^= mixed >> np.uint64(32)
        total += int(mixed.sum())
    return f"{len(log)}-{total % 2**64:016x}"


def _codes(names: Names, last: Any) -> np.ndarray:
    keys = map(label_key, names.labels or range(last + 1))
    return np.array([zlib.crc32(key.encode(errors="replace")) for key in keys], np.uint64)
