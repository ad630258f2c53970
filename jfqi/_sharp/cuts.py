"""Sets that the iterates stay in unless one of a few unlikely steps occurs. No set depends on the log."""

from typing import NamedTuple

import numpy as np

from jfqi._base import Bool, Int
from jfqi._sharp.steps import FLOORS, Steps

# Sums of this many flags fit in a byte, where NumPy adds fastest.
_CHUNK = 128
# Covers the rounding of a sum of probabilities.
_UP = 1 + 1e-9


class Reach(NamedTuple):
    """The members that the last iterate can be, and the targets that the iterates before it can make."""

    last: Bool[np.ndarray, " N"]
    opened: Int[np.ndarray, " _"]


class Cut(NamedTuple):
    """The last iterate is among `last` unless a step of the cut occurs, which has the chance `failure` at most.

    Attributes:
        weakest: The target and the member of the cut's likeliest step; None if no step of it can occur.
    """

    last: Bool[np.ndarray, " N"]
    failure: float
    weakest: tuple[int, int] | None


class Thresholds:
    """Cuts that drop every step whose rate reaches one of the `FLOORS`."""

    def __init__(self, steps: Steps, iterations: int) -> None:
        self._steps = steps
        self._iterations = iterations
        self._known: dict[int, tuple[Reach, np.ndarray]] = {}

    def cut(self, n: int, delta: float) -> Cut:
        """The cut of the lowest floor whose dropped steps have a chance of at most δ in all."""
        chances = np.exp(-float(n) * FLOORS[:-1].astype(np.float64)) * _UP
        level = 1
        while True:
            reach, census = self._at(level)
            tails = np.append(np.cumsum((census * chances)[::-1])[::-1], 0)
            if tails[level] <= delta:
                return Cut(reach.last, float(tails[level]), self._weakest(reach.opened, level, census))
            # A higher floor only opens more targets, so no floor below this one can do.
            level = int(np.argmax(tails <= delta))

    def _at(self, level: int) -> tuple[Reach, np.ndarray]:
        if level not in self._known:
            reach = self._reach(FLOORS[level])
            self._known[level] = reach, self._steps.census[reach.opened].sum(0)
        return self._known[level]

    def _weakest(self, opened: np.ndarray, level: int, census: np.ndarray) -> tuple[int, int] | None:
        if not census[level:].any():
            return None
        level += int(np.argmax(census[level:] > 0))
        target = opened[np.argmax(self._steps.census[opened, level] > 0)]
        row = self._steps.rates[target]
        return int(target), int(np.where(row >= FLOORS[level], row, np.inf).argmin())

    def _reach(self, floor: float) -> Reach:
        """Follows the steps with a rate below `floor`. Only the targets that come or go cost any work."""
        steps = self._steps
        before = np.zeros(len(steps.rates), bool)
        opened = before.copy()
        now = np.arange(len(before)) == 0
        ways = np.zeros(len(steps.index), np.int32)
        times: dict[bytes, int] = {}
        left = self._iterations
        while left:
            left -= 1
            # Once a set of targets repeats, whole turns of the cycle change nothing.
            if period := times.setdefault(np.packbits(now).tobytes(), left) - left:
                left %= period
            steps.open(np.flatnonzero(now & ~opened))
            opened |= now
            ways += self._ways(np.flatnonzero(now & ~before), floor) - self._ways(np.flatnonzero(before & ~now), floor)
            before = now
            now = np.zeros_like(before)
            now[steps.target[ways > 0]] = True
        return Reach(ways > 0, np.flatnonzero(opened))

    def _ways(self, targets: np.ndarray, floor: float) -> Int[np.ndarray, " N"]:
        """How many of these targets have a kept step to each member."""
        ways = np.zeros(len(self._steps.index), np.int32)
        for start in range(0, len(targets), _CHUNK):
            kept = self._steps.rates[targets[start : start + _CHUNK]] < floor
            ways += kept.view(np.uint8).sum(0, np.uint8)
        return ways
