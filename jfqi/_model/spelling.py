"""When two pieces of text are one label, one number, a flag or a blank. Plain Python, so one row is quick."""

import contextlib
import datetime
import re
import unicodedata
from collections.abc import Callable, Sequence

from jfqi._base import InputError
from jfqi._base.errors import option

MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"]
FLAGS = dict.fromkeys(["true", "t", "yes", "y"], "1") | dict.fromkeys(["false", "f", "no", "n"], "0")
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# An entry of a vector that was printed as "[0.1, 0.2]" or "[0.1 0.2]".
PRINTED_ENTRY = r"[^\s,\[\]()]+"


def label_key(label: object) -> str:
    """What makes labels the same: their text, with accents composed and 1.0 as 1."""
    text = str(label).strip()
    whole = re.fullmatch(r"(-?[0-9]+)(\.0+)?", text)
    if whole is None:
        return unicodedata.normalize("NFC", text)
    return "0" if whole[1] == "-0" else whole[1]


def is_missing(text: str) -> bool:
    return text.strip().lower() in MISSING


def _spelling(part: str) -> str:
    key = label_key(part)
    return key.lower() if key.lower() in ("true", "false") else key


def _value(part: str) -> str:
    """The same for every way to write one number, or one time."""
    key = _spelling(part)
    if NUMBER.fullmatch(key) and abs(float(key)) < 2**53:
        return repr(float(key))
    with contextlib.suppress(ValueError):
        if re.match(r"\d{4}-\d\d-\d\d", key):
            return str(datetime.datetime.fromisoformat(key))
        if re.match(r"\d\d:\d\d", key):
            return str(datetime.time.fromisoformat(key))
    return key


def _look(part: str) -> str:
    """The same for labels that the readers would take for one label typed twice."""
    text = " ".join(unicodedata.normalize("NFKC", part).casefold().split())
    return _value("".join(filter(str.isprintable, text)).removesuffix(".").replace(",", "."))


class Spellings:
    """Finds a log's labels of one `kind`, such as "state", however they are written."""

    def __init__(self, kind: str, labels: Sequence[object]) -> None:
        self._kind = kind
        self._labels = labels
        self._indexes: dict[Callable[[str], str], dict[str, int]] = {}

    def find(self, text: str, exact: bool) -> int | None:
        """Unless `exact`, or the log itself tells such labels apart, 07 is 7."""
        for form in (label_key, _spelling) if exact else (label_key, _spelling, _value):
            if (index := self._under(form, text)) is not None:
                return index
        return None

    def refuse_look_alike(self, text: str) -> None:
        """Low for low may be a slip, or a new label."""
        if (index := self._under(_look, text)) is not None:
            raise InputError(
                f"The {self._kind} {text!r} differs from the log's {self._labels[index]!r} only in letter case or in "
                f"how it is written. Spell them alike or, if they do differ, say {option('exact_labels', True)}."
            )

    def _under(self, form: Callable[[str], str], text: str) -> int | None:
        def reduced(label: object) -> str:
            return label_key(label) if form is label_key else "|".join(map(form, str(label).split("|")))

        if form not in self._indexes:
            index = {reduced(label): place for place, label in enumerate(self._labels)}
            self._indexes[form] = index if len(index) == len(self._labels) else {}
        return self._indexes[form].get(reduced(text))
