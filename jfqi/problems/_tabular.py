"""Small finite models."""

import jax
import numpy as np

from jfqi._base import Array, ArrayLike
from jfqi._base.checks import as_count, as_scalar, require, require_key
from jfqi._base.precision import in_float64, namespace, uniform
from jfqi._model.mdp import MDP, require_table_fits


def gridworld(rows: int = 4, columns: int = 4, *, slip: float = 0.1, gamma: ArrayLike = 0.9) -> MDP:
    """Walk from the top-left cell to the bottom-right one, which pays 1 and ends the episode.

    Actions are up, right, down and left. With probability `slip` a step goes sideways; walls hold.
    """
    rows = as_count("rows", rows)
    columns = as_count("columns", columns)
    size, _ = require_table_fits((rows * columns, 4))
    require(size > 1, lambda: "A gridworld needs at least two cells.")
    state, action, turn = np.indices((size - 1, 4, 3)).reshape(3, -1)
    heading = (action + turn - 1) % 4
    row = np.clip(state // columns + np.array([-1, 0, 1, 0])[heading], 0, rows - 1)
    column = np.clip(state % columns + np.array([0, 1, 0, -1])[heading], 0, columns - 1)
    target = row * columns + column
    probability = as_scalar("slip", slip, 0, 1) * np.array([0.5, -1, 0.5])[turn] + (turn == 1)
    return MDP.from_outcomes(state, action, target, probability, target == size - 1, gamma=gamma, start=_first(size))


def chain(length: int = 6, *, slip: float = 0.1, gamma: ArrayLike = 0.9) -> MDP:
    """Action 0 pays 0.1 and ends. Action 1 moves on, and pays 1 and ends after the last state.

    With probability `slip`, action 1 ends the episode with nothing instead. No state is visited twice, so
    the chain has finite classes that are closed.
    """
    length = as_count("length", length)
    slip = as_scalar("slip", slip, 0, 1)
    state, kind = np.indices((length, 3)).reshape(2, -1)
    onward = kind == 1
    last = state == length - 1
    probability = np.array([1, 1 - slip, slip])[kind]
    reward = 0.1 * (kind == 0) + (onward & last)
    done = ~onward | last
    target = state + ~done
    return MDP.from_outcomes(state, kind > 0, target, probability, reward, done, gamma=gamma, start=_first(length))


def riverswim(length: int = 6, *, gamma: ArrayLike = 0.99) -> MDP:
    """RiverSwim: drifting left (action 0) pays 5 at the mouth; holding on at the source pays 10,000.

    Swimming right (action 1) gains a state with probability 0.3 and loses one with 0.1, or 0.7 at the source.
    """
    length = as_count("length", length, least=2)
    state, kind = np.indices((length, 4)).reshape(2, -1)
    source = state == length - 1
    target = np.clip(state + np.array([-1, -1, 0, 1])[kind], 0, length - 1)
    probability = np.where(source, np.array([1, 0.7, 0, 0.3])[kind], np.array([1, 0.1, 0.6, 0.3])[kind])
    reward = 5.0 * ((state == 0) & (kind == 0)) + 10_000.0 * (source & (kind == 3))
    return MDP.from_outcomes(state, kind > 0, target, probability, reward, gamma=gamma, start=_first(length))


def random_walk(length: int = 5, *, gamma: ArrayLike = 1.0) -> MDP:
    """Sutton and Barto's walk: from the middle, step left or right evenly. Leaving on the right pays 1."""
    length = as_count("length", length)
    state, right = np.indices((length, 2)).reshape(2, -1)
    target = state + 2 * right - 1
    inside = np.clip(target, 0, length - 1)
    start = np.arange(length) == length // 2
    half = np.full(len(state), 0.5)
    return MDP.from_outcomes(
        state, 0 * state, inside, half, target == length, target != inside, gamma=gamma, start=start
    )


@in_float64
def random_sparse(key: Array, num_states: int, num_actions: int, *, branching: int = 4, gamma: ArrayLike = 0.9) -> MDP:
    """Each pair pays a uniform reward in [0, 1] and has `branching` random successors. Maps over keys."""
    shape = require_table_fits((num_states, num_actions))
    state, action, spot, probability, reward = _random_outcomes(key, shape, branching)
    target = (spot * shape[0]).astype(np.int32)
    return MDP.from_outcomes(state, action, target, probability, reward, gamma=gamma, shape=shape)


@in_float64
def random_layered(
    key: Array, layers: int, width: int, num_actions: int, *, branching: int = 4, gamma: ArrayLike = 0.9
) -> MDP:
    """Like `random_sparse`, but episodes start in the first layer, move one layer on, and end after the last."""
    layers = as_count("layers", layers)
    width = as_count("width", width)
    shape = require_table_fits((layers * width, num_actions))
    state, action, spot, probability, reward = _random_outcomes(key, shape, branching)
    target = np.minimum(state // width + 1, layers - 1) * width + (spot * width).astype(np.int32)
    done = state // width == layers - 1
    start = (np.arange(shape[0]) < width) / width
    return MDP.from_outcomes(state, action, target, probability, reward, done, gamma=gamma, start=start, shape=shape)


def _random_outcomes(key: Array, shape: tuple[int, int], branching: int) -> tuple[Array, ...]:
    require_key(key)
    size = (*shape, as_count("branching", branching))
    draws = jax.jit(uniform, static_argnums=1)(key, (3, *size))
    xp = namespace(draws)
    spot, weight, reward = xp.asarray(draws)
    weight = -xp.log1p(-weight)
    probability = weight / weight.sum(-1, keepdims=True)
    state, action, _ = np.indices(size).reshape(3, -1)
    return state, action, spot.ravel(), probability.ravel(), xp.broadcast_to(reward[..., :1], size).ravel()


def _first(states: int) -> Array:
    return np.arange(states) == 0
