"""Logs from data frames, and from the datasets of other libraries. None of those libraries is imported."""

import contextlib
import datetime
from collections.abc import Iterable, Mapping
from typing import Any, Unpack, cast

import numpy as np

from jfqi._base import ArrayLike, InputError
from jfqi._io.lazy import pl
from jfqi._io.log import LogOptions, log_of
from jfqi._io.sheet import Sheet, sheet_of_arrays
from jfqi._io.summary import Log

_PLAIN = str | int | float | bytes | datetime.date | datetime.time | datetime.timedelta | None


def from_frame(frame: Any, **options: Unpack[LogOptions]) -> Log:
    """A log from a Polars or pandas data frame, an Arrow table, or a mapping from names to columns.

    It takes the options of `read_log`. A pandas index that has names or holds times counts among the columns.

    >>> log = from_frame({"s": ["low", "high"], "a": ["wait", "sell"], "r": [0, 5], "sp": ["high", "sold"]})
    >>> log.states, log.actions, log.done.tolist()
    (('high', 'low', 'sold'), ('sell', 'wait'), [False, True])
    """
    if hasattr(frame, "reset_index"):
        is_dated = frame.index.dtype.kind in "mM" or frame.index.dtype.name.startswith("period")
        names = [name or ("index" if is_dated else None) for name in frame.index.names]
        frame = frame.reset_index(drop=all(name is None or name in frame.columns for name in names))
        if frame.columns.has_duplicates:
            raise InputError(f"The frame has two columns named {frame.columns[frame.columns.duplicated()][0]!r}.")
        frame = {name: _without_pandas(column) for name, column in frame.items()}
    try:
        if isinstance(frame, Mapping):
            frame = [_as_series(str(name), column) for name, column in frame.items()]
        sheet = Sheet("the frame", frame.collect() if isinstance(frame, pl.LazyFrame) else pl.DataFrame(frame))
    except (TypeError, pl.exceptions.PolarsError) as error:
        raise InputError(f"The frame is not a table of equally long columns: {error}") from None
    objects = [column for column in sheet.frame if column.dtype == pl.Object]
    return log_of(sheet.with_columns([_as_series(old.name, list(old)) for old in objects]), options)


def _without_pandas(column: Any) -> Any:
    """Polars' own conversion needs the Arrow package, and knows no periods or intervals."""
    if column.dtype.name.startswith("period"):
        column = column.dt.start_time
    if column.dtype.name == "category" and column.cat.ordered and column.cat.categories.dtype.kind == "O":
        levels = pl.Series(map(str, column.cat.categories), dtype=pl.String)
        return levels.cast(pl.Enum(levels)).gather(pl.Series(column.cat.codes.to_numpy()).replace(-1, None))
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return column.to_numpy()
    return column.astype(object).where(column.notna(), None).tolist()


def _as_series(name: str, column: Any) -> pl.Series:
    if isinstance(column, pl.Series) and column.dtype == pl.Enum:
        return column.alias(name)
    cells = _as_column(column)
    with contextlib.suppress(TypeError, pl.exceptions.PolarsError):
        if (series := pl.Series(name, cells, strict=False)).dtype != pl.Object:
            return series
    # Cells of mixed kinds share no type but text.
    return pl.Series(name, [None if cell is None else str(cell) for cell in cells])


def _as_column(column: Any) -> Any:
    if isinstance(column, list | tuple):
        return list(map(_as_cell, column))
    array = np.asarray(column)
    if array.dtype.kind in "mM" and np.datetime_data(array.dtype)[0] != "ns":
        return array.astype(f"{array.dtype.kind}8[us]")
    return _as_column(list(array)) if array.dtype.kind in "Oc" else array


def _as_cell(cell: Any) -> Any:
    """What Polars has no type for, such as a UUID or an interval, becomes its text."""
    if isinstance(cell, np.ndarray | np.generic):
        return cell.tolist()
    if isinstance(cell, _PLAIN):
        return cell
    if isinstance(cell, Mapping):
        return {str(name): _as_cell(entry) for name, entry in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_as_cell, cell))
    return np.asarray(cell).tolist() if hasattr(cell, "__array__") else str(cell)


def from_d3rlpy(
    observations: Any,
    actions: ArrayLike | None = None,
    rewards: ArrayLike | None = None,
    terminals: ArrayLike | None = None,
    timeouts: ArrayLike | None = None,
    **options: Any,
) -> Log:
    """A log from d3rlpy's `MDPDataset` or `ReplayBuffer`, or from the arrays that make one.

    A step that times out has no next state to learn from.

    >>> log = from_d3rlpy([0, 1, 2, 3], [0, 0, 0, 0], [0, 0, 0, 1], terminals=[0, 0, 0, 1], timeouts=[0, 1, 0, 0])
    >>> log.state.tolist(), log.summary.unusable_rows
    ([0, 2, 3], 1)
    """
    if hasattr(observations, "episodes"):
        return _of_episodes(map(_d3rlpy_episode, observations.episodes), cast(LogOptions, options))
    if actions is None or rewards is None or terminals is None:
        raise InputError("from_d3rlpy takes an MDPDataset, or the arrays observations, actions, rewards and terminals.")
    arrays = {"observations": observations, "actions": actions, "rewards": rewards, "terminals": terminals}
    if timeouts is not None:
        arrays["timeouts"] = timeouts
    return log_of(sheet_of_arrays("the arrays", arrays), cast(LogOptions, options))


def _d3rlpy_episode(episode: Any) -> dict[str, np.ndarray]:
    seen = episode.observations
    last = np.arange(len(episode)) == len(episode) - 1
    return {
        "observations": _as_records(tuple(seen) if isinstance(seen, list) else seen),
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminals": last & bool(episode.terminated),
        "timeouts": last & (not episode.terminated),
    }


def from_mushroom(dataset: Iterable[Any], **options: Unpack[LogOptions]) -> Log:
    """A log from MushroomRL's tuples (state, action, reward, next state, absorbing, last).

    >>> from_mushroom([([0], [0], 1.0, [0], False, True)]).done.tolist()
    [False]
    """
    names = ("state", "action", "reward", "next_state", "absorbing", "last")
    steps = list(dataset)
    if not steps or any(len(step) != len(names) for step in steps):
        raise InputError(f"The dataset must hold at least one step, and each must be a tuple ({', '.join(names)}).")
    return log_of(sheet_of_arrays("the dataset", dict(zip(names, zip(*steps, strict=True), strict=True))), options)


def from_minari(dataset: Any, **options: Unpack[LogOptions]) -> Log:
    """A log from a `MinariDataset`, or from any iterable of its episodes.

    The entries of a dict observation are features that bear its keys, in their sorted order.
    """
    return _of_episodes(map(_minari_episode, dataset), options)


def _minari_episode(episode: Any) -> dict[str, np.ndarray]:
    observations = _as_records(episode.observations)
    steps = len(episode.rewards)
    if len(observations) != steps + 1:
        raise InputError(f"An episode has {len(observations)} observations; its {steps} steps need {steps + 1}.")
    return {
        "state": observations[:-1],
        "action": _as_records(episode.actions),
        "reward": episode.rewards,
        "next_state": observations[1:],
        "terminated": episode.terminations,
        "truncated": episode.truncations,
    }


def _as_records(space: Any) -> np.ndarray:
    """One row for each step. The entries of a dict or a tuple become the fields of a structured array."""
    if isinstance(space, tuple):
        space = dict(enumerate(space))
    if not isinstance(space, Mapping):
        return np.reshape(space, (len(space), -1))
    fields = {str(key): _as_records(space[key]) for key in sorted(space)}
    types = [(name, field.dtype, field.shape[1:]) for name, field in fields.items()]
    return np.rec.fromarrays(list(fields.values()), dtype=types)


def _of_episodes(given: Iterable[dict[str, np.ndarray]], options: LogOptions) -> Log:
    episodes = list(given)
    if not episodes:
        raise InputError("The dataset has no episodes.")
    try:
        arrays = {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
    except (TypeError, ValueError) as error:
        raise InputError(f"The episodes differ in the names or the shapes of their entries: {error}") from None
    lengths = [len(next(iter(episode.values()))) for episode in episodes]
    arrays["episode"] = np.repeat(np.arange(len(episodes)), lengths)
    return log_of(sheet_of_arrays("the dataset", arrays), options)
