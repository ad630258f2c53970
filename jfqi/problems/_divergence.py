"""The smallest log on which least-squares FQI diverges."""

import numpy as np

from jfqi._base import Array
from jfqi._model.data import Dataset


def two_state_divergence() -> tuple[Dataset, Array]:
    """Tsitsiklis and Van Roy's example: a log of two rows, and the features `[[1], [2]]` of its two states.

    Both states move to the second and pay 0, so Q* = 0 lies in the class. Yet each least-squares fit multiplies
    the weight by 6γ/5. The zero function is a fixed point; pass the features as `init` to start from weight 1.
    """
    data = Dataset(state=np.arange(2), action=np.zeros(2, int), reward=np.zeros(2), next_state=np.ones(2, int))
    return data, np.array([[1.0], [2.0]])
