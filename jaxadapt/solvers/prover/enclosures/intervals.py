"""Intervals rounded outward. An exact result stays exact, so `sqrt(1 - x * x)` has a bound at 1."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxadapt.runtime.arguments import Floats, Mask

Indices = NDArray[np.intp]

EPS = 2.0**-52
"""Twice the relative error of one rounding."""
SMALLEST = 2.0**-1022
"""More than the absolute error of a result that underflows."""


def up(x: Any) -> Any:
    """A float above every real number that rounds to `x`."""
    return x + (abs(x) * EPS + SMALLEST)


def down(x: Any) -> Any:
    """A float below every real number that rounds to `x`."""
    return x - (abs(x) * EPS + SMALLEST)


@dataclass(slots=True, eq=False)
class Interval:
    """`lo <= value <= hi`, elementwise. NaN at either end means that there may be no value."""

    lo: Floats
    hi: Floats

    @classmethod
    def point(cls, value: Any) -> "Interval":
        array = np.asarray(value, np.float64)
        return cls(array, array)

    @property
    def magnitude(self) -> Floats:
        return np.maximum(-self.lo, self.hi)

    @property
    def defined(self) -> Mask:
        return self.lo <= self.hi

    def ball(self) -> tuple[Floats, Floats]:
        """A centre and a radius that cover the interval."""
        if self.lo is self.hi:
            return self.lo, self.lo - self.lo
        centre = self.lo / 2 + self.hi / 2
        return centre, np.maximum(self.hi - centre, centre - self.lo) * (1 + 2 * EPS)

    def map(self, move: Callable[[Floats], Floats]) -> "Interval":
        """Apply an exact, non-decreasing function, or rearrange the elements."""
        lo = move(self.lo)
        return Interval(lo, lo if self.lo is self.hi else move(self.hi))

    def where(self, mask: Mask, other: "Interval") -> "Interval":
        return Interval(np.where(mask, self.lo, other.lo), np.where(mask, self.hi, other.hi))

    def only(self, mask: Mask) -> "Interval":
        """No bound outside `mask`."""
        return self if mask.all() else self.where(mask, Interval.point(np.nan))

    def hull(self, other: "Interval") -> "Interval":
        return Interval(np.minimum(self.lo, other.lo), np.maximum(self.hi, other.hi))

    def maximum(self, other: "Interval") -> "Interval":
        return Interval(np.maximum(self.lo, other.lo), np.maximum(self.hi, other.hi))

    def meet(self, lo: Any, hi: Any) -> "Interval":
        """Use further bounds on the value. NaN among them is no news; NaN here stays."""
        return Interval(
            np.maximum(self.lo, np.fmax(lo, self.lo)), np.minimum(self.hi, np.fmin(hi, self.hi))
        )

    def __neg__(self) -> "Interval":
        hi = -self.lo
        return Interval(hi if self.lo is self.hi else -self.hi, hi)

    def __abs__(self) -> "Interval":
        return Interval(np.maximum(np.maximum(self.lo, -self.hi), 0), self.magnitude)

    def __add__(self, other: "Interval | float") -> "Interval":
        other = _interval(other)
        # Taking the larger term from a rounded sum is exact, and shows which way it was rounded.
        lo, hi = self.lo + other.lo, self.hi + other.hi
        raised = (lo - self.lo > other.lo) | (lo - other.lo > self.lo)
        lowered = (hi - self.hi < other.hi) | (hi - other.hi < self.hi)
        # Opposite infinities may meet inside, though not at the ends. Then there is no value.
        clash = np.isnan(self.lo + other.hi) | np.isnan(self.hi + other.lo)
        total = Interval(np.where(raised, down(lo), lo), np.where(lowered, up(hi), hi))
        return total.only(~clash)

    def __sub__(self, other: "Interval | float") -> "Interval":
        return self + -_interval(other)

    def __mul__(self, other: "Interval | Floats | float") -> "Interval":
        a, b = corners(self, _interval(other))
        product = a * b
        return around(product, _exact_product(a, b, product))

    def __truediv__(self, other: "Interval") -> "Interval":
        a, b = corners(self, other)
        quotient = a / b
        exact = (quotient * b == a) & _exact_product(quotient, b, a)
        return around(quotient, exact).only((other.lo > 0) | (other.hi < 0))

    def square(self) -> "Interval":
        size = abs(self)
        return (size * size).meet(0, np.inf)


def corners(a: Interval, b: Interval) -> tuple[Floats, Floats]:
    """The ends of both, on two new leading axes that broadcast to every pair of them."""
    ndim = max(a.lo.ndim, b.lo.ndim)
    first, second = (np.array([x.lo] if x.lo is x.hi else [x.lo, x.hi]) for x in (a, b))
    return (
        first.reshape(len(first), 1, *[1] * (ndim - a.lo.ndim), *a.lo.shape),
        second.reshape(1, len(second), *[1] * (ndim - b.lo.ndim), *b.lo.shape),
    )


def around(values: Floats, exact: Mask, error: float = EPS) -> Interval:
    """The hull of values at `corners`, each with a relative `error` unless it is `exact`."""
    margin = np.where(exact, 0, abs(values) * error + SMALLEST)
    return Interval((values - margin).min(axis=(0, 1)), (values + margin).max(axis=(0, 1)))


def _interval(value: Interval | Floats | float) -> Interval:
    return value if isinstance(value, Interval) else Interval.point(value)


def _exact_product(a: Floats, b: Floats, product: Floats) -> Mask:
    """True only if `a * b` needed no rounding: a zero, a power of two, or 26 bits times 26."""
    first, second = a.view(np.int64), b.view(np.int64)
    fraction, tail = 2**52 - 1, 2**27 - 1
    fits = (first & fraction == 0) | (second & fraction == 0)
    fits |= (first & tail == 0) & (second & tail == 0)
    size = abs(product)
    exact: Mask = fits & (size > SMALLEST) & (size < np.inf) | (a == 0) | (b == 0)
    return exact
