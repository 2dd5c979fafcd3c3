"""Estimates for a family that no table holds."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from scipy.linalg import qr
from scipy.spatial import KDTree

from jaxadapt.core.bounds import Bound, Strength
from jaxadapt.core.family import Family, Lemma, RegimeName
from jaxadapt.core.learners import Agent, Context, InContext
from jaxadapt.core.spaces import Region, widths
from jaxadapt.measure.problem import Problem
from jaxadapt.regimes.answers import queries_only, say_zero, tabulate
from jaxadapt.regimes.comparison import PROOF_SLACK, ROUNDING, Budget
from jaxadapt.regimes.general.decision_trees import FlatTree, Node
from jaxadapt.regimes.general.finite import FiniteGame
from jaxadapt.regimes.general.table import Table
from jaxadapt.regimes.known_bounds import KnownBounds
from jaxadapt.regimes.pair_search import climb, has_gradient, least_step, linearised
from jaxadapt.regimes.two_tasks import strongest, widest_pairs
from jaxadapt.runtime.arguments import Floats, Indices
from jaxadapt.runtime.clock import OutOfTime, require_time
from jaxadapt.runtime.devices import map_calls, tiles
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.progress import progress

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

    def __call__(self, context: Context, x: Array) -> Array:
        tasks, domain = Region.of(self.family.tasks), Region.of(self.family.domain)
        points = stop_gradient(jnp.asarray(context.x, float).reshape(len(context.y), domain.dim))

        def inspect(row: Array) -> tuple[Array, Array, Array]:
            return linearised(self.family.value, tasks, domain, self.smooth)(row, points)

        row = self._fitted(tasks, inspect, stop_gradient(context.y))
        if self.smooth:
            # Implicit differentiation: a Newton step of length 0 has the fit's derivative.
            slopes = inspect(row)[1]
            row += widths(tasks) * least_step(slopes, True, context.y - stop_gradient(context.y))
        return jnp.asarray(self.family.value(tasks.point(row), x))

    def _fitted(
        self, tasks: Region, inspect: Callable[[Array], tuple[Array, ...]], answers: Array
    ) -> Array:
        def misfit(row: Array) -> Array:
            return jnp.square(inspect(row)[0] - answers).sum()

        def step(unclipped: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            row = jnp.clip(unclipped, tasks.lower, tasks.upper)
            values, slopes = inspect(row)[:2]
            change = least_step(slopes, row == unclipped, values - answers)
            change /= jnp.maximum(abs(change).max(initial=0) / _STRIDE, 1)
            return unclipped - widths(tasks) * change, (row, jnp.square(values - answers).sum())

        def path(row: Array) -> tuple[Array, Array]:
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


def _smallest(values: Array, count: int) -> Array:
    """The indices of the `count` smallest values. For a few, this beats sorting them all."""

    def take(values: Array, _: None) -> tuple[Array, Array]:
        index = values.argmin()
        return jnp.where(jnp.arange(len(values)) == index, jnp.inf, values), index

    return jax.lax.scan(take, values, length=count)[1]


_ENSEMBLE = 24
"""A node with fewer tasks than this borrows their neighbours to judge a query."""
_SMALLEST = 4
_NOISE = 1e-9


def rough_tree(values: Floats, depth: int) -> Node:
    """A regression tree on binned answers. `values` has tasks down and queries across."""
    root = Node(np.arange(len(values)))
    pending: deque[tuple[Node, list[int]]] = deque([(root, [])])
    while pending:
        require_time()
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
_EXCHANGES = 128
_TINY = np.finfo(float).tiny
_RANK = 1e-9
"""A query whose slope is this close to the span of the others adds nothing."""


@dataclass(frozen=True, eq=False)
class QueryPool:
    """Experimental design, on the family's linear approximation at the centre of its tasks.

    There the least-norm fit errs at x by the 1-norm of the slopes that the queries do not explain.
    """

    problem: Problem
    sample: Floats
    pool: Floats
    anywhere: bool
    """Whether queries may also lie outside the pool."""

    @classmethod
    def of(cls, table: Table, anywhere: bool) -> "QueryPool":
        candidates = table.candidates
        if len(candidates) > _POOL:  # a grid starts with its corners
            spaced = np.linspace(2, len(candidates) - 1, _POOL - 2).astype(int)
            candidates = candidates[[0, 1, *spaced]]
        return cls(table.problem, table.tasks, np.unique(candidates, axis=0), anywhere)

    @cached_property
    def smooth(self) -> bool:
        return has_gradient(self.problem)

    @cached_property
    def values(self) -> Floats:
        return tabulate(self.problem, self.sample, self.pool)

    @cached_property
    def slopes(self) -> Floats:
        return self._slopes(self.pool)

    def fit(self, family: Family) -> Fit:
        return Fit(family, self.sample[:0] if self.affine else self.sample, self.smooth)

    def designs(self, budget: int, seed: int) -> list[Floats]:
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
            pivots = qr(self.slopes.T, mode="r", pivoting=True)[-1][:budget]
            start = min([*even, self.pool[pivots]], key=self._error)
            placed = [self._exchanged(start), start]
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
        require_time()
        nearest = np.asarray(KDTree(answers).query(answers, k=2)[1])
        gaps = abs(self.values[nearest[:, 0]] - self.values[nearest[:, 1]]).max(axis=1)
        return float(np.linalg.norm(gaps, 8))

    def _exchanged(self, design: Floats) -> Floats:
        """Fedorov's exchange: replace one query at a time by the pool's best, while that helps."""
        design, asked, record = design.copy(), self._slopes(design), self._error(design)
        noise, idle = _RANK * abs(self.slopes).sum(axis=1).max(), 0
        for index in np.arange(_EXCHANGES) % len(design):
            if (idle := idle + 1) > len(design) or record <= noise:
                break
            unexplained = self._without(self.slopes, np.delete(asked, index, axis=0))
            lengths = np.linalg.norm(unexplained, axis=1, keepdims=True)
            directions = unexplained / np.where(lengths > self._negligible, lengths, np.inf)
            errors = []
            for direction in directions:
                require_time()
                along = np.einsum("ij,j->i", unexplained, direction)
                errors.append(_worst(unexplained - np.outer(along, direction)))
            if min(errors) < 0.999 * record:
                best, record, idle = np.argmin(errors), min(errors), 0
                design[index], asked[index] = self.pool[best], self.slopes[best]
        return design

    @cached_property
    def _negligible(self) -> float:
        return _RANK * float(np.linalg.norm(self.slopes))

    def _error(self, design: Floats) -> float:
        return _worst(self._without(self.slopes, self._slopes(design)))

    def _without(self, slopes: Floats, asked: Floats) -> Floats:
        """`slopes` less their projection onto the span of `asked`."""
        require_time()
        _, sizes, basis = np.linalg.svd(asked, full_matrices=False)
        basis = basis[sizes > self._negligible]
        unexplained: Floats = slopes - slopes @ basis.T @ basis
        return unexplained

    def _slopes(self, points: Floats) -> Floats:
        require_time()
        calls = ((centre(self.problem.tasks), tile) for tile in tiles(points, _POOL))
        parts = map_calls(_slopes_at, self.problem, calls, Precision.choose(np.float64))
        return np.concatenate(list(parts))[: len(points)]


def _slopes_at(problem: Problem, task: Array, points: Array) -> Array:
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
_RESOLVED = 0.1
"""A gap below this share of the family's range may owe much to the spacing of the sample."""


def add_estimates(game: FiniteGame, budgets: Sequence[int], *, anywhere: bool) -> None:
    """What a sample cannot give: learners for the tasks between, and witnesses where it ran out."""
    known, table, pool = game.known, game.table, QueryPool.of(game.table, anywhere)
    for budget in progress([budget for budget in budgets if budget], "estimates"):
        require_time()
        if _best_fixed(known, budget) <= PROOF_SLACK * known.scale:
            return  # more queries cannot help
        fixed, adaptive = game.designs.lower.get(budget, 0) / 2, 0.0
        if fixed <= _RESOLVED * table.diameter / 2:
            design = game.designs.best.get(budget)
            on_sample = table.queries[list(design.queries)] if design else None
            radius, adaptive = _add_fixed(known, pool, budget, on_sample)
            fixed = radius or fixed
        # Another agent is worth measuring only if the estimates leave it room to do better.
        room = adaptive < (1 - _RESOLVED) * fixed and not game.trees.lower.get(budget)
        if room and budget > 1 and pool.smooth:
            depth = min(budget, MAX_QUERIES, len(pool.pool))
            points = table.problem.domain.point(pool.pool)
            tree = FlatTree.of(rough_tree(pool.values, depth), depth, points, pool.values)
            agent = Agent(tree.points[0], tree, pool.fit(known.family), depth)
            known.add_learner("a rough tree and a fitted task", agent)
        if budget >= MAX_QUERIES:
            return  # larger budgets would get the same learners


def _best_fixed(known: KnownBounds, budget: int) -> float:
    return known.comparison(Budget(budget, None))[RegimeName.IC_G].upper


def _add_fixed(
    known: KnownBounds, pool: QueryPool, budget: int, on_sample: Floats | None
) -> tuple[float, float]:
    """Add a fit on the best queries tried, and estimates of both lower ends, which it returns."""
    designs = pool.designs(min(budget, MAX_QUERIES), known.seed)
    if on_sample is not None and len(on_sample) <= MAX_QUERIES:
        designs.append(on_sample)

    def add(regime: RegimeName, radius: float, tried: int) -> None:
        why = f"two tasks with one context, against the best of {tried} sets of queries"
        why += ", both answering as the central task does" * regime.adaptive
        lemma = Lemma(regime, "lower", Bound(radius, Strength.ESTIMATED, why))
        known.add([lemma] * bool(radius and tried), Budget(budget, None))

    best, fixed, adaptive = designs[0], 0.0, 0.0
    if budget <= MAX_QUERIES:
        best, fixed, tried = _least_radius(known, designs, None, math.inf)
        add(RegimeName.IC_G, fixed, tried)
        # On the central task an agent's queries are fixed, and some designs were placed for it.
        # In an affine family any pair can be shifted to straddle that task, so it needs no search.
        if pool.affine:
            adaptive = fixed
        elif pool.smooth and on_sample is None:
            others = [design for design in designs if design is not best]
            around = centre(pool.problem.tasks)
            _, adaptive, tried = _least_radius(known, [best, *others], around, fixed)
        add(RegimeName.A_G, adaptive, tried)
    require_time()
    if fixed < _best_fixed(known, budget) * (1 - ROUNDING):  # no fit errs by less than `fixed`
        learner = InContext(pool.problem.domain.point(best), pool.fit(known.family))
        known.add_learner("fixed queries and a fitted task", learner)
    return fixed, adaptive


def _least_radius(
    known: KnownBounds, designs: list[Floats], around: Floats | None, record: float
) -> tuple[Floats, float, int]:
    """The design that leaves the least half-gap, that half-gap, and how many time allowed for.

    A search stops once it shows that its design is no better than the `record`.
    """
    best, tried, domain = designs[0], 0, Region.of(known.family.domain)
    with suppress(OutOfTime):
        for design in designs:
            if not record:
                break
            require_time()
            problem = queries_only(known.family, InContext(domain.point(design), say_zero))
            if around is None:
                starts = widest_pairs(problem, known.seed).trials
            else:
                starts = np.concatenate([around, around, domain.lower])[None]
            enough = 2 * record * (1 - _TIE)
            require_time()
            found = climb(problem, starts, known.seed, around=around, enough=enough)
            require_time()  # an unfinished search understates the gap
            if found.gap[0] < enough:
                best, record = design, strongest(problem, found).lower
            tried += 1
    return best, record if tried else 0.0, tried
