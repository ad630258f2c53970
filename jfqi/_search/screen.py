"""Rigorous lower bounds, called floors, on the scores b + ⟨U, v⟩ of groups of members, from low-precision products.

Such a product errs by at most δ times the sum of its terms' sizes, which is at most b + |U| |v| once the least bias
has been subtracted. That bound is linear in (1, |v|), so it rides in the product:

    (U, (1 − δ) b, −δ |U|) · (v, 1, |v|),  as computed,  is at most  b + ⟨U, v⟩.

The float64 errors of `Members` are subtracted in the same two columns. Each pair of a member and a target has its own
allowance, so near members get tight floors, however far away others lie.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import EPS, Array, Float, Int, Scalar, record
from jfqi._base.loops import map_blocks, overwrite, take, window
from jfqi._base.precision import argmin, dot, first_true
from jfqi._search.prepare import Members, lengths, with_columns
from jfqi._search.queues import Queue, put, rising_bits, sort_by, up_to
from jfqi._search.settle import Contest, Lead, Winners
from jfqi._search.tuning import Screening

# Operands are scaled to at most 1, so an empty slot with this bias never wins.
_EMPTY = 2.0**60
_FLOAT32 = np.finfo(np.float32)
_BFLOAT16_ROUNDING = 2.0**-8
# With these bfloat16 pieces, leading (0) and trailing (1), one product gives 16 good bits over float32's whole range.
_MEMBER_PIECES = (0, 0, 1)
_TARGET_PIECES = (0, 1, 0)


@record
class Screen:
    """The distinct members in low precision. A product p stands for the score p × `unit` + `offset`.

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
    sizes: Screening

    @classmethod
    def of(cls, members: Members, radius: Scalar, reach: Scalar, sizes: Screening) -> "Screen":
        N, S = members.slope.shape
        slots = up_to(-(-N // sizes.tile) * sizes.tile)
        index = members.distinct.at(slots)
        filled = slots < members.distinct.length
        slope_size = take(members.slope_size, index)
        slope_error = take(members.slope_error, index)
        bias_error = take(members.bias_error, index)
        delta = _product_rounding(S + 2, sizes)
        reach = jnp.where(reach > 0, reach, 1)
        lowest = take(members.bias, index) - bias_error
        base = lowest.min()
        bias = (lowest - base) * max(1 - delta, 0)
        error = (slope_error * (1 + delta) + delta * slope_size) * reach
        unit = (bias + slope_size * reach + error).max()
        unit = jnp.where(unit > 0, unit, 1)
        slope = take(members.slope, index) * (reach / unit)
        rows = _narrow(
            with_columns(slope, jnp.where(filled, bias / unit, _EMPTY), -error / unit), sizes, _MEMBER_PIECES
        )
        # Adding `base` back is rounded, and each term of a product may underflow.
        margin = 4 * EPS * jnp.abs(base) + 16 * (S + 2) * float(_FLOAT32.tiny) * unit
        # A floor lies one allowance below the computed score, is itself computed to within one, and so is that score.
        fixed = bias_error + delta * (lowest - base) + margin
        slack = 3 * jnp.stack([fixed, error / reach]).reshape(2, -1, sizes.tile).max(2)
        # By Cauchy-Schwarz a score is at least b − |U| |v|, which can rule out whole tiles unseen.
        radius = jnp.where(radius > 0, radius, reach)
        knots = jnp.append(radius * np.array([0, 0.8, 1, 1.25]), jnp.maximum(1.01 * reach, 2 * radius))
        swing = (slope_size * (1 + delta) + 2 * slope_error)[None] * knots[:, None]
        hope = (jnp.where(filled, lowest, 1e300)[None] - margin - swing).reshape(len(knots), -1, sizes.tile).min(2).T
        hope -= 16 * EPS * jnp.abs(hope)
        return cls(rows, reach, unit, base - margin, slack, knots, hope, slope_size[: sizes.tile].mean(), sizes)

    def difficulty(self, shift: Float[Array, "B S"]) -> Float[Array, " B"]:
        """How far down the order of the members each target's search must go, judged from the first few."""
        few = max(len(self.rows) // (64 * self.sizes.group), 1) * self.sizes.group
        best = self._group_minima(self.rows[:few], self._columns(shift)).min(0)
        return best.astype(jnp.float64) * self.unit + self.swing * lengths(shift)

    def scan(self, shift: Float[Array, "B S"]) -> Float[Array, "groups B"]:
        """Each group's least product with the targets v = `shift`; inf for a group that cannot win."""
        size = lengths(shift)
        columns = self._columns(shift)
        hope = self._hope_at(size)
        tile = self.sizes.tile
        groups = tile // self.sizes.group

        def multiply(scan: "_Scan") -> "_Scan":
            least = self._group_minima(window(self.rows, scan.tile * tile, tile), columns)
            # Without the barrier XLA merges the two minima, and no longer fuses the first with its product.
            least = lax.optimization_barrier(least)
            slack = self.slack[0, scan.tile] + self.slack[1, scan.tile] * size
            ceiling = jnp.minimum(scan.ceiling, self.floor(least.min(0)) + slack)
            following = first_true(jnp.any(hope <= ceiling[None], 1) & (up_to(len(hope)) > scan.tile))
            return _Scan(following, overwrite(scan.products, least, scan.tile * groups), ceiling)

        unseen = jnp.full((len(hope) * groups, len(size)), jnp.inf, jnp.float32)
        first = _Scan(jnp.zeros((), jnp.int32), unseen, jnp.full(len(size), jnp.inf))
        return lax.while_loop(lambda scan: scan.tile < len(hope), multiply, first).products

    def floor(self, product: Array) -> Array:
        return product.astype(jnp.float64) * self.unit + self.offset

    def _columns(self, shift: Array) -> Float[Array, "width B"]:
        columns = with_columns(shift / self.reach, jnp.ones(len(shift)), lengths(shift) / self.reach)
        return _narrow(columns, self.sizes, _TARGET_PIECES).T

    def _hope_at(self, size: Float[Array, " B"]) -> Float[Array, "tiles B"]:
        """A lower bound on each tile's scores. The least of lines is concave in |v|, so its chords lie below it."""
        below = self.knots[:-1, None]
        above = self.knots[1:, None]
        inside = (below <= size[None]) & (size[None] < above)
        left = jnp.where(inside, (above - size[None]) / (above - below), 0)
        right = jnp.where(inside, (size[None] - below) / (above - below), 0)
        return dot(self.hope[:, :-1], left) + dot(self.hope[:, 1:], right)

    def _group_minima(self, rows: Array, columns: Array) -> Array:
        # The result is asked for in float32, since a product into bfloat16 may round its partial sums to it too.
        groups = rows.reshape(-1, self.sizes.group, rows.shape[1])
        precision = lax.DotAlgorithmPreset.BF16_BF16_F32 if self.sizes.tensor_cores else lax.Precision.HIGHEST
        contracted = (((2,), (0,)), ((), ()))
        return lax.dot_general(groups, columns, contracted, precision, preferred_element_type=jnp.float32).min(1)


class _Scan(NamedTuple):
    """A pass over the tiles. `ceiling` is an upper bound on each target's best score so far."""

    tile: Int[Array, ""]
    products: Float[Array, "groups B"]
    ceiling: Float[Array, " B"]


def screen(contest: Contest, targets: Queue, found: Winners) -> Winners:
    """Adds the winners that a few opened groups make plain."""
    sizes = contest.tuning.screening
    assert sizes is not None
    members = contest.members
    size = contest.size
    ids = targets.at(up_to(len(size)))
    built = Screen.of(members, contest.origin.radius, take(size, ids).max(), sizes)
    # Targets of like difficulty share a block, so that it can skip the same tiles.
    difficulty = map_blocks(lambda ids: built.difficulty(contest.shift(ids)), sizes.block, ids)
    order, _ = sort_by(rising_bits(jnp.where(up_to(len(size)) < targets.length, difficulty, jnp.inf)))

    def open_best(shift: Array, products: Array, lead: Lead) -> tuple[Lead, Array]:
        """Scores each target's best group in float64, and strikes it out."""
        group = jnp.minimum(argmin(products, 0), len(products) - 1)
        slots = group[:, None] * sizes.group + up_to(sizes.group)[None]
        member = members.distinct.at(slots)
        score = take(members.bias, member) + (take(members.slope, member) * shift[:, None]).sum(2)
        floors = jnp.where(
            slots < members.distinct.length, score - members.error(member, lengths(shift)[:, None]), jnp.inf
        )
        return lead.against(member.T, floors.T), jnp.where(
            up_to(len(products))[:, None] == group[None], jnp.inf, products
        )

    def on_block(block: Array, real: Array, found: Winners) -> Winners:
        shift = contest.shift(block)
        size = lengths(shift)

        def is_open(state: tuple[Array, Lead, Array]) -> Array:
            _, lead, products = state
            return built.floor(products.min(0)) <= lead.ceiling(members.error(lead.member, size))

        def open_next(state: tuple[Array, Lead, Array]) -> tuple[Array, Lead, Array]:
            opened, lead, products = state
            return opened + 1, *open_best(shift, products, lead)

        first: tuple[Array, Lead, Array] = (np.zeros((), np.int32), Lead.empty(len(block)), built.scan(shift))
        last = lax.while_loop(lambda state: (state[0] < sizes.patience) & is_open(state).any(), open_next, first)
        lead = last[1]
        is_alone = lead.rival > lead.ceiling(members.error(lead.member, size))
        return put(found, block, real & ~is_open(last) & is_alone, lead.member)

    usable = jnp.isfinite(built.reach + built.unit)
    return Queue(take(ids, order), targets.start, targets.stop * usable).fold(sizes.block, on_block, found)


def _product_rounding(terms: int, sizes: Screening) -> float:
    """δ, for any order of summation. Rounding both operands costs ε, and each of the additions ε / 2."""
    eps = float(_FLOAT32.eps)
    # Two trailing pieces are rounded and one product is left out. Tensor cores truncate as they add.
    split = 3 * _BFLOAT16_ROUNDING**2 + 3 * terms * 2 * eps
    # (1 + ε)^k − 1 ≤ exp(k ε) − 1, and the allowance is itself one of the terms that are rounded.
    delta = 1.02 * float(np.expm1(eps + (split if sizes.tensor_cores else terms * eps / 2)))
    return delta / (1 - delta) if delta < 0.5 else 1e6


def _narrow(rows: Array, sizes: Screening, pieces: tuple[int, ...]) -> Array:
    """Float32; or, for tensor cores, bfloat16 pieces side by side."""
    rows = rows.astype(jnp.float32)
    if not sizes.tensor_cores:
        return rows
    leading = lax.reduce_precision(rows, exponent_bits=8, mantissa_bits=7)
    rows = jnp.concatenate([(leading, rows - leading)[piece] for piece in pieces], 1)
    return jnp.pad(rows.astype(jnp.bfloat16), ((0, 0), (0, -rows.shape[1] % 8)))
