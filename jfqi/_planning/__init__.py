"""Exact planning: `solve` and `evaluate`, compiled where chains mix quickly, and with SciPy where they do not."""
