"""The usual names of columns, and which column plays which part."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence

Names = str | Sequence[str] | None

_STATE = "state states s obs observation observations currentstate st"
_FROM = "idstatefrom statefrom fromstate"
_NEXT = (
    "nextstate nextstates sp sprime snext nexts ns newstate statenext stateprime nextobs obsnext newobs obsprime "
    "nextobservation nextobservations observationnext idstateto stateto tostate successor "
    "st1 stp1 obstp1 s1 s2 state2 obs2"
)
# Each part has tiers of names. A column of an earlier tier wins; two of one tier are a conflict.
USUAL = {
    part: [tier.split() for tier in tiers]
    for part, tiers in {
        "state": [f"{_STATE} {_FROM}", "stateid from"],
        "action": ["action actions idaction", "a act acts at actionid"],
        "reward": ["reward rewards", "r rew rews rt"],
        "next_state": [_NEXT, "nextstateid to next"],
        "done": [
            "terminated terminal terminals terminations termination isterminal isterminated absorbing",
            "done dones isdone",
            "finished ended gameover",
        ],
        "truncated": ["truncated truncations truncation istruncated timeout timeouts timelimittruncated"],
        "first": ["episodestarts episodestart isfirst"],
        "last": ["last islast episodeend episodeends episodeterminals", "done dones isdone"],
        "episode": ["episode episodes episodeid epsid ep episodeindex trajectory trajectoryid traj trajid"],
        "step": ["step steps stepid stepindex timestep transitionnumber", "t", "time timestamp datetime date"],
        "probability": ["probability probabilities prob transitionprobability", "p pr"],
    }.items()
}
# In a log of steps, these tell episodes apart if no column is called so.
OWNER = re.compile(r"(patient|subject|user|customer|session|game|run|mdp|sequence)(id)?|id")
CLOCKS = USUAL["step"][-1]
_FEATURE = re.compile(
    r"(state|obs|observation|feature|feat)s?[\W_]+\w.*|(state|obs|observation|feature|feat|s|x|f)s?_?\d+"
)


@functools.lru_cache(maxsize=2**16)
def plain(name: str) -> str:
    """A name without its letter case and punctuation. A closing `'` or `_` reads as "prime"."""
    return re.sub(r"[\W_]+", "", re.sub(r"(?<=\w)['′’_]$", "prime", name.strip().casefold()))


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def quoted(names: Iterable[object], most: int = 12) -> str:
    shown = [repr(name[:60] if isinstance(name, str) else name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")


def known(named: Mapping[str, Names]) -> set[str]:
    """Every plain name by which a header can be told from a title."""
    usual = {name for tiers in USUAL.values() for tier in tiers for name in tier}
    return usual | {plain(name) for names in named.values() for name in listed(names)}


class Parts:
    """Hands out a table's columns, each to at most one part."""

    def __init__(
        self, source: str, columns: Sequence[str], named: Mapping[str, Names], unread: Iterable[str] = ()
    ) -> None:
        self.source, self.columns = source, list(columns)
        named = {**named, "ignore": [name for name in listed(named.get("ignore")) if name not in unread]}
        self.taken = {part: [self._match(part, name) for name in listed(names)] for part, names in named.items()}
        self.named = {part for part, chosen in self.taken.items() if chosen}
        for part, chosen in self.taken.items():
            if len(chosen) > 1 and part not in ("state", "next_state", "action", "episode", "ignore"):
                raise ValueError(f"{source}: {part} takes one column, not {quoted(chosen)}.")

    @property
    def free(self) -> list[str]:
        taken = {column for columns in self.taken.values() for column in columns}
        return [column for column in self.columns if column not in taken]

    @property
    def unused(self) -> list[str]:
        """The free columns, but for the index that a data frame leaves behind."""
        return [column for column in self.free if not re.fullmatch(r"(unnamed|indexlevel)\d+", plain(column))]

    def find(self, part: str) -> list[str]:
        """The columns that the user named for a part, or else the one with a usual name, or else none."""
        for tier in USUAL[part]:
            if self.taken.get(part):
                break
            self.taken[part] = [column for column in self.free if plain(column.removesuffix(" (again)")) in tier]
            if len(self.taken[part]) > 1:
                raise ValueError(
                    f"{self.source}: each of {quoted(self.taken[part])} could be the {part} column. "
                    f"Choose one with {part}=NAME, or set one aside with ignore=NAME."
                )
        return self.taken[part]

    def need(self, part: str) -> list[str]:
        if not self.find(part):
            raise ValueError(
                f"{self.source}: no {part} column among {quoted(self.columns)}. "
                f"Name it with {part}=NAME; a text file needs a header line."
            )
        return self.taken[part]

    def states(self) -> tuple[list[str], list[str]]:
        """The columns of the state, one or several, and those of the next state, if there are any."""
        if not self.find("state"):
            twins = self._twins(self.free)
            later = set(twins.values())
            self.taken["state"] = [
                column
                for column in self.free
                if column not in later and (column in twins or _FEATURE.fullmatch(column.casefold()))
            ]
        state = self.need("state")
        if not self.taken.get("next_state"):
            self.taken["next_state"] = list(self._twins(state).values())
        following = self.find("next_state") if len(state) == 1 else self.taken["next_state"]
        if len(following) not in (0, len(state)):
            raise ValueError(
                f"{self.source}: the state is {quoted(state)}, but the next state is {quoted(following)}. "
                "Name as many columns for each, with state=NAMES and next_state=NAMES."
            )
        return state, following

    def _twins(self, columns: list[str]) -> dict[str, str]:
        """The columns that hold these ones' next values: `next_x`, `x_next`, `x'`, `state_next_0` or `sp0`."""
        free, twins = {plain(column): column for column in self.free}, {}
        for column in columns:
            name = plain(column)
            stem = name.rstrip("0123456789")
            number = name.removeprefix(stem)
            forms = [f"next{name}", f"new{name}", f"{name}next", f"{name}prime", f"{stem}next{number}"]
            forms += [f"sp{number}", f"ns{number}"] if stem == "s" else []
            if found := [free[form] for form in forms if form in free]:
                twins[column] = found[0]
        return twins

    def _match(self, part: str, name: str) -> str:
        close = [name] if name in self.columns else [other for other in self.columns if plain(other) == plain(name)]
        if len(close) != 1:
            raise ValueError(f"{self.source}: {part} names the column {name!r}, but there are {quoted(self.columns)}.")
        return close[0]
