"""Drawing logs from a model."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, ArrayLike, Flag, Float, Int, checks
from jfqi._base.loops import bucket, pad_rows, power_of_two, spoil, take, window
from jfqi._base.precision import as_array, entry_point, namespace, uniform, uniform_of
from jfqi._base.types import QTable
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP, as_rho, require_mdp
from jfqi._model.policy import PolicyLike, schedule_on

MAX_ROWS = 2**28
_MOST_STEPS_AT_ONCE = 32
_MOST_DRAWS_AT_ONCE = 2**22


@entry_point
def sample(key: Array, mdp: MDP, n: int, rho: ArrayLike | None = None) -> Dataset:
    """Draws n independent rows, with (s, a) ~ ρ. Works under `jit` and `vmap`.

    Args:
        key: A JAX random key.
        mdp: The model.
        n: The number of rows.
        rho: The law of the pairs, `[S, A]`; by default uniform over the allowed ones.
    """
    checks.require_key(key)
    require_mdp(mdp)
    n = _require_rows_fit(checks.as_count("n", n))
    law, valid = as_rho(mdp, rho)
    xp = namespace(mdp, law)
    mass = xp.cumsum(xp.asarray(law).ravel()[mdp.outcomes.pair] * mdp.outcomes.probability)
    return _rows(mdp, _draw(key, mass, n), valid=valid & mdp.valid)


@entry_point
def rollout(key: Array, mdp: MDP, policy: PolicyLike, episodes: int, horizon: int) -> Dataset:
    """Plays episodes from the start law. The number of rows is random, so this cannot be traced.

    Args:
        key: A JAX random key.
        mdp: The model.
        policy: As for `occupancy`: one policy, or one for each step.
        episodes: How many episodes to play. One that starts in a terminal state has no rows.
        horizon: The most rows in an episode. A cut there is not marked `done`.
    """
    checks.require_key(key)
    require_mdp(mdp)
    episodes = _require_rows_fit(checks.as_count("episodes", episodes))
    horizon = checks.as_count("horizon", horizon)
    first_key, key = jax.random.split(key)
    checks.require_concrete("rollout returns a random number of rows", key, mdp, policy)
    schedule = schedule_on(mdp, policy, horizon)
    most_steps = min(_MOST_STEPS_AT_ONCE, 2 * horizon - 1) if len(schedule) == 1 else 1
    state = np.asarray(_draw(first_key, np.cumsum(np.asarray(mdp.start), dtype=np.float64), episodes))
    running = np.flatnonzero(~np.asarray(mdp.terminal)[state])
    state = state[running].astype(np.int32)
    rows = [np.zeros(0, np.int32)]
    owners = [running[:0]]
    width = bucket(episodes)
    total = 0
    time = 0
    while time < horizon and len(running):
        if time < len(schedule):
            moves = jax.device_put(_Moves.of(mdp, schedule[time]))
        # Ended episodes are dropped in large steps, since each width is compiled.
        width = width // 16 if 256 <= width >= 16 * len(running) else width
        stride = power_of_two(min(most_steps, _MOST_DRAWS_AT_ONCE / width))
        state, drawn = map(np.asarray, _walk(key, time, pad_rows(state, width, -1), moves, stride))
        drawn = drawn[: horizon - time, : len(running)].T
        lane, step = np.nonzero(drawn >= 0)
        rows.append(drawn[lane, step])
        owners.append(running[lane])
        total = _require_rows_fit(total + len(lane))
        running = running[state[: len(running)] >= 0]
        state = state[state >= 0]
        time += stride
    episode = np.concatenate(owners)
    order = np.argsort(episode, kind="stable")
    return _rows(mdp, np.concatenate(rows)[order], episode[order])


class _Moves(NamedTuple):
    """The outcomes that a policy can meet, state by state.

    Attributes:
        edges: Where each state's outcomes start.
        mass: The running sum of their probabilities, from 0.
        outcome: The place of each in the model.
        following: Its next state; -1 for an ending.
    """

    edges: Int[Array, " S+1"]
    mass: Float[Array, " K+1"]
    outcome: Int[Array, " K"]
    following: Int[Array, " K"]

    @classmethod
    def of(cls, mdp: MDP, shares: QTable) -> _Moves:
        outcomes = jax.tree.map(np.asarray, mdp.outcomes)
        chance = np.ravel(shares)[outcomes.pair] * outcomes.probability
        possible = np.flatnonzero(chance).astype(np.int32)
        edges = np.searchsorted(outcomes.pair[possible] // mdp.num_actions, np.arange(mdp.num_states + 1))
        # Policies of similar support share a compilation. No edge leads to the padding.
        padded = pad_rows(possible, bucket(len(possible)))
        following = np.where(outcomes.done, -1, outcomes.next_state)[padded]
        return cls(edges.astype(np.int32), np.append(0.0, np.cumsum(chance[padded])), padded, following)


def _require_rows_fit(rows: int) -> int:
    checks.require_at_most("The number of rows", rows, MAX_ROWS, "Draw the log in parts.")
    return rows


def _rows(mdp: MDP, drawn: Array, episode: Array | None = None, valid: Flag = np.True_) -> Dataset:
    rows = jax.tree.map(lambda column: namespace(drawn, column).asarray(column).take(drawn), mdp.outcomes)
    state, action = divmod(rows.pair, mdp.num_actions)
    reward = spoil(valid, rows.reward)
    return Dataset(state, action, reward, rows.next_state, rows.done, episode, allowed=mdp.allowed, labels=mdp.labels)


def _draw(key: Array, mass: Float[Array, " K"], n: int) -> Int[Array, " n"]:
    """n indices from the law whose running sum is `mass`."""
    return as_array(_draw_padded(key, mass, np.int32(n), bucket(n)))[:n]


@partial(jax.jit, static_argnums=3)
def _draw_padded(key: Array, mass: Array, n: Array, size: int) -> Array:
    # Random bits depend on their position alone, so the first n draws do not depend on the padding.
    bits = jax.random.bits(key, (2 * size,), jnp.uint32)
    return jnp.searchsorted(mass, uniform_of(bits[:size], window(bits, n, size)) * mass[-1], side="right")


@partial(jax.jit, static_argnums=4)
def _walk(key: Array, time: Array, state: Array, moves: _Moves, steps: int) -> tuple[Array, Array]:
    """Steps every episode. A state or an outcome of -1 stands for an episode that has ended."""

    def step(state: Array, share: Array) -> tuple[Array, Array]:
        low = moves.edges[state]
        high = moves.edges[state + 1]
        point = moves.mass[low] + share * (moves.mass[high] - moves.mass[low])
        drawn = jnp.clip(jnp.searchsorted(moves.mass, point, side="right") - 1, low, high - 1)
        drawn = jnp.maximum(drawn, 0)
        return spoil(state >= 0, (take(moves.following, drawn), take(moves.outcome, drawn)))

    return lax.scan(step, state, uniform(jax.random.fold_in(key, time), (steps, len(state))))
