"""The paper's four scenarios, at budgets where its theorems apply unless others are given."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxadapt.core.family import Family
from jaxadapt.paper.hard import hard_for
from jaxadapt.paper.hats.address import AddressSpike
from jaxadapt.paper.hats.value import PointedValue
from jaxadapt.paper.path.family import CubicalPath
from jaxadapt.paper.single import SingleTask
from jaxadapt.regimes.compare import compare
from jaxadapt.regimes.comparison import Comparison, Relation


@dataclass(frozen=True, eq=False)
class Scenario:
    """A family with its four brackets."""

    name: str
    family: Family
    comparison: Comparison

    @property
    def general(self) -> Relation:
        return self.comparison.relation("IC_G", "A_G")

    @property
    def realizable(self) -> Relation:
        return self.comparison.relation("IC_R", "A_R")


@dataclass(frozen=True, eq=False)
class Setting:
    """A family and the budgets to compare it at. One m serves both realizable regimes."""

    name: str
    family: Family
    queries: int
    weights: int

    def measured(self, *, seconds: float, seed: int) -> Scenario:
        comparison = compare(self.family, self.queries, self.weights, seconds=seconds, seed=seed)
        return Scenario(self.name, self.family, comparison)


def no_advantage(queries: int | None, weights: int | None, _: CubicalPath) -> Setting:
    return Setting("no advantage", SingleTask(), 1 if queries is None else queries, weights or 16)


def cubical_path(queries: int | None, weights: int | None, family: CubicalPath) -> Setting:
    queries = family.cubes.children * family.depth if queries is None else queries
    if weights is None:
        agents = family.known_learners(queries, None).values()
        weights = max([family.dim, *(agent.size or 0 for agent in agents)])
    return Setting("cubical path", family, queries, weights)


def pointed_value(queries: int | None, weights: int | None, _: CubicalPath) -> Setting:
    queries = 3 if queries is None else queries
    weights = weights or max(131, 9 * queries - 5)
    family = PointedValue(max(queries, 3), hard_for(weights))
    return Setting("pointed value", family, queries, weights)


def address_spike(queries: int | None, weights: int | None, _: CubicalPath) -> Setting:
    """The address is hard for the whole unrolled agent, which repairs Theorem 4.3(iii)."""
    queries, weights = 4 if queries is None else queries, weights or 31
    hats = max(queries, 3)
    family = AddressSpike(hats, hard_for(weights, chained=hats - 1))
    return Setting("address spike", family, queries, weights)


SETTINGS: dict[str, Callable[[int | None, int | None, CubicalPath], Setting]] = {
    "no-advantage": no_advantage,
    "cubical-path": cubical_path,
    "pointed-value": pointed_value,
    "address-spike": address_spike,
}
