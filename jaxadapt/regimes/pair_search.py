"""A search over pairs of tasks that keeps only those with one context."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxadapt.core.spaces import Region, widths
from jaxadapt.measure.problem import Problem, checked_context
from jaxadapt.regimes.answers import ROUNDING, report_fault, tabulate
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.devices import map_calls
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.progress import progress
from jaxadapt.solvers.search import MOVES, propose

_DAMPING = 1e-12


def has_gradient(problem: Problem) -> bool:
    """Whether tasks are continuous and have a derivative. A while loop or a callback has none."""
    if problem.tasks.count is not None:
        return False
    tasks, domain = problem.tasks, problem.domain
    inspect = linearised(problem.dialogue.answer, tasks, domain, smooth=True)
    try:
        with Precision.host().active():
            jax.eval_shape(inspect, tasks.lower, domain.lower[None])
    except (ValueError, NotImplementedError):
        return False
    return True


def linearised(
    answer: Callable[[Any, Any], Any], tasks: Region, domain: Region, smooth: bool
) -> Callable[[Any, Any], tuple[Any, Any, Any]]:
    """(task, points) -> the values, and their slopes in the task and in the point.

    Arguments are rows. Slopes are per width of the box, and 0 where there is none.
    """

    def value(task: Any, x: Any) -> Any:
        return answer(tasks.point(task), domain.point(x))

    def at_point(task: Any, x: Any) -> tuple[Any, Any, Any]:
        if not smooth:
            return value(task, x), jnp.zeros_like(task), jnp.zeros_like(x)
        height, slopes = jax.value_and_grad(value, (0, 1))(task, x)
        in_task, in_x = (jnp.where(jnp.isfinite(slope), slope, 0) for slope in slopes)
        return height, in_task * widths(tasks), in_x * widths(domain)

    return jax.vmap(at_point, (None, 0))


def least_step(slopes: Any, free: Any, residual: Any) -> Any:
    """The shortest step in the `free` coordinates that changes the answers by `residual`.

    The other coordinates get the same multipliers. Subtracting such steps from a point that is
    clipped only when read is Newton's method for the projection onto the box and the equations.
    """
    equations, unknowns = slopes.shape
    lengths = jnp.linalg.norm(slopes * free, axis=1)
    scales = jnp.where(lengths > _DAMPING * lengths.max(initial=0), 1 / lengths, 0)
    slopes, residual = slopes * scales[:, None], residual * scales
    active = slopes * free
    if equations > 2 * unknowns:  # the same step in the free coordinates, from a smaller system
        return _solve(active.T @ active, active.T @ residual)
    return slopes.T @ _solve(active @ active.T, residual)


def _solve(gram: Any, right: Any) -> Any:
    """Gauss-Jordan elimination, which needs no pivoting here.

    Batched LAPACK calls wait on XLA's thread pool, and two at once can deadlock it.
    """
    if not len(gram):
        return right

    def eliminate(index: Any, system: Any) -> Any:
        row = system[index] / system[index, index]
        is_pivot = (jnp.arange(len(gram)) == index)[:, None]
        return jnp.where(is_pivot, row, system - jnp.outer(system[:, index], row))

    system = jnp.column_stack([gram + _DAMPING * jnp.eye(len(gram)), right])
    solution = jax.lax.fori_loop(0, len(gram), eliminate, system)[:, -1]
    return jnp.where(jnp.isfinite(solution), solution, 0)


_NEWTON_STEPS = 5


class Outcome(NamedTuple):
    """Where a trial ended. A trial is a row of two tasks and an input."""

    trial: Any
    gap: Any
    """The first task's value less the second's, or infinity after a fault."""
    mismatch: Any
    scale: Any
    """The largest value met."""
    flat: Any
    """Whether no answer has a slope along a coordinate in which the tasks differ. If one has,
    equal floats come from cancellation or absorption, and the real answers may differ."""
    queries: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Ascent:
    """With `pinned` answers, both tasks must give those; otherwise they must only agree."""

    problem: Problem
    trials: Region
    pinned: Any
    smooth: bool = field(metadata={"static": True})

    def __call__(self, trial: Any, task_stride: Any, x_stride: Any, hold_first: Any) -> Outcome:
        """Holding the first task keeps an agent's queries still, so Newton's method is exact."""
        tasks, domain = self.problem.tasks, self.problem.domain
        moving = jnp.concatenate([jnp.full(tasks.dim, ~hold_first), jnp.ones(tasks.dim, bool)])
        width = widths(self.trials)

        def step(state: tuple[Any, Outcome], first: Any) -> tuple[tuple[Any, Outcome], None]:
            unclipped, _ = state
            outcome, residual, slopes, uphill, x_slope = self._inspect(unclipped)
            if not self.smooth:
                return (unclipped, outcome), None
            inside = (self.trials.lower < unclipped) & (unclipped < self.trials.upper)
            free, slopes = inside[: 2 * tasks.dim] & moving, slopes * moving
            climb = first * task_stride * _direction(uphill * moving)
            climb -= least_step(slopes, free, residual + slopes @ (climb * free))
            move = jnp.concatenate([climb, first * x_stride * _direction(x_slope)])
            return (unclipped + width * move, outcome), None

        queries = jnp.zeros((self.problem.dialogue.budget, domain.dim))
        blank = Outcome(trial, 0.0, 0.0, 0.0, False, queries)
        firsts = jnp.arange(_NEWTON_STEPS + 1 if self.smooth else 1) == 0
        (_, outcome), _ = jax.lax.scan(step, (trial, blank), firsts)
        return outcome

    def _inspect(self, unclipped: Any) -> tuple[Outcome, Any, Any, Any, Any]:
        """The outcome here, the equations' residuals and slopes, and the slopes of the gap."""
        problem, trial = self.problem, jnp.clip(unclipped, self.trials.lower, self.trials.upper)
        tasks, domain = problem.tasks, problem.domain
        pair, x = trial[: 2 * tasks.dim].reshape(2, tasks.dim), trial[2 * tasks.dim :]
        # If the second task answers the first one's queries alike, it is asked the same ones.
        context, conditions = checked_context(problem.dialogue, domain, tasks.point(pair[0]))
        queries = context.x.reshape(len(context.y), domain.dim).astype(float)
        points = jnp.vstack([queries, x])
        inspect = linearised(problem.dialogue.answer, tasks, domain, self.smooth)
        values, slopes, x_slopes = jax.vmap(inspect, (0, None))(pair, points)

        differences, jacobian = values[0] - values[1], jnp.hstack([slopes[0], -slopes[1]])
        residual, equations = differences[:-1], jacobian[:-1]
        if self.pinned is not None:
            residual = (values[:, :-1] - self.pinned).ravel()
            equations = jax.scipy.linalg.block_diag(*slopes[:, :-1])
        outcome = Outcome(
            trial,
            jnp.where(conditions.sound & jnp.isfinite(values).all(), differences[-1], jnp.inf),
            abs(residual).max(initial=0),
            abs(values).max(),
            (slopes[:, :-1] * (pair[0] - pair[1]) == 0).all(),
            queries,
        )
        return outcome, residual, equations, jacobian[-1], x_slopes[0, -1] - x_slopes[1, -1]


def ascend(ascent: Ascent, *batch: Any) -> Outcome:
    return jax.vmap(ascent)(*batch)


def _direction(slope: Any) -> Any:
    steepest = abs(slope).max(initial=0)
    return slope / jnp.where(steepest > 0, steepest, 1)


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
    ascent = Ascent(problem, problem.tasks.times(problem.region), pinned, has_gradient(problem))
    size = _population(ascent)
    rows = np.vstack([starts, _fresh(problem, around, size, rng)])[:size]

    # The starts are scored by the same compiled code as the proposals, standing still.
    still = np.zeros((2 * MOVES, size))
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
    fractions = rng.uniform(-0.125, 1.125, (size, problem.region.dim)).clip(0, 1)
    tasks, inputs = np.hsplit(problem.region.from_unit(fractions), [problem.tasks.dim])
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
    second = (np.arange(region.dim) // max(dim, 1) == 1) | (rng.random((MOVES, size, 1)) < 0.5)
    blind = np.where(second, blind, found.trial)

    # The others keep the tasks, for the gradient to move, and most try another input.
    steered, domain = np.repeat(found.trial[None], MOVES, axis=0), ascent.problem.domain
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
        lengths = 10 ** rng.uniform(shortest, longest, (2 * MOVES, size))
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
