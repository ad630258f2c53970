"""The transition tables of Gymnasium's toy-text environments."""

from typing import Any

from jfqi._base import ArrayLike, InputError

# Gymnasium's wrappers that pass on each action, observation, reward and ending as it is.
_HARMLESS = {
    *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Autoreset", "RecordEpisodeStatistics"),
    *("RenderCollection", "RecordVideo", "HumanRendering", "AddWhiteNoise", "ObstructView"),
}


def read_toy_text(env: Any) -> tuple[list[ArrayLike], ArrayLike | None]:
    """The columns that `MDP.from_outcomes` takes, and the start law."""
    inner = getattr(env, "unwrapped", env)
    if not hasattr(inner, "P"):
        raise InputError(
            f"{type(inner).__name__} has no transition table P. Only tabular environments, "
            "such as FrozenLake-v1, CliffWalking-v1 and Taxi, can be read as a model."
        )
    while env is not inner:
        _require_follows_table(env, _HARMLESS | {"Wrapper"})
        env = env.env
    if any(kind.__module__.startswith("gymnasium.envs.toy_text") for kind in type(env).__mro__):
        _require_follows_table(env, {"FrozenLakeEnv", "CliffWalkingEnv", "TaxiEnv"})
    if getattr(env, "fickle_passenger", False) and getattr(env, "fickle_probability", 1):
        raise InputError(
            "With fickle_passenger=True the destination can change in a way that the table P leaves out, "
            "and that the state does not determine. Make the environment without it."
        )
    rows = [
        (state, action, next_state, probability, reward, done)
        for state in range(len(env.P))
        for action, outcomes in (env.P[state].items() if isinstance(env.P[state], dict) else enumerate(env.P[state]))
        for probability, next_state, reward, done in outcomes
    ]
    return list(zip(*rows, strict=True)), getattr(env, "initial_state_distrib", None)


def _require_follows_table(env: Any, trusted: set[str]) -> None:
    for kind in type(env).__mro__:
        is_trusted = kind.__module__.startswith("gym") and kind.__name__ in trusted | {"Env"}
        if not is_trusted and {"step", "reset"} & set(vars(kind)):
            raise InputError(
                f"{type(env).__name__} can change what the environment does, and the table P does not show it. "
                "Build the changed model with MDP.from_outcomes. Only if it changes nothing, pass a plain environment."
            )
