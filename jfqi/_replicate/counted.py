"""Runs that see each log as `Counts`: a user's algorithm, and FQI on a class that is not listed."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jfqi._base import Array, Float, InputError, Int, Scalar, record, static
from jfqi._base.precision import widen
from jfqi._base.types import PairMask, QStack, QTable
from jfqi._fqi.fitter import Fitter, Rules
from jfqi._fqi.loop import iterate_fits
from jfqi._model.bellman import Bellman, on_allowed
from jfqi._model.counts import Counts
from jfqi._model.labels import Labels
from jfqi._model.mdp import MDP
from jfqi._model.outcomes import Outcomes
from jfqi._replicate.draws import as_counts
from jfqi._replicate.runs import over_logs
from jfqi._search.function_class import FunctionClass
from jfqi._search.problem import Norm

type Algorithm = Callable[[Any, Counts, Any], Any]


@record
class Setting:
    """What turns the number of each possible row into `Counts`."""

    rows: Outcomes
    allowed: PairMask
    gamma: Float[Array, ""]
    labels: Labels = static()

    @classmethod
    def of(cls, mdp: MDP, rows: Outcomes) -> Self:
        return cls(rows, mdp.allowed, mdp.gamma, mdp.labels)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def run_counted(setting: Setting, shared: Any, numbers: Array, job: Callable, option: Any, mesh: Mesh | None) -> Any:
    """`job(option, shared, counts, gamma)` for each log."""

    def run(common: tuple[Setting, Any], number: Array) -> Any:
        setting, shared = common
        return job(option, shared, as_counts(setting.rows, number, setting.allowed, setting.labels), setting.gamma)

    return over_logs(run, (setting, shared), numbers, mesh)


def require_algorithm(algorithm: Algorithm) -> None:
    try:
        inspect.signature(algorithm).bind("F", "counts", "gamma")
    except TypeError as error:
        raise InputError(f"algorithm must be a function (F, counts, gamma) -> index: {error}.") from None


def run_algorithm(algorithm: Algorithm, members: QStack, counts: Counts, gamma: Scalar) -> Int[Array, ""]:
    try:
        index = algorithm(members, counts, gamma)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(
            "algorithm is traced, so it must use jax.numpy, and cannot branch in Python on F, counts or gamma: "
            + str(error).splitlines()[0]
        ) from error
    if (
        not isinstance(index, int | np.integer | jax.Array)
        or np.ndim(index)
        or jnp.asarray(index).dtype.kind not in "iu"
    ):
        found = jax.typeof(index) if isinstance(index, jax.Array) else type(index).__name__
        raise InputError(f"algorithm must return the index of a member, one whole number; it returned a {found}.")
    return jnp.asarray(index, jnp.int64)


class Ending(NamedTuple):
    """An iterate, its place in the class or -1, and the largest squared step error on the way to it."""

    table: QTable
    place: Scalar
    worst_step: Scalar


@record
class _WatchedFitter(Fitter[Ending]):
    """FQI on the `counted` model, whose steps are measured against the `true` one."""

    F: FunctionClass
    counted: Bellman
    norm: Norm
    true: Bellman
    rho: QTable
    memory: int = static()

    @property
    def rules(self) -> Rules:
        return Rules(np.True_, None, self.memory)

    def start(self, init: Any) -> Ending:
        return Ending(init, np.int32(-1), np.float64(0))

    def step(self, iterate: Ending) -> Ending:
        member = self.F.nearest(self.counted(iterate.table), self.norm)
        table = widen(member.q)
        error = on_allowed(table, self.true.allowed) - self.true(iterate.table)
        place = iterate.place if member.place is None else jnp.asarray(member.place, jnp.int32)
        return Ending(table, place, jnp.maximum(iterate.worst_step, (self.rho * error * error).sum()))

    def watch(self, iterate: Ending) -> QTable:
        return on_allowed(iterate.table, self.true.allowed)

    def finish(self, iterate: Ending) -> NoReturn:
        raise NotImplementedError("A replication keeps only the table of each last iterate.")


def fit_class(memory: int, shared: tuple, counts: Counts, gamma: Scalar) -> Ending:
    F, true, rho, first, iterations = shared
    counts = dataclasses.replace(counts, labels=Labels())
    counted = Bellman.of(counts.as_mdp(gamma), shares=true.shares)
    fitter = _WatchedFitter(F, counted, Norm.of(counts.rho, counts.allowed), true, rho, memory)
    return iterate_fits(fitter, fitter.start(first), iterations, None, memory, keep=False).iterate
