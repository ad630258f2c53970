"""Neural fitted Q-iteration that keeps to the actions which the log supports."""

import dataclasses
import math
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from jfqi._base import Array, ArrayLike, Bool, Float, InputError, Int, Scalar, checks, record
from jfqi._base.loops import map_blocks, take
from jfqi._base.precision import namespace
from jfqi._fqi.fitter import Learner
from jfqi._fqi.regression import Chain, FeatureQ, RegressionFitter, RowBackup, Solver, as_rows
from jfqi._fqi.result import Fit
from jfqi._model.bellman import mask_barred
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.policy import Policy
from jfqi.regressors._density import balanced_pool
from jfqi.regressors._features import require_size
from jfqi.regressors._network import (
    BLOCK_ROWS,
    Layers,
    Network,
    Pool,
    first_layers,
    possible_returns,
    split_key,
    squared_error,
)
from jfqi.regressors._smooth import Squashed, descend, forward
from jfqi.regressors._support import BATCH_SIZE, clone, rarity

# An action's own output has this weight, and the state's the rest. Actions differ less than states do.
_OWN_SHARE = 0.25
# A log of this many rows gets the charge of one residual for each unit of rarity, and none gets more than twice that.
_CHARGED_ROWS = 45_000
_MOST_CHARGE = 2
# Even an exact fit leaves ties to the behaviour.
_LEAST_RESIDUAL = 1e-3
_ITERATIONS = (100, 3000)
_LEAST_STEPS = 20


@dataclasses.dataclass(frozen=True, eq=False)
class CautiousMLP(Learner):
    """A network for Q, less a charge on actions that the behaviour seldom took there. `learn` uses it for features.

    The charge is the fit's own root mean square residual times 1 / √(n μ(a | s)), up to a constant, so it has the units
    of the rewards and fades as the log grows. A second network estimates μ. One learning rate falls over the whole
    run, so give `fqi` the number of iterations that `iterations` returns.

    Args:
        hidden: The width of each hidden layer, in both networks.
        steps: Gradient steps in the whole run.
        caution: Multiplies the charge.
        seed: For the first weights and the batches.
    """

    hidden: tuple[int, ...] = (64, 64)
    _: dataclasses.KW_ONLY
    steps: int = 15_000
    caution: float = 1.0
    seed: int = 0

    @staticmethod
    def iterations(data: Dataset, gamma: float) -> int:
        """Enough for γ^k to fall to 5%, or to last five mean episodes if that is less; from 100 to 3,000."""
        episodes = 5 * len(data) / max(data.done.sum(), 1)
        return math.ceil(np.clip(min(episodes, 3 / max(1 - gamma, 1e-9)) - 1e-6, *_ITERATIONS))

    def bind(self, data: Dataset | Counts, gamma: ArrayLike, policy: Policy | None = None) -> RegressionFitter:
        gamma = checks.as_gamma(gamma)
        data = as_rows(data)
        checks.require_concrete("CautiousMLP plans its run from gamma", gamma)
        if not data.has_features:
            raise InputError("CautiousMLP needs states that are features. For labels, use `learn`, Table() or MLP().")
        hidden = [checks.as_count("hidden", width) for width in np.atleast_1d(self.hidden)]
        # A policy that is evaluated chooses nothing, so it is not charged.
        caution = checks.as_scalar("caution", self.caution, 0) * (policy is None)
        rng = np.random.default_rng(checks.as_count("seed", self.seed, least=0))
        iterations = self.iterations(data, float(gamma))
        steps = np.clip(checks.as_count("steps", self.steps) // iterations, _LEAST_STEPS, 2**30 // iterations)
        backup = RowBackup.of(data, policy)
        require_size(*data.state.shape)
        squash = Squashed.to(np.concatenate([data.state, backup.next_state]))
        points = squash(data.state)
        onward = squash(backup.next_state)
        widths = [points.shape[1], *hidden]
        behaviour = clone(points, data.action, [*widths, backup.num_actions], rng)
        key = rng.integers(2**32, size=2, dtype=np.uint32)
        solver = _Training(
            points=backup.pad(points),
            action=backup.pad(data.action, -1),
            onward=backup.pad(onward),
            onward_rarity=backup.pad(_in_blocks(partial(rarity, behaviour), onward)),
            pool=Pool.of(balanced_pool(points, np.zeros(len(points), bool), power=1)),
            start=Network.of(first_layers(rng, [*widths, 1 + backup.num_actions]), key, _action_values),
            squash=squash,
            behaviour=behaviour,
            tried=backup.tried,
            charge=np.float64(caution * min((_CHARGED_ROWS / len(data)) ** 0.5, _MOST_CHARGE)),
            steps=np.int32(steps),
            planned=np.int32(steps * iterations),
        )
        return dataclasses.replace(RegressionFitter.of(solver, backup, gamma), limits=possible_returns(backup, gamma))


def _action_values(layers: Layers, points: Float[Array, "m d"]) -> Float[Array, "m A"]:
    outputs = forward(layers, points)
    return (1 - _OWN_SHARE) * outputs[:, :1] + _OWN_SHARE * outputs[:, 1:]


def _in_blocks(function: "partial[Array]", points: Array) -> Array:
    """NumPy's temporaries then stay in the cache."""
    if namespace(function.args, points) is not np:
        return function(points)
    return np.concatenate([function(block) for block in np.array_split(points, len(points) // BLOCK_ROWS + 1)])


@record
class CautiousQ:
    """A fitted `CautiousMLP`: centre + spread × the `layers`' output − charge × rarity. `scale` holds those three."""

    squash: Squashed
    layers: Layers
    behaviour: Layers
    scale: Float[Array, " 3"]
    tried: Bool[Array, " A"]

    @property
    def width(self) -> int:
        return len(self.squash.low)

    @property
    def num_actions(self) -> int:
        return len(self.tried)

    def __call__(self, states: Float[Array, "m d"]) -> Float[Array, "m A"]:
        return _in_blocks(partial(CautiousQ._on_block, self), states)

    def _on_block(self, states: Array) -> Array:
        # In float32, a row's values would depend on its place in the block, and a near tie could go either way.
        points = self.squash(states).astype(np.float64)
        centre, spread, charge = self.scale
        q = centre + spread * _action_values(self.layers, points)
        return mask_barred(q - charge * rarity(self.behaviour, points), self.tried)

    def arrays(self) -> dict[str, np.ndarray]:
        named = {"inputs": np.stack(dataclasses.astuple(self.squash)), "scale": self.scale, "tried": self.tried}
        for name, layers in (("q", self.layers), ("behaviour", self.behaviour)):
            named |= {f"{name}{depth}": np.vstack(layer) for depth, layer in enumerate(layers)}
        return {name: np.asarray(array) for name, array in named.items()}

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """The inverse of `arrays`. Each layer is its weights, with its bias as one more row."""
        inputs, scale = (arrays[name].astype(np.float64) for name in ("inputs", "scale"))
        tried = arrays["tried"].astype(bool)
        is_shaped = inputs.ndim == 2 and len(inputs) == 4 and scale.shape == (3,) and tried.ndim == 1
        if not (is_shaped and np.isfinite(scale).all() and tried.any() and not np.isnan(inputs).any()):
            raise ValueError("the network's inputs, scale or actions are malformed")

        def layers_of(name: str, outputs: int) -> Layers:
            depth = max(sum(key.removeprefix(name).isdecimal() for key in arrays), 1)
            stacked = [arrays[f"{name}{level}"].astype(np.float32) for level in range(depth)]
            widths = [inputs.shape[1], *(len(layer) - 1 for layer in stacked[1:]), outputs]
            for layer, (before, after) in zip(stacked, pairwise(widths), strict=True):
                if layer.shape != (before + 1, after) or not np.isfinite(layer).all():
                    raise ValueError(f"the layers of {name} do not fit together")
            return [(layer[:-1], layer[-1]) for layer in stacked]

        return cls(Squashed(*inputs), layers_of("q", 1 + len(tried)), layers_of("behaviour", len(tried)), scale, tried)


def cautious_q(fit: Fit) -> CautiousQ | None:
    match fit.function.model:
        case FeatureQ(function=Chain(stages=(_, CautiousQ() as found))):
            return found
    return None


class _Progress(NamedTuple):
    network: Network
    residual: Scalar
    steps: Scalar


@record
class _Training(Solver[_Progress]):
    """The padding's action is -1. Each fit takes `steps` of the `planned` ones."""

    points: Float[Array, "n d"]
    action: Int[Array, " n"]
    onward: Float[Array, "n d"]
    onward_rarity: Float[Array, "n A"]
    pool: Pool
    start: Network
    squash: Squashed
    behaviour: Layers
    tried: Bool[Array, " A"]
    charge: Scalar
    steps: Scalar
    planned: Scalar

    is_traceable = True

    def first(self) -> _Progress:
        return _Progress(self.start, np.float64(0), np.int32(0))

    def fit(self, model: _Progress, targets: Array) -> tuple[_Progress, Array]:
        network = model.network.rescaled(targets, self.action >= 0)
        table = network.table(self.points, self.action, targets)
        key, offsets = split_key(network.key, BATCH_SIZE)

        def loss(layers: Layers, step: Array) -> Array:
            batch = take(table, self.pool.draw(offsets, step))
            return squared_error(_action_values(layers, batch[:, :-2]), batch)

        first = jnp.minimum(model.steps, self.planned)
        last = first + self.steps
        layers, moments, error = descend(loss, network.layers, network.moments, (first, last), self.planned)
        network = dataclasses.replace(network, layers=layers, moments=moments, key=key)
        residual = network.spread * jnp.maximum(jnp.sqrt(error), _LEAST_RESIDUAL)
        q = map_blocks(lambda points: network(points), BLOCK_ROWS, self.onward)
        return _Progress(network, residual, last), q - self.charge * residual * self.onward_rarity

    def function(self, model: _Progress) -> CautiousQ:
        network = model.network
        scale = namespace(model).stack([network.centre, network.spread, self.charge * model.residual])
        return CautiousQ(self.squash, network.layers, self.behaviour, scale, self.tried)
