"""The value of a policy that was learned from the same log."""

import numpy as np

from jfqi._base import Float
from jfqi._learn.chain import Chain
from jfqi._learn.counted import Actions, ByState, Counted
from jfqi._learn.doubts import Doubts
from jfqi._learn.evidence import Course, Evidence
from jfqi._learn.rule import Plan, fallback, plan_for, shrunk_values
from jfqi._learn.verdict import Valuation

_FOLDS = 5
_TIES = 0.6
_PLAIN_ERRORS = 3
_LEAST_STRETCH = 0.25


def cross_fitted(evidence: Evidence, delivered: Plan, seed: int, textbook: bool) -> Valuation:
    """The value that is claimed for the policy, less what such claims prove to be too high on held-out episodes.

    For each fold, a policy is learned without it, and the fold's rows give the doubly robust correction to its claim.
    """
    model = evidence.model
    fold = evidence.units.folds(_FOLDS, seed)
    influence = np.zeros(evidence.units.count)
    errors = np.zeros(evidence.units.count)
    leaks = np.zeros(evidence.units.count)
    expected_leak = 0.0
    claims = []
    flows = []
    missing = 0.0
    unsupported = 0.0
    for index in range(_FOLDS):
        held_out = fold == index
        train = Counted.of(evidence.cells, model.gamma, ~held_out)
        plan = plan_for(train, textbook)
        values = _claim(train, plan, textbook)
        course = _course(evidence, train, plan.action)
        errors += evidence.from_rows(course.flow, values[evidence.cells.state], values, held_out)
        influence += evidence.from_starts(values, held_out)
        leaks += evidence.leaks(course.flow, held_out)
        expected_leak += evidence.expected_leak(course.flow) / _FOLDS
        claims.append(evidence.start @ values)
        flows.append(course.flow)
        missing += course.missing.sum() / _FOLDS
        unsupported += course.unsupported / _FOLDS

    stretch = _stretch(leaks, expected_leak)
    correction = errors.sum() / stretch
    # Flows that are wrong in their total are also wrong in their detail, and nothing corrects that.
    astray = abs(correction) * min(max(stretch, 1 / stretch) - 1, 1)
    values = _claim(model, delivered, textbook)
    claim = float(evidence.start @ values)
    course = _course(evidence, model, delivered.action)
    doubts = Doubts(model, values)
    # Each fold's rows also shape the other folds' policies, which ties their errors together as far as these differ.
    ties = _TIES * float(doubts.targets.error @ np.var(flows, 0, ddof=1))
    rare = doubts.of_rare_outcomes(course.flow)
    # A fold's policy lacks rows where it plays its one action for all unseen states, which may be the worst there.
    blind = missing * doubts.reach
    # No held-out row vouches for what the last fold of rows added to the claim, so the interval reaches to where
    # that is worth nothing. Unless the log has no noise, the estimate counts half of it.
    progress = claim - float(np.mean(claims))
    discount = max(progress, 0) / 2 * model.varies.any()
    return Valuation(
        value=claim + correction - discount,
        influence=influence + errors / stretch,
        variance=ties + doubts.of_few_rows(course.flow),
        below=rare + astray + max(progress, 0) - discount + blind,
        above=rare + astray + max(-progress, 0) + discount,
        unsupported=unsupported,
        endless=course.endless,
    )


def _stretch(leaks: Float[np.ndarray, " U"], expected: float) -> float:
    """How many times too large the flows are, as far as that is beyond chance.

    A policy favours the pairs whose rows happened not to end, or to end, so its episodes in the counted model have the
    wrong length. The held-out rows then lose more of its flow than there is, or less.
    """
    total = leaks.sum()
    if not (total > 0 and expected > 0):
        return 1.0
    excess = np.log(total) - np.log(expected)
    chance = _PLAIN_ERRORS**2 * len(leaks) * (leaks / total).var()
    if excess**2 <= chance:
        return 1.0
    return max(float(np.exp(excess - chance / excess)), _LEAST_STRETCH)


def _claim(model: Counted, plan: Plan, textbook: bool) -> ByState:
    """The textbook's own values are too far off to be corrected: they believe luck, and put dead ends at a floor."""
    if not model.varies.any():
        return Chain(model, model.cells.playing(plan.action).astype(np.float64)).values(model.reward)
    return shrunk_values(model, plan.action) if textbook else plan.values


def _course(evidence: Evidence, train: Counted, action: Actions) -> Course:
    played = evidence.cells.playing(np.where(action >= 0, action, fallback(train, action)))
    return evidence.course(played.astype(np.float64))
