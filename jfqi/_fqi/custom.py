"""Regressors that users write."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np

from jfqi._base import Array, InputError, checks, record, static
from jfqi._fqi.fitter import Learner
from jfqi._fqi.regression import RegressionFitter, Rows


@runtime_checkable
class Regressor(Protocol):
    """What `fqi` asks of your own regressor. It is plain Python, and is called once in each iteration."""

    def fit(self, states: Array, actions: Array, targets: Array) -> Callable[[Array], Array]:
        """Fits `targets` `[n]` at the log's `states` and `actions`, which are the same at each call.

        Returns:
            A function from m states to action values `[m, A]`, which later fits must leave as it is. A is the
            largest action in the log plus 1, or the width of `data.allowed`. The columns of actions that
            have no rows are never read.
        """


@record
class _Fitted:
    predict: Any = static()
    num_actions: int = static()

    def __call__(self, states: Array) -> Array:
        q = checks.as_numbers("What the fitted function returns", self.predict(states), np.float64)
        checks.require_shape("What the fitted function returns", q, (len(states), self.num_actions), "[m, A]")
        return q


@record
class _CustomSolver:
    state: Array
    action: Array
    next_state: Array
    regressor: Any = static()
    num_actions: int = static()

    def first(self) -> None:
        return None

    def fit(self, model: Any, targets: Array) -> tuple[_Fitted, Array]:
        predict = self.regressor.fit(self.state, self.action, targets)
        if not callable(predict):
            raise InputError(f"fit returned {predict!r}, but must return a function from states to [m, A].")
        fitted = _Fitted(predict, self.num_actions)
        return fitted, fitted(self.next_state)


@dataclasses.dataclass(frozen=True)
class Custom(Learner):
    regressor: Regressor

    def bind(self, data: Any, gamma: Any, policy: Any = None) -> RegressionFitter:
        return _bind(self.regressor, data, gamma, policy)


def _bind(regressor: Regressor, data: Any, gamma: Array, policy: Any) -> RegressionFitter:
    if hasattr(regressor, "get_params") and "X" in inspect.signature(regressor.fit).parameters:
        raise InputError(f"Wrap the {type(regressor).__name__} in jfqi.regressors.Sklearn(...).")
    rows = Rows.of(data, policy)
    columns = [np.asarray(column).view() for column in (data.state, data.action, rows.next_state)]
    for column in columns:
        column.setflags(write=False)
    solver = _CustomSolver(columns[0], columns[1], columns[2], regressor, rows.num_actions)
    return RegressionFitter(solver, rows, checks.as_gamma(gamma), lambda fitted: fitted, on_host=True)
