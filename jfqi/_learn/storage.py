"""The policy file: a zip archive of one JSON header and NumPy arrays. docs/formats.md describes it."""

import contextlib
import dataclasses
import datetime
import decimal
import io
import json
import lzma
import math
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from jfqi._base import InputError
from jfqi._base.writing import to_json
from jfqi._io.files import DAMAGED_HEADER
from jfqi._model.encoding import Column, Encoding, Kind
from jfqi._model.labels import Labels, Names

FORMAT = "jfqi policy"
VERSION = 1
_HEADER = "policy.json"
_UPGRADE = "Upgrade jfqi to read it."
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, *DAMAGED_HEADER)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
# The labels that JSON has no word for. Each is kept as {"type": its text}. A datetime is also a date, so it is first.
_TAGGED: dict[str, tuple[type, Callable[[str], object]]] = {
    "float": (float, float),
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "decimal": (decimal.Decimal, decimal.Decimal),
    "uuid": (uuid.UUID, uuid.UUID),
}


class Contents(NamedTuple):
    """The header's entries, apart from the format's name and version; and the arrays by name."""

    header: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def array(self, name: str, kind: str, shape: tuple[int, ...]) -> np.ndarray:
        """One of the arrays, which must have this shape, and this kind of NumPy type."""
        array = self.arrays[name]
        if array.dtype.kind != kind or array.shape != shape:
            raise ValueError(f"{name} holds {array.dtype} of shape {array.shape}")
        return array.astype(array.dtype.newbyteorder("="), copy=False)


def write(path: Path, contents: Contents) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        # A ZipInfo has a fixed date, so one policy always gives the same bytes.
        header = to_json({"format": FORMAT, "version": VERSION} | contents.header)
        archive.writestr(zipfile.ZipInfo(_HEADER), header, zipfile.ZIP_DEFLATED)
        for name, array in contents.arrays.items():
            data = io.BytesIO()
            np.lib.format.write_array(data, np.ascontiguousarray(array), allow_pickle=False)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), data.getbuffer(), zipfile.ZIP_DEFLATED, 1)


def holds_policy(path: Path) -> bool:
    """Whether a file begins as a saved policy does, whatever its name and whatever came of the rest."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(30 + len(_HEADER))
    return start.startswith(b"PK") and start.endswith(_HEADER.encode())


@contextlib.contextmanager
def opened(path: Path, kinds: Mapping[str, object]) -> Iterator[Contents]:
    """The contents of a file of one of these kinds. Whatever the caller then finds amiss is reported as damage."""
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file.")
    data = path.read_bytes() if path.is_file() else b""
    foreign = InputError(f"{path} is not a saved policy. `jfqi fit --save` and `Policy.save` write one.")
    try:
        if not data.startswith(b"PK"):
            raise foreign
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # Reading a member whole checks its CRC.
            header = json.loads(archive.read(_HEADER)) if _HEADER in archive.namelist() else {}
            if header.get("format") != FORMAT:
                raise foreign
            if header["version"] > VERSION:
                raise InputError(f"{path} has format version {header['version']}, newer than {VERSION}. {_UPGRADE}")
            if header["kind"] not in kinds:
                raise InputError(f"{path} holds a newer kind of policy, {header['kind']!r}. {_UPGRADE}")
            arrays = {
                name.removesuffix(".npy"): _array(archive.read(name))
                for name in archive.namelist()
                if name.endswith(".npy")
            }
        yield Contents(header, arrays)
    except InputError:
        raise
    except (*_DAMAGE, *_MALFORMED) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0][:200]
        raise InputError(f"{path} is damaged or cut short ({reason}). Copy it again, or save it again.") from None


def _array(data: bytes) -> np.ndarray:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def packed_names(names: Names) -> dict[str, Any]:
    return {"labels": [_packed(label) for label in names], "given": names.given}


def unpacked_names(entry: dict[str, Any], count: int) -> Names:
    names = Names(tuple(map(_unpacked, entry["labels"])), bool(entry["given"]))
    if len(names) not in (0, count):
        raise ValueError(f"there are {len(names):,} labels for {count:,} ids")
    return names


def packed_labels(labels: Labels) -> dict[str, Any]:
    """Those of a log whose states are features."""
    columns = [dataclasses.asdict(column) for column in labels.state_columns.columns]
    return {"columns": columns, "actions": packed_names(labels.actions)}


def unpacked_labels(header: dict[str, Any], width: int, num_actions: int) -> Labels:
    encoding = Encoding(tuple(map(_unpacked_column, header["columns"])))
    if len(encoding.feature_names) not in (0, width):
        raise ValueError(f"the columns make {len(encoding.feature_names):,} features, not {width:,}")
    return Labels.of_features(encoding, unpacked_names(header["actions"], num_actions))


def _unpacked_column(entry: dict[str, Any]) -> Column:
    median = None if entry["median"] is None else float(entry["median"])
    categories = tuple(entry["categories"])
    column = Column(entry["name"], entry["kind"], categories, entry["commonest"], median)
    is_sound = (
        column.kind in get_args(Kind)
        and all(isinstance(text, str) for text in (column.name, *categories))
        and bool(categories) == (column.kind == "category")
        and len(set(categories)) == len(categories)
        and type(column.commonest) is int
        and column.commonest in range(len(categories) or 1)
        and math.isfinite(median or 0)
    )
    if not is_sound:
        raise ValueError(f"column {column.name!r} is malformed")
    return column


def _packed(label: object) -> object:
    """A label of any other type is kept as its text, which is all that matching looks at."""
    if isinstance(label, np.number | np.bool_):
        label = float(str(label)) if isinstance(label, np.floating) else label.item()
    if label is None or type(label) in (str, int, bool) or (type(label) is float and math.isfinite(label)):
        return label
    if type(label) is tuple:
        return list(map(_packed, label))
    return next(({tag: str(label)} for tag, (kind, _) in _TAGGED.items() if isinstance(label, kind)), str(label))


def _unpacked(entry: object) -> object:
    if isinstance(entry, list):
        return tuple(map(_unpacked, entry))
    if isinstance(entry, dict):
        ((tag, text),) = entry.items()
        return _TAGGED[tag][1](text)
    return entry
