"""Builders of stacked classes."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base import Array, ArrayLike, InputError, checks
from jfqi._base.loops import distinct_rows, map_blocks, power_of_two, spoil
from jfqi._base.precision import entry_point, uniform
from jfqi._base.types import QStack, QTable
from jfqi._model.bellman import as_tables
from jfqi._search.function_class import FunctionClass
from jfqi._search.storage import as_class, require_stack_fits


@entry_point
def linear_class(features: ArrayLike, weights: ArrayLike | Sequence[ArrayLike]) -> QStack:
    """f(s, a) = w · features[s, a], for every w on a grid. The last weight turns fastest.

    Args:
        features: `[S, A, d]`. The class has their dtype.
        weights: The values that each weight may take: one list for all d of them, or a list of d lists.

    >>> linear_class([[[1.0, 10.0]]], [0, 1]).ravel().tolist()
    [0.0, 10.0, 1.0, 11.0]
    """
    features = as_tables("features", checks.as_numbers("features", features))
    if features.ndim != 3 or features.size == 0:
        raise InputError(f"features has shape {features.shape}, but must be a non-empty [S, A, d].")
    shape = features.shape[:2]
    dimension = features.shape[2]
    if isinstance(weights, list | tuple) and any(np.ndim(values) for values in weights):
        axes = [checks.as_numbers("weights", values, np.float64) for values in weights]
    else:
        grid = checks.as_numbers("weights", weights, np.float64)  # type: ignore[arg-type]
        axes = list(grid) if grid.ndim > 1 else [grid] * dimension
    if len(axes) != dimension or any(values.ndim != 1 or values.size == 0 for values in axes):
        raise InputError(
            f"weights must be one non-empty list of values, or one for each of the {dimension} features; "
            f"got shapes {[values.shape for values in axes]}."
        )
    require_stack_fits(sum(math.log(len(values)) for values in axes), shape, "Use fewer weights or features.")
    checks.require_finite("features", features)
    members: Array = np.zeros((1, *shape))
    for feature, values in enumerate(axes):
        checks.require_finite(f"The weights of feature {feature}", values)
        terms = values[:, None, None] * features[None, :, :, feature]
        members = (members[:, None] + terms[None]).reshape(-1, *shape)
    return members.astype(features.dtype, copy=False)


@entry_point
def perturbed_class(key: Array, center: ArrayLike, size: int, scale: ArrayLike) -> QStack:
    """`center`, then `size` − 1 copies whose entries each move by an independent uniform draw within ±`scale`.

    Args:
        key: A JAX random key.
        center: `[S, A]`, such as `solve(mdp).q`; -inf on a barred pair stays. The class has its dtype.
        size: N. Drop member 0 for a class that misses the centre.
        scale: One number, or one for each pair, `[S, A]`.
    """
    center = as_tables("center", checks.as_numbers("center", center))
    size = checks.as_count("size", size)
    if center.ndim != 2 or center.size == 0:
        raise InputError(f"center has shape {center.shape}, but must be one table, [S, A].")
    scale = checks.as_numbers("scale", scale, np.float64)
    if scale.ndim:
        checks.require_shape("scale", scale, center.shape, "one number, or [S, A]")
    valid = checks.require_finite("center", center, where=center != -np.inf) & checks.require_finite("scale", scale)
    valid &= checks.require(scale >= 0, lambda *at: f"{checks.entry('scale', at)} is {scale[at]}, below 0.")
    require_stack_fits(math.log(size), center.shape, "Ask for fewer members.")
    checks.require_key(key)
    return _perturb(key, center, spoil(valid, scale), size)


@partial(jax.jit, static_argnums=3)
def _perturb(key: Array, center: QTable, scale: Array, size: int) -> QStack:
    def draw(member: Array) -> Array:
        noise = 2 * uniform(jax.random.fold_in(key, member), center.shape) - 1
        return (center + scale * noise * (member > 0)).astype(center.dtype)

    return map_blocks(jax.vmap(draw), power_of_two(2**18 / center.size), jnp.arange(size, dtype=jnp.int32))


def union(*classes: ArrayLike | FunctionClass) -> QStack:
    """The distinct members of stacks `[N, S, A]`, single tables `[S, A]` and small grids, in order of appearance.

    >>> union([[0.0]], [[[1.0]], [[0.0]], [[1.0]]]).tolist()
    [[[0.0]], [[1.0]]]
    """
    if not classes:
        raise InputError("union needs at least one class.")
    stacks = [host_stack(f"Class {place}", F) for place, F in enumerate(classes)]
    shape = stacks[0].shape[1:]
    for place, stack in enumerate(stacks):
        checks.require_shape(f"Class {place}", stack, (len(stack), *shape), "[N, S, A] like class 0")
    require_stack_fits(math.log(sum(map(len, stacks))), shape, "Join smaller classes.")
    members = np.concatenate(stacks)
    return members[distinct_rows(members)[0]]


def host_stack(name: str, F: ArrayLike | FunctionClass) -> np.ndarray:
    """A class, or one table, as a NumPy stack, for work whose size depends on the values."""
    checks.require_concrete(f"The size of the result depends on the values of {name}", F)
    if not isinstance(F, FunctionClass) and checks.rank_of(name, F) == 2:
        F = np.asarray(F)[None]
    return np.asarray(as_class(F, name=name).stack())
