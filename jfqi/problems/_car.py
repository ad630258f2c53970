"""Car on the hill (Ernst, Geurts and Wehenkel, 2005)."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, ArrayLike, Bool, Float, InputError, checks
from jfqi._base.loops import in_padded_blocks, spoil
from jfqi._base.precision import entry_point, in_float64
from jfqi._model.data import Dataset
from jfqi._model.labels import Labels
from jfqi._model.policy import PolicyLike, as_policy

MAX_EPISODES = 2**20
_FORCE = 4.0
_GRAVITY = 9.81
_EULER_STEPS = 100
_EULER_TIME = 0.001
# A reward after this many steps is worth less than 3e-7.
_SCORED_STEPS = 300
_LANES = 256


class CarOnTheHill:
    """A car too weak to climb the hill on its right must first back up the slope on its left.

    A state is (position, speed). Action 0 pushes left and action 1 right. Passing position 1 pays 1; passing
    position -1 or a speed of 3 pays -1. Both end the episode, and every other step pays 0.

    >>> CarOnTheHill().step([[0.99, 2.0]], [1])[1].tolist()
    [1.0]
    """

    gamma = 0.95

    @property
    def starts(self) -> Float[Array, "289 2"]:
        """The 17 × 17 states over which a policy is scored."""
        return (np.indices((17, 17)).reshape(2, -1).T - 8) * np.array([[0.125, 0.375]])

    @entry_point
    def step(
        self, states: ArrayLike, actions: ArrayLike
    ) -> tuple[Float[Array, "m 2"], Float[Array, " m"], Bool[Array, " m"]]:
        """The next states, rewards and endings, 0.1 s later. Works under `jit` and `vmap`."""
        states = checks.as_numbers("states", states, np.float64)
        actions = checks.as_ids("actions", actions)
        if states.ndim != 2 or states.shape[1] != 2:
            raise InputError(f"states has shape {states.shape}, but must be (position, speed), [m, 2].")
        checks.require_shape("actions", actions, states.shape[:1], "one for each state, [m]")
        valid = checks.require_finite("states", states) & checks.require_ids("actions", actions, 2)
        return spoil(valid, _step(jnp.column_stack([states, actions])))

    @in_float64
    def log(self, key: Array, episodes: int = 1000) -> Dataset:
        """Episodes of random actions from rest at the bottom of the hill, each played to its end."""
        episodes = checks.as_count("episodes", episodes)
        checks.require_at_most("episodes", episodes, MAX_EPISODES)
        checks.require_concrete("The log has a random number of rows", key)
        rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), jnp.uint32)))
        steps = self._play(np.tile([-0.5, 0.0], (episodes, 1)), lambda states: rng.integers(2, size=len(states)))
        columns = [np.concatenate(column) for column in zip(*steps, strict=True)]
        order = np.argsort(columns[-1], kind="stable")
        return Dataset(*(column[order] for column in columns))

    @in_float64
    def score(self, policy: PolicyLike) -> float:
        """The mean discounted return from `starts` of a `Fit`, or of a function from states to actions.

        The optimal policy scores 0.360.
        """
        rule = as_policy(policy)

        def act(states: Array) -> Array:
            actions = rule.choices(states, Labels(), num_actions=2)
            checks.require_shape("What the policy returns", actions, (len(states),), "one action for each state, [m]")
            return actions

        steps = zip(range(_SCORED_STEPS), self._play(self.starts, act), strict=False)
        return float(sum(self.gamma**time * rows[2].sum() for time, rows in steps) / len(self.starts))

    def _play(self, states: Array, act: Callable[[Array], Array]) -> Iterator[tuple[Array, ...]]:
        """For each time, the columns of a `Dataset` for the episodes that still run."""
        episode = np.arange(len(states))
        while len(states):
            actions = act(states)
            following, reward, done = in_padded_blocks(_step, _LANES, np.column_stack([states, actions]))
            yield states, actions, reward, following, done, episode
            states = following[~done]
            episode = episode[~done]


@jax.jit
def _step(rows: Float[Array, "m 3"]) -> tuple[Array, Array, Array]:
    """From rows of position, speed and action."""
    force = jnp.where(rows[:, 2] == 1, _FORCE, -_FORCE)

    def euler(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        position, speed = state
        # The hill is p² + p for p < 0, and p / sqrt(1 + 5 p²) beyond.
        flattening = lax.rsqrt(1 + 5 * position**2)
        slope = jnp.where(position < 0, 2 * position + 1, flattening**3)
        bend = jnp.where(position < 0, 2, -15 * position * flattening**5)
        acceleration = (force - _GRAVITY * slope - speed**2 * slope * bend) / (1 + slope**2)
        return position + _EULER_TIME * speed, speed + _EULER_TIME * acceleration

    position, speed = lax.fori_loop(np.int32(0), np.int32(_EULER_STEPS), euler, (rows[:, 0], rows[:, 1]))
    reward = jnp.where((position < -1) | (abs(speed) > 3), -1.0, jnp.where(position > 1, 1.0, 0.0))
    return jnp.stack([position, speed], 1), reward, reward != 0
