"""Fitted Q-Iteration from batch data, and its exact analysis."""

from jfqi import bounds, plots, problems, regressors
from jfqi._classes import (
    GridClass,
    basins,
    check_realizability,
    closed_class,
    closure_witness,
    linear_class,
    perturbed_class,
    union,
)
from jfqi._fitting.fqi import fqi
from jfqi._io import from_d3rlpy, from_frame, from_minari, from_mushroom, read_log, read_mdp
from jfqi._kernel.classes import shard
from jfqi._kernel.closure import check_closure
from jfqi._kernel.updates import empirical_loss, empirical_update, population_loss, population_update
from jfqi._learning import monte_carlo, q_learning, td0
from jfqi._model.bellman import bellman_backup, greedy_policy
from jfqi._model.counts import count
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP
from jfqi._model.planning import evaluate, solve
from jfqi._model.sampling import rollout, sample
from jfqi._theory import analyze, concentrability, occupancy, replicate, weighted_norm
from jfqi._trust import candidates, certify, select

__all__ = [
    "MDP",
    "Dataset",
    "GridClass",
    "analyze",
    "basins",
    "bellman_backup",
    "bounds",
    "candidates",
    "certify",
    "check_closure",
    "check_realizability",
    "closed_class",
    "closure_witness",
    "concentrability",
    "count",
    "empirical_loss",
    "empirical_update",
    "evaluate",
    "fqi",
    "from_d3rlpy",
    "from_frame",
    "from_minari",
    "from_mushroom",
    "greedy_policy",
    "linear_class",
    "monte_carlo",
    "occupancy",
    "perturbed_class",
    "plots",
    "population_loss",
    "population_update",
    "problems",
    "q_learning",
    "read_log",
    "read_mdp",
    "regressors",
    "replicate",
    "rollout",
    "sample",
    "select",
    "shard",
    "solve",
    "td0",
    "union",
    "weighted_norm",
]
