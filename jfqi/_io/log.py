"""A user's file of past decisions, as a `Dataset`."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jfqi._base.checks import as_count
from jfqi._base.precision import Array
from jfqi._base.records import record, static
from jfqi._io import episodes
from jfqi._io.episodes import Moves
from jfqi._io.features import is_continuous, read_features, spread_vectors
from jfqi._io.files import FilePath, read_table
from jfqi._io.labels import encode
from jfqi._io.names import Names, Parts, listed, plain, quoted
from jfqi._io.summary import Summary, summarise
from jfqi._io.table import Table
from jfqi._model.data import Dataset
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

    states: tuple[Any, ...] = static(kw_only=True, repr=False)
    actions: tuple[Any, ...] = static(kw_only=True, repr=False)
    features: tuple[str, ...] = static(kw_only=True, repr=False)
    summary: Summary = static(kw_only=True, repr=False)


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
    _require_choice("alignment", alignment, tuple(episodes.ALIGNMENTS))
    if unknown := set(named) - set(COLUMNS):
        raise ValueError(f"There is no option {quoted(sorted(unknown))}; see help(jfqi.read_log).")
    if time_limit is not None and episode_ends is not None:
        raise ValueError("time_limit and episode_ends both say how episodes end; give one of them.")
    time_limit = None if time_limit is None else as_count("time_limit", time_limit)

    named["ignore"] = [name for name in listed(named.get("ignore")) if name not in table.unread]
    parts = Parts(table.source, table.frame.columns, named)
    table, action_columns = table.spread(parts.need("action"))
    reward_column = parts.need("reward")[0]
    linked = not parts.states()[1]
    if alignment and not linked:
        raise ValueError(f"{table.source}: alignment is for steps, but each row here has its own next state.")
    order = episodes.in_time_order(table, parts, linked)
    action_labels, (action,) = encode(table, [action_columns], exact_labels, actions)
    if len(action_labels) > _MOST_FRACTIONAL_ACTIONS and any(is_continuous(table, name) for name in action_columns):
        raise ValueError(
            f"{table.source}: the actions in {quoted(action_columns)} are continuous, with {len(action_labels):,} "
            "different values. FQI needs a finite set of actions: round them to a few levels."
        )
    reward = table.numbers(reward_column)
    if linked:
        moves, alignment = episodes.of_steps(
            table, parts, order, _idle(action, action_labels, reward), reward, alignment
        )
    else:
        moves = episodes.of_transitions(table, parts, order)
    _require_nothing_overlooked(table, parts, named, told=bool(episode_ends or time_limit))
    table.require(~_marked(table, moves.action) | (action >= 0), action_columns[0], "each step needs an action")
    table.require(~_marked(table, moves.reward) | np.isfinite(reward), reward_column, "it must be a finite number")

    table, columns, has_features = _state_columns(table, parts, states_are or ("labels" if states else None))
    flagged = bool(parts.find("done"))
    unexplained = moves.last & ~moves.done & ~moves.cut & (not flagged or episode_ends is not None)
    reached_only = np.zeros(len(moves.state), bool)
    if has_features:
        state_labels: tuple[Any, ...] = ()
        state, following = _features(table, columns, moves)
        known = moves.next_state >= 0
    else:
        state_labels, ids = encode(table, columns, exact_labels, states)
        table.require(
            ids[0] >= 0 if not linked else (ids[0] >= 0) | ~_marked(table, moves.state),
            columns[0][0],
            "each step needs a state",
        )
        state, following = ids[0][moves.state], np.where(moves.next_state >= 0, ids[-1][moves.next_state], -1)
        known = following >= 0
        if not (flagged or linked or time_limit or episode_ends == "cut"):
            acted_in = np.bincount(state, minlength=len(state_labels) + 1) > 0
            reached_only = ~acted_in[following] & ~moves.cut
        lost = ~known & ~moves.done & ~moves.cut & ~reached_only & ~(moves.last & (linked | unexplained))
        table.require(~_marked(table, moves.next_state[lost]), columns[-1][0], "a step that goes on needs a next state")

    if not (linked or order.is_marked):
        chained = (state[1:] == following[:-1]).reshape(len(state) - 1, state[0].size).all(1)
        stops = moves.last | reached_only
        in_episodes = stops.any() and (chained | stops[:-1]).all()
    else:
        in_episodes = True
    if time_limit and not in_episodes:
        raise ValueError(f"{table.source}: time_limit needs episodes. Name their column with episode=NAME.")
    done = reached_only | episodes.settle_ends(
        table.source, moves, unexplained & ~reached_only, episode_ends, time_limit
    )
    last = moves.last | done
    episode = np.cumsum(last, dtype=np.int32) - last if in_episodes else None
    usable = known | done
    if not usable.any():
        raise ValueError(f"{table.source} has no transition: no row has a next state or ends its episode.")

    reward = reward[moves.reward]
    keep = slice(None) if usable.all() else usable
    following = following if has_features else np.maximum(following, 0)
    data = (state[keep], action[moves.action][keep], reward[keep], following[keep], done[keep])
    shape = None if has_features else require_table_fits((len(state_labels), len(action_labels)))
    return Log(
        *data,
        None if episode is None else episode[keep],
        allowed=None if shape is None else np.ones(shape, bool),
        states=state_labels,
        actions=action_labels,
        features=tuple(columns[0]) if has_features else (),
        summary=summarise(
            table,
            parts,
            data,
            shape or (0, len(action_labels)),
            features=len(columns[0]) * has_features,
            alignment=alignment,
            returns=None if episode is None else np.bincount(episode, reward),
            unusable=moves.state[~usable],
            assumed_ends=following[reached_only & known] if not has_features else (),
        ),
    )


def _require_choice(name: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {quoted(choices)}.")


def _marked(table: Table, rows: Array) -> Array:
    mask = np.zeros(len(table) + 1, bool)
    mask[rows] = True
    return mask[:-1]


def _idle(action: Array, labels: tuple[Any, ...], reward: Array) -> Array:
    """The rows with no action: blank ones, and those that say NA for the reward too."""
    absent = np.array([label in ("NA", "NaN", "nan") for label in labels] + [False])
    return (action < 0) | (absent[action] & np.isnan(reward))


def _state_columns(table: Table, parts: Parts, states_are: str | None) -> tuple[Table, list[list[str]], bool]:
    """The scalar columns of the state and of any next state, and whether they are features."""
    columns = []
    for names in filter(None, parts.states()):
        table, spread = table.spread(names)
        columns.append(spread)
    several = len(columns[0]) > 1
    has_features = states_are == "features" if states_are else several or is_continuous(table, columns[0][0])
    for side, names in enumerate(columns if has_features else []):
        table, columns[side] = spread_vectors(table, names)
    if len(columns[0]) != len(columns[-1]):
        raise ValueError(
            f"{table.source}: a state has {len(columns[0])} entries, but a next state has {len(columns[-1])}."
        )
    return table, columns, has_features


def _features(table: Table, columns: list[list[str]], moves: Moves) -> tuple[Array, Array]:
    """The states and next states of the moves. After a flagged ending the next state may be blank."""
    needed = _marked(table, moves.next_state[~moves.done])
    if len(columns) == 1:
        features = read_features(table, columns[0], needed | _marked(table, moves.state))
        return features[moves.state], features[moves.next_state]
    return read_features(table, columns[0])[moves.state], read_features(table, columns[1], needed)[moves.next_state]


def _require_nothing_overlooked(table: Table, parts: Parts, named: Mapping[str, Names], told: bool) -> None:
    """Stops at a column of unusual name that would change the log's meaning if it is what it seems."""
    import polars as pl

    state, following = parts.states()
    first, final = (parts.columns.index(name) for name in (state[0], state[-1]))
    if not (following or named.get("state")) and first < parts.columns.index(parts.need("action")[0]) < final:
        raise ValueError(
            f"{table.source}: {quoted(state)} may be one state's features, or a state and its next state. "
            "Name them with state=NAMES and next_state=NAMES."
        )
    for name in parts.unused:
        if table.frame[name].dtype.is_nested() or table.frame[state[0]].dtype.is_nested():
            cells = seen = set()
        else:
            cells, seen = (set(table.frame[at].head(10_000).drop_nulls().cast(pl.String)) for at in (name, state[0]))
        like_states = len(cells & seen) > max(2, len(cells | seen) / 2) and not parts.find("episode")
        if not following and (
            like_states or re.match(r"next(?!act)|(prev|previous|old|new|last)(s$|state|obs)", plain(name))
        ):
            raise ValueError(
                f"{table.source}: there is no next-state column, but {name!r} looks like a column of states. "
                f"Name the two with state=NAME and next_state=NAME, or set it aside with ignore={name!r}."
            )
        if not (told or parts.find("done")) and {cell.strip().lower() for cell in cells} == {"true", "false"}:
            raise ValueError(
                f"{table.source}: there is no done column, but {name!r} holds flags. If they mark endings, say "
                f"done={name!r}; if not, ignore={name!r}."
            )
