"""Bisection on the gap, for either regime and all budgets.

A gap is the largest distance between two tasks left with one context. The error is half of it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from scipy.spatial.distance import cdist

from jaxadapt.regimes.general.table import Table
from jaxadapt.runtime.arguments import Indices
from jaxadapt.runtime.clock import require_time
from jaxadapt.runtime.progress import progress

_AIMS = (1, 1 / 2, 1 / 2, 1 / 8)
"""Where in an open bracket to aim, in turn. The first asks whether the best plan is optimal."""
_TURNS, _FAILURES = 64, 3
"""A round gives a bracket so many attempts, of which so many may run out of steps."""
_SAMPLE_PRECISION = 0.99
"""A sample supports no finer answer, so its brackets count as closed at this ratio."""


class OutOfSteps(Exception):
    """An attempt has spent its allowance."""


class Plan(Protocol):
    @property
    def gap(self) -> float: ...


PlanType = TypeVar("PlanType", bound=Plan)
FoundPlan = TypeVar("FoundPlan", bound=Plan, covariant=True)


class Refutation(NamedTuple):
    """No plan within the budget leaves a gap below `gap`, even among the tasks of `core` alone."""

    gap: float
    core: Indices


class Solver(Protocol[FoundPlan]):
    @property
    def table(self) -> Table: ...

    def greedy(self, budget: int) -> FoundPlan:
        """A good plan."""

    def attempt(self, budget: int, gap: float, effort: int) -> FoundPlan | Refutation:
        """A plan that leaves at most `gap`, or a refutation above it. May raise `OutOfSteps`."""


@dataclass(eq=False)
class Bisection(Generic[PlanType]):
    """By increasing budget: the `best` plan found, and a gap `lower` that no plan beats."""

    solver: Solver[PlanType]
    best: dict[int, PlanType]
    lower: dict[int, float]

    @classmethod
    def greedy(cls, solver: Solver[PlanType], budgets: Sequence[int]) -> "Bisection[PlanType]":
        bisection = cls(solver, {n: solver.greedy(n) for n in budgets}, dict.fromkeys(budgets, 0.0))
        bisection._propagate()
        return bisection

    def narrow(self, effort: int) -> bool:
        """One round of attempts at each open bracket. True if none is left open."""
        table, failures = self.solver.table, Counter[int]()
        # Largest first: of budgets that share an error, it is the one whose refutation serves all.
        attempts = product(range(_TURNS), reversed(self.best))
        for turn, budget in progress(attempts, "general regimes", _TURNS * len(self.best)):
            precision = 1 if table.all_tasks or turn == 0 else _SAMPLE_PRECISION
            lower, enough = self.lower[budget], self.best[budget].gap * precision - table.rounding
            if lower >= enough or failures[budget] == _FAILURES:
                continue
            aim = lower + _AIMS[turn % len(_AIMS)] * (enough - lower)
            try:
                outcome = self.solver.attempt(budget, aim, effort)
            except OutOfSteps:
                failures[budget] += 1
                continue
            if isinstance(outcome, Refutation):
                self.lower[budget] = outcome.gap
            else:
                self.best[budget] = outcome
            self._propagate()
        return all(self.lower[n] >= plan.gap - table.rounding for n, plan in self.best.items())

    def _propagate(self) -> None:
        """A plan serves every larger budget, and a refutation every smaller one."""
        best, lower, neighbours = self.best, self.lower, list(pairwise(self.best))
        for smaller, larger in neighbours:
            best[larger] = min(best[smaller], best[larger], key=lambda plan: plan.gap)
        for smaller, larger in reversed(neighbours):
            lower[smaller] = max(lower[smaller], lower[larger])


def counting_bound(
    table: Table, members: Indices, largest: Indices, budget: int, gap: float
) -> Refutation | None:
    """Refute by pigeonhole, given the largest part that each query leaves, smallest first.

    If every query gets its most common answer, the budget rules out only so many tasks. In a
    packing of two more than that, all further than `gap` from each other, a wide pair is left.
    """
    needed = int((len(members) - largest[:budget]).sum()) + 2
    chosen, nearest, closest = list[int](), np.full(len(members), np.inf), np.inf
    while len(chosen) + len(members) >= needed:
        require_time()
        chosen.append(members[0])
        closest = min(closest, nearest[0])
        if len(chosen) == needed:
            return Refutation(closest, np.array(chosen))
        distances = cdist(table.values[members[:1]], table.values[members], "chebyshev")[0]
        far = distances > gap
        members, nearest = members[far], np.minimum(nearest, distances)[far]
    return None
