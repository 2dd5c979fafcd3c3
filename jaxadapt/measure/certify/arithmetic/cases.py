"""Case distinctions. No box around a jump is small enough, so each side is taken in turn."""

import numpy as np

from jaxadapt.measure.certify.arithmetic.forms import Form
from jaxadapt.measure.certify.arithmetic.intervals import Interval, Mask
from jaxadapt.runtime.arguments import Floats

CELL, LEAST, MOST = range(3)
"""An assumption says that the whole number in a cell of the tape lies between two ends."""


class Cases:
    """The assumptions of a batch of boxes, of shape (boxes, count, 3), and what comes of them."""

    def __init__(self, assumptions: Floats) -> None:
        self.assumptions = assumptions
        self.first_cell = 0
        """Where the operation now running puts its results."""
        self.undecided = np.full((len(assumptions), 3), -1.0)
        """Each box's first cell that may hold several whole numbers, and their range."""
        self.doubt = np.zeros(len(assumptions))
        """How many case distinctions would decide all such cells."""
        self.impossible = np.zeros(len(assumptions), bool)
        self.conditions: list[tuple[Mask, Form]] = []
        """Forms of one element that the assumptions make non-negative in the marked boxes."""

    def decide(self, values: Interval, argument: Form, reach: tuple[float, float]) -> Interval:
        """Apply the assumptions to a step function, which takes the value n only for arguments
        from `n - reach[0]` to `n + reach[1]`."""
        boxes = np.arange(len(self.assumptions))
        shape = len(boxes), values.lo.shape[1]
        lo, hi = (np.broadcast_to(end, shape).copy() for end in (values.lo, values.hi))
        for cell, least, most in self.assumptions.transpose(1, 2, 0):
            element = (cell - self.first_cell).astype(int)
            if not (here := (element >= 0) & (element < shape[1])).any():
                continue
            at = boxes, np.where(here, element, 0)
            z = argument.map(lambda x: x[..., *at, None])  # noqa: B023
            for sign, cuts, edge in (
                (1, least > lo[at], Interval.point(-least[:, None]) + reach[0]),
                (-1, most < hi[at], Interval.point(most[:, None]) + reach[1]),
            ):
                self.conditions.append((here & cuts, z.scaled(sign) + Form.of(edge)))
            self.impossible |= here & ((least > hi[at]) | (most < lo[at]))
            lo[at] = np.where(here, np.clip(lo[at], least, most), lo[at])
            hi[at] = np.where(here, np.clip(hi[at], least, most), hi[at])

        several = (lo < hi) & (hi - lo < 2.0**52)
        self.doubt += np.log2(np.where(several, hi - lo + 1, 1)).sum(axis=1)
        at = boxes, several.argmax(axis=1)
        new = several[at] & (self.undecided[:, CELL] < 0)
        self.undecided[new] = np.stack([self.first_cell + at[1], lo[at], hi[at]], axis=1)[new]
        return Interval(lo, hi)
