"""The value of a policy that was learned from the same log."""

import numpy as np

from jfqi._learn.counted import Actions, ByState, Counted
from jfqi._learn.evidence import Course, Evidence, Valuation
from jfqi._learn.noise import Targets
from jfqi._learn.rule import Plan, fallback, plan_for, shrunk_plan

_FOLDS = 5


def cross_fitted(evidence: Evidence, delivered: Plan, seed: int, textbook: bool) -> Valuation:
    """The value that is claimed for the policy, less what such claims prove to be too high on held-out episodes.

    For each fold, a policy is learned without it, and the fold's rows give the doubly robust correction to its claim.
    """
    model = evidence.model
    fold = evidence.units.folds(_FOLDS, seed)
    influence = np.zeros(evidence.units.count)
    correction = 0.0
    claims = []
    flows = []
    missing = []
    unsupported = []
    for index in range(_FOLDS):
        held_out = fold == index
        train = Counted.of(evidence.cells, model.gamma, ~held_out)
        plan = plan_for(train, textbook)
        values = _claim(train, plan, textbook)
        course = _course(evidence, train, plan.action)
        errors = evidence.from_rows(course.flow, values[evidence.cells.state], values, held_out)
        correction += errors.sum()
        influence += errors + evidence.from_starts(values, held_out)
        claims.append(evidence.start @ values)
        flows.append(course.flow)
        missing.append(course.missing)
        unsupported.append(course.unsupported)

    values = _claim(model, delivered, textbook)
    claim = float(evidence.start @ values)
    # Each fold's rows also shape the other folds' policies, which ties their errors together as far as these differ.
    variance = float(Targets.of(model, values).error @ np.var(flows, 0, ddof=1))
    doubt, allowance = evidence.ignorance(np.mean(missing, 0), values)
    # No held-out row vouches for what the last fold of rows added to the claim, so the interval holds it both ways.
    progress = claim - float(np.mean(claims))
    return Valuation(
        value=claim + correction,
        influence=influence,
        variance=variance + doubt,
        below=allowance + max(progress, 0),
        above=allowance + max(-progress, 0),
        unsupported=float(np.mean(unsupported)),
        endless=_course(evidence, model, delivered.action).endless,
    )


def _claim(model: Counted, plan: Plan, textbook: bool) -> ByState:
    """The textbook's own values are too far off to be corrected."""
    return shrunk_plan(model, plan.action).values if textbook and model.varies.any() else plan.values


def _course(evidence: Evidence, train: Counted, action: Actions) -> Course:
    played = evidence.cells.playing(np.where(action >= 0, action, fallback(train, action)))
    return evidence.course(played.astype(np.float64))
