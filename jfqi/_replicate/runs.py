"""FQI on many logs of one model at once. Under `vmap`, each iteration's argmins are one float64 matrix product."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jfqi._base import EPS, Array, Float, Int, Scalar, record
from jfqi._base.loops import take
from jfqi._base.operators import Operator
from jfqi._base.packing import Entries, Use, pack, pack_lines
from jfqi._base.precision import dot, first_true
from jfqi._base.types import QStack, QTable
from jfqi._fqi.fitter import Fitter, Rules
from jfqi._fqi.loop import iterate_fits
from jfqi._model.bellman import Bellman
from jfqi._model.mdp import MDP
from jfqi._model.outcomes import Outcomes
from jfqi._search.problem import Nearest, nearer
from jfqi._theory.assumptions import backups_of

_MOST_LISTED = 2**23
_UNROLLED = 32


@record
class Study:
    """All that the logs share. A log is its count of each possible row, laid out in lines of one pair each.

    Attributes:
        values: The members' state values, and then those of f₀.
        backups: The true T f of the same functions.
        centre: A table in the bulk of the class.
        cell: The row in each cell.
        filled: 1, or 0 where a line is padded.
        by_pair: Adds up the lines of each pair; None if line i is pair i.
        discount: γ, or 0 where the cell ends the episode.
        listed: `targets` for every entry of `values`, if that is small enough.
    """

    members: Float[Array, "N pairs"]
    values: Float[Array, "N+1 S"]
    backups: Float[Array, "N+1 pairs"]
    rho: Float[Array, " pairs"]
    centre: Float[Array, " pairs"]
    cell: Int[Array, "length lines"]
    filled: Float[Array, "length lines"]
    by_pair: Operator | None
    reward: Float[Array, "length lines"]
    discount: Float[Array, "length lines"]
    next_state: Int[Array, "length lines"]
    listed: Float[Array, "N+1 length lines"] | None

    @classmethod
    def of(cls, mdp: MDP, rho: QTable, rows: Outcomes, tables: QStack, centre: QTable, shares: QTable | None) -> Self:
        """`tables` holds the members, and then f₀. `shares` is the policy to evaluate, if any."""
        size = len(rows.pair)
        packed = pack_lines(Entries(rows.pair, np.arange(size), np.ones(size), (rho.size, size)), most_padding=2)
        cell = packed.column
        lines = cell.shape[1]
        by_pair = None
        if packed.row is not None:
            by_pair = pack(Entries(packed.row, np.arange(lines), np.ones(lines), (rho.size, lines)), Use.BATCHES)
        values = Bellman.of(mdp, Use.BATCHES, shares).values(tables)
        reward = rows.reward[cell].astype(np.float64)
        discount = np.where(rows.done[cell], 0, float(mdp.gamma))
        is_small = len(values) * cell.size <= _MOST_LISTED
        return cls(
            members=tables[:-1].reshape(-1, rho.size),
            values=values,
            backups=backups_of(mdp, tables, shares).reshape(-1, rho.size),
            rho=rho.ravel(),
            centre=centre.ravel(),
            cell=cell,
            filled=packed.weight,
            by_pair=by_pair,
            reward=reward,
            discount=discount,
            next_state=rows.next_state[cell],
            listed=reward + discount * values[:, rows.next_state[cell]] if is_small else None,
        )

    def targets(self, index: Scalar) -> Float[Array, "length lines"]:
        """y = r + γ V(s′) in each cell, for one entry of `values`. A listed row is far faster to gather."""
        if self.listed is not None:
            return take(self.listed, index)
        return self.reward + self.discount * take(take(self.values, index), self.next_state)

    def sum_by_pair(self, cells: Float[Array, "length lines"]) -> Float[Array, " pairs"]:
        lines = functools.reduce(jnp.add, cells) if len(cells) <= _UNROLLED else cells.sum(0)
        return lines if self.by_pair is None else self.by_pair.apply(lines)


class Iterate(NamedTuple):
    """A member, and the largest squared step error on the way to it."""

    member: Scalar
    worst_step: Scalar


class _Contest(NamedTuple):
    tried: Array
    leader: Nearest


@record
class CountedFitter(Fitter[Iterate]):
    """One log, for the FQI loop. `offsets` are the members less the centre, and `sizes` their squared norms."""

    study: Study
    counts: Float[Array, "length lines"]
    visits: Float[Array, " pairs"]
    offsets: Float[Array, "N pairs"]
    sizes: Float[Array, " N"]

    @property
    def rules(self) -> Rules:
        return Rules(np.True_, None, len(self.sizes))

    def start(self, init: object) -> Iterate:
        return Iterate(np.int32(len(self.sizes)), np.float64(0))

    def step(self, iterate: Iterate) -> Iterate:
        study = self.study
        total = study.sum_by_pair(self.counts * study.targets(iterate.member))
        member = self._nearest(total / jnp.maximum(self.visits, 1))
        error = take(study.members, member) - take(study.backups, iterate.member)
        return Iterate(member, jnp.maximum(iterate.worst_step, dot(error * error, study.rho)))

    def _nearest(self, target: Float[Array, " pairs"]) -> Int[Array, ""]:
        """Ranks the members by a product, and lets the definition decide among those within its rounding.

        With `direct.least` here, the benchmark's replications take 12 times the CPU time.
        """
        N = len(self.sizes)
        pull = self.visits * (target - self.study.centre)
        # With c the centre, this is ‖f − y‖² − ‖y − c‖².
        score = self.sizes - 2 * dot(pull, self.offsets, 1)
        best = score.min()
        reach = (pull * (target - self.study.centre)).sum()
        # A contender has ‖f − c‖ ≤ ‖y − c‖ + ‖f − y‖, which bounds the size of every term in its score.
        limit = best + EPS * (len(target) + 8) * (20 * reach + 4 * abs(best))
        places = jnp.arange(N, dtype=jnp.int32)
        # One pass finds the contender and shows that it is alone: two of them add up to more than 2N.
        code = jnp.where(score <= limit, places.astype(jnp.float64) + N, 0).sum()

        def try_next(contest: _Contest) -> _Contest:
            member = first_true(jnp.where(places > contest.tried, score, jnp.inf) <= limit)
            distance = (self.visits * jnp.square(take(self.study.members, jnp.minimum(member, N - 1)) - target)).sum()
            return _Contest(member, nearer(contest.leader, Nearest(member, jnp.where(member < N, distance, jnp.inf))))

        leader = Nearest(jnp.clip(code - N, 0, N - 1).astype(jnp.int32), np.array(np.inf))
        first = _Contest(jnp.where(code < 2 * N, N, -1).astype(jnp.int32), leader)
        return lax.while_loop(lambda contest: contest.tried < N, try_next, first).leader.member

    def watch(self, iterate: Iterate) -> Float[Array, ""]:
        return jnp.asarray(iterate.worst_step)

    def identity(self, iterate: Iterate) -> Int[Array, ""]:
        return jnp.asarray(iterate.member, jnp.int64)

    def finish(self, iterate: Iterate) -> NoReturn:
        raise NotImplementedError("A replication keeps only the index of each last iterate.")


@functools.partial(jax.jit, static_argnames=("capacity", "mesh"))
def run_logs(study: Study, counts: Array, iterations: Scalar, capacity: int, mesh: Mesh | None) -> Iterate:
    """The last iterate of each log."""
    chex.assert_shape(counts, (None, *study.cell.shape))

    def run(shared: tuple[Study, Scalar], counts: Array) -> Iterate:
        study, iterations = shared
        visits = study.sum_by_pair(counts)
        offsets = study.members - study.centre[None]
        fitter = CountedFitter(study, counts, visits, offsets, dot(visits, jnp.square(offsets), 1))
        return iterate_fits(fitter, fitter.start(None), iterations, None, capacity, keep=False).iterate

    return over_logs(run, (study, iterations), counts, mesh)


def over_logs(run: Callable[[Any, Array], Any], shared: object, logs: Array, mesh: Mesh | None) -> Any:
    """`run(shared, log)` for each log. Each device of a mesh takes an equal share of them."""
    run = jax.vmap(run, in_axes=(None, 0))
    if mesh is not None:
        split = PartitionSpec(mesh.axis_names)
        run = jax.shard_map(run, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False)
    return run(shared, logs)
