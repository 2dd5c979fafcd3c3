"""The one kind of answer: a bracket whose ends say how much they can be trusted."""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from enum import StrEnum


class Strength(StrEnum):
    """How much an end of a bracket can be trusted, strongest first."""

    PROVED = "proved"
    """Exact arithmetic, or a named lemma whose hypotheses were checked."""
    NUMERICAL = "numerical"
    """A proof but for rounding, such as a witness recomputed in float64."""
    ESTIMATED = "estimated"
    """Sampled, so not a bound."""

    @property
    def doubt(self) -> int:
        """0 for the strongest, and more for each weaker one."""
        return list(Strength).index(self)


def weakest(*strengths: Strength) -> Strength:
    return max(strengths, key=lambda strength: strength.doubt)


@dataclass(frozen=True)
class Bound:
    """One end of a bracket, with the reason to believe it."""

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
    """`lower <= true value <= upper`, where the true value is that of real arithmetic."""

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
