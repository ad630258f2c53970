"""The one FQI loop: f_k = fit(T̂ f_{k−1}), until a count, a tolerance, a repeat or a blow-up."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import EPS, Array, Flag, Float, Int, Scalar, record
from jfqi._base.progress import progress
from jfqi._fqi.fitter import Fitter, Rules
from jfqi._fqi.status import Status

# The default tolerance of a regressor, as a share of each value's own size.
RELATIVE_TOLERANCE = 1e-10
# A change this small, as a share of a value, is rounding.
_ROUNDING = 4 * EPS


@record
class Run:
    """The loop's state. The histories have a fixed length, and a longer run goes round them.

    Attributes:
        iterate: f_k.
        steps: k, the number of fits made.
        stop: The k at which to stop.
        status: The code of a `Status`.
        cycle_length: 0 until an iterate repeats.
        repeat: The k at which an iterate first repeated.
        identities: Of f_1, f_2, ….
        residuals: sup |f_k − f_{k−1}| for k = 1, 2, ….
        kept: The iterates f_1, f_2, … stacked, or None.
        sizes: The largest magnitude that each watched value has had; None for a finite class.
        first_size: The largest magnitude in f_0 and f_1.
        residual: The last one. Reading it from the history would make XLA copy that at every step.
        recent: Likewise the last identities, latest first.
    """

    iterate: Any
    steps: Int[Array, ""]
    stop: Int[Array, ""]
    status: Int[Array, ""]
    cycle_length: Int[Array, ""]
    repeat: Int[Array, ""]
    identities: Int[Array, " capacity"]
    residuals: Float[Array, " capacity"]
    kept: Any
    sizes: Float[Array, "..."] | None
    first_size: Float[Array, ""]
    residual: Float[Array, ""]
    recent: Int[Array, " memory"]


class _Seen(NamedTuple):
    """All that the loop reads of one step."""

    before: Float[Array, "..."]
    after: Float[Array, "..."]
    identity: Int[Array, ""]


@partial(jax.jit, static_argnames=("capacity", "keep"))
def iterate_fits(
    fitter: Fitter, first: Any, iterations: Scalar, tolerance: Array | None, capacity: int, keep: bool
) -> Run:
    def step(run: Run) -> Run:
        iterate, seen = _take_step(fitter, run.iterate)
        kept = jax.tree.map(partial(_append, run), run.kept, iterate) if keep else None
        return dataclasses.replace(_advance(fitter.rules, run, seen, tolerance), iterate=iterate, kept=kept)

    run = _begin(fitter.rules, fitter.watch(first), iterations, capacity)
    kept = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), first) if keep else None
    return lax.while_loop(lambda run: run.steps < run.stop, step, dataclasses.replace(run, iterate=first, kept=kept))


def iterate_on_host(
    fitter: Fitter, iterate: Any, iterations: Scalar, tolerance: Array | None, capacity: int, keep: bool
) -> Run:
    """The same loop in Python, for fits that cannot be traced. With `keep`, `kept` lists just the iterates made."""
    rules = fitter.rules
    take_step = _take_step
    if fitter.is_traceable:
        fitter = jax.device_put(fitter)
        take_step = jax.jit(_take_step)
    run = _begin(rules, fitter.watch(iterate), iterations, capacity)
    kept = []
    with progress(int(iterations), "fitting", " fits") as bar:
        while int(run.steps) < int(run.stop):
            iterate, seen = take_step(fitter, iterate)
            run = _advance(rules, run, seen, tolerance)
            kept += [iterate] * keep
            bar.update()
    return dataclasses.replace(run, iterate=iterate, kept=kept)


def _take_step(fitter: Fitter, iterate: Any) -> tuple[Any, _Seen]:
    following = fitter.step(iterate)
    return following, _Seen(fitter.watch(iterate), fitter.watch(following), fitter.identity(following))


@partial(jax.jit, static_argnums=3)
def _begin(rules: Rules, values: Array, iterations: Scalar, capacity: int) -> Run:
    zero = jnp.zeros((), jnp.int32)
    return Run(
        iterate=None,
        steps=zero,
        stop=jnp.where(rules.valid, iterations, zero),
        status=jnp.where(rules.valid, Status.RAN_OUT.code, Status.INVALID.code),
        cycle_length=zero,
        repeat=zero,
        identities=jnp.full(capacity, -1, jnp.int64),
        residuals=jnp.zeros(capacity, jnp.float64),
        kept=None,
        sizes=None if rules.contraction is None else jnp.abs(values),
        first_size=jnp.abs(values).max(),
        residual=jnp.zeros((), jnp.float64),
        recent=jnp.zeros(min(rules.memory, capacity), jnp.int64),
    )


@jax.jit
def _advance(rules: Rules, run: Run, seen: _Seen, tolerance: Array | None) -> Run:
    """Records one step, and decides when to stop."""
    steps = run.steps + 1
    change = jnp.abs(seen.after - seen.before)
    size = jnp.abs(seen.after).max()
    finite = jnp.isfinite(seen.after).all()
    residual = jnp.where(finite, change.max(), jnp.inf)
    first_size = jnp.where(steps == 1, jnp.maximum(run.first_size, size), run.first_size)
    lags = jnp.arange(1, len(run.recent) + 1, dtype=jnp.int32)
    earlier = (lags < steps) & (run.recent == seen.identity)
    length = jnp.where(earlier, lags, len(lags)).min()
    if run.sizes is None or rules.contraction is None:
        sizes = None
        settled: Flag = np.False_ if tolerance is None else residual < tolerance
        is_fixed = length == 1
    else:
        sizes = jnp.maximum(run.sizes, jnp.abs(seen.after))
        settled = _has_settled(rules, run, change, sizes, tolerance)
        # Beyond this size the rewards are lost in the rounding of the values.
        finite &= size * EPS <= first_size
        # A contraction can cycle only in its last bits.
        is_fixed = (length == 1) | (rules.contraction < 1)
    repeats = earlier.any() & (run.cycle_length == 0) & finite
    settled &= run.cycle_length == 0

    # Once on a cycle, only the remainder of the iterations changes which iterate comes last.
    stop = jnp.where(repeats, steps + (run.stop - steps) % length, run.stop)
    status = jnp.where(repeats, Status.CYCLED.code, run.status)
    status = jnp.where(settled | (repeats & is_fixed), Status.CONVERGED.code, status)
    # A finite class cannot diverge, so a failure there is bad input.
    failure = Status.INVALID if sizes is None else Status.DIVERGED
    return dataclasses.replace(
        run,
        steps=steps,
        stop=jnp.where(settled | ~finite, steps, stop),
        status=jnp.where(finite, status, failure.code),
        cycle_length=jnp.where(repeats, length, run.cycle_length),
        repeat=jnp.where(repeats, steps, run.repeat),
        identities=_append(run, run.identities, seen.identity),
        residuals=_append(run, run.residuals, residual),
        sizes=sizes,
        first_size=first_size,
        residual=residual,
        recent=jnp.append(seen.identity, run.recent[:-1]),
    )


def _has_settled(rules: Rules, run: Run, change: Array, sizes: Array, tolerance: Array | None) -> Flag:
    """Whether each value is within `tolerance` of the fixed point; by default, a tiny share of its own size.

    A step that contracts by c leaves at most c / (1 − c) times its change still to come.
    """
    assert rules.contraction is not None
    is_proven = rules.contraction < 1
    # Without a proven rate, the last two residuals estimate one. A run that grows, however little, has not settled.
    estimate = change.max() / jnp.where(run.residual > 0, run.residual, 1)
    rate = jnp.where(is_proven, rules.contraction, jnp.where(run.residual > 0, jnp.maximum(estimate, 0.5), 1))
    allowed = RELATIVE_TOLERANCE * sizes if tolerance is None else tolerance
    is_close = (rate < 1) & (change * rate < allowed * (1 - rate))
    is_rounding = change <= _ROUNDING * (sizes if rules.is_local else sizes.max())
    return (is_close | is_rounding).all() & (True if tolerance is None else tolerance > 0)


def _append(run: Run, history: Array, entry: Array) -> Array:
    return jnp.asarray(history).at[run.steps % len(history)].set(entry.astype(history.dtype))
