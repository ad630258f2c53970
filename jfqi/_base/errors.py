"""The error for bad input, and the words in which it gives advice."""

import contextlib
import contextvars
import shlex
from collections.abc import Iterable, Iterator

_AS_FLAGS = contextvars.ContextVar("as_flags", default=False)


class InputError(ValueError):
    """Input that jfqi cannot use. The message names the cause and, where there is one, the mend."""


@contextlib.contextmanager
def advice_as_flags() -> Iterator[None]:
    """Inside this block, `option` speaks to a user of the command line."""
    token = _AS_FLAGS.set(True)
    try:
        yield
    finally:
        _AS_FLAGS.reset(token)


def option(name: str, value: object = None, *, placeholder: str = "NAME") -> str:
    """An option as its user would type it: `episode_ends='cut'`, or `--episode-ends cut`."""
    if not _AS_FLAGS.get():
        return f"{name}={placeholder if value is None else repr(value)}"
    flag = "--" + name.replace("_", "-")
    if value is True:
        return flag
    if isinstance(value, dict):
        entries = (key if cells is True else f"{key}={_joined(cells)}" for key, cells in value.items())
        return " ".join(f"{flag} {shlex.quote(entry)}" for entry in entries)
    if isinstance(value, list):
        value = ",".join(value)
    return f"{flag} {placeholder if value is None else shlex.quote(str(value))}"


def _joined(cells: Iterable[object]) -> str:
    """As a line of CSV."""
    return ",".join(f'"{cell}"' if "," in str(cell) else str(cell) for cell in cells)


def quoted(names: Iterable[object], most: int = 12) -> str:
    """A short list of a user's names or labels."""
    shown = [repr(name[:60] if isinstance(name, str) else name) for name in names]
    rest = f" and {len(shown) - most:,} more" * (len(shown) > most)
    return ", ".join(shown[:most]) + rest
