"""The inputs that a picture shows, and a task's or a learner's values there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxadapt.core.family import Family
from jaxadapt.core.learners import Context, Learner, predict_with
from jaxadapt.core.spaces import Box, Region, Space, as_point
from jaxadapt.runtime.arguments import Floats, Mask, PyTree, whole_number
from jaxadapt.runtime.tracing import evaluate

_SAMPLES = {1: 2049, 2: 193}
"""For each axis of a line and of a plane."""
_ROUNDING = 1e-9
_BATCH = 1024
"""Inputs are evaluated this many at a time, so a wide network needs little memory."""


@dataclass(frozen=True, eq=False)
class Slice:
    """A line or a plane in a domain, parallel to its axes."""

    domain: Region
    along: tuple[int, ...]
    """The coordinates that vary."""
    anchor: Floats
    """The value of the others."""
    ticks: tuple[Floats, ...]
    """The samples of each coordinate that varies."""

    @classmethod
    def of(
        cls,
        space: Space,
        through: ArrayLike | None = None,
        along: int | Sequence[int] | None = None,
        within: Box | None = None,
        landmarks: ArrayLike = (),
    ) -> "Slice":
        """A line also samples `through` and the `landmarks`, so it misses no spike at them."""
        domain = Region.of(space)
        axes = _axes(along, domain)
        if through is None:
            anchor = domain.from_unit(np.full(domain.dim, 0.5))
        else:
            anchor = as_point("x", space, through).ravel().astype(float)
        lower, upper = _window(within, domain, list(axes))
        marks = np.vstack([np.reshape(landmarks, (-1, domain.dim)), anchor])
        ticks = []
        for axis, low, high in zip(axes, lower, upper, strict=True):
            samples = np.linspace(low, high, _SAMPLES[len(axes)])
            if len(axes) == 1:
                samples = np.sort(np.append(samples, np.nan_to_num(marks[:, axis]).clip(low, high)))
            ticks.append(np.unique(samples.round()) if domain.integer[axis] else samples)
        return cls(domain, axes, anchor, tuple(ticks))

    @property
    def is_line(self) -> bool:
        return len(self.along) == 1

    @property
    def discrete(self) -> bool:
        """Whether there is nothing between the samples."""
        return bool(self.domain.integer.any() or self.ticks[0][0] == self.ticks[0][-1])

    @property
    def names(self) -> list[str]:
        return ["x" if self.domain.dim == 1 else f"x[{axis}]" for axis in self.along]

    def project(self, points: ArrayLike) -> Floats:
        """The coordinates in the picture of one point, or of stacked ones, as rows."""
        return np.reshape(points, (-1, self.domain.dim))[:, self.along].astype(float)

    def shows(self, points: ArrayLike) -> Mask:
        """Which of `points` project into the picture."""
        lower, upper = np.array([(ticks[0], ticks[-1]) for ticks in self.ticks]).T
        places, slack = self.project(points), _ROUNDING * (upper - lower)
        return np.asarray(((places >= lower - slack) & (places <= upper + slack)).all(axis=1))

    def holds(self, points: ArrayLike) -> bool:
        """Whether all of `points` lie on this line or plane, rather than beside it."""
        offsets = np.reshape(points, (-1, self.domain.dim)) - self.anchor
        return not np.delete(offsets, self.along, axis=1).any()

    def target(self, family: Family, task: PyTree) -> Floats:
        return self._values(family.value, family.as_task(task))

    def prediction(self, learner: Learner, context: Context) -> Floats:
        return self._values(lambda known, x: predict_with(learner.predict, known, x), context)

    def _values(self, function: Callable[[Any, Any], Any], given: PyTree) -> Floats:
        """In float64. A plane's have a row for each sample of its second coordinate."""
        mesh = np.stack(np.meshgrid(*self.ticks), axis=-1)
        places = mesh.reshape(-1, len(self.along))

        def value(given: PyTree, anchor: jax.Array, place: jax.Array) -> Any:
            return function(given, self.domain.point(anchor.at[np.array(self.along)].set(place)))

        def values(given: PyTree, anchor: jax.Array, batches: jax.Array) -> Any:
            batched = jax.vmap(value, (None, None, 0))
            return jax.lax.map(lambda batch: batched(given, anchor, batch), batches)

        # Whole batches give lines of any length one compiled shape.
        batches = np.resize(places, (-(-len(places) // _BATCH), _BATCH, len(self.along)))
        found = evaluate(values, given, self.anchor, batches).ravel()[: len(places)]
        return np.asarray(found, float).reshape(mesh.shape[:-1])


def _axes(along: int | Sequence[int] | None, domain: Region) -> tuple[int, ...]:
    if (dim := domain.dim) == 0:
        raise ValueError("the family's domain must have at least one coordinate to be drawn")
    if along is None:
        return tuple(np.flatnonzero(domain.lower < domain.upper)[:2].tolist()) or (0,)
    listed = along if isinstance(along, Sequence) else [along]
    axes = tuple(whole_number("along", axis, 0, dim - 1) for axis in listed)
    if len(axes) not in _SAMPLES or len(set(axes)) < len(axes):
        raise ValueError(f"along must be one coordinate or two different ones, got {along!r}")
    return axes


def _window(within: Box | None, domain: Region, axes: list[int]) -> tuple[Floats, Floats]:
    """The ends, along `axes`, of the part of the domain that lies `within`."""
    lower, upper = domain.lower[axes], domain.upper[axes]
    if within is None:
        return lower, upper
    if not isinstance(within, Box):
        raise TypeError(f"within must be a Box, such as Box(0.2, 0.3), got {within!r}")
    if within.shape not in ((), lower.shape):
        raise ValueError(f"within must have shape () or {lower.shape}, got {within.shape}")
    low, high = np.maximum(lower, within.lower), np.minimum(upper, within.upper)
    if domain.integer.any():
        low, high = np.ceil(low), np.floor(high)
    if (low > high).any():
        raise ValueError(f"within must overlap the domain {Box(lower, upper)}, got {within}")
    return low, high
