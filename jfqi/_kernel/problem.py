"""What a search is about: a model, true or counted, and weights on its pairs."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jfqi._base import checks
from jfqi._base.loops import row_major, segment_sum, take
from jfqi._base.matrix import Matrix
from jfqi._base.precision import Array, dot
from jfqi._base.records import record
from jfqi._model.bellman import Bellman, mask_barred
from jfqi._model.counts import tally_rows
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP, as_rho
from jfqi._model.outcomes import Outcomes


@record
class Problem:
    """L(f; f′) = ‖f − T f′‖² under ρ + the variance of the targets, which does not depend on f.

    Attributes:
        bellman: T. Its γ is NaN if any traced input was bad.
        rho: `[S, A]`.
        outcomes: For the variance; None where only distances are wanted.
        noise: The reward variance that `outcomes` does not show.
        reverse: Pᵀ, for a screened search; None for a direct one.
        playable: `allowed` as flat floats, which XLA reads at twice the speed of booleans.
    """

    bellman: Bellman
    rho: Array
    outcomes: Outcomes | None
    noise: Array
    reverse: Matrix | None
    playable: Array

    @classmethod
    def of(cls, bellman: Bellman, rho: Array, outcomes: Outcomes | None = None, reverse: Any = None) -> "Problem":
        return cls(bellman, rho, outcomes, np.float64(0), reverse, bellman.allowed.ravel().astype(np.float64))

    @classmethod
    def of_model(
        cls,
        mdp: MDP,
        rho: Array,
        *,
        wide: bool = False,
        screened: bool = False,
        variance: bool = True,
        once: bool = False,
    ) -> "Problem":
        """`wide` packs P for many targets at once, and `screened` also packs Pᵀ. With `once`, nothing is packed."""
        bellman = Bellman.of(mdp, wide=wide or screened, once=once)
        rho, valid = as_rho(mdp, rho)
        gamma = checks.as_gamma(bellman.gamma, valid)
        bellman = Bellman(bellman.transitions, bellman.mean_reward, bellman.allowed, gamma)
        reverse = mdp.outcomes.reverse_transitions(wide=True) if screened else None
        return cls.of(bellman, rho, mdp.outcomes if variance else None, reverse)

    @classmethod
    def of_log(
        cls, data: Any, shape: tuple[int, int], gamma: Array, *, single: bool = False, **options: bool
    ) -> "Problem":
        """`single` says that there is just one target, for which merging and packing the rows would not pay."""
        once = single and isinstance(data, Dataset)
        counts = tally_rows(data, shape, merge=not once)
        problem = cls.of_model(counts.as_mdp(gamma), counts.rho, once=once, **options)
        return dataclasses.replace(problem, noise=counts.noise)

    def members(self, tables: Array) -> Array:
        """Tables `[..., S, A]` in float64, with 0 on the pairs that are not allowed."""
        return mask_barred(tables, self.bellman.allowed, 0).astype(jnp.float64)

    def errors(self, tables: Array, reference: Array) -> Array:
        """Flat tables `[B, S·A]` minus a float64 `reference` `[S·A]`, with 0 on the pairs that are not allowed."""
        return jnp.where(jnp.broadcast_to(self.playable, tables.shape) > 0, tables - reference[None], 0)

    def columns(self, tables: Array) -> Array:
        """`members` with the batch last: `[B, S·A]` to `[S·A, B]`."""
        return row_major(mask_barred(tables, self.bellman.allowed.ravel(), 0).T).astype(jnp.float64)

    def square_norm(self, errors: Array, axis: int) -> Array:
        """‖·‖² under ρ along the axis of the S·A pairs. Applied to f − T f′, it settles every choice."""
        squares, rho = jnp.square(errors), self.rho.ravel()
        return dot(rho, squares) if axis == 0 else dot(squares, rho)


@record
class Variance:
    """The variance of r + γ V(s′) given the pair, averaged under ρ, for V near a centre.

    It is expanded around the centre, so that large values with a small spread do not cancel.
    """

    centre: Array
    centre_backup: Array
    constant: Array
    linear: Array
    quadratic: Array

    @classmethod
    def around(cls, problem: Problem, centre: Array) -> "Variance | None":
        outcomes, gamma = problem.outcomes, problem.bellman.gamma
        if outcomes is None:
            return None
        centre = centre.astype(jnp.float64)
        backup = problem.bellman.backup(centre)
        mass = take(problem.rho.ravel(), outcomes.pair) * outcomes.probability
        future = jnp.where(outcomes.done, 0, gamma * take(centre, outcomes.next_state))
        gap = outcomes.reward + future - take(backup.ravel(), outcomes.pair)
        onward = jnp.where(outcomes.done, 0, mass)
        linear = 2 * gamma * segment_sum(onward * gap, outcomes.next_state, len(centre))
        quadratic = gamma**2 * segment_sum(onward, outcomes.next_state, len(centre))
        return cls(centre, backup, (mass * gap * gap).sum() + problem.noise, linear, quadratic)

    def at(self, problem: Problem, values: Array, backups: Array) -> Array:
        """For state values `[M, S]` and their backups `[S·A, M]`."""
        shift = values - self.centre[None]
        explained = problem.square_norm(backups - self.centre_backup.reshape(-1, 1), 0)
        total = self.constant + dot(shift, self.linear) + dot(shift * shift, self.quadratic) - explained
        return jnp.maximum(total, 0)
