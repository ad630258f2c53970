"""Opens a local file in the format that its suffix names."""

import csv
import dataclasses
import json
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jfqi._base import InputError
from jfqi._base.checks import optional_import
from jfqi._io import names
from jfqi._io.delimited import read_delimited, read_utf8
from jfqi._io.table import Table, table_of_arrays

FilePath = str | os.PathLike[str]

FORMATS = {
    suffix: kind
    for kind, suffixes in {
        "CSV": ".csv .tsv .tab .txt",
        "JSON Lines": ".jsonl .ndjson",
        "Parquet": ".parquet .pq",
        "Arrow": ".arrow .feather .ipc .arrows",
        "npz": ".npz",
        "HDF5": ".h5 .hdf5 .hdf",
    }.items()
    for suffix in suffixes.split()
}

# What NumPy raises on a damaged array header, besides a ValueError.
DAMAGED_HEADER = (tokenize.TokenError, SyntaxError, TypeError, OverflowError)


def format_of(path: Path) -> str:
    if not path.is_file():
        if path.exists():
            raise InputError(f"{path} is not a regular file; give the name of one file.")
        raise FileNotFoundError(f"{path}: no such file. Only local files are read, and patterns are not expanded.")
    packed = path.suffix.lower() == ".gz"
    kind = FORMATS.get((path.with_suffix("") if packed else path).suffix.lower())
    if kind is None or (packed and kind not in ("CSV", "JSON Lines")):
        raise InputError(f"{path}: the suffix does not name a format that can be read: {', '.join(FORMATS)}.")
    return kind


def read_table(path: FilePath, named: Mapping[str, names.Names], encoding: str, decimal: str | None) -> Table:
    """The rows of a file, of which there is at least one. `named` holds the column names that the user gave."""
    import polars as pl

    if decimal not in (None, ".", ","):
        raise InputError(f"decimal is {decimal!r}; it must be '.' or ','.")
    path = Path(path)
    source, kind = str(path), format_of(path)
    with _reading(path, kind):
        if kind in ("npz", "HDF5"):
            table = table_of_arrays(source, *read_arrays(path))
        elif kind == "CSV":
            table = read_delimited(source, read_utf8(path, encoding), names.known(named))
        elif kind == "JSON Lines":
            table = _read_json_lines(source, read_utf8(path, encoding))
        else:
            # Given an open file, Polars expands no pattern and fetches nothing.
            with path.open("rb") as file:
                read: Any = pl.read_ipc_stream if path.suffix.lower() == ".arrows" else pl.read_ipc
                table = Table(source, (pl.read_parquet if kind == "Parquet" else read)(file))
    require_usable(table, named)
    return dataclasses.replace(table, decimal=decimal)


def require_usable(table: Table, named: Mapping[str, names.Names]) -> None:
    """Refuses a table with no rows, or one that lost an array which would have changed its meaning."""
    wanted = names.known({part: given for part, given in named.items() if part != "ignore"})
    wanted -= {names.plain(name) for name in names.listed(named.get("ignore"))}
    for name, reason in table.unread.items():
        if names.plain(name) in wanted:
            raise InputError(f"{table.source}: {name!r} {reason}. Mend it, or set it aside with ignore={name!r}.")
    if not len(table):
        raise InputError(f"{table.source} has no rows.")


def read_arrays(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The arrays at the top of an npz or HDF5 file, and why any others were left."""
    arrays, unread = {}, {}
    kind = format_of(path)
    with _reading(path, kind):
        if kind == "npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                for name in archive.files:
                    try:
                        arrays[name] = archive[name]
                    except (ValueError, *DAMAGED_HEADER):
                        unread[name] = "is damaged, or is pickled and so never loaded"
            return arrays, unread
        h5py = optional_import("h5py", "files")
        with h5py.File(path, "r") as file:
            for name in file:
                # Links and external storage would read files that the user did not name.
                item = file[name] if isinstance(file.get(name, getlink=True), h5py.HardLink) else None
                if not isinstance(item, h5py.Dataset) or item.external or item.is_virtual:
                    unread[name] = "is not an array that is stored in this file"
                else:
                    arrays[name] = np.asarray(item[()], "S" if h5py.check_string_dtype(item.dtype) else None)
    return arrays, unread


def _read_json_lines(source: str, data: bytes) -> Table:
    import polars as pl

    lines = np.array([number for number, line in enumerate(data.split(b"\n"), 1) if line.strip()])
    try:
        frame = pl.read_ndjson(data, infer_schema_length=None) if len(lines) else pl.DataFrame()
    except pl.exceptions.ComputeError:
        for number, line in enumerate(data.split(b"\n"), 1):
            if line.strip() and not _is_json_object(line):
                shown = repr(line.decode()[:100])
                mend = "each line must be one JSON object, with no NaN or Infinity"
                raise InputError(f"{source}: line {number}: found {shown}; {mend}.") from None
        raise
    return Table(source, frame, lines if len(lines) == frame.height else None)


def _is_json_object(line: bytes) -> bool:
    try:
        # Python would accept NaN and Infinity; as integers they fail.
        return isinstance(json.loads(line, parse_constant=int), dict)
    except ValueError:
        return False


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    import polars as pl

    damage: tuple[type[BaseException], ...] = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
    damage += (zipfile.BadZipFile, zlib.error, EOFError, csv.Error, OSError)
    if kind in ("npz", "HDF5"):
        # zipfile and h5py report damage with built-in exceptions.
        damage += (RuntimeError, KeyError, TypeError, ValueError)
    try:
        yield
    except damage as error:
        reason = str(error).partition("\n")[0][:200]
        raise InputError(f"{path} cannot be read as {kind}: {reason}") from None
