"""The worst case on a grid of tasks and inputs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.core.rollout import Dialogue
from jaxadapt.core.spaces import Region
from jaxadapt.measure.kernels import Kernel, kernel_for
from jaxadapt.measure.kernels.networks import Footprint
from jaxadapt.measure.problem import Problem, checked_context
from jaxadapt.measure.results import WorstCase
from jaxadapt.measure.snapshots import CANDIDATES, Snapshots, best_witness
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.runtime.arguments import Floats, whole_number
from jaxadapt.runtime.devices import map_calls
from jaxadapt.runtime.progress import progress
from jaxadapt.runtime.tracing import Traced
from jaxadapt.solvers.sampling import Grid

_CPU_TILE = 2**14
"""Numbers in a tile's widest array. A CPU wants them in cache, an accelerator wants many."""
_ACCELERATOR_TILE = 2**24
_FEWEST_PAIRS = 256
"""Matrix products need this many, so a wide kernel gets them unless it is very wide."""
_TILES_IN_A_CALL = 256
_NUMBERS_IN_A_CALL = 2**20


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Kernels:
    """A problem with kernels in place of its predictor and its family."""

    dialogue: Dialogue
    tasks: Region
    domain: Region
    prediction: Kernel
    target: Kernel

    @classmethod
    def of(cls, problem: Problem) -> "Kernels":
        functions = problem.predictor, cast(Traced, problem.dialogue.answer)
        kernels = (kernel_for(function, problem.domain.dim) for function in functions)
        return cls(problem.dialogue, problem.tasks, problem.domain, *kernels)

    @property
    def footprint(self) -> Footprint:
        prediction, target, dialogue = (
            self.prediction.footprint,
            self.target.footprint,
            self.dialogue,
        )
        rollout = max(
            self.tasks.dim,
            dialogue.budget * (self.domain.dim + 1),
            len(dialogue.opening) * target.pair,
            _width(dialogue.next_point),
        )
        return Footprint(*map(max, prediction, target, (1, rollout, max(self.domain.dim, 1))))


@dataclass(frozen=True)
class Tiling:
    """How many tasks and inputs a tile has, and how many tiles of inputs one call can take."""

    tasks: int
    inputs: int
    tiles: int

    @classmethod
    def of(cls, kernels: Kernels, tasks: int, inputs: int, platform: str) -> "Tiling":
        """Sizes are powers of two, so that grids of about one size share their compiled code."""
        width, task_width, input_width = map(_power_of_two, kernels.footprint)
        pairs = (_CPU_TILE if platform == "cpu" else _ACCELERATOR_TILE) // width
        pairs = max(pairs, min(_FEWEST_PAIRS, _ACCELERATOR_TILE // 4 // width), 1)
        # Few inputs and many tasks: a narrow slab of inputs leaves most gadgets idle.
        most_tasks = max(pairs // min(_power_of_two(inputs), 32), min(pairs, 32))
        tile_tasks = 1 if tasks < 8 else min(_power_of_two(tasks), most_tasks, 2**12)
        # What reads only the task, or only the input, may be far wider than what a pair needs.
        tile_tasks = min(tile_tasks, max(_ACCELERATOR_TILE // task_width, 1))
        tile_inputs = min(pairs // tile_tasks, max(pairs // 8, 256), _power_of_two(inputs))
        tile_inputs = min(tile_inputs, max(_ACCELERATOR_TILE // input_width, 1))
        tiles = _NUMBERS_IN_A_CALL // (tile_inputs * max(kernels.domain.dim, 1))
        return cls(tile_tasks, tile_inputs, min(max(tiles, 1), _TILES_IN_A_CALL))


def worst_inputs(
    kernels: Kernels, task_rows: Any, input_tiles: Any, filled: Any
) -> tuple[Any, Any]:
    """Each task's largest error on the first `filled` tiles, and the first input that has it.

    A fault of any kind reads as infinity: XLA's reductions may drop a NaN.
    """
    tasks, points = len(task_rows), kernels.tasks.point(task_rows)
    roll_out = partial(checked_context, kernels.dialogue, kernels.domain)
    contexts, sound = jax.vmap(roll_out, axis_size=tasks)(points)
    of_contexts, of_tasks = kernels.prediction.per_task(contexts), kernels.target.per_task(points)
    shape = (input_tiles.shape[1], tasks)

    def errors_on(tile: Any) -> Any:
        inputs = kernels.domain.point(input_tiles[tile])
        predicted = kernels.prediction.per_pair(of_contexts, inputs)
        errors = abs(predicted - kernels.target.per_pair(of_tasks, inputs))
        return jnp.broadcast_to(jnp.where(errors == errors, errors, jnp.inf), shape)

    def recorded(tile: Any, errors: Any, largest: Any, where: Any) -> tuple[Any, Any]:
        """Elementwise; reducing once at the end is much cheaper than in every tile."""
        return jnp.maximum(errors, largest), jnp.where(errors > largest, tile, where)

    def visit(tile: Any, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        # Errors are recorded a step late. Otherwise XLA computes them once for each of their uses.
        return errors_on(tile), *recorded(tile - 1, *state)

    start = jnp.full(shape, -1.0), jnp.full(shape, -1.0), jnp.zeros(shape, jnp.int32)
    largest, where = recorded(filled - 1, *jax.lax.fori_loop(jnp.int32(0), filled, visit, start))
    worst = largest.max(axis=0)
    index = where * shape[0] + jnp.arange(shape[0], dtype=jnp.int32)[:, None]
    first = jnp.where(largest == worst, index, 2**31 - 1).min(axis=0)
    return jnp.where(sound, worst, jnp.inf), first


def _width(query: Any) -> int:
    """The largest value that a query map, or a stack of networks, computes for one task."""
    if isinstance(query, Traced):
        return query.program.footprint(slice(len(query.captured), None))
    nodes = jax.tree.leaves(query, is_leaf=lambda node: isinstance(node, ReluNet))
    nets = [node for node in nodes if isinstance(node, ReluNet)]
    return max((bias.shape[-1] for net in nets for _, bias in net.layers), default=1)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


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
