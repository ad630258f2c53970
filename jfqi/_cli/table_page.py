"""The page of `jfqi fit --report` for labels: the rows behind the policy, and where it departs from the log."""

from typing import Any

import numpy as np

from jfqi._cli.panels import AS_TEXT, PALE, action_shares, bars, frame, short
from jfqi._cli.policy import Columns
from jfqi._learn.lookup import LookupPolicy
from jfqi.plots import _MEASURED, _QUIET, _axes

_MOST_STATES = 15


def by_state(policy: LookupPolicy) -> Columns:
    """The numbers behind the page, for each state that was acted in."""
    states = np.flatnonzero(policy.is_seen)
    visits = policy.visits[states]
    actions = policy.labels.actions
    return {
        "state": [policy.labels.states[state] for state in states],
        "action": [actions[action] for action in policy.action[states]],
        "value": (policy.value[states] + 0.0).tolist(),
        "support": _support(policy)[states].tolist(),
        "rows": visits.sum(1).tolist(),
        "usual action": [actions[action] for action in _usual(policy)[states]],
        "usual action's rows": visits.max(1).tolist(),
    }


def page(policy: LookupPolicy, source: str) -> Any:
    figure, left, right, bottom = frame(policy.estimate, source, min(len(_departing(policy)), _MOST_STATES))
    _rows_behind(policy, left)
    chosen = np.bincount(policy.action, policy.visits.sum(1), policy.visits.shape[1])
    action_shares(right, policy.labels.actions, policy.visits.sum(0), chosen)
    _departures(policy, bottom)
    return figure


def _rows_behind(policy: LookupPolicy, ax: Any) -> None:
    """Thin support matters most in states that come up often, so both are shown."""
    _axes(ax, "Rows behind each chosen action", "rows in which the log took the policy's action", "")
    rows = policy.visits.sum(1)
    support = _support(policy)[rows > 0]
    edges = np.array([0, 1, 3, 10, 30, 100, 300, 1000, 10_000])
    names = ["0", "1–2", "3–9", "10–29", "30–99", "100–\n299", "300–\n999", "1,000–\n9,999", "10,000+"]
    group = np.searchsorted(edges, support, side="right") - 1
    used = slice(min(group.min(), 1), max(group.max() + 1, 5))
    of_states = np.bincount(group, minlength=len(edges))[used]
    of_rows = np.bincount(group, rows[rows > 0], len(edges))[used]
    counts = {f"of the {len(support):,} state(s)": of_states, "of the logged rows, by their state": of_rows}
    bars(ax, names[used], counts, PALE)


def _departures(policy: LookupPolicy, panel: Any) -> None:
    rows = policy.visits.sum(1)
    departs = _departing(policy)
    title = (
        f"The policy departs from the log's usual action in {len(departs):,} of {np.count_nonzero(rows):,} state(s), "
        f"with {rows[departs].sum() / rows.sum():.0%} of the rows"
    )
    panel.suptitle(title)
    if not len(departs):
        return
    shown = departs[:_MOST_STATES]
    across = "share of the state's rows" + f", in the {len(shown)} states with the most" * (len(shown) < len(departs))
    ax = _axes(panel.subplots(), "", across, "")
    support = _support(policy)
    most = policy.visits.max(1)
    left = np.zeros(len(shown))
    for part, color, label in (
        (support, _MEASURED, "the policy's action"),
        (most, _QUIET, "the usual action"),
        (rows - support - most, "#d0d0d0", "other actions"),
    ):
        width = part[shown] / rows[shown]
        ax.barh(np.arange(len(shown)), width, 0.7, left, color=color, label=label)
        left += width
    states = policy.labels.states
    actions = policy.labels.actions
    usual = _usual(policy)
    names = [f"{short(states[s])}:  {short(actions[usual[s]])} → {short(actions[policy.action[s]])}" for s in shown]
    ax.set_yticks(range(len(shown)), names, fontsize="small", **AS_TEXT)
    for place, state in enumerate(shown):
        ax.text(1, place, f" {support[state]:,} of {rows[state]:,} rows", va="center", fontsize="small")
    ax.text(0, 1.01, "state:  usual → policy  ", transform=ax.transAxes, ha="right", va="bottom", fontsize="small")
    ax.set(xlim=(0, 1), ylim=(len(shown) - 0.4, -0.6))
    ax.xaxis.set_major_formatter("{x:.0%}")
    ax.legend(fontsize="small", frameon=False, ncols=3, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0)


def _departing(policy: LookupPolicy) -> np.ndarray:
    """The states in which the policy's action is not the usual one, from the one with the most rows down."""
    states = np.flatnonzero(_usual(policy) != policy.action)
    return states[np.argsort(-policy.visits[states].sum(1), kind="stable")]


def _support(policy: LookupPolicy) -> np.ndarray:
    return policy.visits[np.arange(policy.num_states), policy.action]


def _usual(policy: LookupPolicy) -> np.ndarray:
    """The action that was logged most. A tie with the policy's is no departure."""
    return np.where(_support(policy) == policy.visits.max(1), policy.action, policy.visits.argmax(1))
