"""What the neural regressors share: first weights, batches, and an output layer in the units of the targets."""

import dataclasses
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, Float, Int, Scalar, record, static
from jfqi._base.loops import bucket, pad_rows, take
from jfqi._base.precision import namespace
from jfqi._fqi.fitter import scramble
from jfqi._fqi.regression import RowBackup
from jfqi._model.ranges import highest_return, lowest_return

BLOCK_ROWS = 4096
# Targets that hardly differ are scaled by this share of their mean, so that their noise is not magnified.
_LEAST_SPREAD = 0.01

type Layers = list[tuple[Array, Array]]


def possible_returns(backup: RowBackup, gamma: Array) -> Float[Array, " 2"]:
    """The range of the returns of the log's rewards. It holds 0, since f_k is a return of k steps from f₀ = 0."""
    steps = np.append(backup.reward[~backup.done], 0)
    endings = np.append(backup.reward[backup.done], 0)
    low = lowest_return(steps.min(), endings.min(), gamma)
    high = highest_return(steps.max(), endings.max(), gamma)
    return namespace(gamma).stack([low, high])


def first_layers(rng: np.random.Generator, widths: list[int]) -> Layers:
    """He's scale, with the kinks spread over the inputs' range. The output starts as the zero function."""
    layers = [(rng.normal(size=shape) * (2 / shape[0]) ** 0.5, np.zeros(shape[1])) for shape in pairwise(widths)]
    layers[0] = layers[0][0], rng.uniform(-1, 1, widths[1])
    layers[-1] = 0 * layers[-1][0], 0 * layers[-1][1]
    return jax.tree.map(np.float32, layers)


def first_moments(layers: Layers) -> Any:
    """Adam's state, made without compiling anything."""
    import optax

    shapes = jax.eval_shape(optax.adam(1.0).init, layers)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def squared_error(q: Float[Array, "m A"], batch: Array, weight: Array | float = 1.0) -> Array:
    """A row of the batch is a point, an action and a target."""
    return (weight * jnp.square(jnp.where(is_taken(batch, q.shape[1]), q - batch[:, -1:], 0))).sum() / len(batch)


def is_taken(batch: Array, num_actions: int) -> Array:
    return batch[:, -2:-1] == jnp.arange(num_actions, dtype=jnp.float32)[None]


@record
class Network:
    """q = centre + spread × the layers' output. `moments` is Adam's state, and `key` draws the next batches."""

    layers: Layers
    centre: Scalar
    spread: Scalar
    moments: Any
    key: Array
    forward: Callable[[Layers, Array], Array] = static()

    @classmethod
    def of(cls, layers: Layers, key: Array, forward: Callable[[Layers, Array], Array]) -> Network:
        return cls(layers, np.float64(0), np.float64(0), first_moments(layers), key, forward)

    def __call__(self, points: Array) -> Float[Array, "m A"]:
        return self.centre + self.spread * self.forward(self.layers, points.astype(np.float32)).astype(np.float64)

    def rescaled(self, targets: Float[Array, " n"], is_row: Array | None) -> Network:
        """The same function, with its output layer in the units of these targets."""
        centre = jnp.mean(targets, where=is_row)
        # Squares of the raw targets could overflow or underflow.
        unit = jnp.where((targets != 0).any(), jnp.abs(targets).max(), 1)
        spread = jnp.maximum(jnp.std(targets / unit, where=is_row) * unit, _LEAST_SPREAD * abs(centre))
        spread = jnp.where(spread > 0, spread, 1)
        weight, bias = self.layers[-1]
        last = weight * self.spread / spread, (bias * self.spread + self.centre - centre) / spread
        # Before any fit there is no function to preserve, and the targets' mean is the better start.
        last = jax.tree.map(lambda part: jnp.where(self.spread > 0, part, 0).astype(jnp.float32), last)
        return dataclasses.replace(self, layers=[*self.layers[:-1], last], centre=centre, spread=spread)

    def table(self, points: Array, action: Array, targets: Array) -> Float[Array, "n _"]:
        """The rows that batches are made of. In one table, a batch is one gather."""
        scaled = ((targets - self.centre) / self.spread).astype(jnp.float32)
        return jnp.column_stack([points, action.astype(jnp.float32), scaled])


@record
class Pool:
    """Batches are drawn from the first `size` of these row numbers."""

    rows: Int[Array, " _"]
    size: np.uint32

    @classmethod
    def of(cls, rows: Int[Array, " _"]) -> Pool:
        return cls(pad_rows(rows, bucket(len(rows))), np.uint32(len(rows)))

    def draw(self, offsets: Array, step: Array) -> Int[Array, " batch"]:
        """One hash of (random offset, step) is much cheaper than a fresh Threefry draw."""
        bits = scramble(lax.bitcast_convert_type(offsets, jnp.uint64), step.astype(jnp.uint64)) >> np.uint64(32)
        return take(self.rows, ((bits * self.size) >> np.uint64(32)).astype(jnp.int32))


def split_key(key: Array, batch_size: int) -> tuple[Array, Array]:
    """The next key, and the offsets for `Pool.draw`."""
    key = jax.random.wrap_key_data(jnp.asarray(key), impl="threefry2x32")
    bits = jax.random.bits(key, (batch_size + 1, 2), jnp.uint32)
    return bits[0], bits[1:]
