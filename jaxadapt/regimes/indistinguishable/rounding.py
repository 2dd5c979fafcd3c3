"""When equal floats may be read as equal answers."""

from typing import Any

import jax
import numpy as np

from jaxadapt.measure.problem import Problem
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.tracing import trace

ROUNDING = 2.0**-44
"""Answers this close, as a share of the family's largest value, differ by rounding at most."""

_SATURATING = {
    *("tanh", "logistic", "exp", "exp2", "expm1", "pow"),
    *("erf", "erfc", "atan", "atan2", "igamma", "igammac"),
}


def rounding_of(*values: Any) -> float:
    """The largest difference that rounding explains among numbers of this size."""
    return ROUNDING * max(float(np.max(np.abs(value), initial=0)) for value in values)


def saturates(problem: Problem) -> bool:
    """Whether the task passes through a function that is flat in floats but not in the reals.

    `tanh(100 * (1 - t))` has the same bits for t = 0.3 and 0.7, and its computed derivative is 0,
    yet the real number identifies t. Only the program shows this, and no value of it does.
    """
    task, x = problem.pairs.point(problem.pairs.lower)
    with Precision.host().active():
        task_last = trace(lambda x, task: problem.dialogue.answer(task, x), x, task)
    _, after_task = task_last.program.split(len(jax.tree.leaves(task)))
    return not _SATURATING.isdisjoint(after_task.primitives)
