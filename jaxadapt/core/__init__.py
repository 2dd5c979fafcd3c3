"""Spaces, families, learners, rollouts and brackets."""
