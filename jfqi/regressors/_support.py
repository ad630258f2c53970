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
# No action counts as rarer than this.
_LEAST_CHANCE = 1e-4


def clone(points: Float[Array, "n d"], action: Int[Array, " n"], widths: list[int], rng: np.random.Generator) -> Layers:
    """Layers whose outputs are the logits of the behaviour.

    They are drawn towards the actions' overall shares by as much as suits some held-out rows. So a network that has
    learned a random behaviour by heart says nothing.
    """
    order = rng.permutation(len(action)).astype(np.int32)
    held, used = np.split(order, [min(int(_HELD_OUT * len(order)), _MOST_HELD_OUT)])
    table = pad_rows(np.column_stack([points, action, action]).astype(np.float32), bucket(len(action)))
    steps = np.int32(np.clip(7 * len(used) ** 0.5, 200, 5000))
    key = rng.integers(2**32, size=2, dtype=np.uint32)
    start = first_layers(rng, widths)
    *hidden, (weight, bias) = jax.device_get(_train(start, first_moments(start), table, Pool.of(used), key, steps))
    usual = np.log(np.bincount(action, minlength=widths[-1]) + _LEAST_CHANCE)
    lead = forward([*hidden, (weight, bias)], points[held]) - usual
    trusts = np.linspace(0, 1, 11)
    fits = [_log_chances(usual + trust * lead)[np.arange(len(held)), action[held]].sum() for trust in trusts]
    trust = trusts[np.argmax(fits)]
    return [*hidden, (np.asarray(trust * weight, np.float32), np.asarray(usual + trust * (bias - usual), np.float32))]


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
