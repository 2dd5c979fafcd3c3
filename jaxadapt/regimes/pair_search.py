"""The gap between two tasks with one context, as an objective, and the search for the widest.

Such pairs form a surface of no volume, so Newton's method pulls every proposal back onto it. A task
paired with itself always lies there, which gives the search a start on any family.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxadapt.core.family import error_of
from jaxadapt.core.spaces import Region, per_width, widths
from jaxadapt.measure.problem import Problem, checked_context
from jaxadapt.regimes.answers import ROUNDING, report_fault, tabulate
from jaxadapt.runtime.arguments import Floats, PyTree
from jaxadapt.runtime.devices import map_calls
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.tracing import run
from jaxadapt.solvers.objective import Execution, Objective, Outcome
from jaxadapt.solvers.sampling import Maxima, random_rows
from jaxadapt.solvers.search import MOVES, evolve, propose

_NEWTON_STEPS = 5
_DAMPING = 1e-12
_POPULATION, _SMALLEST_POPULATION = 32, 4
_CHEAP_WORK = 2**14
_PATIENCE = 32
_LIFETIME = 10
"""The gap is often convex, with many local maxima, so most rows restart after so many rounds."""
_NOISE = 1e-9
"""A gain below this share of the family's values is none."""
_CERTAINTY = 1e-6
"""The share of the gap that a pair with exactly equal answers may give up and still rank first."""


class Trial(NamedTuple):
    """Two tasks and an input, and what they gave. Each field may have leading axes.

    The fields are JAX arrays in compiled code, and NumPy arrays on the host.
    """

    row: Any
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
class Gap(Objective):
    """How far two tasks differ at an input if they give one context, and otherwise 0.

    With `pinned` answers, both tasks must give those. Half its maximum is the least error that any
    predictor has with these queries.
    """

    problem: Problem
    pinned: Floats | None = None
    smooth: bool = field(default=False, metadata={"static": True})

    least = 0.0

    @property
    def region(self) -> Region:
        return self.problem.tasks.times(self.problem.region)

    @property
    def work(self) -> int:
        equations, unknowns = self.problem.dialogue.budget, 2 * self.problem.tasks.dim
        return self.problem.work + self.smooth * equations * min(equations, unknowns) ** 2

    def evaluate(self, point: PyTree, error: float) -> Outcome:
        (first, (second, x)), answer = point, self.problem.dialogue.answer
        context, conditions = checked_context(
            self.problem.dialogue, self.problem.domain, first, error
        )
        points = jnp.concatenate([context.x, jnp.asarray(x)[None]])
        values = jnp.stack([jax.vmap(answer, (None, 0))(task, points) for task in (first, second)])
        gap = jnp.where((self._residual(values) == 0).all(), error_of(*values[:, -1]), 0)
        return Outcome(gap, conditions.excess, values.ravel())

    def replay(self, row: Floats) -> Execution:
        *tasks, x = np.split(row, np.array([1, 2]) * self.problem.tasks.dim)
        one, other = (self.problem.witness(np.append(task, x)) for task in tasks)
        with Precision.host().active():
            value = float(run(self, row))
        return Execution(value, max(abs(one.target), abs(other.target)), f"{one}, and {other}")

    def projected(
        self, row: Array, task_stride: Array, x_stride: Array, hold_first: Array
    ) -> Trial:
        """One step up the gap's gradient, and Newton steps that restore the common context.

        Holding the first task keeps an agent's queries still, so that Newton's method is exact.
        """
        tasks, region = self.problem.tasks, self.region
        moving = jnp.concatenate([jnp.full(tasks.dim, ~hold_first), jnp.ones(tasks.dim, bool)])

        def step(state: tuple[Array, Trial], first: Array) -> tuple[tuple[Array, Trial], None]:
            unclipped, _ = state
            row = jnp.clip(unclipped, region.lower, region.upper)
            trial, residual, slopes, uphill, x_slope = self._linearised(row)
            if not self.smooth:
                return (unclipped, trial), None
            inside = (region.lower < unclipped) & (unclipped < region.upper)
            free, slopes = inside[: 2 * tasks.dim] & moving, slopes * moving
            climb = first * task_stride * _direction(uphill * moving)
            climb -= least_step(slopes, free, residual + slopes @ (climb * free))
            move = jnp.concatenate([climb, first * x_stride * _direction(x_slope)])
            return (unclipped + widths(region) * move, trial), None

        queries = jnp.zeros((self.problem.dialogue.budget, self.problem.domain.dim))
        firsts = jnp.arange(_NEWTON_STEPS + 1 if self.smooth else 1) == 0
        return jax.lax.scan(step, (row, Trial(row, 0.0, 0.0, 0.0, False, queries)), firsts)[0][1]

    def _residual(self, values: Array) -> Array:
        """What must be 0, from both tasks' values at the first one's queries and then at x.

        If the second task answers the first one's queries alike, it is asked the same ones.
        """
        answers = values[:, :-1]
        return answers[0] - answers[1] if self.pinned is None else (answers - self.pinned).ravel()

    def _linearised(self, row: Array) -> tuple[Trial, Array, Array, Array, Array]:
        """The trial here, the equations' residuals and slopes, and the slopes of the gap."""
        dialogue, tasks, domain = self.problem.dialogue, self.problem.tasks, self.problem.domain
        pair, x = row[: 2 * tasks.dim].reshape(2, tasks.dim), row[2 * tasks.dim :]
        context, conditions = checked_context(dialogue, domain, tasks.point(pair[0]))
        queries = context.x.reshape(len(context.y), domain.dim).astype(float)
        inspect = linearised(dialogue.answer, tasks, domain, self.smooth)
        values, slopes, x_slopes = jax.vmap(inspect, (0, None))(pair, jnp.vstack([queries, x]))

        residual, jacobian = self._residual(values), jnp.hstack([slopes[0], -slopes[1]])
        equations = jacobian[:-1]
        if self.pinned is not None:
            equations = jax.scipy.linalg.block_diag(*slopes[:, :-1])
        sound = conditions.sound & jnp.isfinite(values).all()
        trial = Trial(
            row,
            jnp.where(sound, values[0, -1] - values[1, -1], jnp.inf),
            abs(residual).max(initial=0),
            abs(values).max(),
            (slopes[:, :-1] * (pair[0] - pair[1]) == 0).all(),
            queries,
        )
        return trial, residual, equations, jacobian[-1], x_slopes[0, -1] - x_slopes[1, -1]


def climb(
    problem: Problem,
    starts: Floats,
    seed: int,
    *,
    around: Floats | None = None,
    enough: float = math.inf,
) -> Trial:
    """The best trials found from `starts`, best first. It stops early at a gap of `enough`.

    With a task's row as `around`, the queries must be fixed, and both tasks answer as it does.
    """
    rng, pinned = np.random.default_rng(seed), None
    if around is not None:
        queries = problem.dialogue.opening.reshape(problem.dialogue.budget, problem.domain.dim)
        pinned = tabulate(problem, around[None], np.vstack([queries, problem.domain.lower]))[0, :-1]
    gap = Gap(problem, pinned, has_gradient(problem))
    size = max(_POPULATION >> (gap.work // _CHEAP_WORK).bit_length(), _SMALLEST_POPULATION)
    dim, scale = gap.region.dim, 0.0

    def scored(rows: Floats, task_strides: Floats, x_strides: Floats) -> Maxima:
        """A row carries its trial's other fields after its own coordinates."""
        nonlocal scale
        trial = _projected(gap, rows, task_strides, x_strides, rng)
        scale = max(scale, trial.scale.max())
        score = trial.gap * (1 + _CERTAINTY * ((trial.mismatch == 0) & trial.flat))
        columns = np.concatenate(
            [part.reshape(*score.shape, part[0, 0].size) for part in trial], axis=-1
        )
        return Maxima(columns, np.where(trial.mismatch <= ROUNDING * scale, score, -np.inf))

    def unpacked(columns: Floats) -> Trial:
        gaps, mismatch, _, flat = columns[:, dim : dim + 4].T
        queries = columns[:, dim + 4 :].reshape(size, problem.dialogue.budget, problem.domain.dim)
        return Trial(columns[:, :dim], gaps, mismatch, np.full(size, scale), flat > 0, queries)

    def neighbours(columns: Floats, anchors: Floats) -> Maxima:
        return scored(*_proposals(gap, unpacked(columns), anchors[:, :dim], rng))

    def restart(found: Maxima) -> Maxima:
        columns, values = found.best()
        columns[size // 4 :, :dim] = _twins(problem, around, size - size // 4, rng)
        columns[size // 4 :, dim : dim + 2], values[size // 4 :] = 0, 0
        return Maxima(columns, values)

    # The starts are scored by the same compiled code as the proposals, standing still.
    rows = np.vstack([starts, _twins(problem, around, size, rng)])[:size]
    still = np.zeros((2 * MOVES, size))
    found = scored(np.broadcast_to(rows, (*still.shape, dim)), still, still).at(0)
    for _ in range(2 * (gap.region.count != 1)):
        found = evolve(
            found,
            neighbours,
            patience=_PATIENCE,
            noise=_NOISE * scale,
            gain=0,
            enough=enough,
            restart=restart,
            restart_every=_LIFETIME,
        )
        if found.values[0] > _NOISE * scale:  # else once more, as a first foothold takes luck
            break
    return unpacked(found.rows)


def _twins(problem: Problem, around: Floats | None, size: int, rng: np.random.Generator) -> Floats:
    """Rows that pair a task with itself."""
    tasks, inputs = np.hsplit(random_rows(problem.region, rng, size), [problem.tasks.dim])
    if around is not None:
        tasks[:] = around
    return np.hstack([tasks, tasks, inputs])


def _proposals(
    gap: Gap, found: Trial, anchors: Floats, rng: np.random.Generator
) -> tuple[Floats, Floats, Floats]:
    """Neighbours of each trial on a new first axis, with the gradient strides to take from them."""
    region, dim, size = gap.region, gap.problem.tasks.dim, len(anchors)
    blind = propose(region, found.row, anchors, 1, rng)
    # Half of these keep all but the second task, whose context is then the easier to restore.
    second = (np.arange(region.dim) // max(dim, 1) == 1) | (rng.random((MOVES, size, 1)) < 0.5)
    blind = np.where(second, blind, found.row)

    # The others keep the tasks, for the gradient to move, and most try another input.
    steered, domain = np.repeat(found.row[None], MOVES, axis=0), gap.problem.domain
    inputs = steered[..., 2 * dim :]
    inputs[:2] = domain.from_unit(rng.random(inputs[:2].shape))
    steered[1, :, : 2 * dim] = np.roll(found.row[:, : 2 * dim], dim, axis=1)  # tasks swapped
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


def _projected(
    gap: Gap, rows: Floats, task_strides: Floats, x_strides: Floats, rng: np.random.Generator
) -> Trial:
    """The trials of a stack of populations, computed as two calls."""
    problem, shape = gap.problem, task_strides.shape
    hold_first = rng.random(shape) < (0.1 if problem.dialogue.next_point is None else 0.5)
    size = math.prod(shape) // 2
    halves = (a.reshape(2, size, *a.shape[2:]) for a in (rows, task_strides, x_strides, hold_first))
    parts = map_calls(_project, gap, zip(*halves, strict=True), Precision.choose(np.float64))
    trial = Trial(*(np.concatenate(leaves) for leaves in zip(*parts, strict=True)))
    if (faults := np.flatnonzero(trial.gap == np.inf)).size:
        first, second, x = np.split(trial.row[faults[0]], np.array([1, 2]) * problem.tasks.dim)
        report_fault(problem, np.stack([first, second]), x)
    return Trial(*(leaf.reshape(shape + leaf.shape[1:]) for leaf in trial))


def _project(gap: Gap, *batch: Array) -> Trial:
    return jax.vmap(gap.projected)(*batch)


def _direction(slope: Array) -> Array:
    slope = jnp.nan_to_num(slope)  # a difference of two slopes may overflow
    steepest = abs(slope).max(initial=0)
    return slope / jnp.where(steepest > 0, steepest, 1)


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
    answer: Callable[[PyTree, Array], Array], tasks: Region, domain: Region, smooth: bool
) -> Callable[[Array, Array], tuple[Array, Array, Array]]:
    """(task, points) -> the values, and their slopes in the task and in the point.

    Arguments are rows. Slopes are per width of the box, and 0 where there is none.
    """

    def value(task: Array, x: Array) -> Array:
        return answer(tasks.point(task), domain.point(x))

    def at_point(task: Array, x: Array) -> tuple[Array, Array, Array]:
        if not smooth:
            return value(task, x), jnp.zeros_like(task), jnp.zeros_like(x)
        height, (in_task, in_x) = jax.value_and_grad(value, (0, 1))(task, x)
        return height, per_width(in_task, tasks), per_width(in_x, domain)

    return jax.vmap(at_point, (None, 0))


def least_step(slopes: Array, free: ArrayLike, residual: Array) -> Array:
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


def _solve(gram: Array, right: Array) -> Array:
    """Gauss-Jordan elimination, which needs no pivoting here.

    It vectorises over a batch of small systems, where LAPACK would have to take them in turn.
    """
    if not len(gram):
        return right

    def eliminate(index: Array, system: Array) -> Array:
        row = system[index] / system[index, index]
        is_pivot = (jnp.arange(len(gram)) == index)[:, None]
        return jnp.where(is_pivot, row, system - jnp.outer(system[:, index], row))

    system = jnp.column_stack([gram + _DAMPING * jnp.eye(len(gram)), right])
    solution = jax.lax.fori_loop(0, len(gram), eliminate, system)[:, -1]
    return jnp.where(jnp.isfinite(solution), solution, 0)
