"""Replications beside NumPy loops, a whole analysis of ICU-Sepsis, and the command from cold."""

import json
import subprocess
import sys

import jax
import numpy as np

import jfqi
from benchmarks.harness import QUICK, in_fresh_process, measure, once, peak_gigabytes, table
from jfqi._replicate.draws import possible_rows
from tests import oracles
from tests.instances import icu_sepsis

ITERATIONS, ROWS = 20, 10_000


def around_value_iteration(mdp, members, path, scale, dtype=np.float64):
    """Value iteration's path, and noisy copies of its members."""
    orbit, rng = oracles.orbit(mdp, path), np.random.default_rng(0)
    F = orbit.astype(dtype)[np.arange(members) % path]
    for member in F[path:]:
        member += scale * rng.standard_normal(mdp.shape)
    return F


def numpy_loop(mdp, F, logs, tuned):
    """FQI on the counts of one log after another.

    The plain loop evaluates the definition at every iteration. The tuned one ranks members by a matrix-vector
    product, with no safeguard against rounding, and stops at a fixed point.
    """
    rows, mass = possible_rows(mdp, mdp.allowed / mdp.allowed.sum())
    rng, flat, pairs = np.random.default_rng(0), F.reshape(len(F), -1), mdp.allowed.size
    pair, squares, last = rows.pair.astype(np.intp), flat**2, np.empty(logs, int)
    targets = (
        rows.reward + mdp.gamma * ~rows.done * np.append(F.max(2), np.zeros_like(F[:1, :, 0]), 0)[:, rows.next_state]
    )
    for log in range(logs):
        counts, index = rng.multinomial(ROWS, mass).astype(float), len(F)
        visits = np.bincount(pair, counts, pairs)
        sizes = squares @ visits / 2 if tuned else None
        for _ in range(ITERATIONS):
            total, previous = np.bincount(pair, counts * targets[index], pairs), index
            loss = sizes - flat @ total if tuned else (flat - total / np.maximum(visits, 1)) ** 2 @ visits
            index = loss.argmin()
            if tuned and index == previous:
                break
        last[log] = index
    return last


def replications():
    logs = 1000 if QUICK else 10_000
    row = table(
        f"{logs:,} replications (S = 16, A = 4, N = 256, n = {ROWS:,}, {ITERATIONS} iterations; target: 10x NumPy)",
        *("successors", "jfqi s", "first call s", "NumPy s", "ratio", "tuned NumPy s", "ratio", "jfqi at n = 100, s"),
        "at n = 1e9, s",
    )
    for branching in (4,) if QUICK else (4, 16):
        mdp = jfqi.problems.random_sparse(jax.random.key(0), 16, 4, branching=branching)
        F = around_value_iteration(mdp, 256, 32, 0.01)

        def ours(n, mdp=mdp, F=F):
            return measure(lambda: jfqi.replicate(jax.random.key(1), mdp, F, n, iterations=ITERATIONS, repeats=logs))

        timing = ours(ROWS)
        plain, tuned = (measure(lambda t=t, mdp=mdp, F=F: numpy_loop(mdp, F, logs, t), 1) for t in (False, True))
        assert (plain.result == tuned.result).all()
        shares = [np.bincount(last, minlength=len(F)) / logs for last in (timing.result.index[0], plain.result)]
        assert abs(shares[0] - shares[1]).max() < 3 / logs**0.5, "the two laws of the last iterate differ"
        peers = [cell for peer in (plain, tuned) for cell in (peer.best, peer.best / timing.best)]
        row(branching, timing.best, timing.first, *peers, ours(100).best, ours(10**9).best)


def sepsis(members, iterations):
    mdp, _ = icu_sepsis(0.99)
    F = around_value_iteration(mdp, members, min(members, 64), 0.002, np.float32)
    data = jfqi.sample(jax.random.key(0), mdp, 10**6)
    seconds, result = once(lambda: jfqi.analyze(mdp, F, data, iterations=iterations))
    assert abs(result.optimal_value - 0.8013343903) < 1e-9
    assert abs(result.ladder[0] - result.suboptimality) < 1e-9
    assert (np.diff(result.ladder[:9]) >= -1e-9).all() and not result.refusals
    coverage = result.assumptions.coverage
    return members, seconds, peak_gigabytes(), f"{coverage.lower:.6g} to {coverage.upper:.6g}", result.suboptimality


def command():
    arguments = [sys.executable, "-m", "jfqi", "analyze", "--json"]
    seconds, printed = once(lambda: subprocess.run(arguments, check=True, capture_output=True).stdout)
    facts = json.loads(printed)
    assert facts["closed"] and facts["rows"] <= 10_000 and not facts["sharp_vacuous"]
    table("`jfqi analyze` in a cold process (target: 10 s)", "seconds", "sharp bound", "textbook bound")(
        seconds, facts["sharp_bound"], facts["bound"]
    )


if __name__ == "__main__":
    replications()
    row = table(
        "A whole analysis of ICU-Sepsis at gamma 0.99, compilation included (target: 10 s and 4 GB)",
        *("members", "seconds", "peak GB", "concentrability", "suboptimality"),
    )
    row(*in_fresh_process(sepsis, *((32, 10) if QUICK else (4096, 200))))
    command()
