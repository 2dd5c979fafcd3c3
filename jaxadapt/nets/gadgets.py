"""The formulas that the paper's networks are made of. `network` turns any of them into layers."""

import math
from collections.abc import Sequence

from jaxadapt.nets.building import MAX_DEPTH, Signal, relu, total
from jaxadapt.runtime.arguments import number_between, whole_number


def absolute(t: Signal) -> Signal:
    """The signal |t| of a signal `t`, from two neurons.

    >>> from jaxadapt.nets import network
    >>> network(lambda v: absolute(v[0]), inputs=1)([-3.0])
    array([3.])
    """
    return relu(t) + relu(-t)


def maximum(values: Sequence[Signal], *, nonnegative: bool = False) -> Signal:
    """The largest of several signals, as a tree, whose size is linear in their number.

    Args:
        values: The signals.
        nonnegative: A promise that none is negative, which saves a neuron for each.

    Raises:
        ValueError: There are no values.

    >>> from jaxadapt.nets import network
    >>> network(maximum, inputs=3)([-1.0, 5.0, 2.0])
    array([5.])
    """
    if not values:
        raise ValueError("values must hold at least one signal")
    if len(values) == 1:
        return values[0]
    middle = len(values) // 2
    a, b = (maximum(half, nonnegative=nonnegative) for half in (values[:middle], values[middle:]))
    return relu(a - b) + (relu(b) if nonnegative else relu(b) - relu(-b))


def hat(x: Signal, centre: Signal | float, width: float) -> Signal:
    """The signal max(1 - |x - centre| / width, 0) of equation (7).

    Args:
        x: A signal.
        centre: Where the hat is 1: a signal or a number.
        width: How far from there it reaches 0.

    Raises:
        TypeError, ValueError: `width` is not a positive number.

    >>> from jaxadapt.nets import network
    >>> network(lambda v: hat(v[0], 0.5, 0.25), inputs=1)([0.625])
    array([0.5])
    """
    return relu(1 - absolute(x - centre) / number_between("width", width, 0, math.inf))


def bump(x: Sequence[Signal], centre: Sequence[Signal | float], side: float, eta: float) -> Signal:
    """The signal of Lemma C.1: 1 near the centre of a cube, falling to 0 on its faces.

    Args:
        x: A signal for each coordinate.
        centre: A signal or a number for each coordinate.
        side: The cube's side.
        eta: The bump is 1 within `eta * side` of the centre, in the maximum norm.

    Raises:
        ValueError: `side` is not positive, `eta` is not strictly between 0 and 1/2, or `x` and
            `centre` differ in length.

    >>> from jaxadapt.nets import network
    >>> network(lambda v: bump(v, [0.5, 0.5], side=1, eta=0.25), inputs=2)([0.5, 0.875])
    array([0.5])
    """
    side = number_between("side", side, 0, math.inf)
    eta = number_between("eta", eta, 0, 0.5)
    # x - centre is formed before any scaling, where it is exact for dyadic points.
    gaps = [relu(absolute(a - c) - eta * side) for a, c in zip(x, centre, strict=True)]
    return relu(1 - maximum(gaps, nonnegative=True) / ((0.5 - eta) * side))


def tent(t: Signal, folds: int = 1) -> Signal:
    """The signal of the tent map 2 min(t, 1 - t), iterated. It is exact in floats.

    Args:
        t: A signal in [0, 1].
        folds: How many times the map is applied. Each takes a layer.

    Raises:
        TypeError, ValueError: `folds` is not a whole number from 0 to 65,536.

    >>> from jaxadapt.nets import network
    >>> network(lambda v: tent(v[0], folds=2), inputs=1)([0.25])
    array([1.])
    """
    for _ in range(whole_number("folds", folds, 0, MAX_DEPTH)):
        t = 2 * relu(t) - 4 * relu(t - 0.5)
    return t


def square(t: Signal, folds: int) -> Signal:
    """A signal that approximates t^2 from above.

    Args:
        t: A signal in [0, 1].
        folds: The largest error is exactly 4^-(folds + 1). Each takes a layer.

    Raises:
        TypeError, ValueError: `folds` is not a whole number from 0 to 65,536.

    >>> from jaxadapt.nets import network
    >>> network(lambda v: square(v[0], folds=2), inputs=1)([0.75])
    array([0.5625])
    """
    return _signed_squares([t], [1], folds)


def product(a: Signal, b: Signal, folds: int) -> Signal:
    """A signal that approximates ab, and is 0 if a or b is (Lemma B.1).

    Args:
        a, b: Signals in [0, 1].
        folds: The largest error is exactly 4^-(folds + 1). Each takes a layer.

    Raises:
        TypeError, ValueError: `folds` is not a whole number from 0 to 65,536.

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
