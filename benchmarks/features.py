"""`learn`'s default on logs of features: its true score, its estimate and its time, beside the offline-RL libraries.

    python -m benchmarks.features [--quick] [clean] [spoiled] [estimates] [peers] [times] [--keep=FILE]

With no part named, all run, which takes hours. `--keep` holds each finished run in a file, so that a later call goes on
from there. `peers` and `times` need the extra `peers`, and MushroomRL.
"""

import functools
import json
import sys
from pathlib import Path

import numpy as np

import jfqi
from benchmarks.feature_tasks import TASKS
from benchmarks.harness import QUICK, in_fresh_process, once, table
from jfqi._model.distinct import Distinct

# The constants were chosen on seeds 0 to 9, and from 1,000 up.
SEEDS = range(10, 11 if QUICK else 15)
NAMES = list(TASKS)[: 1 if QUICK else None]
PEERS = ["DiscreteCQL", "DiscreteBCQ", "DoubleDQN", "Extra-Trees"]
KEPT = next((Path(word.removeprefix("--keep=")) for word in sys.argv if word.startswith("--keep=")), None)


def sentinel(states, rng):
    """1% of the first column says 9999."""
    return np.where((rng.random(states.shape) < 0.01) & (np.arange(states.shape[1]) == 0), 9999, states)


def noise(states, rng):
    return np.hstack([states, rng.normal(size=(len(states), 10))])


def blanks(states, rng):
    return np.where(rng.random(states.shape) < 0.05, np.nan, states)


FAULTS = {"sentinel": sentinel, "noise": noise, "blanks": blanks}


def remembered(function):
    """Each result is worked out once, and with `--keep` once for all calls."""

    @functools.cache
    def recall(*arguments):
        lines = KEPT.read_text().splitlines() if KEPT and KEPT.exists() else []
        for key, result in map(json.loads, lines):
            if key == list(arguments):
                return result
        result = function(*arguments)
        if KEPT:
            with KEPT.open("a") as file:
                print(json.dumps([arguments, result]), file=file)
        return result

    return recall


def as_columns(states, prefix=""):
    return {f"{prefix}x{index}": column for index, column in enumerate(states.T)}


def learned(log, gamma, fault, rng):
    """The policy, and how it acts on the task's own states. A fault spoils those too, and goes through the reader."""
    if fault == "clean":
        policy = jfqi.learn(log, gamma)
        return policy, policy.act
    distinct = Distinct.of(log)
    states = FAULTS[fault](distinct.states, rng)
    own = as_columns(states[distinct.state])
    following = as_columns(states[distinct.next_state], "next_")
    others = {"action": log.action, "reward": log.reward, "done": log.done, "episode": log.episode}
    policy = jfqi.learn(jfqi.from_frame(own | following | others, state=list(own), next_state=list(following)), gamma)
    return policy, lambda states: policy.act(as_columns(FAULTS[fault](states, rng)))


def train(method, log, gamma):
    if method == "jfqi":
        return jfqi.learn(log, gamma).act
    from benchmarks.peers.offline_rl import PEERS

    return PEERS[method](log, gamma)


@remembered
def run(method, name, behaviour, seed, fault):
    task = TASKS[name]
    log = task.log(behaviour, seed)
    if method != "jfqi":
        return task.play(train(method, log, task.gamma))._asdict()
    policy, act = learned(log, task.gamma, fault, np.random.default_rng(seed))
    return task.play(act)._asdict() | {"estimate": vars(policy.estimate)}


@remembered
def logged(name, behaviour):
    return TASKS[name].behave(behaviour)._asdict()


def runs(name, behaviour, method="jfqi", fault="clean", seeds=SEEDS):
    return [run(method, name, behaviour, seed, fault) for seed in seeds]


def score(*arguments, **options):
    return np.mean([result["score"] for result in runs(*arguments, **options)])


def cells():
    return [(name, behaviour) for name in NAMES for behaviour in TASKS[name].behaviours]


def clean():
    row = table("The default on clean logs", "task", "behaviour", "its score", "jfqi", "on each log")
    for cell in cells():
        row(*cell, logged(*cell)["score"], score(*cell), ", ".join(f"{each['score']:.3g}" for each in runs(*cell)))


def spoiled():
    row = table("Mixed logs with a fault: the score, and the share of the gain that is lost", "task", *FAULTS)
    for name in NAMES[:3]:
        best = score(name, "mixed")
        gain = best - logged(name, "mixed")["score"]
        scores = [score(name, "mixed", fault=fault) for fault in FAULTS]
        row(name, *(f"{found:.3g} ({(best - found) / gain:.0%})" for found in scores))


def estimates():
    columns = ("true value", "estimate", "mean error", "interval's width", "it holds", "better", "wrongly")
    row = table("Discounted values", "task", "behaviour", "its value", *columns)
    for cell in cells():
        truth = np.array([result["value"] for result in runs(*cell)])
        found = [jfqi.Estimate(**result["estimate"]) for result in runs(*cell)]
        value, lower, upper = np.array([(each.value, each.lower, each.upper) for each in found]).T
        is_better = np.array([each.verdict == "better" for each in found])
        behaviour = logged(*cell)["value"]
        given = ~np.isnan(value)
        errors = [np.mean(part[given]) if given.any() else "" for part in (value, abs(value - truth), upper - lower)]
        holds = f"{((lower <= truth) & (truth <= upper)).sum()} of {given.sum()}"
        row(*cell, behaviour, truth.mean(), *errors, holds, is_better.sum(), (is_better & (truth <= behaviour)).sum())


def peers():
    """A peer takes minutes for a log, so it gets all the logs of each task's main behaviour, and one of each other."""
    methods = ["jfqi", *PEERS]
    row = table("Scores beside the peers", "task", "behaviour", "logs", "its score", *methods)
    shares = []
    for name in NAMES:
        scores = []
        for behaviour in TASKS[name].behaviours:
            seeds = SEEDS[:1] if "mixed" in TASKS[name].behaviours and behaviour != "mixed" else SEEDS
            scores.append([score(name, behaviour, method, seeds=seeds) for method in methods])
            row(name, behaviour, len(seeds), logged(name, behaviour)["score"], *scores[-1])
        random = logged(name, "random")["score"]
        shares.append((np.mean(scores, 0) - random) / (np.max(scores) - random))
    row("Mean, from 0 for random actions to 1 for the task's best", "", "", "", *np.mean(shares, 0))


def first_call(method, name):
    task = TASKS[name]
    log = task.log(task.behaviours[len(task.behaviours) // 2], SEEDS[0])
    if method != "jfqi":
        import benchmarks.peers.offline_rl  # noqa: F401
    return once(lambda: train(method, log, task.gamma) and None)[0]


def times():
    row = table("Seconds in a fresh process, with compilation and the estimate", "task", "jfqi", "DiscreteCQL", "ratio")
    for name in NAMES:
        ours, theirs = (in_fresh_process(first_call, method, name) for method in ("jfqi", "DiscreteCQL"))
        row(name, ours, theirs, theirs / ours)


if __name__ == "__main__":
    parts = [clean, spoiled, estimates] + [peers, times] * (not QUICK)
    for part in [part for part in parts if part.__name__ in sys.argv] or parts:
        part()
