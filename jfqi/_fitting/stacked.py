"""A stacked class as a regressor whose fit is an argmin."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jfqi._base.checks import require_shape
from jfqi._base.precision import Array, namespace
from jfqi._base.records import record
from jfqi._fitting.policies import choices, expected_values, probabilities
from jfqi._fitting.result import TableQ
from jfqi._kernel.classes import as_class
from jfqi._kernel.parts import is_streamed, member, part_size
from jfqi._kernel.problem import Problem
from jfqi._kernel.search import nearest
from jfqi._kernel.tuning import tune
from jfqi._model.bellman import Bellman, as_tables, require_finite_tables
from jfqi._model.counts import count
from jfqi._model.mdp import MDP, as_policy


def first_table(init: Array, problem: Problem | Bellman) -> Array:
    """f₀ as a checked float64 table; the zero function if `init` is None."""
    allowed = (problem if isinstance(problem, Bellman) else problem.bellman).allowed
    if init is None:
        return np.zeros(allowed.shape)
    init = as_tables("init", init)
    require_shape("init", init, allowed.shape, "[S, A]")
    require_finite_tables("init", init, allowed)
    return init.astype(np.float64)


def policy_table(policy: Any, mdp: MDP) -> Array:
    """A policy as checked probabilities `[S, A]`, which are 0 in terminal states; NaN on bad traced input."""
    chosen = choices(policy, np.arange(mdp.num_states, dtype=np.int32))
    xp = namespace(chosen, mdp.allowed)
    acts = ~mdp.terminal.reshape(-1, *[1] * (chosen.ndim - 1))
    anything = 0 if chosen.ndim == 1 else 1 / chosen.shape[1]
    shares, valid = as_policy(mdp, probabilities(xp.where(acts, chosen, anything), mdp.num_actions))
    return xp.where(valid, shares, np.nan)


@record
class StackedFitter:
    """An iterate is (index, table). The table is NaN once anything was not finite."""

    F: Array
    problem: Problem
    policy: Array = None

    @classmethod
    def bind(cls, F: Array, data: Any, gamma: Array, policy: Any = None) -> "StackedFitter":
        F = as_class(F)
        counts = count(data, F.shape[1:])
        shares = None if policy is None else policy_table(policy, counts.as_mdp(gamma))
        return cls(F, Problem.of_log(counts, F.shape[1:], gamma, variance=False), shares)

    @property
    def memory(self) -> int:
        return len(self.F)

    @property
    def valid(self) -> Array:
        return self.problem.bellman.gamma == self.problem.bellman.gamma

    @property
    def on_host(self) -> bool:
        return is_streamed(self.F)

    def start(self, init: Array) -> tuple[Array, Array]:
        return np.int32(-1), first_table(init, self.problem)

    def step(self, iterate: tuple[Array, Array]) -> tuple[Array, Array]:
        target = iterate[1]
        if self.policy is not None:
            target = jnp.broadcast_to(expected_values(target, self.policy)[:, None], target.shape)
        found = nearest(self.problem, self.F, target, tune(part_size(self.F), 1, self.F.shape[1:]))
        finite = jnp.isfinite(found.distance[0])
        index = jnp.where(finite, found.index[0], -1)
        return index, jnp.where(finite, member(self.F, index).astype(jnp.float64), jnp.nan)

    def watch(self, iterate: tuple[Array, Array]) -> Array:
        return self.problem.members(iterate[1])

    def identity(self, iterate: tuple[Array, Array]) -> Array:
        return iterate[0].astype(jnp.int64)

    def finish(self, iterate: tuple[Array, Array]) -> TableQ:
        return TableQ(iterate[1], self.problem.bellman.allowed)
