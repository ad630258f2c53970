"""A policy's value from rows of features, by stitching them: each next state goes on from the nearest logged rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from jfqi._base import Array, Bool, Float, Int
from jfqi._model.distinct import Distinct
from jfqi._model.graphs import reached_from
from jfqi.regressors._density import neighbours_in, search_tree

_NEIGHBOURS = 8
_MOST_NEIGHBOURS = 64
# A sum over time stops when this share of the first step is left, or after this many steps.
_LEFT_OVER = 1e-4
_MOST_STEPS = 20_000
# The linear correction gets one weight for this many rows. It is fitted on the policy's visits, with a little of all.
_ROWS_PER_WEIGHT = 20
_UNIFORM_SHARE = 0.1
# It takes the first ridge under which it multiplies the variance of the value by no more than this.
_RIDGES = (1e-4, 1e-3, 1e-2, 1e-1, 1e3)
_MOST_VARIANCE = 2


class Guess(NamedTuple):
    """What a network knows of each distinct state.

    Attributes:
        values: The policy's value there, roughly.
        places: Points in a few dimensions, in which near states behave alike.
        basis: From state numbers to whitened features for correcting the values. The most important come first.
    """

    values: Float[Array, " m"]
    places: Float[Array, "m _"]
    basis: Callable[[Int[Array, " k"]], Float[Array, "k _"]]


class Stitched(NamedTuple):
    """A value, as a sum of terms.

    Attributes:
        values: That of each start.
        flow: The discounted number of times that the policy plays each row.
        errors: What each row adds to the error of the value.
        odd_row: What one more row of the usual weight would change, if its residual were as large as any.
        endless: Whether the flow never dies out.
    """

    values: Float[Array, " k"]
    flow: Float[Array, " n"]
    errors: Float[Array, " n"]
    odd_row: float
    endless: bool


@dataclasses.dataclass(frozen=True)
class Rows:
    """Rows that follow a policy. `discount` is 0 at an ending, and `weight` is in proportion to π(a | s) / μ(a | s)."""

    state: Int[Array, " n"]
    next_state: Int[Array, " n"]
    reward: Float[Array, " n"]
    discount: Float[Array, " n"]
    weight: Float[Array, " n"]

    @classmethod
    def of(cls, distinct: Distinct, reward: Array, discount: Array) -> Self:
        return cls(distinct.state, distinct.next_state, reward, discount, np.ones(len(reward)))

    def following(self, chosen: Bool[Array, " n"], weight: Float[Array, " n"]) -> Rows:
        columns = (self.state, self.next_state, self.reward, self.discount, weight)
        return Rows(*(column[chosen] for column in columns))


def stitch(rows: Rows, guess: Guess, starts: Int[Array, " k"], law: Float[Array, " k"]) -> Stitched:
    """The guess, plus its Bellman errors summed along the stitched chain. It is right if either of the two is.

    Each jump to a neighbour drifts towards where the log is dense. That matters only as far as the guess is wrong, so
    the guess is first mended by least squares. Fitted on the chain's own visits, that is stable.
    """
    from scipy.sparse import csr_array

    sites, site = np.unique(rows.state, return_inverse=True)
    needed, place = np.unique(np.concatenate([rows.state, rows.next_state, starts]), return_inverse=True)
    own, onward, first = np.split(place, [len(site), 2 * len(site)])
    mass = np.bincount(site, rows.weight)
    share = rows.weight / mass[site]
    jump = _jumps(guess.places[sites], guess.places[needed], mass, np.bincount(site), _evenness(rows.weight))
    moves = csr_array((share * rows.discount, (site, onward)), (len(sites), len(needed))) @ jump
    # A loop that never ends and never pays is as good as an ending.
    is_idle = ~reached_from(moves.T, np.bincount(site, (rows.discount < 1) | (rows.reward != 0)) > 0)
    if is_idle.any():
        return stitch(dataclasses.replace(rows, discount=rows.discount * ~is_idle[site]), guess, starts, law)
    visits, steps = _series(moves.T.tocsr(), jump[first].T @ law)
    flow = visits[site] * share

    change = _differences(own, onward, rows.discount, len(needed))
    basis = np.column_stack([np.ones(len(needed)), guess.basis(needed)])
    basis = basis[:, : 1 + int(len(flow) * _evenness(flow) / _ROWS_PER_WEIGHT)]
    emphasis = (1 - _UNIFORM_SHARE) * flow / flow.sum() + _UNIFORM_SHARE * rows.weight / mass.sum()
    gather = csr_array((emphasis, (own, np.arange(len(own)))), (len(needed), len(own)))
    system = basis.T @ ((gather @ change) @ basis)
    # The least squares also weigh each row, as far as the flow does not balance the basis.
    imbalance = basis.T @ (np.bincount(first, law, len(needed)) - change.T @ flow)
    for ridge in _RIDGES:
        inverse = np.linalg.pinv(system + ridge * np.eye(len(system)))
        weight = flow + gather.T @ (basis @ (inverse.T @ imbalance))
        if weight @ weight <= _MOST_VARIANCE * flow @ flow:
            break
    values = guess.values[needed]
    values = values + basis @ (inverse @ (basis.T @ (gather @ (rows.reward - change @ values))))

    left = np.bincount(site, share * (rows.reward - change @ values))
    values = values + jump @ _series(moves, left, steps)[0]
    residuals = rows.reward - change @ values
    odd_row = abs(residuals).max() * (flow @ flow) / flow.sum()
    return Stitched(values[first], flow, weight * residuals, float(odd_row), steps == _MOST_STEPS)


def _evenness(weights: Float[Array, " n"]) -> float:
    """The share of equally weighted rows that would give a mean as precise."""
    return float(weights.mean() ** 2 / np.square(weights).mean())


def _jumps(sites: Array, points: Array, mass: Array, rows: Array, evenness: float) -> Any:
    """From each point to its nearest sites, in proportion to their mass, until they hold enough rows."""
    from scipy.sparse import csr_array

    wanted = min(round(_NEIGHBOURS / evenness), _MOST_NEIGHBOURS)
    _, nearest = neighbours_in(search_tree(sites), points, min(wanted, len(sites)))
    chance = np.where(np.cumsum(rows[nearest], 0) - rows[nearest] < wanted, mass[nearest], 0)
    offsets = np.arange(0, nearest.size + 1, len(nearest))
    jump = csr_array(((chance / chance.sum(0)).T.ravel(), nearest.T.ravel(), offsets), (len(points), len(sites)))
    jump.eliminate_zeros()
    return jump


def _differences(own: Array, onward: Array, discount: Array, states: int) -> Any:
    """From values to V(s) − γ V(s′) for each row."""
    from scipy.sparse import csr_array

    row = np.tile(np.arange(len(own)), 2)
    return csr_array((np.append(np.ones(len(own)), -discount), (row, np.append(own, onward))), (len(own), states))


def _series(matrix: Any, first: Array, most: int = _MOST_STEPS) -> tuple[Array, int]:
    """The sum of matrix^t × first, and the number of its terms."""
    total = term = first
    least = _LEFT_OVER * np.abs(first).sum()
    steps = 0
    while steps < most and np.abs(term).sum() > least:
        term = matrix @ term
        total = total + term
        steps += 1
    return total, steps
