"""Strict JSON, and files that are whole or absent."""

import contextlib
import json
import math
import os
import secrets
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jfqi._base.errors import InputError

type Writers = dict[str | Path, Callable[[Path], object]]

# While this is held, an interrupt of a command raises KeyboardInterrupt, and the process ends only after its release.
unwinding = threading.Lock()


def to_json(value: Any) -> str:
    """JSON has no infinities or NaN: they become "inf", "-inf" and null."""

    def plain(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic):
            item = item.tolist()
        if isinstance(item, dict):
            return {key: plain(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [plain(entry) for entry in item]
        if isinstance(item, float) and not math.isfinite(item):
            return None if math.isnan(item) else str(item)
        return item

    return json.dumps(plain(value), indent=2, allow_nan=False)


def require_regular(path: str | Path) -> None:
    if Path(path).exists() and not Path(path).is_file():
        raise InputError(f"{path} is not a regular file; give the name of a file to write.")


def write_whole(writers: Writers) -> None:
    """Each writer fills a draft with its file's suffix. No file is replaced until every draft is on the disk."""
    drafts: dict[str | Path, Path] = {}
    with unwinding:
        try:
            for path, write in writers.items():
                require_regular(path)
                target = Path(path).resolve()
                draft = drafts[path] = target.with_name(f".jfqi-{secrets.token_hex(6)}{target.suffix}")
                draft.touch(exist_ok=False)
                if target.exists():
                    shutil.copymode(target, draft)
                write(draft)
                with draft.open("r+b") as written:
                    os.fsync(written.fileno())
            for path, draft in drafts.items():
                draft.replace(Path(path).resolve())
        except OSError as error:
            raise OSError(f"cannot write {path}: {error.strerror or error}") from error
        finally:
            for draft in drafts.values():
                with contextlib.suppress(OSError):
                    draft.unlink()
