"""Q-functions: those that a run returns, and those that users give, matched to a log by their labels."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol, runtime_checkable

import jax
import numpy as np

from jfqi._base import Array, ArrayLike, Flag, Float, InputError, checks, record, static
from jfqi._base.errors import quoted
from jfqi._base.loops import spoil
from jfqi._base.precision import entry_point, namespace
from jfqi._base.types import PairMask, QTable
from jfqi._model.bellman import as_reported, mask_barred
from jfqi._model.cells import features_of_table
from jfqi._model.labels import Frame, Labels, labels_of

type States = ArrayLike | Frame | Mapping[str, ArrayLike]


@record
class Lookup:
    """A table as a function of state ids."""

    table: QTable

    def __call__(self, states: Array) -> Float[Array, "m A"]:
        ids = checks.as_ids("states", states)
        valid = checks.require_ids("states", ids, len(self.table))
        return spoil(valid, namespace(self, ids).asarray(self.table)[ids])


@record
class QFunction:
    """A function from states to action values `[m, A]`, which are -inf for an action that must not be taken.

    Attributes:
        model: A pytree that maps state ids `[m]`, or features `[m, d]`, to those values.
        labels: What its ids and features stand for; None if they are those of whatever it is used with.
    """

    model: Callable[[Array], Array]
    labels: Labels | None = static(default=None, repr=False)

    @classmethod
    def of_table(cls, table: QTable, allowed: PairMask, labels: Labels) -> QFunction:
        return cls(Lookup(as_reported(table, allowed)), labels)

    @property
    def table(self) -> QTable | None:
        """All its values, if the states are ids."""
        return self.model.table if isinstance(self.model, Lookup) else None

    @entry_point
    def __call__(
        self, states: States | None = None, *, ids: ArrayLike | None = None, labels: Iterable[object] | None = None
    ) -> Float[Array, "m A"]:
        """The values of some states, which are given as for `Fit.act`."""
        return self.model(read_states(self.labels or Labels(), states, ids, labels)[0])

    def at(self, states: Array, labels: Labels, num_actions: int, name: str, needed: Flag = np.True_) -> Array:
        """Its values `[m, A]` in the ids that `labels` names; -inf for an action that it lacks.

        A state that it lacks is refused if `needed`, and otherwise has no action either.
        """
        own = self.labels or labels
        if self.table is not None and self.labels is None and labels.states:
            checks.require_shape(name, self.table, (len(labels.states), num_actions), "[S, A]")
        known = labels.states_in(own, states, name, needed)
        is_known = np.ones(len(states), bool) if known.ndim == 2 else known >= 0
        if self.table is not None and self.labels is not None:
            is_known = is_known & ((known < len(self.table)) | needed)
        if len(states) and not is_known.any():
            raise InputError(f"{name} has none of the log's states: it knows {quoted(own.states.labels)}.")
        q = self.model(known if is_known.all() else known * is_known)
        q = checks.as_numbers(f"What {name} returns", q, np.float64)
        if q.ndim != 2 or len(q) != len(states) or (self.labels is None and q.shape[1] < num_actions):
            raise InputError(f"{name} gives shape {q.shape}, but must give [m, A] = {(len(states), num_actions)}.")
        action = labels.actions.ids_in(own.actions, num_actions)
        has_action = (action >= 0) & (action < q.shape[1])
        return mask_barred(q[:, action * has_action], is_known[:, None] & has_action[None])


@runtime_checkable
class HasQFunction(Protocol):
    """A `Fit`."""

    def usable_function(self) -> QFunction: ...


type QLike = HasQFunction | Callable[[Array], ArrayLike] | ArrayLike


def as_q_function(name: str, given: QLike) -> QFunction:
    """A `Fit`, one of its iterates, a function of states, or a table `[S, A]`."""
    if isinstance(given, QFunction):
        return given
    if inspect.ismethod(given) and isinstance(given.__self__, HasQFunction) and given.__name__ == "predict":
        given = given.__self__
    if isinstance(given, HasQFunction):
        return given.usable_function()
    if callable(given):
        return QFunction(jax.tree_util.Partial(given))
    table = checks.as_numbers(name, given, np.float64)
    if table.ndim != 2:
        raise InputError(f"{name} has shape {table.shape}, but must be a table [S, A], or a function of states.")
    return QFunction(Lookup(table), labels_of(given))


def first_values(init: QLike | None, states: Array, labels: Labels, allowed: Array, shape: tuple[int, ...]) -> Array:
    """f₀ at `states`, `[m, A]`: finite, and 0 where not `allowed`. A bare table must have this `shape`.

    Where `init` is -inf, or silent, it takes the least of the state's other values, or else 0.
    """
    if init is None:
        return np.zeros(allowed.shape)
    function = as_q_function("init", init)
    if function.table is not None and states.ndim == 2:
        raise InputError("The states are feature vectors, so init must be a function from states to [m, A].")
    if function.table is not None and function.labels is None:
        checks.require_shape("init", function.table, shape, "[S, A]")
    q = mask_barred(function.at(states, labels, allowed.shape[1], "init", np.False_), allowed)
    xp = namespace(q)
    is_silent = q == -np.inf
    least = xp.where(is_silent, np.inf, q).min(1, keepdims=True)
    q = xp.where(is_silent, xp.where(allowed & (least < np.inf), least, 0), q)
    return spoil(checks.require_finite("init", q), q)


def first_table(init: QLike | None, allowed: PairMask, labels: Labels) -> QTable:
    return first_values(init, np.arange(len(allowed), dtype=np.int32), labels, allowed, allowed.shape)


def read_states(
    own: Labels, states: States | None, ids: ArrayLike | None, labels: Iterable[object] | None
) -> tuple[Array, bool]:
    """A user's states as ids or features, and whether they were given as labels."""
    if sum(given is not None for given in (states, ids, labels)) != 1:
        raise InputError("Give the states in one way: as the first argument, as ids=, or as labels=.")
    if ids is not None:
        return checks.as_numbers("ids", ids), False
    if isinstance(states, Frame | Mapping) and own.features:
        return features_of_table(own.state_columns, states), False
    if own.states and labels is None and not isinstance(states, jax.Array):
        cells = np.atleast_1d(np.asarray(states))
        labels = cells if cells.dtype.kind not in "iuf" else None
    if labels is not None:
        wanted = list(labels if isinstance(labels, list | tuple | Iterator) else np.ravel(np.asarray(labels)))
        found = own.states.find(wanted)
        checks.require(found >= 0, lambda row: f"There is no state {wanted[row]!r}.")
        return found, True
    if own.states.look_like_ids:
        raise InputError(
            f"The states' labels are whole numbers ({quoted(own.states.labels, 4)}) that differ from their ids. "
            "Say which these are, with labels=[…] or ids=[…]."
        )
    return checks.as_numbers("states", states), False  # type: ignore[arg-type]
