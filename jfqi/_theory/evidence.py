"""How a log was drawn: its law, its number of independent draws, and whether the log bears that out."""

import dataclasses

import numpy as np

from jfqi._base import Array, InputError, checks
from jfqi._model.counts import Counts, count
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP, as_rho
from jfqi._model.outcomes import Outcomes
from jfqi._theory.occupancy import occupancy

# The chance that a log which does follow the stated law is refused by one of the tests below.
_FALSE_ALARM = 1e-9
# Rewards may have been logged in float32.
_REWARD_ROUNDING = float(np.finfo(np.float32).eps)


@dataclasses.dataclass(frozen=True)
class Evidence:
    """A counted log. Its law is `mass` × `rho`, and its loss is a sum over rows divided by n × `horizon`.

    Attributes:
        rho: Sums to 1, `[S, A]`.
        mass: 1 for rows; for episodes, their mean length as a share of the horizon.
        n: The number of independent rows or episodes.
        doubt: Why the log is not known to follow this law, or None.
    """

    counts: Counts
    rho: Array
    mass: float
    n: int
    horizon: int
    episodic: bool
    doubt: str | None


def examine(
    mdp: MDP, data: Dataset | Counts, rho: Array, behaviour: Array, horizon: int | None, independent: bool, span: Array
) -> Evidence:
    """`span` is the range of the rewards; the other arguments are those of `analyze`."""
    counts = dataclasses.replace(count(data, mdp.shape), allowed=mdp.allowed)
    checks.require(
        (counts.visits == 0) | mdp.allowed,
        lambda s, a: f"The log plays action {a} in state {s}, which the model does not allow.",
    )
    episode = getattr(data, "episode", None)
    if episode is not None:
        evidence = _of_episodes(mdp, counts, np.unique(episode, return_counts=True)[1], rho, behaviour, horizon)
    elif behaviour is not None or horizon is not None:
        raise InputError("`behaviour` and `horizon` describe episodes, but the log has no `episode` column.")
    else:
        doubt = "counts do not tell whether their rows were independent; if so, pass independent=True"
        known = independent or isinstance(data, Dataset)
        evidence = Evidence(
            counts, as_rho(mdp, rho)[0], 1.0, int(counts.visits.sum()), 1, False, None if known else doubt
        )
    rewards = data.reward if isinstance(data, Dataset) else counts.outcomes.reward[counts.outcomes.probability > 0]
    found = evidence.doubt or _odd_pair(evidence) or _odd_move(mdp, counts) or _odd_reward(mdp, counts, rewards, span)
    if not (found or independent or evidence.episodic) and isinstance(data, Dataset):
        found = _odd_order(data, evidence.rho)
    return dataclasses.replace(evidence, doubt=found)


def _of_episodes(
    mdp: MDP, counts: Counts, lengths: Array, rho: Array, behaviour: Array, horizon: int | None
) -> Evidence:
    if behaviour is not None and (rho is not None or horizon is None):
        raise InputError("`behaviour` needs `horizon`, and then sets rho: pass those two, and no `rho`.")
    H = int(lengths.max()) if horizon is None else checks.as_count("horizon", horizon)
    if lengths.max() > H:
        raise InputError(f"horizon is {H}, but an episode has {lengths.max()} rows; give the limit that was used.")
    if behaviour is not None:
        visits = occupancy(mdp, behaviour, H)
        checks.require(visits[0].sum() > 0, lambda: "Every episode of the model starts in a terminal state.")
        # An episode that starts in a terminal state has no rows, so it is not among those counted.
        rho = visits.sum(0) / (H * visits[0].sum())
    doubt, mass = None, 1.0
    if rho is None or horizon is None:
        doubt = "the log is made of episodes, whose law is not stated; pass `horizon`, and `behaviour` or `rho`"
    if rho is not None:
        rho = checks.as_numbers("rho", rho, np.float64)
        checks.require_shape("rho", rho, mdp.shape, "[S, A]")
        checks.require_weights("rho", rho)
        mass = float((rho * mdp.allowed).sum())
        if not 0 < mass <= 1 + checks.SUM_TOLERANCE:
            raise InputError(f"rho sums to {mass:.8g}; for episodes it is E[visits] / horizon, with a sum in (0, 1].")
        rho = rho * mdp.allowed / mass
    return Evidence(counts, as_rho(mdp, rho)[0], min(mass, 1.0), len(lengths), H, True, doubt)


def _surprise(seen: Array, expected: Array) -> Array:
    """The Bernoulli divergence. By Chernoff's bound, a mean of n draws in [0, 1] has Pr[n kl > x] ≤ 2e^(−x)."""
    from scipy.special import rel_entr

    seen, expected = np.minimum(seen, 1), np.minimum(expected, 1 - 1e-15)
    return rel_entr(seen, expected) + rel_entr(1 - seen, 1 - expected)


def _odd_pair(evidence: Evidence) -> str | None:
    draws = evidence.n * evidence.horizon
    seen, expected = evidence.counts.visits / draws, evidence.mass * evidence.rho
    views = {"state {}, action {}": (seen, expected), "state {}": (seen.sum(1), expected.sum(1))}
    for place, (share, law) in (views | {"the whole log": (seen.sum(), expected.sum())}).items():
        surprise = np.asarray(evidence.n * _surprise(share, law))
        at = np.unravel_index(surprise.argmax(), surprise.shape)
        if surprise[at] > np.log(6 * seen.size / _FALSE_ALARM):
            return (
                f"the log was not drawn from rho: {place.format(*at)} has {share[at] * draws:,.0f} rows, "
                f"where rho expects {law[at] * draws:,.1f}; pass the true sampling law as `rho`"
            )
    return None


def _threshold(tests: int, visits: Array) -> Array:
    """Shares the false alarms among the tests and among all numbers of visits, which are random."""
    return np.log(2 * tests * np.maximum(visits, 1) * (visits + 1) / _FALSE_ALARM)


def _odd_order(data: Dataset, rho: Array) -> str | None:
    """An independent row begins where the last one led with chance at most max μ. A trajectory's always does.

    Rows that stay in their state are left out, since sorting a log chains those.
    """
    state, following = np.asarray(data.state), np.asarray(data.next_state)[:-1]
    moves = ~np.asarray(data.done)[:-1] & (following != state[:-1])
    number, chained = np.count_nonzero(moves), np.count_nonzero(moves & (following == state[1:]))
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
    expected = np.bincount(slot[: len(mdp.outcomes.pair)], mdp.outcomes.probability, len(cell))
    seen = np.bincount(slot[len(mdp.outcomes.pair) :], counts.outcomes.probability, len(cell))
    pair, target = np.divmod(cell, S + 1)
    visits = counts.visits.ravel()[pair]
    excess = visits * np.where(visits > 0, _surprise(seen, expected), 0) - _threshold(len(mdp.outcomes.pair), visits)
    k = excess.argmax()
    if excess[k] <= 0:
        return None
    return (
        f"the log does not follow the model: state {pair[k] // A}, action {pair[k] % A} leads to "
        f"{'an ending' if target[k] == S else f'state {target[k]}'} in {seen[k] * visits[k]:,.0f} of {visits[k]:,.0f} "
        f"rows, and with probability {expected[k]:.3g} in the model"
    )


def _odd_reward(mdp: MDP, counts: Counts, rewards: Array, span: Array) -> str | None:
    rounding = _REWARD_ROUNDING * abs(span).max()
    if rewards.min() < span[0] - rounding or rewards.max() > span[1] + rounding:
        return (
            f"the log's rewards run from {rewards.min():.6g} to {rewards.max():.6g}, outside [{span[0]:.6g}, "
            f"{span[1]:.6g}]; if rewards are noisy but bounded, declare their `reward_range`"
        )
    seen, visits = counts.outcomes.expectation(counts.outcomes.reward), counts.visits
    margin = (span[1] - span[0]) * np.sqrt(_threshold(visits.size, visits) / (2 * np.maximum(visits, 1))) + rounding
    for s, a in np.argwhere((abs(seen - mdp.mean_reward) > margin) & (visits > 0))[:1]:
        return (
            f"the log does not follow the model: state {s}, action {a} pays {seen[s, a]:.6g} on average over "
            f"{visits[s, a]:,.0f} rows, and {mdp.mean_reward[s, a]:.6g} in the model"
        )
    return None
