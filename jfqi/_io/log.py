"""A user's file of past decisions, as a `Dataset`."""

import re
from collections.abc import Iterable
from typing import Any, Literal, TypedDict, Unpack, cast

import numpy as np

from jfqi._base import InputError
from jfqi._base.checks import as_count
from jfqi._base.errors import option, quoted
from jfqi._io.features import are_features
from jfqi._io.files import FilePath, read_sheet
from jfqi._io.labels import Coded, encode, is_continuous, label_columns, require_label
from jfqi._io.moves import (
    ALIGNMENTS,
    Ends,
    MoveIds,
    Moves,
    Visited,
    read_features,
    read_labels,
    read_moves,
    settle_ends,
)
from jfqi._io.names import CLOCKS, USUAL, ColumnNames, Parts, listed, name_both, plain
from jfqi._io.order import in_time_order
from jfqi._io.sheet import RowNumbers, Sheet
from jfqi._io.summary import Log, Summary
from jfqi._io.suspects import require_nothing_overlooked
from jfqi._model.labels import Labels
from jfqi._model.mdp import require_table_fits

_CHOICES = {"states_are": ("labels", "features"), "episode_ends": ("terminal", "cut"), "alignment": tuple(ALIGNMENTS)}
# In a log of steps, these tell episodes apart if no column is called so.
_OWNER = re.compile(r"(patient|subject|user|customer|session|game|run|mdp|sequence)(id)?|id")
_MOST_FRACTIONAL_ACTIONS = 100


class LogOptions(TypedDict, total=False):
    """The keyword options of `read_log` and the `from_` functions. Those up to `ignore` name columns.

    Attributes:
        done: One or more columns of flags that are true at an ending. Or, for each column, the values that mark
            one, with True for flags: `{"status": ["closed"], "died": True}`.
        continues: Flags that are false or 0 at an ending.
        truncated: Flags that are true where a time limit cut an episode.
        episode: One or more columns that together tell episodes apart.
        step: One or more that give the time, the coarsest first.
        propensity: The chance with which each row's action was chosen.
        ignore: Columns that play no part, whatever they hold.
        categorical: State columns that hold categories, though their cells look like numbers or flags.
        episode_ends: What the ends of episodes are, where no flag says.
        time_limit: The number of steps at which episodes were cut; shorter ones ended.
        alignment: In a log of steps, where a state's action and reward lie.
        states: All the state labels, in the order of their ids.
        actions: Likewise.
        exact_labels: Whether "a" and "A" are different labels, and NA among numbers is a label.
    """

    state: ColumnNames
    action: ColumnNames
    reward: str | None
    next_state: ColumnNames
    done: ColumnNames
    continues: str | None
    truncated: str | None
    episode: ColumnNames
    step: ColumnNames
    propensity: str | None
    ignore: ColumnNames
    categorical: ColumnNames
    states_are: Literal["labels", "features"] | None
    episode_ends: Literal["terminal", "cut"] | None
    time_limit: int | None
    alignment: Literal["same-row", "next-row", "reward-next-row"] | None
    states: Iterable[Any] | None
    actions: Iterable[Any] | None
    exact_labels: bool


def read_log(
    path: FilePath, *, encoding: str = "utf-8", decimal: str | None = None, **options: Unpack[LogOptions]
) -> Log:
    """Reads a log from a local CSV, JSON Lines, Parquet, Arrow, Excel, npz, HDF5 or MATLAB file.

    Rows are transitions if there is a next-state column, and otherwise steps of episodes. Usual column names are
    recognised. Where the file can mean two things, the error names the option that settles it.

    Args:
        path: The file, whose suffix names the format; or a folder of Parquet parts.
        encoding: Of a text file.
        decimal: "." or ",", where numbers such as 1,234 cannot tell.
        **options: See `LogOptions`.
    """
    return log_of(read_sheet(path, _named_columns(options), encoding, decimal), options)


def log_of(sheet: Sheet, options: LogOptions) -> Log:
    parts = _find_parts(sheet, sheet.parts(_named_columns(options)))
    exact = options.get("exact_labels", False)
    episode_ends = options.get("episode_ends")
    time_limit = options.get("time_limit")
    if time_limit is not None:
        time_limit = as_count("time_limit", time_limit)
        if episode_ends is not None:
            both = f"{option('time_limit', time_limit)} and {option('episode_ends', episode_ends)}"
            raise InputError(f"{both} both say how episodes end; give one of them.")

    actions, (action,) = _actions(sheet, parts, exact, options.get("actions"))
    reward = sheet.numbers(parts["reward"][0])
    # A row has no action if that is blank, or if it says NA for the reward too.
    absent = np.array([label in ("NA", "NaN", "nan") for label in actions.labels] + [False])
    idle = (action < 0) | (absent[action] & np.isnan(reward))
    moves = read_moves(sheet, parts, in_time_order(sheet, parts, exact), idle, reward, options.get("alignment"))
    require_label(sheet, ~sheet.mask(moves.action) | (action >= 0), parts["action"][0], "each step needs an action")
    sheet.require(~sheet.mask(moves.reward) | np.isfinite(reward), parts["reward"][0], "it must be a finite number")
    visited = _read_states(sheet, parts, moves, options, time_limit)
    require_nothing_overlooked(sheet, parts, moves, visited, action, reward, episode_ends, time_limit)
    ends = settle_ends(sheet, parts, moves, visited, episode_ends, time_limit)

    usable = visited.has_next | ends.done
    if not usable.any():
        raise InputError(f"{sheet.source} has no transition: no row has a next state or ends its episode.")
    keep = slice(None) if usable.all() else usable
    action = action[moves.action]
    reward = reward[moves.reward]
    return Log(
        visited.state[keep],
        action[keep],
        reward[keep],
        (visited.next_state if visited.features else np.maximum(visited.next_state, 0))[keep],
        ends.done[keep],
        None if ends.episode is None else ends.episode[keep],
        propensity=_propensities(sheet, parts, moves.action[keep]),
        allowed=None if visited.features else np.ones(require_table_fits((len(visited.names), len(actions))), bool),
        labels=Labels.of_features(visited.encoding, actions) if visited.encoding else Labels(visited.names, actions),
        summary=_summarise(sheet, parts, moves, visited, ends, action, reward, len(actions)),
    )


def _read_states(sheet: Sheet, parts: Parts, moves: Moves, options: LogOptions, time_limit: int | None) -> Visited:
    exact = options.get("exact_labels", False)
    given = options.get("states")
    states_are = options.get("states_are")
    categorical = listed(options.get("categorical"))
    if categorical and (states_are == "labels" or given is not None):
        raise InputError(f"{option('categorical', categorical)} is for states that are features, not labels.")
    is_asked = states_are == "features" or bool(categorical)
    if is_asked or (not states_are and given is None and are_features(sheet, parts["state"])):
        return read_features(sheet, parts, moves, categorical, exact, time_limit)
    return read_labels(sheet, parts, moves, given, exact)


def _named_columns(options: LogOptions) -> dict[str, ColumnNames]:
    """Checks the options, and returns those that name columns."""
    if unknown := set(options) - LogOptions.__optional_keys__:
        raise InputError(f"There is no option {quoted(sorted(unknown))}; see help(jfqi.LogOptions).")
    for name, choices in _CHOICES.items():
        if options.get(name) not in (None, *choices):
            raise InputError(f"{name} is {options.get(name)!r}; it must be one of {quoted(choices)}.")
    return {part: cast(ColumnNames, options.get(part)) for part in (*USUAL, "ignore")}


def _find_parts(sheet: Sheet, parts: Parts) -> Parts:
    parts = parts.finding("action", needed=True).finding("reward", needed=True).finding_states()
    for part in ("episode", "first", "done", "truncated", "last", "propensity"):
        parts = parts.finding(part)
    if parts["next_state"]:
        # Transitions need an order only within episodes, and with flags of their own no date is worth refusing.
        is_dated = all(plain(name) in CLOCKS for name in parts.usual("step"))
        if not (parts["episode"] or parts["first"]):
            return parts.giving("step", [])
        return parts if is_dated and parts.flags_endings else parts.finding("step")
    first, action, final = map(parts.columns.index, (parts["state"][0], parts["action"][0], parts["state"][-1]))
    if "state" not in parts.named and first < action < final:
        raise InputError(
            f"{sheet.source}: {quoted(parts['state'])} may be one state's features, or a state and its next state. "
            f"Name the first with {option('state', parts['state'])}, or the second with {name_both()}."
        )
    owners = [name for name in parts.free if _OWNER.fullmatch(plain(name))]
    # An id that never repeats names rows.
    owners = [name for name in owners if plain(name) != "id" or sheet.frame[name].n_unique() < len(sheet)]
    return parts.giving("episode", parts["episode"] or owners).finding("step")


def _actions(sheet: Sheet, parts: Parts, exact: bool, given: Iterable[Any] | None) -> Coded:
    sheet, names = sheet.spread(parts["action"], by_name=True)
    coded = encode(sheet, [names], exact, given)
    if len(coded.names) > _MOST_FRACTIONAL_ACTIONS and any(is_continuous(sheet, name) for name in names):
        raise InputError(
            f"{sheet.source}: the actions in {quoted(names)} are continuous, with {len(coded.names):,} different "
            "values. FQI needs a finite set of actions: round them to a few levels."
        )
    return coded


def _propensities(sheet: Sheet, parts: Parts, rows: MoveIds) -> RowNumbers | None:
    if not parts["propensity"]:
        return None
    (name,) = parts["propensity"]
    chance = sheet.numbers(name)
    mend = (
        f"it must be the chance of the row's action, above 0 and at most 1. If not, say {parts.adding('ignore', name)}"
    )
    sheet.require(~sheet.mask(rows) | ((chance > 0) & (chance <= 1)), name, mend)
    return chance[rows]


def _summarise(
    sheet: Sheet, parts: Parts, moves: Moves, visited: Visited, ends: Ends, action: MoveIds, reward: RowNumbers, A: int
) -> Summary:
    usable = visited.has_next | ends.done
    tried = np.zeros((len(visited.names), A), bool)
    reached = np.zeros(len(visited.names), bool)
    if visited.names:
        tried[visited.state[usable], action[usable]] = True
        reached[visited.next_state[usable & ~ends.done]] = True
    acted_in = tried.any(1)
    episodes = None if ends.episode is None else int(ends.episode[-1]) + 1
    unusable = moves.state[~usable]
    columns = () if visited.encoding is None else visited.encoding.columns
    return Summary(
        rows=len(sheet),
        transitions=int(usable.sum()),
        episodes=episodes,
        mean_return=episodes and float(reward.sum()) / episodes,
        endings=int(ends.done.sum()),
        states=len(visited.names) or None,
        features=len(visited.features) or None,
        actions=A,
        untried_pairs=int((~tried[acted_in]).sum()) if visited.names else None,
        assumed_terminal=len(np.unique(visited.next_state[ends.assumed & visited.has_next])),
        dead_ends=int((reached & ~acted_in).sum()),
        unusable_rows=len(unusable),
        unusable_at=sheet.place(*unusable[:6]) if len(unusable) else None,
        alignment=moves.alignment,
        columns=tuple((part, tuple(parts[part])) for part in USUAL if parts[part]),
        unused_columns=tuple(dict.fromkeys([*parts.unused, *parts["ignore"], *sheet.unread])),
        label_columns=None if visited.features else tuple(label_columns(parts)),
        categorical_columns=tuple(column.name for column in columns if column.categories),
        columns_with_blanks=tuple(column.name for column in columns if column.has_blanks),
    )
