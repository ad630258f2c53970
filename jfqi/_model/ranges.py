"""The ranges of rewards and returns that a guarantee rests on."""

import numpy as np

from jfqi._base import Array, ArrayLike, Flag, InputError, Scalar, checks
from jfqi._base.errors import option
from jfqi._base.precision import as_array, namespace
from jfqi._model.data import Dataset

# A long sum of rewards may pass a declared end of its range by this share of the range.
ROUNDING = 1e-9


@np.errstate(over="ignore")
def highest_return(step: Scalar, ending: Scalar, gamma: Scalar) -> Array:
    """The most that a run can earn whose steps pay at most `step`, and whose last pays at most `ending`.

    Each further step moves the return towards step / (1 − γ), so the best run ends at once or never.
    """
    xp = namespace(step, ending, gamma)
    discounted = step / xp.where(gamma < 1, 1 - gamma, 1)
    for_ever = xp.where((gamma < 1) | (step == 0), discounted, xp.where(step > 0, np.inf, -np.inf))
    return xp.maximum(for_ever, ending)


def lowest_return(step: Scalar, ending: Scalar, gamma: Scalar) -> Array:
    """The mirror image of `highest_return`."""
    return 0 - highest_return(-step, -ending, gamma)


def as_range(name: str, value: ArrayLike) -> tuple[float, float]:
    ends = checks.as_numbers(name, value, np.float64)
    if ends.shape != (2,) or not np.isfinite(ends).all() or ends[0] > ends[1]:
        raise InputError(f"{name} is {value!r}; it must be two finite numbers, (lowest, highest).")
    return float(ends[0]), float(ends[1])


def require_rewards_within(data: Dataset, rewards: tuple[float, float]) -> Flag:
    reward = as_array(data.reward)
    return checks.require(
        (reward >= rewards[0]) & (reward <= rewards[1]),
        lambda row: (
            f"reward[{row}] is {reward[row]}, outside reward_range {rewards}. "
            "Declare a range that holds every reward that can ever be paid."
        ),
    )


def require_faithful(data: Dataset) -> None:
    if data.doubt:
        raise InputError(f"No bounds can be given: {data.doubt}")


def with_ending(span: tuple[float, float]) -> tuple[float, float]:
    """Widens a range of returns to hold 0, the value of an ending."""
    return min(span[0], 0.0), max(span[1], 0.0)


def range_of_returns(
    gamma: float, rewards: tuple[float, float] | None, declared: ArrayLike | None
) -> tuple[float, float]:
    """Where the return from any step on must lie, given the range of the rewards and a declared `value_range`."""
    least, most = rewards or (-np.inf, np.inf)
    low = float(lowest_return(least, least, gamma))
    high = float(highest_return(most, most, gamma))
    if declared is not None:
        span = as_range("value_range", declared)
        if span[0] > high or span[1] < low:
            raise InputError(f"value_range is {span}, but reward_range puts every return in {(low, high)}.")
        low = max(low, span[0])
        high = min(high, span[1])
    if not np.isfinite(high - low):
        raise InputError(
            f"At gamma {gamma:g} the range of the rewards does not bound a return. Use a lower gamma, or declare "
            f"{option('value_range', placeholder='…')}: the lowest and the highest return from any step on, "
            "under any policy."
        )
    return low, high
