"""Stops at a column that plays no part, but whose cells suggest one that would change the answer."""

from jfqi._io.moves import MoveIds, Moves, Visited
from jfqi._io.names import Parts
from jfqi._io.sheet import RowNumbers, Sheet
from jfqi._io.suspects import endings, states, units, weights
from jfqi._io.suspects.spare import Chain, spare_columns


def require_nothing_overlooked(
    sheet: Sheet,
    parts: Parts,
    moves: Moves,
    visited: Visited,
    action: MoveIds,
    reward: RowNumbers,
    episode_ends: str | None,
    time_limit: int | None,
) -> None:
    """Asks the first question that applies. `action` and `reward` have an entry for each row of the sheet."""
    if not parts.free:
        return
    columns = spare_columns(sheet, parts)
    chain = Chain.of(moves, visited, action, reward)
    are_steps = bool(moves.alignment)
    if are_steps:
        states.refuse_next_states(sheet, parts, columns, chain)
    elif "state" not in parts.named:
        states.refuse_twins(parts, columns, chain)
    if visited.features and "state" not in parts.named:
        states.refuse_features(parts, columns, chain)

    if are_steps and not parts["step"]:
        units.refuse_clocks(parts, columns, chain)
    weights.refuse_padding(parts, columns, chain)
    ends_are_told = (episode_ends or time_limit) and (moves.order.is_marked or not are_steps)
    if not ends_are_told:
        endings.refuse_endings(parts, columns, chain)
    if not are_steps:
        if time_limit or episode_ends == "terminal":
            units.refuse_chains(parts, columns, chain)
        if visited.names:
            weights.refuse_weights(parts, columns, chain)
        return
    if not (moves.order.is_counted and parts["episode"]):
        units.refuse_ids(parts, columns, chain)
    if not moves.order.is_marked:
        endings.refuse_cuts(parts, columns, chain)
