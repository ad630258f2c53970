"""What a log alone can say about a policy, and about trained Q-functions."""

from jfqi._trust.certificate import certify

__all__ = ["certify"]
