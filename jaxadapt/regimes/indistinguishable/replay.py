"""A pair of tasks, replayed one at a time in float64, and what it is evidence of."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxadapt.core.bounds import UNBOUNDED, ZERO, Bound, Bracket, Strength
from jaxadapt.core.family import Family, Lookalikes
from jaxadapt.measure.problem import Problem
from jaxadapt.measure.results import brief
from jaxadapt.measure.witness import confirm
from jaxadapt.regimes.indistinguishable.rounding import context_numbering, rounding_of
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.tracing import run

_STEPS_INWARDS = 0, 2.0**-44, 2.0**-36, 2.0**-28
"""As shares of the distance between two tasks."""
_KEPT_GAP = 0.999


@dataclass(frozen=True, eq=False, repr=False)
class TwoTasks(Bracket):
    """A bracket on the least worst-case error of any predictor, given one learner's queries.

    The lower end is half the gap between two `tasks` at `x`: a predictor that cannot tell them
    apart misses one of them by that much.
    """

    tasks: tuple[Any, Any]
    x: Any
    values: tuple[float, float]
    """The two tasks' values at `x`."""
    mismatch: float
    """The largest difference between their contexts in float64, in an answer or a query."""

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
        one, other = (confirm(problem, np.concatenate([row, x])) for row in rows)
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
            if np.array_equal(*numbering(moved)):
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
