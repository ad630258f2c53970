"""The one update behind Monte Carlo, TD(0) and Q-learning: an entry moves towards reward + γ × onward × V(next)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, InputError, checks, record
from jfqi._base.loops import bucket, overwrite, segment_sum, take, window
from jfqi._base.precision import as_array, in_float64, is_concrete, namespace
from jfqi._model.bellman import state_values
from jfqi._model.counts import table_shape
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP
from jfqi._model.planning import evaluate

MAX_HISTORY = 2**28


@record
class Updates:
    """A log as a sequence of updates to a table `[S, A]`. Each field is `[n]`.

    Attributes:
        entry: state × A + action.
        reward: The known part of the target.
        onward: The weight of the next state's value, before the discount; 0 at an ending.
        next_state: In range, even at an ending.
        active: False for padding, and for visits that do not count.
        snapshot: The first entry of the history that shows this update.
    """

    entry: Array
    reward: Array
    onward: Array
    next_state: Array
    active: Array
    snapshot: Array

    @classmethod
    def of_steps(cls, data: Dataset, entry: Array, history: Any) -> "Updates":
        """One step of bootstrapping for each row, in the log's order."""
        next_state = namespace(data).where(data.done, 0, data.next_state)
        reward, onward = data.reward.astype(np.float64), (~data.done).astype(np.float64)
        return cls(entry, reward, onward, next_state, np.ones(len(data), bool), snapshots(data, history))

    def visits(self, entries: int) -> Array:
        return segment_sum(self.active.astype(np.float64), self.entry, entries).astype(np.int32)


def as_logs(data: Any, shape: tuple[int, int] | None) -> tuple[list[Dataset], tuple[int, int]]:
    """One log or a list of them, as a list, and the (S, A) that holds them all."""
    logs = list(data) if isinstance(data, Sequence) else [data]
    if not logs or not all(isinstance(log, Dataset) for log in logs):
        raise InputError(f"data must be a jfqi.Dataset, or a list of them with one for each run; got {data!r:.60}.")
    S, A = np.max([table_shape(log) for log in logs], 0).tolist() if shape is None else shape
    return logs, (S, A)


def as_init(init: Array, shape: tuple[int, ...], where: Array = None) -> tuple[Array, Array]:
    init = checks.as_numbers("init", init, np.float64)
    if init.ndim:
        checks.require_shape("init", init, shape, "one number, or a table of shape")
    init = namespace(init).broadcast_to(init, shape)
    return init, checks.require_finite("init", init, where)


def snapshots(data: Dataset, history: Any) -> Array:
    """For each row, how many entries of the history are complete before it."""
    if history is None:
        return np.zeros(len(data), np.int32)
    if isinstance(history, bool) or (isinstance(history, str) and history != "episodes"):
        raise InputError(f"history is {history!r}; it must be 'episodes', a number of rows, or None.")
    if not isinstance(history, str):
        return (np.arange(len(data)) // checks.as_count("history", history)).astype(np.int32)
    if not is_concrete(data.done, data.episode):
        raise InputError("The number of episodes in a traced log is not known; give history a number of rows.")
    closes = np.array(data.done)
    if data.episode is not None:
        closes[:] = False
        closes[len(data) - 1 - np.unique(np.asarray(data.episode)[::-1], return_index=True)[1]] = True
    return (np.cumsum(closes) - closes).astype(np.int32)


def stack(results: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves), *results)


def unlist(data: Any, results: Any) -> Any:
    """Drops the axis of runs if `data` was one log."""
    if not isinstance(data, Dataset):
        return results
    return jax.tree.map(lambda leaf: as_array(leaf)[0], results)


def fixed_point(updates: Updates, init: Array, gamma: Array) -> Array:
    """The values `[S]` at which each state's updates cancel. A state with none keeps `init`."""
    S, xp = len(init), namespace(updates, init, gamma)
    visits = xp.asarray(updates.visits(S))
    share = updates.active / xp.maximum(visits, 1)[updates.entry].astype(np.float64)
    reward = xp.where(visits > 0, segment_sum(share * updates.reward, updates.entry, S), init)
    onward = share * updates.onward
    if is_concrete(onward) and not onward.any():
        return reward
    ending = segment_sum(share * (1 - updates.onward), updates.entry, S) + (visits == 0)
    state = xp.concatenate([updates.entry, np.arange(S, dtype=np.int32)])
    next_state, done = xp.pad(updates.next_state, (0, S)), np.arange(len(state)) >= len(onward)
    probability = xp.concatenate([onward, ending])
    model = MDP.from_outcomes(state, 0 * done, next_state, probability, reward[state], done, gamma=gamma, shape=(S, 1))
    return evaluate(model, np.zeros(S, np.int32)).v


def learn(
    runs: Sequence[Updates], first: Array, allowed: Array, gamma: Array, step: Array, decay: Array, keep: bool
) -> tuple[Array, Array, Array]:
    """Makes each run's updates in turn, from its table in `first` `[runs, S, A]`.

    Returns:
        The last tables; their history `[runs, entries, S, A]` or None; and whether `step` and `decay` are valid.
    """
    step, decay = checks.as_numbers("step", step, np.float64), checks.as_numbers("decay", decay, np.float64)
    if step.ndim or decay.ndim:
        raise InputError("step and decay must each be one number; use jax.vmap to sweep them.")
    valid = checks.require((step > 0) & (step <= 1), lambda: f"step is {step}; it must lie in (0, 1].")
    valid &= checks.require((decay >= 0) & (decay <= 1), lambda: f"decay is {decay}; it must lie in [0, 1].")
    kept = 1 + max(int(run.snapshot[-1]) for run in runs) if keep else 0
    if kept * first.size > MAX_HISTORY:
        raise InputError(
            f"A history of {kept:,} tables of {first.size:,} values is over the limit of {MAX_HISTORY:,} values; "
            "give history a larger number of rows."
        )
    length = bucket(max(len(run.entry) for run in runs))
    padded = [jax.tree.map(lambda field: namespace(field).pad(field, (0, length - len(field))), run) for run in runs]
    return *_learn(stack(padded), first, allowed, gamma, step, decay, kept), valid


@partial(jax.jit, static_argnames="kept")
def _learn(runs: Updates, first: Array, allowed: Array, gamma: Array, step: Array, decay: Array, kept: int) -> Any:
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

    def count(visits: Array, row: Any) -> tuple[Array, Array]:
        entry, active = row
        visits = overwrite(visits, window(visits, entry, 1) + active, entry)
        return visits, window(visits, entry, 1)[0]

    def update(table: Array, row: Any) -> tuple[Array, Array]:
        now, rate = row
        future = state_values(window(table, now.next_state * A, A), take(allowed, now.next_state))
        old = window(table, now.entry, 1)
        table = overwrite(table, old + rate * (now.reward + gamma * now.onward * future - old), now.entry)
        return table, window(table, now.entry, 1)[0] if kept else None

    visit = lax.scan(count, jnp.zeros(S * A, jnp.int32), (updates.entry, updates.active))[1]
    rates = jnp.where(updates.active, step * visit.astype(jnp.float64) ** -decay, 0)
    last, written = lax.scan(update, first.ravel(), (updates, rates))
    if not kept:
        return last.reshape(S, A), None
    # A snapshot holds each entry's latest write, so no table is copied inside the loop.
    time = jnp.where(updates.active, jnp.arange(len(rates), dtype=jnp.int32), -1)
    latest = lax.cummax(jnp.full((kept, S * A), -1, jnp.int32).at[updates.snapshot, updates.entry].max(time))
    history = jnp.where(latest < 0, first.reshape(1, -1), written[latest])
    return last.reshape(S, A), history.reshape(kept, S, A)
