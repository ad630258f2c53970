"""Logs drawn as counts: exact multinomial draws whose cost does not grow with n."""

from dataclasses import replace

import jax
import numpy as np

from jfqi._base import Array, Float, Int
from jfqi._base.loops import segment_sum
from jfqi._base.precision import namespace
from jfqi._base.types import PairMask, QTable
from jfqi._model.counts import Counts
from jfqi._model.labels import Labels
from jfqi._model.mdp import MDP
from jfqi._model.outcomes import Outcomes
from jfqi._sharp.rates import MAX_ROWS

MAX_DRAWS = MAX_ROWS
_MOST_TABLE_ENTRIES = 2**23


def possible_rows(mdp: MDP, rho: QTable) -> tuple[Outcomes, Float[np.ndarray, " K"]]:
    """The outcomes that a row drawn under ρ can show, and the chance of each."""
    outcomes = jax.tree.map(np.asarray, mdp.outcomes)
    mass = np.asarray(rho).ravel()[outcomes.pair] * outcomes.probability
    return jax.tree.map(lambda column: column[mass > 0], outcomes), mass[mass > 0] / mass.sum()


def draw_counts(rng: np.random.Generator, mdp: MDP, n: int, rho: QTable) -> Counts:
    """The `count` of one log of n independent rows."""
    rows, mass = possible_rows(mdp, rho)
    return as_counts(rows, rng.multinomial(n, mass), mdp.allowed, mdp.labels)


def as_counts(rows: Outcomes, number: Array, allowed: PairMask, labels: Labels) -> Counts:
    """The log that holds `number` of each of the possible `rows`."""
    visits = segment_sum(number, rows.pair, allowed.size)
    share = number / namespace(visits).maximum(visits[rows.pair], 1)
    return Counts(replace(rows, probability=share), visits.reshape(allowed.shape), allowed, 0.0, labels=labels)


class Quantiles:
    """Draws from several laws on 0, 1, … by inversion. A few random bits and one look-up settle most draws."""

    def __init__(self, weights: Float[np.ndarray, "laws width"], bits: int) -> None:
        laws, self.width = weights.shape
        self.buckets = 2**bits
        edges = np.cumsum(weights, 1)
        # Law i takes up [i, i + 1) of one rising sequence.
        self.edges = (edges / edges[:, -1:] + np.arange(laws)[:, None]).ravel() * self.buckets
        above = np.ceil(self.edges).astype(np.intp)
        outcomes = np.tile(np.arange(self.width, dtype=np.int16), laws)
        self.table = np.repeat(outcomes, np.diff(above, prepend=0))
        self.table[above[above > self.edges] - 1] = -1
        self.offsets = self.buckets * np.arange(laws)

    def draw(self, rng: np.random.Generator, size: int) -> Int[np.ndarray, "size laws"]:
        total = len(self.offsets) * size
        bits = rng.bit_generator.random_raw(-(-total // 4)).view(np.uint16)[:total] & np.uint16(self.buckets - 1)
        bucket = (bits.reshape(size, -1) + self.offsets[None]).ravel()
        drawn = self.table.take(bucket, mode="clip")
        split = np.flatnonzero(drawn < 0)
        point = np.minimum(bucket[split] + rng.random(len(split)), np.nextafter(bucket[split] + 1.0, 0))
        drawn[split] = np.searchsorted(self.edges, point, side="right") % self.width
        return drawn.reshape(size, -1)


class Multinomial:
    """Many draws of n rows from one law.

    Independent Poisson counts are a multinomial draw of their own total. With rates a little below n × mass,
    the total is nearly always at most n, and single rows make up the rest. All logs share the rates, so each
    count is one look-up, several times faster than a chain of binomials. That chain serves in all other cases.
    """

    def __init__(self, n: int, mass: Float[np.ndarray, " K"], logs: int) -> None:
        self.n = n
        self.mass = mass
        self.poisson = None
        rate = max(n - 2 * n**0.5, 1e-9) * mass
        # Less than 1e-18 of a Poisson law lies further than this from its mean.
        reach = int(9 * rate.max() ** 0.5) + 24
        small = n**0.5 <= 2 * len(mass) and len(mass) * (2 * reach + 2**10) <= _MOST_TABLE_ENTRIES
        if small and reach < 2**11 and logs >= max(reach, 256):
            self.least = np.maximum(rate.astype(np.int32) - reach, 0)
            ratios = np.log(rate[:, None] / (self.least[:, None] + np.arange(1, 2 * reach + 1)[None]))
            log_weights = np.pad(np.cumsum(ratios, 1), ((0, 0), (1, 0)))
            self.poisson = Quantiles(np.exp(log_weights - log_weights.max(1, keepdims=True)), bits=10)
            self.single = Quantiles(mass[None], bits=16)

    def draw(self, rng: np.random.Generator, logs: int) -> Int[np.ndarray, "logs K"]:
        if self.poisson is None:
            return rng.multinomial(self.n, self.mass, logs)
        counts = self.poisson.draw(rng, logs) + self.least[None]
        missing = self.n - counts.sum(1)
        starts = np.repeat(np.arange(logs) * len(self.mass), np.maximum(missing, 0))
        if len(starts):
            np.add.at(counts.ravel(), starts + self.single.draw(rng, len(starts))[:, 0], np.int32(1))
        counts[missing < 0] = rng.multinomial(self.n, self.mass, np.count_nonzero(missing < 0))
        return counts
