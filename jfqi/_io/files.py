"""Opens a local file in the format that its suffix names."""

import codecs
import csv
import dataclasses
import gzip
import io
import itertools
import json
import os
import re
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jfqi._base import InputError
from jfqi._base.checks import optional_import
from jfqi._base.errors import option
from jfqi._io.lazy import pl
from jfqi._io.names import ColumnNames, given_names, known_names, plain
from jfqi._io.sheet import Sheet, sheet_of_arrays

type FilePath = str | os.PathLike[str]

_SUFFIXES = {
    "CSV": ".csv .tsv .tab .txt .dat",
    "JSON Lines": ".jsonl .ndjson .json",
    "Parquet": ".parquet .pq",
    "Arrow": ".arrow .feather .ipc .arrows",
    "Excel": ".xlsx",
    "npz": ".npz",
    "HDF5": ".h5 .hdf5 .hdf",
    "MATLAB": ".mat",
}
FORMATS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
ARCHIVES = ("npz", "HDF5", "MATLAB")
# What NumPy raises on a damaged array header, besides a ValueError.
DAMAGED_HEADER = (tokenize.TokenError, SyntaxError, TypeError, OverflowError)
_MOST_TITLE_LINES = 100
# In a file of one column, commas and spaces are part of the cells.
_NO_SEPARATOR = "\x1f"


def format_of(path: Path) -> str:
    if path.is_dir() and _parquet_parts(path):
        return "Parquet"
    if not path.is_file():
        if path.exists():
            raise InputError(f"{path} is not a regular file; give the name of one file, or a folder of Parquet parts.")
        raise FileNotFoundError(f"{path}: no such file. Only local files are read, and patterns are not expanded.")
    packed = path.suffix.lower() == ".gz"
    kind = FORMATS.get((path.with_suffix("") if packed else path).suffix.lower())
    if kind is None or (packed and kind not in ("CSV", "JSON Lines")):
        raise InputError(f"{path}: the suffix does not name a format that can be read: {', '.join(FORMATS)}.")
    return kind


def names_a_table(path: Path) -> bool:
    return path.suffix.lower() in (".gz", *FORMATS)


def read_sheet(
    path: FilePath, named: Mapping[str, ColumnNames], encoding: str, decimal: str | None, only_named: bool = False
) -> Sheet:
    """The rows of a file.

    Args:
        named: The column names that the user gave, which help to find its header.
        only_named: Whether the usual names are no sign of a header, and one of `named` may be the only column.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal is {decimal!r}; it must be '.' or ','.")
    path = Path(path)
    kind = format_of(path)
    with _reading(path, kind):
        if kind in ARCHIVES:
            sheet = sheet_of_arrays(str(path), *read_arrays(path))
        elif kind == "CSV":
            known = given_names(named) if only_named else known_names(named)
            sheet = _read_delimited(str(path), _text(path, encoding), known, only_named)
        elif kind == "JSON Lines":
            sheet = _read_json_lines(str(path), _text(path, encoding))
        else:
            sheet = Sheet(str(path), _read_frame(path, kind))
    return dataclasses.replace(sheet, decimal=decimal)


def _read_frame(path: Path, kind: str) -> pl.DataFrame:
    if path.is_dir():
        return pl.read_parquet(_parquet_parts(path), glob=False, hive_partitioning=True)
    # Given an open file, Polars expands no pattern and fetches nothing.
    with path.open("rb") as file:
        if kind == "Parquet":
            return pl.read_parquet(file)
        if kind == "Arrow":
            return pl.read_ipc_stream(file) if path.suffix.lower() == ".arrows" else pl.read_ipc(file)
    errors = optional_import("fastexcel", "files").FastExcelError
    with _reading(path, kind, errors):
        return pl.read_excel(path.read_bytes(), infer_schema_length=None)


def _parquet_parts(folder: Path) -> list[Path]:
    """In the order of their numbers, so that part 2 comes before part 10."""
    parts = [path.relative_to(folder) for path in folder.rglob("*") if FORMATS.get(path.suffix) == "Parquet"]
    parts.sort(key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))
    return [folder.absolute() / path for path in parts if not any(name[0] in "._" for name in path.parts)]


def read_arrays(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The arrays at the top of an archive, and why any others were left."""
    arrays = {}
    unread = {}
    kind = format_of(path)
    with _reading(path, kind):
        if kind == "MATLAB":
            from scipy.io import loadmat, matlab

            with _reading(path, kind, matlab.MatReadError), path.open("rb") as file:
                variables = loadmat(file, squeeze_me=True)
            arrays = {name: value for name, value in variables.items() if not name.startswith("__")}
            arrays = _without_struct(arrays)
        elif kind == "npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                for name in archive.files:
                    try:
                        arrays[name] = archive[name]
                    except (ValueError, *DAMAGED_HEADER):
                        unread[name] = "is damaged, or is pickled and so never loaded"
        else:
            h5py = optional_import("h5py", "files")
            with h5py.File(path, "r") as file:
                _refuse_episode_archives(path, set(file))
                for name in file:
                    # Links and external storage would read files that the user did not name.
                    item = file[name] if isinstance(file.get(name, getlink=True), h5py.HardLink) else None
                    if not isinstance(item, h5py.Dataset) or item.external or item.is_virtual:
                        unread[name] = "is not an array that is stored in this file"
                    else:
                        arrays[name] = np.asarray(item[()], "S" if h5py.check_string_dtype(item.dtype) else None)
    return arrays, unread


def _without_struct(variables: dict[str, Any]) -> dict[str, Any]:
    """The fields of a MATLAB file's one struct, or array of structs, count as its variables."""
    structs = [name for name, value in variables.items() if np.asarray(value).dtype.names]
    if len(structs) != 1 or not variables.keys().isdisjoint(variables[structs[0]].dtype.names):
        return variables
    struct = variables.pop(structs[0])
    fields = {name: struct[name].tolist() for name in struct.dtype.names}
    return variables | fields


def _refuse_episode_archives(path: Path, names: set[str]) -> None:
    if {"columns", "num_episodes"} <= names:
        load = f"d3rlpy.dataset.ReplayBuffer.load({str(path)!r}, d3rlpy.dataset.InfiniteBuffer())"
        raise InputError(f"{path} is d3rlpy's dump of a dataset. Read it in Python with jfqi.from_d3rlpy({load}).")
    if "episode_0" in names:
        load = f"minari.MinariDataset({str(path.parent)!r})"
        raise InputError(f"{path} is part of a Minari dataset. Read it in Python with jfqi.from_minari({load}).")


def _text(path: Path, encoding: str) -> bytes:
    """A text file in UTF-8. Polars finds no rows where a bare CR ends lines, or in a gzip file of another encoding."""
    data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    try:
        if not (data.isascii() and codecs.lookup(encoding).name == "utf-8"):
            data = data.decode(encoding).removeprefix("\ufeff").encode()
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding, as in "
            f"{option('encoding', 'cp1252')} or {option('encoding', 'utf-16')}."
        ) from None
    except LookupError:
        raise InputError(f"{encoding!r} is not the name of a text encoding.") from None
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def _read_delimited(source: str, data: bytes, known: frozenset[str], may_be_single: bool) -> Sheet:
    """Reads every cell as text."""
    skipped, separator, names = _header(source, data, known, may_be_single)
    if separator == " ":
        data = re.sub(rb'(?m)("[^"\n]*")|^#? +| +$| (?= )', rb"\1", data)
    try:
        frame = pl.read_csv(data, separator=separator, skip_lines=skipped, infer_schema=False)
        frame.columns = names
    except pl.exceptions.ComputeError, pl.exceptions.ShapeError, pl.exceptions.SchemaError:
        raise InputError(f"{source}: {_malformed(data, skipped, separator, len(names))}.") from None
    lines = np.arange(frame.height, dtype=np.int32) + skipped + 2
    if b'"' in data:
        breaks = frame.select(pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True))).to_series()
        lines[1:] += breaks.cum_sum().to_numpy()[:-1].astype(np.int32)
        if f'{separator} "'.encode() in data:
            # After a separator and a space, the parser takes quotes for part of the value.
            frame = frame.select(pl.all().str.replace(r'^ +"(.*)"\s*$', "${1}"))
    empty = np.ones(frame.height, bool)
    for column in frame:
        cells = column if empty.all() else column.filter(empty)
        empty[empty] = (cells.str.strip_chars().fill_null("") == "").to_numpy()
    sheet = Sheet(source, frame.filter(~empty) if empty.any() else frame, lines[~empty], separator=separator)
    if separator == " ":
        mend = "the line is short of a value, and spaces cannot show which. Write NA for a blank"
        sheet.require(sheet.frame[names[-1]].is_not_null().to_numpy(), names[-1], mend)
    return sheet


def _header(source: str, data: bytes, known: frozenset[str], may_be_single: bool) -> tuple[int, str, list[str]]:
    """The line with the most `known` names: how many lie above it, its separator, and a name for each column."""
    lines = [line.decode().strip(" \n") for line in itertools.islice(io.BytesIO(data), _MOST_TITLE_LINES)]
    candidates = [
        (number, separator, next(csv.reader([line.removeprefix("# ")], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(lines)
        for separator in ",;\t| " + _NO_SEPARATOR
        if separator in line or (may_be_single and separator == _NO_SEPARATOR and plain(line) in known)
    ]
    if not candidates:
        problem = "has no commas, semicolons, tabs, bars or spaces between its columns" if data.strip() else "is empty"
        raise InputError(f"{source} {problem}." + " A single column needs its name as a header." * may_be_single)

    def merit(candidate: tuple[int, str, list[str]]) -> float:
        _, separator, cells = candidate
        count = len(set(map(plain, cells)) & known)
        # A title has spaces too, so they lose to any other header with an action and a reward.
        return 2 - 3 / (count + 1) if separator == " " else count

    skipped, separator, cells = max(candidates, key=merit)
    names = []
    seen = Counter[str]()
    for number, cell in enumerate(cells):
        name = cell.strip() or f"unnamed {number}"
        names.append(name + " (again)" * seen[name])
        seen[name] += 1
    return skipped, separator, names


def _malformed(data: bytes, skipped: int, separator: str, width: int) -> str:
    """Finds the line at fault, which the fast parser does not tell."""
    lines = itertools.islice(map(bytes.decode, io.BytesIO(data)), skipped, None)
    rows = csv.reader(lines, delimiter=separator, strict=True)
    start = skipped + 1
    stray = None
    try:
        for row in rows:
            if len(row) > width:
                return (
                    f"line {start} has {len(row)} fields, but the header on line {skipped + 1} has {width}; "
                    f"a value that holds {separator!r}, such as a decimal comma, needs quotes around it"
                )
            if stray is None and any('"' in cell for cell in row):
                stray = start
            start = skipped + rows.line_num + 1
    except csv.Error:
        stray = start
    return f"line {stray or skipped + 1} has a stray quotation mark; put the value in quotes, and double those inside"


def _read_json_lines(source: str, data: bytes) -> Sheet:
    lines = {number: line for number, line in enumerate(data.split(b"\n"), 1) if line.strip()}
    try:
        frame = pl.read_ndjson(data, infer_schema_length=None) if lines else pl.DataFrame()
    except pl.exceptions.PolarsError:
        for number, line in lines.items():
            if not _is_json_object(line):
                mend = "each line must be one JSON object, with no NaN or Infinity"
                raise InputError(f"{source}: line {number}: found {line.decode()[:100]!r}; {mend}.") from None
        raise
    return Sheet(source, frame, np.array(list(lines)) if len(lines) == frame.height else None)


def _is_json_object(line: bytes) -> bool:
    try:
        # Python would accept NaN and Infinity; as integers they fail.
        return isinstance(json.loads(line, parse_constant=int), dict)
    except ValueError:
        return False


@contextmanager
def _reading(path: Path, kind: str, *damage: type[BaseException]) -> Iterator[None]:
    damage += (pl.exceptions.PolarsError, pl.exceptions.PanicException)
    damage += (zipfile.BadZipFile, zlib.error, EOFError, csv.Error, OSError)
    if kind in ARCHIVES:
        # zipfile, h5py and SciPy report damage with built-in exceptions.
        damage += (RuntimeError, LookupError, TypeError, ValueError)
    try:
        yield
    except InputError:
        raise
    except damage as error:
        reason = str(error).partition("\n")[0][:200]
        raise InputError(f"{path} cannot be read as {kind}: {reason}") from None
