"""The four regimes' brackets at one budget, and the relations that follow from them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from jaxadapt.core.bounds import UNBOUNDED, ZERO, Bound, Bracket, Strength, weakest
from jaxadapt.core.family import REGIMES, Lemma, RegimeName
from jaxadapt.core.learners import Agent, Learner
from jaxadapt.measure.results import WorstCase
from jaxadapt.nets.relu_net import ReluNet


class Budget(NamedTuple):
    """At most this many queries, and networks of at most this size."""

    queries: int
    weights: int | None


def regime_of(learner: Learner) -> RegimeName:
    """The most constrained regime that holds `learner`, given enough weights."""
    adaptive = isinstance(learner, Agent) and learner.budget > 1
    if learner.size is not None and isinstance(learner.predict, ReluNet):
        return "A_R" if adaptive else "IC_R"
    return "A_G" if adaptive else "IC_G"


@dataclass(frozen=True, eq=False)
class Evidence:
    """A lemma and the budget at which it holds."""

    lemma: Lemma
    budget: Budget

    def carried_to(self, regime: RegimeName, budget: Budget, dim: int) -> Lemma | None:
        """What it says about another regime and budget, on a domain of dimension `dim`.

        What a smaller class of learners achieves, a larger one does too. What the larger cannot,
        the smaller cannot either.
        """
        lemma = self.lemma
        sides = (lemma.regime, self.budget), (regime, budget)
        smaller, larger = sides if lemma.end == "upper" else sides[::-1]
        reasons = _inclusion(*smaller, *larger, dim, lemma.learner)
        if reasons is None:
            return None
        bound, learner = lemma.bound, lemma.learner
        if reasons:
            bound = replace(bound, evidence=f"{bound.evidence}; from {lemma.regime} by {reasons}")
        if learner and regime.startswith("A"):
            learner = learner.as_agent()
        return Lemma(regime, lemma.end, bound, learner)


def _inclusion(
    small: RegimeName,
    small_budget: Budget,
    large: RegimeName,
    large_budget: Budget,
    dim: int,
    learner: Learner | None,
) -> str | None:
    """Why every learner of the one class is matched in the other; None if it need not be."""
    small_weights, large_weights = (
        (budget.weights or 0) if name.endswith("R") else math.inf
        for name, budget in ((small, small_budget), (large, large_budget))
    )
    if small_budget.queries > large_budget.queries or small_weights > large_weights:
        return None
    if small.startswith("A") and large.startswith("IC"):
        return None
    reasons = []
    if small.startswith("IC") and large.startswith("A"):
        if large.endswith("R") and _size_as_agent(learner, small_budget, dim) > large_weights:
            return None
        reasons.append("Proposition 4.1")
    if small.endswith("R") and large.endswith("G"):
        reasons.append("Remark 3.3")
    return " and ".join(reasons)


def _size_as_agent(learner: Learner | None, budget: Budget, dim: int) -> int:
    """A constant query map costs a bias for each coordinate."""
    return (learner.as_agent().size or 0) if learner else dim * (budget.queries > 1)


ROUNDING = 1e-12
"""Two numbers agree up to their rounding if they differ by this share of the larger."""
ESTIMATED_AGREEMENT = 1e-3
"""An estimate that is off by this share of its value is as good as right."""
PROOF_SLACK = 1e-10
"""Enclosures round outwards, so a proof of 0 reaches only this share of the scale."""
_RESOLVED = 2**10
"""Ends from floats show an equality only if they are this many times the family's rounding."""


class Contradiction(ValueError):
    """A lower and an upper bound cannot both be true, so a lemma or a measurement is wrong."""


@dataclass(frozen=True, eq=False, repr=False)
class Regime(Bracket):
    """A bracket on the least worst-case error that any learner of a regime has."""

    learner: Learner | None
    """A learner that attains the upper end, if one was built."""
    evidence: tuple[Lemma, ...]
    """Every bound that is known for it, the looser ones too."""

    @classmethod
    def of(
        cls, name: RegimeName, known: Sequence[Lemma], scale: float, rounding: float
    ) -> "Regime":
        lemmas = _consistent(name, known, rounding)
        lower = _nearly_tightest(lemmas, "lower", rounding)[0]
        uppers = _nearly_tightest(lemmas, "upper", PROOF_SLACK * scale)
        learner = next((lemma.learner for lemma in uppers if lemma.learner), None)
        return cls(lower.bound, uppers[0].bound, learner, tuple(lemmas))

    def at_least(self, strength: Strength | str) -> Bracket:
        """The tightest bracket whose ends are both at least this strong."""
        doubt = Strength(strength).doubt
        strong = [lemma for lemma in self.evidence if lemma.bound.strength.doubt <= doubt]
        lowers = [ZERO, *(lemma.bound for lemma in strong if lemma.end == "lower")]
        uppers = [UNBOUNDED, *(lemma.bound for lemma in strong if lemma.end == "upper")]
        return Bracket(
            min(lowers, key=lambda bound: (-bound.value, bound.strength.doubt)),
            min(uppers, key=lambda bound: (bound.value, bound.strength.doubt)),
        )


def _consistent(name: RegimeName, known: Sequence[Lemma], rounding: float) -> list[Lemma]:
    """An estimate gives way to any bound across from it. Two bounds that cross are a fault."""
    lowers = [Lemma(name, "lower", ZERO), *(lemma for lemma in known if lemma.end == "lower")]
    uppers = [Lemma(name, "upper", UNBOUNDED), *(lemma for lemma in known if lemma.end == "upper")]
    floor = max(
        (lemma.bound for lemma in lowers if lemma.bound.strength != Strength.ESTIMATED),
        key=lambda bound: bound.value,
    )
    for index, lemma in enumerate(uppers):
        if (bound := lemma.bound).value >= floor.value:
            continue
        gap = floor.value - bound.value
        allowed = rounding * (weakest(floor.strength, bound.strength) != Strength.PROVED)
        if gap > allowed + ROUNDING * floor.value and bound.strength != Strength.ESTIMATED:
            raise Contradiction(
                f"{name} is at least {floor} ({floor.evidence}), "
                f"and yet at most {bound} ({bound.evidence})"
            )
        note = f"; it measured {bound.value:.6g}, less than any learner can" * (gap > rounding)
        raised = Bound(floor.value, bound.strength, bound.evidence + note)
        uppers[index] = Lemma(name, "upper", raised, lemma.learner)

    ceiling = min(lemma.bound.value for lemma in uppers)
    reach = ceiling * (1 + ESTIMATED_AGREEMENT) + rounding
    return uppers + [
        Lemma(name, "lower", Bound(min(bound.value, ceiling), bound.strength, bound.evidence))
        for bound in (lemma.bound for lemma in lowers)
        if bound.value <= reach
    ]


def _nearly_tightest(lemmas: Sequence[Lemma], end: str, slack: float) -> list[Lemma]:
    """The tightest end and those that are all but as tight, strongest first."""
    sign = 1 if end == "upper" else -1
    ends = sorted((x for x in lemmas if x.end == end), key=lambda x: sign * x.bound.value)
    best = ends[0].bound.value
    close = [x for x in ends if abs(x.bound.value - best) <= ESTIMATED_AGREEMENT * best + slack]
    return sorted(close or ends, key=lambda lemma: lemma.bound.strength.doubt)


@dataclass(frozen=True)
class Relation:
    """`<` says that the first regime is worse, as in Definition 3.3; `?` that it is undecided."""

    symbol: Literal["<", "=", ">", "?"]
    strength: Strength
    evidence: str

    def __str__(self) -> str:
        return self.symbol if self.symbol == "?" else f"{self.symbol} ({self.strength})"


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Mapping[str, Regime]):
    """Maps "IC_G" and "A_G", and with a weight budget "IC_R" and "A_R", to their brackets."""

    budget: Budget
    regimes: dict[RegimeName, Regime]
    measured: dict[str, tuple[Learner, WorstCase]]
    """The learners within the budgets whose worst case was measured, by name."""
    scale: float
    """The largest sampled difference between two tasks."""
    rounding: float
    """How far float64 may be off in the family's values, and so in an end that is not proved."""
    unproved: dict[str, str]
    """Why a learner that gives an upper end has no certificate to match, by its name."""

    @property
    def queries(self) -> int:
        return self.budget.queries

    @property
    def weights(self) -> int | None:
        return self.budget.weights

    def __getitem__(self, name: str) -> Regime:
        if name not in self.regimes:
            hint = "pass weights= to compare" if name in REGIMES else f"use one of {REGIMES}"
            raise KeyError(f"there is no regime {name!r} here: {hint}")
        return self.regimes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.regimes)

    def __len__(self) -> int:
        return len(self.regimes)

    def relation(self, first: str, second: str) -> Relation:
        """How two regimes compare, from the strongest ends that decide it."""
        for strength in Strength:
            a, b = self[first].at_least(strength), self[second].at_least(strength)
            ends = [a.lower_bound, a.upper_bound, b.lower_bound, b.upper_bound]
            values = [end.value for end in ends]
            share = ESTIMATED_AGREEMENT * (strength == Strength.ESTIMATED)
            for worse, better, names in ((a, b, (first, second)), (b, a, (second, first))):
                doubt = weakest(worse.lower_bound.strength, better.upper_bound.strength)
                slack = (self.rounding + share * worse.lower) * (doubt != Strength.PROVED)
                if worse.lower > better.upper + slack:
                    evidence = (
                        f"{names[0]} is at least {worse.lower_bound:lower}, "
                        f"{names[1]} at most {better.upper_bound:upper}"
                    )
                    return Relation("<" if worse is a else ">", doubt, evidence)
            least, most = min(values), max(values)
            doubt = weakest(*(end.strength for end in ends))
            # Where floats are too coarse to show a difference, their agreement says nothing.
            resolved = most >= _RESOLVED * self.rounding or (most, doubt) == (0, Strength.NUMERICAL)
            if most - least <= ROUNDING * most < math.inf and (
                resolved or doubt == Strength.PROVED
            ):
                doubt = doubt if least == most else weakest(doubt, Strength.NUMERICAL)
                return Relation("=", doubt, f"all four ends agree at {least:.6g}")
        a, b = (self[name].at_least(Strength.NUMERICAL) for name in (first, second))
        room = max(a.upper - b.lower, b.upper - a.lower)
        if weakest(a.upper_bound.strength, b.upper_bound.strength) != Strength.PROVED:
            room = max(room, self.rounding)
        amount = f"up to {room:.3g}" if room < math.inf else "any amount"
        return Relation("?", Strength.ESTIMATED, f"they can still differ by {amount}")

    def relations(self) -> dict[str, Relation]:
        """In-context against agentic: "general", and with a weight budget "realizable"."""
        pairs = {"general": ("IC_G", "A_G"), "realizable": ("IC_R", "A_R")}
        return {kind: self.relation(*pair) for kind, pair in pairs.items() if pair[0] in self}

    def __repr__(self) -> str:
        weights = "" if self.weights is None else f", {self.weights} weights"
        brackets = [f"  {name:<5}{regime}" for name, regime in self.items()]
        relations = [
            f"  IC_{kind[0].upper()} {relation.symbol} A_{kind[0].upper()}"
            + f" ({relation.evidence if relation.symbol == '?' else relation.strength})"
            for kind, relation in self.relations().items()
        ]
        title = f"least worst-case error at {self.queries} queries{weights}"
        reasons = [f"  not proved for {name}: {why}" for name, why in self.unproved.items()]
        return "\n".join([title, *brackets, *relations, *reasons])
