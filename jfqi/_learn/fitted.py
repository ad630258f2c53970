"""Policies for states that are features, which act on the user's own columns."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from jfqi._base import Array, Float, InputError, checks, record
from jfqi._base.errors import quoted
from jfqi._fqi.result import Fit, first_best
from jfqi._learn.policy import Policy
from jfqi._learn.storage import Contents
from jfqi._model.cells import features_of_columns, features_of_records, features_of_table, is_record
from jfqi._model.labels import Frame


@record
class FeaturePolicy(Policy):
    """The `Policy` of a log whose states are features."""

    def act(self, rows: Any, *, exact_labels: bool = False) -> Any:
        return self.decide(rows, exact_labels)[0]

    def values(self, rows: Any, *, exact_labels: bool = False) -> Any:
        return self.decide(rows, exact_labels)[1]

    def decide(self, rows: Any, exact_labels: bool = False) -> tuple[Any, Any]:
        """`act` and `values`, for the cost of one."""
        features, is_single = self._features(rows, exact_labels)
        q = self.action_values(features)
        values = q.max(-1)
        return self._named(first_best(q), is_single), float(values[0]) if is_single else values

    def choose(self, states: Array) -> Array:
        return first_best(self.action_values(states))

    @abstractmethod
    def action_values(self, features: Float[Array, "m d"]) -> Float[Array, "m A"]: ...

    def _features(self, rows: Any, exact: bool) -> tuple[Array, bool]:
        """The features of some rows, and whether there was a single one: a vector, or a dict of cells."""
        encoding = self.labels.state_columns
        if type(rows).__name__ == "LazyFrame":
            rows = rows.collect()
        if type(rows).__module__.startswith("pandas") and rows.ndim == 1 and rows.index.dtype.kind == "O":
            rows = rows.to_dict() if encoding.columns else rows
        are_records = isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows)
        if not encoding.columns and (are_records or isinstance(rows, Mapping)):
            raise InputError("The log's features have no names, so give the states as an array [m, d].")
        if are_records:
            return features_of_records(encoding, rows, exact), False
        if isinstance(rows, Mapping) and is_record(encoding, rows):
            return features_of_records(encoding, [rows], exact), True
        if isinstance(rows, Frame | Mapping) and encoding.columns:
            return features_of_table(encoding, rows, exact), False
        return self._features_by_position(rows, exact)

    def _features_by_position(self, rows: Any, exact: bool) -> tuple[Array, bool]:
        """An array holds features already, as `log.state` does, or else the log's columns in their order."""
        encoding = self.labels.encoding
        if encoding is None:
            features = checks.as_numbers("states", rows)
            return np.atleast_2d(features), features.ndim < 2
        try:
            cells = np.atleast_2d(checks.as_numbers("states", rows))
        except InputError:
            cells = np.atleast_2d(np.asarray(rows, object))
        is_single = np.ndim(np.asarray(rows, cells.dtype)) < 2
        if cells.dtype != object and cells.shape[1:] == (len(self.labels.features),):
            return cells, is_single
        if cells.shape[1:] != (len(encoding.columns),):
            raise InputError(f"The states have shape {cells.shape}; the log's columns are {quoted(encoding.names)}.")
        return features_of_columns(encoding, list(cells.T), exact), is_single


@record
class FittedPolicy(FeaturePolicy):
    """The greedy policy of any regressor that was fitted to features."""

    fit: Fit

    def action_values(self, features: Float[Array, "m d"]) -> Float[Array, "m A"]:
        return self.fit.usable_function()(features)

    def _contents(self) -> Contents:
        raise InputError(
            f"This policy ({self.method.regressor}) cannot be saved. For states that are features, only the default "
            "regressor's can: learn it with no regressor, or with a CautiousMLP."
        )
