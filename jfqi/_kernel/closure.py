"""Is a class closed under the Bellman backup, and if not, by how much does it miss?"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base.loops import branch, map_blocks, take
from jfqi._base.precision import EPS, Array, argmax, first_true, float64, namespace
from jfqi._base.records import record
from jfqi._kernel.classes import StructuredClass, as_class, require_answer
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

    >>> mdp = MDP.from_outcomes([0], [0], [0], [1.0], [1.0], done=[True], gamma=0.9)
    >>> bool(check_closure([[[0.0]], [[1.0]]], mdp).closed)
    True
    """
    require_mdp(mdp)
    if isinstance(F, StructuredClass):
        return F.closure(mdp, rho)
    F = as_class(F, mdp.shape)
    tuning = tune(len(F), len(F), mdp.shape, as_batch_size(batch_size))
    problem = Problem.of_model(mdp, rho, screened=tuning.screened, variance=False)
    found = nearest(problem, F, None, tuning)
    require_answer(found.distance, mdp.allowed, F=F)
    report, plausible = _summarise(problem, F, found)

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
def _summarise(problem: Problem, F: Array, found: Nearest) -> tuple[Closure, Array]:
    valid = jnp.isfinite(found.distance).all()
    distance = jnp.where(valid, found.distance, jnp.nan)
    worst = argmax(jnp.where(valid, distance, 0))
    error, bellman = take(distance, worst), problem.bellman
    size = jnp.abs(bellman.mean_reward).max() + jnp.abs(state_values(take(F, worst), bellman.allowed)).max()
    plausible = jnp.sqrt(error) <= 2 * _relative_rounding(problem, F.dtype) * size + float(jnp.finfo(F.dtype).tiny)
    worst = jnp.where(valid, worst, -1)
    return Closure(plausible, error, jnp.where(valid, found.index, -1), distance, worst, worst), plausible


@partial(jax.jit, static_argnums=4)
def _find_missing(problem: Problem, F: Array, likely: Array, distance: Array, tuning: Tuning) -> Array:
    """A member whose backup no member matches on every pair, or -1. `likely` `[N]` are tried first."""
    rows = min(tuning.rows, len(F))

    def band(targets: Array) -> tuple[Array, Array]:
        values = state_values(targets, problem.bellman.allowed)
        return problem.bellman.backup(values), rounding_allowance(problem, values, F.dtype)

    def matches(tables: Array, backups: Array, allowance: Array) -> Array:
        return (jnp.abs(problem.members(tables) - backups) <= allowance).all((1, 2))

    doubtful = ~map_blocks(lambda block, index: matches(take(F, index), *band(block)), rows, F, likely)

    # The nearest member can fail on a pair of small values while another passes, so look through them all.
    def examine(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        doubtful, _ = carry
        member = first_true(doubtful & (distance == jnp.where(doubtful, distance, 0).max()))
        target = band(take(F, member)[None])
        present = map_blocks(lambda block: matches(block, *target), rows, F).any()
        return doubtful.at[member].set(False), jnp.where(present, -1, member)

    return lax.while_loop(lambda carry: carry[0].any() & (carry[1] < 0), examine, (doubtful, np.int32(-1)))[1]
