"""Monte Carlo, TD(0) and Q-learning: the random walk's learning curves, and updates a second.

`--figures` also redraws the picture in docs/images.
"""

import sys
from pathlib import Path

import jax
import numpy as np

import jfqi
from benchmarks.harness import QUICK, measure, once, table


def report_walk():
    walk, runs = jfqi.problems.random_walk(), 10 if QUICK else 100
    logs = [jfqi.rollout(key, walk, [0] * 5, 100, 1000) for key in jax.random.split(jax.random.key(0), runs)]
    row = table(f"Random walk: RMS error, mean of {runs} runs", "method", "step", "10 episodes", "50", "100")
    curves = {}
    for name, method, options, steps in (
        ("TD(0)", jfqi.td0, {}, (0.05, 0.1, 0.15)),
        ("Monte Carlo", jfqi.monte_carlo, {"every_visit": True}, (0.01, 0.02, 0.04)),
    ):
        for step in steps:
            history = method(logs, 1, step=step, init=0.5, history="episodes", **options).history
            curves[name, step] = np.sqrt(((history - np.arange(1, 6) / 6) ** 2).mean(2)).mean(0)
            row(name, step, *(f"{error:.3f}" for error in curves[name, step][[9, 49, 99]]))
    if "--figures" in sys.argv:
        draw_walk(curves)


def draw_walk(curves):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for k, ((name, step), errors) in enumerate(curves.items()):
        axes.plot(np.arange(1, 101), errors, ("-", "--", ":")[k % 3], color=f"C{k // 3}", label=f"{name}, α = {step}")
    axes.set(xlabel="episodes", ylabel="RMS error over the five states", ylim=(0, 0.25), title="The random walk")
    axes.legend(ncols=2)
    figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "random-walk.png", dpi=100)


def python_q_learning(log, gamma, step):
    """On lists, which for one row at a time are several times faster than NumPy."""
    q = np.zeros(log.allowed.shape).tolist()
    for s, a, r, following in zip(
        *(c.tolist() for c in (log.state, log.action, log.reward, log.next_state)), strict=True
    ):
        q[s][a] += step * (r + gamma * max(q[following]) - q[s][a])
    return q


def report_speed():
    rows = 100_000 if QUICK else 5_000_000
    row = table(f"Q-learning on {rows:,} rows", "states", "first call, s", "later, s", "Python loop, s", "speed-up")
    for states in (100, 1000) if QUICK else (100, 10_000):
        log = jfqi.sample(jax.random.key(1), jfqi.problems.random_sparse(jax.random.key(0), states, 4), rows)
        ours = measure(lambda log=log: jfqi.q_learning(log, 0.9, step=0.1, decay=0).q)
        peer, expected = once(lambda log=log: python_q_learning(log, 0.9, 0.1))
        np.testing.assert_allclose(ours.result, expected, rtol=1e-10)
        row(states, ours.first, ours.best, peer, peer / ours.best)


if __name__ == "__main__":
    report_walk()
    report_speed()
