"""`jfqi analyze`: draws a log from a known model, runs FQI on it, and sets the result beside its guarantee."""

import argparse
import math
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jfqi import plots, problems
from jfqi._base import InputError
from jfqi._base.checks import optional_import
from jfqi._base.types import QStack
from jfqi._base.writing import to_json, write_whole
from jfqi._classes.decoys import path_with_decoys
from jfqi._classes.orbits import closed_class
from jfqi._cli import report
from jfqi._cli.inputs import MODEL, add_reading_options, load_model, refuse_options
from jfqi._cli.output import printable
from jfqi._exact import empirical_loss, empirical_update
from jfqi._io.files import DAMAGED_HEADER
from jfqi._model.counts import Counts
from jfqi._model.mdp import MDP, as_rho
from jfqi._replicate.draws import MAX_DRAWS, draw_counts
from jfqi._replicate.experiment import MAX_CLASS_ENTRIES
from jfqi._replicate.replication import Replication, replicate
from jfqi._theory.analysis import Analysis, analyze

_EXAMPLE_GAMMA = 0.7
_EXAMPLE_RIVALS = 128
_GYM_GAMMA = 0.99
_MEMBERS = 2048
_MOST_ITERATIONS = 2000
# The default number of iterations leaves this share of the first iterate's error.
_LEFT_OVER = 1e-6
_FIGURE_SIZES = 7
_FIGURE_WORK = 2e10
_FIGURE_TARGETS = 48


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("model", nargs="?", metavar="MODEL", help="a model file (default: an embedded example)")
    source.add_argument("--gym", metavar="ID", help="a tabular Gymnasium environment, such as FrozenLake-v1")
    parser.add_argument("--gamma", type=float, help=f"the discount; needed for MODEL (default for --gym: {_GYM_GAMMA})")
    members = parser.add_mutually_exclusive_group()
    members.add_argument("--class", dest="class_file", metavar="FILE.npy", help="the class, an array [N, S, A]")
    members.add_argument("--members", type=size, help=f"the size of the default class (default: {_MEMBERS:,})")
    parser.add_argument(
        "--rows", type=size, help="rows in the log, such as 1e9; they cost nothing (default: 1e6; example: 1e4)"
    )
    parser.add_argument("--iterations", type=size, help="default: enough to forget the first iterate")
    parser.add_argument("--delta", type=float, default=0.05, help="the guarantee may fail this often (default: 0.05)")
    parser.add_argument("--seed", type=seed, default=0, help="for the log (default: 0)")
    parser.add_argument(
        "--sharp",
        action=argparse.BooleanOptionalAction,
        help="the sharp guarantee (default: unless it would take long)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of words")
    parser.add_argument("--out", type=Path, metavar="DIR", help="also write analysis.json and analysis.png there")
    add_reading_options(parser, MODEL)


def size(text: str) -> int:
    if not (1 <= float(text) <= MAX_DRAWS and float(text).is_integer()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2^53")
    return int(float(text))


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2^32 − 1")
    return int(text)


def run(arguments: argparse.Namespace) -> None:
    if arguments.out is not None:
        optional_import("matplotlib", "plot")
        if arguments.out.exists() and not arguments.out.is_dir():
            raise InputError(f"{arguments.out} is not a folder; --out names the folder to write into.")
    name, mdp = _model(arguments)
    example = arguments.model is None and arguments.gym is None
    rows = arguments.rows or (10**4 if example else 10**6)
    iterations = arguments.iterations or _enough(mdp)
    origin = "on value iteration's path, and decoys of them with actions swapped"
    if arguments.class_file is not None:
        origin = f"from {arguments.class_file}"
        F = _load_class(arguments.class_file, mdp)
    elif example and arguments.members is None:
        origin = "around value iteration's path, with all their backups"
        F = _example_class(mdp)
    else:
        F = _default_class(mdp, arguments.members, _enough(mdp))
    counts = draw_counts(np.random.default_rng([arguments.seed, 1]), mdp, rows, as_rho(mdp, None)[0])
    analysis = analyze(
        mdp, F, counts, iterations=iterations, delta=arguments.delta, independent=True, sharp=arguments.sharp
    )
    facts = report.facts(analysis, mdp, name=name, members=len(F), origin=origin, seed=arguments.seed)
    if arguments.out is not None:
        replication = _replicate(mdp, F, analysis, arguments.seed)
        targets, members = _places_to_draw(mdp, F, counts)
        losses = empirical_loss(F[members], F[targets], counts, mdp.gamma)
        title = printable(report.headline(facts))
        figure = plots.page(analysis, replication, losses, places=(targets, members), title=title)
        _write(arguments.out, to_json(facts), figure)
    print(to_json(facts) if arguments.json else report.words(facts))


def _model(arguments: argparse.Namespace) -> tuple[str, MDP]:
    gamma = arguments.gamma
    if arguments.model is not None:
        if gamma is None:
            raise InputError("A model file has no discount; give one with --gamma.")
        return arguments.model, load_model(arguments)
    refuse_options(arguments, MODEL, "says how to read a MODEL file, and none was given")
    if arguments.gym is None:
        return "the embedded chain", problems.chain(3, slip=0.2, gamma=_EXAMPLE_GAMMA if gamma is None else gamma)
    gymnasium = optional_import("gymnasium", "gym")
    try:
        # Gymnasium warns about an old version before it raises the same as an error.
        with warnings.catch_warnings(action="ignore"):
            env = gymnasium.make(arguments.gym)
    except (gymnasium.error.Error, ValueError, ImportError) as error:
        raise InputError(f"--gym {arguments.gym}: {error}") from None
    with env:
        return arguments.gym, MDP.from_gymnasium(env, gamma=_GYM_GAMMA if gamma is None else gamma)


def _enough(mdp: MDP) -> int:
    if mdp.gamma == 1:
        return _MOST_ITERATIONS
    return min(math.ceil(math.log(_LEFT_OVER) / math.log(max(mdp.gamma, _LEFT_OVER))), _MOST_ITERATIONS)


def _load_class(path: str, mdp: MDP) -> QStack:
    try:
        # Unlike np.load, this opens nothing but a plain .npy array, and has no way to unpickle.
        F = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, *DAMAGED_HEADER) as error:
        raise InputError(f"{path} is not an array of numbers written by numpy.save: {error}") from None
    if F.dtype.kind not in "biuf" or F.shape[1:] != mdp.shape:
        S, A = mdp.shape
        raise InputError(f"{path} holds {F.dtype} of shape {F.shape}; this model needs numbers of shape (N, {S}, {A}).")
    return F


def _default_class(mdp: MDP, members: int | None, iterations: int) -> QStack:
    members = members or min(_MEMBERS, max(MAX_CLASS_ENTRIES // 4 // mdp.allowed.size, 2))
    if members * mdp.allowed.size > MAX_CLASS_ENTRIES:
        raise InputError(
            f"{members:,} members of {mdp.allowed.size:,} pairs are over the limit of {MAX_CLASS_ENTRIES:,} values "
            "for a class that is built in memory; lower --members, or pass a file with --class."
        )
    return path_with_decoys(mdp, members, iterations)


def _example_class(mdp: MDP) -> QStack:
    """It is closed, and has members at every distance from Q*, so that the figure shows a rate."""
    decoys = path_with_decoys(mdp, _MEMBERS, _enough(mdp))
    scales = np.geomspace(0.3, 1e-5, _EXAMPLE_RIVALS)[:, None, None]
    rivals = decoys[-1] + scales * np.random.default_rng(0).standard_normal((_EXAMPLE_RIVALS, *mdp.shape))
    return np.asarray(closed_class(mdp, np.concatenate([decoys, rivals])))


def _replicate(mdp: MDP, F: QStack, analysis: Analysis, seed: int) -> Replication | None:
    """As many logs as a fixed amount of work allows, at sizes around the log's own; None if that is too few."""
    iterations = analysis.fit.iterations
    work = (len(mdp.outcomes.pair) + F.size / 8) * (min(iterations, len(F)) + 50)
    repeats = min(int(_FIGURE_WORK / work / _FIGURE_SIZES), 256)
    if repeats < 16 or F.size > MAX_CLASS_ENTRIES:
        return None
    sizes = np.geomspace(
        max(mdp.allowed.size, analysis.n / 1e6), max(analysis.n, 1e5 * mdp.allowed.size), _FIGURE_SIZES
    )
    key = jax.random.key(seed)
    return replicate(key, mdp, F, sizes.round(), iterations=iterations, repeats=repeats, delta=float(analysis.delta))


def _places_to_draw(mdp: MDP, F: QStack, counts: Counts) -> tuple[np.ndarray, np.ndarray]:
    """Targets from all over the class, and members that include FQI's pick for each, so that the minima are true."""
    targets = np.unique(np.linspace(0, len(F) - 1, _FIGURE_TARGETS).round().astype(int))
    picks = np.asarray(empirical_update(F, F[targets], counts, mdp.gamma).index)
    return targets, np.union1d(targets, picks)


def _write(folder: Path, text: str, figure: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(
        {
            folder / "analysis.json": lambda draft: draft.write_text(text + "\n", "utf-8"),
            folder / "analysis.png": lambda draft: figure.savefig(draft, dpi=100, format="png"),
        }
    )
