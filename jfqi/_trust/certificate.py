"""An interval on a policy's true value, from a tabular log alone."""

import dataclasses
from typing import Any

import numpy as np

from jfqi._base import Array, InputError, checks, record
from jfqi._base.checks import as_delta
from jfqi._base.precision import entry_point, is_concrete
from jfqi._model.counts import Counts, count, table_shape
from jfqi._model.data import Dataset
from jfqi._model.episodes import Episodes
from jfqi._model.policy import choices_on
from jfqi._model.ranges import (
    ROUNDING,
    as_range,
    range_of_returns,
    require_faithful,
    require_rewards_within,
    with_ending,
)
from jfqi._trust.intervals import Budget, Laws, kl_interval
from jfqi._trust.worst_case import WorstCase

# The part of δ that goes to an estimated start law, and the part that goes to the logged behaviour.
_SIDE_SHARE = 0.1


@record
class Certificate:
    """Bounds that all hold together, for every policy at once, with probability at least 1 − δ.

    Attributes:
        policy: The policy that was given, or else the actions `[S]` with the best certified value.
        lower: Its true value J(π) is at least this.
        upper: J(π) is at most this.
        optimal_upper: No policy that keeps to the allowed actions is worth more than this.
        v_lower: A lower bound on the policy's value in each state, `[S]`.
        v_upper: An upper bound on it, `[S]`.
        behaviour_lower: The expected return of the logged episodes is at least this. None if the log has no
            episodes, or if they do not begin as `start` says.
        behaviour_upper: That return is at most this, or None.
        value_range: What was known of any return without the log, (lowest, highest).
        delta: δ.
    """

    policy: Array
    lower: float
    upper: float
    optimal_upper: float
    v_lower: Array
    v_upper: Array
    behaviour_lower: float | None
    behaviour_upper: float | None
    value_range: tuple[float, float]
    delta: float

    @property
    def suboptimality(self) -> float:
        """J* − J(π) is at most this."""
        return max(self.optimal_upper - self.lower, 0.0)

    @property
    def beats_behaviour(self) -> bool | None:
        """True if the policy is certainly better than the logged behaviour. False means only "not shown"."""
        return None if self.behaviour_upper is None else bool(self.lower > self.behaviour_upper)

    @property
    def vacuous(self) -> bool:
        """Whether the interval on J(π) is, to six digits, no narrower than the declared ranges make it."""
        return bool(self.upper - self.lower >= (1 - 1e-6) * (self.value_range[1] - self.value_range[0]))


@entry_point
def certify(
    data: Dataset,
    gamma: float,
    policy: Array = None,
    *,
    reward_range: tuple[float, float],
    start: Array = None,
    delta: float = 0.05,
    value_range: tuple[float, float] | None = None,
    shape: tuple[int, int] | None = None,
) -> Certificate:
    """Bounds a policy's true value and suboptimality, even if the policy was chosen from the same log.

    The log may be independent rows or trajectories, of any behaviour. Given the past, each row's outcome must
    follow from its state and action alone, and no row may be kept or dropped because of what came of it.

    Args:
        data: A log of state ids.
        gamma: The discount. 1 needs `value_range`.
        policy: Actions `[S]` or probabilities `[S, A]`; by default the one with the best certified value.
        reward_range: (lowest, highest) of any reward that can ever be paid. Never read it off the log.
        start: The law of an episode's first state, `[S]`. By default it is estimated from the log's episodes.
        delta: The chance that any of the bounds is wrong.
        value_range: (lowest, highest) of the return from any step on, under any policy. It tightens the bounds.
        shape: (S, A), if these are all the states and actions that exist. By default there may be any number of
            other states, each worth anything in the range; the actions are those that the log knows of.

    >>> stay = Dataset(state=[0] * 10_000, action=[0] * 10_000, reward=[0.5] * 10_000, next_state=[0] * 10_000)
    >>> found = certify(stay, gamma=0.9, reward_range=(0, 1), start=[1.0])
    >>> round(found.lower, 1), round(found.upper, 1)
    (4.6, 5.4)
    """
    if not isinstance(data, Dataset):
        raise InputError(
            f"certify checks every reward, so the log must be a jfqi.Dataset, not a {type(data).__name__}."
        )
    if not is_concrete(data, gamma, policy, start):
        raise InputError("certify cannot be traced; call it outside jit and vmap.")
    gamma, delta = float(checks.as_gamma(gamma)), as_delta(delta)
    counts = count(data, _shape_of(data, policy, start) if shape is None else tuple(shape))  # type: ignore[arg-type]
    rewards = as_range("reward_range", reward_range)
    require_rewards_within(data, rewards)
    require_faithful(data)
    returns_span = range_of_returns(gamma, rewards, value_range)
    S, A = counts.visits.shape
    declared = None if shape is None else S
    if start is not None:
        start, _ = checks.as_law("start", start, (S,), "[S]")
    episodes = _episodes(data, needed=start is None)
    if value_range is not None:
        (episodes or Episodes.of_single_rows(data)).require_within(gamma, returns_span)

    pair = np.flatnonzero(counts.visits)
    left = 1 - _SIDE_SHARE * ((start is None) + (data.episode is not None))
    # Of an unknown number of pairs, the k-th to be tried gets the share 1/(k (k + 1)).
    budget = Budget(left * delta, len(pair) * (len(pair) + 1.0) if shape is None else S * A, declared)
    worst, best = _extremes(counts, pair, budget, gamma, rewards, returns_span)

    if policy is None:
        policy = _safest_policy(worst, counts, pair)
    policy, _ = choices_on(counts.as_mdp(gamma), policy)
    share = 1.0 * (policy[worst.state] == pair % A) if policy.ndim == 1 else policy.ravel()[pair]
    v_lower, v_upper = worst.values(share, np.add), 0 - best.values(share, np.add)
    if value_range is not None:
        _require_values_within(worst.action_values(v_lower), 0 - best.action_values(-v_upper), pair, A, returns_span)
    all_tried = ((counts.visits > 0) | ~np.asarray(counts.allowed)).all(1)
    v_optimal = 0 - best.values(1.0 * all_tried[worst.state], np.minimum)

    behaviour: tuple[Any, Any] = (None, None)
    if episodes is not None:
        returns, number = episodes.returns(gamma), episodes.first.sum()
        first, hits = np.unique(episodes.log.state[episodes.first], return_counts=True)
        starts = Laws.of_counts(np.zeros_like(first), first, hits, S, Budget(_SIDE_SHARE * delta, 1, declared))
        if start is None or _is_possible(start, first, starts):
            chance = _SIDE_SHARE * delta / (number * (number + 1.0))
            behaviour = episodes.interval(returns, gamma, worst.span, chance)

    def from_start(side: WorstCase, v: Array) -> float:
        mean = side.least_mean(starts, v)[0] if start is None else start @ v
        return float(np.clip(mean, *side.span))

    lower, upper, optimal = from_start(worst, v_lower), 0 - from_start(best, -v_upper), 0 - from_start(best, -v_optimal)
    return Certificate(policy, lower, upper, max(optimal, upper), v_lower, v_upper, *behaviour, returns_span, delta)


def _shape_of(data: Dataset, policy: Array, start: Array) -> tuple[int, int]:
    """The least table that holds the log, and also the states and actions that only the arguments name."""
    S, A = table_shape(data)
    if data.allowed is not None:
        return S, A
    if start is not None:
        S = max(S, checks.as_numbers("start", start).size)
    if policy is not None and (policy := checks.as_numbers("policy", policy)).ndim in (1, 2):
        named = policy.shape[1] if policy.ndim == 2 else int(checks.as_ids("policy", policy).max(initial=0)) + 1
        S, A = max(S, len(policy)), max(A, named)
    return S, A


def _episodes(data: Dataset, needed: bool) -> Episodes | None:
    if not needed:
        return Episodes.if_any(data)
    if data.episode is None:
        raise InputError("The log has no episodes from which to estimate the start law. Pass it as start=[S].")
    try:
        return Episodes.of(data)
    except ValueError as error:
        raise InputError(f"{error} If such runs begin in mid-episode, pass the start law as start=[S].") from None


def _require_values_within(least: Array, most: Array, pair: Array, actions: int, span: tuple[float, float]) -> None:
    """The bounds on the tried pairs' values can refute a declared range that no single logged return does."""
    margin = ROUNDING * max(map(abs, span))

    def describe(k: int) -> str:
        worth = f"at least {least[k]:.8g}" if least[k] > span[1] else f"at most {most[k]:.8g}"
        return (
            f"The log shows that action {pair[k] % actions} in state {pair[k] // actions} is worth {worth}, outside "
            f"value_range {span}. That range is of whole returns, not of single rewards; widen it."
        )

    checks.require((least <= span[1] + margin) & (most >= span[0] - margin), describe)


def _extremes(
    counts: Counts, pair: Array, budget: Budget, gamma: float, rewards: tuple[float, float], span: tuple[float, float]
) -> tuple[WorstCase, WorstCase]:
    """The worst model, and the best one with its rewards negated."""
    outcomes, (S, A), visits = counts.outcomes, counts.visits.shape, counts.visits.ravel()
    seen = outcomes.probability > 0
    hits = np.rint(outcomes.probability * visits[outcomes.pair])[seen]
    target = np.where(outcomes.done, S, outcomes.next_state)[seen]
    laws = Laws.of_counts(np.searchsorted(pair, outcomes.pair[seen]), target, hits, S, budget)

    width = rewards[1] - rewards[0]
    mean = np.clip(outcomes.expectation(outcomes.reward - rewards[0]).ravel()[pair] / (width or 1), 0, 1)
    least, most = (rewards[0] + width * end for end in kl_interval(mean, visits[pair], budget.level(visits[pair])))
    low, high = with_ending(span)
    worst = WorstCase(pair // A, least, laws, gamma, (low, high), S, closed=budget.states is not None)
    return worst, dataclasses.replace(worst, reward=-most, span=(-high, -low))


def _safest_policy(worst: WorstCase, counts: Counts, pair: Array) -> Array:
    """The actions with the best lower bounds. Where the bounds cannot choose, the action with the most rows."""
    q = np.full(counts.visits.shape, -np.inf)
    q.flat[pair] = worst.action_values(worst.values(np.ones(len(pair)), np.maximum))
    return np.where((q == q.max(1, keepdims=True)) & np.asarray(counts.allowed), counts.visits, -1).argmax(1)


def _is_possible(start: Array, first: Array, starts: Laws) -> bool:
    """Whether a declared start law lies in the intervals that the episodes' first states give."""
    gap = start[first] - starts.floor[: len(first)]
    inside = (start[first] > 0) & (gap >= 0) & (gap <= starts.room[: len(first)] + checks.SUM_TOLERANCE)
    return bool(inside.all() and 1 - start[first].sum() <= starts.room[-1] + checks.SUM_TOLERANCE)
