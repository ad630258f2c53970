"""A log that was read, with an account of what the reader found in it."""

import dataclasses
from typing import Any

from jfqi._base import record, static
from jfqi._base.errors import option, quoted
from jfqi._model.data import Dataset

_ALIGNMENTS = {
    None: "one transition in each row",
    "same-row": "steps; a state's action and reward are on its own row",
    "next-row": "steps; a state's action and reward are on the next row",
    "reward-next-row": "steps; a state's action is on its own row, and the reward on the next",
}


@dataclasses.dataclass(frozen=True, repr=False)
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
        label_columns: Those of the state, in the order in which their cells make its label.
        categorical_columns: Those of the state that became a feature for each category.
        columns_with_blanks: Those of the state that got a feature to mark their blanks.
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
    label_columns: tuple[str, ...] | None
    categorical_columns: tuple[str, ...] = ()
    columns_with_blanks: tuple[str, ...] = ()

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
            "categories in": quoted(self.categorical_columns),
            "blanks in": quoted(self.columns_with_blanks),
            "actions": f"{self.actions:,}",
            "untried pairs": self.states and f"{self.untried_pairs:,}",
            "assumed terminal": self.assumed_terminal
            and f"{self.assumed_terminal:,} state(s) never acted in count as endings, as there is no done column",
            "dead ends": self.dead_ends and f"{self.dead_ends:,} state(s) reached without an ending but never acted in",
        }
        return [(heading, str(text)) for heading, text in lines.items() if text]

    def __repr__(self) -> str:
        return "\n".join(f"{heading:<18}{text}" for heading, text in self.lines())


@record
class Log(Dataset):
    """A `Dataset` that remembers the user's labels, and what was read.

    Attributes:
        states: The label of each state id; empty if states are features.
        actions: The label of each action id.
        features: The name of each feature; empty if states are labels.
        summary: What was read, and what could not be used. Print it.
    """

    summary: Summary = static(kw_only=True, repr=False)

    @property
    def states(self) -> tuple[Any, ...]:
        return self.labels.states.labels

    @property
    def actions(self) -> tuple[Any, ...]:
        return self.labels.actions.labels

    @property
    def features(self) -> tuple[str, ...]:
        return self.labels.features

    @property
    def doubt(self) -> str | None:
        if self.summary.assumed_terminal:
            return (
                f"that {self.summary.assumed_terminal:,} state(s) never acted in are endings is only "
                f"a guess. Confirm it with {option('episode_ends', 'terminal')}, "
                f"or deny it with {option('episode_ends', 'cut')}."
            )
        if self.summary.unusable_rows and self.summary.endings:
            return (
                f"{self.summary.unusable_rows:,} step(s) lack a next state just because they did not "
                "end, so endings look likelier than they are. Log each cut episode's final state."
            )
        return None
