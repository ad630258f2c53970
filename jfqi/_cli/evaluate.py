"""`jfqi evaluate`: a policy's value, estimated from a log file."""

import argparse
import contextlib
from pathlib import Path

import numpy as np

from jfqi._base import InputError
from jfqi._base.checks import as_delta, as_gamma
from jfqi._base.errors import quoted
from jfqi._base.writing import to_json
from jfqi._cli.inputs import LOG, add_gamma, add_reading_options, load_log, summary_data
from jfqi._cli.output import print_facts
from jfqi._cli.verdict import Facts, estimate_data, estimate_facts
from jfqi._io.files import names_a_table
from jfqi._io.rows import PolicyFile, read_policy_table
from jfqi._io.summary import Log
from jfqi._learn.estimate import estimate
from jfqi._learn.learn import learn, load_policy
from jfqi._learn.lookup import LookupPolicy
from jfqi._learn.policy import Policy
from jfqi._learn.storage import holds_policy
from jfqi._learn.verdict import Estimate
from jfqi._model.policy import TablePolicy

_OWN_LOG = ("policy", "learned from this log, so the estimate is the cross-fitted one of jfqi fit")
_OTHER_LOG = ("policy", "taken as given; if it was chosen with any of these rows, it looks better than it is")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="LOG", help="transitions, or steps in episodes, not used to choose the policy")
    add_gamma(parser)
    parser.add_argument(
        "--policy", required=True, help="a file from jfqi fit --save, or a table of state, action and any probability"
    )
    parser.add_argument("--delta", type=float, default=0.05, help="the chance that an interval misses (default: 0.05)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_reading_options(parser, LOG)


def run(arguments: argparse.Namespace) -> None:
    as_gamma(arguments.gamma)
    as_delta(arguments.delta)
    path = Path(arguments.policy)
    saved = load_policy(path) if holds_policy(path) or not names_a_table(path) else None
    log = load_log(arguments)
    if saved is not None and isinstance(saved, LookupPolicy) == log.has_features:
        own, found_as = ("labels", "features") if log.has_features else ("features", "labels")
        raise InputError(f"{path} is a policy for states that are {own}, but the log's were read as {found_as}.")
    if saved is None and log.has_features:
        raise InputError("A table of actions needs states that are labels; these are features (see --states-are).")
    found, notes = _of_table(log, arguments) if saved is None else _of_saved(saved, log, arguments)
    if arguments.json:
        print(to_json(summary_data(log) | {"gamma": arguments.gamma, "notes": dict(notes)} | estimate_data(found)))
    else:
        print_facts([*log.summary.lines(), *notes, *estimate_facts(found)])


def _of_saved(policy: Policy, log: Log, arguments: argparse.Namespace) -> tuple[Estimate, Facts]:
    found = estimate(log, arguments.gamma, policy, delta=arguments.delta)
    if policy.was_learned_from(log):
        return found, [_OWN_LOG]
    if not isinstance(policy, LookupPolicy):
        return found, [_OTHER_LOG]
    ids = log.labels.states.ids_in(policy.labels.states, len(log.states))
    is_seen = np.append(policy.is_seen, False)[np.where(ids < policy.num_states, ids, -1)]
    return found, [*_gaps(log, is_seen, "never seen", f"get the fallback, {policy.fallback!r}"), _OTHER_LOG]


def _of_table(log: Log, arguments: argparse.Namespace) -> tuple[Estimate, Facts]:
    table = read_policy_table(arguments.policy, log, arguments.exact_labels, arguments.encoding, arguments.decimal)
    if (learned := _source_of(table, log, arguments.gamma)) is not None:
        return _of_saved(learned, log, arguments)
    notes = _gaps(log, table.shares.sum(1) > 0, "not listed", "follow the logged behaviour, and count as unsupported")
    if new := table.labels.actions.labels[len(log.actions) :]:
        notes.append(("never logged", f"the action(s) {quoted(new, 5)} count as unsupported"))
    found = estimate(log, arguments.gamma, TablePolicy(table.shares, table.labels), delta=arguments.delta)
    return found, [*notes, _OTHER_LOG]


def _source_of(table: PolicyFile, log: Log, gamma: float) -> LookupPolicy | None:
    """The policy, if `jfqi fit --out` wrote the table from this very log. Taken as given, it would look too good."""
    acts = np.bincount(log.state, minlength=len(log.states)) > 0
    if not table.has_values or (table.shares.max(1) != acts).any():
        return None
    for regressor in ("auto", "table"):
        with contextlib.suppress(InputError):
            policy = learn(log, gamma, regressor=regressor)
            if isinstance(policy, LookupPolicy) and (policy.action == table.shares.argmax(1))[acts].all():
                return policy
    return None


def _gaps(log: Log, is_covered: np.ndarray, heading: str, fate: str) -> Facts:
    rows = np.bincount(log.state, minlength=len(log.states)) * ~is_covered
    states = [log.states[state] for state in np.flatnonzero(rows)]
    note = f"{len(states):,} state(s), with {rows.sum() / len(log):.1%} of the rows, {fate}: {quoted(states, 5)}"
    return [(heading, note)] if states else []
