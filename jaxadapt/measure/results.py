"""What a measurement of one learner returns."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxadapt.core.bounds import Bracket
from jaxadapt.runtime.arguments import Floats


class MeasurementError(ValueError):
    """An error was not finite, or a query left the domain."""


@dataclass(frozen=True, eq=False)
class Witness:
    """A task and an input, with what float64 gives there for the learner and for the task."""

    task: Any
    x: Any
    prediction: float
    target: float

    @property
    def error(self) -> float:
        return abs(self.prediction - self.target)

    def __str__(self) -> str:
        return (
            f"task {brief(self.task)} at x = {brief(self.x)}: "
            f"predicted {self.prediction:.6g}, target {self.target:.6g}"
        )


@dataclass(frozen=True, eq=False, repr=False)
class WorstCase(Bracket):
    """A bracket on a learner's largest error. The witness attains its lower end."""

    witness: Witness
    exhaustive: bool = False
    """Whether every task was tried at every input, which only finite spaces allow."""
    task_errors: Floats | None = None
    """Each task's largest error on the grid, if `sweep` was asked for them."""
    tasks: Any = None
    """The tasks that `task_errors` belongs to, stacked."""

    def __repr__(self) -> str:
        return f"worst-case error in {super().__repr__()}\n  witness: {self.witness}"


def plain(tree: Any) -> Any:
    """A pytree with Python numbers and lists for its arrays, to print or to store."""
    return jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), tree)


def brief(tree: Any) -> Any:
    """The same to six digits, for a summary."""
    return jax.tree.map(lambda n: float(f"{n:.6g}") if isinstance(n, float) else n, plain(tree))
