"""Comparisons, rounding, selection, look-ups and integer operations. Booleans are 0 and 1."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxadapt.runtime.arguments import Floats
from jaxadapt.solvers.prover.enclosures.affine import Enclosure, Symbols
from jaxadapt.solvers.prover.enclosures.intervals import Interval

_WHOLE = 2.0**53
"""Floats hold every whole number below this."""
_NEARBY = 8
"""A look-up among more entries than this is bounded by the whole table."""


def less(symbols: Symbols, a: Enclosure, b: Enclosure) -> Enclosure:
    excess = (b - a).narrowed()
    surely = (a.span.hi < b.span.lo) | (excess.span.lo > 0)
    never = (a.span.lo >= b.span.hi) | (excess.span.hi <= 0)
    span = Interval(surely.astype(float), (~never).astype(float))
    span = span.only(a.span.defined & b.span.defined)
    # Under an assumption, 1 means that the excess is at least 0, and 0 that it is at most 0.
    return _step(symbols, span, excess, reach=(1, 0))


def staircase(
    symbols: Symbols, z: Enclosure, function: Callable[[Floats], Floats], reach: tuple[float, float]
) -> Enclosure:
    """An exact, non-decreasing function with whole values; see `Cases.decide` for `reach`."""
    z = z.narrowed()
    return _step(symbols, z.span.map(function), z, reach)


def reduce_precision(
    symbols: Symbols,
    z: Enclosure,
    exponent_bits: int,
    mantissa_bits: int,
    rounding: Callable[[Floats], Floats],
) -> Enclosure:
    """Round to a narrower format, which has no subnormals, by `np.rint` or `np.trunc`."""
    largest = 2 ** (exponent_bits - 1)  # its sizes run from 2^(2 - largest) to below 2^largest

    def unit(x: Floats) -> Any:
        return np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1 - mantissa_bits, -1074))

    def rounded(x: Floats) -> Any:
        x = rounding(x / unit(x)) * unit(x)
        x = np.where(abs(x) < np.ldexp(1.0, 2 - largest), 0, x)
        return np.where(abs(x) >= np.ldexp(1.0, largest), x * np.inf, x)

    z = z.narrowed()
    span = z.span.map(rounded)
    if not z.linear:
        return Enclosure(span)
    error = unit(z.span.magnitude) / (2 if rounding is np.rint else 1)
    radius = np.where(
        span.magnitude < np.inf, np.maximum(error, np.ldexp(1.0, 2 - largest)), np.inf
    )
    moved = Enclosure(span, symbols.widen(z.linear, radius, z.linear))
    return Enclosure(span).where(span.lo == span.hi, moved)


def _step(symbols: Symbols, span: Interval, z: Enclosure, reach: tuple[float, float]) -> Enclosure:
    return symbols.opaque(symbols.cases.decide(span, z.form, reach) if symbols.cases else span, z)


def select(symbols: Symbols, which: Enclosure, no: Enclosure, yes: Enclosure) -> Enclosure:
    """`yes` where `which` is 1. A fault in the branch not taken does not matter."""
    chosen = which.span.lo == 1
    decided = chosen | (which.span.hi == 0)
    shape = np.broadcast_shapes(chosen.shape, no.span.lo.shape, yes.span.lo.shape)
    result = yes.where(np.broadcast_to(chosen, shape), no)
    if not decided.all():
        either = Enclosure(no.span.hull(yes.span))
        if result.linear or which.linear:
            middle = (no.form + yes.form).scaled(0.5).map(lambda x: _stretched(x, shape))
            radius = np.where(decided, 0, ((yes - no).narrowed().span * 0.5).magnitude)
            either.linear = symbols.widen(middle, np.broadcast_to(radius, shape), which.form)
        result = result.where(decided, either)
    return Enclosure(result.span.only(which.span.defined), result.linear)


def look_up(symbols: Symbols, table: Enclosure, index: Enclosure) -> Enclosure:
    """`table[index]` for each box. The index is already clamped to the table."""
    size = table.span.lo.shape[1]
    first, last = (
        np.nan_to_num(end).clip(0, size - 1).astype(int) for end in (index.span.lo, index.span.hi)
    )
    rows = np.arange(len(table.span.lo))[:, None]

    def at(positions: Any) -> Callable[[Floats], Floats]:
        return lambda values: values[..., rows, positions]

    result = table.map(at(first))
    if (widest := (last - first).max()) > 0:
        entries, span = table.narrowed().span, result.span
        for offset in range(1, min(widest, _NEARBY) + 1):
            span = span.hull(entries.map(at(np.minimum(first + offset, last))))
        if widest > _NEARBY:
            whole = Interval(entries.lo.min(1, keepdims=True), entries.hi.max(1, keepdims=True))
            span = whole.where(last - first > _NEARBY, span)
        result = result.where(first == last, symbols.opaque(span, index))
    return Enclosure(result.span.only(index.span.defined), result.linear)


def both(symbols: Symbols, a: Enclosure, b: Enclosure) -> Enclosure:
    return symbols.opaque(-(-a.span).maximum(-b.span), a, b)


def integer_function(
    symbols: Symbols, a: Enclosure, b: Enclosure, function: Callable[[Any, Any], Any]
) -> Enclosure:
    """A quotient, remainder or bit operation, NaN where it has no value. It is exact on single
    values; otherwise it needs no more bits than its operands, and a sign only if one has one."""
    x, y = a.span, b.span
    size = np.maximum(x.magnitude, y.magnitude)
    single = (x.lo == x.hi) & (y.lo == y.hi) & (size < _WHOLE)
    exact = function(*(np.where(single, end, 1).astype(np.int64) for end in (x.lo, y.lo)))
    rough = Interval(np.where(np.minimum(x.lo, y.lo) >= 0, 0, -2 * size), 2 * size)
    # Among whole numbers, a function that lacks a value lacks it at the least second operand or 0.
    probes = (np.nan_to_num(end).clip(-1, 1).astype(np.int64) for end in (x.lo, y.lo, y.hi))
    left, least, most = probes
    total = np.isfinite(function(left, least) + function(left, np.clip(0, least, most)))
    span = Interval.point(exact).where(single, rough.only(total & x.defined & y.defined))
    return symbols.opaque(span, a, b)


def power_of_two(symbols: Symbols, bits: Enclosure) -> Enclosure:
    """The factor of a left shift. Shifting by 64 already clears every bit."""
    span = bits.span.map(lambda n: np.ldexp(1.0, np.nan_to_num(n).clip(0, 64).astype(int)))
    return symbols.opaque(span.only(bits.span.defined & (bits.span.lo >= 0)), bits)


def wrap(symbols: Symbols, z: Enclosure, least: int, most: int) -> Enclosure:
    """What an integer type with this range makes of a whole number."""
    z = z.narrowed()
    lo, hi = np.ceil(z.span.lo), np.floor(z.span.hi)
    result = Enclosure(Interval(lo, hi), z.linear)
    if (fits := (lo >= least) & (hi < most + 1.0) | ~z.span.defined).all():
        return result
    known = (lo == hi) & (abs(lo) < _WHOLE / 2) & (most < _WHOLE / 2)
    wrapped = Interval.point((lo - least) % (most - least + 1.0) + least)
    anything = Interval(np.full(lo.shape, float(least)), np.full(lo.shape, float(most)))
    return result.where(fits, symbols.opaque(wrapped.where(known, anything), z))


def _stretched(values: Floats, shape: tuple[int, ...]) -> Floats:
    return np.broadcast_to(values, values.shape[:-2] + shape)
