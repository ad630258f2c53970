"""The interfaces that users extend, and the way through the kernel."""

import dataclasses
import inspect
import itertools
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfqi
from jfqi._search.problem import Norm
from tests.instances import random_mdp

MDP = random_mdp(0, S=2, A=2, endings=True)
DATA = jfqi.sample(jax.random.key(0), MDP, 200)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Bits(jfqi.FunctionClass):
    """Every table of 0 and `high`."""

    high: float
    table_shape = (2, 2)
    log_size = 4 * math.log(2)

    def nearest(self, table, norm):
        bit = self.argmin(norm.rho[None] * jnp.stack([table, table - self.high]) ** 2, 0)
        return jfqi.Member(bit * self.high)

    def stack(self):
        return self.high * np.array(list(itertools.product([0.0, 1.0], repeat=4))).reshape(-1, 2, 2)


def test_a_users_class_gives_the_answers_of_its_stack():
    bits = Bits(0.5)
    F = bits.stack()
    np.testing.assert_array_equal(
        jfqi.empirical_update(bits, bits, DATA, 0.9).q, F[jfqi.empirical_update(F, F, DATA, 0.9).index]
    )
    np.testing.assert_array_equal(jfqi.fqi(bits, DATA, 0.9, 5).q, jfqi.fqi(F, DATA, 0.9, 5).q)
    np.testing.assert_array_equal(jax.jit(lambda g: jfqi.fqi(bits, DATA, g, 5).q)(0.9), jfqi.fqi(F, DATA, 0.9, 5).q)
    np.testing.assert_array_equal(jfqi.population_loss(bits, F[3], MDP), jfqi.population_loss(F, F[3], MDP))
    np.testing.assert_array_equal(jfqi.basins(bits, MDP).basin, jfqi.basins(F, MDP).basin)
    assert jfqi.check_closure(bits, MDP).error == jfqi.check_closure(F, MDP).error > 0
    assert jfqi.closure_witness(bits, MDP).gap == jfqi.closure_witness(F, MDP).gap > 0
    assert jfqi.check_realizability(bits, MDP).distance == pytest.approx(jfqi.check_realizability(F, MDP).distance)


def test_a_class_that_is_no_pytree_is_told_so():
    class Bare(Bits):
        pass

    with pytest.raises(jfqi.InputError, match="Bare must be a pytree"):
        jfqi.fqi(Bare(1.0), DATA, 0.9, 1)


def test_a_grids_closure_names_its_worst_member():
    grid = jfqi.GridClass([0.0, 0.5, 1.0], [0, 1], 2)
    report = jfqi.check_closure(grid, MDP)
    assert report.exact and report.missing == report.worst
    assert jfqi.check_closure(grid.stack(), MDP).distance[report.worst] == pytest.approx(report.error)


@pytest.mark.parametrize("members", [7, 1201], ids=["direct", "screened"])
def test_the_way_to_the_norm_is_short(members, monkeypatch):
    root = Path(jfqi.__file__).parent
    ways = []
    square = Norm.square

    def spy(*arguments):
        # `Queue.fold` is a loop, like JAX's own.
        files = [Path(frame.filename) for frame in inspect.stack(0) if not frame.filename.endswith("queues.py")]
        ways.append([file.name for file, _ in itertools.groupby(file for file in files if root in file.parents)])
        return square(*arguments)

    monkeypatch.setattr(Norm, "square", spy)
    F = np.random.default_rng(0).normal(size=(members, 2, 2))
    jfqi.empirical_update(F, F, DATA, 0.9)
    deciding = [["problem.py", *way[way[0] == "problem.py" :]] for way in ways if {"direct.py", "settle.py"} & set(way)]
    assert deciding
    assert all(len(way) == len(set(way)) <= 6 for way in deciding), deciding


def test_records_print_in_a_few_lines():
    F = np.random.default_rng(0).normal(size=(50, 2, 2))
    assert (
        repr(jfqi.empirical_update(F[:1], F[0], jfqi.Dataset([0], [0], [F[0, 0, 0] + 2], [0], [1]), 0))
        == "Update(index=0, loss=4)"
    )
    assert "distance=float32[50]" in repr(jfqi.definitions.check_closure(F, MDP))
    for result in (MDP, DATA, jfqi.count(DATA), jfqi.solve(MDP), jfqi.check_closure(F, MDP), jfqi.fqi(F, DATA, 0.9, 5)):
        assert len(repr(result)) < 300 and repr(result).startswith(type(result).__name__)
        assert type(result).__name__ in jfqi.__all__
