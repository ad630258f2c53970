"""Estimates for logs of features. Each network of a committee is judged on the episodes that it was not fitted to."""

import dataclasses
import functools
from typing import Self

import numpy as np

from jfqi._base import Array, Bool, Float, Int
from jfqi._fqi.fqi import fqi
from jfqi._learn.stitching import Guess, Rows, stitch
from jfqi._learn.verdict import ENDLESS, Estimate, Valuation, objection, refusal, summarise
from jfqi._model.bellman import expected_values
from jfqi._model.data import Dataset
from jfqi._model.distinct import Distinct
from jfqi._model.policy import Policy, as_shares
from jfqi._model.units import Units
from jfqi.regressors._cautious import MEMBERS, CautiousMLP, committee_of
from jfqi.regressors._committee import Committee, in_blocks
from jfqi.regressors._smooth import last_hidden
from jfqi.regressors._support import chances

_DIMENSIONS = 8
_SAMPLE = 2**13
# An action is unsupported where the behaviour takes it less than this share as often as a random one would.
_RARE = 0.02
_LEAST_ROWS = 10
# The errors of networks and neighbours are no noise. The interval allows for these shares of the gain, and of the
# standard deviation of the values over the log, as far as episodes go on.
_DOUBTED_GAIN = 0.2
_DOUBTED_SPREAD = 0.1
_DELTA = 0.05


def estimate_learned(log: Dataset, gamma: float, committee: Committee, seed: int) -> Estimate:
    """For the greedy policy of a committee that was fitted to this log with this seed."""
    trial = _Trial.of(log, gamma, committee)
    choices = [*trial.votes.argmax(2), trial.votes.mean(0).argmax(1)]
    return trial.estimate([as_shares(chosen, committee.num_actions) for chosen in choices], seed, _DELTA)


def estimate_given(log: Dataset, gamma: float, policy: Policy, delta: float) -> Estimate:
    """The committee is then one of fitted Q evaluation."""
    distinct = Distinct.of(log)
    units = Units.of(distinct.as_ids(log))
    num_actions = int(log.action.max()) + 1
    shares = as_shares(policy.choices(distinct.states, log.labels, num_actions), num_actions)
    if reason := _objection(log, units, gamma):
        return refusal(units, reason, delta)
    regressor = CautiousMLP()
    committee = committee_of(fqi(regressor, log, gamma, regressor.iterations(log, gamma), policy=policy))
    assert committee is not None
    return _Trial.of(log, gamma, committee).estimate([shares] * (MEMBERS + 1), regressor.seed, delta)


@dataclasses.dataclass(frozen=True)
class _Trial:
    """A log and a committee, with rewards and values in units of `scale`.

    Attributes:
        points: The distinct states, squashed.
        votes: Each member's action values in them.
        behaviour: The chance of each action in them.
    """

    log: Dataset
    gamma: float
    scale: float
    rows: Rows
    units: Units
    committee: Committee
    points: Float[Array, "m d"]
    votes: Float[Array, "members m A"]
    behaviour: Float[Array, "m A"]

    @classmethod
    def of(cls, log: Dataset, gamma: float, committee: Committee) -> Self:
        distinct = Distinct.of(log)
        scale = float(np.abs(log.reward).max()) or 1.0
        rows = Rows.of(distinct, log.reward / scale, gamma * ~log.done)
        points = committee.squash(distinct.states)
        votes = in_blocks(lambda block: committee.votes(block).swapaxes(0, 1), points).swapaxes(0, 1) / scale
        behaviour = in_blocks(functools.partial(chances, committee.behaviour), points)
        return cls(log, gamma, scale, rows, Units.of(distinct.as_ids(log)), committee, points, votes, behaviour)

    def estimate(self, shares: list[Float[Array, "m A"]], seed: int, delta: float) -> Estimate:
        """`shares` holds each member's policy, and last the one to value.

        The members' policies are valued on held-out rows, but are not quite that one. It is valued on all the rows,
        which flatter it if they chose it. The estimate is the lower of the two, and the interval holds both.
        """
        units = self.units
        if reason := _objection(self.log, units, self.gamma):
            return refusal(units, reason, delta)
        fold = units.folds(MEMBERS, seed)
        parts = [self._valued(shares[k], self._guess(k, self.votes[k], shares[k]), fold == k) for k in range(MEMBERS)]
        guess = self._guess(0, self.votes.mean(0), shares[-1])
        whole = self._valued(shares[-1], guess, fold >= 0)
        behaviour = self._behaviour(guess)

        values = np.array([part.value for part in parts])
        influence = np.mean([part.influence for part in parts], 0)
        value = min(values.mean(), whole.value)
        unsupported = max(whole.unsupported, sum(part.unsupported for part in parts) / MEMBERS)
        allowance = (
            np.mean([part.below for part in parts]) / MEMBERS
            + _DOUBTED_GAIN * abs(value - behaviour.value)
            + _DOUBTED_SPREAD * guess.values[self.rows.state].std() * self.rows.discount.mean()
            + unsupported * np.ptp(guess.values)
        )
        found = Valuation(
            value=value,
            influence=influence,
            # Where the members differ by more than chance, so may the policy from their mean.
            variance=max(values.var(ddof=1) / MEMBERS - influence @ influence, 0),
            below=allowance,
            above=allowance + abs(whole.value - values.mean()),
            unsupported=unsupported,
            endless=whole.endless or any(part.endless for part in parts),
        )
        return summarise(found, behaviour, units, self.scale, delta)

    def _guess(self, member: int, q: Float[Array, "m A"], shares: Float[Array, "m A"]) -> Guess:
        """States are near if the first layer finds them so, which leaves out the features that do not matter."""
        layers = self.committee.member(member)
        sample = self.points[:: -(-len(self.points) // _SAMPLE)]
        weights = np.asarray(layers[0][0], np.float64)
        _, axes = _principal(sample @ weights)
        hidden = last_hidden(layers, sample).astype(np.float64)
        variances, directions = _principal(hidden)
        whitening = directions / np.sqrt(variances + 1e-6 * variances[0] + 1e-12)[None]

        def basis(states: Int[Array, " k"]) -> Float[Array, "k _"]:
            centre = hidden.mean(0, keepdims=True)
            return in_blocks(lambda block: (last_hidden(layers, block) - centre) @ whitening, self.points[states])

        places = self.points @ (weights @ axes[:, : min(_DIMENSIONS, len(weights))])
        return Guess(expected_values(q, shares), places, basis)

    def _valued(self, shares: Float[Array, "m A"], guess: Guess, among: Bool[Array, " n"]) -> Valuation:
        """From those of the rows `among` which the policy could have chosen, and their starts."""
        log, units = self.log, self.units
        state = self.rows.state
        logged = self.behaviour[state, log.action] if log.propensity is None else log.propensity
        weight = shares[state, log.action] / logged
        chosen = among & (weight > 1e-9 * weight.max())
        if chosen.sum() < _LEAST_ROWS:
            return Valuation(0.0, np.zeros(units.count), unsupported=1.0)
        starts = units.starts[among[units.starts]]
        rows = self.rows.following(chosen, weight / weight.max())
        found = stitch(rows, guess, state[starts], np.full(len(starts), 1 / len(starts)))
        value = float(found.values.mean())
        influence = units.total(found.errors, chosen) + units.total((found.values - value) / len(starts), starts)
        # The chain only plays rows that exist, so what the policy lacks shows in the states that the rows lead to.
        lacking = (shares * (self.behaviour * shares.shape[1] < _RARE)).sum(1)
        arriving = found.flow * rows.discount
        unsupported = (lacking[state[starts]].mean() + arriving @ lacking[rows.next_state]) / (1 + arriving.sum())
        return Valuation(value, influence, 0.0, found.odd_row, found.odd_row, float(unsupported), found.endless)

    def _behaviour(self, guess: Guess) -> Valuation:
        """The episodes' mean return, with a stitched value after each cut. Without episodes, all is stitched."""
        rows, units = self.rows, self.units
        if units.cuts is None:
            found = stitch(rows, guess, rows.state, np.full(len(self.log), 1 / len(self.log)))
            value = float(found.values.mean())
            influence = units.total(found.errors + (found.values - value) / len(self.log))
            return Valuation(value, influence, below=found.odd_row, above=found.odd_row, endless=found.endless)
        discounts = units.discounts(self.gamma)
        returns = units.total(rows.reward * discounts)
        weight = self.gamma * discounts[units.cuts]
        if weight.sum() < 1e-9 * units.count:
            return Valuation.of_returns(returns, np.zeros(units.count), endless=False)
        later = stitch(rows, guess, rows.next_state[units.cuts], weight / units.count)
        returns += units.total(weight * later.values, units.cuts)
        return Valuation.of_returns(returns, units.total(later.errors), later.endless)


def _objection(log: Dataset, units: Units, gamma: float) -> str | None:
    if reason := objection(log, units):
        return reason
    if log.done.any():
        return None
    if np.ptp(log.reward) == 0:
        return "every logged reward is the same and no episode ends, so the log shows nothing of what can be earned."
    return ENDLESS if gamma == 1 else None


def _principal(points: Float[Array, "m d"]) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
    """The variances along the principal axes, from the largest down, and those axes."""
    centred = points - points.mean(0, keepdims=True)
    variances, axes = np.linalg.eigh(centred.T @ centred / len(points))
    return np.maximum(variances[::-1], 0), axes[:, ::-1]
