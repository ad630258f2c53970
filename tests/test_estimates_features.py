"""Estimates from logs of features, against values that are known in closed form or by simulation."""

import dataclasses

import numpy as np
import pytest

import jfqi
from jfqi._learn.stitching import Guess, Rows, stitch
from jfqi.regressors import KNN, CautiousMLP

ROWS = 4000
QUICK = CautiousMLP(steps=3000)


def bandit(chance, mean, rows=ROWS):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 3))
    action = 1 * (rng.random(rows) < chance(x))
    return jfqi.Dataset(x, action, mean(x, action) + rng.normal(size=rows), x, np.ones(rows, bool))


def walk(choose, episodes, steps, seed=0):
    """A push of ±0.2 with noise on a line that pulls to 0; each step pays the position. It is cut, and never ends."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(episodes, 3)) / 2
    rows = []
    for _ in range(steps):
        action = choose(x, rng)
        following = 0.7 * x + 0.2 * rng.normal(size=x.shape) + np.outer(0.4 * action - 0.2, [1, 0, 0])
        rows.append((x, action, x[:, 0], following, np.zeros(episodes, bool), np.arange(episodes)))
        x = following
    return jfqi.Dataset(*(np.stack(column, 1).reshape(-1, *column[0].shape[1:]) for column in zip(*rows, strict=True)))


# At γ = 0.9, pushing right for ever adds 0.2 γ / ((1 − γ)(1 − 0.7 γ)) to a mean of 0.
RIGHT = 0.2 * 0.9 / (0.1 * 0.37)
WALK = walk(lambda x, rng: 1 * (rng.random(len(x)) < 0.6), 400, 10)


def test_stitching_states_that_recur_is_exact_whatever_the_guess():
    rng = np.random.default_rng(0)
    state, following = rng.integers(6, size=(2, 600))
    reward, discount, weight = rng.normal(size=600), 0.9 * (rng.random(600) < 0.8), rng.uniform(0.5, 1, 600)
    moves = np.zeros((6, 6))
    np.add.at(moves, (state, following), weight * discount)
    mass = np.bincount(state, weight)
    exact = np.linalg.solve(np.diag(mass) - moves, np.bincount(state, weight * reward))
    basis = rng.normal(size=(6, 2))
    guess = Guess(rng.normal(size=6), rng.normal(size=(6, 2)), basis.__getitem__)
    found = stitch(Rows(state, following, reward, discount, weight), guess, np.arange(6), np.full(6, 1 / 6))
    np.testing.assert_allclose(found.values, exact, atol=1e-3)
    assert found.flow @ reward == pytest.approx(exact.mean(), abs=1e-3)


@pytest.mark.parametrize("cost", [0, 1])
def test_a_loop_is_endless_only_if_it_pays_or_costs(cost):
    """A tenth of the rows lead from state 0 to a loop in state 1. The others end, and pay 1."""
    state = np.repeat([0, 0, 1], [90, 10, 20])
    ends = np.arange(120) < 90
    rows = Rows(state, np.ones(120, int), 1.0 * ends - cost * state, 1.0 * ~ends, np.ones(120))
    guess = Guess(np.array([0.5, 0.7]), np.array([[0.0], [1]]), np.zeros((2, 1)).__getitem__)
    found = stitch(rows, guess, np.zeros(1, int), np.ones(1))
    assert found.endless == bool(cost)
    assert cost or found.values == pytest.approx([0.9])


@pytest.mark.parametrize("in_order", [True, False])
def test_a_learned_policy_and_the_behaviour_are_valued_past_the_cuts(in_order):
    log = WALK
    if not in_order:
        log = dataclasses.replace(log.take(np.random.default_rng(0).permutation(ROWS)), episode=None)
    policy = jfqi.learn(log, 0.9, regressor=QUICK)
    found = policy.estimate
    assert found.start == ("episode starts" if in_order else "logged states")
    starts = (WALK.state[::10] if in_order else WALK.state)[:, 0].mean() / 0.37
    assert (policy.act(log.state) == 1).mean() > 0.99
    assert found.value == pytest.approx(RIGHT + starts, rel=0.1) and found.lower < RIGHT + starts < found.upper
    assert found.behaviour_lower < 0.2 * RIGHT + starts < found.behaviour_upper
    assert found.verdict == "better"
    assert jfqi.estimate(log.take(np.arange(ROWS)[::-1]), 0.9, policy) == found


def test_a_given_policy_that_is_worse():
    found = jfqi.estimate(WALK, 0.9, lambda x: np.tile([0.8, 0.2], (len(x), 1)))
    assert found.lower < -0.6 * RIGHT < found.upper and found.verdict == "worse"


@pytest.mark.parametrize("rows", [300, ROWS])
def test_luck_is_no_gain(rows):
    """The actions are alike, and the behaviour's choice goes with the reward."""
    log = bandit(lambda x: 1 / (1 + np.exp(-2 * x[:, 0])), lambda x, action: np.sin(2 * x[:, 0]), rows)
    found = jfqi.learn(log, 0.9, regressor=QUICK).estimate
    assert found.gain_lower < 0 < found.gain_upper
    assert abs(found.value) < 6 / rows**0.5


def test_a_policy_that_the_log_never_follows_has_no_estimate():
    log = bandit(lambda x: x[:, 0] > 0, lambda x, action: x[:, 1])
    found = jfqi.estimate(log, 0.9, lambda x: 1 * (x[:, 0] < 0))
    assert "no rows for" in found.reason and found.verdict == "not shown"


def test_rewards_that_never_differ_show_nothing():
    log = dataclasses.replace(WALK, reward=-np.ones(ROWS))
    assert "every logged reward is the same" in jfqi.estimate(log, 0.9, lambda x: np.ones(len(x), int)).reason


def test_another_regressors_policy_is_not_valued_on_its_own_log():
    log = bandit(lambda x: 0.5, lambda x, action: 0, 300)
    assert "cross-fitted" in jfqi.estimate(log, 0.9, jfqi.learn(log, 0.9, regressor=KNN())).reason
