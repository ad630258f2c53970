"""Endless sums over time, with a tail that is known in closed form."""

import math

import numpy as np

from jfqi._base import Float, record

_NO_TERMS = np.zeros(0)


@record
class Series:
    """Terms x_t ≥ 0 for t = 0, 1, …: those of `head`, and then `first`, `first × ratio`, and so on for ever."""

    head: Float[np.ndarray, " H"]
    first: float
    ratio: float

    @classmethod
    def geometric(cls, ratio: float) -> Series:
        return cls(_NO_TERMS, 1.0, float(ratio))

    def __mul__(self, other: Series) -> Series:
        length = max(len(self.head), len(other.head))
        terms = self.terms(length + 1) * other.terms(length + 1)
        return Series(terms[:-1], terms[-1], self.ratio * other.ratio)

    def root(self) -> Series:
        # Rounding must not bring a ratio nearer to 0.
        return Series(np.sqrt(self.head), math.sqrt(self.first), np.nextafter(math.sqrt(self.ratio), 1))

    @property
    def converges(self) -> bool:
        return bool(self.ratio < 1 or self.first == 0)

    def at(self, time: int) -> float:
        return self.head[time] if time < len(self.head) else self.first * self.ratio ** (time - len(self.head))

    def terms(self, count: int) -> Float[np.ndarray, " count"]:
        return np.append(self.head[:count], self.first * self.ratio ** np.arange(max(count - len(self.head), 0)))

    def total(self, count: int) -> float:
        """The sum of the first `count` terms."""
        rest = max(count - len(self.head), 0)
        share = rest if self.ratio == 1 else (1 - self.ratio**rest) / (1 - self.ratio)
        return self.head[:count].sum() + self.first * share

    def remainders(self) -> Series:
        """Term i is the sum of the terms from i on. The series must converge."""
        tail = self.first and self.first / (1 - self.ratio)
        return Series(np.cumsum(self.head[::-1])[::-1] + tail, tail, self.ratio)
