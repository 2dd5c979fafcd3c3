"""Proofs that two values are equal as real numbers, which equal floats are not: value numbering.

Each value gets a number. If its enclosure is a single float, that is the number. Otherwise it is a
hash of the operation and of its operands' numbers, or the number of the operand that a decided
branch passes on. So equal numbers mean one real, or one formula of the same reals, but for a
collision of 52-bit hashes. Unequal numbers mean nothing.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxadapt.core.spaces import Region
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.precision import Precision
from jaxadapt.solvers.prover import algebra
from jaxadapt.solvers.prover.enclosures import discrete, relu, smooth
from jaxadapt.solvers.prover.enclosures.affine import Enclosure, Symbols
from jaxadapt.solvers.prover.enclosures.intervals import Interval
from jaxadapt.solvers.prover.interpreter import record
from jaxadapt.solvers.prover.tape import Operand, Routine, Step

Hashes = NDArray[np.uint64]

_VALUES_IN_A_BATCH = 2**17
_COMMUTATIVE = (algebra.total, smooth.multiply, relu.maximum)


class Numbered(NamedTuple):
    """Equal `numbers` show that two values are equal, and disjoint enclosures that they differ."""

    numbers: Floats
    lo: Floats
    hi: Floats


class ValueNumbering:
    """Numbers for the results of `function(point)`. Making it raises what `certify` would."""

    def __init__(self, function: Callable[[Any], Any], region: Region) -> None:
        tape, cells = algebra.Algebra(region.dim), region.point(np.arange(region.dim))
        with Precision.host().active(), np.errstate(all="ignore"):
            traced = jax.make_jaxpr(function)(region.point(region.lower))
            self.routine = Routine(tape, record(tape, traced, jax.tree.leaves(cells)))
        self._salts: dict[Hashable, int] = {}

    def __call__(self, rows: Floats) -> Numbered:
        """Each of its arrays has the shape (rows, results)."""
        size = max(_VALUES_IN_A_BATCH // self.routine.width, 1)
        with np.errstate(all="ignore"):
            parts = [self._run(rows[i : i + size]) for i in range(0, len(rows), size)]
        return Numbered(*map(np.vstack, zip(*parts, strict=True)))

    def _run(self, rows: Floats) -> list[Floats]:
        values = {0: Enclosure(Interval.point(rows))}
        numbered = dict(values)
        for index, step, last_read in self.routine.plan:
            operands = [operand.read(values) for operand in step.operands]
            numbers = [self._read(operand, numbered) for operand in step.operands]
            span = step.operation(Symbols(), *operands, *step.settings).span
            if step.operation is discrete.less:
                span = Interval.point(0.0).where((numbers[0] == numbers[1]) & span.defined, span)
            number = span.lo
            if not (exact := span.lo == span.hi).all():
                number = np.where(exact, number, self._derived(step, operands, numbers))
            values[index], numbered[index] = Enclosure(span), Enclosure(Interval.point(number))
            for finished in last_read:
                del values[finished], numbered[finished]
        (output,) = self.routine.outputs
        span = output.read(values).span
        arrays = self._read(output, numbered), span.lo, span.hi
        return [np.broadcast_to(array, (len(rows), array.shape[1])) for array in arrays]

    def _read(self, operand: Operand, numbered: dict[int, Enclosure]) -> Floats:
        """A constant that is only known to lie in an interval gets a number for its place."""
        span = operand.read(numbered).span
        if span.lo is span.hi:
            return span.lo
        places = _as_number(_hash(np.arange(1.0, span.lo.shape[1] + 1)) + self._salt(operand))
        return np.where(span.lo == span.hi, span.lo, places)

    def _derived(self, step: Step, operands: Sequence[Enclosure], numbers: list[Floats]) -> Floats:
        operation, spans = step.operation, [operand.span for operand in operands]
        salt = self._salt((operation, step.settings))
        if operation is algebra.negative:
            return -numbers[0]
        if operation is smooth.transform:
            return _as_number(_times(numbers[0], *step.settings) + salt)
        if operation is discrete.look_up:
            return _looked_up(numbers[0], numbers[1], spans[1], salt)

        hashes = [_hash(number) for number in numbers]
        if operation in _COMMUTATIVE:
            hashes = [hashes[0] + hashes[1]]
        combined = np.full((1, 1), salt)
        for part in hashes:
            combined = _mixed(combined + part)
        result = _as_number(combined)
        for applies, number in _passed_on(operation, spans, numbers):
            result = np.where(applies, number, result)
        return result

    def _salt(self, key: Hashable) -> np.uint64:
        count = self._salts.setdefault(key, len(self._salts) + 1)
        return np.uint64(_mixed(np.array([count], np.uint64))[0])


def _passed_on(operation: Any, spans: list[Interval], numbers: list[Floats]) -> list[Any]:
    """Pairs of a condition, and the number of the operand that the result then equals."""
    a, b = numbers[0], numbers[-1]
    if operation is discrete.select:
        return [(a == 0, numbers[1]), (a == 1, numbers[2])]
    if operation is relu.maximum:
        return [((a == b) | (spans[0].lo >= spans[1].hi), a), (spans[1].lo >= spans[0].hi, b)]
    if operation is relu.rectify:
        return [(spans[0].lo >= 0, a)]
    if operation is relu.absolute:
        return [(spans[0].lo >= 0, a), (spans[0].hi <= 0, -a)]
    if operation is algebra.total:
        return [(b == 0, a), (a == 0, b)]
    if operation is smooth.multiply:
        return [(b == 1, a), (a == 1, b)]
    return []


def _looked_up(table: Floats, index: Floats, span: Interval, salt: np.uint64) -> Floats:
    known = span.lo == span.hi
    place = np.where(known, span.lo, 0).astype(int)
    entry: Floats = table[np.arange(len(table))[:, None], place]
    if known.all():
        return entry
    entries: Any = _hash(table) + np.arange(table.shape[1], dtype=np.uint64)
    whole: Any = _mixed(entries).sum(axis=1, keepdims=True)
    return np.where(known, entry, _as_number(_mixed(whole + salt) + _hash(index)))


def _times(numbers: Floats, matrix: smooth.Matrix) -> Hashes:
    """A hash of each sum of products, to which a factor of 0 adds nothing."""
    inputs, outputs = matrix.weights.shape
    places = _hash(np.arange(1.0, inputs * outputs + 1)).reshape(inputs, outputs) ^ np.uint64(2**63)
    weights = np.where(matrix.doubt == 0, _hash(matrix.weights), places)
    sums: Hashes = _hash(numbers).reshape(-1, inputs) @ weights
    return sums.reshape(len(numbers), -1)


def _hash(numbers: Floats) -> Hashes:
    """0 for either zero."""
    bits: Any = numbers + 0.0
    return _mixed(bits.view(np.uint64))


def _mixed(bits: Hashes) -> Hashes:
    """The finaliser of SplitMix64, a bijection that fixes 0."""
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


def _as_number(bits: Hashes) -> Floats:
    """A float near 2^-900, where a real value is as unlikely to meet it as another hash."""
    return (_mixed(bits) >> np.uint64(12) | np.uint64(123 << 52)).view(np.float64)
