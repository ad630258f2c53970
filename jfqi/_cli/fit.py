"""`jfqi fit`: a policy from a log file."""

import argparse
import dataclasses
import decimal
from typing import Any

import numpy as np

from jfqi._base import Array, InputError
from jfqi._base.checks import as_gamma
from jfqi._cli.inputs import LOG, add_reading_options, load_log, refuse_options
from jfqi._cli.policy import Columns, add_policy_options, labelled, present, require_writable
from jfqi._fqi.fitter import Learner
from jfqi._fqi.fqi import fqi
from jfqi._fqi.result import Fit
from jfqi._io.log import read_scored
from jfqi._io.model import start_law
from jfqi._io.summary import Log
from jfqi._model.counts import Counts, count
from jfqi._model.ranges import require_faithful
from jfqi._planning.planning import solve
from jfqi._trust.certificate import Certificate, certify
from jfqi.regressors import KNN, Kernel, Table

_MOST_ITERATIONS = 1_000_000
# Undiscounted values may never settle, and the user should learn so soon.
_MOST_UNDISCOUNTED_ITERATIONS = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="LOG", help="transitions, or steps in episodes")
    add_policy_options(parser)
    parser.add_argument("--iterations", type=int, metavar="K", help="stop after K fits (default: at convergence)")
    group = parser.add_argument_group("if states are features")
    group.add_argument("--score", metavar="FILE", help="the states to choose actions for (default: the log's own)")
    group.add_argument("--neighbours", type=int, metavar="K", help="average K neighbours (default: a kernel smoother)")
    group = parser.add_argument_group("if states are labels: bounds on the policy's true value")
    span: dict[str, Any] = {"type": float, "nargs": 2, "metavar": ("LO", "HI")}
    group.add_argument("--reward-range", **span, help="of any reward that can ever be paid")
    group.add_argument("--value-range", **span, help="of any return; needed at gamma 1")
    group.add_argument("--delta", type=float, help="the chance that the bounds are wrong (default: 0.05)")
    group.add_argument("--start", metavar="STATE", help="the first state (default: estimated from the episodes)")
    add_reading_options(parser, LOG)


def run(arguments: argparse.Namespace) -> None:
    require_writable(arguments.out, arguments.log, arguments.score)
    as_gamma(arguments.gamma)
    if arguments.reward_range is None:
        refuse_options(arguments, ("value_range", "delta", "start"), "is for the bounds, which need --reward-range")
    log = load_log(arguments)
    facts = log.summary.lines()
    data = dataclasses.asdict(log.summary) | {"columns": dict(log.summary.columns)}
    certificate = None
    if log.has_features:
        reason = "needs states that are labels, but these were read as features (see --states-are)"
        refuse_options(arguments, ("reward_range",), reason)
        policy, method = _fit_features(log, arguments)
    else:
        reason = "needs states that are features, but these were read as labels (see --states-are)"
        refuse_options(arguments, ("score", "neighbours"), reason)
        counts = count(log)
        actions, values, method = _fit_table(counts, arguments)
        policy = labelled(log.labels, actions, values, np.any(counts.visits, axis=1))
        if arguments.reward_range:
            certificate = _certify(log, actions, arguments)
    facts.append(("fit", f"{method['regressor']} at gamma {arguments.gamma:.10g}: {_progress(method)}"))
    data |= {"gamma": arguments.gamma, **method}
    if certificate is not None:
        facts += _bounds(certificate)
        data["certificate"] = {name: getattr(certificate, name) for name in _CERTIFIED}
    present(arguments, policy, facts, data)


def _fit_table(counts: Counts, arguments: argparse.Namespace) -> tuple[Array, Array, dict[str, Any]]:
    """Each state's action and value, and how the fit went."""
    if arguments.iterations is not None:
        fit = _iterate(Table(), counts, arguments)
        return fit.policy, fit.q.max(1), _method("table", fit)
    # The table converges to the optimum of the counted model. Policy iteration gets there in a few steps,
    # and at gamma 1 its policy ends its episodes, which a greedy one may not.
    solution = solve(Table().bind(counts, arguments.gamma).counted.mdp)
    return solution.policy, solution.v, {"regressor": "table", "status": "converged", "iterations": None}


def _fit_features(log: Log, arguments: argparse.Namespace) -> tuple[Columns, dict[str, Any]]:
    states = log.state
    if arguments.score is not None:
        states = read_scored(arguments.score, log.features, arguments.encoding, arguments.decimal)
    k = arguments.neighbours
    fit = _iterate(Kernel() if k is None else KNN(k), log, arguments)
    q = fit.predict(states)
    names = [f"state {name}" if name in ("action", "value") else name for name in log.features]
    policy: Columns = dict(zip(names, states.T.tolist(), strict=True))
    policy |= {"action": [log.actions[action] for action in q.argmax(1).tolist()], "value": q.max(1).tolist()}
    return policy, _method("kernel smoother" if k is None else f"{k} nearest neighbours", fit)


def _iterate(regressor: Learner, data: Log | Counts, arguments: argparse.Namespace) -> Fit:
    given = arguments.iterations is not None
    most = _MOST_ITERATIONS if arguments.gamma < 1 else _MOST_UNDISCOUNTED_ITERATIONS
    fit = fqi(regressor, data, arguments.gamma, arguments.iterations if given else most)
    if fit.status == "diverged":
        raise InputError("The values grow without bound. Mark the endings, or use a lower --gamma.")
    if fit.status != "converged" and not given:
        raise InputError(
            f"The values did not settle in {int(fit.steps):,} iterations. Use a lower --gamma, "
            "or take the values after a set number with --iterations."
        )
    return fit


def _method(regressor: str, fit: Fit) -> dict[str, Any]:
    return {"regressor": regressor, "status": str(fit.status), "iterations": int(fit.steps)}


def _progress(method: dict[str, Any]) -> str:
    status = "converged" if method["status"] == "converged" else "stopped short of convergence"
    return status if method["iterations"] is None else f"{status} after {method['iterations']:,} iteration(s)"


def _certify(log: Log, policy: Array, arguments: argparse.Namespace) -> Certificate:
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


def _bounds(found: Certificate) -> list[tuple[str, str]]:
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
