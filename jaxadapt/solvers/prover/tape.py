"""A straight-line program on enclosures. Every scalar has a numbered cell.

An array is an array of cell numbers, so reshaping and constant indexing cost nothing at run time.
Operations on constants are done at once, in the same arithmetic as the rest.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxadapt.runtime.arguments import Mask
from jaxadapt.runtime.clock import require_time
from jaxadapt.solvers.prover.enclosures.affine import Enclosure, Symbols
from jaxadapt.solvers.prover.enclosures.intervals import SMALLEST, Indices, Interval, down, up

Cells = Any
"""An integer array of cell numbers. Constants have negative ones."""
Operation = Callable[..., Enclosure]

MOST_STEPS = 20_000
MOST_CELLS = 2**23


class TooLargeError(ValueError):
    """The program is past one of `certify`'s limits."""


def _require_within(steps: int, cells: int = 0) -> None:
    if steps > MOST_STEPS or cells > MOST_CELLS:
        raise TooLargeError(
            f"certify unrolls the family and the learner, and takes up to {MOST_STEPS:,} "
            f"operations on {MOST_CELLS:,} values in all; use worst_case instead"
        )


@dataclass(frozen=True, eq=False)
class Operand:
    """How to assemble some cells: pieces of earlier results and of constants, and their order."""

    pieces: list[tuple[int, Indices | None]]
    constant: Enclosure | None
    order: Indices | None

    def read(self, results: dict[int, Enclosure]) -> Enclosure:
        parts = [_columns(results[step], columns) for step, columns in self.pieces]
        parts += [self.constant] if self.constant else []
        return _columns(parts[0] if len(parts) == 1 else Enclosure.joined(parts), self.order)


@dataclass(frozen=True, eq=False)
class Step:
    operation: Operation
    operands: list[Operand]
    settings: tuple[Any, ...]
    first_cell: int
    size: int


class Tape:
    """Step 0 stands for the inputs."""

    def __init__(self, inputs: int) -> None:
        self.steps = [Step(lambda _, z: z, [], (), 0, inputs)]
        self._starts = np.zeros(MOST_STEPS + 1, np.intp)
        self._constants = np.empty((2, 1024))
        self._stored = 0
        self._known: dict[Hashable, Cells] = {}
        self._charged = 0

    def charge(self, ahead: int = 0) -> None:
        """Count one operation, and refuse a program that has too many, or will have."""
        self._charged += 1
        _require_within(self._charged + ahead)

    def constant(self, value: Any) -> Cells:
        if isinstance(value, Interval):
            return self._store(value)
        exact = np.asarray(value)
        if exact.size == 1 and (key := (exact.item(), exact.shape)) in self._known:
            return self._known[key]
        span = Interval.point(exact)
        if exact.dtype.kind in "iu":
            span = span.where(span.magnitude < 2.0**53, Interval(down(span.lo), up(span.hi)))
        elif (subnormal := (abs(exact) < SMALLEST) & (exact != 0)).any():  # XLA reads these as 0
            span = span.hull(Interval.point(0.0)).where(subnormal, span)
        cells = self._store(span)
        return self._known.setdefault(key, cells) if exact.size == 1 else cells

    def value(self, cells: Cells) -> Interval:
        """The constants in `cells`; NaN for those that vary."""
        lo, hi = np.where(cells < 0, self._constants[:, np.maximum(~cells, 0)], np.nan)
        return Interval(lo, lo if np.array_equal(lo, hi) else hi)

    def equals(self, cells: Cells, value: Any) -> Mask:
        """Which cells surely hold this constant."""
        span = self.value(cells)
        return np.asarray((span.lo == value) & (span.hi == value))

    def elementwise(self, operation: Operation, *arrays: Cells, settings: Any = ()) -> Cells:
        _require_within(0, np.broadcast(*arrays).size)
        stacked = np.array(np.broadcast_arrays(*arrays))
        fixed = (stacked < 0).all(axis=0)
        result = np.empty(fixed.shape, np.intp)
        for part in fixed, ~fixed:
            if size := int(part.sum()):
                result[part] = self.apply(operation, list(stacked[:, part]), size, settings)
        return result

    def apply(
        self, operation: Operation, arrays: Sequence[Cells], size: int, settings: Any = ()
    ) -> Cells:
        """The `size` cells that hold `operation(symbols, *flat arrays, *settings)`."""
        if all((cells < 0).all() for cells in arrays):
            operands = (Enclosure(self.value(cells.reshape(1, -1))) for cells in arrays)
            return self._store(operation(Symbols(), *operands, *settings).span).ravel()
        key = operation, settings, *(cells.tobytes() for cells in arrays)
        if key not in self._known:
            start = self.steps[-1].first_cell + self.steps[-1].size
            _require_within(len(self.steps), start + size)
            self._starts[len(self.steps)] = start
            self.steps.append(
                Step(operation, list(map(self.operand, arrays)), settings, start, size)
            )
            self._known[key] = np.arange(start, start + size)
        return self._known[key]

    def operand(self, cells: Cells) -> Operand:
        cells = np.ravel(cells)
        owners: Any = np.searchsorted(self._starts[: len(self.steps)], cells, side="right") - 1
        pieces = []
        for owner in np.unique(owners[owners >= 0]):
            step = self.steps[owner]
            pieces.append(
                (int(owner), _unless_all(cells[owners == owner] - step.first_cell, step.size))
            )
        fixed = cells[cells < 0]
        constant = Enclosure(self.value(fixed[None])) if len(fixed) else None
        order = np.argsort(np.argsort(np.where(owners < 0, len(self.steps), owners), stable=True))
        return Operand(pieces, constant, _unless_all(order, len(cells)))

    def _store(self, span: Interval) -> Cells:
        start, self._stored = self._stored, self._stored + span.lo.size
        _require_within(0, self._stored)
        if self._stored > self._constants.shape[1]:
            self._constants = np.pad(self._constants, [(0, 0), (0, self._stored)])
        self._constants[:, start : self._stored] = span.lo.ravel(), span.hi.ravel()
        return np.asarray(~np.arange(start, self._stored).reshape(span.lo.shape))


def _unless_all(columns: Indices, size: int) -> Indices | None:
    return None if np.array_equal(columns, np.arange(size)) else columns


def _columns(value: Enclosure, columns: Indices | None) -> Enclosure:
    return value if columns is None else value.map(lambda x: x.take(columns, axis=-1))


class Routine:
    """The steps of a tape that `outputs` need, to be run on batches of boxes."""

    def __init__(self, tape: Tape, outputs: Sequence[Cells]) -> None:
        self.outputs = [tape.operand(cells) for cells in outputs]
        needed = {0, *(step for output in self.outputs for step, _ in output.pieces)}
        self.plan: list[tuple[int, Step, set[int]]] = []
        self.width = live = 1 + sum(tape.steps[number].size for number in needed)
        """The most values that are held at once."""
        for number in range(len(tape.steps) - 1, 0, -1):
            if number in needed:
                step = tape.steps[number]
                last_read = {n for operand in step.operands for n, _ in operand.pieces} - needed
                needed |= last_read
                self.plan.append((number, step, last_read))
                live += sum(tape.steps[n].size for n in last_read)
                self.width = max(self.width, live)
                live -= step.size
        self.plan.reverse()

    def __call__(
        self, symbols: Symbols, inputs: Enclosure, blur: Callable[[Step], float] | None = None
    ) -> list[Enclosure]:
        """`blur` gives a relative error to add to each step's result."""
        results = {0: inputs}
        for number, step, last_read in self.plan:
            require_time()
            if symbols.cases:
                symbols.cases.first_cell = step.first_cell
            operands = [operand.read(results) for operand in step.operands]
            result = step.operation(symbols, *operands, *step.settings)
            if result.linear and (result.span.lo == result.span.hi).all():
                result = Enclosure(Interval.point(result.span.lo))  # known exactly, so cheaper
            if blur and (error := blur(step)):
                result = Enclosure(result.span * Interval(np.array(1 - error), np.array(1 + error)))
            results[number] = result
            for finished in last_read:
                del results[finished]
        return [output.read(results) for output in self.outputs]
