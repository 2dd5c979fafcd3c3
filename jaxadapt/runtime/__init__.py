"""Precision, tracing and compilation, each decided in one place."""
