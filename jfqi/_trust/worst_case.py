"""Values in the worst model that a log leaves possible. Negated rewards give those in the best."""

import dataclasses
from typing import Any

import numpy as np

from jfqi._base import EPS, Array
from jfqi._trust.intervals import Laws

# Every iterate is a bound, so these decide only how tight it is.
_TOLERANCE, _MOST_ROUNDS, _MOST_SWEEPS_A_ROUND = 1e-10, 1000, 32


@dataclasses.dataclass(frozen=True)
class WorstCase:
    """The tried pairs of a log, in order, each with the least that it may pay.

    Attributes:
        state: Of each tried pair, `[pairs]`.
        reward: A lower bound on its mean reward, `[pairs]`.
        laws: Where it may lead.
        gamma: The discount.
        span: The range of all values. It holds 0, so an unknown state may also be an ending.
        num_states: How many states have an id.
        closed: Whether there are no others.
    """

    state: Array
    reward: Array
    laws: Laws
    gamma: float
    span: tuple[float, float]
    num_states: int
    closed: bool

    def targets(self, v: Array) -> Array:
        """`v`, then the value of an ending, then the worst that an unseen next state can be worth."""
        return np.append(v, [0, v.min() if self.closed else self.span[0]])

    def least_mean(self, laws: Laws, v: Array) -> Array:
        values = self.targets(v)
        return laws.least_mean(values, laws.pivots(values))

    def action_values(self, v: Array) -> Array:
        return np.maximum(self.reward + self.gamma * self.least_mean(self.laws, v), self.span[0])

    def values(self, share: Array, combine: Any) -> Array:
        """A lower bound `[S]` on the values, reached by iterating up from the bottom of the range.

        Args:
            share: The weight of each tried pair. Weight that is missing from a state gets the lowest value.
            combine: How a state's pairs are joined: `np.add` for a policy, `np.maximum` or `np.minimum`.
        """
        (low, high), gamma, used = self.span, self.gamma, share > 0
        v = np.full(self.num_states, low)
        if not used.any():
            return v
        laws, reward, share = self.laws.take(used), self.reward[used], share[used]
        owners, edges = np.unique(self.state[used], return_index=True)

        def sweep(v: Array, pivots: Array) -> Array:
            gain = np.maximum(reward + gamma * laws.least_mean(self.targets(v), pivots) - low, 0)
            swept = np.full(self.num_states, low)
            swept[owners] += combine.reduceat(share * gain, edges)
            return swept

        rounding = (8 + laws.size.max() + np.diff(edges, append=len(share)).max()) * EPS * (high - low)
        enough, sweeps = max(_TOLERANCE * (1 - gamma or 1) * (high - low), rounding), 0
        for turn in range(_MOST_ROUNDS):
            pivots, steps = laws.pivots(self.targets(v)), []
            for _ in range(min(2 << turn, _MOST_SWEEPS_A_ROUND)):
                step = np.clip(sweep(v, pivots), v, high) - v
                v, sweeps = v + step, sweeps + 1
                steps.append(step.max())
                if steps[-1] <= enough:
                    break
            if steps[0] <= enough:
                break
            if gamma < 1 and enough < steps[-1] < steps[-2]:
                # Leap to the limit of a geometric series. The sweep contracts, so its residual bounds the overshoot.
                guess = np.minimum(v + step * steps[-1] / (steps[-2] - steps[-1]), high)
                v = np.maximum(v, guess - max((guess - sweep(guess, pivots)).max(), 0) / (1 - gamma))
        return np.maximum(v - rounding * (1 / (1 - gamma) if gamma < 1 else sweeps), low)
