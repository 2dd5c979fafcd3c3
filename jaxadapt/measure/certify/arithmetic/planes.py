"""Tighter upper bounds on a form, by substituting back through the kinks behind its symbols.

relu(z) >= line * z for any line in [0, 1], so a kink's symbol is at least
-1 + (line - slope) z / gap. Where its coefficient is negative, that can replace the bound -1.
Every choice of lines is sound, so they are chosen in plain floating point.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxadapt.measure.certify.arithmetic.forms import Form, allowing
from jaxadapt.measure.certify.arithmetic.intervals import Mask
from jaxadapt.measure.certify.arithmetic.symbols import Kinks, Symbols
from jaxadapt.runtime.arguments import Floats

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
