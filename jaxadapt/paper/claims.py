"""A verdict on each checkable statement of the paper, computed from evidence."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from jaxadapt.core.bounds import Strength
from jaxadapt.regimes.comparison import Comparison


class Status(StrEnum):
    """The verdict on a claim, best first.

    Attributes:
        PROVED: At the budgets that were checked.
        SUPPORTED: By numerical or estimated evidence only.
        UNDECIDED: A check failed or was cut short, or a hypothesis does not hold.
        REFUTED: A proved bound contradicts it.

    >>> Status.PROVED == "proved"
    True
    """

    PROVED = "proved"
    SUPPORTED = "supported"
    UNDECIDED = "undecided"
    REFUTED = "refuted"


@dataclass(frozen=True)
class Check:
    """What one piece of evidence says about a claim."""

    status: Status
    evidence: str

    @classmethod
    def of(cls, holds: bool, strength: Strength, evidence: str) -> "Check":
        """A check that fails leaves its claim undecided: a refutation takes a bound against it."""
        passed = Status.PROVED if strength == Strength.PROVED else Status.SUPPORTED
        return cls(passed if holds else Status.UNDECIDED, evidence)

    @classmethod
    def guard(cls, holds: bool, evidence: str) -> "Check":
        """A cross-check, which a proof does not need but must not fail."""
        return cls.of(holds, Strength.PROVED, evidence)


@dataclass(frozen=True)
class Claim:
    """A statement of the paper, such as "Theorem 4.2(iv)", and the verdict on it.

    Attributes:
        id: Its name in the paper.
        statement: What it says.
        status: The verdict, which is that of its worst check.
        evidence: What each check found.
        as_documented: Whether the verdict is the one that this project's manual gives.

    >>> print(Claim.judged("Lemma 1", "1 + 1 = 2.", Check.guard(1 + 1 == 2, "by addition")))
    Lemma 1: proved
    """

    id: str
    statement: str
    status: Status
    evidence: tuple[str, ...]
    as_documented: bool

    @classmethod
    def judged(cls, id: str, statement: str, *checks: Check, false: bool = False) -> "Claim":
        """As good as its worst check. The manual says that it holds, unless it is `false`."""
        status = max((check.status for check in checks), key=list(Status).index)
        expected = {Status.REFUTED} if false else {Status.PROVED, Status.SUPPORTED}
        return cls(id, statement, status, tuple(c.evidence for c in checks), status in expected)

    @classmethod
    def under(
        cls, hypotheses: Mapping[str, bool], id: str, statement: str, *checks: Check
    ) -> "Claim":
        """Outside its hypotheses a claim says nothing, so the evidence only tells what is so."""
        failed = [f"the hypothesis {text} fails" for text, holds in hypotheses.items() if not holds]
        if not failed:
            return cls.judged(id, statement, *checks)
        instead = [f"instead, {check.evidence}" for check in checks[:1]]
        return cls(id, statement, Status.UNDECIDED, (*failed, *instead), as_documented=True)

    def __str__(self) -> str:
        return f"{self.id}: {self.status}"


def error_at_least(comparison: Comparison, regime: str, error: float) -> Check:
    """Whether every learner of a regime errs by at least `error`."""
    for strength in Strength:
        if (lower := comparison[regime].at_least(strength).lower_bound).value >= error:
            return Check.of(True, lower.strength, f"{regime} >= {lower:lower}: {lower.evidence}")
    upper = comparison[regime].at_least(Strength.PROVED).upper_bound
    if upper.value < error:
        return Check(Status.REFUTED, f"{regime} <= {upper:upper}: {upper.evidence}")
    return Check(Status.UNDECIDED, f"{regime} is in {comparison[regime]}")


def error_below(comparison: Comparison, regime: str, error: float) -> Check:
    """Whether some learner of a regime errs by less than `error`."""
    for strength in Strength:
        if (upper := comparison[regime].at_least(strength).upper_bound).value < error:
            return Check.of(True, upper.strength, f"{regime} <= {upper:upper}: {upper.evidence}")
    lower = comparison[regime].at_least(Strength.PROVED).lower_bound
    if lower.value >= error:
        return Check(Status.REFUTED, f"{regime} >= {lower:lower}: {lower.evidence}")
    return Check(Status.UNDECIDED, f"{regime} is in {comparison[regime]}")


def related(comparison: Comparison, first: str, symbol: str, second: str) -> Check:
    """Whether two regimes compare as a theorem concludes."""
    found = comparison.relation(first, second)
    evidence = f"{found.statement}: {found.evidence}"
    if found.symbol != symbol and found.strength == Strength.PROVED:
        return Check(Status.REFUTED, evidence)
    return Check.of(found.symbol == symbol, found.strength, evidence)
