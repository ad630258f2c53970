"""Builders of stacked classes."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base import checks
from jfqi._base.loops import map_blocks, power_of_two
from jfqi._base.precision import Array, float64, is_concrete, namespace, uniform
from jfqi._classes.limits import require_stack_fits
from jfqi._kernel.classes import StructuredClass
from jfqi._kernel.parts import ShardedClass
from jfqi._model.bellman import as_tables


@float64
def linear_class(features: Array, weights: Any) -> Array:
    """f(s, a) = w · features[s, a], for every w on a grid. The last weight turns fastest.

    Args:
        features: `[S, A, d]`. The class has their dtype.
        weights: The values that each weight may take: one list for all d of them, or a list of d lists.

    >>> linear_class([[[1.0, 10.0]]], [0, 1]).ravel().tolist()
    [0.0, 10.0, 1.0, 11.0]
    """
    features = as_tables("features", checks.as_numbers("features", features))
    if features.ndim != 3 or features.size == 0:
        raise ValueError(f"features has shape {features.shape}, but must be a non-empty [S, A, d].")
    shape, dimension = features.shape[:2], features.shape[2]
    nested = isinstance(weights, list | tuple) and any(np.ndim(values) for values in weights)
    if not nested:
        weights = checks.as_numbers("weights", weights)
        weights = weights if weights.ndim > 1 else [weights] * dimension
    axes = [checks.as_numbers("weights", values, np.float64) for values in weights]
    if len(axes) != dimension or any(values.ndim != 1 or values.size == 0 for values in axes):
        raise ValueError(
            f"weights must be one non-empty list of values, or one for each of the {dimension} features; "
            f"got shapes {[values.shape for values in axes]}."
        )
    require_stack_fits(sum(math.log(len(values)) for values in axes), shape, "Use fewer weights or features.")
    checks.require_finite("features", features)
    members = np.zeros((1, *shape))
    for feature, values in enumerate(axes):
        checks.require_finite(f"weights[{feature}]" if nested else "weights", values)
        terms = values[:, None, None] * features[None, :, :, feature]
        members = (members[:, None] + terms[None]).reshape(-1, *shape)
    return members.astype(features.dtype, copy=False)


@float64
def perturbed_class(key: Array, center: Array, size: int, scale: Array) -> Array:
    """`center`, then `size` − 1 copies whose entries each move by an independent uniform draw within ±`scale`.

    Args:
        key: A JAX random key.
        center: `[S, A]`, such as `solve(mdp).q`; -inf on a barred pair stays. The class has its dtype.
        size: N. Drop member 0 for a class that misses the centre.
        scale: One number, or one for each pair, `[S, A]`.
    """
    center, size = as_tables("center", checks.as_numbers("center", center)), checks.as_count("size", size)
    if center.ndim != 2 or center.size == 0:
        raise ValueError(f"center has shape {center.shape}, but must be one table, [S, A].")
    scale = checks.as_numbers("scale", scale, np.float64)
    if scale.ndim:
        checks.require_shape("scale", scale, center.shape, "one number, or [S, A]")
    valid = checks.require_finite("center", center, where=center != -np.inf) & checks.require_finite("scale", scale)
    valid &= checks.require(
        scale >= 0, lambda *at: f"{checks.entry('scale', at)} is {scale[at]}; it must be 0 or more."
    )
    require_stack_fits(math.log(size), center.shape, "Ask for fewer members.")
    checks.require_key(key)
    return _perturb(key, center, namespace(valid, scale).where(valid, scale, np.nan), size)


@partial(jax.jit, static_argnums=3)
def _perturb(key: Array, center: Array, scale: Array, size: int) -> Array:
    def draw(member: Array) -> Array:
        noise = 2 * uniform(jax.random.fold_in(key, member), center.shape) - 1
        return (center + scale * noise * (member > 0)).astype(center.dtype)

    return map_blocks(jax.vmap(draw), power_of_two(2**18 / center.size), jnp.arange(size, dtype=jnp.int32))


def union(*classes: Any) -> Array:
    """The distinct members of stacks `[N, S, A]`, single tables `[S, A]` and small grids, in order of appearance.

    >>> union([[0.0]], [[[1.0]], [[0.0]], [[1.0]]]).tolist()
    [[[0.0]], [[1.0]]]
    """
    if not classes:
        raise ValueError("union needs at least one class.")
    stacks = [host_stack(f"Class {place}", F) for place, F in enumerate(classes)]
    shape = stacks[0].shape[1:]
    for place, stack in enumerate(stacks):
        checks.require_shape(f"Class {place}", stack, (len(stack), *shape), "[N, S, A] like class 0")
    require_stack_fits(math.log(sum(map(len, stacks))), shape, "Join smaller classes.")
    members = np.concatenate(stacks)
    members += 0  # Turns -0.0 into 0.0, so that equal tables have equal bytes.
    rows = np.ascontiguousarray(members.reshape(len(members), -1))
    first = np.unique(rows.view(f"V{rows[0].nbytes}"), return_index=True)[1]
    return members[np.sort(first)]


def host_stack(name: str, F: Any) -> Array:
    """A class, or one table, as a NumPy stack, for work whose size depends on the values."""
    if isinstance(F, StructuredClass):
        F = F.stack()
    if not is_concrete(F):
        raise ValueError(f"{name} is traced, but the size of the result depends on its values; call outside jit.")
    F = np.asarray(F.members)[: len(F)] if isinstance(F, ShardedClass) else np.asarray(as_tables(name, F))
    if F.ndim not in (2, 3) or F.size == 0:
        raise ValueError(f"{name} has shape {F.shape}, but must be one table [S, A] or a non-empty stack [N, S, A].")
    return F.reshape(-1, *F.shape[-2:])
