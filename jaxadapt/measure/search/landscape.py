"""The compiled side of the search: values of an objective, and gradient ascent on it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxadapt.core.region import Region, widths
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.devices import map_calls, tiles
from jaxadapt.runtime.precision import Precision

Objective = Callable[[Any], Any]
"""A pytree that maps a row to a scalar, such as a `jax.tree_util.Partial`."""

_RATE_DECAY = 1e-3
"""Over one climb, the step shrinks by this factor."""


@dataclass(frozen=True, eq=False)
class Landscape:
    """Rows go to the devices in batches of fixed sizes, so each function compiles once."""

    objective: Objective
    region: Region
    precision: Precision
    value_batch: int
    climb_batch: int

    def values(self, rows: Floats) -> Floats:
        batches = ((batch,) for batch in tiles(rows, self.value_batch))
        results = map_calls(_values, self.objective, batches, self.precision)
        return np.concatenate(list(results), dtype=np.float64)[: len(rows)]

    @cached_property
    def smooth(self) -> bool:
        """Whether there is a gradient to climb."""
        region = self.region
        if not (region.lower < region.upper)[~region.integer].any():
            return False
        try:
            self.climb(region.lower[None], np.zeros(1), steps=0)
        except (ValueError, NotImplementedError):  # a while loop or a callback has no reverse mode
            return False
        return True

    def climb(self, rows: Floats, rates: Floats, steps: int) -> tuple[Floats, Floats]:
        """The best row that Adam visits from each start, and its value.

        `rates` are the first steps, as shares of the region's width.
        """
        size, shared = self.climb_batch, (self.objective, self.region)
        batches = zip(tiles(rows, size), tiles(rates, size), strict=True)
        calls = ((*batch, np.int32(steps)) for batch in batches)
        parts = zip(*map_calls(_climb, shared, calls, self.precision), strict=True)
        best, values = (np.concatenate(part, dtype=np.float64)[: len(rows)] for part in parts)
        return self.region.nearest(best), values


def _values(objective: Objective, rows: Any) -> Any:
    values = jax.vmap(objective)(rows)
    return jnp.where(values == values, values, -jnp.inf)


def _climb(shared: tuple[Objective, Region], rows: Any, rates: Any, steps: Any) -> tuple[Any, Any]:
    objective, region = shared
    width = widths(region)
    adam = optax.scale_by_adam(b1=0.7, b2=0.9)

    def step(index: Any, state: Any) -> Any:
        rows, moments, best, record = state
        values, slopes = jax.vmap(jax.value_and_grad(objective))(rows)
        better = values > record
        best, record = jnp.where(better[:, None], rows, best), jnp.where(better, values, record)
        # Only the direction counts, so an error of 1e-12 climbs as one of 1 does.
        slopes = jnp.where(jnp.isfinite(slopes), slopes, 0) * width
        slopes /= jnp.maximum(abs(slopes).max(axis=1, keepdims=True), np.finfo(rows.dtype).tiny)
        direction, moments = adam.update(slopes, moments)
        rate = rates[:, None] * _RATE_DECAY ** (index.astype(rows.dtype) / steps)
        rows = jnp.clip(rows + rate * width * direction, region.lower, region.upper)
        return rows, moments, best, record

    start = rows, adam.init(rows), rows, jnp.full(len(rows), -jnp.inf)
    _, _, best, record = jax.lax.fori_loop(jnp.int32(0), steps, step, start)
    return best, record
