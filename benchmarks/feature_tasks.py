"""Tasks whose states are features: logs of three behaviours, and the true score of a policy."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import gymnasium
import jax
import numpy as np

import jfqi
from tests.instances import icu_sepsis

ROWS = 20_000
SCORED_EPISODES = 50
_BEHAVIOUR_FACTOR = 6
_VALUED_STEPS = 1000
# Each episode follows a task's rule, with a chance of a random action that is drawn from these.
BEHAVIOURS = {"random": (1.0,), "mixed": (0.15, 0.5, 1.0), "near-expert": (0.05,)}


class Worth(NamedTuple):
    """The task's own score, and the discounted return from the log's starts, which is what an estimate aims at."""

    score: float
    value: float


@dataclasses.dataclass(frozen=True)
class Gym:
    """A Gymnasium task, scored by its mean undiscounted return. `rule` is a decent policy."""

    name: str
    rule: Callable
    episodes: int = SCORED_EPISODES
    gamma = 0.99
    behaviours = tuple(BEHAVIOURS)

    def make(self):
        return gymnasium.make(self.name).unwrapped

    @property
    def limit(self):
        return gymnasium.spec(self.name).max_episode_steps

    def log(self, behaviour, seed):
        rng = np.random.default_rng(seed)
        env = gymnasium.wrappers.TimeLimit(self.make(), self.limit)
        rows = []
        episode = 0
        while len(rows) < ROWS:
            state, _ = env.reset(seed=int(rng.integers(2**31)))
            chance = rng.choice(BEHAVIOURS[behaviour])
            done = cut = False
            while not (done or cut):
                action = int(rng.integers(env.action_space.n) if rng.random() < chance else self.rule(state))
                following, reward, done, cut, _ = env.step(action)
                rows.append((state, action, reward, following, done, episode))
                state = following
            episode += 1
        return jfqi.Dataset(*map(np.array, zip(*rows, strict=True)))

    def behave(self, behaviour):
        """The behaviour's `Worth`, over many episodes."""
        rng = np.random.default_rng(0)
        episodes = _BEHAVIOUR_FACTOR * self.episodes
        chance = np.resize(BEHAVIOURS[behaviour], episodes)
        num_actions = self.make().action_space.n

        def act(states):
            random = rng.integers(num_actions, size=len(states))
            return np.where(rng.random(len(states)) < chance, random, list(map(self.rule, states)))

        return self.play(act, episodes)

    def play(self, act, episodes=None):
        """The score stops at the task's time limit. The value does not, since a log's cuts are no endings."""
        episodes = episodes or self.episodes
        envs = [self.make() for _ in range(episodes)]
        states = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
        running = set(range(episodes))
        rewards = np.zeros(max(self.limit, _VALUED_STEPS))
        for step in range(len(rewards)):
            actions = np.asarray(act(states))
            for lane in sorted(running):
                states[lane], reward, done, _, _ = envs[lane].step(int(actions[lane]))
                rewards[step] += reward / episodes
                running -= {lane} if done else set()
            if not running:
                break
        return Worth(rewards[: self.limit].sum(), rewards @ self.gamma ** np.arange(len(rewards)))


class Pendulum(Gym):
    """With three torques. It never ends, and every step has a cost."""

    def make(self):
        torques = np.array([[-2.0], [0.0], [2.0]], np.float32)
        return gymnasium.wrappers.TransformAction(super().make(), torques.__getitem__, gymnasium.spaces.Discrete(3))


class Blackjack(Gym):
    """The player's sum, the dealer's card, and whether an ace counts as 11. Luck decides most hands."""

    limit = 30

    def make(self):
        return gymnasium.wrappers.TransformObservation(super().make(), np.float32, None)


def on_a_grid(name, shape, episodes):
    """A task whose state number stands for coordinates of this shape, which are its features. Its rule is optimal."""

    class Coordinates(Gym):
        def make(self):
            return gymnasium.wrappers.TransformObservation(
                super().make(), lambda state: np.float32(np.unravel_index(state, shape)), None
            )

    @functools.cache
    def best():
        return jfqi.solve(jfqi.MDP.from_gymnasium(gymnasium.make(name), gamma=Gym.gamma)).q.argmax(1).reshape(shape)

    return Coordinates(name, lambda state: best()[*state.astype(int)], episodes)


def swing_up(state):
    """Pumps energy until there is enough to reach the top, and balances there."""
    cosine, sine, speed = state
    if cosine > 0.85:
        return 2 * (sine + 0.25 * speed < 0)
    return 2 * (speed * (15 * (1 - cosine) - speed**2 / 2) > 0)


def land(state):
    from gymnasium.envs.box2d.lunar_lander import heuristic

    return heuristic(SimpleNamespace(unwrapped=SimpleNamespace(continuous=False)), state)


class Car:
    """Car on the hill, with its usual log of 1,000 random episodes, scored over its grid of starts."""

    problem = jfqi.problems.CarOnTheHill()
    gamma = problem.gamma
    behaviours = ("random",)

    def log(self, behaviour, seed):
        return self.problem.log(jax.random.key(seed))

    def behave(self, behaviour):
        rng = np.random.default_rng(0)
        runs = [self.play(lambda states: rng.integers(2, size=len(states)), 2000) for _ in range(5)]
        return Worth(*np.mean(runs, 0))

    def play(self, act, episodes=1):
        states = np.tile([-0.5, 0.0], (episodes, 1))
        running = np.ones(episodes, bool)
        value = 0.0
        for step in range(200):
            following, reward, done = self.problem.step(states, act(states))
            value += self.gamma**step * reward[running].sum() / episodes
            running &= ~done
            states = np.where(running[:, None], following, states)
        return Worth(self.problem.score(act), value)


class Sepsis:
    """50,000 stays under the clinicians' policy, with each state's 47 features in place of its label."""

    gamma = 1.0
    behaviours = ("clinicians",)

    @functools.cached_property
    def model(self):
        return icu_sepsis(self.gamma)

    @functools.cached_property
    def features(self):
        folder = Path(importlib.util.find_spec("icu_sepsis").origin).parent
        with np.load(folder / "envs" / "assets" / "dynamics.npz") as file:
            return file["state_cluster_centers"].astype(np.float32)

    def log(self, behaviour, seed):
        log = jfqi.rollout(jax.random.key(seed), *self.model, episodes=50_000, horizon=500)
        state, following = self.features[log.state], self.features[log.next_state]
        return jfqi.Dataset(state, log.action, log.reward, following, log.done, log.episode)

    def behave(self, behaviour):
        return self._worth(self.model[1] if behaviour == "clinicians" else np.full(self.model[1].shape, 1 / 25))

    def play(self, act):
        return self._worth(np.asarray(act(self.features)))

    def _worth(self, policy):
        return Worth(*[float(jfqi.evaluate(self.model[0], policy).value)] * 2)


TASKS = {
    "CartPole": Gym("CartPole-v1", lambda state: state[2] + 0.5 * state[3] > 0),
    "MountainCar": Gym("MountainCar-v0", lambda state: 2 * (state[1] > 0)),
    "Acrobot": Gym("Acrobot-v1", lambda state: 2 * (state[5] > 0)),
    "Car on the hill": Car(),
    "ICU-Sepsis": Sepsis(),
    "LunarLander": Gym("LunarLander-v3", land),
    "Pendulum": Pendulum("Pendulum-v1", swing_up),
    "Taxi": on_a_grid(max(key for key in gymnasium.registry if key.startswith("Taxi")), (5, 5, 5, 4), episodes=200),
    # These two played no part in choosing the defaults.
    "Blackjack": Blackjack("Blackjack-v1", lambda state: state[0] < 17, episodes=10_000),
    "FrozenLake": on_a_grid("FrozenLake8x8-v1", (8, 8), episodes=500),
}
