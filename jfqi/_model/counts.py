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
    return tally_rows(data, shape, merge=True)


def tally_rows(data: Dataset | Counts | Iterable[Dataset], shape: tuple[int, int] | None, merge: bool) -> Counts:
    """`count`. Without `merge`, rows may stay separate and unsorted outcomes, which is quicker for one backup."""
    if isinstance(data, Counts):
        if shape is not None and shape != data.outcomes.shape:
            raise ValueError(f"The counts have shape (S, A) = {data.outcomes.shape}, not {shape}.")
        return data
    if shape is None and not isinstance(data, Dataset):
        raise ValueError("Pass a Dataset, or an iterable of them together with shape=(S, A).")
    shape = require_table_fits(shape or table_shape(data))  # type: ignore[arg-type]
    cells = shape[0] * shape[1] * (shape[0] + 1)
    entries: Any = None
    noise = 0.0
    for part in [data] if isinstance(data, Dataset) else data:
        allowed, valid = _check(part, shape)
        xp = namespace(part)
        state, action, next_state, done, reward = map(
            xp.asarray, (part.state, part.action, part.next_state, part.done, part.reward)
        )
        target = xp.where(done, shape[0], next_state)
        rows: Any = (state * shape[1] + action, target, np.ones(len(part)), reward.astype(np.float64, copy=False))
        if entries is not None:
            rows = tuple(xp.concatenate(both) for both in zip(entries, rows, strict=True))
        entries, spread = _merge(rows, shape[0] + 1, cells, sort=merge or part is not data)
        noise = noise + xp.where(valid, spread, np.nan)
    if entries is None:
        raise ValueError("The log is empty: it needs at least one row.")
    pair, target, number, reward = entries
    xp = namespace(entries)
    visits = segment_sum(number, pair, shape[0] * shape[1])
    done = target == shape[0]
    probability = number / xp.maximum(visits, 1)[pair]
    outcomes = Outcomes(pair, target * ~done, probability, reward, done, shape)
    return Counts(outcomes, visits.reshape(shape), allowed, noise / visits.sum())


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


@np.errstate(over="ignore", invalid="ignore")
def _merge(entries: tuple[Array, ...], targets: int, cells: int, sort: bool) -> Any:
    """Joins the entries that share a cell, and returns the squared reward spread that this hides."""
    pair, target, number, reward = entries
    xp, size = namespace(entries), len(pair)
    crowded = cells <= max(_KEEP_EMPTY, size)
    if not crowded and not (xp is np and sort):
        return _padded(*entries) if xp is np else entries, 0.0
    cell = pair.astype(np.int64) * targets + target
    if crowded:
        distinct, slot = np.arange(cells), cell
    else:
        cell, order = _sort(cell, cells)
        fresh = np.concatenate([[True], cell[1:] != cell[:-1]])
        distinct, slot, number, reward = cell[fresh], np.cumsum(fresh) - 1, number.take(order), reward.take(order)
    total = segment_sum(number, slot, len(distinct))
    mean = segment_sum(number * reward, slot, len(distinct)) / xp.maximum(total, 1)
    gap = reward - mean[slot]
    # A second pass removes the rounding of the long sum, so that equal rewards keep their exact value.
    weighted_gap = number * gap
    mean = mean + segment_sum(weighted_gap, slot, len(distinct)) / xp.maximum(total, 1)
    if xp is np and not np.isfinite(mean).all():
        raise ValueError("The sum of the rewards overflows float64; scale the rewards down.")
    if xp is np and cells > _KEEP_EMPTY and crowded:
        distinct, mean, total = distinct[total > 0], mean[total > 0], total[total > 0]
    pair = distinct // targets
    merged = (pair.astype(np.int32), (distinct - pair * targets).astype(np.int32), total, mean)
    return _padded(*merged) if xp is np and cells > _KEEP_EMPTY else merged, (weighted_gap * gap).sum()


def _sort(cell: Array, cells: int) -> tuple[Array, Array]:
    """The sorted cells and their order. Sorting bare integers, with the row in the low bits, beats `argsort`."""
    bits = len(cell).bit_length()
    if cells << bits >= 2**63:
        order = np.argsort(cell)
        return cell[order], order
    cell <<= bits
    cell |= np.arange(len(cell))
    cell.sort()
    return cell >> bits, cell & (2**bits - 1)


def _padded(*columns: Array) -> tuple[Array, ...]:
    """Adds entries of no weight to the last pair, so that logs of similar size share a compilation."""
    padding = bucket(len(columns[0])) - len(columns[0])
    fills = (columns[0][-1], 0, 0, 0)
    return tuple(np.concatenate([c, np.full(padding, fill, c.dtype)]) for c, fill in zip(columns, fills, strict=True))
