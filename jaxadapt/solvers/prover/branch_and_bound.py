"""Branch and bound: divide the boxes with the highest bounds until none is far above a witness."""

import math
import time
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from jax.tree_util import Partial

from jaxadapt.core.bounds import UNBOUNDED, Bound, Strength
from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.measure.problem import Problem
from jaxadapt.measure.results import MeasurementError, Witness, WorstCase
from jaxadapt.measure.snapshots import confirm
from jaxadapt.runtime.arguments import (
    Floats,
    number_between,
    require_outside_transform,
    whole_number,
)
from jaxadapt.runtime.hosts import on_this_host
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.progress import progress
from jaxadapt.solvers.prover.boxes import Boxes, Prover, examine
from jaxadapt.solvers.prover.enclosures.intervals import down
from jaxadapt.solvers.prover.rules import NoRuleError
from jaxadapt.solvers.prover.tape import OutOfTime, TooLargeError
from jaxadapt.solvers.search import maximise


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

    @property
    def advice(self) -> str:
        """Why it stopped, and what to try."""
        return _ADVICE[self.stopped]

    def __repr__(self) -> str:
        ending = f"stopped after {self.boxes:,} boxes: {self.advice}"
        return f"{super().__repr__()}\n  {ending}"


_REORDERING = 2.0**-44
"""XLA reorders and fuses operations, so a run may miss an enclosure by this relative error."""


class DisagreementError(MeasurementError):
    """A check of `certify`'s own enclosures failed, so it claims nothing."""


def cross_check(problem: Problem, prover: Prover, points: Floats, upper: float) -> list[Witness]:
    """The replays of `points`. It raises unless each fits its enclosure, and that fits `upper`."""
    witnesses, errors = [confirm(problem, prover.pair(p)) for p in points], prover.errors(points)
    for witness, lo, hi in zip(witnesses, errors.lo, errors.hi, strict=True):
        run = witness.prediction - witness.target
        scale = max(abs(witness.prediction), abs(witness.target))
        allowed = (hi - lo) + _REORDERING * scale + np.finfo(float).tiny
        if run < lo - allowed or run > hi + allowed:
            raise DisagreementError(
                f"certify proves nothing here, since execution contradicts it. On {witness}, "
                f"while it encloses their difference in [{lo:.6g}, {hi:.6g}]. Either rounding "
                "decides a jump there, or one of its rules is wrong for this version of JAX."
            )
        if max(lo, -hi) > upper:
            raise DisagreementError(
                f"certify proves nothing here, since it contradicts itself. On {witness}, which "
                f"exceeds its upper end of {upper:.6g}. This is a fault in jaxadapt."
            )
    return witnesses


MOST_BYTES = 2**28
"""The most memory that open boxes may take."""
_FEWEST = 32
"""A batch this small costs little more than one box, so a few boxes are divided several times."""
_HOPELESS = 32
"""How many divisions without a bound suggest that there is none."""
_GRACE = 0.25
"""The first bound gets at least this many seconds, however long the tracing took."""
_MANY_BATCHES = 512
_FEW_DIMENSIONS = 4
_MOST_LISTED = 2**13
_REPLAYS = 4
"""How many doubtful points of a batch are replayed to see whether they are faults."""
_CHECKED = 16
"""At how many points besides the witness the enclosures are checked against execution."""


@on_this_host()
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
    require_outside_transform("certify")
    tol = number_between("tol", tol, 0, math.inf)
    deadline = time.monotonic() + number_between("seconds", seconds, 0, math.inf)
    seed = whole_number("seed", seed)
    # Once glibc has freed a block this large it keeps smaller ones for reuse. Otherwise every batch
    # faults its pages in afresh, which takes a fifth of the time.
    np.empty(30 * 2**20, np.uint8)
    with Precision.host().active(), np.errstate(all="ignore"):
        search = _Search(Problem.of(family, learner), tol, deadline, seed)
        return search.certificate(search.run())


class _Search:
    """Every point is in an open box, or has an error of at most `settled`."""

    def __init__(self, problem: Problem, tol: float, deadline: float, seed: int) -> None:
        self.problem, self.prover = problem, Prover(problem)
        self.tol, self.deadline, self.seed = tol, deadline, seed
        whole = self.prover.whole
        self.open = Boxes.whole(whole.lo, whole.hi)
        self.lower, self.best = 0.0, whole.lo
        self.settled, self.examined, self.batches = 0.0, 0, 0
        self.samples = whole.lo[None]
        self.started, self.climbed = time.monotonic(), False

    @property
    def threshold(self) -> float:
        """Boxes with bounds up to this need no more work."""
        return max(float(down(self.lower + self.tol)), self.lower, self.settled)

    def run(self) -> Stop:
        scattered = self._scattered()
        self._try(scattered, deadline=math.inf)
        self.samples = self._nearest(scattered[:: -(-len(scattered) // _CHECKED)])
        self.deadline = max(self.deadline, time.monotonic() + _GRACE)
        try:
            self.open = self._examined(self._listed(self.open))
            for _ in progress(iter(lambda: len(self.open), 0), "certifying"):
                if self.open.nbytes > MOST_BYTES:
                    return Stop.MEMORY
                self._advance()
                if len(self.open) and self._dragging():
                    self._climb()
        except OutOfTime:
            return Stop.TIME
        if self.settled == math.inf:  # this ends the run at once, whatever the witness
            self._climb()
        return Stop.TOLERANCE if self.settled - self.lower <= self.tol else Stop.RESOLUTION

    def certificate(self, stopped: Stop) -> Certificate:
        upper = max(self.settled, self.open.upper.max(initial=0))
        points = np.vstack([self.best, np.unique(self.samples, axis=0)])
        witness, *_ = cross_check(self.problem, self.prover, points, upper)
        evidence = f"enclosures on {self.examined:,} boxes"
        return Certificate(
            Bound(self.lower, Strength.PROVED, "an enclosure of the error at the witness"),
            Bound(upper, Strength.PROVED, evidence) if upper < math.inf else UNBOUNDED,
            witness,
            stopped=stopped,
            boxes=self.examined,
        )

    def _advance(self) -> None:
        """Divide the most urgent boxes. `open` changes last, so running out of time loses none."""
        boxes, prover = self.open, self.prover
        batch = prover.batch(boxes.symbols.mean())
        count = min(max(2 * batch, len(boxes) // 32), len(boxes))
        # Among boxes without a bound go depth first, to learn soon if none can be had.
        urgency = np.where(boxes.upper < np.inf, boxes.upper, 1e300 * (1 + boxes.stalls))
        if urgency.max() > 1e300 * _HOPELESS:
            count = min(count, _FEWEST // 8)
        order = np.argpartition(-urgency, count - 1)
        parts, stuck = boxes[order[:count]].divided(prover.whole, prover.integer)
        self.settled = max(self.settled, stuck.upper.max(initial=0))
        while 0 < 2 * len(parts) <= min(batch, _FEWEST):
            finer, undivided = parts.divided(prover.whole, prover.integer)
            if not len(finer):
                break
            parts = Boxes.joined([finer, undivided])
        parts = self._examined(self._listed(parts))
        self.open = self._unsettled(Boxes.joined([boxes[order[count:]], parts]))

    def _listed(self, boxes: Boxes) -> Boxes:
        """With their integer coordinates enumerated, if that makes few enough boxes."""
        whole, integer = self.prover.whole, self.prover.integer
        while (several := (counts := boxes.combinations(integer)) > 1).any():
            if counts.sum() > _MOST_LISTED:
                break
            boxes = Boxes.joined([boxes[~several], *boxes[several].divided(whole, integer)])
        return boxes

    def _examined(self, boxes: Boxes) -> Boxes:
        """What stays open of `boxes`. Those of like cost share a batch, so little is padding."""
        boxes, done = boxes[np.argsort(-boxes.symbols, stable=True)], [boxes[:0]]
        points, uppers = [boxes.lo[:0]], [boxes.upper[:0]]
        while len(boxes):
            size, threshold = self.prover.batch(boxes.symbols[0]), self.threshold
            batch, boxes = boxes[:size], boxes[size:]
            found = examine(self.prover, batch, threshold, self.deadline)
            self.examined, self.batches = self.examined + len(batch), self.batches + 1
            done.append(found.boxes)
            exhausted = found.boxes.upper[found.exhausted].max(initial=0)
            self.settled = max(self.settled, exhausted, threshold if found.cut else 0)
            points += [found.peaks, batch.ball()[0]]
            uppers += [found.boxes.upper] * 2
        order = np.argsort(-np.concatenate(uppers), stable=True)
        if len(order):
            self._try(np.vstack(points)[order[: max(64, len(order) // 16)]], self.deadline)
        return self._unsettled(Boxes.joined(done))

    def _unsettled(self, boxes: Boxes) -> Boxes:
        low = boxes.upper <= self.threshold
        self.settled = max(self.settled, boxes.upper[low].max(initial=0))
        return boxes[~low]

    def _dragging(self) -> bool:
        """Whether the run is long, and has too many dimensions for boxes to find a good witness."""
        spent, left = time.monotonic() - self.started, self.deadline - time.monotonic()
        last_chance = spent > left / 3 and left < 2 * self._climb_seconds()
        long = self.batches > _MANY_BATCHES or last_chance
        return long and int((~self.prover.integer).sum()) > _FEW_DIMENSIONS

    def _climb_seconds(self) -> float:
        """About what a search for a witness takes, compilation included."""
        return 1.5 + len(self.prover.routine.plan) / 100 + self.problem.work / 2**15

    def _climb(self) -> None:
        """Try what the search of `worst_case` finds, once, if there is time for it."""
        problem, prover = self.problem, self.prover
        if self.climbed or time.monotonic() + self._climb_seconds() > self.deadline:
            return
        rows, _ = maximise(
            Partial(Problem.error, problem),
            problem.pairs,
            seed=self.seed,
            starts=prover.pair(self.best)[None],
            work=problem.work,
            precision=Precision.host(),
        )
        self._try(rows[:, prover.free], deadline=math.inf)
        self.open, self.climbed = self._unsettled(self.open), True

    def _scattered(self) -> Floats:
        """Random points, a quarter of them corners."""
        whole, count = self.prover.whole, min(self.prover.batch(0), 256)
        shares = np.random.default_rng(self.seed).random((count, self.prover.dim))
        shares[: count // 4] = shares[: count // 4].round()
        return whole.lo + shares * (whole.hi - whole.lo)

    def _nearest(self, points: Floats) -> Floats:
        """The nearest points of the region, with whole numbers where it has them."""
        prover = self.prover
        points = np.where(prover.integer, points.round(), points)
        return points.clip(prover.whole.lo, prover.whole.hi)

    def _try(self, points: Floats, deadline: float) -> None:
        """Raise the lower end, or the error that explains a fault at one of these points."""
        prover = self.prover
        points = self._nearest(points)[: 8 * prover.batch(0)]
        least, doubtful = prover.at(points, deadline)
        for point in points[doubtful][:_REPLAYS]:
            confirm(self.problem, prover.pair(point))
        if least.max() > self.lower:
            self.lower, self.best = float(least.max()), points[least.argmax()]


UNCERTIFIABLE = NoRuleError, TooLargeError, DisagreementError
"""What `certify` raises about a family and a learner that have no fault of their own."""
