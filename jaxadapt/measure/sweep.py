"""The worst case on a grid of tasks and inputs."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.measure.results import WorstCase
from jaxadapt.measure.snapshots import Snapshots, confirmed
from jaxadapt.runtime.arguments import PyTree, whole_number
from jaxadapt.runtime.clock import no_time_limit
from jaxadapt.solvers.grid import best_pairs
from jaxadapt.solvers.sampling import Grid
from jaxadapt.solvers.search import RUNNERS_UP

MAX_PAIRS = 2**46
MAX_TASK_ERRORS = 2**26


def sweep(
    family: Family,
    learner: Learner,
    tasks: int | PyTree = 4096,
    inputs: int | ArrayLike = 4096,
    *,
    per_task: bool = False,
    seed: int = 0,
    dtype: DTypeLike | None = None,
) -> WorstCase:
    """The largest error on every pair of `tasks` and `inputs`: a lower bound on the worst case.

    Args:
        family: The tasks.
        learner: An `InContext` or an `Agent`.
        tasks: A count, or explicit tasks stacked on a first axis. A count takes all of a finite
            space that fits in it, and otherwise corners and evenly spread points.
        inputs: The same for the inputs.
        per_task: Also give each task's largest error, as `.task_errors` beside `.tasks`.
        seed: Places the evenly spread points.
        dtype: "float32" to sweep in it. The witness is replayed in float64 either way.

    Returns:
        A `WorstCase`, whose `upper` is infinite.

    Raises:
        MeasurementError: An error or an answer is not finite, or a query leaves the domain.
        PrecisionError: `dtype` cannot represent the family or the learner.

    >>> import jaxadapt as ja
    >>> lines = ja.Family(lambda slope, x: slope * x, ja.Box(-1, 2), ja.Box(0, 1))
    >>> sweep(lines, ja.InContext([], lambda context, x: 0.0), tasks=16, inputs=16).lower
    2.0
    """
    snapshots, seed = Snapshots.of(family, learner, dtype), whole_number("seed", seed)
    problem = snapshots.reference
    task_grid = Grid.of("tasks", problem.tasks, tasks, 2 * seed)
    input_grid = Grid.of("inputs", problem.domain, inputs, 2 * seed + 1, any_order=True)
    if (pairs := task_grid.count * input_grid.count) > MAX_PAIRS:
        raise ValueError(f"tasks times inputs is {pairs:,} pairs; the limit is {MAX_PAIRS:,}")
    if per_task and task_grid.count > MAX_TASK_ERRORS:
        raise ValueError(f"per_task holds {MAX_TASK_ERRORS:,} tasks, not {task_grid.count:,}")

    return snapshots.measured(partial(_swept, task_grid, input_grid, per_task))


def _swept(tasks: Grid, inputs: Grid, per_task: bool, snapshots: Snapshots) -> WorstCase:
    task_errors = np.zeros(tasks.count) if per_task else None
    stages, precision = snapshots.working.in_two_stages(), snapshots.precision
    with no_time_limit():
        found = best_pairs(stages, tasks, inputs, RUNNERS_UP, precision, per_outer=task_errors)
    return replace(
        confirmed(snapshots, found, f"a grid of {tasks.count * inputs.count:,} pairs"),
        exhaustive=tasks.complete and inputs.complete,
        task_errors=task_errors,
        tasks=snapshots.reference.tasks.point(tasks.all_rows()) if per_task else None,
    )
