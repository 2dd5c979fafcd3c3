"""Batches of boxes: their bounds, the parts worth keeping, and how they are divided."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxadapt.runtime.arguments import Floats, Mask
from jaxadapt.solvers.objective import Objective
from jaxadapt.solvers.prover.algebra import Algebra
from jaxadapt.solvers.prover.enclosures import smooth
from jaxadapt.solvers.prover.enclosures.affine import (
    CELL,
    LEAST,
    MOST,
    Cases,
    Enclosure,
    Form,
    Symbols,
)
from jaxadapt.solvers.prover.enclosures.intervals import Interval, down, up
from jaxadapt.solvers.prover.enclosures.relu import given, planes
from jaxadapt.solvers.prover.interpreter import record
from jaxadapt.solvers.prover.tape import Routine, Step, TooLargeError

CONDITION_SLACK = 1e-9
"""The relative error that an objective's conditions allow for, since an enclosure of a query on the
boundary of its domain reaches a little beyond it."""
REWRITING = 2.0**-46
"""The relative error of an operation that XLA has rewritten, reordered or fused."""
MOST_TERMS = 2**24
"""The most coefficients of values that are held at once, which bounds a batch's memory."""
_CACHED_TERMS = 2**20
"""A batch aims at this many."""


class Enclosures(NamedTuple):
    """An objective's outcome, with a row for each box or point."""

    branches: Enclosure
    """The value is the largest of these."""
    excess: Enclosure
    finite: Mask
    """Whether the value and all that the objective checks surely exist and are finite."""


class Encloser:
    """An objective on a tape. Its boxes and points have only the coordinates that can vary."""

    def __init__(self, objective: Objective) -> None:
        self.region = region = objective.region
        self.free = region.lower < region.upper
        self.whole = Interval(region.lower[self.free], region.upper[self.free])
        self.integer, self.dim = region.integer[self.free], int(self.free.sum())
        self.most_symbols = MOST_TERMS
        """With fewer, an enclosure is quicker and looser."""

        tape = Algebra(self.dim)
        row = np.where(self.free, np.cumsum(self.free) - 1, tape.constant(region.lower))
        # An objective holds snapshots of the user's functions, so this trace calls none of them.
        evaluate = partial(objective.evaluate, error=CONDITION_SLACK)
        traced = jax.make_jaxpr(evaluate)(region.point(region.lower))
        value, excess, checked = record(tape, traced, jax.tree.leaves(region.point(row)))
        branches = tape.branches(value)
        everything = np.concatenate([branches[branches >= 0], excess, checked, [tape.zero]])
        self.routine = Routine(tape, [branches, np.append(excess, tape.zero), everything])
        if self.dim * self.routine.width > MOST_TERMS:
            raise TooLargeError(
                f"certify holds up to {MOST_TERMS:,} coefficients at once, and {self.dim:,} "
                f"coordinates for {self.routine.width:,} values are more; use worst_case instead"
            )

    def row(self, point: Floats) -> Floats:
        row = self.region.lower.copy()
        row[self.free] = point
        return row

    def batch(self, symbols: float) -> int:
        """How many boxes that need this many symbols to enclose at once."""
        count = symbols + self.dim + 8
        return int(np.clip(_CACHED_TERMS // (count * (self.routine.width + count)), 1, 2048))

    def at(self, points: Floats, *, loosely: bool = False) -> tuple[Interval, Mask]:
        """The value at each point, and where there is surely no fault.

        `loosely` also holds what XLA may compute, as it rewrites products and smooth functions.
        """

        def blur(step: Step) -> float:
            return REWRITING * (step.operation.__module__ == smooth.__name__)

        inputs = Enclosure(Interval.point(points))
        branches, excess, finite = self._run(Symbols(), inputs, blur if loosely else None)
        values = branches.span.map(lambda ends: ends.max(axis=1))
        return values, finite & (excess.span.hi <= 0).all(axis=1)

    def on(self, boxes: Interval, cases: Cases) -> tuple[Enclosures, Symbols]:
        room = MOST_TERMS // len(boxes.lo)
        capacity = min(room // self.routine.width, int(room**0.5) // 2, self.most_symbols)
        symbols = Symbols(self.dim, capacity, cases)
        return self._run(symbols, Enclosure.coordinates(boxes)), symbols

    def _run(
        self, symbols: Symbols, inputs: Enclosure, blur: Callable[[Step], float] | None = None
    ) -> Enclosures:
        branches, excess, everything = (
            value.narrowed().repeated(len(inputs.span.lo))
            for value in self.routine(symbols, inputs, blur)
        )
        finite = everything.span.magnitude.max(axis=1) < np.inf
        # A constant branch may be minus infinity, as a masked entry is, but not the value itself.
        return Enclosures(branches, excess, finite & np.isfinite(branches.span.hi.max(axis=1)))


MOST_ASSUMPTIONS = 32
_FINEST = 2.0**-64
"""An edge is not halved below this share of the whole. Near 0, floats would allow 1,000 more."""
_ENUMERATED = 4096
"""Integer edges are halved before any other, once they span no more combinations than this."""


@dataclass(frozen=True, eq=False)
class Boxes:
    """One row for each box. A box stands for its points at which its assumptions hold."""

    lo: Floats
    hi: Floats
    assumptions: Floats
    upper: Floats
    """A proved bound on the objective there, or infinity."""
    blame: Floats
    """How much of the bound's looseness each edge causes."""
    undecided: Floats
    """The case distinction to make next, if its cell is not -1: see `Cases`."""
    looseness: Floats
    """What it was when it last fell markedly."""
    stalls: Floats
    """How many times the box has been divided since then."""
    symbols: Floats
    """How many its last enclosure needed, which predicts the cost of the next."""

    @classmethod
    def whole(cls, lo: Floats, hi: Floats) -> "Boxes":
        unknown, none = np.full(1, np.inf), np.zeros(1)
        return cls(
            *(lo[None], hi[None], np.empty((1, 0, 3)), unknown, np.ones((1, len(lo)))),
            *(np.full((1, 3), -1.0), unknown, none, none),
        )

    @classmethod
    def joined(cls, parts: list["Boxes"]) -> "Boxes":
        count = max(part.assumptions.shape[1] for part in parts)
        columns = zip(*(part._with_room(count)._arrays() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.upper)

    def __getitem__(self, rows: Any) -> "Boxes":
        return Boxes(*(array[rows] for array in self._arrays()))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays())

    def ball(self) -> tuple[Floats, Floats]:
        """Centres and radii that cover the boxes."""
        return Interval(self.lo, self.hi).ball()

    def combinations(self, integer: Mask) -> Floats:
        """How many values the integer coordinates take, or 1 if they are too many to list."""
        counts = np.where(integer, self.hi - self.lo + 1, 1).prod(axis=1)
        return np.where(counts <= _ENUMERATED, counts, 1)

    def divided(self, whole: Interval, integer: Mask) -> tuple["Boxes", "Boxes"]:
        """Two parts of each box that cover it, and apart from them the boxes that have none."""
        middle = self.lo / 2 + self.hi / 2
        share = (self.hi - self.lo) / (whole.hi - whole.lo)
        halvable = np.where(
            integer, share > 0, (self.lo < middle) & (middle < self.hi) & (share > _FINEST)
        )
        enumerating = self.combinations(integer) > 1

        # Blame is a heuristic, so a box that has long stalled also takes turns at its widest edge.
        blame = np.where(halvable, self.blame, 0)
        unguided = ~(blame.sum(axis=1) > 0) | (self.stalls > 2 * len(integer) + 2) & (
            self.stalls % 2 == 1
        )
        score = np.where(unguided[:, None], share, blame)
        score = np.where(enumerating[:, None], share * integer, score)

        made = (self.assumptions[..., CELL] >= 0).sum(axis=1)
        by_case = (self.undecided[:, CELL] >= 0) & (made < MOST_ASSUMPTIONS) & ~enumerating
        by_edge = halvable.any(axis=1) & ~by_case

        edge = np.where(halvable, score, -1)[by_edge].argmax(axis=1) if by_edge.any() else []
        parts = self[by_edge]._halves(np.asarray(edge, int), integer)
        if by_case.any():
            parts = Boxes.joined([parts, self[by_case]._cases(made[by_case])])
        return parts, self[~(by_edge | by_case)]

    def _halves(self, edge: Any, integer: Mask) -> "Boxes":
        halves = self[np.arange(len(self)).repeat(2)]
        rows = np.arange(0, len(halves), 2)
        lo, hi = halves.lo[rows, edge], halves.hi[rows, edge]
        middle = np.where(integer[edge], lo + (hi - lo) // 2, lo / 2 + hi / 2)
        halves.hi[rows, edge], halves.lo[rows + 1, edge] = middle, middle + integer[edge]
        halves.blame[np.arange(len(halves)), edge.repeat(2)] /= 2
        return halves

    def _cases(self, made: Any) -> "Boxes":
        cases = self._with_room(made.max() + 1)[np.arange(len(self)).repeat(2)]
        assumed = cases.undecided.copy()
        middle = (self.undecided[:, LEAST] + self.undecided[:, MOST]) // 2
        assumed[::2, MOST], assumed[1::2, LEAST] = middle, middle + 1
        cases.assumptions[np.arange(len(cases)), made.repeat(2)] = assumed
        cases.undecided[:] = -1
        return cases

    def _with_room(self, count: int) -> "Boxes":
        if (more := count - self.assumptions.shape[1]) <= 0:
            return self
        blank = np.full((len(self), more, 3), -1.0)
        return replace(self, assumptions=np.concatenate([self.assumptions, blank], axis=1))

    def _arrays(self) -> list[Floats]:
        return [getattr(self, field.name) for field in fields(self)]


_SLOPE_BLAME = 0.1
"""An edge's own slope loosens nothing, so it counts for little in the choice of edge."""
_MARKED_FALL = 0.75
_PATIENCE = 3
"""After this many divisions without such a fall, halving edges is taken not to help."""
_FEW_CASES = 3


@dataclass(frozen=True, eq=False)
class Examination:
    boxes: Boxes
    """With new bounds, and cut down to where the value may exceed the threshold."""
    cut: bool
    """Whether a part was cut off, of which we know only that it is below the threshold."""
    peaks: Floats
    """For each box, a corner where the value, or an excess, promises to be large."""
    exhausted: Mask
    """Where nothing but rounding is left to narrow."""


def examine(encloser: Encloser, boxes: Boxes, threshold: float) -> Examination:
    cases, whole = Cases(boxes.assumptions), Interval(boxes.lo, boxes.hi)
    (branches, excess, finite), symbols = encloser.on(whole, cases)

    # A box is done when each of these is within its limit, so only the others get more work.
    goals = Enclosure.joined([branches, excess])
    is_condition = np.arange(goals.span.hi.shape[1]) >= branches.span.hi.shape[1]
    limits, tops = np.where(is_condition, 0, threshold), goals.span.hi
    met = (tops <= limits).all(axis=0)
    unmet = np.flatnonzero(~met if not met.all() else ~is_condition)
    forms = goals.form.map(lambda x: x[..., unmet])
    best, needed = _tightened(symbols, cases, forms, limits[unmet], boxes)
    tops[:, unmet] = np.fmin(tops[:, unmet], best.highest())

    over = ~(tops <= limits)
    sound = finite & ~over[:, is_condition].any(axis=1)
    upper = np.minimum(boxes.upper, np.where(sound, tops[:, ~is_condition].max(axis=1), np.inf))
    kept = _hull(needed, over[:, unmet]).where(finite[:, None], whole)
    cut = (upper > threshold) & ((kept.lo > boxes.lo) | (kept.hi < boxes.hi)).any(axis=1)
    kept = _possible(kept, cases, boxes, encloser.integer)
    upper = np.where(kept.defined.all(axis=1), upper, np.minimum(upper, threshold))
    upper[cases.impossible] = -np.inf

    urgency = np.where(sound[:, None] | is_condition, tops - limits, -np.inf)[:, unmet]
    plane = best.map(lambda x: x[..., np.arange(len(boxes)), urgency.argmax(axis=1)])
    slopes = plane.padded(encloser.dim).T
    peaks = np.select([slopes > 0, slopes < 0], [boxes.hi, boxes.lo], boxes.ball()[0])
    shrinkage = (kept.hi - kept.lo) / (boxes.hi - boxes.lo)
    boxes = replace(boxes, lo=kept.lo, hi=kept.hi, upper=upper)
    boxes = _advised(boxes, symbols, cases, plane, finite, shrinkage)
    exhausted = finite & (plane.radius() <= plane.slack) & (plane.slack < np.inf)
    exhausted &= (boxes.stalls >= _PATIENCE) & (cases.doubt == 0) & (not symbols.crowded)
    exhausted &= (boxes.assumptions < 0).all(axis=(1, 2))  # else no point may come near the bound
    return Examination(boxes, bool(cut.any()), peaks, exhausted)


def _tightened(
    symbols: Symbols, cases: Cases, goals: Form, limits: Floats, boxes: Boxes
) -> tuple[Form, Interval]:
    """The lowest plane over each goal, and the part of the box where every plane tops the limit."""
    best, needed = goals, _reaching(goals, limits, boxes)
    for plane in chain(planes(symbols, goals), given(cases.conditions, goals)):
        best = plane.where(plane.highest() < best.highest(), best)
        reaching = _reaching(plane, limits, boxes)
        needed = needed.meet(reaching.lo, reaching.hi)
    return best, needed


def _reaching(plane: Form, limits: Floats, boxes: Boxes) -> Interval:
    """Ends, of shape (coordinates, boxes, goals), outside which `plane` is below its limit."""
    centre, radius, lo, hi = (x.T[..., None] for x in (*boxes.ball(), boxes.lo, boxes.hi))
    slopes = plane.padded(len(centre))
    inward = down(down(1 - up(up(plane.highest() - limits) / abs(slopes))) * radius)
    return Interval(
        np.fmax(lo, np.where(slopes > 0, down(centre + inward), lo)),
        np.fmin(hi, np.where(slopes < 0, up(centre - inward), hi)),
    )


def _possible(kept: Interval, cases: Cases, boxes: Boxes, integer: Mask) -> Interval:
    """`kept`, cut to where the assumptions can hold, and to whole numbers where it must be."""
    for assumed, condition in cases.conditions:
        holds = _reaching(condition, np.zeros(1), boxes).map(lambda x: x[..., 0].T)
        kept = kept.meet(holds.lo, holds.hi).where(assumed[:, None], kept)
    return Interval(np.ceil(kept.lo), np.floor(kept.hi)).where(integer, kept)


def _hull(parts: Interval, wanted: Mask) -> Interval:
    """The smallest box around the wanted parts; its ends are crossed if there are none."""
    wanted = wanted & parts.defined.all(axis=0)
    return Interval(
        np.where(wanted, parts.lo, np.inf).min(axis=2).T,
        np.where(wanted, parts.hi, -np.inf).max(axis=2).T,
    )


def _advised(
    boxes: Boxes, symbols: Symbols, cases: Cases, plane: Form, finite: Mask, shrinkage: Floats
) -> Boxes:
    """`boxes` with what guides their division. None of it bears on soundness."""
    weights = abs(plane.padded(symbols.count))
    looseness = np.where(finite, weights[symbols.inputs :].sum(axis=0) + plane.slack, np.inf)
    weights[: symbols.inputs] *= _SLOPE_BLAME
    fell = looseness < _MARKED_FALL * boxes.looseness
    stalls = np.where(fell, 0, boxes.stalls + 1)
    by_case = (cases.doubt <= _FEW_CASES) | (stalls >= _PATIENCE)
    by_case |= ~(np.nextafter(boxes.lo, np.inf) < boxes.hi).any(axis=1)
    return replace(
        boxes,
        undecided=np.where(by_case[:, None], cases.undecided, -1),
        blame=np.nan_to_num(symbols.blame(weights).T * shrinkage, posinf=0) * finite[:, None],
        looseness=np.where(fell, looseness, boxes.looseness),
        stalls=stalls,
        symbols=symbols.used(len(boxes)),
    )
