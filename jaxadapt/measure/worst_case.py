"""The worst case of one learner, from below by search and from both sides by proof."""

import math
from contextlib import nullcontext
from dataclasses import replace

from numpy.typing import DTypeLike

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Learner
from jaxadapt.measure.problem import Problem
from jaxadapt.measure.results import Certificate, WorstCase
from jaxadapt.measure.snapshots import Snapshots, confirmed
from jaxadapt.runtime.arguments import number_between, require_outside_transform, whole_number
from jaxadapt.runtime.clock import time_limit
from jaxadapt.runtime.hosts import on_this_host
from jaxadapt.runtime.precision import Precision
from jaxadapt.solvers.prover.branch_and_bound import prove
from jaxadapt.solvers.search import sweep_and_search

MAX_TOP = 1024


def worst_case(
    family: Family,
    learner: Learner,
    *,
    seconds: float | None = None,
    top: int = 1,
    seed: int = 0,
    dtype: DTypeLike | None = None,
) -> WorstCase:
    """The largest error found over all tasks and inputs: a lower bound, with its witness.

    Args:
        family: The tasks.
        learner: An `InContext` or an `Agent`.
        seconds: Stop after this long with what was found, and set `.cut_short`. Under
            `jax.distributed` it keeps the call on this host.
        top: Give up to this many `.witnesses`, each a different local maximum of the error.
        seed: Seeds the grids and the search. A run that is not cut short depends on nothing else.
        dtype: "float32" to search in it. Witnesses are replayed in float64 either way.

    Returns:
        A `WorstCase`, whose `upper` is infinite. For an upper bound, use `certify`.

    Raises:
        MeasurementError: An error or an answer is not finite, or a query leaves the domain.
        PrecisionError: `dtype` cannot represent the family or the learner.

    >>> import jaxadapt as ja
    >>> hats = ja.Family(lambda c, x: 1 / (1 + 1e6 * (x - c) ** 2), ja.Box(0, 1), ja.Box(0, 1))
    >>> round(worst_case(hats, ja.InContext([], lambda context, x: 0.0)).lower, 6)
    1.0
    """
    top, seed = whole_number("top", top, 1, MAX_TOP), whole_number("seed", seed)

    def searched(snapshots: Snapshots) -> WorstCase:
        found = sweep_and_search(
            snapshots.working,
            snapshots.precision,
            seed=seed,
            top=top,
            reference=snapshots.reference,
        )
        result = confirmed(snapshots, found.maxima, found.source, top)
        return replace(result, exhaustive=found.exhaustive)

    with time_limit(seconds) as clock, nullcontext() if seconds is None else on_this_host():
        result = Snapshots.of(family, learner, dtype).measured(searched)
    return replace(result, cut_short=clock.cut_short)


def certify(
    family: Family,
    learner: Learner,
    *,
    tol: float = 1e-4,
    threshold: float | None = None,
    seconds: float = 60.0,
    seed: int = 0,
) -> Certificate:
    """Prove a lower and an upper bound on the largest error of `learner` on `family`.

    Args:
        family: The tasks.
        learner: An `InContext` or an `Agent`.
        tol: Stop once `upper - lower` is at most this.
        threshold: Also stop once `upper < threshold` or `lower > threshold`, which is often far
            sooner.
        seconds: Stop after this long, with the bracket reached.
        seed: Seeds the search for a witness. A run that is not cut short depends on nothing else.

    Returns:
        A `Certificate`. Its bracket is valid whatever `.stopped` says. If it stays wide, try a
        `threshold`, a larger `tol`, or a family with fewer real parameters.

    Raises:
        NoRuleError: The family or the learner uses an operation that has no rule.
        ValueError: The unrolled program is too large.
        MeasurementError: An error or an answer is not finite, a query leaves the domain, or
            execution contradicts the enclosures.

    >>> from jaxadapt import Box, InContext
    >>> parabolas = Family(lambda a, x: a * x**2, tasks=Box(0, 1), domain=Box(0, 1))
    >>> chord = InContext([1.0], lambda context, x: context.y[0] * x)
    >>> result = certify(parabolas, chord, tol=1e-9)
    >>> result.lower <= 0.25 <= result.upper <= 0.25 + 1e-9
    True
    """
    require_outside_transform("certify")
    tol, seed = number_between("tol", tol, 0, math.inf), whole_number("seed", seed)
    if threshold is not None:
        threshold = number_between("threshold", threshold, -math.inf, math.inf)
    with time_limit(number_between("seconds", seconds, 0, math.inf)):
        return certified(family, learner, tol=tol, seed=seed, threshold=threshold)


@on_this_host()
def certified(
    family: Family,
    learner: Learner,
    *,
    tol: float,
    seed: int,
    threshold: float | None = None,
    steps: float = math.inf,
) -> Certificate:
    """`certify` under the caller's clock, and within so many of the prover's steps."""
    with time_limit(None) as clock:
        with Precision.host().active():
            problem = Problem.of(family, learner)
        proof = prove(problem, tol=tol, seed=seed, threshold=threshold, steps=steps)
    return Certificate(
        proof.lower,
        proof.upper,
        problem.witness(proof.row),
        cut_short=clock.cut_short,
        stopped=proof.stopped,
        boxes=proof.boxes,
    )
