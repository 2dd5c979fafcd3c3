"""Inputs where each task is highest and lowest, which a grid only comes near."""

from typing import Any

import jax
import numpy as np

from jaxadapt.measure.problem import Problem
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.devices import map_calls, tiles
from jaxadapt.runtime.precision import Precision

_ROUNDS, _TRIES, _TILE = 48, 32, 128
_SHRINK = 0.6


def peaks(problem: Problem, tasks: Floats, inputs: Floats, values: Floats, seed: int) -> Floats:
    """Zoom in from each task's extremes on the grid `inputs`, where it has `values`."""
    domain, rng = problem.domain, np.random.default_rng(seed)
    rows = np.hstack([np.repeat([[1], [-1]], len(tasks), axis=0), np.vstack([tasks, tasks])])
    best = inputs[np.concatenate([values.argmax(axis=1), values.argmin(axis=1)])]
    reach = 2 * (domain.upper - domain.lower) * len(inputs) ** (-1 / domain.dim)
    shrinking = _SHRINK ** np.arange(_ROUNDS)[:, None, None]
    steps = reach * shrinking * rng.uniform(-1, 1, (_ROUNDS, _TRIES, domain.dim))
    steps[:, 0] = 0  # standing still comes first, so it wins a tie
    calls = zip(tiles(rows, _TILE), tiles(best, _TILE), strict=True)
    found = map_calls(_zoom, (problem, steps), calls, Precision.choose(np.float64))
    return domain.nearest(np.concatenate(list(found))[: len(rows)])


def _zoom(shared: tuple[Problem, Any], rows: Any, starts: Any) -> Any:
    problem, steps = shared
    tasks, domain = problem.tasks, problem.domain

    def zoom(row: Any, start: Any) -> Any:
        def height(x: Any) -> Any:
            return row[0] * problem.dialogue.answer(tasks.point(row[1:]), domain.point(x))

        def advance(x: Any, moves: Any) -> tuple[Any, None]:
            tries = (x + moves).clip(domain.lower, domain.upper)
            return tries[jax.vmap(height)(tries).argmax()], None

        return jax.lax.scan(advance, start, steps)[0]

    return jax.vmap(zoom)(rows, starts)
