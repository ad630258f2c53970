"""A fitted `CautiousMLP`: the mean of a few networks, less the charge on rare actions. It is a few plain arrays."""

import dataclasses
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Self

import jax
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
    """

    squash: Squashed
    layers: Layers
    behaviour: Layers
    scale: Float[Array, "members 3"]
    narrowing: Scalar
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
        rare = rarity(self.behaviour, points)
        votes = []
        for index, (centre, spread, charge) in enumerate(self.scale):
            q = action_values(self.member(index), points)
            votes.append(centre + spread * (q + self.narrowing * gaps(q, self.tried)) - charge * rare)
        return mask_barred(namespace(votes).stack(votes), self.tried)

    def member(self, index: int) -> Layers:
        return jax.tree.map(lambda part: part[index], self.layers)

    def arrays(self) -> dict[str, np.ndarray]:
        named = {"inputs": np.stack(dataclasses.astuple(self.squash)), "scale": self.scale, "tried": self.tried}
        for name, layers in (("q", self.layers), ("behaviour", self.behaviour)):
            for depth, (weight, bias) in enumerate(layers):
                named[f"{name}{depth}"] = np.concatenate([weight, bias[..., None, :]], -2)
        return {name: np.asarray(array) for name, array in (named | {"narrowing": [self.narrowing]}).items()}

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """The inverse of `arrays`. Each layer is its weights, with its bias as one more row."""
        inputs, scale, narrowing = (arrays[name].astype(np.float64) for name in ("inputs", "scale", "narrowing"))
        tried = arrays["tried"].astype(bool)
        is_shaped = inputs.ndim == 2 and len(inputs) == 4 and scale.shape[1:] == (3,) and tried.ndim == 1
        is_sound = scale.size and np.isfinite(scale).all() and tried.any() and not np.isnan(inputs).any()
        if not (is_shaped and is_sound and narrowing.shape == (1,) and 0 <= narrowing[0] < 1):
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
        return cls(Squashed(*inputs), layers, layers_of("behaviour", (), len(tried)), scale, narrowing[0], tried)
