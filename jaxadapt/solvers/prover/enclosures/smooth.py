"""Products, products by a constant matrix, and smooth functions of one value."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from jaxadapt.runtime.arguments import Floats, Mask
from jaxadapt.solvers.prover.enclosures.affine import Enclosure, Form, Symbols, allowing
from jaxadapt.solvers.prover.enclosures.intervals import Interval, around, corners, down, up


def multiply(symbols: Symbols, a: Enclosure, b: Enclosure) -> Enclosure:
    if a.linear and b.linear:
        a, b = a.narrowed(), b.narrowed()
        return Enclosure(
            a.span * b.span, symbols.widen(*product(symbols, a.form, b.form), a.form, b.form)
        )
    varying, fixed = (a, b) if a.linear else (b, a)
    if not varying.linear:
        return Enclosure(a.span * b.span)
    factor, doubt = fixed.span.ball()
    form = varying.linear.scaled(factor)
    if doubt.any():
        form = form.loosened(allowing(doubt * varying.span.magnitude, 0.0, 0))
    return Enclosure(a.span * b.span, form)


def square(symbols: Symbols, a: Enclosure) -> Enclosure:
    if not (a := a.narrowed()).linear:
        return Enclosure(a.span.square())
    form = symbols.widen(*product(symbols, a.form, a.form, same=True), a.form)
    return Enclosure(a.span.square(), form)


def product(symbols: Symbols, a: Form, b: Form, same: bool = False) -> tuple[Form, Floats]:
    """A form for `a * b`, and a bound on what it leaves out. `same` says that `a` is `b`.

    Products of two coordinates are kept, so they cancel between a prediction and its target.
    """
    paired = symbols.paired
    off_centre = Form(np.zeros_like(a.centre), a.terms, a.slack, a.size)
    form = b.scaled(a.centre) + off_centre.scaled(b.centre)
    near_a, near_b = a.radius(slice(paired)), b.radius(slice(paired))
    far_a, far_b = (f.radius(slice(paired, None)) + f.slack for f in (a, b))
    far = allowing(far_a * far_b, 0.0, 1) / (2 if same else 1)
    remainder = allowing(near_a * far_b + far_a * near_b + far, 0.0, 3)

    shift, size = far * same, form.size + near_a * near_b + far
    terms = form.terms
    if paired:
        columns = symbols.pair_columns(len(size))
        first, second = np.triu_indices(paired)
        p, q = a.padded(paired), b.padded(paired)
        pairs = p[first] * q[second] + p[second] * q[first]
        pairs[first == second] /= 4
        shift += pairs[first == second].sum(axis=0)
        terms = form.padded(max(len(terms), columns.stop))
        terms[columns] += pairs
    return Form(form.centre + shift, terms, allowing(form.slack, size, paired + 4), size), remainder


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


LIBRARY_ERROR = 2.0**-47
"""The relative error assumed of NumPy's and SciPy's functions: 32 ulps or more."""

_ONE = Interval.point(1.0)
Image = Callable[[Interval], Interval]


@dataclass(frozen=True)
class Curve:
    """`image(x)` encloses f(x), and `bend(x, f(x))` encloses f''(x)."""

    image: Image
    bend: Callable[[Interval, Interval], Interval]

    def __call__(self, symbols: Symbols, z: Enclosure) -> Enclosure:
        """On [l, u], f(z) is its chord plus f''(somewhere) (z - l)(z - u) / 2."""
        z = z.narrowed()
        span = self.image(z.span)
        if not z.linear:
            return Enclosure(span)
        ends = Interval.point(z.span.lo), Interval.point(z.span.hi)
        left, right = map(self.image, ends)
        slope = np.nan_to_num((right.lo - left.lo) / (z.span.hi - z.span.lo), posinf=0, neginf=0)
        chord = (left - ends[0] * slope).hull(right - ends[1] * slope)

        # Where the second derivative is steady, its mean multiplies an exact quadratic.
        half_bend, width = self.bend(z.span, span) * 0.5, ends[1] - ends[0]
        mean, spread = half_bend.ball()
        others = z.linear.radius(slice(symbols.paired, None)) + z.linear.slack
        steady = (spread < abs(mean) / 2) & (others < width.hi / 16)
        mean = np.where(steady, mean, 0)
        sag = Interval(-(width.square() * 0.25).hi, np.zeros(mean.shape))
        offset = chord + (half_bend - Interval.point(mean)) * sag

        sloped = offset.hi - offset.lo < span.hi - span.lo
        centre, radius = offset.where(sloped, span).ball()
        form = z.linear.scaled(np.where(sloped, slope, 0))
        if (mean := np.where(sloped, mean, 0)).any():
            after_start, after_end = (z.linear + Form.of(-end) for end in ends)
            parabola, rest = product(symbols, after_start, after_end)
            form += parabola.scaled(mean)
            radius = allowing(radius + rest * abs(mean), 0.0, 1)
        flat = Form.of(Interval.point(np.zeros(centre.shape)))
        if not (usable := np.isfinite(form.slack + radius)).all():
            form = form.where(usable, flat)
            centre, radius = np.where(usable, (centre, radius), span.ball())
        form += Form.of(Interval.point(centre))
        return Enclosure(span, symbols.widen(form, radius, z.linear))


def _values(function: Callable[[Any], Any], x: Interval, exact_at: float = 0) -> Interval:
    """The hull of `function` at both ends."""
    ends, _ = corners(x, _ONE)
    return around(function(ends), ends == exact_at, LIBRARY_ERROR)


def _monotone(
    function: Callable[[Any], Any],
    least: float = -np.inf,
    most: float = np.inf,
    exact_at: float = 0,
) -> Image:
    return lambda x: _values(function, x, exact_at).meet(least, most)


def _wave(function: Callable[[Any], Any], peak: float) -> Image:
    """A sinusoid with a maximum `peak` turns from 0."""

    def image(x: Interval) -> Interval:
        turns, blur = x.map(lambda end: end / (2 * np.pi)), (x.magnitude + 1) * LIBRARY_ERROR
        top, bottom = (
            np.floor(turns.hi - at + blur) >= turns.lo - at - blur for at in (peak, peak + 0.5)
        )
        ends = _values(function, x).meet(-1, 1)
        whole = Interval(np.where(bottom, -1, ends.lo), np.where(top, 1, ends.hi))
        return whole.only(x.magnitude < np.inf)

    return image


def _powers(x: Interval, p: Interval) -> Interval:
    """x^p is monotone in each for x >= 0. A negative x needs a whole p, and 0 a positive one."""
    base, exponent = corners(x, p)
    exact = (base == 0) | (base == 1) | (exponent == 0)
    span = around(np.power(base, exponent), exact, LIBRARY_ERROR)
    whole = (p.lo == p.hi) & (p.lo == np.round(p.lo))
    through_zero = (x.lo <= 0) & (x.hi >= 0)
    span = span.hull(Interval.point(0.0)).where(through_zero & (p.hi > 0), span)
    span = span.meet(np.where((x.lo >= 0) | (p.lo % 2 == 0), 0, -np.inf), np.inf)
    return span.only(((x.lo >= 0) | whole) & (~through_zero | (p.lo >= 0)) & x.defined & p.defined)


def power(symbols: Symbols, base: Enclosure, exponent: Enclosure) -> Enclosure:
    base, exponent = base.narrowed(), exponent.narrowed()
    p = exponent.span
    if not exponent.linear or (p.lo == p.hi).all():
        curve = Curve(lambda x: _powers(x, p), lambda x, _: p * (p - 1) * _powers(x, p - 2))
        return curve(symbols, base) if base.linear else Enclosure(_powers(base.span, p))
    span = _powers(base.span, p)
    form = EXP(symbols, multiply(symbols, exponent, LOG(symbols, base))).form
    if not (usable := np.isfinite(form.slack)).all():
        form = form.where(usable, symbols.opaque(span, base, exponent).form)
    return Enclosure(span, form)


def divide(symbols: Symbols, a: Enclosure, b: Enclosure, by_constant: bool) -> Enclosure:
    b = b.narrowed()
    linear = multiply(symbols, a, _RECIPROCAL(symbols, b)).linear if a.linear or b.linear else None
    span = a.span / b.span
    if by_constant:
        # XLA multiplies by the reciprocal, so 49 / 49 runs as less than 1. The span holds both.
        products = a.span.map(lambda end: end * (1 / b.span.lo))
        span = span.hull(products).hull(Interval(products.hi, products.lo))
    return Enclosure(span, linear)


def _root(x: Interval) -> Interval:
    """A square root whose square gives the argument back is exact."""
    roots = _values(np.sqrt, x).meet(0, np.inf)
    plain = x.map(np.sqrt)
    lo, hi = (Interval.point(end).square() for end in (plain.lo, plain.hi))
    return Interval(
        np.where(lo.hi <= x.lo, plain.lo, roots.lo), np.where(hi.lo >= x.hi, plain.hi, roots.hi)
    ).only(x.lo >= 0)


def _rounded(value: float) -> Interval:
    return Interval.point(value) * Interval(np.array(1 - 2.0**-50), np.array(1 + 2.0**-50))


PI = _rounded(np.pi)
_RECIPROCAL = Curve(lambda x: _ONE / x, lambda _, y: y.square() * y * 2)
EXP = Curve(_monotone(np.exp, least=0), lambda _, y: y)
LOG = Curve(
    lambda x: _values(np.log, x, exact_at=1).only(x.lo > 0), lambda x, _: -(_ONE / x).square()
)

CURVES = {
    "exp": EXP,
    "log": LOG,
    "expm1": Curve(_monotone(np.expm1, least=-1), lambda _, y: y + 1),
    "log1p": Curve(
        lambda x: _values(np.log1p, x).only(x.lo > -1), lambda x, _: -(_ONE / (x + 1)).square()
    ),
    "sqrt": Curve(_root, lambda x, y: _ONE / (x * y) * -0.25),
    "cbrt": Curve(_monotone(np.cbrt), lambda x, y: y / x.square() * _rounded(-2 / 9)),
    "sin": Curve(_wave(np.sin, 0.25), lambda _, y: -y),
    "cos": Curve(_wave(np.cos, 0.0), lambda _, y: -y),
    "tanh": Curve(_monotone(np.tanh, -1, 1), lambda _, y: y * (y.square() - 1) * 2),
    "logistic": Curve(_monotone(special.expit, 0, 1), lambda _, y: y * (y - 1) * (y - 0.5) * 2),
    "atan": Curve(_monotone(np.arctan), lambda x, _: x * -2 / (x.square() + 1).square()),
    "erf": Curve(
        _monotone(special.erf, -1, 1),
        lambda x, _: x * EXP.image(-x.square()) * _rounded(-4 / np.sqrt(np.pi)),
    ),
}
