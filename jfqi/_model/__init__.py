"""Models and data: MDPs, logs, their counts and labels, policies, and the Bellman backup."""
