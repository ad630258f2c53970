"""Hands a planning job to the compiled planner or the host's, by one rule whether or not the model is traced."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, Flag
from jfqi._base.loops import spoil
from jfqi._base.operators import Operator
from jfqi._base.packing import Entries, resident
from jfqi._base.precision import as_array, is_concrete, rounding_of
from jfqi._model.graphs import as_matrix
from jfqi._model.mdp import MDP
from jfqi._model.outcomes import Outcomes
from jfqi._planning.chains import DENSE_STATES
from jfqi._planning.steps import Answer, Steps, Verdict, split

type Planner = Callable[..., Answer]
_IS_ONE_OFF = contextvars.ContextVar("is_one_off", default=False)
# Up to here the host solves even a dense model in less time than the other planner takes to compile.
_HOST_STATES = 1024


@contextlib.contextmanager
def sparing_compilation() -> Iterator[None]:
    """For a job that plans only a few times. Inside this block, a small concrete model is solved on the host."""
    token = _IS_ONE_OFF.set(True)
    try:
        yield
    finally:
        _IS_ONE_OFF.reset(token)


def plan(on_device: Planner, on_host: Planner, mdp: MDP, *tables: Array, valid: Flag = np.True_) -> Answer:
    """Calls `on_device(steps, moves, *tables)`, and `on_host` likewise unless that settles every state.

    No derivative passes through here.
    """
    moves, steps = _moves_and_steps(mdp)
    if not is_concrete(steps, tables):
        steps = dataclasses.replace(steps, gamma=spoil(valid, steps.gamma))
        return _plan_traced(on_device, on_host, steps, moves.transitions(), moves.entries()[:3], tables)
    is_brief = _IS_ONE_OFF.get() and mdp.num_states <= _HOST_STATES
    if steps.suits_device and not (is_brief or _is_corridor(moves)):
        with jax.core.eval_context():
            operator, odds = moves.cached("device", lambda: resident((moves.transitions(), steps.odds)))
            answer = jax.tree.map(np.asarray, on_device(dataclasses.replace(steps, odds=odds), operator, *tables))
        if answer.verdict[0] == Verdict.SOLVED:
            return answer
    return plan_on_host(on_host, mdp, *tables)


def plan_on_host(on_host: Planner, mdp: MDP, *tables: Array) -> Answer:
    """Compiles nothing, which suits a concrete model that is solved once."""
    moves, steps = _moves_and_steps(mdp)
    steps, tables = jax.tree.map(np.asarray, (steps, tables))
    return on_host(steps, moves.cached("matrix", lambda: as_matrix(moves.entries())), *tables)


def _moves_and_steps(mdp: MDP) -> tuple[Outcomes, Steps]:
    moves, odds = mdp.outcomes.cached("split", lambda: split(mdp.outcomes))
    gamma = as_array(mdp.gamma, np.float64).reshape(1, 1)
    suffered = rounding_of(moves.probability, mdp.mean_reward, mdp.gamma)
    return moves, Steps(odds, as_array(mdp.mean_reward, np.float64), as_array(mdp.allowed), gamma, suffered)


def _is_corridor(outcomes: Outcomes) -> bool:
    """Whether the model is plainly so long and thin that iterating would only waste time."""
    S, A = outcomes.shape

    def longest_move() -> int:
        return np.max(np.abs(outcomes.next_state - outcomes.pair // A), where=~outcomes.done, initial=0)

    return S > 2000 and outcomes.cached("longest move", longest_move) <= 8


@jax.jit(static_argnums=(0, 1))
def _plan_traced(on_device: Planner, on_host: Planner, steps: Steps, moves: Operator, *rest: tuple) -> Answer:
    steps, moves, (entries, tables) = lax.stop_gradient((steps, moves, rest))
    answer = on_device(steps, moves, *tables)
    # Small models under `vmap` go to the host together, and are solved as the separate parts of one model.
    batching = "broadcast_all" if len(steps.reward) <= DENSE_STATES else "sequential"
    shapes = jax.eval_shape(_as_words, answer)
    callback = functools.partial(_answer_on_host, on_host, shapes)

    def ask_host(last: tuple[Flag, Answer]) -> tuple[Flag, Answer]:
        wanted, _ = last
        words = jax.pure_callback(callback, shapes, wanted, _as_words((steps, entries, tables)), vmap_method=batching)
        return np.False_, jax.tree.map(_from_words, words)

    # Under `vmap`, `cond` would always run its branch. A loop runs only if some model needs it.
    wanted = answer.verdict.any() & (steps.gamma[0, 0] >= 0)
    return lax.while_loop(lambda last: last[0], ask_host, (wanted, answer))[1]


def _as_words(tree: object) -> object:
    """With x64 off, a callback would round float64 to float32, so each crosses as two 32-bit words."""
    return jax.tree.map(lambda x: lax.bitcast_convert_type(x, np.uint32) if x.dtype == np.float64 else x, tree)


def _from_words(leaf: Array) -> Array:
    if leaf.dtype != np.uint32:
        return leaf
    return leaf.view(np.float64)[..., 0] if is_concrete(leaf) else lax.bitcast_convert_type(leaf, jnp.float64)


def _answer_on_host(on_host: Planner, shapes: Answer, wanted: Array, words: object) -> Answer:
    wanted = np.asarray(wanted)
    results = jax.tree.map(lambda shape: np.zeros(wanted.shape + shape.shape, shape.dtype), shapes)
    if not wanted.any():
        return results
    steps, (pair, state, weight), tables = jax.tree.map(lambda leaf: _from_words(np.asarray(leaf)[wanted]), words)
    models, S, A = steps.reward.shape
    first = S * np.arange(models)[:, None]
    entries = Entries((pair + A * first).ravel(), (state + first).ravel(), weight.ravel(), (models * S * A, models * S))
    steps = dataclasses.replace(steps, gamma=steps.gamma.repeat(S, 1))
    steps, tables = jax.tree.map(lambda leaf: leaf.reshape(models * S, *leaf.shape[2:]), (steps, tables))
    answer = on_host(steps, as_matrix(entries), *tables)
    for result, leaf in zip(jax.tree.leaves(results), jax.tree.leaves(answer), strict=True):
        result[wanted] = np.ascontiguousarray(leaf).view(result.dtype).reshape(models, *result.shape[wanted.ndim :])
    return results
