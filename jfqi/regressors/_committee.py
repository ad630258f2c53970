"""A fitted `CautiousMLP`: the mean of a few networks, less the charge on rare actions. It is a few plain arrays."""

import dataclasses
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base import Array, Bool, Float, Scalar, record
from jfqi._base.precision import namespace
from jfqi._model.bellman import mask_barred, state_values
from jfqi.regressors._network import BLOCK_ROWS, Layers
from jfqi.regressors._smooth import Squashed, forward
from jfqi.regressors._support import rarity

# An action's own output has this weight, and the state's the rest. Actions differ less than states do.
_OWN_SHARE = 0.25


def action_values(layers: Layers, points: Float[Array, "m d"]) -> Float[Array, "m A"]:
    outputs = forward(layers, points)
    return (1 - _OWN_SHARE) * outputs[:, :1] + _OWN_SHARE * outputs[:, 1:]


def gaps(q: Float[Array, "m A"], tried: Bool[Array, " A"]) -> Float[Array, "m A"]:
    """How far each action is below the best."""
    return state_values(q, tried[None])[:, None] - q


def narrowed(q: Float[Array, "m A"], tried: Bool[Array, " A"], share: Scalar) -> Float[Array, "m A"]:
    """The values, without the `share` of each gap that training added."""
    return q + share * gaps(q, tried)


def disagreement(votes: Float[Array, "m members A"], tried: Bool[Array, " A"]) -> Float[Array, "m 1"]:
    """The standard deviation, over the members, of how far each action is from a state's mean."""
    xp = namespace(votes, tried)
    # Squares of the raw values could overflow or underflow.
    unit = xp.maximum(abs(votes).max((1, 2), keepdims=True), np.finfo(votes.dtype).tiny)
    scaled = votes / unit
    advantages = scaled - xp.mean(scaled, 2, where=tried[None, None], keepdims=True)
    return unit[:, 0] * xp.sqrt(xp.mean(advantages.var(1), 1, where=tried[None], keepdims=True))


def soft_shares(q: Float[Array, "m A"], tried: Bool[Array, " A"], temperature: Array) -> Float[Array, "m A"]:
    """A softmax, which at a temperature of 0 is greedy."""
    below = gaps(q, tried)
    weights = mask_barred(jnp.where(below > 0, jnp.exp(-below / temperature), 1), tried, 0)
    return weights / weights.sum(1, keepdims=True)


def in_blocks(function: Callable[[Array], Array], points: Array) -> Array:
    """NumPy's temporaries then stay in the cache."""
    return np.concatenate([function(block) for block in np.array_split(points, len(points) // BLOCK_ROWS + 1)])


@record
class Committee:
    """A member's values are centre + spread × its layers' output, with narrowed gaps, less charge × rarity.

    Attributes:
        layers: Each array has a first axis for the members.
        scale: Each member's centre, spread and charge.
        narrowing: The share of each gap that training added, and that is taken off again.
        distrust: The charge grows by this many times the members' `disagreement` in the state.
    """

    squash: Squashed
    layers: Layers
    behaviour: Layers
    scale: Float[Array, "members 3"]
    narrowing: Scalar
    distrust: Scalar
    tried: Bool[Array, " A"]

    @property
    def width(self) -> int:
        return len(self.squash.low)

    @property
    def num_actions(self) -> int:
        return len(self.tried)

    def __call__(self, states: Float[Array, "m d"]) -> Float[Array, "m A"]:
        return in_blocks(self._mean, states) if namespace(self, states) is np else self._mean(states)

    def _mean(self, states: Array) -> Array:
        # In float32, a row's values would depend on its place in the block, and a near tie could go either way.
        return self.votes(self.squash(states).astype(np.float64)).mean(0)

    def votes(self, points: Float[Array, "m d"]) -> Float[Array, "members m A"]:
        """Each member's values at squashed states."""
        values = []
        for index, (centre, spread, _) in enumerate(self.scale):
            q = action_values(self.member(index), points)
            values.append(centre + spread * narrowed(q, self.tried, self.narrowing))
        votes = namespace(values).stack(values)
        charge = self.scale[:, 2, None, None] + self.distrust * disagreement(votes.swapaxes(0, 1), self.tried)[None]
        return mask_barred(votes - charge * rarity(self.behaviour, points)[None], self.tried)

    def member(self, index: int) -> Layers:
        return jax.tree.map(lambda part: part[index], self.layers)

    def arrays(self) -> dict[str, np.ndarray]:
        named = {"inputs": np.stack(dataclasses.astuple(self.squash)), "scale": self.scale, "tried": self.tried}
        for name, layers in (("q", self.layers), ("behaviour", self.behaviour)):
            for depth, (weight, bias) in enumerate(layers):
                named[f"{name}{depth}"] = np.concatenate([weight, bias[..., None, :]], -2)
        named |= {"narrowing": np.array([self.narrowing]), "distrust": np.array([self.distrust])}
        return {name: np.asarray(array) for name, array in named.items()}

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """The inverse of `arrays`. Each layer is its weights, with its bias as one more row."""
        inputs, scale = (arrays[name].astype(np.float64) for name in ("inputs", "scale"))
        narrowing, distrust = (np.float64(arrays[name].item()) for name in ("narrowing", "distrust"))
        tried = arrays["tried"].astype(bool)
        is_shaped = inputs.ndim == 2 and len(inputs) == 4 and scale.shape[1:] == (3,) and tried.ndim == 1
        is_sound = scale.size and np.isfinite(scale).all() and tried.any() and not np.isnan(inputs).any()
        if not (is_shaped and is_sound and 0 <= narrowing < 1 and 0 <= distrust < np.inf):
            raise ValueError("the network's inputs, scale or actions are malformed")

        def layers_of(name: str, members: tuple[int, ...], outputs: int) -> Layers:
            depth = max(sum(key.removeprefix(name).isdecimal() for key in arrays), 1)
            stacked = [np.atleast_2d(arrays[f"{name}{level}"].astype(np.float32)) for level in range(depth)]
            widths = [inputs.shape[1], *(layer.shape[-2] - 1 for layer in stacked[1:]), outputs]
            for layer, (before, after) in zip(stacked, pairwise(widths), strict=True):
                if layer.shape != (*members, before + 1, after) or not np.isfinite(layer).all():
                    raise ValueError(f"the layers of {name} do not fit together")
            return [(layer[..., :-1, :], layer[..., -1, :]) for layer in stacked]

        layers = layers_of("q", (len(scale),), 1 + len(tried))
        behaviour = layers_of("behaviour", (), len(tried))
        return cls(Squashed(*inputs), layers, behaviour, scale, narrowing, distrust, tried)
