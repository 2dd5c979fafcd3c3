"""Proved bounds on a learner's worst case, sound in floating point."""

from jaxadapt.measure.certify.driver import Certificate, Stop, certify

__all__ = ["Certificate", "Stop", "certify"]
