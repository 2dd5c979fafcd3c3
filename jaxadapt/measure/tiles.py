"""The compiled step of a sweep: a tile of tasks against a run of input tiles."""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxadapt.core.region import Region
from jaxadapt.core.rollout import Dialogue
from jaxadapt.measure.kernels import Kernel, kernel_for
from jaxadapt.measure.kernels.footprint import Footprint
from jaxadapt.measure.problem import Problem, checked_context
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.runtime.tracing import Traced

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
