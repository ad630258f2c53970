"""The counted model of any part of a log, with the spread of its outcomes. Only the pairs that were tried are held."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Self

import numpy as np

from jfqi._base import Bool, Float, Int, checks
from jfqi._base.errors import option
from jfqi._model.counts import check_rows, sort_cells, table_shape
from jfqi._model.data import Dataset
from jfqi._model.mdp import require_table_fits

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type ByPair = Float[np.ndarray, " P"]
type ByState = Float[np.ndarray, " S"]
type Actions = Int[np.ndarray, " S"]


@dataclasses.dataclass(frozen=True)
class Cells:
    """A log's distinct (pair, target), in order, where a target is a next state, or S for an ending.

    Attributes:
        state: Of each tried pair.
        action: Likewise.
        pair: Of each cell.
        target: Likewise.
        cell: Of each row.
        reward: Of each row, in units of `scale`, so that its square neither overflows nor vanishes.
        usual: One of the rewards of each cell. Measured from it, equal rewards have no spread at all.
        weight: Of each row among those of its pair, from the propensities; None if they are all alike.
        order: The rows by cell. Sums in this order keep to the processor's cache.
        sorted_cell: `cell`, in that order.
        sorted_excess: Each reward less its cell's `usual`, in that order.
    """

    shape: tuple[int, int]
    state: Int[np.ndarray, " P"]
    action: Int[np.ndarray, " P"]
    pair: Int[np.ndarray, " K"]
    target: Int[np.ndarray, " K"]
    cell: Int[np.ndarray, " n"]
    reward: Float[np.ndarray, " n"]
    usual: Float[np.ndarray, " K"]
    scale: float
    weight: Float[np.ndarray, " n"] | None
    order: Int[np.ndarray, " n"]
    sorted_cell: Int[np.ndarray, " n"]
    sorted_excess: Float[np.ndarray, " n"]

    @classmethod
    def of(cls, log: Dataset) -> Self:
        S, A = require_table_fits(table_shape(log))
        check_rows(log, (S, A))
        slot = (np.asarray(log.state, np.int64) * A + log.action) * (S + 1) + np.where(log.done, S, log.next_state)
        slot, order = sort_cells(slot, S * A * (S + 1))
        fresh = np.append(True, slot[1:] != slot[:-1])
        cell = np.empty(len(log), np.int32)
        sorted_cell = np.cumsum(fresh, dtype=np.int32) - 1
        cell[order] = sorted_cell
        flat, target = np.divmod(slot[fresh], S + 1)
        opens = np.append(True, flat[1:] != flat[:-1])
        pair = np.cumsum(opens, dtype=np.int32) - 1
        scale = float(np.abs(log.reward).max()) or 1.0
        reward = np.asarray(log.reward) / scale
        weight = _weights(log, pair[cell])
        state, action = np.divmod(flat[opens], A)
        excess = reward[order]
        usual = excess[fresh]
        excess -= usual[sorted_cell]
        by_cell = (order.astype(np.int32), sorted_cell, excess)
        return cls((S, A), state, action, pair, target.astype(np.int32), cell, reward, usual, scale, weight, *by_cell)

    @functools.cached_property
    def edges(self) -> Int[np.ndarray, " P+1"]:
        """Where each pair's cells start."""
        return np.searchsorted(self.pair, np.arange(len(self.state) + 1)).astype(np.int32)

    @functools.cached_property
    def state_edges(self) -> Int[np.ndarray, " S+1"]:
        """Where each state's pairs start."""
        return np.searchsorted(self.state, np.arange(self.shape[0] + 1)).astype(np.int32)

    @functools.cached_property
    def extremes(self) -> Float[np.ndarray, "2 K"]:
        """The least and the greatest reward of each cell."""
        ends = np.stack([self.usual, self.usual])
        np.minimum.at(ends[0], self.cell, self.reward)
        np.maximum.at(ends[1], self.cell, self.reward)
        return ends

    def by_pair(self, values: Float[np.ndarray, " K"]) -> ByPair:
        return np.add.reduceat(values, self.edges[:-1])

    def by_state(self, values: np.ndarray) -> ByState:
        return np.bincount(self.state, values, self.shape[0])

    def centred(self, values: ByPair, weights: ByPair) -> ByPair:
        """Less their mean in each state, under weights that sum to 1 there."""
        return values - self.by_state(weights * values)[self.state]

    def variance_of_centred(self, variances: ByPair, weights: ByPair) -> ByPair:
        """That of `centred` values, which are independent and have these variances."""
        return variances * (1 - 2 * weights) + self.by_state(weights**2 * variances)[self.state]

    def highest(self, values: ByPair) -> ByState:
        top = np.full(self.shape[0], -np.inf)
        np.maximum.at(top, self.state, values)
        return top

    def playing(self, actions: Actions) -> Bool[np.ndarray, " P"]:
        return self.action == actions[self.state]

    def table(self, values: np.ndarray, fill: float) -> np.ndarray:
        """As `[S, A]`."""
        table = np.full(self.shape, fill, values.dtype)
        table[self.state, self.action] = values
        return table

    def matrix(self, entries: Float[np.ndarray, " K"]) -> "csr_array":
        """As `[P, S + 1]`."""
        from scipy.sparse import csr_array

        return csr_array((entries, self.target, self.edges), shape=(len(self.state), self.shape[0] + 1))


def _weights(log: Dataset, pair: Int[np.ndarray, " n"]) -> Float[np.ndarray, " n"] | None:
    """A row counts for 1 / propensity, which undoes whatever else than the state the behaviour went by."""
    if log.propensity is None:
        return None
    _require_calibrated(log, 1 / np.asarray(log.propensity))
    least = np.ones(pair.max() + 1)
    np.minimum.at(least, pair, log.propensity)
    weight = least[pair] / log.propensity
    return None if (weight == 1).all() else weight


def _require_calibrated(log: Dataset, inverse: Float[np.ndarray, " n"]) -> None:
    """An action's rows, each counted 1 / propensity times, stand for the rows at which it could have been chosen."""
    total = np.bincount(log.action, inverse)
    checks.require(
        total <= 1.25 * len(log) + 6 * np.sqrt(np.bincount(log.action, inverse**2)),
        lambda action: (
            f"The propensities of action {log.labels.actions[action]} imply {total[action]:,.0f} rows, but the log has "
            f"{len(log):,}. Each must be the chance of its own row's action. If they are something else, leave them "
            f"out, or read the log with {option('ignore', placeholder='NAME')}."
        ),
    )


@dataclasses.dataclass(frozen=True)
class Counted:
    """What some of the rows say of each pair.

    Attributes:
        rows: How many of them it has.
        mass: The sum of their weights.
        number: How many rows of equal weight they are worth.
        moves: The frequencies of the targets, `[P, S + 1]`.
        cell_reward: The mean reward of each cell.
        reward_variance: Around `reward`, the pair's mean.
        varies: Whether its rows differ in target or reward.
    """

    cells: Cells
    gamma: float
    rows: ByPair
    mass: ByPair
    number: ByPair
    moves: "csr_array"
    cell_reward: Float[np.ndarray, " K"]
    reward: ByPair
    reward_variance: ByPair
    varies: Bool[np.ndarray, " P"]

    @classmethod
    def of(cls, cells: Cells, gamma: float, chosen: Bool[np.ndarray, " n"] | None = None) -> Self:
        places = slice(None) if chosen is None else chosen[cells.order]
        cell = cells.sorted_cell[places].astype(np.intp)
        excess = cells.sorted_excess[places]

        def summed(values: np.ndarray | None) -> Float[np.ndarray, " K"]:
            return np.bincount(cell, values, len(cells.pair)).astype(np.float64)

        share = summed(None)
        rows = mass = number = cells.by_pair(share)
        weighted = excess
        if cells.weight is not None:
            weight = cells.weight[cells.order[places]]
            weighted = weight * excess
            share = summed(weight)
            mass = cells.by_pair(share)
            number = ratio(mass**2, cells.by_pair(summed(weight**2)))
        shift = ratio(summed(weighted), share)
        spread = np.maximum(ratio(summed(weighted * excess), share) - shift**2, 0)
        share = ratio(share, mass[cells.pair])
        cell_reward = cells.usual + shift
        reward = cells.by_pair(share * cell_reward)
        variance = cells.by_pair(share * (spread + (cell_reward - reward[cells.pair]) ** 2))
        varies = (cells.by_pair(np.sign(share)) > 1) | (variance > 0)
        return cls(cells, gamma, rows, mass, number, cells.matrix(share), cell_reward, reward, variance, varies)

    @functools.cached_property
    def state_rows(self) -> ByState:
        return self.cells.by_state(self.rows)

    @functools.cached_property
    def unknown(self) -> Int[np.ndarray, " _"]:
        """The states that were never acted in."""
        return np.flatnonzero(self.state_rows == 0)

    @functools.cached_property
    def rarity(self) -> ByState:
        """A law on the other states, which favours those that are seldom seen."""
        inverse = ratio(np.ones(len(self.state_rows)), self.state_rows)
        return inverse / inverse.sum()

    @functools.cached_property
    def behaviour(self) -> ByPair:
        """Each pair's share of its state's rows."""
        return ratio(self.rows, self.state_rows[self.cells.state])

    @functools.cached_property
    def rung(self) -> Int[np.ndarray, " P"]:
        """Each pair's rows on a ladder with two rungs to a doubling."""
        return np.rint(2 * np.log2(np.maximum(self.rows, 1))).astype(np.intp)

    @functools.cached_property
    def _reward_moves(self) -> "csr_array":
        return self.cells.matrix(self.moves.data * (self.cell_reward - self.reward[self.cells.pair]))

    def backup(self, values: ByState) -> ByPair:
        """The mean of the targets r + γ V(s′)."""
        return self.reward + self.gamma * (self.moves @ np.append(values, 0))

    def spread(self, values: ByState) -> ByPair:
        """Their variance."""
        onward = self.gamma * (np.append(values, 0) - values.mean())
        variance = self.moves @ onward**2 - (self.moves @ onward) ** 2
        variance += self.reward_variance + 2 * (self._reward_moves @ onward)
        return np.maximum(variance, 0) * self.varies


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """0 where the divisor is."""
    return np.divide(top, bottom, out=np.zeros(np.shape(bottom)), where=bottom != 0)
