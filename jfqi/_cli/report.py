"""An analysis as plain data, and the same data in plain words."""

import dataclasses
import math
import textwrap
from typing import Any

import numpy as np

from jfqi._cli.output import printable
from jfqi._model.mdp import MDP
from jfqi._theory.analysis import Analysis
from jfqi._theory.ladder import RUNGS
from jfqi._theory.report import at_most, number

_PATH_ENDS = 6


def facts(analysis: Analysis, mdp: MDP, *, name: str, members: int, origin: str, seed: int) -> dict[str, Any]:
    """What `--json` prints. `words` reads nothing else, so the two cannot disagree."""
    assumptions = analysis.assumptions
    coverage = assumptions.coverage
    fit = analysis.fit
    closure = assumptions.closure
    assert closure is not None
    reached = coverage.worst_state >= 0
    return {
        "verdict": analysis.verdict,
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
        "closed": closure.closed,
        "inherent_bellman_error": closure.error,
        "inherent_error_with_init": assumptions.inherent_error,
        "worst_member": closure.worst,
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
        "sharp_bound": analysis.sharp_bound,
        "sharp_vacuous": analysis.sharp_vacuous,
        "sharp": analysis.sharp and dataclasses.asdict(analysis.sharp),
        "sharp_refusal": analysis.sharp_refusal,
        "bound": analysis.bound,
        "discounted_bound": analysis.discounted_bound,
        "norm_bound": analysis.norm_bound,
        "residual_bound": analysis.residual_bound,
        "sup_bound": analysis.sup_bound,
        "worst_loss": analysis.worst_loss,
        "vacuous": analysis.vacuous,
        "rows_to_say_anything": analysis.rows_needed(float(analysis.worst_loss)) if analysis.worst_loss else math.inf,
        "refusals": analysis.refusals,
    }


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
        "The sharp guarantee, which needs no closure or coverage": _sharp(facts),
        "The textbook's proof, step by step (each line bounds the one above; only 9 can fail)": {
            f"{rung:>2}  {(at_most if rung > 8 else number)(value)}": RUNGS[rung]
            for rung, value in enumerate(facts["ladder"])
        },
    }
    lines = [_wrap("", line) for line in facts["verdict"].split("\n")]
    for title, entries in sections.items():
        if entries:
            lines += ["", title, *(_wrap(f"  {label:<15}", text) for label, text in entries.items())]
    return "\n".join(lines)


def _wrap(label: str, text: str) -> str:
    indents: dict[str, Any] = {"initial_indent": label, "subsequent_indent": " " * len(label)}
    return textwrap.fill(printable(text), 100, break_long_words=False, break_on_hyphens=False, **indents)


def _assumptions(facts: dict[str, Any]) -> dict[str, str]:
    coverage = facts["concentrability"]
    rewards, values = ("[{:.4g}, {:.4g}]".format(*facts[name]) for name in ("reward_range", "value_range"))
    error = f"the inherent Bellman error (squared) is {number(facts['inherent_bellman_error'])}"
    lower = number(coverage["lower"])
    upper = number(coverage["upper"])
    when = f"at time {coverage['worst_time']}" if coverage["worst_time"] >= 0 else "at a late time"
    worst = "" if coverage["worst_state"] is None else f", worst in state {coverage['worst_state']} {when}"
    return {
        "ranges": f"rewards lie in {rewards}, and values in {values}",
        "realizability": "holds: Q* is a member"
        if facts["realizable"]
        else f"fails: the nearest member is {number(facts['distance_to_class'])} from Q*",
        "closure": f"holds: every backup is a member; {error}"
        if facts["closed"]
        else f"fails: {error}, at member {facts['worst_member']}",
        "coverage": f"concentrability is {upper if lower == upper else f'between {lower} and {upper}'}{worst}; "
        f"discounted, at most {at_most(coverage['discounted']['upper'])}",
    }


def _outcome(facts: dict[str, Any]) -> dict[str, str]:
    cycle = int(facts["cycle_length"])
    errors = facts["errors"]
    ending = {0: "no repeat yet", 1: "a fixed point"}.get(cycle, f"a cycle of length {cycle}")
    fresh = list(map(str, dict.fromkeys(facts["path"].tolist())))
    shown = fresh if len(fresh) <= 2 * _PATH_ENDS else [*fresh[:_PATH_ENDS], "...", *fresh[-_PATH_ENDS:]]
    j = int(np.argmax(errors["total"]))
    return {
        "path": f"members {', '.join(shown)}: {ending} within {facts['iterations']:,} iterations",
        "step error": f"largest at iteration {j + 1}: {number(errors['total'][j])} (estimation "
        f"{number(errors['estimation'][j])}, approximation {number(errors['approximation'][j])}); "
        f"its bound is {at_most(facts['radius']['best'])}",
        "deviation": f"no fit's squared error is more than {at_most(facts['deviation'])} from its mean; "
        f"Hoeffding's bound is {at_most(facts['deviation_bound'])}",
        "suboptimality": f"{number(facts['suboptimality'])}: the policy is worth {facts['value']:.6g}, "
        f"and the best {facts['optimal_value']:.6g}",
    }


def _sharp(facts: dict[str, Any]) -> dict[str, str]:
    sharp = facts["sharp"]
    if sharp is None:
        return {}
    members = sharp["members"]
    last = f"member {members[0]}" if len(members) == 1 else f"one of {len(members):,} members"
    policy = "is optimal" if sharp["loss"] == 0 else f"loses at most {at_most(sharp['loss'])}"
    entries = {"last iterate": f"{last}, whose policy {policy}, except with probability {at_most(sharp['failure'])}"}
    if step := sharp["step"]:
        source = "the first iterate" if step["source"] < 0 else f"member {step['source']}"
        entries["main risk"] = (
            f"a step from {source} to member {step['member']} in place of {step['expected']}, "
            f"with probability at most {at_most(step['probability'])}"
        )
    return entries
