"""Proved bounds on a learner's worst case, sound in floating point."""

from jaxadapt.measure.certify.certificate import Certificate, Stop
from jaxadapt.measure.certify.cross_check import DisagreementError
from jaxadapt.measure.certify.driver import certify
from jaxadapt.measure.certify.lowering.rules import NoRuleError
from jaxadapt.measure.certify.tape import TooLargeError

UNCERTIFIABLE = NoRuleError, TooLargeError, DisagreementError
"""What `certify` raises about a family and a learner that have no fault of their own."""

__all__ = ["UNCERTIFIABLE", "Certificate", "NoRuleError", "Stop", "certify"]
