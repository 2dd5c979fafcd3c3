"""Affine forms: values as linear functions of shared unknowns, so that what is common cancels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxadapt.measure.certify.arithmetic.intervals import EPS, Interval, Mask, down, up
from jaxadapt.runtime.arguments import Floats

TINY = 2.0**-500
"""Covers all underflow in an operation, and keeps later products out of the slow subnormals."""


def allowing(slack: Any, size: Any, roundings: Any) -> Floats:
    """`slack` plus the error of that many roundings, in any order, of terms that total `size`.

    It is twice what is needed, which pays for the rounding of `slack` and `size` themselves.
    """
    allowed: Floats = slack * (1 + (roundings + 3) * EPS) + (size * (roundings * EPS) + TINY)
    return allowed


@dataclass(slots=True, eq=False)
class Form:
    """`centre + sum(terms[j] * symbol[j])`, give or take `slack`; each symbol is in [-1, 1].

    `terms` has shape (symbols, boxes, elements) and leaves out symbols made after it. `size`
    bounds `|centre| + sum(|terms|)`, which rounding errors are proportional to. Where `slack` is
    not finite the form says nothing.
    """

    centre: Floats
    terms: Floats
    slack: Floats
    size: Floats

    @classmethod
    def of(cls, span: Interval) -> "Form":
        centre, radius = span.ball()
        return cls(centre, np.empty((0, *centre.shape)), radius, abs(centre))

    def radius(self, symbols: slice = slice(None)) -> Floats:
        """The most that these symbols can add."""
        terms = self.terms[symbols]
        total: Floats = abs(terms).sum(axis=0) * (1 + (len(terms) + 1) * EPS)
        return total

    def highest(self) -> Floats:
        top: Floats = up(self.centre + (self.radius() + self.slack) * (1 + 2 * EPS))
        return top

    def narrow(self, span: Interval) -> tuple[Interval, "Form"]:
        """`span` cut to this form's range, and the form with its size measured anew."""
        radius = self.radius()
        reach = (radius + self.slack) * (1 + 2 * EPS)
        measured = Form(self.centre, self.terms, self.slack, abs(self.centre) + radius)
        return span.meet(down(self.centre - reach), up(self.centre + reach)), measured

    def map(self, move: Callable[[Floats], Floats]) -> "Form":
        """Rearrange the boxes and elements, which are the last two axes."""
        return Form(move(self.centre), move(self.terms), move(self.slack), move(self.size))

    def where(self, mask: Mask, other: "Form") -> "Form":
        count = max(len(self.terms), len(other.terms))
        return Form(
            np.where(mask, self.centre, other.centre),
            np.where(mask, self.padded(count), other.padded(count)),
            np.where(mask, self.slack, other.slack),
            np.where(mask, self.size, other.size),
        )

    def padded(self, count: int) -> Floats:
        """The terms of the first `count` symbols."""
        if count <= len(self.terms):
            return self.terms[:count]
        terms = np.zeros((count, *self.terms.shape[1:]))
        terms[: len(self.terms)] = self.terms
        return terms

    def __neg__(self) -> "Form":
        return Form(-self.centre, -self.terms, self.slack, self.size)

    def __add__(self, other: "Form") -> "Form":
        short, terms = sorted((self.terms, other.terms), key=len)
        if len(short) == len(terms) > 0:
            terms = terms + short
        elif len(short):
            terms = terms.copy()
            terms[: len(short)] += short
        size = self.size + other.size
        return Form(
            self.centre + other.centre, terms, allowing(self.slack + other.slack, size, 1), size
        )

    def scaled(self, factor: Any, out: Floats | None = None) -> "Form":
        """The product with `factor`, which may itself have been rounded once."""
        gain = abs(factor)
        size = self.size * gain
        terms = np.multiply(self.terms, factor, out=out)
        return Form(self.centre * factor, terms, allowing(self.slack * gain, size, 2), size)

    def loosened(self, radius: Floats) -> "Form":
        return Form(self.centre, self.terms, (self.slack + radius) * (1 + 2 * EPS), self.size)


@dataclass(slots=True, eq=False)
class Enclosure:
    """Two bounds on the same values, of shape (boxes, elements). A constant has one row.

    Only `span` says whether a value exists. Constants and points need no `linear` part.
    """

    span: Interval
    linear: Form | None = None

    @classmethod
    def coordinates(cls, boxes: Interval) -> "Enclosure":
        """Coordinate j is its centre plus its radius times symbol j."""
        centre, radius = boxes.ball()
        terms = np.eye(centre.shape[1])[:, None] * radius
        return cls(boxes, Form(centre, terms, np.zeros(centre.shape), abs(centre) + radius))

    @classmethod
    def joined(cls, parts: Sequence["Enclosure"]) -> "Enclosure":
        """The elements of all the parts."""
        boxes = max(len(part.span.lo) for part in parts)
        ends = np.cumsum([part.span.lo.shape[1] for part in parts]).tolist()

        def join(arrays: Sequence[Floats]) -> Floats:
            joined = np.zeros((*max(x.shape[:-2] for x in arrays), boxes, ends[-1]))
            for x, end in zip(arrays, ends, strict=True):
                joined[*map(slice, x.shape[:-2]), :, end - x.shape[-1] : end] = x
            return joined

        span = Interval(join([p.span.lo for p in parts]), join([p.span.hi for p in parts]))
        if not any(part.linear for part in parts):
            return cls(span)
        fields = ((f.centre, f.terms, f.slack, f.size) for f in (part.form for part in parts))
        return cls(span, Form(*map(join, zip(*fields, strict=True))))

    @property
    def form(self) -> Form:
        return self.linear or Form.of(self.span)

    def narrowed(self) -> "Enclosure":
        """The same, with all that the form knows passed to the span."""
        return Enclosure(*self.linear.narrow(self.span)) if self.linear else self

    def repeated(self, boxes: int) -> "Enclosure":
        """With a row for each box, even if it is a constant."""
        return self.map(lambda x: np.broadcast_to(x, (*x.shape[:-2], boxes, x.shape[-1])))

    def map(self, move: Callable[[Floats], Floats]) -> "Enclosure":
        return Enclosure(self.span.map(move), self.linear and self.linear.map(move))

    def where(self, mask: Mask, other: "Enclosure") -> "Enclosure":
        linear = self.form.where(mask, other.form) if self.linear or other.linear else None
        return Enclosure(self.span.where(mask, other.span), linear)

    def __neg__(self) -> "Enclosure":
        return Enclosure(-self.span, self.linear and -self.linear)

    def __add__(self, other: "Enclosure") -> "Enclosure":
        linear = self.form + other.form if self.linear or other.linear else None
        return Enclosure(self.span + other.span, linear)

    def __sub__(self, other: "Enclosure") -> "Enclosure":
        return self + -other
