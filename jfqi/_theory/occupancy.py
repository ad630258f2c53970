"""Where a policy goes, and norms weighted by it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, InputError, checks
from jfqi._base.operators import Operator
from jfqi._base.packing import Entries, Use, pack
from jfqi._base.precision import as_array, entry_point, namespace
from jfqi._model.chains import chain_values, reaches
from jfqi._model.mdp import MDP, require_mdp
from jfqi._model.policy import schedule_on, shares_on

MAX_ENTRIES = 2**28


@entry_point
def occupancy(mdp: MDP, policy: Array, horizon: int | None = None) -> Array:
    """d_h(s, a) = Pr[s_h = s, a_h = a] from the start law. Works under `jit` and `vmap`.

    Mass that has ended is dropped, so d_h may sum to less than 1.

    Args:
        mdp: The model.
        policy: Actions `[S]` or probabilities `[S, A]`; or one of either for each step, `[H, S]` or `[H, S, A]`.
        horizon: H, the number of steps.

    Returns:
        d_0 … d_{H−1}, `[H, S, A]`; without a horizon, the discounted visits Σ γʰ d_h, `[S, A]`.

    >>> mdp = MDP.from_outcomes([0, 0], [0, 0], [0, 0], [0.5, 0.5], [0, 0], done=[0, 1], gamma=1)
    >>> occupancy(mdp, [0], horizon=3).ravel().tolist(), occupancy(mdp, [0]).item()
    ([1.0, 0.5, 0.25], 2.0)
    """
    require_mdp(mdp)
    policy = checks.as_numbers("policy", policy)
    if horizon is None:
        if policy.shape not in (mdp.shape, mdp.shape[:1]):
            raise InputError(
                f"policy has shape {policy.shape}, not [S] or [S, A] = {mdp.shape}. "
                "If it changes with time, pass its length as `horizon`."
            )
        visits, endless = discounted_visits(mdp, policy)
        checks.require(
            ~as_array(endless),
            lambda s: f"At gamma 1 the visits are infinite: from state {s} the policy never ends. Pass a `horizon`.",
        )
        return visits
    horizon = checks.as_count("horizon", horizon)
    if horizon * mdp.allowed.size > MAX_ENTRIES:
        raise InputError(f"{horizon:,} steps of {mdp.allowed.size:,} pairs are over the limit of {MAX_ENTRIES:,}.")
    shares = schedule_on(mdp, policy, horizon)
    return _by_step(mdp.outcomes.reverse_transitions(), mdp.start, shares, np.arange(horizon, dtype=np.int32))


@jax.jit
def _by_step(reverse: Operator, start: Array, shares: Array, steps: Array) -> Array:
    def step(law: Array, h: Array) -> tuple[Array, Array]:
        pairs = law[:, None] * shares[h % len(shares)]
        return reverse.apply(pairs.ravel()), pairs

    return lax.scan(step, start.astype(jnp.float64), steps)[1]


@entry_point
def discounted_visits(mdp: MDP, policy: Array) -> tuple[Array, Array]:
    """Σ γʰ d_h `[S, A]`, and the visited states `[S]` that never lead to an end, which make it NaN at γ = 1."""
    shares, outcomes, shape = shares_on(mdp, policy), mdp.outcomes, (mdp.num_states,) * 2
    xp = namespace(shares, mdp)
    state, mass = outcomes.pair // mdp.num_actions, xp.asarray(shares).ravel()[outcomes.pair] * outcomes.probability
    onward = xp.where(outcomes.done, 0, mass)
    inflow = pack(Entries(outcomes.next_state, state, onward, shape), Use.VECTORS)
    escape = None
    if xp is not np or mdp.gamma == 1:
        ends = (shares * outcomes.expectation(outcomes.done)).sum(1) > 0
        escape = (pack(Entries(state, outcomes.next_state, onward, shape), Use.VECTORS), ends | mdp.terminal)
    return _discounted(inflow, escape, mdp.start.astype(np.float64), checks.as_gamma(mdp.gamma), shares)


@jax.jit
def _discounted(inflow: Operator, escape: Array, start: Array, gamma: Array, shares: Array) -> tuple[Array, Array]:
    visited = reaches(inflow, start > 0)
    endless = jnp.zeros_like(visited) if escape is None else visited & ~reaches(*escape) & (gamma == 1)
    # States that are never visited get an exact 0, whatever the solver's rounding.
    visits = chain_values(inflow, jnp.where(visited & ~endless.any(), gamma, 0), start, start)
    visits = jnp.where(visited & ~(visits < 0), visits, 0)
    return jnp.where(endless.any(), jnp.nan, visits[:, None] * shares), endless


@entry_point
def weighted_norm(values: Array, weights: Array, p: float = 2) -> Array:
    """(Σ w |x|ᵖ)^(1/p) over the last axes of `values`. Entries without weight are ignored, even infinite ones.

    Args:
        values: x, `[..., S, A]` or `[..., S]`.
        weights: w ≥ 0, `[S, A]` or `[S]`. They are not rescaled to sum to 1.
        p: A plain number, at least 1; inf gives the largest |x| that has weight.

    >>> float(weighted_norm([3.0, -4.0, 9.0], [1.0, 1.0, 0.0]))
    5.0
    """
    values, weights = checks.as_numbers("values", values, np.float64), checks.as_numbers("weights", weights, np.float64)
    if not p >= 1:
        raise InputError(f"p is {p}; a norm needs p ≥ 1.")
    if weights.size == 0 or values.shape[values.ndim - weights.ndim :] != weights.shape:
        raise InputError(f"values has shape {values.shape}, which must end with that of weights, {weights.shape}.")
    xp, axes = namespace(values, weights), tuple(range(-weights.ndim, 0))
    valid = checks.require_weights("weights", weights)
    weights = xp.broadcast_to(weights, values.shape)
    sizes = xp.where(weights > 0, abs(values), 0)
    largest = sizes.max(axes, keepdims=True)
    # Dividing by the largest keeps high powers from overflowing.
    unit = xp.where((largest > 0) & (largest < np.inf), largest, 1)
    norm = largest if p == np.inf else unit * (weights * (sizes / unit) ** p).sum(axes, keepdims=True) ** (1 / p)
    return xp.where(valid & ~xp.isnan(sizes).any(axes), norm.squeeze(axes), np.nan)[()]
