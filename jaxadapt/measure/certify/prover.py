"""What can be proved about a problem's error on given points, and on given boxes."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxadapt.core.learners import predict_with
from jaxadapt.measure.certify.arithmetic.cases import CELL, Cases
from jaxadapt.measure.certify.arithmetic.forms import Enclosure, Form
from jaxadapt.measure.certify.arithmetic.intervals import Interval, Mask, down, up
from jaxadapt.measure.certify.arithmetic.kinks import both_signs, highest
from jaxadapt.measure.certify.arithmetic.planes import planes
from jaxadapt.measure.certify.arithmetic.symbols import Symbols
from jaxadapt.measure.certify.boxes import Boxes
from jaxadapt.measure.certify.lowering.algebra import Algebra
from jaxadapt.measure.certify.lowering.walk import constant, lower
from jaxadapt.measure.certify.tape import Routine
from jaxadapt.measure.problem import Problem
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.tracing import trace

DOMAIN_SLACK = 1e-9
"""Queries are proved to be in the domain up to this share of its scale, for an enclosure of a
query on the boundary must reach a little beyond it."""
MOST_TERMS = 2**24
"""The most coefficients in use at once, which bounds the memory of a batch."""
_CACHED_TERMS = 2**20
"""A batch aims at this many."""


@dataclass(frozen=True, eq=False)
class Examined:
    """Boxes with new bounds, cut down to where the error may exceed the threshold."""

    boxes: Boxes
    peaks: Floats
    """For each box, a point where the error, or a query's excess, promises to be large."""
    exhausted: Mask
    """Where rounding is all that is left of the looseness."""
    cut: bool


class Prover:
    """A problem on a tape. Boxes and points have only the coordinates that can vary."""

    def __init__(self, problem: Problem) -> None:
        self.region = region = problem.pairs
        self.free = region.lower < region.upper
        self.whole = Interval(region.lower[self.free], region.upper[self.free])
        self.integer, self.dim = region.integer[self.free], int(self.free.sum())

        tape = Algebra(self.dim)
        row = np.where(self.free, np.cumsum(self.free) - 1, tape.constant(region.lower))
        traced = trace(lambda pair: _outcomes(problem, *pair), region.point(region.lower))
        arguments = [constant(tape, value) for value in traced.captured]
        arguments += map(np.asarray, jax.tree.leaves(region.point(row)))
        error, excess, answers = lower(tape, traced.program.jaxpr, arguments)
        self.routine = Routine(
            tape, [error, np.append(excess, tape.zero), np.append(answers, error)]
        )
        if self.dim * self.routine.width > MOST_TERMS:
            raise ValueError(
                f"certify holds up to {MOST_TERMS:,} coefficients at once, and {self.dim:,} "
                f"coordinates for {self.routine.width:,} values are more; use worst_case instead"
            )

    def pair(self, point: Floats) -> Floats:
        pair = self.region.lower.copy()
        pair[self.free] = point
        return pair

    def batch(self, symbols: float) -> int:
        """How many boxes that need this many symbols to examine at once."""
        count = symbols + self.dim + 8
        return int(np.clip(_CACHED_TERMS // (count * (self.routine.width + count)), 1, 2048))

    def at(self, points: Floats, deadline: float) -> tuple[Floats, Mask]:
        """The least that the error can be at each point, and where there may be a fault."""
        error, excess, answers = self.routine(
            Symbols(), Enclosure(Interval.point(points)), deadline
        )
        sound = (excess.span.hi <= 0).all(axis=1) & (answers.span.magnitude < np.inf).all(axis=1)
        least = np.where(sound, abs(error.span).lo[:, 0], 0)
        return np.broadcast_to(least, len(points)), np.broadcast_to(~sound, len(points))

    def examine(self, boxes: Boxes, threshold: float, deadline: float) -> Examined:
        count, span = len(boxes), Interval(boxes.lo, boxes.hi)
        centre, radius = span.ball()
        radius = np.where(span.lo < span.hi, up(radius), 0)
        terms = np.eye(self.dim)[:, None] * radius
        inputs = Enclosure(span, Form(centre, terms, np.zeros(centre.shape), abs(centre) + radius))
        room = MOST_TERMS // count
        symbols = Symbols(
            self.dim, min(room // self.routine.width, int(room**0.5) // 2), Cases(boxes.assumptions)
        )
        error, excess, answers = (
            _for_each(value.narrowed(), count) for value in self.routine(symbols, inputs, deadline)
        )

        # Each row must stay below its limit: the error, its negative, then the doubtful queries.
        doubtful = np.flatnonzero(~(excess.span.hi <= 0).all(axis=0))
        rows = Enclosure.joined([error, -error, excess.map(lambda x: x[..., doubtful])])
        limits = np.append([threshold, threshold], np.zeros(len(doubtful)))
        tops, lo, hi, best = rows.span.hi, -np.inf, np.inf, rows.form
        best_top = highest(best)
        for plane in planes(symbols, rows.form):
            top = highest(plane)
            best, best_top, tops = (
                plane.where(top < best_top, best),
                np.fmin(top, best_top),
                np.fmin(top, tops),
            )
            kept = self._above(plane, top, limits, centre, radius)
            lo, hi = np.fmax(lo, kept.lo), np.fmin(hi, kept.hi)

        finite = (answers.span.magnitude < np.inf).all(axis=1) & excess.span.defined.all(axis=1)
        over = ~(tops <= limits) | ~finite[:, None]
        sound = finite & ~over[:, 2:].any(axis=1)
        upper = np.minimum(boxes.upper, np.where(sound, tops[:, :2].max(axis=1), np.inf))
        lo, hi = np.fmax(lo, boxes.lo.T[..., None]), np.fmin(hi, boxes.hi.T[..., None])
        over &= (lo <= hi).all(axis=0)
        lo, hi = np.where(over, lo, np.inf).min(axis=2).T, np.where(over, hi, -np.inf).max(axis=2).T
        lo, hi = np.where(finite[:, None], (lo, hi), (boxes.lo, boxes.hi))
        cut = bool(((upper > threshold) & ((lo > boxes.lo) | (hi < boxes.hi)).any(axis=1)).any())
        for where, condition in symbols.cases.conditions:
            kept = self._above(condition, highest(condition), np.zeros(1), centre, radius)
            lo[where], hi[where] = (
                np.fmax(lo, kept.lo[..., 0].T)[where],
                np.fmin(hi, kept.hi[..., 0].T)[where],
            )
        lo, hi = np.where(self.integer, (np.ceil(lo), np.floor(hi)), (lo, hi))
        upper[symbols.cases.impossible] = 0
        upper = np.where((lo > hi).any(axis=1), np.minimum(upper, threshold), upper)

        worst = np.where(
            sound[:, None] | (np.arange(len(limits)) > 1), tops - limits, -np.inf
        ).argmax(axis=1)
        plane = best.map(lambda x: x[..., np.arange(count), worst])
        weights = abs(plane.padded(symbols.count))
        slopes = plane.padded(self.dim).T
        looseness = np.where(finite, weights[self.dim :].sum(axis=0) + plane.slack, np.inf)
        exhausted = finite & (weights.sum(axis=0) <= plane.slack) & (plane.slack < np.inf)
        exhausted &= (symbols.cases.undecided[:, CELL] < 0) & (not symbols.crowded)
        weights[: self.dim] *= LINEAR
        blame = (
            np.nan_to_num(symbols.blame(weights).T * (hi - lo) / radius, posinf=0) * finite[:, None]
        )
        progress = looseness < 0.75 * boxes.looseness
        examined = replace(
            boxes,
            lo=lo,
            hi=hi,
            upper=upper,
            blame=blame,
            undecided=symbols.cases.undecided,
            looseness=np.where(progress, looseness, boxes.looseness),
            stalls=np.where(progress, 0, boxes.stalls + 1.0),
            symbols=symbols.used(count),
        )
        peaks = np.where(slopes > 0, boxes.hi, np.where(slopes < 0, boxes.lo, centre))
        return Examined(examined, peaks, exhausted, cut)

    def _above(
        self, plane: Form, top: Floats, limits: Floats, centre: Floats, radius: Floats
    ) -> Interval:
        """Ends, of shape (coordinates, boxes, rows), outside which `plane` is below its limit."""
        slopes = plane.padded(self.dim)
        centre, radius = centre.T[..., None], radius.T[..., None]
        inward = down(down(1 - up(up(top - limits) / abs(slopes))) * radius)
        return Interval(
            np.where(slopes > 0, down(centre + inward), -np.inf),
            np.where(slopes < 0, up(centre - inward), np.inf),
        )


LINEAR = 0.01


def _outcomes(problem: Problem, task: Any, x: Any) -> tuple[Any, Any, Any]:
    """The signed error; what is positive if a query leaves the domain; the answers."""
    context, asked = problem.dialogue(task)
    error = predict_with(problem.predictor, context, x) - problem.dialogue.answer(task, x)
    domain = problem.domain
    asked = asked.reshape(len(asked), domain.dim)
    slack = DOMAIN_SLACK * np.maximum(abs(domain.lower), abs(domain.upper)) + 1e-100
    excess = [asked - (domain.upper + slack), (domain.lower - slack) - asked]
    if domain.integer.any():
        excess.append(abs(asked - jnp.round(asked)))
    return error, jnp.stack(excess), context.y


def _for_each(value: Enclosure, boxes: int) -> Enclosure:
    """A constant repeated for each box."""
    return value.map(lambda x: np.broadcast_to(x, (*x.shape[:-2], boxes, x.shape[-1])))
