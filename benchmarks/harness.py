"""Timing, memory and tables for all benchmarks."""

import multiprocessing
import re
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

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
    status = Path("/proc/self/status")
    if status.exists():
        # On Linux, getrusage would include the parent's peak.
        return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def in_fresh_process(function, *arguments):
    """So that peak memory and the first call belong to this job alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def product_rate():
    """The best rate of a large float32 matrix product, by XLA or by NumPy's BLAS, in operations a second."""
    left, right = np.ones((2, 3072, 3072), np.float32)
    resident, product = jax.device_put((left, right)), jax.jit(jax.lax.dot)
    return 2 * len(left) ** 3 / min(measure(lambda: product(*resident), 8).best, measure(lambda: left @ right).best)


def table(title, *columns):
    """Starts a Markdown table, and returns the function that prints a row."""

    def row(*cells):
        print("| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)

    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))
    return row
