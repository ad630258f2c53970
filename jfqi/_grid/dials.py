"""How a grid's Bellman error depends on the target, and where it falls into independent parts.

A target matters only through its state values. Actions that are allowed in the same states of a group enter
the same maxima, so one dial can set them all. Under a fixed policy each cell has its own dial. A cell's error reads
the dials of the states that it leads to.
"""

import math

import numpy as np

from jfqi._base import Array, Bool, Int, record, static
from jfqi._base.loops import distinct_rows
from jfqi._base.precision import is_concrete
from jfqi._base.types import QTable
from jfqi._grid.projection import Projection, cell_of_pairs
from jfqi._search.problem import Problem

# Listing a part's settings may cost about this many operations.
_WORK = 2**28
_LEAST_SETTINGS = 256
_MOST_SETTINGS = 2**20


@record
class Dials:
    """Dials and parts are numbered below C = G·A, the number of cells.

    Attributes:
        dial: The dial that sets each cell of the target.
        dial_part: The part that each dial belongs to.
        cell_part: The part that each cell's error belongs to.
        listed: Whether each part has few enough settings to try them all.
        place_value: Setting t puts a dial of a listed part on rung t // place_value % K.
        settings: How many settings cover every listed part.
        complete: Whether every part is listed.
    """

    dial: Int[Array, " C"]
    dial_part: Int[Array, " C"]
    cell_part: Int[Array, " C"]
    listed: Bool[Array, " C"]
    place_value: Int[Array, " C"]
    settings: np.int32
    complete: bool = static()

    @classmethod
    def of(cls, groups: Array, num_groups: int, num_levels: int, problem: Problem) -> "Dials":
        cells = num_groups * problem.norm.rho.shape[1]
        if is_concrete(groups, problem.outcomes, problem.bellman.reads):
            dial, live, dial_part, cell_part = _connect(np.asarray(groups), cells, problem)
        else:
            dial = np.arange(cells)
            live = np.ones(cells, bool)
            dial_part = cell_part = np.zeros(cells, np.int32)
        cost = len(problem.outcomes.pair) + 32 * problem.norm.rho.size
        affordable = min(max(_WORK / cost, _LEAST_SETTINGS), _MOST_SETTINGS)
        most = int(math.log(affordable + 0.5, num_levels)) if num_levels > 1 else cells
        sizes = np.bincount(dial_part[live], minlength=cells)
        listed = sizes <= most
        turning = np.flatnonzero(live & listed[dial_part])
        turning = turning[np.argsort(dial_part[turning], kind="stable")]
        place = np.zeros(cells, np.int32)
        place[turning] = np.arange(len(turning)) - np.searchsorted(dial_part[turning], dial_part[turning])
        settings = np.int32(num_levels ** int(sizes[listed].max(initial=0)))
        return cls(dial.astype(np.int32), dial_part, cell_part, listed, num_levels**place, settings, bool(listed.all()))


def _onward(problem: Problem) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pair, next state and probability of each outcome that can carry a value into the error."""
    pair, next_state, probability = map(np.asarray, problem.outcomes.entries()[:3])
    felt = probability > 0
    if is_concrete(problem.norm.rho):
        felt &= np.asarray(problem.norm.rho).ravel()[pair] > 0
    return pair[felt], next_state[felt], probability[felt]


def _connect(groups: Array, cells: int, problem: Problem) -> tuple[np.ndarray, ...]:
    """Each cell's dial, whether each dial is read at all, and the parts of the dials and of the cells."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    states, actions = problem.outcomes.shape
    cell = np.asarray(cell_of_pairs(groups, actions))
    pair, next_state, _ = _onward(problem)
    reached = np.bincount(next_state, minlength=states) > 0
    read = np.flatnonzero(np.asarray(problem.bellman.reads) & reached[:, None])

    # Sums of random 64-bit labels tell sets of states apart.
    labels = np.random.default_rng(0).integers(2**64, size=states, dtype=np.uint64)
    signature = np.zeros(cells, np.uint64)
    np.add.at(signature, cell[read], labels[read // actions])
    order = np.argsort(signature.reshape(-1, actions), axis=1, kind="stable")
    order = (order + np.arange(0, cells, actions)[:, None]).ravel()
    fresh = (np.arange(cells) % actions == 0) | (signature[order] != np.roll(signature[order], 1))
    fresh |= problem.bellman.shares is not None
    dial = np.empty(cells, np.int64)
    dial[order] = order[fresh][np.cumsum(fresh) - 1]
    live = np.bincount(dial[cell[read]], minlength=cells) > 0

    # The nodes are the cells' errors, then the dials, then the states.
    sources = np.concatenate([cell[pair], cells + dial[cell[read]]])
    sinks = 2 * cells + np.concatenate([next_state, read // actions])
    graph = coo_array((np.ones(len(sources), bool), (sources, sinks)), shape=(2 * cells + states,) * 2)
    component = connected_components(graph, directed=False)[1]
    # Each part is named after its first cell. A dial that nothing reads may go anywhere.
    name = np.zeros(component.max() + 1, np.int32)
    present, first = np.unique(component[:cells], return_index=True)
    name[present] = first
    return dial, live, name[component[cells : 2 * cells]], name[component[:cells]]


def law_gaps(projection: Projection, problem: Problem) -> QTable | None:
    """The ℓ₁ distance from each pair's next-state law to its cell's mean law.

    States whose values always agree count as one. None if the input is traced, or no cell has two pairs.
    """
    bellman = problem.bellman
    rule = bellman.allowed if bellman.shares is None else bellman.shares
    if projection.share is None or not is_concrete(projection.groups, projection.share, problem.outcomes, rule):
        return None
    _, alike = distinct_rows(np.column_stack([projection.groups, rule]))
    states, actions = problem.outcomes.shape
    pair, next_state, probability = _onward(problem)
    cell = np.asarray(cell_of_pairs(projection.groups, actions), np.int64)
    entries, slot = np.unique(pair.astype(np.int64) * states + alike[next_state], return_inverse=True)
    law = np.bincount(slot, probability)
    pair, next_state = np.divmod(entries, states)
    slot = np.unique(cell[pair] * states + next_state, return_inverse=True)[1]
    weighted = projection.share.ravel()[pair] * law
    mean = np.bincount(slot, weighted)[slot]
    # Wherever the pair's own law is 0, the gap is the mean law itself.
    gaps = np.bincount(cell[pair], weighted, len(cell))[cell] + np.bincount(pair, abs(law - mean) - mean, len(cell))
    return np.maximum(gaps, 0.0).reshape(states, actions)
