"""The Bellman backup, written once."""

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base import checks
from jfqi._base.matrix import Matrix
from jfqi._base.precision import Array, argmax, float64, is_concrete
from jfqi._base.records import record
from jfqi._model.mdp import MDP


@record
class Bellman:
    """A model's backup in the form that jitted code takes. Build it outside `jit`, where P can be packed."""

    transitions: Matrix
    mean_reward: Array
    allowed: Array
    gamma: Array

    @classmethod
    def of(cls, mdp: MDP, *, wide: bool = False, once: bool = False) -> "Bellman":
        """`wide` says that many value functions will be backed up at once, and `once` that just one will."""
        require_mdp(mdp)
        mean_reward = mdp.mean_reward.astype(np.float64)
        return cls(mdp.outcomes.transitions(wide=wide, once=once), mean_reward, mdp.allowed, checks.as_gamma(mdp.gamma))

    def expected_next(self, v: Array) -> Array:
        """E[v(s′) | s, a], with no value after an episode ends: `[..., S]` to `[..., S, A]`."""
        return self.transitions.apply(v.astype(jnp.float64)).reshape(*v.shape, -1)

    def backup(self, v: Array) -> Array:
        """R + γ P v, which is 0 on barred pairs: `[..., S]` to `[..., S, A]`."""
        columns = self.backup_columns(v.reshape(-1, v.shape[-1]).T)
        return columns.T.reshape(*v.shape, -1)

    def backup_columns(self, v: Array) -> Array:
        """`backup` with the batch last, which suits a sparse P: `[S, B]` to `[S·A, B]`."""
        return self.mean_reward.reshape(-1, 1) + self.gamma * self.transitions.times(v.astype(jnp.float64))


def require_mdp(mdp: MDP) -> None:
    if not isinstance(mdp, MDP):
        raise ValueError(f"The model must be a jfqi.MDP, not a {type(mdp).__name__}.")
    if mdp.allowed.ndim != 2:
        raise ValueError(f"The model is a batch of shape {mdp.allowed.shape}; map over it with jax.vmap.")


def mask_barred(q: Array, allowed: Array, fill: float = -np.inf) -> Array:
    return jnp.where(jnp.broadcast_to(allowed, q.shape), q, np.array(fill, q.dtype))


def state_values(q: Array, allowed: Array) -> Array:
    """V(s) = the max of q(s, ·) over allowed actions, and 0 in terminal states: `[..., S, A]` to `[..., S]`."""
    return mask_barred(mask_barred(q, allowed).max(-1), allowed.any(-1), 0)


def greedy(q: Array, allowed: Array) -> Array:
    """The lowest best allowed action; 0 in terminal states."""
    return argmax(mask_barred(q, allowed))


def all_finite(q: Array, allowed: Array) -> Array:
    """Whether each table is finite on the allowed pairs. XLA's max can drop NaN, so it cannot tell."""
    return jnp.isfinite(mask_barred(q, allowed, 0)).all((-2, -1))


def as_tables(name: str, tables: Array, shape: tuple[int, int] | None = None) -> Array:
    """Floating-point tables `[..., S, A]`, left on their device and in their own precision."""
    if not isinstance(tables, jax.Array | np.memmap):
        tables = checks.as_numbers(name, tables)
    if jnp.issubdtype(tables.dtype, jnp.complexfloating):
        raise ValueError(f"{name} must hold real numbers, not values of type {tables.dtype}.")
    if shape is not None and tables.shape[-2:] != shape:
        raise ValueError(f"{name} has shape {tables.shape}, but its last axes must be [S, A] = {shape}.")
    usable = jnp.issubdtype(tables.dtype, jnp.floating) and tables.dtype.isnative and tables.itemsize <= 8
    return tables if usable else tables.astype(np.float64)


def require_finite_tables(name: str, tables: Array, allowed: Array) -> None:
    if is_concrete(tables, allowed):
        checks.require_finite(name, np.asarray(tables), where=np.asarray(allowed))


@float64
def bellman_backup(mdp: MDP, q: Array) -> Array:
    """(T q)(s, a) = R(s, a) + γ E[max_a′ q(s′, a′)], with no value after an episode ends.

    Args:
        mdp: The model.
        q: Action values, `[S, A]` or a stack `[..., S, A]`. Pairs that are not allowed are ignored, and are
            0 in the result.
    """
    q = as_tables("q", q, mdp.shape)
    require_finite_tables("q", q, mdp.allowed)
    return _backup(Bellman.of(mdp, wide=q.ndim > 2), q)


@jax.jit
def _backup(bellman: Bellman, q: Array) -> Array:
    backup = bellman.backup(state_values(q, bellman.allowed))
    return jnp.where(all_finite(q, bellman.allowed)[..., None, None], backup, jnp.nan)


@float64
def greedy_policy(mdp: MDP, q: Array) -> Array:
    """The best allowed action of `q` `[..., S, A]` in each state; ties go to the lowest action."""
    q = as_tables("q", q, mdp.shape)
    require_finite_tables("q", q, mdp.allowed)
    return _greedy_policy(q, mdp.allowed)


@jax.jit
def _greedy_policy(q: Array, allowed: Array) -> Array:
    return jnp.where(all_finite(q, allowed)[..., None], greedy(q, allowed), -1)
