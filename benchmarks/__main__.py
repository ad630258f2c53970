"""Runs every CPU benchmark, each in a fresh process: `python -m benchmarks [--quick]`."""

import subprocess
import sys

TOPICS = (
    "kernel",
    "core",
    "planning",
    "classes",
    "theory",
    "guarantee",
    "regressors",
    "learning",
    "trust",
    "policies",
    "features",
    "files",
    "acting",
)

if __name__ == "__main__":
    runs = {topic: subprocess.run([sys.executable, "-m", f"benchmarks.{topic}", *sys.argv[1:]]) for topic in TOPICS}
    failed = [topic for topic, run in runs.items() if run.returncode]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
