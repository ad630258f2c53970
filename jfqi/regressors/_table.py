"""One value for each pair: FQI is then value iteration on the counted model."""

import dataclasses
from typing import Any

import numpy as np

from jfqi._base import Array, checks, record, static
from jfqi._base.loops import segment_sum
from jfqi._base.precision import is_concrete, namespace
from jfqi._fqi.fitter import Fitter, Learner, Rules
from jfqi._fqi.functions import QFunction, first_table
from jfqi._fqi.loop import RELATIVE_TOLERANCE
from jfqi._fqi.result import Fit
from jfqi._model.bellman import Bellman
from jfqi._model.counts import Counts, count, table_shape
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP
from jfqi._model.planning import evaluate, solve
from jfqi._model.policy import TablePolicy, shares_on

_LARGE = 2**18


@dataclasses.dataclass(frozen=True)
class Table(Learner):
    """The mean target of each pair of ids. It takes a log or its `count`, and contracts by γ.

    An untried action has the value -inf: it is never preferred and never enters a max. A state that is reached
    but never acted in has the value `floor`, as has an untried action that an evaluated policy plays.

    With 262,144 or more distinct outcomes, a run without `keep` that has enough iterations to be sure of
    converging jumps ahead by policy iteration; `steps` and `residuals` then count from there.

    Args:
        floor: By default the lowest possible value, min(r, r / (1 − γ)), where r is the least mean reward of
            any (s, a, s′). At γ = 1 with a negative reward there is none, and a log that needs it is refused.

    >>> import jfqi
    >>> log = jfqi.Dataset(state=[0, 1], action=[1, 0], reward=[-1.0, 2.0], next_state=[1, 1], done=[0, 1])
    >>> jfqi.fqi(Table(), log, gamma=0.5, iterations=100).q.tolist()
    [[-inf, 0.0], [2.0, -inf]]
    """

    floor: float | None = None

    def bind(self, data: Dataset | Counts, gamma: Array, policy: Any = None) -> "TableFitter":
        counts = count(data, _shape_with_policy(data, policy))
        mdp = counts.as_mdp(gamma)
        shares = None if policy is None else shares_on(mdp, policy)
        xp = namespace(mdp, shares)
        tried = counts.visits > 0
        guessed = ~tried.any(1, keepdims=True) & mdp.allowed if shares is None else ~tried & (shares > 0)
        # In the counted model an untried pair ends at once, so its value is what it pays.
        mean_reward = xp.where(guessed, self._floor(mdp, guessed), mdp.mean_reward)
        mdp = dataclasses.replace(mdp, mean_reward=mean_reward, allowed=tried | guessed)
        # A contraction has no cycles to look for.
        memory = 1 if is_concrete(mdp.gamma) and mdp.gamma < 1 else 64
        return TableFitter(Bellman.of(mdp, shares=shares), guessed, shares, mdp, memory)

    def _floor(self, mdp: MDP, guessed: Array) -> Array:
        if self.floor is not None:
            floor = checks.as_numbers("floor", self.floor, np.float64)
            checks.require_shape("floor", floor, (), "one number")
            checks.require_finite("floor", floor)
            return floor
        outcomes, gamma, xp = mdp.outcomes, mdp.gamma, namespace(mdp, guessed)
        least = xp.where(outcomes.probability > 0, outcomes.reward, np.inf).min()
        with np.errstate(over="ignore"):
            floor = xp.minimum(least, least / xp.where(gamma < 1, 1 - gamma, 1))
        if is_concrete(gamma) and gamma < 1:
            return floor
        reached = segment_sum(xp.where(outcomes.done, 0, outcomes.probability), outcomes.next_state, len(guessed)) > 0
        valid = checks.require(
            ~(guessed.any(1) & (reached | (mdp.start > 0)) & (gamma == 1) & (least < 0)),
            lambda state: (
                f"The value of state {state} needs an action that the log never takes there, and at gamma 1 with "
                "negative rewards no value is the lowest. Mark the endings as done, use gamma below 1, or "
                "give a value with Table(floor=...)."
            ),
        )
        return xp.where(valid, floor, np.nan)


def _shape_with_policy(data: Any, policy: Any) -> tuple[int, int] | None:
    """Held-out rows may lack the last states and actions of the policy that they score."""
    if policy is None or not isinstance(data, Dataset) or data.allowed is not None or not is_concrete(data, policy):
        return None
    states, actions = table_shape(data)
    table = policy.policy if isinstance(policy, Fit) else policy.table if isinstance(policy, TablePolicy) else ()
    states = max(states, len(table))
    chosen = policy.choose(np.arange(states, dtype=np.int32))
    return states, max(actions, chosen.shape[1] if chosen.ndim == 2 else int(checks.as_ids("policy", chosen).max()) + 1)


@record
class TableFitter(Fitter):
    """An iterate is a table, with 0 on the pairs that are not allowed.

    Attributes:
        bellman: Of the counted model, in which only tried and `guessed` pairs are allowed.
        guessed: The untried pairs whose value is needed, `[S, A]`.
        shares: The policy that is evaluated, `[S, A]`, or None.
        mdp: That model.
    """

    bellman: Bellman
    guessed: Array
    shares: Array
    mdp: Any
    memory: int = static()

    @property
    def rules(self) -> Rules:
        valid = (self.bellman.gamma >= 0) & (abs(self.bellman.mean_reward) < np.inf).all()
        return Rules(valid, self.bellman.gamma, self.memory)

    def start(self, init: Any) -> Array:
        table = first_table(init, self.bellman.allowed, self.mdp.labels)
        xp = namespace(table, self.bellman)
        return xp.where(self.guessed, self.bellman.mean_reward, xp.where(self.bellman.allowed, table, 0))

    def shortcut(self, first: Array, iterations: int, tolerance: Array) -> Array:
        """The fixed point by policy iteration, if the table is large and the run is sure to reach it; else f₀."""
        mdp, gamma = self.mdp, self.bellman.gamma
        if not is_concrete(self, first, tolerance) or len(mdp.outcomes.pair) < _LARGE or gamma == 1:
            return first
        reward_size = abs(mdp.mean_reward).max()
        tolerance = RELATIVE_TOLERANCE * reward_size if tolerance is None else tolerance
        if not gamma**iterations * (abs(first).max() + reward_size / (1 - gamma)) < tolerance:
            return first
        q = solve(mdp).q if self.shares is None else evaluate(mdp, self.shares).q
        return np.where(mdp.allowed, q, 0)

    def for_loop(self) -> "TableFitter":
        return dataclasses.replace(self, mdp=None)

    def step(self, table: Array) -> Array:
        return self.bellman(table)

    def watch(self, table: Array) -> Array:
        return table

    def finish(self, table: Array) -> QFunction:
        return QFunction.of_table(table, self.bellman.allowed, self.mdp.labels)
