"""Logs from data frames, and from the datasets of other libraries. None of those libraries is imported."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jfqi._base import Array, InputError
from jfqi._io.files import require_usable
from jfqi._io.log import Log, log_of, named_columns
from jfqi._io.table import Table, table_of_arrays


def from_frame(frame: Any, **options: Any) -> Log:
    """A log from a Polars or pandas data frame, an Arrow table, or a mapping from names to columns.

    It takes the options of `read_log`. A pandas index that has names counts among the columns.

    >>> log = from_frame({"s": ["low", "high"], "a": ["wait", "sell"], "r": [0, 5], "sp": ["high", "sold"]})
    >>> log.states, log.actions, log.done.tolist()
    (('high', 'low', 'sold'), ('sell', 'wait'), [False, True])
    """
    import polars as pl

    if hasattr(frame, "reset_index"):
        frame = frame.reset_index(drop=all(name is None or name in frame.columns for name in frame.index.names))
        frame = {str(name): _cells(column) for name, column in frame.items()}
    try:
        if isinstance(frame, Mapping):
            frame = [pl.Series(str(name), _as_column(column), strict=False) for name, column in frame.items()]
        table = Table("the frame", frame.collect() if isinstance(frame, pl.LazyFrame) else pl.DataFrame(frame))
    except (TypeError, pl.exceptions.PolarsError) as error:
        raise InputError(f"The frame is not a table of equally long columns: {error}") from None
    return _log(table, options)


def _cells(column: Any) -> Any:
    """A pandas column, without the Arrow package that Polars' own conversion needs."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return column.to_numpy()
    return column.astype(object).where(column.notna(), None).tolist()


def _as_column(column: Any) -> Any:
    if isinstance(column, list | tuple):
        return [
            np.asarray(cell).tolist() if isinstance(cell, np.ndarray | np.generic | tuple) else cell for cell in column
        ]
    return _as_column(list(array)) if (array := np.asarray(column)).dtype == object else array


def from_d3rlpy(
    observations: Array, actions: Array, rewards: Array, terminals: Array, timeouts: Array = None, **options: Any
) -> Log:
    """A log from the arrays that d3rlpy's `MDPDataset` takes. A step that times out has no next state to learn from.

    >>> log = from_d3rlpy([0, 1, 2, 3], [0, 0, 0, 0], [0, 0, 0, 1], terminals=[0, 0, 0, 1], timeouts=[0, 1, 0, 0])
    >>> log.state.tolist(), log.summary.unusable_rows
    ([0, 2, 3], 1)
    """
    arrays = {"observations": observations, "actions": actions, "rewards": rewards, "terminals": terminals}
    return _log(table_of_arrays("the arrays", arrays | ({} if timeouts is None else {"timeouts": timeouts})), options)


def from_mushroom(dataset: Iterable[Any], **options: Any) -> Log:
    """A log from MushroomRL's tuples (state, action, reward, next state, absorbing, last).

    >>> from_mushroom([([0], [0], 1.0, [0], False, True)]).done.tolist()
    [False]
    """
    names, steps = ("state", "action", "reward", "next_state", "absorbing", "last"), list(dataset)
    if not steps or any(len(step) != len(names) for step in steps):
        raise InputError(f"The dataset must hold at least one step, and each must be a tuple ({', '.join(names)}).")
    return _log(table_of_arrays("the dataset", dict(zip(names, zip(*steps, strict=True), strict=True))), options)


def from_minari(dataset: Any, **options: Any) -> Log:
    """A log from a `MinariDataset`, or from any iterable of its episodes.

    The entries of a dict or tuple observation are laid side by side.
    """
    episodes = []
    for number, episode in enumerate(getattr(dataset, "iterate_episodes", lambda: dataset)()):
        observations, steps = _side_by_side(episode.observations), len(episode.rewards)
        if len(observations) != steps + 1:
            raise InputError(f"Episode {number} has {len(observations)} observations; {steps} steps need {steps + 1}.")
        episodes.append(
            {
                "state": observations[:-1],
                "action": _side_by_side(episode.actions),
                "reward": episode.rewards,
                "next_state": observations[1:],
                "terminated": episode.terminations,
                "truncated": episode.truncations,
                "episode": np.full(steps, number),
            }
        )
    if not episodes:
        raise InputError("The dataset has no episodes.")
    arrays = {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
    return _log(table_of_arrays("the dataset", arrays), options)


def _side_by_side(space: Any) -> Array:
    if isinstance(space, Mapping):
        space = tuple(space[key] for key in sorted(space))
    if isinstance(space, tuple):
        return np.concatenate([_side_by_side(part) for part in space], axis=1)
    return np.reshape(space, (len(space), -1))


def _log(table: Table, options: dict[str, Any]) -> Log:
    require_usable(table, named_columns(options))
    return log_of(table, **options)
