"""The options that say how to read a model or a log."""

import argparse
import csv
import dataclasses
from collections.abc import Iterable
from typing import Any

from jfqi._base import InputError
from jfqi._io.log import read_log
from jfqi._io.model import Model, read_mdp
from jfqi._io.moves import ALIGNMENTS
from jfqi._io.summary import Log


def _column(meaning: str) -> dict[str, Any]:
    return {"metavar": "NAME", "help": f"the column of {meaning}"}


def _columns(meaning: str) -> dict[str, Any]:
    several = {"metavar": "NAMES", "action": "extend", "type": lambda text: text.split(",")}
    return several | {"help": f"{meaning}; commas part several"}


_SHARED: dict[str, dict[str, Any]] = {
    "state": _columns("the column of the state"),
    "action": _columns("the column of the action"),
    "reward": _column("the reward, or the array R"),
    "next_state": _columns("the column of the next state"),
    "done": {
        "metavar": "NAME[=VALUES]",
        "action": "append",
        "help": "flags that mark true endings, or the values that do, as in status=won,lost; may be repeated",
    },
    "continues": _column("flags that are false or 0 at true endings, such as not_done"),
    "ignore": _columns("a column to set aside"),
    "exact_labels": {
        "action": "store_true",
        "help": "a and A, or 07 and 7, are two labels, and NA is one",
    },
    "encoding": {"default": "utf-8", "help": "of a text file (default: utf-8)"},
    "decimal": {"choices": [".", ","], "metavar": "MARK", "help": "the decimal mark, where 1,234 cannot tell"},
}
MODEL: dict[str, dict[str, Any]] = _SHARED | {
    "probability": _column("the probability, or the array P"),
    "allowed": _column("flags that are false at barred actions, or such an array"),
    "start": {"metavar": "STATE", "help": "the first state (default: any non-terminal one, uniformly)"},
    "layout": {
        "choices": ["sas", "ass", "ssa"],
        "help": "the axes of an array P, if S = A",
    },
}
LOG: dict[str, dict[str, Any]] = _SHARED | {
    "truncated": _column("flags that mark time limits"),
    "episode": _columns("the column that tells episodes apart"),
    "step": _columns("the step number or time, which orders an episode's rows"),
    "propensity": _column("the chance with which each row's action was chosen; it is not needed"),
    "states_are": {"choices": ["labels", "features"], "help": "default: features, if several columns or continuous"},
    "categorical": _columns("a state column whose numbers are categories"),
    "episode_ends": {"choices": ["terminal", "cut"], "help": "what episode ends are, where no flag says"},
    "time_limit": {"type": int, "metavar": "STEPS", "help": "episodes of this length were cut; shorter ones ended"},
    "alignment": {"choices": list(ALIGNMENTS), "help": "where a state's action and reward lie, in a log of steps"},
}
ROWS: dict[str, dict[str, Any]] = {name: _SHARED[name] for name in ("state", "exact_labels", "encoding", "decimal")}


def add_gamma(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gamma", type=float, required=True, metavar="G", help="the discount, from 0 to 1")


def add_reading_options(parser: argparse.ArgumentParser, options: dict[str, dict[str, Any]]) -> None:
    group = parser.add_argument_group("reading the file (usual column names need no option)")
    for name, settings in options.items():
        group.add_argument(_flag(name), **settings)


def load_model(arguments: argparse.Namespace) -> Model:
    return read_mdp(arguments.model, gamma=arguments.gamma, **_chosen(arguments, MODEL))


def load_log(arguments: argparse.Namespace) -> Log:
    return read_log(arguments.log, **_chosen(arguments, LOG))


def summary_data(log: Log) -> dict[str, Any]:
    return dataclasses.asdict(log.summary) | {"columns": dict(log.summary.columns)}


def _chosen(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    flags = []
    values: dict[str, list[str]] = {}
    for entry in arguments.done or []:
        name, equals, cells = entry.partition("=")
        if equals:
            values.setdefault(name, []).extend(next(csv.reader([cells])) or [""])
        else:
            flags += name.split(",")
    done = dict.fromkeys(flags, True) | values if values else flags
    return {name: vars(arguments)[name] for name in names} | {"done": done}


def refuse_options(arguments: argparse.Namespace, names: Iterable[str], reason: str) -> None:
    for name in names:
        value = vars(arguments)[name]
        if value is not False and value not in (None, _SHARED.get(name, {}).get("default")):
            raise InputError(f"{_flag(name)} {reason}.")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
