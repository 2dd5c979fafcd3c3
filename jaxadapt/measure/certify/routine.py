"""Running a tape."""

import time
from collections.abc import Sequence

from jaxadapt.measure.certify.arithmetic.forms import Enclosure
from jaxadapt.measure.certify.arithmetic.intervals import Interval
from jaxadapt.measure.certify.arithmetic.symbols import Symbols
from jaxadapt.measure.certify.tape import Cells, Step, Tape


class OutOfTime(Exception):
    """The deadline passed in the middle of a batch."""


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

    def __call__(self, symbols: Symbols, inputs: Enclosure, deadline: float) -> list[Enclosure]:
        results = {0: inputs}
        for number, step, last_read in self.plan:
            if time.monotonic() > deadline:
                raise OutOfTime
            if symbols.cases:
                symbols.cases.first_cell = step.first_cell
            operands = [operand.read(results) for operand in step.operands]
            result = step.operation(symbols, *operands, *step.settings)
            if result.linear and (result.span.lo == result.span.hi).all():
                result = Enclosure(Interval.point(result.span.lo))  # known exactly, so cheaper
            results[number] = result
            for finished in last_read:
                del results[finished]
        return [output.read(results) for output in self.outputs]
