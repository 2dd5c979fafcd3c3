"""The cubical-path family, equation (6)."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Family, Lemma, Lookalikes, RegimeName
from jaxadapt.core.learners import Agent, Learner
from jaxadapt.core.spaces import Box, Integers
from jaxadapt.paper.constant import midrange_lemma
from jaxadapt.paper.path import adversary, learners
from jaxadapt.paper.path.cubes import Cubes
from jaxadapt.runtime.arguments import number_between, whole_number
from jaxadapt.runtime.precision import require_bits


class CubicalPath(Family):
    """The sum of the bumps on `depth` nested dyadic cubes in [0, 1]^dim.

    A task is `depth` child indices, where bit i selects the upper half of axis i.

    >>> float(CubicalPath(dim=1, depth=2)([0, 1], [0.375]))
    2.0
    """

    def __init__(self, dim: int, depth: int, eta: float = 0.25) -> None:
        self.dim, self.depth = whole_number("dim", dim, 1, 24), whole_number("depth", depth, 1, 52)
        self.eta = number_between("eta", eta, 0, 0.5)
        self.cubes = Cubes(self.dim, self.depth, self.eta)
        unit_cube = Box(np.zeros(self.dim), np.ones(self.dim))
        super().__init__(self._sum_of_bumps, Integers(self.cubes.children, self.depth), unit_cube)

    def _sum_of_bumps(self, path: Any, x: Any) -> Any:
        require_bits(x, self.depth, repr(self))
        centres = self.cubes.centres(path)
        return sum(self.cubes.bump(n + 1, centres[n], x) for n in range(self.depth))

    def adversary(self, learner: Learner) -> Lookalikes | None:
        return adversary.lookalikes(self, self.cubes, learner)

    def known_learners(self, queries: int, weights: int | None) -> Mapping[str, Learner]:
        """The agent that finds the most levels, and if that is too large, the best that fits."""
        levels = self.cubes.levels_found(queries, adaptive=True)
        known: dict[str, Learner] = {}
        designs = [(False, self.depth)] * (queries >= self.cubes.children * self.depth)
        for frugal, found in designs + [(True, found) for found in range(levels, 0, -1)]:
            if not (agent := learners.buildable_agent(self.cubes, found, frugal=frugal)):
                continue
            fits = weights is None or (agent.size or 0) <= weights
            if fits or not known:
                known[f"frugal agent for {found} levels" if frugal else "path agent"] = agent
            if fits:
                break
        return known

    def lemmas(self, queries: int, weights: int | None) -> Iterable[Lemma]:
        yield midrange_lemma(self.dim, highest=self.depth)
        regimes: dict[RegimeName, bool] = {"IC_G": False, "A_G": True}
        for regime, adaptive in regimes.items():
            lower, upper = self.cubes.best_error(queries, adaptive=adaptive)
            levels = self.cubes.levels_found(queries, adaptive=adaptive)
            reason = (
                f"the staircase: {queries} {'adaptive' if adaptive else 'fixed'} queries "
                f"determine {levels} of {self.depth} levels"
            )
            build = learners.staircase_agent if adaptive else learners.covering_learner
            learner = build(self.cubes, levels)
            yield Lemma(regime, "lower", Bound(lower, Strength.PROVED, reason))
            yield Lemma(regime, "upper", Bound(upper, Strength.PROVED, reason), learner)

    def __repr__(self) -> str:
        return f"CubicalPath(dim={self.dim}, depth={self.depth}, eta={self.eta})"


def path_agent(family: CubicalPath, *, frugal: bool = False) -> Agent:
    """Theorem 4.1(i): exact with 2^d L queries, or, if `frugal`, with (2^d - 1) L."""
    if not isinstance(family, CubicalPath):
        raise TypeError(f"family must be a CubicalPath, got {family!r}")
    return learners.descending_agent(family.cubes, family.depth, frugal=frugal)
