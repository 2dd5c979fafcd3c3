"""Witnesses, recomputed in float64 on the host and away from the kernel that found them."""

import math
from typing import NoReturn

import numpy as np

from jaxadapt.core.learners import predict_with
from jaxadapt.measure.problem import Problem
from jaxadapt.measure.results import MeasurementError, Witness, plain
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.tracing import Traced, run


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

    for step, (point, answer) in enumerate(zip(asked, context.y, strict=True), start=1):
        where = f"on task {plain(task)}, query {step} of {len(asked)} is x = {plain(point)}"
        if not problem.domain.contains(np.ravel(point)):
            raise MeasurementError(f"{where}, which is outside the domain")
        if not math.isfinite(answer):
            raise MeasurementError(f"{where}, where the family's value is {answer}")
    witness = Witness(task, x, float(prediction), float(target))
    if not math.isfinite(witness.error):
        raise MeasurementError(f"the error is {witness.error} on {witness}")
    return witness


def report_fault(problem: Problem, pair: Floats) -> NoReturn:
    """Raise the error that explains why a kernel read infinity at `pair`."""
    witness = confirm(problem, pair)
    raise MeasurementError(
        f"a batched evaluation overflowed, gave NaN or left the domain on {witness}, though a "
        "float64 replay does not. The family or the learner is unstable under rounding there."
    )
