"""A net under all of `certify`'s rules: its enclosures against ordinary execution."""

import numpy as np

from jaxadapt.measure.certify.prover import Prover
from jaxadapt.measure.problem import Problem
from jaxadapt.measure.results import MeasurementError, Witness
from jaxadapt.measure.witness import confirm
from jaxadapt.runtime.arguments import Floats

_REORDERING = 2.0**-44
"""XLA reorders and fuses operations, so a run may miss an enclosure by this relative error."""


class DisagreementError(MeasurementError):
    """A check of `certify`'s own enclosures failed, so it claims nothing."""


def cross_check(problem: Problem, prover: Prover, points: Floats, upper: float) -> list[Witness]:
    """The replays of `points`. It raises unless each fits its enclosure, and that fits `upper`."""
    witnesses, errors = [confirm(problem, prover.pair(p)) for p in points], prover.errors(points)
    for witness, lo, hi in zip(witnesses, errors.lo, errors.hi, strict=True):
        run = witness.prediction - witness.target
        scale = max(abs(witness.prediction), abs(witness.target))
        allowed = (hi - lo) + _REORDERING * scale + np.finfo(float).tiny
        if run < lo - allowed or run > hi + allowed:
            raise DisagreementError(
                f"certify proves nothing here, since execution contradicts it. On {witness}, "
                f"while it encloses their difference in [{lo:.6g}, {hi:.6g}]. Either rounding "
                "decides a jump there, or one of its rules is wrong for this version of JAX."
            )
        if max(lo, -hi) > upper:
            raise DisagreementError(
                f"certify proves nothing here, since it contradicts itself. On {witness}, which "
                f"exceeds its upper end of {upper:.6g}. This is a fault in jaxadapt."
            )
    return witnesses
