"""The worst case on a grid of tasks and inputs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.measure.grid import Grid
from jaxadapt.measure.results import WorstCase
from jaxadapt.measure.snapshots import Snapshots
from jaxadapt.measure.tiles import Kernels, Tiling, worst_inputs
from jaxadapt.measure.witness import CANDIDATES, best_witness
from jaxadapt.runtime.arguments import Floats, whole_number
from jaxadapt.runtime.devices import map_calls
from jaxadapt.runtime.progress import progress

MAX_PAIRS = 2**46
MAX_TASK_ERRORS = 2**26


class Peaks(NamedTuple):
    """Tasks, each with its worst input, as positions in their grids."""

    errors: np.ndarray
    tasks: np.ndarray
    inputs: np.ndarray


def sweep(
    family: Family,
    learner: Learner,
    tasks: Any = 4096,
    inputs: Any = 4096,
    *,
    per_task: bool = False,
    seed: int = 0,
    dtype: DTypeLike | None = None,
) -> WorstCase:
    """The largest error on every pair of `tasks` and `inputs`: a lower bound on the worst case.

    Each is a count, or explicit points stacked on a first axis. A count takes all of a finite
    space that fits in it, and otherwise corners and evenly spread points, placed by `seed`.
    With `per_task`, the result's `task_errors` holds the largest error of each of its `tasks`.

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
    rows, errors = worst_pairs(snapshots, tasks, inputs, CANDIDATES, task_errors=task_errors)
    source = f"a grid of {tasks.count * inputs.count:,} pairs"
    result = best_witness(snapshots, rows, errors, source)
    result = replace(result, exhaustive=tasks.complete and inputs.complete)
    if not per_task:
        return result
    stacked = snapshots.reference.tasks.point(tasks.all_rows())
    return replace(result, task_errors=task_errors, tasks=stacked)


def worst_pairs(
    snapshots: Snapshots,
    tasks: Grid,
    inputs: Grid,
    keep: int,
    *,
    task_errors: Floats | None = None,
    tile_tasks: int | None = None,
) -> tuple[Floats, Floats]:
    """The `keep` worst pairs as rows, worst first, and their errors. Stops at the first fault."""
    kept = Peaks(np.zeros(0), np.zeros(0, np.int64), np.zeros(0, np.int64))
    for peaks in _stream(snapshots, tasks, inputs, tile_tasks or tasks.count):
        if task_errors is not None:
            task_errors[peaks.tasks] = np.maximum(task_errors[peaks.tasks], peaks.errors)
        if len(kept.errors) == keep and peaks.errors.max() < kept.errors[-1]:
            continue
        merged = Peaks(*map(np.concatenate, zip(kept, peaks, strict=True)))
        # Ties go to the earliest pair, so the answer does not depend on tiles or devices.
        order = np.lexsort((merged.inputs, merged.tasks, -merged.errors))[:keep]
        kept = Peaks(*(column[order] for column in merged))
        if kept.errors[0] == np.inf:
            break
    return np.hstack([tasks.at(kept.tasks), inputs.at(kept.inputs)]), kept.errors


def _stream(snapshots: Snapshots, tasks: Grid, inputs: Grid, tile_tasks: int) -> Iterator[Peaks]:
    precision, kernels = snapshots.precision, Kernels.of(snapshots.working)
    tiling = Tiling.of(kernels, tile_tasks, inputs.count, precision.device.platform)
    run = tiling.tiles * tiling.inputs
    task_starts, input_starts = range(0, tasks.count, tiling.tasks), range(0, inputs.count, run)

    def calls() -> Iterator[tuple[Any, ...]]:
        for start in input_starts:
            filled = min(tiling.tiles, -(-(inputs.count - start) // tiling.inputs))
            tiles = np.zeros((tiling.tiles, tiling.inputs, kernels.domain.dim))
            rows = inputs.rows(start, start + filled * tiling.inputs)
            tiles[:filled] = rows.reshape(tiles[:filled].shape)
            for first in task_starts:
                yield tasks.rows(first, first + tiling.tasks), tiles, np.int32(filled)

    starts = ((first, start) for start in input_starts for first in task_starts)
    results = map_calls(worst_inputs, kernels, calls(), precision)
    counted = progress(results, "sweep", len(input_starts) * len(task_starts))
    for (errors, where), (first, start) in zip(counted, starts, strict=True):
        real = min(tiling.tasks, tasks.count - first)
        yield Peaks(errors[:real], first + np.arange(real), start + where[:real].astype(np.int64))
