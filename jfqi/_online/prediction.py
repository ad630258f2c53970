"""The value of the policy that made a log, by Monte Carlo and by TD(0)."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jfqi._base import Array, ArrayLike, Bool, Flag, Float, InputError, Int, checks, record, static
from jfqi._base.loops import bucket, pad_rows, segment_sum, spoil
from jfqi._base.precision import as_array, entry_point, is_concrete, namespace
from jfqi._fqi.functions import Lookup, QFunction, first_table
from jfqi._fqi.result import Fit
from jfqi._model.counts import check_rows
from jfqi._model.data import Dataset
from jfqi._model.episodes import Episodes
from jfqi._model.labels import Labels, labels_of
from jfqi._model.mdp import MDP
from jfqi._model.ranges import as_range, range_of_returns, require_faithful, require_rewards_within
from jfqi._online.updates import History, Updates, as_logs, learn, snapshots, spread_out, stack, unlist
from jfqi._planning.planning import evaluate


@record
class ValueEstimate:
    """Estimated values of the logged behaviour. For a list of logs, each array has a leading axis of runs.

    Attributes:
        v: A state with no visit keeps its initial value. Under a trace, NaN marks bad input.
        visits: The rows that counted for each state.
        history: `v` as it was along the way, or None. A shorter run repeats its last entry.
        labels: What the ids stand for; for a list of logs, the union of their labels.
        value: For Monte Carlo, the mean return of an episode.
        lower: For Monte Carlo with a declared range, Hoeffding's lower bound on the expected return.
        upper: The upper bound. The two hold together with probability at least 1 − δ.
    """

    v: Float[Array, "*runs S"]
    visits: Int[Array, "*runs S"]
    history: Float[Array, "*runs entries S"] | None
    labels: Labels = static(repr=False)
    value: Float[Array, "*runs"] | None = None
    lower: Float[Array, "*runs"] | None = None
    upper: Float[Array, "*runs"] | None = None


@entry_point
def td0(
    data: Dataset | Sequence[Dataset],
    gamma: ArrayLike,
    *,
    step: ArrayLike | None = None,
    decay: ArrayLike = 0.0,
    init: ArrayLike | Fit = 0.0,
    history: History = None,
    shape: tuple[int, int] | None = None,
) -> ValueEstimate:
    """V(s) ← V(s) + α (r + γ V(s′) − V(s)), with no V(s′) after an ending. Works under `jit` and `vmap`.

    Args:
        data: A log of state ids, or a list of logs of any lengths, one for each run, which are matched by label.
        gamma: The discount, which may be 1.
        step: α, for one pass over the rows in order. By default the batch limit: the counted model's values.
        decay: A state's k-th update has α = step / k^decay.
        init: The first values: one number, `[S]` or a `Fit`. A `Fit`, or an earlier result's `v`, is matched by label.
        history: With a `step`, keeps `v` after each of the "episodes", or after every so many rows.
        shape: (S, A). By default the logs tell.

    >>> log = Dataset(state=[0, 1, 1], action=[0, 0, 0], reward=[0, 0, 1], next_state=[1, 0, 0], done=[0, 1, 1])
    >>> td0(log, gamma=1).v, td0(log, gamma=1, step=0.5).v
    (array([0.5, 0.5]), array([0. , 0.5]))
    """
    logs, shape = as_logs(data, shape)
    valid = [check_rows(log, shape)[1] for log in logs]
    runs = [Updates.of_steps(log, log.state, history) for log in logs]
    first = _first_values(init, shape[0], logs[0].labels)
    estimate = _estimate(runs, valid, first, checks.as_gamma(gamma), step, decay, history, logs[0].labels)
    return unlist(data, estimate, "v", "visits")


@entry_point
def monte_carlo(
    data: Dataset | Sequence[Dataset],
    gamma: ArrayLike,
    *,
    every_visit: bool = False,
    step: ArrayLike | None = None,
    decay: ArrayLike = 0.0,
    init: ArrayLike | Fit = 0.0,
    history: History = None,
    shape: tuple[int, int] | None = None,
    reward_range: tuple[float, float] | None = None,
    value_range: tuple[float, float] | None = None,
    delta: float = 0.05,
) -> ValueEstimate:
    """V(s) ← V(s) + α (G − V(s)), where G is the return that followed a visit. Works under `jit` and `vmap`.

    A cut is not an ending: there G goes on with the estimate for the state that was reached. Only first visits
    in episodes that all end give an unbiased mean. Without an episode column, each ending closes an episode.
    At γ = 1, a log whose cut episodes make the batch limit unbounded is refused.

    For n episodes, the interval's radius is the range of a return times √(log(2/δ) / 2n). A cut episode enters the
    lower end with the worst possible remainder, and the upper end with the best. A return, finished or cut, that
    contradicts `value_range` is an error.

    The arguments are those of `td0`, whose batch limit is here the mean of the returns, and the following.

    Args:
        every_visit: Whether a state's later visits in an episode count too.
        reward_range: (lowest, highest) of any reward. With this or `value_range` the result has an interval,
            for independent episodes whose number was fixed beforehand.
        value_range: (lowest, highest) of the return from any step on.
        delta: The chance that the interval is wrong.

    >>> log = Dataset(state=[0, 1, 1], action=[0, 0, 0], reward=[0, 0, 1], next_state=[1, 0, 0], done=[0, 1, 1])
    >>> monte_carlo(log, gamma=1).v
    array([0. , 0.5])
    """
    logs, shape = as_logs(data, shape)
    gamma = checks.as_gamma(gamma)
    delta = checks.as_delta(delta)
    rewards = None if reward_range is None else as_range("reward_range", reward_range)
    span = None
    if rewards is not None or value_range is not None:
        checks.require_concrete("An interval needs a concrete gamma", gamma)
        span = range_of_returns(float(gamma), rewards, value_range)

    valid = [check_rows(log, shape)[1] for log in logs]
    split = [Episodes.of(log) for log in logs]
    for run, (log, episodes) in enumerate(zip(logs, split, strict=True)):
        valid[run] &= episodes.valid
        if span is not None:
            require_faithful(log)
            valid[run] &= np.True_ if rewards is None else require_rewards_within(log, rewards)
            valid[run] &= np.True_ if value_range is None else episodes.require_within(gamma, span)
    runs = [_updates_of(episodes, gamma, every_visit, history) for episodes in split]
    first = _first_values(init, shape[0], logs[0].labels)
    estimate = _estimate(runs, valid, first, gamma, step, decay, history, logs[0].labels)

    def summarise(episodes: Episodes, run: Updates, v: Array) -> tuple[Array | None, ...]:
        rest = gamma * run.onward * namespace(run, v).asarray(v)[run.next_state]
        ends = (None, None) if span is None else episodes.interval(run.reward, float(gamma), span, delta)
        return spoil(v[0] == v[0], (episodes.mean(run.reward + rest), *ends))

    value, lower, upper = stack(list(map(summarise, split, runs, estimate.v, strict=True)))
    return unlist(data, dataclasses.replace(estimate, value=value, lower=lower, upper=upper), "v", "visits")


def _updates_of(episodes: Episodes, gamma: Array, every_visit: bool, history: History) -> Updates:
    log = episodes.log
    cut_at = namespace(log).where(episodes.ended, 0, log.next_state[episodes.last])
    active = np.ones(len(log), bool) if every_visit else _first_visits(episodes)
    return Updates(log.state, episodes.returns(gamma), episodes.onward(gamma), cut_at, active, snapshots(log, history))


def _first_visits(episodes: Episodes) -> Bool[Array, " n"]:
    """Whether each row is its episode's first in that state."""
    xp = namespace(episodes.log)
    order = xp.argsort(episodes.log.state, stable=True)
    changes = (xp.diff(episodes.log.state[order]) != 0) | (xp.diff(episodes.last[order]) != 0)
    return segment_sum(xp.append(np.ones(1), changes), order, len(order)) > 0


def _first_values(init: ArrayLike | Fit, states: int, labels: Labels) -> Float[Array, " S"]:
    """Values that remember their labels are matched by them, and are 0 for a state that they lack."""
    if isinstance(init, Fit):
        init = init.labels.tag(init.values(ids=np.arange(init.num_states)))
    values = checks.as_numbers("init", spread_out(init, (states,)), np.float64)
    values = spoil(checks.require_finite("init", values), values)
    own = labels_of(init)
    if own is None or values.ndim != 1:
        checks.require_shape("init", values, (states,), "one number, or [S]")
        return values
    column = QFunction(Lookup(values[:, None]), Labels(own.states))
    return first_table(column, np.ones((states, 1), bool), Labels(labels.states))[:, 0]


def _estimate(
    runs: list[Updates],
    valid: list[Flag],
    first: Float[Array, " S"],
    gamma: Array,
    step: ArrayLike | None,
    decay: ArrayLike,
    history: History,
    labels: Labels,
) -> ValueEstimate:
    usable = stack(valid) & (gamma >= 0) & (first[0] == first[0])
    if step is None:
        if history is not None or not is_concrete(decay) or decay != 0:
            raise InputError("history and decay belong to incremental learning; give a step too, such as step=0.1.")
        found = stack([_fixed_point(run, first, gamma, labels) for run in runs]), None
    else:
        tables = stack([first[:, None]] * len(runs))
        *learned, is_valid = learn(runs, tables, np.ones(tables.shape, bool), gamma, step, decay, history is not None)
        found = jax.tree.map(lambda table: table[..., 0], learned)
        usable &= is_valid
    v, kept = spoil(usable, found)
    return ValueEstimate(v, stack([run.visits(len(first)) for run in runs]), kept, labels)


def _fixed_point(updates: Updates, first: Array, gamma: Array, labels: Labels) -> Float[Array, " S"]:
    """The values at which each state's updates cancel. A state with none keeps its first."""
    xp = namespace(updates, first, gamma)
    S = bucket(len(first))
    visits = xp.asarray(updates.visits(S))
    share = updates.active / xp.maximum(visits, 1)[updates.entry].astype(np.float64)
    reward = xp.where(visits > 0, segment_sum(share * updates.reward, updates.entry, S), pad_rows(first, S, 0))
    onward = share * updates.onward
    if is_concrete(onward) and not onward.any():
        return reward[: len(first)]
    # Each update is an outcome of a model with one action, and each state has one more, which ends.
    ending = segment_sum(share * (1 - updates.onward), updates.entry, S) + (visits == 0)
    state = xp.concatenate([updates.entry, np.arange(S, dtype=np.int32)])
    next_state = xp.pad(updates.next_state, (0, S))
    done = np.arange(len(state)) >= len(onward)
    probability = xp.concatenate([onward, ending])
    model = MDP.from_outcomes(state, 0 * done, next_state, probability, reward[state], done, gamma=gamma, shape=(S, 1))
    model = dataclasses.replace(model, labels=Labels(labels.states))
    return as_array(evaluate(model, np.zeros_like).v)[: len(first)]
