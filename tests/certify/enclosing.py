"""Enclose a JAX function on boxes, and check the enclosure against exact values."""

import jax
import mpmath
import numpy as np

from jaxadapt.runtime.precision import Precision
from jaxadapt.solvers.prover.algebra import Algebra
from jaxadapt.solvers.prover.enclosures.affine import Cases, Enclosure, Symbols
from jaxadapt.solvers.prover.enclosures.intervals import Interval
from jaxadapt.solvers.prover.enclosures.relu import planes
from jaxadapt.solvers.prover.interpreter import record
from jaxadapt.solvers.prover.tape import Routine

mp = mpmath.mp.clone()
mp.prec = 2400  # a sum of any two floats is exact
rough = mpmath.mp.clone()
rough.prec = 200
UNDEFINED = (ZeroDivisionError, ValueError)


def routine_of(fn, dim):
    with Precision.host().active(), np.errstate(all="ignore"):
        tape = Algebra(dim)
        (cells,) = record(tape, jax.make_jaxpr(fn)(np.zeros(dim)), [np.arange(dim)])
        return Routine(tape, [cells])


def enclose(routine, lo, hi=None, capacity=400):
    """The enclosure on boxes, or at points, and the planes that are said to lie above it."""
    with np.errstate(all="ignore"):
        if hi is None:
            symbols, inputs = Symbols(), Enclosure(Interval.point(lo))
        else:
            symbols = Symbols(lo.shape[1], capacity, Cases(np.empty((len(lo), 0, 3))))
            inputs = Enclosure.coordinates(Interval(lo, hi))
        value = routine(symbols, inputs)[0].narrowed().repeated(len(lo))
        above = [(1, plane) for plane in [value.form, *planes(symbols, value.form)]]
        below = [(-1, plane) for plane in [-value.form, *planes(symbols, -value.form)]]
        return value.span, above + below


def random_boxes(rng, count, dim, least=-2.0, most=2.0):
    """Wide, thin and zero-width boxes, many with an end on a round number, where kinks lie."""
    lo = rng.uniform(least, most, (count, dim))
    lo = np.where(rng.random(lo.shape) < 0.3, np.clip(np.round(2 * lo) / 2, least, most), lo)
    scale = rng.choice([0, 1e-16, 1e-12, 1e-6, 1e-2, 0.2, 1, 3], (count, 1))
    width = scale * rng.choice([0, 0.5, 1, 1], lo.shape)
    lo = np.maximum(lo - width * rng.choice([0, 0, 0.3, 1], lo.shape), least)
    return lo, np.minimum(lo + width, most)


def assert_encloses(fn, exact, lo, hi, rng, capacity=400, also=()):
    """Check spans and planes at corners, inner points and `also`. Returns the boxes' spans."""
    routine = routine_of(fn, lo.shape[1])
    span, tops = enclose(routine, lo, hi, capacity)
    centre, radius = Interval(lo, hi).ball()
    shares = rng.random((4, *lo.shape))
    inner, corners = lo + shares[:2] * (hi - lo), np.where(shares[2:] < 0.5, lo, hi)
    for points in (*inner.clip(lo, hi), *corners, *also):
        thin, _ = enclose(routine, points)
        for box, point in enumerate(points):
            try:
                values = np.ravel(exact([mp.mpf(x) for x in point]))
            except UNDEFINED:
                assert not span.defined[box].all(), f"a bound where there is no value: {point}"
                assert not thin.defined[box].all()
                continue
            offsets = [mp.mpf(x) - c for x, c in zip(point, centre[box], strict=True)]
            for n, value in enumerate(values):
                for ends in span, thin:
                    assert not value < float(ends.lo[box, n])
                    assert not value > float(ends.hi[box, n])
                for sign, plane in tops if span.defined[box, n] else ():
                    assert sign * value <= _height(plane, box, n, offsets, radius[box])
    return span


def _height(plane, box, n, offsets, radius):
    """The most that a form can be at the point with these offsets from the box's centre."""
    if not np.isfinite(plane.slack[box, n]):
        return mp.inf
    terms = plane.terms[:, box, n].tolist()
    slopes = [mp.mpf(term) / r if r else 0 for term, r in zip(terms, radius.tolist(), strict=False)]
    rest = [plane.centre[box, n], plane.slack[box, n], *map(abs, terms[len(radius) :])]
    return mp.fdot(slopes, offsets) + mp.fsum(rest)


def real(name):
    """An mpmath function, to 200 bits, that has no complex or infinite values."""

    def function(*arguments):
        value = getattr(rough, name)(*map(rough.mpf, arguments))
        if not isinstance(value, rough.mpf) or not rough.isfinite(value):
            raise ValueError(name)
        return mp.mpf(value)

    return function
