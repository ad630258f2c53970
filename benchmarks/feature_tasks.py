"""Tasks whose states are features: logs of three behaviours, and the true score of a policy."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path

import gymnasium
import jax
import numpy as np

import jfqi
from tests.instances import icu_sepsis

ROWS = 20_000
SCORED_EPISODES = 50
# Each episode follows a task's rule, with a chance of a random action that is drawn from these.
BEHAVIOURS = {"random": (1.0,), "mixed": (0.15, 0.5, 1.0), "near-expert": (0.05,)}


@dataclasses.dataclass(frozen=True)
class Gym:
    """A Gymnasium task, scored by its mean undiscounted return. `rule` is decent, and far from the best."""

    name: str
    rule: Callable
    gamma = 0.99

    def log(self, behaviour, seed):
        rng = np.random.default_rng(seed)
        env = gymnasium.make(self.name)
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

    def behaviour_score(self, log):
        return log.reward.sum() / (log.episode[-1] + 1)

    def score(self, act):
        envs = [gymnasium.make(self.name).unwrapped for _ in range(SCORED_EPISODES)]
        states = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
        running = set(range(len(envs)))
        total = 0.0
        for _ in range(gymnasium.spec(self.name).max_episode_steps):
            actions = np.asarray(act(states))
            for lane in sorted(running):
                states[lane], reward, done, _, _ = envs[lane].step(int(actions[lane]))
                total += reward
                running -= {lane} if done else set()
            if not running:
                break
        return total / len(envs)


class Car:
    """Car on the hill, with its usual log of 1,000 random episodes, scored over its grid of starts."""

    problem = jfqi.problems.CarOnTheHill()
    gamma = problem.gamma

    def log(self, behaviour, seed):
        return self.problem.log(jax.random.key(seed))

    def behaviour_score(self, log):
        rng = np.random.default_rng(0)
        return np.mean([self.score(lambda states: rng.integers(2, size=len(states))) for _ in range(5)])

    def score(self, act):
        return self.problem.score(act)


class Sepsis:
    """50,000 stays under the clinicians' policy, with each state's 47 features in place of its label."""

    gamma = 1.0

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

    def behaviour_score(self, log):
        return float(jfqi.evaluate(*self.model).value)

    def score(self, act):
        return float(jfqi.evaluate(self.model[0], np.asarray(act(self.features))).value)


TASKS = {
    "CartPole": Gym("CartPole-v1", lambda state: state[2] + 0.5 * state[3] > 0),
    "MountainCar": Gym("MountainCar-v0", lambda state: 2 * (state[1] > 0)),
    "Acrobot": Gym("Acrobot-v1", lambda state: 2 * (state[5] > 0)),
    "Car on the hill": Car(),
    "ICU-Sepsis": Sepsis(),
}
