"""ReLU, `abs` and `maximum`: the triangle relaxation, and back-substitution as in alpha-CROWN.

relu(z) >= line * z for any line in [0, 1], so a kink's symbol is at least
-1 + (line - slope) z / gap. Where its coefficient is negative, that can replace the bound -1.
Every choice of lines is sound, so they are chosen in plain floating point.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxadapt.runtime.arguments import Floats, Mask
from jaxadapt.solvers.prover.enclosures.affine import (
    Enclosure,
    Form,
    Kinks,
    Slots,
    Symbols,
    allowing,
)
from jaxadapt.solvers.prover.enclosures.intervals import EPS, Indices, Interval

_STEPS = (0.5, 0.25, 0.125)
"""How far the lines turn in each round of descent."""


def ceiling(symbols: Symbols, form: Form) -> Floats:
    """An upper bound from one substitution. This overwrites `form.terms`."""
    blocks = _behind(symbols, form)
    return _substituted(form, blocks, _first_lines(blocks)).highest()


def planes(symbols: Symbols, form: Form) -> Iterator[Form]:
    """Forms that are each at least `form`, from a few rounds of descent on the lines."""
    if blocks := _behind(symbols, form):
        lines = _first_lines(blocks)
        yield (plane := _substituted(form.map(np.copy), blocks, lines))
        for step in _STEPS:
            lines = _turned(plane, blocks, lines, step)
            yield (plane := _substituted(form.map(np.copy), blocks, lines))


def given(conditions: Sequence[tuple[Mask, Form]], form: Form) -> Iterator[Form]:
    """Forms that are at least `form` wherever each condition's form is non-negative.

    Any positive multiple of one can be added; the one chosen leaves the least slope.
    """
    for assumed, condition in conditions:
        terms = condition.padded(len(form.terms))
        factor = -(terms * form.terms).sum(axis=0) / (terms * terms).sum(axis=0)
        if (helps := assumed[:, None] & (factor > 0) & (condition.slack < np.inf)).any():
            yield (form := (form + condition.scaled(factor)).where(helps, form))


def _behind(symbols: Symbols, form: Form) -> list[Kinks]:
    return [kinks for kinks in symbols.kinks if kinks.start < len(form.terms)]


def _first_lines(blocks: Sequence[Kinks]) -> list[Floats]:
    """Whichever of 0 and 1 leaves less area under the kink."""
    return [kinks.slope.T[..., None].round() for kinks in blocks]


def _tilt(kinks: Kinks, line: Floats) -> Floats:
    return (line - kinks.slope.T[..., None]) / kinks.gap.T[..., None]


def _substituted(form: Form, blocks: Sequence[Kinks], lines: Sequence[Floats]) -> Form:
    """This overwrites `form.terms`."""
    terms, centre = form.terms, form.centre.copy()
    errors = np.zeros((len(centre), 2, centre.shape[1]))
    for kinks, line in zip(blocks[::-1], lines[::-1], strict=True):
        if terms[kinks.columns].min() >= 0:
            continue
        z, gain = kinks.argument, np.minimum(terms[kinks.columns], 0)
        errors -= kinks.risk @ gain.swapaxes(0, 1)
        gain *= _tilt(kinks, line)
        update = np.empty_like(terms[: len(z.terms)])
        np.matmul(z.terms.swapaxes(0, 1), gain.swapaxes(0, 1), out=update.swapaxes(0, 1))
        terms[: len(update)] += update
        centre += (z.centre[:, None] @ gain.swapaxes(0, 1))[:, 0]
    size = form.size + errors[:, 1]
    return Form(centre, terms, allowing(form.slack + errors[:, 0], size, len(terms) + 4), size)


def _turned(
    plane: Form, blocks: Sequence[Kinks], lines: Sequence[Floats], step: float
) -> list[Floats]:
    """Follow the point where `plane` peaks, and turn each line to the side that it lies on."""
    peak, turned = np.sign(plane.terms), []
    for kinks, line in zip(blocks, lines, strict=True):
        z = kinks.argument
        value = z.terms.transpose(1, 2, 0) @ peak[: len(z.terms)].swapaxes(0, 1)
        value = (value + z.centre[..., None]).swapaxes(0, 1)
        pressed = peak[kinks.columns] < 0
        peak[kinks.columns] += pressed * _tilt(kinks, line) * value
        turned.append(np.clip(line + pressed * np.where(value > 0, step, -step), 0, 1))
    return turned


_ZERO = Interval.point(0.0)


def rectify(symbols: Symbols, z: Enclosure) -> Enclosure:
    if not z.linear:
        return Enclosure(z.span.maximum(_ZERO))
    kink = _Relaxation(symbols, z)
    return kink.enclose(kink.span.maximum(_ZERO), kink.form, kink.slope)


def absolute(symbols: Symbols, z: Enclosure) -> Enclosure:
    """|z| = 2 relu(z) - z."""
    if not z.linear:
        return Enclosure(abs(z.span))
    kink = _Relaxation(symbols, z)
    return kink.enclose(abs(kink.span), kink.form, 2 * kink.slope - 1, times=2)


def maximum(symbols: Symbols, a: Enclosure, b: Enclosure) -> Enclosure:
    """max(a, b) = b + relu(a - b)."""
    a, b = a.narrowed(), b.narrowed()
    if not (a.linear or b.linear):
        return Enclosure(a.span.maximum(b.span))
    kink = _Relaxation(symbols, a - b)
    blend = a.form.scaled(kink.slope) + b.form.scaled(1 - kink.slope)
    # An infinite constant has no form, and must not spoil that of the operand which beats it.
    if not np.isfinite(blend.slack).all():
        blend = a.form.where(kink.slope == 1, b.form.where(kink.slope == 0, blend))
    return kink.enclose(a.span.maximum(b.span), blend, np.ones(()))


class _Relaxation:
    """relu(z) = slope * z + gap * (1 + symbol), where `gap` is 0 if z keeps one sign."""

    def __init__(self, symbols: Symbols, z: Enclosure) -> None:
        self.span, self.form = z.form.narrow(z.span)
        slots = self._crossing(symbols)
        if slots.used.size and symbols.kinks:
            self._refine(symbols, slots)
            slots = self._crossing(symbols)

        lo, hi = self.span.lo, self.span.hi
        rise, fall = np.maximum(hi, 0), np.maximum(-lo, 0)
        # Adding 1 rounds the slope so that 1 - slope is exact.
        self.slope = np.where(lo >= 0, 1, (rise / (rise + fall) + 1) - 1)
        height = np.fmax(self.slope * fall, (1 - self.slope) * rise)
        self.gap = height * (0.5 + 2 * EPS)
        self.slack = self.gap.copy()
        self.slots, self.count = slots, len(self.form.terms)
        if slots.used.size:
            self._name(symbols)

    def enclose(self, span: Interval, form: Form, factor: Floats, times: int = 1) -> Enclosure:
        """`factor * form + times * gap * (1 + symbol)`."""
        known = len(form.terms)
        terms = np.empty((max(known, self.count), *self.gap.shape))
        terms[known:] = 0
        form = form.scaled(factor, out=terms[:known])
        gap = self.gap * times
        if self.slots.used.size:
            terms[self.columns, *self.elements] += gap[self.elements]
        size = form.size + 2 * gap
        slack = allowing(form.slack + self.slack * times, size, 2)
        return Enclosure(span, Form(form.centre + gap, terms, slack, size))

    def _crossing(self, symbols: Symbols) -> Slots:
        depth = np.minimum(-self.span.lo, self.span.hi)
        return symbols.slots(depth > 4 * self.form.slack, depth)

    def _refine(self, symbols: Symbols, slots: Slots) -> None:
        """Bound the end that is nearer to 0 again, this time through the earlier kinks."""
        lo, hi = slots.take(self.span.lo), slots.take(self.span.hi)
        upper_end = hi < -lo
        end = ceiling(symbols, self.form.map(slots.take).scaled(np.where(upper_end, 1.0, -1.0)))
        slots.put(self.span.lo, np.where(upper_end, lo, np.fmax(lo, -end)))
        slots.put(self.span.hi, np.where(upper_end, np.fmin(hi, end), hi))

    def _name(self, symbols: Symbols) -> None:
        """Give each crossing a symbol: a new one, or that of an earlier kink in the same place."""
        slots, z = self.slots, self.form.map(self.slots.take)
        slope, gap = slots.take(self.slope), np.where(slots.used, slots.take(self.gap), 1)
        mixed = np.tensordot(np.sin(np.arange(len(z.terms)) ** 2 + 1.0), z.terms, 1) + z.centre
        kinks = Kinks(symbols.count, z.terms, z, slope, gap, mixed / z.size)
        symbols.add(kinks)
        columns = np.tile(np.arange(kinks.start, symbols.count), (len(gap), 1))
        slack, slope, gap = np.zeros(gap.shape), slope.copy(), gap.copy()

        for earlier, new, old in _twins(symbols.kinks):
            ratio, rest = _multiple(z, new, earlier.argument, old)
            distance = allowing(abs(rest.centre) + rest.radius() + rest.slack, 0.0, 0)
            near = distance < np.minimum(gap[new] / 16, 8 * rest.slack)
            new, old = (new[0][near], new[1][near]), (old[0][near], old[1][near])
            # relu(z) - slope * z scales with z, is 1-Lipschitz, and equals that of -z, 1 - slope.
            slope[new] = np.where(ratio[near] > 0, earlier.slope[old], 1 - earlier.slope[old])
            gap[new] = abs(ratio[near]) * earlier.gap[old]
            slack[new], columns[new] = distance[near], earlier.start + old[1]

        for target, values in (self.slope, slope), (self.gap, gap), (self.slack, slack):
            slots.put(target, values)
        self.count, self.columns = symbols.count, columns[slots.used]
        self.elements = np.divmod(slots.places[slots.used], self.gap.shape[1])


Where = tuple[Indices, Indices]


def _twins(blocks: list[Kinks]) -> list[tuple[Kinks, Where, Where]]:
    """The (box, slot) of kinks in the last block, and of earlier ones with the same fingerprint."""
    prints = abs(np.concatenate([block.fingerprint for block in blocks], axis=1))
    boxes = np.flatnonzero((np.diff(np.sort(prints, axis=1), axis=1) < 1e-9).any(axis=1))
    if not len(boxes):
        return []
    starts = np.cumsum([0, *(block.gap.shape[1] for block in blocks)])
    same = abs(prints[boxes, starts[-2] :, None] - prints[boxes, None]) < 1e-9
    first = same.argmax(axis=2)
    row, slot = np.nonzero(same.any(axis=2) & (first < np.arange(starts[-2], starts[-1])))
    box, first = boxes[row], first[row, slot]
    owner = np.searchsorted(starts, first, side="right") - 1
    return [
        (blocks[i], (box[own], slot[own]), (box[own], first[own] - starts[i]))
        for i in np.unique(owner)
        for own in [owner == i]
    ]


def _multiple(a: Form, here: Where, b: Form, there: Where) -> tuple[Floats, Form]:
    """A ratio, and `a - ratio * b`, for the chosen elements of each."""
    a, b = a.map(lambda x: x[..., *here]), b.map(lambda x: x[..., *there])
    ratio = np.sign((a.padded(len(b.terms)) * b.terms).sum(axis=0)) * a.size / b.size
    return ratio, a + b.scaled(-ratio)
