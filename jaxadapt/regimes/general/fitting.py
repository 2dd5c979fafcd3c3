"""A predictor for tasks that no table lists: fit a task to the answers, and ask it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxadapt.core.context import Context
from jaxadapt.core.family import Family
from jaxadapt.core.region import Region, widths
from jaxadapt.regimes.indistinguishable.newton import least_step, linearised
from jaxadapt.runtime.arguments import Floats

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
