"""A log collapses to counts, and counts are an MDP."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jfqi._base import Array, ArrayLike, Flag, Float, InputError, Int, Scalar, checks, record, static
from jfqi._base.loops import bucket, pad_rows, segment_sum, spoil
from jfqi._base.precision import as_array, in_float64, is_concrete, namespace
from jfqi._base.types import PairMask, QTable
from jfqi._model.data import Dataset, require_log
from jfqi._model.labels import Labels
from jfqi._model.mdp import MDP, as_rho, require_mdp, require_table_fits
from jfqi._model.outcomes import Outcomes

# Logs on so few cells keep the empty ones, so that all such logs share a compilation.
_KEEP_EMPTY = 2**12
# The rows that unlimited data counts as: so many that no ridge or prior is felt.
_ENDLESS = 2.0**80


@record
class Counts:
    """All that a squared Bellman loss can see of a log. It stands in for the `Dataset` that it counts.

    Attributes:
        outcomes: The observed frequencies, with the mean reward of each (s, a, s′ or ending).
        visits: Rows for each pair.
        allowed: The pairs that may enter a max.
        noise: The mean square of the rewards around their outcome's mean. NaN marks bad traced input.
        labels: Those of the log.
    """

    outcomes: Outcomes
    visits: QTable
    allowed: PairMask
    noise: Scalar
    labels: Labels = static(default=Labels(), kw_only=True, repr=False)

    @classmethod
    def unlimited(cls, mdp: MDP, rho: ArrayLike | None = None) -> Counts:
        """A model, as unlimited data whose pairs have the law ρ; by default uniform over the allowed ones."""
        require_mdp(mdp)
        if rho is None:
            return cls(mdp.outcomes, _ENDLESS * mdp.allowed, mdp.allowed, 0 * mdp.gamma, labels=mdp.labels)
        law, valid = as_rho(mdp, rho)
        return cls(mdp.outcomes, _ENDLESS * law, mdp.allowed, spoil(valid, 0 * mdp.gamma), labels=mdp.labels)

    def distinct_rows(self) -> tuple[Dataset, Float[np.ndarray, " K"]]:
        """Each (s, a, s′ or ending) once, with its mean reward, and the number of rows that it stands for."""
        seen = self.outcomes
        number = np.ravel(self.visits)[seen.pair] * seen.probability
        state, action = np.divmod(seen.pair, seen.shape[1])
        rows = Dataset(state, action, seen.reward, seen.next_state, seen.done, allowed=self.allowed, labels=self.labels)
        return rows.take(number > 0), number[number > 0]

    @property
    def rho(self) -> QTable:
        """The share of the rows that each pair has."""
        return self.labels.tag(self.visits / self.visits.sum())

    @in_float64
    def as_mdp(self, gamma: ArrayLike) -> MDP:
        """The counted model. A pair with no rows pays 0 and ends; the start law is that of the rows."""
        gamma = checks.as_gamma(gamma, as_array(self.noise) >= 0)
        mean_reward = self.outcomes.expectation(self.outcomes.reward)
        return MDP(
            self.outcomes, mean_reward, self.allowed, self.visits.sum(1) / self.visits.sum(), gamma, labels=self.labels
        )

    def in_ids_of(self, labels: Labels, shape: tuple[int, int], owner: str) -> Counts:
        """As `Dataset.in_ids_of`."""
        if labels == self.labels:
            return self
        rows, number = self.distinct_rows()
        cells, allowed = _cells_of(rows.in_ids_of(labels, shape, owner), shape)
        counts = _counts_of(_merge(cells._replace(number=number), shape), shape, allowed, labels)
        return dataclasses.replace(counts, noise=self.noise)


class _Cells(NamedTuple):
    """Rows, or runs of rows with the same pair and target, which is the next state or S for an ending.

    Attributes:
        spread: The squared deviations of the rewards that their means hide, summed.
    """

    pair: Int[Array, " K"]
    target: Int[Array, " K"]
    number: Float[Array, " K"]
    reward: Float[Array, " K"]
    spread: Scalar = 0.0


@in_float64
def count(data: Dataset | Counts | Iterable[Dataset], shape: tuple[int, int] | None = None) -> Counts:
    """Counts a log once, so that no later cost depends on its length.

    Args:
        data: A log of state ids, or any iterable of such logs. Later parts are matched to the first one's labels.
        shape: (S, A). By default that of `data.allowed`, or else the largest ids tell.
    """
    if isinstance(data, Counts):
        if shape is not None and shape != data.outcomes.shape:
            raise InputError(f"The counts have shape (S, A) = {data.outcomes.shape}, not {shape}.")
        return data
    if isinstance(data, Dataset):
        return _count_parts([data], require_table_fits(shape or table_shape(data)))
    if shape is None or not isinstance(data, Iterable):
        raise InputError(f"Pass a jfqi.Dataset, or an iterable of them with shape=(S, A); got a {type(data).__name__}.")
    return _count_parts(data, require_table_fits(shape))


def count_for_one_backup(data: Dataset | Counts, shape: tuple[int, int]) -> Counts:
    """`count`, but the rows of a sparse log stay separate outcomes: one product does not repay a sort."""
    if not isinstance(data, Dataset) or _is_crowded(shape, len(data)):
        return count(data, shape)
    cells, allowed = _cells_of(data, require_table_fits(shape))
    return _counts_of(cells, shape, allowed, data.labels)


def table_shape(data: Dataset | Counts) -> tuple[int, int]:
    """The least (S, A) that holds a log of ids."""
    if isinstance(data, Counts):
        return data.outcomes.shape
    _require_state_ids(data)
    if data.allowed is not None:
        return data.allowed.shape[0], data.allowed.shape[1]
    if not is_concrete(data):
        raise InputError("A traced log cannot tell the number of states and actions; pass shape=(S, A).")
    last_state = max(np.max(data.state), np.max(data.next_state, where=~np.asarray(data.done), initial=0))
    return int(last_state) + 1, int(data.action.max()) + 1


def check_rows(data: Dataset, shape: tuple[int, int]) -> tuple[PairMask, Flag]:
    """Checks that a log of ids fits (S, A) and plays no barred pair. Returns the allowed pairs, and whether it does."""
    allowed, valid = check_ids(data, shape)
    if not (is_concrete(allowed) and allowed.all()):
        valid &= checks.require(
            namespace(data).asarray(allowed)[data.state, data.action],
            lambda row: f"row {row} plays a barred pair: {data.labels.pair(data.state[row], data.action[row])}.",
        )
    return allowed, valid


def check_ids(data: Dataset, shape: tuple[int, int]) -> tuple[PairMask, Flag]:
    _require_state_ids(data)
    valid = checks.require_ids("state", data.state, shape[0])
    valid &= checks.require_ids("action", data.action, shape[1])
    valid &= checks.require_ids("next_state", data.next_state, shape[0], where=~data.done)
    valid &= checks.require_finite("reward", data.reward)
    if data.allowed is None:
        return np.ones(shape, bool), valid
    checks.require_shape("The log's table of allowed pairs", data.allowed, shape, "[S, A]")
    return data.allowed, valid


def _require_state_ids(data: Dataset) -> None:
    require_log(data)
    if data.has_features:
        raise InputError("The log's states are feature vectors, but a table of values needs state ids.")


def _count_parts(parts: Iterable[Dataset], shape: tuple[int, int]) -> Counts:
    held: list[_Cells] = []
    labels = None
    allowed: PairMask = np.ones(shape, bool)
    for part in parts:
        require_log(part)
        labels = labels or part.labels
        if labels.states and (len(labels.states), len(labels.actions)) != shape:
            raise InputError(
                f"The log has {len(labels.states):,} states and {len(labels.actions):,} actions, but must have "
                f"(S, A) = {shape}. Read it with states=[…] and actions=[…], which list them all in order."
            )
        cells, own_allowed = _cells_of(part.in_ids_of(labels, shape, "The log's first part"), shape)
        allowed = allowed & own_allowed
        held.append(cells)
        # Merging only once the new rows outnumber the merged cells keeps the total work linear.
        if sum(len(cells.pair) for cells in held[1:]) >= len(held[0].pair):
            held = [_merge(_join(held), shape)]
    if labels is None:
        raise InputError("The log is empty: it needs at least one row.")
    return _counts_of(_merge(_join(held), shape), shape, allowed, labels)


def _cells_of(data: Dataset, shape: tuple[int, int]) -> tuple[_Cells, PairMask]:
    allowed, valid = check_rows(data, shape)
    xp = namespace(data)
    pair = xp.asarray(data.state) * shape[1] + xp.asarray(data.action)
    target = xp.where(data.done, shape[0], data.next_state)
    cells = _Cells(pair, target, np.ones(len(data)), xp.asarray(data.reward, np.float64), spoil(valid, np.float64(0)))
    return cells, allowed


def _join(parts: list[_Cells]) -> _Cells:
    if len(parts) == 1:
        return parts[0]
    *columns, spreads = zip(*parts, strict=True)
    return _Cells._make([*map(namespace(parts).concatenate, columns), sum(spreads)])


def _is_crowded(shape: tuple[int, int], rows: int) -> bool:
    return shape[0] * shape[1] * (shape[0] + 1) <= max(_KEEP_EMPTY, rows)


@np.errstate(over="ignore", invalid="ignore")
def _merge(cells: _Cells, shape: tuple[int, int]) -> _Cells:
    """Joins the entries that share a cell. Traced ones can be joined only where there is a slot for every cell."""
    xp = namespace(cells)
    pair, target, number, reward, spread = cells
    targets = shape[0] + 1
    size = shape[0] * shape[1] * targets
    slot = pair.astype(np.int64) * targets + target
    if _is_crowded(shape, len(pair)):
        distinct = np.arange(size)
    elif xp is np:
        slot, order = sort_cells(np.asarray(slot), size)
        fresh = np.append(True, slot[1:] != slot[:-1])
        distinct = slot[fresh]
        slot = np.cumsum(fresh) - 1
        number = number.take(order)
        reward = reward.take(order)
    else:
        return cells
    total = segment_sum(number, slot, len(distinct))
    divisor = xp.where(total > 0, total, 1)
    mean = segment_sum(number * reward, slot, len(distinct)) / divisor
    # A second pass removes the rounding of the long sum, so that equal rewards keep their exact value.
    gap = reward - mean[slot]
    weighted_gap = number * gap
    mean = mean + segment_sum(weighted_gap, slot, len(distinct)) / divisor
    if xp is np and not np.isfinite(mean).all():
        raise InputError("The sum of the rewards overflows float64; scale the rewards down.")
    kept = total > 0 if xp is np and len(distinct) == size > _KEEP_EMPTY else slice(None)
    pair = distinct[kept] // targets
    target = distinct[kept] - pair * targets
    spread = spread + (weighted_gap * gap).sum()
    return _Cells(pair.astype(np.int32), target.astype(np.int32), total[kept], mean[kept], spread)


def sort_cells(cell: np.ndarray, cells: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted cells and their order. Sorting bare integers, with the row in the low bits, beats `argsort`."""
    bits = len(cell).bit_length()
    if cells << bits >= 2**63:
        order = np.argsort(cell)
        return cell[order], order
    cell <<= bits
    cell |= np.arange(len(cell))
    cell.sort()
    return cell >> bits, cell & (2**bits - 1)


def _counts_of(cells: _Cells, shape: tuple[int, int], allowed: PairMask, labels: Labels) -> Counts:
    xp = namespace(cells)
    # Entries of no weight are added to the last pair, so that logs of similar size share a compilation.
    size = bucket(len(cells.pair)) if xp is np and not _is_crowded(shape, 0) else len(cells.pair)
    pair = pad_rows(cells.pair, size)
    target, number, reward = (pad_rows(column, size, 0) for column in (cells.target, cells.number, cells.reward))
    visits = segment_sum(number, pair, shape[0] * shape[1])
    done = target == shape[0]
    outcomes = Outcomes(pair, target * ~done, number / xp.maximum(visits, 1)[pair], reward, done, shape)
    return Counts(outcomes, visits.reshape(shape), allowed, cells.spread / visits.sum(), labels=labels)
