"""The size of the stacks that the builders will make."""

import math

MAX_ENTRIES = 2**29


def require_stack_fits(log_members: float, shape: tuple[int, int], mend: str) -> None:
    """The number of members comes as its logarithm, since it can have thousands of digits."""
    if log_members > math.log((MAX_ENTRIES + 0.5) / math.prod(shape)):
        digits = log_members / math.log(10)
        members = f"{round(math.exp(log_members)):,}" if digits < 12 else f"about 10^{digits:,.0f}"
        raise ValueError(
            f"A stack of {members} members of shape {shape} is over the limit of {MAX_ENTRIES:,} entries. {mend}"
        )
