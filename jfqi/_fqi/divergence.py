"""Telling a run that diverges, however slowly, from one that has not converged yet."""

import numpy as np

from jfqi._base import EPS, Flag, Scalar
from jfqi._base.precision import namespace
from jfqi._fqi.loop import Run
from jfqi._model.ranges import highest_return

# Growth of a residual by less than this share may be rounding.
_GROWTH = 1 + EPS**0.5
# Noisy fits overshoot the possible values a little, but not by this factor.
_FAR = 10
# Nor does a short spell of growth prove anything until they overshoot what the rewards can add by this factor.
_OVERSHOOT = 2
_SHORTEST_WINDOW = 3


@np.errstate(over="ignore")
def escapes(run: Run, size: Scalar, first_size: Scalar, reward_size: Scalar, gamma: Scalar) -> tuple[Flag, Flag]:
    """Whether values of this `size` are larger than exact backups could make them, while the residuals still grow.

    Also whether that is beyond doubt, since they grew at every late step to well past that, or are far too large.
    """
    xp = namespace(run.residuals, gamma)
    earned = xp.minimum(run.steps * reward_size, highest_return(reward_size, 0, gamma))
    ceiling = first_size + earned
    capacity = len(run.residuals)
    age = np.arange(capacity, dtype=np.int32)
    latest_first = run.residuals[(run.steps - 1 - age) % capacity]
    window = xp.maximum(xp.minimum(run.steps, capacity) // 4, _SHORTEST_WINDOW)
    late = xp.where(age < window, latest_first, 0)
    earlier = xp.where((age >= window) & (age < 2 * window), latest_first, 0)
    suspect = (run.steps >= 2 * window) & (size > ceiling) & (late.max() > _GROWTH * earlier.max())
    steady = ((age[1:] >= 2 * window) | (latest_first[:-1] > latest_first[1:])).all()
    return suspect, suspect & ((steady & (size > first_size + _OVERSHOOT * earned)) | (size > _FAR * ceiling))
