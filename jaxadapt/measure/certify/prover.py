"""A problem on a tape: enclosures of its error at points, and on boxes."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxadapt.core.learners import predict_with
from jaxadapt.measure.certify.arithmetic.cases import Cases
from jaxadapt.measure.certify.arithmetic.forms import Enclosure
from jaxadapt.measure.certify.arithmetic.intervals import Interval, Mask
from jaxadapt.measure.certify.arithmetic.symbols import Symbols
from jaxadapt.measure.certify.lowering.algebra import Algebra
from jaxadapt.measure.certify.lowering.walk import record
from jaxadapt.measure.certify.routine import Routine
from jaxadapt.measure.certify.tape import TooLargeError
from jaxadapt.measure.problem import Problem
from jaxadapt.runtime.arguments import Floats

DOMAIN_SLACK = 1e-9
"""Queries are proved to be in the domain up to this share of its scale, since an enclosure of a
query on the boundary reaches a little beyond it."""
MOST_TERMS = 2**24
"""The most coefficients of values that are held at once, which bounds a batch's memory."""
_CACHED_TERMS = 2**20
"""A batch aims at this many."""


class Outcome(NamedTuple):
    """Enclosures with a row for each box or point."""

    error: Enclosure
    """The prediction minus the target."""
    excess: Enclosure
    """Values that are all at most 0 if the queries are in the domain."""
    finite: Mask
    """Whether the error, the queries and their answers surely exist and are finite."""


class Prover:
    """Its boxes and points have only the coordinates of a pair that can vary."""

    def __init__(self, problem: Problem) -> None:
        self.region = region = problem.pairs
        self.free = region.lower < region.upper
        self.whole = Interval(region.lower[self.free], region.upper[self.free])
        self.integer, self.dim = region.integer[self.free], int(self.free.sum())

        tape = Algebra(self.dim)
        row = np.where(self.free, np.cumsum(self.free) - 1, tape.constant(region.lower))
        # The problem holds snapshots of the user's functions, so this trace calls none of them.
        traced = jax.make_jaxpr(partial(_outcomes, problem))(*region.point(region.lower))
        error, excess, answers = record(tape, traced, jax.tree.leaves(region.point(row)))
        everything = np.concatenate([error.ravel(), excess, answers])
        self.routine = Routine(tape, [error, np.append(excess, tape.zero), everything])
        if self.dim * self.routine.width > MOST_TERMS:
            raise TooLargeError(
                f"certify holds up to {MOST_TERMS:,} coefficients at once, and {self.dim:,} "
                f"coordinates for {self.routine.width:,} values are more; use worst_case instead"
            )

    def pair(self, point: Floats) -> Floats:
        pair = self.region.lower.copy()
        pair[self.free] = point
        return pair

    def batch(self, symbols: float) -> int:
        """How many boxes that need this many symbols to enclose at once."""
        count = symbols + self.dim + 8
        return int(np.clip(_CACHED_TERMS // (count * (self.routine.width + count)), 1, 2048))

    def at(self, points: Floats, deadline: float) -> tuple[Floats, Mask]:
        """The least that the error can be at each point, and where there may be a fault."""
        error, excess, finite = self._run(Symbols(), Enclosure(Interval.point(points)), deadline)
        sound = finite & (excess.span.hi <= 0).all(axis=1)
        return np.where(sound, abs(error.span).lo[:, 0], 0), ~sound

    def errors(self, points: Floats) -> Interval:
        """Enclosures of the prediction minus the target, one for each point."""
        outcome = self._run(Symbols(), Enclosure(Interval.point(points)), math.inf)
        return outcome.error.span.map(np.ravel)

    def on(self, boxes: Interval, cases: Cases, deadline: float) -> tuple[Outcome, Symbols]:
        room = MOST_TERMS // len(boxes.lo)
        capacity = min(room // self.routine.width, int(room**0.5) // 2)
        symbols = Symbols(self.dim, capacity, cases)
        return self._run(symbols, Enclosure.coordinates(boxes), deadline), symbols

    def _run(self, symbols: Symbols, inputs: Enclosure, deadline: float) -> Outcome:
        error, excess, everything = (
            value.narrowed().repeated(len(inputs.span.lo))
            for value in self.routine(symbols, inputs, deadline)
        )
        return Outcome(error, excess, np.asarray(everything.span.magnitude.max(axis=1) < np.inf))


def _outcomes(problem: Problem, task: Any, x: Any) -> tuple[Any, Any, Any]:
    context, asked = problem.dialogue(task)
    error = predict_with(problem.predictor, context, x) - problem.dialogue.answer(task, x)
    domain = problem.domain
    asked = asked.reshape(len(asked), domain.dim)
    with jax.core.eval_context():
        lower, upper = domain.widened(DOMAIN_SLACK)
    excess = [asked - (upper + 1e-100), (lower - 1e-100) - asked]
    if domain.integer.any():
        excess.append(abs(asked - jnp.round(asked)))
    return error, jnp.stack(excess).ravel(), context.y
