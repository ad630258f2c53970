"""Checks of the arguments that the guarantee shares with the analysis and the replications."""

import numpy as np

from jfqi._base import ArrayLike, InputError, Int, checks
from jfqi._base.types import QTable
from jfqi._fqi.custom import Regressor
from jfqi._fqi.fitter import Learner
from jfqi._fqi.fqi import MAX_ITERATIONS
from jfqi._model.mdp import MDP, require_mdp
from jfqi._sharp.rates import MAX_ROWS


def require_finite_problem(call: str, mdp: MDP, F: object) -> None:
    """A model and a finite class. `call` shows their order, which is not the same in every function."""
    if isinstance(F, MDP):
        raise InputError(f"F is a model, where the class belongs; the order is {call}.")
    require_mdp(mdp)
    if isinstance(F, Learner | Regressor):
        raise InputError(f"F is a {type(F).__name__}, not a finite class. `analyze` also takes regressors.Linear.")


def as_sizes(n: ArrayLike) -> Int[np.ndarray, " K"]:
    sizes = np.atleast_1d(checks.as_numbers("n", n))
    if sizes.ndim > 1 or sizes.size == 0:
        raise InputError(f"n has shape {sizes.shape}, but must be one size or a list of them.")
    checks.require(
        (sizes >= 1) & (sizes <= MAX_ROWS) & (sizes == np.floor(sizes)),
        lambda k: f"n holds {sizes[k]}; each size must be a whole number from 1 to 2^53.",
    )
    return sizes.astype(np.int64)


def as_iterations(iterations: object) -> int:
    iterations = checks.as_count("iterations", iterations)
    checks.require_at_most("iterations", iterations, MAX_ITERATIONS)
    return iterations


def as_episode_law(mdp: MDP, rho: ArrayLike | None) -> QTable:
    """ρ for episodes. Its sum is their mean length as a share of the horizon, so it is not scaled up to 1."""
    if rho is None:
        raise InputError("For episodes, pass rho: the expected visits to each pair, divided by the horizon.")
    visits = checks.as_numbers("rho", mdp.labels.arrange("rho", rho, mdp.shape, np.False_, 0), np.float64)
    checks.require_shape("rho", visits, mdp.shape, "[S, A]")
    checks.require_weights("rho", visits)
    total = float((visits * mdp.allowed).sum())
    if not 0 < total <= 1 + checks.SUM_TOLERANCE:
        raise InputError(f"rho sums to {total:.8g}; for episodes it is E[visits] / horizon, with a sum in (0, 1].")
    return visits * mdp.allowed / max(total, 1)
