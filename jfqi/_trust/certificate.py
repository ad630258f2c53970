"""An interval on a policy's true value, from a tabular log alone."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jfqi._base import EPS, Array, ArrayLike, InputError, Int, checks, record
from jfqi._base.errors import option
from jfqi._base.loops import segment_sum
from jfqi._base.precision import entry_point
from jfqi._base.records import describe
from jfqi._base.types import Values
from jfqi._model.counts import Counts, count, table_shape
from jfqi._model.data import Dataset, require_log
from jfqi._model.episodes import Episodes, declared_ranges
from jfqi._model.labels import labels_of, mend_labels
from jfqi._model.mdp import require_table_fits
from jfqi._model.policy import Policy, PolicyLike, TablePolicy, as_policy, as_shares, choices_on
from jfqi._model.ranges import ROUNDING, with_ending
from jfqi._trust.intervals import Budget, Laws, kl_interval
from jfqi._trust.worst_case import WorstCase

# The part of δ that goes to an estimated start law, and the part that goes to the logged behaviour.
_SIDE_SHARE = 0.1


@record
class Certificate:
    """Bounds that all hold together, for every policy at once, with probability at least 1 − δ.

    Attributes:
        policy: The policy that was given, in the log's ids; or else the actions `[S]` with the best certified value.
        lower: Its true value J(π) is at least this.
        upper: J(π) is at most this.
        optimal_upper: No policy that keeps to the allowed actions is worth more than this.
        v_lower: A lower bound on the policy's value in each state.
        v_upper: An upper bound on it.
        behaviour_lower: The expected return of the logged episodes is at least this. None if the log has no
            episodes, if its rows do not chain into them, or if they do not begin as `start` says.
        behaviour_upper: That return is at most this, or None.
        value_range: What was known of any return without the log, (lowest, highest).
        delta: δ.
    """

    policy: Array
    lower: float
    upper: float
    optimal_upper: float
    v_lower: Values
    v_upper: Values
    behaviour_lower: float | None
    behaviour_upper: float | None
    value_range: tuple[float, float]
    delta: float

    def __repr__(self) -> str:
        return describe(self, ("lower", "upper", "suboptimality", "beats_behaviour", "vacuous", "delta"))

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
    policy: PolicyLike | None = None,
    *,
    reward_range: tuple[float, float],
    start: ArrayLike | Mapping[Any, float] | None = None,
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
        policy: A `Fit`, actions `[S]`, probabilities `[S, A]` or a function of state ids; by default the one with
            the best certified value. A `Fit` and its `policy` are matched to the log by label, and refused if they
            lack one of its states or play an action that it lacks.
        reward_range: (lowest, highest) of any reward that can ever be paid. Never read it off the log.
        start: The law of an episode's first state: `[S]`, or a mapping from labels to probabilities. By default
            it is estimated from the log's episodes.
        delta: The chance that any of the bounds is wrong.
        value_range: (lowest, highest) of the return from any step on, under any policy. It tightens the bounds.
            It is an error if the log contradicts it: by a finished return, by a cut one that no remainder could
            bring inside, or by the bounds on some action's value.
        shape: (S, A), if these are all the states and actions that exist. By default there may be any number of
            other states, each worth anything in the range; the actions are those that the log knows of.

    >>> stay = Dataset(state=[0] * 10_000, action=[0] * 10_000, reward=[0.5] * 10_000, next_state=[0] * 10_000)
    >>> found = certify(stay, gamma=0.9, reward_range=(0, 1), start=[1.0])
    >>> round(found.lower, 1), round(found.upper, 1)
    (4.6, 5.4)
    """
    require_log(data)
    rule = None if policy is None else as_policy(policy)
    law = None if start is None else _start_in_ids(start, data)
    checks.require_concrete("certify runs on the host", data, gamma, rule, law)
    gamma = float(checks.as_gamma(gamma))
    delta = checks.as_delta(delta)
    counts = count(data, _shape_of(data, rule, law) if shape is None else require_table_fits(shape))
    S, A = counts.visits.shape
    if law is not None:
        law = checks.as_law("start", law, (S,), "[S]")[0]
    episodes = _episodes(data, needed=law is None)
    rewards, span = declared_ranges(data, episodes, gamma, reward_range, value_range)

    tried = counts.visits > 0
    left = 1 - _SIDE_SHARE * ((law is None) + (data.episode is not None))
    # Of an unknown number of pairs, the k-th to be tried gets the share 1/(k (k + 1)).
    budget = Budget(left * delta, np.sum(tried) * (np.sum(tried) + 1.0), None)
    if shape is not None:
        budget = Budget(left * delta, S * A, S)
    worst, best = _extremes(counts, budget, gamma, rewards, span)

    choices = choices_on(counts.as_mdp(gamma), rule or _safest_policy(worst, counts))[0]
    v_lower = worst.values(as_shares(choices, A), np.add)
    v_upper = 0 - best.values(as_shares(choices, A), np.add)
    if value_range is not None:
        _require_values_within(counts, worst.action_values(v_lower), 0 - best.action_values(-v_upper), span)
    v_optimal = 0 - best.values(tried & (tried | ~counts.allowed).all(1, keepdims=True), np.minimum)

    behaviour: tuple[Any, Any] = (None, None)
    if episodes is not None:
        first, hits = np.unique(episodes.log.state[episodes.first], return_counts=True)
        starts = Laws.of_counts(np.zeros_like(first), first, hits, S, Budget(_SIDE_SHARE * delta, 1, budget.states))
        if law is None or _is_possible(law, first, starts):
            chance = _SIDE_SHARE * delta / (hits.sum() * (hits.sum() + 1.0))
            behaviour = episodes.interval(episodes.returns(gamma), gamma, worst.span, chance)

    def from_start(side: WorstCase, v: Values) -> float:
        mean = side.least_mean(starts, v)[0] if law is None else law @ v
        return float(np.clip(mean, *side.span))

    upper = 0 - from_start(best, -v_upper)
    return Certificate(
        policy=data.labels.tag(choices),
        lower=from_start(worst, v_lower),
        upper=upper,
        optimal_upper=max(0 - from_start(best, -v_optimal), upper),
        v_lower=data.labels.tag(v_lower),
        v_upper=data.labels.tag(v_upper),
        behaviour_lower=behaviour[0],
        behaviour_upper=behaviour[1],
        value_range=span,
        delta=delta,
    )


def _start_in_ids(start: ArrayLike | Mapping[Any, float], data: Dataset) -> Values:
    if not isinstance(start, Mapping):
        law = checks.as_numbers("start", start)
        own = labels_of(start)
        if own is None or own == data.labels:
            return law
        return _start_in_ids({own.states[state]: chance for state, chance in enumerate(law)}, data)
    chances = {label: chance for label, chance in start.items() if chance != 0}
    ids = data.labels.states.find(chances)
    checks.require(ids >= 0, lambda k: f"start: the log has no state {list(chances)[k]!r}. {mend_labels('states')}")
    return segment_sum(checks.as_numbers("start", list(chances.values())), ids, table_shape(data)[0])


def _shape_of(data: Dataset, policy: Policy | None, start: Values | None) -> tuple[int, int]:
    """The least table that holds the log, and also the states and actions that only bare arrays name."""
    S, A = table_shape(data)
    if data.allowed is not None:
        return S, A
    if start is not None:
        S = max(S, start.size)
    if isinstance(policy, TablePolicy) and policy.labels is None:
        table = policy.table
        S = max(S, len(table))
        A = max(A, table.shape[1] if table.ndim == 2 else int(checks.as_ids("policy", table).max(initial=0)) + 1)
    return S, A


def _episodes(data: Dataset, needed: bool) -> Episodes | None:
    if not needed:
        return Episodes.if_any(data)
    mend = option("start", placeholder="…")
    if data.episode is None:
        raise InputError(f"The log has no episodes from which to estimate the start law. Give it with {mend}.")
    try:
        return Episodes.of(data)
    except InputError as error:
        raise InputError(f"{error} If such runs begin in mid-episode, give the start law with {mend}.") from None


def _require_values_within(counts: Counts, least: Array, most: Array, span: tuple[float, float]) -> None:
    """The bounds on the tried pairs' values can refute a declared range that no single logged return does."""

    def explain(k: int) -> str:
        worth = f"at least {least[k]:.8g}" if least[k] > span[1] else f"at most {most[k]:.8g}"
        return (
            f"The log shows that {counts.labels.pair(*np.argwhere(counts.visits)[k])} is worth {worth}, outside "
            f"value_range {span}. That range is of whole returns, not of single rewards; widen it."
        )

    checks.require((least - ROUNDING * np.abs(least) <= span[1]) & (most + ROUNDING * np.abs(most) >= span[0]), explain)


def _extremes(
    counts: Counts, budget: Budget, gamma: float, rewards: tuple[float, float], span: tuple[float, float]
) -> tuple[WorstCase, WorstCase]:
    """The worst model, and the best one with its rewards negated."""
    outcomes = counts.outcomes
    S = len(counts.visits)
    visits = counts.visits.ravel()
    pair = np.flatnonzero(visits)
    seen = outcomes.probability > 0
    hits = np.rint(outcomes.probability * visits[outcomes.pair])[seen]
    target = np.where(outcomes.done, S, outcomes.next_state)[seen]
    laws = Laws.of_counts(np.searchsorted(pair, outcomes.pair[seen]), target, hits, S, budget)

    width = rewards[1] - rewards[0]
    mean = np.clip(outcomes.expectation(outcomes.reward - rewards[0]).ravel()[pair] / (width or 1), 0, 1)
    below, above = kl_interval(mean, visits[pair], budget.level(visits[pair]))
    least = rewards[0] + width * below
    most = rewards[1] - width * (1 - above)
    low, high = with_ending(span)
    worst = WorstCase(pair, least, most - least, laws, gamma, (low, high), closed=budget.states is not None)
    return worst, dataclasses.replace(worst, reward=-most, span=(-high, -low))


def _safest_policy(worst: WorstCase, counts: Counts) -> Int[Array, " S"]:
    """The actions with the best lower bounds. Where the bounds cannot choose, the action with the most rows."""
    q = np.full(counts.visits.shape, -np.inf)
    q.flat[worst.pair] = worst.action_values(worst.values(counts.visits > 0, np.maximum))
    is_best = np.isclose(q, q.max(1, keepdims=True), rtol=64 * EPS, atol=0)
    return np.where(is_best & counts.allowed, counts.visits, -1).argmax(1)


def _is_possible(start: Values, first: Array, starts: Laws) -> bool:
    """Whether a declared start law lies in the intervals that the episodes' first states give."""
    gap = start[first] - starts.floor[: len(first)]
    inside = (start[first] > 0) & (gap >= 0) & (gap <= starts.room[: len(first)] + checks.SUM_TOLERANCE)
    return bool(inside.all() and 1 - start[first].sum() <= starts.room[-1] + checks.SUM_TOLERANCE)
