"""Best-first branch and bound: divide the boxes with the highest bounds until the ends meet."""

import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from jaxadapt.core.bounds import UNBOUNDED, Bound, Strength
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.clock import OutOfTime, no_time_limit, out_of_time
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.progress import progress
from jaxadapt.solvers.objective import MeasurementError, Objective
from jaxadapt.solvers.prover.boxes import REWRITING, Boxes, Encloser, examine
from jaxadapt.solvers.prover.enclosures.intervals import down
from jaxadapt.solvers.prover.rules import NoRuleError
from jaxadapt.solvers.prover.tape import TooLargeError
from jaxadapt.solvers.sampling import random_unit
from jaxadapt.solvers.search import search

MOST_BYTES = 2**28
"""The most memory that open boxes may take."""
_FEWEST = 32
"""A batch this small costs little more than one box, so a few boxes are divided several times."""
_HOPELESS = 32
"""How many divisions without a bound suggest that there is none."""
_FEW_DIMENSIONS = 4
"""Up to this many real coordinates, the boxes themselves lead to a good witness."""
_BATCHES_BEFORE_SEARCH = 2**14
"""Divided by the square of the number of real coordinates."""
_MOST_LISTED = 2**13
_REPLAYS = 4
"""How many doubtful points of a batch are replayed to see whether they are faults."""
_SYMBOLS_WITHOUT_TIME = 64
_CHECKED = 16
"""At how many points besides the witness the enclosures are checked against execution."""


class Stop(StrEnum):
    """Why a proof stopped. Its bracket is valid in every case, and `advice` says what to try.

    >>> Stop("time").advice
    'time ran out; raise seconds or tol'
    """

    TOLERANCE = "tolerance"
    THRESHOLD = "threshold"
    TIME = "time"
    STEPS = "steps"
    MEMORY = "memory"
    RESOLUTION = "resolution"

    @property
    def advice(self) -> str:
        return _ADVICE[self]


_ADVICE = {
    Stop.TOLERANCE: "the bracket is within tol",
    Stop.THRESHOLD: "the bracket is on one side of the threshold",
    Stop.TIME: "time ran out; raise seconds or tol",
    Stop.STEPS: "its allowance of steps was spent",
    Stop.MEMORY: "too many boxes were open; raise tol",
    Stop.RESOLUTION: "no division narrows the bracket; raise tol, or look for a pole or a tie",
}


class DisagreementError(MeasurementError):
    """A check of the prover's own enclosures failed, so it claims nothing."""


UNCERTIFIABLE = NoRuleError, TooLargeError, DisagreementError
"""What the prover raises about an objective that has no fault of its own."""


@dataclass(frozen=True, eq=False)
class Proof:
    """Proved ends for an objective's maximum, and the row that gives the lower one."""

    lower: Bound
    upper: Bound
    row: Floats
    stopped: Stop
    boxes: int


def prove(
    objective: Objective,
    *,
    tol: float,
    seed: int,
    threshold: float | None = None,
    steps: float = math.inf,
) -> Proof:
    """Bracket the maximum to within `tol`, or on one side of `threshold`.

    A step is one operation of the program on one batch of boxes. The objective must be in float64.
    """
    # Freeing a large block raises glibc's dynamic mmap threshold (see mallopt), so that batches
    # reuse their memory. Faulting it in afresh would take a fifth of the time.
    np.empty(30 * 2**20, np.uint8)
    with Precision.host().active(), np.errstate(all="ignore"):
        run = _BranchAndBound(objective, tol, seed, threshold)
        stopped = run.narrow(steps)
        run.cross_check()
    why = f"enclosures on {run.examined:,} boxes"
    return Proof(
        Bound(run.lower, Strength.PROVED, "an enclosure at the witness"),
        Bound(run.upper, Strength.PROVED, why) if run.upper < math.inf else UNBOUNDED,
        run.encloser.row(run.best),
        stopped,
        run.examined,
    )


class _BranchAndBound:
    """Every point is in an open box, or has a value of at most `settled`."""

    def __init__(
        self, objective: Objective, tol: float, seed: int, threshold: float | None
    ) -> None:
        self.objective, self.encloser = objective, Encloser(objective)
        self.tol, self.seed, self.threshold = tol, seed, threshold
        whole = self.encloser.whole
        self.open = Boxes.whole(whole.lo, whole.hi)
        self.lower = self.settled = objective.least
        self.best, self.examined, self.batches, self.searched = whole.lo, 0, 0, False
        shares = random_unit(
            np.random.default_rng(seed), min(self.encloser.batch(0), 256), len(whole.lo)
        )
        shares[: len(shares) // 4] = shares[: len(shares) // 4].round()  # corners
        self.scattered = self._nearest(whole.lo + shares * (whole.hi - whole.lo))

    @property
    def upper(self) -> float:
        return float(self.open.upper.max(initial=self.settled))

    @property
    def enough(self) -> float:
        """Boxes with bounds up to this need no more work."""
        below = -math.inf if self.threshold is None else math.nextafter(self.threshold, -math.inf)
        return max(float(down(self.lower + self.tol)), self.lower, self.settled, below)

    def narrow(self, steps: float) -> Stop:
        with no_time_limit():
            self._try(self.scattered)
        try:
            stopped = self._divide(steps)
            if stopped != Stop.THRESHOLD and not self._closed():
                self._search()
        except OutOfTime:
            stopped = Stop.TIME
            if not self.batches:  # so that there is an upper end, however little time there was
                self.encloser.most_symbols = _SYMBOLS_WITHOUT_TIME
                with no_time_limit():
                    self.open = self._examined(self.open)
        return self._closed() or stopped

    def cross_check(self) -> None:
        """A net under all rules: enclosures must hold ordinary execution, and fit under `upper`."""
        others = self.scattered[:: -(-len(self.scattered) // _CHECKED)]
        points = np.vstack([self.best, np.unique(others, axis=0)])
        with no_time_limit():
            values, _ = self.encloser.at(points, loosely=True)
        for point, lo, hi in zip(points, values.lo, values.hi, strict=True):
            run = self.objective.replay(self.encloser.row(point))
            allowed = (hi - lo) + REWRITING * run.scale + np.finfo(float).tiny
            if run.value < lo - allowed or run.value > hi + allowed:
                raise DisagreementError(
                    f"nothing is proved, since execution contradicts it. On {run.text}, while the "
                    f"enclosure there is [{lo:.6g}, {hi:.6g}]. Either rounding decides a jump "
                    "there, or a rule is wrong for this version of JAX."
                )
            if lo > self.upper:
                raise DisagreementError(
                    f"nothing is proved, since the proof contradicts itself. On {run.text}, which "
                    f"exceeds its upper end of {self.upper:.6g}. This is a fault in jaxadapt."
                )

    def _closed(self) -> Stop | None:
        if self.upper - self.lower <= self.tol:
            return Stop.TOLERANCE
        decided = self.threshold is not None and not self.lower <= self.threshold <= self.upper
        return Stop.THRESHOLD if decided else None

    def _divide(self, steps: float) -> Stop:
        self.open = self._examined(self._listed(self.open))
        reals = int((~self.encloser.integer).sum())
        for _ in progress(iter(lambda: len(self.open), 0), "certifying"):
            if self._closed() == Stop.THRESHOLD:
                return Stop.THRESHOLD
            if self.open.nbytes > MOST_BYTES:
                return Stop.MEMORY
            if self.batches * len(self.encloser.routine.plan) > steps:
                return Stop.STEPS
            if reals > _FEW_DIMENSIONS and self.batches * reals**2 > _BATCHES_BEFORE_SEARCH:
                self._search()
            if len(self.open):
                self._advance()
        return Stop.RESOLUTION

    def _advance(self) -> None:
        """Divide the most urgent boxes. `open` changes last, so running out of time loses none."""
        boxes, whole, integer = self.open, self.encloser.whole, self.encloser.integer
        batch = self.encloser.batch(boxes.symbols.mean())
        count = min(max(2 * batch, len(boxes) // 32), len(boxes))
        # Among boxes without a bound go depth first, to learn soon if none can be had.
        urgency = np.where(boxes.upper < np.inf, boxes.upper, 1e300 * (1 + boxes.stalls))
        if urgency.max() > 1e300 * _HOPELESS:
            count = min(count, _FEWEST // 8)
        order = np.argpartition(-urgency, count - 1)
        parts, stuck = boxes[order[:count]].divided(whole, integer)
        self.settled = stuck.upper.max(initial=self.settled)
        while 0 < 2 * len(parts) <= min(batch, _FEWEST):
            finer, undivided = parts.divided(whole, integer)
            if not len(finer):
                break
            parts = Boxes.joined([finer, undivided])
        parts = self._examined(self._listed(parts))
        self.open = self._unsettled(Boxes.joined([boxes[order[count:]], parts]))

    def _listed(self, boxes: Boxes) -> Boxes:
        """With their integer coordinates enumerated, if that makes few enough boxes."""
        whole, integer = self.encloser.whole, self.encloser.integer
        while (several := (counts := boxes.combinations(integer)) > 1).any():
            if counts.sum() > _MOST_LISTED:
                break
            boxes = Boxes.joined([boxes[~several], *boxes[several].divided(whole, integer)])
        return boxes

    def _examined(self, boxes: Boxes) -> Boxes:
        """What stays open of `boxes`. Those of like cost share a batch, so little is padding."""
        boxes, done = boxes[np.argsort(-boxes.symbols, stable=True)], [boxes[:0]]
        points, uppers, batches = [boxes.lo[:0]], [boxes.upper[:0]], 0
        while len(boxes):
            size, enough = self.encloser.batch(boxes.symbols[0]), self.enough
            batch, boxes = boxes[:size], boxes[size:]
            found = examine(self.encloser, batch, enough)
            self.examined, batches = self.examined + len(batch), batches + 1
            done.append(found.boxes)
            self.settled = found.boxes.upper[found.exhausted].max(initial=self.settled)
            if found.cut:
                self.settled = max(self.settled, enough)
            points += [found.peaks, batch.ball()[0]]
            uppers += [found.boxes.upper] * 2
        order = np.argsort(-np.concatenate(uppers), stable=True)
        if len(order):
            self._try(np.vstack(points)[order[: max(64, len(order) // 16)]])
        self.batches += batches
        return self._unsettled(Boxes.joined(done))

    def _unsettled(self, boxes: Boxes) -> Boxes:
        low = boxes.upper <= self.enough
        self.settled = boxes.upper[low].max(initial=self.settled)
        return boxes[~low]

    def _search(self) -> None:
        """Try what the search finds, once."""
        if self.searched or out_of_time():
            return
        encloser, self.searched = self.encloser, True
        starts = encloser.row(self.best)[None]
        found = search(self.objective, Precision.host(), seed=self.seed, starts=starts)
        with no_time_limit():
            self._try(found.rows[:, encloser.free])
        self.open = self._unsettled(self.open)

    def _nearest(self, points: Floats) -> Floats:
        """The nearest points of the region, with whole numbers where it has them."""
        encloser = self.encloser
        points = np.where(encloser.integer, points.round(), points)
        return points.clip(encloser.whole.lo, encloser.whole.hi)

    def _try(self, points: Floats) -> None:
        """Raise the lower end, or the error that explains a fault at one of these points."""
        points = self._nearest(points)[: 8 * self.encloser.batch(0)]
        values, sound = self.encloser.at(points)
        for point in points[~sound][:_REPLAYS]:
            self.objective.replay(self.encloser.row(point))
        least = np.where(sound, values.lo, -np.inf)
        if least.max() > self.lower:
            self.lower, self.best = float(least.max()), points[least.argmax()]
