"""The policies that `learn` delivers for states that are labels, and their estimates, against true values.

Name parts to run only those: sepsis gain coverage null fixed speed. `--tuning` takes the models and seeds on which the
constants were chosen, in place of those that are reported.
"""

import collections
import itertools
import sys

import jax
import numpy as np

import jfqi
from benchmarks.harness import QUICK, in_fresh_process, once, peak_gigabytes, table
from benchmarks.peers.tabular_rules import Rules
from benchmarks.policy_models import BEHAVIOURS, REPORTED, SIZES, TUNING, World, world
from jfqi._learn.tabular import learn_table
from tests.instances import icu_sepsis

IS_TUNING = "--tuning" in sys.argv
MODELS = dict(itertools.islice((TUNING if IS_TUNING else REPORTED).items(), 1 if QUICK else None))
CELLS = list(itertools.product(BEHAVIOURS, SIZES))
SEEDS = itertools.count(10**6 * IS_TUNING)
LOGS = 2 if QUICK else 200


def delivered(place, log):
    """The true value of the learned policy, its estimate, and the mean of its own values at the episodes' starts."""
    found = learn_table(log, float(place.mdp.gamma))
    starts = log.state[np.unique(log.episode, return_index=True)[1]]
    actions = np.where(found.action < 0, found.fallback, found.action)
    return place.value(actions), found.estimate, found.value[starts].mean()


def trials(place, behaviour, episodes, logs):
    return [delivered(place, place.log(behaviour, episodes, next(SEEDS))) for _ in range(logs)]


def share(flags):
    return f"{np.mean(list(flags)):.1%}"


def held(runs):
    """Among the logs that have an estimate."""
    return share(found.lower <= truth <= found.upper for truth, found, _ in runs if not found.reason)


def sepsis():
    mdp, clinicians = icu_sepsis(1.0)
    return World(mdp, 1000), clinicians


def report_sepsis():
    place, clinicians = sepsis()
    row = table(
        f"ICU-Sepsis at gamma 1, {LOGS} logs each (targets: 0.79, 0.81, 0.845; held 90%; last row 0.02, better 90%)",
        *(
            "episodes",
            "true value",
            "its own values",
            "estimate",
            "RMS error",
            "held",
            "longer arm",
            "widest",
            "better",
        ),
    )
    for episodes in 2000, 10_000, 50_000:
        runs = trials(place, clinicians, episodes, LOGS)
        truth, value, own = np.transpose([(truth, found.value, own) for truth, found, own in runs])
        arms = [max(found.upper - found.value, found.value - found.lower) for _, found, _ in runs]
        means = [f"{np.mean(column):.4f}" for column in (truth, own, value)]
        better = share(found.verdict == "better" for _, found, _ in runs)
        row(episodes, *means, np.sqrt(np.mean((value - truth) ** 2)), held(runs), np.mean(arms), max(arms), better)


def report_gain():
    logs = 1 if QUICK else 10
    shares = collections.defaultdict(list)
    margins = collections.defaultdict(list)
    for build in MODELS.values():
        place = world(build)
        for name, size in CELLS:
            behaviour = place.behaviour(name)
            logged = place.value(behaviour)
            values = collections.defaultdict(list)
            for _ in range(logs):
                log = place.log(behaviour, place.episodes(size), next(SEEDS))
                values["learn", ""].append(delivered(place, log)[0])
                for rule, policy in Rules(log, place.mdp.shape, float(place.mdp.gamma)).all().items():
                    values[rule].append(place.value(policy))
            for rule, found in values.items():
                shares[rule].append((np.mean(found) - logged) / (place.best - logged))
                margins[rule].append((np.mean(found) - logged) / place.lead)
    # Later entries win, so each peer gets the setting that proves best on these very logs.
    best = {rule[0]: rule for rule in sorted(shares, key=lambda rule: np.mean(shares[rule]))}
    rules = list(best.values())[::-1]
    title = f"Share of the possible gain over the behaviour, {logs} logs in each cell"
    row = table(title, "", *(f"{name} {setting}" for name, setting in rules))
    cubes = np.reshape([shares[rule] for rule in rules], (len(rules), len(MODELS), len(BEHAVIOURS), len(SIZES)))
    for axis, names in enumerate([MODELS, BEHAVIOURS, [f"size {size}" for size in SIZES]], 1):
        for index, name in enumerate(names):
            row(name, *(f"{part.mean():.2f}" for part in cubes.take(index, axis)))
    row("mean", *(f"{cube.mean():.3f}" for cube in cubes))
    row("worst cell, against the optimum's lead (target: -2%)", *(f"{min(margins[rule]):.1%}" for rule in rules))
    row("cells below -2%", *(np.less(margins[rule], -0.02).sum() for rule in rules))
    for cell, margin in zip(itertools.product(MODELS, CELLS), margins["learn", ""], strict=True):
        if margin < -0.01:
            print(f"learn in {cell}: {margin:.1%}")


def report_coverage():
    logs = -(-LOGS // len(CELLS))
    row = table(
        f"The 95% interval on the delivered policy, {logs * len(CELLS)} logs each (target: held 90%)",
        *("model", "held", "no estimate", "median half-width / lead", "bias / lead", "better", "wrong verdict"),
    )
    for model, build in MODELS.items():
        place = world(build)
        runs = []
        wrong = []
        for name, size in CELLS:
            behaviour = place.behaviour(name)
            logged = place.value(behaviour)
            runs += trials(place, behaviour, place.episodes(size), logs)
            wrong += [found.verdict == ("worse" if truth > logged else "better") for truth, found, _ in runs[-logs:]]
        width = np.nanmedian([found.upper - found.lower for _, found, _ in runs]) / 2 / place.lead
        bias = np.nanmean([found.value - truth for truth, found, _ in runs]) / place.lead
        refused = share(found.reason is not None for _, found, _ in runs)
        better = share(found.verdict == "better" for _, found, _ in runs)
        row(model, held(runs), refused, f"{width:.3f}", f"{bias:.3f}", better, share(wrong))


def all_alike(place):
    """The same model, but every action does what a random one did."""
    o = place.mdp.outcomes
    A = place.mdp.num_actions
    columns = [np.tile(column, A) for column in (o.next_state, o.probability / A, o.reward, o.done)]
    action = np.arange(A).repeat(len(o.pair))
    mdp = jfqi.MDP.from_outcomes(
        np.tile(o.pair // A, A), action, *columns, gamma=place.mdp.gamma, start=place.mdp.start
    )
    return World(mdp, place.horizon)


def report_null():
    logs = -(-LOGS // len(SIZES))
    title = f"Gains claimed where none is possible, {logs * len(SIZES)} logs each (target: 5%)"
    row = table(title, "model", "the behaviour is optimal", "all actions are alike")
    for model, build in MODELS.items():
        place = world(build)
        optimal = np.isclose(place.best_q, place.best_q.max(1, keepdims=True), rtol=1e-12, atol=0)
        cases = [(place, optimal / optimal.sum(1, keepdims=True)), (all_alike(place), place.behaviour("good"))]
        runs = [[run for size in SIZES for run in trials(*case, place.episodes(size), logs)] for case in cases]
        row(model, *(share(found.verdict == "better" for _, found, _ in part) for part in runs))


def report_fixed():
    place, clinicians = sepsis()
    logs = max(LOGS // 5, 1)
    policies = {"clinicians": clinicians, "optimal": place.best_q.argmax(1)}
    row = table(
        f"`estimate` of a given policy on ICU-Sepsis, {logs} logs each",
        *("episodes", "policy", "true value", "estimate", "held", "half-width", "unsupported"),
    )
    for episodes in 2000, 10_000, 50_000:
        drawn = (place.log(clinicians, episodes, next(SEEDS)) for _ in range(logs))
        estimates = [[jfqi.estimate(log, 1.0, policy) for policy in policies.values()] for log in drawn]
        for (name, policy), column in zip(policies.items(), zip(*estimates, strict=True), strict=True):
            truth = place.value(policy)
            value, width, unsupported = np.mean([(e.value, e.upper - e.lower, e.unsupported) for e in column], 0)
            row(episodes, name, truth, value, held([(truth, e, 0) for e in column]), width / 2, f"{unsupported:.1%}")


def timed(log, gamma):
    """In a process that has done nothing else."""
    seconds, found = once(lambda: learn_table(log, gamma))
    return seconds, peak_gigabytes(), found


def report_speed():
    row = table(
        "Learning and estimating, first call (targets: 10 s; 30 s and 3 GB)",
        *("log", "rows", "seconds", "peak GB", "true value", "interval"),
    )
    stays, states = (2000, 1000) if QUICK else (50_000, 100_000)
    place, clinicians = sepsis()
    large = jfqi.problems.random_sparse(jax.random.key(0), states, 4, branching=8, gamma=0.95)
    for name, mdp, log in [
        (f"ICU-Sepsis, {stays:,} stays", place.mdp, place.log(clinicians, stays, 0)),
        (f"{states:,} states", large, World(large, 100).log(np.full(large.shape, 0.25), states, 0)),
    ]:
        seconds, peak, found = in_fresh_process(timed, log, float(mdp.gamma))
        truth = float(jfqi.evaluate(mdp, np.where(found.action < 0, found.fallback, found.action)).value)
        row(
            name,
            f"{len(log):,}",
            seconds,
            peak,
            f"{truth:.4f}",
            f"{found.estimate.lower:.4f} to {found.estimate.upper:.4f}",
        )


PARTS = {
    "sepsis": report_sepsis,
    "gain": report_gain,
    "coverage": report_coverage,
    "null": report_null,
    "fixed": report_fixed,
    "speed": report_speed,
}

if __name__ == "__main__":
    for part in [name for name in sys.argv[1:] if name in PARTS] or PARTS:
        # A part's logs do not depend on which others run.
        SEEDS = itertools.count(10**6 * IS_TUNING + 10**5 * list(PARTS).index(part))
        PARTS[part]()
