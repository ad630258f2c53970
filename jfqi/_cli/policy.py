"""What `solve`, `fit` and `act` share: a policy in the user's labels, shown, written as CSV or given as JSON."""

import argparse
import csv
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jfqi._base import Array, InputError
from jfqi._base.errors import quoted
from jfqi._base.writing import Writers, require_regular, to_json, write_whole
from jfqi._cli.output import print_facts, printable
from jfqi._io.features import Scored
from jfqi._io.files import FORMATS
from jfqi._learn.fitted import FeaturePolicy
from jfqi._model.labels import Labels

type Columns = dict[str, Sequence[Any]]

_SHOWN_ROWS = 20
# A spreadsheet computes a cell that opens with one of these. A signed number, or signs alone, it just shows.
_FORMULA = re.compile(r"(?![-+]+$|[-+][\d.,]+([eE][-+]?\d+)?%?$)\s*[-+=@＝＋－＠]\s*\S")


def add_output_options(parser: argparse.ArgumentParser, table: str) -> None:
    parser.add_argument("--out", metavar="FILE", help=f"write {table} to this CSV file")
    parser.add_argument("--json", action="store_true", help=f"print JSON, with {table} in it unless --out is given")
    parser.add_argument(
        "--verbatim", action="store_true", help="in the file, put no ' before labels that a spreadsheet would compute"
    )


def require_writable(out: str | None, *inputs: str | None) -> None:
    """Finds a bad --out before the work is done."""
    if out is None:
        return
    require_replaceable(out, *inputs)
    if Path(out).suffix.lower() == ".gz" or FORMATS.get(Path(out).suffix.lower(), "CSV") != "CSV":
        raise InputError(f"{out}: the policy is written as CSV, so give a name that ends in .csv.")


def require_replaceable(out: str | Path, *inputs: str | None) -> None:
    for source in filter(None, inputs):
        if Path(out).exists() and Path(source).exists() and Path(source).samefile(out):
            raise InputError(f"{out} is also an input, and would be overwritten; write to another file.")
    if not Path(out).resolve().parent.is_dir():
        raise InputError(f"cannot write {out}: its folder does not exist.")
    require_regular(out)


def labelled(labels: Labels, policy: Array, value: Array, acts: Array) -> Columns:
    """One row for each state that `acts`."""
    rows = acts.nonzero()[0]
    return {
        "state": [labels.states.labels[state] for state in rows.tolist()],
        "action": [labels.actions.labels[action] for action in policy[rows].tolist()],
        "value": (value[rows] + 0.0).tolist(),
    }


def decided(policy: FeaturePolicy, features: Array) -> Columns:
    actions, values = policy.decide(features)
    return {"action": actions.tolist(), "value": values.tolist()}


def unseen_categories(labels: Labels, scored: Scored) -> str:
    """Which categories of a file the log never had, and what stood in for them."""
    notes = []
    for column in labels.state_columns.columns:
        if column.name in scored.unseen:
            rows = scored.unseen[column.name].nonzero()[0]
            new = quoted(dict.fromkeys(scored.cells[column.name][row] for row in rows), 5)
            usual = column.categories[column.commonest]
            notes.append(f"in {len(rows):,} row(s) of column {column.name!r}, {usual!r} stands in for {new}")
    return "; ".join(notes)


def present(
    arguments: argparse.Namespace,
    policy: Columns,
    facts: list[tuple[str, str]],
    data: dict[str, Any],
    *,
    heading: str = "policy",
    files: Writers | None = None,
    closing: Sequence[tuple[str, str]] = (),
) -> None:
    """Writes --out and any other `files` first, so that nothing is printed of a run that then fails."""
    files = dict(files or {})
    guarded = 0
    if arguments.out is not None:
        files[arguments.out], guarded = csv_writer(policy, arguments.verbatim)
    write_whole(files)
    if arguments.json:
        if arguments.out is None:
            rows = zip(*policy.values(), strict=True)
            data = data | {heading: [dict(zip(policy, row, strict=True)) for row in rows]}
        print(to_json(data | {"out": arguments.out, "guarded_labels": guarded}))
        return
    print_facts(facts)
    if arguments.out is None:
        _show(policy)
        print(end="\n" * bool(closing))
    else:
        print_facts([(heading, f"{len(policy['value']):,} row(s) written to {arguments.out}")])
    if guarded:
        note = f"{guarded:,} would be formulas in a spreadsheet, so each has a ' before it; --verbatim leaves it out"
        print_facts([("guarded labels", note)])
    print_facts(closing)


def csv_writer(policy: Columns, verbatim: bool) -> tuple[Callable[[Path], None], int]:
    """A function that writes the table, and how many different labels it has to guard."""
    texts = {cell for column in (policy, *policy.values()) for cell in column if isinstance(cell, str)}
    guarded = {} if verbatim else {text: f"'{text}" for text in texts if _FORMULA.match(text)}
    # Where semicolons or tabs part the columns, a bare label could be split, and its tail computed.
    splittable = any(re.search("[;\t\r]", text) for text in texts)

    def write(draft: Path) -> None:
        with draft.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(
                file,
                delimiter="\t" if draft.suffix.lower() in (".tsv", ".tab") else ",",
                lineterminator="\n",
                quoting=csv.QUOTE_NONNUMERIC if splittable else csv.QUOTE_MINIMAL,
            )
            for row in (policy, *zip(*policy.values(), strict=True)):
                writer.writerow([guarded.get(cell, cell) for cell in row])

    return write, len(guarded)


def _show(policy: Columns) -> None:
    def text(name: str, cell: Any) -> str:
        if cell is None:
            return ""
        return f"{cell:.10g}" if isinstance(cell, float) and name not in ("state", "action") else printable(cell)

    columns = [[printable(name), *(text(name, cell) for cell in cells[:_SHOWN_ROWS])] for name, cells in policy.items()]
    widths = [max(map(len, column)) for column in columns]
    print()
    for row in zip(*columns, strict=True):
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    if (hidden := len(policy["value"]) - _SHOWN_ROWS) > 0:
        print(f"and {hidden:,} more; --out FILE writes them all")
