"""The unknowns that forms are linear in: a box's coordinates, then what each relaxation leaves."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxadapt.measure.certify.arithmetic.cases import Cases
from jaxadapt.measure.certify.arithmetic.forms import Enclosure, Form, allowing
from jaxadapt.measure.certify.arithmetic.intervals import Indices, Interval, Mask
from jaxadapt.runtime.arguments import Floats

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
