"""What a measurement of one learner returns."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxadapt.core.bounds import CUT_SHORT, Bracket
from jaxadapt.core.family import error_of
from jaxadapt.runtime.arguments import Floats, PyTree
from jaxadapt.solvers.prover.branch_and_bound import Stop


@dataclass(frozen=True, eq=False)
class Witness:
    """A task and an input, with what float64 gives there for the learner and for the task.

    Attributes:
        task: The task, as a pytree shaped like the family's `tasks`.
        x: The input.
        prediction: `learner(rollout(family, learner, task), x)`.
        target: `family(task, x)`.

    >>> Witness(task=1.0, x=0.5, prediction=0.5, target=0.25).error
    0.25
    """

    task: PyTree
    x: Floats
    prediction: float
    target: float

    @property
    def error(self) -> float:
        return float(error_of(self.prediction, self.target))

    def __str__(self) -> str:
        return (
            f"task {brief(self.task)} at x = {brief(self.x)}: "
            f"predicted {self.prediction:.6g}, target {self.target:.6g}"
        )


@dataclass(frozen=True, eq=False, repr=False)
class WorstCase(Bracket):
    """A bracket on a learner's largest error, from `sweep` or `worst_case`.

    Attributes:
        witness: The task and the input that attain `lower`.
        witnesses: That one and, with `top`, the `runners_up`: distinct failures, worst first.
        exhaustive: Whether every task was tried at every input, which only finite spaces allow.
        cut_short: Whether `seconds` stopped the work, so that more might have been found.
        task_errors: Each task's largest error on the grid, if `sweep` was asked for them.
        tasks: The tasks that `task_errors` belongs to, stacked.

    >>> import jaxadapt as ja
    >>> lines = ja.Family(lambda slope, x: slope * x, ja.Box(-1, 2), ja.Box(0, 1))
    >>> ja.sweep(lines, ja.InContext([], lambda context, x: 0.0), tasks=16, inputs=16)
    worst-case error in [2 (numerical), inf]
      witness: task 2.0 at x = 1.0: predicted 0, target 2
    """

    witness: Witness
    runners_up: tuple[Witness, ...] = ()
    exhaustive: bool = False
    cut_short: bool = False
    task_errors: Floats | None = None
    tasks: PyTree = None

    @property
    def witnesses(self) -> tuple[Witness, ...]:
        return self.witness, *self.runners_up

    def __repr__(self) -> str:
        lines = [f"worst-case error in {super().__repr__()}", f"witness: {self.witness}"]
        return "\n  ".join(lines + self._ending())

    def _ending(self) -> list[str]:
        return [CUT_SHORT] * self.cut_short


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Certificate(WorstCase):
    """A `WorstCase` from `certify`, with both ends proved unless `upper` is infinite.

    Attributes:
        stopped: Why the proof stopped: see `Stop`.
        boxes: How many boxes were bounded.

    >>> import jaxadapt as ja
    >>> lines = ja.Family(lambda slope, x: slope * x, ja.Box(-1, 2), ja.Box(0, 1))
    >>> print(ja.certify(lines, ja.InContext([], lambda context, x: 0.0)).stopped)
    tolerance
    """

    stopped: Stop
    boxes: int

    def _ending(self) -> list[str]:
        return [f"stopped after {self.boxes:,} boxes: {self.stopped.advice}"]


@dataclass(frozen=True, eq=False, repr=False)
class Maximum(Bracket):
    """A bracket on the largest value of a function, from `maximize`.

    Attributes:
        point: Where it takes the lower end, as a pytree shaped like the space.
        cut_short: Whether `seconds` stopped the work.
        stopped: Why the proof stopped, or None if none was asked for.
        boxes: How many boxes the proof bounded.

    >>> import jaxadapt as ja
    >>> ja.maximize(lambda k: -k - 1, ja.Integers(4))
    maximum in [-1 (numerical), -1 (numerical)]
      at 0
    """

    point: PyTree
    cut_short: bool = False
    stopped: Stop | None = None
    boxes: int = 0

    def __repr__(self) -> str:
        ending = [self.stopped.advice] if self.stopped else [CUT_SHORT] * self.cut_short
        return "\n  ".join([f"maximum in {super().__repr__()}", f"at {brief(self.point)}", *ending])


def plain(tree: Any) -> Any:
    """A pytree with Python numbers and lists for its arrays, to print or to store."""
    return jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), tree)


def brief(tree: Any) -> Any:
    """The same to six digits, for a summary."""
    return jax.tree.map(lambda n: float(f"{n:.6g}") if isinstance(n, float) else n, plain(tree))
