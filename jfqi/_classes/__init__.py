"""Ways to build a function class, and questions to ask of one."""

from jfqi._classes.attractors import basins
from jfqi._classes.builders import linear_class, perturbed_class, union
from jfqi._classes.diagnosis import check_realizability, closure_witness
from jfqi._classes.grid import GridClass
from jfqi._classes.orbits import closed_class

__all__ = [
    "GridClass",
    "basins",
    "check_realizability",
    "closed_class",
    "closure_witness",
    "linear_class",
    "perturbed_class",
    "union",
]
