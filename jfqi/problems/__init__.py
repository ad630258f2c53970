"""Embedded problems to experiment with."""

from jfqi.problems._tabular import chain, gridworld, random_layered, random_sparse, random_walk, riverswim

__all__ = ["chain", "gridworld", "random_layered", "random_sparse", "random_walk", "riverswim"]
