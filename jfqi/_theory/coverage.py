"""Concentrability: how much likelier any policy can make a pair than the data does."""

import dataclasses

import numpy as np

from jfqi._base import Array, InputError, record
from jfqi._base.checks import as_count
from jfqi._base.precision import in_float64, is_concrete
from jfqi._base.progress import progress
from jfqi._model.mdp import MDP, as_rho, require_mdp
from jfqi._theory.reach import MAX_SWEPT_STATES, Steering, Sweep

MAX_HORIZON = 2**16
_FIRST_HORIZON, _LAST_HORIZON = 8, 4096
_TOLERANCE = 1e-6
# Limits in operations, not seconds, so that the bracket is the same on every machine.
_SWEEP_WORK, _STOPPING_WORK = 6e9, 1e9


@record
class Bracket:
    """Bounds on a quantity. Only `upper` may enter a guarantee."""

    lower: Array
    upper: Array


@record
class Coverage:
    """Concentrability, from m_t(s): the largest Pr[s_t = s] over all policies, stationary or not.

    Attributes:
        lower: A lower bound on C = sup over t, s and a of m_t(s) / ρ(s, a).
        upper: An upper bound on it.
        state: The form that divides by μ(s) = Σ_a ρ(s, a).
        per_step: c_t = max over pairs of m_t(s) / ρ(s, a) for t = 0 … H, `[H + 1]`.
        tail: Bounds c_t at every t > H.
        discounted: ((1 − γ)² Σ (t + 1) γᵗ √c_t)², which is at most C.
        reach: sup over t of m_t(s), `[S]`; 0 for terminal states.
        by_state: Each state's own C, `[S]`.
        worst_state: The state that gives `lower`; -1 if no state is ever acted in.
        worst_action: Its action with the least data.
        worst_time: The first time at which it is reached most; -1 if that is beyond H.
        uncovered: The reachable pairs that have no data, `[U, 2]`. Any one of them makes C infinite.
        slack: The rounding in the tail's certificate: m_t may pass `reach.upper` by this much for each step after H.
    """

    lower: Array
    upper: Array
    state: Bracket
    per_step: Array
    tail: Bracket
    discounted: Bracket
    reach: Bracket
    by_state: Bracket
    worst_state: Array
    worst_action: Array
    worst_time: Array
    uncovered: Array
    slack: Array

    @property
    def horizon(self) -> int:
        """H, the last time that was computed exactly."""
        return len(self.per_step) - 1

    def scaled(self, mass: float) -> "Coverage":
        """The coverage of `mass` × ρ."""
        ratios = {name: getattr(self, name) / mass for name in ("lower", "upper", "per_step")}
        for name in ("state", "tail", "discounted", "by_state"):
            ratios[name] = Bracket(getattr(self, name).lower / mass, getattr(self, name).upper / mass)
        return dataclasses.replace(self, **ratios)


@in_float64
def concentrability(mdp: MDP, rho: Array = None, *, horizon: int | None = None) -> Coverage:
    """Brackets the concentrability of ρ over all non-stationary policies and all times. Cannot be traced.

    Args:
        mdp: The model, with its start law.
        rho: The law of the data's pairs, `[S, A]`; by default uniform over the allowed ones.
        horizon: The last time to compute exactly. By default it doubles until the brackets close to six
            digits, or until a fixed amount of work is spent. Beyond 4,096 reachable states it is 1.

    >>> swap = MDP.from_arrays([[[0, 1]], [[1, 0]]], [[0], [0]], gamma=0.9, start=[0.75, 0.25])
    >>> coverage = concentrability(swap)
    >>> float(coverage.lower), float(coverage.upper)
    (1.5, 1.5)
    """
    require_mdp(mdp)
    if not is_concrete(mdp, rho):
        raise InputError("concentrability chooses its horizon from the values, so it cannot be traced.")
    rho, steering = np.asarray(as_rho(mdp, rho)[0]), Steering.of(mdp)
    sweep, size = Sweep(steering), len(steering.states)
    if horizon is not None and (as_count("horizon", horizon) > MAX_HORIZON or size > MAX_SWEPT_STATES):
        raise InputError(
            f"A horizon of {horizon:,} on {size:,} reachable states is over the limits of {MAX_HORIZON:,} steps "
            f"and {MAX_SWEPT_STATES:,} states. Leave it out, for a wider bracket."
        )
    last = int(horizon or min(_SWEEP_WORK // steering.sweep_work, _LAST_HORIZON))
    if size == 0:
        return _summarise(mdp, rho, sweep)
    if size > MAX_SWEPT_STATES or last < 1:
        sweep.first_step_only()
        return _summarise(mdp, rho, sweep)
    with progress(last, "concentrability", "step") as bar:
        while sweep.horizon < last:
            sweep.advance(min(max(2 * sweep.horizon, _FIRST_HORIZON), last))
            bar.update(sweep.horizon - bar.n)
            coverage = _summarise(mdp, rho, sweep)
            if horizon is None and _is_closed(coverage.reach).all() and _is_closed(coverage.discounted):
                return coverage
    attempts = int(_STOPPING_WORK // (size**3 / 4 + 5e6)) or 1
    still_open = np.flatnonzero(~_is_closed(coverage.reach)[steering.states])
    for target in still_open[np.argsort(-coverage.by_state.upper[steering.states[still_open]])][:attempts]:
        sweep.tighten(target, enough=coverage.reach.lower[steering.states[target]])
    return _summarise(mdp, rho, sweep)


def _is_closed(bracket: Bracket) -> Array:
    return bracket.upper <= bracket.lower * (1 + _TOLERANCE)


def _ratio(chance: Array, weight: Array) -> Array:
    """With 0 / 0 = 0."""
    with np.errstate(divide="ignore", over="ignore"):
        return chance / np.where(chance > 0, weight, 1)


def _summarise(mdp: MDP, rho: Array, sweep: Sweep) -> Coverage:
    states, chances, allowed = sweep.steering.states, np.array(sweep.chances), np.asarray(mdp.allowed)
    weights = np.where(allowed, rho, np.inf)
    scarcest, seen = weights.min(1)[states], chances.max(0)
    reach = (seen, np.maximum(seen, sweep.tail))

    def divided_by(weight: Array) -> list[Array]:
        # The graph decides which states are reachable, since a chance can underflow, or come after H.
        return [np.where(weight > 0, _ratio(chance, weight), np.inf) for chance in reach]

    def largest(ends: list[Array]) -> Bracket:
        return Bracket(*(end.max(initial=0) for end in ends))

    def on_all_states(values: Array) -> Array:
        return np.bincount(states, values, mdp.num_states)

    by_state = divided_by(scarcest)
    per_step = _ratio(chances, scarcest).max(1, initial=0)
    tail = largest([_ratio(np.minimum(sweep.floor, sweep.tail), scarcest), _ratio(sweep.tail, scarcest)])
    uncovered = np.argwhere((on_all_states(np.ones(len(states))) > 0)[:, None] & (weights == 0))
    gamma, overall = float(mdp.gamma), largest(by_state)
    if len(uncovered):
        discounted = Bracket(*[np.float64(np.inf) if gamma > 0 else per_step[0]] * 2)
    else:
        discounted = Bracket(*(min(_discount(per_step, c, gamma), overall.upper) for c in (tail.lower, tail.upper)))
    state = action = time = np.int64(-1)
    if len(states):
        worst = np.lexsort((states, -by_state[0]))[0]
        state, action = states[worst], weights[states[worst]].argmin()
        time = np.argmax(chances[:, worst] >= seen[worst] * (1 - 1e-12)) if seen[worst] > 0 else time
    return Coverage(
        lower=overall.lower,
        upper=overall.upper,
        state=largest(divided_by(rho.sum(1)[states])),
        per_step=per_step,
        tail=tail,
        discounted=discounted,
        reach=Bracket(*map(on_all_states, reach)),
        by_state=Bracket(*map(on_all_states, by_state)),
        worst_state=state,
        worst_action=action,
        worst_time=time,
        uncovered=uncovered,
        slack=np.float64(sweep.slack),
    )


def _discount(per_step: Array, tail: Array, gamma: float) -> Array:
    time, H = np.arange(len(per_step)), len(per_step) - 1
    later = gamma ** (H + 1) * (H + 2 - (H + 1) * gamma)
    return ((1 - gamma) ** 2 * ((time + 1) * gamma**time) @ np.sqrt(per_step) + later * np.sqrt(tail)) ** 2
