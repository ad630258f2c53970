"""Finite Markov decision processes, and the checked ways to build one."""

import dataclasses
from typing import Any, Self

import numpy as np

from jfqi._base import EPS, Array, ArrayLike, Bool, Flag, Float, InputError, checks, record, static
from jfqi._base.checks import as_flags, as_ids, as_numbers, require, require_shape
from jfqi._base.loops import pick, segment_sum
from jfqi._base.precision import as_array, in_float64, is_concrete, namespace, rounding_of
from jfqi._base.types import PairMask, QTable
from jfqi._model.labels import Labels
from jfqi._model.layouts import as_cubes
from jfqi._model.outcomes import Outcomes
from jfqi._model.toy_text import read_toy_text

MAX_PAIRS = 2**28
# Up to this many cells the zeros of P are kept, so that models of one size stack for `vmap`.
_KEEP_ZEROS = 2**16


@record
class MDP:
    """A finite MDP. Build one with `from_arrays`, `from_outcomes` or `from_gymnasium`.

    Attributes:
        outcomes: The sparse dynamics.
        mean_reward: R(s, a); 0 where the pair is not allowed.
        allowed: The pairs that can be played. A terminal state has none, and its value is 0.
        start: The law of the first state.
        gamma: The discount. NaN marks a model that was built under a trace from bad input.
        labels: What the ids stand for, in a model that was read from a file.
    """

    outcomes: Outcomes
    mean_reward: QTable
    allowed: PairMask
    start: Float[Array, " S"]
    gamma: Float[Array, ""]
    labels: Labels = static(default=Labels(), kw_only=True, repr=False)

    @property
    def shape(self) -> tuple[int, int]:
        """(S, A)."""
        return self.outcomes.shape

    @property
    def num_states(self) -> int:
        return self.shape[0]

    @property
    def num_actions(self) -> int:
        return self.shape[1]

    @property
    def states(self) -> tuple[Any, ...]:
        """The label of each state id; the ids themselves, if it has none."""
        return self.labels.states.labels or tuple(range(self.num_states))

    @property
    def actions(self) -> tuple[Any, ...]:
        """The label of each action id, likewise."""
        return self.labels.actions.labels or tuple(range(self.num_actions))

    @property
    def terminal(self) -> Bool[Array, " S"]:
        """The states that have no action."""
        return as_array(~self.allowed.any(-1))

    @property
    def valid(self) -> Flag:
        """False for a model that was built under a trace from bad input."""
        return self.gamma >= 0

    @in_float64
    def with_gamma(self, gamma: ArrayLike) -> Self:
        """The same model under another discount, which may be traced."""
        return dataclasses.replace(self, gamma=checks.as_gamma(gamma, self.valid))

    @classmethod
    @in_float64
    def from_arrays(
        cls,
        P: ArrayLike,
        R: ArrayLike,
        *,
        gamma: ArrayLike,
        start: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
        allowed: ArrayLike | None = None,
        layout: str | None = None,
    ) -> MDP:
        """Builds a model from arrays. Works under `jit` and `vmap`.

        Args:
            P: Transition probabilities, `[S, A, S]`, or `[A, S, S]` as in pymdptoolbox; or a list of A sparse
                `[S, S]` matrices.
            R: Rewards, `[S, A]` or shaped like `P`. In `[S, A]` rewards, -inf bars the action.
            gamma: The discount, in [0, 1].
            start: The law of the first state, `[S]`; by default uniform over non-terminal states.
            terminal: `[S]` flags. Entering such a state ends the episode; its rows are ignored.
            allowed: `[S, A]` flags. A barred action never enters a max; its row is ignored.
            layout: The order of `P`'s axes, "sas" or "ass". It is needed only where S = A.

        >>> MDP.from_arrays([[[1.0], [1.0]]], [[0.0, 1.0]], gamma=0.5).shape
        (1, 2)
        """
        xp = namespace(P, R, terminal, allowed)
        law, rewards = as_cubes(P, R, layout, xp)
        S, A = law.shape[:2]
        by_pair = len(rewards.shape) == 2
        ends = xp.zeros(S, bool) if terminal is None else xp.asarray(as_flags("terminal", terminal))
        require_shape("terminal", ends, (S,), "[S]")
        playable = xp.ones((S, A), bool) if allowed is None else xp.asarray(as_flags("allowed", allowed))
        require_shape("allowed", playable, (S, A), "[S, A]")
        playable = playable & ~ends[:, None] & (rewards.array != -np.inf if by_pair else True)
        valid = require(
            playable.any(1) | ends,
            lambda s: f"state {s} has no allowed action; allow one, or mark the state as terminal.",
        )
        cell = xp.arange(S * A * S) if S * A * S <= _KEEP_ZEROS or xp is not np else law.nonzero(playable)
        pair, next_state = divmod(cell, S)
        played = playable.ravel()[pair]
        probability = xp.where(played, law.at(cell), 0)
        reward = xp.where(played, rewards.at(pair if by_pair else cell), 0)
        outcomes = Outcomes(pair, next_state, probability, reward, np.zeros(len(pair), bool), (S, A))
        return _assemble(outcomes, playable, gamma, start, valid)

    @classmethod
    @in_float64
    def from_outcomes(
        cls,
        state: ArrayLike,
        action: ArrayLike,
        next_state: ArrayLike,
        probability: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike | None = None,
        *,
        gamma: ArrayLike,
        start: ArrayLike | None = None,
        shape: tuple[int, int] | None = None,
    ) -> MDP:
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
        size = columns["state"].size
        if size == 0:
            raise InputError("The model is empty: it needs at least one outcome.")
        columns["probability"] = as_numbers("probability", probability)
        columns["reward"] = as_numbers("reward", reward, np.float64)
        columns["done"] = np.zeros(size, bool) if done is None else as_flags("done", done)
        for name, column in columns.items():
            require_shape(name, column, (size,), "one entry per outcome, [K]")
        source, act, target, *rest = columns.values()
        if shape is None:
            if not is_concrete(source, act, target):
                raise InputError("Traced ids cannot tell the model's size; pass shape=(S, A).")
            shape = (max(int(source.max()), int(target.max()), 0) + 1, max(int(act.max()), 0) + 1)
        S, A = require_table_fits(shape)
        valid = checks.require_ids("state", source, S) & checks.require_ids("action", act, A)
        valid &= checks.require_ids("next_state", target, S)
        pair = source * A + act
        order = namespace(pair).argsort(pair, stable=True)
        allowed = segment_sum(np.ones(size), pair, S * A).reshape(S, A) > 0
        pair, target, chance, pay, ends = (pick(column, order) for column in (pair, target, *rest))
        return _assemble(Outcomes(pair, target, chance, pay, ends, (S, A)), allowed, gamma, start, valid)

    @classmethod
    def from_gymnasium(cls, env: Any, *, gamma: ArrayLike) -> MDP:
        """Reads the table `env.unwrapped.P` of a toy-text environment, and its start law.

        An environment whose table may be untrue is refused: one under a wrapper that changes `step` or `reset`, and
        Taxi with a fickle passenger. Gymnasium's time limit, checkers, recorders and renderers are accepted.
        """
        columns, start = read_toy_text(env)
        return cls.from_outcomes(*columns, gamma=gamma, start=start)


def require_mdp(mdp: MDP) -> None:
    checks.require_type("The model", mdp, MDP)
    if mdp.allowed.ndim != 2:
        raise InputError(f"The model is a batch of shape {mdp.allowed.shape}; map over it with jax.vmap.")


def require_table_fits(shape: tuple[int, int]) -> tuple[int, int]:
    S, A = (checks.as_count("shape", size) for size in shape)
    mend = "If the ids are labels, renumber them from 0."
    checks.require_at_most(f"{S:,} states × {A:,} actions", S * A, MAX_PAIRS, mend)
    return S, A


def _assemble(given: Outcomes, allowed: PairMask, gamma: ArrayLike, start: ArrayLike | None, valid: Flag) -> MDP:
    """Checks the outcomes, frees their probabilities of rounding, and marks those that enter a terminal state."""
    S, A = given.shape
    xp = namespace(given, allowed)

    def outcome(k: int) -> str:
        return f"state {given.pair[k] // A}, action {given.pair[k] % A}, next state {given.next_state[k]}"

    valid &= require(
        xp.isfinite(given.probability) & (given.probability >= 0),
        lambda k: f"{outcome(k)}: the probability is {given.probability[k]}; it must be finite and not negative.",
    )
    valid &= require(xp.isfinite(given.reward), lambda k: f"{outcome(k)}: the reward is {given.reward[k]}, not finite.")
    total = given.expectation(1.0)
    valid &= require(
        (total != 0) | ~allowed,
        lambda s, a: (
            f"state {s}, action {a}: every probability is 0. If the action is barred, say so with `allowed`; "
            "if the state ends the episode and pays nothing, say so with `terminal`. In a list of outcomes, leave "
            "them out. To pay a reward and then end, lead to a new terminal state with probability 1."
        ),
    )
    valid &= require(
        (xp.abs(total - 1) <= checks.SUM_TOLERANCE) | ~allowed,
        lambda s, a: f"state {s}, action {a}: probabilities sum to {total[s, a]:.8g}, not 1.",
    )
    acts = allowed.any(1)
    valid &= require(acts.any(), lambda: "Every state is terminal: the model has no action to take.")
    start, start_valid = checks.as_law("start", acts / acts.sum() if start is None else start, (S,), "[S]")
    probability = as_array(given.probability, np.float64) / pick(xp.where(allowed, total, 1).ravel(), given.pair)
    done = given.done | ~xp.asarray(acts)[given.next_state]
    pair, next_state = (ids.astype(np.int32) for ids in (given.pair, given.next_state))
    outcomes = Outcomes(pair, next_state, probability, given.reward, done, (S, A))
    gamma = checks.as_gamma(gamma, valid & start_valid)
    mean_reward = outcomes.expectation(given.reward)
    if xp is np and (rounding := rounding_of(given.probability)) > EPS:
        # Once they are widened, nothing shows that rounded probabilities made a fair bet look unfair.
        error = min(rounding, checks.SUM_TOLERANCE) * outcomes.expectation(np.abs(given.reward))
        mean_reward = np.where(np.abs(mean_reward) <= error, 0, mean_reward)
    return MDP(outcomes, mean_reward, allowed, start, gamma)


def as_rho(mdp: MDP, rho: ArrayLike | None) -> tuple[QTable, Flag]:
    """The data law over pairs, and whether it is valid. None is uniform over allowed pairs.

    Weight on pairs that cannot be played is dropped, and the rest is scaled back to 1.
    """
    if rho is None:
        return mdp.allowed / mdp.allowed.sum(dtype=np.float64), np.True_
    law, valid = checks.as_law("rho", mdp.labels.arrange("rho", rho, mdp.shape, np.False_, 0), mdp.shape, "[S, A]")
    law = law * mdp.allowed
    valid &= require(law.sum() > 0, lambda: "rho has no weight on any pair that can be played.")
    return law / law.sum(), valid
