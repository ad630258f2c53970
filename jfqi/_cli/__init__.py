"""The `jfqi` command: a thin shell over the library."""

import argparse
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from jax.errors import JaxRuntimeError

import jfqi
from jfqi._base.errors import advice_as_flags
from jfqi._cli import interrupts
from jfqi._cli.cache import keep_compilations
from jfqi._cli.output import printable

# Each module has `add_arguments(parser)` and `run(arguments)`.
_COMMANDS = {
    "analyze": "run FQI on a known model, and compare what happened with what the theory promises",
    "solve": "find the optimal policy of a model file",
    "fit": "learn a policy from a log file",
    "act": "choose an action for each row of a file, with a saved policy",
    "evaluate": "estimate a policy's value, and its gain over the logged behaviour, from a log file",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")


def launch() -> NoReturn:
    """`main` as a process of its own, which keeps its compilations and which an interrupt ends at once."""
    with interrupts.ending_the_process():
        keep_compilations()
        # The collector need never look through the objects of JAX's modules again, not even on exit.
        gc.freeze()
        status = main()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command. A failure is one line on standard error, and a non-zero status."""
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = _Parser(prog="jfqi", description="Fitted Q-Iteration from batch data, and its exact analysis.")
    parser.add_argument("--version", action="version", version=f"jfqi {jfqi.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label that the terminal's encoding lacks is spelled out.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        for name, summary in _COMMANDS.items():
            subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
            if name in argv[:1]:
                command = importlib.import_module(f"jfqi._cli.{name}")
                command.add_arguments(subparser)
        arguments = parser.parse_args(argv)
        with advice_as_flags():
            command.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        _drop_output()
        return 1
    except MemoryError as error:
        return _fail(f"out of memory: {error}" if str(error) else "out of memory")
    except JaxRuntimeError as error:
        return _fail("XLA failed: " + str(error).partition("\n")[0])
    except (ValueError, OSError, ModuleNotFoundError) as error:
        return _fail(str(error))
    return 0


def _drop_output() -> None:
    """Python flushes standard output again on exit, and would complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str) -> int:
    try:
        sys.stdout.flush()
    except OSError:
        _drop_output()
    print(f"jfqi: {printable(message)}", file=sys.stderr)
    return 1
