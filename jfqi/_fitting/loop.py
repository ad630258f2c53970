"""The one FQI loop: f_k = fit(T̂ f_{k−1}), until a count, a tolerance, a repeat or a blow-up."""

import dataclasses
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base.precision import EPS, Array
from jfqi._base.records import record, static

RAN_OUT, CONVERGED, CYCLED, DIVERGED, INVALID = range(5)
STATUS_NAMES = ("ran out", "converged", "cycled", "diverged", "invalid")

# The default tolerance of a regressor, as a share of the largest value.
RELATIVE_TOLERANCE = 1e-10
# A change this small, as a share of the largest value, is rounding.
_ROUNDING = 4 * EPS


class Fitter(Protocol):
    """A class or a regressor bound to one log and one γ. It is a pytree, and runs with x64 on.

    An iterate is any pytree of arrays. `step` must be a function of the iterate alone.

    A regressor, whose iterates need never repeat, also has:

    - `contraction`: a bound on the factor by which a step scales sup-norm distances; inf if none is known.
    - `diverges(run)`: whether a run that used all its iterations is on its way to infinity.
    - `on_host`, if `step` cannot be traced.

    Any fitter may have a `stepper`, a copy without the parts that the loop does not need, and a
    `shortcut(first, iterations, tolerance)`, a later start that leads to the same answer.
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
    """The loop's state. The histories have a fixed length, and a longer run goes round them.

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
        scale: The largest magnitude in f_0 and f_1.
        residual: The last one. Reading it from the history would make XLA copy that at every step.
        recent: Likewise the last identities, latest first.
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
    scale: Array
    residual: Array
    recent: Array


def scramble(bits: Array, counter: Array) -> Array:
    """Output number `counter` of SplitMix64 seeded with `bits`; all are uint64."""
    mixed = bits + counter * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed


@jax.jit
def fingerprint(values: Array) -> Array:
    """A 64-bit hash of an array's values, for `Fitter.identity`."""
    bits = lax.bitcast_convert_type(jnp.where(values == 0, 0, values).astype(jnp.float64).ravel(), jnp.uint64)
    return lax.bitcast_convert_type(scramble(bits, jnp.arange(1, bits.size + 1, dtype=jnp.uint64)).sum(), jnp.int64)


def begin(fitter: Fitter, first: Any, iterations: Array, capacity: int, keep: bool) -> Run:
    zero = np.int32(0)
    kept = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), first) if keep else None
    stop = jnp.where(fitter.valid, iterations, 0).astype(jnp.int32)
    status = jnp.where(fitter.valid, RAN_OUT, INVALID).astype(jnp.int32)
    history = jnp.full(capacity, -1, jnp.int64), jnp.full(capacity, jnp.nan, jnp.float64)
    scale, recent = jnp.abs(fitter.watch(first)).max(), jnp.zeros(min(fitter.memory, capacity), jnp.int64)
    return Run(first, zero, stop, status, zero, zero, *history, kept, scale, np.float64(np.nan), recent)


def _has_settled(fitter: Fitter, run: Run, residual: Array, size: Array, tolerance: Array) -> Array:
    """Whether the iterate is within `tolerance` of the fixed point, where None asks for the default."""
    contraction = getattr(fitter, "contraction", None)
    if contraction is None:
        return np.False_ if tolerance is None else residual < tolerance
    if tolerance is None:
        tolerance = RELATIVE_TOLERANCE * size
    # Without a proven rate, the last two residuals estimate one. A run that grows, however little, has not settled.
    rate = jnp.where(contraction < 1, contraction, jnp.maximum(residual / run.residual, 0.5))
    close = (run.steps > 0) | (contraction < 1)
    close &= (rate < 1) & (residual * rate < tolerance * (1 - rate))
    return close | ((tolerance > 0) & (residual <= _ROUNDING * size))


def advance(fitter: Fitter, run: Run, iterate: Any, tolerance: Array) -> Run:
    """Records the next iterate, and decides when to stop."""
    steps, identity, values = run.steps + 1, fitter.identity(iterate), fitter.watch(iterate)
    finite, size, capacity = jnp.isfinite(values).all(), jnp.abs(values).max(), len(run.identities)
    residual = jnp.where(finite, jnp.abs(values - fitter.watch(run.iterate)).max(), jnp.inf)
    scale = jnp.where(steps == 1, jnp.maximum(run.scale, size), run.scale)
    if getattr(fitter, "contraction", None) is not None:
        # From here on the rewards are lost in the rounding of the values.
        finite &= size * EPS <= scale

    lags = jnp.arange(1, len(run.recent) + 1, dtype=jnp.int32)
    seen = (lags < steps) & (run.recent == identity)
    repeats = seen.any() & (run.cycle_length == 0) & finite
    length = jnp.where(seen, lags, len(lags)).min()
    settled = _has_settled(fitter, run, residual, jnp.maximum(size, scale), tolerance) & (run.cycle_length == 0)

    # Once on a cycle, only the remainder of the iterations changes which iterate comes last.
    stop = jnp.where(repeats, steps + (run.stop - steps) % length, run.stop)
    status = jnp.where(repeats, jnp.where(length == 1, CONVERGED, CYCLED), run.status)
    status = jnp.where(finite, jnp.where(settled, CONVERGED, status), DIVERGED)

    def append(history: Array, entry: Array) -> Array:
        return history.at[run.steps % capacity].set(entry.astype(history.dtype))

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
        scale=scale,
        residual=residual,
        recent=jnp.append(identity, run.recent[:-1]),
    )


@partial(jax.jit, static_argnames=("capacity", "keep"))
def iterate_fits(fitter: Fitter, first: Any, iterations: Array, tolerance: Array, capacity: int, keep: bool) -> Run:
    return lax.while_loop(
        lambda run: run.steps < run.stop,
        lambda run: advance(fitter, run, fitter.step(run.iterate), tolerance),
        begin(fitter, first, iterations, capacity, keep),
    )


@record
class _Observer:
    """All that `advance` needs of a fitter. Its iterates are the pairs (watched values, identity)."""

    valid: Array
    contraction: Array
    memory: int = static()

    def watch(self, seen: tuple[Array, Array]) -> Array:
        return seen[0]

    def identity(self, seen: tuple[Array, Array]) -> Array:
        return seen[1]


_begin = jax.jit(begin, static_argnums=(3, 4))
_advance = jax.jit(advance)
_step = jax.jit(lambda fitter, iterate: fitter.step(iterate))
_observe = jax.jit(lambda fitter, iterate: (fitter.watch(iterate), fitter.identity(iterate)))


def iterate_on_host(
    fitter: Fitter, iterate: Any, iterations: Array, tolerance: Array, capacity: int, keep: bool
) -> tuple[Run, list[Any]]:
    """The same loop in Python, for fits that cannot be traced, and to keep only as many iterates as are made."""
    on_host = getattr(fitter, "on_host", False)
    fitter = fitter if on_host else jax.device_put(fitter)

    def observe(iterate: Any) -> tuple[Array, Array]:
        return (fitter.watch(iterate), fitter.identity(iterate)) if on_host else _observe(fitter, iterate)

    observer: Any = _Observer(fitter.valid, getattr(fitter, "contraction", None), fitter.memory)
    run, kept = _begin(observer, observe(iterate), iterations, capacity, False), []
    while int(run.steps) < int(run.stop):
        iterate = fitter.step(iterate) if on_host else _step(fitter, iterate)
        run = _advance(observer, run, observe(iterate), tolerance)
        kept += [iterate] if keep else []
    return dataclasses.replace(run, iterate=iterate), kept
