"""The proof of the loss bound, evaluated one inequality at a time."""

import dataclasses
from typing import Any

import numpy as np

from jfqi._base import Array
from jfqi._model.mdp import MDP
from jfqi._theory.assumptions import Assumptions
from jfqi._theory.coverage import Coverage
from jfqi._theory.occupancy import discounted_visits
from jfqi._theory.reach import transition_matrix
from jfqi._theory.tables import on_allowed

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
    """The iterates f₀ … f_k, with each distinct one held once. Tables are 0 on pairs that cannot be played.

    Attributes:
        tables: The distinct iterates, `[M, S, A]`.
        backups: T of each.
        order: f_j is `tables[order[j]]`, `[k + 1]`.
    """

    tables: Array
    backups: Array
    order: Array

    def step_error(self, j: int) -> Array:
        """e_j = f_j − T f_{j−1}."""
        return self.tables[self.order[j]] - self.backups[self.order[j - 1]]


class Comparison:
    """The last iterate's greedy policy π beside an optimal one.

    Attributes:
        visits: d, the discounted visits of π, `[S]`; NaN if π never ends at γ = 1.
        regret: Each state's share of J* − J(π), by the performance-difference identity, `[S]`.
    """

    def __init__(self, mdp: MDP, optimum: Any, path: Path, policy: Array) -> None:
        self.mdp, self.path, self.q_star = mdp, path, on_allowed(mdp, optimum.q)
        self.policies, self.states = (policy, optimum.policy), np.arange(mdp.num_states)
        self.visits = discounted_visits(mdp, policy)[0].sum(1)
        self.regret = self.visits * (optimum.v - self.q_star[self.states, policy])
        self.gap = path.tables[path.order[-1]] - self.q_star
        self._reverse = transition_matrix(mdp).T

    def witness(self, table: Array) -> Array:
        """σ(s), an action at which |f − Q*| is at least |V_f − V*|(s), `[S]`."""
        return np.where(self.mdp.allowed, np.maximum(table, self.q_star), -np.inf).argmax(1)

    def exact_rungs(self, rho: Array, eta: Array, init_term: float) -> list[float]:
        """Rungs 0 to 5, which follow the weights of this very policy. `eta` `[k]` is under `rho`."""
        gamma, path = float(self.mdp.gamma), self.path
        own, best = (self._place(self.visits, policy) for policy in self.policies)
        weights, witnesses = own + best, [self.witness(table) for table in path.tables]
        rungs = [self.regret.sum(), ((own - best) * self.gap).sum(), (weights * abs(self.gap)).sum()]
        stepped, transferred, covered = 0.0, 0.0, rho > 0
        for j in range(len(eta), 0, -1):
            stepped += (weights * abs(path.step_error(j))).sum()
            if weights[~covered].any():
                transferred = np.inf
            transferred += np.sqrt((weights[covered] ** 2 / rho[covered]).sum()) * eta[j - 1]
            weights = self._place(gamma * (self._reverse @ weights.ravel()), witnesses[path.order[j - 1]])
            if weights.max() < np.finfo(np.float64).tiny:
                break
        first = (weights * abs(path.tables[path.order[0]] - self.q_star)).sum()
        return [*rungs, stepped + first, stepped + init_term, transferred + init_term]

    def norm_bound(self) -> float:
        """Σ γᵗ (‖f_k − Q*‖ under d_t × π* + the same under d_t × π), with a bound on the terms left out."""
        gamma, law, total = float(self.mdp.gamma), np.asarray(self.mdp.start, np.float64), 0.0
        squares = np.stack([self.gap[self.states, policy] ** 2 for policy in self.policies])
        largest = np.sqrt(squares.max(1)).sum()
        for time in range(_MOST_STEPS):
            total += gamma**time * np.sqrt(squares @ law).sum()
            law = self._reverse @ self._place(law, self.policies[0]).ravel()
            rest = gamma ** (time + 1) * np.sqrt(law.sum()) * largest / (1 - gamma)
            if rest <= 1e-9 * total:
                break
        return total + rest

    def _place(self, mass: Array, actions: Array) -> Array:
        table = np.zeros(self.mdp.shape)
        table[self.states, actions] = mass
        return table


def round_up(bound: float) -> float:
    """To three digits, so that a bound as printed is still a bound."""
    if not 0 < bound < np.inf:
        return bound
    unit = 10.0 ** (np.floor(np.log10(bound)) - 2)
    return np.ceil(bound / unit - 1e-9) * unit


def init_term(assumptions: Assumptions, gamma: float, iterations: int) -> float:
    """2 γᵏ D₀ / (1 − γ): what is left of the first iterate's error."""
    return np.inf if gamma == 1 else 2 * gamma**iterations * assumptions.init_error / (1 - gamma)


def coverage_rungs(coverage: Coverage, gamma: float, eta: Array) -> Array:
    """Rungs 6 and 7 without the `init_term`."""
    if gamma == 1 or coverage.upper == np.inf:
        return np.full(2, np.inf)
    times = np.arange(max(len(eta), len(coverage.per_step)))
    roots = np.sqrt(np.append(coverage.per_step, coverage.tail.upper))
    terms = gamma**times * roots[np.minimum(times, len(roots) - 1)]
    # G_i = Σ_{t ≥ i} γᵗ √c_t. The error e_j is felt only from time k − j on.
    felt = np.cumsum(terms[::-1])[::-1] + gamma ** len(times) * roots[-1] / (1 - gamma)
    at_worst = gamma**times * np.sqrt(coverage.upper) / (1 - gamma)
    return 2 * np.stack([felt, at_worst])[:, : len(eta)] @ eta[::-1]
