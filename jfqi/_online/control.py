"""Optimal action values from a log of any behaviour, by Q-learning."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jfqi._base import Array, ArrayLike, Float, InputError, Int, checks, record, static
from jfqi._base.loops import bucket, spoil
from jfqi._base.precision import as_array, entry_point, namespace, uniform
from jfqi._fqi.functions import QLike
from jfqi._model.bellman import all_finite, as_reported, greedy
from jfqi._model.counts import check_rows, count
from jfqi._model.data import Dataset
from jfqi._model.labels import Labels
from jfqi._model.sampling import MAX_ROWS
from jfqi._online.updates import History, Updates, as_logs, learn, spread_out, stack, unlist
from jfqi.regressors._table import CountedModel

_uniform = jax.jit(uniform, static_argnums=1)


@record
class Learned:
    """What Q-learning ends with. For a list of logs, each array has a leading axis of runs.

    Attributes:
        q: -inf for an action that was barred or never updated. Under a trace, NaN marks bad input.
        policy: Its greedy actions; -1 for bad input.
        visits: The updates of each pair.
        history: `q` as it was along the way, or None. A shorter run repeats its last entry.
        labels: What the ids stand for; for a list of logs, the union of their labels.
    """

    q: Float[Array, "*runs S A"]
    policy: Int[Array, "*runs S"]
    visits: Int[Array, "*runs S A"]
    history: Float[Array, "*runs entries S A"] | None
    labels: Labels = static(repr=False)


@entry_point
def q_learning(
    data: Dataset | Sequence[Dataset],
    gamma: ArrayLike,
    *,
    step: ArrayLike = 1.0,
    decay: ArrayLike = 0.6,
    init: QLike = 0.0,
    key: Array | None = None,
    updates: int | None = None,
    history: History = None,
    shape: tuple[int, int] | None = None,
    floor: float | None = None,
) -> Learned:
    """Q(s, a) ← Q(s, a) + α (r + γ max_a′ Q(s′, a′) − Q(s, a)), row by row. Works under `jit` and `vmap`.

    As in `regressors.Table`, an action that is never updated stays out of the max and out of the policy.

    Args:
        data: A log of state ids, or a list of logs of any lengths, one for each run, which are matched by label.
        gamma: The discount, which may be 1.
        step: A pair's k-th update has α = step / k^decay.
        decay: Above 1/2, the limit is Q*: of the true model on fresh rows, of the counted one on replayed rows.
        init: The first values: one number, a table `[S, A]` or a `Fit`. A `Fit`, or an earlier result's `q`, is matched
            by label.
        key: A JAX random key, to replay rows drawn at random. By default they are taken once, in order.
        updates: How many rows to draw; by default as many as the log has.
        history: Keeps `q` after each of the "episodes", or after every so many updates.
        shape: (S, A). By default the logs tell.
        floor: The value of a state that is reached but never acted in; by default the lowest that the rewards in its
            connected part of the log allow.

    >>> log = Dataset(state=[0, 0], action=[0, 1], reward=[1.0, 0.75], next_state=[0, 0], done=[1, 0])
    >>> q_learning(log, gamma=0.5, key=jax.random.key(0), updates=10_000).q.round(3)
    array([[1. , 1.5]])
    """
    logs, shape = as_logs(data, shape)
    gamma = checks.as_gamma(gamma)
    if key is None and updates is not None:
        raise InputError("updates counts rows that are drawn at random; pass a key too.")
    if key is not None:
        checks.require_key(key)
        if isinstance(history, str):
            raise InputError("Replayed rows form no episodes; give history a number of updates.")
        keys = [key] if isinstance(data, Dataset) else jax.random.split(key, len(logs))
        logs = [_replay(key, log, shape, updates) for key, log in zip(keys, logs, strict=True)]
    models = [CountedModel.of(count(log, shape), gamma, floor) for log in logs]
    runs = [Updates.of_steps(log, log.state * shape[1] + log.action, history) for log in logs]
    allowed = stack([model.mdp.allowed for model in models])
    first = stack([model.first(spread_out(init, shape)) for model in models])
    q, kept, valid = learn(runs, first, allowed, gamma, step, decay, history is not None)
    valid = valid & stack([model.valid for model in models]) & all_finite(first, allowed)
    visits = stack([run.visits(allowed[0].size).reshape(shape) for run in runs])
    kept = None if kept is None else as_reported(kept, allowed[:, None])
    q, policy, kept = spoil(valid, (as_reported(q, allowed), greedy(q, allowed), kept))
    return unlist(data, Learned(q, policy, visits, kept, logs[0].labels), "q", "policy", "visits")


def _replay(key: Array, log: Dataset, shape: tuple[int, int], updates: int | None) -> Dataset:
    rows = len(log) if updates is None else checks.as_count("updates", updates)
    checks.require_at_most("updates", rows, MAX_ROWS, "Go on from init=result.q.")
    # Every row is checked, whether it is drawn or not.
    _, valid = check_rows(log, shape)
    drawn = (as_array(_uniform(key, (bucket(rows),)))[:rows] * len(log)).astype(np.int32)
    log = dataclasses.replace(log, reward=spoil(valid, log.reward), episode=None)
    return jax.tree.map(namespace(log, drawn).asarray, log).take(drawn)
