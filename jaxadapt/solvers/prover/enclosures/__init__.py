"""Enclosures of real values over a batch of boxes, in NumPy, whose floats follow IEEE 754."""
