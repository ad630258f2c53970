"""A log collapses to counts, and counts are an MDP."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jfqi._base import checks
from jfqi._base.loops import bucket, segment_sum
from jfqi._base.precision import Array, in_float64, is_concrete, namespace
from jfqi._base.records import record
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP, require_table_fits
from jfqi._model.outcomes import Outcomes

# Logs on so few cells keep the empty ones, so that all such logs share a compilation.
_KEEP_EMPTY = 2**12


@record
class Counts:
    """All that a squared Bellman loss can see of a log. It stands in for the `Dataset` that it counts.

    Attributes:
        outcomes: The observed frequencies, with the mean reward of each (s, a, s′ or ending).
        visits: Rows for each pair, `[S, A]`.
        allowed: The pairs that may enter a max, `[S, A]`.
        noise: The mean square of the rewards around their outcome's mean. NaN marks bad traced input.
    """

    outcomes: Outcomes
    visits: Array
    allowed: Array
    noise: Array

    @property
    def rho(self) -> Array:
        """The share of the rows that each pair has, `[S, A]`."""
        return self.visits / self.visits.sum()

    @in_float64
    def as_mdp(self, gamma: Array) -> MDP:
        """The counted model. A pair with no rows pays 0 and ends; the start law is that of the rows."""
        gamma = checks.as_gamma(gamma, self.noise == self.noise)
        mean_reward = self.outcomes.expectation(self.outcomes.reward)
        return MDP(self.outcomes, mean_reward, self.allowed, self.rho.sum(1), gamma)


@in_float64
def count(data: Dataset | Counts | Iterable[Dataset], shape: tuple[int, int] | None = None) -> Counts:
    """Counts a log once, so that no later cost depends on its length.

    Args:
        data: A log of state ids, or any iterable of such logs, of which one is held at a time.
        shape: (S, A). By default that of `data.allowed`, or else the largest ids tell.
    """
    if isinstance(data, Counts):
        if shape is not None and shape != data.outcomes.shape:
            raise ValueError(f"The counts have shape (S, A) = {data.outcomes.shape}, not {shape}.")
        return data
    if shape is None and not isinstance(data, Dataset):
        raise ValueError("Pass a Dataset, or an iterable of them together with shape=(S, A).")
    shape = require_table_fits(shape or table_shape(data))  # type: ignore[arg-type]
    tally, noise = None, 0.0
    for part in [data] if isinstance(data, Dataset) else data:
        allowed, valid = _check(part, shape)
        xp = namespace(part)
        cell = (part.state.astype(np.int64) * shape[1] + part.action) * (shape[0] + 1)
        cell = cell + xp.where(part.done, shape[0], part.next_state)
        rows = (cell, np.ones(len(part)), part.reward.astype(np.float64, copy=False))
        if tally is not None:
            rows = tuple(xp.concatenate(both) for both in zip(tally, rows, strict=True))  # type: ignore[assignment]
        tally, spread = _merge(*rows, cells=shape[0] * shape[1] * (shape[0] + 1))
        noise = noise + xp.where(valid, spread, np.nan)
    if tally is None:
        raise ValueError("The log is empty: it needs at least one row.")
    cell, number, reward = tally
    xp = namespace(tally)
    pair, next_state = (part.astype(np.int32) for part in divmod(cell, shape[0] + 1))
    visits = segment_sum(number, pair, shape[0] * shape[1])
    done = next_state == shape[0]
    probability = number / xp.maximum(xp.asarray(visits)[pair], 1)
    outcomes = Outcomes(pair, xp.where(done, 0, next_state), probability, reward, done, shape)
    return Counts(outcomes, visits.reshape(shape), allowed, noise / number.sum())


def table_shape(data: Dataset | Counts) -> tuple[int, int]:
    """The least (S, A) that holds a log of ids."""
    if data.allowed is not None:
        return data.allowed.shape
    assert isinstance(data, Dataset)
    _require_state_ids(data)
    if not is_concrete(data):
        raise ValueError("A traced log cannot tell the number of states and actions; pass shape=(S, A).")
    last_state = max(data.state.max(), np.max(data.next_state, where=~np.asarray(data.done), initial=0))
    return int(last_state) + 1, int(data.action.max()) + 1


def _require_state_ids(data: Any) -> None:
    if not isinstance(data, Dataset):
        raise ValueError(f"The log must be a jfqi.Dataset, not a {type(data).__name__}.")
    if data.action.ndim != 1:
        raise ValueError(f"The log is a batch of shape {data.action.shape}; map over it with jax.vmap.")
    if data.has_features:
        raise ValueError("The log's states are feature vectors, but a table of values needs state ids.")


def _check(data: Dataset, shape: tuple[int, int]) -> tuple[Array, Array]:
    _require_state_ids(data)
    valid = checks.require_ids("state", data.state, shape[0])
    valid &= checks.require_ids("action", data.action, shape[1])
    valid &= checks.require_ids("next_state", data.next_state, shape[0], where=~data.done)
    valid &= checks.require_finite("reward", data.reward)
    if data.allowed is None:
        return np.ones(shape, bool), valid
    checks.require_shape("The log's table of allowed pairs", data.allowed, shape, "[S, A]")
    if not (is_concrete(data.allowed) and data.allowed.all()):
        valid &= checks.require(
            namespace(data).asarray(data.allowed)[data.state, data.action],
            lambda row: f"row {row} plays action {data.action[row]}, barred in state {data.state[row]}.",
        )
    return data.allowed, valid


def _merge(cell: Array, number: Array, reward: Array, cells: int) -> tuple[tuple[Array, Array, Array], Array]:
    """Joins the entries that share a cell, and returns the squared reward spread that this hides."""
    xp = namespace(cell, reward)
    if cells <= max(_KEEP_EMPTY, (4 if xp is np else 1) * len(cell)):
        distinct, slot = np.arange(cells), cell
    elif xp is np:
        distinct, slot = np.unique(cell, return_inverse=True)
    else:
        return (cell, number, reward), 0.0
    total = segment_sum(number, slot, len(distinct))
    mean = segment_sum(number * reward, slot, len(distinct)) / xp.maximum(total, 1)
    gap = reward - mean[slot]
    # A second pass removes the rounding of the long sum, so that equal rewards keep their exact value.
    mean = mean + segment_sum(number * gap, slot, len(distinct)) / xp.maximum(total, 1)
    merged = (distinct, total, mean)
    if xp is np and cells > _KEEP_EMPTY:
        seen = np.flatnonzero(total)
        padding = bucket(len(seen)) - len(seen)
        merged = (
            np.pad(distinct[seen], (0, padding), "edge"),
            np.pad(total[seen], (0, padding)),
            np.pad(mean[seen], (0, padding)),
        )
    return merged, (number * gap * gap).sum()
