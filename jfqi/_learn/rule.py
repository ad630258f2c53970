"""The policy that a counted model suggests: by the textbook, or allowing for its noise."""

from typing import NamedTuple

import numpy as np

from jfqi._base import InputError
from jfqi._fqi.status import Status
from jfqi._learn.chain import Chain
from jfqi._learn.counted import Actions, ByPair, ByState, Counted
from jfqi._learn.posterior import Posterior, posterior
from jfqi._model.counts import Counts
from jfqi._model.labels import Labels
from jfqi._model.outcomes import Outcomes
from jfqi._planning.dispatch import plan_on_host
from jfqi._planning.host_planner import optimum
from jfqi._planning.steps import Verdict
from jfqi.regressors._table import CountedModel

_MOST_ROUNDS = 20
_ROUGH = 1e-6
_SETTLED = 1e-3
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
    S, A = cells.shape
    done = cells.target == S
    flat = (cells.state * A + cells.action).astype(np.int32)
    outcomes = Outcomes(flat[cells.pair], cells.target * ~done, model.moves.data, model.cell_reward, done, (S, A))
    counts = Counts(outcomes, cells.table(model.rows, 0), np.ones((S, A), bool), np.float64(0), labels=labels)
    answer = plan_on_host(optimum, CountedModel.of(counts, model.gamma, None).mdp)
    q, action, values = map(np.asarray, (*answer.extras[:2], answer.v))
    status = Status.DIVERGED if (answer.verdict > Verdict.SOLVED).any() else Status.CONVERGED
    return Plan(np.where(model.state_rows > 0, action, -1), q[cells.state, cells.action], values, status)


def careful_plan(model: Counted) -> Plan:
    """Without noise there is nothing to allow for, and the textbook's answer stands if it has one."""
    if not model.varies.any():
        try:
            plan = textbook_plan(model, Labels())
            if plan.status == Status.CONVERGED:
                return plan
        except InputError:
            pass
    return shrunk_plan(model)


def shrunk_plan(model: Counted, fixed: Actions | None = None) -> Plan:
    """Policy iteration on posterior means, or the posterior values of a `fixed` policy.

    A state's value is that of playing its action as far as that is trusted, and the logged ones otherwise. So it is
    always the value of some policy in the counted model, and cannot run away.
    """
    cells = model.cells
    chain = Chain(model, model.behaviour, _ROUGH)
    values = chain.values(model.reward)
    for _ in range(_MOST_ROUNDS):
        belief = posterior(model, values)
        action = _best(model, belief) if fixed is None else fixed
        own = belief.trust * cells.playing(action)
        chain = Chain(model, own + (1 - cells.by_state(own))[cells.state] * belief.pool, _ROUGH)
        earlier = values
        values = chain.values(model.reward, earlier)
        change = np.average(np.abs(values - earlier), weights=model.state_rows)
        if change <= _SETTLED * np.sqrt(np.average(belief.diversity, weights=model.rows)):
            break
    belief = posterior(model, values)
    action = _best(model, belief) if fixed is None else fixed
    is_unbounded = (chain.stopped[cells.state] & (chain.shares * model.reward != 0)).any()
    return Plan(action, belief.mean, values, Status.DIVERGED if is_unbounded else Status.CONVERGED)


def _best(model: Counted, belief: Posterior) -> Actions:
    """Ties go to the action with the most rows, and then to the lowest."""
    cells = model.cells
    merit = np.where(model.rows > 0, belief.mean, -np.inf)
    top = cells.highest(merit)[cells.state]
    rows = np.where(merit >= top - _TIE * np.abs(top), model.rows, 0)
    best = np.flatnonzero((rows == cells.highest(rows)[cells.state]) & (rows > 0))[::-1]
    action = np.full(cells.shape[0], -1, np.int32)
    action[cells.state[best]] = cells.action[best]
    return action
