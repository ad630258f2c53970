"""The interface of a class of Q-functions, and its plainest kind: a stack of tables in memory."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jfqi._base import Array, ArrayLike, Flag, Float, InputError, Int, Scalar, checks, record
from jfqi._base.loops import map_blocks, power_of_two, spoil, take
from jfqi._base.precision import argmin, as_array, dot, is_concrete
from jfqi._base.types import PairMask, QStack, QTable
from jfqi._model.bellman import on_allowed
from jfqi._search import direct, screened
from jfqi._search.closure import Closure, stack_closure
from jfqi._search.problem import Nearest, Norm, Part, Problem, Targets, nearer
from jfqi._search.tuning import Tuning, tune


class Member(NamedTuple):
    """A member's table, and its place in `stack()` if the class can tell."""

    q: QTable
    place: Int[Array, ""] | None = None


@record
class Update:
    """The member with the least loss. Fields have a leading M for a stack of targets.

    Attributes:
        index: Its place in F; the lowest, among ties. Under a trace, -1 marks bad input.
        loss: Its loss; NaN on bad input.
        q: Its table, for a class that is not stacked; else None, since it is `F[index]`.
    """

    index: Int[Array, "*M"] | None
    loss: Float[Array, "*M"]
    q: Float[Array, "*M S A"] | None = None


class FunctionClass(ABC):
    """A finite class of Q-functions. It stands in for the array F everywhere.

    A subclass is a JAX pytree, and defines the four abstract members. Its methods run with x64 on. The updates,
    `fqi` and `check_realizability` need only `nearest`; the losses and `check_closure` list the members.
    """

    is_listed: ClassVar[bool] = False
    is_traceable: ClassVar[bool] = True
    # In float64, jax.numpy's own `argmin` and `@` fail under a caller's `jit` that has x64 off.
    argmin = staticmethod(argmin)
    dot = staticmethod(dot)

    @property
    @abstractmethod
    def table_shape(self) -> tuple[int, int]:
        """(S, A)."""

    @property
    @abstractmethod
    def log_size(self) -> float:
        """The natural logarithm of the number of members."""

    @abstractmethod
    def nearest(self, table: QTable, norm: Norm) -> Member:
        """The member with the least Σ `norm.rho` × (member − `table`)²; the first, among ties. It is traced."""

    @abstractmethod
    def stack(self) -> QStack:
        """All members."""

    @property
    def valid(self) -> Flag:
        """False if the class was built under a trace from bad input."""
        return np.True_

    def nearest_now(self, table: QTable, norm: Norm) -> Member:
        """`nearest`, called from outside a compiled program."""
        return visit_part(type(self).nearest, self, table, norm) if self.is_traceable else self.nearest(table, norm)

    def listed(self) -> "Stack":
        """The class as a stack of its members."""
        return Stack(checks.as_numbers("stack()", self.stack()))

    def update(self, problem: Problem, targets: "Stack", batch_size: int | None) -> Update:
        """The member nearest to the backup of each target."""
        parts = [_update_by_nearest(self, problem, block) for _, block in targets.blocks()]
        return parts[0] if len(parts) == 1 else jax.tree.map(lambda *columns: np.concatenate(columns), *parts)

    def closure(self, problem: Problem, batch_size: int | None) -> Closure:
        """What `check_closure` returns. `problem.bellman(f)` is T f, and `problem.norm` the weights."""
        return stack_closure(self.listed(), problem, batch_size)

    def value_ranges(self, allowed: PairMask) -> tuple[tuple[float, float], tuple[float, float]]:
        """Ranges that hold the members' allowed entries, and their values in non-terminal states."""
        ends = []
        for _, block in self.listed().blocks(power_of_two(2**22 / allowed.size)):
            tables = np.where(allowed, block, np.nan)[:, allowed.any(1)]
            values = np.fmax.reduce(tables, 2)
            ends.append([np.nanmin(tables), values.min(), values.max()])
        least, least_value, _ = np.min(ends, 0).tolist()
        most = float(np.max(ends))
        return (least, most), (least_value, most)

    def require_finite(self, name: str, allowed: PairMask) -> None:
        """Names an entry that is not finite, if there is one. Called only after a result was not finite."""
        return


@jax.jit
def _update_by_nearest(F: FunctionClass, problem: Problem, targets: QStack) -> Update:
    def fit(backup: QTable, variance: Array) -> Update:
        member = F.nearest(backup, problem.norm)
        return Update(member.place, problem.norm.distances(member.q[None], backup)[0] + variance, member.q)

    at_once = power_of_two(2**20 / (problem.norm.rho.size + len(problem.outcomes.pair)))
    values = problem.values(targets, at_once)
    update = direct.for_each_target(fit, problem, Targets(values), at_once)
    return spoil(F.valid & jnp.isfinite(values).all(1) & jnp.isfinite(update.loss), update)


# (part, problem, targets, a note for each target, tuning) to a pytree with a leading M.
type Visit[T] = Callable[[Part, Problem, Targets, Any, Tuning], T]


@record
class Stack(FunctionClass):
    """Members that are listed in one array. Subclasses that hold it in parts override the methods that visit them."""

    members: QStack
    is_listed = True

    def __len__(self) -> int:
        return len(self.members)

    @property
    def table_shape(self) -> tuple[int, int]:
        return self.members.shape[1], self.members.shape[2]

    @property
    def log_size(self) -> float:
        return math.log(len(self))

    @property
    def dtype(self) -> np.dtype:
        return self.members.dtype

    @property
    def part_size(self) -> int:
        return len(self)

    @property
    def devices(self) -> Mesh | None:
        return None

    def stack(self) -> QStack:
        return self.members

    def listed(self) -> "Stack":
        return self

    def nearest(self, table: QTable, norm: Norm) -> Member:
        found = self.reduce(_least, nearer, norm, table, tune(self.part_size, 1, self.table_shape))
        return spoil(jnp.isfinite(found.distance), Member(self.member(found.member), found.member))

    def update(self, problem: Problem, targets: "Stack", batch_size: int | None) -> Update:
        found = jax.tree.map(as_array, self.search(problem, targets, batch_size))
        loss = found.distance + found.variance
        return spoil(abs(loss) < np.inf, Update(found.member, loss))

    def search(self, problem: Problem, targets: "Stack", batch_size: int | None) -> Nearest:
        """The one operation behind the updates and the closure check."""
        tuning = self.tuning(targets, batch_size)
        if not tuning.direct:
            problem = problem.for_search(self.part_size)
        return self.sweep(_search, nearer, problem, targets, None, tuning)

    def tuning(self, targets: "Stack", batch_size: int | None = None) -> Tuning:
        return tune(self.part_size, targets.part_size, self.table_shape, batch_size)

    def sweep[T](
        self, visit: Visit[T], combine: Callable, problem: Problem, targets: "Stack", notes: Any, tuning: Tuning
    ) -> T:
        """Shows every target to every part. `combine` joins two parts' answers, whatever their order or overlap."""
        if targets.devices not in (None, self.devices):
            raise InputError("f_prev is sharded, so F must be sharded over the same mesh.")
        answers = []
        for start, block in targets.blocks():
            own_notes = jax.tree.map(itemgetter(slice(start, start + len(block))), notes)
            answers.append(self.show(visit, combine, problem, block, own_notes, tuning))
        return answers[0] if len(answers) == 1 else jax.tree.map(lambda *columns: np.concatenate(columns), *answers)

    def show[T](
        self, visit: Visit[T], combine: Callable, problem: Problem, tables: QStack, notes: Any, tuning: Tuning
    ) -> T:
        """`sweep`, for one block of targets."""
        if self.part_size < len(self):
            return self.reduce(visit, combine, problem, visit_part(_shared, problem, tables, tuning), notes, tuning)
        # Passing one NumPy array twice would copy it twice.
        return self.reduce(_Visitor(visit), combine, problem, None if tables is self.members else tables, notes, tuning)

    def reduce[T](self, visit: Callable[..., T], combine: Callable[[T, T], T], *shared: object) -> T:
        """Combines `visit(part, *shared)` over the parts. `visit` is compiled, so it must be hashable."""
        return visit_part(visit, Part(self.members, np.int32(0)), *shared)

    def map_members(self, function: Callable[..., Array], *shared: object) -> Array:
        """Joins `function(members, *shared)`, whose last axis runs over the members, across the parts."""
        return visit_part(function, self.members, *shared)

    def member(self, index: Scalar) -> QTable:
        """F[index]; member 0 for the -1 that marks bad input."""
        if isinstance(self.members, np.ndarray) and is_concrete(index):
            return np.asarray(self.members[np.clip(index, 0, len(self) - 1)], self.dtype)
        return visit_part(clipped_member, self.members, index)

    def blocks(self, rows: int | None = None) -> Iterator[tuple[int, QStack]]:
        """The members in order, with the index of each block's first. By default a block is as large as may be."""
        if rows is None:
            yield 0, self.members
            return
        for start in range(0, len(self), rows):
            yield start, np.asarray(self.members[start : min(start + rows, len(self))], self.dtype)

    def require_finite(self, name: str, allowed: PairMask) -> None:
        for start, block in self.blocks(power_of_two(2**22 / allowed.size)):
            for row, state, action in np.argwhere(~np.isfinite(on_allowed(block, np.asarray(allowed))))[:1]:
                at = (start + row, state, action)[name != "F" and len(self) == 1 :]
                raise InputError(f"{checks.entry(name, at)} is {block[row, state, action]}; values must be finite.")


@partial(jax.jit, static_argnums=0)
def visit_part[T](visit: Callable[..., T], *arguments: object) -> T:
    return visit(*arguments)


@dataclasses.dataclass(frozen=True)
class _Visitor:
    """A `Visit` that takes the targets as tables; None stands for the part's own members."""

    visit: Visit

    def __call__(self, part: Part, problem: Problem, tables: QStack | None, notes: Any, tuning: Tuning) -> Any:
        if tables is None:
            # The search itself notices a member that is not finite.
            values = map_blocks(problem.bellman.values, tuning.rows, part.members)
        else:
            values = problem.values(tables, tuning.rows)
        return self.visit(part, problem, Targets(values), notes, tuning)


def _shared(problem: Problem, tables: QStack, tuning: Tuning) -> Targets:
    return problem.shared_targets(tables, tuning.rows)


def _search(part: Part, problem: Problem, targets: Targets, _: None, tuning: Tuning) -> Nearest:
    search = direct.search if tuning.direct else screened.search
    found = search(part.members, problem, targets, tuning)
    return found._replace(member=found.member + part.offset)


def _least(part: Part, norm: Norm, table: QTable, tuning: Tuning) -> Nearest:
    found = direct.least(part.members, norm, table, tuning.rows)
    return found._replace(member=found.member + part.offset)


def clipped_member(members: QStack, index: Scalar) -> QTable:
    return take(members, jnp.clip(index, 0, len(members) - 1))


def require_answer(result: ArrayLike, allowed: PairMask, **inputs: FunctionClass) -> None:
    """Names the cause of a concrete result that is not finite. Good input is never read a second time."""
    if not is_concrete(result) or np.isfinite(np.asarray(result)).all():
        return
    for name, tables in inputs.items():
        tables.require_finite(name, allowed)
    raise InputError("A squared error is not finite. If the values overflow float64, scale them and the rewards down.")
