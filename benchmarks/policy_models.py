"""Models with known values, and behaviours to log them under, for `benchmarks.policies`."""

import functools
from dataclasses import dataclass

import gymnasium
import jax
import numpy as np
from scipy import sparse, stats
from scipy.sparse.linalg import spsolve

import jfqi
from benchmarks.cases import Model

BEHAVIOURS = ("good", "poor", "set in its ways", "nearly optimal")
SIZES = (1, 4, 16)


def from_list(outcomes, gamma, start=None):
    """Each outcome is (state, action, next state, probability, reward, done)."""
    return jfqi.MDP.from_outcomes(*map(np.array, zip(*outcomes, strict=True)), gamma=gamma, start=start)


def inventory(capacity, most, demand, price, cost, holding, fee):
    """Order up to `most` units, then sell to a Poisson demand."""
    chances = stats.poisson.pmf(np.arange(4 * demand), demand)
    outcomes = []
    for stock, order, wanted in np.ndindex(capacity + 1, most + 1, len(chances)):
        held = min(stock + order, capacity)
        sold = min(held, wanted)
        profit = price * sold - cost * order - fee * (order > 0) - holding * (held - sold)
        outcomes.append((stock, order, held - sold, chances[wanted] / chances.sum(), profit, False))
    return from_list(outcomes, 0.95, np.arange(capacity + 1) == 0)


def maintenance(levels, wear, service, renewal, failure):
    """Run a machine that wears and may fail, service it, or replace it."""
    outcomes = []
    for level in range(levels):
        risk = 0.3 * (level / levels) ** 3
        output = 1 - 0.5 * level / levels
        outcomes += [
            (level, 0, level, (1 - risk) * (1 - wear), output, False),
            (level, 0, min(level + 1, levels - 1), (1 - risk) * wear, output, False),
            (level, 0, 0, risk, -failure, False),
            (level, 1, max(level - 3, 0), 0.7, -service, False),
            (level, 1, level, 0.3, -service, False),
            (level, 2, 0, 1.0, -renewal, False),
        ]
    return from_list(outcomes, 0.95)


def maze(side, slip, pit_cost, pits_end, gamma, seed):
    """From anywhere to a corner, among pits. Steps cost 1, and a fifth action only wastes 5."""
    is_pit = np.random.default_rng(seed).random(side * side) < 0.12
    is_pit[[0, -1]] = False
    outcomes = [(state, 4, state, 1.0, -5.0, False) for state in np.flatnonzero(~is_pit)]
    for state, action, turn in np.ndindex(side * side, 4, 3):
        step = [(-1, 0), (0, 1), (1, 0), (0, -1)][(action + turn - 1) % 4]
        target = np.clip(np.add(divmod(state, side), step), 0, side - 1) @ [side, 1]
        fate = (target, 10.0, True) if target == side * side - 1 else (target, -1.0, False)
        if is_pit[target]:
            fate = (0, -pit_cost, pits_end)
        if not is_pit[state]:
            outcomes.append((state, action, fate[0], 1 - slip if turn == 1 else slip / 2, *fate[1:]))
    return from_list(outcomes, gamma)


def noisy_random(seed, states, actions, branching, noise):
    """`random_sparse`, with each reward raised or lowered by `noise` at the toss of a coin."""
    o = jfqi.problems.random_sparse(jax.random.key(seed), states, actions, branching=branching).outcomes
    state, action, target, chance = (np.tile(x, 2) for x in (*np.divmod(o.pair, actions), o.next_state, o.probability))
    reward = np.append(o.reward - noise, o.reward + noise)
    return jfqi.MDP.from_outcomes(state, action, target, chance / 2, reward, gamma=0.9)


def toy_text(name, gamma, **options):
    return jfqi.MDP.from_gymnasium(gymnasium.make(name, **options), gamma=gamma)


# The rule's constants were chosen on these, and on ICU-Sepsis with other seeds than are reported.
TUNING = {
    "gridworld": lambda: jfqi.problems.gridworld(6, 6, slip=0.4, gamma=0.95),
    "maze": lambda: maze(14, 0.2, 30.0, False, 0.95, 0),
    "icy maze": lambda: maze(6, 0.6, 100.0, True, 0.99, 1),
    "dry maze": lambda: maze(8, 0.0, 100.0, False, 0.99, 2),
    "chain": lambda: jfqi.problems.chain(10, gamma=0.99),
    "random, 80 × 3": lambda: noisy_random(100, 80, 3, 3, 0.0),
    "noisy random, 30 × 8": lambda: noisy_random(101, 30, 8, 6, 2.0),
    "small shop": lambda: inventory(12, 5, 2, 5.0, 2.0, 0.3, 1.0),
    "pump": lambda: maintenance(10, 0.4, 1.0, 4.0, 15.0),
}
REPORTED = {
    "FrozenLake": lambda: toy_text("FrozenLake-v1", 0.99),
    "FrozenLake 8 × 8": lambda: toy_text("FrozenLake8x8-v1", 0.99),
    "Rainy Taxi": lambda: toy_text("Taxi-v4", 0.95, is_rainy=True),
    "CliffWalking": lambda: toy_text("CliffWalking-v1", 0.95),
    "Slippery CliffWalking": lambda: toy_text("CliffWalking-v1", 0.95, is_slippery=True),
    "Random": lambda: jfqi.problems.random_sparse(jax.random.key(1), 50, 4),
    "Random, noisy rewards": lambda: noisy_random(2, 100, 5, 4, 1.0),
    "Random, layered": lambda: jfqi.problems.random_layered(jax.random.key(3), 6, 20, 4, gamma=1.0),
    "Inventory": lambda: inventory(20, 8, 4, 4.0, 2.0, 0.2, 3.0),
    "Maintenance": lambda: maintenance(20, 0.5, 0.5, 5.0, 30.0),
}


@dataclass
class World:
    """A model, with true values by a direct sparse solve."""

    mdp: jfqi.MDP
    horizon: int = 100

    @functools.cached_property
    def exact(self):
        return Model.true(self.mdp)

    def value(self, policy):
        """Of actions [S] or probabilities [S, A]."""
        shares = np.eye(self.mdp.num_actions)[policy] if policy.ndim == 1 else policy
        return float(self.mdp.start @ policy_values(self.exact, shares))

    @functools.cached_property
    def best_q(self):
        return np.asarray(jfqi.solve(self.mdp).q)

    @functools.cached_property
    def best(self):
        return self.value(self.best_q.argmax(1))

    @functools.cached_property
    def lead(self):
        """Of the optimum over a random policy."""
        return self.best - self.value(np.full(self.mdp.shape, 1 / self.mdp.num_actions))

    def behaviour(self, name):
        """A habit, and a chance of acting at random instead."""
        S, A = self.mdp.shape
        rng = np.random.default_rng(0)
        ranking = np.argsort(-self.best_q, axis=1, kind="stable")
        habit, chance = {
            "good": (ranking[:, 0], 0.3),
            "poor": (rng.integers(A, size=S), 0.5),
            "set in its ways": (np.where(rng.random(S) < 0.3, ranking[:, 1], ranking[:, 0]), 0.05),
            "nearly optimal": (ranking[:, 0], 0.05),
        }[name]
        return (1 - chance) * np.eye(A)[habit] + chance / A

    def episodes(self, size):
        return size * max(self.mdp.num_states, 50)

    def log(self, behaviour, episodes, seed):
        return jfqi.rollout(jax.random.key(seed), self.mdp, behaviour, episodes, self.horizon)


def world(build):
    """Where nothing ends, episodes are cut sooner."""
    mdp = build()
    return World(mdp, 100 if mdp.outcomes.done.any() else 30)


def policy_values(model, shares):
    S, A = shares.shape
    mixer = sparse.csr_array((shares.ravel(), np.arange(S * A), np.arange(0, S * A + 1, A)))
    system = sparse.eye_array(S) - model.gamma * (mixer @ model.P)
    if system.nnz > S * S / 30:
        return np.linalg.solve(system.toarray(), mixer @ model.reward)
    return spsolve(system.tocsc(), mixer @ model.reward)
