"""The usual names of columns, and which column plays which part."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from jfqi._base import InputError
from jfqi._base.errors import option, quoted

# A mapping, which only `done` takes, also gives the values that count in each column.
type ColumnNames = str | Sequence[str] | Mapping[str, Any] | None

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
        "continues": [],
        "truncated": ["truncated truncations truncation istruncated timeout timeouts timelimittruncated"],
        "first": ["episodestarts episodestart isfirst"],
        "last": ["last islast episodeend episodeends episodeterminals", "done dones isdone"],
        "episode": ["episode episodes episodeid epsid ep episodeindex trajectory trajectoryid traj trajid"],
        "step": ["step steps stepid stepindex timestep transitionnumber", "t", "time timestamp datetime date"],
        "propensity": [
            "propensity propensities propensityscore pscore",
            "actionprob actionprobability behaviourprob behaviorprob behaviourprobability behaviorprobability",
        ],
        "probability": ["probability probabilities prob transitionprobability", "p pr"],
    }.items()
}
CLOCKS = USUAL["step"][-1]
KNOWN = frozenset(name for tiers in USUAL.values() for tier in tiers for name in tier)
_SEVERAL = ("state", "next_state", "action", "done", "episode", "step", "ignore", "categorical")
_FEATURE = re.compile(
    r"\W*((state|obs|observation|feature|feat)s?[\W_]+\w.*|(state|obs|observation|feature|feat|s|x|f)s?_?\d+)"
)


@functools.lru_cache(maxsize=2**16)
def plain(name: str) -> str:
    """A name without its letter case and punctuation. A closing `'` or `_` reads as "prime"."""
    return re.sub(r"[\W_]+", "", re.sub(r"(?<=\w)['′’_]$", "prime", name.strip().casefold()))


def listed(names: ColumnNames) -> list[str]:
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(names)


def _values(cells: Any) -> list[Any]:
    return list(cells) if isinstance(cells, Iterable) and not isinstance(cells, str) else [cells]


def given_names(named: Mapping[str, ColumnNames]) -> frozenset[str]:
    return frozenset(plain(name) for names in named.values() for name in listed(names))


def known_names(named: Mapping[str, ColumnNames]) -> frozenset[str]:
    """Every plain name by which a header can be told from a title."""
    return KNOWN | given_names(named)


def twins(columns: Iterable[str], among: Iterable[str]) -> dict[str, str]:
    """The columns that hold these ones' next values: `next_x`, `x_next`, `x'`, `state_next_0` or `sp0`."""
    others = {plain(column): column for column in among}
    found = {}
    for column in columns:
        name = plain(column)
        stem = name.rstrip("0123456789")
        number = name.removeprefix(stem)
        forms = [f"next{name}", f"new{name}", f"{name}next", f"{name}prime", f"{stem}next{number}"]
        if stem == "s":
            forms += [f"sp{number}", f"ns{number}"]
        if present := [others[form] for form in forms if form in others]:
            found[column] = present[0]
    return found


@dataclasses.dataclass(frozen=True)
class Parts:
    """The columns that play each part: `parts["reward"]` is a list, which is empty if there is none.

    Attributes:
        named: The parts whose columns the user chose.
        ending_values: For each done column that holds no flags, the values that mark an ending.
    """

    source: str
    columns: list[str]
    taken: Mapping[str, list[str]]
    named: frozenset[str]
    ending_values: Mapping[str, list[Any]]

    @classmethod
    def of(cls, source: str, columns: list[str], named: Mapping[str, ColumnNames]) -> Self:
        def match(part: str, name: str) -> str:
            close = [name] if name in columns else [other for other in columns if plain(other) == plain(name)]
            if len(close) != 1:
                raise InputError(f"{source}: {part} names the column {name!r}, but there are {quoted(columns)}.")
            return close[0]

        taken = {part: [match(part, name) for name in listed(names)] for part, names in named.items()}
        taken = {part: chosen for part, chosen in taken.items() if chosen}
        for part, chosen in taken.items():
            if len(chosen) > 1 and part not in _SEVERAL:
                raise InputError(f"{source}: {part} takes one column, not {quoted(chosen)}.")
        if both := set(taken.get("done", [])) & set(taken.get("continues", [])):
            raise InputError(f"{source}: give {quoted(both)} to {option('done')} or {option('continues')}, not both.")
        ending_values = {}
        for part, names in named.items():
            if isinstance(names, Mapping):
                if part != "done":
                    raise InputError(f"{source}: {part} takes names of columns; only done also takes their values.")
                ending_values = {
                    match(part, name): _values(cells) for name, cells in names.items() if cells is not True
                }
        return cls(source, columns, taken, frozenset(taken), ending_values)

    def __getitem__(self, part: str) -> list[str]:
        return self.taken.get(part, [])

    @property
    def free(self) -> list[str]:
        taken = {column for columns in self.taken.values() for column in columns}
        return [column for column in self.columns if column not in taken]

    @property
    def unused(self) -> list[str]:
        """The free columns, but for the index that a data frame leaves behind."""
        return [column for column in self.free if not re.fullmatch(r"(unnamed|indexlevel)\d+", plain(column))]

    @property
    def flags_endings(self) -> bool:
        return bool(self["done"] or self["continues"])

    def adding(self, part: str, name: str) -> str:
        """The option that gives a part one more column."""
        return option(part, [*self[part], name] if self[part] else name)

    def adding_ending(self, name: str, values: list[str] | None = None) -> str:
        """The option that adds a column of flags, or some values of a column, to the endings."""
        if not (values or self.ending_values):
            return self.adding("done", name)
        return option("done", {old: self.ending_values.get(old, True) for old in self["done"]} | {name: values or True})

    def giving(self, part: str, columns: Iterable[str]) -> Self:
        return dataclasses.replace(self, taken={**self.taken, part: list(columns)})

    def usual(self, part: str) -> list[str]:
        """The free columns of the best tier of a part's usual names."""
        free = self.free
        tiers = ([name for name in free if plain(name.removesuffix(" (again)")) in tier] for tier in USUAL[part])
        return next(filter(None, tiers), [])

    def finding(self, part: str, needed: bool = False) -> Self:
        """Gives a part that has no column the one with a usual name, if there is one."""
        if self[part] or (part == "done" and self["continues"]):
            return self
        found = self.usual(part)
        if len(found) > 1:
            together = f" If they count together, name them all, the coarsest first: {option(part, found)}."
            raise InputError(
                f"{self.source}: each of {quoted(found)} could be the {part} column."
                f"{together * (part in ('episode', 'step'))} If just one is, choose it with {option(part)}."
            )
        if needed and not found:
            raise InputError(
                f"{self.source}: no {part} column among {quoted(self.columns)}. "
                f"Name it with {option(part)}; a text file needs a header line."
            )
        return self.giving(part, found)

    def finding_states(self) -> Self:
        """Finds the state's columns, and in the same order those of the next state, if there are any."""
        parts = self.finding("state")
        if not parts["state"]:
            pairs = twins(self.free, self.free)
            features = [name for name in self.free if name in pairs or _FEATURE.fullmatch(name.casefold())]
            parts = self.giving("state", [name for name in features if name not in pairs.values()])
        state = parts.finding("state", needed=True)["state"]
        following = list(twins(state, parts["next_state"] or parts.free).values())
        if not parts["next_state"] or set(following) == set(parts["next_state"]):
            parts = parts.giving("next_state", following)
        if len(state) == 1:
            parts = parts.finding("next_state")
        if len(parts["next_state"]) not in (0, len(state)):
            raise InputError(
                f"{self.source}: the state is {quoted(state)}, but the next state is {quoted(parts['next_state'])}. "
                f"Name as many columns for each, with {name_both()}."
            )
        return parts


def name_both() -> str:
    return f"{option('state', placeholder='NAMES')} and {option('next_state', placeholder='NAMES')}"
