import jax
import numpy as np
import pytest

import jfqi
from jfqi import MDP, Dataset

P, R = np.full((2, 1, 2), 0.5), np.zeros((2, 1))
MODEL, F, LOG = MDP.from_arrays(P, R, gamma=0.9), np.zeros((3, 2, 1)), Dataset([0], [0], [1.0], [1])
HOLED = np.where(np.arange(6).reshape(F.shape) == 5, np.nan, F)

CASES = {
    r"state 0, action 0: probabilities sum to 1\.4": lambda: MDP.from_arrays(P + 0.2, R, gamma=0.9),
    "barred.*terminal": lambda: MDP.from_arrays(0 * P, R, gamma=0.9),
    "probability is -0.5": lambda: MDP.from_arrays(P + np.array([-1, 1]), R, gamma=0.9),
    "reward is nan": lambda: MDP.from_arrays(P, R + np.nan, gamma=0.9),
    r"P has shape \(2, 2\)": lambda: MDP.from_arrays(np.eye(2), R, gamma=0.9),
    r"R has shape \(3,\)": lambda: MDP.from_arrays(P, np.ones(3), gamma=0.9),
    "gamma is 1.1": lambda: MDP.from_arrays(P, R, gamma=1.1),
    "start sums to 2": lambda: MDP.from_arrays(P, R, gamma=0.9, start=[1, 1]),
    "state 1 has no allowed action": lambda: MDP.from_arrays(P, R, gamma=0.9, allowed=[[1], [0]]),
    r"next_state\[0\] is -1": lambda: MDP.from_outcomes([0], [0], [-1], [1], [0], gamma=0.9),
    "actions is 1,000,000,001, over the limit": lambda: MDP.from_outcomes([10**9], [0], [0], [1], [0], gamma=0.9),
    "no transition table": lambda: MDP.from_gymnasium(object(), gamma=0.9),
    "log is empty": lambda: Dataset([], [], [], []),
    r"reward\[1\] is inf": lambda: Dataset([0, 0], [0, 0], [0, np.inf], [0, 0]),
    r"action has shape \(1,\)": lambda: Dataset([0, 0], [0], [0, 0], [0, 0]),
    r"state\[0\] is 0.5": lambda: Dataset([0.5], [0], [0], [0]),
    r"state\[0\] is 4294967296": lambda: Dataset([2**32], [0], [0], [0]),
    "real numbers": lambda: Dataset(["a"], [0], [0], ["b"]),
    r"done\[0\] is 2": lambda: Dataset([0], [0], [0], [0], [2]),
    r"next_state\[0\] is 2, out of range": lambda: jfqi.fqi(F, Dataset([0], [0], [0], [2]), 0.9, 1),
    "class is empty": lambda: jfqi.empirical_update(F[:0], F[0], LOG, 0.9),
    r"F has shape \(2, 1\)": lambda: jfqi.check_closure(F[0], MODEL),
    r"f_prev have shape \(1, 1\)": lambda: jfqi.empirical_loss(F, [[0]], LOG, 0.9),
    r"F\[2, 1, 0\] is nan": lambda: jfqi.empirical_update(HOLED, F[0], LOG, 0.9),
    r"F\[2, 1, 0\] is nan;": lambda: jfqi.fqi(HOLED, LOG, 0.9, 2),
    r"f_prev\[1, 0\] is nan": lambda: jfqi.population_loss(F, HOLED[2], MODEL),
    r"init\[1, 0\] is nan": lambda: jfqi.fqi(F, LOG, 0.9, 2, init=HOLED[2]),
    "underflow": lambda: jfqi.population_update(F + 1e-200, F[0], MODEL),
    "errors underflow": lambda: jfqi.check_closure(F + 1e-200, MODEL),
    "underflow float64": lambda: jfqi.select(F + 1e-200, LOG, 0.9),
    "overflow": lambda: jfqi.check_closure(F + 1e200, MODEL),
    "gamma is -0.1": lambda: jfqi.empirical_loss(F, F, LOG, -0.1),
    "iterations must be": lambda: jfqi.fqi(F, LOG, 0.9, 2.5),
    "rho sums to 2": lambda: jfqi.sample(jax.random.key(0), MODEL, 5, np.ones((2, 1))),
    "random key": lambda: jfqi.sample(0, MODEL, 5),
    "feature vectors": lambda: jfqi.fqi(F, Dataset([[0.5]], [0], [0], [[0.5]]), 0.9, 1),
    r"policy plays action 1": lambda: jfqi.evaluate(MODEL, [0, 1]),
    "row 0 sum to 0.5": lambda: jfqi.evaluate(MODEL, [[0.5], [1]]),
    "loss matrix": lambda: jfqi.empirical_loss(*[np.zeros((40_000, 2, 1))] * 2, LOG, 0.9),
}


@pytest.mark.parametrize("message", CASES)
def test_the_error_names_the_cause(message):
    with pytest.raises(ValueError, match=message):
        CASES[message]()
