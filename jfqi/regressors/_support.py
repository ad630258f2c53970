"""How well the log supports each action in a state: a network's guess at the behaviour's probabilities."""

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base import Array, Float, Int, Scalar
from jfqi._base.loops import bucket, pad_rows, take
from jfqi._base.precision import namespace
from jfqi.regressors._network import Layers, Pool, first_layers, first_moments, is_taken, split_key
from jfqi.regressors._smooth import descend, forward

BATCH_SIZE = 256
_HELD_OUT = 0.1
_MOST_HELD_OUT = 2**14
# A short run suits a noisy behaviour, and one this many times as long an intricate one.
_LONGER = 4
_MOST_STEPS = 5000
# No action counts as rarer than this.
_LEAST_CHANCE = 1e-4


def clone(points: Float[Array, "n d"], action: Int[Array, " n"], widths: list[int], rng: np.random.Generator) -> Layers:
    """Layers whose outputs are the logits of the behaviour.

    Some held-out rows choose the length of the run, and how far to draw the logits towards the actions' overall shares.
    So a network that has learned a random behaviour by heart says nothing.
    """
    order = rng.permutation(len(action)).astype(np.int32)
    held, used = np.split(order, [min(int(_HELD_OUT * len(order)), _MOST_HELD_OUT)])
    table = pad_rows(np.column_stack([points, action, action]).astype(np.float32), bucket(len(action)))
    key = rng.integers(2**32, size=2, dtype=np.uint32)
    start = first_layers(rng, widths)
    usual = np.log(np.bincount(action, minlength=widths[-1]) + _LEAST_CHANCE)

    def trained(steps: int) -> Layers:
        return jax.device_get(_train(start, first_moments(start), table, Pool.of(used), key, np.int32(steps)))

    def drawn(layers: Layers, trust: float) -> Layers:
        *hidden, (weight, bias) = layers
        return [*hidden, jax.tree.map(np.float32, (trust * weight, usual + trust * (bias - usual)))]

    def likelihood(layers: Layers) -> float:
        return float(_log_chances(forward(layers, points[held]))[np.arange(len(held)), action[held]].sum())

    steps = int(np.clip(7 * len(used) ** 0.5, 200, _MOST_STEPS))
    runs = map(trained, sorted({steps, min(_LONGER * steps, _MOST_STEPS)}))
    return max((drawn(layers, trust) for layers in runs for trust in np.linspace(0, 1, 11)), key=likelihood)


def chances(behaviour: Layers, points: Float[Array, "m d"]) -> Float[Array, "m A"]:
    """μ(a | s)."""
    xp = namespace(behaviour, points)
    return xp.exp(xp.maximum(_log_chances(forward(behaviour, points)), np.float32(np.log(_LEAST_CHANCE))))


def rarity(behaviour: Layers, points: Float[Array, "m d"]) -> Float[Array, "m A"]:
    """1 / √μ(a | s), less its least value in the state. The error of a mean grows in this way as its rows thin out."""
    inverse_root = 1 / namespace(behaviour, points).sqrt(chances(behaviour, points))
    return inverse_root - inverse_root.min(1, keepdims=True)


@jax.jit
def _train(layers: Layers, moments: object, table: Array, pool: Pool, key: Array, steps: Scalar) -> Layers:
    _, offsets = split_key(key, BATCH_SIZE)

    def loss(layers: Layers, step: Array) -> Array:
        batch = take(table, pool.draw(offsets, step))
        logs = _log_chances(forward(layers, batch[:, :-2]))
        return -jnp.where(is_taken(batch, logs.shape[1]), logs, 0).sum() / BATCH_SIZE

    return descend(loss, layers, moments, (np.int32(0), steps), steps)[0]


def _log_chances(logits: Float[Array, "m A"]) -> Float[Array, "m A"]:
    xp = namespace(logits)
    logits = logits - (logits if xp is np else jax.lax.stop_gradient(logits)).max(1, keepdims=True)
    return logits - xp.log(xp.exp(logits).sum(1, keepdims=True))
