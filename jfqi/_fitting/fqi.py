"""Fitted Q-Iteration, for finite classes and for regressors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base.checks import as_count
from jfqi._base.loops import power_of_two
from jfqi._base.precision import Array, float64, is_concrete
from jfqi._fitting.loop import INVALID, Run, iterate_fits
from jfqi._fitting.result import Fit, TableQ, is_usable
from jfqi._fitting.stacked import StackedFitter
from jfqi._kernel.classes import require_answer
from jfqi._model.bellman import greedy
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset

MAX_ITERATIONS = 2**31 - 1


@float64
def fqi(F_or_regressor: Any, data: Dataset | Counts, gamma: Array, iterations: int, init: Array = None) -> Fit:
    """Iterates f_k = argmin over F of L_D(·; f_{k−1}) on one log.

    Once an iterate repeats, the rest of the run is known, and further iterations cost nothing.

    Args:
        F_or_regressor: A stacked class `[N, S, A]`, a `GridClass`, or a regressor.
        data: The log, or its `count`.
        gamma: The discount.
        iterations: k, a plain integer.
        init: f₀, `[S, A]`; by default the zero function.

    >>> data = Dataset(state=[0], action=[0], reward=[1.0], next_state=[0])
    >>> fit = fqi([[[0.0]], [[1.0]], [[2.0]]], data, gamma=0.9, iterations=4)
    >>> fit.path.tolist(), fit.status
    ([1, 2, 2, 2], 'converged')
    """
    iterations = as_count("iterations", iterations)
    if iterations > MAX_ITERATIONS:
        raise ValueError(f"iterations is {iterations:,}, over the limit of {MAX_ITERATIONS:,}.")
    stacked = not hasattr(F_or_regressor, "bind")
    fitter = StackedFitter.bind(F_or_regressor, data, gamma) if stacked else F_or_regressor.bind(data, gamma)
    # A finite class repeats within N + 1 steps. Rounding up lets runs of different lengths share a compilation.
    longest = min(iterations, 2 * fitter.memory + 1) if stacked else iterations
    capacity = power_of_two(2 * longest - 1, least=64)
    run = iterate_fits(fitter, fitter.start(init), np.int32(iterations), np.float64(0), capacity, keep=False)
    function = fitter.finish(run.iterate)
    if stacked and is_concrete(run):
        require_answer(run.residuals[0], fitter.problem.bellman.allowed, F=fitter.F)
    return Fit(*(*_conclude(run, function, stacked), iterations))


@jax.jit(static_argnums=2)
def _conclude(run: Run, function: Any, stacked: bool) -> tuple[Any, ...]:
    usable = is_usable(run.status)
    q = policy = None
    if isinstance(function, TableQ):
        q = jnp.where(usable, function.table, jnp.nan)
        function, policy = TableQ(q, function.allowed), jnp.where(usable, greedy(q, function.allowed), -1)
    # A finite class cannot diverge, so a failure there is bad input.
    status = jnp.where(stacked & ~usable, INVALID, run.status)
    indices = run.identities.astype(jnp.int32) if stacked else None
    return (
        q,
        policy,
        run.cycle_length,
        run.steps,
        function,
        status,
        run.repeat,
        indices,
        run.residuals,
        run.kept,
    )
