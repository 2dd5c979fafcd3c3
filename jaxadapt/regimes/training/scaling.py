"""A family in units where its inputs and its values span [-1, 1], whatever their own scale."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from jaxadapt.core.family import Family
from jaxadapt.core.rollout import traced_family
from jaxadapt.core.spaces import Region
from jaxadapt.measure.results import plain
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.compiling import compiled
from jaxadapt.runtime.tracing import Traced
from jaxadapt.solvers.objective import MeasurementError

_TELLING_TASKS, _TELLING_CANDIDATES, _SAMPLE_ENTRIES = 128, 512, 2**22
# A query past a face of the domain keeps this share of its gradient, so that it can come back.
_LEAK = 0.1
_LEAST_RADIUS = 2.0**-1000
"""A smaller range counts as none, since weights that undo its scale would overflow."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Units:
    """The affine map that takes `centre - radius` to -1 and `centre + radius` to 1."""

    centre: Any
    radius: Any
    gain: Any
    """1 / radius, or 0 where the radius is."""

    @classmethod
    def spanning(cls, lower: Any, upper: Any) -> "Units":
        lower, upper = np.atleast_1d(lower) / 2, np.atleast_1d(upper) / 2
        radius = upper - lower
        radius = np.where(radius < _LEAST_RADIUS, 0, radius)
        return cls(upper + lower, radius, (radius > 0) / np.where(radius > 0, radius, 1))

    def scaled(self, raw: Any) -> Any:
        """Networks train in float32, which is ample once the offset is gone."""
        return ((raw - self.centre) * self.gain).astype(np.float32)

    def raw(self, scaled: Any) -> Any:
        return self.centre + self.radius * scaled


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ScaledFamily:
    """A float64 snapshot of a family. Tasks and inputs come as rows of their regions."""

    answer: Traced
    tasks: Region
    domain: Region
    x: Units
    y: Units

    @classmethod
    def of(cls, family: Family, rng: np.random.Generator) -> "ScaledFamily":
        """Call it with float64 active. The range of the values is that of a sample."""
        tasks, domain = Region.of(family.tasks), Region.of(family.domain)
        answer = traced_family(family)
        x, y = Units.spanning(domain.lower, domain.upper), Units.spanning(-1.0, 1.0)
        unscaled = cls(answer, tasks, domain, x, y)

        count = unscaled._sample_size
        values = unscaled._checked(_sample(rng, tasks, count), _sample(rng, domain, count))
        return replace(unscaled, y=Units.spanning(values.min(), values.max()))

    def telling_points(self, rng: np.random.Generator, count: int) -> Floats:
        """Scaled points, each where the tasks vary most beyond what the earlier ones explain."""
        candidates = self._sample_size // _TELLING_TASKS
        tasks, rows = (
            _sample(rng, self.tasks, _TELLING_TASKS),
            _sample(rng, self.domain, candidates),
        )
        values = self._checked(tasks.repeat(candidates, axis=0), np.tile(rows, (_TELLING_TASKS, 1)))
        table = ((values - self.y.centre) * self.y.gain).reshape(_TELLING_TASKS, candidates)
        _, order = scipy.linalg.qr(table - table.mean(axis=0), mode="r", pivoting=True)
        return np.asarray(self.x.scaled(rows[np.resize(order, count)]), np.float64)

    @property
    def _sample_size(self) -> int:
        """One size for every sample, so that they share their compiled code."""
        fitting = _SAMPLE_ENTRIES // (self.tasks.dim + self.domain.dim) // _TELLING_TASKS
        return _TELLING_TASKS * min(max(fitting, 1), _TELLING_CANDIDATES)

    def _checked(self, tasks: Floats, rows: Floats) -> Floats:
        values = np.asarray(_values(self, tasks, rows))
        if not (finite := np.isfinite(values)).all():
            bad = np.argmin(finite)
            task, x = plain((self.tasks.point(tasks[bad]), self.domain.point(rows[bad])))
            raise MeasurementError(
                f"on task {task} at x = {x}, the family's value is {values[bad]}"
            )
        return values

    def values(self, tasks: Any, rows: Any) -> Any:
        """Each task's raw value at its own input."""
        return jax.vmap(self.answer)(self.tasks.point(tasks), self.domain.point(rows))

    def targets(self, tasks: Any, rows: Any) -> Any:
        """Scaled values, for several sets of inputs of shape (sets, tasks, dim)."""
        return self.y.scaled(jax.vmap(self.values, (None, 0))(tasks, rows))

    def ask(self, tasks: Any, points: Any, blur: tuple[Any, Any] | None) -> Any:
        """Each task's row (x, y) of a context, for scaled `points` of shape (tasks, dim).

        The answer is exact. A query that misses a narrow feature would have no gradient, so with
        `blur = (half-width, axes)` its derivative is a central difference along those axes. The
        family itself is never differentiated, and may jump.
        """
        fixed = jax.lax.stop_gradient(points)
        centre = fixed.clip(-1, 1)
        if blur is None:
            rows = self._rows(centre)
            return jnp.concatenate([self.x.scaled(rows), self.targets(tasks, rows[None]).T], 1)

        half_width, axes = blur
        dim, count = self.domain.dim, len(axes)
        reach = 2 * half_width
        if self.domain.integer.any():  # far enough to meet the neighbours
            reach = jnp.maximum(reach, self.x.gain.astype(np.float32))
        shifts = (reach * jax.nn.one_hot(axes, dim, dtype=np.float32))[:, None]
        above, below = (centre + shifts).clip(-1, 1), (centre - shifts).clip(-1, 1)
        rows = self._rows(jnp.concatenate([centre[None], above, below]))
        values = self.targets(tasks, rows)
        slopes = (values[1 : 1 + count] - values[1 + count :]) / (above - below).sum(axis=-1)

        motion = (points - fixed) * jnp.where(fixed == centre, 1, np.float32(_LEAK))
        motion *= self.x.radius > 0
        y = values[0] + dim / count * (slopes * motion.T[axes]).sum(axis=0)
        return jnp.concatenate([self.x.scaled(rows[0]) + motion, y[:, None]], axis=1)

    def _rows(self, points: Any) -> Any:
        rows = jnp.clip(self.x.raw(points), self.domain.lower, self.domain.upper)
        return rows.round() if self.domain.integer.any() else rows

    def nearest(self, points: Any) -> Floats:
        """The points of the domain, in its own shape, that scaled `points` stand for."""
        rows = self.domain.nearest(self.x.raw(np.clip(points, -1, 1)))
        return np.asarray(self.domain.point(rows), np.float64)


def _sample(rng: np.random.Generator, region: Region, count: int) -> Floats:
    """Drawn a little past the faces and clipped back, since extreme values tend to lie on them."""
    return region.from_unit(rng.uniform(-0.05, 1.05, (count, region.dim)).clip(0, 1))


_values = compiled(ScaledFamily.values)
