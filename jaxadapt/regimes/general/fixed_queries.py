"""Fixed queries: the fewest that tell apart every wide pair of tasks, a hitting set."""

from collections.abc import Iterator
from functools import cached_property
from itertools import compress, repeat
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from jaxadapt.regimes.general.bisection import OutOfSteps, Refutation, counting_bound
from jaxadapt.regimes.general.table import Table, distinct_columns
from jaxadapt.runtime.arguments import Indices, Mask
from jaxadapt.runtime.clock import require_time, seconds_left

_NEW_ENTRIES = 2**12
_INFEASIBLE = 2
_PROGRAMS, _NODES = 64, 64
"""An attempt of least effort may solve so many integer programs, of so many nodes each."""


def hitting_set(rows: Mask, active: Mask, budget: int, limits: Iterator[int]) -> Indices | None:
    """At most `budget` columns, or None if the `active` rows alone need more.

    Lazy constraints: HiGHS is slow on long rows and most rows are redundant, so a row joins
    `active`, which is changed in place, only once a solution has missed it. Each program takes
    its node limit from `limits`.
    """
    sizes, columns = rows.sum(axis=1), np.zeros(0, np.int64)
    while len(missed := np.flatnonzero(~rows[:, columns].any(axis=1))):
        missed = missed[np.argsort(sizes[missed], kind="stable")]
        active[missed[np.cumsum(sizes[missed]) <= _NEW_ENTRIES]] = True
        apart = missed[_disjoint(rows[missed])]
        active[apart] = True
        if len(apart) > budget or (found := _solved(rows[active], budget, limits)) is None:
            return None
        columns = found
    return columns


def _disjoint(rows: Mask) -> list[int]:
    """Rows that share no column, so that each needs one of its own."""
    used, chosen = np.zeros(rows.shape[1], bool), []
    for index, row in enumerate(rows):
        if not (used & row).any():
            used |= row
            chosen.append(index)
    return chosen


def _solved(rows: Mask, budget: int, limits: Iterator[int]) -> Indices | None:
    require_time()
    if (nodes := next(limits, None)) is None:
        raise OutOfSteps
    columns = distinct_columns(rows)
    ones = np.ones(len(columns))
    hits = LinearConstraint(csr_array(rows[:, columns], dtype=float), lb=1)
    result = milp(
        ones,
        integrality=ones.astype(int),
        bounds=Bounds(0, 1),
        constraints=[hits, LinearConstraint(ones, ub=budget)],
        # Any set within the budget will do; the objective only steers the search.
        options={"time_limit": seconds_left(), "node_limit": nodes, "mip_rel_gap": 1},
    )
    require_time()
    if result.status == _INFEASIBLE:
        return None
    if result.x is None:
        raise OutOfSteps
    return columns[result.x > 0.5]


_COMPARISONS = 2**26
"""The work that one round may spend on choosing pairs."""
_PARTNERS, _NEW_PAIRS = 8, 2**11


class Design(NamedTuple):
    """Queries, the groups of tasks that they leave with one context, and each group's gap."""

    queries: tuple[int, ...]
    groups: list[Indices]
    gaps: list[float]

    @property
    def gap(self) -> float:
        return max(self.gaps)


class DesignSolver:
    """Constraint generation: a pair is listed once a design misses it, and serves every budget."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._pairs: dict[tuple[int, int], float] = {}
        self._greedy = [Design((), [table.everyone], [table.diameter])]

    @cached_property
    def _largest(self) -> Indices:
        return self.table.ranked(self.table.everyone, self.table.every_query)[1]

    def greedy(self, budget: int) -> Design:
        """Keep adding the query that divides the widest group most evenly."""
        table = self.table
        while len(self._greedy) <= budget:
            require_time()
            design = self._greedy[-1]
            widest = max(
                zip(design.gaps, design.groups, strict=True), key=lambda g: (g[0], len(g[1]))
            )
            if not len(ranked := table.ranked(widest[1], table.every_query)[0]):
                break
            self._greedy.append(self._extended(design, ranked[0]))
        return self._greedy[: budget + 1][-1]

    def attempt(self, budget: int, gap: float, effort: int) -> Design | Refutation:
        table = self.table
        if refutation := counting_bound(table, table.everyone, self._largest, budget, gap):
            return refutation
        labels, design = table.labels, self._greedy[: budget + 1][-1]
        active, limits = np.zeros(0, bool), repeat(effort * _NODES, effort * _PROGRAMS)
        while design.gap > gap:
            self._learn_from(design, gap)
            wide = {pair: width for pair, width in self._pairs.items() if width > gap}
            pairs, widths = np.array(list(wide)), np.array(list(wide.values()))
            active = np.pad(active, (0, len(pairs) - len(active)))
            separates = labels[pairs[:, 0]] != labels[pairs[:, 1]]
            if (queries := hitting_set(separates, active, budget, limits)) is None:
                return Refutation(widths[active].min(), np.unique(pairs[active]))
            design = self._design(tuple(queries))
        return design

    def _learn_from(self, design: Design, gap: float) -> None:
        """Add wide pairs that `design` misses. Those that few queries separate teach most."""
        table = self.table
        missed = [g for g, width in zip(design.groups, design.gaps, strict=True) if width > gap]
        tasks, columns = sum(map(len, missed)), table.values.shape[1] + len(table.queries)
        for group in missed:
            require_time()
            affordable = min(_COMPARISONS // columns, _NEW_PAIRS * len(group) // _PARTNERS) // tasks
            spaced = group[:: -(-len(group) // max(affordable, 1))]
            anchors = np.union1d(spaced, table.widest(group)[1])
            distances = cdist(table.values[anchors], table.values[group], "chebyshev")
            labels = table.labels[group].take(table.dividing(group, table.every_query), axis=1)
            for anchor, row in zip(anchors, distances, strict=True):
                if len(far := np.flatnonzero(row > gap)):
                    counts = (labels[far] != labels[np.searchsorted(group, anchor)]).sum(axis=1)
                    for partner in far[counts == counts.min()][:_PARTNERS]:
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
        labels, starts = (
            table.labels[np.concatenate(design.groups), query],
            np.cumsum(sizes) - sizes,
        )
        divided = np.maximum.reduceat(labels, starts) > np.minimum.reduceat(labels, starts)
        parts = [p for group in compress(design.groups, divided) for p in table.parts(group, query)]
        return Design(
            (*design.queries, query),
            [*compress(design.groups, ~divided), *parts],
            [*compress(design.gaps, ~divided), *(table.widest(part)[0] for part in parts)],
        )
