"""The worst case of one learner: a grid, then adversarial search."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from jax.tree_util import Partial
from numpy.typing import DTypeLike

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.measure.problem import Problem
from jaxadapt.measure.results import WorstCase
from jaxadapt.measure.snapshots import NOISE_ULPS, Snapshots, best_witness, confirm
from jaxadapt.measure.sweep import worst_pairs
from jaxadapt.runtime.arguments import whole_number
from jaxadapt.solvers.sampling import Grid
from jaxadapt.solvers.search import Maxima, maximise

_PAIRS = 2**22
_CHEAP_WORK = 2**6
"""A problem that costs no more than this for a pair gets four times the pairs."""
_ENUMERATED = 2**18
"""A finite set of tasks or inputs up to this size is swept whole."""
_EXHAUSTED = 2**24
"""Up to this many pairs in all, every one is tried and there is nothing left to search."""
_MOST_WORK = 2**35
_FEWEST = 64
_STARTS = 32


def worst_case(
    family: Family, learner: Learner, *, seed: int = 0, dtype: DTypeLike | None = None
) -> WorstCase:
    """The largest error found over all tasks and inputs: a lower bound, with its witness.

    >>> import jaxadapt as ja
    >>> hats = ja.Family(lambda c, x: 1 / (1 + 1e6 * (x - c) ** 2), ja.Box(0, 1), ja.Box(0, 1))
    >>> round(worst_case(hats, ja.InContext([], lambda context, x: 0.0)).lower, 6)
    1.0
    """
    snapshots, seed = Snapshots.of(family, learner, dtype), whole_number("seed", seed)
    return snapshots.measured(partial(_searched, seed=seed))


def _searched(snapshots: Snapshots, seed: int) -> WorstCase:
    problem = snapshots.reference
    counts = _grid_counts(problem)
    narrowest = min(tasks for tasks, _ in counts)  # tiles fit it, so all grids share their code
    found, swept = Maxima(np.zeros((0, problem.pairs.dim)), np.zeros(0)), 0
    for task_count, input_count in counts:
        tasks = Grid.spread(problem.tasks, task_count, 2 * seed)
        inputs = Grid.spread(problem.domain, input_count, 2 * seed + 1)
        peaks = Maxima(*worst_pairs(snapshots, tasks, inputs, _STARTS, tile_tasks=narrowest))
        found, swept = found.joined(peaks), swept + tasks.count * inputs.count
        if (exhaustive := tasks.complete and inputs.complete) or peaks.values[0] == math.inf:
            result = best_witness(snapshots, *peaks, f"a grid of {swept:,} pairs")
            return replace(result, exhaustive=exhaustive)

    leader = confirm(problem, found.rows[found.values.argmax()])
    noise = NOISE_ULPS * np.finfo(snapshots.precision.dtype).eps * abs(leader.target)
    rows, errors = maximise(
        Partial(Problem.error, snapshots.working),
        problem.pairs,
        seed=seed,
        starts=found.rows,
        work=problem.work,
        noise=float(noise),
        precision=snapshots.precision,
    )
    return best_witness(snapshots, rows, errors, f"a grid of {swept:,} pairs and a search")


def _grid_counts(problem: Problem) -> list[tuple[int, int]]:
    """How many tasks and inputs each grid has."""
    tasks, inputs = problem.tasks.count, problem.domain.count
    pairs = _PAIRS * (4 if problem.work <= _CHEAP_WORK else 1)
    if tasks and inputs and tasks * inputs <= _EXHAUSTED:
        return [(tasks, inputs)]
    if tasks and tasks <= _ENUMERATED:
        # Many tasks tend to differ in fine detail, so they get as many inputs as is affordable.
        detailed = min(4 * tasks, _MOST_WORK // problem.work_in_a_sweep // tasks)
        return [(tasks, min(max(pairs // tasks, detailed, _FEWEST), 2**20))]
    if inputs and inputs <= _ENUMERATED:
        return [(min(max(pairs // inputs, _FEWEST), 2**16), inputs)]
    # A square grid has few distinct inputs. The second one sees features that are narrow in x.
    return [(math.isqrt(pairs), math.isqrt(pairs)), (_FEWEST, pairs // _FEWEST)]
