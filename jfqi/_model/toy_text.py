"""The transition tables of Gymnasium's toy-text environments."""

from typing import Any

from jfqi._base import ArrayLike, InputError


def read_toy_text(env: Any) -> tuple[list[ArrayLike], ArrayLike | None]:
    """The columns that `MDP.from_outcomes` takes, and the start law."""
    env = getattr(env, "unwrapped", env)
    if not hasattr(env, "P"):
        raise InputError(
            f"{type(env).__name__} has no transition table P. Only tabular environments, "
            "such as FrozenLake-v1, CliffWalking-v1 and Taxi, can be read as a model."
        )
    rows = [
        (state, action, next_state, probability, reward, done)
        for state in range(len(env.P))
        for action, outcomes in _items(env.P[state])
        for probability, next_state, reward, done in outcomes
    ]
    return list(zip(*rows, strict=True)), getattr(env, "initial_state_distrib", None)


def _items(table: Any) -> Any:
    return table.items() if isinstance(table, dict) else enumerate(table)
