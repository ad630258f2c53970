"""FQI on many logs of one model at once. Under `vmap`, each iteration's argmins are one float64 matrix product."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jfqi._base import EPS, Array, record
from jfqi._base.loops import take
from jfqi._base.operators import Operator
from jfqi._base.packing import Entries, Use, pack, pack_lines
from jfqi._base.precision import dot, first_true
from jfqi._fqi.fitter import Fitter, Rules
from jfqi._fqi.loop import iterate_fits
from jfqi._model.mdp import MDP
from jfqi._model.outcomes import Outcomes
from jfqi._search.problem import Nearest, nearer
from jfqi._theory.tables import backups_of, values_of

_MOST_LISTED, _UNROLLED = 2**23, 32


@record
class Study:
    """All that the logs share. A log is its count of each of the K possible rows.

    Attributes:
        members: The class, `[N, S·A]`.
        values: The members' state values, and then those of f₀, `[N + 1, S]`.
        backups: The true T f of the same functions, `[N + 1, S·A]`.
        rho: `[S·A]`.
        centre: A table in the bulk of the class, `[S·A]`.
        cell: The rows, laid out in lines that each belong to one pair, `[length, lines]`.
        filled: 1, or 0 where a line is padded, `[length, lines]`.
        by_pair: Adds up the lines of each pair, `[S·A, lines]`; None if line i is pair i.
        reward: Of each cell, `[length, lines]`.
        discount: γ, or 0 where the cell ends the episode, `[length, lines]`.
        next_state: `[length, lines]`.
        listed: `targets` for every entry of `values`, if that is small enough; else None.
    """

    members: Array
    values: Array
    backups: Array
    rho: Array
    centre: Array
    cell: Array
    filled: Array
    by_pair: Operator | None
    reward: Array
    discount: Array
    next_state: Array
    listed: Array

    @classmethod
    def of(cls, mdp: MDP, rho: Array, rows: Outcomes, members: Array, init: Array, centre: Array) -> "Study":
        pairs, size = mdp.allowed.size, len(rows.pair)
        packed = pack_lines(Entries(rows.pair, np.arange(size), np.ones(size), (pairs, size)), most_padding=2)
        filled, cell, owner = packed.weight, packed.column, packed.row
        lines, by_pair = cell.shape[1], None
        if owner is not None:
            by_pair = pack(Entries(owner, np.arange(lines), np.ones(lines), (pairs, lines)), Use.BATCHES)
        values = np.concatenate([values_of(mdp, members), values_of(mdp, init)[None]])
        reward, discount = rows.reward[cell].astype(np.float64), np.where(rows.done[cell], 0, float(mdp.gamma))
        small = len(values) * cell.size <= _MOST_LISTED
        return cls(
            members=members.reshape(len(members), -1),
            values=values,
            backups=np.concatenate([backups_of(mdp, members), backups_of(mdp, init[None])]).reshape(len(values), -1),
            rho=rho.ravel(),
            centre=centre.ravel(),
            cell=cell,
            filled=filled,
            by_pair=by_pair,
            reward=reward,
            discount=discount,
            next_state=rows.next_state[cell],
            listed=reward + discount * values[:, rows.next_state[cell]] if small else None,
        )

    def lay_out(self, counts: Array) -> Array:
        """On the host: `[logs, K]` to `[logs, length, lines]`, in float64."""
        return counts.take(self.cell, 1, mode="clip") * self.filled[None]

    def targets(self, index: Array) -> Array:
        """y = r + γ V(s′) in each cell, for one entry of `values`. A listed row is far faster to gather."""
        if self.listed is not None:
            return take(self.listed, index)
        return self.reward + self.discount * take(take(self.values, index), self.next_state)

    def sum_by_pair(self, cells: Array) -> Array:
        lines = functools.reduce(jnp.add, cells) if len(cells) <= _UNROLLED else cells.sum(0)
        return lines if self.by_pair is None else self.by_pair.apply(lines)


@record
class CountedFitter(Fitter):
    """One log, for the FQI loop. An iterate is its index, and the largest squared step error so far."""

    study: Study
    counts: Array
    visits: Array
    sizes: Array

    @classmethod
    def bind(cls, study: Study, counts: Array) -> "CountedFitter":
        visits = study.sum_by_pair(counts)
        return cls(study, counts, visits, dot(visits, jnp.square(study.members - study.centre[None]), 1))

    @property
    def memory(self) -> int:
        return len(self.study.members)

    @property
    def rules(self) -> Rules:
        return Rules(np.True_, None, self.memory)

    def start(self, init: None) -> tuple[Array, Array]:
        return np.int32(self.memory), np.float64(0)

    def step(self, iterate: tuple[Array, Array]) -> tuple[Array, Array]:
        study = self.study
        total = study.sum_by_pair(self.counts * study.targets(iterate[0]))
        index = self._nearest(total / jnp.maximum(self.visits, 1))
        error = take(study.members, index) - take(study.backups, iterate[0])
        return index, jnp.maximum(iterate[1], dot(error * error, study.rho))

    def _nearest(self, target: Array) -> Array:
        """Ranks the members by a product, and lets the definition decide among those within its rounding."""
        members, centre, N = self.study.members, self.study.centre, self.memory
        pull = self.visits * (target - centre)
        # With c the centre, this is ‖f − y‖² up to terms that do not depend on f.
        score = self.sizes - 2 * dot(pull, members, 1)
        best, reach = score.min(), (pull * (target - centre)).sum()
        lever = jnp.sqrt(reach * dot(self.visits, centre * centre))
        # A contender has ‖f − c‖ ≤ ‖y − c‖ + ‖f − y‖, which bounds the size of every term in its score.
        limit = best + EPS * (len(centre) + 8) * (20 * reach + 4 * abs(best) + 12 * lever)
        places = jnp.arange(N, dtype=jnp.int32)
        # One pass finds the contender and shows that it is alone: two of them add up to more than 2N.
        code = jnp.where(score <= limit, places.astype(jnp.float64) + N, 0).sum()

        def try_next(carry: Any) -> Any:
            member = first_true(jnp.where(places > carry[0], score, jnp.inf) <= limit)
            distance = (self.visits * jnp.square(take(members, jnp.minimum(member, N - 1)) - target)).sum()
            return member, nearer(carry[1], Nearest(member, jnp.where(member < N, distance, jnp.inf)))

        leader = Nearest(jnp.clip(code - N, 0, N - 1).astype(jnp.int32), np.float64(np.inf))
        before = jnp.where(code < 2 * N, N, -1).astype(jnp.int32)
        return lax.while_loop(lambda carry: carry[0] < N, try_next, (before, leader))[1][0]

    def watch(self, iterate: tuple[Array, Array]) -> Array:
        return iterate[1]

    def identity(self, iterate: tuple[Array, Array]) -> Array:
        return iterate[0].astype(jnp.int64)

    def finish(self, iterate: tuple[Array, Array]) -> tuple[Array, Array]:
        return iterate


@functools.partial(jax.jit, static_argnames=("capacity", "mesh"))
def run_logs(study: Study, counts: Array, iterations: Array, capacity: int, mesh: Mesh | None) -> tuple[Array, Array]:
    """The last iterate of each log in the laid out `counts`. Each device of a mesh takes an equal share."""

    def on_device(study: Study, counts: Array, iterations: Array) -> Any:
        def one(counts: Array) -> Any:
            fitter = CountedFitter.bind(study, counts)
            return iterate_fits(fitter, fitter.start(None), iterations, None, capacity, keep=False).iterate

        return jax.vmap(one)(counts)

    if mesh is not None:
        shared, split = PartitionSpec(), PartitionSpec(mesh.axis_names)
        spread = jax.shard_map(on_device, mesh=mesh, in_specs=(shared, split, shared), out_specs=split, check_vma=False)
        return spread(study, counts, iterations)
    return on_device(study, counts, iterations)
