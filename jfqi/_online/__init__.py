"""Monte Carlo, TD(0) and Q-learning on tables."""

from jfqi._online.control import q_learning
from jfqi._online.prediction import monte_carlo, td0

__all__ = ["monte_carlo", "q_learning", "td0"]
