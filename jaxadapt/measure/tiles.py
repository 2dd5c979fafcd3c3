"""The compiled step of a sweep: a tile of tasks against a run of input tiles."""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxadapt.core.region import Region
from jaxadapt.core.rollout import Dialogue
from jaxadapt.measure.kernels import Kernel, kernel_for
from jaxadapt.measure.problem import Problem, checked_context
from jaxadapt.runtime.tracing import Traced

_TILE_PAIRS = {"cpu": 2**14}
"""Pairs in a tile, by platform: a CPU wants its cache, an accelerator its many threads."""
_ACCELERATOR_TILE_PAIRS = 2**22
_WIDEST_UNSHRUNK = 16
"""A kernel that holds more numbers than this for a pair gets a tile that much smaller."""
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


@dataclass(frozen=True)
class Tiling:
    """How many tasks and inputs a tile has, and how many tiles of inputs one call can take."""

    tasks: int
    inputs: int
    tiles: int

    @classmethod
    def of(cls, kernels: Kernels, tasks: int, inputs: int, platform: str) -> "Tiling":
        """Sizes are powers of two, so that grids of about one size share their compiled code."""
        footprint = max(kernels.prediction.footprint, kernels.target.footprint)
        pairs = _TILE_PAIRS.get(platform, _ACCELERATOR_TILE_PAIRS)
        pairs = max(pairs // _power_of_two(-(-footprint // _WIDEST_UNSHRUNK)), 1)
        most_tasks = max(pairs // min(_power_of_two(inputs), 32), min(pairs, 32))
        tile_tasks = 1 if tasks < 8 else min(_power_of_two(tasks), most_tasks, 2**12)
        tile_inputs = min(pairs // tile_tasks, max(pairs // 8, 1), _power_of_two(inputs))
        numbers = tile_inputs * max(kernels.domain.dim, 1)
        return cls(
            tile_tasks, tile_inputs, min(max(_NUMBERS_IN_A_CALL // numbers, 1), _TILES_IN_A_CALL)
        )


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

    def visit(tile: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        largest, where = state
        inputs = kernels.domain.point(input_tiles[tile])
        predicted = kernels.prediction.per_pair(of_contexts, inputs)
        errors = abs(predicted - kernels.target.per_pair(of_tasks, inputs))
        errors = jnp.broadcast_to(jnp.where(errors == errors, errors, jnp.inf), shape)
        # Reducing once at the end, not in every tile, keeps this loop purely elementwise.
        errors = jax.lax.optimization_barrier(errors)
        return jnp.maximum(errors, largest), jnp.where(errors > largest, tile, where)

    start = jnp.full(shape, -1.0), jnp.zeros(shape, jnp.int32)
    largest, where = jax.lax.fori_loop(jnp.int32(0), filled, visit, start)
    worst = largest.max(axis=0)
    index = where * shape[0] + jnp.arange(shape[0], dtype=jnp.int32)[:, None]
    first = jnp.where(largest == worst, index, jnp.iinfo(jnp.int32).max).min(axis=0)
    return jnp.where(sound, worst, jnp.inf), first


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
