"""What FQI can lose on n rows of a known model, with no assumption of closure or coverage."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jfqi._base import EPS, ArrayLike, Float, InputError, Int, checks, record
from jfqi._base.precision import in_float64
from jfqi._base.progress import progress
from jfqi._base.records import describe
from jfqi._base.types import QTable
from jfqi._classes.attractors import greedy_returns
from jfqi._exact import ClassLike
from jfqi._fqi.fqi import MAX_ITERATIONS
from jfqi._fqi.functions import QLike, first_table
from jfqi._model.bellman import Bellman, on_allowed
from jfqi._model.mdp import MDP, as_rho, require_mdp
from jfqi._model.policy import PolicyLike, shares_on
from jfqi._planning.planning import evaluate, loss_of, solve
from jfqi._search.function_class import Stack
from jfqi._search.storage import as_class
from jfqi._sharp.cuts import Thresholds
from jfqi._sharp.rates import MAX_ROWS
from jfqi._sharp.steps import Steps, require_small


@record
class Step:
    """A wrong step of FQI. Members are given by their places in F.

    Attributes:
        source: The iterate before the step; -1 for f₀.
        member: The member that the step picks.
        expected: The member that unlimited data would pick.
        probability: A bound on the chance that the log makes this step from `source`.
    """

    source: int
    member: int
    expected: int
    probability: float


@record
class Guarantee:
    """Except with probability `failure`, the last iterate is one of `members`, and so loses at most `loss`.

    For several sizes n, each of the first five fields has one entry for each size.

    Attributes:
        n: The number of rows, or of episodes.
        loss: A bound on J* − J(π) for the greedy π; with a `policy`, on the error of its estimated value.
        members: The places in F of the possible last iterates.
        failure: At most δ.
        step: The wrong `Step` that has the largest share of `failure`; None if no wrong step had to be ruled out.
        delta: δ.
    """

    n: Any
    loss: Any
    members: Any
    failure: Any
    step: Any
    delta: float

    def __repr__(self) -> str:
        if np.ndim(self.n):
            return describe(self, ("n", "loss", "failure", "delta"))
        head = describe(self, ("loss", "failure", "n", "members")).removesuffix(")")
        return f"{head}, step={self.step!r})"


class Prover:
    """The guarantees of one experiment. All sizes n share the graph of steps and the members' losses."""

    def __init__(
        self,
        F: ClassLike,
        mdp: MDP,
        iterations: int,
        rho: QTable,
        init: QLike | None,
        policy: PolicyLike | None,
        report: Callable[[int], object],
        kind: type[Steps] = Steps,
    ) -> None:
        members = as_class(F, mdp.shape, labels=mdp.labels)
        require_small(members.log_size, mdp)
        stack = members.listed()
        allowed = np.asarray(mdp.allowed)
        stack.require_finite("F", allowed)
        self._mdp = mdp
        self._tables = np.asarray(on_allowed(np.asarray(stack.stack()), allowed))
        shares = None if policy is None else np.asarray(shares_on(mdp, policy))
        bellman = Bellman.of(mdp, shares=shares)
        first = np.asarray(first_table(init, allowed, mdp.labels))
        self.steps = kind(mdp, bellman, self._tables, first, rho, report)
        self._thresholds = Thresholds(self.steps, iterations)
        if policy is None:
            self._optimum = solve(mdp)
            self._losses = np.full(len(self.steps.index), np.nan)
        else:
            self._losses = _evaluation_errors(mdp, policy, bellman.values(self._tables[self.steps.index]))

    def guarantee(self, n: int, delta: float) -> Guarantee:
        steps = self.steps
        cut = self._thresholds.cut(n, delta)
        step = None
        if cut.weakest is not None:
            target, member = cut.weakest
            chance = math.exp(-n * float(steps.rates[target, member]))
            places = steps.index[[member, steps.rival[target]]].tolist()
            step = Step(int(steps.source[target]), places[0], places[1], chance)
        return Guarantee(n, float(self.losses(cut.last).max()), steps.index[cut.last], cut.failure, step, delta)

    def losses(self, members: np.ndarray) -> Float[np.ndarray, " _"]:
        """The losses of the flagged members. A policy is evaluated when it is first needed."""
        fresh = np.flatnonzero(members & np.isnan(self._losses))
        if len(fresh):
            mdp = self._mdp
            optimum = self._optimum
            stack = Stack(self._tables)
            found = greedy_returns(mdp, stack, self.steps.index[fresh], lambda own: loss_of(mdp, optimum, own.v))
            self._losses[fresh] = np.where(found > 0, found * (1 + 4 * EPS) + mdp.start @ optimum.rounding, 0)
        return self._losses[members]


def _evaluation_errors(mdp: MDP, policy: PolicyLike, values: Any) -> Float[np.ndarray, " N"]:
    truth = evaluate(mdp, policy)
    size = np.abs(values) @ mdp.start + np.abs(np.where(mdp.start > 0, truth.v, 0)) @ mdp.start
    return np.abs(values @ mdp.start - truth.value) + EPS * (mdp.num_states + mdp.num_actions) * size


@in_float64
def guarantee(
    F: ClassLike,
    mdp: MDP,
    n: ArrayLike,
    *,
    iterations: int,
    rho: ArrayLike | None = None,
    delta: float = 0.05,
    init: QLike | None = None,
    policy: PolicyLike | None = None,
    episodic: bool = False,
) -> Guarantee:
    """Bounds the loss of FQI on n independent rows of a known model. It needs no closure, coverage or γ < 1.

    The rewards must be those of the model's outcomes, with no further noise. Cannot be traced.

    Args:
        F: The class, fixed before the data: `[N, S, A]`, or a `FunctionClass` that is small enough to stack.
        mdp: The true model.
        n: The rows in the log: one size, or several, which share nearly all the work.
        iterations: k.
        rho: The law of the pairs, `[S, A]`; by default uniform over the allowed ones.
        delta: The guarantee may fail with this probability.
        init: f₀, as for `fqi`.
        policy: Makes this fitted Q evaluation of a policy π. The loss of an iterate f is then |d₀ · V_f − J(π)|.
        episodic: Whether n counts independent episodes of at most H rows. `rho` is then the expected visits to each
            pair divided by H, which may sum to less than 1.

    >>> arms = MDP.from_outcomes([0] * 3, [0, 0, 1], [0] * 3, [0.6, 0.4, 1], [1, 0, 0.5], [1] * 3, gamma=0.9)
    >>> guarantee([[[0, 0.5]], [[1, 0.5]]], arms, [100, 1000], iterations=1).loss.round(6).tolist()
    [0.1, 0.0]
    """
    require_mdp(mdp)
    checks.require_concrete("The guarantee searches a graph on the host", F, mdp, n, rho, init, policy)
    sizes = as_sizes(n)
    delta = checks.as_delta(delta)
    iterations = as_iterations(iterations)
    law = _episode_law(mdp, rho) if episodic else as_rho(mdp, rho)[0]
    with jax.core.eval_context(), progress(None, "bounding steps", "target") as bar:
        prover = Prover(F, mdp, iterations, law, init, policy, bar.update)
        found = [prover.guarantee(size, delta) for size in sizes.tolist()]
    if np.ndim(n) == 0:
        return found[0]
    return Guarantee(
        n=sizes,
        loss=np.array([one.loss for one in found]),
        members=tuple(one.members for one in found),
        failure=np.array([one.failure for one in found]),
        step=tuple(one.step for one in found),
        delta=delta,
    )


def as_sizes(n: ArrayLike) -> Int[np.ndarray, " K"]:
    sizes = np.atleast_1d(checks.as_numbers("n", n))
    if sizes.ndim > 1 or sizes.size == 0:
        raise InputError(f"n has shape {sizes.shape}, but must be one size or a list of them.")
    checks.require(
        (sizes >= 1) & (sizes <= MAX_ROWS) & (sizes == np.floor(sizes)),
        lambda k: f"n holds {sizes[k]}; each size must be a whole number from 1 to 2^53.",
    )
    return sizes.astype(np.int64)


def as_iterations(iterations: object) -> int:
    iterations = checks.as_count("iterations", iterations)
    checks.require_at_most("iterations", iterations, MAX_ITERATIONS)
    return iterations


def _episode_law(mdp: MDP, rho: ArrayLike | None) -> QTable:
    if rho is None:
        raise InputError("For episodes, pass rho: the expected visits to each pair, divided by the horizon.")
    visits = checks.as_numbers("rho", mdp.labels.arrange("rho", rho, mdp.shape, np.False_, 0), np.float64)
    checks.require_shape("rho", visits, mdp.shape, "[S, A]")
    checks.require_weights("rho", visits)
    total = float((visits * mdp.allowed).sum())
    if not 0 < total <= 1 + checks.SUM_TOLERANCE:
        raise InputError(f"rho sums to {total:.8g}; expected visits divided by the horizon sum to above 0, up to 1.")
    return visits * mdp.allowed / max(total, 1)
