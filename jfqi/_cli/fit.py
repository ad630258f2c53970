"""`jfqi fit`: a policy from a log file."""

import argparse
import decimal
from pathlib import Path
from typing import Any

from jfqi._base import InputError
from jfqi._base.checks import as_gamma, optional_import
from jfqi._base.writing import Writers, to_json
from jfqi._cli import feature_page, table_page
from jfqi._cli.inputs import LOG, add_gamma, add_reading_options, load_log, refuse_options, summary_data
from jfqi._cli.policy import (
    Columns,
    add_output_options,
    csv_writer,
    decided,
    labelled,
    present,
    require_replaceable,
    require_writable,
    unseen_categories,
)
from jfqi._cli.verdict import Facts, estimate_data, estimate_facts
from jfqi._io.features import Scored, read_scored
from jfqi._io.files import FORMATS
from jfqi._io.model import start_law
from jfqi._io.summary import Log
from jfqi._learn.fitted import FeaturePolicy
from jfqi._learn.learn import REGRESSORS, learn
from jfqi._learn.lookup import LookupPolicy
from jfqi._learn.network import NetworkPolicy
from jfqi._learn.policy import Method, Policy
from jfqi._model.ranges import require_faithful
from jfqi._trust.certificate import Certificate, certify
from jfqi.regressors import KNN

_REPORT = ("report.png", "report.json", "states.csv", "columns.csv")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="LOG", help="transitions, or steps in episodes")
    add_gamma(parser)
    add_output_options(parser, "the policy")
    parser.add_argument(
        "--regressor",
        choices=REGRESSORS,
        default="auto",
        help="auto (the default) allows for noise if states are labels, and is a cautious network for features; "
        "table is the textbook table",
    )
    parser.add_argument("--iterations", type=int, metavar="K", help="stop the textbook algorithm after K fits")
    parser.add_argument("--seed", type=int, default=0, help="for the estimate's folds, and the networks (default: 0)")
    parser.add_argument("--save", metavar="POLICY", help="write the whole policy to this file, for jfqi act")
    parser.add_argument("--report", type=Path, metavar="DIR", help="write a page, its numbers and a table there")
    group = parser.add_argument_group("if states are features")
    group.add_argument("--score", metavar="FILE", help="the states to choose actions for (default: the log's own)")
    group.add_argument("--neighbours", type=int, metavar="K", help="use knn, with K neighbours")
    group = parser.add_argument_group("if states are labels: guaranteed bounds on the policy's true value")
    span: dict[str, Any] = {"type": float, "nargs": 2, "metavar": ("LO", "HI")}
    group.add_argument("--reward-range", **span, help="of any reward that can ever be paid")
    group.add_argument("--value-range", **span, help="of any return; needed at gamma 1")
    group.add_argument("--delta", type=float, help="the chance that the bounds are wrong (default: 0.05)")
    group.add_argument("--start", metavar="STATE", help="the first state (default: estimated from the episodes)")
    add_reading_options(parser, LOG)


def run(arguments: argparse.Namespace) -> None:
    _check_options(arguments)
    log = load_log(arguments)
    if log.has_features:
        reason = "needs states that are labels, but these were read as features (see --states-are)"
        refuse_options(arguments, ("reward_range",), reason)
        if arguments.regressor != "auto" or arguments.neighbours is not None:
            reason = "needs the default regressor if states are features; leave out --regressor and --neighbours"
            refuse_options(arguments, ("save", "report"), reason)
    else:
        reason = "needs states that are features, but these were read as labels (see --states-are)"
        refuse_options(arguments, ("score", "neighbours"), reason)
    scored = None
    if arguments.score is not None:
        reading = arguments.encoding, arguments.decimal, arguments.exact_labels
        scored = read_scored(arguments.score, log.labels.state_columns, *reading)
    regressor = arguments.regressor if arguments.neighbours is None else KNN(arguments.neighbours)
    policy = learn(log, arguments.gamma, regressor=regressor, seed=arguments.seed, iterations=arguments.iterations)

    facts = [*log.summary.lines(), ("fit", _progress(policy.method))]
    data = summary_data(log) | vars(policy.method) | estimate_data(policy.estimate) | {"save": arguments.save}
    files: Writers = {}
    closing = []
    if arguments.save is not None:
        files[arguments.save] = policy.write
        closing.append(("saved", f"the whole policy is in {arguments.save}"))
    if arguments.report is not None:
        closing.append(("report", f"{', '.join(_report_names(log.has_features))} are in {arguments.report}"))
    if isinstance(policy, FeaturePolicy):
        if scored is not None and scored.unseen:
            facts.append(("never seen", unseen_categories(log.labels, scored)))
        table = _scored(policy, log, scored)
    else:
        assert isinstance(policy, LookupPolicy)
        facts += _of_labels(policy, log, data, arguments)
        table = labelled(log.labels, policy.action, policy.value, policy.is_seen)
    if arguments.report is not None:
        files |= _report(policy, log, data, arguments)
    present(arguments, table, facts, data, files=files, closing=closing + estimate_facts(policy.estimate))


def _of_labels(policy: LookupPolicy, log: Log, data: dict[str, Any], arguments: argparse.Namespace) -> Facts:
    """The fallback and any certificate, which also go into `data`."""
    facts = [("other states", f"a state that the log never acts in gets the action {policy.fallback!r}")]
    data["fallback"] = policy.fallback
    if arguments.reward_range:
        certificate = _certify(log, policy, arguments)
        facts += _bounds(certificate)
        data["certificate"] = {name: getattr(certificate, name) for name in _CERTIFIED}
    return facts


def _check_options(arguments: argparse.Namespace) -> None:
    """Finds what can be found before the work is done."""
    require_writable(arguments.out, arguments.log, arguments.score)
    as_gamma(arguments.gamma)
    if arguments.reward_range is None:
        refuse_options(arguments, ("value_range", "delta", "start"), "is for the bounds, which need --reward-range")
    if arguments.regressor not in ("auto", "knn"):
        refuse_options(arguments, ("neighbours",), "is for --regressor knn")
    outputs = [arguments.out, arguments.save]
    if arguments.save is not None:
        require_replaceable(arguments.save, arguments.log, arguments.score)
        if FORMATS.get(Path(arguments.save).suffix.lower()) == "CSV":
            raise InputError(f"{arguments.save}: --save writes no CSV; --out does. Give a name such as policy.jfqi.")
    if (folder := arguments.report) is not None:
        optional_import("matplotlib", "plot")
        if not next(path for path in (folder, *folder.resolve().parents) if path.exists()).is_dir():
            raise InputError(f"{folder} is not a folder; --report names the folder to write into.")
        outputs += [folder, *(folder / name for name in _REPORT)]
        for name in _REPORT if folder.exists() else ():
            require_replaceable(folder / name, arguments.log)
    targets = [Path(path).resolve() for path in outputs if path is not None]
    if twice := [target for target in targets if targets.count(target) > 1]:
        raise InputError(f"{twice[0]} would be written twice; give --out, --save and --report different names.")


def _scored(policy: FeaturePolicy, log: Log, scored: Scored | None) -> Columns:
    """The user's own state columns, of the log or of --score, with each row's action and value."""
    features = log.state if scored is None else scored.features
    cells = log.labels.state_columns.cells(features) if scored is None else scored.cells
    table: Columns = {f"state {name}" if name in ("action", "value") else name: own for name, own in cells.items()}
    return table | decided(policy, features)


def _report_names(has_features: bool) -> tuple[str, ...]:
    return (*_REPORT[:2], _REPORT[2 + has_features])


def _report(policy: Policy, log: Log, data: dict[str, Any], arguments: argparse.Namespace) -> Writers:
    source = Path(arguments.log).name
    if isinstance(policy, NetworkPolicy):
        sample = feature_page.sampled(log)
        columns = feature_page.by_column(policy, sample)
        figure = feature_page.page(policy, sample, columns, source)
    else:
        assert isinstance(policy, LookupPolicy)
        columns = table_page.by_state(policy)
        figure = table_page.page(policy, source)
    picture, numbers, table = (arguments.report / name for name in _report_names(log.has_features))
    arguments.report.mkdir(parents=True, exist_ok=True)
    return {
        picture: lambda draft: figure.savefig(draft, dpi=100, format="png"),
        numbers: lambda draft: draft.write_text(to_json(data) + "\n", "utf-8"),
        table: csv_writer(columns, arguments.verbatim)[0],
    }


def _progress(method: Method) -> str:
    endings = {
        "converged": "converged",
        "flat": "gave every state the same values, which the log contradicts,",
        "tied": "could not tell the actions apart in most states",
    }
    # A network never settles, so that is no shortfall.
    unsettled = "stopped" if method.regressor.endswith("network") else "stopped short of convergence"
    status = endings.get(method.status, unsettled)
    steps = "" if method.iterations is None else f" after {method.iterations:,} iteration(s)"
    return f"{method.regressor} at gamma {method.gamma:.10g}: {status}{steps}"


def _certify(log: Log, policy: Policy, arguments: argparse.Namespace) -> Certificate:
    require_faithful(log)
    if arguments.start is None and log.episode is None:
        raise InputError("The bounds need to know where episodes begin: give --start STATE, or --episode NAME.")
    if arguments.gamma == 1 and arguments.value_range is None:
        raise InputError("At gamma 1 the bounds need the range of any return: give --value-range LO HI.")
    return certify(
        log,
        arguments.gamma,
        policy,
        reward_range=tuple(arguments.reward_range),
        value_range=arguments.value_range and tuple(arguments.value_range),
        start=start_law(arguments.log, arguments.start, log.labels.states),
        delta=0.05 if arguments.delta is None else arguments.delta,
    )


_CERTIFIED = (
    *("delta", "lower", "upper", "optimal_upper", "suboptimality", "vacuous"),
    *("behaviour_lower", "behaviour_upper", "beats_behaviour"),
)


def _bounds(found: Certificate) -> Facts:
    def span(low: Any, high: Any) -> str:
        return f"{_rounded(low, decimal.ROUND_FLOOR)} to {_rounded(high, decimal.ROUND_CEILING)}"

    facts = [
        ("bounds", f"wrong with chance at most {found.delta:g}, if the state is Markov and the ranges are right"),
        ("true value", span(found.lower, found.upper) + "; the declared ranges alone say as much" * found.vacuous),
        (
            "suboptimality",
            f"at most {_rounded(found.suboptimality, decimal.ROUND_CEILING)}, among policies of the logged actions",
        ),
    ]
    if found.beats_behaviour is not None:
        verdict = "the policy is better" if found.beats_behaviour else "the policy is not shown to be better"
        facts.append(("logged behaviour", f"{span(found.behaviour_lower, found.behaviour_upper)}; {verdict}"))
    return facts


def _rounded(bound: float, direction: str) -> str:
    """Six digits, rounded outwards so that the printed bound still holds."""
    return f"{float(decimal.Context(6, direction).create_decimal(float(bound))):.6g}"
