"""The same experiment on many independent logs: the law of the error, its rate, and how often a bound fails."""

import statistics
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jfqi import bounds
from jfqi._base import Array, InputError, checks, record
from jfqi._base.loops import power_of_two
from jfqi._base.precision import in_float64
from jfqi._base.progress import progress
from jfqi._fqi.fqi import MAX_ITERATIONS
from jfqi._model.mdp import MDP, as_rho
from jfqi._model.planning import evaluate, solve
from jfqi._replicate.draws import MAX_DRAWS, Multinomial, generator, possible_rows
from jfqi._replicate.runs import Study, run_logs
from jfqi._search.function_class import FunctionClass as StructuredClass
from jfqi._theory.assumptions import Assumptions, check_inputs, loss_of, measure, reward_range_of, rounding_of
from jfqi._theory.tables import backups_of, norms, on_allowed

MAX_LOGS = 2**26
MAX_CLASS_ENTRIES = 2**27


@record
class Replication:
    """FQI on R independent logs for each of K sizes. Norms are under ρ.

    Attributes:
        n: The sizes, `[K]`.
        index: The last iterate of each run, `[K, R]`.
        error: Its distance to Q*, `[K, R]`.
        step_error: The largest ‖f_j − T f_{j−1}‖ of each run, `[K, R]`.
        suboptimality: J* − J(π) of each run's greedy policy, `[K, R]`.
        rms: The root mean square of `error`, `[K]`.
        slope: Of log `rms` against log n, by least squares over the sizes with any error; NaN without two.
        slope_interval: An approximate 1 − δ interval for it, which covers the noise of finite R, `[2]`.
        radius: The bounds on `step_error`, each `[K]`.
        bound: The guarantee on `suboptimality`, `[K]`; infinite at γ = 1 or without coverage.
        radius_failures: The share of runs whose `step_error` is above each radius, each `[K]`.
        bound_failures: The share of runs whose `suboptimality` is above `bound`, `[K]`.
        assumptions: As in `analyze`.
    """

    n: Array
    index: Array
    error: Array
    step_error: Array
    suboptimality: Array
    rms: Array
    slope: Array
    slope_interval: Array
    radius: bounds.Rates
    bound: Array
    radius_failures: bounds.Rates
    bound_failures: Array
    assumptions: Assumptions


@in_float64
def replicate(
    key: Array,
    mdp: MDP,
    F: Any,
    n: Array,
    *,
    iterations: int,
    repeats: int = 1000,
    rho: Array = None,
    delta: float = 0.05,
    init: Array = None,
    mesh: Mesh | None = None,
) -> Replication:
    """Runs exact FQI on many independent logs. They are drawn as counts, so their size costs nothing.

    Args:
        key: A JAX random key.
        mdp: The model.
        F: The class: `[N, S, A]`, or a `GridClass` that is small enough to stack.
        n: The rows in a log: one size, or several.
        iterations: k.
        repeats: The number of logs of each size.
        rho: The law of the pairs, `[S, A]`; by default uniform over the allowed ones.
        delta: For the bounds, and for the slope's interval.
        init: f₀, `[S, A]`; by default the zero function.
        mesh: Spreads the logs over this process's devices. The results do not depend on it.

    >>> mdp = MDP.from_outcomes([0, 0], [0, 0], [0, 0], [0.5, 0.5], [0, 1], done=[1, 1], gamma=0.5)
    >>> F = np.linspace(0, 1, 1001).reshape(-1, 1, 1)
    >>> round(float(replicate(jax.random.key(0), mdp, F, [10, 100, 1000], iterations=1).slope), 1)
    -0.5
    """
    F, init = check_inputs(mdp, F.stack() if isinstance(F, StructuredClass) else F, init, delta, key, n, rho)
    iterations, repeats = checks.as_count("iterations", iterations), checks.as_count("repeats", repeats)
    n = _as_sizes(n)
    checks.require_key(key)
    for name, size, limit in (
        ("iterations", iterations, MAX_ITERATIONS),
        ("The number of logs", len(n) * repeats, MAX_LOGS),
        ("The number of entries in F", F.size, MAX_CLASS_ENTRIES),
    ):
        if size > limit:
            raise InputError(f"{name} is {size:,}, over the limit of {limit:,} for a replication.")
    if mesh is not None and not (isinstance(mesh, Mesh) and not mesh.is_multi_process):
        raise InputError(f"mesh must be a jax.sharding.Mesh of this process's devices; got {mesh!r}.")
    rho, optimum, members = as_rho(mdp, rho)[0], solve(mdp), on_allowed(mdp, F)
    checks.require_finite("F", members)
    q_star, first_target = on_allowed(mdp, optimum.q), backups_of(mdp, init[None])
    assumptions = measure(mdp, F, init, rho, reward_range_of(mdp, None), norms(members - first_target, rho).min() ** 2)

    # Members that agree wherever rows can fall always tie, and the first of them wins.
    firsts = {table[rho > 0].tobytes(): place for place, table in reversed(list(enumerate(members)))}
    contenders, (rows, mass) = np.sort(list(firsts.values())), possible_rows(mdp, rho)
    study = Study.of(mdp, rho, rows, members[contenders] if len(firsts) < len(F) else members, init, q_star)
    index, step_error = _run_all(key, study, mass, n, repeats, iterations, mesh)
    index, step_error = contenders[index], np.sqrt(step_error)

    error = norms(members - q_star[None], rho)[index]
    suboptimality = loss_of(optimum, _greedy_values(mdp, members, index))
    radius = assumptions.radius(n, delta)
    bound = assumptions.loss_bound(radius.best, mdp.gamma, iterations)
    # A bound of 0, where nothing is random, is not broken by rounding.
    rounding = rounding_of(optimum)
    return Replication(
        n=n,
        index=index,
        error=error,
        step_error=step_error,
        suboptimality=suboptimality,
        rms=np.sqrt(np.mean(error**2, 1)),
        **_rate(n, np.where(error > rounding, error, 0), delta),
        radius=radius,
        bound=bound,
        radius_failures=jax.tree.map(lambda limit: (step_error > limit[:, None] + rounding).mean(1), radius),
        bound_failures=(suboptimality > bound[:, None] + rounding).mean(1),
        assumptions=assumptions,
    )


def _as_sizes(n: Array) -> Array:
    sizes = np.atleast_1d(checks.as_numbers("n", n))
    if sizes.ndim > 1 or sizes.size == 0:
        raise InputError(f"n has shape {sizes.shape}, but must be one size or a list of them.")
    checks.require(
        (sizes >= 1) & (sizes <= MAX_DRAWS) & (sizes == np.floor(sizes)),
        lambda k: f"n holds {sizes[k]}; each size must be a whole number from 1 to 2^53.",
    )
    return sizes.astype(np.int64)


def _draw_blocks(key: Array, mass: Array, n: Array, repeats: int, block: int) -> Iterator[Array]:
    """The logs of each size in turn, `[block, K]` at a time. A size's last block is filled up with spare logs."""
    for place, size in enumerate(n.tolist()):
        rng, law = generator(key, place), Multinomial(size, mass, repeats)
        for _ in range(-(-repeats // block)):
            yield law.draw(rng, block)


def _block_size(study: Study, repeats: int) -> int:
    """Logs on one device at a time: few enough for their scores to stay in a CPU's cache."""
    widest = max(*study.members.shape, study.cell.size // 2)
    return min(power_of_two(2**17 / widest, 16, 1024), power_of_two(2 * repeats - 1))


def _run_all(
    key: Array, study: Study, mass: Array, n: Array, repeats: int, iterations: int, mesh: Mesh | None
) -> list[Array]:
    """Each device gets whole blocks, of the same logs whatever the mesh, so even the rounding is the same."""
    block, devices = _block_size(study, repeats), 1 if mesh is None else mesh.size
    capacity = -(-min(iterations, len(study.members) + 1) // 8) * 8
    per_size, blocks = -(-repeats // block), _draw_blocks(key, mass, n, repeats, block)
    shared = None if mesh is None else NamedSharding(mesh, PartitionSpec())
    split = None if mesh is None else NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    resident, results = jax.device_put(study, shared), []
    with progress(len(n) * per_size * block, "replicating", "log") as bar:
        for start in range(0, len(n) * per_size, devices):
            drawn = [next(blocks) for _ in range(min(devices, len(n) * per_size - start))]
            counts = jax.device_put(study.lay_out(np.concatenate(drawn + drawn[-1:] * (devices - len(drawn)))), split)
            results.append(run_logs(resident, counts, np.int32(iterations), capacity, mesh))
            # The devices work on these logs while the host draws the next.
            jax.block_until_ready(results[-2:-1])
            bar.update(len(drawn) * block)
    columns = (np.concatenate(column)[: len(n) * per_size * block] for column in zip(*results, strict=True))
    return [column.reshape(len(n), -1)[:, :repeats] for column in columns]


def _greedy_values(mdp: MDP, members: Array, index: Array) -> Array:
    """J of the greedy policy of `members[index]`; each distinct policy is evaluated once."""
    chosen, values = np.flatnonzero(np.bincount(index.ravel())), np.zeros(len(members))
    greedy = np.where(mdp.allowed, members[chosen], -np.inf).argmax(2)
    policies, slot = np.unique(greedy, axis=0, return_inverse=True)
    with progress(len(policies), "evaluating", "policy") as bar:
        for place, policy in enumerate(policies):
            values[chosen[slot.ravel() == place]] = evaluate(mdp, policy).value
            bar.update()
    return values[index]


def _rate(n: Array, error: Array, delta: float) -> dict[str, Array]:
    """The interval is the delta method's: log rms has the variance Var(e²) / (4 R E[e²]²)."""
    erring = error.any(1)
    if len(np.unique(n[erring])) < 2:
        return {"slope": np.float64(np.nan), "slope_interval": np.full(2, np.nan)}
    x, squares, repeats = np.log(n[erring]), error[erring] ** 2, error.shape[1]
    weights, mean = (x - x.mean()) / np.sum((x - x.mean()) ** 2), squares.mean(1)
    slope = weights @ np.log(mean) / 2
    variance = weights**2 @ (squares / mean[:, None]).var(1) / (4 * (repeats - 1)) if repeats > 1 else np.inf
    margin = -statistics.NormalDist().inv_cdf(delta / 2) * np.sqrt(variance)
    return {"slope": slope, "slope_interval": np.array([slope - margin, slope + margin])}
