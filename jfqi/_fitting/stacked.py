"""A stacked class as a regressor whose fit is an argmin."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jfqi._base.checks import require_shape
from jfqi._base.loops import take
from jfqi._base.precision import Array
from jfqi._base.records import record
from jfqi._fitting.result import TableQ
from jfqi._kernel.classes import as_class
from jfqi._kernel.problem import Problem
from jfqi._kernel.search import nearest
from jfqi._kernel.tuning import tune
from jfqi._model.bellman import as_tables, require_finite_tables


def first_table(init: Array, problem: Problem) -> Array:
    """f₀ as a checked float64 table; the zero function if `init` is None."""
    if init is None:
        return np.zeros(problem.rho.shape)
    init = as_tables("init", init)
    require_shape("init", init, problem.rho.shape, "[S, A]")
    require_finite_tables("init", init, problem.bellman.allowed)
    return init.astype(np.float64)


@record
class StackedFitter:
    """An iterate is (index, table). The table is NaN once anything was not finite."""

    F: Array
    problem: Problem

    @classmethod
    def bind(cls, F: Array, data: Any, gamma: Array) -> "StackedFitter":
        F = as_class(F)
        return cls(F, Problem.of_log(data, F.shape[1:], gamma, variance=False))

    @property
    def memory(self) -> int:
        return len(self.F)

    @property
    def valid(self) -> Array:
        return self.problem.bellman.gamma == self.problem.bellman.gamma

    def start(self, init: Array) -> tuple[Array, Array]:
        return np.int32(-1), first_table(init, self.problem)

    def step(self, iterate: tuple[Array, Array]) -> tuple[Array, Array]:
        found = nearest(self.problem, self.F, iterate[1], tune(len(self.F), 1, self.F.shape[1:]))
        finite = jnp.isfinite(found.distance[0])
        index = jnp.where(finite, found.index[0], -1)
        return index, jnp.where(finite, take(self.F, jnp.maximum(index, 0)).astype(jnp.float64), jnp.nan)

    def watch(self, iterate: tuple[Array, Array]) -> Array:
        return self.problem.members(iterate[1])

    def identity(self, iterate: tuple[Array, Array]) -> Array:
        return iterate[0].astype(jnp.int64)

    def finish(self, iterate: tuple[Array, Array]) -> TableQ:
        return TableQ(iterate[1], self.problem.bellman.allowed)
