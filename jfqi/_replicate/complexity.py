"""How many rows a loss takes: by simulation, by the sharp guarantee, and by the textbook."""

import math
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh

from jfqi._base import Array, ArrayLike, Float, Int, checks, record, static
from jfqi._base.precision import in_float64
from jfqi._base.progress import progress
from jfqi._base.records import describe
from jfqi._exact import ClassLike
from jfqi._fqi.functions import QLike
from jfqi._model.mdp import MDP
from jfqi._replicate.counted import Algorithm
from jfqi._replicate.experiment import MAX_LOGS, Experiment
from jfqi._sharp import TooLarge
from jfqi._sharp.prover import Prover, rows_needed
from jfqi._theory.assumptions import measure

# A first look, with a quarter of the logs, takes these sizes.
_FIRST_SIZES = 4 ** np.arange(27)
_USUAL_TOP = 4**20
# The closer look takes sizes in these ratios to the last one that failed, and then goes outwards while it must.
_INSIDE = 2 ** (np.arange(9) / 4)
_OUTWARDS = (1.19, 1.19, 1.41, 2, 2, 4)
_MOST_TRIALS = len(_FIRST_SIZES) + len(_INSIDE) + 2 * len(_OUTWARDS)


class Observed(float):
    """A number of rows, with the ends of its confidence interval."""

    lower: float
    upper: float

    @classmethod
    def within(cls, rows: float, lower: float, upper: float) -> Self:
        self = cls(rows)
        self.lower = float(lower)
        self.upper = float(upper)
        return self


@record
class SampleComplexity:
    """The rows that make Pr[J* − J(π) > `loss`] at most δ. A figure is infinite where no size was found to suffice.

    Attributes:
        observed: The least simulated size from which on at most a share δ of the runs failed.
        guaranteed: The least size that `guarantee` proves to suffice.
        theory: The least size that the textbook's bound proves to suffice.
        loss: The loss that a run must not exceed.
        delta: δ.
        n: The simulated sizes, in rising order.
        repeats: The number of logs of each.
        failures: The share of their runs that failed.
        band: Clopper and Pearson's bounds on the chance of failure. They all hold with probability 1 − δ.
        chances: Values of δ, in falling order.
        guaranteed_curve: `guaranteed` for each of `chances`.
        theory_curve: `theory` for each of `chances`.
        refusal: Why `guaranteed` is infinite; else None.
    """

    observed: Observed
    guaranteed: float
    theory: float
    loss: float
    delta: float
    n: Int[np.ndarray, " K"]
    repeats: Int[np.ndarray, " K"]
    failures: Float[np.ndarray, " K"]
    band: Float[np.ndarray, "2 K"]
    chances: Float[np.ndarray, " C"]
    guaranteed_curve: Float[np.ndarray, " C"]
    theory_curve: Float[np.ndarray, " C"]
    refusal: str | None = static()

    @property
    def lower(self) -> float:
        """One more than the largest size at which the band lies above δ; 1 if there is none."""
        return self.observed.lower

    @property
    def upper(self) -> float:
        """The least size from `observed` on at which the band lies at or below δ."""
        return self.observed.upper

    def __repr__(self) -> str:
        return describe(self, ("observed", "lower", "upper", "guaranteed", "theory", "loss", "delta", "refusal"))


@in_float64
def sample_complexity(
    key: Array,
    F: ClassLike,
    mdp: MDP,
    loss: float,
    *,
    iterations: int | None = None,
    rho: ArrayLike | None = None,
    delta: float = 0.05,
    init: QLike | None = None,
    algorithm: Algorithm | None = None,
    repeats: int | None = None,
    mesh: Mesh | None = None,
) -> SampleComplexity:
    """Finds how many independent rows FQI needs to lose at most `loss`, except with probability δ.

    The chance of failure need not fall as n grows, so sizes up to 10¹² or more are tried. Cannot be traced.

    Args:
        key: A JAX random key.
        F: The class: `[N, S, A]`, or a `FunctionClass`, such as a grid of any size.
        mdp: The model.
        loss: The J* − J(π) that is acceptable.
        iterations: k. An `algorithm` needs none.
        rho: The law of the pairs, `[S, A]`; by default uniform over the allowed ones.
        delta: δ.
        init: f₀, as for `fqi`.
        algorithm: As for `replicate`. The two bounds are about FQI, so they are then infinite.
        repeats: The number of logs of each size near the answer; by default 1,000, or 50 / δ if that is more.
        mesh: As for `replicate`.

    >>> arms = MDP.from_outcomes([0] * 3, [0, 0, 1], [0] * 3, [0.6, 0.4, 1], [1, 0, 0.5], [1] * 3, gamma=0.9)
    >>> sample_complexity(jax.random.key(0), [[[0, 0.5]], [[1, 0.5]]], arms, 0.05, iterations=1).guaranteed
    296.0
    """
    checks.require_concrete("A replication draws its logs on the host", key)
    checks.require_key(key)
    loss = checks.as_scalar("loss", loss, 0)
    delta = checks.as_delta(delta)
    repeats = checks.as_count("repeats", max(1000, np.ceil(50 / delta)) if repeats is None else repeats)
    checks.require_at_most("repeats", repeats, MAX_LOGS // len(_FIRST_SIZES), "Pass fewer, or a larger delta.")
    experiment = Experiment(mdp, F, iterations, rho, init, algorithm, mesh)

    chances = np.unique(np.append(np.geomspace(0.999, delta / 1000, 40), delta))[::-1]
    guaranteed, theory = np.full((2, len(chances)), np.inf)
    refusal: str | None = "The bounds are about FQI, not about another algorithm."
    if algorithm is None:
        guaranteed, refusal = _guaranteed(experiment, loss, chances)
        known = measure(mdp, experiment.F, experiment.first, experiment.law)
        theory = np.array([known.rows_needed(loss, mdp.gamma, experiment.iterations, chance) for chance in chances])
    promises = [float(curve[chances == delta][0]) for curve in (guaranteed, theory)]
    if refusal is None and promises[0] == np.inf:
        refusal = "No size up to 2^53 rules out a last iterate that loses more."

    trials = _Trials(key, experiment, loss, delta)
    trials.search(max([_USUAL_TOP, *(120 * rows for rows in promises if rows < np.inf)]), repeats)
    return SampleComplexity(
        observed=trials.observed(),
        guaranteed=promises[0],
        theory=promises[1],
        loss=loss,
        delta=delta,
        n=trials.n,
        repeats=trials.repeats,
        failures=trials.failed / trials.repeats,
        band=trials.band(),
        chances=chances,
        guaranteed_curve=guaranteed,
        theory_curve=theory,
        refusal=refusal,
    )


def _guaranteed(experiment: Experiment, loss: float, chances: np.ndarray) -> tuple[np.ndarray, str | None]:
    with progress(None, "proving", " batches") as bar:
        arguments = (experiment.F, experiment.mdp, experiment.iterations, experiment.law, experiment.first)
        try:
            cuts = Prover(*arguments, None, bar.update).cuts_for(loss)
        except TooLarge as error:
            return np.full(len(chances), np.inf), str(error)
    return np.array([rows_needed(cuts, chance) for chance in chances]), None


class _Trials:
    """The failures at each size so far. Each trial has fresh logs, so choosing sizes by the results costs nothing."""

    def __init__(self, key: Array, experiment: Experiment, loss: float, delta: float) -> None:
        self._key = key
        self._experiment = experiment
        self._loss = loss
        self._delta = delta
        self.n, self.repeats, self.failed = np.zeros((3, 0), np.int64)

    def search(self, top: float, repeats: int) -> None:
        self._try(_FIRST_SIZES[top >= _FIRST_SIZES], math.ceil(repeats / 4))
        failing = self.n[self.failed > self._delta * self.repeats]
        if len(failing) and failing[-1] == self.n[-1]:
            self._try(failing[-1:], repeats)
            return
        inside = failing[-1] * _INSIDE if len(failing) else np.ones(1)
        self._try(inside, repeats)
        low = inside[0]
        high = inside[-1]
        for ratio in _OUTWARDS:
            found = self.observed()
            if found.lower < low and low > 1:
                low = max(math.floor(low / ratio), 1)
                self._try(np.array([low]), repeats)
            if found.upper > high and high * ratio < _FIRST_SIZES[-1]:
                high = math.ceil(high * ratio)
                self._try(np.array([high]), repeats)

    def observed(self) -> Observed:
        least, most = self.band()
        last_failing = self.n[self.failed > self._delta * self.repeats].max(initial=0)
        later = np.where(self.n > last_failing, self.n, np.inf)
        lower = self.n[least > self._delta].max(initial=0) + 1
        return Observed.within(later.min(), lower, later[most <= self._delta].min(initial=np.inf))

    def band(self) -> Float[np.ndarray, "2 K"]:
        from scipy.special import betaincinv

        risk = self._delta / (2 * _MOST_TRIALS)
        counts = np.array([self.failed, self.repeats - self.failed])
        least, least_success = np.where(counts > 0, betaincinv(np.maximum(counts, 1), counts[::-1] + 1, risk), 0)
        return np.array([least, 1 - least_success])

    def _try(self, sizes: np.ndarray, repeats: int) -> None:
        """New trials replace older ones of the same size."""
        sizes = np.unique(np.round(sizes).astype(np.int64))
        self._key, key = jax.random.split(self._key)
        losses = self._experiment.suboptimality(self._experiment.run(key, sizes, repeats))
        new = np.array([sizes, np.full(len(sizes), repeats), (losses > self._loss).sum(1)])
        trials = np.hstack([new, [self.n, self.repeats, self.failed]])
        self.n, self.repeats, self.failed = trials[:, np.unique(trials[0], return_index=True)[1]]
