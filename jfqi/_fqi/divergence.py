"""Telling a run that diverges, however slowly, from one that has not converged yet."""

import jax
import jax.numpy as jnp

from jfqi._base import EPS, Array
from jfqi._fqi.loop import Run

# Growth of a residual by less than this share may be rounding.
_GROWTH = 1 + EPS**0.5
# Noisy fits overshoot the possible values a little, but not by this factor.
_FAR = 10
_SHORTEST_WINDOW = 3


@jax.jit
def escapes(run: Run, values: Array, reward_size: Array, gamma: Array, first_size: Array) -> tuple[Array, Array]:
    """Whether the values are larger than exact backups could make them and the residuals still grow; and
    whether that is beyond doubt, since they grew at every late step or the values are far too large.
    """
    ceiling = first_size + reward_size * jnp.minimum(run.steps, 1 / (1 - gamma))
    size, capacity = jnp.abs(values).max(), len(run.residuals)
    age = jnp.arange(capacity, dtype=jnp.int32)
    latest_first = run.residuals[(run.steps - 1 - age) % capacity]
    window = jnp.maximum(jnp.minimum(run.steps, capacity) // 4, _SHORTEST_WINDOW)
    late, earlier = age < window, (age >= window) & (age < 2 * window)
    growing = jnp.where(late, latest_first, 0).max() > _GROWTH * jnp.where(earlier, latest_first, 0).max()
    steady = (~(late | earlier)[1:] | (latest_first[:-1] > latest_first[1:])).all()
    suspect = (run.steps >= 2 * window) & (size > ceiling) & growing
    return suspect, suspect & (steady | (size > _FAR * ceiling))
