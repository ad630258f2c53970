"""Degenerate sizes, extreme scales, damaged files, interrupts and full disks: a right answer or a clear error."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest

import jfqi
from jfqi._cli import main, solve
from jfqi.regressors import KNN, MLP, Kernel, Linear, Table

GAMMAS, SCALES = [0, 1e-12, 1 - 1e-12, 1], [1e-300, 1, 1e300]
ROWS = {"state": [0, 0, 1], "action": [0, 1, 0], "next_state": [1, 0, 1], "p": [1.0] * 3, "reward": [0.5, 1, 2]}
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pl.DataFrame(ROWS).write_csv("in.csv")

    def run(line):
        """The status and what was printed. A failure must be one line and nothing else."""
        status, (out, error) = main(line.split()), capsys.readouterr()
        assert (out, error.count("\n")) == ("", 1) if status else not error
        return status, out or error

    return run


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("gamma", GAMMAS)
def test_one_state_one_action_and_one_row(run, gamma, scale):
    Path("model.csv").write_text(f"s,a,sp,p,r\n0,0,0,1,{scale}\n")
    Path("log.csv").write_text(f"s,a,sp,r\n0,0,0,{scale}\n")
    for command in ("solve model.csv", "fit log.csv"):
        status, printed = run(f"{command} --gamma {gamma} --json")
        if gamma == 1 or np.isinf(scale / (1 - gamma)):
            assert status == 1
            assert ("unbounded" if gamma == 1 else "overflow") in printed
        else:
            assert json.loads(printed)["policy"][0]["value"] / scale == pytest.approx(1 / (1 - gamma), rel=1e-9)


@pytest.mark.parametrize("gamma", GAMMAS)
def test_a_class_of_one_member(gamma):
    mdp = jfqi.MDP.from_outcomes([0], [0], [0], [1], [3], [True], gamma=gamma)
    log, F = jfqi.sample(jax.random.key(0), mdp, 1), np.ones((1, 1, 1))
    assert jfqi.fqi(F, log, gamma, 3).path.tolist() == [0, 0, 0]
    assert jfqi.empirical_update(F, F[0], log, gamma).loss == jfqi.check_closure(F, mdp).error == 4


@pytest.mark.parametrize("regressor", [KNN(2), Kernel(), Linear(), MLP((4,), steps=20)], ids=lambda r: type(r).__name__)
def test_a_regressor_follows_the_scale_of_the_rewards(regressor):
    random = np.random.default_rng(0)
    states, action, reward = random.normal(size=(21, 2)), random.integers(2, size=20), random.random(20)

    def values(scale):
        log = jfqi.Dataset(states[:-1], action, reward * scale, states[1:])
        return jfqi.fqi(regressor, log, 0.5, 3).predict(states) / scale

    for scale in (2.0**-990, 2.0**990):
        np.testing.assert_allclose(values(scale), values(1), rtol=1e-4)


def test_squares_that_leave_float64_are_refused():
    def path(scale):
        log = jfqi.Dataset([0], [0], [2 * scale], [0], [True])
        return jfqi.fqi(np.arange(3.0).reshape(3, 1, 1) * scale, log, 0.5, 1).path.tolist()

    assert path(1e-130) == path(1e130) == [2]
    with pytest.raises(ValueError, match="underflow"):
        path(1e-300)
    with pytest.raises(ValueError, match="overflow"):
        jfqi.fqi(np.zeros((1, 1, 1)), jfqi.Dataset([0], [0], [1e300], [0]), 0.5, 1)


def test_huge_rewards_are_averaged_or_refused():
    def mean(*rewards):
        return jfqi.fqi(Table(), jfqi.Dataset([0, 0], [0, 0], rewards, [0, 0]), 0, 1).q.item()

    assert mean(1e300, 3e300) == pytest.approx(2e300)
    with pytest.raises(ValueError, match="sum of the rewards overflows"):
        mean(1e308, 1e308)


def damaged(path, copies):
    """Rewrites the file again and again: cut short, or with a few bytes changed."""
    random, whole = np.random.default_rng(0), np.fromfile(path, np.uint8)
    for copy in range(copies):
        data = whole.copy()
        data[random.integers(len(data), size=3)] = random.integers(256, size=3)
        (data if copy % 5 else whole[: random.integers(len(whole))]).tofile(path)
        yield


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "npz", "h5"])
def test_a_damaged_file_is_read_or_named(tmp_path, suffix):
    path, frame = tmp_path / f"in.{suffix}", pl.DataFrame(ROWS)
    if suffix == "h5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.update(ROWS)
    elif suffix == "npz":
        np.savez_compressed(path, **ROWS)
    else:
        {"csv": frame.write_csv, "jsonl": frame.write_ndjson, "parquet": frame.write_parquet}[suffix](path)
    messages = []
    for _ in damaged(path, 100):
        try:
            jfqi.read_mdp(path, gamma=0.5)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) >= 20
    assert all(path.name in message for message in messages)


def test_a_damaged_class_file_is_named(run):
    np.save("F.npy", np.zeros((1, 2, 2)))
    Path("F.npy").write_bytes(Path("F.npy").read_bytes().replace(b"}", b" ", 1))
    assert "F.npy is not an array" in run("analyze in.csv --gamma 0.5 --class F.npy")[1]


@pytest.mark.parametrize("library", [np, jnp], ids=["numpy", "xla"])
def test_running_out_of_memory_is_one_line(run, monkeypatch, library):
    monkeypatch.setattr(solve, "solve", lambda _: np.asarray(library.ones((2**23, 2**23), np.float32)))
    status, printed = run("solve in.csv --gamma 0.5")
    assert (status, "out of memory" in printed.lower()) == (1, True)


@pytest.mark.parametrize("room", [0, 1])
def test_a_full_disk_keeps_both_files_of_an_older_analysis(run, monkeypatch, room):
    synced = iter(range(2))

    def fill(_):
        if next(synced) == room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("out").mkdir()
    old = {"analysis.json": "old", "analysis.png": "old"}
    for name, text in old.items():
        Path("out", name).write_text(text)
    monkeypatch.setattr(os, "fsync", fill)
    monkeypatch.setattr("jfqi._cli.analyze._replicate", lambda *_: None)
    printed = run("analyze in.csv --gamma 0.5 --members 2 --out out")[1]
    assert printed == f"jfqi: cannot write {Path('out', list(old)[room])}: {os.strerror(errno.ENOSPC)}\n"
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == old


INTERRUPTED = """
import os, signal, threading, time, jax
from jfqi._cli import launch, solve

def compute(_):
    loop = jax.jit(lambda x: jax.lax.while_loop(lambda x: x < 2, jax.numpy.cos, x)).lower(0.0).compile()
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    float(loop(0.0))

def write(_):
    signal.raise_signal(signal.SIGINT)
    time.sleep(60)

signal.signal(signal.SIGINT, signal.default_int_handler)
{}
launch()
"""


@posix
@pytest.mark.parametrize("during", ["solve.solve = compute", "os.fsync = write"])
def test_an_interrupt_ends_the_command_and_keeps_the_old_file(tmp_path, during):
    source, out = tmp_path / "in.csv", tmp_path / "out.csv"
    pl.DataFrame(ROWS).write_csv(source)
    out.write_text("old")
    command = [sys.executable, "-c", INTERRUPTED.format(during), "solve", source, "--gamma", "0.5", "--out", out]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=50)
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "jfqi: interrupted\n")
    assert (out.read_text(), sorted(os.listdir(tmp_path))) == ("old", ["in.csv", "out.csv"])
