"""The proof of the loss bound, evaluated one inequality at a time."""

import dataclasses
from abc import ABC, abstractmethod

import numpy as np

from jfqi import bounds
from jfqi._base import Array, Float, InputError, Int, Scalar
from jfqi._base.types import QStack, QTable, Values
from jfqi._model.bellman import expected_values, greedy, on_allowed
from jfqi._model.graphs import reachable_states, transition_matrix
from jfqi._model.mdp import MDP
from jfqi._model.policy import as_shares
from jfqi._planning.planning import Solution, evaluate, loss_of
from jfqi._search.function_class import FunctionClass
from jfqi._theory.assumptions import Assumptions, block_rows, worst_policy
from jfqi._theory.occupancy import occupancy

# What each rung gives up, compared with the one below it.
RUNGS = (
    "the true loss",
    "the policy is greedy for the last iterate",
    "errors lose their signs",
    "errors are traced back through each iteration",
    "the first iterate may be as wrong as the range allows",
    "errors are measured under the data's law",
    "the worst policy at each time",
    "the worst time",
    "the worst target in the class",
    "the worst log, up to probability delta",
    "the slow rate alone",
)
_MOST_STEPS = 2**14


@dataclasses.dataclass(frozen=True)
class Path:
    """The iterates until they repeat, 0 on barred pairs, with their backups. f_j is `tables[order[j]]`."""

    tables: QStack
    backups: QStack
    order: Int[np.ndarray, " k+1"]

    @property
    def last(self) -> QTable:
        return self.tables[self.order[-1]]


class Comparison(ABC):
    """The last iterate beside the function that FQI aims at: Q*, or Q^π.

    Attributes:
        gap: f_k minus that function.
        value: What the run's answer is worth, or what it estimates.
        loss: How far that is from the truth.
        regret: Each state's share of it.
        signed: Weights on `gap` whose sum is at least as large as the loss; NaN if there are none.
        weights: Weights on |`gap`| that are at least as large as those.
    """

    value: Scalar
    loss: Scalar
    regret: Values
    signed: QTable
    weights: QTable

    def __init__(self, mdp: MDP, truth: Solution, path: Path) -> None:
        self.mdp = mdp
        self.path = path
        self.truth = truth
        self.aim = on_allowed(self.truth.q, mdp.allowed)
        self.gap = path.last - self.aim
        self._reverse = transition_matrix(mdp).T

    @abstractmethod
    def witness(self, table: QTable) -> QTable:
        """A policy under which the mean of |f − aim| is at least the gap between their state values."""

    @abstractmethod
    def norm_bound(self) -> Scalar:
        """A bound on the loss by norms of `gap`, under the laws that matter."""

    @abstractmethod
    def sup_bound(self) -> Scalar:
        """A bound on the loss by sup |`gap`|."""

    @abstractmethod
    def worst_loss(self, F: FunctionClass | None) -> Scalar:
        """The loss from which a bound says nothing."""

    def exact_rungs(self, rho: QTable, eta: Float[np.ndarray, " k"], init_term: float) -> list[Scalar]:
        """Rungs 0 to 5, which follow the weights of this very policy. `eta` is under `rho`."""
        path = self.path
        weights = self.weights
        rungs = [abs(self.regret.sum()), abs((self.signed * self.gap).sum()), (weights * np.abs(self.gap)).sum()]
        witnesses = [self.witness(table) for table in path.tables]
        covered = rho > 0
        stepped: Scalar = 0.0
        transferred: Scalar = 0.0
        for j in range(len(eta), 0, -1):
            before, after = path.order[j - 1 : j + 1]
            stepped += (weights * np.abs(path.tables[after] - path.backups[before])).sum()
            if weights[~covered].any():
                transferred = np.inf
            transferred += np.sqrt((weights[covered] ** 2 / rho[covered]).sum()) * eta[j - 1]
            weights = self.mdp.gamma * (self._reverse @ weights.ravel())[:, None] * witnesses[before]
            if not weights.max() >= np.finfo(np.float64).tiny:
                break
        first = (weights * np.abs(path.tables[0] - self.aim)).sum()
        return [*rungs, stepped + first, stepped + init_term, transferred + init_term]


class Control(Comparison):
    """The last iterate's greedy policy π beside an optimal one, by the performance-difference identity."""

    def __init__(self, mdp: MDP, truth: Solution, path: Path, policy: Int[Array, " S"]) -> None:
        super().__init__(mdp, truth, path)
        self._own, self._best = (as_shares(np.asarray(one), mdp.num_actions) for one in (policy, self.truth.policy))
        evaluation = evaluate(mdp, policy)
        self.value = evaluation.value
        self.loss = loss_of(mdp, self.truth, evaluation.v)
        try:
            visits = np.asarray(occupancy(mdp, policy)).sum(1)
        except InputError:
            # At γ = 1 the identity needs a policy that ends.
            visits = np.full(mdp.num_states, np.nan)
        self.regret = visits * (self.truth.v - expected_values(self.aim, self._own))
        self.signed = visits[:, None] * (self._own - self._best)
        self.weights = visits[:, None] * (self._own + self._best)

    def witness(self, table: QTable) -> QTable:
        return as_shares(greedy(np.maximum(table, self.aim), self.mdp.allowed), self.mdp.num_actions)

    def norm_bound(self) -> Scalar:
        """Σ γᵗ (‖f_k − Q*‖ under d_t × π* + the same under d_t × π), with a bound on the terms left out."""
        gamma = float(self.mdp.gamma)
        if gamma == 1:
            return np.inf
        law = np.asarray(self.mdp.start, np.float64)
        squares = np.stack([expected_values(self.gap**2, shares) for shares in (self._own, self._best)])
        largest = np.sqrt(squares[:, reachable_states(self.mdp)].max(1, initial=0)).sum()
        onward = self._reverse[:, np.flatnonzero(self._own)]
        total = 0.0
        for time in range(_MOST_STEPS):
            total += gamma**time * np.sqrt(squares @ law).sum()
            law = onward @ law
            rest = gamma ** (time + 1) * np.sqrt(law.sum()) * largest / (1 - gamma)
            if rest <= 1e-9 * total:
                break
        return total + rest

    def sup_bound(self) -> Scalar:
        return bounds.singh_yee_q(np.abs(self.gap).max(), self.mdp.gamma) if self.mdp.gamma < 1 else np.inf

    def worst_loss(self, F: FunctionClass | None) -> Scalar:
        """That of the worst policy. A state that is never reached has no say."""
        reachable = np.isin(np.arange(self.mdp.num_states), reachable_states(self.mdp))
        worst = worst_policy(self.mdp, reachable)
        return np.inf if worst is None else loss_of(self.mdp, self.truth, worst.v)


class Prediction(Comparison):
    """The last iterate's estimate of a fixed policy's value, beside the true one."""

    def __init__(self, mdp: MDP, truth: Solution, path: Path, shares: QTable) -> None:
        super().__init__(mdp, truth, path)
        self._shares = shares
        self.signed = self.weights = mdp.start[:, None] * shares
        self.value = (self.weights * path.last).sum()
        self.regret = (self.weights * self.gap).sum(1)
        self.loss = abs(self.regret.sum())

    def witness(self, table: QTable) -> QTable:
        return self._shares

    def norm_bound(self) -> Scalar:
        return np.sqrt((self.weights * self.gap**2).sum())

    def sup_bound(self) -> Scalar:
        return np.abs(self.gap).max()

    def worst_loss(self, F: FunctionClass | None) -> Scalar:
        """The error of the worst member's estimate."""
        if F is None:
            return np.inf
        if F.is_listed:
            blocks = F.listed().blocks(block_rows(self.mdp))
            estimates = np.concatenate([expected_values(block, self.weights).sum(1) for _, block in blocks])
        else:
            estimates = np.multiply(self.weights.sum(), F.value_ranges(np.asarray(self.mdp.allowed))[0])
        return abs(estimates - self.truth.value).max()


def round_up(bound: float) -> float:
    """To three digits, so that a bound as printed is still a bound."""
    if not 0 < bound < np.inf:
        return bound
    unit = 10.0 ** (np.floor(np.log10(bound)) - 2)
    return np.ceil(bound / unit - 1e-9) * unit


def coverage_rungs(known: Assumptions, gamma: float, eta: Float[np.ndarray, " k"]) -> Float[np.ndarray, " 2"]:
    """Rungs 6 and 7, without what is left of the first iterate's error."""
    if known.gain(gamma, len(eta)) == np.inf:
        return np.full(2, np.inf)
    survival = known.survival(gamma)
    at_each_time = known.felt(gamma, (survival * known.coverage.by_time).root()).terms(len(eta))
    at_worst = np.sqrt(known.coverage.upper) * known.felt(gamma, survival.root()).terms(len(eta))
    return np.stack([at_each_time, at_worst]) @ eta[::-1]


def discounted_bound(known: Assumptions, gamma: float, iterations: int, eta: Scalar) -> Scalar:
    """Rung 6 with η in place of each η_j, and with all that the ending of episodes takes off."""
    survival = known.coverage.survival
    gain = known.felt(gamma, (survival * known.coverage.by_time).root()).total(iterations)
    return gain * eta + known.init_term(gamma, iterations, survival)
