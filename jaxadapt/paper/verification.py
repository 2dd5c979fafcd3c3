"""The main job: the four scenarios, and a verdict on each claim."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from jaxadapt.core.bounds import CUT_SHORT
from jaxadapt.paper import lemmas
from jaxadapt.paper.address_spike import counterexample
from jaxadapt.paper.claims import Claim
from jaxadapt.paper.cubical_path import CubicalPath
from jaxadapt.paper.refutation import refutation
from jaxadapt.paper.theorems import SETTINGS, Scenario, Setting, theorems_on
from jaxadapt.runtime.arguments import number_between, require_outside_transform, whole_number
from jaxadapt.runtime.clock import time_limit
from jaxadapt.runtime.hosts import on_this_host
from jaxadapt.runtime.progress import in_threads

Outcome = tuple[list[Scenario], list[Claim]]


@dataclass(frozen=True, eq=False, repr=False)
class Verification:
    """The result of `verify`, which `jaxadapt verify` prints.

    Attributes:
        scenarios: Each `Scenario` that ran, with its comparison.
        claims: A `Claim` for each statement that they bear on, the theorems last.
        cut_short: Whether `seconds` stopped the work. The claims that it may have cost a verdict
            say so in their evidence.

    >>> result = verify("no-advantage")
    >>> print(result.claim("No advantage"), result.as_documented, result.cut_short)
    No advantage: proved True False
    """

    scenarios: list[Scenario]
    claims: list[Claim]
    cut_short: bool = False

    @property
    def as_documented(self) -> bool:
        """Whether every verdict is the one that the manual gives."""
        return all(claim.as_documented for claim in self.claims)

    def claim(self, id: str) -> Claim:
        """The claim with this id, such as "Theorem 4.2(iv)"."""
        return {claim.id: claim for claim in self.claims}[id]

    def __repr__(self) -> str:
        scenarios = (f"{scenario.name}: {scenario.comparison}" for scenario in self.scenarios)
        return "\n".join([*scenarios, *map(str, self.claims), *[CUT_SHORT] * self.cut_short])


@on_this_host()
def verify(
    scenario: str | None = None,
    *,
    queries: int | None = None,
    weights: int | None = None,
    dim: int = 1,
    depth: int = 5,
    eta: float = 0.25,
    seconds: float = 120.0,
    seed: int = 0,
) -> Verification:
    """Compare the regimes on the paper's four families, or on one, and judge its claims.

    Args:
        scenario: "no-advantage", "cubical-path", "pointed-value" or "address-spike". By default
            all four, and the lemmas too.
        queries: The query budget N. By default, one at which each theorem applies.
        weights: The weight budget m. Likewise.
        dim: The cubical path's dimension d.
        depth: Its depth L.
        eta: The half-width of its bumps' plateaus.
        seconds: Stop the whole run after this long, and set `.cut_short`. A claim whose evidence
            is then missing is neither proved nor refuted.
        seed: Seeds the searches and the random networks.

    Returns:
        A `Verification`.

    Raises:
        ValueError: The scenario is unknown, or a budget or a size is out of range.

    >>> print(*verify("no-advantage").claims)
    No advantage: proved
    """
    require_outside_transform("verify")
    if scenario is not None and scenario not in SETTINGS:
        raise ValueError(f"scenario must be one of {list(SETTINGS)}, got {scenario!r}")
    queries = None if queries is None else whole_number("queries", queries)
    weights = None if weights is None else whole_number("weights", weights, 1)
    path, seed = CubicalPath(dim, depth, eta), whole_number("seed", seed)
    seconds = number_between("seconds", seconds, 0, math.inf)

    with time_limit(seconds) as clock:
        settings = {
            name: build(queries, weights, path)
            for name, build in SETTINGS.items()
            if scenario in (None, name)
        }
        jobs: list[Callable[[], Outcome]] = [
            partial(_judged, setting, seconds, seed) for setting in settings.values()
        ]
        if "address-spike" in settings:
            jobs.append(lambda: ([], [refutation(*counterexample(), seed)]))
        if scenario is None:  # the lemmas are quick, so they go early and a stop seldom costs them
            jobs.insert(1, lambda: ([], lemmas.claims(settings["pointed-value"], path.eta, seed)))
        outcomes = in_threads(jobs, "verify")  # most time goes to compiling, outside Python's lock
    scenarios = [found for some, _ in outcomes for found in some]
    claims = [claim for _, some in outcomes for claim in some]
    return Verification(scenarios, sorted(claims, key=_place), clock.cut_short)


def _judged(setting: Setting, seconds: float, seed: int) -> Outcome:
    with time_limit(None) as clock:  # the run's deadline, and this scenario's own `cut_short`
        scenario = setting.measured(seconds=seconds, seed=seed)
        claims = theorems_on(scenario)
    return [scenario], list(map(lemmas.marked_cut_short, claims)) if clock.cut_short else claims


def _place(claim: Claim) -> tuple[bool, str]:
    """The theorems come last, each with its parts before its conclusion."""
    theorem = claim.id.startswith("Theorem")
    return theorem, (claim.id if "(" in claim.id else claim.id[:11] + "~") if theorem else ""
