"""The one update behind Monte Carlo, TD(0) and Q-learning: an entry moves towards reward + γ × onward × V(next)."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, Literal, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, ArrayLike, Bool, Flag, Float, InputError, Int, checks, record
from jfqi._base.loops import bucket, overwrite, pad_rows, segment_sum, take, window
from jfqi._base.precision import as_array, in_float64, namespace
from jfqi._base.types import QStack
from jfqi._model.bellman import state_values
from jfqi._model.counts import table_shape
from jfqi._model.data import Dataset
from jfqi._model.labels import Labels, Names

MAX_HISTORY = 2**28

type History = Literal["episodes"] | int | None


@record
class Updates:
    """A log as a sequence of updates to a table `[S, A]`.

    Attributes:
        entry: state × A + action.
        reward: The known part of the target.
        onward: The weight of the next state's value, before the discount; 0 at an ending.
        next_state: In range, even at an ending.
        active: False for padding, and for visits that do not count.
        snapshot: The first entry of the history that shows this update.
    """

    entry: Int[Array, " n"]
    reward: Float[Array, " n"]
    onward: Float[Array, " n"]
    next_state: Int[Array, " n"]
    active: Bool[Array, " n"]
    snapshot: Int[Array, " n"]

    @classmethod
    def of_steps(cls, data: Dataset, entry: Array, history: History) -> Self:
        """One step of bootstrapping for each row, in the log's order."""
        next_state = namespace(data).where(data.done, 0, data.next_state)
        onward = (~data.done).astype(np.float64)
        active = np.ones(len(data), bool)
        return cls(entry, data.reward.astype(np.float64), onward, next_state, active, snapshots(data, history))

    def visits(self, entries: int) -> Int[Array, " entries"]:
        return segment_sum(self.active.astype(np.float64), self.entry, entries).astype(np.int32)


def as_logs(data: Dataset | Sequence[Dataset], shape: tuple[int, int] | None) -> tuple[list[Dataset], tuple[int, int]]:
    """One log or a list of them, as a list under the union of their labels, and the (S, A) that holds them all."""
    logs = list(data) if isinstance(data, Sequence) else [data]
    if not logs or not all(isinstance(log, Dataset) for log in logs):
        raise InputError(f"data must be a jfqi.Dataset, or a list of them with one for each run; got {data!r:.60}.")
    states = reduce(Names.union, (log.labels.states for log in logs))
    actions = reduce(Names.union, (log.labels.actions for log in logs))
    sizes = [table_shape(log) for log in logs] if shape is None else [shape]
    S, A = np.max([*sizes, (len(states), len(actions))], 0).tolist()
    return [log.in_ids_of(Labels(states, actions), (S, A), "The list of logs") for log in logs], (S, A)


def spread_out(init: Any, shape: tuple[int, ...]) -> Any:
    """One number as a table of this shape; any other `init` as it is."""
    return namespace(init).full(shape, init) if jnp.isscalar(init) else init


def snapshots(data: Dataset, history: History) -> Int[np.ndarray, " n"]:
    """For each row, how many entries of the history are complete before it."""
    if history is None:
        return np.zeros(len(data), np.int32)
    if isinstance(history, bool | str) and history != "episodes":
        raise InputError(f"history is {history!r}; it must be 'episodes', a number of rows, or None.")
    if history != "episodes":
        return (np.arange(len(data)) // checks.as_count("history", history)).astype(np.int32)
    checks.require_concrete("A history of episodes, unlike one of rows, must count them", data.done, data.episode)
    closes = np.array(data.done)
    if data.episode is not None:
        closes[:] = False
        closes[len(data) - 1 - np.unique(np.asarray(data.episode)[::-1], return_index=True)[1]] = True
    return (np.cumsum(closes) - closes).astype(np.int32)


def stack(results: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves), *results)


def unlist[T](data: Dataset | Sequence[Dataset], results: T, *tables: str) -> T:
    """If `data` was one log, drops the axis of runs, and gives the named `tables` its labels."""
    if not isinstance(data, Dataset):
        return results
    result = jax.tree.map(lambda leaf: as_array(leaf)[0], results)
    return dataclasses.replace(result, **{name: data.labels.tag(getattr(result, name)) for name in tables})


def learn(
    runs: list[Updates], first: QStack, allowed: Array, gamma: Array, step: ArrayLike, decay: ArrayLike, keep: bool
) -> tuple[QStack, Float[Array, "runs entries S A"] | None, Flag]:
    """Makes each run's updates in turn. Returns the last tables, their history, and whether the rates are valid."""
    step = checks.as_numbers("step", step, np.float64)
    decay = checks.as_numbers("decay", decay, np.float64)
    if step.ndim or decay.ndim:
        raise InputError("step and decay must each be one number; use jax.vmap to sweep them.")
    valid = checks.require((step > 0) & (step <= 1), lambda: f"step is {step}; it must lie in (0, 1].")
    valid &= checks.require((decay >= 0) & (decay <= 1), lambda: f"decay is {decay}; it must lie in [0, 1].")
    kept = 1 + max(int(run.snapshot[-1]) for run in runs) if keep else 0
    checks.require_at_most("The history's size", kept * first.size, MAX_HISTORY, "Give history more rows.")
    # Rounded sizes let similar logs share a compilation.
    rows = bucket(max(len(run.entry) for run in runs))
    padded = stack([jax.tree.map(partial(pad_rows, size=rows, fill=0), run) for run in runs])
    S = first.shape[1]
    tables = [namespace(table).pad(table, ((0, 0), (0, bucket(S) - S), (0, 0))) for table in (first, allowed)]
    last, history = _learn(padded, *tables, gamma, step, decay, bucket(kept))
    return as_array(last)[:, :S], as_array(history)[:, :kept, :S] if keep else None, valid


@partial(jax.jit, static_argnames="kept")
def _learn(runs: Updates, first: Array, allowed: Array, gamma: Array, step: Array, decay: Array, kept: int) -> Any:
    chex.assert_equal_shape([first, allowed])
    run: Callable[..., Any] = partial(_run, kept=kept)
    if jax.default_backend() == "cpu":
        run = _in_turn(run)
    return jax.vmap(run, (0, 0, 0, None, None, None))(runs, first, allowed, gamma, step, decay)


def _in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` a loop. Runs in step turn each write into a scatter, which a CPU takes far longer over."""
    mapped = jax.custom_batching.custom_vmap(function)

    @mapped.def_vmap
    @in_float64
    def loop(size: int, batched: Any, *inputs: Any) -> Any:
        def one(run: Array) -> Any:
            return mapped(
                *jax.tree.map(lambda leaf, has: take(leaf, run) if has else leaf, list(inputs), list(batched))
            )

        results = lax.map(one, np.arange(size, dtype=np.int32))
        return results, jax.tree.map(lambda _: True, results)

    return mapped


def _run(updates: Updates, first: Array, allowed: Array, gamma: Array, step: Array, decay: Array, *, kept: int) -> Any:
    S, A = first.shape

    def count(visits: jax.Array, row: tuple[Array, Array]) -> tuple[jax.Array, Array]:
        entry, active = row
        visits = overwrite(visits, window(visits, entry, 1) + active, entry)
        return visits, window(visits, entry, 1)[0]

    def update(table: Array, row: tuple[Updates, Array]) -> tuple[Array, Array | None]:
        now, rate = row
        future = state_values(window(table, now.next_state * A, A), take(allowed, now.next_state))
        old = window(table, now.entry, 1)
        table = overwrite(table, old + rate * (now.reward + gamma * now.onward * future - old), now.entry)
        return table, window(table, now.entry, 1)[0] if kept else None

    visit = lax.scan(count, jnp.zeros(S * A, jnp.int32), (updates.entry, updates.active))[1]
    rates = jnp.where(updates.active, step * visit.astype(jnp.float64) ** -decay, 0)
    last, written = lax.scan(update, first.ravel(), (updates, rates))
    if written is None:
        return last.reshape(S, A), None
    # A snapshot holds each entry's latest write, so no table is copied inside the loop.
    time = jnp.where(updates.active, jnp.arange(len(rates), dtype=jnp.int32), -1)
    latest = lax.cummax(jnp.full((kept, S * A), -1, jnp.int32).at[updates.snapshot, updates.entry].max(time))
    history = jnp.where(latest < 0, first.reshape(1, -1), written[latest])
    return last.reshape(S, A), history.reshape(kept, S, A)
