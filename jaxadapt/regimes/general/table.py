"""Finitely many tasks and candidate queries: the game that both general regimes are played on."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxadapt.measure.problem import Problem
from jaxadapt.measure.snapshots import values_at
from jaxadapt.regimes.answers import answer_numbering, rounding_of, tabulate
from jaxadapt.runtime.arguments import Floats, Indices, Mask
from jaxadapt.runtime.clock import require_time
from jaxadapt.runtime.precision import Precision
from jaxadapt.solvers.prover.value_numbering import Numbered
from jaxadapt.solvers.sampling import Grid, Maxima
from jaxadapt.solvers.search import evolve

MAX_TASKS = 2**14
"""Larger families are sampled. Labels of this many tasks fit in 16 bits, which sort fast."""
MAX_ENTRIES = 2**25
"""The most answers that `candidates` may ask for."""
_ENTRIES, _USUAL_ENTRIES = 2**23, 2**21
_INPUTS = 2**14
_SAMPLE, _CORNERS = 2**10, 16
_SLAB = 2**18
"""The answers that are sorted or numbered between two looks at the clock."""
_ROUNDS, _OFFSPRING, _SHRINK = 48, 32, 0.6
SAMPLING_ERROR = 0.05
"""Two figures from a sample of tasks that differ by less than this share count as equal."""

Labels = NDArray[np.int16]


@dataclass(frozen=True, eq=False)
class Table:
    """Tasks run down every array. A set of them is a sorted array of indices, called members."""

    problem: Problem
    tasks: Floats
    candidates: Floats
    """Every row that may be queried."""
    queries: Floats
    """One candidate for each way to divide the tasks."""
    answers: Floats
    labels: Labels
    """Equal for two tasks where their answers differ by rounding at most."""
    values: Floats
    """At the inputs where tasks are compared, without repeated columns."""
    rounding: float
    all_tasks: bool
    all_inputs: bool
    all_queries: bool

    @classmethod
    def of(cls, problem: Problem, candidates: ArrayLike | None, seed: int) -> "Table":
        tasks, all_tasks = _tasks(problem, seed)
        inputs = Grid.spread(problem.domain, _input_count(problem, len(tasks)), 2 * seed + 1)
        chosen = None if candidates is None else _candidates(problem, candidates, len(tasks), seed)
        rows = inputs.all_rows()
        answers = values = tabulate(problem, tasks, rows)
        if all_tasks and problem.domain.count is None:
            extra = _extreme_inputs(problem, tasks, rows, values, seed)
            rows = np.vstack([rows, extra])
            answers = values = np.hstack([values, tabulate(problem, tasks, extra)])
        if chosen is not None:
            rows, answers = chosen, tabulate(problem, tasks, chosen)
            values = np.hstack([values, answers])
        columns = distinct_columns(answers)
        values = values.take(columns if chosen is None else distinct_columns(values), axis=1)

        rounding = rounding_of(values)
        parts = [_labelled(answers.take(s, axis=1), rounding) for s in _slabs(columns, len(tasks))]
        labels, margins = (np.hstack(part) for part in zip(*parts, strict=True))
        clearest = np.argsort(-margins, kind="stable")  # these survive rounding best
        kept = np.sort(clearest[distinct_columns(labels.take(clearest, axis=1))])
        return cls(
            problem,
            tasks,
            rows,
            rows[columns[kept]],
            answers.take(columns[kept], axis=1),
            labels.take(kept, axis=1),
            values,
            rounding,
            all_tasks,
            all_inputs=inputs.complete,
            all_queries=len(np.unique(rows, axis=0)) == problem.domain.count,
        )

    @cached_property
    def exact(self) -> bool:
        """Whether answers to a candidate that count as equal are equal in real arithmetic."""
        return self._numbering is not None and not any(
            np.diff(answers.numbers, axis=0)[tied].any()
            for answers, tied in self._in_order(self.candidates)
        )

    def separates(self, queries: Floats) -> bool:
        """False if rounding may be all that makes some two answers to a query differ."""
        return self._numbering is None or all(
            (tied | (np.maximum.accumulate(answers.hi)[:-1] < answers.lo[1:])).all()
            for answers, tied in self._in_order(queries)
        )

    @cached_property
    def _numbering(self) -> Callable[[Floats, Floats], Numbered] | None:
        require_time()
        return answer_numbering(self.problem)

    def _in_order(self, queries: Floats) -> Iterator[tuple[Numbered, Mask]]:
        """The real answers in the order of the floats, and which count as equal to the next."""
        assert self._numbering
        for part in _slabs(queries, len(self.tasks)):
            floats = tabulate(self.problem, self.tasks, part)
            order = np.argsort(floats, axis=0)
            floats, *reals = (
                np.take_along_axis(array, order, axis=0)
                for array in (floats, *self._numbering(self.tasks, part))
            )
            yield Numbered(*reals), np.diff(floats, axis=0) <= self.rounding

    @property
    def everyone(self) -> Indices:
        return np.arange(len(self.tasks))

    @property
    def every_query(self) -> Indices:
        return np.arange(len(self.queries))

    @cached_property
    def diameter(self) -> float:
        """The gap that no queries leave."""
        return self.widest(self.everyone)[0]

    @cached_property
    def singles_out(self) -> bool:
        """Whether one answer tells nearly all tasks apart. Then a sample says nothing more."""
        answers = (self.labels == self.everyone[:, None]).sum(axis=0).max()
        return bool(answers >= (1 - SAMPLING_ERROR) * len(self.tasks))

    def widest(self, members: Indices) -> tuple[float, Indices]:
        """The largest gap between two members at any input, and those two."""
        if len(members) == 1:
            return 0.0, members
        values = self.values[members]
        column = values[:, np.ptp(values, axis=0).argmax()]
        return float(np.ptp(column)), np.unique(members[[column.argmin(), column.argmax()]])

    def dividing(self, members: Indices, queries: Indices) -> Indices:
        """Those of `queries` that the members do not all answer alike."""
        labels = self.labels[members].take(queries, axis=1)
        return queries[np.flatnonzero((labels != labels[0]).any(axis=0))]

    def ranked(self, members: Indices, queries: Indices) -> tuple[Indices, Indices]:
        """The dividing `queries`, most even first, and the largest part that each leaves."""
        queries = self.dividing(members, queries)
        if not len(queries):
            return queries, queries
        labels = np.sort(np.ascontiguousarray(self.labels[members].take(queries, axis=1).T))
        begins = np.ones(labels.shape, bool)
        begins[:, 1:] = labels[:, 1:] != labels[:, :-1]
        starts = np.flatnonzero(begins)
        sizes = np.diff(starts, append=labels.size)
        firsts = np.searchsorted(starts, np.arange(len(queries)) * len(members))
        largest = np.maximum.reduceat(sizes, firsts)
        order = np.lexsort((np.add.reduceat(sizes**2, firsts), largest))
        return queries[order], largest[order]

    def parts(self, members: Indices, query: int) -> list[Indices]:
        """The members grouped by their answers to `query`, the largest group first."""
        labels = self.labels[members, query]
        order = np.argsort(labels, kind="stable")
        groups = np.split(members[order], np.flatnonzero(np.diff(labels[order])) + 1)
        return sorted(groups, key=len, reverse=True)


def _tasks(problem: Problem, seed: int) -> tuple[Floats, bool]:
    """All tasks if their table fits, else a sample."""
    region, count = problem.tasks, problem.tasks.count
    whole = count and count <= MAX_TASKS and count * _input_count(problem, count) <= _ENTRIES
    grid = Grid.spread(region, count if count and whole else _SAMPLE, 2 * seed)
    rows = grid.all_rows()
    if grid.complete:
        return rows, True
    # Corners mark the extremes, but many of them would agree by symmetry as no other tasks do.
    corner = ((rows == region.lower) | (rows == region.upper)).all(axis=1) & (count is None)
    return np.unique(rows[~corner | (np.cumsum(corner) <= _CORNERS)], axis=0), False


def _input_count(problem: Problem, tasks: int) -> int:
    """A small domain whole; else enough to put a point between any two neighbouring tasks."""
    if (count := problem.domain.count) is not None and count <= max(_INPUTS, _ENTRIES // tasks):
        return count
    entries = _ENTRIES if problem.domain.dim > 1 and problem.tasks.count else _USUAL_ENTRIES
    return max(min(entries // tasks, _INPUTS), 2 * tasks)


def _candidates(problem: Problem, candidates: ArrayLike, tasks: int, seed: int) -> Floats:
    grid = Grid.of("candidates", problem.domain, candidates, 2 * seed + 1)
    if grid.count > (most := MAX_ENTRIES // max(tasks, problem.domain.dim, 32)):
        raise ValueError(
            f"candidates must number at most {most:,} for a table of {tasks:,} tasks, "
            f"got {grid.count:,}"
        )
    return grid.all_rows()


def _extreme_inputs(
    problem: Problem, tasks: Floats, inputs: Floats, values: Floats, seed: int
) -> Floats:
    """Where each task is highest and lowest, refined from the grid `inputs` with its `values`.

    Each is one member of an evolution strategy with a shrinking step: a sign, a task and an input.
    """
    domain, rng, cut = problem.domain, np.random.default_rng(seed), 1 + problem.tasks.dim
    spacing = (domain.upper - domain.lower) * len(inputs) ** (-1 / domain.dim)
    reaches = (2 * spacing * _SHRINK**turn for turn in itertools.count())

    def neighbours(rows: Floats, _: Floats) -> Maxima:
        steps = next(reaches) * rng.uniform(-1, 1, (_OFFSPRING, 1, domain.dim))
        steps[0] = 0  # standing still comes first, so it wins a tie
        moved = np.repeat(rows[None], _OFFSPRING, axis=0)
        moved[..., cut:] = (rows[:, cut:] + steps).clip(domain.lower, domain.upper)
        pairs = moved.reshape(-1, rows.shape[1])[:, 1:]
        found = values_at(problem.dialogue.answer, problem.region, pairs, Precision.host())
        heights = rows[:, 0] * found.reshape(_OFFSPRING, -1)
        return Maxima(moved, np.where(np.isfinite(heights), heights, np.inf))  # a fault wins

    starts = [
        np.column_stack([np.full(len(tasks), sign), tasks, inputs[(sign * values).argmax(axis=1)]])
        for sign in (1, -1)
    ]
    found = Maxima(np.vstack(starts), np.concatenate([values.max(axis=1), -values.min(axis=1)]))
    return domain.nearest(evolve(found, neighbours, patience=_ROUNDS, noise=np.inf).rows[:, cut:])


def _slabs(queries: NDArray[Any], tasks: int) -> Iterator[NDArray[Any]]:
    step = max(_SLAB // tasks, 256)  # `tabulate` fills narrower tiles up
    for start in range(0, len(queries), step):
        require_time()
        yield queries[start : start + step]


def distinct_columns(array: NDArray[Any]) -> Indices:
    """The index of the first column of each kind."""
    require_time()
    first: dict[bytes, int] = {}
    for index, column in enumerate(np.ascontiguousarray(array.T)):
        first.setdefault(column.tobytes(), index)
    return np.array(list(first.values()))


def _labelled(answers: Floats, rounding: float) -> tuple[Labels, Floats]:
    """Each answer labelled by the first task that gives it, so equal divisions look equal.

    Also each column's least step between two labels.
    """
    columns = np.ascontiguousarray(answers.T)
    order = np.argsort(columns, axis=1)
    steps = np.diff(np.take_along_axis(columns, order, axis=1), axis=1, prepend=-np.inf)
    begins = steps > rounding
    starts = np.flatnonzero(begins)
    firsts = np.minimum.reduceat(order.ravel(), starts).astype(np.int16)
    labels = np.empty(columns.shape, np.int16)
    in_order = np.repeat(firsts, np.diff(starts, append=columns.size)).reshape(columns.shape)
    np.put_along_axis(labels, order, in_order, axis=1)
    margins = steps.min(axis=1, where=begins, initial=np.inf)
    return np.ascontiguousarray(labels.T), margins
