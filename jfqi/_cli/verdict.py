"""An estimate in words that a person can act on."""

import dataclasses
import math
from typing import Any

from jfqi._learn.verdict import Estimate

type Facts = list[tuple[str, str]]

ASSUMPTIONS = (
    "no log can check that the state holds all that drove the logged actions and their outcomes, "
    "or that the future will be like the log"
)
HEADLINES = {
    "better": "better than the logged behaviour",
    "worse": "worse than the logged behaviour",
    "not shown": "not shown to be better or worse than the logged behaviour",
}


def estimate_data(found: Estimate) -> dict[str, Any]:
    return {"estimate": dataclasses.asdict(found), "verdict": found.verdict, "assumptions": ASSUMPTIONS}


def estimate_facts(found: Estimate) -> Facts:
    """The numbers that the log supports, and then the assumptions and the verdict."""
    facts = [("estimate", f"none: {found.reason}" if found.reason else f"{confidence(found)}; not a guarantee")]
    rows = {
        "policy's value": (found.value, found.lower, found.upper),
        "behaviour's value": (found.behaviour, found.behaviour_lower, found.behaviour_upper),
        "gain": (found.gain, found.gain_lower, found.gain_upper),
    }
    facts += [(heading, interval(*numbers)) for heading, numbers in rows.items() if not math.isnan(numbers[0])]
    if not math.isnan(found.unsupported):
        facts.append(("unsupported", f"{found.unsupported:.1%} of the policy's visits lack rows for its action"))
    return [*facts, ("assumptions", ASSUMPTIONS), ("verdict", HEADLINES[found.verdict])]


def confidence(found: Estimate) -> str:
    return f"mean return from the {found.start}, with {100 - 100 * found.delta:g}% intervals"


def interval(value: float, lower: float, upper: float) -> str:
    """Rounded where the interval's width has its second digit, or else to six digits."""
    form = ".6g"
    width = upper - lower
    if max(1e-5 * abs(value), 1e-5) < width < 1e9:
        form = f"z,.{max(1 - math.floor(math.log10(width)), 0)}f"
    return f"{value:{form}} ({lower:{form}} to {upper:{form}})"
