"""An objective: a space of all that an adversary picks, and a function to maximise on it."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt.core.spaces import Region, rounding_in
from jaxadapt.runtime.arguments import Floats, PyTree


class MeasurementError(ValueError):
    """A value was NaN or infinite, a query left the domain, or a proof failed its own check.

    The message names the task and the input.

    >>> import jaxadapt as ja
    >>> ja.maximize(lambda x: 1 / x, ja.Box(0, 1))
    Traceback (most recent call last):
    jaxadapt.solvers.objective.MeasurementError: the value at 0.0 is inf
    """


class Outcome(NamedTuple):
    """What an objective gives at one point. A point that breaks a condition is a fault."""

    value: Array
    excess: Array
    """A vector whose entries must be at most 0, such as how far each query is out of the domain."""
    checked: Array
    """A vector whose entries must be finite, as the value must."""

    @property
    def sound(self) -> Array:
        return (self.excess <= 0).all() & jnp.isfinite(self.checked).all()


class Execution(NamedTuple):
    """One point, run in float64 on the host as a user would run it."""

    value: float
    scale: float
    """The size of the numbers that it was computed from, which its rounding is relative to."""
    text: str


class Footprint(NamedTuple):
    """About how many numbers a tile holds at once: for each pair, outer point and inner point."""

    pair: int
    outer: int
    inner: int


class TwoStages(Protocol):
    """An objective on pairs of points, where work on the outer one serves every inner one."""

    @property
    def outer(self) -> Region: ...

    @property
    def inner(self) -> Region: ...

    @property
    def footprint(self) -> Footprint: ...

    def prepare(self, outer: PyTree, count: int) -> tuple[Any, Array]:
        """What `values` needs of `count` stacked outer points, and which of them have no fault."""

    def values(self, prepared: Any, inner: PyTree) -> Array:
        """The objective, of a shape that broadcasts to (inner points, outer points)."""


class Objective(ABC):
    """A pytree, so that one compiled solver serves all objectives of one program and shape."""

    least: ClassVar[float] = -math.inf
    """What its values are known never to fall below."""

    @property
    @abstractmethod
    def region(self) -> Region:
        """All that the adversary picks."""

    @property
    @abstractmethod
    def work(self) -> int:
        """A rough count of the arithmetic for one point. Solvers scale their effort by it."""

    @abstractmethod
    def evaluate(self, point: PyTree, error: float) -> Outcome:
        """Its outcome, in JAX. The conditions allow for this relative rounding error."""

    @abstractmethod
    def replay(self, row: Floats) -> Execution:
        """Raises `MeasurementError`, with the cause, if the point is a fault."""

    def __call__(self, row: Array) -> Array:
        """The value at a row. Any fault reads as infinity, which no reduction can drop."""
        outcome = self.evaluate(self.region.point(row), rounding_in(np.dtype(row.dtype)))
        return jnp.where(outcome.sound, as_fault(outcome.value), jnp.inf)


class Separable(Objective):
    """An objective that a grid can sweep. Its region is an outer one times an inner one."""

    @property
    @abstractmethod
    def work_in_a_grid(self) -> int:
        """Its `work` where the outer stage is shared."""

    @property
    @abstractmethod
    def factors(self) -> tuple[Region, Region]:
        """The outer and the inner region."""

    @abstractmethod
    def in_two_stages(self) -> TwoStages: ...


def as_fault(values: Array) -> Array:
    """Infinity for NaN and minus infinity."""
    return jnp.where(values > -jnp.inf, values, jnp.inf)
