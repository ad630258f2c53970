"""Sets that the iterates stay in unless one of a few unlikely steps occurs. No set depends on the log."""

from typing import NamedTuple

import numpy as np

from jfqi._base import Bool, Float, Int
from jfqi._sharp.steps import FLOORS, Steps

# Sums of this many flags fit in a byte, where NumPy adds fastest.
_CHUNK = 128
# Covers the rounding of a sum of probabilities.
_UP = 1 + 1e-9
_LEAST_CHANCE = float(np.finfo(np.float64).tiny)


class Cut(NamedTuple):
    """The last iterate is among `last` unless a step of the cut occurs.

    Attributes:
        rates: Lower bounds on the rates of the cut's steps.
        counts: How many steps have each of `rates`.
        weakest: The target and the member of the likeliest step; None if none can occur.
    """

    last: Bool[np.ndarray, " N"]
    rates: Float[np.ndarray, " _"]
    counts: Float[np.ndarray, " _"]
    weakest: tuple[int, int] | None

    def failure(self, n: int) -> float:
        return float(self.counts @ chances(n, self.rates))


def chances(n: int, rates: Float[np.ndarray, " _"]) -> Float[np.ndarray, " _"]:
    """exp(−n `rates`), rounded up, for finite rates."""
    return np.exp(-float(n) * rates.astype(np.float64)) * _UP + _LEAST_CHANCE


class Follower:
    """The columns that some rows have a rate below `floor` in. Only the rows that come or go cost any work."""

    def __init__(self, rates: Float[np.ndarray, "rows columns"], floor: float) -> None:
        self._rates = rates
        self._floor = floor
        self._rows = np.zeros(len(rates), bool)
        self._ways = np.zeros(rates.shape[1], np.int32)

    def __call__(self, rows: Bool[np.ndarray, " rows"]) -> Bool[np.ndarray, " columns"]:
        for change, moved in ((np.add, rows > self._rows), (np.subtract, rows < self._rows)):
            places = np.flatnonzero(moved)
            for start in range(0, len(places), _CHUNK):
                kept = self._rates[places[start : start + _CHUNK]] < self._floor
                change(self._ways, kept.view(np.uint8).sum(0, np.uint8), out=self._ways)
        self._rows = rows
        return self._ways > 0


class Thresholds:
    """Cuts that drop every step whose rate reaches one of the `FLOORS`. They open only the targets that they reach."""

    def __init__(self, steps: Steps, iterations: int) -> None:
        self._steps = steps
        self._iterations = iterations
        self._known: dict[int, Cut] = {}

    def level(self, n: int, delta: float) -> int:
        """The lowest level whose cut fails with a chance of at most δ."""
        level = 1
        while (cut := self.cut(level)).failure(n) > delta:
            # A higher floor only opens more targets, so none can do that would not do for these.
            tails = np.cumsum((cut.counts * chances(n, cut.rates))[::-1])
            level += max(int(np.count_nonzero(tails > delta)), 1)
        return level

    def cut(self, level: int) -> Cut:
        if level not in self._known:
            last, opened = self._reach(FLOORS[level])
            counts = self._steps.census[opened, level:].sum(0, dtype=np.int32)
            weakest = None
            if counts.any():
                weakest = self._step_at(opened, level + int(np.argmax(counts > 0)))
            self._known[level] = Cut(last, FLOORS[level:-1], counts, weakest)
        return self._known[level]

    def _step_at(self, opened: np.ndarray, level: int) -> tuple[int, int]:
        target = opened[np.argmax(self._steps.census[opened, level] > 0)]
        row = self._steps.rates[target]
        return int(target), int(np.where(row >= FLOORS[level], row, np.inf).argmin())

    def _reach(self, floor: float) -> tuple[Bool[np.ndarray, " N"], Int[np.ndarray, " _"]]:
        """The members that the last iterate can be, and the targets that the iterates before it can make."""
        steps = self._steps
        follow = Follower(steps.rates, floor)
        targets = np.arange(len(steps.rates)) == 0
        opened = np.zeros_like(targets)
        times: dict[bytes, int] = {}
        left = self._iterations
        while left:
            left -= 1
            # Once a set of targets repeats, whole turns of the cycle change nothing.
            if period := times.setdefault(np.packbits(targets).tobytes(), left) - left:
                left %= period
            steps.open(np.flatnonzero(targets > opened))
            opened |= targets
            members = follow(targets)
            targets = steps.targets_of(members)
        return members, np.flatnonzero(opened)
