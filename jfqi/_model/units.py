"""The parts of a log that are independent of each other, and the states in which it starts."""

import dataclasses
from typing import Self

import numpy as np

from jfqi._base import Array, Bool, Float, Int
from jfqi._model.data import Dataset

LEAST_EPISODES = 10
_BLOCKS = 1000
# Rows are runs if they break off at most this often, as a share of how often shuffled rows would.
_MOST_BREAKS = 0.5


@dataclasses.dataclass(frozen=True)
class Units:
    """Whole episodes, if the log has enough of them; otherwise blocks of rows.

    Attributes:
        unit: That of each row.
        count: How many there are.
        starts: The rows whose states make the start law: the first of each episode, or else all.
        step: Each row's place in its episode; None for blocks.
        cuts: The rows after which an episode was cut off.
        scarce: How many episodes there are, if they mostly end and yet are too few to be the units; otherwise 0.
    """

    unit: Int[np.ndarray, " n"]
    count: int
    starts: Int[np.ndarray, " m"]
    step: Int[np.ndarray, " n"] | None = None
    cuts: Int[np.ndarray, " c"] | None = None
    scarce: int = 0

    @classmethod
    def of(cls, log: Dataset) -> Self:
        """For ids. Without an episode column, each unbroken run of rows is an episode, unless they are in no order."""
        rows = np.arange(len(log))
        order = rows
        joined = ~np.asarray(log.done[:-1])
        if log.episode is not None:
            order = np.argsort(log.episode, kind="stable")
            joined = np.diff(log.episode[order]) == 0
        follows = np.logical_and(log.next_state[order[:-1]] == log.state[order[1:]], ~log.done[order[:-1]])
        if not _are_runs(log, joined, follows):
            # The file may be sorted, and then its neighbouring rows would hold all that it knows of a state.
            return cls._blocks(np.random.default_rng(0).permutation(len(log)) if log.episode is None else order)
        if log.episode is None:
            joined = follows
        first = np.flatnonzero(np.append(True, ~joined))
        last = order[np.append(first[1:], len(log)) - 1]
        if len(first) < LEAST_EPISODES:
            return dataclasses.replace(cls._blocks(order), scarce=len(first) * int(log.done[last].mean() > 0.5))
        unit = np.empty(len(log), np.int32)
        step = np.empty(len(log), np.int32)
        owner = np.cumsum(np.append(0, ~joined))
        unit[order] = owner
        step[order] = rows - first[owner]
        return cls(unit, len(first), order[first], step, last[~log.done[last]])

    @classmethod
    def _blocks(cls, order: Int[np.ndarray, " n"]) -> Self:
        count = min(len(order), _BLOCKS)
        unit = np.empty(len(order), np.int32)
        unit[order] = np.arange(len(order)) * count // len(order)
        return cls(unit, count, np.arange(len(order)))

    def total(self, values: Float[Array, " _"], rows: Array | slice = slice(None)) -> Float[np.ndarray, " U"]:
        """Each unit's sum of `values`, which belong to `rows`."""
        return np.bincount(self.unit[rows], values, self.count).astype(np.float64)

    def discounts(self, gamma: float) -> Float[np.ndarray, " n"]:
        """γ^t, for each row's place t in its episode."""
        assert self.step is not None
        return (gamma ** np.arange(self.step.max() + 1))[self.step]

    def folds(self, count: int, seed: int) -> Int[np.ndarray, " n"]:
        """Each row's fold. Whole units are dealt out at random."""
        return (np.random.default_rng(seed).permutation(self.count) % count).astype(np.int8)[self.unit]


def _are_runs(log: Dataset, joined: Bool[np.ndarray, " n-1"], follows: Bool[np.ndarray, " n-1"]) -> bool:
    if not joined.any():
        return log.episode is not None or bool(log.done.all())
    law = np.bincount(log.state) / len(log)
    return bool(1 - follows[joined].mean() <= _MOST_BREAKS * (1 - law @ law))
