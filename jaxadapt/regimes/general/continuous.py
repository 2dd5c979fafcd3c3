"""Estimates for a family that no table holds, from two-task witnesses against the queries tried."""

import time
from dataclasses import dataclass

import numpy as np

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Family, Lemma
from jaxadapt.core.learners import Agent, InContext
from jaxadapt.measure.problem import Problem
from jaxadapt.regimes.findings import Entrant, Findings
from jaxadapt.regimes.general.fitting import Fit, centre
from jaxadapt.regimes.general.placing import Placer
from jaxadapt.regimes.indistinguishable.climbing import climb
from jaxadapt.regimes.indistinguishable.find import searched, strongest
from jaxadapt.regimes.indistinguishable.oracle import queries_only, say_zero, tabulate
from jaxadapt.regimes.general.walk import Walk
from jaxadapt.regimes.general.exploring import rough_tree
from jaxadapt.runtime.arguments import Floats

MAX_QUERIES = 64
"""A fit solves a linear system of this size. Larger budgets get the same learner, and no estimate."""


@dataclass(frozen=True, eq=False)
class Estimator:
    family: Family
    problem: Problem
    placer: Placer
    fit: Fit
    seed: int

    def findings(self, budget: int, known: list[Floats], deadline: float) -> Findings:
        """A fit on the best queries tried, `known` among them, and what those queries cannot see."""
        placed = time.monotonic() * 0.75 + deadline * 0.25
        designs = self.placer.designs(min(budget, MAX_QUERIES), self.seed, placed)
        designs += [design for design in known if len(design) <= MAX_QUERIES]
        radii = self._radii(designs, None, deadline)
        # A search cut short understates its radius, and one never run may have had the least.
        settled = time.monotonic() <= deadline or min(radii, default=1) == 0
        finished = radii if settled else radii[:-1]
        best = designs[int(np.argmin(finished)) if finished else 0]
        learner = InContext(self.problem.domain.point(best), self.fit)
        findings = Findings([], [Entrant("fixed queries and a fitted task", learner)])
        if not settled or budget > MAX_QUERIES or not min(radii):
            return findings

        tried = f"two tasks with one context, against the best of {len(designs)} sets of queries"
        findings.lemmas.append(Lemma("IC_G", "lower", Bound(min(radii), Strength.ESTIMATED, tried)))
        if self.fit.smooth and not known:
            # On one task an agent's queries are fixed, and the first design is placed for this one.
            central = self._radii(designs, centre(self.problem.tasks), deadline)
            if len(central) == len(designs) and min(central):
                why = f"{tried}, both answering as the central task does"
                bound = Bound(min(*central, *radii), Strength.ESTIMATED, why)
                findings.lemmas.append(Lemma("A_G", "lower", bound))
        return findings

    def explorer(self, budget: int, deadline: float) -> Entrant:
        """An agent that asks where the sampled tasks like its own differ most, then fits."""
        pool, depth = self.placer.pool, min(budget, MAX_QUERIES, len(self.placer.pool))
        values = tabulate(self.problem, self.fit.sample, pool)
        root = rough_tree(values, depth, deadline)
        walk = Walk.of(root, depth, self.problem.domain.point(pool), values)
        return Entrant("a rough tree and a fitted task", Agent(walk.points[0], walk, self.fit, depth))

    def _radii(self, designs: list[Floats], around: Floats | None, deadline: float) -> list[float]:
        """Half the widest gap that each design leaves, until one leaves none or time runs out."""
        radii: list[float] = []
        for design in designs:
            if 0 in radii or time.monotonic() > deadline:
                break
            opening = design.reshape(len(design), *self.family.domain.shape)
            problem = queries_only(self.family, InContext(opening, say_zero))
            if around is None:
                pair = searched(problem, self.seed, deadline=deadline)
            else:
                start = np.concatenate([around, around, problem.domain.lower])[None]
                found = climb(problem, start, self.seed, around=around, deadline=deadline)
                pair = strongest(problem, found)
            radii.append(pair.lower)
        return radii
