"""A saved policy at work: acting on one row and on many, and its file."""

import functools
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

import jfqi
from benchmarks.harness import QUICK, once, table

ACTIONS = ("buy", "hold", "sell")
CALLS = 10 if QUICK else 1000
BATCH = 1000 if QUICK else 1_000_000


def log_of(states):
    """In state k, only action k mod 3 pays."""
    state, action = np.divmod(np.arange(3 * states), 3)
    columns = {"state": [f"customer-{k}" for k in state], "action": np.take(ACTIONS, action)}
    return jfqi.from_frame(columns | {"reward": 1.0 * (action == state % 3), "done": np.ones(len(state), bool)})


def milliseconds(policy, rows, expected):
    """The median of many calls, after a first that builds the index of labels."""
    assert np.ravel(policy.act(rows)).tolist() == [expected]
    return 1e3 * float(np.median(timeit.repeat(functools.partial(policy.act, rows), number=1, repeat=CALLS)))


def main():
    row = table(
        "Acting on one row, in ms (target: under 1), on many, and the policy's file",
        *("states", "label", "dict", "pandas frame", "Polars frame", "new state"),
        *(f"{BATCH:,} rows s", "save s", "load s", "file MB"),
    )
    for states in (700,) if QUICK else (700, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "policy.jfqi"
            saving, _ = once(functools.partial(jfqi.learn(log_of(states), 0.9).save, path))
            loading, policy = once(functools.partial(jfqi.load_policy, path))
            megabytes = path.stat().st_size / 1e6
        one = {"id": [1], "state": ["customer-5"]}
        forms = ("customer-5", {"id": 1, "state": "customer-5"}, pd.DataFrame(one), pl.DataFrame(one))
        single = [milliseconds(policy, rows, "sell") for rows in forms]
        single.append(milliseconds(policy, "stranger", policy.fallback))
        drawn = np.random.default_rng(0).integers(states, size=BATCH)
        many = pl.DataFrame({"state": [f"customer-{k}" for k in drawn]})
        seconds, actions = once(functools.partial(policy.act, many))
        assert (actions == np.take(ACTIONS, drawn % 3)).all()
        row(f"{states:,}", *single, seconds, saving, loading, megabytes)


if __name__ == "__main__":
    main()
