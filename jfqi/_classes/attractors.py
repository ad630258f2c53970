"""Where FQI ends from every start: the cycles of its map, their basins and their true values."""

from collections.abc import Callable
from operator import attrgetter

import jax
import numpy as np

from jfqi._base import Array, ArrayLike, Float, InputError, Int, checks, record
from jfqi._base.loops import distinct_rows, in_padded_blocks, power_of_two
from jfqi._base.precision import entry_point
from jfqi._exact import ClassLike, empirical_update, population_update
from jfqi._model.bellman import greedy
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP, require_mdp
from jfqi._planning.planning import Evaluation, evaluate
from jfqi._search.function_class import Stack, Update
from jfqi._search.storage import as_class

type Source = Dataset | Counts | MDP | Update | ArrayLike


@record
class Basins:
    """The C cycles of a map on N members, in the order of their lowest members. A fixed point has length 1.

    Attributes:
        successor: The map.
        basin: The cycle that each start ends on.
        steps: The updates that each start needs to reach it.
        size: The starts that end on each cycle.
        length: The members on each cycle.
        members: Those members, cycle after cycle, each from its lowest in the order that FQI visits them.
        member_value: The true return J of each one's greedy policy; None without a model.
        value: The worst of these on each cycle, so `value[basin]` is how each start ends; None likewise.
    """

    successor: Int[np.ndarray, " N"]
    basin: Int[np.ndarray, " N"]
    steps: Int[np.ndarray, " N"]
    size: Int[np.ndarray, " C"]
    length: Int[np.ndarray, " C"]
    members: Int[np.ndarray, " L"]
    member_value: Float[np.ndarray, " L"] | None
    value: Float[np.ndarray, " C"] | None

    @property
    def cycles(self) -> list[np.ndarray]:
        """`members`, with one array for each cycle."""
        return np.split(self.members, np.cumsum(self.length)[:-1])

    @property
    def fixed_points(self) -> np.ndarray:
        """The members that the map leaves in place."""
        return self.members[np.repeat(self.length == 1, self.length)]


@entry_point
def basins(
    F: ClassLike | None,
    source: Source,
    gamma: ArrayLike | None = None,
    *,
    mdp: MDP | None = None,
    rho: ArrayLike | None = None,
) -> Basins:
    """Runs FQI from all N members at once, to its end.

    Args:
        F: The class: `[N, S, A]`, or a `FunctionClass` small enough to stack. It may be None for a bare map.
        source: What the map comes from: a log or its `count`; a model, for the population map; or the map
            itself, as the result of an update with `f_prev=F` or as indices `[N]`.
        gamma: The discount; by default that of the model.
        mdp: The model that values the policies; by default `source`, if that is one. F is then in its ids.
        rho: The weights of the population map, `[S, A]`.

    >>> found = basins(None, [1, 2, 1, 3])
    >>> [cycle.tolist() for cycle in found.cycles], found.size.tolist()
    ([[1, 2], [3]], [3, 1])
    """
    checks.require_concrete("The number of basins depends on the values", F, source, gamma, mdp, rho)
    if rho is not None and not isinstance(source, MDP):
        raise InputError("rho is only for the population map: a log or a map has its own weights.")
    if mdp is None and isinstance(source, MDP):
        mdp = source
    if mdp is not None:
        require_mdp(mdp)
        mdp = mdp if gamma is None else mdp.with_gamma(gamma)
        gamma = mdp.gamma
    with jax.core.eval_context():
        stack = None
        if F is not None:
            stack = (as_class(F) if mdp is None else as_class(F, mdp.shape, labels=mdp.labels)).listed()
        successor = _as_map(stack, source, gamma, mdp, rho)
        basin, steps, length, members = _structure(successor)
        member_value = value = None
        if mdp is not None:
            member_value = greedy_returns(mdp, _needed(stack), members)
            value = np.minimum.reduceat(member_value, np.cumsum(length) - length)
    return Basins(successor, basin, steps, np.bincount(basin), length, members, member_value, value)


def _needed(F: Stack | None) -> Stack:
    if F is None:
        raise InputError("F may be None only for a bare map, without a model.")
    return F


def _as_map(
    F: Stack | None, source: Source, gamma: ArrayLike | None, mdp: MDP | None, rho: ArrayLike | None
) -> np.ndarray:
    match source:
        case MDP() if gamma is not None:
            source = population_update(_needed(F), _needed(F), source.with_gamma(gamma), rho)
        case Dataset() | Counts():
            if gamma is None:
                raise InputError("A log has no discount of its own; pass gamma, or a model as mdp=.")
            data = source if mdp is None else source.in_ids_of(mdp.labels, mdp.shape, "The model")
            source = empirical_update(_needed(F), _needed(F), data, gamma)
    indices = source.index if isinstance(source, Update) else source
    if indices is None:
        raise InputError("This update has no indices, so it is no map; pass the log or the model instead.")
    successor = np.asarray(checks.as_ids("The map", indices))  # type: ignore[arg-type]
    if successor.ndim != 1 or successor.size == 0 or (F is not None and len(successor) != len(F)):
        raise InputError(f"The map has shape {successor.shape}, but must hold one index for each member of F, [N].")
    checks.require_ids("map", successor, len(successor))
    return successor


def _structure(successor: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each round squares the map, so a path of any length takes only its logarithm in rounds."""
    # Once a power of the map has the same image as the one before, that image is the cycles.
    power = successor
    count = len(successor)
    while np.count_nonzero(on_cycle := np.bincount(power, minlength=len(power)) > 0) < count:
        power = power[power]
        count = int(np.count_nonzero(on_cycle))
    members = np.flatnonzero(on_cycle)
    place = np.cumsum(on_cycle) - 1
    power = turn = place[successor[members]]
    lowest = np.arange(count)
    while (lowest[power] < lowest).any():
        lowest = np.minimum(lowest, lowest[power])
        power = power[power]
    is_lowest = lowest == np.arange(count)
    cycle = (np.cumsum(is_lowest) - 1)[lowest]
    length = np.bincount(cycle)
    order = np.lexsort((-_walk(turn, is_lowest)[1] % length[cycle], cycle))
    entry, steps = _walk(successor, on_cycle)
    return cycle[place[entry]], steps, length, members[order]


def _walk(successor: np.ndarray, goal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first member of `goal` that each start meets, and after how many steps."""
    ahead = np.where(goal, np.arange(len(goal)), successor)
    steps = (~goal).astype(np.int64)
    while not goal[ahead].all():
        steps = steps + steps[ahead]
        ahead = ahead[ahead]
    return ahead, steps


def greedy_returns(
    mdp: MDP, F: Stack, members: Int[np.ndarray, " L"], score: Callable[[Evaluation], Array] = attrgetter("value")
) -> Float[np.ndarray, " L"]:
    """J, or another `score`, of these members' greedy policies. Each distinct policy is evaluated once."""
    block = power_of_two(2**20 / max(mdp.num_states**2, mdp.allowed.size), most=64)
    allowed = np.asarray(mdp.allowed)
    policies = in_padded_blocks(lambda part: greedy(np.asarray(F.members[part]), allowed), block, members)
    first, place = distinct_rows(policies)
    values = np.full(len(first), np.nan)
    if len(first) > 256:
        scores = jax.jit(jax.vmap(lambda policy: score(evaluate(mdp, policy))))
        values[:] = in_padded_blocks(scores, block, policies[first])
    # A few policies do not repay a compilation. Outside vmap, one that has no value also raises with the reason.
    for left in np.flatnonzero(np.isnan(values)):
        values[left] = score(evaluate(mdp, policies[first[left]]))
    return values[place]
