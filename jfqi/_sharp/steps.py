"""The graph of FQI's possible steps, from each target to each member. Its rows are worked out when first needed."""

from collections.abc import Callable

import jax
import numpy as np

from jfqi._base import EPS, Array, Bool, Float, InputError, Int
from jfqi._base.loops import bucket, distinct_rows, in_padded_blocks, pad_rows, power_of_two
from jfqi._base.types import QStack, QTable
from jfqi._model.bellman import Bellman
from jfqi._model.mdp import MDP
from jfqi._sharp import rates
from jfqi._sharp.rates import Powers, Rows, Targets

MAX_MEMBERS = 20_000
MAX_ENTRIES = 2**26
MAX_WORK = 2**37
# Chernoff's bound is worked out on this many triples of a target, a member and a row. Bernstein's serves elsewhere.
_EXACT_WORK = 2**26
# Up to this much work goes into trying further rivals for each step.
_RIVAL_WORK = 2**31
_MOST_RIVALS = 32

# A rate's level is the leading bits of its float32: 32 levels to a factor of 2, from 2⁻⁶⁰, which no n can use.
_SHIFT = 18
_LOWEST = int(np.float32(2.0**-60).view(np.int32)) >> _SHIFT
_LEVELS = 32 * 66
FLOORS = ((np.arange(_LEVELS + 1, dtype=np.int32) + _LOWEST) << _SHIFT).view(np.float32).copy()
FLOORS[0] = 0
FLOORS[-1] = np.inf


def census_of(rates: Float[np.ndarray, " _"]) -> Int[np.ndarray, " levels"]:
    """How many finite rates lie between each two `FLOORS`."""
    levels = (rates.view(np.int32) >> _SHIFT) - _LOWEST
    return np.bincount(np.clip(levels, 0, _LEVELS), minlength=_LEVELS)[:_LEVELS]


class TooLarge(InputError):
    """The class is too large for the sharp guarantee."""


def require_small(log_members: float, mdp: MDP) -> None:
    """Refuses from the sizes alone, before any member is read."""
    pairs = mdp.allowed.size
    outcomes = np.count_nonzero(mdp.outcomes.probability)
    most = int(min(MAX_MEMBERS, MAX_ENTRIES / pairs, (MAX_WORK / pairs) ** 0.5, MAX_WORK / 256 / outcomes))
    if log_members > np.log(most + 0.5):
        size = f"{np.exp(log_members):,.0f}" if log_members < 27 else f"about 10^{log_members / np.log(10):.0f}"
        raise TooLarge(
            f"The class has {size} members, over the sharp guarantee's limit of {most:,} for this model. "
            "Use a smaller class, or the textbook's bound from `analyze`."
        )


class Steps:
    """The step from target j to member i occurs with probability at most exp(−n `rates[j, i]`).

    Members that agree wherever rows can fall always tie, so only the first of them is here. Functions with the same
    values wherever rows can lead are one target.

    Attributes:
        index: Each member's place in F.
        target: The target that each member makes.
        source: For each target, the place in F of a member that makes it; -1 for f₀, which makes target 0.
        rival: The member that each opened target is expected to lead to.
        rates: Valid in the rows that were opened.
        census: How many rates of each opened target lie between each two `FLOORS`.
    """

    scores = staticmethod(jax.jit(rates.scores))
    bernstein = staticmethod(jax.jit(rates.bernstein))
    chernoff = staticmethod(jax.jit(rates.chernoff))
    put = staticmethod(jax.device_put)

    def __init__(
        self, mdp: MDP, bellman: Bellman, tables: QStack, first: QTable, rho: QTable, report: Callable[[], object]
    ) -> None:
        """`rho` may sum to less than 1. `report` is called after each batch of work."""
        self._report = report
        outcomes = jax.tree.map(np.asarray, mdp.outcomes)
        mass = np.ravel(rho)[outcomes.pair] * outcomes.probability
        shown = np.flatnonzero(mass > 0)
        shown = shown[np.argsort(outcomes.pair[shown], kind="stable")]
        pairs, self._starts, pair = np.unique(outcomes.pair[shown], return_index=True, return_inverse=True)
        self._rows = Rows(pair, mass[shown], np.bincount(pair, mass[shown]))
        members = np.reshape(tables, (len(tables), -1))[:, pairs]
        self.index = distinct_rows(members)[0]
        members = members[self.index]

        # An ending leads to one more state, whose value is 0.
        states, self._next = np.unique(np.where(outcomes.done, -1, outcomes.next_state)[shown], return_inverse=True)
        values = np.concatenate([bellman.values(first[None]), bellman.values(tables[self.index])])
        futures = float(mdp.gamma) * values[:, states] * (states >= 0)
        makers, target = distinct_rows(futures)
        self.target = target[1:]
        self.source = np.append(np.int64(-1), self.index)[makers]

        # A power of two scales without rounding.
        reward = outcomes.reward[shown].astype(np.float64)
        exponent = -2 - np.frexp(max(np.abs(part).max() for part in (members, futures, reward)))[1]
        self._reward = np.ldexp(reward, exponent)
        self._futures = np.ldexp(futures[makers], exponent)
        # Copies of the last member fill up the columns, so that classes of similar size share a compilation.
        self._members = pad_rows(np.ldexp(members, exponent), bucket(max(len(members), 64))).T.copy()
        self._centre = np.median(self._members[:, :: 1 + len(members) // 256], axis=1)
        self._powers = self.put(Powers.of(self._members - self._centre[:, None], self._rows.rho))
        self._block = power_of_two(2**22 / len(shown), most=64)

        self.pairs = len(pairs)
        size = len(makers) * len(members)
        count = np.clip(_RIVAL_WORK // (size * max(self.pairs, 64)), 1, _MOST_RIVALS)
        # A member's best rival is a little nearer to the backup than it is, so rivals come from every distance.
        self._ranks = np.unique(np.geomspace(1, len(members), count, endpoint=False).astype(int) - 1)
        self._rivals = np.empty((len(makers), len(members) * (len(self._ranks) > 1)), np.int16)
        self.rival = np.full(len(makers), -1)
        self.rates = np.empty((len(makers), len(members)), np.float32)
        self.census = np.zeros((len(makers), _LEVELS), np.uint16)
        self._is_open = np.zeros(len(makers), bool)
        self._is_exact = self._most_likely(_EXACT_WORK // (len(members) * len(shown)))

    def open(self, targets: Int[np.ndarray, " _"]) -> None:
        fresh = targets[~self._is_open[targets]]
        self._screen(fresh[self.rival[fresh] < 0])
        for target in fresh:
            if self._is_exact[target]:
                self.refine(target)
                self._report()
            self.census[target] = census_of(self.rates[target])
        self._is_open[fresh] = True

    def targets_of(self, members: Bool[np.ndarray, " N"]) -> Bool[np.ndarray, " M"]:
        targets = np.zeros(len(self.rates), bool)
        targets[self.target[members]] = True
        return targets

    def _most_likely(self, count: int) -> np.ndarray:
        """Flags for `count` targets: those that unlimited data would visit, and then the first of the others."""
        chosen = np.zeros(len(self.rival), bool)
        target = 0
        while count > 0 and not chosen[target]:
            if self.rival[target] < 0:
                self._screen(np.array([target]))
            chosen[target] = True
            count -= 1
            target = self.target[self.rival[target]]
        chosen[np.flatnonzero(~chosen)[:count]] = True
        return chosen

    def _targets(self, targets: Int[Array, " B"]) -> tuple[Float[np.ndarray, "B K"], Float[np.ndarray, " B"]]:
        """y in each row, and a bound on the rounding of a pair's mean of it."""
        futures = self._futures[targets][:, self._next]
        longest = np.diff(self._starts, append=len(self._next)).max()
        size = np.abs(self._reward).max() + np.abs(futures).max(1) + np.abs(self._centre).max()
        return self._reward + futures, EPS * (longest + 8) * size

    def _screen(self, targets: Int[np.ndarray, " _"]) -> None:
        """Bernstein's rates. Other targets that are still to come fill up the last block."""
        if not len(targets):
            return
        waiting = np.setdiff1d(np.flatnonzero(self.rival < 0), targets)
        targets = np.append(targets, waiting[: -len(targets) % self._block])
        mass = np.asarray(self._rows.mass)
        for start in range(0, len(targets), self._block):
            block = targets[start : start + self._block]
            y, blur = self._targets(pad_rows(block, self._block))
            t = y - self._centre[self._rows.pair]
            sums = [np.add.reduceat(mass * power, self._starts, 1) for power in (t, t * t)]
            low, high = (extreme.reduceat(t, self._starts, 1) for extreme in (np.minimum, np.maximum))
            self._screen_block(block, self.put(Targets(sums[0], sums[1], low, high, blur)))
            self._report()

    def _screen_block(self, block: Int[np.ndarray, " _"], targets: Targets) -> None:
        score = self.scores(self._powers, targets)
        real = np.s_[: len(block), : len(self.index)]
        listed = np.asarray(score)[:, : len(self.index)]
        nearest = listed.argmin(1)
        best = np.asarray(self.bernstein(self._rows, self._powers, targets, score, nearest))[real]
        if len(self._ranks) > 1:
            rivals = np.broadcast_to(nearest[: len(block), None], best.shape)
            for rival in np.argsort(listed, 1)[:, self._ranks[1:]].T:
                found = np.asarray(self.bernstein(self._rows, self._powers, targets, score, rival))[real]
                rivals = np.where(found > best, rival[: len(block), None], rivals)
                best = np.maximum(found, best)
            self._rivals[block] = rivals
        self.rival[block] = nearest[: len(block)]
        self.rates[block] = best

    def refine(self, target: int) -> None:
        """Chernoff's rates, against the nearest member and against the best other rival."""
        y, blur = self._targets(np.array([target]))
        others = np.flatnonzero(self._rivals[target] != self.rival[target])
        members = np.append(np.arange(len(self.index)), others)
        rivals = np.append(np.full(len(self.index), self.rival[target]), self._rivals[target, others])

        def bound(duels: Array) -> Array:
            own, other = np.asarray(duels).T
            return self.chernoff(self._rows, self._members[:, own], self._members[:, other], own > other, y[0], blur[0])

        width = power_of_two(2**16 / y.size, 8, power_of_two(self._members.shape[1]))
        np.maximum.at(self.rates[target], members, in_padded_blocks(bound, width, np.column_stack([members, rivals])))
