"""Neural fitted Q-iteration. The whole run, gradient steps included, is one compiled loop."""

import dataclasses
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, checks, record, static
from jfqi._base.loops import map_blocks, take
from jfqi._base.precision import namespace
from jfqi._fqi.fitter import Learner, scramble
from jfqi._fqi.regression import RegressionFitter, Rows
from jfqi._model.data import Dataset
from jfqi.regressors._density import balanced_pool, wary_rows
from jfqi.regressors._features import Encoder, as_positive, prepare, product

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
    features: Any = None
    pessimism: float = 0.0

    def bind(self, data: Dataset, gamma: Array, policy: Any = None) -> RegressionFitter:
        gamma, seed = checks.as_gamma(gamma), checks.as_count("seed", self.seed, least=0)
        hidden = [checks.as_count("hidden", width) for width in np.atleast_1d(self.hidden)]
        rows, encoder = prepare(self.features, data, policy, scale=True)
        points, onward = (encoder(states).astype(np.float32) for states in (data.state, rows.next_state))
        rows = dataclasses.replace(rows, limits=_possible_returns(rows, gamma))
        rows = wary_rows(rows, points, onward, self.pessimism)
        batch_size, rng = min(checks.as_count("batch_size", self.batch_size), len(data)), np.random.default_rng(seed)
        solver = _MLPSolver(
            points,
            data.action,
            onward,
            balanced_pool(points) if self.balance and batch_size < len(data) else None,
            _first_layers(rng, [points.shape[1], *hidden, rows.num_actions]),
            rng.integers(2**32, size=2, dtype=np.uint32),
            np.float32(as_positive("learning_rate", self.learning_rate)),
            np.int32(min(checks.as_count("steps", self.steps), 2**31 - 1)),
            batch_size,
        )
        return RegressionFitter(solver, rows, gamma, partial(_NetworkQ, encoder=encoder))


def _possible_returns(rows: Rows, gamma: Array) -> Array:
    """The least and the greatest return of any run of the log's rewards, of which only the last may end it."""
    xp = namespace(gamma)

    def greatest(reward: Array) -> Array:
        ending = reward.max(where=rows.done, initial=-np.inf)
        if rows.done.all():
            return ending
        step = reward[~rows.done].max()
        with np.errstate(divide="ignore", over="ignore"):
            for_ever = step / (1 - gamma) if step else 0.0
        return xp.maximum(for_ever, ending)

    # f_k is a return of k steps, and f_0 is 0.
    return xp.stack([xp.minimum(-greatest(-rows.reward), 0), xp.maximum(greatest(rows.reward), 0)])


def _first_layers(rng: np.random.Generator, widths: list[int]) -> Layers:
    """He's scale, with the kinks spread over the inputs' range. The output starts as the zero function."""
    layers = [(rng.normal(size=shape) * (2 / shape[0]) ** 0.5, np.zeros(shape[1])) for shape in pairwise(widths)]
    layers[0] = layers[0][0], rng.uniform(-1, 1, widths[1])
    layers[-1] = 0 * layers[-1][0], 0 * layers[-1][1]
    return jax.tree.map(np.float32, layers)


def _forward(layers: Layers, points: Array) -> Array:
    xp = namespace(layers, points)
    for weight, bias in layers[:-1]:
        activation = product(points, weight) + xp.asarray(bias)[None]
        points = xp.where(activation < 0, 0, activation)
    return product(points, layers[-1][0]) + xp.asarray(layers[-1][1])[None]


@record
class _Network:
    """q = centre + spread × the layers' output. `moments` is Adam's state, and `key` draws the next batches."""

    layers: Layers
    centre: Array
    spread: Array
    moments: Any
    key: Array

    def __call__(self, points: Array) -> Array:
        return self.centre + self.spread * _forward(self.layers, points.astype(np.float32)).astype(np.float64)

    def rescaled(self, targets: Array) -> "_Network":
        """The same function, with its output layer in the units of these targets."""
        centre = targets.mean()
        # Squares of the raw targets could overflow or underflow.
        unit = jnp.where((targets != 0).any(), abs(targets).max(), 1)
        spread = jnp.maximum((targets / unit).std() * unit, _LEAST_SPREAD * abs(centre))
        spread = jnp.where(spread > 0, spread, 1)
        weight, bias = self.layers[-1]
        last = weight * self.spread / spread, (bias * self.spread + self.centre - centre) / spread
        # Before any fit there is no function to preserve, and the targets' mean is the better start.
        last = jax.tree.map(lambda part: jnp.where(self.spread > 0, part, 0).astype(jnp.float32), last)
        return dataclasses.replace(self, layers=[*self.layers[:-1], last], centre=centre, spread=spread)


@record
class _NetworkQ:
    network: _Network
    encoder: Encoder

    def __call__(self, states: Array) -> Array:
        return self.network(self.encoder(states))


@record
class _MLPSolver:
    points: Array
    action: Array
    onward: Array
    pool: Array
    first_layers: Layers
    first_key: Array
    learning_rate: Array
    steps: Array
    batch_size: int = static()

    def first(self) -> _Network:
        shapes = jax.eval_shape(_adam().init, self.first_layers)
        moments = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        return _Network(self.first_layers, np.float64(0), np.float64(0), moments, self.first_key)

    def fit(self, network: _Network, targets: Array) -> tuple[_Network, Array]:
        network = network.rescaled(targets)
        scaled = ((targets - network.centre) / network.spread).astype(jnp.float32)
        # One table, so that a batch is one gather of whole rows.
        table = jnp.column_stack([self.points, self.action.astype(jnp.float32), scaled])
        key = jax.random.wrap_key_data(network.key, impl="threefry2x32")
        offsets = jax.random.bits(key, (self.batch_size + 1, 2), jnp.uint32)

        def descend(step: Array, carry: tuple[Layers, Any]) -> tuple[Layers, Any]:
            layers, moments = carry
            batch = table if self.batch_size == len(table) else take(table, self._draw(offsets[1:], step))
            updates, moments = _adam().update(jax.grad(_loss)(layers, batch), moments)
            rate = self.learning_rate * (1 + jnp.cos(np.float32(np.pi) * step / self.steps)) / 2
            return jax.tree.map(lambda part, update: part - rate * update, layers, updates), moments

        layers, moments = lax.fori_loop(np.int32(0), self.steps, descend, (network.layers, network.moments))
        network = dataclasses.replace(network, layers=layers, moments=moments, key=offsets[0])
        return network, map_blocks(lambda points: network(points), _BLOCK_ROWS, self.onward)

    def _draw(self, offsets: Array, step: Array) -> Array:
        """A batch of row numbers. One hash of (random offset, step) is much cheaper than a fresh Threefry draw."""
        bits = scramble(lax.bitcast_convert_type(offsets, jnp.uint64), step.astype(jnp.uint64)) >> np.uint64(32)
        choices = len(self.points if self.pool is None else self.pool)
        drawn = ((bits * np.uint64(choices)) >> np.uint64(32)).astype(jnp.int32)
        return drawn if self.pool is None else take(self.pool, drawn)


def _adam() -> Any:
    import optax

    return optax.scale_by_adam()


def _loss(layers: Layers, batch: Array) -> Array:
    q = _forward(layers, batch[:, :-2])
    taken = batch[:, -2:-1] == jnp.arange(q.shape[1], dtype=jnp.float32)[None]
    return jnp.square(jnp.where(taken, q - batch[:, -1:], 0)).sum() / len(batch)
