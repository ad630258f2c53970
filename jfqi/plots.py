"""Pictures of an analysis. Each function draws on the Matplotlib axes given, or on new ones, and returns them."""

from typing import Any

import numpy as np

from jfqi._base import ArrayLike, InputError
from jfqi._base.checks import as_numbers, optional_import, require_type
from jfqi._replicate.replication import Replication
from jfqi._theory.analysis import Analysis
from jfqi._theory.coverage import Coverage
from jfqi._theory.ladder import RUNGS, round_up

__all__ = ["coverage", "error_by_iteration", "error_by_size", "ladder", "loss_matrix", "page"]

# What happened is blue, and what is promised is orange.
_MEASURED = "#0b5fa5"
_PROMISED = "#d9650a"
_QUIET = "#707070"
# Below this share of a plot's largest number, a value is rounding, and a log scale would make too much of it.
_ROUNDING = 1e-13
_MOST_MARKERS = 200


def error_by_iteration(analysis: Analysis, ax: Any = None) -> Any:
    """The distance to Q*, each iteration's error with its two parts, and the radius that bounds that error."""
    require_type("analysis", analysis, Analysis)
    ax = _axes(ax, "Error by iteration", "iteration j", "norm under ρ")
    errors = analysis.errors
    steps = np.arange(1, len(errors.total) + 1)
    scale = max(errors.distance.max(), errors.total.max())
    for values, label, style in (
        (errors.distance, "distance to Q*", {"color": _QUIET}),
        (errors.total, "step error", {"color": _MEASURED, "linewidth": 3, "markersize": 9}),
        (errors.estimation, "its estimation part", {"color": "#2a9d8f", "linestyle": "--"}),
        (errors.approximation, "its approximation part", {"color": "#8e6bb8", "linestyle": ":"}),
    ):
        shown = np.where(values > _ROUNDING * scale, values, np.nan)
        label += " (0)" * bool(np.isnan(shown).all())
        ax.plot(steps, shown, label=label, marker=".", markevery=slice(_MOST_MARKERS), **style)
    if 0 < analysis.radius.best < np.inf:
        ax.axhline(analysis.radius.best, color=_PROMISED, label="bound on the step error")
    ax.set_yscale("log" if scale > 0 else "linear")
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
    ax.plot(n, radius.slow[order], "--", color=_PROMISED, label="slow radius")
    ax.plot(n, radius.fast[order], color=_PROMISED, label="fast radius")
    band = np.quantile(replication.step_error[order], [0.05, 0.95], axis=1)
    ax.fill_between(n, *band, color=_MEASURED, alpha=0.2, linewidth=0, label="largest step error, 5% to 95%")
    slope = "" if np.isnan(replication.slope) else f", slope {replication.slope:.2f}"
    rms = np.where(replication.rms > 0, replication.rms, np.nan)[order]
    ax.plot(n, rms, "o-", color=_MEASURED, markersize=4, label=f"RMS distance to Q*{slope}")
    ax.set(xscale="log", yscale="log" if radius.slow.max() > 0 else "linear")
    ax.legend(fontsize="small", frameon=False)
    return ax


def ladder(analysis: Analysis, ax: Any = None) -> Any:
    """The proof's rungs. A long step between two bars is an inequality that gives much away."""
    require_type("analysis", analysis, Analysis)
    ax = _axes(ax, "From the true loss to its guarantee", "loss, or bound on it", "")
    values = analysis.ladder
    finite = np.nan_to_num(np.append(values, analysis.worst_loss), posinf=0)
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
        ax.axvline(analysis.worst_loss, color=_QUIET, alpha=0.4, zorder=0, label="vacuous from here")
        ax.legend(fontsize="small", frameon=False, loc="lower right", bbox_to_anchor=(1, 0.98))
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
    ax.set_ylim(0, top)
    ax.locator_params(axis="x", integer=True)
    ax.legend(fontsize="small", frameon=False)
    return ax


def loss_matrix(losses: ArrayLike, ax: Any = None) -> Any:
    """A matrix `[M, N]` from `empirical_loss` or `population_loss`, with each target's argmin marked.

    The colour is the loss above the least in its row, since only that decides the fit.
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
    return ax


def page(analysis: Analysis, replication: Replication | None = None, losses: Any = None, *, title: str = "") -> Any:
    """All the pictures on one Matplotlib figure, which needs no display. Save it with `savefig`."""
    figure = optional_import("matplotlib.figure", "plot").Figure(figsize=(11, 10), layout="constrained")
    top, middle, bottom = figure.subfigures(3, 1, height_ratios=(1.1, 1.15, 0.9))
    ladder(analysis, top.subplots())
    extras = ((middle, replication), (bottom, losses))
    upper, lower = (row.subplots(1, 1 + (extra is not None), squeeze=False)[0] for row, extra in extras)
    error_by_iteration(analysis, upper[0])
    coverage(analysis.assumptions.coverage, lower[0])
    if replication is not None:
        error_by_size(replication, upper[1])
    if losses is not None:
        loss_matrix(losses, lower[1])
    if title:
        figure.suptitle(title, parse_math=False, usetex=False, fontweight="bold")
    return figure


def _axes(ax: Any, title: str, across: str, up: str) -> Any:
    if ax is None:
        ax = optional_import("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
    ax.set_title(title, loc="left")
    ax.set(xlabel=across, ylabel=up)
    ax.spines[["top", "right"]].set_visible(False)
    return ax
