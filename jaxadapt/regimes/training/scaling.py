"""A family in units where its inputs and its values span [-1, 1], whatever their own scale."""

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array
from numpy.typing import ArrayLike

from jaxadapt.core.family import Family
from jaxadapt.core.rollout import traced_family
from jaxadapt.core.spaces import Region
from jaxadapt.measure.results import plain
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.compiling import compiled
from jaxadapt.runtime.tracing import Traced
from jaxadapt.solvers.objective import MeasurementError
from jaxadapt.solvers.sampling import random_rows

_QR_TASKS, _QR_CANDIDATES, _SAMPLE_ENTRIES = 128, 512, 2**22
# A query past a face of the domain keeps this share of its gradient, so that it can come back.
_LEAK = 0.1
_LEAST_RADIUS = 2.0**-1000
"""A smaller range counts as none, since weights that undo its scale would overflow."""

AnyArray = TypeVar("AnyArray", Array, np.ndarray)


class Stencil(NamedTuple):
    """Central differences along `axes`. `half_width` is a share of each side of the domain."""

    half_width: Array
    axes: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class AffineScaling:
    """The affine map that takes `centre - radius` to -1 and `centre + radius` to 1."""

    centre: Floats
    radius: Floats
    gain: Floats
    """1 / radius, or 0 where the radius is."""

    @classmethod
    def spanning(cls, lower: ArrayLike, upper: ArrayLike) -> "AffineScaling":
        low, high = (np.array(end, float, ndmin=1) / 2 for end in (lower, upper))
        radius = np.where(high - low < _LEAST_RADIUS, 0, high - low)
        return cls(high + low, radius, (radius > 0) / np.where(radius > 0, radius, 1))

    def scaled(self, raw: AnyArray) -> AnyArray:
        """Networks train in float32, which is ample once the offset is gone."""
        scaled: AnyArray = ((raw - self.centre) * self.gain).astype(np.float32)
        return scaled

    def raw(self, scaled: AnyArray) -> AnyArray:
        raw: AnyArray = scaled * self.radius + self.centre
        return raw


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ScaledFamily:
    """A float64 snapshot of a family. Tasks and inputs come as rows of their regions."""

    answer: Traced
    tasks: Region
    domain: Region
    x: AffineScaling
    y: AffineScaling

    @classmethod
    def of(cls, family: Family, rng: np.random.Generator) -> "ScaledFamily":
        """Call it with float64 active. The range of the values is that of a sample."""
        tasks, domain = Region.of(family.tasks), Region.of(family.domain)
        answer = traced_family(family)
        x, y = AffineScaling.spanning(domain.lower, domain.upper), AffineScaling.spanning(-1.0, 1.0)
        unscaled = cls(answer, tasks, domain, x, y)

        count = unscaled._sample_size
        values = unscaled._checked(random_rows(tasks, rng, count), random_rows(domain, rng, count))
        return replace(unscaled, y=AffineScaling.spanning(values.min(), values.max()))

    def informative_points(self, rng: np.random.Generator, count: int) -> Floats:
        """Scaled points by pivoted QR: each is where tasks vary most, given the earlier ones."""
        candidates = self._sample_size // _QR_TASKS
        tasks = random_rows(self.tasks, rng, _QR_TASKS)
        rows = random_rows(self.domain, rng, candidates)
        values = self._checked(tasks.repeat(candidates, axis=0), np.tile(rows, (_QR_TASKS, 1)))
        table = ((values - self.y.centre) * self.y.gain).reshape(_QR_TASKS, candidates)
        _, order = scipy.linalg.qr(table - table.mean(axis=0), mode="r", pivoting=True)
        return np.asarray(self.x.scaled(rows[np.resize(order, count)]), np.float64)

    @property
    def _sample_size(self) -> int:
        """One size for every sample, so that they share their compiled code."""
        fitting = _SAMPLE_ENTRIES // (self.tasks.dim + self.domain.dim) // _QR_TASKS
        return _QR_TASKS * min(max(fitting, 1), _QR_CANDIDATES)

    def _checked(self, tasks: Floats, rows: Floats) -> Floats:
        values = np.asarray(_values(self, tasks, rows))
        if not (finite := np.isfinite(values)).all():
            bad = np.argmin(finite)
            task, x = plain((self.tasks.point(tasks[bad]), self.domain.point(rows[bad])))
            raise MeasurementError(
                f"on task {task} at x = {x}, the family's value is {values[bad]}"
            )
        return values

    def values(self, tasks: Array | Floats, rows: Array | Floats) -> Array:
        """Each task's raw value at its own input."""
        return cast(Array, jax.vmap(self.answer)(self.tasks.point(tasks), self.domain.point(rows)))

    def targets(self, tasks: Array, rows: Array) -> Array:
        """Scaled values, for several sets of inputs of shape (sets, tasks, dim)."""
        return self.y.scaled(jax.vmap(self.values, (None, 0))(tasks, rows))

    def ask(self, tasks: Array, points: Array, stencil: Stencil | None) -> Array:
        """Each task's row (x, y) of a context, for scaled `points` of shape (tasks, dim).

        The answer is exact. A query that misses a narrow feature would have no gradient, so with
        a `stencil` its derivative is a central difference (a surrogate gradient). The family itself
        is never differentiated, and may jump.
        """
        fixed = jax.lax.stop_gradient(points)
        centre = fixed.clip(-1, 1)
        if stencil is None:
            rows = self._rows(centre)
            return jnp.concatenate([self.x.scaled(rows), self.targets(tasks, rows[None]).T], 1)

        half_width, axes = stencil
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

    def _rows(self, points: Array) -> Array:
        rows = jnp.clip(self.x.raw(points), self.domain.lower, self.domain.upper)
        return rows.round() if self.domain.integer.any() else rows

    def nearest(self, points: Floats) -> Floats:
        """The points of the domain, in its own shape, that scaled `points` stand for."""
        rows = self.domain.nearest(self.x.raw(np.clip(points, -1, 1)))
        return np.asarray(self.domain.point(rows), np.float64)


_values = compiled(ScaledFamily.values)
