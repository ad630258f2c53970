"""`jfqi fit` on a large CSV, from start-up to the written policy, beside pandas and SciPy on the same file."""

import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import QUICK, once, table

ROWS, STATES = (50_000, 500) if QUICK else (10_000_000, 100_000)
ACTIONS, GAMMA = 4, 0.99

# What a careful user would write: value iteration on sparse counts, to the same tolerance.
PEER = """
import sys
import numpy as np, pandas as pd, scipy.sparse

log, gamma = pd.read_csv(sys.argv[1], engine="pyarrow"), float(sys.argv[2])
ids, states = pd.factorize(pd.concat([log.state, log.next_state]))
action, actions = pd.factorize(log.action)
S, A = len(states), len(actions)
pair, goes_on = ids[: len(log)] * A + action, 1 - log.done.to_numpy()
visits = np.bincount(pair, minlength=S * A)
reward = np.where(visits > 0, np.bincount(pair, log.reward, S * A) / np.maximum(visits, 1), -np.inf)
P = scipy.sparse.csr_array((gamma * goes_on / visits[pair], (pair, ids[len(log) :])), (S * A, S))
v = np.zeros(S)
while True:
    q = (reward + P @ v).reshape(S, A)
    v, previous = q.max(1), v
    if gamma * np.abs(v - previous).max() <= 1e-10 * (1 - gamma) * np.abs(v).max():
        break
pd.DataFrame({"state": states, "action": actions[q.argmax(1)], "value": v}).to_csv(sys.argv[3], index=False)
"""


def write_log(path, successors, text):
    """Each pair has a few successors, or with `successors=None` a new one in nearly every row."""
    random = np.random.default_rng(0)
    state, action = random.integers(STATES, size=ROWS), random.integers(ACTIONS, size=ROWS)
    if successors:
        choices = random.integers(STATES, size=(STATES, ACTIONS, successors))
        next_state = choices[state, action, random.integers(successors, size=ROWS)]
    else:
        next_state = random.integers(STATES, size=ROWS)
    reward = (random.random((STATES, ACTIONS))[state, action] + random.normal(0, 0.1, ROWS)).round(6)
    columns = {"state": state, "action": action, "reward": reward, "next_state": next_state}
    log = pl.DataFrame(columns | {"done": (random.random(ROWS) < 0.01).astype(np.int8)})
    if text:
        log = log.with_columns(pl.format("customer-{}", name).alias(name) for name in ("state", "next_state"))
    log.write_csv(path)


def run(*arguments):
    """Seconds and peak gigabytes of a fresh Python process."""

    def wait():
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        assert process.returncode == 0
        return usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)

    return once(wait)


def read_policy(path):
    with path.open() as file:
        return {row["state"]: (row["action"], float(row["value"])) for row in csv.DictReader(file)}


def main():
    row = table(
        f"jfqi fit, estimate included: {ROWS:,} rows, {STATES:,} states, {ACTIONS} actions, gamma {GAMMA} "
        "(targets: 3 GB; 30 s by default, and 15 s with --regressor table, which is the peer's job)",
        *("log", "default s", "default GB", "table s", "table GB"),
        *("pandas + SciPy s", "pandas + SciPy GB", "largest gap in value"),
    )
    with tempfile.TemporaryDirectory() as folder:
        log, ours, theirs = (Path(folder) / name for name in ("log.csv", "ours.csv", "theirs.csv"))
        for name, successors, text in [
            ("numbers, 4 successors", 4, False),
            ("text labels, 4 successors", 4, True),
            ("numbers, any successor", None, False),
        ]:
            # A child's peak memory starts from its parent's, so another process builds the log.
            run(
                "-c",
                f"from benchmarks.files import write_log; write_log({str(log)!r}, {successors}, {text})",
                *sys.argv,
            )
            default_cost = run("-m", "jfqi", "fit", log, "--gamma", GAMMA, "--out", ours)
            listed = read_policy(ours).keys()
            cost = run("-m", "jfqi", "fit", log, "--gamma", GAMMA, "--regressor", "table", "--out", ours)
            peer_cost = run("-c", PEER, log, GAMMA, theirs)
            found, expected = read_policy(ours), read_policy(theirs)
            assert listed == found.keys() == expected.keys()
            gap = max(abs(found[state][1] - value) for state, (_, value) in expected.items())
            assert gap < 1e-6
            assert sum(found[state][0] != action for state, (action, _) in expected.items()) <= STATES // 10_000
            row(name, *default_cost, *cost, *peer_cost, gap)


if __name__ == "__main__":
    main()
