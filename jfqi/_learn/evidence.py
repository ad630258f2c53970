"""Estimates of values, each with what every independent unit of the log adds to its error."""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np

from jfqi._base import Bool, Float, checks
from jfqi._learn.chain import Chain
from jfqi._learn.counted import ByPair, ByState, Cells, Counted
from jfqi._learn.doubts import Doubts
from jfqi._learn.verdict import Estimate, Valuation, summarise
from jfqi._model.data import Dataset
from jfqi._model.units import Units
from jfqi.regressors._table import LEAST_LOOP_ROWS


class Course(NamedTuple):
    """Where a policy goes in the counted model. Where it has no rows, the logged behaviour stands in.

    Attributes:
        flow: The discounted number of times that each pair is played.
        missing: The same for each state's choices that have no rows.
    """

    chain: Chain
    flow: ByPair
    missing: ByState

    @property
    def unsupported(self) -> float:
        unknown = self.missing @ (self.chain.model.state_rows == 0)
        return float(self.missing.sum() / (self.flow.sum() + unknown))

    @property
    def endless(self) -> bool:
        model = self.chain.model
        return bool(self.flow @ (self.chain.stopped[model.cells.state] & (model.reward != 0)) > 1e-9)


@dataclasses.dataclass(frozen=True)
class Evidence:
    """A log of state ids, ready to value policies."""

    log: Dataset
    cells: Cells
    units: Units
    model: Counted

    @classmethod
    def of(cls, log: Dataset, gamma: float) -> Self:
        cells = Cells.of(log)
        return cls(log, cells, Units.of(log), Counted.of(cells, gamma))

    def summary(self, found: Valuation, delta: float) -> Estimate:
        return summarise(found, self.behaviour, self.units, self.cells.scale, delta)

    @functools.cached_property
    def start(self) -> ByState:
        return np.bincount(self.log.state[self.units.starts], minlength=self.cells.shape[0]) / len(self.units.starts)

    def course(self, shares: ByPair, doubting: bool = True) -> Course:
        """`shares` is the policy's chance of each tried pair. A loop of very few rows is an accident, if `doubting`."""
        model = self.model
        state = self.cells.state
        lacking = np.maximum(1 - self.cells.by_state(shares), 0)
        lacking[lacking < checks.SUM_TOLERANCE] = 0
        chain = Chain(model, shares + lacking[state] * model.behaviour)
        if doubting and model.varies.any():
            trap = chain.traps[state]
            rows = np.bincount(trap + 1, chain.shares * model.rows)[trap + 1]
            is_accident = (trap >= 0) & (rows < LEAST_LOOP_ROWS)
            if (shares * is_accident).any():
                return self.course(shares * ~is_accident, False)
        visits = chain.occupancy(self.start)
        return Course(chain, visits[state] * chain.shares, visits * lacking)

    def from_starts(self, values: ByState, among: Bool[np.ndarray, " n"] | None = None) -> Float[np.ndarray, " U"]:
        """What each unit adds to the mean of `values` over the start states, beyond its expected value."""
        starts = self.units.starts if among is None else self.units.starts[among[self.units.starts]]
        excess = values[self.log.state[starts]] - self.start @ values
        return self.units.total(excess / len(self.units.starts), starts)

    def from_rows(
        self, flow: ByPair, q: ByPair, values: ByState, rows: np.ndarray | slice = slice(None)
    ) -> Float[np.ndarray, " U"]:
        """Each unit's sum of the errors r + γ V(s′) − Q(s, a) of `rows`, weighted by the flow through each row."""
        cells = self.cells
        onward = self.model.gamma * np.append(values, 0)[cells.target] - q[cells.pair]
        return self._weighted(cells.reward[rows] + onward[cells.cell[rows]], flow, rows)

    @functools.cached_property
    def _leak(self) -> Float[np.ndarray, " K"]:
        """The share of each cell's flow that is lost to the discount, an ending, or a state that is never left."""
        cells = self.cells
        source = cells.state[cells.pair]
        is_live = np.append(self.model.state_rows == 0, False)
        is_live[source[source != cells.target]] = True
        return is_live[source] - self.model.gamma * is_live[cells.target]

    def leaks(self, flow: ByPair, rows: np.ndarray) -> Float[np.ndarray, " U"]:
        """How much of the flow each unit's `rows` lose."""
        return self._weighted(self._leak[self.cells.cell[rows]], flow, rows)

    def expected_leak(self, flow: ByPair) -> float:
        return float(flow @ self.cells.by_pair(self.model.moves.data * self._leak))

    def _weighted(self, terms: np.ndarray, flow: ByPair, rows: np.ndarray | slice) -> Float[np.ndarray, " U"]:
        cells = self.cells
        terms = terms * (flow / self.model.mass)[cells.pair][cells.cell[rows]]
        return self.units.total(terms if cells.weight is None else terms * cells.weight[rows], rows)

    def valuation(self, shares: ByPair) -> Valuation:
        """The value in the counted model, which no choice of policy has inflated if the policy came from elsewhere."""
        model = self.model
        course = self.course(shares)
        values = course.chain.values(model.reward)
        influence = self.from_starts(values) + self.from_rows(course.flow, model.backup(values), values)
        doubts = Doubts(model, values)
        variance = doubts.of_few_rows(course.flow)
        allowance = doubts.of_rare_outcomes(course.flow)
        if course.missing.any():
            variance += doubts.of_each_untried(course.missing)
            allowance += doubts.of_all_untried(course.missing)
        value = float(self.start @ values)
        return Valuation(value, influence, variance, allowance, allowance, course.unsupported, course.endless)

    @functools.cached_property
    def behaviour(self) -> Valuation:
        """The episodes' mean return, with the model's value for what follows a cut. Without episodes, the model's."""
        units = self.units
        if self.cells.weight is not None:
            unweighted = dataclasses.replace(self.cells, weight=None)
            return Evidence(self.log, unweighted, units, Counted.of(unweighted, self.model.gamma)).behaviour
        if units.step is None or units.cuts is None:
            return self.valuation(self.model.behaviour)
        model = self.model
        returns = units.total(self.cells.reward * units.discounts(model.gamma))
        later = np.zeros(units.count)
        endless = False
        if len(units.cuts):
            chain = Chain(model, model.behaviour)
            values = chain.values(model.reward)
            weight = model.gamma ** (units.step[units.cuts] + 1.0)
            reached = self.log.next_state[units.cuts]
            returns += units.total(weight * values[reached], units.cuts)
            visits = chain.occupancy(np.bincount(reached, weight, len(values)) / units.count)
            course = Course(chain, visits[self.cells.state] * model.behaviour, 0 * visits)
            later = self.from_rows(course.flow, model.backup(values), values)
            endless = course.endless
        return Valuation.of_returns(returns, later, endless)
