"""Classes in parts: sharded over devices, or streamed from disk. The kernel only ever sees one part."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jfqi._base.loops import map_blocks, take
from jfqi._base.precision import Array, is_concrete
from jfqi._base.records import record, static
from jfqi._kernel.problem import Problem
from jfqi._kernel.tuning import Tuning
from jfqi._model.bellman import mask_barred

# The entries of a memory-mapped class that are held at once.
STREAM_ENTRIES = 2**26

_EVERYWHERE = PartitionSpec()


@record
class ShardedClass:
    """A stacked class whose members are spread over a mesh. Build one with `shard`.

    Attributes:
        members: `[N′, S, A]`. The last member is repeated until N′ divides; its copies lose every tie.
    """

    members: Array
    size: int = static()
    mesh: Mesh = static()

    ndim = 3

    @classmethod
    def spread(cls, F: Array, mesh: Mesh) -> "ShardedClass":
        # Explicit axes would put shardings into the types of our small arrays, but a mesh that is set must stay.
        if jax.sharding.get_abstract_mesh().empty:
            mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
        sharding, size = NamedSharding(mesh, PartitionSpec(mesh.axis_names)), len(F)
        padded = -(-size // mesh.size) * mesh.size
        if isinstance(F, jax.Array) and padded == size:
            return cls(jax.device_put(F, sharding), size, mesh)
        source = np.asarray(F)

        def read(index: Any) -> Array:
            return source[np.minimum(np.arange(*index[0].indices(padded)), size - 1)]

        return cls(jax.make_array_from_callback((padded, *F.shape[1:]), sharding, read), size, mesh)

    def __len__(self) -> int:
        return self.size

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size, *self.members.shape[1:])

    @property
    def dtype(self) -> Any:
        return self.members.dtype

    def run(self, local: Callable[..., Any], shared: Any, spread: Any = None) -> Any:
        """Calls `local(members, offset, shared, spread)` on every device. All must return the same."""
        axes, rows = self.mesh.axis_names, len(self.members) // self.mesh.size

        def on_device(members: Array, shared: Any, spread: Any) -> Any:
            return local(members, lax.axis_index(axes) * np.int32(rows), shared, spread)

        specs = (PartitionSpec(axes), _EVERYWHERE, PartitionSpec(axes))
        mapped = jax.shard_map(on_device, mesh=self.mesh, in_specs=specs, out_specs=_EVERYWHERE, check_vma=False)
        return mapped(self.members, shared, spread)


def is_streamed(F: Any) -> bool:
    return isinstance(F, np.memmap) and F.ndim == 3 and F.size > STREAM_ENTRIES


def part_size(F: Any) -> int:
    """The members, or the targets, that one search sees at once."""
    if isinstance(F, ShardedClass):
        return len(F.members) // F.mesh.size
    if is_streamed(F):
        parts = -(-F.size // STREAM_ENTRIES)
        return -(-len(F) // parts)
    return len(F) if F.ndim == 3 else 1


def stream(F: Array) -> Iterator[tuple[int, int, Array]]:
    """(offset, rows already seen, members) for parts of one size, so that all share a compiled program."""
    rows = part_size(F)
    for start in range(0, len(F), rows):
        offset = min(start, len(F) - rows)
        yield offset, start - offset, np.asarray(F[offset : offset + rows]) if rows < len(F) else F


def target_values(problem: Problem, targets: Array, rows: int, check: bool = True) -> Array:
    """The state values `[M, S]` of targets `[M, S, A]` or `[S, A]`; with `check`, NaN where not finite."""
    allowed = problem.bellman.allowed

    def on_block(block: Array) -> Array:
        # Masking flat rows vectorises, which a short axis of actions does not.
        playable = jnp.broadcast_to(problem.playable, block.shape) > 0
        values = mask_barred(jnp.where(playable, block, -np.inf).reshape(-1, *allowed.shape).max(2), allowed.any(1), 0)
        return jnp.where((jnp.isfinite(block) | ~playable).all(1, keepdims=True), values, np.nan) if check else values

    return map_blocks(on_block, rows, targets.reshape(-1, allowed.size))


def sweep(
    visit: Callable[..., Any],
    combine: Callable[..., Any],
    problem: Problem,
    F: Any,
    targets: Any,
    notes: Any,
    tuning: Tuning,
) -> Any:
    """Shows every target to every part of F, and combines the parts' answers target by target.

    Args:
        visit: `(problem, members, offset, values [M, S], notes, tuning)` to a pytree with a leading M.
        combine: Joins two such answers. It must be commutative, associative and idempotent.
        problem: Passed on.
        F: The class.
        targets: Tables; None for F itself, whose finiteness `visit` then has to notice.
        notes: One entry for each target, or None.
        tuning: For one part.
    """
    stack = F if targets is None else targets
    if is_streamed(stack):
        _require_eager(problem)
        answers = []
        for offset, seen, block in stream(stack):
            own = None if notes is None else notes[offset : offset + len(block)]
            answer = sweep(visit, combine, problem, F, block, own, tuning)
            answers.append(jax.tree.map(lambda column, seen=seen: np.asarray(column)[seen:], answer))
        return jax.tree.map(lambda *columns: np.concatenate(columns), *answers)
    if isinstance(F, ShardedClass):
        return _sweep_shards(visit, combine, problem, F, targets, notes, tuning)
    if isinstance(targets, ShardedClass):
        raise ValueError("f_prev is sharded but F is not; shard F over the same mesh.")
    if not is_streamed(F):
        return _visit(visit, problem, F, np.int32(0), targets, notes, tuning)
    _require_eager(problem, targets)
    # Waiting for each part keeps the next ones from being loaded meanwhile.
    answers = (
        jax.block_until_ready(_visit(visit, problem, members, np.int32(offset), targets, notes, tuning))
        for offset, _, members in stream(F)
    )  # type: ignore[assignment]
    return reduce(jax.jit(combine), answers)


def _require_eager(*inputs: Any) -> None:
    if not is_concrete(inputs):
        raise ValueError("A memory-mapped class streams from Python and cannot be traced; call outside jit and vmap.")


@partial(jax.jit, static_argnums=(0, 6))
def _visit(
    visit: Callable[..., Any],
    problem: Problem,
    members: Array,
    offset: Array,
    targets: Array,
    notes: Any,
    tuning: Tuning,
) -> Any:
    values = target_values(problem, members if targets is None else targets, tuning.rows, targets is not None)
    return visit(problem, members, offset, values, notes, tuning)


@partial(jax.jit, static_argnums=(0, 1, 6))
def _sweep_shards(
    visit: Callable[..., Any],
    combine: Callable[..., Any],
    problem: Problem,
    F: ShardedClass,
    targets: Any,
    notes: Any,
    tuning: Tuning,
) -> Any:
    axes, devices = F.mesh.axis_names, F.mesh.size

    def broadcast(members: Array, offset: Array, shared: Any, _: None) -> Any:
        answers = lax.all_gather(_visit(visit, shared[0], members, offset, *shared[1:], tuning), axes)
        first = jax.tree.map(lambda column: column[0], answers)
        return lax.scan(lambda best, answer: (combine(best, answer), None), first, answers)[0]

    def ring(members: Array, offset: Array, problem: Problem, spread: Any) -> Any:
        """Each device's targets travel once round the mesh with their best answer so far."""

        def step(turn: Array, luggage: Any) -> Any:
            values, notes, best = luggage
            answer = visit(problem, members, offset, values, notes, tuning)
            best = jax.tree.map(partial(jnp.where, turn == 0), answer, combine(best, answer))
            return lax.ppermute((values, notes, best), axes, [(i, (i + 1) % devices) for i in range(devices)])

        values = target_values(problem, spread[0], tuning.rows)
        shapes = jax.eval_shape(lambda: visit(problem, members, offset, values, spread[1], tuning))
        blank = jax.tree.map(lambda column: jnp.zeros(column.shape, column.dtype), shapes)
        best = lax.fori_loop(np.int32(0), np.int32(devices), step, (values, spread[1], blank))[2]
        return lax.all_gather(best, axes, tiled=True)

    targets = F if targets is None else targets
    if not isinstance(targets, ShardedClass):
        return F.run(broadcast, (problem, targets, notes))
    if targets.mesh != F.mesh:
        raise ValueError("F and f_prev are sharded over different meshes; use one.")
    if notes is not None:
        notes = jnp.pad(notes, (0, len(targets.members) - len(targets)), "edge")
    return jax.tree.map(lambda column: column[: len(targets)], F.run(ring, problem, (targets.members, notes)))


def by_member(function: Callable[..., Array], F: Any, shared: Any) -> Array:
    """Joins `function(shared, members)`, whose last axis runs over the members, across the parts."""
    if isinstance(F, ShardedClass):
        return _by_shard(function, F, shared)
    if not is_streamed(F):
        return function(shared, F)
    _require_eager(shared)
    return np.concatenate([np.asarray(function(shared, members))[..., seen:] for _, seen, members in stream(F)], -1)


@partial(jax.jit, static_argnums=0)
def _by_shard(function: Callable[..., Array], F: ShardedClass, shared: Any) -> Array:
    def local(members: Array, _: Array, shared: Any, __: None) -> Array:
        result = function(shared, members)
        return lax.all_gather(result, F.mesh.axis_names, axis=result.ndim - 1, tiled=True)

    return F.run(local, shared)[..., : len(F)]


def member(F: Any, index: Array) -> Array:
    """F[index], `[S, A]`, for one index; member 0 for the -1 that marks bad input."""
    if isinstance(F, ShardedClass):
        return _sharded_member(F, index)
    if isinstance(F, np.ndarray) and is_concrete(index):
        return np.asarray(F[max(int(index), 0)])
    return _whole_member(F, index)


@jax.jit
def _whole_member(F: Array, index: Array) -> Array:
    return take(F, jnp.clip(index, 0, len(F) - 1))


@jax.jit
def _sharded_member(F: ShardedClass, index: Array) -> Array:
    def local(members: Array, offset: Array, index: Array, _: None) -> Array:
        place = jnp.maximum(index, 0) - offset
        own = (place >= 0) & (place < len(members))
        return lax.psum(jnp.where(own, _whole_member(members, place), 0), F.mesh.axis_names)

    return F.run(local, index)
