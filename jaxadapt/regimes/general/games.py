"""Both general regimes played on a table, and what the outcome says about the family."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Family, Lemma, RegimeName
from jaxadapt.core.learners import InContext, Learner
from jaxadapt.measure.certify import UNCERTIFIABLE, certify
from jaxadapt.regimes.findings import Entrant, Findings
from jaxadapt.regimes.general.designs import Design, DesignSolver
from jaxadapt.regimes.general.lookup import Midrange, design_learner, tree_learner
from jaxadapt.regimes.general.narrowing import Contest, narrow_all, part_of
from jaxadapt.regimes.general.table import Table
from jaxadapt.regimes.general.trees import Tree, TreeSolver
from jaxadapt.regimes.indistinguishable.oracle import say_zero

_GRACE = 0.25
"""The seconds that each greedy plan gets even after the deadline."""
_FINITENESS = 5.0
"""The seconds for a proof that the family is finite, which mostly takes a single box."""
_RAGGED = 1.05
"""A sample's extremes are this ragged, so a smaller gain on it is no gain."""


class Games:
    """Making one plays them."""

    def __init__(self, family: Family, table: Table, budgets: list[int], deadline: float) -> None:
        self.family, self.table = family, table

        def greedy_deadline(share: float) -> float:
            return max(part_of(deadline, share), time.monotonic() + _GRACE)

        self.trees: Contest[Tree] = Contest(TreeSolver(table), budgets, greedy_deadline(0.4))
        designs = DesignSolver(table)
        self.designs: Contest[Design] = Contest(designs, budgets, greedy_deadline(0.7))
        self.no_queries = designs.greedy(0, deadline)
        narrow_all([self.trees, self.designs], table, deadline)

    def report(self, findings: dict[int, Findings], deadline: float) -> None:
        """Add to `findings`. Budgets that share a plan share its entrant."""
        regimes: list[tuple[RegimeName, str, Contest[Any], Callable[..., Any]]] = [
            ("IC_G", "a hitting set", self.designs, design_learner),
            ("A_G", "a decision tree", self.trees, tree_learner),
        ]
        for regime, name, contest, build in regimes:
            plan = entrant = None
            for budget, standing in contest.standings.items():
                if standing.lower:
                    bound = self._lower(standing.lower, budget)
                    findings[budget].lemmas.append(Lemma(regime, "lower", bound))
                if not self.table.all_tasks and standing.best.gap * _RAGGED >= self.no_queries.gap:
                    continue  # the blind learner is as good on the sample, and safer off it
                if entrant is None or standing.best is not plan:
                    plan = standing.best
                    learner, predict = build(self.family, self.table, plan)
                    error = self._upper(plan.gap, learner, predict, deadline)
                    entrant = Entrant(name, learner, error)
                findings[budget].entrants.append(entrant)

    def blind(self) -> Entrant:
        """A wrong guess at a jump costs the whole jump, and asking nothing only half of it."""
        values = self.table.values
        if np.ptp(values) > _RAGGED * self.no_queries.gap:
            learner = design_learner(self.family, self.table, self.no_queries)[0]
            return Entrant("the midrange of all tasks", learner)
        middle = values.min() / 2 + values.max() / 2
        return Entrant("a constant", InContext([], lambda context, x: middle))

    def _lower(self, gap: float, budget: int) -> Bound:
        """What no learner can do on some of the tasks, none can do on all of them."""
        table = self.table
        sure = budget == 0 or (table.all_queries and table.exact)
        queries = "all" if table.all_queries else f"{len(table.candidates):,} candidate"
        tasks = f"all {len(table.tasks):,}" if table.all_tasks else f"{len(table.tasks):,} sampled"
        why = f"an exhaustive search over {queries} queries, on {tasks} tasks"
        return Bound(gap / 2, Strength.NUMERICAL if sure else Strength.ESTIMATED, why)

    def _upper(
        self, gap: float, learner: Learner, predict: Midrange, deadline: float
    ) -> Bound | None:
        """The plan's error, if the table settles it and the learner does follow the plan."""
        table = self.table
        identifies = len(predict.walk.leaves) == len(table.tasks)
        settled = table.all_tasks and (identifies or table.all_inputs)
        if not settled or time.monotonic() > deadline or not predict.follows_plan(table, learner):
            return None
        if identifies:
            doubt = "" if table.all_inputs else self._doubt_of_values
            strength = Strength.ESTIMATED if doubt else Strength.NUMERICAL
            return Bound(0, strength, f"it identifies every task{doubt}")
        if gap <= table.rounding and not table.exact:  # floats may have absorbed a difference
            gap += table.rounding
        return Bound(gap / 2, Strength.NUMERICAL, "it was checked on every task and input")

    @cached_property
    def _doubt_of_values(self) -> str:
        """Why a task may lack a value between the table's inputs, or nothing if none does."""
        try:
            result = certify(self.family, InContext([], say_zero), tol=1e300, seconds=_FINITENESS)
        except UNCERTIFIABLE as error:
            return f", but its values are not proved finite: {error}"
        return "" if result.upper < np.inf else ", but its values are not proved finite"
