"""Any regression on the rows of a log, as a step of the loop."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import chex
import numpy as np

from jfqi._base import Array, ArrayLike, Bool, Flag, Float, InputError, Scalar, checks, record, static
from jfqi._base.loops import bucket, pad_rows, spoil
from jfqi._base.precision import is_concrete, namespace
from jfqi._fqi.degeneracy import actions_matter, all_tie, is_flat, is_mostly_tied, sample_rows, states_matter
from jfqi._fqi.divergence import escapes
from jfqi._fqi.fitter import Fitter, Rules
from jfqi._fqi.functions import QFunction, QLike, first_values
from jfqi._fqi.loop import Run
from jfqi._fqi.status import Status
from jfqi._model.bellman import expected_values, greedy, mask_barred, on_allowed, state_values
from jfqi._model.counts import Counts, check_rows, table_shape
from jfqi._model.data import Dataset
from jfqi._model.labels import Labels
from jfqi._model.mdp import require_table_fits
from jfqi._model.policy import Policy, as_shares, unknown_action

MAX_GAIN_COST = 2**42
# `fqi` works out a gain unasked only while that takes no more multiplications than this.
_CHEAP = 2**28
_LONGEST_CYCLE = 64

type Function = Callable[[Array], Array]


class Solver[Weights](ABC):
    """A regression that is set up on the states and actions of one log. Only its targets change.

    Attributes:
        is_traceable: Whether `fit` is compiled. The solver is then a pytree, and its targets and values have
            `RowBackup.padded_size` rows. Past the log's end the targets are 0, and the values are not read.
        is_local: As in `Rules`.
    """

    is_traceable: ClassVar[bool] = False
    is_local: ClassVar[bool] = False

    @abstractmethod
    def first(self) -> Weights:
        """The model from which the first fit starts."""

    @abstractmethod
    def fit(self, model: Weights, targets: Float[Array, " n"]) -> tuple[Weights, Float[Array, "n A"]]:
        """The next model, and its values at the next states."""

    @abstractmethod
    def function(self, model: Weights) -> Function:
        """The model as a function from m states, or from what the fitter's encoder makes of them, to `[m, A]`."""

    def for_loop(self, backup: RowBackup) -> Self:
        """The copy whose `fit` is compiled: without what only the other methods need."""
        return self

    def gain(self, backup: RowBackup) -> float:
        """A bound on how much a fit can magnify a change of the targets, in sup norm."""
        return np.inf

    def gain_cost(self) -> int:
        """The multiplications that `gain` takes."""
        return 0

    def radius(self, slopes: Float[Array, "n A"], targets: Float[Array, " n"]) -> float | None:
        """For a fit that is linear in its targets, the spectral radius of an undiscounted step with these slopes."""
        return None


@record
class RowBackup:
    """What turns the values at a log's next states into its targets.

    Attributes:
        playable: The actions that may enter the max at each next state.
        shares: The probabilities there of the policy that is evaluated; None for the greedy one.
        next_state: As logged; a row that ends has its own state here.
        tried: For features, the actions that have rows, `[A]`. For ids, the pairs that may be played, `[S, A]`.
    """

    reward: Float[Array, " n"]
    done: Bool[Array, " n"]
    playable: Bool[Array, "n A"]
    shares: Float[Array, "n A"] | None
    next_state: Array
    tried: Array
    labels: Labels = static(repr=False)

    @classmethod
    def of(cls, data: Dataset, policy: Policy | None = None, *, generalises: bool = True) -> Self:
        """Unless the regressor `generalises` from one state id to another, only tried pairs may be played."""
        shape = (len(data), int(data.action.max()) + 1) if data.has_features else table_shape(data)
        num_actions = require_table_fits(shape)[1]
        require_table_fits((len(data), num_actions))
        tried = np.bincount(data.action, minlength=num_actions) > 0
        if data.has_features:
            next_state = np.where(data.done[:, None], data.state, data.next_state)
            playable = np.tile(tried, (len(data), 1))
        else:
            tried = np.asarray(check_rows(data, shape)[0]) & tried[None]
            if not generalises and policy is None:
                visited = np.zeros(shape, bool)
                visited[data.state, data.action] = True
                tried = np.where(visited.any(1, keepdims=True), visited, tried)
            next_state = np.where(data.done, data.state, data.next_state)
            playable = tried[next_state]
        done = data.done | ~playable.any(1)
        shares = None
        if policy is not None:
            shares = as_shares(policy.choices(next_state, data.labels, num_actions, ~done), num_actions)
            shares = mask_barred(shares, ~done[:, None], 0)
            checks.require((shares == 0) | playable, lambda _, action: unknown_action(data.labels, action))
        return cls(data.reward, done, playable, shares, next_state, tried, data.labels)

    @property
    def num_actions(self) -> int:
        return self.playable.shape[1]

    @property
    def padded_size(self) -> int:
        """The rows that compiled code sees, so that logs of similar length share it."""
        return bucket(len(self.reward))

    def pad(self, rows: Array, fill: float = 0) -> Array:
        return pad_rows(rows, self.padded_size, fill)

    def for_loop(self) -> RowBackup:
        """With padding, whose targets and values are 0, and without what `targets` does not read."""
        shares = None if self.shares is None else self.pad(self.shares)
        unused = np.zeros(0)
        reward, done, playable = map(self.pad, (self.reward, self.done, self.playable))
        return RowBackup(reward, done, playable, shares, unused, unused, Labels())

    def take(self, rows: Array) -> RowBackup:
        """Some rows, without what `targets` does not read."""
        shares = None if self.shares is None else self.shares.take(rows, 0)
        unused = np.zeros(0)
        playable = self.playable.take(rows, 0)
        return RowBackup(self.reward[rows], self.done[rows], playable, shares, unused, unused, Labels())

    def targets(self, next_q: Float[Array, "n A"], gamma: Scalar) -> Float[Array, " n"]:
        """y = r + γ V(s′), with no value after an ending."""
        chex.assert_shape(next_q, self.playable.shape)
        onward = state_values(next_q, self.playable) if self.shares is None else expected_values(next_q, self.shares)
        return self.reward + gamma * mask_barred(onward, ~self.done, 0)

    def slopes(self, next_q: Float[Array, "n A"]) -> Float[Array, "n A"]:
        """How much each target depends on each next value, before the discount."""
        if self.shares is not None:
            return self.shares
        return as_shares(greedy(next_q, self.playable), self.num_actions) * ~self.done[:, None]


def as_rows(data: Dataset | Counts) -> Dataset:
    if not isinstance(data, Dataset):
        raise InputError(
            f"This regressor needs the rows of a jfqi.Dataset, not a {type(data).__name__}; use Table or Linear."
        )
    if not is_concrete(data) or data.action.ndim != 1:
        raise InputError("This regressor is set up outside JAX, so its log cannot be traced or batched.")
    return data


@record
class FeatureQ:
    """A fitted function of checked features, which never prefers an action without data."""

    function: Function
    tried: Bool[Array, " A"]
    width: int = static()

    def __call__(self, states: Array) -> Float[Array, "m A"]:
        states = checks.as_numbers("states", states, np.float64)
        if states.ndim != 2 or states.shape[1] != self.width:
            raise InputError(f"states has shape {states.shape}, but must be features [m, {self.width}].")
        valid = checks.require_finite("states", states)
        q = self.function(states) if len(states) else np.zeros((0, len(self.tried)))
        return spoil(valid, mask_barred(q, self.tried))


@record
class Chain:
    """Functions that are applied in turn."""

    stages: tuple[Function, ...] = ()

    def __call__(self, values: Array) -> Array:
        for stage in self.stages:
            values = stage(values)
        return values


class _Iterate(NamedTuple):
    """A model, its values at the padded next states, and the largest magnitude in f₀."""

    model: object
    next_q: Float[Array, "padded A"]
    first_size: Scalar


@record
class RegressionFitter(Fitter[_Iterate]):
    """A `Solver` in the loop. Build one with `of`.

    Attributes:
        factor: γ times the solver's gain; inf unless that is known and cheap.
        limits: The range to which next values are clipped, if any.
    """

    solver: Solver
    backup: RowBackup
    gamma: Float[Array, ""]
    factor: Scalar
    encoder: Chain
    limits: Float[Array, " 2"] | None = None

    @classmethod
    def of(cls, solver: Solver, backup: RowBackup, gamma: ArrayLike, encoder: Chain | None = None) -> Self:
        """The `encoder` turns states into what the solver's functions read."""
        gamma = checks.as_gamma(gamma)
        gain = solver.gain(backup) if solver.gain_cost() <= _CHEAP else np.inf
        factor = gamma * gain if gain < np.inf else np.float64(np.inf)
        return cls(solver, backup, gamma, factor, encoder or Chain())

    @property
    def is_traceable(self) -> bool:
        return self.solver.is_traceable

    @property
    def rules(self) -> Rules:
        return Rules(self.gamma >= 0, self.factor, _LONGEST_CYCLE, is_local=self.solver.is_local)

    def contraction(self) -> float:
        mend = "Run fqi, which reports divergence, or use an averager."
        checks.require_at_most("The check's number of operations", self.solver.gain_cost(), MAX_GAIN_COST, mend)
        return float(self.factor if self.solver.gain_cost() <= _CHEAP else self.gamma * self.solver.gain(self.backup))

    def for_loop(self) -> RegressionFitter:
        if not self.is_traceable:
            return self
        solver = self.solver.for_loop(self.backup)
        return dataclasses.replace(self, solver=solver, backup=self.backup.for_loop(), encoder=Chain())

    def start(self, init: QLike | None) -> _Iterate:
        backup = self.backup
        next_q = first_values(init, backup.next_state.copy(), backup.labels, backup.playable, backup.tried.shape)
        return _Iterate(self.solver.first(), backup.pad(next_q), namespace(next_q).abs(next_q).max())

    def step(self, iterate: _Iterate) -> _Iterate:
        model, next_q = self.solver.fit(iterate.model, self.backup.targets(self._next_q(iterate), self.gamma))
        next_q = pad_rows(on_allowed(next_q, self.backup.playable), len(iterate.next_q), 0)
        return _Iterate(model, next_q, iterate.first_size)

    def watch(self, iterate: _Iterate) -> Float[Array, "padded A"]:
        return iterate.next_q

    def diverges(self, run: Run) -> Flag:
        if is_concrete(self.factor) and self.factor <= 1:
            return np.False_
        # Targets that are clipped cannot grow.
        is_free = np.True_ if self.limits is None else namespace(self.limits).isinf(self.limits).any()
        reward_size = np.abs(self.backup.reward).max()
        suspect, evident = escapes(run, abs(run.iterate.next_q).max(), run.iterate.first_size, reward_size, self.gamma)
        if is_concrete(suspect, is_free) and suspect and is_free:
            # A stable linear map can grow for a long while before it shrinks; its spectrum tells.
            next_q = self._next_q(run.iterate)
            radius = self.solver.radius(self.backup.slopes(next_q), self.backup.targets(next_q, self.gamma))
            if radius is not None:
                return self.gamma * radius > 1
        return evident & (self.factor > 1) & is_free

    def degeneracy(self, iterate: _Iterate, data: Dataset) -> Status | None:
        backup = self.backup
        next_q = iterate.next_q[: len(data)]
        targets = backup.targets(self._next_q(iterate), self.gamma)
        rows = sample_rows(len(data))
        # The values at the next states are at hand, and clear most fits.
        may_be_flat = is_flat(next_q[rows], backup.playable[rows], targets)
        may_be_tied = backup.shares is None and is_mostly_tied(next_q[rows], backup.playable[rows])
        if not (may_be_flat or may_be_tied):
            return None
        states = data.state[rows]
        action = data.action[rows]
        q = np.asarray(self.finish(iterate).model(states))
        playable = q > -np.inf
        if is_flat(q, playable, targets):
            # What is left of the fit's own slope is no evidence.
            level = np.broadcast_to(next_q.max(0), next_q.shape)
            if states_matter(states, action, backup.targets(level, self.gamma)[rows]):
                return Status.FLAT
        if may_be_tied and is_mostly_tied(q, playable):
            outcomes = np.column_stack([targets[rows], self._moves(data, rows)])
            if actions_matter(states, action, outcomes, np.flatnonzero(all_tie(q, playable))):
                return Status.TIED
        return None

    def finish(self, iterate: _Iterate) -> QFunction:
        backup = self.backup
        function = Chain((self.encoder, self.solver.function(iterate.model)))
        if backup.tried.ndim == 1:
            return QFunction(FeatureQ(function, backup.tried, backup.next_state.shape[1]), backup.labels)
        return QFunction.of_table(function(np.arange(len(backup.tried), dtype=np.int32)), backup.tried, backup.labels)

    @np.errstate(over="ignore")
    def _moves(self, data: Dataset, rows: Array) -> Float[Array, "m _"]:
        """How the features change in these rows; nothing for ids, or if no move can change a return."""
        has_stakes = np.ptp(data.reward) > 0 or (data.reward.any() and data.done.any())
        if not (data.has_features and has_stakes and self.gamma > 0):
            return np.zeros((len(rows), 0))
        return self.backup.next_state[rows].astype(np.float64) - data.state[rows]

    def _next_q(self, iterate: _Iterate) -> Float[Array, "n A"]:
        next_q = iterate.next_q[: len(self.backup.reward)]
        if self.limits is None:
            return next_q
        return namespace(next_q, self.limits).clip(next_q, self.limits[0], self.limits[1])
