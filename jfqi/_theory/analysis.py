"""One run of FQI on a known model: what the theory promises, what happened, and where the two part."""

from typing import Any

import numpy as np

from jfqi import bounds
from jfqi._base import Array, InputError, record, static
from jfqi._base.checks import as_count
from jfqi._base.precision import in_float64
from jfqi._classes.diagnosis import check_realizability
from jfqi._fqi.fqi import fqi
from jfqi._fqi.result import Fit, places
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP
from jfqi._model.planning import evaluate, solve
from jfqi._search.function_class import FunctionClass as StructuredClass
from jfqi._theory import uniform
from jfqi._theory.assumptions import (
    UNDISCOUNTED,
    Assumptions,
    best_fits,
    check_inputs,
    loss_of,
    measure,
    reward_range_of,
)
from jfqi._theory.evidence import Evidence, examine
from jfqi._theory.ladder import Comparison, Path, coverage_rungs, init_term
from jfqi._theory.tables import backups_of, norms, on_allowed, values_of

MAX_ITERATIONS = 10**6
# A structured class with at most this many entries in all is stacked, for the maxima over its members.
_STACKABLE = 2**18


@record
class Errors:
    """What each iteration j = 1 … k did, `[k]`. Norms are under ρ, and h is the member nearest to T f_{j−1}.

    Attributes:
        total: η_j = ‖f_j − T f_{j−1}‖, which is at most `estimation + approximation`.
        approximation: ‖h − T f_{j−1}‖, which no amount of data removes.
        estimation: ‖f_j − h‖.
        excess: `total`² − `approximation`², the split that always adds up.
        distance: ‖f_j − Q*‖.
        sup: sup |f_j − T f_{j−1}|, for `bounds.propagate`.
    """

    total: Array
    approximation: Array
    estimation: Array
    excess: Array
    distance: Array
    sup: Array


@record
class Analysis:
    """A run of FQI beside its guarantee. A bound whose assumptions fail is infinite.

    Attributes:
        suboptimality: J* − J(π), for the greedy policy π of the last iterate.
        bound: The guarantee on it, which holds with probability 1 − δ: `ladder[9]`.
        discounted_bound: The same guarantee with the discounted concentrability; never larger.
        vacuous: Whether `bound` says no more than the range of the values does.
        refusals: Why the guarantee is infinite; empty if it is not.
        ladder: The proof's eleven rungs, from the true loss to the slow bound, `[11]`. Only the step from 8 to 9
            can go down. Rung 8 is NaN for a class that is too large to list.
        optimal_value: J*.
        value: J(π).
        fit: As from `fqi`.
        gamma: The model's discount.
        delta: δ.
        n: The number of independent rows, or of episodes.
        episodic: Whether n counts episodes.
        rho: The law of the data, `[S, A]`. For episodes it is E[visits] / horizon.
        assumptions: The ranges, the closure and the coverage.
        realizability: As from `check_realizability`, with ρ scaled to sum to 1.
        errors: The error of each iteration, and its split.
        radius: The bounds on every iteration's error, as from `bounds.radius`.
        worst_error: What they bound: the largest ‖φ(f′) − T f′‖ on this log, over F ∪ {f₀}.
        deviation: The largest |L_D − E L_D| on this log, over members and targets.
        deviation_bound: Hoeffding's bound on it.
        regret: The performance-difference identity: each state's share of `suboptimality`, `[S]`.
        value_gap: |V_f − V*| of the last iterate, `[S]`.
        value_gap_bound: Jiang's Lemma 1: |f − Q*| at the action that maximises max(f, Q*), `[S]`.
        norm_bound: Jiang's equation (1), a bound on the loss that lies between rungs 2 and 6.
        residual_bound: 2 √C ‖f − T f‖ / (1 − γ), a bound on the loss from the last iterate alone.
        sup_bound: Singh and Yee's 2 sup |f − Q*| / (1 − γ).
    """

    suboptimality: Array
    bound: Array
    discounted_bound: Array
    vacuous: Array
    ladder: Array
    optimal_value: Array
    value: Array
    fit: Fit
    gamma: Array
    delta: Array
    n: Array
    rho: Array
    assumptions: Assumptions
    realizability: Any
    errors: Errors
    radius: bounds.Rates
    worst_error: Array
    deviation: Array
    deviation_bound: Array
    regret: Array
    value_gap: Array
    value_gap_bound: Array
    norm_bound: Array
    residual_bound: Array
    sup_bound: Array
    episodic: bool = static()
    refusals: tuple[str, ...] = static()


@in_float64
def analyze(
    mdp: MDP,
    F: Any,
    data: Dataset | Counts,
    *,
    rho: Array = None,
    iterations: int,
    delta: float = 0.05,
    init: Array = None,
    reward_range: tuple[float, float] | None = None,
    behaviour: Array = None,
    horizon: int | None = None,
    independent: bool = False,
) -> Analysis:
    """Runs FQI on a log of a known model, checks each assumption, and evaluates each step of the proof.

    The guarantee needs F to be fixed before the data, and the log to be drawn from `mdp` under the stated law.
    If the log refutes that law, the guarantee is withheld and the exact quantities remain. Cannot be traced.

    Args:
        mdp: The true model, which also gives γ.
        F: The class: `[N, S, A]`, or a `GridClass`.
        data: Independent rows, or independent episodes if it has an `episode` column; or the `count` of rows.
        rho: The law that the rows were drawn from, `[S, A]`; by default uniform over the allowed pairs.
            For episodes, the expected visits divided by `horizon`.
        iterations: k.
        delta: The guarantee may fail with this probability.
        init: f₀, `[S, A]`; by default the zero function.
        reward_range: Bounds on the realised rewards, if they are noisier than the model's outcomes.
        behaviour: For episodes, the policy that played them, as for `occupancy`. It sets `rho`.
        horizon: For episodes, the limit on their length that was set beforehand.
        independent: Vouches that the rows were independent: for counts, which cannot tell, and for rows that
            were put in an order that looks like trajectories.
    """
    F, init = check_inputs(mdp, F, init, delta, data, rho, behaviour)
    iterations, gamma = as_count("iterations", iterations), float(mdp.gamma)
    if iterations > MAX_ITERATIONS:
        raise InputError(f"iterations is {iterations:,}, over the limit of {MAX_ITERATIONS:,} for an analysis.")
    rewards = reward_range_of(mdp, reward_range)
    evidence = examine(mdp, data, rho, behaviour, horizon, independent, rewards)
    rho, optimum = evidence.mass * evidence.rho, solve(mdp)

    fit, path = _run(mdp, F, evidence.counts, iterations, init)
    value, comparison = evaluate(mdp, fit.policy).value, Comparison(mdp, optimum, path, fit.policy)
    errors = _split(path, best_fits(mdp, F, path.tables, evidence.rho), comparison.q_star, rho)
    assumptions = measure(mdp, F, init, evidence.rho, rewards, errors.approximation[0] ** 2, evidence.mass)
    worst_error, deviation = _worst_cases(mdp, F, init, comparison.q_star, evidence)
    worst_error, coverage = np.maximum(worst_error, errors.total.max()), assumptions.coverage

    radius = assumptions.radius(evidence.n, delta)
    hoeffding = bounds.hoeffding_deviation(
        F, evidence.n, spread=assumptions.spread, delta=delta, holds_init=assumptions.holds_init
    )
    if evidence.doubt:
        radius, hoeffding = bounds.Rates(*np.full(3, np.inf)), np.float64(np.inf)
    left = init_term(assumptions, gamma, iterations)
    exact = np.array(comparison.exact_rungs(rho, errors.total, left))
    promised = [assumptions.loss_bound(eta, gamma, iterations) for eta in (worst_error, radius.best, radius.slow)]
    ladder = np.concatenate([exact, coverage_rungs(coverage, gamma, errors.total) + left, promised])
    suboptimality = loss_of(optimum, value)
    if np.isnan(comparison.visits).any():
        # At γ = 1 the identity needs a policy that ends.
        ladder[0], ladder[1:] = suboptimality, np.inf

    last = path.tables[path.order[-1]]
    residual = norms((last - path.backups[path.order[-1]])[None], rho)[0]
    discounted_bound = residual_bound = np.float64(np.inf)
    if gamma < 1 and coverage.upper < np.inf:
        residual_bound = 2 * np.sqrt(coverage.upper) * residual / (1 - gamma)
    if ladder[9] < np.inf:
        discounted_bound = min(
            2 * np.sqrt(coverage.discounted.upper) * radius.best / (1 - gamma) ** 2 + left, ladder[9]
        )
    return Analysis(
        suboptimality=suboptimality,
        bound=ladder[9],
        discounted_bound=discounted_bound,
        vacuous=ladder[9] >= np.ptp(assumptions.value_range),
        ladder=ladder,
        optimal_value=optimum.value,
        value=value,
        fit=fit,
        gamma=np.float64(gamma),
        delta=np.float64(delta),
        n=np.int64(evidence.n),
        rho=rho,
        assumptions=assumptions,
        realizability=check_realizability(F, mdp, evidence.rho),
        errors=errors,
        radius=radius,
        worst_error=worst_error,
        deviation=deviation,
        deviation_bound=hoeffding,
        regret=comparison.regret,
        value_gap=abs(values_of(mdp, last) - optimum.v),
        value_gap_bound=abs(comparison.gap[comparison.states, comparison.witness(last)]),
        norm_bound=np.float64(comparison.norm_bound() if gamma < 1 else np.inf),
        residual_bound=residual_bound,
        sup_bound=bounds.singh_yee_q(abs(comparison.gap).max(), gamma) if gamma < 1 else np.float64(np.inf),
        episodic=evidence.episodic,
        refusals=_refusals(gamma, assumptions, evidence),
    )


def _run(mdp: MDP, F: Any, counts: Counts, iterations: int, init: Array) -> tuple[Fit, Path]:
    if isinstance(F, StructuredClass):
        fit = fqi(F, counts, mdp.gamma, iterations, init, keep=True)
        tables = np.stack([iterate(ids=np.arange(mdp.num_states)) for iterate in fit.iterates or ()])
        order = places(iterations, fit.steps, fit.steps, fit.cycle_length)
    else:
        fit = fqi(F, counts, mdp.gamma, iterations, init)
        members, order = np.unique(fit.path, return_inverse=True)
        tables = F[members]
    tables = np.concatenate([init[None], on_allowed(mdp, tables)])
    return fit, Path(tables, backups_of(mdp, tables), np.append([0], order + 1))


def _split(path: Path, best: Array, q_star: Array, rho: Array) -> Errors:
    """`best` holds the member nearest to the backup of each of the path's tables."""
    (before, after), step = np.unique(np.stack([path.order[:-1], path.order[1:]]), axis=1, return_inverse=True)
    error = path.tables[after] - path.backups[before]
    total, approximation = norms(error, rho), norms(best - path.backups, rho)[before]
    estimation, distance = norms(path.tables[after] - best[before], rho), norms(path.tables - q_star[None], rho)[after]
    columns = (total, approximation, estimation, np.maximum(total**2 - approximation**2, 0), distance)
    return Errors(*(column[step.ravel()] for column in (*columns, abs(error).max((1, 2)))))


def _worst_cases(mdp: MDP, F: Any, init: Array, q_star: Array, evidence: Evidence) -> tuple[Array, Array]:
    if isinstance(F, StructuredClass):
        if F.log_size > np.log(_STACKABLE / init.size):
            return np.float64(np.nan), np.float64(np.nan)
        F = np.asarray(F.stack())
    worst_error = np.sqrt(evidence.mass) * uniform.worst_step_error(mdp, F, evidence)
    return worst_error, np.float64(uniform.largest_deviation(mdp, F, init, q_star, evidence))


def _refusals(gamma: float, assumptions: Assumptions, evidence: Evidence) -> tuple[str, ...]:
    reasons, uncovered = [UNDISCOUNTED if gamma == 1 else None, evidence.doubt], assumptions.coverage.uncovered
    if len(uncovered):
        (state, action), others = uncovered[0], len(uncovered) - 1
        more = f", nor to {others:,} more such pair{'s' * (others > 1)}" if others else ""
        reasons.append(f"rho gives no weight to action {action} in the reachable state {state}{more}")
    return tuple(filter(None, reasons))
