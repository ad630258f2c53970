"""Fitted Q-Iteration from batch data, and its exact analysis."""

from jfqi import problems
from jfqi._fitting.fqi import fqi
from jfqi._kernel.classes import shard
from jfqi._kernel.closure import check_closure
from jfqi._kernel.updates import empirical_loss, empirical_update, population_loss, population_update
from jfqi._model.bellman import bellman_backup, greedy_policy
from jfqi._model.counts import count
from jfqi._model.data import Dataset
from jfqi._model.mdp import MDP
from jfqi._model.planning import evaluate, solve
from jfqi._model.sampling import rollout, sample

__all__ = [
    "MDP",
    "Dataset",
    "bellman_backup",
    "check_closure",
    "count",
    "empirical_loss",
    "empirical_update",
    "evaluate",
    "fqi",
    "greedy_policy",
    "population_loss",
    "population_update",
    "problems",
    "rollout",
    "sample",
    "shard",
    "solve",
]

_PARTS = {
    "_classes": "GridClass closed_class linear_class perturbed_class union check_realizability closure_witness basins",
    "_theory": "concentrability occupancy weighted_norm analyze replicate",
    "_learning": "monte_carlo td0 q_learning",
    "_trust": "certify select",
    "_io": "read_log read_mdp",
}


def __getattr__(name: str) -> object:
    import importlib

    if name in ("regressors", "plots", "bounds"):
        return importlib.import_module(f"jfqi.{name}")
    for part in sorted(_PARTS, key=lambda part: name not in _PARTS[part].split()):
        if not name.startswith("_") and importlib.util.find_spec(f"jfqi.{part}"):  # type: ignore[attr-defined]
            module = importlib.import_module(f"jfqi.{part}")
            if name in getattr(module, "__all__", ()):
                return getattr(module, name)
    raise AttributeError(f"module 'jfqi' has no attribute {name!r}")
