"""The same experiment on many independent logs: the law of the error, its rate, and how often a bound fails."""

import itertools
import math
import statistics
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jfqi import bounds
from jfqi._base import EPS, Array, ArrayLike, Float, InputError, Int, checks, record
from jfqi._base.loops import distinct_rows, pad_rows, power_of_two
from jfqi._base.precision import in_float64
from jfqi._base.progress import progress
from jfqi._base.records import describe
from jfqi._classes.attractors import greedy_returns
from jfqi._exact import ClassLike
from jfqi._fqi.functions import QLike, first_table
from jfqi._model.bellman import on_allowed
from jfqi._model.graphs import transition_matrix
from jfqi._model.mdp import MDP, as_rho, require_mdp
from jfqi._planning.planning import loss_of, solve
from jfqi._replicate.draws import Multinomial, possible_rows
from jfqi._replicate.runs import Iterate, Study, run_logs
from jfqi._search.function_class import Stack
from jfqi._search.storage import as_class
from jfqi._sharp.guarantee import as_iterations, as_sizes
from jfqi._theory.assumptions import Assumptions, measure, norms, reward_range_of

MAX_LOGS = 2**26
MAX_CLASS_ENTRIES = 2**27


@record
class Replication:
    """FQI on R independent logs for each of K sizes. Norms are under ρ.

    Attributes:
        n: The sizes.
        index: The last iterate of each run.
        error: Its distance to Q*.
        step_error: The largest ‖f_j − T f_{j−1}‖ of each run.
        suboptimality: J* − J(π) of each run's greedy policy.
        rms: The root mean square of `error`.
        slope: Of log `rms` against log n, by least squares over the sizes with any error; NaN without two.
        slope_interval: An approximate 1 − δ interval for it, which covers the noise of finite R.
        radius: The bounds on `step_error`.
        bound: The guarantee on `suboptimality`; infinite at γ = 1 or without coverage.
        radius_failures: The share of runs whose `step_error` is above each radius.
        bound_failures: The share of runs whose `suboptimality` is above `bound`.
        assumptions: As in `analyze`.
    """

    n: Int[np.ndarray, " K"]
    index: Int[np.ndarray, "K R"]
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
    iterations: int,
    repeats: int = 1000,
    rho: ArrayLike | None = None,
    delta: float = 0.05,
    init: QLike | None = None,
    mesh: Mesh | None = None,
) -> Replication:
    """Runs exact FQI on many independent logs. They are drawn as counts, so their size costs nothing.

    Args:
        key: A JAX random key.
        mdp: The model.
        F: The class: `[N, S, A]`, or a `FunctionClass` that is small enough to stack.
        n: The rows in a log: one size, or several.
        iterations: k.
        repeats: The number of logs of each size.
        rho: The law of the pairs, `[S, A]`; by default uniform over the allowed ones.
        delta: For the bounds, and for the slope's interval.
        init: f₀, as for `fqi`.
        mesh: Spreads the logs over this process's devices. The results do not depend on it.

    >>> mdp = MDP.from_outcomes([0, 0], [0, 0], [0, 0], [0.5, 0.5], [0, 1], done=[1, 1], gamma=0.5)
    >>> F = np.linspace(0, 1, 1001).reshape(-1, 1, 1)
    >>> round(float(replicate(jax.random.key(0), mdp, F, [10, 100, 1000], iterations=1).slope), 1)
    -0.5
    """
    require_mdp(mdp)
    checks.require_concrete("A replication draws its logs on the host", key, mdp, F, n, rho, init)
    checks.require_key(key)
    sizes = as_sizes(n)
    delta = checks.as_delta(delta)
    iterations = as_iterations(iterations)
    repeats = checks.as_count("repeats", repeats)
    checks.require_at_most("The number of logs", len(sizes) * repeats, MAX_LOGS)
    if mesh is not None and not (isinstance(mesh, Mesh) and not mesh.is_multi_process):
        raise InputError(f"mesh must be a jax.sharding.Mesh of this process's devices; got {mesh!r}.")
    law = as_rho(mdp, rho)[0]
    stack = as_class(F, mdp.shape, labels=mdp.labels).listed()
    checks.require_at_most("The number of entries in F", len(stack) * law.size, MAX_CLASS_ENTRIES)
    first = first_table(init, mdp.allowed, mdp.labels)
    known = measure(mdp, stack, first, law, reward_range_of(mdp))
    optimum = solve(mdp)
    q_star = on_allowed(optimum.q, mdp.allowed)

    # Members that agree wherever rows can fall always tie, and the first of them wins.
    members = on_allowed(np.asarray(stack.stack()), mdp.allowed)
    contenders = distinct_rows(members[:, law > 0])[0]
    rows, mass = possible_rows(mdp, law)
    study = Study.of(mdp, law, rows, np.concatenate([members[contenders], first[None]]), q_star)
    last = _run_all(key, study, mass, sizes, repeats, iterations, mesh)
    index = contenders[np.asarray(last.member)]
    step_error = np.sqrt(last.worst_step)

    # Where nothing is random, rounding is no error, and breaks no bound of 0.
    rounding = 4 * EPS * np.abs(q_star) + (transition_matrix(mdp) @ optimum.rounding).reshape(mdp.shape)
    error = norms((members - q_star) * (abs(members - q_star) > rounding), law)[index]
    step_beyond_rounding = step_error - norms(rounding[None], law)
    chosen = np.flatnonzero(np.bincount(index.ravel()))
    losses = greedy_returns(mdp, Stack(members), chosen, lambda evaluation: loss_of(mdp, optimum, evaluation.v))
    suboptimality = losses[np.searchsorted(chosen, index)]
    radius = known.radius(sizes, delta)
    bound = known.loss_bound(radius.best, mdp.gamma, iterations)
    slope, margin = _rate(sizes, error, delta)
    return Replication(
        n=sizes,
        index=index,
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


def _run_all(
    key: Array, study: Study, mass: np.ndarray, sizes: np.ndarray, repeats: int, iterations: int, mesh: Mesh | None
) -> Iterate:
    """Each device gets whole blocks, of the same logs whatever the mesh, so even the rounding is the same."""
    # A block's scores stay in a CPU's cache. The last block of a size is filled up with spare logs.
    widest = max(*study.members.shape, study.cell.size // 2)
    block = min(power_of_two(2**17 / widest, 16, 1024), power_of_two(2 * repeats - 1))
    per_size = math.ceil(repeats / block)
    logs = len(sizes) * per_size * block
    capacity = math.ceil(min(iterations, len(study.members) + 1) / 8) * 8

    def draw_blocks() -> Iterator[np.ndarray]:
        for place, size in enumerate(sizes.tolist()):
            rng = np.random.default_rng([*np.asarray(jax.random.key_data(key)).tolist(), place])
            law = Multinomial(size, mass, repeats)
            yield from (law.draw(rng, block) for _ in range(per_size))

    devices = 1
    shared = split = None
    if mesh is not None:
        devices = mesh.size
        shared = NamedSharding(mesh, PartitionSpec())
        split = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    resident = jax.device_put(study, shared)
    blocks = draw_blocks()
    results = []
    with progress(logs, "replicating", "log") as bar:
        while drawn := list(itertools.islice(blocks, devices)):
            counts = pad_rows(np.concatenate(drawn), devices * block).take(study.cell, 1, mode="clip") * study.filled
            results.append(run_logs(resident, jax.device_put(counts, split), np.int32(iterations), capacity, mesh))
            # The devices work on these logs while the host draws the next.
            jax.block_until_ready(results[-2:-1])
            bar.update(len(drawn) * block)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:logs].reshape(len(sizes), -1)[:, :repeats], *results)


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
