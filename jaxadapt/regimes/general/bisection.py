"""One loop that narrows every budget's bracket, for either regime, until time runs out.

A gap is the largest distance between two tasks left with one context. The error is half of it.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from scipy.spatial.distance import cdist

from jaxadapt.regimes.general.table import Table
from jaxadapt.runtime.arguments import Indices
from jaxadapt.runtime.progress import progress

_AIMS = (1, 1 / 2, 1 / 2, 1 / 8)
"""Where in an open bracket to aim, in turn. The first asks whether the best plan is optimal."""
_FIRST_SLICE = 0.5
_MAX_TURNS = 400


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
    def greedy(self, budget: int, deadline: float) -> FoundPlan:
        """A good plan, cut short at the deadline."""

    def attempt(self, budget: int, gap: float, deadline: float) -> FoundPlan | Refutation:
        """A plan that leaves at most `gap`, or a refutation above it. May raise `TimeoutError`."""


@dataclass(eq=False)
class Standing(Generic[PlanType]):
    """At one budget, no plan leaves less than `lower`, and `best` is the best found."""

    lower: float
    best: PlanType


class Contest(Generic[PlanType]):
    """The standings of one regime, by increasing budget."""

    def __init__(self, solver: Solver[PlanType], budgets: Sequence[int], deadline: float) -> None:
        self.solver = solver
        self.standings = {n: Standing(0.0, solver.greedy(n, deadline)) for n in sorted(budgets)}
        self._share()

    def narrow(self, budget: int, gap: float, deadline: float) -> None:
        outcome = self.solver.attempt(budget, gap, deadline)
        if isinstance(outcome, Refutation):
            self.standings[budget].lower = outcome.gap
        else:
            self.standings[budget].best = outcome
        self._share()

    def _share(self) -> None:
        """A plan serves every larger budget, and a refutation every smaller one."""
        neighbours = list(pairwise(self.standings.values()))
        for smaller, larger in neighbours:
            larger.best = min(smaller.best, larger.best, key=lambda plan: plan.gap)
        for smaller, larger in reversed(neighbours):
            smaller.lower = max(smaller.lower, larger.lower)


def narrow_all(contests: Sequence[Contest[Any]], table: Table, deadline: float) -> None:
    """Give each open bracket a slice of time in turn. Slices grow while they run out."""
    allowed = _FIRST_SLICE
    for turn in progress(range(_MAX_TURNS), "general regimes"):
        timed_out = False
        # Largest first: of budgets that share an error, it is the one whose refutation serves all.
        for contest, budget in [(c, n) for c in contests for n in reversed(c.standings)]:
            standing = contest.standings[budget]
            # A sample supports no finer answer than a per cent, unless the first turn gives one.
            precision = 1 if table.all_tasks or turn == 0 else 0.99
            enough = standing.best.gap * precision - table.rounding
            if standing.lower >= enough or (now := time.monotonic()) >= deadline:
                continue
            aim = standing.lower + _AIMS[turn % len(_AIMS)] * (enough - standing.lower)
            try:
                contest.narrow(budget, aim, min(now + allowed, deadline))
            except TimeoutError:
                timed_out = True
        allowed *= 1.5 if timed_out else 1


def part_of(deadline: float, share: float) -> float:
    """The moment when this share of the remaining time has passed."""
    now = time.monotonic()
    return now + share * (deadline - now)


def require_time(deadline: float) -> float:
    """The seconds left."""
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def crowd(
    table: Table, members: Indices, largest: Indices, budget: int, gap: float, deadline: float
) -> Refutation | None:
    """Refute by counting, given the largest part that each query leaves, smallest first.

    If every query gets its most common answer, the budget rules out only so many tasks. Among two
    more than that, all further than `gap` from each other, a wide pair is left.
    """
    needed = int((len(members) - largest[:budget]).sum()) + 2
    chosen, nearest, closest = list[int](), np.full(len(members), np.inf), np.inf
    while len(chosen) + len(members) >= needed:
        require_time(deadline)
        chosen.append(members[0])
        closest = min(closest, nearest[0])
        if len(chosen) == needed:
            return Refutation(closest, np.array(chosen))
        distances = cdist(table.values[members[:1]], table.values[members], "chebyshev")[0]
        far = distances > gap
        members, nearest = members[far], np.minimum(nearest, distances)[far]
    return None
