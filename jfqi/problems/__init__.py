"""Embedded problems to experiment with."""

from jfqi.problems._car import CarOnTheHill
from jfqi.problems._divergence import two_state_divergence
from jfqi.problems._tabular import chain, gridworld, random_layered, random_sparse, random_walk, riverswim

__all__ = [
    "CarOnTheHill",
    "chain",
    "gridworld",
    "random_layered",
    "random_sparse",
    "random_walk",
    "riverswim",
    "two_state_divergence",
]
