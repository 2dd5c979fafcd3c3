"""The main job: the four scenarios, and a verdict on each claim."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from jaxadapt.paper import lemmas
from jaxadapt.paper.address_spike import counterexample
from jaxadapt.paper.claims import Claim
from jaxadapt.paper.cubical_path import CubicalPath
from jaxadapt.paper.refutation import refutation
from jaxadapt.paper.theorems import SETTINGS, Scenario, Setting, theorems_on
from jaxadapt.runtime.arguments import require_outside_transform, whole_number
from jaxadapt.runtime.hosts import on_this_host
from jaxadapt.runtime.progress import in_threads

Outcome = tuple[list[Scenario], list[Claim]]


@dataclass(frozen=True, eq=False, repr=False)
class Verification:
    """What `jaxadapt verify` prints."""

    scenarios: list[Scenario]
    claims: list[Claim]

    @property
    def as_documented(self) -> bool:
        """Whether every verdict is the one that the manual gives."""
        return all(claim.as_documented for claim in self.claims)

    def claim(self, id: str) -> Claim:
        """The claim with this id, such as "Theorem 4.2(iv)"."""
        return {claim.id: claim for claim in self.claims}[id]

    def __repr__(self) -> str:
        scenarios = (f"{scenario.name}: {scenario.comparison}" for scenario in self.scenarios)
        return "\n".join([*scenarios, *map(str, self.claims)])


@on_this_host()
def verify(
    scenario: str | None = None,
    *,
    queries: int | None = None,
    weights: int | None = None,
    dim: int = 1,
    depth: int = 5,
    eta: float = 0.25,
    seconds: float = 30.0,
    seed: int = 0,
) -> Verification:
    """Compare the regimes on the paper's four families, or on one, and judge its claims.

    `scenario` is "no-advantage", "cubical-path", "pointed-value" or "address-spike". Budgets that
    are left out are chosen so that each theorem applies. `dim`, `depth` and `eta` shape the
    cubical path. `seconds` and `seed` go to `compare`.
    """
    require_outside_transform("verify")
    if scenario is not None and scenario not in SETTINGS:
        raise ValueError(f"scenario must be one of {list(SETTINGS)}, got {scenario!r}")
    queries = None if queries is None else whole_number("queries", queries)
    weights = None if weights is None else whole_number("weights", weights, 1)
    path, seed = CubicalPath(dim, depth, eta), whole_number("seed", seed)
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
    if scenario is None:
        jobs.append(lambda: ([], lemmas.claims(settings["pointed-value"], path.eta, seed)))
    outcomes = in_threads(jobs, "verify")  # most time goes to compiling, outside Python's lock
    claims = [claim for _, claims in outcomes for claim in claims]
    return Verification([s for found, _ in outcomes for s in found], sorted(claims, key=_place))


def _judged(setting: Setting, seconds: float, seed: int) -> Outcome:
    scenario = setting.measured(seconds=seconds, seed=seed)
    return [scenario], theorems_on(scenario)


def _place(claim: Claim) -> tuple[bool, str]:
    """The theorems come last, each with its parts before its conclusion."""
    theorem = claim.id.startswith("Theorem")
    return theorem, (claim.id if "(" in claim.id else claim.id[:11] + "~") if theorem else ""
