"""A policy for a log whose states are labels, and an estimate of its value by cross-fitting."""

import dataclasses

import numpy as np

from jfqi._base import Float, InputError, Int, checks
from jfqi._fqi.status import Status
from jfqi._learn.counted import Actions, Counted
from jfqi._learn.estimate import Estimate, objection, refusal, summarise
from jfqi._learn.evidence import Evidence, Valuation
from jfqi._learn.posterior import noise_of
from jfqi._learn.rule import Plan, careful_plan, shrunk_plan, textbook_plan
from jfqi._model.data import Dataset
from jfqi._model.labels import Labels

_FOLDS = 5
_DELTA = 0.05


@dataclasses.dataclass(frozen=True)
class LearnedTable:
    """A deterministic policy in a log's ids.

    Attributes:
        action: For each state; -1 if it was never acted in.
        q: The action values; NaN for a pair with no rows.
        value: That of each state's action; NaN if it has none.
        visits: The rows of each pair.
        fallback: The action for a state that was never seen.
        status: Diverged if the values are unbounded, as they can be at γ = 1.
        estimate: Of this policy's value.
    """

    action: Int[np.ndarray, " S"]
    q: Float[np.ndarray, "S A"]
    value: Float[np.ndarray, " S"]
    visits: Int[np.ndarray, "S A"]
    fallback: int
    status: Status
    estimate: Estimate


def learn_table(log: Dataset, gamma: float, seed: int = 0, *, textbook: bool = False) -> LearnedTable:
    """Learns from all the rows. `seed` deals the episodes into the folds of the estimate, and changes nothing else.

    Args:
        textbook: Whether to take the plain table's policy and values, which believe every row.
    """
    seed = checks.as_count("seed", seed, least=0)
    evidence = Evidence.of(log, gamma)
    cells = evidence.cells
    model = evidence.model
    plan = textbook_plan(model, log.labels) if textbook else careful_plan(model)
    q = cells.table(plan.q * cells.scale, np.nan)
    value = np.where(plan.action >= 0, q[np.arange(len(q)), plan.action], np.nan)
    reason = objection(evidence)
    if plan.status == Status.DIVERGED:
        reason = "at gamma 1 the values are unbounded. Mark the endings, or use gamma below 1."
    if reason:
        found = refusal(evidence, reason, _DELTA)
    else:
        found = summarise(evidence, _cross_fitted(evidence, plan, seed, textbook), _DELTA)
    visits = cells.table(model.rows.astype(np.int64), 0)
    return LearnedTable(
        plan.action.astype(np.int32), q, value, visits, _fallback(model, plan.action), plan.status, found
    )


def _fallback(model: Counted, action: Actions) -> int:
    """The commonest choice in the states that are seldom seen, which are the most like those never seen."""
    acts = action >= 0
    return int(np.bincount(action[acts], 1 / model.state_rows[acts]).argmax())


def _cross_fitted(evidence: Evidence, delivered: Plan, seed: int, textbook: bool) -> Valuation:
    """The value that is claimed for the policy, less what such claims prove to be too high on held-out episodes.

    For each fold, a policy is learned without it, and the fold's rows give the doubly robust correction to its claim.
    """
    cells = evidence.cells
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
        train = Counted.of(cells, model.gamma, ~held_out)
        plan = _claimed(train, _textbook_on_part(train)) if textbook else careful_plan(train)
        action = np.where(plan.action >= 0, plan.action, _fallback(train, plan.action))
        course = evidence.course(cells.playing(action).astype(np.float64))
        values = plan.values
        q = np.where(train.rows > 0, np.where(cells.playing(action), values[cells.state], plan.q), values[cells.state])
        errors = evidence.from_rows(course.flow, values[cells.state] + 0 * q, values, held_out)
        correction += errors.sum()
        influence += errors + evidence.from_starts(values, held_out)
        claims.append(evidence.start @ values)
        flows.append(course.flow)
        missing.append(course.missing)
        unsupported.append(course.unsupported)
    plan = _claimed(model, delivered) if textbook else delivered
    claim = float(evidence.start @ plan.values)
    noise = noise_of(model, plan.values)
    variance = float(noise @ (np.var(flows, 0, ddof=1) / model.number))
    doubt, allowance = evidence.ignorance(np.mean(missing, 0), plan.values)
    progress = claim - float(np.mean(claims))
    endless = evidence.course(cells.playing(plan.action).astype(np.float64)).endless
    below = allowance + max(progress, 0)
    above = allowance + max(-progress, 0)
    return Valuation(
        claim + correction, influence, variance + doubt, below, above, float(np.mean(unsupported)), endless
    )


def _textbook_on_part(model: Counted) -> Plan:
    """Leaving rows out can leave the textbook with no answer, at γ = 1."""
    try:
        plan = textbook_plan(model, Labels())
    except InputError:
        return shrunk_plan(model)
    return plan if plan.status == Status.CONVERGED else shrunk_plan(model)


def _claimed(model: Counted, plan: Plan) -> Plan:
    return shrunk_plan(model, plan.action) if model.varies.any() else plan
