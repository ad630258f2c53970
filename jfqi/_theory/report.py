"""What an analysis returns, and its verdict in plain words."""

import math

import numpy as np

from jfqi import bounds
from jfqi._base import Float, Scalar, record, static
from jfqi._base.records import describe
from jfqi._base.types import QTable, Values
from jfqi._classes.diagnosis import Realizability
from jfqi._fqi.result import Fit
from jfqi._fqi.status import Status
from jfqi._sharp.guarantee import Guarantee
from jfqi._theory.assumptions import Assumptions
from jfqi._theory.ladder import round_up
from jfqi._theory.runs import Errors


@record
class Analysis:
    """A run of FQI beside its guarantees. A bound whose assumptions fail is infinite.

    With a `policy` π, the loss is the error of its estimated value, and Q^π stands for Q* throughout.

    Attributes:
        suboptimality: The loss: J* − J(π), for the greedy policy π of the last iterate.
        sharp_bound: The sharp guarantee on it, which holds with probability 1 − δ. With unlimited data it is the loss.
        sharp: As from `guarantee`, or None.
        sharp_refusal: Why there is no sharp guarantee; empty if there is.
        bound: The textbook's guarantee, which holds with probability 1 − δ: `ladder[9]`.
        discounted_bound: The same with each time's own concentrability and chance of an ending; never larger.
        worst_loss: J* minus the least J of any policy, which may be infinite at γ = 1. With a `policy`, the loss of
            the worst member.
        refusals: Why the textbook's guarantee is infinite; empty if it is not.
        ladder: The proof's eleven rungs, from the true loss to the slow bound. Only the step from 8 to 9
            can go down. Rung 8 is NaN for a class that is not a stack and has over 2¹⁸ entries in all.
        optimal_value: J*. With a `policy`, its true value.
        value: J(π). With a `policy`, its estimated value.
        fit: As from `fqi`.
        gamma: The model's discount.
        delta: δ.
        n: The number of independent rows, or of episodes; inf for unlimited data.
        episodic: Whether n counts episodes.
        rho: The law of the data. For episodes it is E[visits] / horizon.
        assumptions: The ranges, the closure and the coverage.
        realizability: As from `check_realizability`, with ρ scaled to sum to 1.
        errors: The error of each iteration, and its split.
        radius: The bounds on every iteration's error, as from `bounds.radius`.
        worst_error: What they bound: the largest ‖φ(f′) − T f′‖ on this log, over F ∪ {f₀}.
        deviation: The largest |L_D − E L_D| on this log, over members and targets; NaN where rung 8 is.
        deviation_bound: Hoeffding's bound on it.
        regret: The performance-difference identity: each state's share of `suboptimality`. With a `policy`, its share
            of `value − optimal_value`.
        value_gap: |V_f − V*| of the last iterate.
        value_gap_bound: Jiang's Lemma 1: |f − Q*| at the action that maximises max(f, Q*).
        norm_bound: Jiang's equation (1): Σ γᵗ (‖f − Q*‖ under d_t × π* + ‖f − Q*‖ under d_t × π), where d_t is the
            law of π's state at time t. For γ < 1 it bounds the loss, and lies between rungs 2 and 6.
        residual_bound: 2 √C ‖f − T f‖ / (1 − γ), a bound on the loss from the last iterate alone.
        sup_bound: Singh and Yee's 2 sup |f − Q*| / (1 − γ).
    """

    suboptimality: Scalar
    sharp_bound: Scalar
    sharp: Guarantee | None
    bound: float
    discounted_bound: float
    worst_loss: Scalar
    ladder: Float[np.ndarray, " 11"]
    optimal_value: Scalar
    value: Scalar
    fit: Fit
    gamma: float
    delta: float
    n: float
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
    sharp_refusal: str = static()

    def __repr__(self) -> str:
        names = ("suboptimality", "sharp_bound", "bound", "vacuous", "value", "optimal_value", "n", "delta", "refusals")
        return describe(self, names)

    @property
    def vacuous(self) -> bool:
        """Whether the textbook's `bound` reaches `worst_loss`, and so says nothing."""
        return bool(self.bound >= self.worst_loss)

    @property
    def sharp_vacuous(self) -> bool:
        """The same for `sharp_bound`."""
        return bool(self.sharp_bound >= self.worst_loss)

    @property
    def verdict(self) -> str:
        """What happened and what is guaranteed, in plain words: one line each for the run and the two bounds."""
        return "\n".join([_outcome(self), _sharp(self), _textbook(self)])

    def rows_needed(self, loss: float) -> float:
        """The least n at which the textbook's bound is at most `loss`; inf if no n is enough."""
        return self.assumptions.rows_needed(loss, self.gamma, self.fit.iterations, self.delta)


def number(value: Scalar) -> str:
    return "infinite" if math.isinf(value) else f"{value + 0.0:.3g}"


def at_most(value: Scalar) -> str:
    return number(round_up(float(value)))


def _outcome(run: Analysis) -> str:
    data = "With unlimited data" if run.n == np.inf else "On this log"
    if run.fit.status == Status.DIVERGED:
        data += f" the fits diverge. At iteration {int(run.fit.steps):,}"
    loss = number(run.suboptimality)
    worst = number(run.worst_loss)
    if run.assumptions.evaluates:
        found = f"{data} the estimate is {run.value:.6g} and the truth {run.optimal_value:.6g}: a loss of {loss}."
        return found if run.worst_loss == np.inf else f"{found} The worst member's estimate is off by {worst}."
    found = "FQI finds an optimal policy" if run.suboptimality == 0 else f"FQI's policy loses {loss}"
    scale = "the worst has no finite value" if run.worst_loss == np.inf else f"the worst loses {worst}"
    return f"{data} {found}. The best policy is worth {run.optimal_value:.6g}, and {scale}."


def _sharp(run: Analysis) -> str:
    if run.sharp_refusal:
        return f"No sharp guarantee: {run.sharp_refusal}."
    if run.sharp is None:
        return "Nothing is random, so that loss is certain."
    logs = f"on {run.n:,.0f} {_unit(run)}{'s' * (run.n != 1)}, except with probability {run.delta:g}"
    claim = f"Sharp guarantee: {logs}, the loss is at most {at_most(run.sharp_bound)}."
    return f"{claim} {_vacuous(run)}" if run.sharp_vacuous and run.worst_loss > 0 else claim


def _textbook(run: Analysis) -> str:
    if run.refusals == (run.sharp_refusal,):
        return "No textbook guarantee, for the same reason."
    if run.refusals:
        return f"No textbook guarantee: {'; '.join(run.refusals)}."
    claim = f"Textbook guarantee: the loss is at most {at_most(run.bound)}."
    if not run.vacuous or run.worst_loss == 0:
        return claim
    return f"{claim} {_vacuous(run)} {_mend(run)}"


def _vacuous(run: Analysis) -> str:
    return f"That is vacuous: no {'member' if run.assumptions.evaluates else 'policy'} loses more."


def _mend(run: Analysis) -> str:
    """What the textbook's bound lacks, to come below the worst loss."""
    rows = run.rows_needed(float(run.worst_loss))
    if rows < np.inf:
        return f"It takes {at_most(rows)} {_unit(run)}s to say anything."
    known = run.assumptions
    iterations = run.fit.iterations
    floors = {
        "more iterations": known.init_term(run.gamma, iterations),
        "a class that is nearer to closed": known.gain(run.gamma, iterations) * math.sqrt(known.inherent_error),
    }
    needs = " and ".join(mend for mend, floor in floors.items() if floor >= run.worst_loss)
    return f"No number of {_unit(run)}s would mend it; it needs {needs or ' or '.join(floors)}."


def _unit(run: Analysis) -> str:
    return "episode" if run.episodic else "row"
