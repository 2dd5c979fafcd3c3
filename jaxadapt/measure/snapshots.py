"""The precision that a measurement runs in, and the check that float32 can stand for float64."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.core.region import Region
from jaxadapt.core.rollout import example
from jaxadapt.measure.grid import Grid
from jaxadapt.measure.problem import Problem
from jaxadapt.runtime.compiling import compiled
from jaxadapt.runtime.precision import Precision, PrecisionError, under_transform
from jaxadapt.runtime.tracing import trace

_PROBES = 2**14
_NUMBERS_IN_A_PROBE = 2**22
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
        exact = _sampled(self.reference.dialogue.answer, pairs, Precision.host())
        rounded = _sampled(self.working.dialogue.answer, pairs, self.precision)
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


def magnitude(family: Family) -> float:
    """The largest finite value, in size, on a sample of a family. Rounding is relative to it."""
    host, pairs = Precision.host(), Region.of((family.tasks, family.domain))
    with host.active():
        answer = trace(family.value, example(family.tasks), example(family.domain))
    values = _sampled(answer, pairs, host)
    return float(abs(values[np.isfinite(values)]).max(initial=0))


def _sampled(answer: Any, pairs: Region, precision: Precision) -> np.ndarray:
    count = min(_PROBES, _NUMBERS_IN_A_PROBE // max(pairs.dim, 1))
    with precision.active():
        return np.asarray(_values(answer, pairs, Grid.spread(pairs, count).rows(0, count)))


@compiled
def _values(answer: Any, pairs: Region, rows: Any) -> Any:
    return jax.vmap(answer)(*pairs.point(rows))
