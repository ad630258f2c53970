"""The sharp guarantee: Chernoff's bound on each wrong step of FQI, summed over a cut in the graph of steps."""

from jfqi._sharp.guarantee import Guarantee, Step, guarantee
from jfqi._sharp.steps import TooLarge

__all__ = ["Guarantee", "Step", "TooLarge", "guarantee"]
