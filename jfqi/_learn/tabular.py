"""A policy for a log whose states are labels, and an estimate of its value by cross-fitting."""

import dataclasses

import numpy as np

from jfqi._base import Float, InputError, Int, checks
from jfqi._fqi.status import Status
from jfqi._learn.chain import Chain
from jfqi._learn.counted import ByPair
from jfqi._learn.cross_fitting import cross_fitted
from jfqi._learn.evidence import Evidence
from jfqi._learn.rule import Plan, fallback, plan_for, textbook_plan
from jfqi._learn.verdict import ENDLESS, Estimate, objection, refusal
from jfqi._model.data import Dataset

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
    """Learns from all the rows. `seed` deals the episodes into the folds of the estimate, and never changes an action.

    Args:
        textbook: Whether to take the plain table's policy and values, which believe every row.
    """
    seed = checks.as_count("seed", seed, least=0)
    evidence = Evidence.of(log, gamma)
    cells = evidence.cells
    model = evidence.model
    plan = textbook_plan(model, log.labels) if textbook else plan_for(model)
    reason = ENDLESS if plan.status == Status.DIVERGED else objection(log, evidence.units)
    if reason:
        found = refusal(evidence.units, reason, _DELTA)
    else:
        found = evidence.summary(cross_fitted(evidence, plan, seed, textbook), _DELTA)
    q = plan.q
    if model.varies.any() and not (textbook or found.reason):
        q = _deflated(evidence, plan, found.value / cells.scale)
    if np.abs(q[np.isfinite(q)]).max(initial=0) / np.finfo(np.float64).max * cells.scale > 1:
        raise InputError("The values overflow float64; scale the rewards down, or lower gamma.")
    table = cells.table(q * cells.scale, np.nan)
    value = np.where(plan.action >= 0, table[np.arange(len(table)), plan.action], np.nan)
    visits = cells.table(model.rows.astype(np.int64), 0)
    action = plan.action.astype(np.int32)
    return LearnedTable(action, table, value, visits, fallback(model, action), plan.status, found)


def _deflated(evidence: Evidence, plan: Plan, estimated: float) -> ByPair:
    """Takes back as much of each state's lead over the behaviour as the held-out episodes did not bear out."""
    model = evidence.model
    cells = evidence.cells
    claimed = cells.by_state(plan.q * cells.playing(plan.action))
    lead = np.maximum(claimed - Chain(model, model.behaviour).values(model.reward), 0)
    excess = evidence.start @ claimed - estimated
    if excess <= 0 or evidence.start @ lead <= 0:
        return plan.q
    return plan.q - min(excess / (evidence.start @ lead), 1) * lead[cells.state]
