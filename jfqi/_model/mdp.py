"""Finite Markov decision processes, and the checked ways to build one."""

import dataclasses
from typing import Any

import numpy as np

from jfqi._base import checks
from jfqi._base.checks import as_flags, as_ids, as_numbers, require, require_shape
from jfqi._base.loops import segment_sum
from jfqi._base.precision import Array, in_float64, is_concrete, namespace
from jfqi._base.records import record
from jfqi._model.outcomes import Outcomes

MAX_PAIRS = 2**28
# Up to this many cells the zeros of P are kept, so that models of one size stack for `vmap`.
_KEEP_ZEROS = 2**16


@record
class MDP:
    """A finite MDP. Build one with `from_arrays`, `from_outcomes` or `from_gymnasium`.

    Attributes:
        outcomes: The sparse dynamics.
        mean_reward: R(s, a), `[S, A]`; 0 where the pair is not allowed.
        allowed: The pairs that can be played, `[S, A]`. A terminal state has none, and its value is 0.
        start: The law of the first state, `[S]`.
        gamma: The discount. NaN marks a model that was built under a trace from bad input.
    """

    outcomes: Outcomes
    mean_reward: Array
    allowed: Array
    start: Array
    gamma: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.outcomes.shape

    @property
    def num_states(self) -> int:
        return self.shape[0]

    @property
    def num_actions(self) -> int:
        return self.shape[1]

    @property
    def terminal(self) -> Array:
        """The states that have no action, `[S]`."""
        return ~self.allowed.any(-1)

    @in_float64
    def with_gamma(self, gamma: Array) -> "MDP":
        """The same model under another discount, which may be traced."""
        return dataclasses.replace(self, gamma=checks.as_gamma(gamma, self.gamma == self.gamma))

    @classmethod
    @in_float64
    def from_arrays(
        cls,
        P: Array,
        R: Array,
        *,
        gamma: Array,
        start: Array = None,
        terminal: Array = None,
        allowed: Array = None,
        layout: str = "sas",
    ) -> "MDP":
        """Builds a model from dense arrays. Works under `jit` and `vmap`.

        Args:
            P: Transition probabilities, `[S, A, S]`, or `[A, S, S]` with `layout="ass"`.
            R: Rewards, `[S, A]` or shaped like `P`. In `[S, A]` rewards, -inf bars the action.
            gamma: The discount, in [0, 1].
            start: The law of the first state, `[S]`; by default uniform over non-terminal states.
            terminal: `[S]` flags. Entering such a state ends the episode; its rows are ignored.
            allowed: `[S, A]` flags. A barred action never enters a max; its row is ignored.
            layout: The order of `P`'s axes.

        >>> MDP.from_arrays([[[1.0], [1.0]]], [[0.0, 1.0]], gamma=0.5).shape
        (1, 2)
        """
        if layout not in ("sas", "ass"):
            raise ValueError(f"layout is {layout!r}; it must be 'sas' or 'ass'.")
        xp = namespace(P, R, terminal, allowed)
        P, R = xp.asarray(as_numbers("P", P)), xp.asarray(as_numbers("R", R, np.float64))
        if P.ndim != 3 or P.shape[2] != P.shape[0 if layout == "sas" else 1] or P.size == 0:
            raise ValueError(
                f"P has shape {P.shape}, but must be [S, A, S], or [A, S, S] with layout='ass'; layout is {layout!r}."
            )
        if layout == "ass":
            P, R = P.swapaxes(0, 1), R.swapaxes(0, 1) if R.ndim == 3 else R
        S, A = P.shape[:2]
        if R.shape not in ((S, A), P.shape):
            raise ValueError(f"R has shape {R.shape}, but must be [S, A] = {(S, A)} or shaped like P.")
        terminal = xp.zeros(S, bool) if terminal is None else xp.asarray(as_flags("terminal", terminal))
        require_shape("terminal", terminal, (S,), "[S]")
        allowed = xp.ones((S, A), bool) if allowed is None else xp.asarray(as_flags("allowed", allowed))
        require_shape("allowed", allowed, (S, A), "[S, A]")
        allowed = allowed & ~terminal[:, None] & (-np.inf != R if R.ndim == 2 else True)
        valid = require(
            allowed.any(1) | terminal,
            lambda s: f"state {s} has no allowed action; allow one, or mark the state as terminal.",
        )
        every = P.size <= _KEEP_ZEROS or xp is not np
        cell = xp.arange(P.size) if every else np.flatnonzero((P != 0) & allowed[..., None])
        pair, next_state = cell // S, cell % S
        played = allowed.ravel()[pair]
        probability = xp.where(played, P.ravel()[cell], 0).astype(np.float64)
        reward = xp.where(played, R.ravel()[pair if R.ndim == 2 else cell], 0)
        return _assemble(pair, next_state, probability, reward, False, allowed, gamma, start, valid)

    @classmethod
    @in_float64
    def from_outcomes(
        cls,
        state: Array,
        action: Array,
        next_state: Array,
        probability: Array,
        reward: Array,
        done: Array = None,
        *,
        gamma: Array,
        start: Array = None,
        shape: tuple[int, int] | None = None,
    ) -> "MDP":
        """Builds a sparse model from one entry per outcome, each argument being `[K]`.

        Repeated entries add up; entries that differ only in reward make the reward random. A pair with
        no entry is barred, and a state with no entry is terminal.

        Args:
            state: The state that is left.
            action: The action that is taken.
            next_state: The state that is entered.
            probability: Of this outcome, given the state and the action.
            reward: The reward that is paid.
            done: Whether the outcome ends the episode.
            gamma: The discount, in [0, 1].
            start: The law of the first state, `[S]`; by default uniform over non-terminal states.
            shape: (S, A). By default the largest ids tell; needed when ids are traced.
        """
        ids = {"state": state, "action": action, "next_state": next_state}
        columns = {name: as_ids(name, value) for name, value in ids.items()}
        columns["probability"] = as_numbers("probability", probability, np.float64)
        columns["reward"] = as_numbers("reward", reward, np.float64)
        size = columns["state"].size
        columns["done"] = np.zeros(size, bool) if done is None else as_flags("done", done)
        if size == 0:
            raise ValueError("The model is empty: it needs at least one outcome.")
        for name, column in columns.items():
            require_shape(name, column, (size,), "one entry per outcome, [K]")
        state, action, next_state, probability, reward, done = columns.values()
        if shape is None:
            if not is_concrete(state, action, next_state):
                raise ValueError("Traced ids cannot tell the model's size; pass shape=(S, A).")
            shape = (max(int(state.max()), int(next_state.max()), 0) + 1, max(int(action.max()), 0) + 1)
        S, A = require_table_fits(shape)
        valid = checks.require_ids("state", state, S) & checks.require_ids("action", action, A)
        valid &= checks.require_ids("next_state", next_state, S)
        pair = state * A + action
        order = namespace(pair).argsort(pair, stable=True)
        allowed = segment_sum(np.ones(size), pair, S * A).reshape(S, A) > 0
        xp = namespace(columns)
        entries = (xp.asarray(column)[order] for column in (pair, next_state, probability, reward, done))
        pair, next_state, probability, reward, done = entries
        return _assemble(pair, next_state, probability, reward, done, allowed, gamma, start, valid)

    @classmethod
    def from_gymnasium(cls, env: Any, *, gamma: Array) -> "MDP":
        """Reads the table `env.unwrapped.P` of a toy-text environment, and its start law."""
        env = getattr(env, "unwrapped", env)
        if not hasattr(env, "P"):
            raise ValueError(
                f"{type(env).__name__} has no transition table P. Only tabular environments, "
                "such as FrozenLake-v1, CliffWalking-v1 and Taxi, can be read as a model."
            )
        rows = [
            (state, action, next_state, probability, reward, done)
            for state in range(len(env.P))
            for action, outcomes in _items(env.P[state])
            for probability, next_state, reward, done in outcomes
        ]
        start = getattr(env, "initial_state_distrib", None)
        return cls.from_outcomes(*zip(*rows, strict=True), gamma=gamma, start=start)


def _items(table: Any) -> Any:
    return table.items() if isinstance(table, dict) else enumerate(table)


def require_table_fits(shape: tuple[int, int]) -> tuple[int, int]:
    S, A = (checks.as_count("shape", size) for size in shape)
    if S * A > MAX_PAIRS:
        raise ValueError(
            f"{S:,} states × {A:,} actions is more than the limit of {MAX_PAIRS:,} pairs. "
            "If the ids are labels, renumber them from 0."
        )
    return S, A


def _assemble(
    pair: Array,
    next_state: Array,
    probability: Array,
    reward: Array,
    done: Array,
    allowed: Array,
    gamma: Array,
    start: Array,
    valid: Array,
) -> MDP:
    S, A = allowed.shape
    xp = namespace(pair, next_state, probability, reward, allowed)

    def outcome(k: int) -> str:
        return f"state {pair[k] // A}, action {pair[k] % A}, next state {next_state[k]}"

    valid &= require(
        xp.isfinite(probability) & (probability >= 0),
        lambda k: f"{outcome(k)}: the probability is {probability[k]}; it must be finite and not negative.",
    )
    valid &= require(xp.isfinite(reward), lambda k: f"{outcome(k)}: the reward is {reward[k]}, not finite.")
    total = segment_sum(probability, pair, S * A).reshape(S, A)
    valid &= require(
        (total != 0) | ~allowed,
        lambda s, a: (
            f"state {s}, action {a}: every probability is 0. If the action is barred, say so with `allowed`; "
            "if the state ends the episode, say so with `terminal`. In a list of outcomes, leave them out."
        ),
    )
    valid &= require(
        (abs(total - 1) <= checks.SUM_TOLERANCE) | ~allowed,
        lambda s, a: f"state {s}, action {a}: probabilities sum to {total[s, a]:.8g}, not 1.",
    )
    acts = allowed.any(1)
    valid &= require(acts.any(), lambda: "Every state is terminal: the model has no action to take.")
    start, start_valid = checks.as_law("start", acts / acts.sum() if start is None else start, (S,), "[S]")
    probability = probability / xp.where(allowed, total, 1).ravel()[pair]
    done = done | ~xp.asarray(acts)[next_state]
    outcomes = Outcomes(pair.astype(np.int32), next_state.astype(np.int32), probability, reward, done, (S, A))
    gamma = checks.as_gamma(gamma, valid & start_valid)
    return MDP(outcomes, outcomes.expectation(reward), allowed, start, gamma)


def as_rho(mdp: MDP, rho: Array) -> tuple[Array, Array]:
    """The data law over pairs, `[S, A]`, and whether it is valid. None is uniform over allowed pairs.

    Weight on pairs that cannot be played is dropped, and the rest is scaled back to 1.
    """
    valid = np.True_
    if rho is None:
        rho = mdp.allowed.astype(np.float64)
    else:
        rho, valid = checks.as_law("rho", rho, mdp.shape, "[S, A]")
        rho = rho * mdp.allowed
        valid &= require(rho.sum() > 0, lambda: "rho has no weight on any pair that can be played.")
    return rho / rho.sum(), valid


def as_policy(mdp: MDP, policy: Array) -> tuple[Array, Array]:
    """Checked actions `[S]` or probabilities `[S, A]`, and their validity. Terminal states are ignored."""
    policy = as_numbers("policy", policy)
    xp = namespace(policy, mdp.allowed)
    acts = ~mdp.terminal
    if policy.shape == (mdp.num_states,):
        policy = as_ids("policy", xp.where(acts, policy, 0))
        valid = checks.require_ids("policy", policy, mdp.num_actions)
        played = policy[:, None] == np.arange(mdp.num_actions)[None]
    else:
        require_shape("policy", policy, mdp.shape, "actions [S], or probabilities [S, A]")
        policy = xp.where(acts[:, None], policy.astype(np.float64), 0)
        valid, total = checks.require_weights("policy", policy), xp.where(acts, policy.sum(1), 1)
        valid &= require(
            abs(total - 1) <= checks.SUM_TOLERANCE,
            lambda s: f"policy: the probabilities in state {s} sum to {total[s]:.8g}, not 1.",
        )
        policy, played = policy / total[:, None], policy > 0
    valid &= require(
        ~played | mdp.allowed | ~acts[:, None],
        lambda s, a: f"policy plays action {a} in state {s}, where it is barred.",
    )
    return policy, valid
