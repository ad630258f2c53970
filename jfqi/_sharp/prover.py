"""The search for the best cut at each size of log."""

import bisect
import functools
from collections.abc import Callable

import numpy as np

from jfqi._base import EPS, Array, Bool, Float
from jfqi._base.types import QTable
from jfqi._classes.attractors import greedy_returns
from jfqi._exact import ClassLike
from jfqi._fqi.functions import QLike, first_table
from jfqi._model.bellman import Bellman, on_allowed
from jfqi._model.mdp import MDP
from jfqi._model.policy import PolicyLike, shares_if_any
from jfqi._planning.planning import Evaluation, evaluate, loss_of, solve
from jfqi._search.function_class import Stack
from jfqi._search.storage import as_class
from jfqi._sharp.cuts import Cut, Thresholds
from jfqi._sharp.fences import WIDTHS, Fences, can_fence
from jfqi._sharp.rates import MAX_ROWS
from jfqi._sharp.steps import FLOORS, Steps, require_small


class Prover:
    """The guarantees of one experiment. All sizes n share the graph of steps, the cuts and the members' losses."""

    def __init__(
        self,
        F: ClassLike,
        mdp: MDP,
        iterations: int,
        rho: QTable,
        init: QLike | None,
        policy: PolicyLike | None,
        report: Callable[[], object],
    ) -> None:
        """`report` is called after each batch of work."""
        members = as_class(F, mdp.shape, labels=mdp.labels)
        require_small(members.log_size, mdp)
        stack = members.listed()
        allowed = np.asarray(mdp.allowed)
        stack.require_finite("F", allowed)
        self._mdp = mdp
        self._iterations = iterations
        self._report = report
        self._tables = np.asarray(on_allowed(np.asarray(stack.stack()), allowed))
        bellman = Bellman.of(mdp, shares=shares_if_any(mdp, policy))
        first = np.asarray(first_table(init, allowed, mdp.labels))
        self.steps = Steps(mdp, bellman, self._tables, first, rho, report)
        self._thresholds = Thresholds(self.steps, iterations)
        if policy is None:
            self._optimum = solve(mdp)
            self._losses = np.full(len(self.steps.index), np.nan)
        else:
            self._losses = _evaluation_errors(mdp, policy, bellman.values(self._tables[self.steps.index]))

    def cut(self, n: int, delta: float) -> Cut:
        """The cut with the least loss that is found among those that fail with a chance of at most δ."""
        level = self._thresholds.level(n, delta)
        best = self._thresholds.cut(level)
        if best.last.all():
            # Nothing is ruled out, so nothing can fail.
            best = Cut(best.last, np.zeros(0), np.zeros(0), None)
        if self._fences is None:
            return best
        # A fence holds a step whose rate is its floor, and that step alone must not cost more than δ.
        floors = self._fences.floors(FLOORS[level])
        for floor in floors[floors * n >= -np.log(delta)].tolist():
            for width in WIDTHS:
                if (fence := self._fences.fence(floor, width)).failure(n) <= delta:
                    return fence
        return min(self._fences.plain(float(FLOORS[level])), best, key=lambda cut: cut.failure(n))

    def loss(self, cut: Cut) -> float:
        return float(self.losses(cut.last).max())

    def cuts_for(self, loss: float) -> list[Cut]:
        """The best cuts that keep the loss at most `loss`; none if unlimited data would not."""

        def is_too_high(level: int) -> bool:
            return self.loss(self._thresholds.cut(level)) > loss

        # Rising by a factor of 4 at a time opens few targets that the answer does not need.
        top = next((level for level in range(1, len(FLOORS), 64) if is_too_high(level)), len(FLOORS))
        level = bisect.bisect_left(range(top), True, max(top - 64, 1), key=is_too_high) - 1
        if level < 1:
            return []
        cuts = [self._thresholds.cut(level)]
        if self._fences is not None and level + 1 < len(FLOORS):
            floors = self._fences.floors(FLOORS[level + 1]).tolist()
            floor = max(floor for floor in [FLOORS[level], *floors] if self._worst_below(floor) <= loss)
            cuts += [self._fences.fence(floor, width) for width in WIDTHS]
        return cuts

    def losses(self, members: Bool[np.ndarray, " N"]) -> Float[np.ndarray, " _"]:
        """The losses of the flagged members. A policy is evaluated when it is first needed."""
        fresh = np.flatnonzero(members & np.isnan(self._losses))
        if len(fresh):
            found = greedy_returns(self._mdp, Stack(self._tables), self.steps.index[fresh], self._regret)
            rounding = self._mdp.start @ self._optimum.rounding
            self._losses[fresh] = np.where(found > 0, found * (1 + 4 * EPS) + rounding, 0)
        return self._losses[members]

    def _regret(self, evaluation: Evaluation) -> Array:
        self._report()
        return loss_of(self._mdp, self._optimum, evaluation.v)

    def _worst_below(self, floor: float) -> float:
        assert self._fences is not None
        return float(self.losses(self._fences.entry < floor).max())

    @functools.cached_property
    def _fences(self) -> Fences | None:
        if can_fence(self.steps, self._iterations):
            return Fences(self.steps, self._iterations, self.losses)
        return None


def rows_needed(cuts: list[Cut], delta: float) -> float:
    """The least n at which one of the cuts fails with a chance of at most δ; inf if there is none."""
    sizes = range(1, MAX_ROWS + 1)
    place = bisect.bisect_left(sizes, True, key=lambda n: any(cut.failure(n) <= delta for cut in cuts))
    return float(sizes[place]) if place < len(sizes) else np.inf


def _evaluation_errors(mdp: MDP, policy: PolicyLike, values: Array) -> Float[np.ndarray, " N"]:
    truth = evaluate(mdp, policy)
    size = np.abs(values) @ mdp.start + np.abs(np.where(mdp.start > 0, truth.v, 0)) @ mdp.start
    return np.abs(values @ mdp.start - truth.value) + EPS * (mdp.num_states + mdp.num_actions) * size
