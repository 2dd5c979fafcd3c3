"""Arithmetic on arrays of cells, in terms of the few operations that enclosures have."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxadapt.solvers.prover.enclosures import discrete, relu, smooth
from jaxadapt.solvers.prover.enclosures.affine import Enclosure
from jaxadapt.solvers.prover.enclosures.intervals import Interval
from jaxadapt.solvers.prover.tape import Cells, Tape

Combine = Callable[[Any, Any], Any]

_MOST_BRANCHES = 16


def total(_: Any, a: Enclosure, b: Enclosure) -> Enclosure:
    return a + b


def negative(_: Any, a: Enclosure) -> Enclosure:
    return -a


class Algebra(Tape):
    """A tape that records formulas. Nothing here approximates."""

    def __init__(self, inputs: int) -> None:
        super().__init__(inputs)
        self.zero, self.one = self.constant(0.0), self.constant(1.0)
        self._tests: dict[bytes, tuple[Cells, Cells]] = {}
        """For a comparison's cells, the operands `(a, b)` such that true means `a <= b`."""
        self._maxima: dict[int, tuple[Callable[[], tuple[Cells, Cells]], int]] = {}
        """For a cell that is the larger of two others, their arrays and its position in those."""
        self._rounded: dict[tuple[int, int], set[int]] = defaultdict(set)
        """For each float format, the cells that it is known to hold exactly."""

    def add(self, a: Cells, b: Cells) -> Cells:
        if self.equals(b, 0).all():
            return np.broadcast_arrays(a, b)[0]
        if self.equals(a, 0).all():
            return np.broadcast_arrays(a, b)[1]
        return self.elementwise(total, a, b)

    def negate(self, a: Cells) -> Cells:
        return self.elementwise(negative, a)

    def subtract(self, a: Cells, b: Cells) -> Cells:
        return self.add(a, self.negate(b))

    def multiply(self, a: Cells, b: Cells) -> Cells:
        if np.all(a == b):
            return self.elementwise(smooth.square, np.broadcast_arrays(a, b)[0])
        return self.elementwise(smooth.multiply, a, b)

    def times(self, a: Cells, factor: Any) -> Cells:
        return self.multiply(a, self.constant(factor))

    def divide(self, a: Cells, b: Cells) -> Cells:
        reciprocal = Interval.point(1.0) / self.value(b)
        if (reciprocal.lo == reciprocal.hi).all():
            return self.times(a, reciprocal)
        return self.elementwise(smooth.divide, a, b, settings=(bool((b < 0).all()),))

    def whole_power(self, a: Cells, exponent: int) -> Cells:
        if exponent < 0:
            return self.divide(self.one, self.whole_power(a, -exponent))
        if exponent < 2:
            return a if exponent else np.broadcast_to(self.one, a.shape)
        half = self.whole_power(a, exponent // 2)
        even = self.multiply(half, half)
        return self.multiply(even, a) if exponent % 2 else even

    def power(self, a: Cells, b: Cells) -> Cells:
        """Whole constant exponents are multiplied out, which keeps `0.5 ** n` exact."""
        a, b = np.broadcast_arrays(a, b)
        exponents = self.value(b).lo
        whole = self.equals(b, np.round(exponents)) & (abs(exponents) <= 1024)
        result = np.empty(a.shape, np.intp)
        result[~whole] = self.elementwise(smooth.power, a[~whole], b[~whole])
        for exponent in np.unique(exponents[whole]):
            here = whole & (exponents == exponent)
            result[here] = self.whole_power(a[here], int(exponent))
        return result

    def curve(self, name: str, a: Cells) -> Cells:
        return self.elementwise(smooth.CURVES[name], a)

    def rounded(self, a: Cells, exponent_bits: int, mantissa_bits: int) -> Cells:
        bits = min(exponent_bits, 11), min(mantissa_bits, 52)
        if not self._rounded[bits].issuperset(a.ravel().tolist()):
            a = self.elementwise(discrete.reduce_precision, a, settings=(*bits, np.rint))
            self._rounded[bits].update(a.ravel().tolist())
        return a

    def absolute(self, a: Cells) -> Cells:
        result, a = self.elementwise(relu.absolute, a), np.array(a)
        return self._as_maximum(result, lambda: (a, self.negate(a)))

    def maximum(self, a: Cells, b: Cells) -> Cells:
        a, b = map(np.array, np.broadcast_arrays(a, b))  # copies: callers may write to theirs
        for value, other in (a, b), (b, a):
            if self.equals(other, 0).all():
                return self.elementwise(relu.rectify, value)
        return self._as_maximum(self.elementwise(relu.maximum, a, b), lambda: (a, b))

    def branches(self, value: Cells) -> Cells:
        """Cells whose largest is this one. Bounding each is tighter than relaxing their kink."""
        found, pending = list[int](), [int(value)]
        while pending:
            cell = pending.pop()
            if cell in self._maxima and len(found) + len(pending) < _MOST_BRANCHES:
                operands, position = self._maxima[cell]
                pending += [int(np.ravel(cells)[position]) for cells in operands()][::-1]
            else:
                found.append(cell)
        return np.array(found)

    def _as_maximum(self, result: Cells, operands: Callable[[], tuple[Cells, Cells]]) -> Cells:
        if result.size <= _MOST_BRANCHES:
            self._maxima |= {int(c): (operands, n) for n, c in enumerate(result.ravel()) if c >= 0}
        return result

    def minimum(self, a: Cells, b: Cells) -> Cells:
        return self.negate(self.maximum(self.negate(a), self.negate(b)))

    def clamp(self, least: Cells, a: Cells, most: Cells) -> Cells:
        return self.minimum(self.maximum(a, least), most)

    def less(self, a: Cells, b: Cells) -> Cells:
        if np.all(a == b):  # as in `isnan`: false, provided that there is a value
            a, b = np.broadcast_arrays(a, b)[0], self.constant(-np.inf)
        result = self.elementwise(discrete.less, a, b)
        self._tests[result.tobytes()] = np.array(a), np.array(b)  # callers may write to theirs
        return result

    def opposite(self, a: Cells) -> Cells:
        result = self.subtract(self.one, a)
        if test := self._tests.get(a.tobytes()):
            self._tests[result.tobytes()] = test[::-1]
        return result

    def at_most(self, a: Cells, b: Cells) -> Cells:
        return self.opposite(self.less(b, a))

    def equal(self, a: Cells, b: Cells) -> Cells:
        return self.both(self.at_most(a, b), self.at_most(b, a))

    def both(self, a: Cells, b: Cells) -> Cells:
        return self.elementwise(discrete.both, a, b)

    def either(self, a: Cells, b: Cells) -> Cells:
        return self.opposite(self.both(self.opposite(a), self.opposite(b)))

    def where(self, which: Cells, yes: Cells, no: Cells) -> Cells:
        """A choice between the two sides of its own comparison is a kink, not a jump."""
        which, yes, no = np.broadcast_arrays(which, yes, no)
        test = self._tests.get(which.tobytes())
        if test and np.broadcast_shapes(*map(np.shape, test)) == which.shape:
            if self._same(test[0], yes) and self._same(test[1], no):
                return self.minimum(yes, no)
            if self._same(test[0], no) and self._same(test[1], yes):
                return self.maximum(yes, no)
        taken = self.equals(which, 1)
        result: Cells = np.where(taken, yes, no)
        unknown = ~(taken | self.equals(which, 0))
        result[unknown] = self.elementwise(
            discrete.select, which[unknown], no[unknown], yes[unknown]
        )
        return result

    def choose(self, which: Cells, *cases: Cells) -> Cells:
        """`cases[which]`, elementwise."""
        if len(cases) == 2:
            return self.where(which, cases[1], cases[0])
        result = cases[-1]
        for number in range(len(cases) - 2, -1, -1):
            result = self.where(
                self.less(which, self.constant(number + 0.5)), cases[number], result
            )
        return result

    def reduce(self, combine: Combine, a: Cells, axes: Any, empty: float) -> Cells:
        """Combine along `axes` as a balanced tree."""
        a = np.moveaxis(a, axes, range(len(axes)))
        a = a.reshape(int(np.prod(a.shape[: len(axes)])), *a.shape[len(axes) :])
        if not len(a):
            return np.broadcast_to(self.constant(empty), a.shape[1:])
        while half := len(a) // 2:
            a = np.concatenate([combine(a[:half], a[half : 2 * half]), a[2 * half :]])
        return a[0, ...]

    def accumulate(self, combine: Combine, a: Cells, axis: int, reverse: bool) -> Cells:
        """Running totals along `axis`, by doubling the stride."""
        a = np.moveaxis(a, axis, 0)[:: -1 if reverse else 1]
        stride = 1
        while stride < len(a):
            a = np.concatenate([a[:stride], combine(a[:-stride], a[stride:])])
            stride *= 2
        return np.moveaxis(a[:: -1 if reverse else 1], 0, axis)

    def matmul(self, a: Cells, b: Cells) -> Cells:
        """The product of two matrices."""
        if (b >= 0).any() and (a < 0).all():
            return self.matmul(b.T, a.T).T
        if (b >= 0).any() or not a.size * b.size:
            return self.reduce(self.add, self.multiply(a[:, :, None], b), (1,), 0)
        matrix = smooth.Matrix(*self.value(b).ball())
        cells = self.apply(smooth.transform, [a], len(a) * b.shape[1], (matrix,))
        return cells.reshape(len(a), b.shape[1])

    def _same(self, a: Cells, b: Cells) -> bool:
        value = self.value(b)
        return bool(np.all((a == b) | self.equals(a, value.lo) & (value.lo == value.hi)))
