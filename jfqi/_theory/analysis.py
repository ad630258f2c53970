"""One run of FQI on a known model: what the theory promises, what happened, and where the two part."""

import dataclasses

import numpy as np

from jfqi import bounds
from jfqi._base import ArrayLike, Float, InputError, Scalar, checks, record, static
from jfqi._base.loops import pad_rows, power_of_two
from jfqi._base.precision import in_float64
from jfqi._base.records import describe
from jfqi._base.types import QTable, Values
from jfqi._classes.diagnosis import Realizability, check_realizability
from jfqi._exact import ClassLike, population_update
from jfqi._fqi.fqi import fqi
from jfqi._fqi.functions import QLike, first_table
from jfqi._fqi.result import Fit, places
from jfqi._model.bellman import on_allowed, state_values
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.graphs import reachable_states
from jfqi._model.mdp import MDP, require_mdp
from jfqi._model.policy import PolicyLike
from jfqi._planning.planning import Solution, evaluate, loss_of, solve
from jfqi._search.function_class import FunctionClass
from jfqi._search.storage import as_class
from jfqi._theory import uniform
from jfqi._theory.assumptions import Assumptions, backups_of, measure, norms, reward_range_of
from jfqi._theory.evidence import Evidence, examine
from jfqi._theory.ladder import Comparison, Path, coverage_rungs

MAX_ITERATIONS = 10**6
# Any class with at most this many entries in all is listed, for the maxima over its members.
_LISTABLE = 2**18


@record
class Errors:
    """What each iteration j = 1 … k did. Norms are under ρ, and h is the member nearest to T f_{j−1}.

    Attributes:
        total: η_j = ‖f_j − T f_{j−1}‖, which is at most `estimation + approximation`.
        approximation: ‖h − T f_{j−1}‖, which no amount of data removes.
        estimation: ‖f_j − h‖.
        excess: `total`² − `approximation`², the split that always adds up.
        distance: ‖f_j − Q*‖.
        sup: sup |f_j − T f_{j−1}|, for `bounds.propagate`.
    """

    total: Float[np.ndarray, " k"]
    approximation: Float[np.ndarray, " k"]
    estimation: Float[np.ndarray, " k"]
    excess: Float[np.ndarray, " k"]
    distance: Float[np.ndarray, " k"]
    sup: Float[np.ndarray, " k"]


@record
class Analysis:
    """A run of FQI beside its guarantee. A bound whose assumptions fail is infinite.

    Attributes:
        suboptimality: J* − J(π), for the greedy policy π of the last iterate.
        bound: The guarantee on it, which holds with probability 1 − δ: `ladder[9]`.
        discounted_bound: The same guarantee with the discounted concentrability; never larger.
        worst_loss: J* minus the least J of any policy. At γ = 1 it may be infinite.
        refusals: Why the guarantee is infinite; empty if it is not.
        ladder: The proof's eleven rungs, from the true loss to the slow bound. Only the step from 8 to 9
            can go down. Rung 8 is NaN for a class that is too large to list.
        optimal_value: J*.
        value: J(π).
        fit: As from `fqi`.
        gamma: The model's discount.
        delta: δ.
        n: The number of independent rows, or of episodes.
        episodic: Whether n counts episodes.
        rho: The law of the data. For episodes it is E[visits] / horizon.
        assumptions: The ranges, the closure and the coverage.
        realizability: As from `check_realizability`, with ρ scaled to sum to 1.
        errors: The error of each iteration, and its split.
        radius: The bounds on every iteration's error, as from `bounds.radius`.
        worst_error: What they bound: the largest ‖φ(f′) − T f′‖ on this log, over F ∪ {f₀}.
        deviation: The largest |L_D − E L_D| on this log, over members and targets.
        deviation_bound: Hoeffding's bound on it.
        regret: The performance-difference identity: each state's share of `suboptimality`.
        value_gap: |V_f − V*| of the last iterate.
        value_gap_bound: Jiang's Lemma 1: |f − Q*| at the action that maximises max(f, Q*).
        norm_bound: Jiang's equation (1), a bound on the loss that lies between rungs 2 and 6.
        residual_bound: 2 √C ‖f − T f‖ / (1 − γ), a bound on the loss from the last iterate alone.
        sup_bound: Singh and Yee's 2 sup |f − Q*| / (1 − γ).
    """

    suboptimality: Scalar
    bound: float
    discounted_bound: float
    worst_loss: Scalar
    ladder: Float[np.ndarray, " 11"]
    optimal_value: Scalar
    value: Scalar
    fit: Fit
    gamma: float
    delta: float
    n: int
    rho: QTable
    assumptions: Assumptions
    realizability: Realizability
    errors: Errors
    radius: bounds.Rates
    worst_error: float
    deviation: float
    deviation_bound: Scalar
    regret: Values
    value_gap: Values
    value_gap_bound: Values
    norm_bound: float
    residual_bound: float
    sup_bound: Scalar
    episodic: bool = static()
    refusals: tuple[str, ...] = static()

    def __repr__(self) -> str:
        return describe(self, ("suboptimality", "bound", "vacuous", "value", "optimal_value", "n", "delta", "refusals"))

    @property
    def vacuous(self) -> bool:
        """Whether `bound` reaches `worst_loss`, and so says nothing."""
        return bool(self.bound >= self.worst_loss)


@in_float64
def analyze(
    mdp: MDP,
    F: ClassLike,
    data: Dataset | Counts,
    *,
    rho: ArrayLike | None = None,
    iterations: int,
    delta: float = 0.05,
    init: QLike | None = None,
    reward_range: tuple[float, float] | None = None,
    behaviour: PolicyLike | None = None,
    horizon: int | None = None,
    independent: bool = False,
) -> Analysis:
    """Runs FQI on a log of a known model, checks each assumption, and evaluates each step of the proof.

    The guarantee needs F to be fixed before the data, and the log to be drawn from `mdp` under the stated law.
    If the log refutes that law, the guarantee is withheld and the exact quantities remain. Cannot be traced.

    Args:
        mdp: The true model, which also gives γ.
        F: The class: `[N, S, A]`, or a `FunctionClass`.
        data: Independent rows, or independent episodes if it has an `episode` column; or the `count` of rows.
            It is matched to the model by label.
        rho: The law that the rows were drawn from, `[S, A]`; by default uniform over the allowed pairs.
            For episodes, the expected visits divided by `horizon`.
        iterations: k.
        delta: The guarantee may fail with this probability.
        init: f₀, as for `fqi`. Like F, it must be fixed before the data.
        reward_range: Bounds on the realised rewards, if they are noisier than the model's outcomes.
        behaviour: For episodes, the policy that played them, as for `occupancy`. It sets `rho`.
        horizon: For episodes, the limit on their length that was set beforehand.
        independent: Vouches that the rows were independent: for counts, which cannot tell, and for rows that
            were put in an order that looks like trajectories.
    """
    require_mdp(mdp)
    checks.require_concrete("The analysis branches on its values", mdp, F, data, rho, init, behaviour)
    F = as_class(F, mdp.shape, labels=mdp.labels)
    delta = checks.as_delta(delta)
    iterations = checks.as_count("iterations", iterations)
    checks.require_at_most("iterations", iterations, MAX_ITERATIONS)
    gamma = float(mdp.gamma)
    first = first_table(init, mdp.allowed, mdp.labels)
    evidence = examine(mdp, data, rho, behaviour, horizon, independent, reward_range)
    law = evidence.law
    known = measure(mdp, F, first, law, reward_range_of(mdp, reward_range))
    coverage = known.coverage
    optimum = solve(mdp)

    fit = fqi(F, evidence.counts, gamma, iterations, first, keep=True)
    tables = on_allowed(np.array([first, *(iterate.table for iterate in fit.iterates or ())]), mdp.allowed)
    order = np.append(np.int32(0), 1 + places(iterations, fit.steps, fit.steps, fit.cycle_length))
    path = Path(tables, backups_of(mdp, tables), order)
    evaluation = evaluate(mdp, fit.policy)
    suboptimality = loss_of(mdp, optimum, evaluation.v)
    comparison = Comparison(mdp, optimum, path, fit.policy)
    errors = _split(mdp, F, path, comparison.q_star, law)
    worst_error = deviation = np.nan
    if F.is_listed or F.log_size <= np.log(_LISTABLE / law.size):
        worst_error = max(uniform.worst_step_error(mdp, F.listed(), evidence), errors.total.max())
        deviation = uniform.largest_deviation(mdp, F.listed(), first, comparison.q_star, evidence)

    radius = known.radius(evidence.n, delta)
    hoeffding = bounds.hoeffding_deviation(F, evidence.n, spread=known.spread, delta=delta, holds_init=known.holds_init)
    if evidence.doubt:
        radius = bounds.Rates(*np.full(3, np.inf))
        hoeffding = radius.best
    init_term = np.inf if gamma == 1 else 2 * gamma**iterations * known.init_error / (1 - gamma)
    exact = comparison.exact_rungs(law, errors.total, init_term)
    promised = known.loss_bound(np.array([worst_error, radius.best, radius.slow]), gamma, iterations)
    ladder = np.concatenate([exact, coverage_rungs(coverage, gamma, errors.total) + init_term, promised])
    if np.isnan(comparison.visits).any():
        # At γ = 1 the identity needs a policy that ends.
        ladder = np.append(suboptimality, np.full(10, np.inf))

    last = tables[order[-1]]
    residual = norms((last - path.backups[order[-1]])[None], law)[0]
    discounted_bound = residual_bound = np.inf
    if gamma < 1 and coverage.upper < np.inf:
        residual_bound = 2 * np.sqrt(coverage.upper) * residual / (1 - gamma)
    if ladder[9] < np.inf:
        discounted_bound = 2 * np.sqrt(coverage.discounted.upper) * radius.best / (1 - gamma) ** 2 + init_term
    return Analysis(
        suboptimality=suboptimality,
        bound=ladder[9],
        discounted_bound=min(discounted_bound, ladder[9]),
        worst_loss=_worst_loss(mdp, optimum),
        ladder=ladder,
        optimal_value=optimum.value,
        value=evaluation.value,
        fit=fit,
        gamma=gamma,
        delta=delta,
        n=evidence.n,
        rho=mdp.labels.tag(law),
        assumptions=known,
        realizability=check_realizability(F, mdp, law / law.sum()),
        errors=errors,
        radius=radius,
        worst_error=worst_error,
        deviation=deviation,
        deviation_bound=hoeffding,
        regret=comparison.regret,
        value_gap=np.abs(state_values(last, mdp.allowed) - optimum.v),
        value_gap_bound=abs(comparison.gap[comparison.states, comparison.witness(last)]),
        norm_bound=comparison.norm_bound() if gamma < 1 else np.inf,
        residual_bound=residual_bound,
        sup_bound=bounds.singh_yee_q(abs(comparison.gap).max(), gamma) if gamma < 1 else np.inf,
        episodic=evidence.episodic,
        refusals=_refusals(mdp, coverage.uncovered, evidence),
    )


def _split(mdp: MDP, F: FunctionClass, path: Path, q_star: QTable, law: QTable) -> Errors:
    count = len(path.tables)
    # Padded, runs of different lengths share a compilation.
    targets = pad_rows(path.tables, power_of_two(2 * count - 1, least=8))
    update = population_update(F, targets, mdp, law / law.sum())
    if update.q is None:
        best = uniform.members_at(mdp, F.listed(), np.asarray(update.index)[:count])
    else:
        best = on_allowed(update.q[:count], mdp.allowed)
    (before, after), step = np.unique([path.order[:-1], path.order[1:]], axis=1, return_inverse=True)
    error = path.tables[after] - path.backups[before]
    total = norms(error, law)
    approximation = norms(best - path.backups, law)[before]
    estimation = norms(path.tables[after] - best[before], law)
    excess = np.maximum(total**2 - approximation**2, 0)
    distance = norms(path.tables - q_star, law)[after]
    sup = np.abs(error).max((1, 2))
    return Errors(*np.stack([total, approximation, estimation, excess, distance, sup])[:, step.ravel()])


def _worst_loss(mdp: MDP, optimum: Solution) -> Scalar:
    """The worst policy is the best one for the negated rewards. A state that is never reached has no say."""
    sign = np.zeros(mdp.shape)
    sign[reachable_states(mdp)] = -1
    outcomes = dataclasses.replace(mdp.outcomes, reward=sign.ravel()[mdp.outcomes.pair] * mdp.outcomes.reward)
    try:
        negated = solve(dataclasses.replace(mdp, outcomes=outcomes, mean_reward=sign * mdp.mean_reward))
    except InputError:
        return np.inf
    return loss_of(mdp, optimum, -negated.v)


def _refusals(mdp: MDP, uncovered: np.ndarray, evidence: Evidence) -> tuple[str, ...]:
    reasons = ["gamma is 1, and the bounds divide by 1 − gamma" if mdp.gamma == 1 else None, evidence.doubt]
    for state, action in uncovered[:1]:
        others = len(uncovered) - 1
        more = f", nor to {others:,} more such pair{'s' * (others > 1)}" if others else ""
        place = f"action {mdp.labels.actions[action]} in the reachable state {mdp.labels.states[state]}"
        reasons.append(f"rho gives no weight to {place}{more}")
    return tuple(filter(None, reasons))
