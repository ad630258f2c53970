"""Optimal values and the values of a policy, to rounding error, with their derivatives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, Flag, InputError, Int, Scalar, checks, record
from jfqi._base.loops import pick, segment_sum, spoil, take
from jfqi._base.precision import argmax, entry_point, in_float64, is_concrete, namespace
from jfqi._base.types import QStack, QTable, Values
from jfqi._model.bellman import Bellman, as_reported
from jfqi._model.mdp import MDP, require_mdp
from jfqi._model.policy import PolicyLike, as_shares, chain_of, choices_on, is_bare_table, schedule_on, shares_on
from jfqi._planning import device_planner, host_planner
from jfqi._planning.dispatch import plan
from jfqi._planning.steps import Answer, Verdict, under


@record
class Solution:
    """The optimum of a model.

    Attributes:
        q: Q*; -inf on barred actions and 0 in terminal states.
        v: V*.
        policy: An optimal action for each state.
        value: J* = start · V*.
        rounding: A bound on the rounding error of each state's value.
    """

    q: QTable
    v: Values
    policy: Int[Array, " S"]
    value: Scalar
    rounding: Values


@record
class Evaluation:
    """The true values of a policy.

    Attributes:
        q: Q^π; -inf on barred actions and 0 in terminal states.
        v: V^π.
        value: J(π) = start · V^π.
    """

    q: QTable
    v: Values
    value: Scalar


@entry_point
def solve(mdp: MDP) -> Solution:
    """Solves Q* = T Q* by policy iteration. Works under `jit`, `vmap` and `grad`.

    The result is exact up to rounding, and each state is rounded at the scale of the values that it can reach.
    Ties go to the lowest action. Derivatives in P, R, the start law and γ come from the Bellman equation, at the cost
    of one more linear solve. Where actions tie, they are those of the action that is picked.

    At γ = 1:

    - Ties go to the action that heads most directly for an ending, since another greedy policy may never end.
    - A loop whose mean rewards are all 0 counts as an ending, so a fair bet that can be repeated is worth 0. A mean
      counts as 0 within 1e-14 of the mean size of the rewards; or within 1e-7 to 2e-7, if the probabilities or a
      trace are in float32.
    - A loop whose rewards cancel only over several steps has no total, and is never chosen.
    - A model whose optimal value is unbounded in some state is refused.

    >>> solve(MDP.from_arrays([[[1.0], [1.0]]], [[0.0, 1.0]], gamma=0.5)).q
    array([[1., 2.]])
    """
    require_mdp(mdp)
    return _solve(mdp, "no policy ends")


@entry_point
def _solve(mdp: MDP, endless: str) -> Solution:
    answer = plan(device_planner.optimum, host_planner.optimum, mdp)
    valid = _require_settled(mdp, answer, "a loop earns reward for ever", endless)
    _, policy, rounding = answer.extras
    q, v = _with_derivatives(mdp, policy, answer)
    tag = mdp.labels.tag
    q, v, policy, value, rounding = spoil(valid, (q, v, policy, _start_value(mdp, v), rounding))
    return Solution(tag(q), tag(v), tag(policy), value, rounding)


@entry_point
def evaluate(mdp: MDP, policy: PolicyLike, horizon: int | None = None) -> Evaluation:
    """Solves V^π = R_π + γ P_π V^π. Works under `jit`, `vmap` and `grad`.

    Rounding and derivatives are as in `solve`, and there are also derivatives in the policy's probabilities.
    At γ = 1, a state from which the policy can loop at a cost for ever has the value -inf. A policy
    that can earn reward for ever is refused.

    Args:
        mdp: The model.
        policy: Actions `[S]`, probabilities `[S, A]`, a `Fit` or a function of states; or a rule for each step,
            `[H, S]` or `[H, S, A]`.
        horizon: H, to count only the first H steps; the values are those at step 0. `[H, S, A]` implies it.

    >>> mdp = MDP.from_arrays([[[1.0]]], [[1.0]], gamma=0.5)
    >>> float(evaluate(mdp, [0]).value), float(evaluate(mdp, [0], horizon=2).value)
    (2.0, 1.5)
    """
    require_mdp(mdp)
    horizon = horizon_of(mdp, policy, horizon)
    if horizon is None:
        choices, valid = choices_on(mdp, policy)
        answer = plan(device_planner.evaluation, host_planner.evaluation, mdp, choices, valid=valid)
        valid &= _require_settled(mdp, answer, "the policy can earn reward and never end", "the policy never ends")
        q, v = _with_derivatives(mdp, choices, answer)
    else:
        q, v = _first_values(Bellman.of(mdp), schedule_on(mdp, policy, horizon), horizon)
        valid = checks.require(namespace(v).isfinite(v), lambda _: "The values overflow float64; scale the rewards.")
    q, v, value = spoil(valid, (q, v, _start_value(mdp, v)))
    return Evaluation(mdp.labels.tag(q), mdp.labels.tag(v), value)


def fixed_point(mdp: MDP, policy: PolicyLike | None) -> Solution:
    """What FQI aims at: the optimum, or the values of a policy beside its likeliest actions."""
    if policy is None:
        return solve(mdp)
    shares = shares_on(mdp, policy)
    followed = _solve(chain_of(mdp, shares), "the policy never ends")
    moves = mdp.outcomes
    onward = namespace(moves, followed).where(moves.done, 0, pick(followed.v, moves.next_state))
    q = as_reported(mdp.mean_reward + mdp.gamma * moves.expectation(onward), mdp.allowed)
    return Solution(q, followed.v, argmax(shares), followed.value, followed.rounding)


def loss_of(mdp: MDP, optimum: Solution, v: Values) -> Array:
    """J* − J, summed state by state: a large value hides no other state's loss, and rounding counts as none."""
    gap = np.asarray(optimum.v) - v
    return (mdp.start * namespace(gap).where((gap > optimum.rounding) & (mdp.start > 0), gap, 0)).sum()


def horizon_of(mdp: MDP, policy: PolicyLike, horizon: int | None) -> int | None:
    """The checked horizon that is given, or that a policy `[H, S, A]` implies."""
    if horizon is not None:
        return checks.as_count("horizon", horizon)
    if not is_bare_table(policy):
        return None
    shape = checks.as_numbers("policy", policy).shape
    if len(shape) == 2 and shape != mdp.shape and shape[1] == mdp.num_states:
        raise InputError(
            f"policy has shape {shape}, not [S] or [S, A] = {mdp.shape}. "
            "If it changes with time, pass its length as `horizon`."
        )
    return checks.as_count("The policy's number of steps", shape[0]) if len(shape) == 3 else None


@jax.jit(static_argnums=2)
def _first_values(bellman: Bellman, schedule: QStack, horizon: int) -> tuple[QTable, Values]:
    def step_back(later: tuple[QTable, Values], shares: QTable | None) -> tuple[tuple[QTable, Values], None]:
        _, v = later
        q = bellman.backup(v)
        return (q, under(schedule[0] if shares is None else shares, q)), None

    end: tuple[QTable, Values] = (jnp.zeros(schedule.shape[1:]), jnp.zeros(schedule.shape[1]))
    q, v = lax.scan(step_back, end, schedule if len(schedule) > 1 else None, horizon, reverse=True)[0]
    return as_reported(q, bellman.allowed), v


def _require_settled(mdp: MDP, answer: Answer, gain: str, endless: str) -> Flag:
    def explain(_: int) -> str:
        state = np.argmax(answer.verdict)
        name = mdp.labels.states[state]
        if answer.verdict[state] == Verdict.UNSETTLED:
            return f"State {name}'s value overflows or does not settle in float64; scale the rewards or lower gamma."
        reason = gain if answer.verdict[state] == Verdict.GAINING else endless
        return (
            f"The value is unbounded or undefined at gamma 1: from state {name} {reason}. "
            "Mark the endings, or use gamma below 1."
        )

    return checks.require(answer.verdict <= 0, explain) & mdp.valid


def _start_value(mdp: MDP, v: Values) -> Scalar:
    xp = namespace(mdp.start, v)
    return (mdp.start * xp.where(xp.isfinite(v) | (mdp.start > 0), v, 0)).sum()


def _with_derivatives(mdp: MDP, choices: Array, answer: Answer) -> tuple[QTable, Values]:
    if is_concrete(mdp, choices):
        return answer.extras[0], answer.v
    shares = as_shares(choices, mdp.num_actions) * (mdp.allowed & (answer.verdict == Verdict.SOLVED)[:, None])
    return _fixed_point(mdp, shares, answer.extras[0], answer.v)


@jax.custom_jvp
def _fixed_point(mdp: MDP, shares: QTable, q: QTable, v: Values) -> tuple[QTable, Values]:
    """`q` and `v`, with the derivatives that q = R + γ P v and v = Σ π q imply."""
    return q, v


@_fixed_point.defjvp
@in_float64
def _differentiate(point: tuple, change: tuple) -> tuple[tuple[QTable, Values], tuple[QTable, Values]]:
    mdp, shares, *_ = point
    q, v = _fixed_point(*point)
    finite_q = jnp.where(jnp.isfinite(q), q, 0)
    finite_v = jnp.where(jnp.isfinite(v), v, 0)

    def backup(mdp: MDP, v: Values) -> QTable:
        return mdp.mean_reward + _onward(mdp, v)

    direct = jax.jvp(lambda mdp: backup(mdp, finite_v), (mdp,), change[:1])[1]
    dv = solve_chain(mdp, shares, under(shares, direct) + under(change[1], finite_q))[0]
    dq = jax.jvp(backup, (mdp, finite_v), (change[0], dv))[1]
    return (q, v), (jnp.where(jnp.isfinite(q), dq, 0), dv)


def _onward(mdp: MDP, v: Values) -> QTable:
    """γ P v."""
    pair, state, weight, (pairs, _) = mdp.outcomes.entries()
    return mdp.gamma * segment_sum(weight * take(v, state), pair, pairs).reshape(mdp.shape)


def solve_chain(mdp: MDP, shares: QTable, side: Values, transposed: bool = False) -> tuple[Values, Int[Array, " S"]]:
    """x with (I − γ P_π) x = side, or the same for the transpose, and each state's `Verdict`. It has derivatives."""

    def solver(transposed: bool) -> Callable[[object, Values], tuple[Values, Array]]:
        flags = np.full(mdp.num_states, transposed)
        return lambda _, side: plan(device_planner.linear, host_planner.linear, mdp, shares, side, flags)[:2]

    def system(x: Values) -> Values:
        return x - under(shares, _onward(mdp, x))

    def adjoint(x: Values) -> Values:
        pair, state, weight, _ = mdp.outcomes.entries()
        return x - mdp.gamma * segment_sum(weight * take((x[:, None] * shares).ravel(), pair), state, len(x))

    if is_concrete(mdp, shares, side):
        return solver(transposed)(None, side)
    operator = adjoint if transposed else system
    return lax.custom_linear_solve(operator, side, solver(transposed), solver(not transposed), has_aux=True)
