"""One run of FQI on a known model: what the theory promises, what happened, and where the two part."""

import math

import jax
import numpy as np

from jfqi import bounds
from jfqi._base import EPS, ArrayLike, Scalar, checks
from jfqi._base.errors import option
from jfqi._base.precision import in_float64
from jfqi._base.types import QTable
from jfqi._classes.diagnosis import Realizability, check_realizability
from jfqi._exact import ClassLike
from jfqi._fqi.functions import QLike, first_table
from jfqi._fqi.status import Status
from jfqi._model.bellman import Bellman, expected_values, greedy, on_allowed
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP, require_mdp
from jfqi._model.policy import PolicyLike, shares_if_any
from jfqi._planning.dispatch import sparing_compilation
from jfqi._planning.planning import fixed_point
from jfqi._search.function_class import FunctionClass, Stack
from jfqi._search.storage import as_class
from jfqi._sharp.arguments import require_finite_problem
from jfqi._sharp.guarantee import Guarantee, guarantee
from jfqi._sharp.steps import TooLarge, require_small
from jfqi._theory.assumptions import Assumptions, measure, norms
from jfqi._theory.evidence import Evidence, examine
from jfqi._theory.ladder import Comparison, Control, Prediction, coverage_rungs, discounted_bound
from jfqi._theory.report import Analysis
from jfqi._theory.runs import Errors, Trial
from jfqi._theory.uniform import survey
from jfqi.regressors import Linear

MAX_ITERATIONS = 10**6
# Any class with at most this many entries in all is listed, for the maxima over its members.
_LISTABLE = 2**18
# Unasked, the sharp bound takes up to this many operations, not seconds, so that every machine gives the same answer.
_SHARP_WORK = 2**34
_WORK_PER_OUTCOME = 2**9


@in_float64
@sparing_compilation()
def analyze(
    mdp: MDP,
    F: ClassLike | Linear,
    data: Dataset | Counts | MDP | None = None,
    *,
    rho: ArrayLike | None = None,
    iterations: int,
    delta: float = 0.05,
    init: QLike | None = None,
    policy: PolicyLike | None = None,
    reward_range: tuple[float, float] | None = None,
    behaviour: PolicyLike | None = None,
    horizon: int | None = None,
    independent: bool = False,
    sharp: bool | None = None,
) -> Analysis:
    """Runs FQI on a log of a known model, checks each assumption, and evaluates each step of the proof.

    The guarantees need F to be fixed before the data, and the log to be drawn from `mdp` under the stated law.
    If the log refutes that law, they are withheld and the exact quantities remain. Cannot be traced.
    A run of `Linear` that diverges is analysed up to the iteration at which it stopped.

    Args:
        mdp: The true model, which also gives γ.
        F: The class: `[N, S, A]`, or a `FunctionClass`. `Linear(features)` gets the exact quantities only.
        data: Independent rows, or independent episodes if it has an `episode` column; or the `count` of rows.
            It is matched to the model by label. None, or the model itself, stands for unlimited data.
        rho: The law that the rows were drawn from, `[S, A]`; by default uniform over the allowed pairs.
            For episodes, the expected visits divided by `horizon`.
        iterations: k.
        delta: Each guarantee may fail with this probability.
        init: f₀, as for `fqi`. Like F, it must be fixed before the data.
        policy: Analyses fitted Q evaluation of this policy instead. It too must be fixed before the data.
        reward_range: Bounds on the realised rewards, if they are noisier than the model's outcomes. The other
            ranges then follow from it, as in the textbook, and there is no sharp guarantee.
        behaviour: For episodes, the policy that played them, as for `occupancy`. It sets `rho`.
        horizon: For episodes, the limit on their length that was set beforehand.
        independent: Vouches that the rows were independent: for counts, which cannot tell, and for rows that
            were put in an order that looks like trajectories.
        sharp: Whether to work out the sharp guarantee; by default, unless N (N S A + 512 K) is above 2³⁴ for a
            model with K outcomes.
    """
    checks.require_concrete("The analysis branches on its values", mdp, F, data, rho, init, behaviour, policy)
    learner = _as_learner(F, mdp)
    members = learner if isinstance(learner, FunctionClass) else None
    delta = checks.as_delta(delta)
    iterations = checks.as_count("iterations", iterations)
    checks.require_at_most("iterations", iterations, MAX_ITERATIONS)
    independent = checks.as_switch("independent", independent)
    sharp = None if sharp is None else checks.as_switch("sharp", sharp)
    gamma = float(mdp.gamma)
    shares = shares_if_any(mdp, policy)
    evidence = examine(mdp, data, rho, behaviour, horizon, independent, reward_range)
    law = evidence.law
    trial = Trial(mdp, evidence, first_table(init, mdp.allowed, mdp.labels), iterations, shares)
    truth = fixed_point(mdp, shares)
    extremes = None
    if members is not None and (members.is_listed or members.log_size <= np.log(_LISTABLE / law.size)):
        extremes = survey(trial, members.listed(), on_allowed(truth.q, mdp.allowed))
    known = measure(
        mdp, members, trial.first, law, reward_range, shares, None if extremes is None else extremes.closure
    )

    fit, path = trial.run(learner)
    actions = greedy(path.last, mdp.allowed) if fit.status == Status.DIVERGED else fit.policy
    comparison = Control(mdp, truth, path, actions) if shares is None else Prediction(mdp, truth, path, shares)
    if isinstance(learner, FunctionClass):
        best = trial.nearest_members(learner, fit, path, known)
        realizability = check_realizability(learner, mdp, law / law.sum(), policy=shares)
    else:
        best = trial.projections(learner, path.tables)
        realizability = _in_span(trial, learner, comparison.aim)
    errors = Errors.of(path, best, comparison.aim, law)
    worst_error = np.nan if extremes is None else max(extremes.step_error, errors.total.max())

    radius, deviation_bound = _concentration(known, evidence, delta)
    ladder = _ladder(known, comparison, law, errors, [worst_error, radius.best, radius.slow])
    finer = discounted_bound(known, gamma, iterations, radius.best) if ladder[9] < np.inf else np.inf
    proof, sharp_refusal = _sharp(trial, members, delta, sharp, reward_range is not None)
    values = Bellman.of(mdp, shares=shares).values(path.last)
    return Analysis(
        suboptimality=comparison.loss,
        sharp_bound=np.inf if sharp_refusal else comparison.loss if proof is None else proof.loss,
        sharp=proof,
        bound=ladder[9],
        discounted_bound=min(float(finer), ladder[9]),
        worst_loss=comparison.worst_loss(members),
        ladder=ladder,
        optimal_value=comparison.truth.value,
        value=comparison.value,
        fit=fit,
        gamma=gamma,
        delta=delta,
        n=evidence.n,
        rho=mdp.labels.tag(law),
        assumptions=known,
        realizability=realizability,
        errors=errors,
        radius=radius,
        worst_error=worst_error,
        deviation=np.nan if extremes is None else extremes.deviation,
        deviation_bound=deviation_bound,
        regret=comparison.regret,
        value_gap=np.abs(values - comparison.truth.v),
        value_gap_bound=expected_values(np.abs(comparison.gap), comparison.witness(path.last)),
        norm_bound=float(comparison.norm_bound()),
        residual_bound=_residual_bound(known, gamma, norms((path.last - path.backups[path.order[-1]])[None], law)[0]),
        sup_bound=comparison.sup_bound(),
        episodic=evidence.episodic,
        refusals=_refusals(mdp, known, evidence),
        sharp_refusal=sharp_refusal,
    )


def _as_learner(F: ClassLike | Linear, mdp: MDP) -> FunctionClass | Linear:
    if isinstance(F, Linear):
        require_mdp(mdp)
        return F
    require_finite_problem("analyze(mdp, F, data)", mdp, F)
    members = as_class(F, mdp.shape, labels=mdp.labels)
    if type(members) is not Stack or jax.default_backend() != "cpu":
        return members
    # XLA copies an array at every call unless it is aligned as XLA's own are.
    return Stack(np.asarray(jax.device_put(members.members)))


def _in_span(trial: Trial, linear: Linear, aim: QTable) -> Realizability:
    """The aim is its own backup, so one step from it projects it."""
    law = trial.evidence.law
    nearest = trial.projections(linear, aim[None])[0]
    everywhere = trial.projections(linear, aim[None], evenly=True)[0]
    realizable = np.abs(everywhere - aim).max() <= EPS**0.5 * np.abs(aim).max()
    return Realizability(realizable, None, np.sum(law * (nearest - aim) ** 2) / law.sum(), nearest)


def _concentration(known: Assumptions, evidence: Evidence, delta: float) -> tuple[bounds.Rates, Scalar]:
    """The bounds on every step's error, and on the deviation of every loss from its mean."""
    if evidence.doubt or known.log_size == np.inf:
        return bounds.Rates(*np.full(3, np.inf)), np.inf
    if evidence.n == np.inf:
        return bounds.Rates(*np.full(3, math.sqrt(known.inherent_error))), 0.0
    deviation = bounds.hoeffding_deviation(
        known, evidence.n, spread=known.spread, delta=delta, holds_init=known.holds_init
    )
    return known.radius(evidence.n, delta), deviation


def _ladder(known: Assumptions, comparison: Comparison, law: QTable, errors: Errors, radii: list) -> np.ndarray:
    if np.isnan(comparison.weights).any():
        return np.append(comparison.loss, np.full(10, np.inf))
    gamma = float(comparison.mdp.gamma)
    iterations = len(errors.total)
    init_term = known.init_term(gamma, iterations)
    exact = comparison.exact_rungs(law, errors.total, init_term)
    covered = coverage_rungs(known, gamma, errors.total) + init_term
    return np.concatenate([exact, covered, known.loss_bound(np.array(radii), gamma, iterations)])


def _residual_bound(known: Assumptions, gamma: float, residual: float) -> float:
    weights = known.survival(gamma).root()
    if known.coverage.upper == np.inf or not (gamma < 1 or weights.converges):
        return np.inf
    felt = known.felt(gamma, weights)
    return np.sqrt(known.coverage.upper) * residual * (felt.remainders() if known.evaluates else felt).at(0)


def _sharp(
    trial: Trial, F: FunctionClass | None, delta: float, wanted: bool | None, is_noisy: bool
) -> tuple[Guarantee | None, str]:
    """The sharp guarantee, or why there is none. Unlimited data needs none."""
    mdp = trial.mdp
    evidence = trial.evidence
    if evidence.n == np.inf:
        return None, ""
    if F is None:
        return None, "a linear class is infinite"
    if evidence.doubt or is_noisy:
        return None, evidence.doubt or "it needs the rewards of the model's outcomes, and `reward_range` allows others"
    if wanted is False:
        return None, "it was not asked for"
    size = math.exp(min(F.log_size, 100))
    work = size * (size * mdp.allowed.size + _WORK_PER_OUTCOME * np.count_nonzero(mdp.outcomes.probability))
    try:
        require_small(F.log_size, mdp)
        if not wanted and work > _SHARP_WORK:
            return None, f"it would take long for this class; ask for it with {option('sharp', True)}"
        proof = guarantee(
            F,
            mdp,
            int(evidence.n),
            iterations=trial.iterations,
            rho=evidence.law,
            delta=delta,
            init=trial.first,
            policy=trial.shares,
            episodic=evidence.episodic,
        )
    except TooLarge as error:
        reason = str(error).partition(". ")[0]
        return None, reason[0].lower() + reason[1:]
    return proof, ""


def _refusals(mdp: MDP, known: Assumptions, evidence: Evidence) -> tuple[str, ...]:
    reasons = [evidence.doubt]
    if not known.forgets(mdp.gamma):
        reasons.insert(0, "gamma is 1, and some policy's episodes never end, or take too long to bound")
    if known.log_size == np.inf:
        reasons.append("a linear class is infinite, and its values have no bound")
    uncovered = known.coverage.uncovered
    for state, action in uncovered[:1]:
        others = len(uncovered) - 1
        more = f", nor to {others:,} more such pair{'s' * (others > 1)}" if others else ""
        place = f"action {mdp.labels.actions[action]} in the reachable state {mdp.labels.states[state]}"
        reasons.append(f"rho gives no weight to {place}{more}")
    return tuple(filter(None, reasons))
