"""A search over pairs of tasks that keeps only those with one context.

Such pairs form a surface of no volume, so every proposal is first pulled back onto it. A task
paired with itself always lies there, which gives the search a start on any family.
"""

import math
import time
from collections import deque
from typing import Any

import jax
import numpy as np

from jaxadapt.measure.problem import Problem
from jaxadapt.measure.search.moves import KINDS, propose
from jaxadapt.regimes.indistinguishable.ascent import Ascent, Outcome, ascend
from jaxadapt.regimes.indistinguishable.newton import has_gradient
from jaxadapt.regimes.indistinguishable.oracle import report_fault, tabulate
from jaxadapt.regimes.indistinguishable.rounding import ROUNDING
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.devices import map_calls
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.progress import progress

_POPULATION, _SMALLEST_POPULATION = 32, 4
_CHEAP_WORK = 2**14
_MAX_ROUNDS = 400
_PATIENCE, _PATIENCE_AT_ZERO = 32, 48
_LIFETIME = 10
_GAIN = 1e-9
_CERTAINTY = 1e-6
"""The share of the gap that a pair with exactly equal answers may give up and still rank first."""


def climb(
    problem: Problem,
    starts: Floats,
    seed: int,
    *,
    around: Floats | None = None,
    enough: float = math.inf,
    deadline: float = math.inf,
) -> Outcome:
    """The best trials found from `starts`, best first. It stops early at a gap of `enough`.

    With a task's row as `around`, the queries must be fixed, and both tasks answer as it does.
    """
    rng, pinned = np.random.default_rng(seed), None
    if around is not None:
        queries = problem.dialogue.opening.reshape(problem.dialogue.budget, problem.domain.dim)
        pinned = tabulate(problem, around[None], np.vstack([queries, problem.domain.lower]))[0, :-1]
    ascent = Ascent(problem, problem.tasks.times(problem.pairs), pinned, has_gradient(problem))
    size = _population(ascent)
    rows = np.vstack([starts, _fresh(problem, around, size, rng)])[:size]

    # The starts are scored by the same compiled code as the proposals, standing still.
    still = np.zeros((2 * KINDS, size))
    tried = _tried(ascent, np.broadcast_to(rows, (*still.shape, rows.shape[1])), still, still, rng)
    found, scale = _pick(tried, 0), tried.scale.max()
    anchors, members = rows, np.arange(size)
    records: deque[float] = deque(maxlen=_PATIENCE_AT_ZERO)
    for round_number in progress(range(1, _MAX_ROUNDS + 1), "two tasks"):
        order = np.argsort(-_scores(found, scale), kind="stable")
        found, anchors = _pick(found, order), anchors[order]
        records.append(found.gap[0])
        late = round_number == _MAX_ROUNDS or time.monotonic() > deadline
        if late or found.gap[0] >= enough or _stalled(records, scale) or ascent.trials.count == 1:
            break
        if round_number % _LIFETIME == 0:  # the gap is often convex, with many local maxima
            reborn = members >= size // 4
            found.trial[reborn], found.gap[reborn] = _fresh(problem, around, size, rng)[reborn], 0
        tried = _tried(ascent, *_proposals(ascent, found, anchors, rng), rng)
        scale = max(scale, tried.scale.max())
        tried = jax.tree.map(lambda new, old: np.concatenate([new, old[None]]), tried, found)
        anchors = (anchors + found.trial) / 2
        # The old trials come last, so a tie moves, which crosses plateaus.
        found = _pick(tried, (_scores(tried, scale).argmax(axis=0), members))
    return found._replace(scale=np.full(size, scale))


def _population(ascent: Ascent) -> int:
    """Fewer trials when each costs a long rollout or a large linear system."""
    equations, unknowns = ascent.problem.dialogue.budget, 2 * ascent.problem.tasks.dim
    work = ascent.problem.work + ascent.smooth * equations * min(equations, unknowns) ** 2
    return max(_POPULATION >> (work // _CHEAP_WORK).bit_length(), _SMALLEST_POPULATION)


def _fresh(problem: Problem, around: Floats | None, size: int, rng: np.random.Generator) -> Floats:
    """Trials that pair a task with itself."""
    # A fifth of the draws land on a face, where maxima like to sit.
    fractions = rng.uniform(-0.125, 1.125, (size, problem.pairs.dim)).clip(0, 1)
    tasks, inputs = np.hsplit(problem.pairs.from_unit(fractions), [problem.tasks.dim])
    if around is not None:
        tasks[:] = around
    return np.hstack([tasks, tasks, inputs])


def _pick(outcome: Outcome, index: Any) -> Outcome:
    return Outcome(*(leaf[index] for leaf in outcome))


def _scores(outcome: Outcome, scale: float) -> Floats:
    certain = (outcome.mismatch == 0) & outcome.flat
    score = outcome.gap * (1 + _CERTAINTY * certain)
    return np.where(outcome.mismatch <= ROUNDING * scale, score, -np.inf)


def _stalled(records: deque[float], scale: float) -> bool:
    """A gap of 0 gets more patience, since a first foothold can be a matter of luck."""
    patience = _PATIENCE if records[-1] > _GAIN * scale else _PATIENCE_AT_ZERO
    return len(records) >= patience and records[-1] <= records[-patience] + _GAIN * scale


def _proposals(
    ascent: Ascent, found: Outcome, anchors: Floats, rng: np.random.Generator
) -> tuple[Floats, Floats, Floats]:
    """Neighbours of each trial on a new first axis, with the gradient strides to take from them."""
    region, dim, size = ascent.trials, ascent.problem.tasks.dim, len(anchors)
    blind = propose(region, found.trial, anchors, 1, rng)
    # Half of these keep all but the second task, whose context is then the easier to restore.
    second = (np.arange(region.dim) // max(dim, 1) == 1) | (rng.random((KINDS, size, 1)) < 0.5)
    blind = np.where(second, blind, found.trial)

    # The others keep the tasks, for the gradient to move, and most try another input.
    steered, domain = np.repeat(found.trial[None], KINDS, axis=0), ascent.problem.domain
    inputs = steered[..., 2 * dim :]
    inputs[:2] = domain.from_unit(rng.random(inputs[:2].shape))
    steered[1, :, : 2 * dim] = np.roll(found.trial[:, : 2 * dim], dim, axis=1)  # tasks swapped
    inputs[2] = blind[0, :, 2 * dim :]
    if budget := found.queries.shape[1]:
        # Tasks that an agent confuses differ between its queries, mostly the last ones.
        late = budget - 1 - (budget * rng.random((2, 3, size)) ** 3).astype(int)
        one, other = found.queries[np.arange(size), late]
        inputs[3:6] = one + rng.random((3, size, 1)) * (other - one)

    def strides(shortest: float, longest: float) -> Floats:
        lengths = 10 ** rng.uniform(shortest, longest, (2 * KINDS, size))
        return lengths * (rng.random(lengths.shape) < 0.75)

    return region.nearest(np.concatenate([blind, steered])), strides(-2.5, 1), strides(-5, 0.5)


def _tried(
    ascent: Ascent,
    trials: Floats,
    task_strides: Floats,
    x_strides: Floats,
    rng: np.random.Generator,
) -> Outcome:
    """The outcomes of a stack of populations, computed as two calls."""
    problem, shape = ascent.problem, task_strides.shape
    hold_first = rng.random(shape) < (0.1 if problem.dialogue.next_point is None else 0.5)
    size = math.prod(shape) // 2
    halves = (
        a.reshape(2, size, *a.shape[2:]) for a in (trials, task_strides, x_strides, hold_first)
    )
    parts = map_calls(ascend, ascent, zip(*halves, strict=True), Precision.choose(np.float64))
    outcome = Outcome(*(np.concatenate(leaves) for leaves in zip(*parts, strict=True)))
    if (faults := np.flatnonzero(outcome.gap == np.inf)).size:
        first, second, x = np.split(outcome.trial[faults[0]], np.array([1, 2]) * problem.tasks.dim)
        report_fault(problem, np.stack([first, second]), x)
    return Outcome(*(leaf.reshape(shape + leaf.shape[1:]) for leaf in outcome))
