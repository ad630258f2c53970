"""What the concentration step bounds, measured on one log: the worst case over a whole listed class."""

import jax
import numpy as np

from jfqi._base import Array, Int
from jfqi._base.loops import segment_sum
from jfqi._base.progress import progress
from jfqi._base.types import QStack, QTable
from jfqi._exact import empirical_update
from jfqi._model.bellman import on_allowed, state_values
from jfqi._model.mdp import MDP
from jfqi._search.function_class import Stack
from jfqi._theory.assumptions import backups_of, block_rows, norms
from jfqi._theory.evidence import Evidence
from jfqi._theory.reach import densify


def members_at(mdp: MDP, F: Stack, index: Int[Array, " M"]) -> QStack:
    return on_allowed(np.stack([F.member(place) for place in index]), mdp.allowed)


def worst_step_error(mdp: MDP, F: Stack, evidence: Evidence) -> float:
    """The largest ‖φ(f′) − T f′‖ over the members f′."""
    chosen = np.asarray(empirical_update(F, F, evidence.counts, mdp.gamma).index)
    worst = 0.0
    for start, block in F.blocks(block_rows(mdp)):
        fits = members_at(mdp, F, chosen[start : start + len(block)])
        worst = max(worst, norms(fits - backups_of(mdp, block), evidence.law).max())
    return worst


def largest_deviation(mdp: MDP, F: Stack, init: QTable, centre: QTable, evidence: Evidence) -> float:
    """The largest |L_D(f; f′) − E L_D(f; f′)| over f in F and f′ in F ∪ {f₀}.

    It is a sum over outcomes, with signed masses, of (gap + x − γv)², where x and v are the offsets of f and V_f′
    from a `centre` table. Expanded, it is a term for f, a term for f′, and a product of inner dimension S.
    """
    from scipy import sparse

    S, A = mdp.shape
    counts = evidence.counts
    seen = counts.outcomes
    both = jax.tree.map(lambda *columns: np.concatenate(columns), seen, mdp.outcomes)
    frequency = counts.visits / (evidence.n * evidence.horizon)
    weight = np.append(frequency.ravel()[seen.pair], -evidence.law.ravel()[mdp.outcomes.pair])
    mass = weight * both.probability
    onward = np.where(both.done, 0, mdp.gamma)
    centre_values = state_values(centre, mdp.allowed)
    gap = centre.ravel()[both.pair] - both.reward - onward * centre_values[both.next_state]
    constant = mass @ gap**2 + counts.noise * frequency.sum()
    linear = segment_sum(2 * mass * gap, both.pair, S * A)
    quadratic = segment_sum(mass, both.pair, S * A)
    coupling = densify(sparse.csr_array((-2 * mass * onward, (both.pair, both.next_state)), shape=(S * A, S)))

    parts = []
    for _, block in F.blocks(block_rows(mdp)):
        x = (on_allowed(block, mdp.allowed) - centre).reshape(len(block), -1)
        parts.append((constant + x @ linear + x**2 @ quadratic, x @ coupling, state_values(block, mdp.allowed)))
    member_term, slope, values = map(np.concatenate, zip(*parts, strict=True))
    shift = np.vstack([values, state_values(init, mdp.allowed)]) - centre_values
    target_term = shift**2 @ segment_sum(mass * onward**2, both.next_state, S)
    target_term -= shift @ segment_sum(2 * mass * onward * gap, both.next_state, S)

    largest = 0.0
    step = max(2**21 // len(shift), 16)
    with progress(len(F), "uniform deviation", "member") as bar:
        for start in range(0, len(F), step):
            own = member_term[start : start + step]
            cross = slope[start : start + step] @ shift.T
            cross += target_term
            largest = max(largest, (cross.max(1) + own).max(), -(cross.min(1) + own).min())
            bar.update(len(own))
    return largest
