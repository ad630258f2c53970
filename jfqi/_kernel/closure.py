"""Is a class closed under the Bellman backup, and if not, by how much does it miss?"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base.loops import branch, loop, map_blocks, take
from jfqi._base.precision import EPS, Array, argmax, float64, namespace
from jfqi._base.records import record
from jfqi._kernel.classes import StructuredClass, as_class, require_answer
from jfqi._kernel.parts import member, part_size, sweep
from jfqi._kernel.problem import Problem
from jfqi._kernel.search import Nearest, nearest
from jfqi._kernel.tuning import Tuning, tune
from jfqi._kernel.updates import as_batch_size
from jfqi._model.bellman import require_mdp, state_values
from jfqi._model.mdp import MDP, as_rho


@record
class Closure:
    """How far T F lies from F. Under a trace, bad input gives NaN, -1 and `closed` false.

    Attributes:
        closed: Whether each T f is a member, on every pair and up to the rounding of F's dtype.
        error: The inherent Bellman error, a squared quantity: `distance[worst]`.
        nearest: For each member j, the member nearest to T F[j] under ρ, `[N]`.
        distance: Its squared distance under ρ, `[N]`.
        worst: The member with the largest distance.
        missing: A member whose backup is not in F: `worst`, unless ρ hides the gap. -1 if closed.
    """

    closed: Array
    error: Array
    nearest: Array
    distance: Array
    worst: Array
    missing: Array


@float64
def check_closure(F: Array, mdp: MDP, rho: Array = None, *, batch_size: int | None = None) -> Closure:
    """Measures max over f′ of min over f of ‖f − T f′‖² under ρ, and tests T F ⊆ F.

    Args:
        F: The class: `[N, S, A]`, or a `GridClass`.
        mdp: The model.
        rho: Weights for the distances, `[S, A]`; by default uniform. `closed` does not depend on them.
        batch_size: Tables held in float64 at once. It trades memory for speed and never changes the answer.

    Returns:
        A `Closure`. For a `GridClass`, a `GridClosure`, which brackets the error.

    >>> mdp = MDP.from_outcomes([0], [0], [0], [1.0], [1.0], done=[True], gamma=0.9)
    >>> bool(check_closure([[[0.0]], [[1.0]]], mdp).closed)
    True
    """
    require_mdp(mdp)
    if isinstance(F, StructuredClass):
        return F.closure(mdp, rho)
    F = as_class(F, mdp.shape)
    tuning = tune(part_size(F), part_size(F), mdp.shape, as_batch_size(batch_size))
    problem = Problem.of_model(mdp, rho, screened=tuning.screened, variance=False)
    found = nearest(problem, F, None, tuning)
    require_answer(found.distance, mdp.allowed, F=F)
    report = _summarise(found)
    plausible = _within_rounding(problem, member(F, report.worst), report.error)

    def verify() -> Array:
        everywhere = dataclasses.replace(problem, rho=as_rho(mdp, None)[0])
        likely = found if rho is None else nearest(everywhere, F, None, tuning)
        return _find_missing(problem, F, likely.index, found.distance, tuning)

    missing = branch(plausible, verify, lambda: report.worst)
    closed = namespace(missing, plausible).logical_and(plausible, missing < 0)
    return dataclasses.replace(report, closed=closed, missing=missing)


def rounding_allowance(problem: Problem, values: Array, dtype: Any) -> Array:
    """How far a member may be from the backup of `values` `[..., S]`, pair by pair, and still equal it.

    The target and the member were each rounded to `dtype`, and the backup may have been computed in it.
    """
    bellman = problem.bellman
    size = dataclasses.replace(bellman, mean_reward=jnp.abs(bellman.mean_reward)).backup(jnp.abs(values))
    return _relative_rounding(problem, dtype) * size + float(jnp.finfo(dtype).tiny)


def _relative_rounding(problem: Problem, dtype: Any) -> float:
    return 4 * float(jnp.finfo(dtype).eps) + EPS * len(problem.rho) ** 0.5


@jax.jit
def _summarise(found: Nearest) -> Closure:
    valid = jnp.isfinite(found.distance).all()
    distance = jnp.where(valid, found.distance, jnp.nan)
    worst = jnp.where(valid, argmax(found.distance), -1)
    error = jnp.where(valid, distance.max(), jnp.nan)
    return Closure(np.False_, error, jnp.where(valid, found.index, -1), distance, worst, worst)


@jax.jit
def _within_rounding(problem: Problem, target: Array, distance: Array) -> Array:
    """A test that every closed class passes, and that spares most others a look at each pair."""
    size = jnp.abs(problem.bellman.mean_reward).max() + jnp.abs(state_values(target, problem.bellman.allowed)).max()
    return jnp.sqrt(distance) <= 2 * _relative_rounding(problem, target.dtype) * size + float(
        jnp.finfo(target.dtype).tiny
    )


def _find_missing(problem: Problem, F: Any, likely: Array, distance: Array, tuning: Tuning) -> Array:
    """A member whose backup no member matches on every pair, or -1. `likely` `[N]` are tried first."""
    matched = sweep(_likely_matches, jnp.logical_or, problem, F, None, likely, tuning)
    xp = namespace(matched, distance)

    # The nearest member can fail on a pair of small values while another passes, so look through them all.
    def examine(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        target, doubts = _gravest(carry[0])
        present = sweep(_any_matches, jnp.logical_or, problem, F, member(F, target), None, tuning)
        return xp.asarray(doubts), xp.where(xp.asarray(present)[0], -1, target)

    doubts = xp.where(xp.asarray(matched), -1, xp.asarray(distance))
    return loop(lambda carry: (carry[0] >= 0).any() & (carry[1] < 0), examine, (doubts, np.int32(-1)))[1]


@jax.jit
def _gravest(doubts: Array) -> tuple[Array, Array]:
    target = argmax(doubts)
    return target, doubts.at[target].set(-1)


def _matches(problem: Problem, tables: Array, values: Array) -> Array:
    gap = jnp.abs(problem.members(tables) - problem.bellman.backup(values))
    return (gap <= rounding_allowance(problem, values, tables.dtype)).all((1, 2))


def _likely_matches(problem: Problem, F: Array, offset: Array, values: Array, likely: Array, tuning: Tuning) -> Array:
    def on_block(values: Array, place: Array) -> Array:
        return _matches(problem, take(F, jnp.clip(place, 0, len(F) - 1)), values)

    return map_blocks(on_block, tuning.rows, values, likely - offset)


def _any_matches(problem: Problem, F: Array, _: Array, values: Array, __: None, tuning: Tuning) -> Array:
    return map_blocks(lambda block: _matches(problem, block, values), tuning.rows, F).any(keepdims=True)
