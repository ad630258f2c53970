"""The same experiment on many independent logs: the law of the error, its rate, and how often a bound fails."""

import statistics

import jax
import numpy as np
from jax.sharding import Mesh

from jfqi import bounds
from jfqi._base import EPS, Array, ArrayLike, Float, Int, checks, record
from jfqi._base.precision import in_float64
from jfqi._base.records import describe
from jfqi._exact import ClassLike
from jfqi._fqi.functions import QLike
from jfqi._model.bellman import on_allowed
from jfqi._model.graphs import transition_matrix
from jfqi._model.mdp import MDP
from jfqi._model.policy import PolicyLike
from jfqi._replicate.counted import Algorithm
from jfqi._replicate.experiment import Experiment
from jfqi._sharp.arguments import as_sizes, require_finite_problem
from jfqi._theory.assumptions import Assumptions, measure, norms


@record
class Replication:
    """FQI on R independent logs for each of K sizes. Norms are under ρ.

    With a `policy` π, `suboptimality` is the error of its estimated value, and Q^π stands for Q*.

    Attributes:
        n: The sizes.
        index: The place in F of each run's last iterate; None if F has too many members to number.
        error: That iterate's distance to Q*.
        step_error: The largest ‖f_j − T f_{j−1}‖ of each run; NaN for an `algorithm`.
        suboptimality: J* − J(π) of each run's greedy policy.
        rms: The root mean square of `error`.
        slope: Of log `rms` against log n, by least squares over the sizes with any error; NaN without two.
        slope_interval: An approximate 1 − δ interval for it, which covers the noise of finite R.
        radius: The bounds on `step_error`.
        bound: The guarantee on `suboptimality`; infinite where its assumptions fail, and for an `algorithm`.
        radius_failures: The share of runs whose `step_error` is above each radius.
        bound_failures: The share of runs whose `suboptimality` is above `bound`.
        assumptions: As in `analyze`.
    """

    n: Int[np.ndarray, " K"]
    index: Int[np.ndarray, "K R"] | None
    error: Float[np.ndarray, "K R"]
    step_error: Float[np.ndarray, "K R"]
    suboptimality: Float[np.ndarray, "K R"]
    rms: Float[np.ndarray, " K"]
    slope: float
    slope_interval: Float[np.ndarray, " 2"]
    radius: bounds.Rates
    bound: Float[np.ndarray, " K"]
    radius_failures: bounds.Rates
    bound_failures: Float[np.ndarray, " K"]
    assumptions: Assumptions

    def __repr__(self) -> str:
        return describe(self, ("n", "rms", "slope", "slope_interval", "bound", "bound_failures"))


@in_float64
def replicate(
    key: Array,
    mdp: MDP,
    F: ClassLike,
    n: ArrayLike,
    *,
    iterations: int | None = None,
    repeats: int = 1000,
    rho: ArrayLike | None = None,
    delta: float = 0.05,
    init: QLike | None = None,
    policy: PolicyLike | None = None,
    algorithm: Algorithm | None = None,
    mesh: Mesh | None = None,
) -> Replication:
    """Runs exact FQI on many independent logs. They are drawn as counts, so their size costs nothing.

    The counts are exact multinomial draws, by table look-up for small n and by binomials for large n. Blocks of logs
    run under `vmap`. Long work shows a progress bar on a terminal. Cannot be traced.

    Args:
        key: A JAX random key.
        mdp: The model.
        F: The class: `[N, S, A]`, or a `FunctionClass`, such as a grid of any size.
        n: The rows in a log: one size, or several.
        iterations: k. An `algorithm` needs none.
        repeats: The number of logs of each size.
        rho: The law of the pairs, `[S, A]`; by default uniform over the allowed ones.
        delta: For the bounds, and for the slope's interval.
        init: f₀, as for `fqi`.
        policy: Makes this fitted Q evaluation of a policy π. The loss of an iterate f is then |d₀ · V_f − J(π)|.
        algorithm: Takes the place of FQI: a jittable `(F, counts, gamma) -> index` of a member. It gets the stack
            `[N, S, A]` and the log's `Counts`, with x64 on. With the same key, all algorithms get the same logs.
        mesh: Spreads the logs over this process's devices. The results do not depend on it.

    >>> mdp = MDP.from_outcomes([0, 0], [0, 0], [0, 0], [0.5, 0.5], [0, 1], done=[1, 1], gamma=0.5)
    >>> F = np.linspace(0, 1, 1001).reshape(-1, 1, 1)
    >>> round(float(replicate(jax.random.key(0), mdp, F, [10, 100, 1000], iterations=1).slope), 1)
    -0.5
    """
    checks.require_concrete("A replication draws its logs on the host", key, n)
    checks.require_key(key)
    require_finite_problem("replicate(key, mdp, F, n)", mdp, F)
    sizes = as_sizes(n)
    delta = checks.as_delta(delta)
    repeats = checks.as_count("repeats", repeats)
    experiment = Experiment(mdp, F, iterations, rho, init, policy, algorithm, mesh)
    law = experiment.law
    truth = experiment.truth
    runs = experiment.run(key, sizes, repeats)
    known = measure(mdp, experiment.F, experiment.first, law, shares=experiment.shares)
    aim = on_allowed(truth.q, mdp.allowed)
    step_error = np.sqrt(runs.worst_step)

    # Where nothing is random, rounding is no error, and breaks no bound of 0.
    rounding = 4 * EPS * np.abs(aim) + (transition_matrix(mdp) @ truth.rounding).reshape(mdp.shape)
    error = norms((runs.tables - aim) * (abs(runs.tables - aim) > rounding), law)[runs.which]
    step_beyond_rounding = step_error - norms(rounding[None], law)
    suboptimality = experiment.suboptimality(runs)
    radius = known.radius(sizes, delta)
    if algorithm is not None:
        radius = bounds.Rates(*np.full((3, len(sizes)), np.inf))
    bound = known.loss_bound(radius.best, mdp.gamma, experiment.iterations)
    slope, margin = _rate(sizes, error, delta)
    return Replication(
        n=sizes,
        index=runs.place,
        error=error,
        step_error=step_error,
        suboptimality=suboptimality,
        rms=np.sqrt(np.mean(error**2, 1)),
        slope=slope,
        slope_interval=np.array([slope - margin, slope + margin]),
        radius=radius,
        bound=bound,
        radius_failures=jax.tree.map(lambda limit: (step_beyond_rounding > limit[:, None]).mean(1), radius),
        bound_failures=(suboptimality > bound[:, None]).mean(1),
        assumptions=known,
    )


def _rate(n: Int[np.ndarray, " K"], error: Float[np.ndarray, "K R"], delta: float) -> tuple[float, float]:
    """The slope, and its margin by the delta method: log rms has the variance Var(e²) / (4 R E[e²]²)."""
    erring = error.any(1)
    if len(np.unique(n[erring])) < 2:
        return np.nan, np.nan
    x = np.log(n[erring]) - np.log(n[erring]).mean()
    weights = x / np.sum(x**2)
    squares = error[erring] ** 2
    mean = squares.mean(1)
    repeats = error.shape[1]
    variance = weights**2 @ (squares / mean[:, None]).var(1) / (4 * (repeats - 1)) if repeats > 1 else np.inf
    return weights @ np.log(mean) / 2, -statistics.NormalDist().inv_cdf(delta / 2) * np.sqrt(variance)
