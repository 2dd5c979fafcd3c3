"""Estimates for a family that no table holds."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from scipy.spatial import KDTree

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Family, Lemma
from jaxadapt.core.learners import Agent, Context, InContext
from jaxadapt.core.spaces import Region, widths
from jaxadapt.measure.problem import Problem
from jaxadapt.regimes.answers import queries_only, say_zero, tabulate
from jaxadapt.regimes.general.bisection import part_of
from jaxadapt.regimes.general.decision_trees import Node, Walk
from jaxadapt.regimes.general.table import Table
from jaxadapt.regimes.known_bounds import Entrant, Findings
from jaxadapt.regimes.pair_search import climb, has_gradient, least_step, linearised
from jaxadapt.regimes.two_tasks import strongest, widest_pairs
from jaxadapt.runtime.arguments import Floats, Indices
from jaxadapt.runtime.devices import map_calls, tiles
from jaxadapt.runtime.precision import Precision

_NEIGHBOURS = 7
_STEPS = 10
_STRIDE = 0.5
"""The longest step, as a share of the box's width."""
_FITS = 1e-6
"""A residual below this share of the answers counts as none."""


@dataclass(frozen=True, eq=False)
class Fit:
    """Gauss-Newton from the centre of the tasks, and from the nearest tasks of a sample.

    A task that fits errs by at most twice the best possible. The fit from the centre is preferred:
    where tasks are linear it has the least norm, which is often the best possible.
    """

    family: Family
    sample: Floats
    """Empty where the centre is start enough."""
    smooth: bool

    def __call__(self, context: Context, x: Any) -> Any:
        tasks, domain = Region.of(self.family.tasks), Region.of(self.family.domain)
        points = stop_gradient(jnp.asarray(context.x, float).reshape(len(context.y), domain.dim))

        def inspect(row: Any) -> tuple[Any, Any, Any]:
            return linearised(self.family.value, tasks, domain, self.smooth)(row, points)

        row = self._fitted(tasks, inspect, stop_gradient(context.y))
        if self.smooth:
            # One more step, worth 0, carries the derivative in the answers at little cost.
            slopes = inspect(row)[1]
            row += widths(tasks) * least_step(slopes, True, context.y - stop_gradient(context.y))
        return self.family.value(tasks.point(row), x)

    def _fitted(self, tasks: Region, inspect: Callable[[Any], Any], answers: Any) -> Any:
        def misfit(row: Any) -> Any:
            return jnp.square(inspect(row)[0] - answers).sum()

        def step(unclipped: Any, _: None) -> tuple[Any, tuple[Any, Any]]:
            row = jnp.clip(unclipped, tasks.lower, tasks.upper)
            values, slopes, _ = inspect(row)
            change = least_step(slopes, row == unclipped, values - answers)
            change /= jnp.maximum(abs(change).max(initial=0) / _STRIDE, 1)
            return unclipped - widths(tasks) * change, (row, jnp.square(values - answers).sum())

        def path(row: Any) -> Any:
            return jax.lax.scan(step, row, length=_STEPS if self.smooth else 1)[1]

        starts = jnp.asarray(centre(tasks))[None]
        if len(sample := jnp.asarray(self.sample)):
            starts = jnp.vstack([starts, sample[_smallest(jax.vmap(misfit)(sample), _NEIGHBOURS)]])
        rows, misfits = jax.vmap(path)(starts)
        central = misfits[0].min() <= _FITS**2 * jnp.square(answers).sum()
        start = jnp.where(central, 0, misfits.min(axis=1).argmin())
        return rows[start, misfits[start].argmin()]


def centre(tasks: Region) -> Floats:
    return tasks.nearest(tasks.lower / 2 + tasks.upper / 2)


def _smallest(values: Any, count: int) -> Any:
    """The indices of the `count` smallest values. For a few, this beats sorting them all."""

    def take(values: Any, _: None) -> tuple[Any, Any]:
        index = values.argmin()
        return jnp.where(jnp.arange(len(values)) == index, jnp.inf, values), index

    return jax.lax.scan(take, values, length=count)[1]


_ENSEMBLE = 24
"""A node with fewer tasks than this borrows their neighbours to judge a query."""
_SMALLEST = 4
_NOISE = 1e-9


def rough_tree(values: Floats, depth: int, deadline: float) -> Node:
    """`values` has a row for each sampled task and a column for each query."""
    root = Node(np.arange(len(values)))
    pending: deque[tuple[Node, list[int]]] = deque([(root, [])])
    while pending and time.monotonic() < deadline:
        node, asked = pending.popleft()
        node.query = _least_known(_ensemble(values, node.members), asked)
        parts = _bins(node.members, values[node.members, node.query])
        node.children = [Node(part) for part in parts]
        if len(asked) + 1 < depth:
            pending += [(child, [*asked, node.query]) for child in node.children]
    return root


def _ensemble(values: Floats, members: Indices) -> Floats:
    if len(members) >= _ENSEMBLE:
        return values[members]
    distances = np.square(values - values[members].mean(axis=0)).sum(axis=1)
    return values[np.union1d(members, np.argsort(distances)[:_ENSEMBLE])]


def _least_known(ensemble: Floats, asked: list[int]) -> int:
    """The query whose answer varies most, once all that earlier answers explain is taken out."""
    spread = ensemble - ensemble.mean(axis=0)
    basis, sizes, _ = np.linalg.svd(spread[:, asked], full_matrices=False)
    basis = basis[:, sizes > _NOISE * np.linalg.norm(spread)]
    variances = np.square(spread - basis @ (basis.T @ spread)).sum(axis=0)
    variances[asked] = -1
    return int(variances.argmax())


def _bins(members: Indices, answers: Floats) -> list[Indices]:
    """Cut on both sides of each plateau, or else at the median."""
    levels, level, counts = np.unique(answers, return_inverse=True, return_counts=True)
    if (plateau := counts >= max(len(members) / 8, 2)).any():
        bins = np.concatenate([[0], np.cumsum(plateau[1:] | plateau[:-1])])[level]
    else:
        bins = (answers > np.median(levels)) * (len(members) >= 2 * _SMALLEST)
    return [members[bins == number] for number in np.unique(bins)]


_POOL = 256
_DRAWS, _KEPT_DRAWS = 32, 3
_TINY = np.finfo(float).tiny
_RANK = 1e-9
"""A query whose slope is this close to the span of the others adds nothing."""


class Placer:
    """Judges queries on the family's linear approximation at the centre of its tasks.

    There the least-norm fit errs at x by the 1-norm of the slopes that the queries do not explain.
    """

    def __init__(self, problem: Problem, table: Table, smooth: bool, anywhere: bool) -> None:
        """Unless queries may go `anywhere`, they are among the table's candidates."""
        self.problem, self.sample, self.smooth, self.anywhere = (
            problem,
            table.tasks,
            smooth,
            anywhere,
        )
        candidates = table.candidates
        if len(candidates) > _POOL:  # a grid starts with its corners
            spaced = np.linspace(2, len(candidates) - 1, _POOL - 2).astype(int)
            candidates = candidates[[0, 1, *spaced]]
        self.pool = np.unique(candidates, axis=0)
        self.values = tabulate(problem, self.sample, self.pool)
        self.slopes = self._slopes(self.pool)

    def designs(self, budget: int, seed: int, deadline: float) -> list[Floats]:
        """Sets of queries, the most promising first."""
        if budget >= len(self.pool):
            return [self.pool]
        rng = np.random.default_rng(seed)
        draws = (rng.choice(len(self.pool), budget, replace=False) for _ in range(_DRAWS))
        scattered = sorted(draws, key=lambda draw: self._confusion(self.values[:, draw]))
        even = _even_grids(self.problem.domain, budget) if self.anywhere else []
        found = [*even, *(self.pool[draw] for draw in scattered[:_KEPT_DRAWS])]
        found.sort(key=lambda d: self._confusion(tabulate(self.problem, self.sample, d)))
        if self.smooth:
            start = min([*even, self._greedy(budget)], key=self._error)
            placed = [self._exchanged(start, deadline), start]
            found = [*placed, *found] if self.affine else [found[0], *placed, *found]
        return list({design.tobytes(): design for design in found}.values())

    @cached_property
    def affine(self) -> bool:
        """Whether the linear approximation is exact on the sample."""
        tasks = self.problem.tasks
        if not self.smooth:
            return False
        offsets = (self.sample - self.sample[0]) / np.maximum(tasks.upper - tasks.lower, _TINY)
        residual = self.values - self.values[0] - offsets @ self.slopes.T
        return bool(abs(residual).max() <= _RANK * np.ptp(self.values))

    def _confusion(self, answers: Floats) -> float:
        """How far sampled tasks are from the one with the nearest answers, stressing the worst."""
        nearest = np.asarray(KDTree(answers).query(answers, k=2)[1])
        gaps = abs(self.values[nearest[:, 0]] - self.values[nearest[:, 1]]).max(axis=1)
        return float(np.linalg.norm(gaps, 8))

    def _greedy(self, budget: int) -> Floats:
        """Ask where the least is known, again and again."""
        unexplained, chosen = self.slopes, list[int]()
        for _ in range(budget):
            errors = abs(unexplained).sum(axis=1)
            errors[chosen] = -1
            chosen.append(int(errors.argmax()))
            unexplained = self._without(unexplained, unexplained[chosen[-1:]])
        return self.pool[chosen]

    def _exchanged(self, design: Floats, deadline: float) -> Floats:
        """Replace one query at a time by the best of the pool, while that lowers the error."""
        design, asked, record = design.copy(), self._slopes(design), self._error(design)
        noise, idle = _RANK * abs(self.slopes).sum(axis=1).max(), 0
        for index in itertools.cycle(range(len(design))):
            if (idle := idle + 1) > len(design) or record <= noise or time.monotonic() > deadline:
                break
            unexplained = self._without(self.slopes, np.delete(asked, index, axis=0))
            errors = [_worst(self._without(unexplained, row[None])) for row in unexplained]
            if min(errors) < 0.999 * record:
                best, record, idle = np.argmin(errors), min(errors), 0
                design[index], asked[index] = self.pool[best], self.slopes[best]
        return design

    def _error(self, design: Floats) -> float:
        return _worst(self._without(self.slopes, self._slopes(design)))

    def _without(self, slopes: Floats, asked: Floats) -> Floats:
        """`slopes` less their projection onto the span of `asked`."""
        _, sizes, basis = np.linalg.svd(asked, full_matrices=False)
        basis = basis[sizes > _RANK * np.linalg.norm(self.slopes)]
        unexplained: Floats = slopes - slopes @ basis.T @ basis
        return unexplained

    def _slopes(self, points: Floats) -> Floats:
        if not self.smooth:
            return np.zeros((len(points), 0))
        calls = ((centre(self.problem.tasks), tile) for tile in tiles(points, _POOL))
        parts = map_calls(_slopes_at, self.problem, calls, Precision.choose(np.float64))
        return np.concatenate(list(parts))[: len(points)]


def _slopes_at(problem: Problem, task: Any, points: Any) -> Any:
    inspect = linearised(problem.dialogue.answer, problem.tasks, problem.domain, smooth=True)
    return inspect(task, points)[1]


def _worst(unexplained: Floats) -> float:
    return float(abs(unexplained).sum(axis=1).max())


def _even_grids(domain: Region, budget: int) -> list[Floats]:
    """On a line, evenly spaced points with half a step, a whole one or none left at each end."""
    if domain.dim != 1:
        return []
    return [
        domain.from_unit((before + np.arange(budget)[:, None]) / (before + budget - 1 + after))
        for before, after in itertools.product((0.5, 1, 0), repeat=2)
        if before + budget - 1 + after
    ]


MAX_QUERIES = 64
"""The largest linear system that a fit solves. Larger budgets get that learner and no estimate."""
_TIE = 1e-4


class Estimator:
    """Learners that fit a task to their answers, and the pairs of tasks that their queries miss."""

    def __init__(
        self, family: Family, problem: Problem, table: Table, *, anywhere: bool, seed: int
    ) -> None:
        self.family, self.problem, self.seed = family, problem, seed
        self.smooth = has_gradient(problem)
        self.placer = Placer(problem, table, self.smooth, anywhere)
        self.fit = Fit(family, table.tasks[:0] if self.placer.affine else table.tasks, self.smooth)

    def fixed(self, budget: int, known: Floats | None, deadline: float) -> Findings:
        """A fit on the best queries tried, `known` among them, and estimates of both lower ends."""
        designs = self.placer.designs(min(budget, MAX_QUERIES), self.seed, part_of(deadline, 0.25))
        if known is not None and len(known) <= MAX_QUERIES:
            designs.append(known)
        best, radius = designs[0], None
        if budget <= MAX_QUERIES:
            best, radius = self._best(designs, None, math.inf, deadline)
        learner = InContext(self.problem.domain.point(best), self.fit)
        findings = Findings([], [Entrant("fixed queries and a fitted task", learner)])
        if not radius:
            return findings

        why = f"two tasks with one context, against the best of {len(designs)} sets of queries"
        findings.lemmas.append(Lemma("IC_G", "lower", Bound(radius, Strength.ESTIMATED, why)))
        # On the central task an agent's queries are fixed, and some designs were placed for it.
        # In an affine family any pair can be shifted to straddle that task, so it needs no search.
        if not self.placer.affine:
            if not self.smooth or known is not None:
                return findings
            radius = self._best([best, *designs], centre(self.problem.tasks), radius, deadline)[1]
        if radius:
            why += ", both answering as the central task does"
            findings.lemmas.append(Lemma("A_G", "lower", Bound(radius, Strength.ESTIMATED, why)))
        return findings

    def adaptive(self, budget: int, deadline: float) -> Entrant:
        """An agent that asks where the sampled tasks like its own differ most, then fits."""
        pool, values = self.placer.pool, self.placer.values
        depth = min(budget, MAX_QUERIES, len(pool))
        root = rough_tree(values, depth, deadline)
        walk = Walk.of(root, depth, self.problem.domain.point(pool), values)
        agent = Agent(walk.points[0], walk, self.fit, depth)
        return Entrant("a rough tree and a fitted task", agent)

    def _best(
        self, designs: list[Floats], around: Floats | None, record: float, deadline: float
    ) -> tuple[Floats, float | None]:
        """The design that leaves the least half-gap, and that half-gap unless time ran out.

        A search stops once it shows that its design is no better than the `record`.
        """
        best = designs[0]
        for design in designs:
            if not record:
                break
            if time.monotonic() > deadline:
                return best, None
            problem = queries_only(
                self.family, InContext(self.problem.domain.point(design), say_zero)
            )
            if around is None:
                starts = widest_pairs(problem, self.seed).trials
            else:
                starts = np.concatenate([around, around, problem.domain.lower])[None]
            enough = 2 * record * (1 - _TIE)
            found = climb(problem, starts, self.seed, around=around, enough=enough)
            if found.gap[0] < enough and time.monotonic() <= deadline:
                best, record = design, strongest(problem, found).lower
        return best, record if time.monotonic() <= deadline or not record else None
