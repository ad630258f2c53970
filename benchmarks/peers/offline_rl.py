"""The peers for logs of features. Each takes a log and a discount, and returns a function from states to actions."""

import functools
import logging

import d3rlpy
import numpy as np
import structlog
from mushroom_rl.algorithms.value import FQI
from mushroom_rl.core import MDPInfo
from mushroom_rl.policy import EpsGreedy
from mushroom_rl.utils.spaces import Box, Discrete
from sklearn.ensemble import ExtraTreesRegressor

structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))

STEPS = 20_000
# d3rlpy's own settings are for Atari: in 20,000 steps they would make two backups.
SETTINGS = {"learning_rate": 3e-4, "target_update_interval": 100}


def deep(config, log, gamma):
    d3rlpy.seed(0)
    is_last = np.append(np.diff(log.episode) != 0, True)
    columns = log.state.astype(np.float32), log.action, log.reward, log.done, is_last & ~log.done
    scaler = d3rlpy.preprocessing.StandardObservationScaler()
    algorithm = config(gamma=gamma, observation_scaler=scaler, **SETTINGS).create()
    silent = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    algorithm.fit(d3rlpy.dataset.MDPDataset(*columns), STEPS, STEPS, **silent)
    return lambda states: algorithm.predict(np.asarray(states, np.float32))


def trees(log, gamma):
    """It runs for twice the mean episode, or until γ^k is 5%, and for at most 100 iterations."""
    width = log.state.shape[1]
    actions = int(log.action.max()) + 1
    iterations = round(min(2 * len(log) / (log.episode[-1] + 1), 3 / max(1 - gamma, 0.03)))
    problem = MDPInfo(Box(-np.inf, np.inf, (width,)), Discrete(actions), gamma, np.inf)
    # Fifty would take 20 minutes on the sepsis logs. Their states recur, so all full trees agree on the logged pairs.
    size = 50 if len(log) < 200_000 else 5
    options = {"n_estimators": size, "n_jobs": -1, "random_state": 0, "input_shape": (width,), "n_actions": actions}
    agent = FQI(problem, EpsGreedy(0.0), ExtraTreesRegressor, iterations, options, quiet=True)
    agent.fit(list(zip(log.state, log.action[:, None], log.reward, log.next_state, log.done, log.done, strict=True)))
    return lambda states: agent.approximator.predict(np.asarray(states)).argmax(1)


PEERS = {
    "DiscreteCQL": functools.partial(deep, d3rlpy.algos.DiscreteCQLConfig),
    "DiscreteBCQ": functools.partial(deep, d3rlpy.algos.DiscreteBCQConfig),
    "DoubleDQN": functools.partial(deep, d3rlpy.algos.DoubleDQNConfig),
    "Extra-Trees": trees,
}
