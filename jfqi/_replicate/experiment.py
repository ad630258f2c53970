"""One experiment, set up once and then run on any number of logs of any size."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jfqi._base import EPS, Array, ArrayLike, Float, InputError, Int, checks
from jfqi._base.loops import distinct_rows, pad_rows, power_of_two
from jfqi._base.progress import progress
from jfqi._base.types import QStack, QTable
from jfqi._classes.attractors import greedy_returns
from jfqi._exact import ClassLike
from jfqi._fqi.functions import QLike, first_table
from jfqi._grid.grid import GridClass
from jfqi._model.bellman import Bellman, expected_values, on_allowed
from jfqi._model.mdp import MDP, as_rho
from jfqi._model.policy import PolicyLike, shares_if_any
from jfqi._planning.planning import fixed_point, loss_of
from jfqi._replicate.counted import Algorithm, Ending, Setting, fit_class, require_algorithm, run_algorithm, run_counted
from jfqi._replicate.draws import Multinomial, possible_rows
from jfqi._replicate.runs import Study, run_logs
from jfqi._search.function_class import Stack
from jfqi._search.storage import as_class
from jfqi._sharp.arguments import as_iterations

MAX_LOGS = 2**26
MAX_CLASS_ENTRIES = 2**27
# The longest cycle that is recognised in a class that is not listed. A longer one is simply iterated.
_LONGEST_CYCLE = 8


class Runs(NamedTuple):
    """How R runs of each of K sizes ended.

    Attributes:
        tables: The distinct last iterates.
        which: Each run's place among `tables`.
        place: Its place in F, if F can tell.
        worst_step: Its largest squared step error; NaN for a user's algorithm.
    """

    tables: QStack
    which: Int[np.ndarray, "K R"]
    place: Int[np.ndarray, "K R"] | None
    worst_step: Float[np.ndarray, "K R"]


class Experiment:
    """A model, a law of the data, a class, and FQI or another algorithm that picks a member."""

    def __init__(
        self,
        mdp: MDP,
        F: ClassLike,
        iterations: int | None,
        rho: ArrayLike | None,
        init: QLike | None,
        policy: PolicyLike | None,
        algorithm: Algorithm | None,
        mesh: Mesh | None,
    ) -> None:
        checks.require_concrete("A replication draws its logs on the host", mdp, F, rho, init, policy)
        if mesh is not None and not (isinstance(mesh, Mesh) and not mesh.is_multi_process):
            raise InputError(f"mesh must be a jax.sharding.Mesh of this process's devices; got {mesh!r}.")
        if algorithm is not None:
            require_algorithm(algorithm)
        elif iterations is None:
            raise InputError("Pass iterations, the number of fits that FQI makes, or an algorithm to run in its place.")
        self.iterations = 1 if iterations is None else as_iterations(iterations)
        self.mdp = mdp
        self.law = as_rho(mdp, rho)[0]
        self.F = as_class(F, mdp.shape, labels=mdp.labels)
        self.first = first_table(init, mdp.allowed, mdp.labels)
        self.shares = shares_if_any(mdp, policy)
        self.truth = fixed_point(mdp, self.shares)
        self._algorithm = algorithm
        self._mesh = mesh
        self._rows, self._mass = possible_rows(mdp, self.law)
        self._members = None
        fits = self.F.log_size <= math.log(MAX_CLASS_ENTRIES / self.law.size + 0.5)
        can_skip_list = algorithm is None and self.F.is_traceable and not self.F.is_listed
        if not can_skip_list or (fits and not isinstance(self.F, GridClass)):
            if not fits:
                raise InputError(
                    f"F has about 10^{self.F.log_size / math.log(10):.1f} members of {self.law.size:,} entries, over "
                    f"the limit of {MAX_CLASS_ENTRIES:,} entries for a class that has to be listed."
                )
            self.F = self.F.listed()
            self.F.require_finite("F", mdp.allowed)
            self._members = np.asarray(self.F.stack())

    def run(self, key: Array, sizes: Int[np.ndarray, " K"], repeats: int) -> Runs:
        checks.require_at_most("The number of logs", len(sizes) * repeats, MAX_LOGS)
        if self._members is None:
            return self._fit_unlisted(key, sizes, repeats)
        if self._algorithm is None:
            index, worst_step = self._fit_listed(key, sizes, repeats)
        else:
            index = self._choose(key, sizes, repeats, self._members)
            worst_step = np.full(index.shape, np.nan)
        is_chosen = np.bincount(index.ravel()) > 0
        tables = on_allowed(self._members[np.flatnonzero(is_chosen)], self.mdp.allowed)
        return Runs(tables, (np.cumsum(is_chosen) - 1)[index], index, worst_step)

    def suboptimality(self, runs: Runs) -> Float[np.ndarray, "K R"]:
        if self.shares is not None:
            return self._estimate_errors(runs.tables, self.shares)[runs.which]
        every = np.arange(len(runs.tables))
        losses = greedy_returns(self.mdp, Stack(runs.tables), every, lambda own: loss_of(self.mdp, self.truth, own.v))
        return losses[runs.which]

    def _estimate_errors(self, tables: QStack, shares: QTable) -> Float[np.ndarray, " _"]:
        """|d₀ · V_f − J(π)|, where rounding counts as none."""
        start = self.mdp.start
        errors = np.abs(expected_values(tables, shares) @ start - self.truth.value)
        rounding = (self.truth.rounding + 4 * EPS * expected_values(np.abs(tables), shares)) @ start
        return np.where(errors > rounding, errors, 0)

    @functools.cached_property
    def _study(self) -> tuple[np.ndarray, Study]:
        """Members that agree wherever rows can fall always tie, and only the first of them is a contender."""
        members = np.asarray(on_allowed(np.asarray(self._members), self.mdp.allowed))
        contenders = distinct_rows(members[:, self.law > 0])[0]
        tables = np.concatenate([members[contenders], self.first[None]])
        centre = on_allowed(self.truth.q, self.mdp.allowed)
        return contenders, Study.of(self.mdp, self.law, self._rows, tables, centre, self.shares)

    def _fit_listed(self, key: Array, sizes: np.ndarray, repeats: int) -> tuple[np.ndarray, np.ndarray]:
        contenders, study = self._study
        # A block's scores stay in a CPU's cache.
        block = power_of_two(2**17 / max(*study.members.shape, study.cell.size // 2), 16, 1024)
        capacity = math.ceil(min(self.iterations, len(study.members) + 1) / 8) * 8

        def run(resident: Study, counts: np.ndarray, place: Callable) -> Any:
            cells = counts.take(study.cell, 1, mode="clip") * study.filled
            return run_logs(resident, place(cells), np.int32(self.iterations), capacity, self._mesh)

        last = self._on_logs(key, sizes, repeats, block, study, run)
        return contenders[last.member], last.worst_step

    def _fit_unlisted(self, key: Array, sizes: np.ndarray, repeats: int) -> Runs:
        entries = len(sizes) * repeats * self.law.size
        checks.require_at_most("The number of entries in all last iterates", entries, 2 * MAX_CLASS_ENTRIES)
        shared = (self.F, Bellman.of(self.mdp, shares=self.shares), self.law, self.first, np.int32(self.iterations))
        block = power_of_two(2**16 / len(self._mass), 4, 256)
        last: Ending = self._on_counts(key, sizes, repeats, block, fit_class, _LONGEST_CYCLE, shared)
        tables = np.asarray(on_allowed(last.table, self.mdp.allowed)).reshape(-1, *self.mdp.shape)
        checks.require(np.isfinite(tables).all(), lambda: "An iterate is not finite; scale the class and the rewards.")
        first, which = distinct_rows(tables)
        index = np.asarray(last.place) if np.min(last.place) >= 0 else None
        return Runs(tables[first], which.reshape(len(sizes), -1), index, np.asarray(last.worst_step))

    def _choose(self, key: Array, sizes: np.ndarray, repeats: int, members: np.ndarray) -> np.ndarray:
        # An algorithm may well hold a matrix of all losses for each log.
        block = power_of_two(2**22 / (len(members) * (len(members) + len(self._mass))), 1, 256)
        index = self._on_counts(key, sizes, repeats, block, run_algorithm, self._algorithm, members)
        checks.require(
            (index >= 0) & (index < len(members)),
            lambda size, log: (
                f"algorithm returned {index[size, log]} on a log of {sizes[size]:,} rows, "
                f"but the members run from 0 to {len(members) - 1}."
            ),
        )
        return index

    def _on_counts(
        self, key: Array, sizes: np.ndarray, repeats: int, block: int, job: Callable, option: object, shared: object
    ) -> Any:
        def run(resident: tuple, counts: np.ndarray, place: Callable) -> Any:
            return run_counted(*resident, place(counts.astype(np.float64)), job, option, self._mesh)

        return self._on_logs(key, sizes, repeats, block, (Setting.of(self.mdp, self._rows), shared), run)

    def _on_logs(self, key: Array, sizes: np.ndarray, repeats: int, block: int, shared: object, run: Callable) -> Any:
        """Joins `run(shared, counts, place)` over blocks of logs. `place` puts an array of logs on the devices.

        Each device gets whole blocks, of the same logs whatever the mesh, so even the rounding is the same.
        """
        block = min(block, power_of_two(2 * repeats - 1))
        # The last block of a size is filled up with spare logs.
        per_size = math.ceil(repeats / block)
        logs = len(sizes) * per_size * block
        devices = 1
        whole = split = None
        if self._mesh is not None:
            devices = self._mesh.size
            whole = NamedSharding(self._mesh, PartitionSpec())
            split = NamedSharding(self._mesh, PartitionSpec(self._mesh.axis_names))
        resident = jax.device_put(shared, whole)
        blocks = (
            counts
            for place, size in enumerate(sizes.tolist())
            for counts in itertools.islice(self._draw(key, place, size, repeats, block), per_size)
        )
        results = []
        with progress(logs, "replicating", "log") as bar:
            while drawn := list(itertools.islice(blocks, devices)):
                counts = pad_rows(np.concatenate(drawn), devices * block)
                results.append(run(resident, counts, functools.partial(jax.device_put, device=split)))
                # The devices work on these logs while the host draws the next.
                jax.block_until_ready(results[-2:-1])
                bar.update(len(drawn) * block)

        def join(*parts: Array) -> np.ndarray:
            return np.concatenate(parts)[:logs].reshape(len(sizes), -1, *parts[0].shape[1:])[:, :repeats]

        return jax.tree.map(join, *results)

    def _draw(self, key: Array, place: int, size: int, repeats: int, block: int) -> Iterator[np.ndarray]:
        """Blocks of logs, without end. They do not depend on `block`, so all algorithms get the same logs."""
        rng = np.random.default_rng([*np.asarray(jax.random.key_data(key)).tolist(), place])
        law = Multinomial(size, self._mass, repeats)
        batch = min(power_of_two(2**17 / len(self._mass), 1, 1024), power_of_two(2 * repeats - 1))
        while True:
            counts = np.concatenate([law.draw(rng, batch) for _ in range(max(block // batch, 1))])
            yield from counts.reshape(-1, block, len(self._mass))
