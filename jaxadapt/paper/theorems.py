"""Theorems 4.1 to 4.3, part by part, read off the brackets of the paper's four scenarios."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxadapt.core.family import Family
from jaxadapt.core.learners import InContext
from jaxadapt.core.spaces import Region
from jaxadapt.paper.address_spike import AddressSpike
from jaxadapt.paper.claims import Check, Claim, error_at_least, error_below, related
from jaxadapt.paper.cubical_path import CubicalPath
from jaxadapt.paper.hard import HardFunction, hard_for
from jaxadapt.paper.pointed_value import PointedValue
from jaxadapt.paper.single import SingleTask
from jaxadapt.regimes.compare import compare
from jaxadapt.regimes.comparison import PROOF_SLACK, Comparison, Relation, learner_title
from jaxadapt.regimes.two_tasks import indistinguishable
from jaxadapt.runtime.clock import OutOfTime
from jaxadapt.solvers.sampling import Grid


@dataclass(frozen=True, eq=False)
class Scenario:
    """A family with its four brackets.

    Attributes:
        name: Such as "cubical path".
        family: The tasks.
        comparison: What `compare` gave, with a weight budget.
        general: How IC_G compares with A_G.
        realizable: How IC_R compares with A_R.

    >>> Scenario("one task", SingleTask(), compare(SingleTask(), 1, 16)).realizable.title
    'IC_R = A_R (proved)'
    """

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


def theorems_on(scenario: Scenario) -> list[Claim]:
    """The claims that a scenario bears on."""
    family, comparison = scenario.family, scenario.comparison
    if isinstance(family, CubicalPath):
        return list(_cubical_path(family, comparison))
    if isinstance(family, PointedValue):
        return list(_pointed_value(family, comparison))
    if isinstance(family, AddressSpike):
        return list(_address_spike(family, comparison))
    if not isinstance(family, SingleTask):
        return []
    return [
        Claim.under(
            {f"m >= {family.net.size}": (comparison.weights or 0) >= family.net.size},
            "No advantage",
            "On one task that fits in m weights, IC_G = A_G and IC_R = A_R.",
            related(comparison, "IC_R", "=", "A_R"),
            related(comparison, "IC_G", "=", "A_G"),
        )
    ]


def _cubical_path(family: CubicalPath, comparison: Comparison) -> Iterator[Claim]:
    enough, too_few = (
        family.cubes.children * family.depth,
        family.cubes.children ** (family.depth - 1),
    )
    agent = {
        f"N >= 2^d L = {enough}": comparison.queries >= enough,
        "that m holds the agent": comparison.queries < enough or _fits(comparison, "path agent"),
    }
    sparse = {f"N < 2^(d(L-1)) = {too_few}": comparison.queries < too_few}
    yield Claim.under(
        agent,
        "Theorem 4.1(i)",
        "A realizable agent with 2^d L queries reconstructs every path.",
        *_exact(comparison, "A_R", "path agent"),
    )
    yield Claim.under(
        sparse,
        "Theorem 4.1(ii)",
        "Fewer than 2^(d(L-1)) fixed queries leave an error of at least 1/2.",
        error_at_least(comparison, "IC_G", 0.5),
        _two_tasks(family, comparison.queries),
    )
    yield Claim.under(
        agent | sparse,
        "Theorem 4.1",
        "On the cubical path, IC_G < A_G and IC_R < A_R.",
        related(comparison, "IC_R", "<", "A_R"),
        related(comparison, "IC_G", "<", "A_G"),
    )


def _pointed_value(family: PointedValue, comparison: Comparison) -> Iterator[Claim]:
    budget = _budget_of(family.queries, comparison)
    hard = budget | {"that g is hard for m": _is_hard(family.hard, comparison.weights, 1)}
    smallest = 9 * family.queries - 5
    large = budget | {f"m >= {smallest}": (comparison.weights or 0) >= smallest}
    for part, regime, kind in (("i", "IC_G", "in-context"), ("ii", "A_G", "agentic")):
        yield Claim.under(
            budget,
            f"Theorem 4.2({part})",
            f"A general {kind} learner reconstructs every task.",
            *_exact(comparison, regime, "reader of the nodes"),
        )
    yield Claim.under(
        hard,
        "Theorem 4.2(iii)",
        "Every realizable in-context learner errs by at least 1/2.",
        error_at_least(comparison, "IC_R", 0.5),
    )
    yield Claim.under(
        large,
        "Theorem 4.2(iv)",
        "At the same m, a realizable agent errs by less than 1/2.",
        error_below(comparison, "A_R", 0.5),
        _measured_below(comparison, "value agent", 0.5),
    )
    yield Claim.under(
        hard | large,
        "Theorem 4.2",
        "On the pointed value, IC_G = A_G and IC_R < A_R.",
        related(comparison, "IC_R", "<", "A_R"),
        related(comparison, "IC_G", "=", "A_G"),
    )


def _address_spike(family: AddressSpike, comparison: Comparison) -> Iterator[Claim]:
    budget = _budget_of(family.queries, comparison)
    chain_hard = _is_hard(family.hard, comparison.weights, family.queries - 1)
    repaired = budget | {
        "that g is hard along s_1 for N - 1 chained networks of size m": chain_hard
    }
    yield Claim.under(
        budget,
        "Theorem 4.3(i)",
        "A general agent reconstructs every task.",
        *_exact(comparison, "A_G", "address agent"),
    )
    yield Claim.under(
        budget,
        "Theorem 4.3(ii)",
        "Every in-context learner errs by at least 1/2.",
        error_at_least(comparison, "IC_G", 0.5),
        _two_tasks(family, comparison.queries),
    )
    yield Claim.under(
        repaired,
        "Theorem 4.3(iii), repaired",
        "If g is hard along s = (t, 0, ..., 0) for N - 1 chained networks, every realizable agent "
        "errs by at least 1/2.",
        error_at_least(comparison, "A_R", 0.5),
    )
    yield Claim.under(
        repaired,
        "Theorem 4.3, repaired",
        "On the address spike with such a g, IC_G < A_G and IC_R = A_R.",
        related(comparison, "IC_R", "=", "A_R"),
        related(comparison, "IC_G", "<", "A_G"),
    )


def _budget_of(hats: int, comparison: Comparison) -> dict[str, bool]:
    if comparison.queries < 3:
        return {"N >= 3": False}
    return {f"that N is the number of hats, {hats},": comparison.queries == hats}


def _is_hard(hard: object, weights: int | None, chained: int) -> bool:
    return isinstance(hard, HardFunction) and bool(hard.certificate(weights or 0, chained=chained))


def _fits(comparison: Comparison, name: str) -> bool:
    """A learner that there was no time for fails its check, not this hypothesis."""
    if name not in comparison.measured:
        return comparison.cut_short
    size = comparison.measured[name][0].size
    return size is not None and size <= (comparison.weights or 0)


def _exact(comparison: Comparison, regime: str, name: str) -> tuple[Check, Check]:
    """The regime's error is 0 up to rounding, and so is that of the learner from the proof."""
    rounding = PROOF_SLACK * (comparison.scale or 1)
    return error_below(comparison, regime, rounding), _measured_below(comparison, name, rounding)


def _measured_below(comparison: Comparison, name: str, error: float) -> Check:
    learner, result = comparison.measured.get(name, (None, None))
    if comparison.cut_short and (result is None or result.cut_short):
        return Check.guard(False, f"time ran out before the {name} was measured; raise seconds")
    if learner is None or result is None:
        return Check.guard(False, f"the {name} does not fit these budgets")
    found = f"the {learner_title(name, learner)} measures {result.lower:.6g}"
    return Check.guard(result.lower < error, found)


def _two_tasks(family: Family, queries: int) -> Check:
    """The lower bound at work on one set of evenly spread queries."""
    domain, count = Region.of(family.domain), min(queries, 4096)
    points = domain.point(Grid.spread(domain, count).all_rows()) if count else np.zeros(0)
    try:
        pair = indistinguishable(family, InContext(points, lambda context, x: 0.0))
    except OutOfTime:
        return Check.guard(False, "time ran out before two tasks were found; raise seconds")
    found = f"{count} evenly spread queries confuse two tasks that force {pair.lower_bound}"
    return Check.guard(pair.lower >= 0.5, found)
