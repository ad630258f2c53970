"""Classes that are sharded over devices and processes, or streamed from disk."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jfqi
from jfqi._search import storage
from tests import oracles
from tests.instances import random_mdp
from tests.routes import route


def run_together(*argument_lists):
    command, root = [sys.executable, "-m", "tests.across_devices"], Path(__file__).parents[1]
    options = {"cwd": root, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*command, *map(str, arguments)], **options) for arguments in argument_lists]
    try:
        for process in processes:
            output, _ = process.communicate(timeout=500)
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def test_eight_devices_give_the_same_indices_and_none_holds_the_class():
    run_together([8])


def test_two_processes_give_the_same_indices():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    run_together([2, port, 0], [2, port, 1])


@pytest.fixture
def on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "STREAM_ENTRIES", 21 * 40)

    def save(F):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.save(path, F)
        return np.load(path, mmap_mode="r")

    return save


def test_a_class_on_disk_streams_to_the_same_answers(on_disk):
    mdp, rng = random_mdp(0, 7, 3, endings=True), np.random.default_rng(0)
    data = jfqi.sample(jax.random.key(0), mdp, 300)
    F = rng.normal(size=(30, 7, 3))[rng.integers(30, size=131)].astype(np.float32)
    stored, losses = on_disk(F), oracles.losses(F, F, data, 0.9)
    assert storage.as_class(stored).part_size == 33
    for name in ("direct", "both"):
        with route(name):
            index = jfqi.empirical_update(stored, stored, data, 0.9).index
        np.testing.assert_array_equal(index, losses.argmin(1))
    np.testing.assert_allclose(jfqi.empirical_loss(stored, F[3], data, 0.9), losses[3])
    np.testing.assert_array_equal(jfqi.check_closure(stored, mdp).nearest, oracles.distances(F, F, mdp).argmin(1))
    np.testing.assert_array_equal(jfqi.fqi(stored, data, 0.9, 6).path, jfqi.fqi(F, data, 0.9, 6).path)
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.jit(lambda gamma: jfqi.empirical_update(stored, F[0], data, gamma))(0.9)
    F[100, 2, 1] = np.nan
    with pytest.raises(ValueError, match=r"F\[100, 2, 1\] is nan"):
        jfqi.empirical_update(on_disk(F), F[0], data, 0.9)


def test_closure_is_verified_across_parts(on_disk):
    mdp = jfqi.problems.chain(40, slip=0, gamma=1)
    F = oracles.orbit(mdp, 41)[::-1]
    assert jfqi.check_closure(on_disk(F), mdp).closed
    first_pair = np.arange(80).reshape(40, 2) == 0
    assert jfqi.check_closure(on_disk(np.delete(F, 20, 0)), mdp, first_pair).missing == 20
