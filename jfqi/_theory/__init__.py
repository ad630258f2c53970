"""The theory as numbers: coverage, the proof's ladder, and replications."""

from jfqi._theory.analysis import analyze
from jfqi._theory.coverage import concentrability
from jfqi._theory.occupancy import occupancy, weighted_norm
from jfqi._theory.replication import replicate

__all__ = ["analyze", "concentrability", "occupancy", "replicate", "weighted_norm"]
