"""Columns that may say that a row does not count once: probabilities, tallies and padding."""

from __future__ import annotations

import numpy as np

from jfqi._io.labels import SAMPLE
from jfqi._io.lazy import pl
from jfqi._io.moves import MoveIds, MoveMask
from jfqi._io.names import Parts, plain
from jfqi._io.suspects.spare import TELLING_COUNT, Chain, Levels, ask, has_fractions

_COUNTS = ("count", "counts", "freq", "frequency")
_SUM_TOLERANCE = 1e-3


def refuse_weights(parts: Parts, columns: list[pl.Series], chain: Chain) -> None:
    """In transitions between labels: numbers that would weigh the outcomes of a pair unequally."""
    is_tally = _is_tally(chain)
    for column in columns:
        cells = chain.sample(column)
        if cells.dtype != float or not (cells >= 0).all():
            continue
        numbers_rows = len(cells) > 2 and (np.diff(np.sort(cells)) == 1).all()
        may_count = plain(column.name) in _COUNTS or (is_tally and not numbers_rows and cells.min() > 0)
        if not (may_count or (cells <= 1).all()):
            continue
        weight = column.cast(pl.String).str.replace(",", ".").cast(pl.Float64, strict=False).to_numpy()
        weight = weight[chain.moves.state]
        pair = _pairs(chain, slice(None))
        total = np.bincount(pair, weight)[pair]
        if np.allclose(weight * np.bincount(pair)[pair], total) or np.isnan(total).all():
            continue
        if np.allclose(total, 1, atol=_SUM_TOLERANCE) and has_fractions(cells):
            advice = "If the file is a model, read it with read_mdp or jfqi solve"
            ask(parts, column.name, "sums to 1 for each state and action", advice)
        if may_count:
            advice = "If so, repeat each row in proportion; or make it sum to 1 for each state and action, as a model"
            ask(parts, column.name, "may say how often each row was seen", advice)


def _pairs(chain: Chain, moves: slice) -> MoveIds:
    return chain.visited.state[moves].astype(np.int64) * (chain.action.max() + 1) + chain.action[moves]


def _is_tally(chain: Chain) -> bool:
    """The rows make no episodes and never repeat, though they are grouped by pair, or so many that some should."""
    if chain.moves.order.is_marked or chain.links.mean() >= 0.5:
        return False
    head = slice(SAMPLE)
    rows = pl.DataFrame({"pair": _pairs(chain, head), "next": chain.visited.next_state[head]})
    rows = rows.with_columns(reward=chain.reward[head], done=chain.moves.done[head])
    if rows.is_duplicated().any():
        return False

    def matches(name: str) -> int:
        count = rows[name].unique_counts().cast(pl.Int64)
        return int((count * (count - 1)).sum()) // 2

    couples = max(len(rows) * (len(rows) - 1) // 2, 1)
    expected_repeats = matches("pair") * matches("next") * matches("reward") / couples**2
    is_grouped = len(rows["pair"].rle()) == rows["pair"].n_unique()
    # Measured rewards keep any rows apart, so with them it is the next states that must not repeat.
    is_measured = rows["reward"].n_unique() > max(2, len(rows) / 2) and rows.drop("reward").is_duplicated().any()
    return expected_repeats >= TELLING_COUNT or (is_grouped and not is_measured)


def refuse_padding(parts: Parts, columns: list[pl.Series], chain: Chain) -> None:
    """Flags that single out the rows that fill episodes up to one length."""
    first_paid = chain.moves.state[:SAMPLE][chain.reward[:SAMPLE] != 0]
    for column in columns:
        levels = Levels.of(column, chain.moves.state) if column.gather(first_paid).n_unique() <= 1 else None
        if levels is None or (marks := levels.flags()) is None:
            continue
        for word, rows in ("false or 0", ~marks), ("true or 1", marks):
            if _is_padding(rows, chain):
                finding = f"is {word} just on rows that pay nothing and lead nowhere"
                ask(parts, column.name, finding, "If they are padding, leave those rows out")


def _is_padding(rows: MoveMask, chain: Chain) -> bool:
    """Runs of one unpaid row, which follow the flagged ends of episodes, or are all alike and long."""
    if chain.reward[rows].any():
        return False
    at = np.flatnonzero(rows)
    repeats = np.append(False, np.diff(at) == 1)
    state = chain.visited.state[at].reshape(len(at), -1)
    is_same = np.append(False, (state[1:] == state[:-1]).all(1) & (np.diff(chain.action[at]) == 0))
    if not is_same[repeats].all():
        return False
    follow_endings = at[0] > 0 and chain.flagged[at[~repeats] - 1].all()
    if follow_endings and (repeats.any() or (chain.moves.last & ~chain.flagged)[at].all()):
        return True
    return bool(is_same[1:].all() and repeats.sum() >= max(len(at) / 2, TELLING_COUNT))
