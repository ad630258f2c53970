"""An account of what a reader found in a log."""

import dataclasses

import numpy as np

from jfqi._base import Array
from jfqi._io.endings import Ends
from jfqi._io.episodes import Moves
from jfqi._io.names import USUAL, Parts, quoted
from jfqi._io.states import Visited
from jfqi._io.table import Table

_ALIGNMENTS = {
    None: "one transition in each row",
    "same-row": "steps; a state's action and reward are on its own row",
    "next-row": "steps; a state's action and reward are on the next row",
    "reward-next-row": "steps; a state's action is on its own row, and the reward on the next",
}


@dataclasses.dataclass(frozen=True)
class Summary:
    """What was read. Counts that do not apply are None.

    Attributes:
        rows: Of the file, empty ones aside.
        transitions: That were made of them.
        episodes: None if the rows are not in episodes.
        mean_return: The mean undiscounted sum of an episode's rewards, unusable rows included.
        endings: Transitions that truly end an episode.
        states: The number of state labels.
        features: The number of features.
        actions: The number of action labels.
        untried_pairs: Actions never taken, summed over the states that were acted in.
        assumed_terminal: States that are never acted in and count as endings, there being no done column.
        dead_ends: States that are reached without an ending, but never acted in.
        unusable_rows: Rows that neither end an episode nor have a next state.
        unusable_at: Where the first of them are.
        alignment: For steps, where a state's action and reward lie.
        columns: Each part, with the columns that play it.
        unused_columns: The others.
    """

    rows: int
    transitions: int
    episodes: int | None
    mean_return: float | None
    endings: int
    states: int | None
    features: int | None
    actions: int
    untried_pairs: int | None
    assumed_terminal: int
    dead_ends: int
    unusable_rows: int
    unusable_at: str | None
    alignment: str | None
    columns: tuple[tuple[str, tuple[str, ...]], ...]
    unused_columns: tuple[str, ...]

    def lines(self) -> list[tuple[str, str]]:
        """Headings and their text, for a person to read."""
        lines = {
            "rows": f"{self.rows:,} ({_ALIGNMENTS[self.alignment]})",
            "columns": "; ".join(f"{part} {quoted(names, 4)}" for part, names in self.columns),
            "unused columns": quoted(self.unused_columns),
            "transitions": f"{self.transitions:,}",
            "unusable rows": self.unusable_rows
            and f"{self.unusable_rows:,} cut off with no next state ({self.unusable_at})",
            "episodes": self.episodes and f"{self.episodes:,}, with mean undiscounted return {self.mean_return:.6g}",
            "endings": f"{self.endings:,}",
            "states": f"{self.states:,} labels" if self.states else f"vectors of {self.features:,} feature(s)",
            "actions": f"{self.actions:,}",
            "untried pairs": self.states and f"{self.untried_pairs:,}",
            "assumed terminal": self.assumed_terminal
            and f"{self.assumed_terminal:,} state(s) never acted in count as endings, as there is no done column",
            "dead ends": self.dead_ends
            and f"{self.dead_ends:,} state(s) reached without an ending but never acted in get the lowest value",
        }
        return [(heading, str(text)) for heading, text in lines.items() if text]

    def __str__(self) -> str:
        return "\n".join(f"{heading:<18}{text}" for heading, text in self.lines())


def summarise(
    table: Table, parts: Parts, moves: Moves, visited: Visited, ends: Ends, action: Array, reward: Array, actions: int
) -> Summary:
    usable, untried, dead_ends = visited.has_next | ends.done, None, 0
    if visited.labels:
        tried, reached = np.zeros((len(visited.labels), actions), bool), np.zeros(len(visited.labels), bool)
        tried[visited.state[usable], action[usable]] = reached[visited.next_state[usable & ~ends.done]] = True
        acted_in = tried.any(1)
        untried, dead_ends = int((~tried[acted_in]).sum()), int((reached & ~acted_in).sum())
    episodes = None if ends.episode is None else int(ends.episode[-1]) + 1
    unusable = moves.state[~usable]
    return Summary(
        rows=len(table),
        transitions=int(usable.sum()),
        episodes=episodes,
        mean_return=episodes and float(reward.sum()) / episodes,
        endings=int(ends.done.sum()),
        states=len(visited.labels) or None,
        features=len(visited.features) or None,
        actions=actions,
        untried_pairs=untried,
        assumed_terminal=len(np.unique(visited.next_state[ends.assumed & visited.has_next])),
        dead_ends=dead_ends,
        unusable_rows=len(unusable),
        unusable_at=table.place(*unusable[:6]) if len(unusable) else None,
        alignment=moves.alignment,
        columns=tuple((part, tuple(parts.taken[part])) for part in USUAL if parts.taken.get(part)),
        unused_columns=(*parts.unused, *parts.taken["ignore"], *table.unread),
    )
