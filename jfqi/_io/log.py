"""A user's file of past decisions, as a `Dataset`."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jfqi._base import Array, InputError, record, static
from jfqi._base.checks import as_count
from jfqi._io.endings import settle_ends
from jfqi._io.episodes import ALIGNMENTS, read_moves
from jfqi._io.files import FilePath, read_table
from jfqi._io.labels import encode
from jfqi._io.names import Names, Parts, plain, quoted
from jfqi._io.states import is_continuous, read_visited
from jfqi._io.summary import Summary, summarise
from jfqi._io.table import Table
from jfqi._model.data import Dataset
from jfqi._model.labels import Labels
from jfqi._model.labels import Names as Ids
from jfqi._model.mdp import require_table_fits

COLUMNS = ("state", "action", "reward", "next_state", "done", "truncated", "episode", "step", "ignore")
_MOST_FRACTIONAL_ACTIONS = 100


@record
class Log(Dataset):
    """A `Dataset` that remembers the user's labels, and what was read.

    Attributes:
        states: The label of each state id; empty if states are features.
        actions: The label of each action id.
        features: The name of each feature; empty if states are labels.
        summary: What was read, and what could not be used. Print it.
    """

    summary: Summary = static(kw_only=True, repr=False)

    @property
    def states(self) -> tuple[Any, ...]:
        return self.labels.states.labels

    @property
    def actions(self) -> tuple[Any, ...]:
        return self.labels.actions.labels

    @property
    def features(self) -> tuple[str, ...]:
        return self.labels.features

    @property
    def doubt(self) -> str | None:
        if self.summary.assumed_terminal:
            return (
                f"that {self.summary.assumed_terminal:,} state(s) never acted in are endings is only "
                "a guess. Confirm it with episode_ends='terminal', or deny it with episode_ends='cut'."
            )
        if self.summary.unusable_rows and self.summary.endings:
            return (
                f"{self.summary.unusable_rows:,} step(s) lack a next state just because they did not "
                "end, so endings look likelier than they are. Log each cut episode's final state."
            )
        return None


def read_log(path: FilePath, *, encoding: str = "utf-8", decimal: str | None = None, **options: Any) -> Log:
    """Reads a log from a local CSV, TSV, Parquet, Arrow, JSON Lines, npz or HDF5 file.

    Rows are transitions if there is a next-state column, and otherwise steps of episodes. Usual column names are
    recognised. Where the file can mean two things, the error names the option that settles it.

    Args:
        path: The file; its suffix names the format.
        encoding: Of a text file.
        decimal: "." or ",", where numbers such as 1,234 cannot tell.
        **options: `state`, `action`, `reward`, `next_state`, `done`, `truncated`, `episode` and `step` name
            columns, and `ignore` sets some aside. `states_are` is "labels" or "features". `episode_ends` is
            "terminal" or "cut", for ends that no flag explains; or `time_limit` is the number of steps at which
            episodes were cut. `alignment` is "same-row", "next-row" or "reward-next-row": where a state's action
            and reward lie. `states` and `actions` list all labels in the order of their ids. `exact_labels=True`
            keeps labels such as "a" and "A" apart.
    """
    return log_of(read_table(path, named_columns(options), encoding, decimal), **options)


def named_columns(options: Mapping[str, Any]) -> dict[str, Names]:
    return {part: options[part] for part in COLUMNS if part in options}


def log_of(
    table: Table,
    *,
    states_are: str | None = None,
    episode_ends: str | None = None,
    time_limit: int | None = None,
    alignment: str | None = None,
    states: Iterable[Any] | None = None,
    actions: Iterable[Any] | None = None,
    exact_labels: bool = False,
    **named: Names,
) -> Log:
    _require_choice("states_are", states_are, ("labels", "features"))
    _require_choice("episode_ends", episode_ends, ("terminal", "cut"))
    _require_choice("alignment", alignment, tuple(ALIGNMENTS))
    if unknown := set(named) - set(COLUMNS):
        raise InputError(f"There is no option {quoted(sorted(unknown))}; see help(jfqi.read_log).")
    if time_limit is not None and episode_ends is not None:
        raise InputError("time_limit and episode_ends both say how episodes end; give one of them.")
    time_limit = None if time_limit is None else as_count("time_limit", time_limit)

    parts = Parts(table.source, table.frame.columns, named, table.unread)
    action_labels, action = _actions(table, parts, exact_labels, actions)
    reward = table.numbers(parts.need("reward")[0])
    moves = read_moves(table, parts, _idle(action, action_labels, reward), reward, alignment)
    _require_nothing_overlooked(table, parts, told=bool(episode_ends or time_limit))
    table.require(~table.mask(moves.action) | (action >= 0), parts.need("action")[0], "each step needs an action")
    paid = ~table.mask(moves.reward) | np.isfinite(reward)
    table.require(paid, parts.need("reward")[0], "it must be a finite number")
    visited = read_visited(table, parts, moves, states_are, states, exact_labels)
    ends = settle_ends(table, parts, moves, visited, episode_ends, time_limit)

    usable = visited.has_next | ends.done
    if not usable.any():
        raise InputError(f"{table.source} has no transition: no row has a next state or ends its episode.")
    action, reward = action[moves.action], reward[moves.reward]
    keep = slice(None) if usable.all() else usable
    following = visited.next_state if visited.features else np.maximum(visited.next_state, 0)
    columns = (visited.state, action, reward, following, ends.done, ends.episode)
    shape = (len(visited.labels), len(action_labels))
    return Log(
        *(None if column is None else column[keep] for column in columns),
        allowed=None if visited.features else np.ones(require_table_fits(shape), bool),
        labels=Labels(
            Ids(visited.labels, states is not None), Ids(action_labels, actions is not None), visited.features
        ),
        summary=summarise(table, parts, moves, visited, ends, action, reward, len(action_labels)),
    )


def _require_choice(name: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{name} is {value!r}; it must be one of {quoted(choices)}.")


def _actions(table: Table, parts: Parts, exact: bool, given: Iterable[Any] | None) -> tuple[tuple[Any, ...], Array]:
    table, names = table.spread(parts.need("action"))
    labels, (ids,) = encode(table, [names], exact, given)
    if len(labels) > _MOST_FRACTIONAL_ACTIONS and any(is_continuous(table, name) for name in names):
        raise InputError(
            f"{table.source}: the actions in {quoted(names)} are continuous, with {len(labels):,} different "
            "values. FQI needs a finite set of actions: round them to a few levels."
        )
    return labels, ids


def _idle(action: Array, labels: tuple[Any, ...], reward: Array) -> Array:
    """The rows with no action: blank ones, and those that say NA for the reward too."""
    absent = np.array([label in ("NA", "NaN", "nan") for label in labels] + [False])
    return (action < 0) | (absent[action] & np.isnan(reward))


def _require_nothing_overlooked(table: Table, parts: Parts, told: bool) -> None:
    """Stops at a column of unusual name that would change the log's meaning if it is what it seems."""
    state, following = parts.states()
    first, final = (parts.columns.index(name) for name in (state[0], state[-1]))
    if not (following or "state" in parts.named) and first < parts.columns.index(parts.need("action")[0]) < final:
        raise InputError(
            f"{table.source}: {quoted(state)} may be one state's features, or a state and its next state. "
            "Name them with state=NAMES and next_state=NAMES."
        )
    seen = _sample(table, state[0])
    for name in parts.unused:
        cells = _sample(table, name)
        like_states = len(cells & seen) > max(2, len(cells | seen) / 2) and not parts.find("episode")
        if not following and (
            like_states or re.match(r"next(?!act)|(prev|previous|old|new|last)(s$|state|obs)", plain(name))
        ):
            raise InputError(
                f"{table.source}: there is no next-state column, but {name!r} looks like a column of states. "
                f"Name the two with state=NAME and next_state=NAME, or set it aside with ignore={name!r}."
            )
        if not (told or parts.find("done")) and {cell.strip().lower() for cell in cells} == {"true", "false"}:
            raise InputError(
                f"{table.source}: there is no done column, but {name!r} holds flags. If they mark endings, say "
                f"done={name!r}; if not, ignore={name!r}."
            )


def _sample(table: Table, name: str) -> set[str]:
    column = table.frame[name]
    return set() if column.dtype.is_nested() else set(map(str, column.head(10_000).drop_nulls().to_list()))
