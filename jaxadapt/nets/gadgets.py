"""The formulas that the paper's networks are made of. `network` turns any of them into layers."""

import math
from collections.abc import Sequence

from jaxadapt.nets.building import MAX_DEPTH, Signal, relu, total
from jaxadapt.runtime.arguments import number_between, whole_number


def absolute(t: Signal) -> Signal:
    """|t|."""
    return relu(t) + relu(-t)


def maximum(values: Sequence[Signal], *, nonnegative: bool = False) -> Signal:
    """The largest of `values`, as a tree: its size is linear in their number, a chain's is not."""
    if not values:
        raise ValueError("values must hold at least one signal")
    if len(values) == 1:
        return values[0]
    middle = len(values) // 2
    a, b = (maximum(half, nonnegative=nonnegative) for half in (values[:middle], values[middle:]))
    return relu(a - b) + (relu(b) if nonnegative else relu(b) - relu(-b))


def hat(x: Signal, centre: Signal | float, width: float) -> Signal:
    """(1 - |x - centre| / width)_+, equation (7)."""
    return relu(1 - absolute(x - centre) / number_between("width", width, 0, math.inf))


def bump(x: Sequence[Signal], centre: Sequence[Signal | float], side: float, eta: float) -> Signal:
    """Lemma C.1: 1 within `eta * side` of the centre of a cube, falling to 0 on its faces."""
    side = number_between("side", side, 0, math.inf)
    eta = number_between("eta", eta, 0, 0.5)
    # x - centre is formed before any scaling, where it is exact for dyadic points.
    gaps = [relu(absolute(a - c) - eta * side) for a, c in zip(x, centre, strict=True)]
    return relu(1 - maximum(gaps, nonnegative=True) / ((0.5 - eta) * side))


def tent(t: Signal, folds: int = 1) -> Signal:
    """The tent map 2 min(t, 1 - t) on [0, 1], applied `folds` times. Exact in floats."""
    for _ in range(whole_number("folds", folds, 0, MAX_DEPTH)):
        t = 2 * relu(t) - 4 * relu(t - 0.5)
    return t


def square(t: Signal, folds: int) -> Signal:
    """t^2 on [0, 1], from above, with largest error exactly 4^-(folds + 1)."""
    return _signed_squares([t], [1], folds)


def product(a: Signal, b: Signal, folds: int) -> Signal:
    """Lemma B.1: ab on [0, 1]^2 with largest error exactly 4^-(folds + 1); 0 if a or b is.

    >>> from jaxadapt.nets import network
    >>> net = network(lambda v: product(v[0], v[1], folds=3), inputs=2)
    >>> net([0.5, 0.25]), net.size
    (array([0.125]), 52)
    """
    return _signed_squares([relu((a + b) / 2), absolute((a - b) / 2)], [1, -1], folds)


def _signed_squares(values: list[Signal], signs: list[int], folds: int) -> Signal:
    """The sum of sign * (t - T(t)/4 - T(T(t))/16 - ...), whose partial sums must be >= 0."""
    result = total([sign * t for sign, t in zip(signs, values, strict=True)])
    for fold in range(1, whole_number("folds", folds, 0, MAX_DEPTH) + 1):
        values = [tent(t) for t in values]
        correction = total([sign * t for sign, t in zip(signs, values, strict=True)])
        result = relu(result) - correction * 0.25**fold
    return result
