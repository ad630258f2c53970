"""Drawing logs from a model."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base.checks import as_count, require_key
from jfqi._base.loops import bucket
from jfqi._base.precision import Array, float64, is_concrete, namespace, uniform
from jfqi._model.bellman import require_mdp
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP, as_policy, as_rho
from jfqi._model.outcomes import Outcomes

MAX_ROWS = 2**28
_STEPS_AT_ONCE = 32


@float64
def sample(key: Array, mdp: MDP, n: int, rho: Array = None) -> Dataset:
    """Draws n independent rows, with (s, a) ~ ρ. Works under `jit` and `vmap`.

    Args:
        key: A JAX random key.
        mdp: The model.
        n: The number of rows.
        rho: The law of the pairs, `[S, A]`; by default uniform over the allowed ones.
    """
    require_key(key)
    require_mdp(mdp)
    n = _require_rows_fit(as_count("n", n))
    rho, valid = as_rho(mdp, rho)
    xp = namespace(mdp, rho)
    mass = xp.cumsum(xp.asarray(rho).ravel()[mdp.outcomes.pair] * mdp.outcomes.probability)
    drawn = _draw(key, mass, n)
    xp = namespace(drawn)
    outcomes, drawn = jax.tree.map(xp.asarray, (mdp.outcomes, drawn))
    return _rows(outcomes, drawn, mdp.allowed, valid=valid & (mdp.gamma == mdp.gamma))


@float64
def rollout(key: Array, mdp: MDP, policy: Array, episodes: int, horizon: int) -> Dataset:
    """Plays episodes from the start law. The number of rows is random, so this cannot be traced.

    Args:
        key: A JAX random key.
        mdp: The model.
        policy: Actions `[S]`, or probabilities `[S, A]`.
        episodes: How many episodes to play. One that starts in a terminal state has no rows.
        horizon: The most rows in an episode. A cut there is not marked `done`.
    """
    require_key(key)
    require_mdp(mdp)
    episodes, horizon = _require_rows_fit(as_count("episodes", episodes)), as_count("horizon", horizon)
    first_key, key = jax.random.split(key)
    if not is_concrete(key, mdp, policy):
        raise ValueError("rollout returns a random number of rows, so it cannot be traced; `sample` can.")
    policy, _ = as_policy(mdp, policy)
    outcomes = jax.tree.map(np.asarray, mdp.outcomes)
    state_of, action_of = np.divmod(outcomes.pair, mdp.num_actions)
    share = policy[state_of] == action_of if policy.ndim == 1 else policy[state_of, action_of]
    possible = np.flatnonzero(share * outcomes.probability)
    edges = np.searchsorted(state_of[possible], np.arange(mdp.num_states + 1)).astype(np.int32)
    mass = np.concatenate([[0.0], np.cumsum((share * outcomes.probability)[possible])])
    following = np.where(outcomes.done, -1, outcomes.next_state)[possible]
    tables = jax.device_put((edges, mass, following))

    state = np.asarray(_draw(first_key, np.cumsum(np.asarray(mdp.start), dtype=np.float64), episodes))
    running = np.flatnonzero(~np.asarray(mdp.terminal)[state])
    state, rows, owners = state[running].astype(np.int32), [], []
    width, total = bucket(episodes), 0
    for time in range(0, horizon, _STEPS_AT_ONCE):
        # Ended episodes are dropped in large steps, since each width is compiled.
        width = width // 16 if 256 <= width >= 16 * len(running) else width
        padded = np.pad(state, (0, width - len(state)), constant_values=-1)
        state, drawn = map(np.asarray, _walk(key, time, padded, *tables))
        drawn = drawn[: horizon - time, : len(running)].T
        lane, step = np.nonzero(drawn >= 0)
        rows.append(possible[drawn[lane, step]])
        owners.append(running[lane])
        total = _require_rows_fit(total + len(lane))
        running, state = running[state[: len(running)] >= 0], state[state >= 0]
        if len(running) == 0:
            break
    episode = np.concatenate(owners)
    order = np.argsort(episode, kind="stable")
    return _rows(outcomes, np.concatenate(rows)[order], mdp.allowed, episode[order])


def _require_rows_fit(rows: int) -> int:
    if rows > MAX_ROWS:
        raise ValueError(f"A log of {rows:,} rows is over the limit of {MAX_ROWS:,}; draw it in parts.")
    return rows


def _rows(outcomes: Outcomes, drawn: Array, allowed: Array, episode: Array = None, valid: Array = True) -> Dataset:
    state, action = divmod(outcomes.pair.take(drawn), outcomes.shape[1])
    reward = namespace(drawn, valid).where(valid, outcomes.reward.take(drawn), np.nan)
    next_state, done = outcomes.next_state.take(drawn), outcomes.done.take(drawn)
    return Dataset(state, action, reward, next_state, done, episode, allowed=allowed)


@partial(jax.jit, static_argnums=2)
def _draw(key: Array, mass: Array, n: int) -> Array:
    """n indices from the law whose running sum is `mass`."""
    return jnp.searchsorted(mass, uniform(key, (n,)) * mass[-1], side="right")


@jax.jit
def _walk(key: Array, time: Array, state: Array, edges: Array, mass: Array, following: Array) -> Array:
    """Steps every episode. A state or an outcome of -1 stands for an episode that has ended."""

    def step(state: Array, share: Array) -> tuple[Array, Array]:
        low, high = edges[state], edges[state + 1]
        point = mass[low] + share * (mass[high] - mass[low])
        drawn = jnp.clip(jnp.searchsorted(mass, point, side="right") - 1, low, high - 1)
        return jnp.where(state < 0, -1, following[drawn]), jnp.where(state < 0, -1, drawn)

    return lax.scan(step, state, uniform(jax.random.fold_in(key, time), (_STEPS_AT_ONCE, len(state))))
