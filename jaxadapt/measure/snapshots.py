"""The precision that a measurement runs in, and the check that float32 can stand for float64."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.measure.probes import probes, values_at
from jaxadapt.measure.problem import Problem
from jaxadapt.runtime.precision import Precision, PrecisionError, under_transform

_VISIBLE = 1e-2
"""A change of this share of the family's range is no rounding error."""
_TOLERATED = 2**-10
"""The share of probes that may change visibly: those that rounding carries over a jump."""


@dataclass(frozen=True, eq=False)
class Snapshots:
    """A problem in the working precision, and in float64 for confirming witnesses."""

    precision: Precision
    working: Problem
    reference: Problem

    @classmethod
    def of(cls, family: Family, learner: Learner, dtype: DTypeLike | None) -> "Snapshots":
        if under_transform():
            raise TypeError(
                "a measurement returns Python values; call it outside jit, vmap or grad"
            )
        precision, host = Precision.choose(dtype), Precision.host()
        with host.active():
            reference = Problem.of(family, learner)
        if precision.dtype == np.float64:
            return cls(precision, reference, reference)
        try:
            with precision.active():
                snapshots = cls(precision, Problem.of(family, learner), reference)
            snapshots._require_faithful()
        except PrecisionError:
            if dtype is not None:
                raise
            return cls(host, reference, reference)  # float32 was only the device's default
        return snapshots

    def _require_faithful(self) -> None:
        pairs = self.reference.pairs
        if (largest := pairs.upper[pairs.integer].max(initial=0)) > 2**24:
            raise PrecisionError(f"float32 cannot count to {largest:,.0f}; leave out dtype=")
        rows = probes(pairs)
        exact = values_at(self.reference.dialogue.answer, pairs, rows, Precision.host())
        rounded = values_at(self.working.dialogue.answer, pairs, rows, self.precision)
        finite = np.isfinite(exact)  # the measurement itself reports the others
        if not finite.any():
            return
        exact, rounded = exact[finite], rounded[finite]
        visible = _VISIBLE * (np.ptp(exact) or abs(exact[0]))
        if (share := np.mean(~(abs(rounded - exact) <= visible))) > _TOLERATED:
            raise PrecisionError(
                f"float32 cannot represent this family: it visibly changes {share:.1%} of "
                "sampled values. Leave out dtype= to use float64."
            )
