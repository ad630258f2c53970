"""Planning is local, exact on slow chains, differentiable, and the same under a trace."""

import contextlib
import dataclasses
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.linalg import spsolve

import jfqi
from jfqi import MDP, problems
from jfqi._model.labels import Names
from jfqi.regressors import Table
from tests import oracles
from tests.corridors import corridor, lazy_walk
from tests.instances import random_mdp


def model(*rows, gamma):
    """From rows of state, action, next state, probability, reward and done."""
    return MDP.from_outcomes(*zip(*rows, strict=True), gamma=gamma)


def rows_of(mdp, first=0, scale=1.0):
    o = mdp.outcomes
    state, action = np.divmod(o.pair, mdp.num_actions)
    return list(zip(state + first, action, o.next_state + first, o.probability, o.reward * scale, o.done, strict=True))


def traced(function, *arguments):
    with jax.enable_x64(True):
        return jax.device_get(jax.jit(function)(*arguments))


@pytest.mark.parametrize("trap", [-1e12, 1e200])
def test_a_trap_changes_nothing_that_cannot_reach_it(trap):
    mdp = model((0, 0, 0, 1, 1, True), (0, 1, 0, 1, 1.5, True), (1, 0, 1, 1, trap, False), gamma=0.99)
    for solution in (jfqi.solve(mdp), traced(jfqi.solve, mdp)):
        assert (solution.policy[0], solution.v[0]) == (1, 1.5)
        assert solution.rounding[0] < 1e-13 and solution.rounding[1] > 1e-16 * abs(solution.v[1])


@pytest.mark.parametrize(("states", "gamma"), [(6, 0.9), (6, 1), (100, 0.99), (150, 1)])
@settings(max_examples=8)
@given(seed=st.integers(0, 2**31), scale=st.sampled_from([-1e12, 1e200, 1e-200]))
def test_a_part_that_cannot_be_reached_changes_nothing_else(states, gamma, seed, scale):
    leave = [(state, 2, 0, 1, -2, True) for state in range(states)]
    own, other = (random_mdp(seed + i, states, 2, gamma, branching=12, endings=True) for i in range(2))
    alone = model(*rows_of(own), *leave, gamma=gamma)
    entering = [(states + state, 2, state, 1, scale, False) for state in range(states)]
    joined = model(*rows_of(alone), *rows_of(other, states, scale), *entering, gamma=gamma)
    expected, found = jfqi.solve(alone), jfqi.solve(joined)
    np.testing.assert_array_equal(found.policy[:states], expected.policy)
    np.testing.assert_allclose(found.q[:states], expected.q, rtol=0, atol=1e-12)
    assert found.rounding[:states].max() < 1e-11
    values = jfqi.evaluate(joined, np.full(joined.shape, 1 / 3)).v[:states]
    np.testing.assert_allclose(values, oracles.policy_values(alone, np.full(alone.shape, 1 / 3)), rtol=0, atol=1e-12)


@pytest.mark.parametrize(("side", "gamma"), [(3, 0.9), (12, 0.9), (12, 1), (30, 1 - 1e-6)])
def test_a_huge_bad_action_changes_nothing(side, gamma):
    grid = problems.gridworld(side, side, gamma=gamma)
    jumps = [(state, 4, side**2 - 1, 1, -1.7e308, True) for state in range(side**2 - 1)]
    found = jfqi.solve(model(*rows_of(grid), *jumps, gamma=gamma))
    np.testing.assert_allclose(found.v, jfqi.solve(grid).v, rtol=1e-12)
    np.testing.assert_allclose(oracles.policy_values(grid, found.policy), found.v, rtol=1e-11)


@pytest.mark.parametrize(("length", "gamma"), [(60, 0.1), (60, 1e-6), (300, 0.5), (3000, 0.5)])
def test_tiny_values_give_the_right_action(length, gamma):
    solution = jfqi.solve(corridor(length, gamma))
    np.testing.assert_allclose(solution.v, gamma ** np.arange(length)[::-1], rtol=1e-12, atol=1e-300)
    assert (solution.policy == 2).all()


@pytest.mark.parametrize(("states", "gamma"), [(5, 0.999), (5, 1), (80, 0.999), (80, 1 - 1e-9)])
def test_rounding_bounds_the_error(states, gamma):
    """Around a ring, the values have a closed form in exact fractions."""
    rewards = np.random.default_rng(0).normal(size=states) * 10.0 ** (np.arange(states) % 4)
    stay, move = Fraction(1, 2), Fraction(1, 2) - Fraction(1, 2**12)
    outcomes = ((0, stay, False), (1, move, False), (0, 1 - stay - move, True))
    rows = [
        (s, 0, (s + step) % states, float(p), rewards[s], done) for s in range(states) for step, p, done in outcomes
    ]
    solution = jfqi.solve(model(*rows, gamma=gamma))
    held = 1 - Fraction(gamma) * stay
    ratio = Fraction(gamma) * move / held
    for s in (0, states // 2):
        total = sum(ratio**k * Fraction(rewards[(s + k) % states]) for k in range(states))
        error = abs(Fraction(solution.v[s]) - total / held / (1 - ratio**states))
        assert error <= solution.rounding[s] < 1e-8 * np.abs(solution.v).max()


@pytest.mark.parametrize(
    "mdp", [lazy_walk(1025), lazy_walk(50, slowest=1e-18), lazy_walk(100_000), problems.random_walk(6000)]
)
def test_fair_walks(mdp):
    exact = np.arange(1, mdp.num_states + 1) / (mdp.num_states + 1)
    np.testing.assert_allclose(jfqi.solve(mdp).v, exact, rtol=1e-13)
    np.testing.assert_allclose(jfqi.evaluate(mdp, np.zeros(mdp.num_states, int)).v, exact, rtol=1e-13)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"slip": 0.1},
        {"cost": 1},
        {"cost": 1, "slip": 0.3},
        {"left_prize": 0.5, "slip": 0.1},
        {"gamma": 1 - 1e-5, "slip": 0.1},
    ],
)
def test_corridors_take_few_rounds_and_agree_with_scipy(options, monkeypatch):
    solves = []
    factor = jfqi._planning.host_planner.factor
    monkeypatch.setattr(jfqi._planning.host_planner, "factor", lambda *chain: solves.append(1) or factor(*chain))
    mdp = corridor(20_000, **options)
    solution, o = jfqi.solve(mdp), mdp.outcomes
    assert (solution.policy == 2).all() and 0 < len(solves) < 20
    right = scipy.sparse.csr_array((o.probability * ~o.done, (o.pair, o.next_state)))[2::3]
    expected = spsolve(scipy.sparse.eye_array(20_000, format="csr") - mdp.gamma * right, mdp.mean_reward[:, 2])
    np.testing.assert_allclose(solution.v, expected, rtol=1e-10)
    np.testing.assert_allclose(jfqi.evaluate(mdp, solution.policy).v, expected, rtol=1e-10)


def test_parts_that_need_different_methods():
    """A random graph leads into a grid, which ends."""
    gamma = 1 - 1e-6
    knot = rows_of(random_mdp(0, 4000, 1, gamma, branching=8))
    knot[0] = (0, 0, 4000, *knot[0][3:])
    mdp = model(*knot, *rows_of(problems.gridworld(40, 40), 4000), gamma=gamma)
    policy = mdp.allowed / np.maximum(mdp.allowed.sum(1, keepdims=True), 1)
    found, o = jfqi.evaluate(mdp, policy), mdp.outcomes
    earned = policy.ravel()[o.pair] * o.probability * (o.reward + gamma * ~o.done * found.v[o.next_state])
    np.testing.assert_allclose(np.bincount(o.pair // 4, earned, 5600), found.v, rtol=1e-13)
    assert (jfqi.occupancy(mdp, policy) * mdp.mean_reward).sum() == pytest.approx(found.value, rel=1e-9)


def test_an_episode_of_astronomical_length_still_ends():
    np.testing.assert_allclose(jfqi.evaluate(corridor(200, slip=0.1), np.zeros(200, int)).v, 1, rtol=1e-13)
    with pytest.raises(jfqi.InputError, match="does not settle"):
        jfqi.evaluate(corridor(2000, slip=0.1, cost=1), np.zeros(2000, int))


def test_a_slow_action_shows_its_whole_gain():
    mdp = model((0, 0, 0, 1, 1, True), (0, 1, 0, 1, 0, False), (0, 1, 0, 1e-18, 2, True), gamma=1)
    assert (jfqi.solve(mdp).policy, jfqi.solve(mdp).value) == (1, pytest.approx(2))


@pytest.mark.parametrize(("win", "chance", "loss"), [(9, 0.1, -1), (3, 0.4, -2), (-3, 0.4, 2)])
def test_a_fair_bet_is_worth_nothing(win, chance, loss):
    mdp = model((0, 0, 0, 1, -1, True), (0, 1, 0, chance, win, False), (0, 1, 0, 1 - chance, loss, False), gamma=1)
    for solution in (jfqi.solve(mdp), jax.jit(jfqi.solve)(mdp)):
        assert (solution.value, solution.policy) == (0, 1)
    assert jfqi.evaluate(mdp, [1]).value == jax.jit(jfqi.evaluate)(mdp, np.array([1])).value == 0
    # Paid one step later, the bet has no total, and only quitting is left.
    bet = [(0, 1, 1, chance, 0, False), (0, 1, 2, 1 - chance, 0, False)]
    delayed = model((0, 0, 0, 1, -1, True), *bet, (1, 0, 0, 1, win, False), (2, 0, 0, 1, loss, False), gamma=1)
    for solution in (jfqi.solve(delayed), jax.jit(jfqi.solve)(delayed)):
        assert (solution.v[0], solution.policy[0]) == (pytest.approx(-1), 0)


def test_a_slight_edge_is_not_fair():
    mdp = model((0, 0, 0, 1, -1, True), (0, 1, 0, 0.4, 3 + 1e-11, False), (0, 1, 0, 0.6, -2, False), gamma=1)
    with pytest.raises(jfqi.InputError, match="unbounded"):
        jfqi.solve(mdp)


@pytest.mark.parametrize("gamma", [0.9, 1])
@pytest.mark.parametrize("x64", [False, True])
def test_eager_and_mapped_calls_agree(gamma, x64):
    """Small whole rewards and few outcomes make many ties, loops and refusals."""
    state, action, _ = np.indices((5, 2, 2)).reshape(3, -1)
    models = []
    for rng in map(np.random.default_rng, range(60)):
        reward = rng.choice([0, 0, 0, 0, -1, -1, 1], 20) / 10
        columns = (rng.integers(5, size=20), np.tile([0.3, 0.7], 10), reward, rng.random(20) < 0.15)
        models.append(MDP.from_outcomes(state, action, *columns, gamma=gamma))
    first = np.zeros(5, int)
    calls = (jfqi.solve, lambda mdp: jfqi.evaluate(mdp, first), lambda mdp: jfqi.occupancy(mdp, first))
    for call in calls:
        with jax.enable_x64(x64):
            mapped = jax.tree.leaves(jax.jit(jax.vmap(call))(jax.tree.map(lambda *x: np.stack(x), *models)))[:4]
        for mdp, *found in zip(models, *map(np.asarray, mapped), strict=True):
            expected = [-1 if part.dtype.kind == "i" else np.nan for part in found]
            with contextlib.suppress(jfqi.InputError):
                expected = jax.tree.leaves(call(mdp))
            for part, truth in zip(found, expected, strict=False):
                np.testing.assert_allclose(part, truth, rtol=1e-5, atol=1e-6)


def test_a_large_traced_model_is_solved_exactly():
    mdp = corridor(3000, slip=0.25, cost=1)
    eager = jfqi.solve(mdp)
    np.testing.assert_array_equal(traced(jfqi.solve, mdp).v, eager.v)
    swept = jax.vmap(lambda gamma: jfqi.solve(mdp.with_gamma(gamma)).value)(jnp.array([0.5, 1]))
    np.testing.assert_allclose(swept, [jfqi.solve(mdp.with_gamma(0.5)).value, eager.value], rtol=1e-6)


def test_the_derivative_in_gamma():
    mdp = problems.chain(3, gamma=0.7)

    def value(gamma):
        return jfqi.solve(mdp.with_gamma(gamma)).value

    with jax.debug_nans(True):
        for derivative in (jax.grad(value), jax.grad(jax.jit(value)), jax.jacfwd(value)):
            assert derivative(0.7) == pytest.approx(1.0206, rel=1e-6)
        np.testing.assert_allclose(jax.vmap(jax.grad(value))(jnp.array([0.7, 1])), [1.0206, 1.458], rtol=1e-6)
    with jax.enable_x64(True):
        assert jax.grad(jax.grad(value))(0.7) == pytest.approx(1.458, rel=1e-6)


QUANTITIES = {
    "solve": lambda mdp, policy: jfqi.solve(mdp).value + jfqi.solve(mdp).q[1, 1],
    "evaluate": lambda mdp, policy: jfqi.evaluate(mdp, policy).value + jfqi.evaluate(mdp, policy, 3).value,
    "occupancy": lambda mdp, policy: (jfqi.occupancy(mdp, policy) ** 2).sum() + jfqi.occupancy(mdp, policy, 3)[2, 1, 0],
    "backup": lambda mdp, policy: (jfqi.bellman_backup(mdp, policy) ** 2).sum(),
    "loss": lambda mdp, policy: jfqi.population_loss(np.ones((1, *mdp.shape)), policy, mdp, policy / len(policy))[0],
}


@pytest.mark.parametrize(
    ("name", "states", "x64"),
    [*((name, 4, False) for name in QUANTITIES), ("solve", 100, False), ("occupancy", 100, True)],
)
def test_gradients_match_finite_differences(name, states, x64):
    rng = np.random.default_rng(0)
    shapes = [(states, 2, states), (states, 2), (states,), (states, 2), ()]
    point, direction = ([rng.random(shape) for shape in shapes] for _ in range(2))

    def quantity(point):
        P, R, start, policy, gamma = point
        P, start, policy = (weights / weights.sum(-1, keepdims=True) for weights in (P, start, policy))
        mdp = MDP.from_arrays(P, R, gamma=gamma, start=start, terminal=np.arange(states) == 2)
        return QUANTITIES[name](mdp, policy)

    ends = [quantity([x + step * d for x, d in zip(point, direction, strict=True)]) for step in (1e-6, -1e-6)]
    with jax.enable_x64(x64), jax.debug_nans(True):
        gradient = jax.device_get(jax.jit(jax.grad(quantity))(point))
    slope = sum(np.vdot(g, d) for g, d in zip(gradient, direction, strict=True))
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-7 if x64 else 1e-4)


def test_an_eager_gradient_in_the_rewards_is_the_occupancy():
    mdp = random_mdp(0, 4, 2, branching=1)
    state, action, next_state, probability, reward, _ = map(np.array, zip(*rows_of(mdp), strict=True))

    def value(reward):
        return jfqi.solve(MDP.from_outcomes(state, action, next_state, probability, reward, gamma=0.9)).value

    visits = jfqi.occupancy(mdp, jfqi.solve(mdp).policy)
    np.testing.assert_allclose(jax.grad(value)(jnp.array(reward)), visits.ravel(), rtol=1e-6)


def test_a_gradient_at_gamma_one_with_an_idle_state_and_an_unplayed_action():
    mdp = model((0, 0, 1, 1, 1, False), (0, 1, 1, 1, 3, False), (1, 0, 1, 1, 0, False), gamma=1)
    with jax.debug_nans(True):
        gradient = jax.grad(lambda policy: jfqi.evaluate(mdp, policy).v[0])(jnp.array([[1.0, 0], [1, 0]]))
    np.testing.assert_allclose(gradient, [[0, 2], [0, 0]])


def test_a_policy_may_change_with_time():
    mdp = random_mdp(0, 4, 3, endings=True)
    actions = np.random.default_rng(0).integers(3, size=(5, 4))
    P, R = oracles.dense(mdp)
    v = np.zeros(4)
    for rule in actions[::-1]:
        v = (R + 0.9 * P @ v)[range(4), rule]
    np.testing.assert_allclose(jfqi.evaluate(mdp, actions, horizon=5).v, v)
    np.testing.assert_allclose(jfqi.evaluate(mdp, np.eye(3)[actions]).v, v)
    assert jfqi.occupancy(mdp, np.eye(3)[actions]).shape == (5, 4, 3)
    np.testing.assert_allclose(jfqi.evaluate(mdp, actions[0], horizon=400).q, jfqi.evaluate(mdp, actions[0]).q)
    with pytest.raises(jfqi.InputError, match="pass its length as `horizon`"):
        jfqi.evaluate(mdp, actions)


def test_results_and_messages_use_labels():
    def labelled(home, shop):
        rows = [(home, 0, shop, 1, 0, 0), (home, 1, home, 1, 1, 1), (shop, 1, shop, 1, 5, 1), (shop, 0, shop, 1, 1, 0)]
        names = Names(("home", "shop") if home < shop else ("shop", "home"))
        return dataclasses.replace(model(*rows, gamma=0.5), labels=jfqi.Labels(names))

    mdp = labelled(0, 1)
    for policy in (jfqi.solve(mdp).policy, jfqi.fqi(Table(), mdp, 0.5, 100)):
        np.testing.assert_array_equal(jfqi.evaluate(labelled(1, 0), policy).v, [5, 2.5])
    with pytest.raises(jfqi.InputError, match="from state shop the policy never ends"):
        jfqi.occupancy(mdp.with_gamma(1), [1, 0])
    with pytest.raises(jfqi.InputError, match=r"from state (home|shop) a loop"):
        jfqi.solve(mdp.with_gamma(1))


@pytest.mark.parametrize(("win", "chance", "loss"), [(9, 0.1, -1), (3, 0.4, -2), (-3, 0.4, 2)])
def test_a_bet_is_fair_with_float32_probabilities_too(win, chance, loss):
    probability = np.float32([1, chance, 1 - chance])
    mdp = jfqi.MDP.from_outcomes([0] * 3, [0, 1, 1], [0] * 3, probability, [-1, win, loss], [1, 0, 0], gamma=1)
    assert jfqi.solve(mdp).value == 0


def test_a_policy_that_never_ends_is_not_blamed_on_the_model():
    mdp = jfqi.MDP.from_outcomes([0, 0], [0, 1], [0, 0], [1, 1], [-1, 0], [0, 1], gamma=1)
    with pytest.raises(jfqi.InputError, match="the policy never ends"):
        jfqi.analyze(mdp, np.zeros((1, 1, 2)), iterations=1, policy=[0])
