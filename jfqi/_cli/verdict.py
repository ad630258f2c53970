"""An estimate in words that a person can act on."""

import dataclasses
import math
from typing import Any

from jfqi._learn.estimate import Estimate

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


def estimate_facts(found: Estimate) -> list[tuple[str, str]]:
    """The numbers that the log supports, and then the assumptions and the verdict."""
    facts = [("estimate", f"none: {found.reason}" if found.reason else f"{confidence(found)}; not a guarantee")]
    rows = {
        "policy's value": (found.value, found.lower, found.upper),
        "behaviour's value": (found.behaviour, found.behaviour_lower, found.behaviour_upper),
        "gain": (found.gain, found.gain_lower, found.gain_upper),
    }
    facts += [(heading, interval(*numbers)) for heading, numbers in rows.items() if not math.isnan(numbers[0])]
    if not math.isnan(found.unsupported):
        facts.append(("unsupported", f"{found.unsupported:.1%} of the policy's visits have no row for its action"))
    return [*facts, ("assumptions", ASSUMPTIONS), ("verdict", HEADLINES[found.verdict])]


def confidence(found: Estimate) -> str:
    return f"mean return from the {found.start}, with {100 - 100 * found.delta:g}% intervals"


def interval(value: float, lower: float, upper: float) -> str:
    """With digits enough to tell the ends apart."""
    size = max(abs(lower), abs(upper))
    digits = 3
    if 0 < upper - lower < math.inf:
        digits = min(max(math.ceil(math.log10(size / (upper - lower))) + 2, math.floor(math.log10(size)) + 1, 3), 7)
    return f"{value + 0:.{digits}g} ({lower:.{digits}g} to {upper:.{digits}g})"
