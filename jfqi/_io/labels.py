"""The user's names for states and actions, and the ids that stand for them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jfqi._base import Array, InputError
from jfqi._io.table import MISSING, Table, distinct

if TYPE_CHECKING:
    import polars as pl


class Coded(NamedTuple):
    """The labels in the order of their ids, and the ids of each column, with -1 where it is blank."""

    labels: tuple[Any, ...]
    ids: list[Array]


def encode(table: Table, columns: list[list[str]], exact: bool, given: Iterable[Any] | None = None) -> Coded:
    """Numbers the labels that some columns share: by value if all are numbers, else by their text.

    Args:
        table: The rows.
        columns: For each sharer, such as the state and the next state, its one or more columns. The cells of
            several make one label, "x|y".
        exact: Whether labels that look alike may stand as different ones.
        given: All the labels, in the order to number them.
    """
    entries = [_encode(table, list(names), exact) for names in zip(*columns, strict=True)]
    coded = entries[0] if len(entries) == 1 else _join(entries)
    return coded if given is None else _renumber(table, [names[0] for names in columns], coded, tuple(given))


def groups(table: Table, names: list[str]) -> Array:
    """An id for each row, shared by rows with equal cells, and rising in the order of first appearance."""
    import polars as pl

    ids = None
    for name in names:
        cells, index = distinct(table.scalars(name))
        keys = _keys(cells)
        table.require(keys.is_not_null().to_numpy()[index], name, "every row needs its episode")
        entry = distinct(keys)[1][index]
        ids = entry if ids is None else distinct(pl.Series(ids.astype(np.int64) * len(keys) + entry))[1]
    return ids


def _tidy(cells: pl.Series) -> pl.Series:
    import polars as pl

    return cells.cast(pl.String).str.strip_chars()


def _keys(cells: pl.Series) -> pl.Series:
    """What makes labels the same: their text, with accents composed and 1.0 as 1. Null for a blank."""
    import polars as pl

    keys = _tidy(cells).str.normalize("NFC").str.replace(r"^(-?\d+)\.0+$", "${1}").replace("-0", "0")
    missing = keys.str.to_lowercase().is_in(MISSING).fill_null(True)
    # Among words, "NA" and "None" are words too.
    among_numbers = (keys.cast(pl.Float64, strict=False).is_not_null() | missing).all() and not missing.all()
    return keys.set(missing if among_numbers or cells.dtype.is_float() else keys.fill_null("") == "", None)


def _encode(table: Table, names: list[str], exact: bool) -> Coded:
    import polars as pl

    cells, indices = zip(*(distinct(table.scalars(name)) for name in names), strict=True)
    text = pl.concat([_tidy(part).alias("text") for part in cells])
    keys = _keys(text if not all(part.dtype.is_float() for part in cells) else text.replace("NaN", None))
    spellings = pl.DataFrame({"key": keys, "text": text}).with_row_index("cell")
    kept = spellings.drop_nulls("key").unique("key", keep="first", maintain_order=True)
    kept = kept.with_columns(value=pl.col("key").cast(pl.Float64, strict=False))
    kept = kept.sort("value", "key", nulls_last=True).with_row_index("id")
    cell_ids = spellings.join(kept, on="key", how="left", maintain_order="left")["id"].cast(pl.Int32).fill_null(-1)
    shares = np.split(cell_ids.to_numpy(), np.cumsum([len(part) for part in cells[:-1]], dtype=int))
    ids = [share[index] for share, index in zip(shares, indices, strict=True)]
    if not exact:
        _refuse_look_alikes(table, names, kept, ids)
    labels = kept["text"]
    if all(part.dtype.is_numeric() or part.dtype == pl.Null for part in cells):
        labels = kept["key"].cast(pl.Int128, strict=False) if cells[0].dtype.is_integer() else kept["value"]
        labels = kept["value"] if labels.null_count() else labels
    return Coded(tuple(labels.to_list()), ids)


def _refuse_look_alikes(table: Table, names: list[str], kept: pl.DataFrame, ids: list[Array]) -> None:
    """`Left` and `left`, or `07` and `7`, may be one label typed twice or two labels; a guess could be wrong."""
    import polars as pl

    folded = pl.col("key").str.normalize("NFKC").str.to_lowercase().str.replace_all(r"\s+", " ")
    folded = folded.str.replace_all(r"[\p{Cf}\x00]", "").str.replace(r"^(\w[\w ]*)\.$|^(\d+),0$", "${1}${2}")
    value = folded.cast(pl.Float64, strict=False)
    looks = kept.select(pl.when(value.abs() < 2**53).then(value.cast(pl.String)).otherwise(folded)).to_series()
    if looks.n_unique() == len(looks):
        return

    def first_use(label: int) -> str:
        row, name = min((int(np.argmax(at == label)), name) for name, at in zip(names, ids, strict=True) if label in at)
        return f"{kept['text'][label]!r} ({table.place(row)}, column {name!r})"

    one, other = (looks == looks.filter(looks.is_duplicated())[0]).arg_true()[:2]
    raise InputError(
        f"{table.source}: the labels {first_use(one)} and {first_use(other)} differ only in letter case or in "
        "how they are written. Spell them alike, or keep them apart with exact_labels=True."
    )


def _join(entries: list[Coded]) -> Coded:
    parts = np.stack([np.concatenate(entry.ids) for entry in entries])
    whole: Array = (parts >= 0).all(0)
    parts, ids = parts[:, whole], np.full(len(whole), -1, np.int32)
    first, joint = np.zeros(0, int), np.zeros(parts.shape[1], np.int64)
    for entry, part in zip(entries, parts, strict=True):
        _, first, joint = np.unique(joint * len(entry.labels) + part, return_index=True, return_inverse=True)
    ids[whole] = joint
    labels = ("|".join(str(entry.labels[k]) for entry, k in zip(entries, row, strict=True)) for row in parts.T[first])
    return Coded(tuple(labels), np.split(ids, len(entries[0].ids)))


def positions(labels: Iterable[Any], among: Iterable[Any]) -> Array:
    """The place of each label among others, however either is typed; -1 if it is not there."""
    import polars as pl

    keys, others = (_keys(pl.Series([str(label) for label in side], dtype=pl.String)) for side in (labels, among))
    place = {key: index for index, key in enumerate(others)}
    if len(place) < len(others):
        raise InputError("A list of labels names one of them twice.")
    return np.array([place.get(key, -1) for key in keys], np.int32)


def _renumber(table: Table, names: list[str], coded: Coded, given: tuple[Any, ...]) -> Coded:
    place = np.append(positions(coded.labels, given), np.int32(-1))
    for name, ids in zip(names, coded.ids, strict=True):
        table.require((place[ids] >= 0) | (ids < 0), name, "it is not among the labels that were given")
    return Coded(given, [place[ids] for ids in coded.ids])
