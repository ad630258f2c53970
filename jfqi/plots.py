"""Pictures of an analysis. Each function draws on the Matplotlib axes given, or on new ones, and returns them."""

from typing import Any

import numpy as np

from jfqi._base import ArrayLike, InputError
from jfqi._base.checks import as_numbers, optional_import, require_shape, require_type
from jfqi._replicate.complexity import NO_SIZE, NOT_FQI, SampleComplexity
from jfqi._replicate.replication import Replication
from jfqi._theory.coverage import Coverage
from jfqi._theory.ladder import RUNGS, round_up
from jfqi._theory.report import Analysis

__all__ = ["coverage", "error_by_iteration", "error_by_size", "ladder", "loss_matrix", "page", "sample_complexity"]

# What happened is blue, and what the textbook promises is orange, and the sharp guarantee is green.
_MEASURED = "#0b5fa5"
_PROMISED = "#d9650a"
_SHARP = "#1b7f3b"
_QUIET = "#707070"
# Below this share of a plot's largest number, a value is rounding, and a log scale would make too much of it.
_ROUNDING = 1e-13
_MOST_MARKERS = 40
_MOST_TICKS = 7


def error_by_iteration(analysis: Analysis, ax: Any = None) -> Any:
    """The distance to Q*, each iteration's error with its two parts, and the radius that bounds that error."""
    require_type("analysis", analysis, Analysis)
    ax = _axes(ax, "Error by iteration", "iteration j", "norm under ρ")
    errors = analysis.errors
    steps = np.arange(1, len(errors.total) + 1)
    scale = max(errors.distance.max(), errors.total.max())
    marked = np.unique(np.geomspace(1, len(steps), _MOST_MARKERS).round().astype(int) - 1)
    for values, label, style in (
        (errors.distance, f"distance to {_aim(analysis)}", {"color": _QUIET}),
        (errors.total, "step error", {"color": _MEASURED, "linewidth": 3, "markersize": 9}),
        (errors.estimation, "its estimation part", {"color": "#2a9d8f", "linestyle": "--"}),
        (errors.approximation, "its approximation part", {"color": "#8e6bb8", "linestyle": ":"}),
    ):
        shown = np.where(values > _ROUNDING * scale, values, 0)
        label += " (0)" * (not shown.any())
        ax.plot(steps, shown, label=label, marker=".", markevery=marked.tolist(), **style)
    if 0 < analysis.radius.best < np.inf:
        ax.axhline(analysis.radius.best, color=_PROMISED, label="bound on the step error")
    _log_scale_with_zero(ax)
    # Most of what happens, happens in the first few iterations.
    ax.set_xscale("log")
    ax.set_xlim(0.9, 1.1 * max(len(steps), 10))
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.xaxis.set_minor_formatter("")
    ax.legend(fontsize="small", frameon=False)
    return ax


def error_by_size(replication: Replication, ax: Any = None) -> Any:
    """The error over many logs against their size, with its fitted slope, below the slow and fast radii."""
    require_type("replication", replication, Replication)
    ax = _axes(ax, "Error and bounds by size of log", "rows n", "norm under ρ")
    order = np.argsort(replication.n)
    n = replication.n[order]
    radius = replication.radius
    for values, line, label in ((radius.slow, "--", "slow"), (radius.fast, "-", "fast")):
        if np.isfinite(values).all():
            ax.plot(n, values[order], line, color=_PROMISED, label=f"{label} radius")
    slope = "" if np.isnan(replication.slope) else f", slope {replication.slope:.2f}"
    if not np.isnan(replication.step_error).any():
        steps = replication.step_error[order]
        steps = np.where(steps > _ROUNDING * max(steps.max(), replication.rms.max()), steps, 0)
        low, median, high = np.quantile(steps, [0.05, 0.5, 0.95], axis=1)
        ax.plot(n, median, "o-", color=_MEASURED, markersize=4, label="largest step error, median")
        ax.fill_between(n, low, high, color=_MEASURED, alpha=0.2, linewidth=0, label="its 5% to 95%")
    ax.plot(n, replication.rms[order], ".:", color="black", label=f"RMS distance to {_aim(replication)}{slope}")
    ax.set_xscale("log")
    _log_scale_with_zero(ax)
    ax.legend(fontsize="small", frameon=False)
    return ax


def sample_complexity(found: SampleComplexity, ax: Any = None) -> Any:
    """The chance of too great a loss against n: as simulated, with its confidence band, and by the two bounds."""
    require_type("found", found, SampleComplexity)
    ax = _axes(ax, f"Chance of a loss above {found.loss:.3g}", "rows n", "probability")
    needs = np.array([found.observed, found.guaranteed, found.theory])
    right = 30 * needs[needs < np.inf].max(initial=1)
    if found.observed == np.inf:
        right = max(right, found.n[-1])
    label = _with_rows("simulated", found.observed, "no size was enough")
    ax.plot(found.n, found.failures, ".-", color=_MEASURED, label=label)
    confidence = f"its {100 * (1 - found.delta):.6g}% confidence band"
    ax.fill_between(found.n, *found.band, color=_MEASURED, alpha=0.2, linewidth=0, label=confidence)
    if right > found.n[-1]:
        ax.plot(found.n[-1], found.failures[-1], "s", color=_MEASURED, label="largest log that was drawn")
    textbook_lack = "only for FQI" if found.refusal == NOT_FQI else "no size is enough"
    sharp_lack = textbook_lack if found.refusal in (NOT_FQI, NO_SIZE) else "the class is too large"
    for label, curve, line, colour in (
        (_with_rows("sharp bound", found.guaranteed, sharp_lack), found.guaranteed_curve, "-", _SHARP),
        (_with_rows("textbook bound", found.theory, textbook_lack), found.theory_curve, "--", _PROMISED),
    ):
        known = curve < np.inf
        chances = np.concatenate([[1], found.chances[known]])
        sizes = np.concatenate([[1], curve[known], [max(right, curve[known].max(initial=1))]])
        ax.plot(sizes, np.append(chances, chances[-1]), line, color=colour, label=label)
    ax.axhline(found.delta, color=_QUIET, linestyle=":", label=f"δ = {found.delta:g}")
    ax.set(xscale="log", xlim=(0.8, right))
    _log_scale_with_zero(ax, found.delta / 5)
    ax.set_ylim(top=1.3)
    ax.legend(fontsize="small", frameon=False, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.14))
    return ax


def ladder(analysis: Analysis, ax: Any = None) -> Any:
    """The proof's rungs. A long step between two bars is an inequality that gives much away."""
    require_type("analysis", analysis, Analysis)
    ax = _axes(ax, "From the true loss to the textbook's guarantee", "loss, or bound on it", "")
    values = analysis.ladder
    finite = np.nan_to_num(np.append(values, [analysis.worst_loss, analysis.sharp_bound]), posinf=0)
    marks = finite[finite > _ROUNDING * finite.max()] if finite.max() > 0 else np.ones(1)
    left = marks.min() / 4
    right = marks.max() * 4
    ends = np.clip(np.nan_to_num(values, nan=left, posinf=right), left, right)
    bars = ax.barh(np.arange(len(values)), ends - left, 0.65, left=left, color=[_MEASURED] * 9 + [_PROMISED] * 2)
    halo = [optional_import("matplotlib.patheffects", "plot").withStroke(linewidth=4, foreground="white")]
    for rung, (bar, value) in enumerate(zip(bars, values, strict=True)):
        bar.set_alpha(0.25 if value == np.inf else 1)
        shown = round_up(value) if rung > 8 else value
        text = "not computed" if np.isnan(value) else "no bound " if value == np.inf else f"{shown:.3g}"
        side = "right" if value == np.inf else "left"
        ax.text(ends[rung], rung, f" {text}", va="center", ha=side, fontsize="small", path_effects=halo)
    if 0 < analysis.worst_loss < np.inf:
        ax.axvline(analysis.worst_loss, color=_QUIET, alpha=0.4, zorder=0, label="worst possible loss")
    if analysis.sharp is not None and analysis.sharp_bound < np.inf:
        label = f"sharp guarantee, {round_up(float(analysis.sharp_bound)):.3g}"
        ax.axvline(max(analysis.sharp_bound, left), color=_SHARP, linewidth=2.5, clip_on=False, zorder=2.6, label=label)
    if ax.lines:
        ax.legend(fontsize="small", edgecolor="none", framealpha=0.9, loc="lower right")
    ax.set(xscale="log", xlim=(left, right))
    ax.set_yticks(range(len(values)), [f"{words}  {rung:>2}" for rung, words in enumerate(RUNGS)], fontsize="small")
    return ax


def coverage(coverage: Coverage, ax: Any = None) -> Any:
    """Each state's concentrability. The largest is C; a cross marks a reachable state with an untried action."""
    require_type("coverage", coverage, Coverage)
    ax = _axes(ax, "Coverage by state", "state", "largest chance ÷ ρ")
    missing = np.isinf(coverage.by_state.upper)
    lower, upper = np.where(missing, 0, [coverage.by_state.lower, coverage.by_state.upper])
    edges = np.arange(len(upper) + 1) - 0.5
    if (upper > 1.001 * lower).any():
        ax.stairs(upper, edges, fill=True, color=_PROMISED, alpha=0.3, label="not ruled out")
    ax.stairs(lower, edges, fill=True, color=_MEASURED, label="reached by some policy")
    if len(upper) <= 64:
        ax.vlines(edges, 0, upper.max(), color="white")
    top = 1.3 * (upper.max() or 1)
    if missing.any():
        ax.plot(np.flatnonzero(missing), np.full(missing.sum(), top / 1.2), "x", color=_PROMISED, label="no data")
    ax.set(xlim=edges[[0, -1]], ylim=(0, top))
    ax.locator_params(axis="x", integer=True)
    ax.legend(fontsize="small", frameon=False)
    return ax


def loss_matrix(losses: ArrayLike, ax: Any = None, *, places: tuple[ArrayLike, ArrayLike] | None = None) -> Any:
    """A matrix `[M, N]` from `empirical_loss` or `population_loss`, with each target's argmin marked.

    The colour is the loss above the least in its row, since only that decides the fit. For a part of a class,
    `places` gives the numbers of its targets and of its members.
    """
    losses = as_numbers("The result of jfqi.empirical_loss", losses, np.float64)
    if losses.ndim != 2 or losses.size == 0 or not np.isfinite(losses).all():
        raise InputError(f"losses has shape {losses.shape}; it must be a finite matrix, [targets, members].")
    ax = _axes(ax, "Loss matrix, and its row minima", "member f", "target f′")
    excess = losses - losses.min(1, keepdims=True)
    top = float(excess.max()) or 1.0
    bottom = np.min(excess, where=excess > _ROUNDING * top, initial=top / 10)
    image = ax.imshow(np.maximum(excess, bottom), norm="log", vmin=bottom, vmax=top, aspect="auto", cmap="Blues")
    ax.plot(losses.argmin(1), np.arange(len(losses)), ".", color=_PROMISED, markersize=4)
    ax.figure.colorbar(image, ax=ax, label="loss above the least")
    ax.locator_params(integer=True)
    if places is not None:
        for axis, given, size in zip((ax.yaxis, ax.xaxis), places, losses.shape, strict=True):
            numbers = as_numbers("places", given)
            require_shape("places", numbers, (size,), "one number for each target, or member")
            ticks = np.unique(np.linspace(0, size - 1, _MOST_TICKS).round().astype(int))
            axis.set_ticks(ticks, numbers[ticks])
            if numbers[-1] >= size:
                axis.set_label_text(f"{axis.get_label_text()} ({size} are shown)")
    return ax


def page(
    analysis: Analysis,
    replication: Replication | None = None,
    losses: Any = None,
    *,
    places: tuple[ArrayLike, ArrayLike] | None = None,
    title: str = "",
) -> Any:
    """All the pictures on one Matplotlib figure, which needs no display. Save it with `savefig`."""
    figure = optional_import("matplotlib.figure", "plot").Figure(figsize=(11, 10), layout="constrained")
    top, middle, bottom = figure.subfigures(3, 1, height_ratios=(1.1, 1.15, 0.9))
    ladder(analysis, top.subplots())
    upper = middle.subplots(1, 1 + (replication is not None), squeeze=False)[0]
    lower = bottom.subplots(1, 1 + (losses is not None), squeeze=False)[0]
    error_by_iteration(analysis, upper[0])
    coverage(analysis.assumptions.coverage, lower[0])
    if replication is not None:
        error_by_size(replication, upper[1])
    if losses is not None:
        loss_matrix(losses, lower[1], places=places)
    if title:
        figure.suptitle(title, parse_math=False, usetex=False, fontweight="bold")
    return figure


def _aim(result: Analysis | Replication) -> str:
    return "$Q^π$" if result.assumptions.evaluates else "Q*"


def _with_rows(name: str, rows: float, otherwise: str) -> str:
    if rows == np.inf:
        return f"{name}: {otherwise}"
    count = f"{rows:,.0f}" if rows < 1e7 else f"{round_up(rows):.3g}"
    return f"{name}: {count} {'row' if rows == 1 else 'rows'}"


def _log_scale_with_zero(ax: Any, least: float | None = None) -> None:
    """A logarithmic y axis that turns linear below `least` if a line reaches 0, so that no line breaks off."""
    values = np.concatenate([np.asarray(line.get_ydata(), float) for line in ax.lines])
    if least is None and values.min() > 0 and ax.dataLim.y0 > 0:
        ax.set_yscale("log")
    elif values.max() > 0:
        least = 10 ** np.floor(np.log10(least or values[values > 0].min()))
        # The linear part takes about a tenth of the height.
        height = max(np.log10(values.max() / least) / 8, 0.5)
        ax.set_yscale("symlog", linthresh=least, linscale=height)
        ax.set_ylim(-least / 5, 2 * max(ax.dataLim.y1, values.max()))


def _axes(ax: Any, title: str, across: str, up: str) -> Any:
    if ax is None:
        ax = optional_import("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
    ax.set_title(title, loc="left")
    ax.set(xlabel=across, ylabel=up)
    ax.spines[["top", "right"]].set_visible(False)
    return ax
