"""Neural fitted Q-iteration. The whole run, gradient steps included, is one compiled loop."""

import dataclasses
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, ArrayLike, Float, Int, Scalar, checks, record, static
from jfqi._base.loops import bucket, map_blocks, pad_rows, take
from jfqi._base.precision import namespace
from jfqi._fqi.fitter import Learner, scramble
from jfqi._fqi.regression import RegressionFitter, RowBackup, Solver
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.policy import Policy
from jfqi._model.ranges import highest_return, lowest_return
from jfqi.regressors._density import balanced_pool, wary_backup
from jfqi.regressors._features import Encoded, Features, product

_BLOCK_ROWS = 4096
# Targets that hardly differ are scaled by this share of their mean, so that their noise is not magnified.
_LEAST_SPREAD = 0.01

Layers = list[tuple[Array, Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class MLP(Learner):
    """A float32 ReLU network with one output for each action, trained by Adam on standardised inputs and targets.

    Each fit starts from the last one's weights, and its learning rate falls to 0 along a cosine. Next values
    are clipped to the range of returns that the log's rewards allow.

    Args:
        hidden: The width of each hidden layer.
        steps: Gradient steps in each iteration.
        batch_size: Rows in each step, drawn with replacement. A log that is no longer is used whole.
        learning_rate: At the start of each iteration.
        seed: For the first weights and the batches.
        balance: Whether to draw rows from sparse regions of the log more often. Otherwise the network
            overlooks rare states, in which the rewards often lie.
        features: As in `KNN`.
        pessimism: As in `KNN`.
    """

    hidden: tuple[int, ...] = (64, 64)
    _: dataclasses.KW_ONLY
    steps: int = 500
    batch_size: int = 256
    learning_rate: float = 0.01
    seed: int = 0
    balance: bool = True
    features: Features = None
    pessimism: float = 0.0

    def bind(self, data: Dataset | Counts, gamma: ArrayLike, policy: Policy | None = None) -> RegressionFitter:
        gamma = checks.as_gamma(gamma)
        hidden = [checks.as_count("hidden", width) for width in np.atleast_1d(self.hidden)]
        batch_size = checks.as_count("batch_size", self.batch_size)
        rng = np.random.default_rng(checks.as_count("seed", self.seed, least=0))
        # Gradient steps need inputs of ordinary size.
        log = Encoded.of(data, policy, self.features, reach=1)
        log = log._replace(points=log.points.astype(np.float32), onward=log.onward.astype(np.float32))
        is_whole = len(log.action) <= batch_size
        pool = balanced_pool(log) if self.balance and not is_whole else np.arange(len(log.action), dtype=np.int32)
        solver = _Training(
            points=log.backup.pad(log.points),
            action=log.backup.pad(log.action, -1),
            onward=log.backup.pad(log.onward),
            pool=pad_rows(pool, bucket(len(pool))),
            pool_size=np.uint32(len(pool)),
            first_layers=_first_layers(rng, [log.points.shape[1], *hidden, log.backup.num_actions]),
            first_key=rng.integers(2**32, size=2, dtype=np.uint32),
            learning_rate=np.float32(checks.as_scalar("learning_rate", self.learning_rate, 0, ends=False)),
            steps=min(checks.as_count("steps", self.steps), 2**31 - 1),
            batch_size=None if is_whole else batch_size,
        )
        fitter = RegressionFitter.of(solver, wary_backup(log, self.pessimism), gamma, log.encoder)
        return dataclasses.replace(fitter, limits=_possible_returns(log.backup, gamma))


def _possible_returns(backup: RowBackup, gamma: Array) -> Float[Array, " 2"]:
    """The range of the returns of the log's rewards. It holds 0, since f_k is a return of k steps from f₀ = 0."""
    steps = np.append(backup.reward[~backup.done], 0)
    endings = np.append(backup.reward[backup.done], 0)
    low = lowest_return(steps.min(), endings.min(), gamma)
    high = highest_return(steps.max(), endings.max(), gamma)
    return namespace(gamma).stack([low, high])


def _first_layers(rng: np.random.Generator, widths: list[int]) -> Layers:
    """He's scale, with the kinks spread over the inputs' range. The output starts as the zero function."""
    layers = [(rng.normal(size=shape) * (2 / shape[0]) ** 0.5, np.zeros(shape[1])) for shape in pairwise(widths)]
    layers[0] = layers[0][0], rng.uniform(-1, 1, widths[1])
    layers[-1] = 0 * layers[-1][0], 0 * layers[-1][1]
    return jax.tree.map(np.float32, layers)


def _forward(layers: Layers, points: Float[Array, "m d"]) -> Float[Array, "m A"]:
    xp = namespace(layers, points)
    for weight, bias in layers[:-1]:
        activation = product(points, weight) + xp.asarray(bias)[None]
        points = xp.where(activation < 0, 0, activation)
    return product(points, layers[-1][0]) + xp.asarray(layers[-1][1])[None]


def _loss(layers: Layers, batch: Array) -> Array:
    """A row of the batch is a point, an action and a target."""
    q = _forward(layers, batch[:, :-2])
    taken = batch[:, -2:-1] == jnp.arange(q.shape[1], dtype=jnp.float32)[None]
    return jnp.square(jnp.where(taken, q - batch[:, -1:], 0)).sum() / len(batch)


@record
class _Network:
    """q = centre + spread × the layers' output. `moments` is Adam's state, and `key` draws the next batches."""

    layers: Layers
    centre: Scalar
    spread: Scalar
    moments: Any
    key: Array

    def __call__(self, points: Array) -> Float[Array, "m A"]:
        return self.centre + self.spread * _forward(self.layers, points.astype(np.float32)).astype(np.float64)

    def rescaled(self, targets: Float[Array, " n"], is_row: Array) -> "_Network":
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


@record
class _Training(Solver[_Network]):
    """The padding's action is -1. Batches are drawn from the first `pool_size` row numbers of `pool`."""

    points: Float[Array, "n d"]
    action: Int[Array, " n"]
    onward: Float[Array, "n d"]
    pool: Int[Array, " _"]
    pool_size: np.uint32
    first_layers: Layers
    first_key: Array
    learning_rate: Scalar
    steps: int = static()
    batch_size: int | None = static()

    is_traceable = True

    def first(self) -> _Network:
        import optax

        shapes = jax.eval_shape(optax.adam(self.learning_rate).init, self.first_layers)
        moments = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        return _Network(self.first_layers, np.float64(0), np.float64(0), moments, self.first_key)

    def fit(self, model: _Network, targets: Array) -> tuple[_Network, Array]:
        import optax

        network = model.rescaled(targets, self.action >= 0)
        scaled = ((targets - network.centre) / network.spread).astype(jnp.float32)
        # One table, so that a batch is one gather of whole rows.
        table = jnp.column_stack([self.points, self.action.astype(jnp.float32), scaled])
        key = jax.random.wrap_key_data(jnp.asarray(model.key), impl="threefry2x32")
        offsets = jax.random.bits(key, ((self.batch_size or 0) + 1, 2), jnp.uint32)
        schedule = optax.cosine_decay_schedule(self.learning_rate, self.steps)

        def descend(step: Array, network: _Network) -> _Network:
            batch = table if self.batch_size is None else take(table, self._draw(offsets[1:], step))
            adam = optax.adam(schedule(step.astype(jnp.float32)))
            updates, moments = adam.update(jax.grad(_loss)(network.layers, batch), network.moments)
            return dataclasses.replace(network, layers=optax.apply_updates(network.layers, updates), moments=moments)

        network = dataclasses.replace(network, key=offsets[0])
        network = lax.fori_loop(np.int32(0), np.int32(self.steps), descend, network)
        return network, map_blocks(lambda points: network(points), _BLOCK_ROWS, self.onward)

    def function(self, model: _Network) -> _Network:
        return model

    def _draw(self, offsets: Array, step: Array) -> Int[Array, " batch"]:
        """Row numbers. One hash of (random offset, step) is much cheaper than a fresh Threefry draw."""
        bits = scramble(lax.bitcast_convert_type(offsets, jnp.uint64), step.astype(jnp.uint64)) >> np.uint64(32)
        return take(self.pool, ((bits * self.pool_size) >> np.uint64(32)).astype(jnp.int32))
