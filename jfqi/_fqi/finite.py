"""A finite class as a regressor whose fit is an argmin."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jfqi._base import Array, ArrayLike, Int, record, static
from jfqi._base.loops import spoil
from jfqi._base.precision import widen
from jfqi._base.types import QTable
from jfqi._fqi.fitter import Fitter, Learner, Rules, fingerprint
from jfqi._fqi.functions import QFunction, QLike, first_table
from jfqi._model.bellman import Bellman, on_allowed
from jfqi._model.counts import Counts, count
from jfqi._model.data import Dataset
from jfqi._model.labels import Labels
from jfqi._model.policy import Policy, shares_if_any
from jfqi._model.tally import tally
from jfqi._search.function_class import FunctionClass, Member, require_answer
from jfqi._search.problem import Norm

# The longest cycle that is recognised in a class that is not listed. A longer one is simply iterated.
_LONGEST_CYCLE = 1024


@dataclasses.dataclass(frozen=True)
class Argmin(Learner):
    F: FunctionClass

    def bind(self, data: Dataset | Counts, gamma: ArrayLike, policy: Policy | None = None) -> ClassFitter:
        tallied = tally(data, self.F.table_shape, gamma, self.F.valid) if policy is None else None
        if tallied is None:
            counts = count(data, self.F.table_shape)
            mdp = counts.as_mdp(gamma)
            tallied = Bellman.of(mdp, shares=shares_if_any(mdp, policy), valid=self.F.valid), counts.rho
        bellman, rho = tallied
        return ClassFitter(self.F, bellman, Norm.of(rho, bellman.allowed), data.labels)


@record
class ClassFitter(Fitter[Member]):
    """An iterate is a member. Its table is NaN once anything was not finite."""

    F: FunctionClass
    bellman: Bellman
    norm: Norm
    labels: Labels = static()

    @property
    def rules(self) -> Rules:
        memory = round(np.exp(self.F.log_size)) if self.F.is_listed else _LONGEST_CYCLE
        return Rules(self.bellman.gamma >= 0, None, memory, is_indexed=self.F.is_listed)

    @property
    def is_traceable(self) -> bool:
        return self.F.is_traceable

    def start(self, init: QLike | None) -> Member:
        return Member(first_table(init, self.bellman.allowed, self.labels), np.array(-1, np.int32))

    def step(self, iterate: Member) -> Member:
        backup = self.bellman(iterate.q)
        member = self.F.nearest(backup, self.norm)
        place = member.place if self.F.is_listed else iterate.place
        return spoil(jnp.isfinite(backup + self.watch(iterate)).all(), Member(widen(member.q), place))

    def watch(self, iterate: Member) -> QTable:
        return on_allowed(iterate.q, self.bellman.allowed)

    def identity(self, iterate: Member) -> Int[Array, ""]:
        return jnp.asarray(iterate.place, jnp.int64) if self.F.is_listed else fingerprint(iterate.q)

    def finish(self, iterate: Member) -> QFunction:
        return QFunction.of_table(iterate.q, self.bellman.allowed, self.labels)

    def for_loop(self) -> ClassFitter:
        return dataclasses.replace(self, labels=Labels())

    def explain_failure(self) -> None:
        require_answer(np.nan, self.bellman.allowed, F=self.F)
