"""The options that say how to read a model or a log."""

import argparse
import contextlib
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from jfqi._base import InputError
from jfqi._io.episodes import ALIGNMENTS
from jfqi._io.log import Log, read_log
from jfqi._io.model import Model, read_mdp


def _column(meaning: str) -> dict[str, Any]:
    return {"metavar": "NAME", "help": f"the column of {meaning}"}


def _columns(meaning: str) -> dict[str, Any]:
    return {"metavar": "NAMES", "type": lambda text: text.split(","), "help": f"{meaning}; commas part several"}


_SHARED: dict[str, dict[str, Any]] = {
    "state": _columns("the column of the state"),
    "action": _columns("the column of the action"),
    "reward": _column("the reward"),
    "next_state": _columns("the column of the next state"),
    "done": _column("flags that mark true endings"),
    "ignore": _columns("a column to set aside"),
    "exact_labels": {"action": "store_true", "help": "keep labels such as a and A, or 07 and 7, apart"},
    "encoding": {"default": "utf-8", "help": "of a text file (default: utf-8)"},
    "decimal": {"choices": [".", ","], "metavar": "MARK", "help": "the decimal mark, where 1,234 cannot tell"},
}
_MODEL: dict[str, dict[str, Any]] = _SHARED | {
    "probability": _column("the probability"),
    "start": {"metavar": "STATE", "help": "the first state (default: any non-terminal one, uniformly)"},
    "layout": {"choices": ["sas", "ass"], "help": "the axes of an array P, if there are as many actions as states"},
}
_LOG: dict[str, dict[str, Any]] = _SHARED | {
    "truncated": _column("flags that mark time limits"),
    "episode": _columns("the column that tells episodes apart"),
    "step": _column("the step number or time, which orders an episode's rows"),
    "states_are": {"choices": ["labels", "features"], "help": "default: features, if several columns or continuous"},
    "episode_ends": {"choices": ["terminal", "cut"], "help": "what episode ends are, where no flag says"},
    "time_limit": {"type": int, "metavar": "STEPS", "help": "episodes of this length were cut; shorter ones ended"},
    "alignment": {"choices": list(ALIGNMENTS), "help": "where a state's action and reward lie, in a log of steps"},
}


def add_model_options(parser: argparse.ArgumentParser) -> None:
    _add(parser, "reading the model (usual column names need no option)", _MODEL)


def add_log_options(parser: argparse.ArgumentParser) -> None:
    _add(parser, "reading the log (usual column names need no option)", _LOG)


def load_model(arguments: argparse.Namespace) -> Model:
    """Reads `arguments.model` with the discount `arguments.gamma`."""
    with options_as_flags():
        return read_mdp(arguments.model, gamma=arguments.gamma, **{name: getattr(arguments, name) for name in _MODEL})


def load_log(arguments: argparse.Namespace) -> Log:
    with options_as_flags():
        return read_log(arguments.log, **{name: getattr(arguments, name) for name in _LOG})


@contextlib.contextmanager
def options_as_flags() -> Iterator[None]:
    """Rewrites a reader's advice for the shell: episode_ends='cut' becomes --episode-ends cut."""

    def as_flag(match: re.Match[str]) -> str:
        value = "" if match[2] == "True" else " " + shlex.quote(match[2].strip("'"))
        return _flag(match[1]) + value

    try:
        yield
    except ValueError as error:
        raise InputError(re.sub(rf"(?<= )({'|'.join(_MODEL | _LOG)})=('[^']*'|\w+)", as_flag, str(error))) from None


@contextlib.contextmanager
def ids_as_labels(states: Sequence[Any]) -> Iterator[None]:
    """The library's messages speak of "state 3"; the user knows that state by its label."""

    def as_label(match: re.Match[str]) -> str:
        return f"state {states[int(match[1])]}" if int(match[1]) < len(states) else match[0]

    try:
        yield
    except ValueError as error:
        raise InputError(re.sub(r"\bstate (\d+)\b", as_label, str(error))) from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add(parser: argparse.ArgumentParser, title: str, options: dict[str, dict[str, Any]]) -> None:
    group = parser.add_argument_group(title)
    for name, settings in options.items():
        group.add_argument(_flag(name), **settings)
