"""The commands keep their compilations between runs; the library sets no global flag."""

import os
import subprocess
import sys

import jax

import jfqi


def analyze(cache):
    environment = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    environment |= {"XDG_CACHE_HOME": str(cache), "JAX_LOG_COMPILES": "1"}
    command = [sys.executable, "-m", "jfqi", "analyze", "--json"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def test_a_second_run_compiles_nothing(tmp_path):
    first = analyze(tmp_path)
    second = analyze(tmp_path)
    assert second.stdout == first.stdout
    assert "cache hit" not in first.stderr
    assert second.stderr.count("cache hit") == second.stderr.count("Finished XLA compilation") > 0


def test_a_damaged_or_unusable_cache_costs_only_time(tmp_path):
    expected = analyze(tmp_path).stdout
    programs = [path for path in tmp_path.rglob("*") if path.is_file()]
    for program in programs:
        program.write_bytes(program.read_bytes()[:100])
    assert analyze(tmp_path).stdout == expected
    assert analyze(programs[0]).stdout == expected


def test_the_library_keeps_no_compilations():
    before = dict(jax.config.values)
    jfqi.solve(jfqi.problems.chain(3))
    assert jax.config.values == before
    assert "jfqi" not in str(before["jax_compilation_cache_dir"])
