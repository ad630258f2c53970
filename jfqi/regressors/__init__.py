"""Regressors for `fqi`, for logs whose states are too many for a finite class, or are feature vectors."""

from jfqi._fqi.custom import Regressor
from jfqi.regressors._averagers import KNN, Kernel
from jfqi.regressors._contraction import contraction
from jfqi.regressors._features import Radial, Tiles
from jfqi.regressors._linear import Linear
from jfqi.regressors._mlp import MLP
from jfqi.regressors._sklearn import Sklearn
from jfqi.regressors._table import Table

__all__ = ["KNN", "MLP", "Kernel", "Linear", "Radial", "Regressor", "Sklearn", "Table", "Tiles", "contraction"]
