"""Two tasks, one context: what no predictor can do with a learner's queries."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxadapt.core.bounds import UNBOUNDED, ZERO, Bound, Bracket, Strength
from jaxadapt.core.family import Family, Lookalikes, require_family
from jaxadapt.core.learners import Learner
from jaxadapt.measure.problem import Problem
from jaxadapt.measure.results import brief
from jaxadapt.regimes.answers import (
    answers_of,
    context_numbering,
    queries_only,
    rounding_of,
    tabulate,
)
from jaxadapt.regimes.pair_search import Trial, climb
from jaxadapt.runtime.arguments import Floats, Indices, PyTree, whole_number
from jaxadapt.runtime.hosts import on_this_host
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.progress import progress
from jaxadapt.runtime.tracing import run
from jaxadapt.solvers.sampling import Grid

_STEPS_INWARDS = 0, 2.0**-44, 2.0**-36, 2.0**-28
"""As shares of the distance between two tasks."""
_KEPT_GAP = 0.999


@dataclass(frozen=True, eq=False, repr=False)
class TwoTasks(Bracket):
    """A bracket on the least worst-case error of any predictor, given one learner's queries.

    The lower end is half the gap between two `tasks` at `x`: a predictor that cannot tell them
    apart misses one of them by that much.

    Attributes:
        tasks: The two tasks.
        x: The input.
        values: Their values there.
        mismatch: The largest difference between their contexts in float64, in an answer or a query.
        strength: How far the lower end can be trusted; `evidence` says why.

    >>> import jaxadapt as ja
    >>> ja.indistinguishable(ja.gallery.spikes(4), ja.InContext([0.125], print)).values
    (1.0, 0.0)
    """

    tasks: tuple[PyTree, PyTree]
    x: Floats
    values: tuple[float, float]
    mismatch: float

    @property
    def strength(self) -> Strength:
        """How far the lower end can be trusted."""
        return self.lower_bound.strength

    @property
    def evidence(self) -> str:
        return self.lower_bound.evidence

    def __repr__(self) -> str:
        return (
            f"best error with these queries in {super().__repr__()}\n"
            f"  tasks {brief(self.tasks[0])} and {brief(self.tasks[1])}\n"
            f"  at x = {brief(self.x)}: {self.values[0]:.6g} and {self.values[1]:.6g}\n"
            f"  {self.evidence}"
        )


@dataclass(frozen=True, eq=False)
class Replay:
    """What float64 says of a trial: a row of two tasks and an input."""

    trial: Floats
    pair: TwoTasks
    """With no claim yet."""
    contexts_agree: bool
    rounding: float

    @classmethod
    def of(cls, problem: Problem, trial: Floats, scale: float = 0, slack: float = 1) -> "Replay":
        """Contexts agree within `slack` times the rounding of values as large as `scale`."""
        *rows, x = np.split(trial, np.array([1, 2]) * problem.tasks.dim)
        one, other = (problem.witness(np.concatenate([row, x])) for row in rows)
        with Precision.host().active():
            first, second = (run(problem.dialogue, w.task)[0] for w in (one, other))
        in_queries, in_answers = (
            float(np.max(abs(a - b), initial=0)) for a, b in zip(first, second, strict=True)
        )
        values = one.target, other.target
        rounding = rounding_of(first.y, values, scale)
        agree = in_answers <= slack * rounding
        agree &= in_queries <= slack * rounding_of(problem.domain.lower, problem.domain.upper)
        mismatch = max(in_queries, in_answers)
        pair = TwoTasks(ZERO, UNBOUNDED, (one.task, other.task), one.x, values, mismatch)
        return cls(trial, pair, agree, rounding)

    @property
    def half_gap(self) -> float:
        return abs(self.pair.values[0] - self.pair.values[1]) / 2

    def judged(self, problem: Problem) -> TwoTasks:
        """The pair, or one just inside it, with the strongest claim that can be checked."""
        if mismatch := self.pair.mismatch:
            why = f"differ by {mismatch:.2g}, which a noiseless query could reveal"
        elif equal := self._with_equal_contexts(problem):
            return equal._claiming(Strength.NUMERICAL, "are equal in real arithmetic")
        else:
            why = "are equal in float64, perhaps only as a term saturates, cancels or is absorbed"
        return self._claiming(Strength.ESTIMATED, why)

    def _claiming(self, strength: Strength, why: str) -> TwoTasks:
        bound = Bound(self.half_gap, strength, f"two tasks whose contexts {why}")
        return replace(self.pair, lower_bound=bound)

    def _with_equal_contexts(self, problem: Problem) -> "Replay | None":
        """A search ends where a kink or a jump is a tie, so the tasks may need to step inwards."""
        tasks = problem.tasks
        if not problem.dialogue.budget:
            return self
        if not (numbering := context_numbering(problem)):
            return None
        pair, x = self.trial[: 2 * tasks.dim].reshape(2, -1), self.trial[2 * tasks.dim :]
        for share in _STEPS_INWARDS:
            moved = tasks.nearest(pair + share * (pair[::-1] - pair) * ~tasks.integer)
            if np.array_equal(*numbering(moved).numbers):
                replay = Replay.of(problem, np.append(moved, x)) if share else self
                kept = replay.contexts_agree and replay.half_gap >= _KEPT_GAP * self.half_gap
                return replay if kept else None
        return None


def vetted(family: Family, problem: Problem, claim: object) -> tuple[Floats, Replay]:
    """An adversary's answer as a trial, with its replay. A forged one is refused."""
    name = f"{type(family).__name__}.adversary"
    if not isinstance(claim, Lookalikes) or not isinstance(claim.proof, Bound | None):
        raise TypeError(f"{name} must return None or Lookalikes(tasks, x, a Bound), got {claim!r}")
    try:
        first, second = (family.as_task(task) for task in claim.tasks)
        rows = [problem.tasks.rows("task", _stacked(task)) for task in (first, second)]
        trial = np.hstack([*rows, problem.domain.rows("x", [claim.x])])[0]
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must give two tasks and an input of the family: {error}"
        ) from error
    replay = Replay.of(problem, trial)
    if not replay.contexts_agree:
        raise ValueError(
            f"{name} gave two tasks that this learner tells apart: their contexts differ by "
            f"{replay.pair.mismatch:.3g}. Return None where there is no pair."
        )
    if claim.proof is not None and claim.proof.value > replay.half_gap + replay.rounding:
        raise ValueError(
            f"{name} claims an error of {claim.proof.value!r}, but half the gap between its tasks "
            f"at x is {replay.half_gap!r}"
        )
    return trial, replay


def _stacked(task: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], task)


_NUMBERS = 2**25
"""The most answers or task coordinates held at once."""
_MOST_TASKS = 2**20
_SAMPLE = 2**11
_VALUES, _EXHAUSTIVE_VALUES, _SLAB = 2**22, 2**28, 2**22
_PAIRS = 8


class Grouped(NamedTuple):
    """Trials (a task's row, another's, an input's) whose tasks gave one context."""

    trials: Floats
    exhaustive: bool
    """Whether every task was compared at every input."""
    largest_gap: float


def widest_pairs(problem: Problem, seed: int) -> Grouped:
    """Group all tasks if they are few enough, else a sample."""
    fitting = min(_MOST_TASKS, _NUMBERS // max(problem.dialogue.budget, problem.tasks.dim, 1))
    count = fitting if (problem.tasks.count or np.inf) <= fitting else _SAMPLE
    grid = Grid.spread(problem.tasks, count, 2 * seed)
    tasks = grid.all_rows()
    answers = answers_of(problem, tasks)  # equal answers lead to equal queries
    rounding = rounding_of(answers.min(initial=0), answers.max(initial=0))
    exact, near = groups_of(answers, 0), groups_of(answers, rounding)
    del answers  # to make room for the values

    whole_domain = grid.complete and len(tasks) * (problem.domain.count or np.inf) <= (
        _EXHAUSTIVE_VALUES
    )
    count = _EXHAUSTIVE_VALUES if whole_domain else min(max(_VALUES // len(tasks), 64), 2**16)
    inputs = Grid.spread(problem.domain, count, 2 * seed + 1)

    trials, gap = _widest(problem, tasks, exact, inputs)
    if near.max() < exact.max():
        near_trials, gap = _widest(problem, tasks, near, inputs)
        trials = np.vstack([trials, near_trials])
    return Grouped(trials, grid.complete and inputs.complete, gap)


def groups_of(answers: Floats, tolerance: float) -> Indices:
    """A number for each row, shared by the rows that agree in every column."""
    groups = np.zeros(len(answers), np.int64)
    for column in answers.T:
        order = np.lexsort((column, groups))
        breaks = (np.diff(groups[order]) > 0) | (np.diff(column[order]) > tolerance)
        groups[order] = np.concatenate([[0], np.cumsum(breaks)])
    return groups


def _widest(problem: Problem, tasks: Floats, groups: Indices, inputs: Grid) -> tuple[Floats, float]:
    """One trial from each of the groups that spread most at some input, and the largest spread."""
    crowded = np.flatnonzero(np.bincount(groups)[groups] > 1)
    if not len(crowded):
        return np.concatenate([tasks[0], tasks[0], problem.domain.lower])[None], 0.0
    crowded = crowded[np.argsort(groups[crowded], kind="stable")]
    tasks, starts = tasks[crowded], np.unique(groups[crowded], return_index=True)[1]

    gaps, where = np.zeros(len(starts)), np.zeros(len(starts), np.int64)
    step = 1 << (_SLAB // len(tasks)).bit_length() - 1  # a power of two fills its tiles
    for start in progress(range(0, inputs.count, step), "groups"):
        values = tabulate(problem, tasks, inputs.rows(start, min(start + step, inputs.count)))
        spread = np.maximum.reduceat(values, starts) - np.minimum.reduceat(values, starts)
        widest = spread.max(axis=1)
        where = np.where(widest > gaps, start + spread.argmax(axis=1), where)
        gaps = np.maximum(gaps, widest)

    trials, stops = [], np.append(starts[1:], len(tasks))
    for group in np.argsort(-gaps, kind="stable")[:_PAIRS]:
        members, x = tasks[starts[group] : stops[group]], inputs.at(where[[group]])
        order = np.argsort(tabulate(problem, members, x)[:, 0], kind="stable")
        trials.append(np.concatenate([members[order[-1]], members[order[0]], x[0]]))
    return np.array(trials), float(gaps.max())


_SLACK = 2**10
"""A replay rounds differently from a batch, and an agent's queries may amplify the difference."""
_NO_PAIR = replace(ZERO, evidence="no two different tasks with one context were found")


@on_this_host()
def indistinguishable(family: Family, learner: Learner, *, seed: int = 0) -> TwoTasks:
    """Two tasks that give `learner` one context and differ as much as possible at some input.

    Half their gap bounds from below the error of every predictor that uses these queries. The
    family's `adversary` is asked first. Otherwise tasks are grouped by context, all of them if they
    are few enough, and a search widens the best pairs. If none is found, `lower` is 0.

    Args:
        family: The tasks.
        learner: Only its queries matter, fixed or adaptive.
        seed: Seeds the sample and the search.

    Returns:
        `TwoTasks`. Its `strength` is "estimated" unless the contexts are shown to be equal in real
        arithmetic. Its `upper` is finite only if every task was compared at every input.

    Raises:
        MeasurementError: A value is not finite, or a query leaves the domain.
        ValueError: The family's `adversary` gives a pair that does not replay.

    >>> import jaxadapt as ja
    >>> steps = ja.Family(lambda t, x: 1.0 * (x >= t), ja.Integers(4), ja.Integers(4))
    >>> pair = indistinguishable(steps, ja.InContext([0, 1], lambda context, x: 0.0))
    >>> pair.lower, [int(task) for task in pair.tasks], int(pair.x)
    (0.5, [2, 3], 2)
    """
    problem, seed = queries_only(require_family(family), learner), whole_number("seed", seed)
    if (claim := family.adversary(learner)) is None:
        return searched(problem, seed)
    trial, replay = vetted(family, problem, claim)
    if claim.proof is not None:
        return replace(replay.pair, lower_bound=claim.proof)
    first, second, x = np.split(trial, np.array([1, 2]) * problem.tasks.dim)
    return searched(problem, seed, hints=np.stack([trial, np.concatenate([second, first, x])]))


def searched(problem: Problem, seed: int, *, hints: Floats | None = None) -> TwoTasks:
    """The widest pair that grouping and then climbing find."""
    grouped = widest_pairs(problem, seed)
    starts = grouped.trials if hints is None else np.vstack([hints, grouped.trials])
    if not grouped.exhaustive:
        return strongest(problem, climb(problem, starts, seed))
    replays = (Replay.of(problem, trial, slack=_SLACK) for trial in starts)
    agreeing = [replay for replay in replays if replay.contexts_agree and replay.half_gap]
    best = max(
        agreeing, key=lambda r: r.half_gap - r.rounding * bool(r.pair.mismatch), default=None
    )
    pair = best.judged(problem) if best else _no_pair(problem)
    why = "the midrange of the tasks that fit a context, checked on every task and input"
    upper = Bound(max(grouped.largest_gap / 2, pair.lower), Strength.NUMERICAL, why)
    return replace(pair, upper_bound=upper)


def strongest(problem: Problem, found: Trial) -> TwoTasks:
    """The first of a search's trials that survives a replay."""
    for trial, gap, scale, flat in zip(found.row, found.gap, found.scale, found.flat, strict=True):
        replay = Replay.of(problem, trial, scale, _SLACK)
        noise = _SLACK * replay.rounding
        if gap <= noise * (replay.pair.mismatch > 0 or not flat):
            break  # contexts that differ by rounding explain a gap this small
        if replay.contexts_agree and 2 * replay.half_gap >= max(gap - noise, gap / 2):
            return replay.judged(problem)
    return _no_pair(problem)


def _no_pair(problem: Problem) -> TwoTasks:
    """One task twice."""
    trial = np.concatenate([problem.tasks.lower, problem.region.lower])
    return replace(Replay.of(problem, trial).pair, lower_bound=_NO_PAIR)
