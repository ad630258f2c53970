"""The value of the policy that made a log, by Monte Carlo and by TD(0)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jfqi._base import Array, InputError, checks, record
from jfqi._base.checks import as_delta
from jfqi._base.loops import segment_sum
from jfqi._base.precision import entry_point, is_concrete, namespace
from jfqi._model.counts import count
from jfqi._model.data import Dataset
from jfqi._model.episodes import Episodes
from jfqi._model.ranges import as_range, range_of_returns, require_faithful, require_rewards_within
from jfqi._online.updates import Updates, as_init, as_logs, fixed_point, learn, snapshots, stack, unlist


@record
class Estimate:
    """Estimated values of the logged behaviour. For a list of logs, each field has a leading axis of runs.

    Attributes:
        v: `[S]`. A state with no visit keeps its initial value. Under a trace, NaN marks bad input.
        visits: The rows that counted for each state, `[S]`.
        history: `v` as it was along the way, `[entries, S]`, or None. A shorter run repeats its last entry.
        value: For Monte Carlo, the mean return of an episode.
        lower: For Monte Carlo with a declared range, Hoeffding's lower bound on the expected return.
        upper: The upper bound. The two hold together with probability at least 1 − δ.
    """

    v: Array
    visits: Array
    history: Array
    value: Array = None
    lower: Array = None
    upper: Array = None


@entry_point
def td0(
    data: Dataset | Sequence[Dataset],
    gamma: Array,
    *,
    step: Array = None,
    decay: Array = 0.0,
    init: Array = 0.0,
    history: str | int | None = None,
    shape: tuple[int, int] | None = None,
) -> Estimate:
    """V(s) ← V(s) + α (r + γ V(s′) − V(s)), with no V(s′) after an ending. Works under `jit` and `vmap`.

    Args:
        data: A log of state ids, or a list of logs of any lengths, one for each run.
        gamma: The discount, which may be 1.
        step: α, for one pass over the rows in order. By default the batch limit: the counted model's values.
        decay: A state's k-th update has α = step / k^decay.
        init: The first values: one number, or `[S]`.
        history: With a `step`, keeps `v` after each of the "episodes", or after every so many rows.
        shape: (S, A). By default the logs tell.

    >>> log = Dataset(state=[0, 1, 1], action=[0, 0, 0], reward=[0, 0, 1], next_state=[1, 0, 0], done=[0, 1, 1])
    >>> td0(log, gamma=1).v, td0(log, gamma=1, step=0.5).v
    (array([0.5, 0.5]), array([0. , 0.5]))
    """
    logs, shape = as_logs(data, shape)
    gamma, valid = checks.as_gamma(gamma), [_is_valid(log, shape) for log in logs]
    runs = [Updates.of_steps(log, log.state, history) for log in logs]
    return unlist(data, _estimate(runs, valid, shape[0], gamma, step, decay, init, history))


@entry_point
def monte_carlo(
    data: Dataset | Sequence[Dataset],
    gamma: Array,
    *,
    every_visit: bool = False,
    step: Array = None,
    decay: Array = 0.0,
    init: Array = 0.0,
    history: str | int | None = None,
    shape: tuple[int, int] | None = None,
    reward_range: tuple[float, float] | None = None,
    value_range: tuple[float, float] | None = None,
    delta: float = 0.05,
) -> Estimate:
    """V(s) ← V(s) + α (G − V(s)), where G is the return that followed a visit. Works under `jit` and `vmap`.

    A cut is not an ending: there G goes on with the estimate for the state that was reached. Only first visits
    in episodes that all end give an unbiased mean.

    Args:
        data: A log of episodes on state ids, or a list of such logs, one for each run. Without an episode
            column, each ending closes an episode.
        gamma: The discount, which may be 1.
        every_visit: Whether a state's later visits in an episode count too.
        step: α, for one pass over the episodes in order. By default the batch limit: the mean of the returns.
        decay: A state's k-th update has α = step / k^decay.
        init: The first values: one number, or `[S]`.
        history: With a `step`, keeps `v` after each of the "episodes", or after every so many rows.
        shape: (S, A). By default the logs tell.
        reward_range: (lowest, highest) of any reward. With this or `value_range` the result has an interval,
            for independent episodes whose number was fixed beforehand.
        value_range: (lowest, highest) of the return from any step on.
        delta: The chance that the interval is wrong.

    >>> log = Dataset(state=[0, 1, 1], action=[0, 0, 0], reward=[0, 0, 1], next_state=[1, 0, 0], done=[0, 1, 1])
    >>> monte_carlo(log, gamma=1).v
    array([0. , 0.5])
    """
    logs, shape = as_logs(data, shape)
    gamma, delta = checks.as_gamma(gamma), as_delta(delta)
    rewards, span = None if reward_range is None else as_range("reward_range", reward_range), None
    if rewards is not None or value_range is not None:
        if not is_concrete(gamma):
            raise InputError("An interval needs a concrete gamma; leave out the ranges, or do not trace gamma.")
        span = range_of_returns(float(gamma), rewards, value_range)

    runs, valid, split = [], [_is_valid(log, shape) for log in logs], [Episodes.of(log) for log in logs]
    for run, episodes in enumerate(split):
        log, returns = episodes.log, episodes.returns(gamma)
        valid[run] &= episodes.valid
        if span is not None:
            require_faithful(logs[run])
        if rewards is not None:
            valid[run] &= require_rewards_within(logs[run], rewards)
        if span is not None and value_range is not None:
            valid[run] &= episodes.require_within(gamma, span)
        cut_at = namespace(log).where(episodes.ended, 0, log.next_state[episodes.last])
        active = np.ones(len(log), bool) if every_visit else _first_visits(episodes)
        runs.append(Updates(log.state, returns, episodes.onward(gamma), cut_at, active, snapshots(log, history)))
    estimate = _estimate(runs, valid, shape[0], gamma, step, decay, init, history)

    def summarise(episodes: Episodes, run: Updates, v: Array) -> Any:
        xp = namespace(run, v)
        rest = gamma * run.onward * xp.where(run.onward > 0, xp.asarray(v)[run.next_state], 0)
        ends = (None, None) if span is None else episodes.interval(run.reward, gamma, span, delta)
        return jax.tree.map(lambda x: xp.where(xp.isnan(v[0]), np.nan, x), (episodes.mean(run.reward + rest), *ends))

    value, lower, upper = stack([summarise(*parts) for parts in zip(split, runs, estimate.v, strict=True)])
    return unlist(data, dataclasses.replace(estimate, value=value, lower=lower, upper=upper))


def _is_valid(log: Dataset, shape: tuple[int, int]) -> Array:
    noise = count(log, shape).noise
    return noise == noise


def _first_visits(episodes: Episodes) -> Array:
    """Whether each row is its episode's first in that state, `[n]`."""
    state, xp = episodes.log.state, namespace(episodes.log)
    order = xp.argsort(state, stable=True)
    state, last = state[order], episodes.last[order]
    fresh = xp.concatenate([np.ones(1, bool), (state[1:] != state[:-1]) | (last[1:] != last[:-1])])
    return segment_sum(fresh.astype(np.float64), order, len(order)) > 0


def _estimate(
    runs: list[Updates], valid: Any, S: int, gamma: Array, step: Array, decay: Array, init: Array, history: Any
) -> Estimate:
    init, usable = as_init(init, (S,))
    if step is None:
        if history is not None or not is_concrete(decay) or decay != 0:
            raise InputError("history and decay belong to incremental learning; give a step too, such as step=0.1.")
        v, kept = stack([fixed_point(run, init, gamma) for run in runs]), None
    else:
        first = namespace(init).broadcast_to(init[None, :, None], (len(runs), S, 1))
        *tables, steps_valid = learn(runs, first, np.ones(first.shape, bool), gamma, step, decay, history is not None)
        v, kept = jax.tree.map(lambda table: namespace(table).asarray(table)[..., 0], tables)
        usable &= steps_valid
    usable = stack(valid) & usable & (gamma == gamma)
    xp = namespace(usable, v)
    kept = None if kept is None else xp.where(usable[:, None, None], kept, np.nan)
    return Estimate(xp.where(usable[:, None], v, np.nan), stack([run.visits(S) for run in runs]), kept)
