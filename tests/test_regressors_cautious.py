"""The default for features, against problems whose answers are known."""

import dataclasses

import jax
import numpy as np
import pytest

import jfqi
from jfqi.regressors import CautiousMLP
from jfqi.regressors._cautious import CautiousQ, cautious_q
from jfqi.regressors._smooth import Squashed

ROWS = 4000
QUICK = CautiousMLP(steps=3000)
LINE = np.linspace(-0.9, 0.9, 18)


def states(x, rng):
    """The position, a constant, and a column of noise."""
    return np.column_stack([x, np.ones(len(x)), rng.normal(size=len(x))])


def bandit(choose, reward):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, ROWS)
    action = choose(x, rng)
    return jfqi.Dataset(states(x, rng), action, reward(x, action, rng), states(x, rng), np.ones(ROWS, bool))


def at_random(x, rng):
    return rng.integers(2, size=len(x))


def fitted(log, gamma=0.9):
    return jfqi.fqi(QUICK, log, gamma, QUICK.iterations(log, gamma))


PROBES = states(LINE, np.random.default_rng(1))


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_values_along_a_corridor_in_any_units(unit):
    """A step right of 0.25 at a time; leaving pays 1. From x that takes ceil((1 − x) / 0.25) steps."""
    rng = np.random.default_rng(0)
    x = rng.integers(-4, 4, ROWS) / 4
    action = at_random(x, rng)
    following = np.maximum(x + (action - 0.5) / 2, -1)
    log = jfqi.Dataset(
        unit * states(x, rng), action, unit * (following == 1), unit * states(following, rng), following == 1
    )
    fit = fitted(log)
    places = np.arange(-4, 4) / 4
    assert fit.act(unit * states(places, rng)).all()
    np.testing.assert_allclose(fit.values(unit * states(places, rng)) / unit, 0.9 ** np.arange(8)[::-1], atol=0.04)


def test_an_action_is_not_trusted_where_the_log_lacks_it():
    """Action 1 is logged only for x < 0, where its reward rises towards action 0's. Beyond, a line would pass it."""
    log = bandit(
        lambda x, rng: at_random(x, rng) * (x < 0),
        lambda x, action, rng: action * (x - 0.01) + 0.1 * rng.normal(size=ROWS),
    )
    assert not fitted(log).act(PROBES).any()


def test_a_clear_gain_overrules_the_behaviour():
    log = bandit(
        lambda x, rng: 1 * (rng.random(ROWS) < 0.15),
        lambda x, action, rng: action * np.sign(x) + 0.1 * rng.normal(size=ROWS),
    )
    far = abs(LINE) > 0.2
    np.testing.assert_array_equal(fitted(log).act(PROBES[far]), LINE[far] > 0)


def test_equal_rewards_leave_the_choice_to_the_behaviour():
    log = bandit(lambda x, rng: 1 * ((x > 0) ^ (rng.random(ROWS) < 0.2)), lambda x, action, rng: np.ones(ROWS))
    far = abs(LINE) > 0.2
    np.testing.assert_array_equal(fitted(log).act(PROBES[far]), LINE[far] > 0)


@pytest.mark.parametrize("share", [0.001, 0.4])
def test_a_sentinel_does_not_flatten_a_feature(share):
    log = bandit(at_random, lambda x, action, rng: action * x)
    spoiled = log.state.copy()
    spoiled[: int(share * ROWS), 0] = -9.99e30
    fit = fitted(dataclasses.replace(log, state=spoiled, next_state=spoiled))
    np.testing.assert_array_equal(fit.act(PROBES), LINE > 0)


def test_a_value_beyond_the_log_counts_as_its_edge():
    squash = Squashed.to(np.array([[0.0, 5], [1, 5], [3, 5]]))
    np.testing.assert_array_equal(squash(np.array([[1e308, 9], [-7, -1e308]])), squash(np.array([[3.0, 5], [0, 5]])))


def test_the_fitted_function_is_its_arrays_and_can_be_traced():
    fit = fitted(bandit(at_random, lambda x, action, rng: action * x))
    arrays = cautious_q(fit).arrays()
    np.testing.assert_array_equal(CautiousQ.of_arrays(arrays)(PROBES), fit.predict(PROBES))
    np.testing.assert_allclose(jax.jit(fit.predict)(PROBES), fit.predict(PROBES), atol=1e-4)
    for name in ("inputs", "q1", "behaviour0", "tried"):
        with pytest.raises(ValueError):
            CautiousQ.of_arrays(arrays | {name: arrays[name][1:]})


def test_a_log_of_two_rows():
    log = jfqi.Dataset([[0.5], [0.5]], [0, 1], [0, 1], [[0.5], [0.5]], [1, 1])
    assert fitted(log).act([[0.5]]).tolist() == [1]


def test_the_run_is_as_long_as_gamma_and_the_episodes_need():
    log = bandit(at_random, lambda x, action, rng: x)
    endless = dataclasses.replace(log, done=np.zeros(ROWS, bool))
    assert [CautiousMLP.iterations(endless, gamma) for gamma in (0.5, 0.99, 0.998, 1)] == [100, 300, 1500, 3000]
    assert CautiousMLP.iterations(log, 1) == 100


def test_labels_are_refused():
    with pytest.raises(jfqi.InputError, match="needs states that are features"):
        jfqi.fqi(QUICK, jfqi.Dataset([0], [0], [1], [0]), 0.9, 1)
