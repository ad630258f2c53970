"""From rows to moves: which rows hold each move's state, action, reward and next state, and which moves end."""

from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jfqi._base import Bool, InputError, Int
from jfqi._base.errors import option
from jfqi._io.features import Side, are_blank, learn_features
from jfqi._io.labels import encode, require_label, state_columns
from jfqi._io.lazy import pl
from jfqi._io.names import Parts, plain
from jfqi._io.order import Order
from jfqi._io.sheet import RowMask, RowNumbers, Sheet
from jfqi._model.encoding import Encoding
from jfqi._model.labels import Names

type MoveMask = Bool[np.ndarray, " moves"]
type MoveIds = Int[np.ndarray, " moves"]

# How many rows below a state its action and its reward lie.
ALIGNMENTS = {"same-row": (0, 0), "next-row": (1, 1), "reward-next-row": (0, 1)}
_CHANCE_DEVIATIONS = 6


class Moves(NamedTuple):
    """One entry for each action taken, in the order of time. The first four are rows of the sheet.

    Attributes:
        next_state: -1 if there is none.
        done: Whether a flag calls the move an ending.
        cut: Whether a flag calls it a cut.
        last: Whether it closes its episode.
        alignment: None if each row is a transition.
    """

    state: MoveIds
    action: MoveIds
    reward: MoveIds
    next_state: MoveIds
    done: MoveMask
    cut: MoveMask
    last: MoveMask
    alignment: str | None
    order: Order


class Visited(NamedTuple):
    """The states on both sides of each move: ids with their `names`, or features with their `encoding`.

    Attributes:
        has_next: Whether the sheet gives a next state. If not, its id is -1, or its features are the state's.
    """

    state: np.ndarray
    next_state: np.ndarray
    has_next: MoveMask
    names: Names = Names()
    encoding: Encoding | None = None

    @property
    def features(self) -> tuple[str, ...]:
        return () if self.encoding is None else self.encoding.feature_names

    def leads_to(self, later: MoveIds | slice, moves: MoveMask | slice = slice(-1)) -> MoveMask:
        """Whether each of some moves ends in the state from which a `later` one starts."""
        same = self.next_state[moves] == self.state[later]
        return same.all(1) if self.features else same

    def dead_ends(self) -> MoveMask:
        """Whether each move leads to a label that is never acted in."""
        if self.features:
            return np.zeros(len(self.state), bool)
        return np.bincount(self.state, minlength=len(self.names) + 1)[self.next_state] == 0


class Ends(NamedTuple):
    """For each move.

    Attributes:
        done: Whether it is an ending. A time limit is not.
        assumed: Whether that rests only on its next state never being acted in.
        episode: Its episode, counted from 0; None if the rows are not in episodes.
    """

    done: MoveMask
    assumed: MoveMask
    episode: MoveIds | None


def read_moves(
    sheet: Sheet, parts: Parts, order: Order, idle: RowMask, reward: RowNumbers, alignment: str | None
) -> Moves:
    """`idle` marks the rows with no action, and `reward` is NaN where it is blank."""
    rows = order.rows
    excused = idle & (not parts["next_state"])
    done = sheet.endings(parts, excused)[rows]
    cut = sheet.flags(parts["truncated"], excused)[rows]
    if [plain(name) for name in (*parts["done"], *parts["truncated"])] == ["done", "timelimittruncated"]:
        # Gym sets `done` at its time limit too, and this flag only if the episode did not end by itself.
        done = done & ~cut
    stops = done | cut | sheet.flags(parts["last"], excused)[rows]
    if parts["next_state"]:
        if alignment:
            raise InputError(f"{sheet.source}: alignment is for steps, but each row here has its own next state.")
        last = stops | np.append(order.starts[1:], order.is_marked)
        return Moves(rows, rows, rows, rows, done, cut, last, None, order)

    # Each row is a state, and the next row of its episode is the next state.
    idle = idle[rows]
    reward = reward[rows]
    action_lag = ALIGNMENTS[alignment][0] if alignment else int(idle[0] and np.isnan(reward[0]))
    if not action_lag:
        # A row with no action holds the final state of the episode above it, even after a flag.
        stops = (stops & ~np.append(idle[1:], False)) | (idle & (stops | (not order.is_marked)))
    starts = order.starts | np.append(True, stops[:-1]) | (idle & bool(action_lag) & (not order.is_marked))
    ends = np.append(starts[1:], True)
    alignment = alignment or _alignment(sheet, idle, reward, starts, ends)
    action_lag, reward_lag = ALIGNMENTS[alignment]

    misplaced = idle & ~(starts if action_lag else ends)
    require_label(sheet, ~sheet.mask(rows[misplaced]), parts["action"][0], "each step needs an action")
    if not reward_lag:
        unearned = idle & (np.nan_to_num(reward) != 0)
        sheet.require(~sheet.mask(rows[unearned]), parts["reward"][0], f"no action on this row earns it. {_align()}")
    elif order.gaps.any():
        mend = "the step before it is missing, so its reward belongs to no state"
        sheet.require(~sheet.mask(rows[order.gaps]), parts["step"][0], mend)

    followed = ~ends & ~np.append(order.gaps[1:], False)
    at = np.flatnonzero(followed if reward_lag else ~idle)
    if not len(at):
        raise InputError(f"{sheet.source} has no transition: no state is followed by an action and a reward.")
    after = np.minimum(at + 1, len(rows) - 1)
    closing = followed[at] & ends[after] & (idle[after] | bool(reward_lag))
    done, cut = (flag[at] | (closing & flag[after]) for flag in (done, cut))
    next_state = np.where(followed[at], rows[after], -1)
    last = np.diff(np.cumsum(starts)[at], append=-1) != 0
    return Moves(rows[at], rows[at + action_lag], rows[at + reward_lag], next_state, done, cut, last, alignment, order)


def _align() -> str:
    return f"Say where a state's action and reward lie: {' or '.join(option('alignment', way) for way in ALIGNMENTS)}"


def _alignment(sheet: Sheet, idle: RowMask, reward: RowNumbers, starts: RowMask, ends: RowMask) -> str:
    """Blanks at the edges of every episode show the layout."""
    unpaid = np.isnan(reward)
    if (idle & unpaid)[starts].all():
        return "next-row"
    if unpaid[starts].all() and idle[ends].all() and not unpaid[ends & ~starts].any():
        return "reward-next-row"
    padded = (np.nan_to_num(reward[starts]) == 0).all() and idle[ends].all() and not unpaid[ends].any()
    if padded or idle[starts].all():
        raise InputError(f"{sheet.source}: the file does not show which row owns each reward. {_align()}.")
    return "same-row"


def read_labels(sheet: Sheet, parts: Parts, moves: Moves, given: Iterable[Any] | None, exact: bool) -> Visited:
    sheet, columns = state_columns(sheet, parts, as_labels=True)
    names, ids = encode(sheet, columns, exact, given)
    require_label(sheet, (ids[0] >= 0) | ~sheet.mask(moves.state), columns[0][0], "each step needs a state")
    following = np.where(moves.next_state >= 0, ids[-1][moves.next_state], -1)
    return Visited(ids[0][moves.state], following, following >= 0, names)


def read_features(
    sheet: Sheet, parts: Parts, moves: Moves, categorical: list[str], exact: bool, time_limit: int | None
) -> Visited:
    sheet, columns = state_columns(_unspread(sheet, parts, categorical), parts, as_labels=False)
    closing, lengths = _episodes(moves.last)
    ended = moves.done.copy()
    ended[closing[lengths == time_limit]] = False
    has_next = moves.next_state >= 0
    has_next[_lacking_next(sheet, parts, moves, columns, np.flatnonzero(has_next & ~ended))] = False
    goes_on = has_next & ~ended
    sides = [Side(columns[0], moves.state), Side(columns[-1], moves.next_state[goes_on])]
    encoding, (state, reached) = learn_features(sheet, sides, _entries(sheet, categorical, columns[0]), exact)
    following = state.copy()
    following[goes_on] = reached
    return Visited(state, following, has_next, encoding=encoding)


def _unspread(sheet: Sheet, parts: Parts, categorical: list[str]) -> Sheet:
    """Keeps categories such as "(0, 5]" from being taken for printed vectors."""
    wanted = set(map(plain, categorical))
    pairs = zip(parts["state"], parts["next_state"] or parts["state"], strict=True)
    columns = map(sheet.frame.get_column, {name for pair in pairs if plain(pair[0]) in wanted for name in pair})
    return sheet.with_columns([column.cast(pl.Categorical) for column in columns if column.dtype == pl.String])


def _entries(sheet: Sheet, categorical: list[str], columns: list[str]) -> list[str]:
    """The state's columns that the user called categorical."""
    return Parts.of(sheet.source, columns, {"categorical": categorical})["categorical"]


def _lacking_next(sheet: Sheet, parts: Parts, moves: Moves, columns: list[list[str]], among: MoveIds) -> MoveIds:
    """The moves whose next state is all blanks because there is none, and not because each reading is missing."""
    blank = among[are_blank(sheet, columns[-1], moves.next_state[among])]
    if moves.alignment:
        return blank[~sheet.mask(moves.state)[moves.next_state[blank]]]
    if not len(blank):
        return blank
    acts_blind = are_blank(sheet, columns[0], moves.state)
    is_inside = ~moves.last[blank]
    is_state = is_inside & np.append(acts_blind[1:], False)[blank]
    if parts.flags_endings or moves.order.is_marked:
        # No next row vouches for these, as when rows are shuffled. They pass if the states are blank about as often.
        shares = [are_blank(sheet, [name], moves.state).mean() for name in columns[0]]
        expected = max(acts_blind.sum(), len(acts_blind) * np.prod(shares))
        if is_inside.sum() <= expected + _CHANCE_DEVIATIONS * np.sqrt(expected):
            is_state = is_inside
    return blank[~is_state]


def settle_ends(
    sheet: Sheet, parts: Parts, moves: Moves, visited: Visited, episode_ends: str | None, time_limit: int | None
) -> Ends:
    """Flags come first. The user's `episode_ends` covers the ends that they leave, and `time_limit` all ends."""
    assumed = np.zeros(len(moves.done), bool)
    if not (parts.flags_endings or moves.alignment or time_limit or episode_ends == "cut"):
        assumed = visited.dead_ends() & ~moves.cut
    # Beside a done column, an end with no flag is a cut.
    explained = moves.done | moves.cut | assumed
    unexplained = moves.last & ~explained & (not parts.flags_endings or episode_ends is not None)
    if not moves.alignment:
        lost = sheet.mask(moves.state[~(visited.has_next | explained | unexplained)])
        require_label(sheet, ~lost, parts["next_state"][0], "a step that goes on needs a next state")

    last = moves.last | assumed
    in_episodes = moves.order.is_marked or bool(moves.alignment)
    in_episodes = in_episodes or bool(last.any() and (visited.leads_to(slice(1, None)) | last[:-1]).all())
    closing, lengths = _episodes(last)
    if time_limit is None and episode_ends is None and unexplained.any():
        _ask_how_episodes_end(sheet.source, moves, lengths)
    done = moves.done | assumed | (unexplained & (episode_ends != "cut"))
    if time_limit is not None:
        if not in_episodes or moves.order.gaps.any():
            raise InputError(f"{sheet.source}: a time limit needs whole episodes, but the rows do not make them.")
        if lengths.max() > time_limit:
            raise InputError(f"{sheet.source}: an episode has {lengths.max():,} steps, over the limit of {time_limit}.")
        done[closing[lengths == time_limit]] = False
    episode = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths) if in_episodes else None
    return Ends(done, assumed & (episode_ends is None), episode)


def _episodes(last: MoveMask) -> tuple[Int[np.ndarray, " episodes"], Int[np.ndarray, " episodes"]]:
    """The move that closes each episode, and its length."""
    closing = np.flatnonzero(np.append(last[:-1], True))
    return closing, np.diff(closing, prepend=-1)


def _ask_how_episodes_end(source: str, moves: Moves, lengths: Int[np.ndarray, " episodes"]) -> NoReturn:
    longest = np.count_nonzero(lengths == lengths.max())
    subject = f"its {len(lengths):,} episode(s)"
    if moves.alignment not in (None, "same-row"):
        subject += f", read with the {moves.alignment} alignment of actions and rewards,"
    advice = [f"{option('episode_ends', 'terminal')} or {option('episode_ends', 'cut')}"]
    if longest < len(lengths):
        advice.append(f"{option('time_limit', int(lengths.max()))}, if just the {longest:,} that long were cut")
    advice.append(f"name flags that are true at an ending with {option('done')}, or false with {option('continues')}")
    advice.append(f"list the values that mark one, as in {option('done', {'NAME': ['VALUE']})}")
    if not moves.order.is_marked:
        advice.append(f"name a column of episodes with {option('episode')}")
    raise InputError(f"{source} does not say whether {subject} truly end or are cut short. Say {'; or '.join(advice)}.")
