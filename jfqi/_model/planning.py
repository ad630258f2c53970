"""Optimal values and the values of a policy, to rounding error."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import EPS, Array, InputError, record
from jfqi._base.checks import require
from jfqi._base.precision import as_array, entry_point, first_true, is_concrete
from jfqi._model.bellman import Bellman, greedy, mask_barred, state_values
from jfqi._model.chains import DIRECT_STATES, chain_values, reaches
from jfqi._model.mdp import MDP
from jfqi._model.policy import choices_on

# Action values this close, relative to the largest value, are equal up to rounding.
_TIE = 32 * EPS


@record
class Solution:
    """The optimum of a model.

    Attributes:
        q: Q*, `[S, A]`; -inf on barred actions and 0 in terminal states.
        v: V*, `[S]`.
        policy: An optimal action for each state, `[S]`.
        value: J* = start · V*.
        rounding: A bound on the rounding error of each state's value, `[S]`.
    """

    q: Array
    v: Array
    policy: Array
    value: Array
    rounding: Array


@record
class Evaluation:
    """The true values of a policy.

    Attributes:
        q: Q^π, `[S, A]`; -inf on barred actions and 0 in terminal states.
        v: V^π, `[S]`.
        value: J(π) = start · V^π.
    """

    q: Array
    v: Array
    value: Array


@entry_point
def solve(mdp: MDP) -> Solution:
    """Solves Q* = T Q* by policy iteration. Works under `jit` and `vmap`.

    At γ = 1, a loop that pays 0 for ever counts as an ending, and a model whose value is unbounded is
    refused. The policy then ends its episodes, which a greedy one with other tie-breaks may not.

    >>> solve(MDP.from_arrays([[[1.0], [1.0]]], [[0.0, 1.0]], gamma=0.5)).q
    array([[1., 2.]])
    """
    bellman = Bellman.of(mdp)
    solution, stuck, gaining = _solve(bellman, mdp.start, _ending_pairs(mdp))
    require(
        ~as_array(gaining),
        lambda s: f"The value is unbounded at gamma 1: from state {s} a loop earns reward for ever. {_MEND}",
    )
    require(
        ~as_array(stuck),
        lambda s: f"The value is unbounded or undefined at gamma 1: from state {s} no policy ends. {_MEND}",
    )
    _require_solved(solution.v)
    return solution


@entry_point
def evaluate(mdp: MDP, policy: Array) -> Evaluation:
    """Solves V^π = R_π + γ P_π V^π. Works under `jit` and `vmap`.

    At γ = 1, a state from which the policy can loop at a cost for ever has the value -inf. A policy
    that can earn reward for ever is refused.

    Args:
        mdp: The model.
        policy: Actions `[S]`, or probabilities `[S, A]`.
    """
    bellman = Bellman.of(mdp)
    policy, valid = choices_on(mdp, policy)
    evaluation, gaining = _evaluate(bellman, mdp.start, _ending_pairs(mdp), policy, valid)
    require(
        ~as_array(gaining),
        lambda s: (
            f"The value is unbounded or undefined at gamma 1: from state {s} the policy can earn reward "
            f"and never end. {_MEND}"
        ),
    )
    _require_solved(evaluation.v)
    return evaluation


_MEND = "Mark the endings, or use gamma below 1."


def _require_solved(v: Array) -> None:
    if is_concrete(v) and (np.isnan(v) | np.isposinf(v)).any():
        raise InputError("The values overflow or do not settle in float64; scale the rewards or lower gamma.")


def _ending_pairs(mdp: MDP) -> Array:
    """The pairs that can end an episode, `[S, A]`; None where γ is known to be below 1."""
    if is_concrete(mdp.gamma) and mdp.gamma < 1:
        return None
    outcomes = mdp.outcomes
    return (outcomes.expectation(outcomes.done) > 0) | (outcomes.expectation(1.0) == 0)


def _under(policy: Array, table: Array) -> Array:
    """The mean of a finite table `[S, A]` under the policy, `[S]`."""
    if policy.ndim == 1:
        policy = policy[:, None] == jnp.arange(table.shape[1])[None]
    return (policy * table.astype(jnp.float64)).sum(1)


def _public_q(q: Array, allowed: Array) -> Array:
    return mask_barred(q, allowed | ~allowed.any(1, keepdims=True))


def _start_value(start: Array, v: Array) -> Array:
    return jnp.where(start > 0, start * v, 0).sum()


@jax.jit
def _evaluate(bellman: Bellman, start: Array, ends: Array, policy: Array, valid: Array) -> Any:
    chain, reward = bellman.transitions.mix_rows(policy), _under(policy, bellman.mean_reward)
    settled = losing = gaining = jnp.zeros(len(reward), bool)
    if ends is not None:
        undiscounted = bellman.gamma == 1
        idle = ~reaches(chain, (reward != 0) | ~undiscounted)
        trapped = ~reaches(chain, idle | (_under(policy, ends) > 0) | ~undiscounted)
        losing = reaches(chain, trapped)
        # A reward on the way into a trap is paid finitely often, if what follows never pays again.
        sinking = trapped & ~reaches(chain, trapped & (reward > 0))
        gaining = trapped & ~reaches(chain, sinking)
        settled = idle | losing
    discount, zero = jnp.where(settled, 0, bellman.gamma), jnp.zeros_like(reward)
    v = chain_values(chain, discount, jnp.where(settled, 0, reward), zero)
    q = _public_q(bellman.backup(v), bellman.allowed)
    if ends is not None:
        q = jnp.where(bellman.expected_next(losing) > 0, -jnp.inf, q)
        v = jnp.where(losing, -jnp.inf, v)
    valid &= ~gaining.any() & ~jnp.isnan(bellman.gamma)
    evaluation = Evaluation(q, v, _start_value(start, v))
    return jax.tree.map(lambda values: jnp.where(valid, values, jnp.nan), evaluation), gaining


def _proper_start(bellman: Bellman, ends: Array) -> tuple[Array, Array, Array]:
    """For γ = 1: a policy that ends, the states that can idle for ever at no reward, and those with neither."""
    allowed, undiscounted = bellman.allowed, bellman.gamma == 1

    def shrink(carry: Any) -> Any:
        kept = carry[0] & (bellman.expected_next(~carry[0].any(1)) == 0)
        return kept, (kept != carry[0]).any()

    free = allowed & (bellman.mean_reward == 0) & undiscounted
    idling = lax.while_loop(lambda carry: carry[1], shrink, (free, free.any()))[0]

    def grow(carry: Any) -> Any:
        policy, covered, _ = carry
        # The likeliest step towards an ending keeps the first linear system well conditioned.
        progress = mask_barred(bellman.expected_next(covered) + ends + ~undiscounted, allowed, 0)
        added = (progress.max(1) > 0) & ~covered
        return jnp.where(added, greedy(progress, allowed), policy), covered | added, added.any()

    can_idle = idling.any(1) | ~allowed.any(1)
    first = (greedy(idling.astype(jnp.float32), allowed), can_idle, np.True_)
    policy, covered, _ = lax.while_loop(lambda carry: carry[2], grow, first)
    return policy, can_idle, ~covered


@jax.jit
def _solve(bellman: Bellman, start: Array, ends: Array) -> tuple[Solution, Array, Array]:
    allowed, gamma = bellman.allowed, bellman.gamma
    states = len(allowed)
    nowhere = jnp.zeros(states, bool)
    if ends is None:
        policy, idle, stuck = greedy(bellman.mean_reward, allowed), nowhere, nowhere
    else:
        policy, idle, stuck = _proper_start(bellman, ends)

    def improve(carry: dict[str, Array]) -> dict[str, Array]:
        policy, idle, gaining = carry["policy"], carry["idle"], nowhere
        chain = bellman.transitions.mix_rows(policy)
        if ends is not None:
            # Strict improvement of a policy that ends can only close a loop that gains.
            gaining = ~reaches(chain, idle | (_under(policy, ends) > 0) | (gamma < 1))
        stopped = idle | gaining
        # Early policies are soon replaced, so an iterative solve of their values may be rough.
        rough = (gamma < 1) & (states > DIRECT_STATES)
        slack = jnp.where(rough, 0.03 * 0.97 ** carry["round"] * carry["gap"], 0)
        reward = jnp.where(stopped, 0, _under(policy, bellman.mean_reward))
        v = chain_values(chain, jnp.where(stopped, 0, gamma), reward, carry["best"], slack)
        q = bellman.backup(v)
        best = state_values(q, allowed)
        tie = _TIE * jnp.abs(v).max()
        switch = best > jnp.where(idle, 0, _under(policy, q)) + tie
        # Rounding can make equal actions look better in turn; true progress raises some value.
        stalled = (slack == 0) & (carry["slack"] == 0) & ~(v > carry["v"] + tie).any()
        again = ((switch.any() & ~stalled) | (slack > tie / 8)) & ~gaining.any() & jnp.isfinite(v).all()
        return {
            "policy": jnp.where(switch & again, greedy(q, allowed), policy),
            "idle": idle & ~switch,
            "v": v,
            "q": q,
            "best": best,
            "gap": jnp.where(switch.any(), jnp.abs(best - v).max(), 0),
            "slack": slack,
            "round": carry["round"] + 1,
            "gaining": gaining,
            "again": again,
        }

    zero = jnp.zeros(states)
    first = {"policy": policy, "idle": idle, "v": zero - jnp.inf, "q": bellman.mean_reward, "best": zero}
    first |= {"gap": jnp.abs(bellman.mean_reward).max(), "slack": np.float64(0), "round": np.float64(0)}
    last: Any = lax.while_loop(lambda carry: carry["again"], improve, first | {"gaining": nowhere, "again": True})
    q, v = _public_q(last["q"], allowed), last["best"]
    lowest_tied = first_true(q >= (v - _TIE * jnp.abs(v).max())[:, None])
    valid = jnp.isfinite(last["v"]).all() & ~stuck.any() & ~last["gaining"].any() & ~jnp.isnan(gamma)
    policy = jnp.where(valid, jnp.where(gamma < 1, lowest_tied, last["policy"]), -1)
    q, v = jnp.where(valid, q, jnp.nan), jnp.where(valid, v, jnp.nan)
    rounding = jnp.full(states, EPS * (32 + states**0.5) * jnp.abs(v).max() / jnp.maximum(1 - gamma, 2.0**-12))
    return Solution(q, v, policy, _start_value(start, v), rounding), stuck, last["gaining"] & ~stuck.any()
