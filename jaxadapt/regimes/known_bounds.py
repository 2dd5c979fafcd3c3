"""All that is known about one family, and the orderings that carry it between regimes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import REGIMES, Family, Lemma
from jaxadapt.core.learners import Learner, require_learner
from jaxadapt.measure.results import WorstCase
from jaxadapt.measure.snapshots import Sizes
from jaxadapt.measure.worst_case import certify, worst_case
from jaxadapt.regimes.answers import rounding_of
from jaxadapt.regimes.comparison import (
    ESTIMATED_AGREEMENT,
    PROOF_SLACK,
    Budget,
    Comparison,
    Evidence,
    Regime,
    regime_of,
)
from jaxadapt.solvers.objective import MeasurementError
from jaxadapt.solvers.prover.branch_and_bound import UNCERTIFIABLE


@dataclass(frozen=True, eq=False)
class Entrant:
    """A learner whose worst case bounds its regimes from above."""

    name: str
    learner: Learner
    error: Bound | None = None
    """An upper bound on its worst case, if one is known. Otherwise `compare` measures it."""


@dataclass(frozen=True, eq=False)
class Findings:
    """Bounds on whole regimes, and learners, at one pair of budgets."""

    lemmas: list[Lemma] = field(default_factory=list)
    entrants: list[Entrant] = field(default_factory=list)


_OFFSET_SHARE = 2**-8
_RELAXED_TOL = 0.2
"""A relaxation's worst case is not the family's, so a rough bound is all that is worth having."""


@dataclass(eq=False)
class Ledger:
    """Evidence goes in at its own budget. A `Comparison` comes out for any budget."""

    family: Family
    seed: int
    evidence: list[Evidence] = field(default_factory=list)
    measured: list[tuple[Entrant, WorstCase]] = field(default_factory=list)
    obstacles: dict[Entrant, str] = field(default_factory=dict)
    """Why a measured learner has no certificate that matches its estimate."""

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes.of(self.family)

    @property
    def scale(self) -> float:
        """How far tasks differ. An offset that they share counts only for its own few ulps."""
        return self.sizes.variation + _OFFSET_SHARE * self.sizes.magnitude

    def consult_family(self, budget: Budget) -> None:
        """Enter the family's own lemmas and learners."""
        self.enter(Findings(list(self.family.lemmas(*budget))), budget)
        if all(r.learner and r.lower == r.upper for r in self.comparison(budget).values()):
            return  # no other learner can add anything
        seen = {(e.name, e.learner.budget, e.learner.size) for e, _ in self.measured}
        entrants = []
        for name, learner in self.family.known_learners(*budget).items():
            require_learner(f"known_learners()[{name!r}]", learner)
            if (
                learner.budget <= budget.queries
                and (name, learner.budget, learner.size) not in seen
            ):
                entrants.append(Entrant(name, learner))
        self.enter(Findings(entrants=entrants), budget)

    def enter(self, findings: Findings, budget: Budget) -> None:
        for lemma in findings.lemmas:
            if not isinstance(lemma, Lemma):
                raise TypeError(f"lemmas() must give Lemma objects, got {lemma!r}")
            _require_within(lemma, budget)
            if lemma.regime.endswith("G") or budget.weights is not None:
                self.evidence.append(Evidence(lemma, budget))
            elif lemma.learner:  # realizable, so its own size says where it counts
                self._enter_error(lemma.learner, lemma.bound)
        for entrant in findings.entrants:
            if any(evidence.lemma.learner is entrant.learner for evidence in self.evidence):
                continue  # one learner may serve many budgets
            if entrant.error:
                self._enter_error(entrant.learner, entrant.error, entrant.name)
            else:
                self._enter_measured(
                    entrant, worst_case(self.family, entrant.learner, seed=self.seed)
                )

    def unproved(self, budgets: list[Budget]) -> list[tuple[Entrant, WorstCase]]:
        """The measured learners whose estimates are the upper ends of brackets."""
        shown = _estimated_predictors(r for b in budgets for r in self.comparison(b).values())
        return [pair for pair in self.measured if id(pair[0].learner.predict) in shown]

    def prove(self, entrant: Entrant, result: WorstCase, seconds: float) -> None:
        """Enter a certificate for a measured learner, or record why there is none."""
        if seconds <= 0:
            self._excuse(entrant, "no time was left for a certificate; raise seconds")
            return
        family, scale = self.family.relaxed(), self.scale or 1.0
        if family is self.family:
            tol = (ESTIMATED_AGREEMENT * result.lower + PROOF_SLACK * scale) / 2
        else:
            tol = _RELAXED_TOL * scale
        try:
            proof = certify(family, entrant.learner, tol=tol, seconds=seconds, seed=self.seed)
        except (*UNCERTIFIABLE, MeasurementError) as error:
            if family is self.family and not isinstance(error, UNCERTIFIABLE):
                raise  # a relaxation may have faults that the family has not
            self._excuse(entrant, str(error))
            return
        bound = proof.upper_bound
        if family is not self.family:
            bound = replace(bound, evidence=f"{bound.evidence}, on a relaxation of the family")
        elif proof.lower > result.lower + tol:  # it found what the search had missed
            self._forget(entrant)
            self._enter_measured(entrant, proof)
        if proof.upper < math.inf:
            self._enter_error(entrant.learner, bound, entrant.name)
        if proof.stopped != "tolerance":
            self._excuse(
                entrant, f"certify stopped at {proof.upper_bound:upper}: {proof.stopped.advice}"
            )

    def _excuse(self, entrant: Entrant, why: str) -> None:
        """Say beside a learner's estimate why it is no more than that."""
        self.obstacles[entrant] = why
        for index, evidence in enumerate(self.evidence):
            lemma = evidence.lemma
            if lemma.learner is entrant.learner and lemma.bound.strength == Strength.ESTIMATED:
                bound = replace(lemma.bound, evidence=f"{lemma.bound.evidence} (not proved: {why})")
                self.evidence[index] = replace(evidence, lemma=replace(lemma, bound=bound))

    def comparison(self, budget: Budget) -> Comparison:
        dim = math.prod(self.family.domain.shape)
        regimes, rounding = {}, rounding_of(self.sizes.magnitude)
        for name in REGIMES[: 2 if budget.weights is None else 4]:
            carried = (evidence.carried_to(name, budget, dim) for evidence in self.evidence)
            regimes[name] = Regime.of(name, list(filter(None, carried)), self.scale, rounding)
        measured = {
            entrant.name: (entrant.learner, result)
            for entrant, result in sorted(self.measured, key=lambda pair: -pair[1].lower)
            if entrant.learner.budget <= budget.queries
        }
        shown = _estimated_predictors(regimes.values())
        unproved = {
            e.name: why for e, why in self.obstacles.items() if id(e.learner.predict) in shown
        }
        return Comparison(budget, regimes, measured, self.scale, rounding, unproved)

    def _enter_measured(self, entrant: Entrant, result: WorstCase) -> None:
        # The largest error found is no upper bound, unless every pair was tried. Even then floats
        # may have absorbed the error, so one within their rounding needs a certificate.
        resolved = result.exhaustive and result.lower > rounding_of(self.sizes.magnitude)
        strength = Strength.NUMERICAL if resolved else Strength.ESTIMATED
        self.measured.append((entrant, result))
        error = Bound(result.lower, strength, "the largest error found")
        self._enter_error(entrant.learner, error, entrant.name)

    def _enter_error(self, learner: Learner, error: Bound, name: str | None = None) -> None:
        if name:
            error = replace(error, evidence=f"{_title(name, learner)}: {error.evidence}")
        lemma = Lemma(regime_of(learner), "upper", error, learner)
        self.evidence.append(Evidence(lemma, Budget(learner.budget, learner.size)))

    def _forget(self, entrant: Entrant) -> None:
        self.measured = [pair for pair in self.measured if pair[0] is not entrant]
        self.evidence = [e for e in self.evidence if e.lemma.learner is not entrant.learner]


def _estimated_predictors(regimes: Iterable[Regime]) -> set[int]:
    """A predictor stands for its learner, since an in-context learner keeps it as an agent."""
    estimated = (r for r in regimes if r.upper_bound.strength == Strength.ESTIMATED)
    return {id(regime.learner.predict) for regime in estimated if regime.learner}


def _require_within(lemma: Lemma, budget: Budget) -> None:
    if (learner := lemma.learner) is None:
        return
    kind, realizable = regime_of(require_learner("a lemma's learner", learner)).split("_")
    too_large = budget.weights is not None and (learner.size or 0) > budget.weights
    if (
        learner.budget > budget.queries
        or (lemma.regime.startswith("IC") and kind != "IC")
        or (lemma.regime.endswith("R") and (realizable != "R" or too_large))
    ):
        raise ValueError(
            f"a lemma on {lemma.regime} at {budget} names {learner}, which is not in it"
        )


def _title(name: str, learner: Learner) -> str:
    size = "" if learner.size is None else f", size {learner.size}"
    return f"{name} ({learner.budget} queries{size})"
