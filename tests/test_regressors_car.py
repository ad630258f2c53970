import jax
import numpy as np
import pytest

import jfqi
from jfqi.regressors import KNN, MLP

CAR = jfqi.problems.CarOnTheHill()


@pytest.fixture(scope="module")
def log():
    return CAR.log(jax.random.key(0))


def one_step(position, speed, force):
    """The hill's derivatives come from differences of its height."""

    def hill(p):
        return p * p + p if position < 0 else p / np.sqrt(1 + 5 * p * p)

    for _ in range(100):
        below, here, above = (hill(position + shift) for shift in (-1e-4, 0, 1e-4))
        slope, bend = (above - below) / 2e-4, (above - 2 * here + below) / 1e-8
        acceleration = (force - 9.81 * slope - speed**2 * slope * bend) / (1 + slope**2)
        position, speed = position + 0.001 * speed, speed + 0.001 * acceleration
    return position, speed


def test_a_step_follows_the_equations():
    states, actions = CAR.starts[::5], np.arange(58) % 2
    following, reward, done = CAR.step(states, actions)
    expected = np.array([one_step(*state, 8 * action - 4) for state, action in zip(states, actions, strict=True)])
    np.testing.assert_allclose(following, expected, atol=1e-5)
    lost = (expected[:, 0] < -1) | (abs(expected[:, 1]) > 3)
    np.testing.assert_array_equal(reward, np.where(lost, -1, expected[:, 0] > 1))
    assert (done == (reward != 0)).all() and set(reward) == {-1, 0, 1}


def test_the_log_is_a_thousand_whole_episodes(log):
    first = np.append(True, log.done[:-1])
    assert 52_000 < len(log) < 64_000 and log.done.sum() == 1000
    assert (log.state[first] == [[-0.5, 0]]).all() and (log.episode == np.cumsum(first) - 1).all()
    assert (log.state[~first] == log.next_state[~log.done]).all()


def test_the_score_is_the_mean_discounted_return():
    states, running, total = CAR.starts, np.ones(289, bool), 0
    for time in range(300):
        following, reward, done = CAR.step(states, states[:, 1] > 0)
        total += 0.95**time * reward[running].sum()
        running &= ~done
        states = np.where(running[:, None], following, states)
    assert CAR.score(lambda states: states[:, 1] > 0) == pytest.approx(total / 289)


@pytest.mark.parametrize(
    ("regressor", "least"), [(KNN(), 0.2), (MLP(pessimism=0.3, steps=200), 0.1)], ids=["knn", "mlp"]
)
def test_fqi_gets_the_car_up_the_hill(log, regressor, least):
    assert CAR.score(jfqi.fqi(regressor, log, CAR.gamma, 50)) > least
