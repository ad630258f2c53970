"""What a run of FQI returns."""

from typing import Any, Protocol

import numpy as np

from jfqi._base.checks import as_ids, require_ids
from jfqi._base.precision import Array, float64, is_concrete, namespace
from jfqi._base.records import record, static
from jfqi._fitting.loop import CONVERGED, CYCLED, RAN_OUT, STATUS_NAMES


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
class Fit:
    """The last iterate of FQI, and how the run went.

    Attributes:
        q: The last iterate, `[S, A]`; None for states given as features.
        policy: Its greedy actions, `[S]`; None for features.
        cycle_length: 1 at a fixed point; 0 if no iterate has repeated yet.
        steps: The number of fits that were needed.
        function: The last iterate, as a function of states.
    """

    q: Array
    policy: Array
    cycle_length: Array
    steps: Array
    function: Any
    _status: Array
    _repeat: Array
    _indices: Array
    _residuals: Array
    _kept: Any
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
        return None if self._indices is None else self._unroll(self._indices, shift=1)

    @property
    def residuals(self) -> Array:
        """sup |f_k − f_{k−1}| for k = 1 … `steps`. Traced or batched, it is padded with NaN."""
        single = is_concrete(self.steps) and np.ndim(self.steps) == 0
        return self._residuals[..., : min(int(self.steps), self.iterations) if single else self.iterations]

    @float64
    def predict(self, states: Array) -> Array:
        """The action values `[m, A]` of state ids `[m]` or features `[m, d]`."""
        return self.function(states)

    def _unroll(self, history: Array, shift: int) -> Array:
        """Extends a history past the first repeat by going round the cycle."""
        xp = namespace(history, self._repeat)
        history, k = xp.asarray(history), xp.arange(self.iterations, dtype=np.int32)
        k = xp.broadcast_to(k, (*history.shape[:-1], self.iterations))
        length = xp.asarray(self.cycle_length)[..., None]
        entry = xp.asarray(self._repeat)[..., None] - length - shift
        k = xp.where((length > 0) & (k > entry), entry + (k - entry) % xp.maximum(length, 1), k)
        return xp.take_along_axis(history, xp.minimum(k, history.shape[-1] - 1), -1)


def is_usable(status: Array) -> Array:
    return (status == RAN_OUT) | (status == CONVERGED) | (status == CYCLED)
