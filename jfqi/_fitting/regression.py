"""Any regression on the rows of a log, as a step of the loop."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from jfqi._base import checks
from jfqi._base.precision import Array, is_concrete, namespace
from jfqi._base.records import record, static
from jfqi._fitting.divergence import escapes
from jfqi._fitting.loop import Run, fingerprint
from jfqi._fitting.policies import choices, expected_values, probabilities, require_logged
from jfqi._fitting.result import TableQ
from jfqi._model.counts import table_shape
from jfqi._model.data import Dataset
from jfqi._model.mdp import require_table_fits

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
            shares = probabilities(choices(policy, next_state), shape[1])
            shares = namespace(shares).where(done[:, None], 0, shares)
            require_logged(shares, playable)
        return cls(data.reward, done, playable, shares, tried, next_state)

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
        return np.where(self.done[:, None], 0, probabilities(best, self.num_actions))


def require_rows(data: Any) -> None:
    if not isinstance(data, Dataset):
        raise ValueError(
            f"This regressor needs the rows of a jfqi.Dataset, not a {type(data).__name__}; Table() takes counts."
        )
    if not is_concrete(data) or data.action.ndim != 1:
        raise ValueError("This regressor is set up outside JAX, so its log cannot be traced or batched.")


@record
class FeatureQ:
    """A fitted model as a `QFunction` that never prefers an action without data."""

    model: Any
    tried: Array
    width: int = static()

    def __call__(self, states: Array) -> Array:
        states = checks.as_numbers("states", states, np.float64)
        if states.ndim != 2 or states.shape[1] != self.width:
            raise ValueError(f"states has shape {states.shape}, but must be features [m, {self.width}].")
        valid = checks.require_finite("states", states)
        q = self.model(states) if len(states) else np.zeros((0, len(self.tried)))
        xp = namespace(q, self.tried)
        return xp.where(valid, xp.where(self.tried[None], q, -np.inf), np.nan)


@record
class RegressionFitter:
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

    memory = _MEMORY

    @property
    def stepper(self) -> "RegressionFitter":
        """All that the loop needs. Without the search trees and users' functions, runs share a compilation."""
        return dataclasses.replace(self, as_function=None, linear=None)

    @property
    def valid(self) -> Array:
        return self.gamma == self.gamma

    @property
    def contraction(self) -> Array:
        gain = getattr(self.solver, "gain", np.inf)
        xp = namespace(gain, self.gamma)
        return self.gamma * xp.where(self.gamma > 0, gain, 0) if hasattr(self.solver, "gain") else np.float64(np.inf)

    def start(self, init: Any) -> tuple[Any, Array, Array]:
        rows, init = self.rows, getattr(init, "predict", init)
        if init is None:
            next_q = np.zeros(rows.open.shape)
        elif callable(init):
            next_q = checks.as_numbers("What init returns", init(rows.next_state), np.float64)
            checks.require_shape("What init returns", next_q, rows.open.shape, "[m, A]")
        elif rows.tried.ndim == 2:
            table = checks.as_numbers("init", init, np.float64)
            checks.require_shape("init", table, rows.tried.shape, "[S, A]")
            next_q = table[rows.next_state]
        else:
            raise ValueError("The states are feature vectors, so init must be a function from states to [m, A].")
        checks.require_finite("init at the next states", next_q, where=rows.open)
        next_q = namespace(next_q).where(rows.open, next_q, 0)
        return self.solver.first(), next_q, abs(next_q).max()

    def step(self, iterate: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        model, next_q = self.solver.fit(iterate[0], self.rows.targets(iterate[1], self.gamma))
        return model, namespace(next_q).where(self.rows.open, next_q, 0).astype(np.float64), iterate[2]

    def watch(self, iterate: tuple[Any, Array, Array]) -> Array:
        return iterate[1]

    def identity(self, iterate: tuple[Any, Array, Array]) -> Array:
        return fingerprint(iterate[1])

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

    def finish(self, iterate: tuple[Any, Array, Array]) -> FeatureQ | TableQ:
        assert self.as_function is not None
        model, tried = self.as_function(iterate[0]), self.rows.tried
        if tried.ndim == 1:
            return FeatureQ(model, tried, self.rows.next_state.shape[1])
        q = model(np.arange(len(tried), dtype=np.int32))
        acts = tried.any(1, keepdims=True)
        return TableQ(namespace(q).where(tried, q, np.where(acts, -np.inf, 0)).astype(np.float64), tried)
