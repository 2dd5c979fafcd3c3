"""Proved bounds on an objective, sound in floating point."""
