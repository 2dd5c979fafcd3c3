"""Estimates for a family that no table holds, from two-task witnesses against the queries tried."""

import math
import time

import numpy as np

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Family, Lemma
from jaxadapt.core.learners import Agent, InContext
from jaxadapt.measure.problem import Problem
from jaxadapt.regimes.findings import Entrant, Findings
from jaxadapt.regimes.general.exploring import rough_tree
from jaxadapt.regimes.general.fitting import Fit, centre
from jaxadapt.regimes.general.narrowing import part_of
from jaxadapt.regimes.general.placing import Placer
from jaxadapt.regimes.general.table import Table
from jaxadapt.regimes.general.walk import Walk
from jaxadapt.regimes.indistinguishable.climbing import climb
from jaxadapt.regimes.indistinguishable.find import strongest
from jaxadapt.regimes.indistinguishable.grouping import widest_pairs
from jaxadapt.regimes.indistinguishable.newton import has_gradient
from jaxadapt.regimes.indistinguishable.oracle import queries_only, say_zero
from jaxadapt.runtime.arguments import Floats

MAX_QUERIES = 64
"""The largest linear system that a fit solves. Larger budgets get that learner and no estimate."""
_TIE = 1e-4


class Estimator:
    """Learners that fit a task to their answers, and the pairs of tasks that their queries miss."""

    def __init__(
        self, family: Family, problem: Problem, table: Table, *, anywhere: bool, seed: int
    ) -> None:
        self.family, self.problem, self.seed = family, problem, seed
        self.smooth = has_gradient(problem)
        self.placer = Placer(problem, table, self.smooth, anywhere)
        self.fit = Fit(family, table.tasks[:0] if self.placer.affine else table.tasks, self.smooth)

    def fixed(self, budget: int, known: Floats | None, deadline: float) -> Findings:
        """A fit on the best queries tried, `known` among them, and estimates of both lower ends."""
        designs = self.placer.designs(min(budget, MAX_QUERIES), self.seed, part_of(deadline, 0.25))
        if known is not None and len(known) <= MAX_QUERIES:
            designs.append(known)
        best, radius = designs[0], None
        if budget <= MAX_QUERIES:
            best, radius = self._best(designs, None, math.inf, deadline)
        learner = InContext(self.problem.domain.point(best), self.fit)
        findings = Findings([], [Entrant("fixed queries and a fitted task", learner)])
        if not radius:
            return findings

        why = f"two tasks with one context, against the best of {len(designs)} sets of queries"
        findings.lemmas.append(Lemma("IC_G", "lower", Bound(radius, Strength.ESTIMATED, why)))
        # On the central task an agent's queries are fixed, and some designs were placed for it.
        # In an affine family any pair can be shifted to straddle that task, so it needs no search.
        if not self.placer.affine:
            if not self.smooth or known is not None:
                return findings
            radius = self._best([best, *designs], centre(self.problem.tasks), radius, deadline)[1]
        if radius:
            why += ", both answering as the central task does"
            findings.lemmas.append(Lemma("A_G", "lower", Bound(radius, Strength.ESTIMATED, why)))
        return findings

    def adaptive(self, budget: int, deadline: float) -> Entrant:
        """An agent that asks where the sampled tasks like its own differ most, then fits."""
        pool, values = self.placer.pool, self.placer.values
        depth = min(budget, MAX_QUERIES, len(pool))
        root = rough_tree(values, depth, deadline)
        walk = Walk.of(root, depth, self.problem.domain.point(pool), values)
        agent = Agent(walk.points[0], walk, self.fit, depth)
        return Entrant("a rough tree and a fitted task", agent)

    def _best(
        self, designs: list[Floats], around: Floats | None, record: float, deadline: float
    ) -> tuple[Floats, float | None]:
        """The design that leaves the least half-gap, and that half-gap unless time ran out.

        A search stops once it shows that its design is no better than the `record`.
        """
        best = designs[0]
        for design in designs:
            if not record:
                break
            if time.monotonic() > deadline:
                return best, None
            problem = queries_only(
                self.family, InContext(self.problem.domain.point(design), say_zero)
            )
            if around is None:
                starts = widest_pairs(problem, self.seed).trials
            else:
                starts = np.concatenate([around, around, problem.domain.lower])[None]
            enough = 2 * record * (1 - _TIE)
            found = climb(
                problem, starts, self.seed, around=around, enough=enough, deadline=deadline
            )
            if found.gap[0] < enough and time.monotonic() <= deadline:
                best, record = design, strongest(problem, found).lower
        return best, record if time.monotonic() <= deadline or not record else None
