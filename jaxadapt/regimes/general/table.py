"""Finitely many tasks and candidate queries: the game that both general regimes are played on."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxadapt.measure.problem import Problem
from jaxadapt.regimes.answers import answer_numbering, rounding_of, tabulate
from jaxadapt.runtime.arguments import Floats, Indices, Mask
from jaxadapt.runtime.devices import map_calls, tiles
from jaxadapt.runtime.precision import Precision
from jaxadapt.solvers.prover.value_numbering import Numbered
from jaxadapt.solvers.sampling import Grid

_ROUNDS, _TRIES, _TILE = 48, 32, 128
_SHRINK = 0.6


def peaks(problem: Problem, tasks: Floats, inputs: Floats, values: Floats, seed: int) -> Floats:
    """Zoom in from each task's extremes on the grid `inputs`, where it has `values`."""
    domain, rng = problem.domain, np.random.default_rng(seed)
    rows = np.hstack([np.repeat([[1], [-1]], len(tasks), axis=0), np.vstack([tasks, tasks])])
    best = inputs[np.concatenate([values.argmax(axis=1), values.argmin(axis=1)])]
    reach = 2 * (domain.upper - domain.lower) * len(inputs) ** (-1 / domain.dim)
    shrinking = _SHRINK ** np.arange(_ROUNDS)[:, None, None]
    steps = reach * shrinking * rng.uniform(-1, 1, (_ROUNDS, _TRIES, domain.dim))
    steps[:, 0] = 0  # standing still comes first, so it wins a tie
    calls = zip(tiles(rows, _TILE), tiles(best, _TILE), strict=True)
    found = map_calls(_zoom, (problem, steps), calls, Precision.choose(np.float64))
    return domain.nearest(np.concatenate(list(found))[: len(rows)])


def _zoom(shared: tuple[Problem, Any], rows: Any, starts: Any) -> Any:
    problem, steps = shared
    tasks, domain = problem.tasks, problem.domain

    def zoom(row: Any, start: Any) -> Any:
        def height(x: Any) -> Any:
            return row[0] * problem.dialogue.answer(tasks.point(row[1:]), domain.point(x))

        def advance(x: Any, moves: Any) -> tuple[Any, None]:
            tries = (x + moves).clip(domain.lower, domain.upper)
            return tries[jax.vmap(height)(tries).argmax()], None

        return jax.lax.scan(advance, start, steps)[0]

    return jax.vmap(zoom)(rows, starts)


MAX_TASKS = 2**14
"""Larger families are sampled. Labels of this many tasks fit in 16 bits, which sort fast."""
MAX_ENTRIES = 2**25
"""The most answers that `candidates` may ask for."""
_ENTRIES, _USUAL_ENTRIES = 2**23, 2**21
_INPUTS = 2**14
_SAMPLE, _CORNERS = 2**10, 16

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
    def of(cls, problem: Problem, candidates: Any, seed: int) -> "Table":
        tasks, all_tasks = _tasks(problem, seed)
        inputs = Grid.spread(problem.domain, _input_count(problem, len(tasks)), 2 * seed + 1)
        chosen = None if candidates is None else _candidates(problem, candidates, len(tasks), seed)
        rows = inputs.all_rows()
        answers = values = tabulate(problem, tasks, rows)
        if all_tasks and problem.domain.count is None:
            extra = peaks(problem, tasks, rows, values, seed)
            rows = np.vstack([rows, extra])
            answers = values = np.hstack([values, tabulate(problem, tasks, extra)])
        if chosen is not None:
            rows, answers = chosen, tabulate(problem, tasks, chosen)
            values = np.hstack([values, answers])
        columns = distinct_columns(answers)
        values = values.take(columns if chosen is None else distinct_columns(values), axis=1)

        rounding = rounding_of(values)
        labels, margins = _labelled(answers.take(columns, axis=1), rounding)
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
    def _numbering(self) -> Any:
        return answer_numbering(self.problem)

    def _in_order(self, queries: Floats) -> Iterator[tuple[Numbered, Mask]]:
        """The real answers in the order of the floats, and which count as equal to the next."""
        step = max(_USUAL_ENTRIES // len(self.tasks), 1)
        for part in np.split(queries, range(step, len(queries), step)):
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

    @property
    def most_answers(self) -> int:
        """The number of different answers to the most telling query."""
        return int((self.labels == self.everyone[:, None]).sum(axis=0).max())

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


def _candidates(problem: Problem, candidates: Any, tasks: int, seed: int) -> Floats:
    grid = Grid.of("candidates", problem.domain, candidates, 2 * seed + 1)
    if grid.count > (most := MAX_ENTRIES // max(tasks, problem.domain.dim, 32)):
        raise ValueError(
            f"candidates must number at most {most:,} for a table of {tasks:,} tasks, "
            f"got {grid.count:,}"
        )
    return grid.all_rows()


def distinct_columns(array: NDArray[Any]) -> Indices:
    """The index of the first column of each kind."""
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
