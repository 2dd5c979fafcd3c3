"""A family's answers in bulk, in float64, and when equal floats are equal answers."""

import copy
import sys
from collections.abc import Callable
from itertools import product
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Context, Learner, require_learner
from jaxadapt.core.spaces import Region
from jaxadapt.measure.problem import Problem, checked_context
from jaxadapt.measure.results import plain
from jaxadapt.measure.snapshots import Snapshots
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.clock import require_time
from jaxadapt.runtime.devices import map_calls, power_of_two, tiles
from jaxadapt.runtime.precision import Precision
from jaxadapt.solvers.objective import MeasurementError
from jaxadapt.solvers.prover.branch_and_bound import UNCERTIFIABLE
from jaxadapt.solvers.prover.value_numbering import Numbered, ValueNumbering

_TILE, _INPUT_TILE, _ROLLOUTS = 2**14, 256, 256
"""The pairs and the inputs in a tile of values, and the tasks in a tile of rollouts."""


def queries_only(family: Family, learner: Learner) -> Problem:
    """A float64 snapshot without the predictor, which no statement about queries depends on."""
    silent = copy.copy(require_learner("learner", learner))
    silent.predict = say_zero
    return Snapshots.of(family, silent, np.float64).reference


def say_zero(context: Context, x: Array) -> float:
    return 0.0


def tabulate(problem: Problem, tasks: Floats, inputs: Floats) -> Floats:
    """The value of each task (down) at each input (across). Both are given as rows."""
    width = _INPUT_TILE
    if len(tasks) > _TILE:  # then filling up the inputs costs more than compiling another shape
        width = min(width, power_of_two(len(inputs)))
    height = _TILE // width
    shared = problem.dialogue.answer, problem.tasks, problem.domain
    calls = product(tiles(tasks, height), tiles(inputs, width))
    blocks = map_calls(_values, shared, calls, Precision.choose(np.float64))
    corners = product(range(0, len(tasks), height), range(0, len(inputs), width))
    values = np.empty((len(tasks), len(inputs)))
    for block, (top, left) in zip(blocks, corners, strict=True):
        require_time()
        place = values[top : top + height, left : left + width]
        place[:] = block[: len(place), : place.shape[1]]
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        task, x = plain(problem.region.point(np.concatenate([tasks[row], inputs[column]])))
        raise MeasurementError(f"on task {task}, the value at x = {x} is {values[row, column]}")
    return values


def answers_of(problem: Problem, tasks: Floats) -> Floats:
    """The answers that each task gives the learner, stacked."""
    calls = zip(tiles(tasks, _ROLLOUTS))
    parts = map_calls(_answers, problem, calls, Precision.choose(np.float64))
    answers = np.empty((len(tasks), problem.dialogue.budget))
    for (part, sound), top in zip(parts, range(0, len(tasks), _ROLLOUTS), strict=True):
        if not sound.all():
            report_fault(problem, tasks[[top + np.argmin(sound)]], problem.domain.lower)
        answers[top : top + _ROLLOUTS] = part[: len(tasks) - top]
    return answers


def report_fault(problem: Problem, tasks: Floats, x: Floats) -> NoReturn:
    """Raise the error that explains why a batch met a fault on one of `tasks`."""
    for task in tasks:
        problem.witness(np.concatenate([task, x]))
    raise MeasurementError(
        f"a batched rollout gave NaN or left the domain on {plain(problem.tasks.point(tasks[0]))}, "
        "though a replay does not. The family or the learner is unstable under rounding there."
    )


def _values(
    shared: tuple[Callable[..., Array], Region, Region], tasks: Array, inputs: Array
) -> Array:
    answer, task_region, domain = shared

    def value(task: Array, x: Array) -> Array:
        return answer(task_region.point(task), domain.point(x))

    return jax.vmap(jax.vmap(value, (None, 0)), (0, None))(tasks, inputs)


def _answers(problem: Problem, tasks: Array) -> tuple[Array, Array]:
    def gather(task: Array) -> tuple[Array, Array]:
        context, outcome = checked_context(
            problem.dialogue, problem.domain, problem.tasks.point(task)
        )
        return context.y, outcome.sound

    return jax.vmap(gather)(tasks)


ROUNDING = 2.0**-44
"""Answers this close, as a share of the family's largest value, differ by rounding at most."""


def rounding_of(*values: Any) -> float:
    """The largest difference that rounding explains among numbers of this size."""
    largest = max(float(np.max(np.abs(value), initial=0)) for value in values)
    return max(ROUNDING * largest, 2 * sys.float_info.min)  # XLA reads a subnormal as 0


def answer_numbering(problem: Problem) -> Callable[[Floats, Floats], Numbered] | None:
    """A number for each task (down) and query (across), equal only for equal real answers.

    None if `certify` cannot read the family.
    """
    try:
        numbering = ValueNumbering(lambda pair: problem.dialogue.answer(*pair), problem.region)
    except UNCERTIFIABLE:
        return None

    def numbers(tasks: Floats, queries: Floats) -> Numbered:
        pairs = np.hstack([tasks.repeat(len(queries), axis=0), np.tile(queries, (len(tasks), 1))])
        return Numbered(*(array.reshape(len(tasks), -1) for array in numbering(pairs)))

    return numbers


def context_numbering(problem: Problem) -> Callable[[Floats], Numbered] | None:
    """The same for the answers that the learner gets from each task."""
    dialogue = problem.dialogue
    if dialogue.next_point is None:
        numbers, queries = answer_numbering(problem), dialogue.opening.reshape(dialogue.budget, -1)
        return numbers and (lambda tasks: numbers(tasks, queries))
    try:
        return ValueNumbering(lambda task: dialogue(task)[0].y, problem.tasks)
    except UNCERTIFIABLE:
        return None
