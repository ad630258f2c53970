"""The ways in which libraries lay out the arrays P and R."""

import dataclasses
from types import ModuleType
from typing import Any

import numpy as np

from jfqi._base import Array, InputError, Int, checks
from jfqi._base.errors import option
from jfqi._base.loops import pick
from jfqi._base.precision import is_concrete
from jfqi._base.types import PairMask


@dataclasses.dataclass(frozen=True)
class Cube:
    """An array `[S, A, S]` or `[S, A]`, whose cells are numbered in that order."""

    array: Any
    shape: tuple[int, ...]

    def at(self, cell: Int[Array, " K"]) -> Array:
        return pick(self.array.ravel(), cell)

    def nonzero(self, playable: PairMask) -> Int[np.ndarray, " K"]:
        return np.flatnonzero((self.array != 0) & playable[..., None])


class _SparseCube(Cube):
    """One sparse `[S, S]` matrix for each action, side by side."""

    def at(self, cell: Int[Array, " K"]) -> Array:
        return self.array[divmod(cell, self.array.shape[1])]

    def nonzero(self, playable: PairMask) -> Int[np.ndarray, " K"]:
        return np.unique(np.ravel_multi_index(self.array.nonzero(), self.array.shape))


def as_cubes(P: Any, R: Any, layout: str | None, xp: ModuleType) -> tuple[Cube, Cube]:
    """P and R with the state as their first axis."""
    if layout not in (None, "sas", "ass"):
        raise InputError(f"layout is {layout!r}; it must be 'sas' or 'ass'.")
    if _is_sparse(P) or _is_sparse(R):
        if xp is not np:
            raise InputError("Sparse matrices cannot be mixed with traced arrays; use MDP.from_outcomes.")
        if _is_sparse(P) and layout == "sas":
            raise InputError(f"layout is {layout!r}, but a list of sparse matrices must hold one for each action.")
        layout = layout or "ass"
    if not _is_sparse(P):
        P = checks.as_numbers("P", P)
        layout = _layout_of(P, R, layout)
    law = _as_cube("P", P, layout, xp)
    rewards = _as_cube("R", R if _is_sparse(R) else checks.as_numbers("R", R, np.float64), layout, xp)
    if rewards.shape not in (law.shape[:2], law.shape):
        raise InputError(f"R has shape {rewards.shape}, but must be [S, A] = {law.shape[:2]} or shaped like P.")
    return law, rewards


def _is_sparse(given: Any) -> bool:
    is_list = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.dtype == object)
    return is_list and any(hasattr(matrix, "tocsr") for matrix in given)


def _as_cube(name: str, given: Any, layout: str | None, xp: ModuleType) -> Cube:
    if not _is_sparse(given):
        array = xp.asarray(given.swapaxes(0, 1) if layout == "ass" and given.ndim == 3 else given)
        return Cube(array, array.shape)
    import scipy.sparse

    shapes = {np.shape(matrix) for matrix in given}
    S = min(shapes)[0]
    if shapes != {(S, S)}:
        raise InputError(f"{name} must hold one [S, S] matrix for each action, but their shapes are {shapes}.")
    rows = scipy.sparse.hstack(list(map(scipy.sparse.csr_array, given)), "csr", np.float64)
    return _SparseCube(rows, (S, len(given), S))


def _layout_of(P: Array, R: Any, layout: str | None) -> str:
    axes = {"sas": 0, "ass": 1} if P.ndim == 3 and P.size else {}
    fitting = [name for name, axis in axes.items() if P.shape[axis] == P.shape[2] and layout in (None, name)]
    if not fitting:
        raise InputError(f"P has shape {P.shape}, but must be [S, A, S] or [A, S, S]; layout is {layout!r}.")
    if len(fitting) == 1 or len(P) == 1:
        return fitting[0]
    # With S = A, each layout has the same rows of probabilities, so only a symmetry makes the choice harmless.
    cubes = [array for array in (P, checks.as_numbers("R", R)) if array.shape == P.shape]
    if not (is_concrete(cubes) and all(np.array_equal(cube, cube.swapaxes(0, 1)) for cube in cubes)):
        raise InputError(
            f"P has shape {P.shape}, which cannot tell states from actions. "
            f"Say {option('layout', 'sas')} for [S, A, S], or {option('layout', 'ass')} for [A, S, S]."
        )
    return fitting[0]
