"""Plumbing that knows nothing of MDPs: precision, records, checks, loops and sparse products."""
