"""The four regimes' brackets at one budget, and the relations that follow from them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxadapt.core.bounds import CUT_SHORT, UNBOUNDED, ZERO, Bound, Bracket, Strength, weakest
from jaxadapt.core.family import REGIMES, Lemma, RegimeName
from jaxadapt.core.learners import Learner
from jaxadapt.measure.results import WorstCase


class Budget(NamedTuple):
    """At most this many queries, and networks of at most this size."""

    queries: int
    weights: int | None


PAIRS = {
    "general": (RegimeName.IC_G, RegimeName.A_G),
    "realizable": (RegimeName.IC_R, RegimeName.A_R),
}
"""The regimes that differ in adaptivity alone, by the name of their relation."""

ROUNDING = 1e-12
"""Two numbers agree up to their rounding if they differ by this share of the larger."""
ESTIMATED_AGREEMENT = 1e-3
"""An estimate that is off by this share of its value is as good as right."""
PROOF_SLACK = 1e-10
"""Enclosures round outwards, so a proof of 0 reaches only this share of the scale."""
_RESOLVED = 2**10
"""Ends from floats show an equality only if they are this many times the family's rounding."""


class Contradiction(ValueError):
    """A lower and an upper bound cannot both be true, so a lemma or a measurement is wrong.

    `compare` raises it, with the evidence for both.

    >>> import jaxadapt as ja
    >>> class Mistaken(ja.Family):
    ...     def lemmas(self, queries, weights):
    ...         yield Lemma("A_G", "lower", Bound(2, "proved", "one claim"))
    ...         yield Lemma("A_G", "upper", Bound(1, "proved", "another"))
    >>> try:
    ...     ja.compare(Mistaken(lambda t, x: t * x, ja.Box(0, 1), ja.Box(0, 1)), queries=1)
    ... except Contradiction as error:
    ...     print(error)
    A_G is at least 2 (proved) (one claim), and yet at most 1 (proved) (another)
    """


@dataclass(frozen=True, eq=False, repr=False)
class Regime(Bracket):
    """A bracket on the least worst-case error that any learner of a regime has.

    Attributes:
        learner: A learner that attains the upper end, or None if none was built.
        evidence: Each different bound that is known for the regime, the looser ones too.

    >>> import jaxadapt as ja
    >>> regime = ja.compare(ja.paper.SingleTask(), queries=1)["A_G"]
    >>> regime, regime.learner.budget
    ([0 (proved), 0 (proved)], 0)
    """

    learner: Learner | None
    evidence: tuple[Lemma, ...]

    @classmethod
    def of(
        cls, name: RegimeName, known: Sequence[Lemma], scale: float, rounding: float
    ) -> "Regime":
        """The tightest of the `known` ends, or a stronger one that is all but as tight."""
        lemmas = _consistent(name, known, rounding)
        lower = _nearly_tightest(lemmas, "lower", rounding)[0]
        uppers = _nearly_tightest(lemmas, "upper", PROOF_SLACK * scale)
        learner = next((lemma.learner for lemma in uppers if lemma.learner), None)
        return cls(lower.bound, uppers[0].bound, learner, tuple(lemmas))

    def at_least(self, strength: Strength | str) -> Bracket:
        """The tightest bracket whose ends are both at least "proved", or "numerical"."""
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
    """How two regimes compare.

    Attributes:
        symbol: "<" if the first is worse, as in Definition 3.3; ">", "=", or "?" if undecided.
        strength: That of the weakest end that decides it.
        evidence: The ends that decide it, or how far the two can still differ.
        first: The regime on the left.
        second: The regime on the right.

    >>> import jaxadapt as ja
    >>> relation = ja.compare(ja.paper.SingleTask(), queries=1).relation("IC_G", "A_G")
    >>> relation.symbol, relation.title
    ('=', 'IC_G = A_G (proved)')
    """

    symbol: Literal["<", "=", ">", "?"]
    strength: Strength
    evidence: str
    first: str
    second: str

    @property
    def statement(self) -> str:
        """Such as "IC_G < A_G"."""
        return f"{self.first} {self.symbol} {self.second}"

    @property
    def qualifier(self) -> str:
        """Its strength, or nothing if it is undecided."""
        return "" if self.symbol == "?" else self.strength

    @property
    def title(self) -> str:
        """Such as "IC_G < A_G (proved)"."""
        return self.statement + self._suffix

    def __str__(self) -> str:
        return self.symbol + self._suffix

    @property
    def _suffix(self) -> str:
        return self.qualifier and f" ({self.qualifier})"


def learner_title(name: str, learner: Learner) -> str:
    """Such as "value agent (3 queries, size 131)"."""
    size = "" if learner.size is None else f", size {learner.size}"
    return f"{name} ({learner.budget} queries{size})"


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Mapping[str, Regime]):
    """What `compare` returns: a mapping from a regime's name to its `Regime`.

    It holds "IC_G" and "A_G", and with a weight budget "IC_R" and "A_R".

    Attributes:
        queries: The budget of queries.
        weights: The budget of weights, or None.
        measured: Each learner within the queries that was measured, with its `WorstCase`, by
            name. One whose result is `cut_short` gives no upper end.
        unproved: By a learner's name, why its upper end has no certificate to match, or why it
            gives no upper end.
        cut_short: Whether `seconds` stopped the work, so that more time may narrow the brackets.
        scale: The largest sampled difference between two tasks.
        rounding: How far float64 may be off in the family's values, and so in an end that is not
            proved.

    >>> import jaxadapt as ja
    >>> ja.compare(ja.paper.SingleTask(), queries=1)
    least worst-case error at 1 queries
      IC_G [0 (proved), 0 (proved)]
      A_G  [0 (proved), 0 (proved)]
      IC_G = A_G (proved)
    """

    budget: Budget
    regimes: dict[RegimeName, Regime]
    measured: dict[str, tuple[Learner, WorstCase]]
    scale: float
    rounding: float
    unproved: dict[str, str]
    cut_short: bool = False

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
        return self.regimes[RegimeName(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.regimes)

    def __len__(self) -> int:
        return len(self.regimes)

    def relation(self, first: str, second: str) -> Relation:
        """How two regimes compare, from the strongest ends that decide it.

        Raises:
            KeyError: It holds no regime of that name.
        """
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
                    return Relation("<" if worse is a else ">", doubt, evidence, first, second)
            least, most = min(values), max(values)
            doubt = weakest(*(end.strength for end in ends))
            # Where floats are too coarse to show a difference, their agreement says nothing.
            resolved = most >= _RESOLVED * self.rounding or (most, doubt) == (0, Strength.NUMERICAL)
            if most - least <= ROUNDING * most < math.inf and (
                resolved or doubt == Strength.PROVED
            ):
                doubt = doubt if least == most else weakest(doubt, Strength.NUMERICAL)
                return Relation("=", doubt, f"all four ends agree at {least:.6g}", first, second)
        a, b = (self[name].at_least(Strength.NUMERICAL) for name in (first, second))
        room = max(a.upper - b.lower, b.upper - a.lower)
        if weakest(a.upper_bound.strength, b.upper_bound.strength) != Strength.PROVED:
            room = max(room, self.rounding)
        amount = f"up to {room:.3g}" if room < math.inf else "any amount"
        return Relation(
            "?", Strength.ESTIMATED, f"they can still differ by {amount}", first, second
        )

    def relations(self) -> dict[str, Relation]:
        """In-context against agentic: "general", and with a weight budget "realizable"."""
        return {kind: self.relation(*pair) for kind, pair in PAIRS.items() if pair[0] in self}

    @property
    def notes(self) -> list[str]:
        """What was left undone, a line for each."""
        reasons = [f"not proved for {name}: {why}" for name, why in self.unproved.items()]
        return reasons + [CUT_SHORT] * self.cut_short

    def __repr__(self) -> str:
        weights = "" if self.weights is None else f", {self.weights} weights"
        brackets = [f"{name:<5}{regime}" for name, regime in self.items()]
        relations = [
            f"{relation.statement} ({relation.qualifier or relation.evidence})"
            for relation in self.relations().values()
        ]
        title = f"least worst-case error at {self.queries} queries{weights}"
        return "\n  ".join([title, *brackets, *relations, *self.notes])
