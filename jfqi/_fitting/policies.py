"""The policy that fitted Q evaluation follows, in the forms that users give it."""

from typing import Any

import numpy as np

from jfqi._base import checks
from jfqi._base.precision import Array, as_array, namespace


def choices(policy: Any, states: Array) -> Array:
    """What a function, a `Fit` or a table chooses in `states`: actions `[m]` or probabilities `[m, A]`."""
    policy = getattr(policy, "act", policy)
    if callable(policy):
        chosen = checks.as_numbers("What the policy returns", policy(states))
    elif as_array(states).ndim == 1:
        table, states = checks.as_numbers("policy", policy), checks.as_ids("states", states)
        if table.ndim == 0:
            raise ValueError(f"policy is {table}, but must be actions [S], probabilities [S, A] or a function.")
        checks.require(
            (states >= 0) & (states < len(table)),
            lambda at: f"policy covers {len(table)} states, and says nothing of state {states[at]}.",
        )
        chosen = namespace(table, states).asarray(table)[states]
    else:
        raise ValueError("The states are feature vectors, so policy must be a function of states, such as fit.act.")
    if chosen.ndim not in (1, 2) or len(chosen) != len(states):
        raise ValueError(
            f"For {len(states)} states the policy gives shape {chosen.shape}; "
            "it must give actions [m] or probabilities [m, A]."
        )
    return chosen


def probabilities(chosen: Array, num_actions: int) -> Array:
    """Checked `choices` as `[m, num_actions]`; NaN on bad traced input."""
    xp = namespace(chosen)
    if chosen.ndim == 1:
        chosen = checks.as_ids("policy", chosen)
        known = (chosen >= 0) & (chosen < num_actions)
        valid = checks.require(known, lambda at: _never_logged(chosen[at]))
        return xp.where(valid, chosen[:, None] == np.arange(num_actions)[None], np.nan)
    chosen = chosen.astype(np.float64)
    valid, total = checks.require_weights("policy", chosen), chosen.sum(1, keepdims=True)
    valid &= checks.require(
        abs(total - 1) <= checks.SUM_TOLERANCE,
        lambda at, _: f"policy: the probabilities in row {at} sum to {total[at, 0]:.8g}, not 1.",
    )
    valid &= checks.require(chosen[:, num_actions:] == 0, lambda _, extra: _never_logged(num_actions + extra))
    chosen = xp.pad(chosen[:, :num_actions], ((0, 0), (0, max(num_actions - chosen.shape[1], 0))))
    return xp.where(valid, chosen / total, np.nan)


def require_logged(shares: Array, tried: Array) -> None:
    checks.require((shares == 0) | tried, lambda _, action: _never_logged(action))


def _never_logged(action: int) -> str:
    return f"policy plays action {action}, which the log does not hold, so the log cannot tell its value."


def expected_values(q: Array, shares: Array) -> Array:
    """Σ_a π(a | s) q(s, a), `[m]`, whatever q holds for the actions that are not played."""
    return (namespace(q, shares).where(shares == 0, 0, q) * shares).sum(-1)
