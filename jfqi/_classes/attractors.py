"""Where FQI ends from every start: the cycles of its map, their basins and their true values."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jfqi._base import checks
from jfqi._base.loops import power_of_two
from jfqi._base.precision import Array, float64, is_concrete
from jfqi._base.records import record
from jfqi._kernel.classes import StructuredClass, as_class
from jfqi._kernel.parts import ShardedClass
from jfqi._kernel.updates import Update, empirical_update, population_update
from jfqi._model.bellman import greedy_policy, require_mdp
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP
from jfqi._model.planning import evaluate


@record
class Basins:
    """The C cycles of a map on N members, in the order of their lowest members. A fixed point has length 1.

    Attributes:
        successor: The map, `[N]`.
        basin: The cycle that each start ends on, `[N]`.
        steps: The updates that each start needs to reach it, `[N]`.
        size: The starts that end on each cycle, `[C]`.
        length: The members on each cycle, `[C]`.
        members: Those members, cycle after cycle, each from its lowest in the order that FQI visits them.
        member_value: The true return J of each one's greedy policy; None without a model.
        value: The worst of these on each cycle, `[C]`, so `value[basin]` is how each start ends; None likewise.
    """

    successor: Array
    basin: Array
    steps: Array
    size: Array
    length: Array
    members: Array
    member_value: Array
    value: Array

    @property
    def cycles(self) -> list[Array]:
        """`members`, with one array for each cycle."""
        return np.split(self.members, np.cumsum(self.length)[:-1])

    @property
    def fixed_points(self) -> Array:
        """The members that the map leaves in place."""
        return self.members[np.repeat(self.length == 1, self.length)]


@float64
def basins(F: Any, source: Any, gamma: Array = None, *, mdp: MDP | None = None, rho: Array = None) -> Basins:
    """Runs FQI from all N members at once, to its end.

    Args:
        F: The class: `[N, S, A]`, or a `GridClass` small enough to stack. It may be None for a bare map.
        source: What the map comes from: a log or its `count`; a model, for the population map; or the map
            itself, as the result of an update with `f_prev=F` or as indices `[N]`.
        gamma: The discount for a log; by default that of `mdp`.
        mdp: The model that values the policies; by default `source`, if that is one.
        rho: The weights of the population map, `[S, A]`.

    >>> found = basins(None, [1, 2, 1, 3])
    >>> [cycle.tolist() for cycle in found.cycles], found.size.tolist()
    ([[1, 2], [3]], [3, 1])
    """
    if not is_concrete(F, source, gamma, mdp, rho):
        raise ValueError("The number of basins depends on the values, so call basins outside jit and vmap.")
    mdp = source if mdp is None and isinstance(source, MDP) else mdp
    if mdp is not None:
        require_mdp(mdp)
    with jax.core.eval_context():
        if F is not None or mdp is not None:
            F = as_class(F.stack() if isinstance(F, StructuredClass) else F, None if mdp is None else mdp.shape)
        successor = _as_map(F, source, gamma, mdp, rho)
        basin, steps, length, members = _structure(successor)
        member_value = value = None
        if mdp is not None:
            member_value = _returns(F.members if isinstance(F, ShardedClass) else F, members, mdp)
            value = np.minimum.reduceat(member_value, np.cumsum(length) - length)
    return Basins(successor, basin, steps, np.bincount(basin), length, members, member_value, value)


def _as_map(F: Any, source: Any, gamma: Array, mdp: MDP | None, rho: Array) -> Array:
    is_log = isinstance(source, Dataset | Counts)
    if gamma is not None and not is_log:
        raise ValueError("gamma is only for a log: a model or a map has its own. See MDP.with_gamma.")
    if rho is not None and not isinstance(source, MDP):
        raise ValueError("rho is only for the population map: a log or a map has its own weights.")
    if is_log:
        if gamma is None and mdp is None:
            raise ValueError("A log has no discount of its own; pass gamma, or a model as mdp=.")
        source = empirical_update(F, F, source, mdp.gamma if gamma is None and mdp is not None else gamma)
    elif isinstance(source, MDP):
        source = population_update(F, F, source, rho)
    successor = checks.as_ids("The map", source.index if isinstance(source, Update) else source)
    if successor.ndim != 1 or successor.size == 0 or (F is not None and len(successor) != len(F)):
        raise ValueError(f"The map has shape {successor.shape}, but must hold one index for each member of F, [N].")
    checks.require_ids("map", successor, len(successor))
    return successor


def _structure(successor: Array) -> tuple[Array, Array, Array, Array]:
    """Each round squares the map, so a path of any length takes only its logarithm in rounds."""
    everyone = np.arange(len(successor))
    # Once a power of the map has the same image as the one before, that image is the cycles.
    power, count = successor, len(successor)
    while np.count_nonzero(on_cycle := np.bincount(power, minlength=len(power)) > 0) < count:
        power, count = power[power], int(np.count_nonzero(on_cycle))
    members = np.flatnonzero(on_cycle)
    place = np.cumsum(on_cycle) - 1
    turn = place[successor[members]]
    lowest, power = everyone[:count], turn
    while (lowest[power] < lowest).any():
        lowest, power = np.minimum(lowest, lowest[power]), power[power]
    is_lowest = lowest == everyone[:count]
    cycle = (np.cumsum(is_lowest) - 1)[lowest]
    length = np.bincount(cycle)
    order = np.lexsort((-_walk(turn, is_lowest)[1] % length[cycle], cycle))
    entry, steps = _walk(successor, on_cycle)
    return cycle[place[entry]], steps, length, members[order]


def _walk(successor: Array, goal: Array) -> tuple[Array, Array]:
    """The first member of `goal` that each start meets, and after how many steps."""
    ahead, steps = np.where(goal, np.arange(len(goal)), successor), (~goal).astype(np.int64)
    while not goal[ahead].all():
        ahead, steps = ahead[ahead], steps + steps[ahead]
    return ahead, steps


def _returns(F: Array, members: Array, mdp: MDP) -> Array:
    """J of the members' greedy policies. Blocks have one size, so any number of cycles shares a compilation."""
    block = power_of_two(2**20 / max(mdp.num_states**2, mdp.allowed.size), most=64)

    def in_blocks(function: Any, rows: Array) -> Array:
        padded = rows[np.minimum(np.arange(-(-len(rows) // block) * block), len(rows) - 1)]
        return np.concatenate([function(part) for part in np.split(padded, len(padded) // block)])[: len(rows)]

    policies = in_blocks(lambda part: greedy_policy(mdp, F[part]), members)
    first, which = np.unique(policies.view(f"V{policies[0].nbytes}").ravel(), True, True)[1:]
    values = in_blocks(lambda part: np.asarray(jax.vmap(partial(evaluate, mdp))(part).value), policies[first])
    for failed in np.flatnonzero(np.isnan(values)):
        # Outside vmap, a policy that has no value raises with the reason.
        values[failed] = evaluate(mdp, policies[first[failed]]).value
    return values[which]
