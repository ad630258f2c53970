"""Any scikit-learn regressor, with one model for each action."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from jfqi._base import Array, ArrayLike, Float, InputError, checks
from jfqi._fqi.custom import HostSolver
from jfqi._fqi.fitter import Learner
from jfqi._fqi.regression import Function, RegressionFitter
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.policy import Policy
from jfqi.regressors._density import distinct_points
from jfqi.regressors._features import Encoded, Features


@dataclasses.dataclass(frozen=True, eq=False)
class Sklearn(Learner):
    """Fits a fresh clone of `estimator` for each action, in each iteration.

    Ernst's tree-based FQI is `Sklearn(ExtraTreesRegressor(50, n_jobs=-1, random_state=0))`.

    Args:
        estimator: A scikit-learn regressor or pipeline. It is left as it is.
        features: As in `KNN`.
        standardise: Whether the features are first standardised, which appends a column for each that has outliers.
    """

    estimator: Any
    _: dataclasses.KW_ONLY
    features: Features = None
    standardise: bool = True

    def bind(self, data: Dataset | Counts, gamma: ArrayLike, policy: Policy | None = None) -> RegressionFitter:
        base = checks.optional_import("sklearn.base", "sklearn")
        if not (isinstance(self.estimator, base.BaseEstimator) and base.is_regressor(self.estimator)):
            raise InputError(f"estimator is {self.estimator!r}; it must be an instance of a scikit-learn regressor.")
        log = Encoded.of(data, policy, self.features, scale=self.standardise)
        num_actions = log.backup.num_actions
        # Trees answer much faster when successive queries take the same branches.
        onward, place = distinct_points(log.onward)
        solver = HostSolver(_ByAction(self.estimator, num_actions), log.points, log.action, onward, place, num_actions)
        return RegressionFitter.of(solver, log.backup, gamma, log.encoder)


@dataclasses.dataclass(frozen=True)
class _ByAction:
    estimator: Any
    num_actions: int

    def fit(self, states: Array, actions: Array, targets: Array) -> Function:
        from sklearn.base import clone

        rows = {action: actions == action for action in np.flatnonzero(np.bincount(actions)).tolist()}
        models = {action: clone(self.estimator).fit(states[own], targets[own]) for action, own in rows.items()}
        return partial(self._predict, models)

    def _predict(self, models: dict[int, Any], points: Array) -> Float[Array, "m A"]:
        checks.require_concrete("scikit-learn predicts outside JAX", points)
        q = np.zeros((len(points), self.num_actions))
        for action, model in models.items():
            q[:, action] = np.ravel(model.predict(points.copy()))
        return q
