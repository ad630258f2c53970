"""Confidence sets for means and for laws over states, which hold whatever the counts turn out to be."""

import dataclasses
from functools import cached_property
from typing import Self

import numpy as np

from jfqi._base import EPS, Array, Float, Int

_BISECTIONS = 44


def kl_interval(mean: Array, number: Array, level: Array, *, by_mass: bool = False) -> tuple[Array, Array]:
    """The outer ends of {q : number · kl(mean, q) ≤ level}. By Chernoff, each fails with chance exp(−level).

    With `by_mass` the level is raised by log(1/q), so the end for an outcome of probability p fails with chance
    p exp(−level). These add up to exp(−level) over any number of outcomes.
    """
    hits = number * mean
    misses = number * (1 - mean)
    tiny = np.finfo(np.float64).tiny
    least = hits * np.log(np.maximum(mean, tiny)) + misses * np.log(np.maximum(1 - mean, tiny)) - level

    def towards(end: float) -> Array:
        outer = np.full(len(mean), end)
        for halving in range(1, _BISECTIONS + 1):
            middle = outer + (mean - end) / 2**halving
            likelihood = (hits - by_mass) * np.log(np.maximum(middle, tiny))
            likelihood += misses * np.log(np.maximum(1 - middle, tiny))
            outer = np.where(likelihood < least, middle, outer)
        return outer

    return towards(0.0), towards(1.0)


@dataclasses.dataclass(frozen=True)
class Budget:
    """How δ is shared among all that is estimated.

    Attributes:
        delta: The chance that anything fails.
        laws: δ is cut into this many parts, one for each law that is estimated.
        states: S if it is declared; None if there may be any number of states.
    """

    delta: float
    laws: float
    states: int | None

    def level(self, number: Array) -> Array:
        """Minus the log of the share of one end of one interval. Shares of 1/(m (m + 1)) cover every count m."""
        # Two ends for the reward and for each outcome, and the unseen mass, which with one state is an outcome's.
        ends = 5 if self.states is None else 2 * (self.states + 2) + (self.states > 1)
        return np.log(ends * float(self.laws)) - np.log(self.delta) + np.log(number) + np.log(number + 1.0)


@dataclasses.dataclass(frozen=True)
class Laws:
    """For each of several laws, the distributions that the data leaves possible, as sparse intervals.

    Attributes:
        size: The number of entries of each law. They are stored law by law.
        target: A state; S for an ending; S + 1 for all that this law was never seen to reach.
        floor: The least probability.
        room: How much more it may be.
    """

    size: Int[Array, " laws"]
    target: Int[Array, " K"]
    floor: Float[Array, " K"]
    room: Float[Array, " K"]

    @classmethod
    def of_counts(cls, law: Array, target: Array, hits: Array, states: int, budget: Budget) -> Self:
        """From the positive counts `hits` of distinct (law, target), where the laws are 0, 1, …."""
        number = np.bincount(law, hits)
        distinct = np.bincount(law)
        level = budget.level(number)
        laws = np.arange(len(number))
        # Large logs repeat the same few counts.
        counts = number[law].astype(np.int64) << 32 | hits.astype(np.int64)
        _, sample, twin = np.unique(counts, return_index=True, return_inverse=True)
        total = number[law[sample]]
        ends = kl_interval(hits[sample] / total, total, budget.level(total), by_mass=budget.states is None)
        floor, ceiling = (end[twin] for end in ends)

        unseen = _unseen_mass(number, distinct, level)
        ending = np.zeros(len(laws))
        if budget.states is not None:
            never_ended = np.bincount(law, target == states) == 0
            each = -np.expm1(-level / number)
            unseen = np.minimum(unseen, (states - distinct + ~never_ended) * each)
            ending = never_ended * each
        order = np.argsort(np.concatenate([law, laws, laws]), kind="stable")
        target = np.concatenate([target, np.full(len(laws), states), np.full(len(laws), states + 1)])
        room = np.concatenate([ceiling - floor, ending, unseen])
        return cls(distinct + 2, target[order], np.pad(floor, (0, 2 * len(laws)))[order], room[order])

    @cached_property
    def edges(self) -> Array:
        return np.cumsum(self.size) - self.size

    @cached_property
    def _weights(self) -> tuple[float, Array, Array]:
        """The rounding of a mean, and floors and rooms with which each of its terms gives way by that share."""
        rounding = EPS * (8 + int(self.size.max()))
        return rounding, self.floor * (1 - rounding), self.room + 2 * rounding * (self.floor + self.room)

    def take(self, chosen: Array) -> Laws:
        entries = np.repeat(chosen, self.size)
        return Laws(self.size[chosen], self.target[entries], self.floor[entries], self.room[entries])

    def pivots(self, values: Array) -> Array:
        """The target at which each law's spare mass runs out, when the lowest `values` are filled first."""
        rank = np.argsort(np.argsort(values))
        order = np.argsort(np.repeat(np.arange(len(self.size)) * len(values), self.size) + rank[self.target])
        filled = np.append(0, np.cumsum(self.room[order]))
        spare = 1 - np.add.reduceat(self.floor, self.edges)
        place = np.searchsorted(filled, filled[self.edges] + spare) - 1
        return self.target[order[np.clip(place, self.edges, self.edges + self.size - 1)]]

    def least_mean(self, values: Array, pivots: Array) -> Array:
        """The least mean of `values` `[S + 2]` under each law, by the dual of that linear program.

        Any pivots give a lower bound, so the sort behind them need not be repeated for each new `values`.
        """
        pivot = values[pivots]
        excess = values[self.target] - np.repeat(pivot, self.size)
        rounding, floor, room = self._weights
        terms = floor * excess + room * np.minimum(excess, 0)
        return pivot - rounding * abs(pivot) + np.add.reduceat(terms, self.edges)


def _unseen_mass(number: Array, distinct: Array, level: Array) -> Array:
    """A bound on the total chance of the outcomes that m draws with d distinct results have not shown.

    Some d of the draws name all that was seen, and the other m − d then avoid the rest. There are at most
    (e m / d)^d ways to choose them, and shares of 1/(d (d + 1)) cover every d.
    """
    choices = distinct * (1 + np.log(number / distinct)) + np.log(distinct * (distinct + 1.0))
    return np.where(number > distinct, -np.expm1(-(choices + level) / np.maximum(number - distinct, 1)), 1)
