"""Any regression on the rows of a log, as a step of the loop."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from jfqi._base import Array, InputError, checks, record, static
from jfqi._base.precision import is_concrete, namespace
from jfqi._fqi.divergence import escapes
from jfqi._fqi.fitter import Fitter, Rules
from jfqi._fqi.functions import QFunction, first_values
from jfqi._fqi.loop import Run
from jfqi._model.bellman import expected_values
from jfqi._model.counts import table_shape
from jfqi._model.data import Dataset
from jfqi._model.labels import Labels
from jfqi._model.mdp import require_table_fits
from jfqi._model.policy import as_shares, unknown_action

# The longest cycle that is looked for.
_MEMORY = 64


class Solver(Protocol):
    """A regression that is set up on the states and actions of one log. Its targets change at each step.

    It may also have `gain`, a bound on how much a fit can magnify a change of the targets in sup norm.
    """

    def first(self) -> Any:
        """The model from which the first fit starts."""

    def fit(self, model: Any, targets: Array) -> tuple[Any, Array]:
        """The next model, and its values `[n, A]` at the next states."""


@record
class Rows:
    """What turns the values at the next states into targets.

    Attributes:
        reward: `[n]`.
        done: `[n]`.
        open: The actions that may enter the max at each next state, `[n, A]`.
        shares: The probabilities there of the policy that is evaluated, `[n, A]`; None for the greedy one.
        tried: For features, the actions that have rows, `[A]`. For ids, the pairs that may be played, `[S, A]`.
        next_state: As logged; a row that ends has its own state here.
        limits: The range to which next values are clipped, `[2]`, or None.
    """

    reward: Array
    done: Array
    open: Array
    shares: Array
    tried: Array
    next_state: Array
    labels: Labels = static()
    limits: Array = None

    @classmethod
    def of(cls, data: Any, policy: Any = None, *, generalises: bool = True) -> "Rows":
        """Unless the regressor `generalises` from one state id to another, only tried pairs may be played."""
        require_rows(data)
        next_state = np.where(np.reshape(data.done, (-1, *[1] * (data.state.ndim - 1))), data.state, data.next_state)
        shape = (len(data), int(np.max(data.action)) + 1) if data.has_features else table_shape(data)
        require_table_fits((len(data), require_table_fits(shape)[1]))
        checks.require_ids("action", data.action, shape[1])
        tried = np.bincount(data.action, minlength=shape[1]) > 0
        if data.has_features:
            playable = np.tile(tried, (len(data), 1))
        else:
            checks.require_ids("state", data.state, shape[0])
            checks.require_ids("next_state", next_state, shape[0])
            allowed = np.ones(shape, bool) if data.allowed is None else np.asarray(data.allowed)
            visited = np.zeros(shape, bool)
            visited[data.state, data.action] = True
            tried = allowed & tried[None]
            if not generalises and policy is None:
                tried = np.where(visited.any(1, keepdims=True), visited, tried)
            playable = tried[next_state]
        shares, done = None, data.done | ~playable.any(1)
        if policy is not None:
            shares = as_shares(policy.choices(next_state, data.labels, shape[1], ~done), shape[1])
            shares = namespace(shares).where(done[:, None], 0, shares)
            checks.require((shares == 0) | playable, lambda _, action: unknown_action(data.labels, action))
        return cls(data.reward, done, playable, shares, tried, next_state, data.labels)

    @property
    def num_actions(self) -> int:
        return self.open.shape[1]

    def targets(self, next_q: Array, gamma: Array) -> Array:
        """y = r + γ V(s′), with no value after an ending, `[n]`."""
        xp = namespace(self, next_q, gamma)
        if self.limits is not None:
            next_q = xp.clip(next_q, self.limits[0], self.limits[1])
        if self.shares is None:
            onward = xp.where(self.open, next_q, -np.inf).max(1)
        else:
            onward = expected_values(next_q, self.shares)
        return self.reward + gamma * xp.where(self.done, 0, onward)

    def weights(self, next_q: Array) -> Array:
        """How much each target depends on each next value, before the discount, `[n, A]`."""
        if self.shares is not None:
            return self.shares
        best = np.where(self.open, next_q, -np.inf).argmax(1)
        return np.where(self.done[:, None], 0, as_shares(best, self.num_actions))


def require_rows(data: Any) -> None:
    if not isinstance(data, Dataset):
        raise InputError(
            f"This regressor needs the rows of a jfqi.Dataset, not a {type(data).__name__}; Table() takes counts."
        )
    if not is_concrete(data) or data.action.ndim != 1:
        raise InputError("This regressor is set up outside JAX, so its log cannot be traced or batched.")


@record
class FeatureQ:
    """A fitted model as a `QFunction` that never prefers an action without data."""

    model: Any
    tried: Array
    width: int = static()

    def __call__(self, states: Array) -> Array:
        states = checks.as_numbers("states", states, np.float64)
        if states.ndim != 2 or states.shape[1] != self.width:
            raise InputError(f"states has shape {states.shape}, but must be features [m, {self.width}].")
        valid = checks.require_finite("states", states)
        q = self.model(states) if len(states) else np.zeros((0, len(self.tried)))
        xp = namespace(q, self.tried)
        return xp.where(valid, xp.where(self.tried[None], q, -np.inf), np.nan)


@record
class RegressionFitter(Fitter):
    """An iterate is (model, its values at the next states, the magnitude of f₀).

    Attributes:
        as_function: Turns a model into a pytree that maps states to `[m, A]`.
        linear: For a fit that is linear in its targets, an object whose `radius(weights, targets)` is the
            spectral radius of a step before the discount.
    """

    solver: Any
    rows: Rows
    gamma: Array
    as_function: Callable[[Any], Any] | None = static()
    linear: Any = static(default=None)
    on_host: bool = static(default=False)

    def for_loop(self) -> "RegressionFitter":
        """All that the loop needs. Without the search trees and users' functions, runs share a compilation."""
        return dataclasses.replace(
            self, as_function=None, linear=None, rows=dataclasses.replace(self.rows, labels=Labels())
        )

    @property
    def is_traceable(self) -> bool:
        return not self.on_host

    @property
    def rules(self) -> Rules:
        return Rules(self.gamma >= 0, self.contraction, _MEMORY, is_local=False)

    @property
    def contraction(self) -> Array:
        gain = getattr(self.solver, "gain", np.inf)
        xp = namespace(gain, self.gamma)
        return self.gamma * xp.where(self.gamma > 0, gain, 0) if hasattr(self.solver, "gain") else np.float64(np.inf)

    def start(self, init: Any) -> tuple[Any, Array, Array]:
        rows = self.rows
        next_q = first_values(init, rows.next_state, rows.labels, rows.open, rows.tried.shape)
        return self.solver.first(), next_q, abs(next_q).max()

    def step(self, iterate: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        model, next_q = self.solver.fit(iterate[0], self.rows.targets(iterate[1], self.gamma))
        return model, namespace(next_q).where(self.rows.open, next_q, 0).astype(np.float64), iterate[2]

    def watch(self, iterate: tuple[Any, Array, Array]) -> Array:
        return iterate[1]

    def diverges(self, run: Run) -> Array:
        if is_concrete(self.gamma) and self.contraction <= 1:
            return np.False_
        _, next_q, first_size = run.iterate
        history = dataclasses.replace(run, iterate=None, kept=None)
        suspect, evident = escapes(history, next_q, abs(self.rows.reward).max(), self.gamma, first_size)
        if self.linear is None or not is_concrete(suspect):
            return evident & (self.contraction > 1)
        if not suspect:
            return np.False_
        # A stable linear map can grow for a long while before it shrinks; its spectrum tells.
        next_q = np.asarray(next_q)
        return self.gamma * self.linear.radius(self.rows.weights(next_q), self.rows.targets(next_q, self.gamma)) > 1

    def finish(self, iterate: tuple[Any, Array, Array]) -> QFunction:
        assert self.as_function is not None
        model, tried = self.as_function(iterate[0]), self.rows.tried
        if tried.ndim == 1:
            return QFunction(FeatureQ(model, tried, self.rows.next_state.shape[1]), self.rows.labels)
        q = model(np.arange(len(tried), dtype=np.int32))
        return QFunction.of_table(q, tried, self.rows.labels)
