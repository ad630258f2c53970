"""How a log was drawn: its law, its number of independent draws, and whether the log bears that out."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jfqi._base import Array, ArrayLike, InputError, Scalar, checks
from jfqi._base.loops import segment_max, segment_sum
from jfqi._base.types import QTable
from jfqi._model.counts import Counts, count
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP, as_rho
from jfqi._model.outcomes import Outcomes
from jfqi._model.policy import PolicyLike
from jfqi._sharp.arguments import as_episode_law
from jfqi._theory.assumptions import reward_range_of
from jfqi._theory.occupancy import occupancy

# The chance that a log which does follow the stated law is refused by one of the tests below.
_FALSE_ALARM = 1e-9
# Rewards may have been logged in float32, or with six digits.
_REWARD_ROUNDING = 1e-5


@dataclasses.dataclass(frozen=True)
class Evidence:
    """A counted log of n independent rows or episodes. Its loss is a sum over rows divided by n × `horizon`.

    Attributes:
        data: The log as it was given, in the model's ids.
        n: inf for unlimited data.
        law: ρ. For episodes its sum is their mean length as a share of the horizon.
        doubt: Why the log is not known to follow this law, or None.
    """

    data: Dataset | Counts
    counts: Counts
    law: QTable
    n: float
    horizon: int = 1
    episodic: bool = False
    doubt: str | None = None


def examine(
    mdp: MDP,
    data: Dataset | Counts | MDP | None,
    rho: ArrayLike | None,
    behaviour: PolicyLike | None,
    horizon: int | None,
    independent: bool,
    reward_range: ArrayLike | None,
) -> Evidence:
    """The arguments are those of `analyze`."""
    if data is None or isinstance(data, MDP):
        if data is not None and not _is_same(data, mdp):
            raise InputError("The data is another model than the true one; for unlimited data, leave it out.")
        if behaviour is not None or horizon is not None:
            raise InputError(
                "Unlimited data has no episodes; for their law, pass `occupancy`, scaled to sum to 1, as rho."
            )
        counts = Counts.unlimited(mdp, rho)
        return Evidence(counts, counts, as_rho(mdp, rho)[0], np.inf)
    checks.require_type("The log", data, Dataset, Counts)
    data = data.in_ids_of(mdp.labels, mdp.shape, "The model")
    counts = dataclasses.replace(count(data, mdp.shape), allowed=mdp.allowed, labels=mdp.labels)
    checks.require(
        (counts.visits == 0) | mdp.allowed,
        lambda s, a: f"The log plays a pair that the model does not allow: {mdp.labels.pair(s, a)}.",
    )
    data = dataclasses.replace(data, allowed=mdp.allowed, labels=mdp.labels)
    if isinstance(data, Dataset) and data.episode is not None:
        evidence = _of_episodes(mdp, data, counts, rho, behaviour, horizon)
    elif behaviour is not None or horizon is not None:
        raise InputError("`behaviour` and `horizon` describe episodes, but the log has no `episode` column.")
    else:
        evidence = Evidence(data, counts, as_rho(mdp, rho)[0], int(counts.visits.sum()))
    if isinstance(data, Counts):
        rewards = counts.outcomes.reward[counts.outcomes.probability > 0]
        dependence: str | None = "counts do not tell if their rows were independent; if so, pass independent=True"
    else:
        rewards = data.reward
        dependence = _odd_order(data, evidence.law)
    doubt = evidence.doubt or _odd_pair(evidence) or _odd_move(mdp, counts)
    doubt = doubt or _odd_reward(mdp, counts, rewards, reward_range)
    return dataclasses.replace(evidence, doubt=doubt if doubt or independent or evidence.episodic else dependence)


def _is_same(one: MDP, other: MDP) -> bool:
    """Whatever their discounts."""
    return one.shape == other.shape and jax.tree.all(jax.tree.map(np.array_equal, one.outcomes, other.outcomes))


def _of_episodes(
    mdp: MDP, data: Dataset, counts: Counts, rho: ArrayLike | None, behaviour: PolicyLike | None, horizon: int | None
) -> Evidence:
    if behaviour is not None and (rho is not None or horizon is None):
        raise InputError("`behaviour` needs `horizon`, and then sets rho: pass those two, and no `rho`.")
    lengths = np.unique(np.asarray(data.episode), return_counts=True)[1]
    H = int(lengths.max()) if horizon is None else checks.as_count("horizon", horizon)
    if lengths.max() > H:
        raise InputError(f"horizon is {H}, but an episode has {lengths.max()} rows; give the limit that was used.")
    if behaviour is not None:
        visits = occupancy(mdp, behaviour, H)
        checks.require(visits[0].sum() > 0, lambda: "Every episode of the model starts in a terminal state.")
        # An episode that starts in a terminal state has no rows, so it is not among those counted.
        rho = visits.sum(0) / (H * visits[0].sum())
    doubt = None
    if rho is None or horizon is None:
        doubt = "the log is made of episodes, whose law is not stated; pass `horizon`, and `behaviour` or `rho`"
    law = as_rho(mdp, None)[0] if rho is None else as_episode_law(mdp, rho)
    return Evidence(data, counts, law, len(lengths), H, episodic=True, doubt=doubt)


def _surprise(seen: ArrayLike, expected: ArrayLike) -> np.ndarray:
    """The Bernoulli divergence. By Chernoff's bound, a mean of n draws in [0, 1] has Pr[n kl > x] ≤ 2e^(−x)."""
    from scipy.special import rel_entr

    p = np.minimum(seen, 1)
    q = np.minimum(expected, 1 - 1e-15)
    return np.asarray(rel_entr(p, q) + rel_entr(1 - p, 1 - q))


def _threshold(tests: int, visits: Scalar) -> np.ndarray:
    """Shares the false alarms among the tests and among all numbers of visits, which are random."""
    return np.log(2 * tests * np.maximum(visits, 1) * (visits + 1.0) / _FALSE_ALARM)


def _odd_pair(evidence: Evidence) -> str | None:
    labels = evidence.counts.labels
    draws = evidence.n * evidence.horizon
    views: dict[tuple[int, ...], Callable[..., str]]
    views = {(): labels.pair, (1,): lambda s: f"state {labels.states[s]}", (0, 1): lambda: "the whole log"}
    for axis, name in views.items():
        seen = np.sum(evidence.counts.visits, axis)
        expected = np.sum(evidence.law, axis)
        surprise = evidence.n * _surprise(seen / draws, expected)
        at = np.unravel_index(surprise.argmax(), surprise.shape)
        if surprise[at] > np.log(6 * evidence.law.size / _FALSE_ALARM):
            return (
                f"the log was not drawn from rho: {name(*at)} has {seen[at]:,.0f} rows, "
                f"where rho expects {expected[at] * draws:,.1f}; pass the true sampling law as `rho`"
            )
    return None


def _odd_order(data: Dataset, rho: QTable) -> str | None:
    """An independent row begins where the last one led with chance at most max μ. A trajectory's always does.

    Rows that stay in their state are left out, since sorting a log chains those.
    """
    moves = ~data.done[:-1] & (data.next_state[:-1] != data.state[:-1])
    number = np.count_nonzero(moves)
    chained = np.count_nonzero(moves & (data.next_state[:-1] == data.state[1:]))
    chance = rho.sum(1).max()
    if chained <= chance * number or number * _surprise(chained / number, chance) <= _threshold(1, number):
        return None
    return (
        f"the rows look like trajectories: {chained:,} of {number:,} moves go on in the next row; give the log an "
        "`episode` column, or pass independent=True if independent rows were put in this order"
    )


def _odd_move(mdp: MDP, counts: Counts) -> str | None:
    S, A = mdp.shape

    def cells(outcomes: Outcomes) -> Array:
        ends = outcomes.done | mdp.terminal[outcomes.next_state]
        return outcomes.pair.astype(np.int64) * (S + 1) + np.where(ends, S, outcomes.next_state)

    cell, slot = np.unique(np.concatenate([cells(mdp.outcomes), cells(counts.outcomes)]), return_inverse=True)
    expected = segment_sum(mdp.outcomes.probability, slot[: len(mdp.outcomes.pair)], len(cell))
    seen = segment_sum(counts.outcomes.probability, slot[len(mdp.outcomes.pair) :], len(cell))
    pair, target = np.divmod(cell, S + 1)
    visits = counts.visits.ravel()[pair]
    excess = visits * np.where(visits > 0, _surprise(seen, expected), 0) - _threshold(len(mdp.outcomes.pair), visits)
    k = excess.argmax()
    if excess[k] <= 0:
        return None
    fate = "an ending" if target[k] == S else f"state {mdp.labels.states[target[k]]}"
    return (
        f"the log does not follow the model: {mdp.labels.pair(*divmod(pair[k], A))} leads to {fate} in "
        f"{seen[k] * visits[k]:,.0f} of {visits[k]:,.0f} rows, and with probability {expected[k]:.3g} in the model"
    )


def _odd_reward(mdp: MDP, counts: Counts, rewards: Array, declared: ArrayLike | None) -> str | None:
    """Hoeffding's test of each pair's mean. Unless a range is declared, a pair pays only what it does in the model."""
    low, high = reward_range_of(mdp, declared)
    mend = "if rewards are noisy but bounded, declare their `reward_range`"
    if rewards.min() < low - _REWARD_ROUNDING * abs(low) or rewards.max() > high + _REWARD_ROUNDING * abs(high):
        return (
            f"the log's rewards run from {rewards.min():.6g} to {rewards.max():.6g}, "
            f"outside [{low:.6g}, {high:.6g}]; {mend}"
        )
    true = mdp.outcomes
    visits = counts.visits
    offset = (true.reward - mdp.mean_reward.ravel()[true.pair]) * (true.probability > 0)
    width = segment_max(offset, true.pair, visits.size) + segment_max(-offset, true.pair, visits.size)
    width = width.reshape(mdp.shape) if declared is None else high - low
    margin = width * np.sqrt(_threshold(visits.size, visits) / (2 * np.maximum(visits, 1)))
    margin += _REWARD_ROUNDING * true.expectation(np.abs(true.reward))
    seen = counts.outcomes.expectation(counts.outcomes.reward)
    for s, a in np.argwhere((abs(seen - mdp.mean_reward) > margin) & (visits > 0))[:1]:
        return (
            f"the log does not follow the model: {mdp.labels.pair(s, a)} pays {seen[s, a]:.6g} on average over "
            f"{visits[s, a]:,.0f} rows, and {mdp.mean_reward[s, a]:.6g} in the model; {mend}"
        )
    return None
