"""Fixed queries: the fewest that tell apart every wide pair of tasks, a hitting set."""

import time
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from jaxadapt.measure.grid import Indices
from jaxadapt.regimes.general.narrowing import Refutation, crowd, require_time
from jaxadapt.regimes.general.table import Table

_COMPARISONS = 2**26
"""The work that one round may spend on choosing pairs."""
_PARTNERS, _NEW_PAIRS = 8, 2**11
_INFEASIBLE = 2


class Design(NamedTuple):
    """Queries, the groups of tasks that they leave with one context, and each group's gap."""

    queries: tuple[int, ...]
    groups: list[Indices]
    gaps: list[float]

    @property
    def gap(self) -> float:
        return max(self.gaps)


class DesignSolver:
    """Pairs enter the integer programme only once a design has missed them, and stay for all budgets."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._pairs: dict[tuple[int, int], float] = {}
        self._greedy = [self._design(())]
        self._largest = table.ranked(table.everyone, table.every_query)[1]

    def greedy(self, budget: int, deadline: float) -> Design:
        """Keep adding the query that divides the widest group most evenly."""
        table = self.table
        while len(self._greedy) <= budget and time.monotonic() < deadline:
            design = self._greedy[-1]
            widest = max(zip(design.gaps, design.groups, strict=True), key=lambda g: (g[0], len(g[1])))
            if not len(ranked := table.ranked(widest[1], table.every_query)[0]):
                break
            self._greedy.append(self._extended(design, ranked[0]))
        return self._greedy[: budget + 1][-1]

    def attempt(self, budget: int, gap: float, deadline: float) -> Design | Refutation:
        if refutation := crowd(self.table, self.table.everyone, self._largest, budget, gap, deadline):
            return refutation
        design = self._greedy[: budget + 1][-1]
        while design.gap > gap:
            require_time(deadline)
            self._learn_from(design, gap)
            wide = {pair: width for pair, width in self._pairs.items() if width > gap}
            pairs = np.array(list(wide))
            if (queries := self._hitting_set(pairs, budget, deadline)) is None:
                return Refutation(min(wide.values()), np.unique(pairs))
            design = self._design(tuple(queries))
        return design

    def _hitting_set(self, pairs: Indices, budget: int, deadline: float) -> Indices | None:
        """At most `budget` queries such that each pair answers one differently, if there are any."""
        labels = self.table.labels
        separates = labels[pairs[:, 0]] != labels[pairs[:, 1]]
        if _packing(separates, budget) > budget:
            return None
        if len(cover := _greedy_cover(separates, budget)) <= budget:
            return cover
        ones, matrix = np.ones(separates.shape[1]), csr_array(separates, dtype=float)
        result = milp(
            ones,
            integrality=np.ones(len(ones), int),
            bounds=Bounds(0, 1),
            constraints=[LinearConstraint(matrix, lb=1), LinearConstraint(ones, ub=budget)],
            # Any set within the budget will do; the objective only steers the search.
            options={"time_limit": require_time(deadline), "mip_rel_gap": 1},
        )
        if result.status == _INFEASIBLE:
            return None
        if result.x is None:
            raise TimeoutError
        return np.flatnonzero(result.x > 0.5)

    def _learn_from(self, design: Design, gap: float) -> None:
        """Add wide pairs that `design` misses. Those that the fewest queries separate teach most."""
        table = self.table
        missed = [g for g, width in zip(design.groups, design.gaps, strict=True) if width > gap]
        tasks, columns = sum(map(len, missed)), table.values.shape[1] + len(table.queries)
        for group in missed:
            affordable = min(_COMPARISONS // columns, _NEW_PAIRS * len(group) // _PARTNERS) // tasks
            spaced = group[:: -(-len(group) // max(affordable, 1))]
            anchors = np.union1d(spaced, table.widest(group)[1])
            distances = cdist(table.values[anchors], table.values[group], "chebyshev")
            labels = table.labels[group].take(table.dividing(group, table.every_query), axis=1)
            for anchor, row in zip(anchors, distances, strict=True):
                if len(far := np.flatnonzero(row > gap)):
                    counts = (labels[far] != labels[np.searchsorted(group, anchor)]).sum(axis=1)
                    for partner in far[counts <= 1.25 * counts.min()][:_PARTNERS]:
                        one, other = sorted((anchor, group[partner]))
                        self._pairs[one, other] = row[partner]

    def _design(self, queries: tuple[int, ...]) -> Design:
        table = self.table
        context = np.unique(table.labels[:, queries], axis=0, return_inverse=True)[1]
        order = np.argsort(context, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(context[order])) + 1)
        return Design(queries, groups, [table.widest(group)[0] for group in groups])

    def _extended(self, design: Design, query: int) -> Design:
        table, sizes = self.table, np.array([len(group) for group in design.groups])
        labels, starts = table.labels[np.concatenate(design.groups), query], np.cumsum(sizes) - sizes
        divided = np.maximum.reduceat(labels, starts) > np.minimum.reduceat(labels, starts)
        parts = [p for group in compress(design.groups, divided) for p in table.parts(group, query)]
        return Design(
            (*design.queries, query),
            [*compress(design.groups, ~divided), *parts],
            [*compress(design.gaps, ~divided), *(table.widest(part)[0] for part in parts)],
        )


def _packing(separates: NDArray[np.bool_], budget: int) -> int:
    """A number of pairs that each need a query of their own; past `budget` if one has none."""
    used, count = np.zeros(separates.shape[1], bool), 0
    for row in separates[np.argsort(separates.sum(axis=1), kind="stable")]:
        if not row.any():
            return budget + 1
        if not used[row].any():
            used, count = used | row, count + 1
    return count


def _greedy_cover(separates: NDArray[np.bool_], budget: int) -> Indices:
    """Take the query that separates the most pairs, until all are or the budget is passed."""
    counts, left, cover = separates.sum(axis=0), np.ones(len(separates), bool), list[int]()
    while left.any() and len(cover) <= budget:
        cover.append(int(counts.argmax()))
        settled = left & separates[:, cover[-1]]
        counts, left = counts - separates[settled].sum(axis=0), left & ~settled
    return np.array(cover)
