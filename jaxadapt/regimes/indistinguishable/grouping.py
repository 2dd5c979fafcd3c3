"""Tasks sorted by their contexts, and the widest pair in each group. No pair is ever listed."""

from typing import NamedTuple

import numpy as np

from jaxadapt.measure.grid import Grid, Indices
from jaxadapt.measure.problem import Problem
from jaxadapt.regimes.indistinguishable.oracle import answers_of, tabulate
from jaxadapt.regimes.indistinguishable.rounding import rounding_of
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.progress import progress

_NUMBERS = 2**25
"""The most answers or task coordinates held at once."""
_MOST_TASKS = 2**20
_SAMPLE = 2**11
_VALUES, _EXHAUSTIVE_VALUES, _SLAB = 2**22, 2**28, 2**22
_PAIRS = 8


class Grouped(NamedTuple):
    """Trials (a task's row, another's, an input's) whose tasks gave one context."""

    trials: Floats
    exhaustive: bool
    """Whether every task was compared at every input."""
    largest_gap: float


def widest_pairs(problem: Problem, seed: int) -> Grouped:
    """Group all tasks if they are few enough, else a sample."""
    fitting = min(_MOST_TASKS, _NUMBERS // max(problem.dialogue.budget, problem.tasks.dim, 1))
    count = fitting if (problem.tasks.count or np.inf) <= fitting else _SAMPLE
    grid = Grid.spread(problem.tasks, count, 2 * seed)
    tasks = grid.all_rows()
    answers = answers_of(problem, tasks)  # equal answers lead to equal queries
    rounding = rounding_of(answers.min(initial=0), answers.max(initial=0))
    exact, near = groups_of(answers, 0), groups_of(answers, rounding)
    del answers  # to make room for the values

    whole_domain = grid.complete and len(tasks) * (problem.domain.count or np.inf) <= (
        _EXHAUSTIVE_VALUES
    )
    count = _EXHAUSTIVE_VALUES if whole_domain else min(max(_VALUES // len(tasks), 64), 2**16)
    inputs = Grid.spread(problem.domain, count, 2 * seed + 1)

    trials, gap = _widest(problem, tasks, exact, inputs)
    if near.max() < exact.max():
        near_trials, gap = _widest(problem, tasks, near, inputs)
        trials = np.vstack([trials, near_trials])
    return Grouped(trials, grid.complete and inputs.complete, gap)


def groups_of(answers: Floats, tolerance: float) -> Indices:
    """A number for each row, shared by the rows that agree in every column."""
    groups = np.zeros(len(answers), np.int64)
    for column in answers.T:
        order = np.lexsort((column, groups))
        breaks = (np.diff(groups[order]) > 0) | (np.diff(column[order]) > tolerance)
        groups[order] = np.concatenate([[0], np.cumsum(breaks)])
    return groups


def _widest(problem: Problem, tasks: Floats, groups: Indices, inputs: Grid) -> tuple[Floats, float]:
    """One trial from each of the groups that spread most at some input, and the largest spread."""
    crowded = np.flatnonzero(np.bincount(groups)[groups] > 1)
    if not len(crowded):
        return np.concatenate([tasks[0], tasks[0], problem.domain.lower])[None], 0.0
    crowded = crowded[np.argsort(groups[crowded], kind="stable")]
    tasks, starts = tasks[crowded], np.unique(groups[crowded], return_index=True)[1]

    gaps, where = np.zeros(len(starts)), np.zeros(len(starts), np.int64)
    step = 1 << (_SLAB // len(tasks)).bit_length() - 1  # a power of two fills its tiles
    for start in progress(range(0, inputs.count, step), "groups"):
        values = tabulate(problem, tasks, inputs.rows(start, min(start + step, inputs.count)))
        spread = np.maximum.reduceat(values, starts) - np.minimum.reduceat(values, starts)
        widest = spread.max(axis=1)
        where = np.where(widest > gaps, start + spread.argmax(axis=1), where)
        gaps = np.maximum(gaps, widest)

    trials, stops = [], np.append(starts[1:], len(tasks))
    for group in np.argsort(-gaps, kind="stable")[:_PAIRS]:
        members, x = tasks[starts[group] : stops[group]], inputs.at(where[[group]])
        order = np.argsort(tabulate(problem, members, x)[:, 0], kind="stable")
        trials.append(np.concatenate([members[order[-1]], members[order[0]], x[0]]))
    return np.array(trials), float(gaps.max())
