"""What a log alone can say about a policy, and about trained Q-functions."""

from jfqi._trust.certificate import certify
from jfqi._trust.finite_class import candidates
from jfqi._trust.selection import select

__all__ = ["candidates", "certify", "select"]
