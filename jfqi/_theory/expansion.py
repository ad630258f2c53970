"""The loss of every member on every target of a listed class, as a term for each and one short product."""

import dataclasses
from functools import partial

import jax
import numpy as np

from jfqi._base import EPS, Array, Float, Int
from jfqi._base.loops import in_padded_blocks, segment_sum
from jfqi._base.operators import Operator
from jfqi._base.packing import Use
from jfqi._base.precision import dot
from jfqi._base.types import QStack, QTable
from jfqi._model.bellman import Bellman, on_allowed
from jfqi._model.graphs import transition_matrix
from jfqi._model.mdp import MDP
from jfqi._search.function_class import Stack
from jfqi._theory.assumptions import block_rows

# The kernel's search compiles for longer than it takes to make this many multiplications, or to read this many values.
_PRODUCT_WORK = 2**35
_SETTLING_WORK = 2**28
_SCORES_AT_ONCE = 2**20


@dataclasses.dataclass(frozen=True)
class Expansion:
    """L(f_i; f_j) = constant + own[i] + other[j] + ⟨slope[i], shift[j]⟩. The last target is f₀.

    The loss is a weighted sum over outcomes of (gap + x − γv)², where x and v are the offsets of f and of V_f′ from
    a centre. The model is the true one or a counted one.

    Attributes:
        size: ‖x‖ for each member.
        blur: A bound on the rounding of the mean gap at any pair.
    """

    mdp: MDP
    rho: QTable
    values: Float[np.ndarray, "N+1 S"]
    shift: Float[np.ndarray, "N+1 S"]
    constant: float
    own: Float[np.ndarray, " N"]
    other: Float[np.ndarray, " N+1"]
    slope: Float[np.ndarray, "N S"]
    size: Float[np.ndarray, " N"]
    blur: float

    @classmethod
    def of(cls, mdp: MDP, rho: QTable, F: Stack, first: QTable, centre: QTable, shares: QTable | None) -> Expansion:
        rows = mdp.outcomes
        bellman = Bellman.of(mdp, Use.BATCHES, shares)
        mass = np.ravel(rho)[rows.pair] * rows.probability
        onward = np.where(rows.done, 0, mdp.gamma)
        centre_values = bellman.values(centre)
        gap = centre.ravel()[rows.pair] - rows.reward - onward * centre_values[rows.next_state]
        linear = segment_sum(2 * mass * gap, rows.pair, centre.size)
        summarise = partial(_summarise, bellman, rows.reverse_transitions(Use.BATCHES), np.ravel(rho), linear, centre)
        step = block_rows(mdp)
        parts = [in_padded_blocks(summarise, step, block) for _, block in F.blocks(step)]
        square, probed, slope, values = map(np.concatenate, zip(*parts, strict=True))
        values = np.vstack([values, bellman.values(first)])
        shift = values - centre_values
        other = shift**2 @ segment_sum(mass * onward**2, rows.next_state, mdp.num_states)
        other -= shift @ segment_sum(2 * mass * onward * gap, rows.next_state, mdp.num_states)
        blur = EPS * (np.bincount(rows.pair).max() + 8) * (2 * np.abs(centre).max() + np.abs(rows.reward).max())
        return cls(mdp, rho, values, shift, mass @ gap**2, square + probed, other, slope, np.sqrt(square), blur)

    def winners(self, F: Stack) -> Int[np.ndarray, " N"] | None:
        """The exact argmin for each member as the target, with nothing to compile; None where the kernel is quicker.

        A score is within `fixed + growing × |v|` of the truth. The definition decides among those that may be least.
        """
        count, states = self.slope.shape
        if count**2 * states > _PRODUCT_WORK:
            return None
        rounding = EPS * (2 * self.rho.size + states + 16)
        fixed = self.size * (rounding * (self.size + 2 * np.sqrt(self.constant)) + 2 * self.blur)
        growing = 2 * rounding * self.size
        reach = np.linalg.norm(self.shift[:-1], axis=1)
        members = np.column_stack([self.slope, self.own - fixed, -growing])
        targets = np.column_stack([self.shift[:-1], np.ones(count), reach])
        chosen = np.empty(count, np.int32)
        doubts = {}
        work = 0
        step = max(_SCORES_AT_ONCE // count, 16)
        for start in range(0, count, step):
            block = slice(start, start + step)
            lower = targets[block] @ members.T
            best = chosen[block] = lower.argmin(1)
            upper = lower.min(1) + 2 * (fixed[best] + growing[best] * reach[block])
            possible = lower <= upper[:, None]
            for row in np.flatnonzero(np.count_nonzero(possible, 1) > 1).tolist():
                doubts[start + row] = np.flatnonzero(possible[row])
                work += len(doubts[start + row]) * self.rho.size + len(self.mdp.outcomes.pair)
            if work > _SETTLING_WORK:
                return None
        for target, rivals in doubts.items():
            chosen[target] = rivals[self._distances(np.asarray(F.members[rivals]), target).argmin()]
        return chosen

    def _distances(self, tables: QStack, target: int) -> Float[np.ndarray, " _"]:
        """Each is summed alone, so that twins tie."""
        mdp = self.mdp
        backup = mdp.mean_reward.ravel() + mdp.gamma * (transition_matrix(mdp) @ self.values[target])
        errors = on_allowed(tables, np.asarray(mdp.allowed)).reshape(len(tables), -1) - backup
        return (np.ravel(self.rho) * errors**2).sum(1)


@jax.jit
def _summarise(
    bellman: Bellman, reverse: Operator, rho: Array, linear: Array, centre: QTable, block: QStack
) -> tuple[Array, ...]:
    x = (on_allowed(block, bellman.allowed) - centre[None]).reshape(len(block), -1)
    slope = -2 * bellman.gamma * reverse.apply(x * rho[None])
    return dot(x * x, rho), dot(x, linear), slope, bellman.values(block)
