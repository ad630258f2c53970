"""Grids: classes of exponential size that are searched without being listed."""
