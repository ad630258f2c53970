"""Rates I with Pr[a member f fits n rows at least as well as its rival h] ≤ exp(−n I).

A row with the target y favours h by Z = (f − y)² − (h − y)², and f wins only if the mean of Z is at most 0.
Every rate is lowered by a bound on its own rounding, and on that of the losses that FQI compares.
The functions run on NumPy arrays as well, which is how the benchmark's peer uses them.
"""

from typing import Self

import numpy as np

from jfqi._base import EPS, Array, Float, Int, Scalar, record
from jfqi._base.precision import namespace

# Float64 counts are exact up to here.
MAX_ROWS = 2**53
# Values are scaled to at most 1. This floor is far above the numbers that XLA flushes to 0.
_TINY = 1e-280
_LARGEST_EXPONENT = 60
_NEWTON_STEPS = 3


@record
class Rows:
    """The K rows that a log can show, which fall on P pairs.

    Attributes:
        mass: The chance of each. For episodes these sum to less than 1, and the rest is a row with Z = 0.
        rho: The chance of each pair.
    """

    pair: Int[Array, " K"]
    mass: Float[Array, " K"]
    rho: Float[Array, " P"]

    @property
    def rounding(self) -> float:
        """The relative error of a sum over rows or pairs, with the few operations that make each term."""
        return 4 * EPS * (len(self.pair) + _LARGEST_EXPONENT)


@record
class Powers:
    """The members' offsets x from a centre, in the form in which two moments of Z are matrix products.

    Attributes:
        powers: x, x² and x³, one above the other.
        second: E x².
        fourth: E x⁴.
        size: sup |x|.
    """

    powers: Float[Array, "3*P N"]
    second: Float[Array, " N"]
    fourth: Float[Array, " N"]
    size: Float[Array, " N"]

    @classmethod
    def of(cls, offsets: Float[Array, "P N"], rho: Array) -> Self:
        squares = offsets * offsets
        powers = np.concatenate([offsets, squares, squares * offsets])
        return cls(powers, rho @ squares, rho @ (squares * squares), np.abs(offsets).max(0))


@record
class Targets:
    """B targets, by the offset t of y from the centre on each pair.

    Attributes:
        first: ρ E t.
        second: ρ E t².
        low: The least t.
        high: The greatest t.
        blur: A bound on the rounding of y.
    """

    first: Float[Array, "B P"]
    second: Float[Array, "B P"]
    low: Float[Array, "B P"]
    high: Float[Array, "B P"]
    blur: Float[Array, " B"]


def scores(members: Powers, targets: Targets) -> Float[Array, "B N"]:
    """Each member's expected loss, up to a term that depends only on the target."""
    return members.second[None] - 2 * (targets.first @ members.powers[: targets.first.shape[1]])


def bernstein(
    rows: Rows, members: Powers, targets: Targets, score: Float[Array, "B N"], rival: Int[Array, " B"]
) -> Float[Array, "B N"]:
    """Each member's rate against each target's rival: (E Z)² / (2 E Z² + 2 b E Z / 3), where Z ≥ −b."""
    xp = namespace(members, targets)
    offsets = members.powers[: len(rows.rho)]
    rho = rows.rho[None]
    m1 = targets.first
    m2 = targets.second
    w = offsets[:, rival].T
    mean = score - xp.take_along_axis(score, rival[:, None], 1)
    # Z² = (x² − 2xt − w² + 2wt)², by powers of x.
    factors = xp.concatenate([4 * w * (w * m1 - 2 * m2), 4 * m2 + w * (4 * m1 - 2 * rho * w), -4 * m1], 1)
    constant = (w * w * (rho * w * w - 4 * w * m1 + 4 * m2)).sum(1, keepdims=True)
    square = factors @ members.powers + members.fourth[None] + constant

    apart = members.size[None] + members.size[rival][:, None]
    reach = xp.maximum(-targets.low, targets.high).max(1, keepdims=True)
    blur = targets.blur[:, None]
    miss = xp.maximum(w - targets.low, targets.high - w).max(1, keepdims=True) + blur
    term = apart * (apart + 2 * reach)
    margin = xp.maximum(mean - 4 * rows.rounding * (apart + reach) ** 2 - 4 * apart * blur - _TINY, 0)
    square = xp.maximum(square, 0) + 4 * rows.rounding * term * term + _TINY
    depth = xp.minimum(miss * xp.minimum(miss, 2 * apart), xp.sqrt(square / rows.mass.min()))
    return _rounded_down(margin * margin / (2 * square + depth * margin * (2 / 3)))


def chernoff(
    rows: Rows,
    members: Float[Array, "P C"],
    rivals: Float[Array, "P C"],
    loses_ties: Array,
    y: Float[Array, " K"],
    blur: Scalar,
) -> Float[Array, " C"]:
    """−log E exp(−λ Z) for each member against its rival. Any λ ≥ 0 is valid, and Newton's method finds a good one."""
    xp = namespace(members, y)
    gap = (members - rivals)[rows.pair]
    own = members[rows.pair] - y[:, None]
    other = rivals[rows.pair] - y[:, None]
    slack = rows.rounding * (own * own + other * other) + 4 * xp.abs(gap) * blur + _TINY
    z = gap * (own + other) - slack
    depth = xp.maximum(-z.min(0), _TINY)
    gain = xp.maximum(z, 0)
    cost = xp.maximum(-z, 0)

    # At the best λ the tilted means of the two parts of Z agree. The log of their ratio is nearly linear in λ.
    tilt = xp.zeros_like(depth)
    weight: Array | float = 1.0
    for _ in range(_NEWTON_STEPS):
        up = rows.mass @ (gain * weight) + _TINY
        down = rows.mass @ (cost * weight) + _TINY
        slope = rows.mass @ (gain * gain * weight) / up + rows.mass @ (cost * cost * weight) / down
        tilt = xp.clip(tilt + (xp.log(up) - xp.log(down)) / (slope + _TINY), 0, _LARGEST_EXPONENT / depth)
        weight = xp.exp(-tilt[None] * z)
    change = xp.expm1(-tilt[None] * z)
    excess = rows.mass @ (change + rows.rounding * xp.abs(change))
    rate = -xp.log1p(xp.clip(excess, rows.rounding - 1, 0))

    # A member that is worse on every row that tells it from its rival can at best tie.
    never_ahead = xp.where(gap != 0, z, np.inf).min(0) > MAX_ROWS * depth
    return _rounded_down(xp.where(loses_ties & never_ahead, np.inf, rate))


def _rounded_down(rates: Array) -> Array:
    return (rates * (1 - 2.0**-22)).astype(np.float32)
