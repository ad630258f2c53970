"""Neural fitted Q-iteration. The whole run, gradient steps included, is one compiled loop."""

import dataclasses

import numpy as np

from jfqi._base import Array, ArrayLike, Float, Int, Scalar, checks, record, static
from jfqi._base.loops import map_blocks, take
from jfqi._fqi.fitter import Learner
from jfqi._fqi.regression import RegressionFitter, Solver
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.policy import Policy
from jfqi.regressors._density import balanced_pool, wary_backup
from jfqi.regressors._features import Encoded, Features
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
from jfqi.regressors._smooth import descend, forward


@dataclasses.dataclass(frozen=True, eq=False)
class MLP(Learner):
    """A float32 network with one output for each action, trained by Adam on standardised inputs and targets.

    Its hidden layers are normalised and smooth, so no unit can die. Each fit starts from the last one's weights, and
    its learning rate falls along a cosine. Next values are clipped to the returns that the log's rewards allow.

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
    learning_rate: float = 0.003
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
        pool: Array = np.arange(len(log.action), dtype=np.int32)
        if self.balance and not is_whole:
            pool = balanced_pool(log.points, log.is_outlier, power=2)
        layers = first_layers(rng, [log.points.shape[1], *hidden, log.backup.num_actions])
        solver = _Training(
            points=log.backup.pad(log.points),
            action=log.backup.pad(log.action, -1),
            onward=log.backup.pad(log.onward),
            pool=Pool.of(pool),
            start=Network.of(layers, rng.integers(2**32, size=2, dtype=np.uint32), forward),
            learning_rate=np.float32(checks.as_scalar("learning_rate", self.learning_rate, 0, ends=False)),
            steps=min(checks.as_count("steps", self.steps), 2**31 - 1),
            batch_size=None if is_whole else batch_size,
        )
        fitter = RegressionFitter.of(solver, wary_backup(log, self.pessimism), gamma, log.encoder)
        return dataclasses.replace(fitter, limits=possible_returns(log.backup, gamma))


@record
class _Training(Solver[Network]):
    """The padding's action is -1."""

    points: Float[Array, "n d"]
    action: Int[Array, " n"]
    onward: Float[Array, "n d"]
    pool: Pool
    start: Network
    learning_rate: Scalar
    steps: int = static()
    batch_size: int | None = static()

    is_traceable = True

    def first(self) -> Network:
        return self.start

    def fit(self, model: Network, targets: Array) -> tuple[Network, Array]:
        network = model.rescaled(targets, self.action >= 0)
        table = network.table(self.points, self.action, targets)
        key, offsets = split_key(model.key, self.batch_size or 0)

        def loss(layers: Layers, step: Array) -> Array:
            batch = table if self.batch_size is None else take(table, self.pool.draw(offsets, step))
            return squared_error(forward(layers, batch[:, :-2]), batch)

        steps = np.int32(0), np.int32(self.steps)
        layers, moments, _ = descend(
            loss, network.layers, network.moments, steps, steps[1], learning_rate=self.learning_rate, sparsity=0
        )
        network = dataclasses.replace(network, layers=layers, moments=moments, key=key)
        return network, map_blocks(lambda points: network(points), BLOCK_ROWS, self.onward)

    def function(self, model: Network) -> Network:
        return model
