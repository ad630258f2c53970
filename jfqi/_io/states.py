"""The states of a log: labels, or vectors of numbers."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jfqi._base import Array, InputError
from jfqi._io.episodes import Moves
from jfqi._io.files import FilePath, read_table
from jfqi._io.labels import encode
from jfqi._io.names import Parts, plain
from jfqi._io.table import Table

_SAMPLE = 10_000


class Visited(NamedTuple):
    """The states on both sides of each move.

    Attributes:
        state: Ids `[n]`, or features `[n, d]`.
        next_state: Likewise. An id is -1 where the table gives none.
        has_next: Whether the table gives one.
        labels: Of the ids; empty for features.
        features: Their names; empty for labels.
    """

    state: Array
    next_state: Array
    has_next: Array
    labels: tuple[Any, ...] = ()
    features: tuple[str, ...] = ()


def read_visited(
    table: Table, parts: Parts, moves: Moves, states_are: str | None, given: Iterable[Any] | None, exact: bool
) -> Visited:
    sides = [table.spread(names) for names in parts.states() if names]
    spread, names = sides[0]
    if states_are is None and given is None and (len(names) > 1 or is_continuous(spread, names[0])):
        _require_no_words(spread, names)
        states_are = "features"
    if states_are == "features":
        sides = [spread_vectors(*side) for side in sides]
    columns = [names for _, names in sides]
    if len(columns[0]) != len(columns[-1]):
        widths = f"a state has {len(columns[0])} entries, but a next state has {len(columns[-1])}"
        raise InputError(f"{table.source}: {widths}.")
    table = table.with_columns([side.frame[name] for side, names in sides for name in names])

    if states_are == "features":
        goes_on = table.mask(moves.next_state[~moves.done])
        state = read_features(table, columns[0], table.mask(moves.state) | (goes_on & (len(columns) == 1)))
        following = state if len(columns) == 1 else read_features(table, columns[1], goes_on)
        state, following = state[moves.state], following[moves.next_state]
        following[moves.done] = state[moves.done]
        return Visited(state, following, moves.next_state >= 0, (), tuple(columns[0]))
    labels, ids = encode(table, columns, exact, given)
    table.require((ids[0] >= 0) | ~table.mask(moves.state), columns[0][0], "each step needs a state")
    following = np.where(moves.next_state >= 0, ids[-1][moves.next_state], -1)
    return Visited(ids[0][moves.state], following, following >= 0, labels)


def _require_no_words(table: Table, names: list[str]) -> None:
    import polars as pl

    for name in names:
        cells = table.scalars(name).head(_SAMPLE).drop_nulls()
        if len(cells) and cells.dtype in (pl.String, pl.Categorical) and all(cell[:1].isalpha() for cell in cells):
            mend = "features must be numbers. To join the state's columns into one label, say states_are='labels'"
            table.require(table.frame[name].is_null().to_numpy(), name, mend)


def is_continuous(table: Table, name: str) -> bool:
    """Whether a column holds fractions that seldom repeat, and so measures rather than names."""
    import polars as pl

    cells = table.scalars(name).drop_nulls()
    cells = cells.gather_every(len(cells) // _SAMPLE + 1).cast(pl.String).str.strip_chars()
    fraction = r"\.\d*[1-9]|\de-\d"
    numeric = cells.str.contains(r"^[\[(]?[-+\d\s.,eE]*[\])]?$|^NaN$").all()
    if not numeric or 2 * cells.n_unique() <= len(cells):
        return False
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.null_count() == 0:
        return bool((numbers.fill_nan(0) % 1 != 0).any())
    if cells.str.contains(r"^-?\d+,\d{3}").any():
        raise InputError(
            f"{table.source}: column {name!r} may hold labels, or numbers with decimal commas. "
            "Say states_are='labels' or states_are='features'."
        )
    return bool(cells.str.contains(r"^[\[(]").all() and cells.str.contains(fraction).any())


def spread_vectors(table: Table, names: list[str]) -> tuple[Table, list[str]]:
    """Like `Table.spread`, and also for vectors that were printed as text: "[0.1, 0.2]" or "[0.1 0.2]"."""
    import polars as pl

    printed = [
        column.str.extract_all(r"[^\s,\[\]()]+")
        for column in table.frame.select(pl.nth([table.frame.get_column_index(name) for name in names]))
        if column.dtype == pl.String and column.drop_nulls().head(1).str.contains(r"^\s*[\[(]").any()
    ]
    return table.with_columns(printed).spread(names)


def read_features(table: Table, names: list[str], needed: Array = True) -> Array:
    """`[n, d]`, finite on the `needed` rows and 0 on the others. Float32 stays float32."""
    import polars as pl

    narrow = all(table.frame[name].dtype == pl.Float32 for name in names)
    features = np.empty((len(table), len(names)), np.float32 if narrow else np.float64)
    for index, name in enumerate(names):
        features[:, index] = np.where(needed, table.finite(name, needed), 0)
    return features


def read_states(path: FilePath, features: Sequence[str], encoding: str, decimal: str | None) -> Array:
    """The states `[m, d]` of a file that has a log's `features` among its columns, in any order."""
    table = read_table(path, {"state": features}, encoding, decimal)
    stems = {plain(name.partition("[")[0]) for name in features} | {plain(name.partition(".")[0]) for name in features}
    table, _ = spread_vectors(table, [name for name in table.frame.columns if plain(name) in stems])
    return read_features(table, Parts(table.source, table.frame.columns, {"state": features}).need("state"))
