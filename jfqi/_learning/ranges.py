"""The declared ranges and the δ that a guarantee rests on."""

from typing import Any

import numpy as np

from jfqi._base import checks
from jfqi._base.precision import Array, as_array
from jfqi._model.data import Dataset

# A long sum of rewards may pass a declared end of its range by this share of the range.
ROUNDING = 1e-9


def as_range(name: str, value: Any) -> tuple[float, float]:
    ends = checks.as_numbers(name, value, np.float64)
    if ends.shape != (2,) or not np.isfinite(ends).all() or ends[0] > ends[1]:
        raise ValueError(f"{name} is {value!r}; it must be two finite numbers, (lowest, highest).")
    return float(ends[0]), float(ends[1])


def as_delta(delta: Any) -> float:
    value = checks.as_numbers("delta", delta, np.float64)
    if value.ndim or not 0 < value < 1:
        raise ValueError(f"delta is {delta!r}; it must be one number strictly between 0 and 1.")
    return float(value)


def require_rewards_within(data: Dataset, rewards: tuple[float, float]) -> Array:
    reward = as_array(data.reward)
    return checks.require(
        (reward >= rewards[0]) & (reward <= rewards[1]),
        lambda row: (
            f"reward[{row}] is {reward[row]}, outside reward_range {rewards}. "
            "Declare a range that holds every reward that can ever be paid."
        ),
    )


def require_faithful(data: Dataset) -> None:
    """Refuses a log from `read_log` whose summary shows that its endings cannot be taken at face value."""
    summary = getattr(data, "summary", None)
    if summary is not None and summary.assumed_terminal:
        raise ValueError(
            f"No bounds can be given: that {summary.assumed_terminal:,} state(s) never acted in are endings is only "
            "a guess. Confirm it with episode_ends='terminal', or deny it with episode_ends='cut'."
        )
    if summary is not None and summary.unusable_rows and summary.endings:
        raise ValueError(
            f"No bounds can be given: {summary.unusable_rows:,} step(s) lack a next state just because they did not "
            "end, so endings look likelier than they are. Log each cut episode's final state."
        )


def with_ending(span: tuple[float, float]) -> tuple[float, float]:
    """Widens a range of returns to hold 0, the value of an ending."""
    return min(span[0], 0.0), max(span[1], 0.0)


def range_of_returns(gamma: float, rewards: tuple[float, float] | None, value_range: Any) -> tuple[float, float]:
    """Where the return from any step on must lie, given the declared ranges of rewards and of returns."""
    low, high = -np.inf, np.inf
    if rewards is not None:
        steps = 1 / (1 - gamma) if gamma < 1 else np.inf
        low = rewards[0] if rewards[0] >= 0 else rewards[0] * steps
        high = rewards[1] if rewards[1] <= 0 else rewards[1] * steps
    if value_range is not None:
        declared = as_range("value_range", value_range)
        if declared[0] > high or declared[1] < low:
            raise ValueError(f"value_range is {declared}, but reward_range puts every return in {(low, high)}.")
        low, high = max(low, declared[0]), min(high, declared[1])
    if not np.isfinite(high - low):
        raise ValueError(
            f"At gamma {gamma:g} the range of the rewards does not bound a return. Use a lower gamma, or declare "
            "value_range=(lowest, highest), which must hold the return from any step on, under any policy."
        )
    return low, high
