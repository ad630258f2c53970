"""What a log alone can say about a policy, and about trained Q-functions."""
