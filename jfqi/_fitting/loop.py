"""The one FQI loop: f_k = fit(T̂ f_{k−1}), until a count, a tolerance, a repeat or a blow-up."""

from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base.precision import Array
from jfqi._base.records import record

RAN_OUT, CONVERGED, CYCLED, DIVERGED, INVALID = range(5)
STATUS_NAMES = ("ran out", "converged", "cycled", "diverged", "invalid")


class Fitter(Protocol):
    """A class or a regressor bound to one log and one γ. It is a pytree, and runs with x64 on.

    An iterate is any pytree of arrays. `step` must be a function of the iterate alone.
    """

    @property
    def memory(self) -> int:
        """How many past iterates to search for a repeat."""

    @property
    def valid(self) -> Array:
        """False if traced input was bad."""

    def start(self, init: Any) -> Any:
        """f₀; the zero function if `init` is None."""

    def step(self, iterate: Any) -> Any: ...

    def watch(self, iterate: Any) -> Array:
        """The values whose largest change is the residual. They are finite unless the run has failed."""

    def identity(self, iterate: Any) -> Array:
        """An int64 that equal iterates share, and others do not: an index, or a `fingerprint`."""

    def finish(self, iterate: Any) -> Any:
        """The iterate as a `QFunction`."""


@record
class Run:
    """The loop's state. The histories have a fixed length; entries past `steps` are unused.

    Attributes:
        iterate: f_k.
        steps: k, the number of fits made.
        stop: The k at which to stop.
        status: One of the codes above.
        cycle_length: 0 until an iterate repeats.
        repeat: The k at which an iterate first repeated.
        identities: Of f_1, f_2, ….
        residuals: sup |f_k − f_{k−1}| for k = 1, 2, ….
        kept: The iterates f_1, f_2, … stacked, or None.
    """

    iterate: Any
    steps: Array
    stop: Array
    status: Array
    cycle_length: Array
    repeat: Array
    identities: Array
    residuals: Array
    kept: Any


def fingerprint(values: Array) -> Array:
    """A 64-bit hash of an array's values, for `Fitter.identity`."""
    bits = lax.bitcast_convert_type(jnp.where(values == 0, 0, values).astype(jnp.float64).ravel(), jnp.uint64)
    mixed = bits + jnp.arange(1, bits.size + 1, dtype=jnp.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return lax.bitcast_convert_type(mixed.sum(), jnp.int64)


def begin(fitter: Fitter, first: Any, iterations: Array, capacity: int, keep: bool) -> Run:
    zero = np.int32(0)
    kept = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), first) if keep else None
    stop = jnp.where(fitter.valid, iterations, 0).astype(jnp.int32)
    status = jnp.where(fitter.valid, RAN_OUT, INVALID).astype(jnp.int32)
    history = jnp.full(capacity, -1, jnp.int64), jnp.full(capacity, jnp.nan, jnp.float64)
    return Run(first, zero, stop, status, zero, zero, *history, kept)


def advance(fitter: Fitter, run: Run, iterate: Any, tolerance: Array) -> Run:
    """Records the next iterate, and decides when to stop."""
    steps, identity, values = run.steps + 1, fitter.identity(iterate), fitter.watch(iterate)
    finite = jnp.isfinite(values).all()
    residual = jnp.where(finite, jnp.abs(values - fitter.watch(run.iterate)).max(), jnp.inf)

    lags = jnp.arange(1, min(fitter.memory, len(run.identities)) + 1, dtype=jnp.int32)
    seen = (lags < steps) & (run.identities.at[run.steps - lags].get(mode="clip") == identity)
    repeats = seen.any() & (run.cycle_length == 0) & finite
    length = jnp.where(seen, lags, len(lags)).min()
    settled = (residual < tolerance) & (run.cycle_length == 0)

    # Once on a cycle, only the remainder of the iterations changes which iterate comes last.
    stop = jnp.where(repeats, steps + (run.stop - steps) % length, run.stop)
    status = jnp.where(repeats, jnp.where(length == 1, CONVERGED, CYCLED), run.status)
    status = jnp.where(finite, jnp.where(settled, CONVERGED, status), DIVERGED)

    def append(history: Array, entry: Array) -> Array:
        return history.at[run.steps].set(entry.astype(history.dtype), mode="drop")

    return Run(
        iterate=iterate,
        steps=steps,
        stop=jnp.where(settled | ~finite, steps, stop),
        status=status.astype(jnp.int32),
        cycle_length=jnp.where(repeats, length, run.cycle_length),
        repeat=jnp.where(repeats, steps, run.repeat),
        identities=append(run.identities, identity),
        residuals=append(run.residuals, residual),
        kept=None if run.kept is None else jax.tree.map(append, run.kept, iterate),
    )


@partial(jax.jit, static_argnames=("capacity", "keep"))
def iterate_fits(fitter: Fitter, first: Any, iterations: Array, tolerance: Array, capacity: int, keep: bool) -> Run:
    return lax.while_loop(
        lambda run: run.steps < run.stop,
        lambda run: advance(fitter, run, fitter.step(run.iterate), tolerance),
        begin(fitter, first, iterations, capacity, keep),
    )
