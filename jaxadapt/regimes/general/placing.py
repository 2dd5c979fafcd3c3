"""Fixed queries worth trying on a family where one real answer singles out any sampled task."""

import itertools
import time
from typing import Any

import numpy as np

from jaxadapt.core.region import Region
from jaxadapt.measure.problem import Problem
from jaxadapt.regimes.general.fitting import centre
from jaxadapt.regimes.indistinguishable.newton import linearised
from jaxadapt.regimes.indistinguishable.oracle import tiles
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.devices import map_calls
from jaxadapt.runtime.precision import Precision

_POOL = 256
_RANK = 1e-9
"""A query whose slope is this close to the span of the others adds nothing."""


class Placer:
    """Judges queries on the family's linear approximation at the centre of its tasks.

    There the least-norm fit errs at x by the 1-norm of the slopes that the queries do not explain.
    """

    def __init__(self, problem: Problem, candidates: Floats, smooth: bool, anywhere: bool) -> None:
        """Unless queries may go `anywhere`, they are among `candidates`."""
        self.problem, self.smooth, self.anywhere = problem, smooth, anywhere
        spaced = np.linspace(0, len(candidates) - 1, min(_POOL, len(candidates)))
        self.pool = np.unique(candidates[[*spaced.astype(int), min(1, len(candidates) - 1)]], axis=0)
        self.slopes = self._slopes(self.pool)

    def designs(self, budget: int, seed: int, deadline: float) -> list[Floats]:
        """Sets of queries, the most promising first."""
        if budget >= len(self.pool):
            return [self.pool]
        scattered = self.pool[np.random.default_rng(seed).permutation(len(self.pool))[:budget]]
        even = _even_grids(self.problem.domain, budget) if self.anywhere else []
        if not self.smooth:
            return [*even[:1], scattered]
        starts = sorted([*even, self._greedy(budget)], key=self._error)
        found = [self._exchanged(starts[0], deadline), starts[0], *even[:1], scattered]
        return list({design.tobytes(): design for design in found}.values())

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
        return slopes - slopes @ basis.T @ basis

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
