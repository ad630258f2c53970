"""Closed classes: the orbits of some tables under the Bellman backup."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import checks
from jfqi._base.precision import EPS, Array, float64, is_concrete
from jfqi._classes.builders import host_stack
from jfqi._classes.limits import MAX_ENTRIES
from jfqi._kernel.closure import rounding_allowance
from jfqi._kernel.problem import Problem
from jfqi._model.bellman import require_finite_tables, require_mdp, state_values
from jfqi._model.mdp import MDP

_MAX_SIZE = 100_000
# Backups made in one call. All come from one compiled program, so equal tables have equal backups.
_STRIDE = 16


@float64
def closed_class(
    mdp: MDP,
    seeds: Array = None,
    *,
    tolerance: float = 0.0,
    dtype: Any = None,
    max_size: int | None = None,
    return_error: bool = False,
) -> Any:
    """The smallest class `[N, S, A]` that holds zero and the seeds and is closed under T.

    Member 0 is zero; the distinct seeds come next, and then their backups. Where no state can recur, every
    orbit reaches Q* within the horizon, and the class is exact. Elsewhere an orbit only tends to Q*. By default
    it is followed until the rest is lost in rounding, so that `check_closure` accepts the class.

    Args:
        mdp: The model.
        seeds: Tables to include, `[S, A]` or `[M, S, A]`. Pairs that are not allowed are ignored.
        tolerance: Ends an endless orbit once its next backup is this close to a member, in sup norm. The class
            is then smaller but not closed: its inherent Bellman error is up to tolerance².
        dtype: Float32 or float64; by default that of the seeds, or float64.
        max_size: The most tables to compute before refusing; by default 100,000, or as many as fill 1 GiB.
        return_error: Whether to return `(F, error)`. Each backup is within `error` of a member in sup norm,
            before members are rounded to `dtype`.

    >>> mdp = MDP.from_outcomes([0, 1], [0, 0], [1, 1], [1, 1], [1, 2], done=[0, 1], gamma=0.5)
    >>> closed_class(mdp)[:, :, 0].tolist()
    [[0.0, 0.0], [1.0, 2.0], [2.0, 2.0]]
    """
    require_mdp(mdp)
    starts = _starts(mdp, seeds, dtype)
    if np.ndim(tolerance) or not 0 <= checks.as_numbers("tolerance", tolerance) < math.inf:
        raise ValueError(f"tolerance is {tolerance!r}; it must be one finite number, 0 or more.")
    default_size = max(min(_MAX_SIZE, MAX_ENTRIES // 4 // starts[0].size), 1)
    max_size = default_size if max_size is None else checks.as_count("max_size", max_size)
    with jax.core.eval_context():
        problem = jax.device_put(Problem.of_model(mdp, None, variance=False))
        members, error = _follow(mdp, problem, starts, tolerance if tolerance and _can_recur(mdp) else 0.0, max_size)
    return (members, error) if return_error else members


def _starts(mdp: MDP, seeds: Array, dtype: Any) -> Array:
    if not is_concrete(mdp):
        raise ValueError("The model is traced, but the size of its closed class depends on it; call outside jit.")
    starts = np.zeros((1, *mdp.shape))
    if seeds is not None:
        seeds = host_stack("seeds", seeds)
        checks.require_shape("seeds", seeds, (len(seeds), *mdp.shape), "[M, S, A]")
        require_finite_tables("seeds", seeds, mdp.allowed)
        starts = np.concatenate([starts, np.nan_to_num(seeds, posinf=0, neginf=0)], dtype=seeds.dtype)
    if dtype is None:
        return starts.astype(np.promote_types(starts.dtype, np.float32))
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype is {np.dtype(dtype)}; it must be float32 or float64.")
    return starts.astype(dtype)


def _follow(mdp: MDP, problem: Problem, starts: Array, tolerance: float, max_size: int) -> tuple[Array, float]:
    """Orbits run in float64 whatever the dtype, so that rounding does not build up along them."""
    allowed, largest = np.asarray(mdp.allowed), np.finfo(starts.dtype).max
    onward = float(mdp.gamma) * mdp.outcomes.expectation(~np.asarray(mdp.outcomes.done))
    decay = min(float(onward[allowed].min()), 1.0)
    members: dict[bytes, Array] = {}
    seen: set[bytes] = set()

    def name(table: Array) -> bytes:
        return hashlib.sha256((table[allowed].astype(np.float64) + 0.0).tobytes()).digest()

    def add(table: Array) -> None:
        seen.add(name(table))
        rounded = table.astype(starts.dtype)
        members.setdefault(name(rounded), rounded)
        if len(seen) > max_size:
            raise _too_large(max_size)

    for start in starts:
        add(start)
    error, end = 0.0, starts[0]
    # Zero goes last, so that its orbit can end at a seed that is Q* up to rounding.
    for table in np.where(allowed, np.roll(starts, -1, 0), 0).astype(np.float64):
        for step, (backup, allowance) in enumerate(_orbit(problem, table)):
            if not np.abs(backup).max() <= largest:
                raise ValueError(f"The backups overflow {starts.dtype}; scale the seeds and the rewards down.")
            if name(backup) in seen:
                break
            slack, gaps = np.maximum(allowance, tolerance), np.abs(backup - np.stack([table, end]))
            near = (gaps <= slack[None]).all((1, 2))
            if near.any():
                error, end = max(error, float(gaps[near].max((1, 2)).min())), table if near[0] else end
                break
            if step == _STRIDE and _least_length((backup - table)[allowed], backup, slack, decay, mdp) > max_size:
                raise _too_large(max_size)
            add(table := backup)
    return np.stack(list(members.values())), error


def _orbit(problem: Problem, table: Array) -> Iterator[tuple[Array, Array]]:
    while True:
        backups, allowances = map(np.asarray, _backups(problem, table))
        yield from zip(backups, allowances, strict=True)
        table = backups[-1]


@jax.jit
def _backups(problem: Problem, table: Array) -> tuple[Array, Array]:
    def step(table: Array, _: None) -> Any:
        values = state_values(table, problem.bellman.allowed)
        backup = problem.bellman.backup(values)
        # Half of what `check_closure` allows, which rounds in its own way.
        return backup, (backup, rounding_allowance(problem, values, jnp.float64) / 2)

    return lax.scan(step, table, length=_STRIDE)[1]


def _least_length(change: Array, table: Array, slack: Array, decay: float, mdp: MDP) -> float:
    """A lower bound on the rest of an orbit: a change of one sign keeps at least `decay` of its size each step."""
    least, gamma = max(change.min(), -change.max()), float(mdp.gamma)
    if least <= slack.max() or decay == 0:
        return 0
    if decay == 1:
        return math.inf
    if gamma == 1:
        return 0
    size = np.abs(mdp.mean_reward).max() + np.abs(table).max() + np.abs(change).max() / (1 - gamma)
    return math.log(max(slack.max(), EPS * (4 + math.sqrt(len(table))) * size) / least) / math.log(decay)


def _too_large(max_size: int) -> ValueError:
    return ValueError(
        f"The orbits need more than max_size = {max_size:,} tables. Raise the tolerance or max_size, use fewer "
        "seeds or a lower gamma, or take a GridClass, which lists no members."
    )


def _can_recur(mdp: MDP) -> bool:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    outcomes = jax.tree.map(np.asarray, mdp.outcomes)
    onward = (outcomes.probability > 0) & ~outcomes.done
    state, next_state = outcomes.pair[onward] // mdp.num_actions, outcomes.next_state[onward]
    graph = coo_array((np.ones(len(state), bool), (state, next_state)), shape=(mdp.num_states,) * 2)
    return bool((state == next_state).any()) or connected_components(graph, connection="strong")[0] < mdp.num_states
