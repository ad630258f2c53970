"""The proof of the loss bound, evaluated one inequality at a time."""

import dataclasses

import numpy as np

from jfqi._base import Array, Float, InputError, Int
from jfqi._base.types import QStack, QTable
from jfqi._model.bellman import greedy, on_allowed
from jfqi._model.graphs import reachable_states, transition_matrix
from jfqi._model.mdp import MDP
from jfqi._planning.planning import Solution
from jfqi._theory.coverage import Coverage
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


class Comparison:
    """The last iterate's greedy policy π beside an optimal one.

    Attributes:
        visits: d, the discounted visits of π to each state; NaN if π never ends at γ = 1.
        regret: Each state's share of J* − J(π), by the performance-difference identity.
        gap: f_k − Q*.
    """

    def __init__(self, mdp: MDP, optimum: Solution, path: Path, policy: Int[Array, " S"]) -> None:
        self.mdp = mdp
        self.path = path
        self.q_star = on_allowed(optimum.q, mdp.allowed)
        self.policies = (policy, optimum.policy)
        self.states = np.arange(mdp.num_states)
        try:
            self.visits = np.asarray(occupancy(mdp, policy)).sum(1)
        except InputError:
            self.visits = np.full(mdp.num_states, np.nan)
        self.regret = self.visits * (optimum.v - self.q_star[self.states, policy])
        self.gap = path.tables[path.order[-1]] - self.q_star
        self._reverse = transition_matrix(mdp).T

    def witness(self, table: QTable) -> Int[Array, " S"]:
        """σ(s), an action at which |f − Q*| is at least |V_f − V*|(s)."""
        return greedy(np.maximum(table, self.q_star), self.mdp.allowed)

    def exact_rungs(self, rho: QTable, eta: Float[np.ndarray, " k"], init_term: float) -> list[float]:
        """Rungs 0 to 5, which follow the weights of this very policy. `eta` is under `rho`."""
        path = self.path
        own, best = (self._place(self.visits, policy) for policy in self.policies)
        weights = own + best
        rungs = [self.regret.sum(), ((own - best) * self.gap).sum(), (weights * abs(self.gap)).sum()]
        witnesses = [self.witness(table) for table in path.tables]
        covered = rho > 0
        stepped = transferred = 0.0
        for j in range(len(eta), 0, -1):
            before, after = path.order[j - 1 : j + 1]
            stepped += (weights * abs(path.tables[after] - path.backups[before])).sum()
            if weights[~covered].any():
                transferred = np.inf
            transferred += np.sqrt((weights[covered] ** 2 / rho[covered]).sum()) * eta[j - 1]
            weights = self._place(self.mdp.gamma * (self._reverse @ weights.ravel()), witnesses[before])
            if not weights.max() >= np.finfo(np.float64).tiny:
                break
        first = (weights * abs(path.tables[0] - self.q_star)).sum()
        return [*rungs, stepped + first, stepped + init_term, transferred + init_term]

    def norm_bound(self) -> float:
        """Σ γᵗ (‖f_k − Q*‖ under d_t × π* + the same under d_t × π), with a bound on the terms left out."""
        gamma = float(self.mdp.gamma)
        law = np.asarray(self.mdp.start, np.float64)
        squares = np.stack([self.gap[self.states, policy] ** 2 for policy in self.policies])
        largest = np.sqrt(squares[:, reachable_states(self.mdp)].max(1, initial=0)).sum()
        total = 0.0
        for time in range(_MOST_STEPS):
            total += gamma**time * np.sqrt(squares @ law).sum()
            law = self._reverse @ self._place(law, self.policies[0]).ravel()
            rest = gamma ** (time + 1) * np.sqrt(law.sum()) * largest / (1 - gamma)
            if rest <= 1e-9 * total:
                break
        return total + rest

    def _place(self, mass: Float[Array, " S"], actions: Int[Array, " S"]) -> Float[np.ndarray, "S A"]:
        table = np.zeros(self.mdp.shape)
        table[self.states, actions] = mass
        return table


def round_up(bound: float) -> float:
    """To three digits, so that a bound as printed is still a bound."""
    if not 0 < bound < np.inf:
        return bound
    unit = 10.0 ** (np.floor(np.log10(bound)) - 2)
    return np.ceil(bound / unit - 1e-9) * unit


def coverage_rungs(coverage: Coverage, gamma: float, eta: Float[np.ndarray, " k"]) -> Float[np.ndarray, " 2"]:
    """Rungs 6 and 7, without what is left of the first iterate's error."""
    if gamma == 1 or coverage.upper == np.inf:
        return np.full(2, np.inf)
    times = np.arange(max(len(eta), len(coverage.per_step)))
    roots = np.sqrt(np.append(coverage.per_step, coverage.tail.upper))
    terms = gamma**times * roots[np.minimum(times, len(roots) - 1)]
    # G_i = Σ_{t ≥ i} γᵗ √c_t. The error e_j is felt only from time k − j on.
    felt = np.cumsum(terms[::-1])[::-1] + gamma ** len(times) * roots[-1] / (1 - gamma)
    at_worst = gamma**times * np.sqrt(coverage.upper) / (1 - gamma)
    return 2 * np.stack([felt, at_worst])[:, : len(eta)] @ eta[::-1]
