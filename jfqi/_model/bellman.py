"""The Bellman backup and its parts, each written once. The parts take NumPy arrays and traced ones alike."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base import Array, ArrayLike, Bool, Flag, Float, InputError, Int, checks, record
from jfqi._base.loops import spoil
from jfqi._base.operators import Operator
from jfqi._base.packing import Use
from jfqi._base.precision import argmax, entry_point, is_concrete, namespace, widen
from jfqi._base.types import PairMask, QTable, QTables, Values
from jfqi._model.labels import labels_of
from jfqi._model.mdp import MDP, require_mdp
from jfqi._model.policy import PolicyLike, shares_if_any


@record
class Bellman:
    """A model's backup in the form that jitted code takes. Build it outside `jit`, where P can be packed.

    Attributes:
        gamma: NaN if any traced input was bad.
        shares: The policy π whose backup this is; None for the optimal one.
    """

    transitions: Operator
    mean_reward: QTable
    allowed: PairMask
    gamma: Float[Array, ""]
    shares: QTable | None = None

    @classmethod
    def of(cls, mdp: MDP, use: Use = Use.VECTORS, shares: QTable | None = None, valid: Flag = np.True_) -> "Bellman":
        require_mdp(mdp)
        gamma = checks.as_gamma(mdp.gamma, valid if shares is None else valid & (shares >= 0).all())
        return cls(mdp.outcomes.transitions(use), mdp.mean_reward.astype(np.float64), mdp.allowed, gamma, shares)

    def __call__(self, q: QTables) -> QTables:
        """T q."""
        return self.backup(self.values(q))

    def values(self, q: QTables) -> Values:
        return state_values(q, self.allowed) if self.shares is None else expected_values(q, self.shares)

    @property
    def reads(self) -> PairMask:
        """The pairs that the state values depend on."""
        return self.allowed if self.shares is None else self.shares > 0

    def magnitudes(self, q: QTables) -> Values:
        """The size of the terms of each state value. Its rounding is relative to that, even where they cancel."""
        xp = namespace(self, q)
        return xp.abs(self.values(q if self.shares is None else xp.abs(q)))

    def expected_next(self, v: Flag) -> QTables:
        """E[v(s′) | s, a] for `v` `[..., S]`, with no value after an episode ends."""
        return self.transitions.apply(jnp.asarray(v, jnp.float64)).reshape(*v.shape, -1)

    def backup(self, v: Values) -> QTables:
        """R + γ P v, which is 0 on barred pairs."""
        columns = self.backup_columns(v.reshape(-1, v.shape[-1]).T)
        return columns.T.reshape(*v.shape, -1)

    def backup_columns(self, v: Float[Array, "S B"]) -> Float[Array, "pairs B"]:
        """`backup` with the batch last, which suits a sparse P."""
        chex.assert_shape(v, (len(self.allowed), None))
        return self.mean_reward.reshape(-1, 1) + self.gamma * self.transitions.times(widen(v))


def mask_barred(q: Array, allowed: Flag, fill: float = -np.inf) -> Array:
    xp = namespace(q, allowed)
    return xp.where(xp.broadcast_to(allowed, q.shape), q, np.array(fill, q.dtype))


def on_allowed(q: QTables, allowed: PairMask) -> QTables:
    """`q` in float64, with 0 on the pairs that cannot be played."""
    return mask_barred(widen(q), allowed, 0)


def as_reported(q: QTables, allowed: PairMask) -> QTables:
    """`q` as users get it: -inf for a barred action, and 0 in a terminal state."""
    return mask_barred(mask_barred(q, allowed), allowed.any(-1, keepdims=True), 0)


def state_values(q: QTables, allowed: PairMask) -> Values:
    """V(s) = the max of q(s, ·) over allowed actions, and 0 in terminal states."""
    return mask_barred(mask_barred(widen(q), allowed).max(-1), allowed.any(-1), 0)


def expected_values(q: Float[Array, "... m A"], shares: Float[Array, "m A"]) -> Float[Array, "... m"]:
    """V(s) = Σ_a π(a | s) q(s, a), whatever q holds for the actions that are not played."""
    xp = namespace(q, shares)
    return (mask_barred(widen(q), shares != 0, 0) * xp.broadcast_to(shares, q.shape)).sum(-1)


def greedy(q: QTables, allowed: PairMask) -> Int[Array, "... S"]:
    """The lowest best allowed action; 0 in terminal states."""
    return argmax(mask_barred(widen(q), allowed))


def all_finite(q: QTables, allowed: PairMask) -> Bool[Array, "..."]:
    """Whether each table is finite on the allowed pairs. XLA's max can drop NaN, so it cannot tell."""
    return namespace(q, allowed).isfinite(mask_barred(q, allowed, 0)).all((-2, -1))


def as_tables(name: str, tables: ArrayLike, shape: tuple[int, int] | None = None) -> Array:
    """Floating-point tables `[..., S, A]`, left on their device and in their own precision."""
    if not isinstance(tables, jax.Array) or jnp.issubdtype(tables.dtype, jnp.complexfloating):
        tables = checks.as_numbers(name, tables)
    if shape is not None and tables.shape[-2:] != shape:
        raise InputError(f"{name} has shape {tables.shape}, but its last axes must be [S, A] = {shape}.")
    usable = jnp.issubdtype(tables.dtype, jnp.floating) and tables.dtype.isnative and tables.itemsize <= 8
    return tables if usable else tables.astype(np.float64)


def tables_on(mdp: MDP, name: str, tables: ArrayLike) -> QTables:
    """Checked tables in a model's ids. One that remembers labels, such as `fit.q`, is matched by them."""
    tables = mdp.labels.arrange(name, tables, mdp.shape, mdp.allowed, 0)
    tables = as_tables(name, tables, mdp.shape)
    if is_concrete(tables, mdp.allowed):
        checks.require_finite(name, np.asarray(tables), where=np.asarray(mdp.allowed))
    return tables


@entry_point
def bellman_backup(mdp: MDP, q: ArrayLike, *, policy: PolicyLike | None = None) -> QTables:
    """(T q)(s, a) = R(s, a) + γ E[max_a′ q(s′, a′)], with no value after an episode ends.

    Args:
        mdp: The model.
        q: Action values, `[S, A]` or a stack `[..., S, A]`. Pairs that are not allowed are ignored, and are
            0 in the result.
        policy: A policy π, as `evaluate` takes it. Its mean over a′ then takes the place of the max.
    """
    require_mdp(mdp)
    tables = tables_on(mdp, "q", q)
    shares = shares_if_any(mdp, policy)
    if tables.ndim > 2:
        return _backup(Bellman.of(mdp, Use.BATCHES, shares), tables)
    return mdp.labels.tag(_backup(Bellman.of(mdp, shares=shares), tables))


@jax.jit
def _backup(bellman: Bellman, q: QTables) -> QTables:
    return spoil(all_finite(q, bellman.allowed), bellman(q))


@entry_point
def greedy_policy(mdp: MDP, q: ArrayLike) -> Int[Array, "... S"]:
    """The best allowed action of `q` `[..., S, A]` in each state; ties go to the lowest action.

    Given state values v `[S]`, it looks one step ahead in the model: it is greedy for R + γ P v.
    """
    require_mdp(mdp)
    q = q if labels_of(q) else mdp.labels.arrange("q", q, mdp.shape, mdp.allowed, 0)
    if checks.rank_of("q", q) == 1:
        q = _look_ahead(Bellman.of(mdp), _values_on(mdp, q))
    tables = tables_on(mdp, "q", q)
    policy = spoil(all_finite(tables, mdp.allowed), greedy(tables, mdp.allowed))
    return mdp.labels.tag(policy) if policy.ndim == 1 else policy


def _values_on(mdp: MDP, given: ArrayLike) -> Values:
    """Checked state values in a model's ids, and 0 in terminal states."""
    v = checks.as_numbers("v", given, np.float64)
    acts = ~mdp.terminal
    own = labels_of(given)
    if own is None or not own.states:
        checks.require_shape("v", v, (mdp.num_states,), "[S]")
    else:
        v = v[mdp.labels.states_in(own, np.arange(mdp.num_states), "v", acts)]
    return spoil(checks.require_finite("v", v, where=acts), mask_barred(v, acts, 0))


_look_ahead = jax.jit(Bellman.backup)
