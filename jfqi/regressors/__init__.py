"""Regressors for `fqi`, for logs whose states are too many for a finite class, or are feature vectors."""

from jfqi._fqi.custom import Regressor
from jfqi._fqi.fitter import Fitter, Learner
from jfqi._fqi.regression import RegressionFitter, RowBackup, Solver
from jfqi.regressors._averagers import KNN, Kernel
from jfqi.regressors._cautious import CautiousMLP
from jfqi.regressors._features import Radial, Tiles
from jfqi.regressors._linear import Linear, contraction
from jfqi.regressors._mlp import MLP
from jfqi.regressors._sklearn import Sklearn
from jfqi.regressors._table import Table

__all__ = [
    "KNN",
    "MLP",
    "CautiousMLP",
    "Fitter",
    "Kernel",
    "Learner",
    "Linear",
    "Radial",
    "RegressionFitter",
    "Regressor",
    "RowBackup",
    "Sklearn",
    "Solver",
    "Table",
    "Tiles",
    "contraction",
]
