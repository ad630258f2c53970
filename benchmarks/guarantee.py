"""The rows that the sharp guarantee asks for, beside a simulation and the textbook; and its speed beside NumPy.

`python -m benchmarks.guarantee rows` or `speed` runs one part.
"""

import itertools
import sys
from unittest import mock

import gymnasium
import jax
import numpy as np

import jfqi
from benchmarks.harness import QUICK, measure, once, table
from jfqi import problems
from jfqi._sharp import rates
from jfqi._sharp.prover import Prover
from jfqi._sharp.steps import Steps
from tests import oracles

# The method was tuned on seed 100.
SEED = 0


def gym(name, gamma):
    return jfqi.MDP.from_gymnasium(gymnasium.make(name), gamma=gamma)


def rivals(mdp, count, seed):
    """Q* with Gaussian noise, whose scale is log-uniform from 0.1% to 30% of the largest value."""
    rng = np.random.default_rng(seed)
    optimum = jfqi.solve(mdp).q
    scales = np.abs(optimum).max() * np.exp(rng.uniform(np.log(1e-3), np.log(0.3), (count, 1, 1)))
    return optimum + scales * rng.standard_normal((count, *mdp.shape))


def path_and_rivals(mdp, length, count, seed):
    return jfqi.union(oracles.orbit(mdp, length), rivals(mdp, count, seed))


def orbits(mdp, length, count, seed):
    """The start of value iteration's paths from zero and from some rivals."""
    return jfqi.union(*(oracles.orbit(mdp, length, first) for first in (None, *rivals(mdp, count, seed))))


def local_rivals(mdp, count, seed):
    """Q* with the values of a few states redrawn. They come first, and so win on a log that misses those states."""
    rng = np.random.default_rng(seed)
    optimum = jfqi.solve(mdp).q
    redrawn = rng.random((count, mdp.num_states, 1)) < 0.02
    return optimum + redrawn * np.abs(optimum).max() * rng.standard_normal((count, *mdp.shape))


def instances(seed):
    """Name, model, class and iterations."""
    key = jax.random.key(seed)
    mdp = problems.chain(3, gamma=0.7)
    yield "Chain of 3, γ = 0.7; closed", mdp, jfqi.closed_class(mdp, rivals(mdp, 20, seed)), 30
    mdp = problems.chain(8, gamma=1)
    yield "Chain of 8, γ = 1; path and rivals", mdp, path_and_rivals(mdp, 10, 500, seed), 12
    mdp = problems.riverswim(gamma=0.95)
    yield "RiverSwim, γ = 0.95; path and rivals", mdp, path_and_rivals(mdp, 100, 500, seed), 100
    mdp = gym("FrozenLake-v1", 0.9)
    yield "FrozenLake, γ = 0.9; path and rivals", mdp, path_and_rivals(mdp, 60, 1000, seed), 60
    yield "FrozenLake, γ = 0.9; orbits", mdp, orbits(mdp, 50, 20, seed), 60
    mdp = gym("FrozenLake-v1", 0.99)
    yield "FrozenLake, γ = 0.99; path and rivals", mdp, path_and_rivals(mdp, 200, 1000, seed), 200
    mdp = gym(next(name for name in gymnasium.registry if name.startswith("Taxi-")), 0.9)
    yield "Taxi, γ = 0.9; path and rivals", mdp, path_and_rivals(mdp, 20, 100, seed), 25
    F = jfqi.union(local_rivals(mdp, 100, seed), oracles.orbit(mdp, 20))
    yield "Taxi, γ = 0.9; local rivals and path", mdp, F, 25
    mdp = problems.gridworld()
    yield "Gridworld, γ = 0.9; orbits", mdp, orbits(mdp, 20, 20, seed), 30
    mdp = problems.random_layered(key, 4, 4, 3, gamma=1)
    yield "Layered, γ = 1; closed", mdp, jfqi.closed_class(mdp, rivals(mdp, 100, seed)), 6
    yield "Layered, γ = 1; path and rivals", mdp, path_and_rivals(mdp, 5, 500, seed), 6
    mdp = problems.random_sparse(key, 8, 3, gamma=0.8)
    yield "Random, S = 8, γ = 0.8; path and rivals", mdp, path_and_rivals(mdp, 30, 400, seed), 30
    mdp = problems.random_sparse(key, 16, 4, gamma=0.9)
    yield "Random, S = 16, γ = 0.9; path and rivals", mdp, path_and_rivals(mdp, 50, 1000, seed), 50


def rows():
    row = table(
        "Rows for a loss of at most |J*| / 10 at δ = 0.05 (target: within 100x on each, and 20x as a geometric mean)",
        *("model and class", "members", "closed", "simulated", "its interval", "sharp", "ratio", "textbook"),
    )
    ratios = []
    for name, mdp, F, iterations in itertools.islice(instances(SEED), 1 if QUICK else None):
        loss = abs(jfqi.solve(mdp).value) / 10
        found = jfqi.sample_complexity(jax.random.key(SEED), F, mdp, loss, iterations=iterations)
        assert jfqi.guarantee(F, mdp, found.guaranteed, iterations=iterations).loss <= loss
        assert found.lower <= found.guaranteed, "the simulation contradicts the guarantee"
        ratios.append(found.guaranteed / found.observed)
        closed = "yes" if jfqi.check_closure(F, mdp).closed else "no"
        interval = f"{found.lower:,.0f} to {found.upper:,.0f}"
        textbook = f"{found.theory:.1e}" if found.theory < np.inf else "none suffice"
        sizes = (f"{found.observed:,.0f}", interval, f"{found.guaranteed:,.0f}")
        row(name, f"{len(F):,}", closed, *sizes, f"{ratios[-1]:.1f}", textbook)
    print(f"\nLargest ratio {max(ratios):.1f}; geometric mean {np.exp(np.mean(np.log(ratios))):.1f}")


def in_numpy():
    """The very same code, with no function compiled. Policies are still evaluated by jfqi."""
    plain = {"scores": rates.scores, "bernstein": rates.bernstein, "chernoff": rates.chernoff, "put": lambda x: x}
    return mock.patch.multiple(Steps, **{name: staticmethod(function) for name, function in plain.items()})


@jax.enable_x64()
def unscreened_seconds(F, mdp, n, iterations):
    """Chernoff's bound in NumPy on every step of every opened target, with no first pass: scaled from 8 targets."""
    with in_numpy():
        prover = Prover(F, mdp, iterations, mdp.allowed / mdp.allowed.sum(), None, None, int)
        prover.cut(int(np.min(n)), 0.05)
        opened = np.flatnonzero(prover.steps.census.any(1))
        seconds, _ = once(lambda: [prover.steps.refine(target) for target in opened[:8]])
    return seconds * len(opened) / len(opened[:8])


def speed():
    members = 120 if QUICK else 10_000
    row = table(
        f"The guarantee for {members:,} members on FrozenLake at γ = 0.9 (target: 5 s, and 5x NumPy)",
        *(
            "sizes n",
            "jfqi s",
            "first call s",
            "the same code in NumPy s",
            "ratio",
            "without the first pass, scaled s",
            "ratio",
        ),
    )
    mdp = gym("FrozenLake-v1", 0.9)
    F = path_and_rivals(mdp, 60, members - 60, SEED)
    for name, n in (("1e6", 10**6), ("1e4", 10**4), ("ten, from 1e4 to 1e7", np.logspace(4, 7, 10).round())):
        timing = measure(lambda n=n: jfqi.guarantee(F, mdp, n, iterations=60))
        with in_numpy():
            seconds, peer = once(lambda n=n: jfqi.guarantee(F, mdp, n, iterations=60))
        np.testing.assert_allclose(peer.loss, timing.result.loss)
        plain = unscreened_seconds(F, mdp, n, 60)
        row(name, timing.best, timing.first, seconds, seconds / timing.best, plain, plain / timing.best)


if __name__ == "__main__":
    for part in [part for part in (rows, speed) if part.__name__ in sys.argv] or (rows, speed):
        part()
