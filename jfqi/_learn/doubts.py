"""What the scatter of a log's rows cannot show, because the rows that would show it are not there."""

import dataclasses
import functools

import numpy as np

from jfqi._base import Float
from jfqi._learn.counted import ByPair, ByState, Counted
from jfqi._learn.noise import Targets
from jfqi._learn.posterior import Posterior

_FEW_ROWS = 30


@dataclasses.dataclass(frozen=True)
class Doubts:
    """Variances and allowances for a policy with these values, given its `flow` and `missing`, as in a `Course`."""

    model: Counted
    values: ByState

    @functools.cached_property
    def targets(self) -> Targets:
        return Targets.of(self.model, self.values)

    @functools.cached_property
    def _extremes(self) -> Float[np.ndarray, "2 K"]:
        """The least and the greatest target of each cell."""
        cells = self.model.cells
        return cells.extremes + self.model.gamma * np.append(self.values, 0)[cells.target][None]

    @functools.cached_property
    def reach(self) -> float:
        """The range of the targets, and of what a policy earns that is stuck on the usual reward."""
        ends = [self._extremes.min(), self._extremes.max()]
        if self.model.gamma < 1:
            ends.append(np.median(self.model.cell_reward) / (1 - self.model.gamma))
        return float(np.ptp(ends))

    def of_few_rows(self, flow: ByPair) -> float:
        """A variance. A pair's few rows may agree by luck, and may lack the greatest surprise that any pair had."""
        model = self.model
        hidden = np.maximum(self.targets.error - model.spread(self.values) / model.number, 0)
        hidden *= _FEW_ROWS / (_FEW_ROWS + model.number)
        surprise = np.abs(self._extremes - self.targets.mean[model.cells.pair][None]).max()
        return float(flow**2 @ hidden + (surprise * np.max(flow / (model.number + 1)) / 2) ** 2)

    def of_rare_outcomes(self, flow: ByPair) -> float:
        """An allowance: what one more row of the usual weight would change, if it were as far off as any."""
        return self.reach * float(flow @ (flow / self.model.number) / flow.sum())

    def of_each_untried(self, missing: ByState) -> float:
        """A variance. Each choice that has no rows may be worth anything within reach."""
        return float(missing @ missing) * self.reach**2 / 4

    def of_all_untried(self, missing: ByState) -> float:
        """An allowance. They may all be off alike, by a usual gap between actions."""
        usual_gap = np.sqrt(Posterior.of(self.model, self.values).prior.usual_diversity)
        return float(missing @ np.where(self.model.state_rows > 0, usual_gap, self.reach))
