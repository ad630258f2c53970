"""How many rows a loss takes: by simulation, by the sharp guarantee, and by the textbook."""

import math
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh

from jfqi._base import Array, ArrayLike, Bool, Float, Int, checks, record, static
from jfqi._base.precision import in_float64
from jfqi._base.progress import progress
from jfqi._base.records import describe
from jfqi._exact import ClassLike
from jfqi._fqi.functions import QLike
from jfqi._model.mdp import MDP
from jfqi._model.policy import PolicyLike
from jfqi._replicate.counted import Algorithm
from jfqi._replicate.experiment import MAX_LOGS, Experiment
from jfqi._sharp import TooLarge
from jfqi._sharp.arguments import require_finite_problem
from jfqi._sharp.prover import Prover, rows_needed
from jfqi._theory.assumptions import measure

# A first look, with a quarter of the logs, takes these sizes.
_FIRST_SIZES = 4 ** np.arange(27)
_USUAL_TOP = 4**20
# The closer look takes sizes in these ratios to the last one that failed, and then goes outwards while it must.
_INSIDE = 2 ** (np.arange(9) / 4)
_OUTWARDS = (1.19, 1.19, 1.41, 2, 2, 4)
# A larger size that the first look left in doubt gets these, as far as the trials last.
_AROUND = 2 ** (np.arange(-4, 4) / 2)
_MOST_TRIALS = len(_FIRST_SIZES) + len(_INSIDE) + 2 * len(_OUTWARDS)

NOT_FQI = "The bounds are about FQI, not about another algorithm."
NO_SIZE = "No size up to 2^53 rules out a last iterate that loses more."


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
    """The rows that make a loss above `loss` as rare as δ. A figure is infinite where no size was found to suffice.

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
        """The least simulated size from which on the band lies at or below δ."""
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
    policy: PolicyLike | None = None,
    algorithm: Algorithm | None = None,
    repeats: int | None = None,
    mesh: Mesh | None = None,
) -> SampleComplexity:
    """Finds how many independent rows FQI needs to lose at most `loss`, except with probability δ.

    The chance of failure need not fall as n grows. So the simulation first draws a quarter of `repeats` logs at each
    power of 4 up to 10¹² or more, and then `repeats` logs at sizes 19% apart around the last one that failed. If the
    confidence band still reaches above δ at a larger size, it looks around that one too. The band says nothing of the
    sizes between those simulated. Long work shows a progress bar on a terminal. Cannot be traced.

    Args:
        key: A JAX random key.
        F: The class: `[N, S, A]`, or a `FunctionClass`, such as a grid of any size.
        mdp: The model.
        loss: The loss that is acceptable: J* − J(π), for the greedy π.
        iterations: k. An `algorithm` needs none.
        rho: The law of the pairs, `[S, A]`; by default uniform over the allowed ones.
        delta: δ.
        init: f₀, as for `fqi`.
        policy: Makes this fitted Q evaluation of a policy π. The loss of an iterate f is then |d₀ · V_f − J(π)|.
        algorithm: As for `replicate`. The two bounds are about FQI, so they are then infinite.
        repeats: The number of logs of each size near the answer; by default 1,000, or 50 / δ if that is more.
        mesh: As for `replicate`.

    >>> arms = MDP.from_outcomes([0] * 3, [0, 0, 1], [0] * 3, [0.6, 0.4, 1], [1, 0, 0.5], [1] * 3, gamma=0.9)
    >>> sample_complexity(jax.random.key(0), [[[0, 0.5]], [[1, 0.5]]], arms, 0.05, iterations=1).guaranteed
    296.0
    """
    checks.require_concrete("A replication draws its logs on the host", key)
    checks.require_key(key)
    require_finite_problem("sample_complexity(key, F, mdp, loss)", mdp, F)
    loss = checks.as_scalar("loss", loss, 0)
    delta = checks.as_delta(delta)
    repeats = checks.as_count("repeats", max(1000, np.ceil(50 / delta)) if repeats is None else repeats)
    checks.require_at_most("repeats", repeats, MAX_LOGS // len(_FIRST_SIZES), "Pass fewer, or a larger delta.")
    experiment = Experiment(mdp, F, iterations, rho, init, policy, algorithm, mesh)

    chances = np.unique(np.append(np.geomspace(0.999, delta / 1000, 40), delta))[::-1]
    guaranteed, theory = np.full((2, len(chances)), np.inf)
    refusal: str | None = NOT_FQI
    if algorithm is None:
        guaranteed, refusal = _guaranteed(experiment, loss, chances)
        known = measure(mdp, experiment.F, experiment.first, experiment.law, shares=experiment.shares)
        theory = np.array([known.rows_needed(loss, mdp.gamma, experiment.iterations, chance) for chance in chances])
    promises = [float(curve[chances == delta][0]) for curve in (guaranteed, theory)]
    if refusal is None and promises[0] == np.inf:
        refusal = NO_SIZE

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
            cuts = Prover(*arguments, experiment.shares, bar.update).cuts_for(loss)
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
        self._risk = delta / (2 * _MOST_TRIALS)
        self._trials_left = _MOST_TRIALS
        self.n, self.repeats, self.failed = np.zeros((3, 0), np.int64)

    def search(self, top: float, repeats: int) -> None:
        # With fewer logs, the band would reach above δ even where no run fails.
        enough = math.log(self._risk) / math.log1p(-self._delta)
        self._try(_FIRST_SIZES[top >= _FIRST_SIZES], min(math.ceil(max(repeats / 4, enough)), repeats))
        failing = self.n[self.failed > self._delta * self.repeats]
        if len(failing) and failing[-1] == self.n[-1]:
            self._try(failing[-1:], repeats)
            return
        inside = failing[-1] * _INSIDE if len(failing) else np.ones(1)
        self._try(inside, repeats)
        low = inside[0]
        high = inside[-1]
        for ratio in _OUTWARDS:
            if self.observed().lower < low and low > 1:
                low = max(math.floor(low / ratio), 1)
                self._try(np.array([low]), repeats)
            if self._is_in_doubt()[self.n <= high + 0.5][-1] and high * ratio < _FIRST_SIZES[-1]:
                high = math.ceil(high * ratio)
                self._try(np.array([high]), repeats)
        hasty = self.n[self._is_in_doubt() & (self.repeats < repeats) & (self.n > high)]
        if len(hasty):
            self._try(np.clip(hasty[-1] * _AROUND, 1, self.n[-1]), repeats)

    def observed(self) -> Observed:
        lower = self.n[self.band()[0] > self._delta].max(initial=0) + 1
        rows = self._first_after(self.failed > self._delta * self.repeats)
        return Observed.within(rows, lower, self._first_after(self._is_in_doubt()))

    def band(self) -> Float[np.ndarray, "2 K"]:
        from scipy.special import betaincinv

        counts = np.array([self.failed, self.repeats - self.failed])
        least, least_success = np.where(counts > 0, betaincinv(np.maximum(counts, 1), counts[::-1] + 1, self._risk), 0)
        return np.array([least, 1 - least_success])

    def _is_in_doubt(self) -> Bool[np.ndarray, " K"]:
        return self.band()[1] > self._delta

    def _first_after(self, flagged: Bool[np.ndarray, " K"]) -> float:
        """The least size above all the flagged ones; inf if there is none."""
        return np.where(self.n > self.n[flagged].max(initial=0), self.n, np.inf).min()

    def _try(self, sizes: np.ndarray, repeats: int) -> None:
        """New trials replace older ones of the same size."""
        sizes = np.unique(np.round(sizes).astype(np.int64))[: self._trials_left]
        if not len(sizes):
            return
        self._trials_left -= len(sizes)
        self._key, key = jax.random.split(self._key)
        losses = self._experiment.suboptimality(self._experiment.run(key, sizes, repeats))
        new = np.array([sizes, np.full(len(sizes), repeats), (losses > self._loss).sum(1)])
        trials = np.hstack([new, [self.n, self.repeats, self.failed]])
        self.n, self.repeats, self.failed = trials[:, np.unique(trials[0], return_index=True)[1]]
