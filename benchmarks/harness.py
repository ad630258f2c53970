"""Timing, memory and tables for all benchmarks."""

import resource
import sys
import time
from dataclasses import dataclass
from typing import Any

import jax

QUICK = "--quick" in sys.argv
"""Small sizes, to check that a benchmark runs and that its answers are right. Its times mean nothing."""


@dataclass
class Timing:
    first: float
    best: float
    result: Any


def measure(function, repeats=3, budget=20.0):
    """The first call, which compiles, and the best of up to `repeats` more within `budget` seconds."""
    times = []
    while len(times) < 2 or (len(times) <= repeats and sum(times[1:]) < budget and not QUICK):
        start = time.perf_counter()
        result = jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    return Timing(times[0], min(times[1:]), result)


def once(function):
    """Seconds and result of one call, for work that is long or that should include compilation."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def peak_gigabytes():
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def table(title, *columns):
    """Starts a Markdown table, and returns the function that prints a row."""

    def row(*cells):
        print("| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)

    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))
    return row
