"""CSV and TSV files, as people save them."""

import csv
import gzip
import io
import itertools
from collections import Counter
from pathlib import Path

import numpy as np

from jfqi._base import InputError
from jfqi._io.names import plain
from jfqi._io.table import Table

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 100


def read_utf8(path: Path, encoding: str) -> bytes:
    """A text file in UTF-8, with plain line ends and no byte-order mark."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding=encoding) as file:
            data = io.BytesIO(file.read(1).removeprefix("\ufeff").encode())
            data.seek(0, io.SEEK_END)
            data.writelines(part.encode() for part in iter(lambda: file.read(2**22), ""))
            return data.getvalue()
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding, as in encoding='cp1252' "
            "or encoding='utf-16'."
        ) from None
    except LookupError:
        raise InputError(f"{encoding!r} is not the name of a text encoding.") from None


def read_delimited(source: str, data: bytes, known: set[str]) -> Table:
    """Reads every cell as text. The header is the line with the most `known` names; it shows the separator."""
    import polars as pl

    skipped, separator, names = _header(source, data, known)
    try:
        frame = pl.read_csv(data, separator=separator, skip_lines=skipped, infer_schema=False)
        frame.columns = names
    except (pl.exceptions.ComputeError, pl.exceptions.ShapeError, pl.exceptions.SchemaError):
        raise InputError(f"{source}: {_malformed(data, skipped, separator, len(names))}.") from None
    lines = np.arange(frame.height, dtype=np.int32) + skipped + 2
    if b'"' in data:
        breaks = frame.select(pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True))).to_series()
        lines[1:] += breaks.cum_sum().to_numpy()[:-1].astype(np.int32)
    if f'{separator} "'.encode() in data:
        # After a separator and a space, the parser takes quotes for part of the value.
        frame = frame.select(pl.all().str.replace(r'^ +"(.*)"\s*$', "${1}"))
    empty = np.arange(frame.height)
    for column in frame:
        cells = column if len(empty) == frame.height else column.gather(empty)
        empty = empty[(cells.str.strip_chars().fill_null("") == "").to_numpy()]
    if len(empty):
        kept = np.ones(frame.height, bool)
        kept[empty] = False
        frame, lines = frame.filter(kept), lines[kept]
    return Table(source, frame, lines, separator=separator)


def _header(source: str, data: bytes, known: set[str]) -> tuple[int, str, list[str]]:
    """The number of lines above the header, the separator, and a different name for each column."""
    lines = [line.decode() for line in itertools.islice(io.BytesIO(data), _MOST_TITLE_LINES)]
    candidates = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(lines)
        for separator in _SEPARATORS
        if separator in line
    ]
    if not candidates:
        problem = "has no commas, semicolons, tabs or bars between its columns" if data.strip() else "is empty"
        raise InputError(f"{source} {problem}.")
    scores = [len({plain(cell) for cell in cells} & known) for _, _, cells in candidates]
    skipped, separator, cells = candidates[int(np.argmax(scores))]
    names, seen = [], Counter[str]()
    for number, cell in enumerate(cells):
        name = cell.strip() or f"unnamed {number}"
        names.append(name + " (again)" * seen[name])
        seen[name] += 1
    return skipped, separator, names


def _malformed(data: bytes, skipped: int, separator: str, width: int) -> str:
    """Finds the line at fault, which the fast parser does not tell."""
    rows = csv.reader(
        itertools.islice(map(bytes.decode, io.BytesIO(data)), skipped, None), delimiter=separator, strict=True
    )
    start, stray = skipped + 1, None
    try:
        for row in rows:
            if len(row) > width:
                return (
                    f"line {start} has {len(row)} fields, but the header on line {skipped + 1} has {width}; "
                    f"a value that holds {separator!r}, such as a decimal comma, needs quotes around it"
                )
            stray = stray or (start if any('"' in cell for cell in row) else None)
            start = skipped + rows.line_num + 1
    except csv.Error:
        stray = start
    return f"line {stray or skipped + 1} has a stray quotation mark; put the value in quotes, and double those inside"
