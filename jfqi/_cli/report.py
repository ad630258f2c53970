"""An analysis as plain data, and the same data in plain words."""

import dataclasses
import math
import textwrap
from typing import Any

import numpy as np

from jfqi import bounds
from jfqi._base import Scalar
from jfqi._cli.output import printable
from jfqi._model.mdp import MDP
from jfqi._theory.analysis import Analysis
from jfqi._theory.ladder import RUNGS, round_up

_PATH_ENDS = 6


def facts(analysis: Analysis, mdp: MDP, *, name: str, members: int, origin: str, seed: int) -> dict[str, Any]:
    """What `--json` prints. `words` reads nothing else, so the two cannot disagree."""
    assumptions = analysis.assumptions
    coverage = assumptions.coverage
    fit = analysis.fit
    reached = coverage.worst_state >= 0
    return {
        "model": name,
        "states": mdp.num_states,
        "actions": mdp.num_actions,
        "gamma": analysis.gamma,
        "members": members,
        "class": origin,
        "rows": analysis.n,
        "seed": seed,
        "iterations": fit.iterations,
        "delta": analysis.delta,
        "reward_range": assumptions.reward_range,
        "value_range": assumptions.value_range,
        "spread": assumptions.spread,
        "realizable": analysis.realizability.realizable,
        "distance_to_class": np.sqrt(analysis.realizability.distance),
        "closed": assumptions.closure.closed,
        "inherent_bellman_error": assumptions.closure.error,
        "inherent_error_with_init": assumptions.inherent_error,
        "worst_member": assumptions.closure.worst,
        "concentrability": {
            "lower": coverage.lower,
            "upper": coverage.upper,
            "state": dataclasses.asdict(coverage.state),
            "discounted": dataclasses.asdict(coverage.discounted),
            "worst_state": mdp.labels.states[coverage.worst_state] if reached else None,
            "worst_action": mdp.labels.actions[coverage.worst_action] if reached else None,
            "worst_time": coverage.worst_time,
            "horizon": coverage.horizon,
            "slack": coverage.slack,
        },
        "path": fit.path,
        "status": fit.status,
        "cycle_length": fit.cycle_length,
        "errors": dataclasses.asdict(analysis.errors),
        "radius": dataclasses.asdict(analysis.radius),
        "worst_error": analysis.worst_error,
        "deviation": analysis.deviation,
        "deviation_bound": analysis.deviation_bound,
        "optimal_value": analysis.optimal_value,
        "value": analysis.value,
        "suboptimality": analysis.suboptimality,
        "ladder": analysis.ladder,
        "rungs": RUNGS,
        "bound": analysis.bound,
        "discounted_bound": analysis.discounted_bound,
        "norm_bound": analysis.norm_bound,
        "residual_bound": analysis.residual_bound,
        "sup_bound": analysis.sup_bound,
        "worst_loss": analysis.worst_loss,
        "vacuous": analysis.vacuous,
        "rows_to_say_anything": _rows_to_say_anything(analysis),
        "refusals": analysis.refusals,
    }


def _rows_to_say_anything(analysis: Analysis) -> Scalar:
    known = analysis.assumptions
    if analysis.refusals or analysis.worst_loss == 0:
        return math.inf
    return bounds.rows_needed(
        analysis.worst_loss,
        known,
        spread=known.spread,
        inherent_error=known.inherent_error,
        concentrability=known.coverage.upper,
        gamma=analysis.gamma,
        iterations=analysis.fit.iterations,
        init_error=known.init_error,
        delta=analysis.delta,
        holds_init=known.holds_init,
    )


def headline(facts: dict[str, Any]) -> str:
    return f"FQI on {facts['model']}: gamma {facts['gamma']:g}, {facts['members']:,} members, {facts['rows']:,} rows"


def words(facts: dict[str, Any]) -> str:
    sections = {
        "Set-up": {
            "model": "{model}, with {states:,} states and {actions:,} actions; gamma {gamma:g}".format(**facts),
            "class": "{members:,} members {class}".format(**facts),
            "log": "{rows:,} independent rows, uniform over the allowed pairs (seed {seed})".format(**facts),
        },
        "Assumptions": _assumptions(facts),
        "What happened": _outcome(facts),
        "The proof, one inequality at a time (each line bounds the one above; only 9 can fail)": {
            f"{rung:>2}  {(_at_most if rung > 8 else _number)(value)}": RUNGS[rung]
            for rung, value in enumerate(facts["ladder"])
        },
    }
    lines = []
    for title, entries in sections.items():
        lines.append(title)
        lines += [_wrap(f"  {label:<15}", text) for label, text in entries.items()]
        lines.append("")
    return "\n".join([*lines, _wrap("", _verdict(facts))])


def _wrap(label: str, text: str) -> str:
    indents: dict[str, Any] = {"initial_indent": label, "subsequent_indent": " " * len(label)}
    return textwrap.fill(printable(text), 100, break_long_words=False, break_on_hyphens=False, **indents)


def _number(value: float) -> str:
    return "infinite" if math.isinf(value) else f"{value + 0.0:.3g}"


def _at_most(value: float) -> str:
    return _number(round_up(value))


def _assumptions(facts: dict[str, Any]) -> dict[str, str]:
    coverage = facts["concentrability"]
    rewards, values = ("[{:.4g}, {:.4g}]".format(*facts[name]) for name in ("reward_range", "value_range"))
    error = f"the inherent Bellman error (squared) is {_number(facts['inherent_bellman_error'])}"
    lower = _number(coverage["lower"])
    upper = _number(coverage["upper"])
    when = f"at time {coverage['worst_time']}" if coverage["worst_time"] >= 0 else "at a late time"
    worst = "" if coverage["worst_state"] is None else f", worst in state {coverage['worst_state']} {when}"
    return {
        "ranges": f"rewards lie in {rewards}, so values lie in {values}",
        "realizability": "holds: Q* is a member"
        if facts["realizable"]
        else f"fails: the nearest member is {_number(facts['distance_to_class'])} from Q*",
        "closure": f"holds: every backup is a member; {error}"
        if facts["closed"]
        else f"fails: {error}, at member {facts['worst_member']}",
        "coverage": f"concentrability is {upper if lower == upper else f'between {lower} and {upper}'}{worst}; "
        f"discounted, at most {_at_most(coverage['discounted']['upper'])}",
    }


def _outcome(facts: dict[str, Any]) -> dict[str, str]:
    cycle = int(facts["cycle_length"])
    errors = facts["errors"]
    ending = {0: "no repeat yet", 1: "a fixed point"}.get(cycle, f"a cycle of length {cycle}")
    fresh = list(map(str, dict.fromkeys(facts["path"].tolist())))
    shown = fresh if len(fresh) <= 2 * _PATH_ENDS else [*fresh[:_PATH_ENDS], "...", *fresh[-_PATH_ENDS:]]
    j = int(np.argmax(errors["total"]))
    return {
        "path": f"members {', '.join(shown)}: {ending} ({facts['iterations']:,} iterations)",
        "step error": f"largest at iteration {j + 1}: {_number(errors['total'][j])} (estimation "
        f"{_number(errors['estimation'][j])}, approximation {_number(errors['approximation'][j])}); "
        f"its bound is {_at_most(facts['radius']['best'])}",
        "deviation": f"no loss is more than {_at_most(facts['deviation'])} from its mean; "
        f"Hoeffding's bound is {_at_most(facts['deviation_bound'])}",
        "suboptimality": f"{_number(facts['suboptimality'])}: the policy is worth {facts['value']:.6g}, "
        f"and the best {facts['optimal_value']:.6g}",
    }


def _verdict(facts: dict[str, Any]) -> str:
    if facts["refusals"]:
        return f"No guarantee: {'; '.join(facts['refusals'])}. The exact quantities above still hold."
    span = _number(facts["worst_loss"])
    rows = facts["rows_to_say_anything"]
    claim = f"Guarantee: except with probability {facts['delta']:g}, the loss is at most {_at_most(facts['bound'])}."
    if not facts["vacuous"]:
        return f"{claim} It is not vacuous: the worst policy loses {span}."
    if facts["worst_loss"] == 0:
        mend = "Every policy is optimal."
    elif math.isinf(rows):
        mend = "No number of rows would mend that: it takes a class that is nearer to closed, or more iterations."
    else:
        mend = f"It would say more from {_at_most(rows)} rows on." if rows > facts["rows"] else ""
    return f"{claim} That is vacuous: the worst policy loses {span}. {mend}"
