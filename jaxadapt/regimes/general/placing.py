"""Fixed queries worth trying on a family where one real answer singles out any sampled task."""

import itertools
import time
from functools import cached_property
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from jaxadapt.core.region import Region
from jaxadapt.measure.problem import Problem
from jaxadapt.regimes.general.fitting import centre
from jaxadapt.regimes.general.table import Table
from jaxadapt.regimes.indistinguishable.newton import linearised
from jaxadapt.regimes.indistinguishable.oracle import tabulate
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.devices import map_calls, tiles
from jaxadapt.runtime.precision import Precision

_POOL = 256
_DRAWS, _KEPT_DRAWS = 32, 3
_TINY = np.finfo(float).tiny
_RANK = 1e-9
"""A query whose slope is this close to the span of the others adds nothing."""


class Placer:
    """Judges queries on the family's linear approximation at the centre of its tasks.

    There the least-norm fit errs at x by the 1-norm of the slopes that the queries do not explain.
    """

    def __init__(self, problem: Problem, table: Table, smooth: bool, anywhere: bool) -> None:
        """Unless queries may go `anywhere`, they are among the table's candidates."""
        self.problem, self.sample, self.smooth, self.anywhere = (
            problem,
            table.tasks,
            smooth,
            anywhere,
        )
        candidates = table.candidates
        if len(candidates) > _POOL:  # a grid starts with its corners
            spaced = np.linspace(2, len(candidates) - 1, _POOL - 2).astype(int)
            candidates = candidates[[0, 1, *spaced]]
        self.pool = np.unique(candidates, axis=0)
        self.values = tabulate(problem, self.sample, self.pool)
        self.slopes = self._slopes(self.pool)

    def designs(self, budget: int, seed: int, deadline: float) -> list[Floats]:
        """Sets of queries, the most promising first."""
        if budget >= len(self.pool):
            return [self.pool]
        rng = np.random.default_rng(seed)
        draws = (rng.choice(len(self.pool), budget, replace=False) for _ in range(_DRAWS))
        scattered = sorted(draws, key=lambda draw: self._confusion(self.values[:, draw]))
        even = _even_grids(self.problem.domain, budget) if self.anywhere else []
        found = [*even, *(self.pool[draw] for draw in scattered[:_KEPT_DRAWS])]
        found.sort(key=lambda d: self._confusion(tabulate(self.problem, self.sample, d)))
        if self.smooth:
            start = min([*even, self._greedy(budget)], key=self._error)
            placed = [self._exchanged(start, deadline), start]
            found = [*placed, *found] if self.affine else [found[0], *placed, *found]
        return list({design.tobytes(): design for design in found}.values())

    @cached_property
    def affine(self) -> bool:
        """Whether the linear approximation is exact on the sample."""
        tasks = self.problem.tasks
        if not self.smooth:
            return False
        offsets = (self.sample - self.sample[0]) / np.maximum(tasks.upper - tasks.lower, _TINY)
        residual = self.values - self.values[0] - offsets @ self.slopes.T
        return bool(abs(residual).max() <= _RANK * np.ptp(self.values))

    def _confusion(self, answers: Floats) -> float:
        """How far sampled tasks are from the one with the nearest answers, stressing the worst."""
        nearest = np.asarray(KDTree(answers).query(answers, k=2)[1])
        gaps = abs(self.values[nearest[:, 0]] - self.values[nearest[:, 1]]).max(axis=1)
        return float(np.linalg.norm(gaps, 8))

    def _greedy(self, budget: int) -> Floats:
        """Ask where the least is known, again and again."""
        unexplained, chosen = self.slopes, list[int]()
        for _ in range(budget):
            errors = abs(unexplained).sum(axis=1)
            errors[chosen] = -1
            chosen.append(int(errors.argmax()))
            unexplained = self._without(unexplained, unexplained[chosen[-1:]])
        return self.pool[chosen]

    def _exchanged(self, design: Floats, deadline: float) -> Floats:
        """Replace one query at a time by the best of the pool, while that lowers the error."""
        design, asked, record = design.copy(), self._slopes(design), self._error(design)
        noise, idle = _RANK * abs(self.slopes).sum(axis=1).max(), 0
        for index in itertools.cycle(range(len(design))):
            if (idle := idle + 1) > len(design) or record <= noise or time.monotonic() > deadline:
                break
            unexplained = self._without(self.slopes, np.delete(asked, index, axis=0))
            errors = [_worst(self._without(unexplained, row[None])) for row in unexplained]
            if min(errors) < 0.999 * record:
                best, record, idle = np.argmin(errors), min(errors), 0
                design[index], asked[index] = self.pool[best], self.slopes[best]
        return design

    def _error(self, design: Floats) -> float:
        return _worst(self._without(self.slopes, self._slopes(design)))

    def _without(self, slopes: Floats, asked: Floats) -> Floats:
        """`slopes` less their projection onto the span of `asked`."""
        _, sizes, basis = np.linalg.svd(asked, full_matrices=False)
        basis = basis[sizes > _RANK * np.linalg.norm(self.slopes)]
        unexplained: Floats = slopes - slopes @ basis.T @ basis
        return unexplained

    def _slopes(self, points: Floats) -> Floats:
        if not self.smooth:
            return np.zeros((len(points), 0))
        calls = ((centre(self.problem.tasks), tile) for tile in tiles(points, _POOL))
        parts = map_calls(_slopes_at, self.problem, calls, Precision.choose(np.float64))
        return np.concatenate(list(parts))[: len(points)]


def _slopes_at(problem: Problem, task: Any, points: Any) -> Any:
    inspect = linearised(problem.dialogue.answer, problem.tasks, problem.domain, smooth=True)
    return inspect(task, points)[1]


def _worst(unexplained: Floats) -> float:
    return float(abs(unexplained).sum(axis=1).max())


def _even_grids(domain: Region, budget: int) -> list[Floats]:
    """On a line, evenly spaced points with half a step, a whole one or none left at each end."""
    if domain.dim != 1:
        return []
    return [
        domain.from_unit((before + np.arange(budget)[:, None]) / (before + budget - 1 + after))
        for before, after in itertools.product((0.5, 1, 0), repeat=2)
        if before + budget - 1 + after
    ]
