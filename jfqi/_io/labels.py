"""The states and actions of a sheet: labels with the ids that stand for them, or vectors of numbers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jfqi._base import InputError
from jfqi._base.errors import option, quoted
from jfqi._io.lazy import pl
from jfqi._io.names import Parts
from jfqi._io.sheet import RowIds, RowMask, Sheet, distinct_cells
from jfqi._model.labels import Names
from jfqi._model.spelling import MISSING, PRINTED_ENTRY, label_key

SAMPLE = 10_000
# A word in brackets, such as "(none)", is a category and no vector.
_PRINTED = r"(?is)^\s*[\[(](.*(\d|\bnan\b|\binf\b|,).*|\W*)[\])]\s*$"


class Coded(NamedTuple):
    """The labels in the order of their ids, and the ids of each column, with -1 where it is blank."""

    names: Names
    ids: list[RowIds]


def encode(sheet: Sheet, columns: list[list[str]], exact: bool, given: Iterable[Any] | None = None) -> Coded:
    """Numbers the labels that some columns share: by value if all are numbers, else by their text.

    Args:
        columns: For each sharer, such as the state and the next state, its one or more columns. The cells of
            several make one label, "x|y".
        exact: Whether labels stand as typed: ones that look alike are different, and NA is not a blank.
        given: All the labels, in the order to number them.
    """
    wanted = Names(() if given is None else tuple(given), given=True)
    blanks = [""] if exact else list(set(MISSING) - {str(label).lower() for label in wanted.labels})
    entries = [_encode(sheet, names, exact, blanks) for names in zip(*columns, strict=True)]
    coded = entries[0] if len(entries) == 1 else _join(entries)
    if given is None:
        return coded
    if (wanted.find(wanted.labels) != np.arange(len(wanted))).any() or not wanted:
        raise InputError(f"The list of labels [{quoted(wanted.labels)}] is empty, or names one of them twice.")
    place = np.append(wanted.find(coded.names.labels), np.int32(-1))
    for names, ids in zip(columns, coded.ids, strict=True):
        sheet.require((place[ids] >= 0) | (ids < 0), names[0], "it is not among the labels that were given")
    return Coded(wanted, [place[ids] for ids in coded.ids])


def require_label(sheet: Sheet, holds: RowMask, column: str, mend: str) -> None:
    """Like `Sheet.require`, for a label that may have been taken for a blank."""
    cell = sheet.frame[column][int(np.argmin(holds))]
    if isinstance(cell, str) and cell.strip():
        mend += f". If this is a label and not a blank, say {option('exact_labels', True)}"
    sheet.require(holds, column, mend)


def _encode(sheet: Sheet, names: tuple[str, ...], exact: bool, blanks: list[str]) -> Coded:
    cells, indices = zip(*(distinct_cells(sheet.scalars(name)) for name in names), strict=True)
    cells = tuple(part.fill_nan(None) if part.dtype.is_float() else part for part in cells)
    text = pl.concat([part.cast(pl.String).str.strip_chars().alias("text") for part in cells])
    spellings = pl.DataFrame({"key": _keys(text, blanks), "text": text})
    kept = spellings.drop_nulls("key").unique("key", keep="first", maintain_order=True)
    kept = kept.with_columns(value=pl.col("key").cast(pl.Float64, strict=False))
    kept = kept.sort("value", "key", nulls_last=True).with_row_index("id")
    cell_ids = spellings.join(kept, on="key", how="left", maintain_order="left")["id"].cast(pl.Int32).fill_null(-1)
    shares = np.split(cell_ids.to_numpy(), np.cumsum([len(part) for part in cells[:-1]], dtype=int))
    ids = [share[index] for share, index in zip(shares, indices, strict=True)]
    if not exact:
        _refuse_look_alikes(sheet, names, kept, ids)
    labels = kept["text"]
    if all(part.dtype.is_numeric() or part.dtype == pl.Null for part in cells):
        whole = kept["key"].cast(pl.Int128, strict=False)
        labels = whole if cells[0].dtype.is_integer() and not whole.null_count() else kept["value"]
    elif all(part.dtype in (pl.Boolean, pl.Null) for part in cells):
        labels = labels == "true"
    return Coded(Names(tuple(labels.to_list())), ids)


def _keys(text: pl.Series, blanks: list[str]) -> pl.Series:
    """The `label_key` of each cell; null for a blank."""
    # Plain text with no point is its own key, and Python is slow.
    odd = text.str.contains(r"[^ -~]|\.0|^-0").arg_true()
    keys = text.clone().scatter(odd, pl.Series(map(label_key, text.gather(odd)), dtype=pl.String))
    missing = keys.str.to_lowercase().is_in(blanks).fill_null(True)
    # Among words, "NA" and "None" are words too.
    among_numbers = (keys.cast(pl.Float64, strict=False).is_not_null() | missing).all() and not missing.all()
    return keys.set(missing if among_numbers else keys.fill_null("") == "", None)


def _refuse_look_alikes(sheet: Sheet, names: tuple[str, ...], kept: pl.DataFrame, ids: list[RowIds]) -> None:
    """`Left` and `left`, or `07` and `7`, may be one label typed twice or two labels; a guess could be wrong."""
    folded = pl.col("key").str.normalize("NFKC").str.to_lowercase().str.replace_all(r"\s+", " ")
    folded = folded.str.replace_all(r"[\p{Cf}\x00]", "").str.replace(r"^(\w[\w ]*)\.$|^(\d+),0$", "${1}${2}")
    value = folded.cast(pl.Float64, strict=False)
    looks = kept.select(pl.when(value.abs() < 2**53).then(value.cast(pl.String)).otherwise(folded)).to_series()
    if looks.n_unique() == len(looks):
        return

    def first_use(label: int) -> str:
        row, name = min((int(np.argmax(at == label)), name) for name, at in zip(names, ids, strict=True) if label in at)
        return f"{kept['text'][label]!r} ({sheet.place(row)}, column {name!r})"

    one, other = (looks == looks.filter(looks.is_duplicated())[0]).arg_true()[:2]
    raise InputError(
        f"{sheet.source}: the labels {first_use(one)} and {first_use(other)} differ only in letter case or in how they "
        f"are written. If they are the same, spell them alike; if not, say {option('exact_labels', True)}."
    )


def _join(entries: list[Coded]) -> Coded:
    parts = np.stack([np.concatenate(entry.ids) for entry in entries])
    whole = np.all(parts >= 0, axis=0)
    parts = parts[:, whole]
    joint = np.zeros(parts.shape[1], np.int64)
    for entry, part in zip(entries, parts, strict=True):
        _, first, joint = np.unique(joint * len(entry.names) + part, return_index=True, return_inverse=True)
    ids = np.full(len(whole), -1, np.int32)
    ids[whole] = joint
    labels = ("|".join(str(entry.names[k]) for entry, k in zip(entries, row, strict=True)) for row in parts.T[first])
    return Coded(Names(tuple(labels)), np.split(ids, len(entries[0].ids)))


def label_columns(parts: Parts) -> list[str]:
    """The columns that make a state's label: by name unless the user chose their order, so as to suit every file."""
    return parts["state"] if "state" in parts.named else sorted(parts["state"])


def state_columns(sheet: Sheet, parts: Parts, as_labels: bool) -> tuple[Sheet, list[list[str]]]:
    """A column for each entry of the state, and in the same order of the next state, if there is one."""
    pairs = list(zip(*filter(None, (parts["state"], parts["next_state"])), strict=True))
    if as_labels:
        order = label_columns(parts)
        pairs.sort(key=lambda pair: order.index(pair[0]))
    entries: list[tuple[str, ...]] = []
    for pair in pairs:
        sides = []
        for name in pair:
            sheet, inner = sheet.spread([name], by_name=True) if as_labels else spread_vectors(sheet, [name])
            sides.append([entry.removeprefix(name) for entry in inner])
        state = sides[0]
        following = sides[-1]
        if {state[0], following[0]} == {"", "[0]"} and len(state) == len(following):
            entries.append((pair[0] + state[0], pair[1] + following[0]))
        elif set(state) != set(following):
            shown = [quoted(name + entry for entry in side) for name, side in zip(pair, sides, strict=True)]
            raise InputError(f"{sheet.source}: a state has the entries {shown[0]}, but a next state has {shown[1]}.")
        else:
            entries += [tuple(name + entry for name in pair) for entry in state]
    return sheet, [list(side) for side in zip(*entries, strict=True)]


def is_continuous(sheet: Sheet, name: str) -> bool:
    """Whether a column holds fractions that seldom repeat, and so measures rather than names."""
    cells = sheet.scalars(name).drop_nulls()
    cells = cells.gather_every(len(cells) // SAMPLE + 1).cast(pl.String).str.strip_chars()
    if sheet.frame[name].dtype == pl.Enum or cells.str.contains(r"^\(.*\]$|^\[.*\)$").any():
        # Ordered categories and half-open intervals are bins.
        return False
    numeric = cells.str.contains(r"^[\[(]?[-+\d\s.,eE]*[\])]?$|^(NaN|NA|nan)$").all()
    if not numeric or 2 * cells.n_unique() <= len(cells):
        return False
    numbers = cells.replace("NA", "NaN").cast(pl.Float64, strict=False)
    if numbers.null_count() == 0:
        return bool((numbers.fill_nan(0) % 1 != 0).any())
    if cells.str.contains(r"^-?\d+,\d{3}").any():
        raise InputError(
            f"{sheet.source}: column {name!r} may hold labels, or numbers with decimal commas. "
            f"Say {option('states_are', 'labels')} or {option('states_are', 'features')}."
        )
    return bool(cells.str.contains(r"^[\[(]").all() and cells.str.contains(r"\.\d*[1-9]|\de-\d").any())


def spread_vectors(sheet: Sheet, names: list[str]) -> tuple[Sheet, list[str]]:
    """Like `Sheet.spread`, and also for vectors that were printed as text: "[0.1, 0.2]" or "[0.1 0.2]"."""
    printed = [
        column.str.extract_all(PRINTED_ENTRY)
        for column in map(sheet.frame.get_column, names)
        if column.dtype == pl.String and column.drop_nulls().head(1).str.contains(_PRINTED).any()
    ]
    return sheet.with_columns(printed).spread(names)
