"""Which moves truly end an episode. A time limit is not an ending."""

from typing import NamedTuple, NoReturn

import numpy as np

from jfqi._base import Array, InputError
from jfqi._io.episodes import Moves
from jfqi._io.names import Parts
from jfqi._io.states import Visited
from jfqi._io.table import Table


class Ends(NamedTuple):
    """For each move.

    Attributes:
        done: Whether it is an ending.
        assumed: Whether that rests only on its next state never being acted in.
        episode: Its episode, counted from 0; None if the rows are not in episodes.
    """

    done: Array
    assumed: Array
    episode: Array


def settle_ends(
    table: Table, parts: Parts, moves: Moves, visited: Visited, episode_ends: str | None, time_limit: int | None
) -> Ends:
    """Flags come first. The user's `episode_ends` covers the ends that they leave, and `time_limit` all ends."""
    flagged, assumed = bool(parts.find("done")), np.zeros(len(moves.done), bool)
    if visited.labels and not (flagged or moves.alignment or time_limit or episode_ends == "cut"):
        acted_in = np.bincount(visited.state, minlength=len(visited.labels) + 1) > 0
        assumed = ~acted_in[visited.next_state] & ~moves.cut
    # Beside a done column, an end with no flag is a cut.
    unexplained = moves.last & ~(moves.done | moves.cut | assumed) & (not flagged or episode_ends is not None)
    if not moves.alignment:
        lost = ~(visited.has_next | moves.done | moves.cut | assumed | unexplained)
        table.require(~table.mask(moves.state[lost]), parts.states()[1][0], "a step that goes on needs a next state")

    last = moves.last | assumed
    in_episodes = moves.is_marked or moves.alignment or _are_chained(visited, last)
    closing = np.flatnonzero(np.append(last[:-1], True))
    lengths = np.diff(closing, prepend=-1)
    if time_limit is None and episode_ends is None and unexplained.any():
        _ask(table.source, moves, lengths)
    done = moves.done | assumed | (unexplained & (episode_ends != "cut"))
    if time_limit is not None:
        if not in_episodes or moves.has_gaps:
            raise InputError(f"{table.source}: time_limit needs whole episodes, but the rows do not make them.")
        if lengths.max() > time_limit:
            raise InputError(f"{table.source}: an episode has {lengths.max():,} steps, over the limit of {time_limit}.")
        done[closing[lengths == time_limit]] = False
    episode = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths) if in_episodes else None
    return Ends(done, assumed & (episode_ends is None), episode)


def _are_chained(visited: Visited, last: Array) -> bool:
    """Whether transitions with no episode column still run on from each other, up to each end."""
    follows = (visited.state[1:] == visited.next_state[:-1]).all(tuple(range(1, visited.state.ndim)))
    return bool(last.any() and (follows | last[:-1]).all())


def _ask(source: str, moves: Moves, lengths: Array) -> NoReturn:
    longest = np.count_nonzero(lengths == lengths.max())
    subject = f"its {len(lengths):,} episode(s)"
    if moves.alignment not in (None, "same-row"):
        subject += f", read with the {moves.alignment} alignment of actions and rewards,"
    advice = ["episode_ends='terminal' or episode_ends='cut'"]
    if longest < len(lengths):
        advice.append(f"time_limit={lengths.max()}, if just the {longest:,} with that many steps were cut")
    advice.append("name a column of flags with done=NAME")
    if not moves.is_marked:
        advice.append("name a column of episodes with episode=NAME")
    raise InputError(f"{source} does not say whether {subject} truly end or are cut short. Say {'; or '.join(advice)}.")
