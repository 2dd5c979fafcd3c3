"""Floats, devices, tracing, compilation and the clock."""
