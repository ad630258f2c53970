"""What a guarantee needs to know about a model and a class, before any data is seen."""

from functools import partial

import numpy as np

from jfqi import bounds
from jfqi._base import ArrayLike, Float, InputError, Scalar, record
from jfqi._base.loops import in_padded_blocks, power_of_two
from jfqi._base.packing import Use
from jfqi._base.types import QStack, QTable
from jfqi._exact import check_closure
from jfqi._model.bellman import Bellman, on_allowed, state_values
from jfqi._model.mdp import MDP, as_rho
from jfqi._model.ranges import as_range, highest_return, lowest_return
from jfqi._search.closure import Closure
from jfqi._search.function_class import FunctionClass, visit_part
from jfqi._search.problem import Norm
from jfqi._theory.coverage import Coverage, coverage_of


@record
class Assumptions:
    """The inputs of the guarantee, each measured on the model.

    Attributes:
        reward_range: The least and the greatest realised reward.
        value_range: Holds Q* and the value of every policy.
        spread: B, which bounds |f(s, a) − r − γ V_f′(s′)| over all members, targets and rows.
        init_error: D₀, which bounds sup |f₀ − Q*|.
        log_size: log N.
        holds_init: Whether f₀ is a member.
        closure: As from `check_closure`, with ρ scaled to sum to 1.
        inherent_error: ε, the largest squared distance from T f′ to F, with f₀ among the f′.
        coverage: As from `concentrability`.
    """

    reward_range: Float[np.ndarray, " 2"]
    value_range: Float[np.ndarray, " 2"]
    spread: float
    init_error: float
    log_size: float
    holds_init: bool
    closure: Closure
    inherent_error: float
    coverage: Coverage

    def radius(self, n: ArrayLike, delta: ArrayLike) -> bounds.Rates:
        """`bounds.radius` for n independent rows or episodes."""
        return bounds.radius(
            self, n, spread=self.spread, inherent_error=self.inherent_error, delta=delta, holds_init=self.holds_init
        )

    def loss_bound(self, eta: Scalar, gamma: Scalar, iterations: int) -> np.ndarray:
        """`bounds.loss_bound`, but infinite at γ = 1, and an η that is infinite or NaN is passed on."""
        C = self.coverage.upper
        if gamma == 1 or np.isinf(C):
            return np.full(np.shape(eta), np.inf)[()]
        known = np.isfinite(eta)
        loss = bounds.loss_bound(
            np.where(known, eta, 0), concentrability=C, gamma=gamma, iterations=iterations, init_error=self.init_error
        )
        return np.where(known, loss, eta)[()]


def measure(mdp: MDP, F: FunctionClass, init: QTable, rho: QTable, rewards: Float[np.ndarray, " 2"]) -> Assumptions:
    """`rho` is the data's law, whose sum may be below 1, and `rewards` is the range of what it pays."""
    gamma = float(mdp.gamma)
    allowed = np.asarray(mdp.allowed)
    closure = check_closure(F, mdp, rho / rho.sum())

    def gap_to_class(table: QTable, weights: QTable) -> QTable:
        return on_allowed(np.asarray(F.nearest_now(table, Norm.of(weights, allowed)).q), allowed) - table

    entries, values = F.value_ranges(allowed)
    can_end = mdp.outcomes.expectation(mdp.outcomes.done).any()
    futures = gamma * np.concatenate([values, state_values(init, allowed)[allowed.any(1)], np.zeros(int(can_end))])
    least, most = rewards
    low = lowest_return(least, least, gamma)
    high = highest_return(most, most, gamma)
    init_gap = gap_to_class(backups_of(mdp, init[None])[0], rho)
    return Assumptions(
        reward_range=rewards,
        value_range=np.array([low, high]),
        spread=max(entries[1] - least - futures.min(), most + futures.max() - entries[0]),
        init_error=float(max(init[allowed].max() - low, high - init[allowed].min())),
        log_size=np.float64(F.log_size),
        holds_init=not gap_to_class(init, as_rho(mdp, None)[0]).any(),
        closure=closure,
        inherent_error=max(np.sum(rho) * float(closure.error), np.sum(rho * init_gap**2)),
        coverage=coverage_of(mdp, rho),
    )


def reward_range_of(mdp: MDP, declared: ArrayLike | None = None) -> Float[np.ndarray, " 2"]:
    realised = np.asarray(mdp.outcomes.reward, np.float64)[np.asarray(mdp.outcomes.probability) > 0]
    paid = (realised.min(), realised.max())
    span = paid if declared is None else as_range("reward_range", declared)
    if span[0] > paid[0] or span[1] < paid[1]:
        raise InputError(f"reward_range is {span}, but the model pays from {paid[0]} to {paid[1]}; widen it.")
    return np.array(span)


def block_rows(mdp: MDP) -> int:
    return power_of_two(2**22 / mdp.allowed.size, 1, 256)


def backups_of(mdp: MDP, tables: QStack) -> QStack:
    """T f on the host. It compiles once for a model, whatever the number of tables."""
    backup = partial(visit_part, Bellman.__call__, Bellman.of(mdp, Use.BATCHES))
    return in_padded_blocks(backup, block_rows(mdp), tables)


def norms(errors: QStack, rho: QTable) -> Float[np.ndarray, " _"]:
    return np.sqrt(np.square(errors).reshape(len(errors), -1) @ np.ravel(rho))
