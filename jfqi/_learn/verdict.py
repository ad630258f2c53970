"""From the values of a policy and of the behaviour to intervals, and to a verdict."""

import dataclasses
import math
import statistics
from typing import NamedTuple

import numpy as np

from jfqi._base import Float
from jfqi._model.data import Dataset
from jfqi._model.units import LEAST_EPISODES, Units

LEAST_ROWS = 30
MOST_UNSUPPORTED = 0.5
ENDLESS = "at gamma 1 the rewards can go on for ever. Mark the endings, or use gamma below 1."
_ROUNDING = 1e-8


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate:
    """A policy's value as a log suggests it. The intervals are approximate; `certify` gives guarantees.

    A number that the log cannot support is NaN.

    Attributes:
        value: The policy's expected discounted return, from the states that `start` names.
        behaviour: That of whatever chose the logged actions.
        gain: `value` minus `behaviour`.
        unsupported: The share of the policy's discounted visits at which the log has no row for its action.
        delta: The chance that an interval is meant to miss.
        reason: Why there is no `value`; None if there is one.
        start: "episode starts", or "logged states" for a log that is not made of episodes.
    """

    value: float = math.nan
    lower: float = math.nan
    upper: float = math.nan
    behaviour: float = math.nan
    behaviour_lower: float = math.nan
    behaviour_upper: float = math.nan
    gain: float = math.nan
    gain_lower: float = math.nan
    gain_upper: float = math.nan
    unsupported: float = math.nan
    delta: float = 0.05
    reason: str | None = None
    start: str = "episode starts"

    @property
    def verdict(self) -> str:
        """How the policy compares with the logged behaviour: "better", "worse" or "not shown"."""
        if self.gain_lower > 0:
            return "better"
        return "worse" if self.gain_upper < 0 else "not shown"

    def __repr__(self) -> str:
        lines = [
            f"An estimate, not a guarantee: values from the {self.start}, with {100 - 100 * self.delta:g}% intervals"
        ]
        rows = {
            "policy": (self.value, self.lower, self.upper),
            "behaviour": (self.behaviour, self.behaviour_lower, self.behaviour_upper),
            "gain": (self.gain, self.gain_lower, self.gain_upper),
        }
        if self.reason:
            lines.append(f"{'policy':<13}no estimate: {self.reason}")
        for name, (value, lower, upper) in rows.items():
            if not math.isnan(value):
                lines.append(f"{name:<13}{value:.4g} ({lower:.4g} to {upper:.4g})")
        if not math.isnan(self.unsupported):
            lines.append(f"{'unsupported':<13}{self.unsupported:.1%} of the policy's visits")
        return "\n".join([*lines, f"{'verdict':<13}{self.verdict}"])


class Valuation(NamedTuple):
    """An estimate in units of the rewards' scale.

    Attributes:
        influence: What each unit adds to its error.
        variance: Of the errors that the influences cannot show.
        below: How far the truth may lie below it for reasons other than chance.
        above: Likewise.
        unsupported: The share of the policy's visits that have no rows.
        endless: Whether the policy can loop for ever, at γ = 1, and be paid or charged for it.
    """

    value: float
    influence: Float[np.ndarray, " U"]
    variance: float = 0.0
    below: float = 0.0
    above: float = 0.0
    unsupported: float = 0.0
    endless: bool = False

    @classmethod
    def of_returns(cls, returns: Float[np.ndarray, " U"], later: Float[np.ndarray, " U"], endless: bool) -> Valuation:
        """The mean of the episodes' returns. `later` is each one's influence on the values that follow cuts."""
        influence = (returns - returns.mean()) / len(returns) + later
        rare = float(np.ptp(returns)) / len(returns)
        return cls(float(returns.mean()), influence, below=rare, above=rare, endless=endless)


def objection(log: Dataset, units: Units) -> str | None:
    """Why this log can value no policy."""
    if units.scarce:
        return f"the log has only {units.scarce} episode(s), and an interval needs {LEAST_EPISODES}."
    if len(log) < LEAST_ROWS:
        return f"the log has only {len(log)} row(s), and an interval needs {LEAST_ROWS}."
    if not log.reward.any():
        return "every logged reward is 0, so the log shows nothing of what can be earned."
    return None


def refusal(units: Units, reason: str, delta: float) -> Estimate:
    return Estimate(delta=delta, reason=reason, start=_start(units))


def _start(units: Units) -> str:
    return "logged states" if units.step is None else "episode starts"


def summarise(found: Valuation, behaviour: Valuation, units: Units, scale: float, delta: float) -> Estimate:
    """Intervals for a policy's valuation, the behaviour's, and their difference."""
    if behaviour.endless:
        return refusal(units, ENDLESS, delta)
    gain = Valuation(
        found.value - behaviour.value,
        found.influence - behaviour.influence,
        found.variance + behaviour.variance,
        found.below + behaviour.above,
        found.above + behaviour.below,
    )
    rounding = _ROUNDING * max(abs(found.value), abs(behaviour.value))
    numbers = [_interval(part, delta, rounding, scale) for part in (found, behaviour, gain)]
    reason = _flaw(found)
    if reason:
        numbers[0] = numbers[2] = (math.nan,) * 3
    return Estimate(*numbers[0], *numbers[1], *numbers[2], found.unsupported, delta, reason, _start(units))


def _flaw(found: Valuation) -> str | None:
    if found.unsupported > MOST_UNSUPPORTED:
        return f"the log has no rows for {found.unsupported:.0%} of what the policy would do."
    if found.endless:
        return "the policy can loop for ever, so at gamma 1 it has no finite value."
    return None


def _interval(found: Valuation, delta: float, rounding: float, scale: float) -> tuple[float, float, float]:
    from scipy.special import stdtrit

    units = len(found.influence)
    variance = units**2 * found.influence.var(ddof=1) / units + found.variance
    radius = -stdtrit(units - 1, delta / 2) * math.sqrt(variance) + rounding
    lower = found.value - radius - found.below
    upper = found.value + radius + found.above
    return float(scale * found.value), float(scale * lower), float(scale * upper)


def at_level(found: Estimate, delta: float) -> Estimate:
    """Stretches each interval as a normal law would."""
    law = statistics.NormalDist()
    stretch = law.inv_cdf(delta / 2) / law.inv_cdf(found.delta / 2)
    numbers = vars(found)
    ends = {
        prefix + end: numbers[centre] + stretch * (numbers[prefix + end] - numbers[centre])
        for centre, prefix in (("value", ""), ("behaviour", "behaviour_"), ("gain", "gain_"))
        for end in ("lower", "upper")
    }
    return dataclasses.replace(found, delta=delta, **ends)
