"""The sparse list of outcomes that holds a model's dynamics, true or counted."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np

from jfqi._base import Array, Bool, Float, Int, Scalar, record, static
from jfqi._base.loops import segment_sum
from jfqi._base.operators import Operator
from jfqi._base.packing import Entries, Use, pack, pack_shared_rows, pack_transpose
from jfqi._base.precision import as_array, in_float64, is_concrete, namespace
from jfqi._base.types import QTable


@record
class Outcomes:
    """What can follow each pair. In an `MDP`, entries are sorted by pair; some may have probability 0.

    Attributes:
        pair: state × A + action.
        probability: Given the pair.
        reward: The realised reward.
        done: Whether the episode ends.
    """

    pair: Int[Array, " K"]
    next_state: Int[Array, " K"]
    probability: Float[Array, " K"]
    reward: Float[Array, " K"]
    done: Bool[Array, " K"]
    shape: tuple[int, int] = static()

    def __post_init__(self) -> None:
        # What is derived from the entries is cached, so they must not change.
        for leaf in jax.tree.leaves(self):
            if isinstance(leaf, np.ndarray):
                leaf.setflags(write=False)

    @in_float64
    def expectation(self, values: Scalar) -> QTable:
        """The mean of per-outcome `values` `[K]` for each pair."""
        weighted = as_array(self.probability, np.float64) * values
        return segment_sum(weighted, self.pair, self.shape[0] * self.shape[1]).reshape(self.shape)

    def entries(self) -> Entries:
        """P as `[S·A, S]`. Mass that ends is dropped, so rows sum to at most 1."""
        xp = namespace(self)
        S, A = self.shape
        weight = xp.where(self.done, 0, xp.asarray(self.probability, np.float64))
        return Entries(xp.asarray(self.pair), xp.asarray(self.next_state), weight, (S * A, S))

    @in_float64
    def transitions(self, use: Use = Use.VECTORS) -> Operator:
        """P, packed for this use."""
        if use is Use.ONCE or not is_concrete(self):
            return pack(self.entries(), use)
        shared = self.cached("shared", lambda: pack_shared_rows(self.entries()))
        return shared or self.cached(use, lambda: pack(self.entries(), use))

    @in_float64
    def reverse_transitions(self, use: Use = Use.VECTORS) -> Operator:
        """Pᵀ, which carries mass from pairs to next states."""
        return self.cached(("reverse", use), lambda: pack_transpose(self.transitions(use), self.entries(), use))

    def cached[T](self, key: object, derive: Callable[[], T]) -> T:
        """Derives something from concrete entries just once."""
        if not is_concrete(self):
            return derive()
        if key not in self._cache:
            self._cache[key] = derive()
        return self._cache[key]

    @cached_property
    def _cache(self) -> dict[object, Any]:
        return {}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _cache=self._cache)
        return twin

    def __getstate__(self) -> dict[str, object]:
        # JAX would round the cached operators to float32 when it unpickles them.
        return {name: value for name, value in vars(self).items() if name != "_cache"}
