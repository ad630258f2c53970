"""What the pages of `jfqi fit --report` share: the verdict, the estimate, and the shares of the actions."""

import math
import textwrap
from typing import Any

import numpy as np

from jfqi._base.checks import optional_import
from jfqi._cli.output import printable
from jfqi._cli.verdict import ASSUMPTIONS, HEADLINES, confidence, interval
from jfqi._learn.verdict import Estimate
from jfqi._model.labels import Names
from jfqi.plots import _MEASURED, _PROMISED, _QUIET, _axes

PALE = "#8fbbe0"
_PAPER = {"color": "white", "pad": 1}
_MOST_ACTIONS = 25
_LONGEST_LABEL = 18
# A label is the user's text, whatever dollar signs it holds.
AS_TEXT = {"parse_math": False, "usetex": False}


def frame(found: Estimate, source: str, lines: int) -> tuple[Any, Any, Any, Any]:
    """A figure with the estimate at its top, two axes below that, and last a panel for this many lines."""
    inches = (1.3 if found.reason else 2, 3.3, 1.2 + 0.21 * lines if lines else 0.6)
    figure = optional_import("matplotlib.figure", "plot").Figure(figsize=(11, sum(inches) + 0.5), layout="constrained")
    top, middle, bottom = figure.subfigures(3, 1, height_ratios=inches)
    if found.reason:
        _no_estimate(found, top.subplots())
    else:
        _values(found, *top.subplots(1, 2, width_ratios=(3, 2)))
    figure.suptitle(f"{short(source, 30)}: the policy is {HEADLINES[found.verdict]}", fontweight="bold", **AS_TEXT)
    figure.supxlabel(f"{ASSUMPTIONS.capitalize()}.", fontsize="small", color=_QUIET)
    left, right = middle.subplots(1, 2)
    return figure, left, right, bottom


def _values(found: Estimate, ax: Any, gain_ax: Any) -> None:
    _axes(ax, "Estimated value", confidence(found), "")
    _interval(ax, 0, _QUIET, found.behaviour, found.behaviour_lower, found.behaviour_upper)
    _interval(ax, 1, _MEASURED, found.value, found.lower, found.upper)
    ax.set_yticks([0, 1], ["logged", "policy"])
    _axes(gain_ax, "Gain over the logged behaviour", f"{found.unsupported:.1%} of the policy's visits lack rows", "")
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
    ax.text(0, 0.8, "\n".join(lines), va="top", **AS_TEXT)


def action_shares(ax: Any, actions: Names, logged: np.ndarray, chosen: np.ndarray) -> None:
    _axes(ax, "How often each action is taken, in the log's states", "", "")
    shown = np.sort(np.argsort(-(logged + chosen), kind="stable")[:_MOST_ACTIONS])
    names = [short(actions[action]) for action in shown]
    heights = {"logged": logged[shown], "policy": chosen[shown]}
    if len(shown) < len(logged):
        names.append("others")
        heights = {name: np.append(part, logged.sum() - part.sum()) for name, part in heights.items()}
    bars(ax, names, heights, _QUIET)
    if max(map(len, names)) * len(names) > 55:
        for name in ax.get_xticklabels():
            name.set(rotation=25 if len(names) <= 8 else 65, ha="right", rotation_mode="anchor")


def bars(ax: Any, names: list[str], counts: dict[str, np.ndarray], first_color: str) -> None:
    places = np.arange(len(names))
    for shift, color, (label, heights) in zip((-0.2, 0.2), (first_color, _MEASURED), counts.items(), strict=True):
        ax.bar(places + shift, heights / heights.sum(), 0.4, color=color, label=label)
    ax.set_xticks(places, names, fontsize="small", **AS_TEXT)
    ax.yaxis.set_major_formatter("{x:.0%}")
    ax.margins(y=0.22)
    ax.set_yticks([tick for tick in ax.get_yticks() if tick <= min(ax.get_ylim()[1], 1.001)])
    ax.legend(fontsize="small", frameon=False, ncols=2, loc="upper left")


def short(label: object, longest: int = _LONGEST_LABEL) -> str:
    """One line that the font can draw. A long label keeps both its ends, since either may tell it from others."""
    fonts = optional_import("matplotlib.font_manager", "plot")
    drawable = fonts.get_font(fonts.findfont(fonts.FontProperties())).get_charmap()
    text = "".join(c if ord(c) in drawable else ascii(c)[1:-1] for c in printable(label))
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"
