"""The guarantees of FQI as formulas. Each holds only if its inputs do; `analyze` derives them from a model.

Numeric arguments may be arrays, which broadcast, or tracers. A class is given as its number of members,
as a stack `[N, S, A]`, or as a `GridClass`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jfqi._base import Array, InputError, checks, record
from jfqi._base.precision import entry_point, is_concrete, namespace

__all__ = [
    "Rates",
    "error_bound",
    "hoeffding_deviation",
    "iterations_needed",
    "jiang",
    "loss_bound",
    "propagate",
    "radius",
    "rows_needed",
    "singh_yee_q",
    "singh_yee_v",
]


@record
class Rates:
    """One quantity, bounded in two ways.

    Attributes:
        slow: By Hoeffding's inequality; it falls as n^(−1/4).
        fast: By Bernstein's; it falls as n^(−1/2) for a closed class, but is not always the smaller.
        best: The least of these two and the trivial bound. None is random, so the choice costs no δ.
    """

    slow: Array
    fast: Array
    best: Array


@entry_point
def radius(
    F: Any,
    n: Array,
    *,
    spread: Array,
    inherent_error: Array,
    delta: Array = 0.05,
    excess: Array = 0.0,
    holds_init: bool = False,
) -> Rates:
    """η such that, with probability 1 − δ, ‖φ(f′) − T f′‖ ≤ η under ρ for every f′ in F ∪ {f₀} at once.

    With L = log(N N₀ / δ) and u = B² L / n,

        slow = √(ε + τ + B² √(2L / n)),    fast = √(2u) + √((√ε + √(2u))² + 4u/3 + τ).

    Args:
        F: The class, fixed before the data, or its size N.
        n: The number of independent rows, or of independent episodes.
        spread: B, a bound on |f(s, a) − r − γ V_f′(s′)| over all members and possible rows.
        inherent_error: ε, the largest squared distance from T f′ to F, over f′ in F ∪ {f₀}.
        delta: δ.
        excess: τ, how far each fit's loss may lie above the least; 0 for an exact argmin.
        holds_init: Whether f₀ is a member, so that N₀ is N and not N + 1.

    >>> round(float(radius(10, 1000, spread=1, inherent_error=0, holds_init=True).fast), 6)
    0.28247
    """
    n, B = _at_least("n", n, 1), _at_least("spread", spread)
    epsilon, tau = _at_least("inherent_error", inherent_error), _at_least("excess", excess)
    share = _log_union(F, holds_init, delta) / n
    u = B**2 * share
    slow = (epsilon + tau + B**2 * (2 * share) ** 0.5) ** 0.5
    fast = (2 * u) ** 0.5 + ((epsilon**0.5 + (2 * u) ** 0.5) ** 2 + 4 * u / 3 + tau) ** 0.5
    xp = namespace(slow)
    return Rates(slow, fast, xp.minimum(xp.minimum(slow, fast), B))


@entry_point
def error_bound(eta: Array, *, concentrability: Array, gamma: Array, iterations: Array, init_error: Array) -> Array:
    """E_k = (1 − γᵏ) / (1 − γ) √C η + γᵏ D₀, a bound on ‖f_k − Q*‖ under every reachable law.

    Args:
        eta: η, a bound on every ‖f_j − T f_{j−1}‖ under ρ.
        concentrability: C, the state-action form. If it is infinite, so is the bound, even for η = 0.
        gamma: The discount, below 1.
        iterations: k.
        init_error: D₀, a bound on sup |f₀ − Q*|.
    """
    gamma = _discount(gamma)
    decay = gamma ** _at_least("iterations", iterations)
    return _limit(eta, concentrability, gamma, 1 - decay) + decay * _at_least("init_error", init_error)


@entry_point
def loss_bound(eta: Array, *, concentrability: Array, gamma: Array, iterations: Array, init_error: Array) -> Array:
    """J* − J(π_k) ≤ 2 E_k / (1 − γ), with the arguments of `error_bound`."""
    error = error_bound(eta, concentrability=concentrability, gamma=gamma, iterations=iterations, init_error=init_error)
    return 2 * error / (1 - _discount(gamma))


@entry_point
def jiang(
    F: Any, n: Array, *, max_reward: Array, concentrability: Array, gamma: Array, iterations: Array, delta: Array = 0.05
) -> Rates:
    """The bounds on J* − J(π_k) in the setting of Jiang's *Notes on Fitted Q-iteration* (2020).

    They assume rewards in [0, Rmax], members in [0, Vmax] with Vmax = Rmax / (1 − γ), f₀ = 0 in F, and
    T F ⊆ F. A bound of Vmax or more is vacuous. `concentrability` is the state-action form: A times the
    state form, when actions are drawn uniformly. A class that is given by more than its size is checked
    against that range.

    >>> round(float(jiang(10, 1e8, max_reward=1, concentrability=4, gamma=0.9, iterations=50).fast), 6)
    4.585329
    """
    top = _at_least("max_reward", max_reward) / (1 - _discount(gamma))
    _require_members_within(F, top)
    radii = radius(F, n, spread=top, inherent_error=0.0, delta=delta, holds_init=True)
    setting = {"concentrability": concentrability, "gamma": gamma, "iterations": iterations, "init_error": top}
    return Rates(*(loss_bound(eta, **setting) for eta in (radii.slow, radii.fast, radii.best)))


@entry_point
def rows_needed(
    loss: Array,
    F: Any,
    *,
    spread: Array,
    inherent_error: Array,
    concentrability: Array,
    gamma: Array,
    iterations: Array,
    init_error: Array,
    delta: Array = 0.05,
    holds_init: bool = False,
) -> Array:
    """The least n at which `loss_bound` of the best `radius` is at most `loss`; inf if no n is enough."""
    gamma, B, epsilon = _discount(gamma), _at_least("spread", spread), _at_least("inherent_error", inherent_error)
    decay, union = gamma ** _at_least("iterations", iterations), _log_union(F, holds_init, delta)
    room = _at_least("loss", loss) * (1 - gamma) / 2 - decay * _at_least("init_error", init_error)
    gain = _limit(1.0, concentrability, gamma, 1 - decay)
    xp = namespace(room, gain, B, epsilon, union)
    with np.errstate(divide="ignore", invalid="ignore"):
        eta = room / gain
        margin, reach = eta**2 - epsilon, eta + epsilon**0.5
        # The fast radius equals η where x = √(2u) solves 2x²/3 + 2 reach x = margin.
        root = margin / (reach + (reach**2 + 2 * margin / 3) ** 0.5)
        rows = xp.ceil(2 * union * B**2 * xp.minimum(B**2 / margin**2, 1 / root**2))
        rows = xp.where((gain < np.inf) & (room >= gain * B), 1, xp.where((room > 0) & (margin > 0), rows, np.inf))
        return xp.where(xp.isnan(room + gain + B + epsilon + union), np.nan, rows)[()]


@entry_point
def iterations_needed(loss: Array, eta: Array, *, concentrability: Array, gamma: Array, init_error: Array) -> Array:
    """The least k at which `loss_bound` is at most `loss`; inf if no k is enough."""
    gamma, first = _discount(gamma), _at_least("init_error", init_error)
    target, limit = _at_least("loss", loss) * (1 - gamma) / 2, _limit(eta, concentrability, gamma, 1.0)
    xp = namespace(target, limit, first)
    with np.errstate(divide="ignore", invalid="ignore"):
        steps = xp.where(gamma > 0, xp.ceil(xp.log((target - limit) / (first - limit)) / xp.log(gamma)), 1)
    steps = xp.where((first <= target) & (limit < np.inf), 0, xp.where(limit <= target, steps, np.inf))
    return xp.where(xp.isnan(target + limit + first), np.nan, steps)[()]


@entry_point
def hoeffding_deviation(F: Any, n: Array, *, spread: Array, delta: Array = 0.05, holds_init: bool = False) -> Array:
    """B² √(log(2 N N₀ / δ) / 2n): with probability 1 − δ, no |L_D(f; f′) − E L_D(f; f′)| is larger.

    The arguments are those of `radius`. `analyze` gives the true largest deviation on a log.
    """
    union = _log_union(F, holds_init, delta) + math.log(2)
    return _at_least("spread", spread) ** 2 * (union / (2 * _at_least("n", n, 1))) ** 0.5


@entry_point
def singh_yee_v(error: Array, gamma: Array) -> Array:
    """V* − V^π ≤ 2γe / (1 − γ) in every state, if sup |v − V*| ≤ e and π is greedy for R + γ P v."""
    return _discount(gamma) * singh_yee_q(error, gamma)


@entry_point
def singh_yee_q(error: Array, gamma: Array) -> Array:
    """V* − V^π ≤ 2e / (1 − γ) in every state, if sup |f − Q*| ≤ e and π is greedy for f."""
    return 2 * _at_least("error", error) / (1 - _discount(gamma))


@entry_point
def propagate(errors: Array, gamma: Array, init_error: Array) -> Array:
    """sup |f_k − Q*| ≤ Σ_j γ^(k−j) e_j + γᵏ D₀, and likewise for state values.

    Args:
        errors: e_j = sup |f_j − T f_{j−1}| for j = 1 … k, `[k]`.
        gamma: The discount, one number.
        init_error: D₀, a bound on sup |f₀ − Q*|.

    >>> float(propagate([1.0, 1.0], gamma=0.5, init_error=4.0))
    2.5
    """
    errors, gamma = _at_least("errors", errors), checks.as_gamma(gamma)
    checks.require_shape("errors", errors, (errors.size,), "one per iteration, [k]")
    lags = np.arange(len(errors), dtype=np.float64)[::-1]
    return (gamma**lags * errors).sum() + gamma ** len(errors) * _at_least("init_error", init_error)


def _limit(eta: Array, concentrability: Array, gamma: Array, share: Array) -> Array:
    """`share` of √C η / (1 − γ), the error that infinitely many iterations leave."""
    eta = _at_least("eta", eta)
    C = _checked("concentrability", concentrability, lambda C: C >= 0, "at least 0")
    xp = namespace(eta, C, gamma, share)
    return xp.where(np.inf == C, np.inf, share * xp.where(np.inf == C, 0, C) ** 0.5 * eta / (1 - gamma))[()]


def _require_members_within(F: Any, top: Array) -> None:
    if (hasattr(F, "levels") or np.ndim(F) == 3) and is_concrete(F, top):
        entries = np.asarray(F.levels if hasattr(F, "levels") else F)
        # -inf marks a barred pair, and a float32 class may round Vmax up.
        low, high, top = entries.min(where=entries != -np.inf, initial=0), entries.max(initial=0), np.min(top)
        if not (low >= 0 and high <= top * (1 + np.finfo(np.float32).eps.item())):
            raise InputError(
                f"F has the value {low if low < 0 else high:.8g}, but these bounds need members in [0, Vmax] = "
                f"[0, {top:.8g}]. Use bounds.radius with the true spread, or analyze."
            )


def _log_union(F: Any, holds_init: bool, delta: Array) -> Array:
    """log(N N₀ / δ)."""
    if hasattr(F, "log_size"):
        log_size = float(F.log_size)
    else:
        log_size = math.log(checks.as_count("The size of the class", len(F) if np.ndim(F) == 3 else F))
    delta = _checked("delta", delta, lambda delta: (delta > 0) & (delta < 1), "between 0 and 1")
    return log_size + (log_size if holds_init else np.logaddexp(log_size, 0)) - namespace(delta).log(delta)


def _discount(gamma: Array) -> Array:
    return _checked("gamma", gamma, lambda g: (g >= 0) & (g < 1), "in [0, 1), since these bounds divide by 1 − gamma")


def _at_least(name: str, value: Array, least: int = 0) -> Array:
    return _checked(name, value, lambda x: (x >= least) & (x < np.inf), f"finite, and at least {least}")


def _checked(name: str, value: Array, holds: Callable[[Array], Array], meaning: str) -> Array:
    value = checks.as_numbers(name, float(value) if isinstance(value, int) else value, np.float64)
    checks.require(holds(value), lambda *at: f"{checks.entry(name, at)} is {value[at]}; it must be {meaning}.")
    return namespace(value).where(holds(value), value, np.nan)[()]
