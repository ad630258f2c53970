"""Values in the worst model that a log leaves possible. Negated rewards give those in the best."""

import dataclasses

import numpy as np

from jfqi._base import EPS, Array, Float, Int
from jfqi._base.types import QTable, Values
from jfqi._trust.intervals import Laws

# Every iterate is a bound, so these decide only how tight it is.
_TOLERANCE = 1e-10
_MOST_ROUNDS = 1000
_MOST_SWEEPS_A_ROUND = 32


@dataclasses.dataclass(frozen=True)
class WorstCase:
    """The tried pairs of a log, in order, each with the least that it may pay.

    Attributes:
        reward: A lower bound on its mean reward.
        doubt: How much higher that may be.
        laws: Where it may lead.
        span: The range of all values. It holds 0, so an unknown state may also be an ending.
        closed: Whether there are no states but those that have an id.
    """

    pair: Int[Array, " K"]
    reward: Float[Array, " K"]
    doubt: Float[Array, " K"]
    laws: Laws
    gamma: float
    span: tuple[float, float]
    closed: bool

    def targets(self, v: Values) -> Float[Array, " S+2"]:
        """`v`, then the value of an ending, then the worst that an unseen next state can be worth."""
        return np.append(v, [0, v.min() if self.closed else self.span[0]])

    def least_mean(self, laws: Laws, v: Values) -> Float[Array, " laws"]:
        values = self.targets(v)
        return laws.least_mean(values, laws.pivots(values))

    def action_values(self, v: Values) -> Float[Array, " K"]:
        return np.maximum(self.reward + self.gamma * self.least_mean(self.laws, v), self.span[0])

    def values(self, shares: QTable, combine: np.ufunc) -> Values:
        """A lower bound on the values, reached by iterating up from the bottom of the range.

        Args:
            shares: The weight of each pair. Weight on a pair that was not tried gets the lowest value.
            combine: How a state's pairs are joined: `np.add` for a policy, `np.maximum` or `np.minimum`.
        """
        low, high = self.span
        v = np.full(len(shares), low)
        used = shares.ravel()[self.pair] > 0
        if not used.any():
            return v
        laws = self.laws.take(used)
        reward = self.reward[used]
        share = shares.ravel()[self.pair[used]]
        owners, edges = np.unique(self.pair[used] // shares.shape[1], return_index=True)
        untried = np.array(shares, np.float64)
        untried.flat[self.pair] = 0
        rounding = EPS * (8 + shares.shape[1])
        rest = untried[owners].sum(1) * low * (1 + rounding)

        def sweep(v: Values, pivots: Array) -> Values:
            future = self.gamma * laws.least_mean(self.targets(v), pivots)
            q = np.maximum(reward + future - rounding * (np.abs(reward) + np.abs(future)), low * (1 + rounding))
            swept = np.array(v)
            swept[owners] = rest + combine.reduceat(share * q, edges)
            return swept

        # A state has settled once its step is a tiny share of its own value, or of the doubt about its own rewards.
        doubt = np.zeros(len(v))
        doubt[owners] = np.minimum.reduceat(self.doubt[used], edges)
        tolerance = max(_TOLERANCE * (1 - self.gamma or 1), rounding)
        for turn in range(_MOST_ROUNDS):
            pivots = laws.pivots(self.targets(v))
            moves = []
            for _ in range(min(2 << turn, _MOST_SWEEPS_A_ROUND)):
                swept = np.clip(sweep(v, pivots), v, high)
                step = swept - v
                v = swept
                moves.append(step.max(where=step > tolerance * (abs(v) + doubt), initial=0))
                if moves[-1] == 0:
                    break
            if moves[0] == 0:
                break
            if self.gamma < 1 and 0 < moves[-1] < moves[-2]:
                # Leap to the limit of a geometric series. The sweep contracts, so its residual bounds the overshoot.
                guess = np.minimum(v + step * moves[-1] / (moves[-2] - moves[-1]), high)
                v = np.maximum(v, guess - max((guess - sweep(guess, pivots)).max(), 0) / (1 - self.gamma))
        return v
