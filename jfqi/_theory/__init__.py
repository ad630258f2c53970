"""The theory as numbers: coverage, the assumptions and the proof's ladder."""
