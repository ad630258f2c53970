"""Models and data: MDPs, logs, their counts, and exact planning."""
