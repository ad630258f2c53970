"""Whether FQI must converge, told before it runs."""

from typing import Any

import numpy as np

from jfqi._base import Array, InputError
from jfqi._base.precision import in_float64
from jfqi.regressors._averagers import KNN, Kernel
from jfqi.regressors._linear import Linear
from jfqi.regressors._table import Table

MAX_GAIN_COST = 2**42


@in_float64
def contraction(regressor: Any, data: Any, gamma: Array) -> float:
    """A factor c with sup |step(f) − step(g)| ≤ c sup |f − g| over the log's next states, for all f and g.

    Below 1, FQI converges from every start, with or without `policy`. At 1 or above it may or may not.
    The table and the averagers have c = γ. For `Linear`, c is γ times the largest sum of absolute weights that a
    fitted value puts on the targets, which takes n² d operations. For any other regressor it is inf.

    >>> import jfqi
    >>> log, features = jfqi.problems.two_state_divergence()
    >>> round(contraction(Linear(features), log, 0.9), 9), contraction(KNN(1), log, 0.9)
    (1.08, 0.9)
    """
    if not isinstance(regressor, Table | KNN | Kernel | Linear):
        return np.inf
    fitter: Any = regressor.bind(data, gamma)
    if np.isfinite(fitter.rules.contraction):
        return float(fitter.rules.contraction)
    if fitter.linear.gain_cost > MAX_GAIN_COST:
        raise InputError(
            f"The check would take n² d = {fitter.linear.gain_cost:.1e} operations, over the limit of "
            f"{MAX_GAIN_COST:.1e}. Run fqi, which reports divergence, or use an averager."
        )
    return float(fitter.gamma * fitter.linear.gain())
