"""Products by a constant matrix, a BLAS call for all boxes and symbols at once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxadapt.measure.certify.arithmetic.forms import Enclosure, Form, allowing
from jaxadapt.measure.certify.arithmetic.intervals import Interval, Mask, down, up
from jaxadapt.measure.certify.arithmetic.symbols import Symbols
from jaxadapt.runtime.arguments import Floats

_GRAIN = 2.0**-20
"""Sums of products of its multiples are exact in any order, while they stay below 2^13."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """Constants of shape (in, out), each within `doubt` of its entry in `weights`."""

    weights: Floats
    doubt: Floats

    @cached_property
    def absolute(self) -> Floats:
        return abs(self.weights)

    @cached_property
    def roundings(self) -> int:
        """Adding a zero is exact, so a sparse matrix rounds less."""
        return int(np.count_nonzero(self.absolute + self.doubt, axis=0).max()) + 1

    @cached_property
    def known(self) -> bool:
        return not self.doubt.any()

    @cached_property
    def coarse(self) -> bool:
        return self.known and bool(_coarse(self.weights).all())

    def error(self, slack: Floats, size: Floats) -> Floats:
        """How far the product can be off, for operands within `slack` of values of this size."""
        error = _times(allowing(slack, size, self.roundings), self.absolute)
        if not self.known:
            error += _times(size + slack, self.doubt)
        return allowing(error, 0.0, self.roundings)

    def exact(self, centre: Floats, radius: Floats) -> Mask:
        """Where a product by coarse weights is exact, as in networks that are built by hand."""
        size = np.where((radius == 0) & _coarse(centre), abs(centre), 2.0**60)
        return _times(size, self.absolute) < 2.0**12


def transform(_: Symbols, a: Enclosure, matrix: Matrix) -> Enclosure:
    """`a @ matrix`, where the elements of `a` are the rows of a matrix, one after another."""
    centre, radius = a.span.ball()
    middle, reach = _times(centre, matrix.weights), matrix.error(radius, abs(centre))
    span = Interval(down(middle - reach), up(middle + reach))
    if matrix.coarse:
        span = Interval.point(middle).where(matrix.exact(centre, radius) & span.defined, span)
    if not (form := a.linear):
        return Enclosure(span)
    centre, terms = _times(form.centre, matrix.weights), _times(form.terms, matrix.weights)
    slack, size = matrix.error(form.slack, form.size), _times(form.size, matrix.absolute)
    form = Form(centre, terms, slack, size)
    if matrix.coarse and (exact := span.lo == span.hi).any():
        form = Form.of(span).where(exact, form)
    return Enclosure(span, form)


def _times(values: Floats, weights: Floats) -> Floats:
    inputs, outputs = weights.shape
    product = values.reshape(-1, inputs) @ weights
    return product.reshape(*values.shape[:-1], values.shape[-1] // inputs * outputs)


def _coarse(values: Floats) -> Mask:
    mask: Mask = np.rint(values / _GRAIN) * _GRAIN == values
    return mask
