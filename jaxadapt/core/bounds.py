"""The one kind of answer: a bracket whose ends say how much they can be trusted."""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from enum import StrEnum


class Strength(StrEnum):
    """How much an end of a bracket can be trusted, strongest first. Each equals its own text.

    Attributes:
        PROVED: By enclosures that account for rounding, exact arithmetic, or a named lemma whose
            hypotheses were checked.
        NUMERICAL: A proof but for rounding, such as a witness recomputed in float64.
        ESTIMATED: Sampled or assumed, so not a bound.

    >>> Strength.PROVED == "proved"
    True
    """

    PROVED = "proved"
    NUMERICAL = "numerical"
    ESTIMATED = "estimated"

    @property
    def doubt(self) -> int:
        """0 for the strongest, and more for each weaker one."""
        return list(Strength).index(self)


def weakest(*strengths: Strength) -> Strength:
    return max(strengths, key=lambda strength: strength.doubt)


@dataclass(frozen=True)
class Bound:
    """One end of a bracket, with the reason to believe it.

    Args:
        value: The end, which may be infinite.
        strength: A `Strength`, or its text.
        evidence: Where it comes from, in a phrase.

    Raises:
        ValueError: `value` is NaN, or `strength` is unknown.

    >>> third = Bound(1 / 3, Strength.PROVED, "a lemma")
    >>> f"{third:lower}, {third:upper}"
    '0.333333 (proved), 0.333334 (proved)'
    """

    value: float
    strength: Strength
    evidence: str

    def __post_init__(self) -> None:
        if math.isnan(self.value):
            raise ValueError("value must be a number, got nan")
        object.__setattr__(self, "value", float(self.value))
        object.__setattr__(self, "strength", Strength(self.strength))

    def __str__(self) -> str:
        return f"{self:nearest}"

    def __format__(self, end: str) -> str:
        """As `f"{bound:lower}"` or `f"{bound:upper}"`, it is still a bound after rounding."""
        return (
            f"{self.rounded(end):g} ({self.strength})"
            if math.isfinite(self.value)
            else str(self.value)
        )

    def rounded(self, end: str, digits: int = 6) -> float:
        """Its value to so many digits: outwards for a proved "lower" or "upper" end."""
        outwards = {"lower": ROUND_FLOOR, "upper": ROUND_CEILING}.get(end)
        rounding = outwards if self.strength == Strength.PROVED else None
        return float(Context(digits, rounding).create_decimal(repr(self.value)))


CUT_SHORT = "cut short by seconds"
"""What a printed result says if the clock stopped the work."""

ZERO = Bound(0.0, Strength.PROVED, "no error is negative")
UNBOUNDED = Bound(math.inf, Strength.ESTIMATED, "no upper bound is known")


@dataclass(frozen=True, eq=False, repr=False)
class Bracket:
    """`lower <= true value <= upper`, where the true value is that of real arithmetic.

    Every measurement returns one.

    Attributes:
        lower: The lower end, as a float.
        upper: The upper end, which is infinite if none is known.
        lower_bound: The lower end as a `Bound`, with its strength and evidence.
        upper_bound: Likewise.

    >>> found = Bound(0.25, Strength.NUMERICAL, "a witness")
    >>> Bracket(found, Bound(0.5, Strength.PROVED, "a lemma"))
    [0.25 (numerical), 0.5 (proved)]
    """

    lower_bound: Bound
    upper_bound: Bound

    @property
    def lower(self) -> float:
        return self.lower_bound.value

    @property
    def upper(self) -> float:
        return self.upper_bound.value

    def __repr__(self) -> str:
        return f"[{self.lower_bound:lower}, {self.upper_bound:upper}]"
