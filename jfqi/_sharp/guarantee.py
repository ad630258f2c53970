"""What FQI can lose on n rows of a known model, with no assumption of closure or coverage."""

from typing import Any

import jax
import numpy as np

from jfqi._base import ArrayLike, checks, record
from jfqi._base.errors import quoted
from jfqi._base.precision import in_float64
from jfqi._base.progress import progress
from jfqi._base.records import describe
from jfqi._exact import ClassLike
from jfqi._fqi.functions import QLike
from jfqi._model.mdp import MDP, as_rho
from jfqi._model.policy import PolicyLike
from jfqi._sharp.arguments import as_episode_law, as_iterations, as_sizes, require_finite_problem
from jfqi._sharp.cuts import chances
from jfqi._sharp.prover import Prover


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
        head = describe(self, ("loss", "failure", "n")).removesuffix(")")
        return f"{head}, members=[{quoted(self.members.tolist(), 6)}], step={self.step!r})"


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

    The rewards must be those of the model's outcomes, with no further noise. Long work shows a progress bar on a
    terminal. Cannot be traced.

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
    require_finite_problem("guarantee(F, mdp, n)", mdp, F)
    checks.require_concrete("The guarantee searches a graph on the host", F, mdp, n, rho, init, policy)
    sizes = as_sizes(n)
    delta = checks.as_delta(delta)
    iterations = as_iterations(iterations)
    law = as_episode_law(mdp, rho) if checks.as_switch("episodic", episodic) else as_rho(mdp, rho)[0]
    with jax.core.eval_context(), progress(None, "proving", " batches") as bar:
        prover = Prover(F, mdp, iterations, law, init, policy, bar.update)
        found = [_at(prover, size, delta) for size in sizes.tolist()]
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


def _at(prover: Prover, n: int, delta: float) -> Guarantee:
    steps = prover.steps
    cut = prover.cut(n, delta)
    step = None
    if cut.weakest is not None:
        target, member = cut.weakest
        chance = float(chances(n, steps.rates[target, member]))
        step = Step(int(steps.source[target]), int(steps.index[member]), int(steps.index[steps.rival[target]]), chance)
    return Guarantee(n, prover.loss(cut), steps.index[cut.last], cut.failure(n), step, delta)
