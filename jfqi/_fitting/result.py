"""What a run of FQI returns."""

from typing import Any, Protocol

import numpy as np

from jfqi._base.checks import as_ids, require, require_ids
from jfqi._base.precision import Array, argmax, float64, is_concrete, namespace
from jfqi._base.records import record, static
from jfqi._fitting.loop import CONVERGED, CYCLED, RAN_OUT, STATUS_NAMES
from jfqi._fitting.policies import choices, expected_values, probabilities


class QFunction(Protocol):
    """A fitted function, as a pytree."""

    def __call__(self, states: Array) -> Array:
        """Action values `[m, A]`; -inf for an action that must not be taken."""


@record
class TableQ:
    """A table `[S, A]` as a `QFunction`, with the pairs that a policy may play."""

    table: Array
    allowed: Array

    def __call__(self, states: Array) -> Array:
        states = as_ids("states", states)
        xp = namespace(self, states)
        valid = require_ids("states", states, len(self.table))
        playable = self.allowed | ~self.allowed.any(1, keepdims=True)
        return xp.where(valid, xp.where(playable, self.table, -np.inf)[states], np.nan)


@record
class Iterate:
    """One f_k, as a function from state ids `[m]` or features `[m, d]` to action values `[m, A]`."""

    function: Any

    @float64
    def __call__(self, states: Array) -> Array:
        return self.function(states)


@record
class Fit:
    """The last iterate of FQI, and how the run went.

    After a run that diverged, every value is NaN, `policy` is -1 and `act` raises.

    Attributes:
        q: The last iterate, `[S, A]`; None for states given as features.
        policy: Its greedy actions, `[S]`; None for features.
        cycle_length: 1 at a fixed point; 0 if no iterate has repeated yet.
        steps: The number of fits that were needed.
        function: The last iterate, as a function of states.
        iterates: With `keep=True`, `iterates[k − 1]` is f_k as a function from states to `[m, A]`, for
            k = 1 … `steps`, or under a trace up to `iterations`. Otherwise None.
    """

    q: Array
    policy: Array
    cycle_length: Array
    steps: Array
    function: Any
    iterates: tuple[Iterate, ...] | None
    _status: Array
    _repeat: Array
    _indices: Array
    _residuals: Array
    _evaluated: Any
    iterations: int = static()

    @property
    def status(self) -> Any:
        """ "converged", "cycled", "diverged" or "ran out"; "invalid" for bad input under a trace.

        Inside a trace it is the place in ("ran out", "converged", "cycled", "diverged", "invalid").
        """
        if not is_concrete(self._status):
            return self._status
        names = np.array(STATUS_NAMES)[np.asarray(self._status)]
        return names if names.ndim else str(names)

    @property
    def path(self) -> Array:
        """For a stacked class, `path[k − 1]` is the index of f_k, `[iterations]`; otherwise None."""
        if self._indices is None:
            return None
        at = places(self.iterations, self.steps, self._repeat, self.cycle_length)
        return namespace(at, self._indices).take_along_axis(self._indices, at, -1)

    @property
    def residuals(self) -> Array:
        """sup |f_k − f_{k−1}| for k = 1 … `steps`. Traced or batched, it is padded with NaN.

        For features, the sup is over the log's next states. A regressor keeps the last 262,144.
        """
        if not is_concrete(self.steps) or np.ndim(self.steps):
            return self._residuals[..., : self.iterations]
        return np.roll(self._residuals, -int(self.steps))[
            len(self._residuals) - min(self.steps, len(self._residuals)) :
        ]

    @float64
    def predict(self, states: Array) -> Array:
        """The action values `[m, A]` of state ids `[m]` or features `[m, d]`.

        An action that is barred, or that has no data, has the value -inf.
        """
        q = self.function(states)
        return namespace(q, self._status).where(is_usable(self._status), q, np.nan)

    @float64
    def act(self, states: Array) -> Array:
        """The greedy actions `[m]`; ties go to the lowest. Under a trace, -1 marks a failure."""
        require(
            is_usable(self._status),
            lambda: f"The run's status is '{self.status}', so it has no policy. An averager (KNN, Kernel) is stable.",
        )
        q = self.predict(states)
        xp = namespace(q)
        known = ~xp.isnan(q).any(-1)
        require(known, lambda *at: f"The fitted values of states[{at[0]}] are NaN, so no action is best there.")
        return xp.where(known, q.argmax(-1).astype(np.int32) if xp is np else argmax(q), -1)

    @float64
    def values(self, states: Array) -> Array:
        """The state values `[m]`: of the policy that was evaluated, or else of the greedy one."""
        q = self.predict(states)
        if self._evaluated is None:
            return q.max(-1)
        return expected_values(q, probabilities(choices(self._evaluated, states), q.shape[-1]))


def places(iterations: int, steps: Array, repeat: Array, cycle_length: Array) -> Array:
    """Where f_1 … f_iterations lie in a history: past a repeat they go round the cycle, past a stop they stay."""
    xp = namespace(steps, repeat, cycle_length)
    k = xp.broadcast_to(xp.arange(iterations, dtype=np.int32), (*np.shape(steps), iterations))
    steps, repeat, length = (xp.asarray(number)[..., None] for number in (steps, repeat, cycle_length))
    entry = repeat - length - 1
    k = xp.where((length > 0) & (k > entry), entry + (k - entry) % xp.maximum(length, 1), k)
    return xp.minimum(k, xp.maximum(steps - 1, 0))


def is_usable(status: Array) -> Array:
    return (status == RAN_OUT) | (status == CONVERGED) | (status == CYCLED)
