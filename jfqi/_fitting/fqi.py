"""Fitted Q-Iteration, for finite classes and for regressors."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base.checks import as_count, as_numbers, require
from jfqi._base.loops import branch, power_of_two, take
from jfqi._base.precision import Array, as_array, float64, is_concrete, namespace
from jfqi._fitting.custom import bind_custom
from jfqi._fitting.loop import DIVERGED, INVALID, RAN_OUT, Run, iterate_fits, iterate_on_host
from jfqi._fitting.result import Fit, Iterate, TableQ, is_usable, places
from jfqi._fitting.stacked import StackedFitter
from jfqi._kernel.classes import require_answer
from jfqi._model.bellman import greedy
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP

MAX_ITERATIONS = 2**31 - 1
_LONGEST_HISTORY = 2**18


@float64
def fqi(
    F_or_regressor: Any,
    data: Dataset | Counts | MDP,
    gamma: Array,
    iterations: int,
    init: Any = None,
    *,
    tolerance: Array = None,
    keep: bool = False,
    policy: Any = None,
) -> Fit:
    """Iterates f_k = argmin over F of L_D(·; f_{k−1}) on one log.

    Once an iterate repeats, the rest of the run is known, and further iterations cost nothing.

    Args:
        F_or_regressor: A stacked class `[N, S, A]`, a `GridClass`, or a regressor.
        data: The log; for a finite class or `Table`, also its `count`, or a model, which stands for
            unlimited data spread evenly over its pairs.
        gamma: The discount.
        iterations: The most fits to make, a plain integer.
        init: f₀, `[S, A]`; for features, a function from states to `[m, A]`. By default the zero function.
        tolerance: A regressor stops once it is this close to its fixed point in sup norm: by default 1e-10
            of the largest value, and with 0 only when an iterate repeats. That distance is a bound where the
            step is known to contract, and otherwise an estimate from the last residuals. A finite class
            stops once a residual is below it, and by default only at a repeat.
        keep: Whether to return every iterate, as `fit.iterates`.
        policy: Evaluates this policy instead: its mean takes the place of the max in the targets. It is
            actions `[S]`, probabilities `[S, A]`, a function from states to either, or a `Fit`.

    >>> data = Dataset(state=[0], action=[0], reward=[1.0], next_state=[0])
    >>> fit = fqi([[[0.0]], [[1.0]], [[2.0]]], data, gamma=0.9, iterations=4)
    >>> fit.path.tolist(), fit.status
    ([1, 2, 2, 2], 'converged')
    """
    iterations = as_count("iterations", iterations)
    if iterations > MAX_ITERATIONS:
        raise ValueError(f"iterations is {iterations:,}, over the limit of {MAX_ITERATIONS:,}.")
    if tolerance is not None:
        tolerance = as_numbers("tolerance", tolerance, np.float64)
        if tolerance.ndim:
            raise ValueError(f"tolerance must be one number, not shape {tolerance.shape}.")
        require(tolerance >= 0, lambda: f"tolerance is {tolerance}; it must be 0 or more.")
    if isinstance(data, MDP):
        data = Counts(data.outcomes, data.allowed.astype(np.float64), data.allowed, 0 * data.gamma)
    fitter = _bind(F_or_regressor, data, gamma, policy)
    stacked = isinstance(fitter, StackedFitter)
    # A finite class repeats within N + 1 steps. Rounding up lets runs of different lengths share a compilation.
    longest = min(iterations, 2 * fitter.memory + 1 if stacked else _LONGEST_HISTORY)
    capacity = power_of_two(2 * longest - 1, least=64 if stacked else 1024)
    first = fitter.start(init)
    if hasattr(fitter, "shortcut") and not keep:
        first = fitter.shortcut(first, iterations, tolerance)
    run, kept = _run(getattr(fitter, "stepper", fitter), first, iterations, tolerance, capacity, keep)
    if stacked and is_concrete(run):
        require_answer(as_array(run.residuals)[0], fitter.problem.bellman.allowed, F=fitter.F)

    status, function = as_array(run.status), fitter.finish(run.iterate)
    if hasattr(fitter, "diverges"):
        diverged = branch(status == RAN_OUT, lambda: fitter.diverges(run), lambda: np.False_)
        status = namespace(diverged, status).where(diverged, np.int32(DIVERGED), status)
    q = greedy_actions = indices = None
    if isinstance(function, TableQ):
        q, greedy_actions, status = _conclude(function, status, stacked)
        function = TableQ(q, function.allowed)
    if stacked:
        indices = namespace(run).asarray(run.identities).astype(np.int32)
    return Fit(
        q=q,
        policy=greedy_actions,
        cycle_length=run.cycle_length,
        steps=run.steps,
        function=function,
        iterates=tuple(Iterate(fitter.finish(iterate)) for iterate in kept) if keep else None,
        _status=status,
        _repeat=run.repeat,
        _indices=indices,
        _residuals=run.residuals,
        _evaluated=_as_pytree(policy),
        iterations=iterations,
    )


def _bind(F_or_regressor: Any, data: Dataset | Counts, gamma: Array, policy: Any) -> Any:
    if isinstance(F_or_regressor, type):
        raise ValueError(f"{F_or_regressor.__name__} is a class; pass an instance, {F_or_regressor.__name__}().")
    if hasattr(F_or_regressor, "bind"):
        if policy is None:
            return F_or_regressor.bind(data, gamma)
        if "policy" not in inspect.signature(F_or_regressor.bind).parameters:
            raise ValueError(
                f"A {type(F_or_regressor).__name__} cannot evaluate a policy; use a stacked class or a regressor."
            )
        return F_or_regressor.bind(data, gamma, policy=policy)
    if hasattr(F_or_regressor, "fit"):
        return bind_custom(F_or_regressor, data, gamma, policy)
    return StackedFitter.bind(F_or_regressor, data, gamma, policy)


def _run(fitter: Any, first: Any, iterations: int, tolerance: Array, capacity: int, keep: bool) -> tuple[Run, Any]:
    """The loop's last state, and with `keep` the iterates."""
    concrete = is_concrete(fitter, first, tolerance)
    if getattr(fitter, "on_host", False) or (keep and concrete):
        if not concrete:
            raise ValueError("This class or regressor is fitted outside JAX, so fqi cannot be traced with it.")
        # A caller's jit would otherwise trace even this work on constants.
        with jax.core.eval_context():
            return iterate_on_host(fitter, first, np.int32(iterations), tolerance, capacity, keep)
    run = iterate_fits(fitter, first, np.int32(iterations), tolerance, iterations if keep else capacity, keep)
    if not keep:
        return run, None
    at = places(iterations, run.steps, run.repeat, run.cycle_length)
    kept = jax.tree.map(lambda leaf: take(leaf, at), run.kept)
    return run, [jax.tree.map(lambda leaf, k=k: leaf[k], kept) for k in range(iterations)]


def _as_pytree(policy: Any) -> Any:
    if policy is None or isinstance(policy, Fit):
        return policy
    policy = getattr(policy, "act", policy)
    return jax.tree_util.Partial(policy) if callable(policy) else as_numbers("policy", policy).copy()


@jax.jit(static_argnums=2)
def _conclude(function: TableQ, status: Array, stacked: bool) -> tuple[Array, Array, Array]:
    usable = is_usable(status)
    q = jnp.where(usable, function.table, jnp.nan)
    # A finite class cannot diverge, so a failure there is bad input.
    status = jnp.where(stacked & ~usable, INVALID, status)
    return q, jnp.where(usable, greedy(q, function.allowed), -1), status
