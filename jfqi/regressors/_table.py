"""One value for each pair: FQI is then value iteration on the counted model."""

import dataclasses
from typing import Self

import jax
import numpy as np

from jfqi._base import Array, ArrayLike, Flag, Float, InputError, Int, Scalar, checks, record, static
from jfqi._base.loops import branch, bucket, loop, pad_rows, segment_max, segment_sum, spoil
from jfqi._base.precision import as_array, is_concrete, namespace, rounding_of
from jfqi._base.types import PairMask, QTable
from jfqi._fqi.fitter import Fitter, Learner, Rules
from jfqi._fqi.functions import QFunction, QLike, first_table
from jfqi._fqi.loop import RELATIVE_TOLERANCE
from jfqi._model.bellman import Bellman, all_finite, on_allowed
from jfqi._model.counts import Counts, count, table_shape
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP
from jfqi._model.policy import Policy, shares_on
from jfqi._model.ranges import lowest_return
from jfqi._planning.planning import evaluate, solve

# A loop with no way out is believed once it has this many rows.
LEAST_LOOP_ROWS = 5
_LARGE = 2**18
_LONGEST_CYCLE = 64


@dataclasses.dataclass(frozen=True)
class Table(Learner):
    """The mean target of each pair of ids. It takes a log or its `count`, and contracts by γ.

    An untried action has the value -inf: it is never preferred and never enters a max. A state that is reached
    but never acted in has the value `floor`.

    When a policy is evaluated and no `floor` is given, nothing has the lowest value. A state's logged actions stand in
    for an untried one, and a state that is never acted in has the value that all the rows have together.

    With 262,144 or more distinct outcomes, a run without `keep` that has enough iterations to be sure of
    converging jumps ahead by policy iteration; `steps` and `residuals` then count from there.

    Args:
        floor: By default the lowest possible value, min(r, r / (1 − γ)), where r is the least mean reward of
            any (s, a, s′) in the state's connected part of the log. At γ = 1 with a negative r there is none,
            and a log that needs it is refused.

    >>> import jfqi
    >>> log = jfqi.Dataset(state=[0, 1], action=[1, 0], reward=[-1.0, 2.0], next_state=[1, 1], done=[0, 1])
    >>> jfqi.fqi(Table(), log, gamma=0.5, iterations=100).q.tolist()
    [[-inf, 0.0], [2.0, -inf]]
    """

    floor: float | None = None

    def bind(self, data: Dataset | Counts, gamma: ArrayLike, policy: Policy | None = None) -> TableFitter:
        counts = count(data) if policy is None else _count_beside(policy, data)
        counted = CountedModel.of(counts, gamma, self.floor, policy)
        # A contraction has no cycles to look for.
        contracts = is_concrete(counted.mdp.gamma) and counted.mdp.gamma < 1
        return TableFitter(counted.padded_backup(), counted, 1 if contracts else _LONGEST_CYCLE)


def _count_beside(policy: Policy, data: Dataset | Counts) -> Counts:
    """Held-out rows may lack some of the actions, and the last state ids, of the policy that they score."""
    states, actions = table_shape(data)
    own = policy.labels or data.labels
    if (data.labels.actions.find(own.actions) >= 0).any() and data.labels.actions:
        labels = dataclasses.replace(data.labels, actions=data.labels.actions.union(own.actions))
        return count(data.in_ids_of(labels, (states, len(labels.actions)), "The log"))
    if data.allowed is not None or not is_concrete(data, policy) or own != data.labels:
        return count(data)
    states = max(states, policy.num_states)
    chosen = policy.choose(np.arange(states, dtype=np.int32))
    played = chosen.shape[1] if chosen.ndim == 2 else int(checks.as_ids("policy", chosen).max()) + 1
    return count(data, (states, max(actions, played)))


@record
class CountedModel:
    """A counted model in which only tried and `guessed` pairs are allowed.

    Attributes:
        guessed: The untried pairs whose value is needed. Each pays the floor, and ends.
        shares: The policy that is evaluated, if any, after the logged actions have stood in.
        replaced: The pairs that they stand in for.
        logged: Their shares in each state.
    """

    mdp: MDP
    guessed: PairMask
    shares: QTable | None
    replaced: PairMask | None = None
    logged: QTable | None = None

    @classmethod
    def of(cls, counts: Counts, gamma: ArrayLike, floor: ArrayLike | None, policy: Policy | None = None) -> Self:
        mdp = counts.as_mdp(gamma)
        tried = counts.visits > 0
        shares = None if policy is None else shares_on(mdp, policy)
        if shares is not None and floor is None:
            return cls._standing_in(mdp, counts, shares)
        guessed = ~tried.any(1, keepdims=True) & mdp.allowed if shares is None else ~tried & (shares > 0)
        if floor is None:
            floor = _lowest_values(mdp, guessed)[:, None]
        else:
            floor = checks.as_numbers("floor", floor, np.float64)
            checks.require_shape("floor", floor, (), "one number")
            checks.require_finite("floor", floor)
        mean_reward = namespace(mdp, guessed, floor).where(guessed, floor, mdp.mean_reward)
        return cls(dataclasses.replace(mdp, mean_reward=mean_reward, allowed=tried | guessed), guessed, shares)

    @classmethod
    def _standing_in(cls, mdp: MDP, counts: Counts, shares: QTable) -> Self:
        xp = namespace(mdp, shares)
        visits = xp.where(_is_accident(counts), 0, counts.visits)
        total = visits.sum(1, keepdims=True)
        logged = visits / xp.maximum(total, 1)
        lacking = (visits == 0) & (shares > 0)
        replaced = lacking & (total > 0)
        guessed = lacking & (total == 0)
        shares = xp.where(replaced, 0, shares) + (shares * replaced).sum(1, keepdims=True) * logged
        guess = _usual_values(mdp, counts, guessed)[:, None]
        mean_reward = xp.where(guessed, guess, mdp.mean_reward)
        mdp = dataclasses.replace(mdp, mean_reward=mean_reward, allowed=(visits > 0) | guessed)
        return cls(mdp, guessed, shares, replaced, logged)

    def as_function(self, table: QTable) -> QFunction:
        mdp = self.mdp
        if self.replaced is None or self.logged is None:
            return QFunction.of_table(table, mdp.allowed, mdp.labels)
        table = namespace(table, self).where(self.replaced, (self.logged * table).sum(1, keepdims=True), table)
        return QFunction.of_table(table, mdp.allowed | self.replaced, mdp.labels)

    @property
    def valid(self) -> Flag:
        return self.mdp.valid & all_finite(self.mdp.mean_reward, self.mdp.allowed)

    def first(self, init: QLike | None) -> QTable:
        table = first_table(init, self.mdp.allowed, self.mdp.labels)
        return namespace(table, self).where(self.guessed, self.mdp.mean_reward, table)

    def padded_backup(self) -> Bellman:
        """Unless the model is large, terminal states are added, so that models of similar size share a compilation."""
        mdp = self.mdp
        states = bucket(mdp.num_states)
        if states == mdp.num_states or len(mdp.outcomes.pair) >= _LARGE:
            return Bellman.of(mdp, shares=self.shares)
        shape = (states, mdp.num_actions)
        outcomes = mdp.outcomes.cached(shape, lambda: dataclasses.replace(mdp.outcomes, shape=shape))
        tables = (mdp.mean_reward, mdp.allowed, mdp.start, self.shares)
        mean_reward, allowed, start, shares = jax.tree.map(lambda table: pad_rows(table, states, 0), tables)
        return Bellman.of(MDP(outcomes, mean_reward, allowed, start, mdp.gamma), shares=shares)


def _is_accident(counts: Counts) -> PairMask:
    """In a log with noise, the pairs whose few rows all stay put, where other pairs leave. Each would be a trap."""
    outcomes = counts.outcomes
    leaves = outcomes.expectation(outcomes.done | (outcomes.next_state != outcomes.pair // outcomes.shape[1])) > 0
    is_noisy = ((outcomes.probability > 0) & (outcomes.probability < 1)).any()
    return is_noisy & ~leaves & (counts.visits < LEAST_LOOP_ROWS) & leaves.any(1, keepdims=True)


def _usual_values(mdp: MDP, counts: Counts, guessed: PairMask) -> Float[Array, " S"]:
    """The mean return of the rows in each state's part of the log; in no part, that of the whole."""
    if is_concrete(guessed) and not guessed.any():
        return np.zeros(mdp.num_states)
    xp = namespace(mdp, counts, guessed)
    part = _parts_of(mdp)

    def in_part(table: Scalar) -> Float[Array, " S"]:
        return segment_sum((counts.visits * table).sum(1), part, len(part))[part]

    def total(table: QTable) -> Float[Array, " S"]:
        return xp.where(in_part(1.0) > 0, in_part(table), (counts.visits * table).sum())

    leak = total(1 - mdp.gamma + mdp.gamma * mdp.outcomes.expectation(mdp.outcomes.done))
    usual = total(mdp.mean_reward) / xp.where(leak > 0, leak, 1)
    return xp.where(leak > 0, usual, _lowest_values(mdp, guessed & (leak == 0)[:, None]))


def _parts_of(mdp: MDP) -> Int[Array, " S"]:
    outcomes = mdp.outcomes
    state = outcomes.pair // mdp.num_actions
    moves = (outcomes.probability > 0) & ~outcomes.done
    return _connected_parts(state, namespace(outcomes).where(moves, outcomes.next_state, state), mdp.num_states)


def _lowest_values(mdp: MDP, guessed: PairMask) -> Float[Array, " S"]:
    """The lowest return that the rewards in each state's part of the log allow; in no part, those of the whole."""
    if is_concrete(guessed) and not guessed.any():
        return np.zeros(mdp.num_states)
    outcomes = mdp.outcomes
    xp = namespace(outcomes)
    state = outcomes.pair // mdp.num_actions
    seen = outcomes.probability > 0
    part = _parts_of(mdp)
    rewards = xp.where(seen, outcomes.reward, np.inf)
    least = xp.full(len(part), np.inf)
    if xp is np:
        np.minimum.at(least, part[state], rewards)
    else:
        least = least.at[part[state]].min(rewards)
    is_logged = least[part] < np.inf
    least = xp.where(is_logged, least[part], rewards.min())
    is_bounded = (mdp.gamma != 1) | (least >= 0)
    valid = checks.require(
        is_bounded | ~(is_logged & guessed.any(1)),
        lambda state: (
            f"The value of state {mdp.labels.states[state]} needs an action that the log never takes there, and at "
            "gamma 1 with negative rewards no value is the lowest. Mark the endings as done, use gamma below 1, or "
            "give a value in Python with Table(floor=...)."
        ),
    )
    return spoil(valid, namespace(mdp).where(is_bounded, lowest_return(least, least, mdp.gamma), least))


def _connected_parts(source: Int[Array, " K"], target: Int[Array, " K"], states: int) -> Int[Array, " S"]:
    """For each state, the highest that moves join it to, in either direction. Unlike SciPy's, this can be traced."""
    xp = namespace(source, target)

    def join(part: Array) -> Array:
        low = xp.minimum(part[source], part[target])
        high = xp.maximum(part[source], part[target])
        part = xp.maximum(part, segment_max(high, low, states))
        return part[part]

    return loop(lambda part: (part[source] != part[target]).any(), join, join(xp.arange(states, dtype=np.int32)))


@record
class TableFitter(Fitter[QTable]):
    """An iterate is a table with as many rows as `backup`, and 0 on the pairs that are not allowed."""

    backup: Bellman
    _counted: CountedModel | None
    memory: int = static()

    @property
    def counted(self) -> CountedModel:
        assert self._counted is not None
        return self._counted

    @property
    def rules(self) -> Rules:
        valid = (self.backup.gamma >= 0) & all_finite(self.backup.mean_reward, self.backup.allowed)
        return Rules(valid, self.backup.gamma, self.memory)

    def start(self, init: QLike | None) -> QTable:
        return pad_rows(self.counted.first(init), len(self.backup.allowed), 0)

    def shortcut(self, first: QTable, iterations: int, tolerance: Array | None) -> QTable:
        """The fixed point by policy iteration, if the table is large and the run is sure to reach it; else f₀."""
        mdp = self.counted.mdp
        if not is_concrete(self, first, tolerance) or len(mdp.outcomes.pair) < _LARGE or mdp.gamma == 1:
            return first
        sizes = np.abs(mdp.mean_reward)
        distance = np.abs(first).max() + sizes.max() / (1 - mdp.gamma)
        # The smallest values must have settled too.
        default = RELATIVE_TOLERANCE * sizes.min(where=sizes > 0, initial=sizes.max())
        if not mdp.gamma**iterations * distance < (default if tolerance is None else tolerance):
            return first
        shares = self.counted.shares
        return on_allowed(np.asarray(solve(mdp).q if shares is None else evaluate(mdp, shares).q), mdp.allowed)

    def at_rest(self, iterate: QTable, converged: Flag) -> QTable:
        """At γ = 1, a loop that pays 0 keeps any value that it is given, and ties with the way to an ending."""
        mdp = self.counted.mdp
        if self.counted.shares is not None or (is_concrete(mdp.gamma) and mdp.gamma < 1):
            return iterate

        def optimum() -> QTable:
            best = solve(mdp)
            xp = namespace(best)
            is_chosen = as_array(best.policy)[:, None] == np.arange(mdp.num_actions)[None]
            q = on_allowed(best.q, mdp.allowed)
            value = xp.where(is_chosen, q, 0).sum(1, keepdims=True)
            is_earlier = xp.cumsum(is_chosen, 1) == 0
            # A tie goes to the lowest action, so those below the optimal one must fall short, also in float32.
            shortfall = rounding_of(mdp) * abs(value) + float(np.finfo(np.float32).tiny)
            q = xp.minimum(q, xp.where(is_earlier, value - shortfall, value))
            return xp.where((best.policy >= 0).all(), pad_rows(on_allowed(q, mdp.allowed), len(iterate), 0), iterate)

        try:
            return branch(converged & (mdp.gamma == 1), optimum, lambda: iterate)
        except InputError:
            return iterate

    def for_loop(self) -> TableFitter:
        return dataclasses.replace(self, _counted=None)

    def step(self, iterate: QTable) -> QTable:
        return self.backup(iterate)

    def watch(self, iterate: QTable) -> QTable:
        return iterate

    def finish(self, iterate: QTable) -> QFunction:
        return self.counted.as_function(iterate[: self.counted.mdp.num_states])
