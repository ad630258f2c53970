"""What the concentration step bounds, measured on one log: the worst case over a whole listed class."""

import jax
import numpy as np

from jfqi._base import Int
from jfqi._base.loops import segment_sum
from jfqi._base.progress import progress
from jfqi._base.types import QTable
from jfqi._exact import check_closure, empirical_update
from jfqi._model.bellman import Bellman, on_allowed
from jfqi._search.function_class import Stack
from jfqi._theory.assumptions import Assumptions, backups_of, block_rows, norms
from jfqi._theory.reach import densify
from jfqi._theory.runs import Trial

# So many pairs of members are multiplied out; more are first bounded.
_LEAF = 2**16


def worst_step_error(trial: Trial, F: Stack, known: Assumptions) -> float:
    """The largest ‖φ(f′) − T f′‖ over the members f′. Where φ picks the nearest member, the closure has measured it."""
    mdp = trial.mdp
    law = trial.evidence.law
    closure = known.closure
    if closure is None or closure.nearest is None:
        closure = check_closure(F, mdp, law / law.sum(), policy=trial.shares)
    worst = float(np.sqrt(law.sum() * closure.error))
    if trial.evidence.n == np.inf:
        return worst
    chosen = np.asarray(empirical_update(F, F, trial.evidence.counts, mdp.gamma, policy=trial.shares).index)
    for start, block in F.blocks(block_rows(mdp)):
        own = slice(start, start + len(block))
        astray = chosen[own] != np.asarray(closure.nearest)[own]
        if astray.any():
            fits = on_allowed(np.array([F.member(place) for place in chosen[own][astray]]), mdp.allowed)
            worst = max(worst, norms(fits - backups_of(mdp, block[astray], trial.shares), law).max())
    return worst


def largest_deviation(trial: Trial, F: Stack, centre: QTable) -> float:
    """The largest |L_D(f; f′) − E L_D(f; f′)| over f in F and f′ in F ∪ {f₀}.

    It is a sum over outcomes, with signed masses, of (gap + x − γv)², where x and v are the offsets of f and V_f′
    from a `centre` table. Expanded, it is a term for f, a term for f′, and a product of inner dimension S.
    """
    from scipy import sparse

    mdp = trial.mdp
    evidence = trial.evidence
    if evidence.n == np.inf:
        return 0.0
    values_of = Bellman.of(mdp, shares=trial.shares).values
    S, A = mdp.shape
    counts = evidence.counts
    seen = counts.outcomes
    both = jax.tree.map(lambda *columns: np.concatenate(columns), seen, mdp.outcomes)
    frequency = counts.visits / (evidence.n * evidence.horizon)
    weight = np.append(frequency.ravel()[seen.pair], -evidence.law.ravel()[mdp.outcomes.pair])
    mass = weight * both.probability
    onward = np.where(both.done, 0, mdp.gamma)
    centre_values = values_of(centre)
    gap = centre.ravel()[both.pair] - both.reward - onward * centre_values[both.next_state]
    constant = mass @ gap**2 + counts.noise * frequency.sum()
    linear = segment_sum(2 * mass * gap, both.pair, S * A)
    quadratic = segment_sum(mass, both.pair, S * A)
    coupling = densify(sparse.csr_array((-2 * mass * onward, (both.pair, both.next_state)), shape=(S * A, S)))

    parts = []
    for _, block in F.blocks(block_rows(mdp)):
        x = (on_allowed(block, mdp.allowed) - centre).reshape(len(block), -1)
        parts.append((constant + x @ linear + x**2 @ quadratic, x @ coupling, values_of(block)))
    member_term, slope, values = map(np.concatenate, zip(*parts, strict=True))
    shift = np.vstack([values, values_of(trial.first)]) - centre_values
    target_term = shift**2 @ segment_sum(mass * onward**2, both.next_state, S)
    target_term -= shift @ segment_sum(2 * mass * onward * gap, both.next_state, S)

    above = largest_sum(member_term, slope, target_term, shift, 0.0)[0]
    return largest_sum(-member_term, slope, -target_term, -shift, above)[0]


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
