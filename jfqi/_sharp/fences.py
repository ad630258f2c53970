"""Cuts that pay only for the steps that lead towards a large loss. They need the whole graph."""

from collections.abc import Callable

import numpy as np

from jfqi._base import Bool, Float
from jfqi._sharp.cuts import Cut, Follower
from jfqi._sharp.steps import FLOORS, Steps, census_of

_MOST_STEPS = 2**24
_MOST_WORK = 2**34
_MOST_ITERATIONS = 2**12
# Harmless steps are kept up to these multiples of the rate at which a harmful one must be dropped.
WIDTHS = (1.4, 2, 4)
# The likeliest steps of a cut keep their own rates. The others are rounded down to the floors.
_LISTED = 1024


def can_fence(steps: Steps, iterations: int) -> bool:
    size = steps.rates.size
    work = size * max(steps.pairs, 2 * iterations)
    return size <= _MOST_STEPS and work <= _MOST_WORK and iterations <= _MOST_ITERATIONS


class Fences:
    """Cuts between f₀ and the members that lose more than some bound. None depends on n.

    Attributes:
        entry: For each member, the least over the paths of k steps to it of the path's greatest rate.
    """

    def __init__(self, steps: Steps, iterations: int, losses: Callable[[np.ndarray], np.ndarray]) -> None:
        """`losses` gives those of the flagged members."""
        steps.open(np.arange(len(steps.rates)))
        self._steps = steps
        self._iterations = iterations
        self._losses = losses
        self._reverse = np.ascontiguousarray(steps.rates.T)
        self._known: dict[tuple[float, float], Cut] = {}
        self.entry = self._entry_rates()

    def fence(self, floor: float, width: float) -> Cut:
        """A cut that lets in no greater loss than the steps with a rate below `floor` do."""
        if (floor, width) not in self._known:
            bound = self._losses(self.entry < floor).max()
            near = self.entry < floor * width
            bad = np.zeros_like(near)
            bad[near] = self._losses(near) > bound
            self._known[floor, width] = self._cut(floor * width, self._danger(bad, floor))
        return self._known[floor, width]

    def plain(self, floor: float) -> Cut:
        """A threshold's cut, without the steps to members that are reached anyway."""
        if (floor, 0) not in self._known:
            self._known[floor, 0] = self._cut(floor, [np.zeros(len(self.entry), bool)] * self._iterations)
        return self._known[floor, 0]

    def floors(self, highest: float) -> Float[np.ndarray, " _"]:
        """The rates below `highest` at which the worst loss that can be reached goes up, in rising order."""
        within = self.entry < highest
        order = np.argsort(self.entry[within])
        worst = np.maximum.accumulate(self._losses(within)[order])
        floors = np.unique(self.entry[within][order][1:][worst[1:] > worst[:-1]])
        return floors[floors > 0].astype(np.float64)

    def _entry_rates(self) -> Float[np.ndarray, " N"]:
        steps = self._steps
        start = np.where(np.arange(len(steps.rates)) == 0, 0, np.inf).astype(np.float32)
        entry = np.full(len(steps.index), np.inf, np.float32)
        before = np.full_like(start, np.inf)
        for _ in range(self._iterations):
            moved = np.flatnonzero(start != before)
            if not len(moved):
                break
            # Only a member whose best way in has got worse needs all its ways looked at again.
            ways = steps.rates[moved]
            was_best = (np.maximum(ways, before[moved, None]) == entry) & (start > before)[moved, None]
            entry = np.minimum(entry, np.maximum(ways, start[moved, None]).min(0))
            stale = np.flatnonzero(was_best.any(0))
            entry[stale] = np.maximum(self._reverse[stale], start).min(1)
            before = start
            start = np.full_like(before, np.inf)
            np.minimum.at(start, steps.target, entry)
        return entry.astype(np.float64)

    def _danger(self, bad: Bool[np.ndarray, " N"], floor: float) -> list[np.ndarray]:
        """For each time, the members from which steps with a rate below `floor` can end on a bad one."""
        follow = Follower(self._reverse, floor)
        danger = [bad]
        for _ in range(self._iterations - 1):
            danger.append(follow(danger[-1])[self._steps.target])
        return danger[::-1]

    def _cut(self, floor: float, danger: list[np.ndarray]) -> Cut:
        """The iterates take any step with a rate below `floor` that does not lead into `danger`."""
        steps = self._steps
        follow = Follower(steps.rates, floor)
        targets = np.arange(len(steps.rates)) == 0
        layers = {}
        for barred in danger:
            members = follow(targets) & ~barred
            layers[targets.tobytes() + members.tobytes()] = targets, ~members
            targets = steps.targets_of(members)
        sources, outside = (np.array(side, np.float32) for side in zip(*layers.values(), strict=True))
        # A step that leaves the sets at several times is one event, and is counted once.
        leaving = np.flatnonzero((sources.T @ outside > 0) & (steps.rates < np.inf))
        rates = steps.rates.ravel()[leaving]
        weakest = divmod(int(leaving[rates.argmin()]), len(members)) if len(leaving) else None
        if len(rates) > _LISTED:
            rates.partition(_LISTED)
        listed = rates[:_LISTED]
        counts = np.append(np.ones(len(listed)), census_of(rates[_LISTED:]))
        return Cut(members, np.append(listed, FLOORS[:-1]), counts, weakest)
