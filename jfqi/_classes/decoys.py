"""A class for any model on which FQI can find the best policy, but only once its log tells the actions apart."""

import itertools

import numpy as np

from jfqi._base import EPS, Array, Int
from jfqi._base.loops import distinct_rows
from jfqi._base.precision import entry_point
from jfqi._base.types import QStack
from jfqi._classes.orbits import orbit
from jfqi._model.bellman import greedy, state_values
from jfqi._model.graphs import transition_matrix
from jfqi._model.mdp import MDP
from jfqi._search.problem import Problem

# The visits to each state are counted over this many steps, to choose where decoys differ.
_STEPS = 200


@entry_point
def path_with_decoys(mdp: MDP, size: int, length: int) -> QStack:
    """Up to `size` members: decoys, and then value iteration's path 0, T0, T²0, … for up to `length` steps.

    A decoy is a member of the path in which, at some states, the best actions have swapped values with a worse one.
    It has the same backup, so the class is as nearly closed as the path, but its greedy policy is wrong. The worst
    decoys come first, so that a tie, which is what too little data gives, never goes to the right answer.
    """
    allowed = np.asarray(mdp.allowed)
    path = _path(mdp, max(min(size // 2, length + 1), min(size, 2)))
    rng = np.random.default_rng(0)
    wanted = size - len(path)
    # Some will turn out to be the same.
    count = wanted + wanted // 4 + 8
    # Half of the decoys are of the path's end, where FQI spends most of its iterations.
    decoys = path[rng.permutation(np.linspace(0, 2 * len(path), count).astype(int)).clip(max=len(path) - 1)]
    values = state_values(decoys, allowed)
    worse = allowed[None] & (decoys < (values - EPS**0.5 * abs(values))[..., None])
    has_choice = worse.any(2)

    # An exponential race draws states without replacement, the more visited first.
    turn = np.where(has_choice, rng.exponential(size=values.shape) / _visits(mdp, greedy(path[-1], allowed)), np.inf)
    swaps = np.geomspace(mdp.num_states, 1, count).round()[:, None]
    decoy, state = np.nonzero(has_choice & (turn.argsort(1).argsort(1) < swaps))
    other = np.where(worse[decoy, state], rng.random((len(decoy), mdp.num_actions)), -1).argmax(1)
    is_best = allowed[state] & ~worse[decoy, state]
    decoys[decoy, state] = np.where(is_best, decoys[decoy, state, other][:, None], decoys[decoy, state])
    decoys[decoy, state, other] = values[decoy, state]
    fresh = distinct_rows(decoys)[0]
    fresh = fresh[has_choice[fresh].any(1)]
    kept = np.sort(rng.permutation(fresh)[:wanted])
    return np.concatenate([decoys[kept], path])


def _path(mdp: MDP, length: int) -> QStack:
    """It stops once the rest is lost in rounding."""
    path = [np.zeros(mdp.shape)]
    for backup, allowance in itertools.islice(orbit(Problem.of(mdp, None), path[0]), length - 1):
        if (abs(backup - path[-1]) <= allowance).all():
            break
        path.append(backup)
    return np.array(path)


def _visits(mdp: MDP, actions: Int[Array, " S"]) -> np.ndarray:
    """Roughly how much each state matters to a policy. Every state has some weight."""
    onward = transition_matrix(mdp)[np.arange(mdp.num_states) * mdp.num_actions + actions].T
    visits = law = np.asarray(mdp.start, np.float64)
    for _ in range(_STEPS):
        law = mdp.gamma * (onward @ law)
        visits = visits + law
    return visits + visits.mean() / 10
