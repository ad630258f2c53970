"""The same experiment on many independent logs."""
