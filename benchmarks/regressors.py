"""Regressors on car on the hill, beside MushroomRL and d3rlpy, and how their cost grows with the log.

    python -m benchmarks.regressors [--quick] [growth] [scores] [trees] [peers] [table] [--logs=0,1,2,3,4]

With no part named, all run. `scores` and `trees` are not timings, and `--logs` splits them. The peers run in the
interpreter that JFQI_PEER_PYTHON names (by default this one), which needs mushroom-rl and d3rlpy.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

import jfqi
from benchmarks.harness import QUICK, in_fresh_process, measure, once, peak_gigabytes, table
from jfqi.regressors import KNN, MLP, Kernel, Linear, Radial, Sklearn, Table, Tiles

CAR = jfqi.problems.CarOnTheHill()
EPISODES, ITERATIONS = (30, 3) if QUICK else (1000, 50)
LOGS = next((word[7:].split(",") for word in sys.argv if word.startswith("--logs=")), range(1 if QUICK else 5))
TREES, BEST = "Extra-Trees, 50 trees", "MLP(pessimism=0.3)"
REGRESSORS = {
    "KNN()": KNN(),
    "KNN(pessimism=0.5)": KNN(pessimism=0.5),
    "Kernel()": Kernel(),
    "Kernel(pessimism=0.5)": Kernel(pessimism=0.5),
    "Linear(Tiles())": Linear(Tiles()),
    "MLP()": MLP(),
    BEST: MLP(pessimism=0.3),
    TREES: Sklearn(ExtraTreesRegressor(50, n_jobs=-1, random_state=0)),
}
PAPER = {"KNN()": 0.23, TREES: 0.29}
GROWING = {
    "KNN()": KNN(),
    "Kernel()": Kernel(),
    "Linear()": Linear(),
    "Linear(Tiles())": Linear(Tiles()),
    "Linear(Radial())": Linear(Radial()),
    "MLP()": MLP(),
    "Table()": Table(),
}


def car_log(seed):
    return CAR.log(jax.random.key(int(seed)), EPISODES)


def print_scores(names):
    logs = [car_log(seed) for seed in LOGS]
    row = table("Car on the hill: the score (optimum 0.360)", "regressor", *(f"log {s}" for s in LOGS), "mean", "paper")
    for name in names:
        found = [CAR.score(jfqi.fqi(REGRESSORS[name], log, CAR.gamma, ITERATIONS)) for log in logs]
        row(name, *(f"{score:.3f}" for score in (*found, np.mean(found))), PAPER.get(name, ""))


def scores():
    print_scores(name for name in REGRESSORS if name != TREES)


def trees():
    print_scores([TREES])


def first_run(name):
    """With compilation and set-up. Like the peer's time, it leaves out imports."""
    import optax  # noqa: F401

    log = car_log(0)
    seconds, fit = once(lambda: jfqi.fqi(REGRESSORS[name], log, CAR.gamma, ITERATIONS))
    return seconds, CAR.score(fit), fit.predict(CAR.starts)


def peer(script, *arguments):
    log = car_log(0)
    states = {"state": log.state, "next_state": log.next_state, "probes": CAR.starts}
    states = {name: (value - log.state.mean(0)) / log.state.std(0) for name, value in states.items()}
    with tempfile.TemporaryDirectory() as folder:
        given, out = Path(folder, "log.npz"), Path(folder, "out.npz")
        np.savez(given, action=log.action, reward=log.reward, done=log.done, **states)
        python = os.environ.get("JFQI_PEER_PYTHON", sys.executable)
        command = [python, Path(__file__).parent / "peers" / script, given, *map(str, arguments), out]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if run.returncode:
            sys.exit(f"{run.stderr}\n{script} failed. Set JFQI_PEER_PYTHON to a Python with mushroom-rl and d3rlpy.")
        with np.load(out) as results:
            return {name: value[()] for name, value in results.items()}


def peers():
    columns = ("ours", "score", "seconds", "MushroomRL", "seconds", "speed-up", "median gap in Q")
    row = table(f"Log 0, {ITERATIONS} iterations, compilation included", *columns)
    theirs = {kind: peer("mushroom_fqi.py", kind, ITERATIONS) for kind in ("knn", "trees")}
    for name, kind in [("KNN()", "knn"), (TREES, "trees"), (BEST, "trees")]:
        (seconds, score, q), other = in_fresh_process(first_run, name), theirs[kind]
        gap = np.median(abs(q - other["q"]))
        assert name == BEST or gap < 0.02, f"{name} differs from MushroomRL by {gap}"
        row(name, score, seconds, kind, other["seconds"], other["seconds"] / seconds, "" if name == BEST else gap)

    log, network = car_log(0), MLP((64, 64), batch_size=256)
    timing = measure(lambda: jfqi.fqi(network, log, CAR.gamma, ITERATIONS))
    steps, nfq = int(timing.result.steps) * network.steps, peer("d3rlpy_nfq.py", 10 if QUICK else 1000)
    row = table("Gradient steps a second: 64 × 64 units, batches of 256", "", "steps a second", "× d3rlpy")
    for name, rate in [
        ("d3rlpy's NFQ", nfq["rate"]),
        ("d3rlpy's NFQ on one fixed batch", nfq["rate_without_sampling"]),
        ("MLP, with set-up and targets", steps / timing.best),
        ("MLP, with compilation too", steps / timing.first),
    ]:
        row(name, round(rate), rate / nfq["rate"])


def cost(name, rows):
    """Seconds once compiled, and the gigabytes that the run adds to the peak."""
    rng = np.random.default_rng(0)
    state = rng.uniform(-1, 1, (rows, 2))
    following, reward = 0.9 * state + rng.normal(0, 0.05, state.shape), np.cos(3 * state[:, 0])
    if name == "Table()":
        state, following = rng.integers(1000, size=(2, rows))
    log = jfqi.Dataset(state, rng.integers(2, size=rows), reward, following)
    before = peak_gigabytes()
    timing = measure(lambda: jfqi.fqi(GROWING[name], log, 0.9, min(ITERATIONS, 20), tolerance=0), budget=3)
    assert np.isfinite(timing.result.predict(state[:10])).all()
    return timing.best, peak_gigabytes() - before


def growth():
    rows = 300 if QUICK else 30_000
    row = table(f"From {rows:,} rows to ten times as many", "regressor", "seconds", "× time", "GB", "× memory")
    for name in ["KNN()"] if QUICK else GROWING:
        small, large = (in_fresh_process(cost, name, size) for size in (rows, 10 * rows))
        row(name, small[0], large[0] / small[0], small[1], large[1] / max(small[1], 1e-3))


def large_table():
    states, rows = (100, 10_000) if QUICK else (100_000, 10_000_000)
    mdp = jfqi.problems.random_sparse(jax.random.key(0), states, 4, gamma=0.99)
    log = jfqi.sample(jax.random.key(1), mdp, rows)
    seconds, fit = once(lambda: jfqi.fqi(Table(), log, 0.99, 10_000))
    gap = abs(jfqi.bellman_backup(jfqi.count(log).as_mdp(0.99), np.nan_to_num(fit.q)) - fit.q)[np.isfinite(fit.q)].max()
    assert fit.status == "converged" and gap < 1e-9
    table("Table() to convergence at gamma 0.99, first call", "states", "rows", "seconds")(states, rows, seconds)


if __name__ == "__main__":
    parts = {"growth": growth, "scores": scores, "trees": trees, "peers": peers, "table": large_table}
    named = [word for word in sys.argv[1:] if not word.startswith("--")]
    if set(named) - set(parts):
        sys.exit(__doc__)
    for part in named or parts:
        parts[part]()
