"""Upper bounds on the final result, where it pays to search for the best line under each kink."""

from collections.abc import Iterator

import numpy as np

from jaxadapt.measure.certify.arithmetic.forms import Form
from jaxadapt.measure.certify.arithmetic.kinks import ceiling
from jaxadapt.measure.certify.arithmetic.symbols import Symbols

STEPS = (0.5, 0.25)


def planes(symbols: Symbols, form: Form) -> Iterator[Form]:
    """Forms that are each at least `form`: itself, then a few steps of descent on the lines."""
    yield form
    blocks = [kinks for kinks in symbols.kinks if kinks.start < len(form.terms)]
    if not blocks:
        return
    lines = {kinks.start: (kinks.slope.T[..., None] > 0.5) * 1.0 for kinks in blocks}
    yield (plane := ceiling(symbols, form, lines))
    for step in STEPS:
        # Follow the point where the plane peaks, and turn each line to the side that it lies on.
        peak = np.sign(plane.terms)
        for kinks in blocks:
            z, line = kinks.argument, lines[kinks.start]
            value = z.terms.transpose(1, 2, 0) @ peak[: len(z.terms)].transpose(1, 0, 2)
            value = (value + z.centre[..., None]).transpose(1, 0, 2)
            below = (line - kinks.slope.T[..., None]) * value / kinks.gap.T[..., None] - 1
            pressed = peak[kinks.columns] < 0
            np.copyto(peak[kinks.columns], below, where=pressed)
            lines[kinks.start] = np.clip(
                line + np.where(pressed & np.isfinite(value), step * np.sign(value), 0), 0, 1
            )
        yield (plane := ceiling(symbols, form, lines))
