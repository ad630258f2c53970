"""`jfqi act`: a saved policy's action for each row of a file."""

import argparse

import numpy as np

from jfqi._base import InputError
from jfqi._base.errors import quoted
from jfqi._cli.inputs import ROWS, add_reading_options, refuse_options
from jfqi._cli.policy import Columns, add_output_options, decided, present, require_writable, unseen_categories
from jfqi._io.features import read_scored
from jfqi._io.lazy import pl
from jfqi._io.names import plain
from jfqi._io.rows import read_rows, states_of
from jfqi._io.sheet import Sheet
from jfqi._learn.fitted import FeaturePolicy
from jfqi._learn.learn import load_policy
from jfqi._learn.lookup import LookupPolicy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("policy", metavar="POLICY", help="a file from jfqi fit --save")
    parser.add_argument("rows", metavar="ROWS", help="a table with the log's state columns")
    add_output_options(parser, "the rows with their actions")
    add_reading_options(parser, ROWS)


def run(arguments: argparse.Namespace) -> None:
    require_writable(arguments.out, arguments.policy, arguments.rows)
    policy = load_policy(arguments.policy)
    if isinstance(policy, LookupPolicy):
        _on_labels(policy, arguments)
    else:
        assert isinstance(policy, FeaturePolicy)
        _on_features(policy, arguments)


def _on_labels(policy: LookupPolicy, arguments: argparse.Namespace) -> None:
    refuse_options(arguments, ("decimal",), "is for a policy whose states are features")
    columns = arguments.state or policy.columns
    exact = arguments.exact_labels
    sheet = read_rows(arguments.rows, columns, arguments.encoding, named=bool(arguments.state))
    states, (state,) = states_of(sheet, columns, exact)
    try:
        support = policy.support(states.labels, exact_labels=exact)
    except InputError as error:
        raise InputError(f"{sheet.source}: {error}") from None
    values = policy.values(states.labels, exact_labels=exact)
    added = {
        "action": policy.act(states.labels, exact_labels=exact),
        "value": np.where(np.isnan(values), None, values + 0.0),  # type: ignore[call-overload]
        "support": support,
    }
    table = _beside(sheet, {name: cells[state].tolist() for name, cells in added.items()})

    unseen = [states[index] for index in np.flatnonzero(np.isnan(values))]
    unseen_rows = int(np.isnan(values)[state].sum())
    note = f"{unseen_rows:,} row(s) get the fallback, {policy.fallback!r}, in the state(s) {quoted(unseen, 5)}"
    facts = [("rows", f"{len(sheet):,}"), ("never seen", note if unseen else "none")]
    present(arguments, table, facts, {"rows": len(sheet), "unseen_rows": unseen_rows}, heading="actions")


def _on_features(policy: FeaturePolicy, arguments: argparse.Namespace) -> None:
    encoding = policy.labels.state_columns
    if not encoding.columns:
        raise InputError(f"{arguments.policy} has features with no names, so no column fits them. Act from Python.")
    refuse_options(arguments, ("state",), f"is for labels; this policy reads the columns {quoted(encoding.names)}")
    scored = read_scored(arguments.rows, encoding, arguments.encoding, arguments.decimal, arguments.exact_labels)
    added = decided(policy, scored.features)
    rows = len(scored.sheet)
    unseen_rows = int(np.any(list(scored.unseen.values()), axis=0).sum())
    facts = [("rows", f"{rows:,}"), ("never seen", unseen_categories(policy.labels, scored) or "none")]
    data = {"rows": rows, "unseen_rows": unseen_rows}
    present(arguments, _beside(scored.sheet, added), facts, data, heading="actions")


def _beside(sheet: Sheet, added: Columns) -> Columns:
    """The file's own columns, and after them the `added` ones."""
    table: Columns = {}
    for column in sheet.frame:
        name = column.name
        while plain(name) in added or name in table:
            name = f"input {name}"
        table[name] = _cells(column)
    return table | added


def _cells(column: pl.Series) -> list[object]:
    """A column as CSV and JSON can hold it."""
    if column.dtype.is_integer() or column.dtype in (pl.Float64, pl.String, pl.Boolean):
        return column.to_list()
    if column.dtype == pl.Float32:
        return column.cast(pl.String).cast(pl.Float64).to_list()
    return [None if cell is None else str(cell) for cell in column.to_list()]
