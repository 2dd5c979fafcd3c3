"""The precision that a measurement runs in, and the check that float32 can stand for float64."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.tree_util import Partial
from numpy.typing import DTypeLike

from jaxadapt.core.bounds import UNBOUNDED, Bound, Strength
from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.core.rollout import traced_family
from jaxadapt.core.spaces import Region
from jaxadapt.measure.problem import Problem
from jaxadapt.measure.results import WorstCase
from jaxadapt.runtime.arguments import Floats, require_outside_transform
from jaxadapt.runtime.compiling import compiled
from jaxadapt.runtime.devices import tiles
from jaxadapt.runtime.precision import Precision, PrecisionError
from jaxadapt.solvers.objective import MeasurementError
from jaxadapt.solvers.sampling import Grid, Maxima
from jaxadapt.solvers.search import NOISE_ULPS, replayed_best

_PROBES = 2**14
_MOST_NUMBERS = 2**22
_MOST_WORK = 2**28
_BATCH = 2**10


class Sizes(NamedTuple):
    """Both are taken on a sample, over its finite values."""

    magnitude: float
    """The largest absolute value."""
    variation: float
    """The largest difference between two tasks at one input."""

    @classmethod
    def of(cls, family: Family) -> "Sizes":
        host, pairs = Precision.host(), Region.of((family.tasks, family.domain))
        with host.active():
            answer = traced_family(family)
        rows, cut = probes(pairs), Region.of(family.tasks).dim
        others = np.hstack([np.random.default_rng(0).permutation(rows[:, :cut]), rows[:, cut:]])
        values, other_values = (values_at(answer, pairs, part, host) for part in (rows, others))
        with np.errstate(invalid="ignore"):
            samples = values, values - other_values
        return cls(*(float(abs(v[np.isfinite(v)]).max(initial=0)) for v in samples))


def probes(pairs: Region, work: int = 1) -> Floats:
    """A sample of pairs, which is smaller if each takes much `work`."""
    count = min(_PROBES, _MOST_NUMBERS // max(pairs.dim, 1), max(_MOST_WORK // work, _BATCH))
    return Grid.spread(pairs, count).all_rows()


def values_at(answer: Any, pairs: Region, rows: Floats, precision: Precision) -> np.ndarray:
    return _on_rows(Partial(_value, answer, pairs), rows, precision)


def errors_at(problem: Problem, rows: Floats, precision: Precision) -> np.ndarray:
    return _on_rows(problem, rows, precision)


def _value(answer: Callable[..., jax.Array], pairs: Region, row: jax.Array) -> jax.Array:
    return answer(*pairs.point(row))


def _on_rows(function: Any, rows: Floats, precision: Precision) -> np.ndarray:
    with precision.active():
        parts = [_mapped(function, batch) for batch in tiles(rows, min(len(rows), _BATCH))]
        return np.concatenate(parts, dtype=np.float64)[: len(rows)]


@compiled
def _mapped(function: Callable[[Any], jax.Array], rows: jax.Array | np.ndarray) -> jax.Array:
    return jax.vmap(function)(rows)


Result = TypeVar("Result")

_VISIBLE = 1e-2
"""A change of this share of the family's range, or of the learner's error, is no rounding error."""
_DROWNING = 1e-1
"""Whoever asks for float32 accepts noise up to this share of the learner's error."""
_TOLERATED = 2**-10
"""The share of probes that may change visibly: those that rounding carries over a jump."""


@dataclass(frozen=True, eq=False)
class Snapshots:
    """A problem in the working precision, and in float64 for confirming witnesses."""

    precision: Precision
    working: Problem
    reference: Problem
    tolerance: float = math.inf
    """Where float32 is only the device's default, how far it may misread an error."""

    @classmethod
    def of(cls, family: Family, learner: Learner, dtype: DTypeLike | None) -> "Snapshots":
        require_outside_transform("a measurement")
        precision, host = Precision.choose(dtype), Precision.host()
        with host.active():
            reference = Problem.of(family, learner)
        if precision.dtype == np.float64:
            return cls(precision, reference, reference)
        try:
            with precision.active():
                snapshots = cls(precision, Problem.of(family, learner), reference)
            return snapshots._checked(asked=dtype is not None)
        except PrecisionError:
            if dtype is not None:
                raise
            return cls(host, reference, reference)

    def measured(self, measure: Callable[["Snapshots"], Result]) -> Result:
        """`measure(self)`, and again on the host if a default float32 fails between the probes."""
        try:
            return measure(self)
        except PrecisionError:
            if self.tolerance == math.inf:
                raise
        return measure(Snapshots(Precision.host(), self.reference, self.reference))

    def require_close(self, read: float, replayed: float) -> None:
        """Refuse a largest error that the working precision has misread."""
        if abs(read - replayed) > max(self.tolerance, _VISIBLE * replayed):
            raise PrecisionError(f"float32 reads an error of {read} where it is {replayed}")

    def _checked(self, *, asked: bool) -> "Snapshots":
        pairs, host = self.reference.region, Precision.host()
        if (largest := pairs.upper[pairs.integer].max(initial=0)) > 2**24:
            raise PrecisionError(f"float32 cannot count to {largest:,.0f}; leave out dtype=")

        rows = probes(pairs)
        values, changes = _compared(
            values_at(self.reference.dialogue.answer, pairs, rows, host),
            values_at(self.working.dialogue.answer, pairs, rows, self.precision),
        )
        magnitude = abs(values).max()
        _require_few(changes, _VISIBLE * (np.ptp(values) or magnitude), "family", "values")
        rounding = NOISE_ULPS * np.finfo(np.float32).eps * magnitude
        rounding += 4 * np.quantile(changes, 1 - _TOLERATED, method="lower")  # the family's own

        # Errors take in the query maps and the predictor, and may be far smaller than the values.
        rows = probes(pairs, self.reference.work)
        errors, changes = _compared(
            errors_at(self.reference, rows, host), errors_at(self.working, rows, self.precision)
        )
        tolerance = (_DROWNING if asked else _VISIBLE) * errors.max()
        if asked or errors.max() <= NOISE_ULPS * np.finfo(np.float64).eps * magnitude:
            tolerance = max(tolerance, rounding)  # an exact learner has no error to resolve
        _require_few(changes, tolerance, "learner", "errors")
        return self if asked else replace(self, tolerance=float(tolerance))


def _compared(exact: np.ndarray, rounded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The finite `exact` numbers and how far each moved. The measurement reports the others."""
    if not (finite := np.isfinite(exact)).any():
        return np.zeros(1), np.zeros(1)
    return exact[finite], np.nan_to_num(abs(rounded[finite] - exact[finite]), nan=np.inf)


def _require_few(changes: np.ndarray, visible: float, culprit: str, what: str) -> None:
    if (share := np.mean(changes > visible)) > _TOLERATED:
        raise PrecisionError(
            f"float32 cannot represent this {culprit}: it visibly changes {share:.1%} of "
            f"sampled {what}. Leave out dtype= to use float64."
        )


def confirmed(snapshots: Snapshots, found: Maxima, source: str, top: int = 1) -> WorstCase:
    """The result for rows that a solver found, worst first, replayed away from its kernel."""
    problem = snapshots.reference
    if found.values[0] == math.inf:
        fault = (
            f"a batched {snapshots.precision.dtype} evaluation overflowed, gave NaN or left the "
            f"domain on {problem.witness(found.rows[0])}, though a float64 replay does not."
        )
        if snapshots.precision.dtype == np.float32:
            raise PrecisionError(f"{fault} Leave out dtype= to use float64.")
        raise MeasurementError(
            f"{fault} The family or the learner is unstable under rounding there."
        )
    witnesses = tuple(map(problem.witness, replayed_best(problem, found, top).rows))
    snapshots.require_close(found.values[0], error := witnesses[0].error)
    lower = Bound(error, Strength.NUMERICAL, f"a witness from {source}, replayed in float64")
    return WorstCase(lower, UNBOUNDED, witnesses[0], witnesses[1:])
