"""Builders of stacked classes, and questions to ask of a class."""
