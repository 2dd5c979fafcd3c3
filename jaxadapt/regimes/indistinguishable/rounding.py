"""When equal floats may be read as equal answers.

`tanh(100 * (1 - t))` has the same bits for t = 0.3 and 0.7, and its computed derivative is 0, yet
the real number identifies t. Only the program shows this, and no value of it does.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxadapt.measure.certify import UNCERTIFIABLE
from jaxadapt.measure.certify.equality import ValueNumbering
from jaxadapt.measure.problem import Problem
from jaxadapt.runtime.arguments import Floats

ROUNDING = 2.0**-44
"""Answers this close, as a share of the family's largest value, differ by rounding at most."""


def rounding_of(*values: Any) -> float:
    """The largest difference that rounding explains among numbers of this size."""
    largest = max(float(np.max(np.abs(value), initial=0)) for value in values)
    return max(ROUNDING * largest, 2 * sys.float_info.min)  # XLA reads a subnormal as 0


def answer_numbering(problem: Problem) -> Callable[[Floats, Floats], Floats] | None:
    """A number for each task (down) and query (across), equal only for equal real answers.

    None if `certify` cannot read the family.
    """
    try:
        numbering = ValueNumbering(lambda pair: problem.dialogue.answer(*pair), problem.pairs)
    except UNCERTIFIABLE:
        return None

    def numbers(tasks: Floats, queries: Floats) -> Floats:
        pairs = np.hstack([tasks.repeat(len(queries), axis=0), np.tile(queries, (len(tasks), 1))])
        return numbering(pairs).reshape(len(tasks), len(queries))

    return numbers


def context_numbering(problem: Problem) -> Callable[[Floats], Floats] | None:
    """The same for the answers that the learner gets from each task."""
    dialogue = problem.dialogue
    if dialogue.next_point is None:
        numbers, queries = answer_numbering(problem), dialogue.opening.reshape(dialogue.budget, -1)
        return numbers and (lambda tasks: numbers(tasks, queries))
    try:
        return ValueNumbering(lambda task: dialogue(task)[0].y, problem.tasks)
    except UNCERTIFIABLE:
        return None
