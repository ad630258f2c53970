"""Classes that people build, on random and on real models. Each builder returns a model, a class, a log and γ."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import jfqi
from benchmarks.cases import Model, instance
from jfqi.regressors import MLP
from tests.instances import icu_sepsis

ROWS = 200_000


def model(name, seed=0, gamma=0.95):
    """A real model by its name, or a random one by its (S, A)."""
    if name == "FrozenLake":
        return jfqi.MDP.from_gymnasium(gymnasium.make("FrozenLake8x8-v1"), gamma=gamma)
    if name == "Taxi":
        taxi = max(key for key in gymnasium.registry if key.startswith("Taxi"))
        return jfqi.MDP.from_gymnasium(gymnasium.make(taxi), gamma=gamma)
    if name == "ICU-Sepsis":
        return icu_sepsis(gamma)[0]
    return jfqi.problems.random_sparse(jax.random.key(seed), *name, branching=8, gamma=gamma)


def with_log(mdp, F, seed):
    return mdp, F, jfqi.sample(jax.random.key(seed + 1), mdp, ROWS), float(mdp.gamma)


def optimal_table(mdp):
    return np.where(mdp.allowed, jfqi.solve(mdp).q, 0)


def linear(name, weights, members, seed=0):
    """Random features. The backup shrinks such a class into a small part of itself."""
    mdp = model(name, seed)
    features = np.random.default_rng(seed).standard_normal((*mdp.shape, weights), np.float32)
    return with_log(mdp, jfqi.linear_class(features, np.linspace(-1, 1, round(members ** (1 / weights)))), seed)


def smooth(name, weights, members, seed=0):
    """Features that the backup nearly keeps: a constant, Q*, and smoothed noise. The grid is centred on Q*."""
    mdp = model(name, seed)
    plain = Model.true(mdp)
    best = optimal_table(mdp)
    noise = np.random.default_rng(seed).standard_normal((mdp.num_states, weights - 2))
    for _ in range(8):
        noise = (noise + (plain.P @ noise).reshape(*mdp.shape, -1).mean(1)) / 2 if weights > 2 else noise
    noise = np.repeat(noise[:, None] / noise.std(0), mdp.num_actions, 1)
    features = np.dstack([best, best.std() * np.ones(mdp.shape), best.std() * noise]).astype(np.float32)
    levels = np.linspace(-1, 1, round(members ** (1 / weights)))
    return with_log(mdp, jfqi.linear_class(features, [1 + levels] + [levels] * (weights - 1)), seed)


def family(name, members, seed=0):
    """Q* of models that differ in their discount, in how often an action slips, and in a second reward."""
    mdp = model(name, seed)
    plain = Model.true(mdp)
    rng = np.random.default_rng(seed)
    reward = plain.reward.reshape(*mdp.shape, 1)
    bonus = reward.std() * rng.standard_normal(reward.shape)
    P = jnp.asarray(plain.P.toarray())

    @jax.jit
    def solve(gamma, slip, weight):
        def sweep(_, q):
            following = (P @ q.max(1)).reshape(q.shape)
            return reward + weight * bonus + gamma * (following + slip * (following.mean(1, keepdims=True) - following))

        return jax.lax.fori_loop(0, 60, sweep, jnp.zeros((*mdp.shape, gamma.shape[-1])))

    draws = rng.uniform([0.6, 0, -0.3], [0.9, 0.5, 0.3], (members, 3)).T[:, None, None]
    parts = [solve(*part) for part in np.array_split(draws, -(-members // 1000), -1)]
    return with_log(mdp, np.ascontiguousarray(np.concatenate(parts, -1).transpose(2, 0, 1)), seed)


def closed(name, seeds, seed=0):
    """The orbits of random tables, in float64."""
    mdp = model(name, seed, gamma=0.8)
    best = optimal_table(mdp)
    starts = best + best.std() * np.random.default_rng(seed).standard_normal((seeds, *mdp.shape))
    return with_log(mdp, jfqi.closed_class(mdp, starts), seed)


def grid(name, groups, members, seed=0):
    """States in groups by their optimal value, and a few levels for each group and action."""
    mdp = model(name, seed)
    best = optimal_table(mdp)
    group = np.argsort(np.argsort(best.max(1))) * groups // mdp.num_states
    levels = np.linspace(best.min(), best.max(), round(members ** (1 / (groups * mdp.num_actions))))
    stack = jfqi.GridClass(levels, group, mdp.num_actions).stack()
    return with_log(mdp, stack.astype(np.float32), seed)


def networks(episodes, members, seed=0):
    """The iterates of neural FQI on car on the hill, as `candidates` reduces them."""
    log = jfqi.problems.CarOnTheHill().log(jax.random.key(seed), episodes)
    fit = jfqi.fqi(MLP((32, 32), steps=20, seed=seed), log, 0.95, members, keep=True)
    found = jfqi.candidates(fit.iterates, log)
    return None, found.F, found.data, 0.95


def iterates(name, members, seed=0):
    """Value iteration's path with an error in each step, as trained functions on many states have."""
    mdp = model(name, seed)
    plain = Model.true(mdp)
    rng = np.random.default_rng(seed)
    F = np.zeros((members, *mdp.shape), np.float32)
    for step in range(1, members):
        F[step] = plain.backup(F[step - 1]).reshape(mdp.shape) + 0.1 * rng.standard_normal(mdp.shape, np.float32)
    return with_log(mdp, F, seed)


def synthetic(shape, kind, members, seed=0):
    """A class of `cases.instance`. The kind "random" is a Gaussian cloud, which has no structure to find."""
    mdp, F, data = instance(kind, members, *shape, seed=seed)
    return mdp, F, data, float(mdp.gamma)
