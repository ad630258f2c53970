"""The guarantees of FQI as formulas. Each holds only if its inputs do; `analyze` derives them from a model.

Numeric arguments may be arrays, which broadcast, or tracers. Under a trace, bad input gives NaN. A class is given as
its number of members, as a stack `[N, S, A]`, or as a `FunctionClass`. The derivative of √x at 0 is taken to be 0.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base import Array, ArrayLike, Flag, Float, Int, checks, record
from jfqi._base.loops import spoil
from jfqi._base.precision import as_array, entry_point, is_concrete, namespace
from jfqi._base.types import QStack, Values
from jfqi._exact import ClassLike
from jfqi._model.bellman import all_finite, greedy, on_allowed, state_values, tables_on
from jfqi._model.mdp import MDP, require_mdp
from jfqi._search.function_class import FunctionClass
from jfqi._search.storage import as_class

__all__ = [
    "Rates",
    "ValueGap",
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
    "value_gap",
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


@record
class ValueGap:
    """Both sides of Jiang's Lemma 1, state by state. So `gap` ≤ `bound` in every weighted norm too.

    Attributes:
        gap: |V_f − V_g|.
        policy: The action that maximises max(f, g).
        bound: |f − g| at that action.
    """

    gap: Values
    policy: Int[Array, " S"]
    bound: Values


@runtime_checkable
class _Sized(Protocol):
    """A `FunctionClass`, or the assumptions of an analysis."""

    @property
    def log_size(self) -> float: ...


@entry_point
def radius(
    F: ArrayLike | _Sized,
    n: ArrayLike,
    *,
    spread: ArrayLike,
    inherent_error: ArrayLike,
    delta: ArrayLike = 0.05,
    excess: ArrayLike = 0.0,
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
    B = _at_least("spread", spread)
    epsilon = _at_least("inherent_error", inherent_error)
    tau = _at_least("excess", excess)
    rate = _root(2 * _log_union(F, holds_init, delta) / _at_least("n", n, 1))
    slow = _root(epsilon + tau + B**2 * rate)
    fast = B * rate + _root((_root(epsilon) + B * rate) ** 2 + 2 * (B * rate) ** 2 / 3 + tau)
    xp = namespace(slow)
    return Rates(slow, fast, xp.minimum(xp.minimum(slow, fast), B))


@entry_point
def error_bound(
    eta: ArrayLike, *, concentrability: ArrayLike, gamma: ArrayLike, iterations: ArrayLike, init_error: ArrayLike
) -> Array:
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
def loss_bound(
    eta: ArrayLike, *, concentrability: ArrayLike, gamma: ArrayLike, iterations: ArrayLike, init_error: ArrayLike
) -> Array:
    """J* − J(π_k) ≤ 2 E_k / (1 − γ), with the arguments of `error_bound`."""
    error = error_bound(eta, concentrability=concentrability, gamma=gamma, iterations=iterations, init_error=init_error)
    return 2 * error / (1 - _discount(gamma))


@entry_point
def jiang(
    F: ClassLike,
    n: ArrayLike,
    *,
    max_reward: ArrayLike,
    concentrability: ArrayLike,
    gamma: ArrayLike,
    iterations: ArrayLike,
    delta: ArrayLike = 0.05,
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
    if isinstance(F, FunctionClass) or np.ndim(F) == 3:
        top = spoil(_require_members_within(as_class(F), top), top)
    radii = radius(F, n, spread=top, inherent_error=0.0, delta=delta, holds_init=True)
    loss = partial(loss_bound, concentrability=concentrability, gamma=gamma, iterations=iterations, init_error=top)
    return jax.tree.map(loss, radii)


@entry_point
@np.errstate(over="ignore")
def rows_needed(
    loss: ArrayLike,
    F: ArrayLike | _Sized,
    *,
    spread: ArrayLike,
    inherent_error: ArrayLike,
    concentrability: ArrayLike,
    gamma: ArrayLike,
    iterations: ArrayLike,
    init_error: ArrayLike,
    delta: ArrayLike = 0.05,
    holds_init: bool = False,
) -> Array:
    """The least n at which `loss_bound` of the best `radius` is at most `loss`; inf if no n is enough."""
    gamma = _discount(gamma)
    B = _at_least("spread", spread)
    epsilon = _at_least("inherent_error", inherent_error)
    union = _log_union(F, holds_init, delta)
    decay = gamma ** _at_least("iterations", iterations)
    room = _at_least("loss", loss) * (1 - gamma) / 2 - decay * _at_least("init_error", init_error)
    gain = _limit(1.0, concentrability, gamma, 1 - decay)
    xp = namespace(room, gain, B, epsilon, union)
    eta = xp.maximum(room, 0) / xp.where(gain > 0, gain, 1)
    margin = xp.where(eta**2 > epsilon, eta**2 - epsilon, 1)
    # The fast radius equals η where x = √(2u) solves 2x²/3 + 2 (η + √ε) x = η² − ε.
    reach = eta + _root(epsilon)
    x = margin / (reach + _root(reach**2 + 2 * margin / 3))
    rows = xp.where(eta**2 > epsilon, xp.ceil(2 * union * xp.minimum(B**2 / margin, B / x) ** 2), np.inf)
    rows = xp.where((room >= 0) & (gain < np.inf) & ((eta >= B) | (gain == 0)), 1, rows)
    return spoil(~xp.isnan(room + gain + B + epsilon + union), rows[()])


@entry_point
def iterations_needed(
    loss: ArrayLike, eta: ArrayLike, *, concentrability: ArrayLike, gamma: ArrayLike, init_error: ArrayLike
) -> Array:
    """The least k at which `loss_bound` is at most `loss`; inf if no k is enough."""
    gamma = _discount(gamma)
    first = _at_least("init_error", init_error)
    target = _at_least("loss", loss) * (1 - gamma) / 2
    limit = _limit(eta, concentrability, gamma, 1.0)
    xp = namespace(target, limit, first)
    # E_k = limit + γᵏ (first − limit).
    crosses = (limit < target) & (target < first) & (gamma > 0)
    share = xp.where(crosses, target - limit, 1) / xp.where(crosses, first - limit, 1)
    steps = xp.where(crosses, xp.ceil(xp.log(share) / xp.log(xp.where(crosses, gamma, 0.5))), np.inf)
    steps = xp.where((gamma == 0) & (limit <= target), 1, steps)
    steps = xp.where((first <= target) & (limit < np.inf), 0, steps)
    return spoil(~xp.isnan(target + limit + first), steps[()])


@entry_point
def hoeffding_deviation(
    F: ArrayLike | _Sized, n: ArrayLike, *, spread: ArrayLike, delta: ArrayLike = 0.05, holds_init: bool = False
) -> Array:
    """B² √(log(2 N N₀ / δ) / 2n): with probability 1 − δ, no |L_D(f; f′) − E L_D(f; f′)| is larger.

    The arguments are those of `radius`. `analyze` gives the true largest deviation on a log.
    """
    union = _log_union(F, holds_init, delta) + math.log(2)
    return _at_least("spread", spread) ** 2 * (union / (2 * _at_least("n", n, 1))) ** 0.5


@entry_point
def value_gap(mdp: MDP, f: ArrayLike, g: ArrayLike) -> ValueGap:
    """Jiang's Lemma 1 for any two tables `[S, A]`. The model only says which pairs are allowed.

    >>> mdp = MDP.from_arrays([[[1.0], [1.0]]], [[0.0, 0.0]], gamma=0.5)
    >>> value_gap(mdp, [[1.0, 4.0]], [[3.0, 2.0]])
    ValueGap(gap=[1], policy=[1], bound=[2])
    """
    require_mdp(mdp)
    tables = {name: on_allowed(tables_on(mdp, name, table), mdp.allowed) for name, table in {"f": f, "g": g}.items()}
    for name, table in tables.items():
        checks.require_shape(name, table, mdp.shape, "[S, A]")
    one, other = tables.values()
    xp = namespace(one, other)
    policy = greedy(xp.maximum(one, other), mdp.allowed)
    gap = xp.abs(state_values(one, mdp.allowed) - state_values(other, mdp.allowed))
    bound = xp.abs(one - other)[np.arange(mdp.num_states), policy]
    found = spoil(all_finite(one - other, mdp.allowed), (gap, policy, bound))
    return ValueGap(*map(mdp.labels.tag, found))


@entry_point
def singh_yee_v(error: ArrayLike, gamma: ArrayLike) -> Array:
    """V* − V^π ≤ 2γe / (1 − γ) in every state, if sup |v − V*| ≤ e and π is greedy for R + γ P v."""
    return _discount(gamma) * singh_yee_q(error, gamma)


@entry_point
def singh_yee_q(error: ArrayLike, gamma: ArrayLike) -> Array:
    """V* − V^π ≤ 2e / (1 − γ) in every state, if sup |f − Q*| ≤ e and π is greedy for f."""
    return 2 * _at_least("error", error) / (1 - _discount(gamma))


@entry_point
def propagate(errors: ArrayLike, gamma: ArrayLike, init_error: ArrayLike) -> Array:
    """sup |f_k − Q*| ≤ Σ_j γ^(k−j) e_j + γᵏ D₀, and likewise for state values.

    Args:
        errors: e_j = sup |f_j − T f_{j−1}| for j = 1 … k, `[k]`.
        gamma: The discount, one number.
        init_error: D₀, a bound on sup |f₀ − Q*|.

    >>> float(propagate([1.0, 1.0], gamma=0.5, init_error=4.0))
    2.5
    """
    errors = _at_least("errors", errors)
    gamma = checks.as_gamma(gamma)
    checks.require_shape("errors", errors, (errors.size,), "one per iteration, [k]")
    lags = np.arange(len(errors), dtype=np.float64)[::-1]
    return (gamma**lags * errors).sum() + gamma ** len(errors) * _at_least("init_error", init_error)


def _limit(eta: ArrayLike, concentrability: ArrayLike, gamma: Array, share: Array | float) -> Array:
    """`share` of √C η / (1 − γ), the error that infinitely many iterations leave."""
    C = _checked("concentrability", concentrability, lambda C: C >= 0, "at least 0")
    xp = namespace(C)
    limit = share * _root(xp.where(xp.isinf(C), 0, C)) * _at_least("eta", eta) / (1 - gamma)
    return limit + xp.where(xp.isinf(C), np.inf, 0)


def _root(x: Array) -> Array:
    return namespace(x).where(x == 0, 1, x) ** 0.5 * (x != 0)


def _require_members_within(F: FunctionClass, top: Array) -> Flag:
    if F.is_listed:
        entries = as_array(F.listed().map_members(_extreme_entries))
    else:
        entries = as_array(F.value_ranges(np.ones(F.table_shape, bool))[0])
    # A float32 class may round Vmax up.
    return checks.require(
        (entries >= 0) & (entries <= top.min() * (1 + 2.0**-22)),
        lambda *at: (
            f"F has the value {entries[at]:.8g}, but these bounds need members in [0, Vmax] = [0, {top.min():.8g}]. "
            "Use bounds.radius with the true spread, or analyze."
        ),
    )


def _extreme_entries(members: QStack) -> Float[Array, "2 N"]:
    """-inf marks a barred pair."""
    entries = jnp.nan_to_num(members, nan=np.inf, neginf=0).astype(np.float64)
    return jnp.stack([entries.min((1, 2)), entries.max((1, 2))])


def _log_union(F: ArrayLike | _Sized, holds_init: bool, delta: ArrayLike) -> Array:
    """log(N N₀ / δ)."""
    if isinstance(F, _Sized):
        log_size: Array | float = F.log_size
    elif np.ndim(F) == 3:
        log_size = as_class(F).log_size
    elif is_concrete(F):
        log_size = math.log(checks.as_count("The size of the class", F))
    else:
        log_size = jnp.log(_at_least("The size of the class", F, 1))
    delta = _checked("delta", delta, lambda delta: (delta > 0) & (delta < 1), "between 0 and 1")
    xp = namespace(log_size, holds_init, delta)
    return log_size + xp.where(holds_init, log_size, xp.logaddexp(log_size, 0)) - xp.log(delta)


def _discount(gamma: ArrayLike) -> Array:
    return _checked("gamma", gamma, lambda g: (g >= 0) & (g < 1), "in [0, 1), since these bounds divide by 1 − gamma")


def _at_least(name: str, value: ArrayLike, least: int = 0) -> Array:
    return _checked(name, value, lambda x: (x >= least) & (x < np.inf), f"finite, and at least {least}")


def _checked(name: str, value: ArrayLike, holds: Callable[[Array], Array], meaning: str) -> Array:
    array = checks.as_numbers(name, float(value) if isinstance(value, int) else value, np.float64)
    checks.require(holds(array), lambda *at: f"{checks.entry(name, at)} is {array[at]}; it must be {meaning}.")
    return spoil(holds(array), array[()])
