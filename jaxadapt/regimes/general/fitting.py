"""A predictor for tasks that no table lists: fit a task to the answers, and ask it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxadapt.core.context import Context
from jaxadapt.core.family import Family
from jaxadapt.core.region import Region
from jaxadapt.regimes.indistinguishable.newton import least_step, linearised, widths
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
        return self.family.value(Region.of(self.family.tasks).point(self.task(context)), x)

    def task(self, context: Context) -> Any:
        """The row of the fitted task."""
        tasks, domain = Region.of(self.family.tasks), Region.of(self.family.domain)
        points = jnp.asarray(context.x, float).reshape(len(context.y), domain.dim)
        inspect = linearised(self.family.value, tasks, domain, self.smooth)

        def misfit(row: Any) -> Any:
            return jnp.square(inspect(row, points)[0] - context.y).sum()

        def step(unclipped: Any, _: None) -> tuple[Any, tuple[Any, Any]]:
            row = jnp.clip(unclipped, tasks.lower, tasks.upper)
            values, slopes, _ = inspect(row, points)
            residual = values - context.y
            change = least_step(jax.lax.stop_gradient(slopes), row == unclipped, residual)
            change /= jax.lax.stop_gradient(jnp.maximum(abs(change).max(initial=0) / _STRIDE, 1))
            return unclipped - widths(tasks) * change, (row, jnp.square(residual).sum())

        def path(row: Any) -> Any:
            return jax.lax.scan(step, row, length=_STEPS if self.smooth else 1)[1]

        starts = jnp.asarray(centre(tasks))[None]
        if len(sample := jnp.asarray(self.sample)):
            starts = jnp.vstack([starts, sample[_smallest(jax.vmap(misfit)(sample), _NEIGHBOURS)]])
        rows, misfits = jax.vmap(path)(starts)
        central = misfits[0].min() <= _FITS**2 * jnp.square(context.y).sum()
        start = jnp.where(central, 0, misfits.min(axis=1).argmin())
        return rows[start, misfits[start].argmin()]


def centre(tasks: Region) -> Floats:
    return tasks.nearest(tasks.lower / 2 + tasks.upper / 2)


def _smallest(values: Any, count: int) -> Any:
    """The indices of the `count` smallest values. For a few, this beats sorting them all."""

    def take(values: Any, _: None) -> tuple[Any, Any]:
        index = values.argmin()
        return jnp.where(jnp.arange(len(values)) == index, jnp.inf, values), index

    return jax.lax.scan(take, jax.lax.stop_gradient(values), length=count)[1]
