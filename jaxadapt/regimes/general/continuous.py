"""Estimates for a family that no table holds, from two-task witnesses against the queries tried."""

import math
import time
from dataclasses import dataclass

import numpy as np

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Family, Lemma
from jaxadapt.core.learners import Agent, InContext
from jaxadapt.measure.problem import Problem
from jaxadapt.regimes.findings import Entrant, Findings
from jaxadapt.regimes.general.exploring import rough_tree
from jaxadapt.regimes.general.fitting import Fit, centre
from jaxadapt.regimes.general.placing import Placer
from jaxadapt.regimes.general.walk import Walk
from jaxadapt.regimes.indistinguishable.climbing import climb
from jaxadapt.regimes.indistinguishable.find import strongest
from jaxadapt.regimes.indistinguishable.grouping import widest_pairs
from jaxadapt.regimes.indistinguishable.oracle import queries_only, say_zero
from jaxadapt.runtime.arguments import Floats

MAX_QUERIES = 64
"""The largest linear system that a fit solves. Larger budgets get that learner and no estimate."""
_TIE = 1e-4


@dataclass(frozen=True, eq=False)
class Estimator:
    family: Family
    problem: Problem
    placer: Placer
    fit: Fit
    seed: int

    def findings(self, budget: int, known: list[Floats], deadline: float) -> Findings:
        """A fit on the best queries tried, `known` among them, and what they cannot see."""
        placed = time.monotonic() * 0.75 + deadline * 0.25
        designs = self.placer.designs(min(budget, MAX_QUERIES), self.seed, placed)
        designs += [design for design in known if len(design) <= MAX_QUERIES]
        best, radius = self._best(designs, None, math.inf, deadline)
        learner = InContext(self.problem.domain.point(best), self.fit)
        findings = Findings([], [Entrant("fixed queries and a fitted task", learner)])
        if not radius or budget > MAX_QUERIES:
            return findings

        tried = f"two tasks with one context, against the best of {len(designs)} sets of queries"
        findings.lemmas.append(Lemma("IC_G", "lower", Bound(radius, Strength.ESTIMATED, tried)))
        # On one task an agent's queries are fixed, and some designs were placed for the centre.
        if self.fit.smooth and not known:
            central = self._best([best, *designs], centre(self.problem.tasks), radius, deadline)[1]
            if central:
                why = f"{tried}, both answering as the central task does"
                bound = Bound(central, Strength.ESTIMATED, why)
                findings.lemmas.append(Lemma("A_G", "lower", bound))
        return findings

    def explorer(self, budget: int, deadline: float) -> Entrant:
        """An agent that asks where the sampled tasks like its own differ most, then fits."""
        pool, values = self.placer.pool, self.placer.values
        depth = min(budget, MAX_QUERIES, len(pool))
        root = rough_tree(values, depth, deadline)
        walk = Walk.of(root, depth, self.problem.domain.point(pool), values)
        return Entrant(
            "a rough tree and a fitted task", Agent(walk.points[0], walk, self.fit, depth)
        )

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
