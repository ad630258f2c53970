"""Hashes of a log's rows, and the distinct states of a log of features."""

import dataclasses
from collections.abc import Iterable
from typing import Self

import numpy as np

from jfqi._base import Array, Float, Int
from jfqi._model.data import Dataset

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_ROWS_AT_ONCE = 2**12


def hashed(columns: Iterable[Array]) -> Array:
    """64 bits for each row of some columns of unsigned integers."""
    mixed = np.zeros(1, np.uint64)
    for column in columns:
        mixed = (mixed + column) * _MIXER
        mixed ^= mixed >> np.uint64(32)
    return mixed


def hashed_numbers(rows: Float[Array, "n d"]) -> Array:
    # Adding 0 turns -0.0 into 0.0, so that equal rows have equal bits.
    blocks = (np.add(block, 0.0, dtype=np.float64) for block in np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1))
    # The sign and the exponent go to the low bits, which the product spreads upwards.
    return np.concatenate([hashed(block.view(np.uint64).byteswap().T) for block in blocks])


@dataclasses.dataclass(frozen=True)
class Distinct:
    """A next state is mostly the next row's state, and states may recur, so work on states is done once for each.

    Attributes:
        states: Each of them once, told apart by 64-bit hashes.
        state: The place among them of each row's state.
        next_state: Likewise. A row that ends has its own state here.
    """

    states: Float[Array, "m d"]
    state: Int[Array, " n"]
    next_state: Int[Array, " n"]

    @classmethod
    def of(cls, log: Dataset) -> Self:
        own = hashed_numbers(log.state)
        following = np.where(log.done, own, hashed_numbers(log.next_state))
        _, first, place = np.unique(np.append(own, following), return_index=True, return_inverse=True)
        order = np.argsort(first)
        rows = first[order]
        states = np.concatenate([log.state[rows[rows < len(log)]], log.next_state[rows[rows >= len(log)] - len(log)]])
        return cls(states, *np.split(np.argsort(order).astype(np.int32)[place], 2))

    def as_ids(self, log: Dataset) -> Dataset:
        return Dataset(self.state, log.action, log.reward, self.next_state, log.done, log.episode)
