"""Timings beside the best peers. Each one also checks its answers."""
