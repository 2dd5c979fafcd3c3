"""Witnesses, recomputed in float64 on the host and away from the kernel that found them."""

import math

import numpy as np

from jaxadapt.core.bounds import UNBOUNDED, Bound, Strength
from jaxadapt.core.learners import predict_with
from jaxadapt.measure.problem import Problem
from jaxadapt.measure.results import MeasurementError, Witness, WorstCase, plain
from jaxadapt.measure.snapshots import Snapshots
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.precision import Precision, PrecisionError
from jaxadapt.runtime.tracing import Traced, run

CANDIDATES = 8
_AGREEMENT = 1e-9


def confirm(problem: Problem, pair: Floats) -> Witness:
    """Replay one pair just as a user would by hand. `problem` must be a float64 snapshot."""
    task, x = problem.pairs.point(problem.pairs.nearest(np.asarray(pair, np.float64)))
    with Precision.host().active(), np.errstate(all="ignore"):
        context, asked = run(problem.dialogue, task)
        target = run(problem.dialogue.answer, task, x)
        if isinstance(problem.predictor, Traced):
            prediction = run(problem.predictor, context, x)
        else:
            prediction = predict_with(problem.predictor, context, x)

    inside = problem.domain.contains(asked.reshape(len(asked), problem.domain.dim))
    for step in np.flatnonzero(~inside | ~np.isfinite(context.y))[:1]:
        where = (
            f"on task {plain(task)}, query {step + 1} of {len(asked)} is x = {plain(asked[step])}"
        )
        if not inside[step]:
            raise MeasurementError(f"{where}, outside the domain, {problem.domain}")
        raise MeasurementError(f"{where}, where the family's value is {context.y[step]}")
    witness = Witness(task, x, float(prediction), float(target))
    if not math.isfinite(witness.error):
        raise MeasurementError(
            f"the error is {witness.error} on task {plain(task)} at x = {plain(x)}: "
            f"predicted {witness.prediction}, target {witness.target}"
        )
    return witness


def best_witness(snapshots: Snapshots, pairs: Floats, errors: Floats, source: str) -> WorstCase:
    """The result for pairs that a kernel found, worst first, with the errors that it read."""
    witness = confirm(snapshots.reference, pairs[0])
    if errors[0] == math.inf:
        fault = (
            f"a batched {snapshots.precision.dtype} evaluation overflowed, gave NaN or left the "
            f"domain on {witness}, though a float64 replay does not."
        )
        if snapshots.precision.dtype == np.float32:
            raise PrecisionError(f"{fault} Leave out dtype= to use float64.")
        raise MeasurementError(
            f"{fault} The family or the learner is unstable under rounding there."
        )
    # At a jump, rounding may decide the side. Then a runner-up may hold where the first does not.
    for pair, error in zip(pairs[1:CANDIDATES], errors[1:], strict=False):
        if error <= witness.error * (1 + _AGREEMENT):
            break
        witness = max(witness, confirm(snapshots.reference, pair), key=lambda w: w.error)
    snapshots.require_close(errors[0], witness.error)
    lower = Bound(
        witness.error, Strength.NUMERICAL, f"a witness from {source}, replayed in float64"
    )
    return WorstCase(lower, UNBOUNDED, witness)
