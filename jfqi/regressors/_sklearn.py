"""Any scikit-learn regressor, with one model for each action."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from jfqi._base import Array, InputError, checks, record, static
from jfqi._base.precision import is_concrete
from jfqi._fqi.fitter import Learner
from jfqi._fqi.regression import RegressionFitter
from jfqi._model.data import Dataset
from jfqi.regressors._density import distinct_rows
from jfqi.regressors._features import Encoder, prepare


@dataclasses.dataclass(frozen=True, eq=False)
class Sklearn(Learner):
    """Fits a fresh clone of `estimator` for each action, in each iteration.

    Ernst's tree-based FQI is `Sklearn(ExtraTreesRegressor(50, n_jobs=-1, random_state=0))`.

    Args:
        estimator: A scikit-learn regressor or pipeline. It is left as it is.
        features: As in `KNN`.
        standardise: Whether each feature is first brought to mean 0 and variance 1.
    """

    estimator: Any
    features: Any = dataclasses.field(default=None, kw_only=True)
    standardise: bool = dataclasses.field(default=True, kw_only=True)

    def bind(self, data: Dataset, gamma: Array, policy: Any = None) -> RegressionFitter:
        base, estimator = checks.optional_import("sklearn.base", "sklearn"), self.estimator
        is_estimator = isinstance(estimator, base.BaseEstimator) and hasattr(estimator, "predict")
        if not is_estimator or base.is_classifier(estimator):
            raise InputError(f"estimator is {estimator!r}; it must be an instance of a scikit-learn regressor.")
        gamma = checks.as_gamma(gamma)
        rows, encoder = prepare(self.features, data, policy, scale=self.standardise)
        # Trees answer much faster when successive queries take the same branches.
        onward, place = distinct_rows(encoder(rows.next_state))
        clone = partial(base.clone, estimator)
        solver = _SklearnSolver(encoder(data.state), data.action, onward, place, clone, rows.num_actions)
        return RegressionFitter(solver, rows, gamma, partial(_SklearnQ, encoder=encoder), on_host=True)


class _Models:
    """One fitted estimator for each action; None for an action without rows."""

    def __init__(self, estimators: list[Any]) -> None:
        self.estimators = estimators

    def __call__(self, points: Array) -> Array:
        q = np.zeros((len(points), len(self.estimators)))
        for action, estimator in enumerate(self.estimators):
            if estimator is not None:
                q[:, action] = np.ravel(estimator.predict(points))
        return q


@record
class _SklearnQ:
    models: _Models = static()
    encoder: Encoder

    def __call__(self, states: Array) -> Array:
        if not is_concrete(states):
            raise InputError("scikit-learn predicts outside JAX, so its states cannot be traced.")
        return self.models(self.encoder(states))


@record
class _SklearnSolver:
    points: Array
    action: Array
    onward: Array
    place: Array
    clone: Any = static()
    num_actions: int = static()

    def first(self) -> None:
        return None

    def fit(self, model: Any, targets: Array) -> tuple[_Models, Array]:
        groups = (self.action == action for action in range(self.num_actions))
        models = _Models([self.clone().fit(self.points[own], targets[own]) if own.any() else None for own in groups])
        return models, models(self.onward)[self.place]
