"""What a run of FQI returns."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jfqi._base import Array, ArrayLike, Float, Int, checks, record, static
from jfqi._base.loops import spoil
from jfqi._base.precision import argmax, as_array, entry_point, is_concrete, namespace
from jfqi._base.records import describe
from jfqi._base.types import QTable
from jfqi._fqi.functions import QFunction, States, read_states
from jfqi._fqi.status import is_usable, status_of
from jfqi._model.bellman import expected_values
from jfqi._model.labels import Labels
from jfqi._model.policy import Policy, as_shares


@record
class Fit(Policy):
    """The last iterate of FQI, and how the run went. It stands in for its greedy policy, and for f₀.

    After a run that diverged, every value is NaN, `policy` is -1 and `act` raises.

    Attributes:
        cycle_length: 1 at a fixed point; 0 if no iterate has repeated yet.
        steps: The number of fits that were needed.
        function: The last iterate, as a function of states.
        iterates: With `keep=True`, `iterates[k − 1]` is f_k as such a function, for k = 1 … `steps`, or under a
            trace up to `iterations`. Otherwise None.
        labels: Those of the log.
    """

    cycle_length: Int[Array, ""]
    steps: Int[Array, ""]
    function: QFunction
    iterates: tuple[QFunction, ...] | None
    _q: QTable | None
    _policy: Int[Array, " S"] | None
    _status: Int[Array, ""]
    _repeat: Int[Array, ""]
    _indices: Int[Array, " capacity"] | None
    _residuals: Float[Array, " capacity"]
    _evaluated: Policy | None
    iterations: int = static()
    labels: Labels = static()

    def __repr__(self) -> str:
        return describe(self, ("status", "steps", "cycle_length", "q", "policy"))

    @property
    def q(self) -> QTable:
        """The last iterate: -inf for an action that is barred or has no data. None if the states are features."""
        return self.labels.tag(self._q)

    @property
    def policy(self) -> Int[Array, " S"]:
        """Its greedy actions; None for features."""
        return self.labels.tag(self._policy)

    @property
    def num_states(self) -> int:
        """S; 0 for features."""
        return 0 if self._policy is None else self._policy.shape[-1]

    @property
    def status(self) -> Any:
        """A `Status`, or for a batch of runs an array of them."""
        return status_of(self._status)

    @property
    def path(self) -> Int[Array, " iterations"] | None:
        """For a stacked class, `path[k − 1]` is the index of f_k; otherwise None."""
        if self._indices is None:
            return None
        at = places(self.iterations, self.steps, self._repeat, self.cycle_length)
        return namespace(at, self._indices).take_along_axis(self._indices, at, -1)

    @property
    def residuals(self) -> Float[Array, " steps"]:
        """sup |f_k − f_{k−1}| for k = 1 … `steps`. Traced or batched, it is padded with zeros.

        For features, the sup is over the log's next states. A regressor keeps the last 262,144.
        """
        if not is_concrete(self.steps) or np.ndim(self.steps):
            return self._residuals[..., : self.iterations]
        steps = int(self.steps)
        return np.roll(self._residuals, -steps)[max(len(self._residuals) - steps, 0) :]

    @entry_point
    def act(
        self, states: States | None = None, *, ids: ArrayLike | None = None, labels: Iterable[object] | None = None
    ) -> Array:
        """The greedy actions `[m]`; exact ties go to the lowest. Under a trace, -1 marks a failure.

        States that are given by their labels get the labels of their actions. All others get ids.

        Args:
            states: Ids `[m]`, labels that are words, features `[m, d]`, or a frame with the log's feature columns.
            ids: State ids, for a log whose labels are whole numbers that differ from them.
            labels: State labels of any type.
        """
        given, by_label = read_states(self.labels, states, ids, labels)
        actions = self.choose(given)
        return np.array(self.labels.actions.labels, object)[actions] if by_label and self.labels.actions else actions

    @entry_point
    def predict(
        self, states: States | None = None, *, ids: ArrayLike | None = None, labels: Iterable[object] | None = None
    ) -> Float[Array, "m A"]:
        """The action values of states that are given as for `act`; -inf for an action that is barred or has no data."""
        return self._values_at(read_states(self.labels, states, ids, labels)[0])

    @entry_point
    def values(
        self, states: States | None = None, *, ids: ArrayLike | None = None, labels: Iterable[object] | None = None
    ) -> Float[Array, " m"]:
        """The state values: of the policy that was evaluated, or else of the greedy one."""
        given, _ = read_states(self.labels, states, ids, labels)
        q = self._values_at(given)
        if self._evaluated is None:
            return q.max(-1)
        given = checks.as_ids("states", given) if given.ndim == 1 else given
        return expected_values(q, as_shares(self._evaluated.choices(given, self.labels, q.shape[1]), q.shape[1]))

    def choose(self, states: Array) -> Int[Array, " m"]:
        self.usable_function()
        return first_best(self._values_at(states))

    def usable_function(self) -> QFunction:
        checks.require(
            is_usable(self._status),
            lambda: f"The run's status is '{self.status}', so it has no policy. An averager (KNN, Kernel) is stable.",
        )
        return self.function

    def _values_at(self, states: Array) -> Float[Array, "m A"]:
        return spoil(is_usable(as_array(self._status)), as_array(self.function.model(states)))


def first_best(q: Float[Array, "m A"]) -> Int[Array, " m"]:
    known = ~namespace(q).isnan(q).any(-1)
    checks.require(known, lambda *at: f"The fitted values of states[{at[0]}] are NaN, so no action is best there.")
    return spoil(known, argmax(q))


def places(iterations: int, steps: Array, repeat: Array, cycle_length: Array) -> Int[Array, "... iterations"]:
    """Where f_1 … f_iterations lie in a history: past a repeat they go round the cycle, past a stop they stay."""
    xp = namespace(steps, repeat, cycle_length)
    k = xp.broadcast_to(xp.arange(iterations, dtype=np.int32), (*np.shape(steps), iterations))
    steps, repeat, length = (xp.asarray(number)[..., None] for number in (steps, repeat, cycle_length))
    entry = repeat - length - 1
    k = xp.where((length > 0) & (k > entry), entry + (k - entry) % xp.maximum(length, 1), k)
    return xp.minimum(k, xp.maximum(steps - 1, 0))
