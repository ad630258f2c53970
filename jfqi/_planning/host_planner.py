"""Planning on the host, for any model. The action -1, or a row of zero probabilities, stops with the value 0."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING

import numpy as np

from jfqi._base import Array, Bool, Int
from jfqi._base.types import PairMask, QTable, Values
from jfqi._model.bellman import greedy, state_values
from jfqi._model.graphs import reached_from, rows_of
from jfqi._model.policy import as_shares
from jfqi._planning.sparse_chains import Solver, factor
from jfqi._planning.steps import FAINT, TIE, Answer, Steps, Verdict, has_risen, lowest, under

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type States = Bool[Array, " S"]
type Actions = Int[Array, " S"]


def _mixed(moves: "csr_array", weights: QTable) -> "csr_array":
    """The sum of each state's rows, `[S, S]`, with these weights."""
    S, A = weights.shape
    pair = np.flatnonzero(weights)
    edges = np.searchsorted(pair, np.arange(0, S * A + 1, A))
    return type(moves)((weights.ravel()[pair], pair, edges), shape=(S, S * A)) @ moves


class _Chain:
    """What a policy makes of a model. The states that can never end, `endless`, are solved as if they stopped."""

    def __init__(self, steps: Steps, moves: "csr_array", policy: Array) -> None:
        shares = policy if policy.ndim == 2 else policy[:, None] == np.arange(steps.reward.shape[1])
        self.policy = policy
        self.moves = _mixed(moves, steps.gamma * shares)
        self.leak = steps.diagonal(policy, steps.odds.ending)
        self.endless = ~self.reaching(self.leak > 0)

    def reaching(self, goal: States) -> States:
        return reached_from(self.moves.T, np.asarray(goal))

    @functools.cached_property
    def _solver(self) -> Solver:
        cut = self.moves.copy()
        cut.data[self.endless[rows_of(cut)]] = 0
        return factor(cut, np.add(self.leak, self.endless))

    def solve(self, side: Values, transposed: bool = False) -> Values:
        return self._solver(np.asarray(side), transposed)

    def values(self, reward: QTable) -> Values:
        return self.solve(under(self.policy, reward))


def _verdict(v: Values, stopped: States | bool, gaining: States | bool, stuck: States | bool) -> np.ndarray:
    verdicts = [Verdict.STUCK, Verdict.GAINING, Verdict.UNSETTLED, Verdict.STOPPED]
    return np.select([stuck, gaining, ~np.isfinite(v), stopped], verdicts, Verdict.SOLVED).astype(np.int32)


@np.errstate(all="ignore")
def evaluation(steps: Steps, moves: "csr_array", policy: Array) -> Answer:
    chain = _Chain(steps, moves, policy)
    reward = under(policy, steps.reward)
    pays = chain.endless & (np.abs(reward) > under(policy, steps.reward_error))
    idle = chain.endless & ~chain.reaching(pays)
    trapped = chain.endless & ~chain.reaching(idle)
    # A reward on the way into a trap is paid finitely often, if what follows never pays again.
    sinking = trapped & ~chain.reaching(trapped & pays & (reward > 0))
    gaining = trapped & ~chain.reaching(sinking)
    losing = chain.reaching(trapped)
    stopped = idle | losing
    if (chain.endless & ~stopped).any():
        chain = _Chain(steps, moves, as_shares(policy, steps.reward.shape[1]) * ~stopped[:, None])
    v = chain.solve(np.where(stopped, 0, reward))
    q = steps.backup(moves @ v, v)
    if losing.any():
        q[(moves @ losing).reshape(q.shape) + steps.odds.staying * losing[:, None] > 0] = -np.inf
    return Answer(np.where(losing, -np.inf, v), _verdict(v, stopped, gaining, False), (q,))


@np.errstate(all="ignore")
def linear(steps: Steps, moves: "csr_array", shares: QTable, side: Values, transposed: np.ndarray) -> Answer:
    chain = _Chain(steps, moves, shares)
    x = chain.solve(side, bool(transposed.any()))
    return Answer(x, _verdict(x, False, False, chain.endless & (x != 0)))


def _idling(steps: Steps, moves: "csr_array") -> PairMask:
    """The pairs on which a policy can go on for ever without pay. Each move is looked at once."""
    A = steps.reward.shape[1]
    free = steps.free
    entering = moves.multiply(free.reshape(-1, 1)).tocsc()
    entering.eliminate_zeros()
    lost = np.flatnonzero(~free.any(1) & (np.diff(entering.indptr) > 0)).tolist()
    if not lost:
        return free
    edges, pairs, kept, left = (x.tolist() for x in (entering.indptr, entering.indices, free.ravel(), free.sum(1)))
    for state in lost:
        for pair in pairs[edges[state] : edges[state + 1]]:
            if kept[pair]:
                kept[pair] = False
                left[pair // A] -= 1
                if not left[pair // A]:
                    lost.append(pair // A)
    return np.reshape(kept, free.shape)


def _head_for(
    moves: "csr_array", usable: PairMask, goal: States, merit: QTable | None = None, exits: QTable | float = 0.0
) -> tuple[Actions, Values, Int[np.ndarray, " S"]]:
    """For each state an action that leads towards `goal` or out by `exits`, its distance, and its nearest goal.

    It is the quickest, or the one of most `merit` among those that come nearer on average; the others can take
    exponentially long. A state with no way there gets the action -1.
    """
    from scipy.sparse.csgraph import dijkstra

    backwards = _mixed(moves, usable.astype(float)).T
    distance, _, nearest = dijkstra(
        backwards, indices=np.flatnonzero(goal), return_predecessors=True, unweighted=True, min_only=True
    )
    level = np.minimum(distance, len(goal))
    pair = rows_of(moves)
    nearer = level[pair // usable.shape[1]] - level[moves.indices]
    drift = np.bincount(pair, moves.data * nearer, usable.size).reshape(usable.shape) + exits * (level[:, None] + 1)
    chance = np.bincount(pair, moves.data * (nearer > 0), usable.size).reshape(usable.shape) + exits
    possible = usable & (chance > 0)
    quickest = state_values(drift, possible)[:, None]
    action = lowest(possible & (drift >= quickest - 1e-4 * np.abs(quickest)))
    if merit is not None:
        steady = possible & (drift > 1e-3 * chance)
        action = np.where(steady.any(1), greedy(merit, steady), action)
    return np.where(possible.any(1), action, -1), distance, nearest


def _ending(
    steps: Steps, moves: "csr_array", usable: PairMask, stopped: States, merit: QTable | None = None
) -> Actions:
    """A policy on `usable` pairs that ends, or comes to a `stopped` state; -1 in those, and where there is none."""
    exits = steps.odds.ending * usable
    return np.where(stopped, -1, _head_for(moves, usable, stopped | exits.any(1), merit, exits)[0])


class _Leaps:
    """Sends the states ahead of a front of improvement towards it, and keeps that where it pays.

    On a corridor, policy iteration alone moves the front by a few states in each round.
    """

    def __init__(self, steps: Steps, moves: "csr_array") -> None:
        self.steps = steps
        self.moves = moves
        self.reach = self.front_size = len(steps.reward)
        self.behind: States = np.zeros(self.reach, bool)

    def extend(self, policy: Actions, better: Actions, v: Values, worth: QTable) -> Actions:
        front = better != policy
        if 0.6 * self.front_size < front.sum() < len(v) / 8:
            action, distance, nearest = _head_for(self.moves, self.steps.allowed, front | self.behind, worth)
            ahead = (action >= 0) & front[np.maximum(nearest, 0)] & (distance <= self.reach)
            bold = _Chain(self.steps, self.moves, np.where(ahead, action, better))
            pays = (bold.values(self.steps.reward) - v > TIE * np.abs(v)) & ~bold.reaching(bold.endless)
            better = np.where(pays, bold.policy, better)
            # A leap that is too long gains nothing.
            self.reach = min(2 * self.reach, len(v)) if (pays & ahead).any() else self.reach // 4 or len(v)
        self.front_size = int(front.sum())
        self.behind = better != policy
        return better


@np.errstate(all="ignore")
def optimum(steps: Steps, moves: "csr_array") -> Answer:
    """Policy iteration from a policy that ends. A strict improvement of one can only close a loop that gains."""
    steps = dataclasses.replace(steps, reward=np.where(steps.free, 0, steps.reward))
    idling = _idling(steps, moves)
    may_stop = np.logical_or(idling.any(1), ~steps.allowed.any(1))
    policy = greedy(steps.reward, steps.allowed)
    if (steps.gamma == 1).any():
        policy = np.where(steps.gamma[:, 0] == 1, _ending(steps, moves, steps.allowed, may_stop, steps.reward), policy)
    stuck = (policy < 0) & ~may_stop
    gaining = np.zeros(len(policy), bool)
    highest = np.full(len(policy), -np.inf)
    leaps = _Leaps(steps, moves)
    chain = _Chain(steps, moves, policy)
    while True:
        v = chain.values(steps.reward)
        worth = steps.worth(moves @ v, v)
        gain = np.where(stuck | gaining, 0, steps.gain(worth, chain.policy))
        if not (gain.any() and has_risen(v, highest)):
            break
        highest = np.fmax(highest, v)
        better = np.where(gain > 0, greedy(worth, steps.allowed), chain.policy)
        following = _Chain(steps, moves, leaps.extend(chain.policy, better, v, worth))
        if following.endless.any():
            # A fair loop may seem to gain by rounding alone.
            error = chain.values(steps.reward_error)
            errors = dataclasses.replace(steps, reward=steps.reward_error)
            noise = error + under(better, errors.worth(moves @ error, error))
            better = np.where(following.endless & (gain <= noise), chain.policy, following.policy)
            gaining |= _Chain(steps, moves, better).endless
            following = _Chain(steps, moves, np.where(gaining, -1, better))
        chain = following
    rounding = chain.solve(steps.step_error(chain.policy, worth, v, chain.moves @ np.abs(v)))
    policy = _break_ties(steps, moves, chain.policy, v, steps.tied(worth))
    policy = np.where(policy < 0, lowest(idling), policy).astype(np.int32)
    q = steps.backup(moves @ v, v)
    verdict = _verdict(v, chain.policy < 0, gaining, stuck)
    return Answer(state_values(q, steps.allowed), verdict, (q, policy, rounding))


def _break_ties(steps: Steps, moves: "csr_array", found: Actions, v: Values, tied: PairMask) -> Actions:
    """An optimal policy that does not hang on the way by which `found` was found."""
    policy = lowest(tied)
    faint = np.abs(v) < FAINT
    if faint.any() and (v >= FAINT).any():
        # A value that underflows still lies in the direction of the positive ones.
        action = _head_for(moves, tied, v >= FAINT)[0]
        policy = np.where(faint & (action >= 0), action, policy)
    undiscounted = steps.gamma[:, 0] == 1
    if undiscounted.any():
        policy = np.where(undiscounted, _ending(steps, moves, tied, found < 0), policy)
    if (policy != found).any():
        # Over a very long episode, ties within rounding can add up to a real loss.
        chain = _Chain(steps, moves, policy)
        keeps = chain.values(steps.reward) >= v - 32 * (steps.suffered + TIE) * np.abs(v) - FAINT
        policy = np.where(chain.reaching(~keeps | chain.endless), found, policy)
    return policy
