"""The default for features, against problems whose answers are known."""

import dataclasses

import jax
import numpy as np
import pytest

import jfqi
from jfqi._model.distinct import Distinct
from jfqi.regressors import CautiousMLP
from jfqi.regressors._cautious import committee_of
from jfqi.regressors._committee import Committee, disagreement, soft_shares
from jfqi.regressors._glitches import Leaps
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
    right = 0.9 ** np.arange(8)[::-1]
    left = 0.9 * np.append(right[0], right[:-1])
    np.testing.assert_allclose(fit.predict(unit * states(places, rng)) / unit, np.c_[left, right], atol=0.04)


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


def test_a_backup_passes_over_a_glitch_but_not_over_a_lasting_gap():
    """One episode of twelve rows, whose reward is its row number. The cell is blank in states 2, 3, and 6 to 10."""
    x = np.arange(13.0)[:, None]
    log = jfqi.Dataset(x[:-1], np.zeros(12, int), x[:-1, 0], x[1:], x[:-1, 0] == 11)
    distinct = Distinct.of(log)
    leaps = Leaps.of(log, distinct, np.isin(distinct.states, [2, 3, 6, 7, 8, 9, 10]), gamma=0.5)
    assert leaps.last.tolist() == [0, 3, *range(2, 12)]
    assert leaps.earlier.tolist() == [0, 1 + 0.5 * 2] + [0] * 10
    assert leaps.discount.tolist() == [1, 0.25] + [1] * 10


def test_distinct_states_give_back_the_log():
    rng = np.random.default_rng(0)
    state, following = rng.choice([-1.0, -0.0, 0.0, 1.0, 2.0], (2, 500, 3))
    log = jfqi.Dataset(state, np.zeros(500, int), np.zeros(500), following, rng.random(500) < 0.2)
    distinct = Distinct.of(log)
    assert len(distinct.states) == len({tuple(row) for row in [*state, *following[~log.done]]})
    np.testing.assert_array_equal(distinct.states[distinct.state], state)
    np.testing.assert_array_equal(distinct.states[distinct.next_state], np.where(log.done[:, None], state, following))


def test_a_value_beyond_the_log_counts_as_its_edge():
    squash = Squashed.to(np.array([[0.0, 5], [1, 5], [3, 5]]))
    np.testing.assert_array_equal(squash(np.array([[1e308, 9], [-7, -1e308]])), squash(np.array([[3.0, 5], [0, 5]])))


def test_values_beyond_a_crowd_stay_apart():
    rng = np.random.default_rng(0)
    crowded = np.append(rng.normal(0, 1e-4, 900), rng.uniform(-1, 1, 100))[:, None]
    assert np.diff(Squashed.to(crowded)(LINE[:, None])[:, 0]).min() > 0.1


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
def test_members_disagree_only_by_their_gaps_among_tried_actions(unit):
    tried = np.array([True, True, False])
    votes = np.array([[[0, 2, 9], [5, 7, -9]], [[0, 2, 0], [2, 0, 0]]]) * np.float64(unit)
    np.testing.assert_allclose(disagreement(votes, tried) / unit, [[0], [1]], atol=1e-15)


def test_the_soft_backup_is_greedy_where_the_members_agree():
    q = np.float32([[1, 0, 5], [1, 1, 5], [1, 0, 5]])
    shares = soft_shares(q, np.array([True, True, False]), jax.numpy.float32([[0], [0], [1 / np.log(3)]]))
    np.testing.assert_allclose(shares, [[1, 0, 0], [0.5, 0.5, 0], [0.75, 0.25, 0]], atol=1e-6)


def test_the_fitted_function_is_its_arrays_and_can_be_traced():
    fit = fitted(bandit(at_random, lambda x, action, rng: action * x))
    arrays = committee_of(fit).arrays()
    np.testing.assert_array_equal(Committee.of_arrays(arrays)(PROBES), fit.predict(PROBES))
    np.testing.assert_allclose(jax.jit(fit.predict)(PROBES), fit.predict(PROBES), atol=1e-4)
    for name in ("inputs", "q1", "behaviour0", "tried"):
        with pytest.raises(ValueError):
            Committee.of_arrays(arrays | {name: arrays[name][1:]})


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
