"""The true score of `learn`'s default on logs of features, clean and spoiled, beside the behaviour that made them.

Name tables to run only those: clean spoiled sepsis.
"""

import dataclasses
import sys

import numpy as np

import jfqi
from benchmarks.feature_tasks import BEHAVIOURS, TASKS
from benchmarks.harness import QUICK, table

# The constants were chosen on seeds from 1,000 up.
SEEDS = range(1 if QUICK else 5)
CONTROL = ["CartPole", "MountainCar", "Acrobot"][: 1 if QUICK else None]


def unchanged(states, rng):
    return states


def sentinel(states, rng):
    """1% of the first column says 9999."""
    return np.where((rng.random(states.shape) < 0.01) & (np.arange(states.shape[1]) == 0), 9999, states)


def noise(states, rng):
    return np.hstack([states, rng.normal(size=(len(states), 10))])


def scores(name, behaviour, spoil=unchanged, seeds=SEEDS):
    """The behaviour's mean score, and the policy's: its mean, and on each log. It acts on spoiled states too."""
    task = TASKS[name]
    logged = []
    learned = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        log = task.log(behaviour, seed)
        logged.append(task.behaviour_score(log))
        log = dataclasses.replace(log, state=spoil(log.state, rng), next_state=spoil(log.next_state, rng))
        policy = jfqi.learn(log, task.gamma)
        learned.append(task.score(lambda states, policy=policy, rng=rng: policy.act(spoil(states, rng))))
    return np.mean(logged), np.mean(learned), ", ".join(f"{score:.3g}" for score in learned)


def clean():
    row = table("The default on clean logs", "task", "behaviour", "its score", "jfqi", "on each log")
    for behaviour in sorted(BEHAVIOURS):
        for name in CONTROL + ["Car on the hill"] * (behaviour == "random"):
            row(name, behaviour, *scores(name, behaviour))


def spoiled():
    row = table("The same mixed logs, spoiled", "task", "fault", "behaviour", "jfqi", "on each log")
    for name in CONTROL:
        for spoil in (sentinel, noise):
            row(name, spoil.__name__, *scores(name, "mixed", spoil))


def sepsis():
    table("ICU-Sepsis by its features", "clinicians", "jfqi", "on each log")(*scores("ICU-Sepsis", "clinicians"))


if __name__ == "__main__":
    parts = [clean, spoiled] + [sepsis] * (not QUICK)
    for part in [part for part in parts if part.__name__ in sys.argv] or parts:
        part()
