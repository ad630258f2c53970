"""The sparse list of outcomes that holds a model's dynamics, true or counted."""

from functools import cached_property

import jax
import numpy as np

from jfqi._base.loops import segment_sum
from jfqi._base.matrix import Matrix
from jfqi._base.precision import Array, in_float64, is_concrete, namespace
from jfqi._base.records import record, static


@record
class Outcomes:
    """What can follow each pair. In an `MDP`, entries are sorted by pair; some may have probability 0.

    Attributes:
        pair: state × A + action, `[K]`.
        next_state: `[K]`.
        probability: Given the pair, `[K]`.
        reward: The realised reward, `[K]`.
        done: Whether the episode ends, `[K]`.
    """

    pair: Array
    next_state: Array
    probability: Array
    reward: Array
    done: Array
    shape: tuple[int, int] = static()

    def __post_init__(self) -> None:
        # Derived matrices are cached, so the entries must not change.
        for leaf in jax.tree.leaves(self):
            if isinstance(leaf, np.ndarray):
                leaf.setflags(write=False)

    @in_float64
    def expectation(self, values: Array) -> Array:
        """The mean of per-outcome `values` `[K]` for each pair, `[S, A]`."""
        weighted = self.probability.astype(np.float64, copy=False) * values
        return segment_sum(weighted, self.pair, self.shape[0] * self.shape[1]).reshape(self.shape)

    @in_float64
    def transitions(self, *, wide: bool = False) -> Matrix:
        """P as an `[S·A, S]` matrix. Mass that ends is dropped, so rows sum to at most 1."""
        return self._matrix(wide, backward=False)

    @in_float64
    def reverse_transitions(self, *, wide: bool = False) -> Matrix:
        """Pᵀ, which carries mass from pairs to next states."""
        forward = self.transitions(wide=wide)
        return forward.transpose_dense() if forward.is_dense else self._matrix(wide, backward=True)

    def __getstate__(self) -> dict[str, object]:
        # JAX would round the cached matrices to float32 when it unpickles them.
        return {name: value for name, value in vars(self).items() if name != "_matrices"}

    @cached_property
    def _matrices(self) -> dict[tuple[bool, bool], Matrix]:
        return {}

    def _matrix(self, wide: bool, backward: bool) -> Matrix:
        if (wide, backward) in self._matrices:
            return self._matrices[wide, backward]
        xp = namespace(self)
        pair, next_state = xp.asarray(self.pair), xp.asarray(self.next_state)
        weight = xp.where(self.done, 0, xp.asarray(self.probability, np.float64))
        pairs, states = self.shape[0] * self.shape[1], self.shape[0]
        if backward:
            matrix = Matrix.from_entries(next_state, pair, weight, (states, pairs), wide=wide)
        else:
            matrix = Matrix.from_entries(pair, next_state, weight, (pairs, states), wide=wide)
        if is_concrete(self):
            self._matrices[wide, backward] = matrix
        return matrix
