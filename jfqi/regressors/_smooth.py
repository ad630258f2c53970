"""A small network whose units cannot die, the inputs that suit it, and its training."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, Bool, Float, Scalar, record
from jfqi._base.precision import namespace
from jfqi.regressors._features import product
from jfqi.regressors._network import Layers

_SAMPLE = 2**16
_FARTHEST = 4
_STRETCH = 1.5
# All but a fiftieth of a feature's distinct values, or but this many, lie within this many widths of its centre.
_SENTINELS = 3
_REACH = 8
_LEARNING_RATE = 0.01
# Past the planned steps, training goes on at this share of the first rate.
_LAST_RATE = 0.003
# How hard each feature's weights are pulled towards 0, beside the largest step that Adam takes.
_SPARSITY = 0.05


@record
class Squashed:
    """Each feature, held to the log's range, centred, and compressed by asinh. A constant becomes 0.

    Its centre and width are the median and twice the median deviation of its distinct values. So neither a heavy tail
    nor a sentinel, however common, flattens the ordinary values.
    """

    low: Float[Array, " d"]
    high: Float[Array, " d"]
    centre: Float[Array, " d"]
    width: Float[Array, " d"]

    @classmethod
    @np.errstate(over="ignore")
    def to(cls, points: Float[Array, "n d"]) -> Self:
        low, high = (np.asarray(end, np.float64) for end in (points.min(0), points.max(0)))
        sample = np.vstack([points[:: -(-len(points) // _SAMPLE)], low, high])
        values = [np.unique(column) for column in sample.T]
        centre = np.array([np.median(column) for column in values])
        width = np.array([_width(abs(column - middle)) for column, middle in zip(values, centre, strict=True)])
        return cls(low, high, centre, np.where(width > 0, width, 1))

    @np.errstate(over="ignore")
    def __call__(self, points: Float[Array, "m d"]) -> Float[Array, "m d"]:
        xp = namespace(self, points)
        scaled = (xp.clip(points, self.low[None], self.high[None]) - self.centre[None]) / self.width[None]
        return (_STRETCH * xp.clip(xp.arcsinh(scaled), -_FARTHEST, _FARTHEST)).astype(np.float32)


def _width(deviations: Float[np.ndarray, " k"]) -> float:
    """Where most values crowd together, as under a good controller, the others must not all end at the edge."""
    ordinary = np.sort(deviations)[: -max(len(deviations) // 50, _SENTINELS)]
    return max(2 * float(np.median(deviations)), ordinary.max(initial=0) / _REACH)


def is_far(points: Float[Array, "m d"]) -> Bool[Array, "m d"]:
    """Whether a squashed feature is as far out as any can be, as a sentinel is."""
    return np.abs(points) == _STRETCH * _FARTHEST


def forward(layers: Layers, points: Float[Array, "m d"]) -> Float[Array, "m _"]:
    return product(last_hidden(layers, points), layers[-1][0]) + namespace(layers, points).asarray(layers[-1][1])[None]


def last_hidden(layers: Layers, points: Float[Array, "m d"]) -> Float[Array, "m _"]:
    """Each hidden layer is scaled to a mean square of 1, and goes through SiLU."""
    xp = namespace(layers, points)
    for weight, bias in layers[:-1]:
        points = product(points, weight) + xp.asarray(bias)[None]
        points *= (xp.square(points).mean(1, keepdims=True) + np.float32(1e-5)) ** np.float32(-0.5)
        points = points * (1 + xp.tanh(points / 2)) / 2
    return points


def descend(
    loss: Callable[[Layers, Array], Array],
    layers: Layers,
    moments: Any,
    steps: tuple[Scalar, Scalar],
    planned: Scalar,
    *,
    learning_rate: Scalar = _LEARNING_RATE,
    sparsity: float = _SPARSITY,
) -> tuple[Layers, Any, Array]:
    """Adam on `loss(layers, step)` over a range of steps, and the mean loss. The rate falls along one cosine.

    Each step also shortens every feature's weights, as the group lasso does, so that irrelevant features drop out.
    """
    import optax

    def update(step: Array, state: tuple[Layers, Any, Array]) -> tuple[Layers, Any, Array]:
        layers, moments, total = state
        progress = jnp.minimum(step / planned, 1).astype(jnp.float32)
        rate = learning_rate * (_LAST_RATE + (1 + jnp.cos(np.float32(np.pi) * progress)) / 2)
        value, gradient = jax.value_and_grad(loss)(layers, step)
        updates, moments = optax.adam(rate).update(gradient, moments)
        (weight, bias), *others = optax.apply_updates(layers, updates)
        if sparsity:
            length = jnp.sqrt(jnp.square(weight).sum(1, keepdims=True))
            weight *= 1 - rate * sparsity / jnp.maximum(length, rate * sparsity)
        return [(weight, bias), *others], moments, total + value

    layers, moments, total = lax.fori_loop(*steps, update, (layers, moments, jnp.zeros((), jnp.float32)))
    return layers, moments, total / (steps[1] - steps[0])
