"""Losses and updates of a finite class, on a log or in the population."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base.checks import as_count
from jfqi._base.precision import Array, float64, namespace
from jfqi._base.records import record
from jfqi._kernel import direct
from jfqi._kernel.classes import StructuredClass, as_class, as_stack, require_answer
from jfqi._kernel.parts import ShardedClass, by_member, part_size, target_values
from jfqi._kernel.problem import Problem
from jfqi._kernel.search import Nearest, nearest
from jfqi._kernel.tuning import tune
from jfqi._model.bellman import require_mdp
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP

MAX_LOSS_ENTRIES = 2**30


@record
class Update:
    """The member with the least loss. Fields have a leading M for a stack of targets.

    Attributes:
        index: Its place in F; the lowest, among ties. Under a trace, -1 marks bad input.
        loss: Its loss; NaN on bad input.
        q: Its table `[S, A]`, for a class that is not stacked; else None, since it is `F[index]`.
    """

    index: Array
    loss: Array
    q: Array = None


@float64
def empirical_loss(F: Array, f_prev: Array, data: Dataset | Counts, gamma: Array) -> Array:
    """L_D(f; f′) = the mean over rows of (f(s, a) − r − γ max_a′ f′(s′, a′))², for every member f.

    Args:
        F: The class, `[N, S, A]`.
        f_prev: The target f′, `[S, A]`; or a stack `[M, S, A]`, which gives the matrix `[M, N]`.
        data: The log, or its `count`.
        gamma: The discount.

    Returns:
        The losses, `[N]`.
    """
    return _loss(F, f_prev, lambda shape, **options: Problem.of_log(data, shape, gamma, **options))


@float64
def population_loss(F: Array, f_prev: Array, mdp: MDP, rho: Array = None) -> Array:
    """The expectation of `empirical_loss` when pairs are drawn from ρ: ‖f − T f′‖² plus a variance.

    Args:
        F: The class, `[N, S, A]`.
        f_prev: The target f′, `[S, A]`; or a stack `[M, S, A]`, which gives the matrix `[M, N]`.
        mdp: The model.
        rho: The law of the pairs, `[S, A]`; by default uniform over the allowed ones.
    """
    return _loss(F, f_prev, partial(_model_problem, mdp, rho))


@float64
def empirical_update(
    F: Array, f_prev: Array, data: Dataset | Counts, gamma: Array, *, batch_size: int | None = None
) -> Update:
    """φ(f′) = argmin over F of L_D(·; f′), exactly as float64 evaluation of the definition picks it.

    Args:
        F: The class: `[N, S, A]`, or a `GridClass`.
        f_prev: The target f′, `[S, A]`, or a stack `[M, S, A]`. `f_prev=F` gives the whole FQI map.
        data: The log, or its `count`.
        gamma: The discount.
        batch_size: Tables held in float64 at once. It trades memory for speed and never changes the answer.

    >>> data = Dataset(state=[0], action=[0], reward=[1.0], next_state=[0])
    >>> F = [[[0.0]], [[1.0]], [[2.0]]]
    >>> empirical_update(F, F, data, gamma=0.9).index.tolist()
    [1, 2, 2]
    """
    return _update(F, f_prev, lambda shape, **options: Problem.of_log(data, shape, gamma, **options), batch_size)


@float64
def population_update(F: Array, f_prev: Array, mdp: MDP, rho: Array = None, *, batch_size: int | None = None) -> Update:
    """φ∞(f′) = argmin over F of ‖f − T f′‖ under ρ: the update that unlimited data would make.

    Args:
        F: The class: `[N, S, A]`, or a `GridClass`.
        f_prev: The target f′, `[S, A]`, or a stack `[M, S, A]`.
        mdp: The model.
        rho: The law of the pairs, `[S, A]`; by default uniform over the allowed ones.
        batch_size: As in `empirical_update`.
    """
    return _update(F, f_prev, partial(_model_problem, mdp, rho), batch_size)


def _model_problem(mdp: MDP, rho: Array, shape: tuple[int, int], single: bool, **options: bool) -> Problem:
    """A model keeps what it packs, so packing pays even for a `single` target."""
    require_mdp(mdp)
    if shape != mdp.shape:
        raise ValueError(f"The members of F have shape {shape}, but the model has (S, A) = {mdp.shape}.")
    return Problem.of_model(mdp, rho, **options)


def _as_targets(f_prev: Array, shape: tuple[int, int]) -> Array:
    f_prev = as_stack("f_prev", f_prev, shape)
    if f_prev.ndim > 3 or 0 in f_prev.shape:
        raise ValueError(f"f_prev has shape {f_prev.shape}, but must be [S, A] or a non-empty [M, S, A].")
    return f_prev


def as_batch_size(batch_size: int | None) -> int | None:
    return None if batch_size is None else as_count("batch_size", batch_size)


def _loss(F: Array, f_prev: Array, pose: Callable[..., Problem]) -> Array:
    F = as_class(F.stack() if isinstance(F, StructuredClass) else F)
    f_prev = _as_targets(f_prev, F.shape[1:])
    if f_prev.ndim == 3 and len(f_prev) * len(F) > MAX_LOSS_ENTRIES:
        raise ValueError(
            f"A loss matrix of {len(f_prev):,} × {len(F):,} is over the limit of {MAX_LOSS_ENTRIES:,} entries. "
            "Pass fewer targets at a time; the updates find each argmin without the matrix."
        )
    problem = pose(F.shape[1:], single=f_prev.ndim == 2)
    targets = f_prev.members if isinstance(f_prev, ShardedClass) else f_prev
    losses = by_member(_losses, F, (problem, targets))
    if isinstance(f_prev, ShardedClass):
        losses = losses[: len(f_prev)]
    require_answer(losses, problem.bellman.allowed, F=F, f_prev=f_prev)
    return losses


@jax.jit
def _losses(shared: tuple[Problem, Array], F: Array) -> Array:
    (problem, f_prev), rows = shared, tune(len(F), 1, F.shape[1:]).rows

    def keep(backup: Array, variance: Array) -> Array:
        return direct.distances(problem, F, backup, rows) + variance

    values = target_values(problem, f_prev, rows)
    losses = direct.for_each_target(keep, problem, values, rows // len(F))
    valid = jnp.isfinite(values).all(1) & jnp.isfinite(losses).all(1)
    return jnp.where(valid[:, None], losses, jnp.nan).reshape(*f_prev.shape[:-2], len(F))


def _update(F: Any, f_prev: Array, pose: Callable[..., Problem], batch_size: int | None) -> Update:
    if isinstance(F, StructuredClass):
        f_prev = _as_targets(f_prev.stack() if isinstance(f_prev, StructuredClass) else f_prev, F.table_shape)
        problem = pose(F.table_shape, single=f_prev.ndim == 2, wide=f_prev.ndim == 3)
        update = F.update(problem, f_prev.reshape(-1, *F.table_shape))
        require_answer(update.loss, problem.bellman.allowed, f_prev=f_prev)
        return update if f_prev.ndim == 3 else jax.tree.map(lambda field: field[0], update)
    whole_map = f_prev is F
    F = as_class(F)
    f_prev = F if whole_map else _as_targets(f_prev, F.shape[1:])
    tuning = tune(part_size(F), part_size(f_prev), F.shape[1:], as_batch_size(batch_size))
    problem = pose(F.shape[1:], single=f_prev.ndim == 2, screened=tuning.screened)
    update = _as_update(nearest(problem, F, None if whole_map else f_prev, tuning), f_prev.ndim == 2)
    require_answer(update.loss, problem.bellman.allowed, F=F, f_prev=f_prev)
    return update


def _as_update(found: Nearest, single: bool) -> Update:
    xp = namespace(found)
    loss, first = xp.asarray(found.distance) + xp.asarray(found.variance), 0 if single else slice(None)
    valid = xp.isfinite(loss)
    return Update(xp.where(valid, xp.asarray(found.index), -1)[first], xp.where(valid, loss, np.nan)[first])
