"""What the concentration step bounds, measured on one log: the worst case over a whole stacked class."""

import numpy as np

from jfqi._base import Array
from jfqi._base.progress import progress
from jfqi._exact import empirical_update
from jfqi._model.mdp import MDP
from jfqi._theory.evidence import Evidence
from jfqi._theory.reach import densify
from jfqi._theory.tables import backups_of, blocks, norms, on_allowed, values_of


def worst_step_error(mdp: MDP, F: Array, evidence: Evidence) -> float:
    """The largest ‖φ(f′) − T f′‖ over the members f′, under the ρ that sums to 1."""
    chosen = empirical_update(F, F, evidence.counts, mdp.gamma).index
    return max(
        norms(on_allowed(mdp, F[chosen[rows]]) - backups_of(mdp, block), evidence.rho).max()
        for rows, block in blocks(mdp, F)
    )


def largest_deviation(mdp: MDP, F: Array, init: Array, centre: Array, evidence: Evidence) -> float:
    """The largest |L_D(f; f′) − E L_D(f; f′)| over f in F and f′ in F ∪ {f₀}.

    It is a sum over outcomes, with signed masses, of (gap + x − γv)², where x and v are the offsets of f and V_f′
    from a `centre` table. Expanded, it is a term for f, a term for f′, and a product of inner dimension S.
    """
    from scipy import sparse

    (S, A), gamma, counts = mdp.shape, float(mdp.gamma), evidence.counts
    draws, seen, true = evidence.n * evidence.horizon, counts.outcomes, mdp.outcomes
    pair, state, reward, done = (
        np.concatenate([getattr(seen, name), getattr(true, name)]) for name in ("pair", "next_state", "reward", "done")
    )
    laws = ((counts.visits / draws, seen), (-evidence.mass * evidence.rho, true))
    mass = np.concatenate([law.ravel()[outcomes.pair] * outcomes.probability for law, outcomes in laws])
    onward, centre_values = np.where(done, 0, gamma), values_of(mdp, centre)
    gap = centre.ravel()[pair] - reward - onward * centre_values[state]
    constant = mass @ gap**2 + counts.noise * counts.visits.sum() / draws
    linear, quadratic = np.bincount(pair, 2 * mass * gap, S * A), np.bincount(pair, mass, S * A)
    coupling = densify(sparse.csr_array((-2 * mass * onward, (pair, state)), shape=(S * A, S)))

    member_term, slope, shift = np.empty(len(F)), np.empty((len(F), S)), np.empty((len(F) + 1, S))
    shift[-1] = values_of(mdp, init) - centre_values
    for rows, block in blocks(mdp, F):
        x = (block - centre[None]).reshape(len(block), -1)
        member_term[rows], slope[rows] = constant + x @ linear + x**2 @ quadratic, x @ coupling
        shift[:-1][rows] = values_of(mdp, block) - centre_values[None]
    target_term = shift**2 @ np.bincount(state, mass * onward**2, S)
    target_term -= shift @ np.bincount(state, 2 * mass * onward * gap, S)

    largest, step = 0.0, max(2**21 // len(shift), 16)
    with progress(len(F), "uniform deviation", "member") as bar:
        for start in range(0, len(F), step):
            cross, own = slope[start : start + step] @ shift.T, member_term[start : start + step]
            cross += target_term[None]
            largest = max(largest, (cross.max(1) + own).max(), -(cross.min(1) + own).min())
            bar.update(len(own))
    return largest
