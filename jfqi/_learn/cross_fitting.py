"""The value of a policy that was learned from the same log."""

import numpy as np

from jfqi._learn.chain import Chain
from jfqi._learn.counted import Actions, ByState, Counted
from jfqi._learn.doubts import Doubts
from jfqi._learn.evidence import Course, Evidence, Valuation
from jfqi._learn.rule import Plan, fallback, plan_for, shrunk_plan

_FOLDS = 5
_TIES = 0.6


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
    missing = 0.0
    unsupported = 0.0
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
        missing += course.missing.sum() / _FOLDS
        unsupported += course.unsupported / _FOLDS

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
        influence=influence,
        variance=ties + doubts.of_few_rows(course.flow),
        below=rare + max(progress, 0) - discount + blind,
        above=rare + max(-progress, 0) + discount,
        unsupported=unsupported,
        endless=course.endless,
    )


def _claim(model: Counted, plan: Plan, textbook: bool) -> ByState:
    """The textbook's own values are too far off to be corrected: they believe luck, and put dead ends at a floor."""
    if not model.varies.any():
        return Chain(model, model.cells.playing(plan.action).astype(np.float64)).values(model.reward)
    return shrunk_plan(model, plan.action).values if textbook else plan.values


def _course(evidence: Evidence, train: Counted, action: Actions) -> Course:
    played = evidence.cells.playing(np.where(action >= 0, action, fallback(train, action)))
    return evidence.course(played.astype(np.float64))
