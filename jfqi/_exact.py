"""The exact core: losses, updates and the closure check of a finite class. `definitions` says the same plainly."""

import dataclasses

import jax
import numpy as np

from jfqi._base import Array, ArrayLike, Float, checks
from jfqi._base.packing import Use
from jfqi._base.precision import as_array, entry_point
from jfqi._model.counts import Counts, count, count_for_one_backup
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP, require_mdp
from jfqi._model.policy import PolicyLike
from jfqi._search import direct
from jfqi._search.closure import Closure
from jfqi._search.function_class import FunctionClass, Stack, Update, require_answer
from jfqi._search.problem import Problem
from jfqi._search.storage import as_class
from jfqi._search.tuning import tune

MAX_LOSS_ENTRIES = 2**30
type ClassLike = ArrayLike | FunctionClass


@entry_point
def empirical_loss(
    F: ClassLike, f_prev: ClassLike, data: Dataset | Counts, gamma: ArrayLike, *, policy: PolicyLike | None = None
) -> Float[Array, "*M N"]:
    """L_D(f; f′) = the mean over rows of (f(s, a) − r − γ max_a′ f′(s′, a′))², for every member f.

    Args:
        F: The class, `[N, S, A]`.
        f_prev: The target f′, `[S, A]`; or a stack `[M, S, A]`, which gives the matrix `[M, N]`.
        data: The log, or its `count`.
        gamma: The discount.
        policy: A policy π, as `evaluate` takes it. Its mean over a′ then takes the place of the max.
    """
    checks.require_type("The log", data, Dataset, Counts)
    members = as_class(F, labels=data.labels).listed()
    return _losses(members, f_prev, *_counted(data, members, f_prev, gamma, policy))


@entry_point
def population_loss(
    F: ClassLike, f_prev: ClassLike, mdp: MDP, rho: ArrayLike | None = None, *, policy: PolicyLike | None = None
) -> Float[Array, "*M N"]:
    """The expectation of `empirical_loss` when pairs are drawn from ρ: ‖f − T f′‖² plus a variance.

    Args:
        F: The class, `[N, S, A]`.
        f_prev: The target f′, `[S, A]`; or a stack `[M, S, A]`, which gives the matrix `[M, N]`.
        mdp: The model.
        rho: The law of the pairs, `[S, A]`; by default uniform over the allowed ones.
        policy: As in `empirical_loss`.
    """
    require_mdp(mdp)
    return _losses(as_class(F, mdp.shape, labels=mdp.labels).listed(), f_prev, *_modelled(mdp, rho, f_prev, policy))


@entry_point
def empirical_update(
    F: ClassLike,
    f_prev: ClassLike,
    data: Dataset | Counts,
    gamma: ArrayLike,
    *,
    policy: PolicyLike | None = None,
    batch_size: int | None = None,
) -> Update:
    """φ(f′) = argmin over F of L_D(·; f′), exactly as float64 evaluation of the definition picks it.

    Args:
        F: The class: `[N, S, A]`, or a `FunctionClass` such as a grid.
        f_prev: The target f′, `[S, A]`, or a stack `[M, S, A]`. `f_prev=F` gives the whole FQI map.
        data: The log, or its `count`.
        gamma: The discount.
        policy: As in `empirical_loss`.
        batch_size: Tables held in float64 at once. It trades memory for speed and never changes the answer.

    >>> data = Dataset(state=[0], action=[0], reward=[1.0], next_state=[0])
    >>> F = [[[0.0]], [[1.0]], [[2.0]]]
    >>> empirical_update(F, F, data, gamma=0.9).index.tolist()
    [1, 2, 2]
    """
    checks.require_type("The log", data, Dataset, Counts)
    members = as_class(F, labels=data.labels)
    f_prev = members if f_prev is F else f_prev
    return _update(members, f_prev, *_counted(data, members, f_prev, gamma, policy), batch_size)


@entry_point
def population_update(
    F: ClassLike,
    f_prev: ClassLike,
    mdp: MDP,
    rho: ArrayLike | None = None,
    *,
    policy: PolicyLike | None = None,
    batch_size: int | None = None,
) -> Update:
    """φ∞(f′) = argmin over F of ‖f − T f′‖ under ρ: the update that unlimited data would make.

    Args:
        F: The class: `[N, S, A]`, or a `FunctionClass` such as a grid.
        f_prev: The target f′, `[S, A]`, or a stack `[M, S, A]`.
        mdp: The model.
        rho: The law of the pairs, `[S, A]`; by default uniform over the allowed ones.
        policy: As in `empirical_loss`.
        batch_size: As in `empirical_update`.
    """
    require_mdp(mdp)
    members = as_class(F, mdp.shape, labels=mdp.labels)
    f_prev = members if f_prev is F else f_prev
    return _update(members, f_prev, *_modelled(mdp, rho, f_prev, policy), batch_size)


@entry_point
def check_closure(
    F: ClassLike,
    mdp: MDP,
    rho: ArrayLike | None = None,
    *,
    policy: PolicyLike | None = None,
    batch_size: int | None = None,
) -> Closure:
    """Measures max over f′ of min over f of ‖f − T f′‖² under ρ, and tests T F ⊆ F.

    A backup counts as a member if they agree on every pair within four units in the last place of F's dtype, or of
    the model's if that is coarser, relative to E|r| + γ P|V| at that pair.

    Args:
        F: The class: `[N, S, A]`, or a `FunctionClass`. For a grid the error is bracketed.
        mdp: The model.
        rho: Weights for the distances, `[S, A]`; by default uniform. `closed` does not depend on them.
        policy: As in `empirical_loss`.
        batch_size: As in `empirical_update`.

    >>> mdp = MDP.from_outcomes([0], [0], [0], [1.0], [1.0], done=[True], gamma=0.9)
    >>> bool(check_closure([[[0.0]], [[1.0]]], mdp).closed)
    True
    """
    require_mdp(mdp)
    members = as_class(F, mdp.shape, labels=mdp.labels)
    closure = members.closure(Problem.of(mdp, rho, Use.BATCHES, policy=policy), _as_batch_size(batch_size))
    require_answer(closure.error, mdp.allowed, F=members)
    return closure


def _is_single(f_prev: ClassLike) -> bool:
    return not isinstance(f_prev, FunctionClass) and checks.rank_of("f_prev", f_prev) == 2


def _counted(
    data: Dataset | Counts, F: FunctionClass, f_prev: ClassLike, gamma: ArrayLike, policy: PolicyLike | None
) -> tuple[MDP, Problem]:
    """A log is an MDP, with its frequencies as ρ. For one target, merging and packing its rows would not pay."""
    if _is_single(f_prev):
        counts = count_for_one_backup(data, F.table_shape)
        use = Use.VECTORS if counts is data else Use.ONCE
    else:
        counts = count(data, F.table_shape)
        use = Use.BATCHES
    mdp = counts.as_mdp(gamma)
    return mdp, Problem.of(mdp, counts.rho, use, counts.noise, policy=policy)


def _modelled(mdp: MDP, rho: ArrayLike | None, f_prev: ClassLike, policy: PolicyLike | None) -> tuple[MDP, Problem]:
    use = Use.VECTORS if _is_single(f_prev) else Use.BATCHES
    return mdp, Problem.of(mdp, rho, use, np.float64(0), policy=policy)


def _as_targets(f_prev: ClassLike, mdp: MDP) -> Stack:
    if not isinstance(f_prev, FunctionClass) and _is_single(f_prev):
        f_prev = checks.as_numbers("f_prev", mdp.labels.arrange("f_prev", f_prev, mdp.shape, mdp.allowed, 0))[None]
    return as_class(f_prev, mdp.shape, "f_prev", mdp.labels).listed()


def _as_batch_size(batch_size: int | None) -> int | None:
    return None if batch_size is None else checks.as_count("batch_size", batch_size)


def _losses(F: Stack, f_prev: ClassLike, mdp: MDP, problem: Problem) -> Float[Array, "*M N"]:
    targets = _as_targets(f_prev, mdp)
    mend = "Pass fewer targets at a time; the updates find each argmin without the matrix."
    if len(targets) > 1:
        checks.require_at_most("The size of the loss matrix", len(targets) * len(F), MAX_LOSS_ENTRIES, mend)
    tuning = tune(F.part_size, 1, F.table_shape)
    rows = [as_array(F.map_members(direct.losses, problem, block, tuning)) for _, block in targets.blocks()]
    losses = rows[0] if len(rows) == 1 else np.concatenate(rows)
    require_answer(losses, mdp.allowed, F=F, f_prev=targets)
    return losses[0] if _is_single(f_prev) else losses


def _update(F: FunctionClass, f_prev: ClassLike, mdp: MDP, problem: Problem, batch_size: int | None) -> Update:
    targets = _as_targets(f_prev, mdp)
    update = F.update(problem, targets, _as_batch_size(batch_size))
    require_answer(update.loss, mdp.allowed, F=F, f_prev=targets)
    if not _is_single(f_prev):
        return update
    update = jax.tree.map(lambda field: as_array(field)[0], update)
    return dataclasses.replace(update, q=mdp.labels.tag(update.q))
