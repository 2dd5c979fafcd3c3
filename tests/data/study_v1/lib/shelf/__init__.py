"""A package that the study names as a module."""
