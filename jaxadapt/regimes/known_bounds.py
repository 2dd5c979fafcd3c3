"""All that is known about one family, and the inclusions that carry it between regimes."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Family, Lemma, RegimeName
from jaxadapt.core.learners import Agent, Learner, require_learner
from jaxadapt.measure.results import WorstCase
from jaxadapt.measure.snapshots import Sizes
from jaxadapt.measure.worst_case import certified, worst_case
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.regimes.answers import rounding_of
from jaxadapt.regimes.comparison import (
    ESTIMATED_AGREEMENT,
    PROOF_SLACK,
    Budget,
    Comparison,
    Regime,
    learner_title,
)
from jaxadapt.runtime.clock import out_of_time
from jaxadapt.solvers.objective import MeasurementError
from jaxadapt.solvers.prover.branch_and_bound import UNCERTIFIABLE, Stop

_OFFSET_SHARE = 2**-8
_RELAXED_TOL = 0.2
"""A relaxation's worst case is not the family's, so a rough bound is all that is worth having."""
_UNMEASURED = "time ran out before it was measured, so it gives no upper end; raise seconds"


@dataclass(eq=False)
class Measurement:
    """A learner whose worst case had to be searched for."""

    name: str
    learner: Learner
    result: WorstCase | None
    obstacle: str = ""
    """Why it has no certificate that matches its estimate."""
    proof_steps: float = 0
    """The prover's last allowance, or infinity if a larger one would not help."""

    @property
    def finished(self) -> bool:
        return self.result is not None and not self.result.cut_short


@dataclass(eq=False)
class KnownBounds:
    """Each lemma is kept at its own budget. A `Comparison` comes out for any budget."""

    family: Family
    seed: int
    lemmas: dict[Hashable, list[tuple[Lemma, Budget]]] = field(default_factory=dict)
    """Grouped by what they state, since a list of budgets repeats a few bounds many times."""
    measurements: list[Measurement] = field(default_factory=list)

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes.of(self.family)

    @property
    def scale(self) -> float:
        """How far tasks differ. An offset that they share counts only for its own few ulps."""
        return self.sizes.variation + _OFFSET_SHARE * self.sizes.magnitude

    @cached_property
    def rounding(self) -> float:
        return rounding_of(self.sizes.magnitude)

    def add(self, lemmas: Iterable[Lemma], budget: Budget) -> None:
        """Keep lemmas that hold at `budget`."""
        for lemma in lemmas:
            if not isinstance(lemma, Lemma):
                raise TypeError(f"lemmas() must give Lemma objects, got {lemma!r}")
            _require_within(lemma, budget)
            if not lemma.regime.realizable or budget.weights is not None:
                self._keep(lemma, budget)
            elif lemma.learner:  # its own size says where it counts
                self._keep(*_attained(lemma.learner, lemma.bound))

    def add_learner(self, name: str, learner: Learner, error: Bound | None = None) -> None:
        """Keep a learner with an upper bound on its `error`, or else measure it if time allows."""
        if error:
            self._keep(*_attained(learner, error, name))
        elif not any(learner is other.learner for other in self.measurements):
            result = None if out_of_time() else worst_case(self.family, learner, seed=self.seed)
            self.measurements.append(Measurement(name, learner, result))

    def add_known_learners(self, budget: Budget) -> None:
        """Measure the family's own learners, unless its lemmas leave them nothing to add."""
        if out_of_time():
            return
        if all(r.learner and r.lower == r.upper for r in self._regimes(budget).values()):
            return
        seen = {learner_title(m.name, m.learner) for m in self.measurements}
        for name, learner in self.family.known_learners(*budget).items():
            require_learner(f"known_learners()[{name!r}]", learner)
            bounded = any(lemma.learner is learner for lemma, _ in chain(*self.lemmas.values()))
            new = not bounded and learner_title(name, learner) not in seen
            if new and learner.budget <= budget.queries:
                self.add_learner(name, learner)

    def prove(self, budgets: Iterable[Budget], steps: int) -> bool:
        """Certify each learner whose estimate is an upper end. True if more steps could help."""
        due = [m for m in self.measurements if m.finished and m.proof_steps < steps]
        if not due or out_of_time():
            return False
        shown = self._estimated(r for budget in budgets for r in self._regimes(budget).values())
        due = [measurement for measurement in due if measurement in shown]
        for measurement in due:
            if not out_of_time():
                self._certify(measurement, steps)
        return any(measurement.proof_steps == steps for measurement in due)

    def comparison(self, budget: Budget, *, cut_short: bool = False) -> Comparison:
        regimes = self._regimes(budget)
        within = [m for m in self.measurements if m.learner.budget <= budget.queries]
        # Of learners that share a name, the last stays: the best that was fully measured.
        within.sort(key=lambda m: (m.finished, -m.result.lower if m.result else 0))
        measured = {m.name: (m.learner, m.result) for m in within if m.result}
        finished = {m.name for m in within if m.finished}
        unproved = {m.name: _UNMEASURED for m in within if m.name not in finished}
        for measurement in self._estimated(regimes.values()):
            if measurement.obstacle or (cut_short and not measurement.proof_steps):
                why = measurement.obstacle or "no time was left for a certificate; raise seconds"
                unproved[measurement.name] = why
        return Comparison(budget, regimes, measured, self.scale, self.rounding, unproved, cut_short)

    def _keep(self, lemma: Lemma, budget: Budget) -> None:
        stated = lemma.regime, lemma.end, lemma.bound.value, lemma.bound.strength
        self.lemmas.setdefault((*stated, lemma.learner is None), []).append((lemma, budget))

    def _regimes(self, budget: Budget) -> dict[RegimeName, Regime]:
        groups = [
            *self.lemmas.values(),
            *([e] for e in map(self._estimate, self.measurements) if e),
        ]
        dim, regimes = math.prod(self.family.domain.shape), {}
        for name in RegimeName:
            if budget.weights is not None or not name.realizable:
                carried = filter(None, (_first_carried(g, name, budget, dim) for g in groups))
                regimes[name] = Regime.of(name, list(carried), self.scale, self.rounding)
        return regimes

    def _estimate(self, measurement: Measurement) -> tuple[Lemma, Budget] | None:
        """A search that was cut short may be far below the worst case, so it gives none."""
        if (result := measurement.result) is None or result.cut_short:
            return None
        # The largest error found is no upper bound, unless every pair was tried. Even then floats
        # may have absorbed the error, so one within their rounding needs a certificate.
        resolved = result.exhaustive and result.lower > self.rounding
        why = "the largest error found"
        why += measurement.obstacle and f" (not proved: {measurement.obstacle})"
        error = Bound(result.lower, Strength.NUMERICAL if resolved else Strength.ESTIMATED, why)
        return _attained(measurement.learner, error, measurement.name)

    def _estimated(self, regimes: Iterable[Regime]) -> list[Measurement]:
        """The measurements that are upper ends. A learner keeps its predictor as an agent."""
        learners = (r.learner for r in regimes if r.upper_bound.strength == Strength.ESTIMATED)
        shown = {(id(learner.predict), learner.budget) for learner in learners if learner}
        return [m for m in self.measurements if (id(m.learner.predict), m.learner.budget) in shown]

    def _certify(self, measurement: Measurement, steps: int) -> None:
        """Add a certificate for a measured learner, or record why there is none."""
        family, scale = self.family.relaxed(), self.scale or 1.0
        found = measurement.result.lower if measurement.result else 0.0
        if family is self.family:
            tol = (ESTIMATED_AGREEMENT * found + PROOF_SLACK * scale) / 2
        else:
            tol = _RELAXED_TOL * scale
        try:
            proof = certified(family, measurement.learner, tol=tol, seed=self.seed, steps=steps)
        except (*UNCERTIFIABLE, MeasurementError) as error:
            if family is self.family and not isinstance(error, UNCERTIFIABLE):
                raise  # a relaxation may have faults that the family has not
            measurement.obstacle, measurement.proof_steps = str(error), math.inf
            return
        bound = proof.upper_bound
        if family is not self.family:
            bound = replace(bound, evidence=f"{bound.evidence}, on a relaxation of the family")
        elif proof.lower > found + tol:  # it found what the finished search had missed
            measurement.result = replace(proof, cut_short=False)
        if proof.upper < math.inf:
            self.add_learner(measurement.name, measurement.learner, bound)
        why = f"certify stopped at {proof.upper_bound:upper}: {proof.stopped.advice}"
        measurement.obstacle = "" if proof.stopped == Stop.TOLERANCE else why
        measurement.proof_steps = steps if proof.stopped == Stop.STEPS else math.inf


def regime_of(learner: Learner) -> RegimeName:
    """The most constrained regime that holds `learner`, given enough weights."""
    adaptive = isinstance(learner, Agent) and learner.budget > 1
    if learner.size is not None and isinstance(learner.predict, ReluNet):
        return RegimeName.A_R if adaptive else RegimeName.IC_R
    return RegimeName.A_G if adaptive else RegimeName.IC_G


def _attained(learner: Learner, error: Bound, name: str | None = None) -> tuple[Lemma, Budget]:
    """A learner's error, as an upper end of its own regime at its own budget."""
    if name:
        error = replace(error, evidence=f"{learner_title(name, learner)}: {error.evidence}")
    return Lemma(regime_of(learner), "upper", error, learner), Budget(learner.budget, learner.size)


def _first_carried(
    lemmas: Iterable[tuple[Lemma, Budget]], regime: RegimeName, budget: Budget, dim: int
) -> Lemma | None:
    """The first that holds for another regime and budget too, on a domain of dimension `dim`.

    What a smaller class of learners achieves, a larger one does too. What the larger cannot, the
    smaller cannot either.
    """
    for lemma, at in lemmas:
        sides = (lemma.regime, at), (regime, budget)
        smaller, larger = sides if lemma.end == "upper" else sides[::-1]
        bound, learner = lemma.bound, lemma.learner
        if (reasons := _inclusion(*smaller, *larger, dim, learner)) is None:
            continue
        if reasons:
            bound = replace(bound, evidence=f"{bound.evidence}; from {lemma.regime} by {reasons}")
        if learner and regime.adaptive:
            learner = learner.as_agent()
        return Lemma(regime, lemma.end, bound, learner)
    return None


def _inclusion(
    small: RegimeName,
    small_budget: Budget,
    large: RegimeName,
    large_budget: Budget,
    dim: int,
    learner: Learner | None,
) -> str | None:
    """Why every learner of the one class is matched in the other; None if it need not be."""
    if small_budget.queries > large_budget.queries or small.adaptive > large.adaptive:
        return None
    weights = large_budget.weights or 0
    if large.realizable and (not small.realizable or (small_budget.weights or 0) > weights):
        return None
    reasons = []
    if large.adaptive and not small.adaptive:
        if large.realizable and _size_as_agent(learner, small_budget, dim) > weights:
            return None
        reasons.append("Proposition 4.1")
    if small.realizable and not large.realizable:
        reasons.append("Remark 3.3")
    return " and ".join(reasons)


def _size_as_agent(learner: Learner | None, budget: Budget, dim: int) -> int:
    """A constant query map costs a bias for each coordinate."""
    return (learner.as_agent().size or 0) if learner else dim * (budget.queries > 1)


def _require_within(lemma: Lemma, budget: Budget) -> None:
    if (learner := lemma.learner) is None:
        return
    own = regime_of(require_learner("a lemma's learner", learner))
    too_large = budget.weights is not None and (learner.size or 0) > budget.weights
    if (
        learner.budget > budget.queries
        or (own.adaptive and not lemma.regime.adaptive)
        or (lemma.regime.realizable and (not own.realizable or too_large))
    ):
        raise ValueError(
            f"a lemma on {lemma.regime} at {budget} names {learner}, which is not in it"
        )
