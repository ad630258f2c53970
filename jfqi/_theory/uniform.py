"""The worst case over a whole listed class: its closure, and what the concentration step bounds on one log."""

import dataclasses

import jax
import numpy as np

from jfqi._base import Float, Int, record
from jfqi._base.progress import progress
from jfqi._base.types import QTable
from jfqi._exact import check_closure, empirical_update
from jfqi._model.bellman import on_allowed
from jfqi._search.closure import Closure
from jfqi._search.function_class import Stack, require_answer
from jfqi._search.problem import Nearest, Problem
from jfqi._theory.assumptions import backups_of, block_rows, norms
from jfqi._theory.expansion import Expansion
from jfqi._theory.runs import Trial

# So many pairs of members are multiplied out; more are first bounded.
_LEAF = 2**16


@dataclasses.dataclass(frozen=True)
class Extremes:
    """Maxima over all members and targets.

    Attributes:
        closure: As from `check_closure`.
        step_error: The largest ‖φ(f′) − T f′‖ over the members f′.
        deviation: The largest |L_D(f; f′) − E L_D(f; f′)| over f in F and f′ in F ∪ {f₀}.
    """

    closure: Closure
    step_error: float
    deviation: float


@np.errstate(over="ignore", invalid="ignore")
def survey(trial: Trial, F: Stack, centre: QTable) -> Extremes:
    """`centre` is a table near the members that matter most."""
    mdp = trial.mdp
    evidence = trial.evidence
    law = evidence.law
    true = Expansion.of(mdp, law, F, trial.first, centre, trial.shares)
    require_answer(true.own + true.other[:-1], mdp.allowed, F=F)
    in_memory = type(F) is Stack and jax.default_backend() == "cpu"
    nearest = true.winners(F) if in_memory else None
    searched = F
    if nearest is not None:
        distance = _step_errors(trial, F, nearest, np.ones(len(F), bool)) ** 2 / law.sum()
        searched = _Searched(F.members, law / law.sum(), Nearest(nearest, distance))
    closure = check_closure(searched, mdp, law / law.sum(), policy=trial.shares)
    least_error = float(np.sqrt(law.sum() * closure.error))
    if evidence.n == np.inf:
        return Extremes(closure, least_error, 0.0)

    counts = evidence.counts
    frequency = counts.visits / (evidence.n * evidence.horizon)
    seen = Expansion.of(counts.as_mdp(mdp.gamma), frequency, F, trial.first, centre, trial.shares)
    chosen = seen.winners(F) if in_memory else None
    if chosen is None:
        chosen = np.asarray(empirical_update(F, F, counts, mdp.gamma, policy=trial.shares).index)
    step_error = _step_errors(trial, F, chosen, chosen != np.asarray(closure.nearest)).max(initial=least_error)

    own = seen.own - true.own + seen.constant - true.constant + counts.noise * frequency.sum()
    other = seen.other - true.other
    slope = seen.slope - true.slope
    above = largest_sum(own, slope, other, true.shift, 0.0)[0]
    return Extremes(closure, step_error, largest_sum(-own, slope, -other, -true.shift, above)[0])


@record
class _Searched(Stack):
    """A stack that already knows the member nearest to each one's true backup, under `rho`."""

    rho: QTable
    found: Nearest

    def search(self, problem: Problem, targets: Stack, batch_size: int | None) -> Nearest:
        if np.allclose(problem.norm.rho, self.rho, rtol=1e-12, atol=0):
            return self.found
        return super().search(problem, targets, batch_size)


def _step_errors(trial: Trial, F: Stack, chosen: Int[np.ndarray, " N"], wanted: np.ndarray) -> Float[np.ndarray, " _"]:
    """‖F[chosen[j]] − T F[j]‖ for each `wanted` j."""
    mdp = trial.mdp
    targets = np.flatnonzero(wanted)
    errors = [np.zeros(0)]
    for start in range(0, len(targets), block_rows(mdp)):
        block = targets[start : start + block_rows(mdp)]
        tables, fits = (np.array([F.member(place) for place in places]) for places in (block, chosen[block]))
        errors.append(norms(on_allowed(fits, mdp.allowed) - backups_of(mdp, tables, trial.shares), trial.evidence.law))
    return np.concatenate(errors)


def largest_sum(
    own: np.ndarray, left: np.ndarray, other: np.ndarray, right: np.ndarray, least: float
) -> tuple[float, int]:
    """The largest of `least` and every own[i] + other[j] + ⟨left[i], right[j]⟩, and how many of those were formed.

    Around the means of two sets, the product is a term for i, a term for j, and a remainder that Cauchy-Schwarz
    bounds. Whatever cannot beat the best so far is dropped, and the rest is split.
    """
    best = least
    formed = 0
    pending = [(np.arange(len(own)), np.arange(len(other)))]
    with progress(None, "uniform deviation", "block") as bar:
        while pending:
            rows, columns = pending.pop()
            u = left[rows]
            v = right[columns]
            u_mean = u.mean(0)
            v_mean = v.mean(0)
            a = own[rows] + u @ v_mean - u_mean @ v_mean
            b = other[columns] + v @ u_mean
            u -= u_mean
            v -= v_mean
            u_size, v_size = (np.sqrt(np.einsum("ij,ij->i", side, side)) for side in (u, v))
            row_bound = a + b.max() + u_size * v_size.max()
            likeliest = (b + v @ u[row_bound.argmax()]).argmax()
            best = max(best, (a + u @ v[likeliest]).max() + b[likeliest])
            formed += len(rows) + len(columns)
            i = np.flatnonzero(row_bound > best)
            j = np.flatnonzero(b + a.max() + v_size * u_size.max() > best)
            if len(i) * len(j) <= _LEAF:
                best = (u[i] @ v[j].T + a[i, None] + b[j]).max(initial=best)
                formed += len(i) * len(j)
            elif len(i) > len(j):
                pending += [(rows[half], columns[j]) for half in _halves(u, u_size, i)]
            else:
                pending += [(rows[i], columns[half]) for half in _halves(v, v_size, j)]
            bar.update()
    return best, formed


def _halves(points: np.ndarray, sizes: np.ndarray, kept: Int[np.ndarray, " _"]) -> list[np.ndarray]:
    """The `kept` points, parted across the direction of the furthest. Its half comes last, to be searched first."""
    along = points @ points[kept[sizes[kept].argmax()]]
    return np.array_split(kept[np.argsort(along[kept])], 2)
