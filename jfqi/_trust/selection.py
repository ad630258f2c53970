"""Choosing among trained Q-functions with a log, and ruling some out."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jfqi._base import Array, ArrayLike, Bool, Float, InputError, Int, checks, record, static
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


@record
class Selection:
    """A ranking of N candidates. It is an estimate, and bounds no policy's value.

    Attributes:
        index: The candidate with the least score; the lowest, among ties.
        ranking: All of them, best first.
        scores: Of each candidate; lower is better.
        resolution: For BVFT, the one at which each score was reached; otherwise None.
        refuted: The candidates that are not Q*; the chance that Q* itself is marked is at most δ. One
            that is not marked may still be bad. None unless `reward_range` is declared.
        rule: What the scores are.
    """

    index: int
    ranking: Int[Array, " N"]
    scores: Float[Array, " N"]
    resolution: Float[Array, " N"] | None
    refuted: Bool[Array, " N"] | None
    rule: str = static()

    def __repr__(self) -> str:
        return describe(self, ("index", "rule", "ranking", "scores", "refuted"))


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
    scores, resolution = _score(found.F, counts, gamma, rule, resolutions)
    ranking = np.argsort(scores, kind="stable")
    return Selection(int(ranking[0]), ranking, scores, resolution, refuted, rule)


@in_float64
def _score(F: Array, counts: Counts, gamma: float, rule: str, resolutions: Array | None) -> tuple[Array, Array | None]:
    if rule == "minimax":
        return _minimax(F, counts, gamma), None
    F = F[..., 0]
    rows = bvft.Rows.of(counts, gamma)
    if rule == "residual":
        return np.sqrt([(rows.weight * rows.residuals(f) ** 2).sum() + counts.noise for f in F]), None
    return bvft.tournament(F, rows, bvft.default_resolutions(F, rows) if resolutions is None else resolutions)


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
