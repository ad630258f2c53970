"""The policy that a counted model suggests: by the textbook, or allowing for its noise."""

from typing import NamedTuple

import numpy as np

from jfqi._base import Bool, InputError
from jfqi._fqi.status import Status
from jfqi._learn.chain import Chain
from jfqi._learn.counted import Actions, ByPair, ByState, Counted
from jfqi._learn.posterior import Posterior, Prior
from jfqi._learn.textbook import clear_optimum, textbook_model
from jfqi._model.labels import Labels
from jfqi._planning.dispatch import plan_on_host
from jfqi._planning.host_planner import optimum
from jfqi._planning.steps import Verdict

_MOST_ROUNDS = 16
_LAST_ROUNDS = 4
_GIVEN_ROUNDS = 2
_MOST_REPAIRS = 100
# Rounds stop once the values move by this share of a usual gap between actions, and none by that of their range.
_SETTLED = 0.02
_LEAP = 0.25
# An action whose rows are trusted less than this share of what is usual adds more doubt than gain.
_LEAST_TRUST = 0.1
_ROUGH = 1e-7
_TIE = 1e-9


class Plan(NamedTuple):
    """A deterministic policy, with -1 in the states that have no rows, and the values that are claimed for it."""

    action: Actions
    q: ByPair
    values: ByState
    status: Status


def textbook_plan(model: Counted, labels: Labels) -> Plan:
    """The optimum of the counted model, as `Table` finds it."""
    cells = model.cells
    if quick := clear_optimum(model):
        return Plan(*quick, Status.CONVERGED)
    answer = plan_on_host(optimum, textbook_model(model, labels))
    q, action, values = map(np.asarray, (*answer.extras[:2], answer.v))
    status = Status.DIVERGED if (answer.verdict > Verdict.SOLVED).any() else Status.CONVERGED
    return Plan(np.where(model.state_rows > 0, action, -1), q[cells.state, cells.action], values, status)


def plan_for(model: Counted, textbook: bool = False) -> Plan:
    """Without noise there is nothing to allow for, so the textbook's answer stands then too, if it has one."""
    if (textbook or not model.varies.any()) and (plan := _sound_textbook_plan(model)):
        return plan
    return shrunk_plan(model)


def _sound_textbook_plan(model: Counted) -> Plan | None:
    """At γ = 1 the textbook may have no answer."""
    try:
        plan = textbook_plan(model, Labels())
    except InputError:
        return None
    return plan if plan.status == Status.CONVERGED else None


def fallback(model: Counted, action: Actions) -> int:
    """The commonest choice in the states that are seldom seen, which are the most like those never seen."""
    acts = action >= 0
    return int(np.bincount(action[acts], 1 / model.state_rows[acts]).argmax())


class _Round(NamedTuple):
    action: Actions
    shares: ByPair
    values: ByState
    total: float
    belief: Posterior


def shrunk_plan(model: Counted) -> Plan:
    """Policy iteration on the posterior.

    The value that is claimed for a state is that of playing its action as far as that is trusted, and the logged ones
    otherwise. So it is always the value of some policy in the counted model, and cannot run away.
    """
    latest, is_rising = _iterate(model, model.behaviour)
    if (is_rising or _is_lopsided(latest.belief)) and (plain := _sound_textbook_plan(model)):
        # Along a corridor, news of a far reward moves a few states in each round. The textbook's policy has it already.
        second, _ = _iterate(model, model.cells.playing(plain.action).astype(np.float64))
        latest = max(latest, second, key=lambda each: each.total)
    chain = Chain(model, latest.shares, _ROUGH)
    values = chain.values(model.reward, latest.values)
    action = latest.action
    if model.gamma == 1:
        action = _without_traps(model, action, latest.belief.merit, values)
    is_unbounded = (chain.stopped[model.cells.state] & (chain.shares * model.reward != 0)).any()
    q = Posterior.of(model, values, latest.belief.prior).mean
    return Plan(action, q, values, Status.DIVERGED if is_unbounded else Status.CONVERGED)


def shrunk_values(model: Counted, action: Actions) -> ByState:
    """The posterior values of a given policy, roughly: held-out rows will correct them."""
    values = Chain(model, model.behaviour, _ROUGH).values(model.reward)
    prior = None
    for _ in range(_GIVEN_ROUNDS):
        latest = _improve(model, values, prior, action)
        values = latest.values
        prior = latest.belief.prior
    return values


def _is_lopsided(belief: Posterior) -> bool:
    """Whether a few states hold nearly all the noise, so that it drowns what values that fade with distance say."""
    errors = belief.targets.raw_error[belief.targets.raw_error > 0]
    return bool(len(errors) and np.median(errors) < errors.mean() / 1000)


def _iterate(model: Counted, shares: ByPair) -> tuple[_Round, bool]:
    """Rounds from the values of `shares`. Also tells whether the values were still rising when the rounds ran out."""
    values = Chain(model, shares, _ROUGH).values(model.reward)
    prior = None
    rounds: list[_Round] = []
    for _ in range(_MOST_ROUNDS):
        latest = _improve(model, values, prior, None)
        rounds = [*rounds, latest][-_LAST_ROUNDS:]
        prior = latest.belief.prior
        change = np.abs(latest.values - values)
        values = latest.values
        is_slight = np.average(change, weights=model.state_rows) <= _SETTLED * np.sqrt(prior.usual_diversity)
        if is_slight and change.max() <= _LEAP * np.ptp(np.append(values, 0)):
            return latest, False
    # The prior moves with the values, so near ties can flip for ever.
    totals = [each.total for each in rounds]
    return rounds[np.argmax(totals)], bool((np.diff(totals) > 0).all())


def _improve(model: Counted, values: ByState, prior: Prior | None, fixed: Actions | None) -> _Round:
    """Chooses the actions of most merit, and solves for values that agree with that merit."""
    cells = model.cells
    # A policy has no rows to go by in a state that was never acted in, so it should keep away.
    wary = np.where(model.state_rows > 0, values, min(values.min(), 0))
    belief = Posterior.of(model, wary if fixed is None else values, prior)
    # The prior alone never moves a state off its commonest action: that could close a loop which the rows condemn.
    is_common = model.rows == cells.highest(model.rows)[cells.state]
    is_promising = cells.centred(belief.targets.mean, model.behaviour) > 0
    is_telling = belief.trust >= _LEAST_TRUST * np.average(belief.trust, weights=model.rows)
    is_eligible = (model.rows > 0) & (is_common | (is_promising & is_telling))
    action = _best(model, belief.merit, is_eligible) if fixed is None else fixed
    played = cells.playing(action)
    own = np.maximum(belief.trust, belief.targets.plainness(model)) * played
    shares = own + (1 - cells.by_state(own))[cells.state] * model.behaviour
    bonus = cells.by_state(played * belief.merit - shares * model.backup(values)) * (fixed is None)
    values = Chain(model, shares, _ROUGH).values(model.reward + bonus[cells.state], values)
    return _Round(action, shares, values, values @ model.state_rows, belief)


def _best(model: Counted, merit: ByPair, eligible: Bool[np.ndarray, " P"]) -> Actions:
    """Ties go to the action with the most rows, and then to the lowest. A state with none eligible gets -1."""
    cells = model.cells
    top = cells.highest(np.where(eligible, merit, -np.inf))[cells.state]
    rows = model.rows * (eligible & (merit >= top - _TIE * np.abs(top)))
    best = np.flatnonzero((rows == cells.highest(rows)[cells.state]) & (rows > 0))
    best = best[np.diff(cells.state[best], prepend=-1) > 0]
    action = np.full(cells.shape[0], -1, np.int32)
    action[cells.state[best]] = cells.action[best]
    return action


def _without_traps(model: Counted, action: Actions, merit: ByPair, values: ByState) -> Actions:
    """At γ = 1 a loop can tie with the way out of it. Gives each loop that falls short the best exit that it has."""
    cells = model.cells
    for _ in range(_MOST_REPAIRS):
        played = cells.playing(action)
        traps = np.append(Chain(model, played.astype(np.float64)).traps[:-1], np.int32(-1))
        trap = traps[cells.state]
        falls_short = np.bincount(trap + 1, played & ((model.reward < 0) | (values[cells.state] > 0)))[trap + 1] > 0
        leaves = cells.by_pair(model.moves.data * (traps[cells.target] != trap[cells.pair])) > 0
        exits = np.flatnonzero((trap >= 0) & falls_short & leaves & ~played)
        if not len(exits):
            break
        exits = exits[np.argsort((values[cells.state] - merit)[exits], kind="stable")]
        exits = exits[np.unique(trap[exits], return_index=True)[1]]
        action = action.copy()
        action[cells.state[exits]] = cells.action[exits]
    return action
