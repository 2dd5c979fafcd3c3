"""Branch and bound: divide the boxes with the highest bounds until none is far above a witness."""

import math
import time
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from jaxadapt.core.bounds import UNBOUNDED, Bound, Strength
from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.measure.certify.arithmetic.intervals import down
from jaxadapt.measure.certify.boxes import Boxes
from jaxadapt.measure.certify.prover import Prover
from jaxadapt.measure.certify.tape import OutOfTime
from jaxadapt.measure.problem import Problem
from jaxadapt.measure.results import WorstCase
from jaxadapt.measure.witness import confirm
from jaxadapt.runtime.arguments import Floats, number_between, whole_number
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.progress import progress

MOST_BYTES = 2**28
"""The most memory that open boxes may take."""
FILL = 32


class Stop(StrEnum):
    """Why `certify` stopped. The bracket is valid in every case."""

    TOLERANCE = "tolerance"
    TIME = "time"
    MEMORY = "memory"
    RESOLUTION = "resolution"


_ADVICE = {
    Stop.TOLERANCE: "the bracket is within tol",
    Stop.TIME: "time ran out; raise seconds or tol",
    Stop.MEMORY: "too many boxes were open; raise tol",
    Stop.RESOLUTION: "no division narrows the bracket; raise tol, or look for a pole or a tie",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Certificate(WorstCase):
    """A worst case with both ends proved, unless `upper` is infinite."""

    stopped: Stop
    boxes: int
    """How many boxes were bounded."""

    def __repr__(self) -> str:
        return (
            f"{super().__repr__()}\n  stopped after {self.boxes:,} boxes: {_ADVICE[self.stopped]}"
        )

    __str__ = __repr__


def certify(
    family: Family, learner: Learner, *, tol: float = 1e-4, seconds: float = 60.0, seed: int = 0
) -> Certificate:
    """Prove a lower and an upper bound on the largest error of `learner` on `family`.

    It stops once `upper - lower <= tol`, or after `seconds` with the bracket that it has.

    >>> from jaxadapt import Box, InContext
    >>> parabolas = Family(lambda a, x: a * x**2, tasks=Box(0, 1), domain=Box(0, 1))
    >>> chord = InContext([1.0], lambda context, x: context.y[0] * x)
    >>> result = certify(parabolas, chord, tol=1e-9)
    >>> result.lower <= 0.25 <= result.upper <= 0.25 + 1e-9
    True
    """
    tol = number_between("tol", tol, 0, math.inf)
    deadline = time.monotonic() + number_between("seconds", seconds, 0, math.inf)
    random = np.random.default_rng(whole_number("seed", seed))
    with Precision.host().active(), np.errstate(all="ignore"):
        search = _Search(Problem.of(family, learner), tol, deadline, random)
        return search.certificate(search.run())


class _Search:
    """Every point is in an open box, or has an error of at most `settled`."""

    def __init__(
        self, problem: Problem, tol: float, deadline: float, random: np.random.Generator
    ) -> None:
        self.problem, self.prover = problem, Prover(problem)
        self.tol, self.deadline, self.random = tol, deadline, random
        whole = self.prover.whole
        self.open = Boxes.whole(whole.lo, whole.hi)
        self.lower, self.best = 0.0, whole.lo
        self.settled, self.examined = 0.0, 0

    @property
    def threshold(self) -> float:
        """Boxes with bounds up to this need no more work."""
        return max(float(down(self.lower + self.tol)), self.lower, self.settled)

    def run(self) -> Stop:
        whole, prover = self.prover.whole, self.prover
        try:
            shares = self.random.random((min(prover.batch(0), 256), prover.dim))
            shares[: len(shares) // 4] = shares[: len(shares) // 4].round()
            self._try(whole.lo + shares * (whole.hi - whole.lo), math.inf)
            self.open = self._examine(self.open)
            for _ in progress(iter(lambda: self._settle(), 0), "certifying"):
                if self.open.nbytes > MOST_BYTES:
                    return Stop.MEMORY
                self._advance()
        except OutOfTime:
            return Stop.TIME
        return Stop.TOLERANCE if self.settled - self.lower <= self.tol else Stop.RESOLUTION

    def certificate(self, stopped: Stop) -> Certificate:
        upper = max(self.settled, self.open.upper.max(initial=0))
        evidence = f"enclosures on {self.examined:,} boxes"
        return Certificate(
            Bound(self.lower, Strength.PROVED, "an enclosure of the error at the witness"),
            Bound(upper, Strength.PROVED, evidence) if upper < math.inf else UNBOUNDED,
            confirm(self.problem, self.prover.pair(self.best)),
            stopped=stopped,
            boxes=self.examined,
        )

    def _settle(self) -> int:
        """Close the boxes that are low enough, and count the rest."""
        self.open = self._without_settled(self.open)
        return len(self.open)

    def _without_settled(self, boxes: Boxes) -> Boxes:
        if not (low := boxes.upper <= self.threshold).any():
            return boxes
        self.settled = max(self.settled, float(boxes.upper[low].max()))
        return boxes[~low]

    def _advance(self) -> None:
        """Divide the most urgent boxes. `open` changes last, so running out of time loses none."""
        boxes, prover = self.open, self.prover
        batch = prover.batch(boxes.symbols.mean())
        count = min(max(2 * batch, len(boxes) // 32), len(boxes))
        # Among boxes without a bound go depth first, to learn soon if none can be had.
        urgency = np.where(boxes.upper < np.inf, boxes.upper, 1e300 * (1 + boxes.stalls))
        order = np.argpartition(-urgency, count - 1)
        parts, stuck = boxes[order[:count]].divided(prover.whole, prover.integer)
        self.settled = max(self.settled, stuck.upper.max(initial=0))
        while 0 < 2 * len(parts) <= min(batch, FILL):
            finer, undivided = parts.divided(prover.whole, prover.integer)
            if not len(finer):
                break
            parts = Boxes.joined([finer, undivided])
        parts, done = parts[np.argsort(-parts.symbols, stable=True)], [boxes[order[count:]]]
        while len(parts):
            size = prover.batch(parts.symbols[0])
            done.append(self._examine(parts[:size]))
            parts = parts[size:]
        self.open = Boxes.joined(done)

    def _examine(self, boxes: Boxes) -> Boxes:
        threshold = self.threshold
        found = self.prover.examine(boxes, threshold, self.deadline)
        self.examined += len(boxes)
        self.settled = max(
            self.settled, threshold * found.cut, found.boxes.upper[found.exhausted].max(initial=0)
        )
        top = np.argsort(-found.boxes.upper)[: max(16, len(boxes) // 16)]
        self._try(
            np.vstack([found.peaks[top], boxes.lo[top] / 2 + boxes.hi[top] / 2]), self.deadline
        )
        return self._without_settled(found.boxes)

    def _try(self, points: Floats, deadline: float) -> None:
        """Raise the lower end, or the error that explains a fault at one of these points."""
        prover = self.prover
        points = np.where(prover.integer, points.round(), points).clip(
            prover.whole.lo, prover.whole.hi
        )
        least, doubtful = prover.at(points, deadline)
        for point in points[doubtful][:4]:
            confirm(self.problem, prover.pair(point))
        if least.max() > self.lower:
            self.lower, self.best = float(least.max()), points[least.argmax()]
