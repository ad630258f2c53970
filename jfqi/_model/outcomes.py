"""The sparse list of outcomes that holds a model's dynamics, true or counted."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jfqi._base.loops import segment_sum
from jfqi._base.matrix import Matrix
from jfqi._base.precision import Array, in_float64, is_concrete, namespace
from jfqi._base.records import record, static
from jfqi._base.shared_rows import SharedRows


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
    def transitions(self, *, wide: bool = False, once: bool = False) -> Any:
        """P as an `[S·A, S]` `Matrix`, or as `SharedRows`. Mass that ends is dropped, so rows sum to at most 1.

        The options are those of `Matrix.from_entries`.
        """
        if once:
            return Matrix.from_entries(*self._entries(), wide=wide, once=True)
        shared = self._packed("shared", lambda: SharedRows.find(*self._entries())) if is_concrete(self) else None
        return shared or self._packed(("forward", wide), lambda: Matrix.from_entries(*self._entries(), wide=wide))

    @in_float64
    def reverse_transitions(self, *, wide: bool = False) -> Any:
        """Pᵀ, which carries mass from pairs to next states."""
        forward = self.transitions(wide=wide)
        if isinstance(forward, SharedRows):
            return forward.transpose()
        if forward.is_dense:
            return forward.transpose_dense()

        def pack() -> Matrix:
            pair, next_state, weight, shape = self._entries()
            return Matrix.from_entries(next_state, pair, weight, shape[::-1], wide=wide)

        return self._packed(("reverse", wide), pack)

    def __getstate__(self) -> dict[str, object]:
        # JAX would round the cached matrices to float32 when it unpickles them.
        return {name: value for name, value in vars(self).items() if name != "_matrices"}

    @cached_property
    def _matrices(self) -> dict[Any, Any]:
        return {}

    def _packed(self, kind: Any, pack: Callable[[], Any]) -> Any:
        if not is_concrete(self):
            return pack()
        if kind not in self._matrices:
            self._matrices[kind] = pack()
        return self._matrices[kind]

    def _entries(self) -> tuple[Array, Array, Array, tuple[int, int]]:
        xp = namespace(self)
        weight = xp.where(self.done, 0, xp.asarray(self.probability, np.float64))
        return (
            xp.asarray(self.pair),
            xp.asarray(self.next_state),
            weight,
            (self.shape[0] * self.shape[1], self.shape[0]),
        )
