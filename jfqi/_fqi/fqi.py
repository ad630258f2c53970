"""Fitted Q-Iteration, for finite classes and for regressors."""

import dataclasses

import jax
import numpy as np

from jfqi._base import Array, ArrayLike, InputError, checks
from jfqi._base.loops import branch, power_of_two, spoil, take
from jfqi._base.precision import argmax, as_array, entry_point, is_concrete, namespace
from jfqi._fqi.custom import Custom, Regressor
from jfqi._fqi.finite import Argmin
from jfqi._fqi.fitter import Fitter, Learner
from jfqi._fqi.functions import QLike
from jfqi._fqi.loop import Run, iterate_fits, iterate_on_host
from jfqi._fqi.result import Fit, places
from jfqi._fqi.status import Status, is_usable
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.labels import Labels
from jfqi._model.mdp import MDP
from jfqi._model.policy import PolicyLike, as_policy
from jfqi._search.function_class import FunctionClass
from jfqi._search.storage import as_class

MAX_ITERATIONS = 2**31 - 1
_LONGEST_HISTORY = 2**18


@entry_point
def fqi(
    F_or_regressor: ArrayLike | FunctionClass | Learner | Regressor,
    data: Dataset | Counts | MDP,
    gamma: ArrayLike,
    iterations: int,
    init: QLike | None = None,
    *,
    tolerance: ArrayLike | None = None,
    keep: bool = False,
    policy: PolicyLike | None = None,
    rho: ArrayLike | None = None,
) -> Fit:
    """Iterates f_k = argmin over F of L_D(·; f_{k−1}) on one log.

    Once an iterate repeats, the rest of the run is known, and further iterations cost nothing.

    Args:
        F_or_regressor: A stacked class `[N, S, A]`, a `FunctionClass` such as a grid, or a regressor.
        data: The log; for a finite class, `Table` or `Linear`, also its `count`, or a model, which stands for
            unlimited data.
        gamma: The discount. As everywhere, it replaces that of a model.
        iterations: The most fits to make, a plain integer.
        init: f₀: a `Fit`, a function from states to `[m, A]`, or a table `[S, A]`. By default the zero function.
        tolerance: A regressor stops once each value is this close to its fixed point: by default 1e-10 of the sizes
            of the values that it depends on, and with 0 only when an iterate repeats. That distance is a bound
            where the step is known to contract, and otherwise an estimate from the last residuals. A finite class
            stops once a residual is below it, and by default only at a repeat.
        keep: Whether to return every iterate, as `fit.iterates`.
        policy: Evaluates this policy instead: its mean takes the place of the max in the targets. It is
            actions `[S]`, probabilities `[S, A]`, a function from states to either, or a `Fit`.
        rho: For a model, the law of the pairs, `[S, A]`; by default uniform over the allowed ones.

    >>> data = Dataset(state=[0], action=[0], reward=[1.0], next_state=[0])
    >>> fit = fqi([[[0.0]], [[1.0]], [[2.0]]], data, gamma=0.9, iterations=4)
    >>> fit.path.tolist(), fit.status
    ([1, 2, 2, 2], 'converged')
    """
    iterations = checks.as_count("iterations", iterations)
    checks.require_at_most("iterations", iterations, MAX_ITERATIONS)
    tolerance = _as_tolerance(tolerance)
    checks.require_type("The log", data, Dataset, Counts, MDP)
    if isinstance(data, MDP):
        data = Counts.unlimited(data, rho)
    elif rho is not None:
        raise InputError("rho is only for a model, which stands for unlimited data: a log has its own weights.")
    policy = None if policy is None else as_policy(policy)
    fitter = _as_learner(F_or_regressor, data.labels).bind(data, gamma, policy)
    first = fitter.start(init)
    if not keep:
        first = fitter.shortcut(first, iterations, tolerance)
    run = _run(fitter.for_loop(), first, iterations, tolerance, keep)
    run = jax.tree.map(lambda leaf: as_array(leaf) if isinstance(leaf, jax.Array) else leaf, run)

    if is_concrete(run) and run.status == Status.INVALID.code:
        fitter.explain_failure()
    diverged = branch(run.status == Status.RAN_OUT.code, lambda: fitter.diverges(run), lambda: np.False_)
    status = namespace(diverged, run.status).where(diverged, Status.DIVERGED.code, run.status)
    if isinstance(data, Dataset) and is_concrete(run, status) and is_usable(status):
        with jax.core.eval_context():
            degeneracy = fitter.degeneracy(run.iterate, data)
        status = status if degeneracy is None else np.asarray(degeneracy.code)
    function = fitter.finish(fitter.at_rest(run.iterate, run.status == Status.CONVERGED.code))
    table = function.table
    q, greedy_actions = spoil(is_usable(status), (table, None if table is None else argmax(table)))
    return Fit(
        cycle_length=run.cycle_length[()],
        steps=run.steps[()],
        function=function,
        iterates=tuple(map(fitter.finish, run.kept)) if keep else None,
        _q=q,
        _policy=greedy_actions,
        _status=status,
        _repeat=run.repeat,
        _indices=run.identities.astype(np.int32) if fitter.rules.is_indexed else None,
        _residuals=run.residuals,
        _evaluated=policy,
        iterations=iterations,
        labels=function.labels or data.labels,
    )


def _as_tolerance(given: ArrayLike | None) -> Array | None:
    if given is None:
        return None
    tolerance = checks.as_numbers("tolerance", given, np.float64)
    checks.require_shape("tolerance", tolerance, (), "one number")
    checks.require(tolerance >= 0, lambda: f"tolerance is {tolerance}; it must be 0 or more.")
    return tolerance


def _as_learner(given: ArrayLike | FunctionClass | Learner | Regressor, labels: Labels) -> Learner:
    match given:
        case type():
            raise InputError(f"{given.__name__} is a class; pass an instance, {given.__name__}().")
        case Learner():
            return given
        case Regressor():
            return Custom(given)
    return Argmin(as_class(given, labels=labels))


def _run(fitter: Fitter, first: object, iterations: int, tolerance: Array | None, keep: bool) -> Run:
    """The loop's last state. With `keep`, its `kept` is the list of iterates."""
    rules = fitter.rules
    # A stacked class repeats within N + 1 steps. Rounding up lets runs of different lengths share a compilation.
    longest = min(iterations, 2 * rules.memory + 1 if rules.is_indexed else _LONGEST_HISTORY)
    capacity = power_of_two(2 * longest - 1, least=64 if rules.is_indexed else 1024)
    if not fitter.is_traceable or (keep and is_concrete(fitter, first, tolerance)):
        checks.require_concrete("This class or regressor is fitted outside JAX", fitter, first, tolerance)
        # A caller's jit would otherwise trace even this work on constants.
        with jax.core.eval_context():
            return iterate_on_host(fitter, first, np.int32(iterations), tolerance, capacity, keep)
    run = iterate_fits(fitter, first, np.int32(iterations), tolerance, iterations if keep else capacity, keep)
    if not keep:
        return run
    at = places(iterations, run.steps, run.repeat, run.cycle_length)
    kept = [jax.tree.map(lambda history, k=k: take(history, at[k]), run.kept) for k in range(iterations)]
    return dataclasses.replace(run, kept=kept)
