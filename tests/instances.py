"""Models and logs that several test files use."""

import importlib.util
from pathlib import Path

import numpy as np

from jfqi import MDP, Dataset

# A lucky arm and a safe one, and a class that takes the first to be hopeless or certain.
ARMS = MDP.from_outcomes([0] * 3, [0, 0, 1], [0] * 3, [0.6, 0.4, 1], [1, 0, 0.5], [1] * 3, gamma=0.9)
GUESSES = np.array([[[0, 0.5]], [[1, 0.5]]])


def random_mdp(seed, S=6, A=3, gamma=0.9, branching=3, endings=False, barred=False):
    """Random rewards of both signs; optionally endings and barred actions."""
    rng = np.random.default_rng(seed)
    state, action, _ = np.indices((S, A, branching)).reshape(3, -1)
    probability = rng.dirichlet(np.ones(branching), S * A).ravel()
    columns = [state, action, rng.integers(S, size=len(state)), probability, rng.uniform(-0.5, 1, len(state))]
    columns.append(rng.random(len(state)) < (0.2 if endings else 0))
    allowed = rng.random((S, A)) > (0.3 if barred else -1)
    allowed[np.arange(S), rng.integers(A, size=S)] = True
    return MDP.from_outcomes(*(c[allowed[state, action]] for c in columns), gamma=gamma, shape=(S, A))


def random_policy(seed, mdp):
    """Probabilities [S, A], some of which are 0."""
    rng = np.random.default_rng(seed)
    weights = rng.random(mdp.shape) * mdp.allowed
    weights *= weights >= 0.4 * weights.max(1, keepdims=True)
    return weights / np.maximum(weights.sum(1, keepdims=True), 1e-300)


def trap():
    """Q* is in the class, and FQI stops at a bad policy."""
    mdp = MDP.from_outcomes([0, 0], [0, 1], [0, 0], [1, 1], [1, 0.5], [True, False], gamma=0.9)
    return mdp, np.array([[[0, 0]], [[1, 0.5]], [[1, 5]]])


def cyc():
    """FQI alternates between two members."""
    mdp = MDP.from_outcomes(
        [0, 0, 1, 1], [0, 1, 0, 1], [1, 1, 1, 1], [1] * 4, [2, 0, 2, 0], [0, 0, 1, 1], gamma=0.5, start=[1, 0]
    )
    return mdp, np.array([[[0, 0], [0, 0]], [[1, 0], [4, 0]], [[2, 0], [0, 2]]], float)


def balanced_log(mdp, repeats=1):
    """Every outcome of a deterministic model, `repeats` times."""
    o = mdp.outcomes
    columns = (*np.divmod(o.pair, mdp.num_actions), o.reward, o.next_state, o.done)
    return Dataset(*(np.repeat(column, repeats) for column in columns))


def icu_sepsis(gamma):
    """The model in the icu-sepsis package, and the clinicians' policy. Its last three states end a stay."""
    folder = Path(importlib.util.find_spec("icu_sepsis").origin).parent
    with np.load(folder / "envs" / "assets" / "dynamics.npz") as file:
        terminal = np.arange(716) >= 713
        mdp = MDP.from_arrays(file["tx_mat"], file["r_mat"], gamma=gamma, start=file["d_0"], terminal=terminal)
        return mdp, file["expert_policy"]
