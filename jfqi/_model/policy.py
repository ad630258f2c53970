"""Policies, in the forms that users give them, and as the checked arrays that computations take."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TypeGuard

import numpy as np

from jfqi._base import Array, ArrayLike, Flag, Float, InputError, checks, record, static
from jfqi._base.loops import pick, segment_sum, spoil
from jfqi._base.precision import as_array, namespace
from jfqi._base.types import QStack, QTable
from jfqi._model.labels import Labels, Names, labels_of, mend_labels
from jfqi._model.mdp import MDP
from jfqi._model.outcomes import Outcomes


class Policy(ABC):
    """A rule for choosing actions. Choices are action ids `[m]`, or probabilities `[m, A]`.

    Attributes:
        labels: What its ids stand for; None if they are those of whatever it is used with.
    """

    labels: Labels | None

    @abstractmethod
    def choose(self, states: Array) -> Array:
        """Its choices in its own state ids `[m]`, or for features `[m, d]`."""

    @property
    def num_states(self) -> int:
        """How many state ids it lists a choice for; 0 if it is a function."""
        return 0

    def require_shape(self, shape: tuple[int, int]) -> None:
        """Refuses to be used on (S, A) pairs, if it was plainly made for others."""
        return

    def choices(
        self, states: Array, labels: Labels, num_actions: int, needed: Flag = np.True_, occurs: Flag = np.True_
    ) -> Array:
        """Its checked choices in the ids that `labels` names; -1 or NaN on bad traced input.

        Where a state is not `needed`, or is unknown to it but never `occurs`, the choice is action 0 or no
        probability at all.
        """
        own = self.labels or labels
        if labels.states:
            self.require_shape((len(labels.states), num_actions))
        known = labels.states_in(own, states, "The policy", needed & occurs)
        if known.ndim == 1:
            needed = needed & (known >= 0)
            known = namespace(known).maximum(known, 0)
        chosen = self.choose(known)
        if chosen.ndim not in (1, 2) or len(chosen) != len(states):
            raise InputError(
                f"For {len(states)} states the policy gives shape {chosen.shape}; "
                "it must give actions [m] or probabilities [m, A]."
            )
        width = chosen.shape[1] if chosen.ndim == 2 else len(own.actions) or max(num_actions, 1)
        if chosen.ndim == 1 and labels.actions and not own.actions:
            width = max(width, int(own.actions.find(labels.actions.labels).max()) + 1)
        action = own.actions.ids_in(labels.actions, width)
        action = np.where(action < num_actions, action, -1)
        needed = namespace(needed).broadcast_to(needed, len(states))
        if chosen.ndim == 1:
            return _checked_actions(chosen, action, needed, own)
        return _checked_shares(chosen, action, needed, own, num_actions)


type PolicyLike = Policy | Callable[[Array], ArrayLike] | Mapping[object, object] | ArrayLike


def _checked_actions(chosen: Array, action: Array, needed: Array, own: Labels) -> Array:
    """`action` is the caller's id for each of the policy's own, or -1."""
    xp = namespace(chosen, needed)
    chosen = checks.as_ids("policy", xp.where(needed, chosen, 0))
    inside = (chosen >= 0) & (chosen < len(action))
    mapped = xp.where(inside, xp.asarray(action)[xp.where(inside, chosen, 0)], -1)
    valid = checks.require((mapped >= 0) | ~needed, lambda row: unknown_action(own, chosen[row]))
    return spoil(valid, xp.where(needed, mapped, 0))


def _checked_shares(chosen: Array, action: Array, needed: Array, own: Labels, num_actions: int) -> Array:
    xp = namespace(chosen, needed)
    chosen = xp.where(needed[:, None], chosen.astype(np.float64), 0)
    total = xp.where(needed, chosen.sum(1), 1)
    valid = checks.require_weights("policy", chosen)
    valid &= checks.require(
        abs(total - 1) <= checks.SUM_TOLERANCE,
        lambda row: f"policy: the probabilities in row {row} sum to {total[row]:.8g}, not 1.",
    )
    valid &= checks.require((chosen == 0) | (action >= 0)[None], lambda _, column: unknown_action(own, column))
    source = np.full(num_actions + 1, -1)
    source[action] = np.arange(len(action))
    return spoil(valid, xp.where(source[None, :-1] >= 0, pick(chosen.T, source[:-1].clip(0)).T, 0) / total[:, None])


def unknown_action(labels: Labels, action: object) -> str:
    mend = f" {mend_labels('actions')}" if labels.actions else ""
    return f"policy plays action {labels.actions[action]}, which the log or model does not hold.{mend}"


@record
class TablePolicy(Policy):
    """Actions `[S]`, or probabilities `[S, A]`."""

    table: Array
    labels: Labels | None = static(default=None)

    @property
    def num_states(self) -> int:
        return len(self.table)

    def choose(self, states: Array) -> Array:
        if states.ndim != 1:
            raise InputError("The states are feature vectors, so policy must be a Fit or a function of states.")
        checks.require(
            (states >= 0) & (states < len(self.table)),
            lambda row: f"policy covers {len(self.table)} states, and says nothing of state {states[row]}.",
        )
        return namespace(self.table, states).asarray(self.table)[states]

    def require_shape(self, shape: tuple[int, int]) -> None:
        if self.labels is None and self.table.shape != shape[:1]:
            checks.require_shape("policy", self.table, shape, "actions [S], or probabilities [S, A]")


@record
class FunctionPolicy(Policy):
    """A user's function from states to choices."""

    function: Callable[[Array], ArrayLike] = static()
    labels = None

    def choose(self, states: Array) -> Array:
        return checks.as_numbers("What the policy returns", self.function(states))


def as_policy(policy: PolicyLike) -> Policy:
    if isinstance(policy, Policy):
        return policy
    if inspect.ismethod(policy) and isinstance(policy.__self__, Policy) and policy.__name__ == "act":
        return policy.__self__
    if callable(policy):
        return FunctionPolicy(policy)
    labels = labels_of(policy)
    is_series = labels and not labels.actions and not isinstance(policy, np.ndarray) and np.asarray(policy).ndim == 1
    if isinstance(policy, Mapping) or is_series:
        # A dict, or a series, gives the label of each state's action.
        chosen = dict(policy)  # type: ignore[arg-type]
        actions = Names(tuple(dict.fromkeys(chosen.values())))
        return TablePolicy(actions.find(chosen.values()), Labels(Names(tuple(chosen)), actions))
    table = checks.as_numbers("policy", policy)
    if table.ndim not in (1, 2):
        raise InputError(f"policy has shape {table.shape}, not actions [S], probabilities [S, A] or a function.")
    return TablePolicy(table.copy(), labels)


def as_shares(choices: Array, num_actions: int) -> Float[Array, "m A"]:
    """Checked choices as probabilities."""
    if choices.ndim == 2:
        return choices
    return spoil(choices >= 0, (choices[:, None] == np.arange(num_actions)[None]).astype(np.float64))


def choices_on(mdp: MDP, policy: PolicyLike) -> tuple[Array, Flag]:
    """A policy's checked actions `[S]` or probabilities `[S, A]` in a model's ids, and whether they are valid."""
    policy = as_policy(policy)
    policy.require_shape(mdp.shape)
    acts = as_array(~mdp.terminal)
    occurs = np.True_ if policy.labels in (None, mdp.labels) else _occurring(mdp)
    choices = policy.choices(np.arange(mdp.num_states, dtype=np.int32), mdp.labels, mdp.num_actions, acts, occurs)
    played = choices != 0 if choices.ndim == 2 else choices[:, None] == np.arange(mdp.num_actions)[None]
    valid = checks.require(
        ~played | mdp.allowed | ~acts[:, None],
        lambda s, a: f"policy plays a barred pair: {mdp.labels.pair(s, a)}.",
    )
    return choices, valid & (choices >= 0).all()


def _occurring(mdp: MDP) -> Flag:
    """The states that have outcomes or are entered. A counted model also has labels that only ever end a row."""
    _, next_state, weight, _ = mdp.outcomes.entries()
    return (mdp.outcomes.expectation(1.0) > 0).any(1) | (segment_sum(weight, next_state, mdp.num_states) > 0)


def shares_on(mdp: MDP, policy: PolicyLike) -> QTable:
    """π(a | s), which is 0 in terminal states, and NaN on bad traced input."""
    choices, valid = choices_on(mdp, policy)
    return spoil(valid & mdp.valid, as_shares(choices, mdp.num_actions) * mdp.allowed)


def shares_if_any(mdp: MDP, policy: PolicyLike | None) -> QTable | None:
    """`shares_on`, where None stands for the greedy choice of the optimal backup."""
    return None if policy is None else shares_on(mdp, policy)


def chain_of(mdp: MDP, shares: QTable) -> MDP:
    """The model with one action, which is to follow π."""
    moves = mdp.outcomes
    chance = pick(shares.ravel(), moves.pair) * moves.probability
    state = moves.pair // mdp.num_actions
    outcomes = Outcomes(state, moves.next_state, chance, moves.reward, moves.done, (mdp.num_states, 1))
    reward = (shares * mdp.mean_reward).sum(1, keepdims=True)
    gamma = checks.as_gamma(mdp.gamma, (shares >= 0).all())
    return MDP(outcomes, reward, ~mdp.terminal[:, None], mdp.start, gamma, labels=Labels(mdp.labels.states))


def is_bare_table(policy: PolicyLike) -> TypeGuard[ArrayLike]:
    """Only a plain array can have an axis of time."""
    return not (isinstance(policy, Policy | Mapping) or callable(policy) or labels_of(policy))


def schedule_on(mdp: MDP, policy: PolicyLike, horizon: int) -> QStack:
    """π_h(a | s) for each of `horizon` steps; for a stationary policy, just one table."""
    rules: list[PolicyLike] = [policy]
    if is_bare_table(policy):
        table = checks.as_numbers("policy", policy)
        rules = list(table) if _changes_with_time(table, mdp, horizon) else rules
    shares = [shares_on(mdp, rule) for rule in rules]
    return namespace(shares).stack(shares)


def _changes_with_time(table: Array, mdp: MDP, horizon: int) -> bool:
    by_step = table.shape in ((horizon, mdp.num_states), (horizon, *mdp.shape))
    stationary = table.shape in (mdp.shape, mdp.shape[:1])
    if by_step and stationary and table.dtype.kind != "f":
        raise InputError(
            f"A policy of whole numbers with shape {table.shape} could be [H, S] or [S, A]. "
            "Give probabilities as floats: [S, A], or [H, S, A] if they change with time."
        )
    if not (by_step or stationary):
        raise InputError(
            f"policy has shape {table.shape}, but must be [S], [S, A], [H, S] or [H, S, A], "
            f"where (H, S, A) = {(horizon, *mdp.shape)}."
        )
    return not stationary
