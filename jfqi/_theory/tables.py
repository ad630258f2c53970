"""Passes over a stack of tables, a block at a time, so that a class may stay on disk."""

from collections.abc import Iterator

import jax
import numpy as np

from jfqi._base import Array
from jfqi._base.loops import power_of_two
from jfqi._base.packing import Use
from jfqi._model.bellman import Bellman, state_values
from jfqi._model.mdp import MDP


def block_rows(mdp: MDP) -> int:
    return power_of_two(2**22 / mdp.allowed.size, 1, 256)


def on_allowed(mdp: MDP, tables: Array) -> Array:
    """Host tables in float64, with 0 on the pairs that cannot be played."""
    return np.where(mdp.allowed, np.asarray(tables), 0).astype(np.float64, copy=False)


def blocks(mdp: MDP, tables: Array) -> Iterator[tuple[slice, Array]]:
    for start in range(0, len(tables), block_rows(mdp)):
        rows = slice(start, start + block_rows(mdp))
        yield rows, on_allowed(mdp, tables[rows])


def values_of(mdp: MDP, tables: Array) -> Array:
    """V_f on the host: `[..., S, A]` to `[..., S]`."""
    return np.where(mdp.terminal, 0, np.where(mdp.allowed, tables, -np.inf).max(-1))


def backups_of(mdp: MDP, tables: Array) -> Array:
    """T f for float64 tables `[M, S, A]`. Blocks are padded to one size, so this compiles once for a model."""
    bellman, rows, backups = Bellman.of(mdp, Use.BATCHES), block_rows(mdp), np.empty(tables.shape)
    for start in range(0, len(tables), rows):
        block = tables[start : start + rows]
        padded = np.pad(block, ((0, rows - len(block)), (0, 0), (0, 0))) if len(block) < rows else block
        backups[start : start + rows] = np.asarray(_backup(bellman, padded))[: len(block)]
    return backups


@jax.jit
def _backup(bellman: Bellman, tables: Array) -> Array:
    return bellman.backup(state_values(tables, bellman.allowed))


def norms(errors: Array, rho: Array) -> Array:
    """‖·‖ under ρ of finite tables `[M, S, A]`."""
    return np.sqrt(np.square(errors).reshape(len(errors), -1) @ rho.ravel())
