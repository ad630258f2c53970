"""MushroomRL's FQI on a saved log: `python mushroom_fqi.py LOG.npz knn|trees ITERATIONS OUT.npz`.

It gets standardised states and every core. Imports and the conversion of the log are not timed.
"""

import sys
import time

import numpy as np
from mushroom_rl.algorithms.value import FQI
from mushroom_rl.environments import CarOnHill
from mushroom_rl.policy import EpsGreedy
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.neighbors import KNeighborsRegressor

REGRESSORS = {
    "knn": (KNeighborsRegressor, {"n_neighbors": 4, "algorithm": "kd_tree", "n_jobs": -1}),
    "trees": (ExtraTreesRegressor, {"n_estimators": 50, "n_jobs": -1, "random_state": 0}),
}

if __name__ == "__main__":
    path, kind, iterations, out = sys.argv[1:]
    log = dict(np.load(path))
    columns = log["state"], log["action"][:, None], log["reward"], log["next_state"], log["done"], log["done"]
    rows = list(zip(*columns, strict=True))
    regressor, options = REGRESSORS[kind]
    options = options | {"input_shape": (2,), "n_actions": 2}
    agent = FQI(CarOnHill().info, EpsGreedy(0.0), regressor, int(iterations), options, quiet=True)
    start = time.perf_counter()
    agent.fit(rows)
    seconds = time.perf_counter() - start
    np.savez(out, seconds=seconds, q=agent.approximator.predict(log["probes"]))
