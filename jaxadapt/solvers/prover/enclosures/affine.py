"""Affine arithmetic: values as linear functions of shared symbols, so that common parts cancel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxadapt.runtime.arguments import Floats, Mask
from jaxadapt.solvers.prover.enclosures.intervals import EPS, Indices, Interval, down, up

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


CELL, LEAST, MOST = range(3)
"""An assumption says that the whole number in a cell of the tape lies between two ends."""


class Cases:
    """The assumptions of a batch of boxes, of shape (boxes, count, 3), and what comes of them."""

    def __init__(self, assumptions: Floats) -> None:
        self.assumptions = assumptions
        self.first_cell = 0
        """Where the operation now running puts its results."""
        self.undecided = np.full((len(assumptions), 3), -1.0)
        """Each box's first cell that may hold several whole numbers, and their range."""
        self.doubt = np.zeros(len(assumptions))
        """How many case distinctions would decide all such cells."""
        self.impossible = np.zeros(len(assumptions), bool)
        self.conditions: list[tuple[Mask, Form]] = []
        """Forms of one element that the assumptions make non-negative in the marked boxes."""

    def decide(self, values: Interval, argument: Form, reach: tuple[float, float]) -> Interval:
        """Apply the assumptions to a step function, which takes the value n only for arguments
        from `n - reach[0]` to `n + reach[1]`."""
        boxes = np.arange(len(self.assumptions))
        shape = len(boxes), values.lo.shape[1]
        lo, hi = (np.broadcast_to(end, shape).copy() for end in (values.lo, values.hi))
        for cell, least, most in self.assumptions.transpose(1, 2, 0):
            element = (cell - self.first_cell).astype(int)
            if not (here := (element >= 0) & (element < shape[1])).any():
                continue
            at = boxes, np.where(here, element, 0)
            z = argument.map(lambda x: x[..., *at, None])  # noqa: B023
            for sign, cuts, edge in (
                (1, least > lo[at], Interval.point(-least[:, None]) + reach[0]),
                (-1, most < hi[at], Interval.point(most[:, None]) + reach[1]),
            ):
                self.conditions.append((here & cuts, z.scaled(sign) + Form.of(edge)))
            self.impossible |= here & ((least > hi[at]) | (most < lo[at]))
            lo[at] = np.where(here, np.clip(lo[at], least, most), lo[at])
            hi[at] = np.where(here, np.clip(hi[at], least, most), hi[at])

        several = (lo < hi) & (hi - lo < 2.0**52)
        self.doubt += np.log2(np.where(several, hi - lo + 1, 1)).sum(axis=1)
        at = boxes, several.argmax(axis=1)
        new = several[at] & (self.undecided[:, CELL] < 0)
        self.undecided[new] = np.stack([self.first_cell + at[1], lo[at], hi[at]], axis=1)[new]
        return Interval(lo, hi)


MOST_PAIRED_INPUTS = 8
"""Up to this many coordinates, the product of each two of them is a symbol of its own."""


@dataclass(frozen=True, eq=False)
class Slots:
    """Some elements of each box, packed to the left so that arrays stay as narrow as they can."""

    places: Indices
    """Of shape (boxes, slots): positions in a flattened (boxes, elements) array."""
    used: Mask

    @classmethod
    def of(cls, mask: Mask, most: int, worth: Floats) -> "Slots":
        """The elements in `mask`; where there are more than `most`, those of greatest `worth`."""
        counts = mask.sum(axis=1)
        if counts.max() > most:
            rank = np.argsort(np.argsort(np.where(mask, -worth, np.inf), axis=1), axis=1)
            mask, counts = mask & (rank < most), np.minimum(counts, most)
        used = np.arange(counts.max()) < counts[:, None]
        places = np.zeros(used.shape, np.intp)
        places[used] = np.flatnonzero(mask)
        return cls(places, used)

    def take(self, values: Floats) -> Floats:
        """The chosen elements, and 0 in unused slots."""
        flat = values.reshape(*values.shape[:-2], values.shape[-2] * values.shape[-1])
        taken = flat.take(self.places, axis=-1)
        np.copyto(taken, 0, where=~self.used)
        return taken

    def put(self, target: Floats, values: Floats) -> None:
        np.put(target, self.places[self.used], values[self.used])


@dataclass(frozen=True, eq=False)
class Block:
    """The symbols that one operation made, a slot each."""

    start: int
    cause: Floats
    """Of shape (earlier symbols, boxes, slots): how much each of those widens each of these."""

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.cause.shape[-1])


@dataclass(frozen=True, eq=False)
class Kinks(Block):
    """Symbols defined by `relu(argument) = slope * argument + gap * (1 + symbol)`."""

    argument: Form
    slope: Floats
    gap: Floats
    fingerprint: Floats
    """Nearly equal for arguments that are multiples of each other; NaN in unused slots."""

    @cached_property
    def risk(self) -> Floats:
        """The most slack and size, on axis 1, that a substitution brings for each unit replaced."""
        steepest = np.maximum(self.slope, 1 - self.slope) / self.gap
        return np.stack([self.argument.slack, self.argument.size], axis=1) * steepest[:, None]


class Symbols:
    """The state of one pass over a batch of boxes. At most `capacity` symbols are made."""

    def __init__(self, inputs: int = 0, capacity: int = 0, cases: Cases | None = None) -> None:
        self.inputs = self.count = inputs
        self.capacity = capacity
        self.cases = cases
        self.blocks: list[Block] = []
        self.crowded = False
        """Whether a remainder went into `slack` for want of room."""
        self._pairs: Block | None = None

    @property
    def room(self) -> int:
        return max(self.capacity - self.count, 0)

    @property
    def kinks(self) -> list[Kinks]:
        return [block for block in self.blocks if isinstance(block, Kinks)]

    @property
    def paired(self) -> int:
        """How many coordinates have symbols for their products."""
        return self.inputs if self.inputs <= MOST_PAIRED_INPUTS else 0

    def pair_columns(self, boxes: int) -> slice:
        """The symbols `2 e[i]^2 - 1` and `e[i] e[j]`, in the order of `np.triu_indices`."""
        if self._pairs is None:
            first, second = np.triu_indices(self.paired)
            unit = np.eye(self.paired)
            cause = (unit[:, first] + unit[:, second])[:, None]
            self._pairs = Block(self.count, cause.repeat(boxes, axis=1))
            self.add(self._pairs)
        return self._pairs.columns

    def add(self, block: Block) -> None:
        self.blocks.append(block)
        self.count = block.columns.stop

    def slots(self, wanted: Mask, worth: Floats) -> Slots:
        slots = Slots.of(wanted, self.room, worth)
        self.crowded |= bool(slots.used.sum() < wanted.sum())
        return slots

    def widen(self, form: Form, radius: Floats, *causes: Form) -> Form:
        """`form` plus an unknown within `radius`, which shrinks as the `causes` do."""
        slots = self.slots((radius > 4 * form.slack) & (radius < np.inf), radius)
        if not slots.used.size:
            return form.loosened(radius)
        cause = np.zeros((self.count, *slots.used.shape))
        for source in causes:
            if len(source.terms):
                share = abs(slots.take(source.terms))
                cause[: len(share)] += np.nan_to_num(share / share.sum(axis=0))
        self.add(block := Block(self.count, cause))
        terms = np.zeros((self.count, *radius.shape))
        if len(form.terms):
            terms[: len(form.terms)] = form.terms
        columns = np.broadcast_to(np.arange(block.start, self.count), slots.used.shape)
        place(terms, slots, columns, slots.take(radius))
        left = radius.copy()
        slots.put(left, np.zeros(slots.used.shape))
        return Form(form.centre, terms, allowing(form.slack + left, 0.0, 0), form.size + radius)

    def opaque(self, span: Interval, *causes: Enclosure) -> Enclosure:
        """A value of which only the span is known."""
        forms = [cause.linear for cause in causes if cause.linear]
        if not forms or (span.lo == span.hi).all():
            return Enclosure(span)
        centre, radius = span.ball()
        return Enclosure(span, self.widen(Form.of(Interval.point(centre)), radius, *forms))

    def used(self, boxes: int) -> Floats:
        """How many symbols each box needed, the padding of its batch aside."""
        return sum((block.cause.any(axis=0).sum(axis=1) for block in self.blocks), np.zeros(boxes))

    def blame(self, weights: Floats) -> Floats:
        """Pass weights of shape (symbols, boxes) back to the coordinates that caused them."""
        weights = weights.copy()
        for block in reversed(self.blocks):
            if block.start < len(weights):
                share = abs(block.cause)
                scale = weights[block.columns].T / (share.sum(axis=0) + 1e-300)
                weights[: len(share)] += np.einsum("jbk,bk->jb", share, scale)
        return weights[: self.inputs]


def place(terms: Floats, slots: Slots, columns: Indices, values: Floats) -> None:
    """Give each chosen element its coefficient on the symbol in `columns`."""
    used = slots.used
    np.put(terms, columns[used] * terms[0].size + slots.places[used], values[used])
