"""Empirical Bayes inside the backup: how much of an action's lead over its state's mean is to be believed.

Each true value is taken to be normal around its state's level, in units of the state's `size`:

    Q(s, a) = level(s) + size(s) × (slope × the behaviour's share of a in s + effect(a) + N(0, diversity))

The slope, the effects and the diversity are fitted to the whole log. The diversity may depend on a pair's rows.
"""

from typing import NamedTuple, Self

import numpy as np

from jfqi._base import Float
from jfqi._learn.counted import ByPair, ByState, Counted, ratio
from jfqi._learn.noise import Targets

_FIRST_SWEEPS = 6
_LATER_SWEEPS = 2
# Before the log speaks, the slope is this many standard deviations of the gaps between actions, give or take 2.
_USUAL_SLOPE = 0.5
# How firmly the diversity of the pairs with some number of rows is held to that of all pairs.
_FIRMNESS = 10
# The standard deviations by which an action must lead, under a behaviour that is plainly good.
_CAUTION = 2.5
_FAINT = 1e-24


class Prior(NamedTuple):
    """The parameters of the model above.

    Attributes:
        slope_error: The variance of the slope's estimate.
        effect_variance: That of the effects around 0.
        usual_diversity: Over all pairs.
    """

    slope: float
    slope_error: float
    effects: Float[np.ndarray, " A"]
    effect_variance: float
    diversity: ByPair
    usual_diversity: float

    @classmethod
    def vague(cls, model: Counted, targets: Targets) -> Self:
        diversity = _squared_gap(model, targets)
        return cls(
            0.0, 0.0, np.zeros(model.cells.shape[1]), diversity / 10, np.full(len(model.rows), diversity), diversity
        )

    def mean(self, model: Counted, targets: Targets) -> ByPair:
        """But for the level."""
        return targets.size * (self.slope * model.behaviour + self.effects[model.cells.action])

    def refitted(self, model: Counted, targets: Targets) -> Prior:
        """One sweep toward the parameters under which the targets' means are likeliest."""
        cells = model.cells
        size = targets.size
        weight = (model.rows > 0) / (self.diversity * size**2 + targets.error)
        pool = ratio(weight, cells.by_state(weight)[cells.state])
        residual = cells.centred(targets.mean - self.mean(model, targets), pool)

        habit = cells.centred(size * model.behaviour, pool)
        gap = _squared_gap(model, targets)
        slope_error = 1 / (weight @ habit**2 + 1 / (4 * gap))
        pull = (_USUAL_SLOPE * np.sqrt(gap) - self.slope) / (4 * gap)
        step = slope_error * (weight @ (habit * residual) + pull)
        residual -= step * habit

        information = np.bincount(cells.action, weight * (1 - pool) * size**2, cells.shape[1])
        error = 1 / (information + 1 / self.effect_variance)
        score = (
            np.bincount(cells.action, weight * size * residual, cells.shape[1]) - self.effects / self.effect_variance
        )
        # Rivals in a state see the same gap, so a whole step for each would overshoot.
        effects = self.effects + 0.6 * error * score
        effect_variance = (effects @ effects + self.usual_diversity / 10) / (error @ information + 1)
        residual -= cells.centred(size * (effects - self.effects)[cells.action], pool)

        chance = cells.variance_of_centred(targets.raw_error, pool)
        excess = (size * weight) ** 2 * (residual**2 - chance)
        diversity = _diversity(model, excess, (size**2 * weight * (1 - pool)) ** 2, gap)
        return Prior(self.slope + step, slope_error, effects, effect_variance, *diversity)


def _squared_gap(model: Counted, targets: Targets) -> float:
    """Between an action's mean target and its state's, where it has rivals. It is never 0."""
    gaps = model.cells.centred(targets.mean, model.behaviour)[(model.rows > 0) & (model.behaviour < 1)]
    return max(gaps @ gaps / max(len(gaps), 1), targets.error.mean() / 1000, _FAINT)


def _diversity(model: Counted, excess: ByPair, information: ByPair, gap: float) -> tuple[ByPair, float]:
    """By Fisher scoring: among the pairs with about as many rows as each, and among all."""
    total = information.sum()
    if not total > 0:
        return np.full(len(excess), gap), gap
    # An estimate near or below 0 gives way to a small part of its own standard error.
    found = excess.sum() / total
    usual = max((found + np.sqrt(found**2 + 0.16 / total)) / 2, gap * 1e-9, _FAINT)
    rung = model.rung
    rungs = np.arange(rung.max() + 1)
    nearness = np.exp(-((rungs[:, None] - rungs[None]) ** 2) / 2)
    top = nearness @ np.bincount(rung, excess) + _FIRMNESS / usual
    bottom = nearness @ np.bincount(rung, information) + _FIRMNESS / usual**2
    return np.maximum(top / bottom, usual / 20)[rung], usual


class Posterior(NamedTuple):
    """Beliefs about the action values.

    Attributes:
        mean: Of each pair's value.
        trust: The weight that its own rows have in that.
        merit: The mean, less a margin for doubt that grows with the evidence that the behaviour is good.
    """

    mean: ByPair
    trust: ByPair
    merit: ByPair
    targets: Targets
    prior: Prior

    @classmethod
    def of(cls, model: Counted, values: ByState, earlier: Prior | None = None) -> Self:
        targets = Targets.of(model, values)
        prior = earlier or Prior.vague(model, targets)
        for _ in range(_LATER_SWEEPS if earlier else _FIRST_SWEEPS):
            prior = prior.refitted(model, targets)
        diversity = prior.diversity * targets.size**2
        doubt = np.where(model.rows > 0, targets.error / (diversity + targets.error), 1)
        mean = targets.mean - doubt * model.cells.centred(targets.mean - prior.mean(model, targets), model.behaviour)
        deference = np.clip(prior.slope / np.sqrt(prior.usual_diversity + prior.slope_error), 0, 1)
        margin = _CAUTION * deference * np.sqrt(diversity * doubt)
        # A state's best-known action pays none, or margins would add up along the way and favour a quick end.
        margin += model.cells.highest(-margin)[model.cells.state]
        return cls(mean, 1 - doubt, mean - margin, targets, prior)
