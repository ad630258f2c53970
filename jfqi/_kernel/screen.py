"""Rigorous lower bounds on the scores of groups of members, from matrix products.

The error bound rides in the product: a member is (U, b − its fixed error, −its error per unit of ‖v‖)
and a target is (v, 1, ‖v‖). So near members get tight bounds, however far away others lie.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base.loops import overwrite, take, window
from jfqi._base.precision import EPS, Array, dot, first_true
from jfqi._base.records import record
from jfqi._kernel.prepare import Members
from jfqi._kernel.tuning import Tuning

# Operands are scaled to at most this: inside float16's range, and far from its underflow.
_TOP = 2.0**14


@record
class Screen:
    """The members in low precision. A product p stands for the score p × `unit` + `offset`.

    Attributes:
        rows: `[slots, width]`, padded with zero columns.
        reach: The largest ‖v‖ of any target.
    """

    rows: Array
    reach: Array
    unit: Array
    offset: Array


def _columns(vectors: Array, fixed: Array, scaled: Array) -> Array:
    return jnp.concatenate([vectors, fixed[..., None], scaled[..., None]], -1)


def _narrow(rows: Array, tuning: Tuning) -> Array:
    # Tensor cores want rows that are a multiple of 16 bytes.
    padding = -rows.shape[1] % 8 if tuning.dtype == "float16" else 0
    return jnp.pad((rows * _TOP).astype(tuning.dtype), ((0, 0), (0, padding)))


def build_screen(members: Members, reach: Array, tuning: Tuning) -> Screen:
    terms = members.slope.shape[1] + 2
    operand = np.finfo(tuning.dtype)
    # Two rounded operands, then a float32 sum in any order, with room for tensor cores, which truncate.
    per_term = float(np.finfo(np.float32).eps) * (0.5 if tuning.dtype == "float32" else 2)
    rounding = 1.01 * float(np.expm1(float(operand.eps) + terms * per_term))
    rounding = rounding / (1 - rounding) if rounding < 0.5 else 1e6
    reach = jnp.where(reach > 0, reach, 1)
    lowest = members.bias - members.bias_error
    base = lowest.min()
    bias = (lowest - base) * max(1 - rounding, 0)
    bias = jnp.where(jnp.isfinite(lowest), bias, jnp.inf)
    error = (members.slope_error * (1 + rounding) + rounding * members.norm) * reach
    scale = jnp.where(jnp.isfinite(bias), bias + members.norm * reach + error, 0).max()
    scale = jnp.where(scale > 0, scale, 1)
    rows = _columns(take(members.slope, members.index) * (reach / scale), bias / scale, -error / scale)
    underflow = 4 * terms * float(operand.tiny) / _TOP * scale
    return Screen(_narrow(rows, tuning), reach, scale / _TOP**2, base - 4 * EPS * jnp.abs(base) - underflow)


def coarse_floors(screen: Screen, members: Members, shift: Array, tuning: Tuning) -> Array:
    """Lower bounds `[groups, B]` for the targets v = `shift` `[B, S]`."""
    size = jnp.sqrt((shift * shift).sum(1))
    targets = _narrow(_columns(shift / screen.reach, jnp.ones_like(size), size / screen.reach), tuning).T
    # By Cauchy-Schwarz a score is within ‖U‖‖v‖ of b, which can rule out whole tiles unseen.
    swing = members.bias_error + (members.norm + 2 * members.slope_error) * size.max()
    needed = (members.bias - swing).reshape(-1, tuning.tile).min(1) <= (members.bias + swing).min()

    def on_tile(start: Array, _: Array) -> Array:
        rows = window(screen.rows, start, tuning.tile)
        return _group_minima(rows, targets, tuning, jnp.float32).astype(jnp.float64) * screen.unit + screen.offset

    unseen = jnp.full((len(members.bias) // tuning.group, len(size)), jnp.inf)
    return _update_tiles(on_tile, needed, unseen, tuning)


def fine_floors(
    floors: Array, open_groups: Array, members: Members, shift: Array, size: Array, tuning: Tuning
) -> Array:
    """Tightens `floors` in float64, on the tiles that hold one of the `open_groups` `[groups]`."""
    targets = _columns(shift, jnp.ones_like(size), size).T

    def on_tile(start: Array, old: Array) -> Array:
        slots = start + jnp.arange(tuning.tile, dtype=jnp.int32)
        bias = take(members.bias, slots) - take(members.bias_error, slots)
        slope = take(members.slope, take(members.index, slots))
        rows = _columns(slope, bias, -take(members.slope_error, slots))
        return jnp.maximum(old, _group_minima(rows, targets, tuning))

    return _update_tiles(on_tile, open_groups.reshape(-1, tuning.tile // tuning.group).any(1), floors, tuning)


def _group_minima(rows: Array, targets: Array, tuning: Tuning, dtype: type | None = None) -> Array:
    # With nothing between the product and the min, XLA fuses them and the scores stay in cache.
    return dot(rows.reshape(-1, tuning.group, rows.shape[1]), targets, dtype=dtype).min(1)


def _update_tiles(on_tile: Callable[[Array, Array], Array], needed: Array, floors: Array, tuning: Tuning) -> Array:
    groups = tuning.tile // tuning.group

    def update(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        tile, floors = carry
        new = on_tile(tile * tuning.tile, window(floors, tile * groups, groups))
        following = first_true(needed & (jnp.arange(len(needed), dtype=jnp.int32) > tile))
        return following, overwrite(floors, new, tile * groups)

    return lax.while_loop(lambda carry: carry[0] < len(needed), update, (first_true(needed), floors))[1]
