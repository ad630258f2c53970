"""The page of `jfqi fit --report`: what the policy is worth, the rows behind it, and where it departs from the log."""

import math
import textwrap
from typing import Any

import numpy as np

from jfqi._base.checks import optional_import
from jfqi._cli.output import printable
from jfqi._cli.policy import Columns
from jfqi._cli.verdict import ASSUMPTIONS, HEADLINES, confidence, interval
from jfqi._learn.estimate import Estimate
from jfqi._learn.lookup import LookupPolicy
from jfqi.plots import _MEASURED, _PROMISED, _QUIET, _axes

_PALE = "#8fbbe0"
_PAPER = {"color": "white", "pad": 1}
_MOST_STATES = 15
_MOST_ACTIONS = 25
_LONGEST_LABEL = 18
# A label is the user's text, whatever dollar signs it holds.
_AS_TEXT = {"parse_math": False, "usetex": False}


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
    lines = min(len(_departing(policy)), _MOST_STATES)
    inches = (1.3 if policy.estimate.reason else 2, 3.3, 1.2 + 0.21 * lines if lines else 0.6)
    figure = optional_import("matplotlib.figure", "plot").Figure(figsize=(11, sum(inches) + 0.5), layout="constrained")
    top, middle, bottom = figure.subfigures(3, 1, height_ratios=inches)
    if policy.estimate.reason:
        _no_estimate(policy.estimate, top.subplots())
    else:
        _values(policy.estimate, *top.subplots(1, 2, width_ratios=(3, 2)))
    left, right = middle.subplots(1, 2)
    _rows_behind(policy, left)
    _action_shares(policy, right)
    _departures(policy, bottom)
    title = f"{_short(source, 30)}: the policy is {HEADLINES[policy.estimate.verdict]}"
    figure.suptitle(title, fontweight="bold", **_AS_TEXT)
    figure.supxlabel(f"{ASSUMPTIONS.capitalize()}.", fontsize="small", color=_QUIET)
    return figure


def _values(found: Estimate, ax: Any, gain_ax: Any) -> None:
    _axes(ax, "Estimated value", confidence(found), "")
    _interval(ax, 0, _QUIET, found.behaviour, found.behaviour_lower, found.behaviour_upper)
    _interval(ax, 1, _MEASURED, found.value, found.lower, found.upper)
    ax.set_yticks([0, 1], ["logged", "policy"])
    _axes(gain_ax, "Gain over the logged behaviour", f"{found.unsupported:.1%} of the policy's visits have no rows", "")
    gain_ax.axvline(0, color=_PROMISED, ymax=0.8)
    gain_ax.text(0, 1.35, "no gain", color=_PROMISED, ha="center", fontsize="small")
    _interval(gain_ax, 0.3, _MEASURED, found.gain, found.gain_lower, found.gain_upper)
    gain_ax.set_yticks([])
    for side in (ax, gain_ax):
        side.set_ylim(-0.5, 1.7)
        side.margins(x=0.35)
        side.locator_params(axis="x", nbins=5)


def _interval(ax: Any, height: float, color: str, value: float, lower: float, upper: float) -> None:
    ax.plot([lower, upper], [height, height], "|-", color=color, linewidth=2, markersize=10)
    ax.plot(value, height, "o", color=color)
    ax.annotate(
        interval(value, lower, upper), (value, height), (0, 9), textcoords="offset points", ha="center", bbox=_PAPER
    )


def _no_estimate(found: Estimate, ax: Any) -> None:
    _axes(ax, "Estimated value", "", "").set_axis_off()
    lines = textwrap.wrap(f"There is no estimate: {found.reason}", 110)
    if not math.isnan(found.behaviour):
        lines.append(f"Logged behaviour: {interval(found.behaviour, found.behaviour_lower, found.behaviour_upper)}")
    ax.text(0, 0.8, "\n".join(lines), va="top", **_AS_TEXT)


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
    _paired_bars(ax, names[used], counts, _PALE)


def _action_shares(policy: LookupPolicy, ax: Any) -> None:
    _axes(ax, "How often each action is taken, in the log's states", "", "")
    logged = policy.visits.sum(0)
    chosen = np.bincount(policy.action, policy.visits.sum(1), len(logged))
    shown = np.sort(np.argsort(-(logged + chosen), kind="stable")[:_MOST_ACTIONS])
    names = [_short(policy.labels.actions[action]) for action in shown]
    heights = {"logged": logged[shown], "policy": chosen[shown]}
    if len(shown) < len(logged):
        names.append("others")
        heights = {name: np.append(part, logged.sum() - part.sum()) for name, part in heights.items()}
    _paired_bars(ax, names, heights, _QUIET)
    if max(map(len, names)) * len(names) > 55:
        for name in ax.get_xticklabels():
            name.set(rotation=25 if len(names) <= 8 else 65, ha="right", rotation_mode="anchor")


def _paired_bars(ax: Any, names: list[str], counts: dict[str, np.ndarray], first_color: str) -> None:
    places = np.arange(len(names))
    for shift, color, (label, heights) in zip((-0.2, 0.2), (first_color, _MEASURED), counts.items(), strict=True):
        ax.bar(places + shift, heights / heights.sum(), 0.4, color=color, label=label)
    ax.set_xticks(places, names, fontsize="small", **_AS_TEXT)
    ax.yaxis.set_major_formatter("{x:.0%}")
    ax.margins(y=0.22)
    ax.set_yticks([tick for tick in ax.get_yticks() if tick <= min(ax.get_ylim()[1], 1.001)])
    ax.legend(fontsize="small", frameon=False, ncols=2, loc="upper left")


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
    names = [f"{_short(states[s])}:  {_short(actions[usual[s]])} → {_short(actions[policy.action[s]])}" for s in shown]
    ax.set_yticks(range(len(shown)), names, fontsize="small", **_AS_TEXT)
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


def _short(label: object, longest: int = _LONGEST_LABEL) -> str:
    """One line that the font can draw. A long label keeps both its ends, since either may tell it from others."""
    fonts = optional_import("matplotlib.font_manager", "plot")
    drawable = fonts.get_font(fonts.findfont(fonts.FontProperties())).get_charmap()
    text = "".join(c if ord(c) in drawable else ascii(c)[1:-1] for c in printable(label))
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"
