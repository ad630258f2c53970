"""Closed classes: the orbits of some tables under the Bellman backup."""

import hashlib
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jfqi._base import EPS, InputError, checks
from jfqi._base.precision import entry_point
from jfqi._base.types import QStack, QTable
from jfqi._classes.builders import host_stack
from jfqi._exact import ClassLike
from jfqi._model.bellman import on_allowed, tables_on
from jfqi._model.graphs import can_recur
from jfqi._model.mdp import MDP, require_mdp
from jfqi._model.policy import PolicyLike
from jfqi._search.function_class import FunctionClass
from jfqi._search.problem import Problem
from jfqi._search.storage import MAX_BUILT_ENTRIES

_MAX_SIZE = 100_000
# Backups made in one call. All come from one compiled program, so equal tables have equal backups.
_STRIDE = 16


@entry_point
def closed_class(
    mdp: MDP,
    seeds: ClassLike | None = None,
    *,
    policy: PolicyLike | None = None,
    tolerance: float = 0.0,
    dtype: DTypeLike | None = None,
    max_size: int | None = None,
    return_error: bool = False,
) -> QStack | tuple[QStack, float]:
    """The smallest class that holds zero and the seeds and is closed under T.

    Member 0 is zero; the distinct seeds come next, and then their backups. Where no state can recur, every
    orbit reaches Q* within the horizon, and the class is exact. Elsewhere an orbit only tends to Q*. By default
    it is followed until the rest is lost in rounding, so that `check_closure` accepts the class.

    Args:
        mdp: The model.
        seeds: Tables to include, `[S, A]` or `[M, S, A]`. Pairs that are not allowed are ignored.
        policy: A policy π, as `evaluate` takes it. The class is then closed under T^π, and orbits tend to Q^π.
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
    checks.require_concrete("The size of a closed class depends on the model's values", mdp, policy)
    starts = _starts(mdp, seeds, dtype)
    tolerance = checks.as_scalar("tolerance", tolerance, 0)
    if tolerance and not can_recur(mdp):
        tolerance = 0.0
    if max_size is None:
        max_size = max(min(_MAX_SIZE, MAX_BUILT_ENTRIES // 4 // starts[0].size), 1)
    with jax.core.eval_context():
        problem = jax.device_put(Problem.of(mdp, None, policy=policy))
        members, error = _follow(mdp, problem, starts, tolerance, checks.as_count("max_size", max_size))
    return (members, error) if return_error else members


def _starts(mdp: MDP, seeds: ClassLike | None, dtype: DTypeLike | None) -> np.ndarray:
    starts = np.zeros((1, *mdp.shape))
    if seeds is not None:
        if not isinstance(seeds, FunctionClass):
            seeds = tables_on(mdp, "seeds", seeds)
        tables = tables_on(mdp, "seeds", host_stack("seeds", seeds))
        starts = np.concatenate([starts, np.nan_to_num(tables, posinf=0, neginf=0)], dtype=tables.dtype)
    if dtype is None:
        return starts.astype(np.promote_types(starts.dtype, np.float32))
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise InputError(f"dtype is {np.dtype(dtype)}; it must be float32 or float64.")
    return starts.astype(dtype)


def _follow(
    mdp: MDP, problem: Problem, starts: np.ndarray, tolerance: float, max_size: int
) -> tuple[np.ndarray, float]:
    """Orbits run in float64 whatever the dtype, so that rounding does not build up along them."""
    allowed = np.asarray(mdp.allowed)
    members: dict[bytes, np.ndarray] = {}
    seen: set[bytes] = set()

    def name(table: np.ndarray) -> bytes:
        return hashlib.sha256((table[allowed].astype(np.float64) + 0.0).tobytes()).digest()

    def add(table: np.ndarray, still_to_come: float = 0) -> None:
        seen.add(name(table))
        rounded = table.astype(starts.dtype)
        members.setdefault(name(rounded), rounded)
        if max(len(seen), still_to_come) > max_size:
            raise InputError(
                f"The orbits need more than max_size = {max_size:,} tables. Raise the tolerance or max_size, use fewer "
                "seeds or a lower gamma, or take a GridClass, which lists no members."
            )

    for start in starts:
        add(start)
    error = 0.0
    end = starts[0]
    # Zero goes last, so that its orbit can end at a seed that is Q* up to rounding.
    for table in np.asarray(on_allowed(np.roll(starts, -1, 0), allowed)):
        for step, (backup, allowance) in enumerate(orbit(problem, table)):
            if not np.abs(backup).max() <= np.finfo(starts.dtype).max:
                raise InputError(f"The backups overflow {starts.dtype}; scale the seeds and the rewards down.")
            if name(backup) in seen:
                break
            slack = np.maximum(allowance, tolerance)
            gaps = np.abs(backup - np.stack([table, end]))
            near = (gaps <= slack[None]).all((1, 2))
            if near.any():
                error = max(error, float(gaps[near].max((1, 2)).min()))
                end = table if near[0] else end
                break
            add(backup, _least_length(mdp, table, backup, slack.max()) if step == _STRIDE else 0)
            table = backup
    return np.stack(list(members.values())), error


def orbit(problem: Problem, table: QTable) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Value iteration's path after `table`, without end. Each backup comes with its rounding."""
    while True:
        backups, allowances = map(np.asarray, _backups(problem, table))
        yield from zip(backups, allowances, strict=True)
        table = backups[-1]


@jax.jit
def _backups(problem: Problem, table: QTable) -> tuple[QStack, QStack]:
    def step(table: QTable, _: None) -> tuple[QTable, tuple[QTable, QTable]]:
        backup = problem.bellman(table)
        # Half of what `check_closure` allows, which rounds in its own way.
        return backup, (backup, problem.allowance(problem.bellman.magnitudes(table), jnp.dtype(jnp.float64)) / 2)

    return lax.scan(step, table, length=_STRIDE)[1]


def _least_length(mdp: MDP, table: np.ndarray, backup: np.ndarray, slack: float) -> float:
    """A lower bound on the rest of an orbit: a change of one sign keeps at least `decay` of its size each step."""
    gamma = float(mdp.gamma)
    change = (backup - table)[mdp.allowed]
    least = max(change.min(), -change.max())
    decay = min(gamma * float(mdp.outcomes.expectation(~mdp.outcomes.done)[mdp.allowed].min()), 1.0)
    if least <= slack or decay == 0:
        return 0
    if decay == 1:
        return math.inf
    if gamma == 1:
        return 0
    size = np.abs(mdp.mean_reward).max() + np.abs(backup).max() + np.abs(change).max() / (1 - gamma)
    return math.log(max(slack, EPS * (4 + math.sqrt(len(table))) * size) / least) / math.log(decay)
