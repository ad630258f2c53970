"""Rigorous lower bounds on the scores of groups of members, from matrix products.

The error bound rides in the product: a member is (U, b − its fixed error, −its error per unit of ‖v‖)
and a target is (v, 1, ‖v‖). So near members get tight bounds, however far away others lie.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base.loops import overwrite, take, window
from jfqi._base.precision import EPS, Array, dot, first_true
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
        slack: A score exceeds its bound by at most `slack[0]` + `slack[1]` × ‖v‖, `[2, tiles]`.
        knots: Some rising values of ‖v‖, `[knots]`.
        hope: At each of them, a lower bound on each tile's scores, `[tiles, knots]`.
        swing: The mean ‖U‖ of the first tile.
    """

    rows: Array
    reach: Array
    unit: Array
    offset: Array
    slack: Array
    knots: Array
    hope: Array
    swing: Array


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


def build_screen(members: Members, radius: Array, reach: Array, tuning: Tuning) -> Screen:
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
    margin = 4 * EPS * jnp.abs(base) + 16 * terms * float(_FLOAT32.tiny) * unit
    # A bound lies one error below the score, and was computed to within one more.
    fixed = jnp.where(filled, members.bias_error + rounding * (lowest - base) + margin, 0)
    slack = 3 * jnp.stack([fixed, error / reach]).reshape(2, -1, tuning.tile).max(2)
    # By Cauchy-Schwarz a score is within ‖U‖‖v‖ of b, which can rule out whole tiles unseen.
    radius = jnp.where(radius > 0, radius, reach)
    knots = jnp.append(radius * np.array([0, 0.8, 1, 1.25]), jnp.maximum(1.01 * reach, 2 * radius))
    swing = (members.norm * (1 + rounding) + 2 * members.slope_error)[None] * knots[:, None]
    hope = (jnp.minimum(lowest, 1e300)[None] - margin - swing).reshape(len(knots), -1, tuning.tile).min(2).T
    return Screen(
        rows,
        reach,
        unit,
        base - margin,
        slack,
        knots,
        hope - 16 * EPS * jnp.abs(hope),
        members.norm[: tuning.tile].mean(),
    )


def _targets(screen: Screen, shift: Array, tuning: Tuning) -> tuple[Array, Array]:
    size = jnp.sqrt((shift * shift).sum(1))
    return size, _narrow(_columns(shift / screen.reach, jnp.ones_like(size), size / screen.reach), tuning, (0, 1, 0)).T


def _hope(screen: Screen, size: Array) -> Array:
    """A lower bound on each tile's scores, `[tiles, B]`. The least of lines is concave, so chords lie below it."""
    below, above = screen.knots[:-1, None], screen.knots[1:, None]
    inside = (below <= size[None]) & (size[None] < above)
    left, right = (jnp.where(inside, gap / (above - below), 0) for gap in (above - size[None], size[None] - below))
    return dot(screen.hope[:, :-1], left) + dot(screen.hope[:, 1:], right)


def difficulty(screen: Screen, shift: Array, tuning: Tuning) -> Array:
    """How far down the order of the members each target's search must go, judged from the first few."""
    size, targets = _targets(screen, shift, tuning)
    best = _group_minima(
        screen.rows[: max(len(screen.rows) // (64 * tuning.group), 1) * tuning.group], targets, tuning
    ).min(0)
    return best.astype(jnp.float64) * screen.unit + screen.swing * size


def coarse_floors(screen: Screen, shift: Array, tuning: Tuning) -> Array:
    """Lower bounds `[groups, B]` for the targets v = `shift` `[B, S]`; inf for a group that cannot win."""
    size, targets = _targets(screen, shift, tuning)
    hope = _hope(screen, size)
    groups, slip = tuning.tile // tuning.group, 2 * _BFLOAT16_ROUNDING * tuning.tensor_cores

    def update(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tile, floors, ceiling = carry
        least = _group_minima(window(screen.rows, tile * tuning.tile, tuning.tile), targets, tuning)
        # Without the barrier XLA merges the two minima, and no longer fuses the first with its product.
        least = lax.optimization_barrier(least).astype(jnp.float32)
        best, least = least.min(0).astype(jnp.float64), least.astype(jnp.float64)
        best = (best + slip * jnp.abs(best)) * screen.unit + screen.offset
        ceiling = jnp.minimum(ceiling, best + screen.slack[0, tile] + screen.slack[1, tile] * size)
        floors = overwrite(floors, (least - slip * jnp.abs(least)) * screen.unit + screen.offset, tile * groups)
        return _next_tile((hope <= ceiling[None]).any(1), tile), floors, ceiling

    unseen = jnp.full((len(hope) * groups, len(size)), jnp.inf)
    return lax.while_loop(lambda carry: carry[0] < len(hope), update, (np.int32(0), unseen, unseen[0]))[1]


def fine_floors(
    floors: Array, open_groups: Array, members: Members, shift: Array, size: Array, tuning: Tuning
) -> Array:
    """Tightens `floors` in float64, on the tiles that hold one of the `open_groups` `[groups]`."""
    targets = _columns(shift, jnp.ones_like(size), size).T

    groups = tuning.tile // tuning.group
    needed = open_groups.reshape(-1, groups).any(1)

    def update(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        tile, floors = carry
        slots = tile * tuning.tile + jnp.arange(tuning.tile, dtype=jnp.int32)
        bias = take(members.bias, slots) - take(members.bias_error, slots)
        slope = take(members.slope, take(members.index, slots))
        rows = _columns(slope, bias, -take(members.slope_error, slots))
        new = jnp.maximum(window(floors, tile * groups, groups), _group_minima(rows, targets, tuning))
        return _next_tile(needed, tile), overwrite(floors, new, tile * groups)

    return lax.while_loop(lambda carry: carry[0] < len(needed), update, (first_true(needed), floors))[1]


def _group_minima(rows: Array, targets: Array, tuning: Tuning) -> Array:
    # On a CPU, XLA fuses the product with the min, and the scores stay in cache. On a GPU they pass through
    # device memory, so they are summed in float32 but stored in bfloat16, which halves that traffic.
    split = rows.dtype == jnp.bfloat16
    precision = lax.DotAlgorithmPreset.BF16_BF16_F32 if split else lax.Precision.HIGHEST
    groups = rows.reshape(-1, tuning.group, rows.shape[1])
    return lax.dot_general(groups, targets, (((2,), (0,)), ((), ())), precision=precision).min(1)


def _next_tile(needed: Array, tile: Array) -> Array:
    return first_true(needed & (jnp.arange(len(needed), dtype=jnp.int32) > tile))
