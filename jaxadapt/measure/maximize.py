"""The solvers on any function."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxadapt.core.bounds import UNBOUNDED, Bound, Strength
from jaxadapt.core.learners import returned
from jaxadapt.core.rollout import example
from jaxadapt.core.spaces import Region, Space
from jaxadapt.measure.kernels import FunctionKernel
from jaxadapt.measure.results import Maximum, brief, plain
from jaxadapt.runtime.arguments import (
    Floats,
    PyTree,
    number_between,
    require_outside_transform,
    whole_number,
)
from jaxadapt.runtime.clock import time_limit
from jaxadapt.runtime.hosts import on_this_host
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.tracing import Traced, run, trace
from jaxadapt.solvers.objective import Execution, Footprint, MeasurementError, Outcome, Separable
from jaxadapt.solvers.prover import branch_and_bound
from jaxadapt.solvers.search import replayed_best, sweep_and_search

_PROOF_STEPS = 2**16
"""What a proof may spend when no time limit is given."""


@on_this_host()
def maximize(
    fn: Callable[[PyTree], ArrayLike],
    space: PyTree,
    prove: bool = False,
    tol: float = 1e-4,
    seconds: float | None = None,
    seed: int = 0,
) -> Maximum:
    """The largest value of `fn` on `space`. It is signed, so negate `fn` for a minimum.

    Args:
        fn: A JAX function of one point that returns a scalar.
        space: A `Box`, `Integers`, or any pytree of them. A point is a pytree of that shape.
        prove: Bound it from both sides, as `certify` does. Otherwise search, as `worst_case` does.
        tol: With `prove`, stop once `upper - lower` is at most this.
        seconds: Stop after this long with what was found, and set `.cut_short`. Without it, a
            proof that does not close stops after a fixed number of steps.
        seed: Seeds the search. A run that is not cut short depends on nothing else.

    Returns:
        A `Maximum`. Without `prove` its `upper` is infinite, unless every point was tried.

    Raises:
        MeasurementError: `fn` is NaN or infinite at some point.
        NoRuleError: With `prove`, `fn` uses an operation that has no rule.

    >>> import jaxadapt as ja
    >>> result = maximize(lambda p: -1 - (p["x"] - 0.25) ** 2, {"x": ja.Box(0, 1)}, prove=True)
    >>> result.lower <= -1 <= result.upper, round(float(result.point["x"]), 1)
    (True, 0.2)
    """
    require_outside_transform("maximize")
    if not isinstance(prove, bool | np.bool_):
        raise TypeError(f"prove must be True or False, got {prove!r}")
    tol, seed = number_between("tol", tol, 0, math.inf), whole_number("seed", seed)
    with time_limit(seconds) as clock:
        objective = _Function.of(fn, space)
        if prove:
            steps = _PROOF_STEPS if seconds is None else math.inf
            proof = branch_and_bound.prove(objective, tol=tol, seed=seed, steps=steps)
            point = objective.region.point(proof.row)
            return Maximum(
                proof.lower, proof.upper, point, clock.cut_short, proof.stopped, proof.boxes
            )
        found = sweep_and_search(objective, Precision.choose(np.float64), seed=seed)
    (row,), (value,) = replayed_best(objective, found.maxima, 1)
    if found.maxima.values[0] == math.inf:
        place = brief(objective.region.point(found.maxima.rows[0]))
        raise MeasurementError(f"fn is unstable under rounding at {place}: a batch gave no value")
    lower = Bound(value, Strength.NUMERICAL, f"a point from {found.source}, replayed in float64")
    upper = Bound(value, Strength.NUMERICAL, "every point was tried")
    point = objective.region.point(row)
    return Maximum(lower, upper if found.exhaustive else UNBOUNDED, point, clock.cut_short)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Function(Separable):
    """A float64 snapshot. On a grid, its last space is the inner one."""

    traced: Traced
    whole: Region
    outer: Region
    inner: Region

    @classmethod
    def of(cls, fn: Callable[[PyTree], ArrayLike], space: PyTree) -> "_Function":
        if not callable(fn):
            raise TypeError(f"fn must be a function of one point, got {fn!r}")
        leaves = jax.tree.leaves(space)
        if not leaves or not all(isinstance(leaf, Space) for leaf in leaves):
            raise TypeError(f"space must be a Box, Integers or a pytree of them, got {space!r}")
        with Precision.host().active():
            traced = trace(lambda point: returned("fn", fn, fn(point), ()), example(space))
        return cls(traced, Region.of(space), Region.of(leaves[:-1]), Region.of(leaves[-1]))

    @property
    def region(self) -> Region:
        return self.whole

    @property
    def factors(self) -> tuple[Region, Region]:
        return self.outer, self.inner

    @property
    def work(self) -> int:
        return 1 + self.traced.program.work

    @property
    def work_in_a_grid(self) -> int:
        return self.work

    def evaluate(self, point: PyTree, error: float) -> Outcome:
        return Outcome(self.traced(point), jnp.zeros(0), jnp.zeros(0))

    def replay(self, row: Floats) -> Execution:
        point = self.whole.point(self.whole.nearest(row))
        with Precision.host().active():
            value = float(run(self.traced, point))
        if not math.isfinite(value):
            raise MeasurementError(f"the value at {plain(point)} is {value}")
        return Execution(value, abs(value), f"the point {brief(point)} the value is {value:.6g}")

    def in_two_stages(self) -> "_Function":
        return self

    @property
    def footprint(self) -> Footprint:
        own = 1, max(self.outer.dim, 1), max(self.inner.dim, 1)
        return Footprint(*map(max, self._kernel.footprint, own))

    def prepare(self, outer: PyTree, count: int) -> tuple[Any, Array]:
        return self._kernel.per_task(outer), jnp.ones(count, bool)

    def values(self, prepared: Any, inner: PyTree) -> Array:
        return self._kernel.per_pair(prepared, inner)

    @property
    def _kernel(self) -> FunctionKernel:
        return FunctionKernel(self.traced.captured, self.traced.program)
