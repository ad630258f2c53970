"""What a guarantee needs to know about a model and a class, before any data is seen."""

from typing import Any

import numpy as np

from jfqi import bounds
from jfqi._base import EPS, Array, InputError, record
from jfqi._base.checks import as_delta
from jfqi._base.loops import power_of_two
from jfqi._base.precision import is_concrete
from jfqi._exact import check_closure, population_update
from jfqi._fqi.functions import first_table
from jfqi._model.mdp import MDP, require_mdp
from jfqi._model.planning import Solution
from jfqi._model.ranges import as_range
from jfqi._search.function_class import FunctionClass as StructuredClass
from jfqi._search.storage import as_class
from jfqi._theory.coverage import Coverage, concentrability
from jfqi._theory.tables import blocks, on_allowed, values_of

UNDISCOUNTED = "gamma is 1, and the bounds divide by 1 − gamma"


@record
class Assumptions:
    """The inputs of the guarantee, each measured on the model.

    Attributes:
        reward_range: The least and the greatest realised reward, `[2]`.
        value_range: Holds Q* and the value of every policy, `[2]`.
        spread: B, which bounds |f(s, a) − r − γ V_f′(s′)| over all members, targets and rows.
        init_error: D₀, which bounds sup |f₀ − Q*|.
        log_size: log N.
        holds_init: Whether f₀ is known to be a member.
        closure: As from `check_closure`, with ρ scaled to sum to 1.
        inherent_error: ε, the largest squared distance from T f′ to F, with f₀ among the f′.
        coverage: As from `concentrability`.
    """

    reward_range: Array
    value_range: Array
    spread: Array
    init_error: Array
    log_size: Array
    holds_init: Array
    closure: Any
    inherent_error: Array
    coverage: Coverage

    def radius(self, n: Array, delta: Array) -> bounds.Rates:
        """`bounds.radius` for n independent rows or episodes."""
        setting = {"spread": self.spread, "inherent_error": self.inherent_error, "holds_init": self.holds_init}
        return bounds.radius(self, n, delta=delta, **setting)

    def loss_bound(self, eta: Array, gamma: Array, iterations: int) -> Array:
        """`bounds.loss_bound`, but infinite at γ = 1, and an η that is infinite or NaN is passed on."""
        if gamma == 1 or self.coverage.upper == np.inf:
            return np.full(np.shape(eta), np.inf)[()]
        known, setting = np.isfinite(eta), {"concentrability": self.coverage.upper, "init_error": self.init_error}
        loss = bounds.loss_bound(np.where(known, eta, 0), gamma=gamma, iterations=iterations, **setting)
        return np.where(known, loss, eta)[()]


def check_inputs(mdp: MDP, F: Any, init: Array, delta: Array, *others: Any) -> tuple[Any, Array]:
    """The checked class and f₀, both on the host."""
    require_mdp(mdp)
    if not is_concrete(mdp, F, init, delta, others):
        raise InputError("The analysis branches on its values, so it cannot be traced; fqi and jfqi.bounds can.")
    as_delta(delta)
    F = as_class(F, mdp.shape)
    F = np.asanyarray(F.members)[: len(F)] if F.is_listed else F
    return F, on_allowed(mdp, first_table(init, mdp.allowed, mdp.labels))


def reward_range_of(mdp: MDP, declared: Any) -> Array:
    realised = np.asarray(mdp.outcomes.reward, np.float64)[np.asarray(mdp.outcomes.probability) > 0]
    low, high = realised.min(), realised.max()
    if declared is None:
        return np.array([low, high])
    declared = np.array(as_range("reward_range", declared))
    if declared[0] > low or declared[1] < high:
        raise InputError(f"reward_range is {declared.tolist()}, but the model pays from {low} to {high}; widen it.")
    return declared


def rounding_of(optimum: Solution) -> float:
    """Differences of values below this are rounding."""
    return 64 * EPS * abs(optimum.v).max()


def loss_of(optimum: Solution, value: Array) -> Array:
    """J* − J, which is exactly 0 for an optimal policy."""
    return np.where(optimum.value - value > rounding_of(optimum), optimum.value - value, 0)[()]


def best_fits(mdp: MDP, F: Any, targets: Array, rho: Array) -> Array:
    """The member nearest to the backup of each target, `[M, S, A]`."""
    # Runs of different lengths then share a compilation.
    padding = power_of_two(2 * len(targets) - 1, least=8) - len(targets)
    update = population_update(F, np.pad(targets, ((0, padding), (0, 0), (0, 0))), mdp, rho)
    return on_allowed(mdp, F[update.index[: len(targets)]] if update.q is None else update.q[: len(targets)])


def measure(
    mdp: MDP, F: Any, init: Array, rho: Array, reward_range: Array, init_distance: Array, mass: float = 1.0
) -> Assumptions:
    """The data's law is `mass` × `rho`. Under it, `init_distance` is the squared distance from T f₀ to F."""
    closure, gamma, (r_lo, r_hi) = check_closure(F, mdp, rho), float(mdp.gamma), reward_range
    entries, values, holds_init = _extremes(mdp, F, init)
    if (mdp.outcomes.expectation(mdp.outcomes.done) > 0).any():
        values.append(0.0)
    with np.errstate(divide="ignore"):
        for_ever = reward_range / np.where(reward_range == 0, 1, 1 - gamma)
    q_lo, q_hi = min(r_lo, for_ever[0]), max(r_hi, for_ever[1])
    return Assumptions(
        reward_range=reward_range,
        value_range=np.array([q_lo, q_hi]),
        spread=max(max(entries) - r_lo - gamma * min(values), r_hi + gamma * max(values) - min(entries)),
        init_error=max(init[mdp.allowed].max() - q_lo, q_hi - init[mdp.allowed].min()),
        log_size=np.float64(F.log_size if isinstance(F, StructuredClass) else np.log(len(F))),
        holds_init=np.bool_(holds_init),
        closure=closure,
        inherent_error=max(mass * closure.error, init_distance),
        coverage=concentrability(mdp, rho).scaled(mass),
    )


def _extremes(mdp: MDP, F: Any, init: Array) -> tuple[list[float], list[float], bool]:
    """Numbers that span the members' entries, numbers that span the targets' state values, and f₀ ∈ F."""

    def span(numbers: Array) -> list[float]:
        return [np.float64(numbers.min()), np.float64(numbers.max())]

    allowed, acts = np.asarray(mdp.allowed), ~np.asarray(mdp.terminal)
    entries, values, holds_init = [], span(values_of(mdp, init)[acts]), False
    if isinstance(F, StructuredClass):
        levels = span(np.asarray(F.levels))  # type: ignore[attr-defined]
        return levels, values + levels, False
    for _, block in blocks(mdp, F):
        entries += span(block.min(0)[allowed]) + span(block.max(0)[allowed])
        values += span(values_of(mdp, block)[:, acts])
        holds_init |= bool((block == init[None]).all((1, 2)).any())
    return entries, values, holds_init
