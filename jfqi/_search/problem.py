"""What a search is about: a backup, true or counted, and the norm in which distances are measured."""

import dataclasses
from typing import NamedTuple

import chex
import jax.numpy as jnp
import numpy as np

from jfqi._base import EPS, Array, ArrayLike, Float, Int, Scalar, record, static
from jfqi._base.loops import map_blocks, row_major, segment_sum, spoil, take
from jfqi._base.operators import Operator
from jfqi._base.packing import Use
from jfqi._base.precision import as_array, dot, is_concrete, namespace, rounding_of, widen
from jfqi._base.types import PairMask, QStack, QTable, QTables, Values
from jfqi._model.bellman import Bellman, all_finite
from jfqi._model.mdp import MDP, as_rho
from jfqi._model.outcomes import Outcomes
from jfqi._model.policy import PolicyLike, shares_if_any
from jfqi._search.ragged import packed_for


@record
class Norm:
    """‖x‖² = Σ ρ(s, a) x(s, a)², over the pairs that can be played.

    Attributes:
        rho: The weights: the log's frequencies, or a law.
        playable: 1 for each allowed pair. XLA reads flat floats at twice the speed of booleans.
    """

    rho: QTable
    playable: Float[Array, " pairs"]

    @classmethod
    def of(cls, rho: QTable, allowed: PairMask) -> "Norm":
        return cls(as_array(rho, np.float64), allowed.ravel().astype(np.float64))

    def errors(self, tables: Float[Array, "B ..."], reference: Array) -> Float[Array, "B pairs"]:
        """Each table minus a float64 `reference` table, and 0 on barred pairs. Flat rows vectorise well."""
        flat = widen(tables.reshape(len(tables), -1))
        return jnp.where(jnp.broadcast_to(self.playable, flat.shape) > 0, flat - reference.reshape(1, -1), 0)

    def square(self, errors: Array, axis: int = -1) -> Array:
        """‖·‖² along the axis of the S·A pairs. Applied to f − T f′, this settles every choice."""
        chex.assert_axis_dimension(errors, axis, self.rho.size)
        squares = jnp.square(errors)
        return dot(self.rho.ravel(), squares) if axis == 0 else dot(squares, self.rho.ravel())

    def distances(self, tables: Float[Array, "B ..."], reference: QTable) -> Float[Array, " B"]:
        """‖table − reference‖² for each table. One that is not finite spoils its own entry."""
        return self.square(self.errors(tables, reference))

    def paired_distances(self, tables: Array, references: Float[Array, "pairs B"]) -> Float[Array, " B"]:
        """The same, where each of B tables has a reference of its own."""
        flat = tables.reshape(len(tables), -1)
        flat = jnp.where(jnp.broadcast_to(self.playable, flat.shape) > 0, flat, 0)
        return self.square(widen(row_major(flat.T)) - references, 0)


class Part(NamedTuple):
    """The members that the kernel sees at once, and the index of the first."""

    members: QStack
    offset: Scalar


class Targets(NamedTuple):
    """The targets of a search: their state values, and for a class in parts their backups.

    A GPU adds in no fixed order, so parts that each made a backup would see different ones, and twins would not tie.
    """

    values: Float[Array, "M S"]
    backups: Float[Array, "M pairs"] | None = None

    def backup_columns(self, bellman: Bellman, ids: Int[Array, " B"]) -> Float[Array, "pairs B"]:
        if self.backups is None:
            return bellman.backup_columns(take(self.values, ids).T)
        return take(self.backups, ids).T


class Nearest(NamedTuple):
    """For each target: the nearest member, its distance (NaN on bad input), and the variance of the targets.

    Where only their sum, the loss, is wanted, `distance` may hold all of it.
    """

    member: Int[Array, "*M"]
    distance: Float[Array, "*M"]
    variance: Float[Array, "*M"] | None = None


def nearer(one: Nearest, other: Nearest) -> Nearest:
    """The tie rule: the smaller distance wins, then the lower index. NaN spreads."""
    ties = (other.distance == one.distance) & (other.member < one.member)
    wins = (other.distance < one.distance) | ties | jnp.isnan(other.distance)
    member = jnp.where(wins, other.member, one.member)
    return Nearest(member, jnp.where(wins, other.distance, one.distance), one.variance)


@record
class Problem:
    """L(f; f′) = ‖f − T f′‖² + the variance of the targets r + γ V_f′(s′), which does not depend on f.

    Attributes:
        noise: The variance of the rewards that `outcomes` does not show; None if only distances are wanted.
        reward_size: E |r| for each pair; None unless only distances are wanted.
        reverse: Pᵀ, which a screened search adds.
        rounding: The relative rounding that the model has suffered.
    """

    bellman: Bellman
    norm: Norm
    outcomes: Outcomes
    noise: Scalar | None
    reward_size: QTable | None
    reverse: Operator | None
    rounding: float = static()

    @classmethod
    def of(
        cls,
        mdp: MDP,
        rho: ArrayLike | None,
        use: Use = Use.VECTORS,
        noise: Scalar | None = None,
        *,
        policy: PolicyLike | None = None,
    ) -> "Problem":
        law, valid = as_rho(mdp, rho)
        bellman = Bellman.of(mdp, use, shares_if_any(mdp, policy), valid)
        norm = Norm.of(law, mdp.allowed)
        outcomes = mdp.outcomes
        if noise is not None:
            return cls(bellman, norm, outcomes, noise, None, None, EPS)
        reward_size = outcomes.cached("reward size", lambda: outcomes.expectation(namespace(mdp).abs(outcomes.reward)))
        return cls(bellman, norm, outcomes, None, reward_size, None, rounding_of(mdp))

    def for_search(self, members: int) -> "Problem":
        """With Pᵀ added, and with a traced P packed if so many members repay it."""
        outcomes = self.outcomes
        packed = None if is_concrete(outcomes) else packed_for(members, outcomes.entries(), self.bellman.transitions)
        if packed is None:
            return dataclasses.replace(self, reverse=outcomes.reverse_transitions(Use.BATCHES))
        bellman = dataclasses.replace(self.bellman, transitions=packed)
        return dataclasses.replace(self, bellman=bellman, reverse=packed.transpose())

    def values(self, targets: QStack, rows: int) -> Float[Array, "M S"]:
        """The state values of the targets, `rows` at a time; NaN for a target that is not finite."""

        def on_block(block: QStack) -> Array:
            return spoil(all_finite(block, self.bellman.allowed), self.bellman.values(block))

        return map_blocks(on_block, rows, targets)

    def shared_targets(self, targets: QStack, rows: int) -> Targets:
        """The targets as every part of a class is to see them."""
        values = self.values(targets, rows)
        return Targets(values, map_blocks(lambda block: self.bellman.backup_columns(block.T).T, rows, values))

    def allowance(self, values: Values, dtype: np.dtype) -> QTables:
        """How far a member may be from the backup of `values`, pair by pair, and still equal it.

        The target and the member were each rounded to `dtype`, and the backup may have been computed in it.
        """
        assert self.reward_size is not None
        size = jnp.broadcast_to(self.reward_size, (*values.shape[:-1], *self.reward_size.shape))
        size += self.bellman.gamma * self.bellman.expected_next(jnp.abs(values))
        return self.relative_allowance(dtype) * size + float(jnp.finfo(dtype).tiny)

    def relative_allowance(self, dtype: np.dtype) -> float:
        return 4 * max(float(jnp.finfo(dtype).eps), self.rounding) + EPS * len(self.norm.rho) ** 0.5


@record
class Variance:
    """The variance of r + γ V(s′) given the pair, averaged under ρ, for V = V₀ + v.

    With g = r + γ V₀(s′) − T V₀, it is E g² + 2γ E[g v(s′)] + γ² E v(s′)² − ‖T V − T V₀‖².
    Expanding around a centre V₀ keeps large values with a small spread from cancelling.
    """

    centre: Float[Array, " S"]
    centre_backup: QTable
    constant: Float[Array, ""]
    linear: Float[Array, " S"]
    quadratic: Float[Array, " S"]

    @classmethod
    def around(cls, problem: Problem, centre: Float[Array, " S"]) -> "Variance":
        backup = problem.bellman.backup(centre)
        if problem.noise is None:
            return cls(centre, backup, jnp.zeros(()), jnp.zeros_like(centre), jnp.zeros_like(centre))
        outcomes = problem.outcomes
        gamma = problem.bellman.gamma
        mass = take(problem.norm.rho.ravel(), outcomes.pair) * outcomes.probability
        future = jnp.where(outcomes.done, 0, gamma * take(centre, outcomes.next_state))
        gap = outcomes.reward + future - take(backup.ravel(), outcomes.pair)
        onward = jnp.where(outcomes.done, 0, mass)
        linear = 2 * gamma * segment_sum(onward * gap, outcomes.next_state, len(centre))
        quadratic = gamma**2 * segment_sum(onward, outcomes.next_state, len(centre))
        return cls(centre, backup, (mass * gap * gap).sum() + problem.noise, linear, quadratic)

    def terms(self, values: Float[Array, "B S"]) -> Float[Array, " B"]:
        """The size of the terms that cancel in `at`."""
        return self.constant + dot(jnp.square(values - self.centre[None]), self.quadratic)

    def at(self, norm: Norm, values: Float[Array, "B S"], backups: Float[Array, "pairs B"]) -> Float[Array, " B"]:
        shift = values - self.centre[None]
        explained = norm.square(backups - self.centre_backup.reshape(-1, 1), 0)
        return jnp.maximum(self.terms(values) + dot(shift, self.linear) - explained, 0)
