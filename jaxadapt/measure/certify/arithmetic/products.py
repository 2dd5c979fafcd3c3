"""Products of enclosures."""

import numpy as np

from jaxadapt.measure.certify.arithmetic.forms import Enclosure, Form, allowing
from jaxadapt.measure.certify.arithmetic.symbols import Symbols
from jaxadapt.runtime.arguments import Floats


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
