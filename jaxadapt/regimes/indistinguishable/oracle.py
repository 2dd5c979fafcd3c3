"""A family's values and contexts in bulk, in float64, with every fault reported."""

import copy
from typing import Any, NoReturn

import jax
import numpy as np

from jaxadapt.core.context import Context
from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner, require_learner
from jaxadapt.measure.problem import Problem, checked_context
from jaxadapt.measure.results import MeasurementError, plain
from jaxadapt.measure.snapshots import Snapshots
from jaxadapt.measure.witness import confirm
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.devices import map_calls, tiles
from jaxadapt.runtime.precision import Precision

_TASK_TILE, _INPUT_TILE = 64, 256


def queries_only(family: Family, learner: Learner) -> Problem:
    """A float64 snapshot without the predictor, which no statement about queries depends on."""
    silent = copy.copy(require_learner("learner", learner))
    silent.predict = say_zero
    return Snapshots.of(family, silent, np.float64).reference


def say_zero(context: Context, x: Any) -> float:
    return 0.0


def tabulate(problem: Problem, tasks: Floats, inputs: Floats) -> Floats:
    """The value of each task (down) at each input (across). Both are given as rows."""
    down, across = tiles(tasks, _TASK_TILE), tiles(inputs, _INPUT_TILE)
    shared = problem.dialogue.answer, problem.tasks, problem.domain
    calls = ((task_tile, input_tile) for task_tile in down for input_tile in across)
    blocks = map_calls(_values, shared, calls, Precision.choose(np.float64))
    values = np.block([[next(blocks) for _ in across] for _ in down])[: len(tasks), : len(inputs)]
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        task, x = plain(problem.pairs.point(np.concatenate([tasks[row], inputs[column]])))
        raise MeasurementError(f"on task {task}, the value at x = {x} is {values[row, column]}")
    return values


def contexts(problem: Problem, tasks: Floats) -> Context:
    """The context of each task, stacked."""
    calls = ((tile,) for tile in tiles(tasks, 4 * _TASK_TILE))
    parts = map_calls(_contexts, problem, calls, Precision.choose(np.float64))
    points, answers, sound = (np.concatenate(p)[: len(tasks)] for p in zip(*parts, strict=True))
    if not sound.all():
        report_fault(problem, tasks[[np.argmin(sound)]], problem.domain.lower)
    return Context(points, answers)


def report_fault(problem: Problem, tasks: Floats, x: Floats) -> NoReturn:
    """Raise the error that explains why a batch met a fault on one of `tasks`."""
    for task in tasks:
        confirm(problem, np.concatenate([task, x]))
    raise MeasurementError(
        f"a batched rollout gave NaN or left the domain on {plain(problem.tasks.point(tasks[0]))}, "
        "though a replay does not. The family or the learner is unstable under rounding there."
    )


def _values(shared: Any, tasks: Any, inputs: Any) -> Any:
    answer, task_region, domain = shared

    def value(task: Any, x: Any) -> Any:
        return answer(task_region.point(task), domain.point(x))

    return jax.vmap(jax.vmap(value, (None, 0)), (0, None))(tasks, inputs)


def _contexts(problem: Problem, tasks: Any) -> Any:
    def gather(task: Any) -> Any:
        context, sound = checked_context(
            problem.dialogue, problem.domain, problem.tasks.point(task)
        )
        return *context, sound

    return jax.vmap(gather)(tasks)
