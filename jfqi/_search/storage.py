"""Stacks that are held in parts, sharded over devices or streamed from disk, and which kind an argument is."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jfqi._base import Array, ArrayLike, InputError, Scalar, checks, record, static
from jfqi._base.loops import pad_rows
from jfqi._base.precision import in_float64, is_concrete
from jfqi._base.types import PairMask, QStack, QTable
from jfqi._model.bellman import as_tables
from jfqi._model.labels import Labels
from jfqi._search.function_class import FunctionClass, Stack, Visit, clipped_member, visit_part
from jfqi._search.problem import Part, Problem, Targets
from jfqi._search.tuning import Tuning

MAX_MEMBERS = 2**31 - 2**20
MAX_BUILT_ENTRIES = 2**29
# The entries of a memory-mapped class that are held at once; an eighth of this, if they have to be converted.
STREAM_ENTRIES = 2**25
# At this scale, the square of a rounding error is near the least float64.
_LEAST_SCALE = 1e-137


@record
class ShardedClass(Stack):
    """A stacked class whose members are spread over a mesh. Build one with `shard`.

    The last member is repeated until the number of members divides; its copies lose every tie.
    """

    size: int = static()
    mesh: Mesh = static()

    def __len__(self) -> int:
        return self.size

    @property
    def part_size(self) -> int:
        return len(self.members) // self.mesh.size

    @property
    def devices(self) -> Mesh:
        return self.mesh

    def stack(self) -> QStack:
        return np.asarray(self.members)[: len(self)]

    def sweep[T](
        self, visit: Visit[T], combine: Callable, problem: Problem, targets: Stack, notes: Any, tuning: Tuning
    ) -> T:
        if targets.devices != self.mesh:
            return super().sweep(visit, combine, problem, targets, notes, tuning)
        return _ring(visit, combine, self, problem, targets, notes, tuning)

    def reduce[T](self, visit: Callable[..., T], combine: Callable[[T, T], T], *shared: object) -> T:
        return _reduce_shards(visit, combine, self, shared)

    def map_members(self, function: Callable[..., Array], *shared: object) -> Array:
        return _map_shards(function, self, shared)

    def member(self, index: Scalar) -> QTable:
        return self.reduce(_own_member, _owner_first, jnp.maximum(index, 0))[1]

    def blocks(self, rows: int | None = None) -> Iterator[tuple[int, QStack]]:
        return Stack(self.stack()).blocks(rows)

    def require_finite(self, name: str, allowed: PairMask) -> None:
        if self.mesh.is_multi_process:
            raise InputError(f"{name} or a target holds a value that is not finite, or whose square overflows.")
        super().require_finite(name, allowed)

    def on_devices[T](self, local: Callable[[Part, Any, Any], T], shared: object, spread: object = None) -> T:
        """Calls `local(part, shared, its share of spread)` on every device. All must return the same."""
        axes = self.mesh.axis_names

        def on_device(members: QStack, shared: object, spread: object) -> T:
            rank = lax.axis_index(axes)

            def from_first(leaf: Array) -> Array:
                """Under a caller's `jit` each device has computed its own copy, and their roundings may differ."""
                return lax.psum(jnp.where(rank == 0, leaf, 0), axes) if leaf.dtype == np.float64 else leaf

            return local(Part(members, rank * np.int32(self.part_size)), jax.tree.map(from_first, shared), spread)

        specs = (PartitionSpec(axes), PartitionSpec(), PartitionSpec(axes))
        mapped = jax.shard_map(on_device, mesh=self.mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)
        return mapped(self.members, shared, spread)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _reduce_shards[T](visit: Callable[..., T], combine: Callable, F: ShardedClass, shared: tuple) -> T:
    def local(part: Part, shared: tuple, _: None) -> T:
        answers = lax.all_gather(visit(part, *shared), F.mesh.axis_names)
        first = jax.tree.map(lambda column: column[0], answers)
        return lax.scan(lambda best, answer: (combine(best, answer), None), first, answers)[0]

    return F.on_devices(local, shared)


@functools.partial(jax.jit, static_argnums=0)
def _map_shards(function: Callable[..., Array], F: ShardedClass, shared: tuple) -> Array:
    def local(part: Part, shared: tuple, _: None) -> Array:
        result = function(part.members, *shared)
        return lax.all_gather(result, F.mesh.axis_names, axis=result.ndim - 1, tiled=True)

    return F.on_devices(local, shared)[..., : len(F)]


class _Luggage(NamedTuple):
    targets: Targets
    notes: Any
    best: Any


@functools.partial(jax.jit, static_argnums=(0, 1))
def _ring[T](
    visit: Visit[T], combine: Callable, F: ShardedClass, problem: Problem, targets: Stack, notes: Any, tuning: Tuning
) -> T:
    """Each device's targets travel once round the mesh with their best answer so far."""
    onward = [(device, (device + 1) % F.mesh.size) for device in range(F.mesh.size)]

    def local(part: Part, problem: Problem, spread: tuple[QStack, Any]) -> T:
        def step(turn: Array, luggage: _Luggage) -> _Luggage:
            answer = visit(part, problem, luggage.targets, luggage.notes, tuning)
            best = jax.tree.map(functools.partial(jnp.where, turn == 0), answer, combine(luggage.best, answer))
            return lax.ppermute(luggage._replace(best=best), F.mesh.axis_names, onward)

        tables, notes = spread
        own = problem.shared_targets(tables, tuning.rows)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(visit, part, problem, own, notes, tuning))
        last = lax.fori_loop(np.int32(0), np.int32(F.mesh.size), step, _Luggage(own, notes, blank))
        return lax.all_gather(last.best, F.mesh.axis_names, tiled=True)

    notes = jax.tree.map(lambda column: pad_rows(column, len(targets.members)), notes)
    return jax.tree.map(lambda column: column[: len(targets)], F.on_devices(local, problem, (targets.members, notes)))


def _own_member(part: Part, index: Array) -> tuple[Array, QTable]:
    place = index - part.offset
    return (place >= 0) & (place < len(part.members)), clipped_member(part.members, place)


def _owner_first(one: tuple[Array, QTable], other: tuple[Array, QTable]) -> tuple[Array, QTable]:
    return jax.tree.map(functools.partial(jnp.where, other[0]), other, one)


@record
class Streamed(Stack):
    """A memory-mapped stack, of which one part is held at a time."""

    is_traceable = False

    @property
    def dtype(self) -> np.dtype:
        """The least float type that holds the stored numbers."""
        return min(np.promote_types(self.members.dtype, np.float32), np.dtype(np.float64))

    @property
    def part_size(self) -> int:
        entries = STREAM_ENTRIES if self.dtype == self.members.dtype else STREAM_ENTRIES // 8
        parts = -(-self.members.size // entries)
        return -(-len(self) // parts)

    def stack(self) -> QStack:
        return np.asarray(self.members, self.dtype)

    def reduce[T](self, visit: Callable[..., T], combine: Callable[[T, T], T], *shared: object) -> T:
        checks.require_concrete("A memory-mapped class streams from Python", shared)
        # Waiting for each part keeps the next ones from being loaded meanwhile.
        parts = (Part(block, np.int32(start)) for start, block in self.blocks())
        answers = (jax.block_until_ready(visit_part(visit, part, *shared)) for part in parts)
        return functools.reduce(functools.partial(visit_part, combine), answers)

    def map_members(self, function: Callable[..., Array], *shared: object) -> Array:
        checks.require_concrete("A memory-mapped class streams from Python", shared)
        return np.concatenate([np.asarray(visit_part(function, block, *shared)) for _, block in self.blocks()], -1)

    def blocks(self, rows: int | None = None) -> Iterator[tuple[int, QStack]]:
        return super().blocks(rows or self.part_size)


@in_float64
def shard(F: ArrayLike | FunctionClass, mesh: Mesh) -> ShardedClass:
    """Spreads a class over all the devices of `mesh`. The result stands in for F, with the same answers.

    N need not divide. Each process reads only the members of its own devices, so F may be memory-mapped.
    """
    checks.require_concrete("shard places a class on devices", F)
    if not isinstance(mesh, Mesh):
        raise InputError(f"mesh must be a jax.sharding.Mesh, not a {type(mesh).__name__}.")
    return _spread(as_class(F).listed(), mesh)


def _spread(F: Stack, mesh: Mesh) -> ShardedClass:
    # Explicit axes would put shardings into the types of our small arrays, but a mesh that is set must stay.
    if jax.sharding.get_abstract_mesh().empty:
        mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    padded = -(-len(F) // mesh.size) * mesh.size
    if isinstance(F.members, jax.Array) and padded == len(F.members):
        return ShardedClass(jax.device_put(F.members, sharding), len(F), mesh)
    source = np.asarray(F.members)

    def read(index: Any) -> QStack:
        return source[np.minimum(np.arange(*index[0].indices(padded)), len(F) - 1)].astype(F.dtype, copy=False)

    return ShardedClass(jax.make_array_from_callback((padded, *F.table_shape), sharding, read), len(F), mesh)


def as_class(
    F: ArrayLike | FunctionClass, shape: tuple[int, int] | None = None, name: str = "F", labels: Labels | None = None
) -> FunctionClass:
    """Whatever stands for a class, checked. This is the one place that asks which kind it is."""
    if not isinstance(F, FunctionClass):
        if labels and labels.states:
            F = labels.arrange(name, F, (len(labels.states), len(labels.actions)), np.True_, 0)
        F = _as_stack(name, F)
    elif jax.tree_util.all_leaves([F]):
        raise InputError(f"{type(F).__name__} must be a pytree: decorate it with jax.tree_util.register_dataclass.")
    if shape not in (None, F.table_shape):
        raise InputError(f"The members of {name} have shape {F.table_shape}, but must have (S, A) = {shape}.")
    return F


def require_stack_fits(log_members: float, shape: tuple[int, ...], mend: str) -> None:
    """The limit on what a builder makes. The number of members comes as its logarithm: it can have many digits."""
    digits = log_members / math.log(10)
    if digits > 15:
        raise InputError(f"A stack of about 10^{digits:,.0f} members is far over the limit on its size. {mend}")
    members = round(math.exp(log_members))
    thing = f"The size of a stack of {members:,} members of shape {shape}"
    checks.require_at_most(thing, members * math.prod(shape), MAX_BUILT_ENTRIES, mend)


def _as_stack(name: str, given: ArrayLike) -> Stack:
    if isinstance(given, np.memmap) and given.ndim == 3 and given.dtype.kind in "biuf" and given.size:
        streamed = Streamed(given)
        if streamed.part_size < len(streamed):
            return _checked(name, streamed)
    tables = as_tables(name, given)
    if tables.ndim != 3 or tables.size == 0:
        empty = "The class is empty. " * (tables.size == 0)
        raise InputError(f"{empty}{name} has shape {tables.shape}, but must be a stack of tables, [N, S, A].")
    if isinstance(tables, jax.Array):
        sharding = tables.sharding if is_concrete(tables) else jax.typeof(tables).sharding
        if isinstance(sharding, NamedSharding) and any(sharding.spec):
            if not (is_concrete(tables) and isinstance(sharding.mesh, Mesh)):
                raise InputError(f"{name} is a traced array that is sharded; pass jfqi.shard({name}, mesh) into jit.")
            return _checked(name, _spread(Stack(tables), sharding.mesh))
    return _checked(name, Stack(tables))


def _checked(name: str, F: Stack) -> Stack:
    """Refuses too many members, and values so small that every squared error would be 0 and all would tie."""
    checks.require_at_most(f"The number of members of {name}", len(F), MAX_MEMBERS)
    if name != "F" or F.dtype != np.float64 or not is_concrete(F):
        return F
    with jax.core.eval_context():
        # One ordinary member settles it, so a large class is not read.
        if not np.abs(np.asarray(F.member(np.int32(len(F) - 1)))).max() < _LEAST_SCALE:
            return F
        size = max(float(F.members.max()), -float(F.members.min()))
    if 0 < size < _LEAST_SCALE:
        raise InputError(
            f"No value in F is larger than {size:.3g}, so the squared errors underflow float64; "
            "scale the values and the rewards up."
        )
    return F
