"""Rigorous lower bounds, called floors, on the scores b + ⟨U, v⟩ of groups of members, from matrix products.

A product in low precision errs by at most δ times the sum of its terms' sizes, which is at most b + |U| |v| once
the least bias has been subtracted. That bound is linear in (1, |v|), so it rides in the product:

    (U, (1 − δ) b, −δ |U|) · (v, 1, |v|),  as computed,  is at most  b + ⟨U, v⟩.

The float64 errors of `Members` are subtracted in the same two columns. Each pair of a member and a target has its own
allowance, so near members get tight floors, however far away others lie.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import EPS, Array, Bool, Float, Int, Scalar, record
from jfqi._base.loops import overwrite, take, window
from jfqi._base.precision import dot, first_true
from jfqi._search.prepare import Members
from jfqi._search.tuning import Tuning

# Operands are scaled to at most 1, so an empty slot with this bias never wins.
_EMPTY = 2.0**60
_FLOAT32 = np.finfo(np.float32)
_BFLOAT16_ROUNDING = 2.0**-8
# With these bfloat16 pieces, leading (0) and trailing (1), one product gives 16 good bits over float32's whole range.
_MEMBER_PIECES = (0, 0, 1)
_TARGET_PIECES = (0, 1, 0)


@record
class Screen:
    """The members in low precision. A product p stands for the score p × `unit` + `offset`.

    Attributes:
        reach: The largest |v| of any target.
        slack: A score exceeds its floor by at most `slack[0]` + `slack[1]` × |v|.
        knots: Some rising values of |v|.
        hope: At each of them, a lower bound on each tile's scores.
        swing: The mean |U| of the first tile.
    """

    rows: Float[Array, "slots width"]
    reach: Float[Array, ""]
    unit: Float[Array, ""]
    offset: Float[Array, ""]
    slack: Float[Array, "2 tiles"]
    knots: Float[Array, " knots"]
    hope: Float[Array, "tiles knots"]
    swing: Float[Array, ""]


class _Scan(NamedTuple):
    """A pass over the tiles. `ceiling` is an upper bound on each target's best score so far."""

    tile: Int[Array, ""]
    floors: Float[Array, "groups B"]
    ceiling: Float[Array, " B"]


def build_screen(members: Members, radius: Scalar, reach: Scalar, tuning: Tuning) -> Screen:
    terms = members.slope.shape[1] + 2
    delta = _product_rounding(terms, tuning)
    reach = jnp.where(reach > 0, reach, 1)
    lowest = members.bias - members.bias_error
    filled = jnp.isfinite(lowest)
    base = lowest.min()
    bias = jnp.where(filled, lowest - base, 0) * max(1 - delta, 0)
    error = (members.slope_error * (1 + delta) + delta * members.slope_size) * reach
    unit = (bias + members.slope_size * reach + error).max()
    unit = jnp.where(unit > 0, unit, 1)
    slope = take(members.slope, members.index) * (reach / unit)
    rows = _narrow(_columns(slope, jnp.where(filled, bias / unit, _EMPTY), -error / unit), tuning, _MEMBER_PIECES)
    # Adding `base` back is rounded, and each term of a product may underflow.
    margin = 4 * EPS * jnp.abs(base) + 16 * terms * float(_FLOAT32.tiny) * unit
    # A floor lies one allowance below the computed score, is itself computed to within one, and so is that score.
    fixed = jnp.where(filled, members.bias_error + delta * (lowest - base) + margin, 0)
    slack = 3 * jnp.stack([fixed, error / reach]).reshape(2, -1, tuning.tile).max(2)
    # By Cauchy-Schwarz a score is at least b − |U| |v|, which can rule out whole tiles unseen.
    radius = jnp.where(radius > 0, radius, reach)
    knots = jnp.append(radius * np.array([0, 0.8, 1, 1.25]), jnp.maximum(1.01 * reach, 2 * radius))
    swing = (members.slope_size * (1 + delta) + 2 * members.slope_error)[None] * knots[:, None]
    hope = (jnp.minimum(lowest, 1e300)[None] - margin - swing).reshape(len(knots), -1, tuning.tile).min(2).T
    hope -= 16 * EPS * jnp.abs(hope)
    return Screen(rows, reach, unit, base - margin, slack, knots, hope, members.slope_size[: tuning.tile].mean())


def difficulty(screen: Screen, shift: Float[Array, "B S"], tuning: Tuning) -> Float[Array, " B"]:
    """How far down the order of the members each target's search must go, judged from the first few."""
    size, targets = _targets(screen, shift, tuning)
    few = max(len(screen.rows) // (64 * tuning.group), 1) * tuning.group
    best = _group_minima(screen.rows[:few], targets, tuning).min(0)
    return best.astype(jnp.float64) * screen.unit + screen.swing * size


def coarse_floors(screen: Screen, shift: Float[Array, "B S"], tuning: Tuning) -> Float[Array, "groups B"]:
    """Floors for the targets v = `shift`; inf for a group that cannot win."""
    size, targets = _targets(screen, shift, tuning)
    hope = _hope(screen, size)
    groups = tuning.tile // tuning.group
    # With tensor cores the products are stored in bfloat16, which rounds them once more.
    slip = 2 * _BFLOAT16_ROUNDING * tuning.tensor_cores

    def multiply(scan: _Scan) -> _Scan:
        least = _group_minima(window(screen.rows, scan.tile * tuning.tile, tuning.tile), targets, tuning)
        # Without the barrier XLA merges the two minima, and no longer fuses the first with its product.
        least = lax.optimization_barrier(least).astype(jnp.float32)
        best = least.min(0).astype(jnp.float64)
        best = (best + slip * jnp.abs(best)) * screen.unit + screen.offset
        ceiling = jnp.minimum(scan.ceiling, best + screen.slack[0, scan.tile] + screen.slack[1, scan.tile] * size)
        least = least.astype(jnp.float64)
        least = (least - slip * jnp.abs(least)) * screen.unit + screen.offset
        following = _next_tile(jnp.any(hope <= ceiling[None], 1), scan.tile)
        return _Scan(following, overwrite(scan.floors, least, scan.tile * groups), ceiling)

    unseen = jnp.full((len(hope) * groups, len(size)), jnp.inf)
    return lax.while_loop(
        lambda scan: scan.tile < len(hope), multiply, _Scan(jnp.zeros((), jnp.int32), unseen, unseen[0])
    ).floors


def fine_floors(
    floors: Array, doubtful: Bool[Array, " groups"], members: Members, shift: Array, tuning: Tuning
) -> Array:
    """Tightens `floors` in float64, on the tiles that hold a `doubtful` group."""
    size = jnp.sqrt((shift * shift).sum(1))
    targets = _columns(shift, jnp.ones_like(size), size).T
    groups = tuning.tile // tuning.group
    needed = jnp.any(doubtful.reshape(-1, groups), 1)

    def multiply(scan: _Scan) -> _Scan:
        slots = scan.tile * tuning.tile + jnp.arange(tuning.tile, dtype=jnp.int32)
        bias = take(members.bias, slots) - take(members.bias_error, slots)
        slope = take(members.slope, take(members.index, slots))
        least = _group_minima(_columns(slope, bias, -take(members.slope_error, slots)), targets, tuning)
        least = jnp.maximum(window(scan.floors, scan.tile * groups, groups), least)
        return _Scan(_next_tile(needed, scan.tile), overwrite(scan.floors, least, scan.tile * groups), scan.ceiling)

    first = _Scan(first_true(needed), floors, jnp.full_like(size, jnp.inf))
    return lax.while_loop(lambda scan: scan.tile < len(needed), multiply, first).floors


def _product_rounding(terms: int, tuning: Tuning) -> float:
    """δ, for any order of summation. Rounding both operands costs ε, and each of the additions ε / 2."""
    eps = float(_FLOAT32.eps)
    # Two trailing pieces are rounded and one product is left out. Tensor cores truncate as they add.
    split = 3 * _BFLOAT16_ROUNDING**2 + 3 * terms * 2 * eps
    # (1 + ε)^k − 1 ≤ exp(k ε) − 1, and the allowance is itself one of the terms that are rounded.
    delta = 1.02 * float(np.expm1(eps + (split if tuning.tensor_cores else terms * eps / 2)))
    return delta / (1 - delta) if delta < 0.5 else 1e6


def _columns(vectors: Array, fixed: Array, scaled: Array) -> Array:
    return jnp.concatenate([vectors, fixed[..., None], scaled[..., None]], -1)


def _narrow(rows: Array, tuning: Tuning, pieces: tuple[int, ...]) -> Array:
    """Float32; or, for tensor cores, bfloat16 pieces side by side."""
    rows = rows.astype(jnp.float32)
    if not tuning.tensor_cores:
        return rows
    leading = lax.reduce_precision(rows, exponent_bits=8, mantissa_bits=7)
    rows = jnp.concatenate([(leading, rows - leading)[piece] for piece in pieces], 1)
    return jnp.pad(rows.astype(jnp.bfloat16), ((0, 0), (0, -rows.shape[1] % 8)))


def _targets(screen: Screen, shift: Array, tuning: Tuning) -> tuple[Float[Array, " B"], Float[Array, "width B"]]:
    size = jnp.sqrt((shift * shift).sum(1))
    columns = _columns(shift / screen.reach, jnp.ones_like(size), size / screen.reach)
    return size, _narrow(columns, tuning, _TARGET_PIECES).T


def _hope(screen: Screen, size: Float[Array, " B"]) -> Float[Array, "tiles B"]:
    """A lower bound on each tile's scores. The least of lines is concave in |v|, so its chords lie below it."""
    below = screen.knots[:-1, None]
    above = screen.knots[1:, None]
    inside = (below <= size[None]) & (size[None] < above)
    left = jnp.where(inside, (above - size[None]) / (above - below), 0)
    right = jnp.where(inside, (size[None] - below) / (above - below), 0)
    return dot(screen.hope[:, :-1], left) + dot(screen.hope[:, 1:], right)


def _group_minima(rows: Array, targets: Array, tuning: Tuning) -> Array:
    # On a CPU, XLA fuses the product with the min, and the scores stay in cache. On a GPU they pass through
    # device memory, so they are summed in float32 but stored in bfloat16, which halves that traffic.
    precision = lax.DotAlgorithmPreset.BF16_BF16_F32 if rows.dtype == jnp.bfloat16 else lax.Precision.HIGHEST
    groups = rows.reshape(-1, tuning.group, rows.shape[1])
    return lax.dot_general(groups, targets, (((2,), (0,)), ((), ())), precision=precision).min(1)


def _next_tile(needed: Bool[Array, " tiles"], tile: Scalar) -> Int[Array, ""]:
    return first_true(needed & (jnp.arange(len(needed), dtype=jnp.int32) > tile))
