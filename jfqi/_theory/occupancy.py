"""Where a policy goes, and norms weighted by it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, ArrayLike, InputError, checks
from jfqi._base.loops import spoil
from jfqi._base.operators import Operator
from jfqi._base.precision import as_array, entry_point, namespace
from jfqi._base.types import QStack, QTable, Values
from jfqi._model.labels import labels_of
from jfqi._model.mdp import MDP, require_mdp
from jfqi._model.policy import PolicyLike, schedule_on, shares_on
from jfqi._planning.planning import horizon_of, solve_chain

MAX_ENTRIES = 2**28


@entry_point
def occupancy(mdp: MDP, policy: PolicyLike, horizon: int | None = None) -> QStack | QTable:
    """d_h(s, a) = Pr[s_h = s, a_h = a] from the start law. Works under `jit`, `vmap` and `grad`.

    Mass that has ended is dropped, so d_h may sum to less than 1.

    Args:
        mdp: The model.
        policy: Any that `evaluate` takes.
        horizon: H, the number of steps. A policy `[H, S, A]` implies it.

    Returns:
        d_0 … d_{H−1}, `[H, S, A]`; without a horizon, the discounted visits Σ γʰ d_h, `[S, A]`.

    >>> mdp = MDP.from_outcomes([0, 0], [0, 0], [0, 0], [0.5, 0.5], [0, 0], done=[0, 1], gamma=1)
    >>> occupancy(mdp, [0], horizon=3).ravel().tolist(), occupancy(mdp, [0]).item()
    ([1.0, 0.5, 0.25], 2.0)
    """
    require_mdp(mdp)
    horizon = horizon_of(mdp, policy, horizon)
    if horizon is None:
        return _discounted_visits(mdp, shares_on(mdp, policy))
    checks.require_at_most(f"{horizon:,} steps × {mdp.allowed.size:,} pairs", horizon * mdp.allowed.size, MAX_ENTRIES)
    return _by_step(mdp.outcomes.reverse_transitions(), mdp.start, schedule_on(mdp, policy, horizon), horizon)


@jax.jit(static_argnums=3)
def _by_step(reverse: Operator, start: Values, schedule: QStack, horizon: int) -> QStack:
    def step(law: Values, shares: QTable | None) -> tuple[Values, QTable]:
        pairs = law[:, None] * (schedule[0] if shares is None else shares)
        return reverse.apply(pairs.ravel()), pairs

    return lax.scan(step, start.astype(jnp.float64), schedule if len(schedule) > 1 else None, horizon)[1]


def _discounted_visits(mdp: MDP, shares: QTable) -> QTable:
    visits, verdict = solve_chain(mdp, shares, as_array(mdp.start, np.float64), transposed=True)
    checks.require(
        verdict <= 0,
        lambda s: (
            f"At gamma 1 the visits are infinite: from state {mdp.labels.states[s]} the policy never ends. "
            "Pass a `horizon`."
        ),
    )
    return spoil(~verdict.any(), visits[:, None] * shares)


@entry_point
def weighted_norm(values: ArrayLike, weights: ArrayLike, p: float = 2) -> Array:
    """(Σ w |x|ᵖ)^(1/p) over the last axes of `values`. Entries without weight are ignored, even infinite ones.

    Args:
        values: x, `[..., S, A]` or `[..., S]`.
        weights: w ≥ 0, `[S, A]` or `[S]`. They are not rescaled to sum to 1.
        p: A plain number, at least 1; inf gives the largest |x| that has weight.

    >>> float(weighted_norm([3.0, -4.0, 9.0], [1.0, 1.0, 0.0]))
    5.0
    """
    values = checks.as_numbers("values", _arranged_like(weights, values), np.float64)
    weights = checks.as_numbers("weights", weights, np.float64)
    if not p >= 1:
        raise InputError(f"p is {p}; a norm needs p ≥ 1.")
    if weights.size == 0 or values.shape[values.ndim - weights.ndim :] != weights.shape:
        raise InputError(f"values has shape {values.shape}, which must end with that of weights, {weights.shape}.")
    xp = namespace(values, weights)
    axes = tuple(range(-weights.ndim, 0))
    valid = checks.require_weights("weights", weights)
    weights = xp.broadcast_to(weights, values.shape)
    sizes = xp.where(weights > 0, abs(values), 0)
    largest = sizes.max(axes, keepdims=True)
    # Dividing by the largest keeps high powers from overflowing.
    unit = xp.where((largest > 0) & (largest < np.inf), largest, 1)
    norm = largest if p == np.inf else unit * (weights * (sizes / unit) ** p).sum(axes, keepdims=True) ** (1 / p)
    return xp.where(valid & ~xp.isnan(sizes).any(axes), norm.squeeze(axes), np.nan)[()]


def _arranged_like(weights: ArrayLike, values: ArrayLike) -> ArrayLike:
    """`values` in the order of `weights`, where both have labels."""
    target = labels_of(weights)
    own = labels_of(values)
    if target is None or own is None or own == target:
        return values
    needed = checks.as_numbers("weights", weights) != 0
    if needed.ndim == 2:
        return target.arrange("values", values, (needed.shape[0], needed.shape[1]), needed, 0)
    vector = checks.as_numbers("values", values)
    if vector.ndim != 1:
        raise InputError(f"values has shape {vector.shape}, but beside labelled weights [S] it must be [S].")
    ids = target.states_in(own, np.arange(len(needed)), "values", needed) * needed
    valid = checks.require_ids("The weighted states of values", ids, len(vector))
    return spoil(valid, namespace(vector, ids).asarray(vector)[ids])
