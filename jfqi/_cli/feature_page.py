"""The page of `jfqi fit --report` for features: how well the log supports the policy, and which columns it uses."""

from typing import Any

import numpy as np

from jfqi._base import Array
from jfqi._cli.panels import AS_TEXT, PALE, action_shares, bars, frame, short
from jfqi._cli.policy import Columns
from jfqi._learn.network import NetworkPolicy
from jfqi._model.data import Dataset
from jfqi.plots import _MEASURED, _axes
from jfqi.regressors._support import chances

_MOST_ROWS = 2000
_MOST_COLUMNS = 15
_CHANGED = "share of actions changed by a shuffle"


def sampled(log: Dataset) -> Dataset:
    return log.take(np.random.default_rng(0).permutation(len(log))[:_MOST_ROWS])


def by_column(policy: NetworkPolicy, log: Dataset) -> Columns:
    """For each state column, from the most important down, how many actions change if its cells are shuffled."""
    encoding = policy.labels.state_columns
    chosen = policy.choose(log.state)
    readings = encoding.readings(log.state)
    changed = []
    for index, own in enumerate(readings):
        shuffled = [*readings[:index], np.roll(own, 1), *readings[index + 1 :]]
        changed.append(float((policy.choose(encoding.features(shuffled)) != chosen).mean()))
    order = np.argsort(np.negative(changed), kind="stable")
    return {"column": [encoding.names[index] for index in order], _CHANGED: [changed[index] for index in order]}


def page(policy: NetworkPolicy, log: Dataset, columns: Columns, source: str) -> Any:
    names, changed = (column[:_MOST_COLUMNS] for column in columns.values())
    figure, left, right, bottom = frame(policy.estimate, source, len(names))
    chosen = policy.choose(log.state)
    behaviour = chances(policy.q.behaviour, policy.q.squash(log.state))
    _support(left, behaviour, {"the logged action": log.action, "the policy's action": chosen})
    counts = (np.bincount(actions, minlength=policy.q.num_actions) for actions in (log.action, chosen))
    action_shares(right, policy.labels.actions, *counts)
    departs = (chosen != behaviour.argmax(1)).mean()
    bottom.suptitle(f"The policy departs from the behaviour's likeliest action in {departs:.0%} of the logged states")
    ax = _axes(bottom.subplots(), "", "share of its actions that change if a column is shuffled", "")
    ax.barh(np.arange(len(names)), changed, 0.7, color=_MEASURED)
    ax.set_yticks(range(len(names)), list(map(short, names)), fontsize="small", **AS_TEXT)
    ax.set(xlim=(0, None), ylim=(len(names) - 0.4, -0.6))
    ax.xaxis.set_major_formatter("{x:.0%}")
    return figure


def _support(ax: Any, behaviour: Array, actions: dict[str, Array]) -> None:
    _axes(ax, "Support for each chosen action", "estimated chance that the behaviour takes it there", "")
    edges = [0.01, 0.03, 0.1, 0.3, 0.6]
    names = ["under 1%", "1–3%", "3–10%", "10–30%", "30–60%", "over 60%"]
    rows = np.arange(len(behaviour))
    groups = {name: np.searchsorted(edges, behaviour[rows, taken]) for name, taken in actions.items()}
    bars(ax, names, {name: np.bincount(group, minlength=len(names)) for name, group in groups.items()}, PALE)
