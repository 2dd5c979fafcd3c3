"""Proved bounds on a learner's worst case, sound in floating point."""

from jaxadapt.measure.certify.certificate import Certificate, Stop
from jaxadapt.measure.certify.driver import certify
from jaxadapt.measure.certify.lowering.rules import NoRuleError

__all__ = ["Certificate", "NoRuleError", "Stop", "certify"]
