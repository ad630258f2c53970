"""Fitted Q-Iteration from batch data, and its exact analysis."""

from jfqi import bounds, definitions, plots, problems, regressors
from jfqi._base import InputError
from jfqi._classes.attractors import Basins, basins
from jfqi._classes.builders import linear_class, perturbed_class, union
from jfqi._classes.diagnosis import Realizability, Witness, check_realizability, closure_witness
from jfqi._classes.orbits import closed_class
from jfqi._exact import check_closure, empirical_loss, empirical_update, population_loss, population_update
from jfqi._fqi.fqi import fqi
from jfqi._fqi.functions import QFunction
from jfqi._fqi.result import Fit
from jfqi._fqi.status import Status
from jfqi._grid.grid import GridClass
from jfqi._io import from_d3rlpy, from_frame, from_minari, from_mushroom, read_log, read_mdp
from jfqi._io.log import LogOptions
from jfqi._io.model import Model
from jfqi._io.summary import Log, Summary
from jfqi._learn.estimate import estimate
from jfqi._learn.learn import learn, load_policy
from jfqi._learn.lookup import LookupPolicy
from jfqi._learn.policy import Policy
from jfqi._learn.verdict import Estimate
from jfqi._model.bellman import bellman_backup, greedy_policy
from jfqi._model.counts import Counts, count
from jfqi._model.data import Dataset
from jfqi._model.labels import Labels
from jfqi._model.mdp import MDP
from jfqi._model.sampling import rollout, sample
from jfqi._online.control import Learned, q_learning
from jfqi._online.prediction import ValueEstimate, monte_carlo, td0
from jfqi._planning.planning import Evaluation, Solution, evaluate, solve
from jfqi._replicate.complexity import SampleComplexity, sample_complexity
from jfqi._replicate.replication import Replication, replicate
from jfqi._search.closure import Closure
from jfqi._search.function_class import FunctionClass, Member, Update
from jfqi._search.problem import Norm
from jfqi._search.storage import ShardedClass, shard
from jfqi._sharp import Guarantee, Step, TooLarge, guarantee
from jfqi._theory.analysis import analyze
from jfqi._theory.coverage import Coverage, concentrability
from jfqi._theory.occupancy import occupancy, weighted_norm
from jfqi._theory.report import Analysis
from jfqi._trust.certificate import Certificate, certify
from jfqi._trust.finite_class import Candidates, candidates
from jfqi._trust.selection import Selection, select

__version__ = "0.2.0"
__all__ = [
    "MDP",
    "Analysis",
    "Basins",
    "Candidates",
    "Certificate",
    "Closure",
    "Counts",
    "Coverage",
    "Dataset",
    "Estimate",
    "Evaluation",
    "Fit",
    "FunctionClass",
    "GridClass",
    "Guarantee",
    "InputError",
    "Labels",
    "Learned",
    "Log",
    "LogOptions",
    "LookupPolicy",
    "Member",
    "Model",
    "Norm",
    "Policy",
    "QFunction",
    "Realizability",
    "Replication",
    "SampleComplexity",
    "Selection",
    "ShardedClass",
    "Solution",
    "Status",
    "Step",
    "Summary",
    "TooLarge",
    "Update",
    "ValueEstimate",
    "Witness",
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
    "definitions",
    "empirical_loss",
    "empirical_update",
    "estimate",
    "evaluate",
    "fqi",
    "from_d3rlpy",
    "from_frame",
    "from_minari",
    "from_mushroom",
    "greedy_policy",
    "guarantee",
    "learn",
    "linear_class",
    "load_policy",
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
    "sample_complexity",
    "select",
    "shard",
    "solve",
    "td0",
    "union",
    "weighted_norm",
]
