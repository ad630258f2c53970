"""Planning in compiled code, for models that are small or discounted. What it does not settle goes to the host."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, Flag, Scalar
from jfqi._base.operators import Operator
from jfqi._base.precision import dot
from jfqi._base.types import QTable, Values
from jfqi._model.bellman import greedy, state_values
from jfqi._planning.chains import DENSE_STATES, invert, iterate
from jfqi._planning.steps import FAINT, Answer, Steps, has_risen, lowest, under


class _Values(NamedTuple):
    v: Values
    solved: Flag
    budget: Scalar
    inverse: Array | None = None


def _values(
    steps: Steps, moves: Operator, policy: Array, reward: Values, guess: Values, slack: Scalar, budget: Scalar
) -> _Values:
    chain = moves.mix_rows(policy)
    if len(reward) <= DENSE_STATES:
        inverse, ends = invert(steps.gamma * chain.to_dense(), steps.diagonal(policy, steps.odds.ending))
        v = dot(inverse, reward)
        return _Values(v, ends.all() & jnp.isfinite(v).all(), budget - 64, inverse)
    leaving = steps.diagonal(policy, steps.odds.going)
    last = iterate(chain, steps.gamma[0, 0] / leaving, reward / leaving, guess, slack, budget * steps.suits_device)
    return _Values(last.x, last.solved & steps.suits_device, last.budget)


def _budget(steps: Steps) -> Scalar:
    """The matrix products after which the host's factorisation is the better bet. Its cost is that on a grid."""
    return np.int32(1000 + 10 * len(steps.reward) ** 0.5)


def _answer(solved: Flag, v: Values, *rest: Array) -> Answer:
    """An answer that has failed holds zeros, since a NaN would stop `jax.debug_nans`."""
    v, *parts = (jnp.where(solved, part, jnp.zeros_like(part)) for part in (v, *rest))
    return Answer(v, jnp.broadcast_to(~solved, len(v)).astype(np.int32), tuple(parts))


@jax.jit
def evaluation(steps: Steps, moves: Operator, policy: Array) -> Answer:
    reward = under(policy, steps.reward)
    v, solved, *_ = _values(steps, moves, policy, reward, jnp.zeros_like(reward), 0.0, _budget(steps))
    return _answer(solved, v, steps.backup(moves.apply(v), v))


@jax.jit
def linear(steps: Steps, moves: Operator, shares: QTable, side: Values, transposed: Array) -> Answer:
    if len(side) > DENSE_STATES:
        return _answer(np.False_, side)
    found = _values(steps, moves, shares, side, side, 0.0, 0)
    assert found.inverse is not None
    return _answer(found.solved, jnp.where(transposed, dot(side, found.inverse), found.v))


class _Round(NamedTuple):
    policy: Array
    values: _Values
    onward: Array
    best: Values
    highest: Values
    slack: Scalar
    again: Flag


@jax.jit
def optimum(steps: Steps, moves: Operator) -> Answer:
    """Policy iteration. Early policies are soon replaced, so an iterative solve of their values may be rough."""
    size = len(steps.reward)
    budget = 4 * _budget(steps)
    roughness = 0.1 * (size > DENSE_STATES)

    def improve(last: _Round) -> _Round:
        reward = under(last.policy, steps.reward)
        values = _values(steps, moves, last.policy, reward, last.best, last.slack, last.values.budget - 8)
        onward = moves.apply(values.v)
        worth = steps.worth(onward, values.v)
        gain = steps.gain(worth, last.policy)
        rough = last.slack > 0
        again = values.solved & (values.budget > 0) & (rough | (gain.any() & has_risen(values.v, last.highest)))
        return _Round(
            policy=jnp.where((gain > 0) & again, greedy(worth, steps.allowed), last.policy),
            values=values,
            onward=onward,
            best=state_values(worth, steps.allowed),
            highest=jnp.where(rough, last.highest, jnp.maximum(values.v, last.highest)),
            slack=roughness * gain.max() * values.budget / budget,
            again=again,
        )

    policy = greedy(steps.reward, steps.allowed)
    zero = jnp.zeros(size)
    unsolved = _Values(zero, np.False_, budget, None if roughness else jnp.eye(size))
    slack = roughness * jnp.abs(under(policy, steps.reward)).max()
    first = _Round(policy, unsolved, jnp.zeros(steps.reward.size), zero, zero - jnp.inf, slack, np.True_)
    last = lax.while_loop(lambda last: last.again, improve, first)

    v = last.values.v
    worth = steps.worth(last.onward, v)
    tied = steps.tied(worth)
    rounding = _rounding(steps, moves, last, worth)
    # Only the host can tell which tied action ends, whether to idle, and where faint values lead.
    delicate = (steps.gamma[0, 0] == 1) & ((tied.sum(1) > 1) | (steps.free.any(1) & (v <= 0)))
    delicate |= (v != 0) & (jnp.abs(v) < FAINT)
    solved = last.values.solved & (last.values.budget > 0) & ~delicate.any()
    q = steps.backup(last.onward, v)
    return _answer(solved, state_values(q, steps.allowed), q, lowest(tied), rounding)


def _rounding(steps: Steps, moves: Operator, last: _Round, worth: QTable) -> Values:
    v = last.values.v
    error = steps.step_error(last.policy, worth, v, moves.mix_rows(last.policy).apply(jnp.abs(v)))
    if last.values.inverse is not None:
        return dot(last.values.inverse, error)
    ceiling = jnp.full(len(v), error.max() / (1 - steps.gamma[0, 0]))

    def state_by_state() -> Values:
        # A solution whose residual is under half of each reward is at least half of the true one.
        slack = error / steps.diagonal(last.policy, steps.odds.going) / 2
        bound = _values(steps, moves, last.policy, error, jnp.zeros_like(v), slack, _budget(steps))
        return jnp.where(bound.solved, 2 * bound.v, ceiling)

    # Where all errors are of a size, one bound serves them all.
    alike = (error >= error.max() / 64) | ~steps.allowed.any(1)
    return lax.cond(alike.all() | ~last.values.solved, lambda: ceiling * steps.allowed.any(1), state_by_state)
