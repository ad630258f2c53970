"""One step of a model, as both planners see it: what is a gain, what is a tie, and what is rounding."""

import dataclasses
import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base import EPS, Array, Flag, Float, Int, record, static
from jfqi._base.loops import segment_sum, take
from jfqi._base.precision import as_array, first_true, is_concrete, namespace
from jfqi._base.types import PairMask, QTable, Values
from jfqi._model.bellman import as_reported, mask_barred, state_values
from jfqi._model.outcomes import Outcomes
from jfqi._planning.chains import DENSE_STATES, TINY

# Values this close, relative to their own size, are equal up to rounding.
TIE = 32 * EPS
# Below this size, values are about to underflow.
FAINT = 1e-290
# A small residual proves a small error only over a short horizon.
_MOST_ITERATED_GAMMA = 0.9999


class Verdict(enum.IntEnum):
    """What a planner found of a state. A stopped state's value is fixed; the positive verdicts are failures."""

    STOPPED = -1
    SOLVED = 0
    UNSETTLED = 1
    GAINING = 2
    STUCK = 3


class Answer(NamedTuple):
    """`extras` are nothing for a linear system, q for an evaluation, and q, policy and rounding for an optimum."""

    v: Values
    verdict: Int[Array, " S"]
    extras: tuple[Array, ...] = ()


class Odds(NamedTuple):
    """Each pair's chances of staying put, of doing anything else, and of ending; and its E|r|."""

    staying: QTable
    going: QTable
    ending: QTable
    reward_size: QTable


def split(outcomes: Outcomes) -> tuple[Outcomes, Odds]:
    """The moves between states, as outcomes in which staying put is marked as done; and the rest."""
    S, A = outcomes.shape
    outcomes = jax.tree.map(as_array, outcomes)
    if not is_concrete(outcomes):
        # A trace may have rounded the probabilities, which then miss 1 by enough to break ties.
        total = take(outcomes.expectation(1.0).ravel(), outcomes.pair)
        outcomes = dataclasses.replace(outcomes, probability=outcomes.probability / jnp.where(total > 0, total, 1))
    stays = outcomes.next_state == outcomes.pair // A
    kind = namespace(outcomes).where(outcomes.done, np.int32(2), stays)
    mass = segment_sum(as_array(outcomes.probability, np.float64), S * A * kind + outcomes.pair, 3 * S * A)
    moving, staying, ending = mass.reshape(3, S, A)
    # A pair with no outcomes ends.
    ending = ending + (moving + staying + ending == 0)
    odds = Odds(staying, moving + ending, ending, outcomes.expectation(magnitude(outcomes.reward)))
    return dataclasses.replace(outcomes, done=outcomes.done | stays), odds


@record
class Steps:
    """A model without its moves between states. An argument `onward` is the product of those moves with `v`.

    Attributes:
        gamma: For each state, or one for all; NaN if any traced input was bad.
        suffered: The relative rounding of the model.
    """

    odds: Odds
    reward: QTable
    allowed: PairMask
    gamma: Float[Array, "#S 1"]
    suffered: float = static()

    @property
    def suits_device(self) -> Flag:
        return (self.gamma[0, 0] <= _MOST_ITERATED_GAMMA) | (len(self.reward) <= DENSE_STATES)

    @property
    def reward_error(self) -> QTable:
        """The most that rounding can make of a mean reward of 0."""
        return (2 * self.suffered + TIE) * self.odds.reward_size

    @property
    def free(self) -> PairMask:
        """The pairs that neither pay nor end, on which a policy might idle."""
        return (
            self.allowed & (self.gamma == 1) & (self.odds.ending == 0) & (magnitude(self.reward) <= self.reward_error)
        )

    @property
    def leaving(self) -> QTable:
        """1 − γ P(s | s, a), but 1 where the state is never left."""
        leaving = 1 - self.gamma + self.gamma * self.odds.going
        return leaving + (leaving == 0)

    def diagonal(self, policy: Array, chance: QTable) -> Values:
        """A policy's leak if `chance` is that of ending, and its D if it is that of going; 1 where it stops."""
        gamma = self.gamma[:, 0]
        plays = policy.any(1) if policy.ndim == 2 else policy >= 0
        return namespace(self, policy).where(plays, 1 - gamma + gamma * under(policy, chance), 1)

    def backup(self, onward: Array, v: Values) -> QTable:
        onward = onward.reshape(self.reward.shape) + self.odds.staying * v[:, None]
        return as_reported(self.reward + self.gamma * onward, self.allowed)

    def worth(self, onward: Array, v: Values) -> QTable:
        """The value of repeating each action until the state is left, so that a slow action shows its whole gain."""
        held = namespace(self, v).where((self.gamma == 1) & (self.odds.going == 0), v[:, None], 0)
        return (self.reward + self.gamma * onward.reshape(self.reward.shape) + held) / self.leaving

    def gain(self, worth: QTable, policy: Array) -> Values:
        """What each state gains by its best action; 0 if that is within the rounding of the state's own value."""
        best = state_values(worth, self.allowed)
        gain = best - under(policy, worth)
        return namespace(gain).where(gain > TIE * magnitude(best) + TINY, gain, 0)

    def tied(self, worth: QTable) -> PairMask:
        """The best actions, up to the rounding of their values and their rewards."""
        best = state_values(worth, self.allowed)[:, None]
        unit = self.suffered + TIE
        pay = unit * magnitude(self.reward) / self.leaving
        best_pay = mask_barred(pay, self.allowed & (worth == best), 0).max(1, keepdims=True)
        return self.allowed & (worth + pay >= best - best_pay - TIE * magnitude(best) - TINY)

    def step_error(self, policy: Array, worth: QTable, v: Values, onward_size: Values) -> Values:
        """Bounds the residual of `v`, rounding included. As a reward, its value under `policy` bounds v's error."""
        leaving = self.diagonal(policy, self.odds.going)
        gap = leaving * magnitude(state_values(worth, self.allowed) - v)
        # Below 1, γ has its own rounding, which counts at each step and not just at each move.
        held = (leaving + (self.gamma[:, 0] < 1)) * ((self.suffered + TIE) * magnitude(v))
        return gap + held + under(policy, self.reward_error) + (self.suffered + TIE) * onward_size


def magnitude(values: Array) -> Array:
    return namespace(values).abs(values)


def under(policy: Array, table: QTable) -> Values:
    """The mean of `table` under actions `[S]` or probabilities `[S, A]`; 0 for the action -1."""
    if policy.ndim == 2:
        return (policy * table).sum(1)
    if is_concrete(policy, table):
        return np.where(policy < 0, 0, table[np.arange(len(table)), policy])
    return jnp.where(policy[:, None] == np.arange(table.shape[1], dtype=np.int32)[None], table, 0).sum(1)


def has_risen(v: Values, highest: Values) -> Flag:
    """Rounding can make equal actions look better in turn; true progress lifts some value to a new height."""
    return (v - 8 * TIE * magnitude(v) > highest).any()


def lowest(actions: PairMask) -> Int[Array, " S"]:
    """The first of each state's `actions`; 0 if there is none."""
    return first_true(actions) % actions.shape[1]
