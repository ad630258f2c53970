"""Choosing among trained Q-functions with a log, and ruling some out."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jfqi._base import Array, ArrayLike, Bool, Float, InputError, Int, Scalar, checks, record, static
from jfqi._base.errors import quoted
from jfqi._base.precision import in_float64
from jfqi._base.records import describe
from jfqi._exact import empirical_loss
from jfqi._model.counts import Counts, count
from jfqi._model.data import Dataset
from jfqi._model.episodes import Episodes, declared_ranges
from jfqi._model.ranges import with_ending
from jfqi._search.storage import as_class
from jfqi._trust import bvft
from jfqi._trust.finite_class import Candidates, candidates

RULES = ("bvft", "minimax", "residual")
# Differences of values up to this size can be squared and summed in float64.
_LARGEST = 1e140
# BVFT has found something if its winner has at most this share of the score of a constant.
_CLEAR_WIN = 0.5


@record
class Selection:
    """A ranking of N candidates. It is an estimate, and bounds no policy's value.

    Attributes:
        index: The first of the ranking.
        ranking: The candidates by their scores, best first; the lowest first, among ties. With a `doubt`, by the sum
            of the score and the shift that would bring the candidate's mean residual within two standard errors of 0.
        scores: Of each candidate; lower is better.
        resolution: For BVFT, the one at which each score was reached; otherwise None.
        refuted: The candidates that are not Q*; the chance that Q* itself is marked is at most δ. One
            that is not marked may still be bad. None unless `reward_range` is declared.
        rule: What the scores are.
        doubt: Why BVFT cannot tell good candidates from bad ones on this log; otherwise None.
    """

    index: int
    ranking: Int[Array, " N"]
    scores: Float[Array, " N"]
    resolution: Float[Array, " N"] | None
    refuted: Bool[Array, " N"] | None
    rule: str = static()
    doubt: str | None = static(default=None)

    def __repr__(self) -> str:
        return describe(self, ("index", "rule", "ranking", "scores", "refuted", "doubt"))


def select(
    functions: Iterable[Any],
    data: Dataset,
    gamma: float,
    *,
    rule: str = "bvft",
    resolutions: ArrayLike | None = None,
    reward_range: tuple[float, float] | None = None,
    value_range: tuple[float, float] | None = None,
    delta: float = 0.05,
    batch_size: int = 8192,
) -> Selection:
    """Ranks Q-functions by how nearly they satisfy the Bellman equation on a log that they were not trained on.

    Args:
        functions: The Q-functions, in any form that `candidates` takes.
        data: The held-out log.
        gamma: The discount.
        rule: "bvft": the root mean square of f minus its targets, once these are averaged over the rows that f
            and a rival both fail to tell apart; against the worst rival, at the best resolution.
            "minimax": L_D(f; f) − min over h of L_D(h; f), which is 0 at every fixed point of FQI, good or bad.
            "residual": √L_D(f; f), which also counts the noise of the targets, and so favours flat functions.
        resolutions: BVFT's bin widths; by default 1/8 to 1/128 of a typical candidate's spread on the log,
            outliers aside.
        reward_range: (lowest, highest) of any reward that can ever be paid. Needed only for `refuted`.
        value_range: (lowest, highest) of any return. It sharpens `refuted`, which needs it at γ = 1.
        delta: The chance of refuting Q*.
        batch_size: The most states in one call of a candidate.

    >>> data = Dataset([0, 0, 1, 2], [0] * 4, [0, 0, 1, -1], [1, 2, 0, 0], done=[0, 0, 1, 1])
    >>> tables = [[[0], [1], [-1]], [[0], [0.5], [-0.5]]]
    >>> select(tables, data, gamma=1).index, select(tables, data, gamma=1, rule="residual").index
    (0, 1)
    """
    if rule not in RULES:
        raise InputError(f"rule is {rule!r}; it must be one of {quoted(RULES)}.")
    checks.require_concrete("select runs on the host", gamma)
    if resolutions is not None:
        resolutions = checks.as_numbers("resolutions", resolutions, np.float64).ravel()
        if rule != "bvft" or not len(resolutions) or not (np.isfinite(resolutions) & (resolutions > 0)).all():
            raise InputError(f"resolutions is {resolutions}; it must be positive bin widths, for rule='bvft' only.")
    if value_range is not None and reward_range is None:
        raise InputError("value_range serves only to refute candidates, which also needs reward_range; pass both.")
    gamma = float(checks.as_gamma(gamma))
    delta = checks.as_delta(delta)
    found = candidates(functions, data, batch_size=batch_size)
    checks.require(
        np.maximum(found.F.max((1, 2)), -found.F.min((1, 2))) < _LARGEST,
        lambda index: f"Candidate {index} is too large to square in float64. If its training diverged, leave it out.",
    )
    counts = count(found.data, as_class(found.F).table_shape)
    refuted = None
    if reward_range is not None:
        rewards, span = declared_ranges(data, Episodes.if_any(data), gamma, reward_range, value_range)
        refuted = _refute(found, counts, gamma, rewards, span, delta)
    F = found.F[..., 0]
    rows = bvft.Rows.of(counts, gamma)
    resolution = doubt = None
    if rule == "bvft":
        scores, resolution, doubt = _tournament(F, rows, resolutions)
    else:
        scores = _minimax(found.F, counts, gamma) if rule == "minimax" else _residual(F, rows, counts.noise)
    errors = scores if doubt is None else scores + _offsets(F, rows, counts.noise, len(data))
    ranking = np.argsort(errors, kind="stable")
    return Selection(int(ranking[0]), ranking, scores, resolution, refuted, rule, doubt)


@in_float64
def _tournament(F: Array, rows: bvft.Rows, resolutions: Array | None) -> tuple[Array, Array, str | None]:
    """A constant takes part too, to show what a function scores that knows nothing. As a rival it exposes nothing."""
    resolutions = bvft.default_resolutions(F, rows) if resolutions is None else resolutions
    entrants = np.vstack([F, np.full(F.shape[1], rows.best_constant())])
    scores, resolution = bvft.tournament(entrants, rows, resolutions)
    best = scores[:-1].min()
    doubt = (
        f"The best score is {best:.3g}, and a constant scores {scores[-1]:.3g}, so the scores cannot tell "
        "good candidates from bad ones. Evaluate their policies before you choose."
    )
    return scores[:-1], resolution[:-1], doubt if best > _CLEAR_WIN * scores[-1] else None


def _offsets(F: Array, rows: bvft.Rows, noise: Scalar, size: int) -> Float[Array, " N"]:
    """How far each candidate's level is off, beyond two standard errors on a log of this `size`.

    Residuals of one sign add up over the horizon, which their root mean square does not show. By that alone, a
    candidate that has hardly begun to learn beats one that has the right values and a few rough spots.
    """
    slacks = 2 * _residual(F, rows, noise) / np.sqrt(size)
    return np.array([rows.offset(f, slack) for f, slack in zip(F, slacks, strict=True)])


def _residual(F: Array, rows: bvft.Rows, noise: Scalar) -> Array:
    return np.sqrt([(rows.weight * rows.residuals(f) ** 2).sum() + noise for f in F])


@in_float64
def _minimax(F: Array, counts: Counts, gamma: float) -> Array:
    losses = empirical_loss(F, F, counts, gamma)
    return losses.diagonal() - losses.min(1)


def _refute(
    found: Candidates,
    counts: Counts,
    gamma: float,
    rewards: tuple[float, float],
    span: tuple[float, float],
    delta: float,
) -> Bool[Array, " N"]:
    """Hoeffding's test of the minimax statistic, whose mean at Q* is at most 0 against any rival.

    The test needs a range for the candidates, and the log cannot give one. Clipping to the range of Q* does,
    and leaves Q* as it is.
    """
    low, high = with_ending(span)
    reach = max(high - rewards[0] - gamma * low, rewards[1] + gamma * high - low)
    rows = len(found.data)
    level = np.log(len(found.F) ** 2 / delta)
    if found.data.episode is not None:
        # Along trajectories the terms are a supermartingale, so Azuma's bound is the same; but n is random.
        level += np.log(rows * (rows + 1.0))
    clipped = np.where(found.filled, low, np.clip(found.F, low, high))
    return _minimax(clipped, counts, gamma) > reach**2 * np.sqrt(2 * level / rows)
