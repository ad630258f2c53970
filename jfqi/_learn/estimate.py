"""The value of a policy, and its gain over the logged behaviour, estimated from a log."""

import dataclasses
import math
from typing import Protocol, runtime_checkable

import numpy as np

from jfqi._base import checks
from jfqi._learn.counted import ByPair
from jfqi._learn.evidence import Evidence, Valuation
from jfqi._learn.units import LEAST_EPISODES
from jfqi._model.data import Dataset
from jfqi._model.labels import Labels
from jfqi._model.policy import Policy, PolicyLike, as_policy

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


@runtime_checkable
class _Learned(Protocol):
    """A policy from `learn`, which knows its own log, and has an action for every state."""

    def own_estimate(self, log: Dataset, gamma: float, delta: float) -> Estimate | None: ...

    def table_for(self, labels: Labels, num_states: int) -> Policy: ...


def estimate(log: Dataset, gamma: float, policy: PolicyLike, *, delta: float = 0.05) -> Estimate:
    """Estimates a policy's value, and its gain over the logged behaviour, from a log whose states are labels.

    The policy must not have been chosen with this log's rewards, or its value is inflated. A policy from `learn`
    recognises the very log that it came from, and then gives its own `estimate`, which allows for that.

    Args:
        log: Episodes, whole or cut, or rows in no order. Its propensities are used if it has any.
        gamma: The discount.
        policy: Actions `[S]`, probabilities `[S, A]`, a dict from states to actions, a function of state ids, a `Fit`
            or a learned policy. Where it says nothing, or plays an action with no rows, the logged behaviour
            stands in, the visit counts as unsupported, and the interval widens.
        delta: The chance that an interval is meant to miss.

    >>> log = Dataset([0] * 100, [0, 1] * 50, [0, 1, 0, 0] * 25, [0] * 100, done=[1] * 100)
    >>> found = estimate(log, 1.0, [1])
    >>> found.value, found.behaviour, found.verdict
    (0.5, 0.25, 'better')
    """
    delta = checks.as_delta(delta)
    evidence = Evidence.of(log, gamma)
    rule = as_policy(policy)
    if isinstance(rule, _Learned):
        if own := rule.own_estimate(log, gamma, delta):
            return own
        rule = rule.table_for(log.labels, evidence.cells.shape[0])
    if reason := objection(evidence):
        return refusal(evidence, reason, delta)
    return summarise(evidence, evidence.valuation(_shares(evidence, rule)), delta)


def _shares(evidence: Evidence, policy: Policy) -> ByPair:
    """The policy's chance of each tried pair. It may lack some of the log's states, and know other actions."""
    cells = evidence.cells
    labels = evidence.log.labels
    own = policy.labels or labels
    states = np.flatnonzero(evidence.model.state_rows).astype(np.int32)
    ids = labels.states_in(own, states, "The policy", np.False_)
    listed = (ids >= 0) & (ids < (policy.num_states or np.inf))
    checks.require(listed.any(), lambda: "The policy knows none of the log's states. Check that their labels agree.")
    chosen = np.asarray(policy.choose(ids[listed]))
    checks.require(
        chosen.ndim in (1, 2) and len(chosen) == listed.sum(),
        lambda: f"For {listed.sum()} states the policy gives shape {chosen.shape}, not [m] or probabilities [m, A].",
    )
    if chosen.ndim == 1:
        chosen = np.asarray(checks.as_ids("policy", chosen))
        width = max(len(own.actions), int(chosen.max()) + 1, cells.shape[1])
    else:
        width = chosen.shape[1]
        checks.require_weights("policy", chosen)
        total = chosen.sum(1)
        checks.require(
            (abs(total - 1) <= checks.SUM_TOLERANCE) | (total == 0),
            lambda row: f"policy: the probabilities in row {row} sum to {total[row]:.8g}, not 1.",
        )
    action = labels.actions.ids_in(own.actions, cells.shape[1])
    checks.require((action >= 0).any(), lambda: "The policy knows none of the log's actions. Check their labels.")
    place = np.full(cells.shape[0], -1)
    place[states[listed]] = np.arange(len(chosen))
    row = place[cells.state]
    column = action[cells.action]
    is_listed = (row >= 0) & (column >= 0) & (column < width)
    if chosen.ndim == 1:
        return (is_listed & (chosen[row] == column)).astype(np.float64)
    return is_listed * chosen[row, column * is_listed] / np.where(total > 0, total, 1)[row]


def objection(evidence: Evidence) -> str | None:
    """Why this log can value no policy."""
    if evidence.units.scarce:
        return f"the log has only {evidence.units.scarce} episode(s), and an interval needs {LEAST_EPISODES}."
    if len(evidence.log) < LEAST_ROWS:
        return f"the log has only {len(evidence.log)} row(s), and an interval needs {LEAST_ROWS}."
    if not evidence.cells.reward.any():
        return "every logged reward is 0, so the log shows nothing of what can be earned."
    return None


def refusal(evidence: Evidence, reason: str, delta: float) -> Estimate:
    return Estimate(delta=delta, reason=reason, start=_start(evidence))


def _start(evidence: Evidence) -> str:
    return "logged states" if evidence.units.step is None else "episode starts"


def summarise(evidence: Evidence, found: Valuation, delta: float) -> Estimate:
    """Intervals for a policy's valuation, the behaviour's, and their difference."""
    behaviour = evidence.behaviour
    if behaviour.endless:
        return refusal(evidence, ENDLESS, delta)
    gain = Valuation(
        found.value - behaviour.value,
        found.influence - behaviour.influence,
        found.variance + behaviour.variance,
        found.below + behaviour.above,
        found.above + behaviour.below,
    )
    rounding = _ROUNDING * max(abs(found.value), abs(behaviour.value))
    numbers = [_interval(part, delta, rounding, evidence.cells.scale) for part in (found, behaviour, gain)]
    reason = _flaw(found)
    if reason:
        numbers[0] = numbers[2] = (math.nan,) * 3
    return Estimate(*numbers[0], *numbers[1], *numbers[2], found.unsupported, delta, reason, _start(evidence))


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
