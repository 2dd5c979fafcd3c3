"""The tasks and inputs that each seed trains on, steered toward its own worst errors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxadapt.runtime.arguments import Floats

_TASKS, _WITNESSES = 256, 32
_INPUTS, _FEWEST_INPUTS, _INPUT_ENTRIES = 32, 8, 512  # fewer inputs for a task if each is large


@dataclass(frozen=True, eq=False)
class Pool:
    """`tasks` (seeds, tasks, dim) and their `inputs` (seeds, tasks, inputs, dim), in unit cubes."""

    tasks: Floats
    inputs: Floats

    @classmethod
    def random(cls, rng: np.random.Generator, seeds: int, task_dim: int, dim: int) -> "Pool":
        """The same uniform sample for every seed, so that their errors compare."""
        count = min(_INPUTS, max(_FEWEST_INPUTS, _INPUT_ENTRIES // dim))
        tasks, inputs = rng.random((1, _TASKS, task_dim)), rng.random((1, _TASKS, count, dim))
        return cls(tasks.repeat(seeds, axis=0), inputs.repeat(seeds, axis=0))

    def successor(self, rng: np.random.Generator, errors: Any) -> "Pool":
        """The worst pairs, neighbours of theirs, and a new sample: one step of a random search."""
        seeds, _, task_dim = self.tasks.shape
        pool = Pool.random(rng, seeds, task_dim, self.inputs.shape[-1])
        seed = np.arange(seeds)[:, None]
        worst = np.argsort(-errors.max(axis=-1), kind="stable")[:, :_WITNESSES]
        tasks = self.tasks[seed, worst]
        x = self.inputs[seed, worst, errors[seed, worst].argmax(axis=-1)]

        pool.tasks[:, : 2 * _WITNESSES] = np.concatenate([tasks, _nudged(rng, tasks)], axis=1)
        half = self.inputs.shape[2] // 2
        around = np.tile(x[:, :, None], (1, 2, half, 1))
        pool.inputs[:, : 2 * _WITNESSES, :half] = _nudged(rng, around)
        pool.inputs[:, :_WITNESSES, 0] = x
        return pool


def draw(
    rng: np.random.Generator, errors: Any, focus: float, tasks: int, inputs: int
) -> tuple[Any, Any]:
    """Indices into a pool: `tasks` for each seed, and `inputs` for each of the pool's tasks.

    A share `focus` of them goes in proportion to the squared error, and the rest evenly.
    """
    chosen = _systematic(rng, errors.max(axis=-1), focus, tasks)
    return chosen[:, rng.permutation(tasks)], _systematic(rng, errors, focus, inputs)


def _systematic(rng: np.random.Generator, errors: Any, focus: float, count: int) -> Any:
    """`count` indices along the last axis, at evenly spaced points of their distribution."""
    size = errors.shape[-1]
    squares = np.square(errors, dtype=np.float64) + 1e-30
    shares = focus * squares / squares.sum(axis=-1, keepdims=True) + (1 - focus) / size
    reached = (count * shares.cumsum(axis=-1) + rng.random((*errors.shape[:-1], 1))).astype(int)
    reached[..., -1] = count
    repeats = np.diff(np.minimum(reached, count), prepend=0)
    indices = np.broadcast_to(np.arange(size), errors.shape)
    return np.repeat(indices.ravel(), repeats.ravel()).reshape(*errors.shape[:-1], count)


def _nudged(rng: np.random.Generator, points: Floats) -> Floats:
    """Random moves of every scale from 0.2 down to 0.002."""
    scales = 0.2 * 0.01 ** rng.random((*points.shape[1:-1], 1))
    return np.clip(points + scales * rng.normal(size=points.shape[1:]), 0, 1)
