"""A network in exact rational arithmetic, for results that rounding must not touch."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any

import numpy as np

from jaxadapt.nets.relu_net import ReluNet

Vector = list[Fraction]


class ExactNet:
    """The real function that a network's stored weights define."""

    def __init__(self, net: ReluNet) -> None:
        self._layers = [
            [
                ([(int(i), Fraction(row[i])) for i in np.flatnonzero(row)], Fraction(offset))
                for row, offset in zip(weights, bias, strict=True)
            ]
            for weights, bias in net.to_layers()
        ]

    def __call__(self, x: Iterable[Any]) -> Vector:
        values = [Fraction(value) for value in x]
        for index in range(len(self._layers)):
            values = self._apply(index, values)
        return values

    def along(self, start: Sequence[Any], end: Sequence[Any]) -> dict[Fraction, Vector]:
        """Its outputs from `start` (at 0) to `end` (at 1), at every point where they may bend."""
        knots = {Fraction(at): [Fraction(v) for v in x] for at, x in enumerate((start, end))}
        for index in range(len(self._layers)):
            knots = _with_crossings(knots) if index else knots
            knots = {at: self._apply(index, values) for at, values in knots.items()}
        return knots

    def _apply(self, index: int, values: Vector) -> Vector:
        values = [max(value, Fraction(0)) for value in values] if index else values
        return [sum((w * values[i] for i, w in terms), bias) for terms, bias in self._layers[index]]


def _with_crossings(knots: dict[Fraction, Vector]) -> dict[Fraction, Vector]:
    """Add a knot wherever a coordinate changes sign between two."""
    refined = dict(knots)
    for (left, before), (right, after) in pairwise(knots.items()):
        ends = list(zip(before, after, strict=True))
        for share in {a / (a - b) for a, b in ends if a * b < 0}:
            refined[left + share * (right - left)] = [a + share * (b - a) for a, b in ends]
    return dict(sorted(refined.items()))
