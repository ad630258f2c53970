"""Concentrability: how much likelier any policy can make a pair than the data does."""

import dataclasses
from typing import Any

import numpy as np

from jfqi._base import EPS, ArrayLike, Float, Int, checks, record
from jfqi._base.loops import segment_max, segment_sum
from jfqi._base.precision import in_float64
from jfqi._base.progress import progress
from jfqi._base.records import describe
from jfqi._base.types import QTable
from jfqi._model.mdp import MDP, as_rho, require_mdp
from jfqi._model.policy import PolicyLike, chain_of, shares_if_any
from jfqi._theory.reach import MAX_SWEPT_STATES, Exits, Steering
from jfqi._theory.series import Series

MAX_HORIZON = 2**16
_FIRST_HORIZON = 8
_LAST_HORIZON = 4096
# A limit in operations, not seconds, so that the bracket is the same on every machine.
_MOST_WORK = 6e9
# Smaller chances are dropped from a sweep, since subnormal numbers are slow. The upper ends allow for that.
_NEGLIGIBLE = 1e-150


@record
class Bracket[End: (float, np.ndarray)]:
    """Bounds on a quantity. Only `upper` may enter a guarantee."""

    lower: End
    upper: End


@record
class Coverage:
    """Concentrability, from m_t(s): the largest Pr[s_t = s] over all policies, stationary or not.

    For one `policy`, m_t is its own law, m_t(s) / ρ(s, a) is weighted by π(a | s), and only its pairs need data.

    Attributes:
        lower: A lower bound on C = sup over t, s and a of m_t(s) / ρ(s, a).
        upper: An upper bound on it.
        state: The form that divides by μ(s) = Σ_a ρ(s, a).
        per_step: c_t = max over pairs of m_t(s) / ρ(s, a) for t = 0 … H.
        tail: Bounds c_t at every t > H.
        discounted: ((1 − γ)² Σ (t + 1) γᵗ √c_t)², which is at most C.
        reach: sup over t of m_t(s); 0 for terminal states.
        by_state: Each state's own C.
        worst_state: The state that gives `lower`; -1 if no state is ever acted in.
        worst_action: Its action with the least data.
        worst_time: The first time at which it is reached most; -1 if that is beyond H.
        uncovered: The reachable pairs that have no data. Any one of them makes C infinite.
        survival: Bounds on σ_t, the largest chance that an episode is still going at time t: `.at(t)`.
        slack: The share by which every upper end has been raised, so that it holds in spite of rounding.
    """

    lower: float
    upper: float
    state: Bracket[float]
    per_step: Float[np.ndarray, " H+1"]
    tail: Bracket[float]
    discounted: Bracket[float]
    reach: Bracket[np.ndarray]
    by_state: Bracket[np.ndarray]
    worst_state: int
    worst_action: int
    worst_time: int
    uncovered: Int[np.ndarray, "U 2"]
    survival: Series
    slack: float

    def __repr__(self) -> str:
        return describe(self, ("lower", "upper", "worst_state", "worst_action", "worst_time", "horizon"))

    @property
    def horizon(self) -> int:
        """H, the last time that was computed exactly."""
        return len(self.per_step) - 1

    @property
    def by_time(self) -> Series:
        """Upper bounds on c_t for all t."""
        return Series(np.minimum(self.per_step * (1 + self.slack), self.upper), self.tail.upper, 1.0)


@in_float64
def concentrability(
    mdp: MDP, rho: ArrayLike | None = None, *, policy: PolicyLike | None = None, horizon: int | None = None
) -> Coverage:
    """Brackets the concentrability of ρ over all non-stationary policies and all times. Cannot be traced.

    Args:
        mdp: The model, with its start law.
        rho: The law of the data's pairs, `[S, A]`; by default uniform over the allowed ones.
        policy: Asks for the coverage of this one stationary policy instead.
        horizon: The last time to compute exactly. By default it doubles until the brackets close to six
            digits, or until a fixed amount of work is spent. Beyond 4,096 reachable states it is 1.

    >>> swap = MDP.from_arrays([[[0, 1]], [[1, 0]]], [[0], [0]], gamma=0.9, start=[0.75, 0.25])
    >>> concentrability(swap, horizon=2)
    Coverage(lower=1.5, upper=1.5, worst_state=0, worst_action=0, worst_time=0, horizon=2)
    """
    require_mdp(mdp)
    checks.require_concrete("concentrability chooses its horizon from the values", mdp, rho, policy)
    return coverage_of(mdp, as_rho(mdp, rho)[0], horizon, shares_if_any(mdp, policy))


def coverage_of(mdp: MDP, rho: QTable, horizon: int | None = None, shares: QTable | None = None) -> Coverage:
    """`concentrability` for checked weights, whose sum may be below 1."""
    steering, states = Steering.of(mdp if shares is None else chain_of(mdp, shares))
    size = len(states)
    start = np.asarray(mdp.start, np.float64)[states]
    played = np.asarray(mdp.allowed if shares is None else shares, np.float64)
    room = np.divide(np.asarray(rho), played, out=np.full(mdp.shape, np.inf), where=played > 0)
    survival = steering.survival(start, float(mdp.gamma))
    sweep = _Sweep(mdp, np.asarray(rho), room, states, steering.rounding, survival, [start])
    last = int(min(_MOST_WORK // max(steering.work, 1), _LAST_HORIZON))
    if horizon is not None:
        last = checks.as_count("horizon", horizon)
        mend = "Leave `horizon` out, for a wider bracket."
        checks.require_at_most("horizon", last, MAX_HORIZON, mend)
        checks.require_at_most("The number of reachable states", size, MAX_SWEPT_STATES, mend)
    if not (0 < size <= MAX_SWEPT_STATES and last):
        # W₁ is as sparse as P, and no later W passes its largest entry.
        rows = steering.rows.tocoo()
        move, slot = np.unique(steering.owner[rows.row] * size + rows.col, return_inverse=True)
        likeliest = segment_max(rows.data, slot, len(move))
        sweep.chances.append(segment_sum(start[move // size] * likeliest, move % size, size))
        return sweep.summary(0 * start, segment_max(likeliest, move % size, size))
    exits = Exits.of(steering)
    W = np.eye(size)
    live = np.arange(size)
    seen = start
    scarcest = room[states].min(1)

    def spread_out(values: np.ndarray) -> np.ndarray:
        return np.bincount(live, values, size)

    with progress(last, "concentrability", "step") as bar:
        for time in range(1, last + 1):
            W = steering.apply(W)
            sweep.chances.append(spread_out(start @ W))
            seen = np.maximum(seen, sweep.chances[-1])
            if time % _FIRST_HORIZON == 0:
                kept = ~_is_settled(W, seen[live], scarcest[live])
                W = W.compress(kept, 1)
                live = live[kept]
            bar.update()
            if time < last and (time < _FIRST_HORIZON or time.bit_count() > 1):
                continue
            W[W < _NEGLIGIBLE] = 0
            coverage = sweep.summary(0 * start, spread_out(W.max(0)))
            # Where no policy can go on for ever, W dies out, and more sweeps serve better.
            if time == last or (horizon is None and exits.can_stay.any() and not _is_closed(coverage)):
                lower, upper = np.tensordot(start, exits.bracket(W, max(time // 4 // exits.period, 8)), (0, 1))
                coverage = sweep.summary(spread_out(lower.min(0)), spread_out(upper.max(0)))
            if horizon is None and _is_closed(coverage):
                break
    return coverage


def _is_settled(W: Float[np.ndarray, "n M"], seen: np.ndarray, scarcest: np.ndarray) -> np.ndarray:
    """The targets that can never again pass their own record, nor the ratio of one other target. U is monotone."""
    ratios = W / np.where(scarcest > 0, scarcest, np.inf)
    leader = ratios.sum(0).argmax()
    settled = (scarcest > 0) & (W.max(0) <= seen) & (ratios <= ratios[:, [leader]]).all(0)
    settled[leader] = False
    return settled


def _is_closed(coverage: Coverage) -> bool:
    ends = (coverage.reach, coverage.discounted)
    return all(np.all(bracket.upper <= bracket.lower * (1 + 1e-6) + 1e-100) for bracket in ends)


@dataclasses.dataclass(frozen=True)
class _Sweep:
    """`chances` holds m_t for t = 0 … H on the reachable `states`, while they matter. `room` is ρ ÷ π, or ρ."""

    mdp: MDP
    rho: Float[np.ndarray, "S A"]
    room: Float[np.ndarray, "S A"]
    states: Int[np.ndarray, " n"]
    rounding: float
    survival: Series
    chances: list

    @np.errstate(divide="ignore", over="ignore")
    def summary(self, floor: np.ndarray, ceiling: ArrayLike) -> Coverage:
        """The coverage, given that `floor` ≤ m_t ≤ `ceiling` for all t > H, up to rounding."""
        states = self.states
        chances = np.array(self.chances)
        weights = self.room[states]
        scarcest = weights.min(1)
        # Each sweep rounds once. So do the start law, the mean under it, and the scaling of ρ.
        slack = np.expm1(len(chances) * self.rounding + EPS * (len(states) + 64))

        def raised(chance: ArrayLike) -> np.ndarray:
            return np.multiply(chance, 1 + slack) + 64 * _NEGLIGIBLE

        def worst_ratio(chance: np.ndarray) -> Any:
            return (chance / np.where(chance > 0, scarcest, 1)).max(-1, initial=0)

        def on_all_states(values: np.ndarray) -> np.ndarray:
            return np.bincount(states, values, self.mdp.num_states)

        def reach_over(weight: np.ndarray) -> Bracket[np.ndarray]:
            # The graph decides which states are reachable, since a chance can underflow, or come after H.
            lower = np.where(weight > 0, seen, 1) / weight
            return Bracket(on_all_states(lower), on_all_states(most / weight))

        seen = chances.max(0)
        most = raised(np.maximum(seen, ceiling))
        by_state = reach_over(scarcest)
        by_mu = reach_over(self.rho[states].sum(1))
        per_step = worst_ratio(chances)
        tail = Bracket(worst_ratio(floor), worst_ratio(raised(ceiling)))
        uncovered = np.argwhere((on_all_states(most) > 0)[:, None] & (self.room == 0))
        gamma = float(self.mdp.gamma)
        if gamma == 0:
            discounted = Bracket(per_step[0], per_step[0] * (1 + slack))
        elif by_state.upper.max() == np.inf:
            discounted = Bracket(np.inf, np.inf)
        else:
            upper = _discount(worst_ratio(raised(chances)), tail.upper, gamma)
            discounted = Bracket(_discount(per_step, tail.lower, gamma), min(upper, by_state.upper.max()))
        state = action = time = -1
        if len(states):
            worst = np.lexsort((states, -by_state.lower[states]))[0]
            state = int(states[worst])
            action = int(weights[worst].argmin())
            time = int(np.argmax(chances[:, worst] >= seen[worst] * (1 - 1e-12))) if seen[worst] > 0 else -1
        return Coverage(
            lower=by_state.lower.max(),
            upper=by_state.upper.max(),
            state=Bracket(by_mu.lower.max(), by_mu.upper.max()),
            per_step=per_step,
            tail=tail,
            discounted=discounted,
            reach=Bracket(on_all_states(seen), on_all_states(np.minimum(most, 1))),
            by_state=by_state,
            worst_state=state,
            worst_action=action,
            worst_time=time,
            uncovered=uncovered,
            survival=self.survival,
            slack=slack,
        )


def _discount(per_step: Float[np.ndarray, " H+1"], tail: float, gamma: float) -> float:
    time = np.arange(len(per_step))
    later = gamma ** len(time) * (1 + len(time) * (1 - gamma))
    return ((1 - gamma) ** 2 * ((time + 1) * gamma**time) @ np.sqrt(per_step) + later * np.sqrt(tail)) ** 2
