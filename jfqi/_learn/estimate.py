"""The value of a policy, and its gain over the logged behaviour, estimated from a log."""

from typing import Protocol, runtime_checkable

import numpy as np

from jfqi._base import checks
from jfqi._learn.counted import ByPair
from jfqi._learn.evidence import Evidence
from jfqi._learn.out_of_bag import estimate_given
from jfqi._learn.verdict import Estimate, objection, refusal
from jfqi._model.data import Dataset, require_log
from jfqi._model.labels import Labels
from jfqi._model.policy import Policy, PolicyLike, as_policy


@runtime_checkable
class _Learned(Protocol):
    """A policy from `learn`, which knows its own log."""

    def own_estimate(self, log: Dataset, gamma: float, delta: float) -> Estimate | None: ...


@runtime_checkable
class _Total(Protocol):
    """A policy that has an action for every label."""

    def table_for(self, labels: Labels, num_states: int) -> Policy: ...


def estimate(log: Dataset, gamma: float, policy: PolicyLike, *, delta: float = 0.05) -> Estimate:
    """Estimates a policy's value, and its gain over the logged behaviour, from a log.

    The policy must not have been chosen with this log's rewards, or its value is inflated. A policy from `learn`
    recognises the very log that it came from, and then gives its own `estimate`, which allows for that.

    Args:
        log: Episodes, whole or cut, or rows in no order. Its propensities are used if it has any.
        gamma: The discount.
        policy: A learned policy, a `Fit`, or a function from states to actions or probabilities. For labels, also
            actions `[S]`, probabilities `[S, A]` or a dict; where it says nothing, or plays an action with no rows,
            the logged behaviour stands in, the visit counts as unsupported, and the interval widens.
        delta: The chance that an interval is meant to miss.

    >>> log = Dataset([0] * 100, [0, 1] * 50, [0, 1, 0, 0] * 25, [0] * 100, done=[1] * 100)
    >>> found = estimate(log, 1.0, [1])
    >>> found.value, found.behaviour, found.verdict
    (0.5, 0.25, 'better')
    """
    delta = checks.as_delta(delta)
    require_log(log)
    checks.require_concrete("Estimating runs on the host", log, gamma)
    gamma = float(checks.as_gamma(gamma))
    rule = as_policy(policy)
    if isinstance(rule, _Learned) and (own := rule.own_estimate(log, gamma, delta)):
        return own
    if log.has_features:
        return estimate_given(log, gamma, rule, delta)
    evidence = Evidence.of(log, gamma)
    if isinstance(rule, _Total):
        rule = rule.table_for(log.labels, evidence.cells.shape[0])
    if reason := objection(log, evidence.units):
        return refusal(evidence.units, reason, delta)
    return evidence.summary(evidence.valuation(_shares(evidence, rule)), delta)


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
