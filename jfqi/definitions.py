"""Fitted Q-Iteration on a finite class, as the mathematics reads.

These are plain jitted functions with the positional arguments of their namesakes in `jfqi`, which are tested against
them. They compute in JAX's current precision, check only shapes, ignore labels, and take time N × n for each target.
The losses and the inherent Bellman error are differentiable. To change the algorithm, copy this file.
A `policy` is actions `[S]` or probabilities `[S, A]`; its mean takes the place of the max.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax

from jfqi._base import Array, Bool, Float, Int
from jfqi._base.precision import in_callers_precision
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP
from jfqi._search.closure import Closure
from jfqi._search.function_class import Update

__all__ = ["Iterates", "backup", "check_closure", "empirical_loss", "empirical_update", "fqi", "loss", "state_values"]


def state_values(
    f: Float[Array, "S A"], allowed: Bool[Array, "S A"] | None, policy: Array | None = None
) -> Float[Array, " S"]:
    """V_f(s) = max_a f(s, a), or Σ_a π(a | s) f(s, a), over the allowed actions; 0 in a state that has none."""
    if allowed is None:
        allowed = jnp.ones(f.shape, bool)
    if policy is None:
        return jnp.where(allowed.any(1), jnp.where(allowed, f, -jnp.inf).max(1), 0)
    shares = jnp.asarray(policy)
    if shares.ndim == 1:
        shares = jax.nn.one_hot(shares, f.shape[1])
    chex.assert_equal_shape([f, shares])
    return jnp.sum(shares * jnp.where(allowed, f, 0), 1)


def loss(
    f: Float[Array, "S A"],
    f_prev: Float[Array, "S A"],
    data: Dataset | Counts,
    gamma: Array,
    *,
    policy: Array | None = None,
) -> Float[Array, ""]:
    """L_D(f; f′) = the mean over rows of (f(s, a) − r − γ V_f′(s′))², with no value after an ending."""
    chex.assert_equal_shape([f, f_prev])
    rows = data.outcomes if isinstance(data, Counts) else data
    next_value = jnp.where(rows.done, 0, state_values(f_prev, data.allowed, policy)[rows.next_state])
    target = rows.reward + gamma * next_value
    if isinstance(data, Dataset):
        return jnp.mean((f[data.state, data.action] - target) ** 2)
    # Counts hold each distinct row once, with its share of the log, and the spread of its rewards apart.
    share = data.rho.ravel()[data.outcomes.pair] * data.outcomes.probability
    return jnp.sum(share * (f.ravel()[data.outcomes.pair] - target) ** 2) + data.noise


@jax.jit
def empirical_loss(
    F: Float[Array, "N S A"], f_prev: Array, data: Dataset | Counts, gamma: Array, *, policy: Array | None = None
) -> Array:
    """L_D(f; f′) for every member f, `[N]`; for a stack of targets, `[M, N]`."""
    F = jnp.asarray(F, float)
    f_prev = jnp.asarray(f_prev, float)
    data = in_callers_precision(data)
    chex.assert_rank([F, f_prev], [3, {2, 3}])

    def of_every_member(target: Array) -> Array:
        return jax.vmap(lambda f: loss(f, target, data, gamma, policy=policy))(F)

    return of_every_member(f_prev) if f_prev.ndim == 2 else lax.map(of_every_member, f_prev)


@jax.jit
def empirical_update(
    F: Float[Array, "N S A"], f_prev: Array, data: Dataset | Counts, gamma: Array, *, policy: Array | None = None
) -> Update:
    """φ(f′) = argmin over F of L_D(·; f′). Ties go to the lowest index."""
    losses = empirical_loss(F, f_prev, data, gamma, policy=policy)
    return Update(index=losses.argmin(-1), loss=losses.min(-1))


class Iterates(NamedTuple):
    """The index of each of f_1 … f_k, the table of the last, and its greedy actions."""

    path: Int[Array, " k"]
    q: Float[Array, "S A"]
    policy: Int[Array, " S"]


@partial(jax.jit, static_argnames="iterations")
def fqi(
    F: Array,
    data: Dataset | Counts | MDP,
    gamma: Array,
    iterations: int,
    init: Array | None = None,
    *,
    policy: Array | None = None,
) -> Iterates:
    """f_k = φ(f_{k−1}), from f₀ = `init`, or else the zero function. A model stands for unlimited data."""
    log = Counts.unlimited(data) if isinstance(data, MDP) else data
    members = jnp.asarray(F, float)
    first = jnp.zeros_like(members[0]) if init is None else jnp.asarray(init, float)

    def step(f: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        index = empirical_loss(members, f, log, gamma, policy=policy).argmin()
        return members[index], index

    last, path = lax.scan(step, first, length=iterations)
    allowed = jnp.ones(last.shape, bool) if data.allowed is None else data.allowed
    q = jnp.where(allowed.any(1, keepdims=True), jnp.where(allowed, last, -jnp.inf), 0)
    return Iterates(path, q, q.argmax(1))


def backup(mdp: MDP, f: Float[Array, "S A"], *, policy: Array | None = None) -> Float[Array, "S A"]:
    """(T f)(s, a) = E[r + γ V_f(s′) | s, a]."""
    outcomes = mdp.outcomes
    next_value = jnp.where(outcomes.done, 0, state_values(f, mdp.allowed, policy)[outcomes.next_state])
    terms = outcomes.probability * (outcomes.reward + mdp.gamma * next_value)
    return jax.ops.segment_sum(terms, outcomes.pair, f.size).reshape(f.shape)


@jax.jit
def check_closure(
    F: Float[Array, "N S A"], mdp: MDP, rho: Float[Array, "S A"] | None = None, *, policy: Array | None = None
) -> Closure:
    """The inherent Bellman error, max over f′ of min over f of ‖f − T f′‖² under ρ, and whether T F ⊆ F."""
    F = 1.0 * jnp.asarray(F)
    mdp = in_callers_precision(mdp)
    chex.assert_shape(F, (None, *mdp.shape))
    weights = mdp.allowed * (1.0 if rho is None else jnp.asarray(rho))
    members = jnp.where(mdp.allowed[None], F, 0).astype(float)
    rewards = jnp.abs(mdp.outcomes.reward)

    def compare(f_prev: Array) -> tuple[Array, Array]:
        gaps = members - backup(mdp, f_prev, policy=policy)[None]
        distances = jnp.sum(weights[None] * gaps**2, (1, 2)) / weights.sum()
        # "Equal" allows a few units in the last place of the terms of the backup.
        terms = backup(replace(mdp, outcomes=replace(mdp.outcomes, reward=rewards)), jnp.abs(f_prev), policy=policy)
        is_equal = abs(gaps) <= 8 * jnp.finfo(F.dtype).eps * terms[None]
        return distances, is_equal.all((1, 2)).any()

    distances, is_member = lax.map(compare, members)
    distance = distances.min(1)
    error = distance.max()
    worst = distance.argmax()
    missing = jnp.where(is_member.all(), -1, jnp.where(is_member, -1, distance).argmax())
    target = F[jnp.where(missing < 0, worst, missing)]
    return Closure(is_member.all(), error, error, worst, missing, target, distances.argmin(1), distance)
