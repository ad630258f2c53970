"""Monte Carlo, TD(0) and Q-learning on tables."""
