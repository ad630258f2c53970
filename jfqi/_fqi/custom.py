"""Regressors that users write. Their code only ever gets copies, so it may work in place."""

import dataclasses
import inspect
from typing import Protocol, runtime_checkable

import numpy as np

from jfqi._base import Array, ArrayLike, Float, InputError, Int, checks, record, static
from jfqi._fqi.fitter import Learner
from jfqi._fqi.regression import Function, RegressionFitter, RowBackup, Solver, as_rows
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.policy import Policy


@runtime_checkable
class Regressor(Protocol):
    """What `fqi` asks of your own regressor. It is plain Python, and is called once in each iteration."""

    def fit(self, states: Array, actions: Int[Array, " n"], targets: Float[Array, " n"]) -> Function:
        """Fits `targets` at the log's `states` and `actions`, which are the same at each call.

        Returns:
            A function from m states to action values `[m, A]`, which later fits must leave as it is. A is the
            largest action in the log plus 1, or the width of `data.allowed`. The columns of actions that
            have no rows are never read.
        """


@record
class Fitted:
    """A function that was fitted outside JAX, with its answers checked."""

    predict: Function = static()
    num_actions: int = static()

    def __call__(self, states: Array) -> Float[Array, "m A"]:
        q = checks.as_numbers("What the fitted function returns", self.predict(states.copy()), np.float64)
        checks.require_shape("What the fitted function returns", q, (len(states), self.num_actions), "[m, A]")
        return q


@dataclasses.dataclass(frozen=True)
class HostSolver(Solver[Fitted | None]):
    """Calls a `Regressor`. Row i's next state is `next_states[place[i]]`."""

    regressor: Regressor
    states: Array
    actions: Int[Array, " n"]
    next_states: Array
    place: Int[Array, " n"] | slice
    num_actions: int

    def first(self) -> None:
        return None

    def fit(self, model: Fitted | None, targets: Array) -> tuple[Fitted, Array]:
        predict = self.regressor.fit(self.states.copy(), self.actions.copy(), targets)
        if not callable(predict):
            raise InputError(f"fit returned {predict!r}, but must return a function from states to [m, A].")
        fitted = Fitted(predict, self.num_actions)
        return fitted, fitted(self.next_states)[self.place]

    def function(self, model: Fitted | None) -> Fitted:
        assert model is not None
        return model


@dataclasses.dataclass(frozen=True)
class Custom(Learner):
    regressor: Regressor

    def bind(self, data: Dataset | Counts, gamma: ArrayLike, policy: Policy | None = None) -> RegressionFitter:
        if hasattr(self.regressor, "get_params") and "X" in inspect.signature(self.regressor.fit).parameters:
            raise InputError(f"Wrap the {type(self.regressor).__name__} in jfqi.regressors.Sklearn(...).")
        data = as_rows(data)
        backup = RowBackup.of(data, policy)
        solver = HostSolver(self.regressor, data.state, data.action, backup.next_state, slice(None), backup.num_actions)
        return RegressionFitter.of(solver, backup, gamma)
