"""What a guarantee needs to know about a model and a class, before any data is seen."""

import dataclasses
from functools import partial

import jax
import numpy as np

from jfqi import bounds
from jfqi._base import Array, ArrayLike, Float, InputError, Scalar, record, static
from jfqi._base.loops import in_padded_blocks, power_of_two
from jfqi._base.packing import Use
from jfqi._base.types import QStack, QTable
from jfqi._exact import check_closure
from jfqi._model.bellman import Bellman, on_allowed
from jfqi._model.mdp import MDP
from jfqi._model.ranges import as_range, highest_return, lowest_return
from jfqi._planning.planning import Solution, fixed_point, solve
from jfqi._search.closure import Closure
from jfqi._search.function_class import FunctionClass, visit_part
from jfqi._search.problem import Norm
from jfqi._theory.coverage import Coverage, coverage_of
from jfqi._theory.series import Series


@record
class Assumptions:
    """The inputs of the textbook's guarantee, each measured on the model. With a `policy`, Q^π stands for Q*.

    Attributes:
        reward_range: The least and the greatest realised reward.
        value_range: Holds Q* and the value of every policy; with a `policy`, just its own.
        spread: B, which bounds |f(s, a) − r − γ V_f′(s′)| over all members, targets and rows.
        init_error: D₀, which bounds sup |f₀ − Q*|.
        log_size: log N. Like `spread` and `inherent_error`, it is infinite for a linear class.
        holds_init: Whether f₀ is a member.
        closure: As from `check_closure`, with ρ scaled to sum to 1; None for a linear class.
        inherent_error: ε, the largest squared distance from T f′ to F, with f₀ among the f′.
        coverage: As from `concentrability`.
        evaluates: Whether the loss is the error of a fixed policy's estimated value.
    """

    reward_range: Float[np.ndarray, " 2"]
    value_range: Float[np.ndarray, " 2"]
    spread: float
    init_error: float
    log_size: float
    holds_init: bool
    closure: Closure | None
    inherent_error: float
    coverage: Coverage
    evaluates: bool = static(default=False)

    def radius(self, n: ArrayLike, delta: ArrayLike) -> bounds.Rates:
        """`bounds.radius` for n independent rows or episodes."""
        return bounds.radius(
            self, n, spread=self.spread, inherent_error=self.inherent_error, delta=delta, holds_init=self.holds_init
        )

    def survival(self, gamma: Scalar) -> Series:
        """σ_t as the textbook takes it: 1, unless there is no discount to rely on."""
        return self.coverage.survival if gamma == 1 else Series.geometric(1)

    def forgets(self, gamma: Scalar) -> bool:
        """Whether the loss has a finite bound in terms of the errors of the iterations."""
        return bool(gamma < 1 or self.evaluates or self.coverage.survival.converges)

    def felt(self, gamma: Scalar, weights: Series) -> Series:
        """Term i is what an error that is i iterations old can cost, if one at time t weighs γᵗ `weights`.

        A fixed policy meets that error at time i. A greedy policy and the best one each meet it at all later times.
        """
        discounted = Series.geometric(float(gamma)) * weights
        return discounted if self.evaluates else discounted.remainders() * Series(np.zeros(0), 2.0, 1.0)

    def init_term(self, gamma: Scalar, iterations: int, survival: Series | None = None) -> float:
        """I₀, what is left of the error of f₀."""
        if not self.forgets(gamma):
            return np.inf
        left = self.felt(gamma, survival or self.survival(gamma)).at(iterations)
        return left and left * self.init_error

    def gain(self, gamma: Scalar, iterations: int) -> float:
        """The loss that an error of 1 in each iteration can cause."""
        if not self.forgets(gamma) or self.coverage.upper == np.inf:
            return np.inf
        return np.sqrt(self.coverage.upper) * self.felt(gamma, self.survival(gamma).root()).total(iterations)

    def loss_bound(self, eta: Scalar, gamma: Scalar, iterations: int) -> np.ndarray:
        """As `bounds.loss_bound`, but also for episodes that must end at γ = 1. An infinite or NaN η is passed on."""
        gain = self.gain(gamma, iterations)
        if gain == np.inf:
            return np.full(np.shape(eta), np.inf)[()]
        known = np.isfinite(eta)
        return np.where(known, gain * np.where(known, eta, 0) + self.init_term(gamma, iterations), eta)[()]

    def rows_needed(self, loss: float, gamma: Scalar, iterations: int, delta: float) -> float:
        """The least n at which `loss_bound` of the best `radius` is at most `loss`; inf if no n is enough."""
        gain = self.gain(gamma, iterations)
        room = loss - self.init_term(gamma, iterations)
        if not (gain < np.inf and self.log_size < np.inf and room >= 0):
            return np.inf
        if room == np.inf:
            return 1
        # One iteration at γ = 0 has the bound 2 √C η.
        one_step = partial(bounds.rows_needed, gamma=0, iterations=1, init_error=0, concentrability=(gain / 2) ** 2)
        fit = {"spread": self.spread, "inherent_error": self.inherent_error, "delta": delta}
        return float(one_step(room, self, holds_init=self.holds_init, **fit))


def measure(
    mdp: MDP,
    F: FunctionClass | None,
    init: QTable,
    rho: QTable,
    declared: ArrayLike | None = None,
    shares: QTable | None = None,
    closure: Closure | None = None,
) -> Assumptions:
    """`rho` is the data's law, whose sum may be below 1, and `declared` the range of its rewards.

    F is None for an infinite class. Its `closure` is worked out unless it is given.
    """
    allowed = np.asarray(mdp.allowed)
    rewards = reward_range_of(mdp, declared)
    low, high = _value_range(mdp, shares, None if declared is None else rewards)
    # At γ = 1 the worst policy may have no finite value, but Q* has.
    floor = low if low > -np.inf else solve(mdp).q[allowed].min()
    known = Assumptions(
        reward_range=rewards,
        value_range=np.array([low, high]),
        spread=np.inf,
        init_error=float(max(init[allowed].max() - floor, high - init[allowed].min())),
        log_size=np.inf,
        holds_init=False,
        closure=None,
        inherent_error=np.inf,
        coverage=coverage_of(mdp, rho, shares=shares),
        evaluates=shares is not None,
    )
    if F is None:
        return known
    closure = closure or check_closure(F, mdp, rho / rho.sum(), policy=shares)
    backup = backups_of(mdp, init[None], shares)[0]
    init_gap = nearest_table(mdp, F, backup, rho) - backup
    return dataclasses.replace(
        known,
        spread=_spread(mdp, F, init, shares, None if declared is None else rewards),
        log_size=np.float64(F.log_size),
        holds_init=bool((nearest_table(mdp, F, init, 1.0 * allowed) == init).all()),
        closure=closure,
        inherent_error=max(np.sum(rho) * float(closure.error), np.sum(rho * init_gap**2)),
    )


def nearest_table(mdp: MDP, F: FunctionClass, table: QTable, weights: QTable) -> QTable:
    norm = Norm.of(weights / weights.sum(), np.asarray(mdp.allowed))
    return on_allowed(np.asarray(F.nearest_now(table, norm).q), mdp.allowed)


def reward_range_of(mdp: MDP, declared: ArrayLike | None) -> Float[np.ndarray, " 2"]:
    realised = np.asarray(mdp.outcomes.reward, np.float64)[np.asarray(mdp.outcomes.probability) > 0]
    paid = (realised.min(), realised.max())
    span = paid if declared is None else as_range("reward_range", declared)
    if span[0] > paid[0] or span[1] < paid[1]:
        raise InputError(f"reward_range is {span}, but the model pays from {paid[0]} to {paid[1]}; widen it.")
    return np.array(span)


def _value_range(mdp: MDP, shares: QTable | None, declared: np.ndarray | None) -> tuple[float, float]:
    """What a declared range of rewards implies, where that is finite. Else the model's own."""
    if declared is not None and mdp.gamma < 1:
        least, most = declared
        return float(lowest_return(least, least, mdp.gamma)), float(highest_return(most, most, mdp.gamma))
    allowed = np.asarray(mdp.allowed)
    best = fixed_point(mdp, shares)
    worst = best if shares is not None else worst_policy(mdp, np.ones(mdp.num_states, bool))
    low = -np.inf if worst is None else worst.q[allowed].min() - worst.rounding.max()
    return float(low), float(best.q[allowed].max() + best.rounding.max())


def worst_policy(mdp: MDP, counted: Array) -> Solution | None:
    """The least values of any policy, if only the `counted` states pay. None if they are unbounded."""
    sign = -1.0 * counted
    outcomes = dataclasses.replace(
        mdp.outcomes, reward=sign[mdp.outcomes.pair // mdp.num_actions] * mdp.outcomes.reward
    )
    try:
        negated = solve(dataclasses.replace(mdp, outcomes=outcomes, mean_reward=sign[:, None] * mdp.mean_reward))
    except InputError:
        return None
    return dataclasses.replace(negated, q=0 - negated.q, v=0 - negated.v, value=0 - negated.value)


def _spread(mdp: MDP, F: FunctionClass, init: QTable, shares: QTable | None, declared: np.ndarray | None) -> float:
    """The largest |f(s, a) − y| of any row, from the range of each pair and of each state's value."""
    allowed = np.asarray(mdp.allowed)
    values_of = Bellman.of(mdp, Use.BATCHES, shares).values
    if F.is_listed:
        extremes = []
        for _, block in F.listed().blocks(block_rows(mdp)):
            values = values_of(block)
            extremes.append((block.min(0), block.max(0), values.min(0), values.max(0)))
        least, most, least_value, most_value = map(np.array, zip(*extremes, strict=True))
        entries = np.stack([least.min(0), most.max(0)]).astype(np.float64)
        values = np.stack([least_value.min(0), most_value.max(0)])
    else:
        entry_range, value_range = F.value_ranges(allowed)
        entries = np.multiply.outer(entry_range, np.ones(mdp.shape))
        values = np.multiply.outer(value_range if shares is None else entry_range, np.ones(mdp.num_states))
    first = values_of(init)
    rows = jax.tree.map(lambda column: np.asarray(column)[np.asarray(mdp.outcomes.probability) > 0], mdp.outcomes)
    onward = mdp.gamma * ~rows.done
    low, high = (rows.reward, rows.reward) if declared is None else declared
    above = entries[1].ravel()[rows.pair] - low - onward * np.minimum(values[0], first)[rows.next_state]
    below = high + onward * np.maximum(values[1], first)[rows.next_state] - entries[0].ravel()[rows.pair]
    return float(np.maximum(above, below).max())


def block_rows(mdp: MDP) -> int:
    return power_of_two(2**20 / mdp.allowed.size, 1, 256)


def backups_of(mdp: MDP, tables: QStack, shares: QTable | None) -> QStack:
    """T f on the host. It compiles once for a model, whatever the number of tables."""
    backup = partial(visit_part, Bellman.__call__, Bellman.of(mdp, Use.BATCHES, shares))
    return in_padded_blocks(backup, block_rows(mdp), tables)


def norms(errors: QStack, rho: QTable) -> Float[np.ndarray, " _"]:
    return np.sqrt(np.square(errors).reshape(len(errors), -1) @ np.ravel(rho))
