"""Optimal action values from a log of any behaviour, by Q-learning."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base import Array, InputError, checks, record
from jfqi._base.precision import entry_point, namespace, uniform
from jfqi._model.bellman import greedy, mask_barred
from jfqi._model.counts import count
from jfqi._model.data import Dataset
from jfqi._model.sampling import MAX_ROWS
from jfqi._online.updates import Updates, as_init, as_logs, learn, stack, unlist
from jfqi.regressors._table import Table


@record
class Learned:
    """What Q-learning ends with. For a list of logs, each field has a leading axis of runs.

    Attributes:
        q: `[S, A]`; -inf for an action that was barred or never updated. Under a trace, NaN marks bad input.
        policy: Its greedy actions, `[S]`; -1 for bad input.
        visits: The updates of each pair, `[S, A]`.
        history: `q` as it was along the way, `[entries, S, A]`, or None. A shorter run repeats its last entry.
    """

    q: Array
    policy: Array
    visits: Array
    history: Array


@entry_point
def q_learning(
    data: Dataset | Sequence[Dataset],
    gamma: Array,
    *,
    step: Array = 1.0,
    decay: Array = 0.6,
    init: Array = 0.0,
    key: Array = None,
    updates: int | None = None,
    history: str | int | None = None,
    shape: tuple[int, int] | None = None,
    floor: float | None = None,
) -> Learned:
    """Q(s, a) ← Q(s, a) + α (r + γ max_a′ Q(s′, a′) − Q(s, a)), row by row. Works under `jit` and `vmap`.

    As in `regressors.Table`, an action that is never updated stays out of the max and out of the policy.

    Args:
        data: A log of state ids, or a list of logs of any lengths, one for each run.
        gamma: The discount, which may be 1.
        step: A pair's k-th update has α = step / k^decay.
        decay: Above 1/2, the limit is Q*: of the true model on fresh rows, of the counted one on replayed rows.
        init: The first values: one number, or `[S, A]`.
        key: A JAX random key, to replay rows drawn at random. By default they are taken once, in order.
        updates: How many rows to draw; by default as many as the log has.
        history: Keeps `q` after each of the "episodes", or after every so many updates.
        shape: (S, A). By default the logs tell.
        floor: The value of a state that is reached but never acted in; by default the lowest possible.

    >>> log = Dataset(state=[0, 0], action=[0, 1], reward=[1.0, 0.75], next_state=[0, 0], done=[1, 0])
    >>> q_learning(log, gamma=0.5, key=jax.random.key(0), updates=10_000).q.round(3)
    array([[1. , 1.5]])
    """
    logs, shape = as_logs(data, shape)
    if key is None and updates is not None:
        raise InputError("updates counts rows that are drawn at random; pass a key too.")
    if key is not None:
        if isinstance(history, str):
            raise InputError("Replayed rows form no episodes; give history a number of updates.")
        if updates is not None and checks.as_count("updates", updates) > MAX_ROWS:
            raise InputError(f"updates is {updates:,}, over the limit of {MAX_ROWS:,}; go on from init=result.q.")
        keys = [key] if isinstance(data, Dataset) else jax.random.split(key, len(logs))
        logs = [_replay(key, log, shape, int(updates or len(log))) for key, log in zip(keys, logs, strict=True)]
    tables = [Table(floor).bind(count(log, shape), gamma) for log in logs]
    runs = [Updates.of_steps(log, log.state * shape[1] + log.action, history) for log in logs]
    allowed = stack([table.bellman.allowed for table in tables])
    init, usable = as_init(init, shape, where=allowed.any(0))
    first = stack([table.start(init) for table in tables])
    q, kept, steps_valid = learn(runs, first, allowed, checks.as_gamma(gamma), step, decay, history is not None)
    usable = stack([table.rules.valid for table in tables]) & usable & steps_valid
    visits = stack([run.visits(allowed[0].size).reshape(shape) for run in runs])
    return unlist(data, _conclude(q, visits, kept, allowed, usable))


def _replay(key: Array, log: Dataset, shape: tuple[int, int], rows: int) -> Dataset:
    # Every row is checked, whether it is drawn or not.
    noise, points = count(log, shape).noise, _uniform(key, rows)
    xp = namespace(points, log)
    drawn = (xp.asarray(points) * len(log)).astype(np.int32)
    state, action, reward, next_state, done = (
        xp.asarray(column)[drawn] for column in (log.state, log.action, log.reward, log.next_state, log.done)
    )
    return Dataset(state, action, xp.where(noise == noise, reward, np.nan), next_state, done, allowed=log.allowed)


@partial(jax.jit, static_argnums=1)
def _uniform(key: Array, rows: int) -> Array:
    return uniform(key, (rows,))


@jax.jit
@jax.vmap
def _conclude(q: Array, visits: Array, history: Array, allowed: Array, usable: Array) -> Learned:
    def public(tables: Array) -> Array:
        return jnp.where(usable, mask_barred(tables, allowed | ~allowed.any(1, keepdims=True)), jnp.nan)

    return Learned(public(q), jnp.where(usable, greedy(q, allowed), -1), visits, jax.tree.map(public, history))
