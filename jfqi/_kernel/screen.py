"""Rigorous lower bounds on the scores of groups of members, from matrix products.

The error bound rides in the product: a member is (U, b − its fixed error, −its error per unit of ‖v‖)
and a target is (v, 1, ‖v‖). So near members get tight bounds, however far away others lie.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base.loops import overwrite, take, window
from jfqi._base.precision import EPS, Array, first_true
from jfqi._base.records import record
from jfqi._kernel.prepare import Members
from jfqi._kernel.tuning import Tuning

# Operands are scaled to at most 1, so an empty slot with this bias never wins.
_EMPTY = 2.0**60
_FLOAT32 = np.finfo(np.float32)
_BFLOAT16_ROUNDING = 2.0**-8


@record
class Screen:
    """The members in low precision. A product p stands for the score p × `unit` + `offset`.

    Attributes:
        rows: `[slots, width]`.
        reach: The largest ‖v‖ of any target.
    """

    rows: Array
    reach: Array
    unit: Array
    offset: Array


def _columns(vectors: Array, fixed: Array, scaled: Array) -> Array:
    return jnp.concatenate([vectors, fixed[..., None], scaled[..., None]], -1)


def _narrow(rows: Array, tuning: Tuning, pieces: tuple[int, ...]) -> Array:
    """Float32; or, for tensor cores, the leading (0) and trailing (1) bfloat16 pieces side by side.

    With pieces (0, 0, 1) against (0, 1, 0), one product gives 16 good bits over float32's whole range.
    """
    rows = rows.astype(jnp.float32)
    if not tuning.tensor_cores:
        return rows
    leading = lax.reduce_precision(rows, exponent_bits=8, mantissa_bits=7)
    rows = jnp.concatenate([(leading, rows - leading)[piece] for piece in pieces], 1)
    return jnp.pad(rows.astype(jnp.bfloat16), ((0, 0), (0, -rows.shape[1] % 8)))


def _product_rounding(terms: int, tuning: Tuning) -> float:
    """Bounds a screen product's error, relative to the sum of its terms' sizes, for any order of summation."""
    eps = float(_FLOAT32.eps)
    # Two trailing pieces are rounded and one product is left out. Tensor cores truncate as they add.
    split = 3 * _BFLOAT16_ROUNDING**2 + 3 * terms * 2 * eps
    rounding = 1.02 * float(np.expm1(eps + (split if tuning.tensor_cores else terms * eps / 2)))
    return rounding / (1 - rounding) if rounding < 0.5 else 1e6


def build_screen(members: Members, reach: Array, tuning: Tuning) -> Screen:
    terms = members.slope.shape[1] + 2
    rounding, reach = _product_rounding(terms, tuning), jnp.where(reach > 0, reach, 1)
    lowest = members.bias - members.bias_error
    filled, base = jnp.isfinite(lowest), lowest.min()
    bias = jnp.where(filled, lowest - base, 0) * max(1 - rounding, 0)
    error = (members.slope_error * (1 + rounding) + rounding * members.norm) * reach
    unit = (bias + members.norm * reach + error).max()
    unit = jnp.where(unit > 0, unit, 1)
    slope = take(members.slope, members.index) * (reach / unit)
    rows = _narrow(_columns(slope, jnp.where(filled, bias / unit, _EMPTY), -error / unit), tuning, (0, 0, 1))
    underflow = 16 * terms * float(_FLOAT32.tiny) * unit
    return Screen(rows, reach, unit, base - 4 * EPS * jnp.abs(base) - underflow)


def coarse_floors(screen: Screen, members: Members, shift: Array, tuning: Tuning) -> Array:
    """Lower bounds `[groups, B]` for the targets v = `shift` `[B, S]`."""
    size = jnp.sqrt((shift * shift).sum(1))
    targets = _narrow(_columns(shift / screen.reach, jnp.ones_like(size), size / screen.reach), tuning, (0, 1, 0)).T
    # By Cauchy-Schwarz a score is within ‖U‖‖v‖ of b, which can rule out whole tiles unseen.
    swing = members.bias_error + (members.norm + 2 * members.slope_error) * size.max()
    needed = (members.bias - swing).reshape(-1, tuning.tile).min(1) <= (members.bias + swing).min()

    def on_tile(start: Array, _: Array) -> Array:
        rows = window(screen.rows, start, tuning.tile)
        least = _group_minima(rows, targets, tuning).astype(jnp.float64)
        if tuning.tensor_cores:
            least -= 2 * _BFLOAT16_ROUNDING * jnp.abs(least)
        return least * screen.unit + screen.offset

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


def _group_minima(rows: Array, targets: Array, tuning: Tuning) -> Array:
    # On a CPU, XLA fuses the product with the min, and the scores stay in cache. On a GPU they pass through
    # device memory, so they are summed in float32 but stored in bfloat16, which halves that traffic.
    split = rows.dtype == jnp.bfloat16
    precision = lax.DotAlgorithmPreset.BF16_BF16_F32 if split else lax.Precision.HIGHEST
    groups = rows.reshape(-1, tuning.group, rows.shape[1])
    return lax.dot_general(groups, targets, (((2,), (0,)), ((), ())), precision=precision).min(1)


def _update_tiles(on_tile: Callable[[Array, Array], Array], needed: Array, floors: Array, tuning: Tuning) -> Array:
    groups = tuning.tile // tuning.group

    def update(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        tile, floors = carry
        new = on_tile(tile * tuning.tile, window(floors, tile * groups, groups))
        following = first_true(needed & (jnp.arange(len(needed), dtype=jnp.int32) > tile))
        return following, overwrite(floors, new, tile * groups)

    return lax.while_loop(lambda carry: carry[0] < len(needed), update, (first_true(needed), floors))[1]
