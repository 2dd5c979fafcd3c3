"""The geometry of dyadic paths, and the best errors that a query budget allows on them."""

from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.precision import array_module


@dataclass(frozen=True)
class Cubes:
    """Paths of `depth` nested cubes. Bit i of a child's index selects the upper half of axis i."""

    dim: int
    depth: int
    eta: float

    @property
    def children(self) -> int:
        return 1 << self.dim

    def directions(self, child: Any) -> Any:
        """The signs of a child's centre, seen from its parent's, on a new last axis."""
        return 2.0 * (array_module().asarray(child)[..., None] >> np.arange(self.dim) & 1) - 1

    def centres(self, path: Any) -> Any:
        """The centre of each cube of a path, of shape (..., levels, dim). Exact in floats."""
        quarter_sides = 0.5 ** np.arange(2, np.shape(path)[-1] + 2)
        return 0.5 + (self.directions(path) * quarter_sides[:, None]).cumsum(axis=-2)

    def bump(self, level: int, centre: Any, x: Any) -> Any:
        """The bump of the cube at `level` around `centre`."""
        # Written out by axis, it fuses into one loop with the other levels.
        distance = reduce(jnp.maximum, (abs(x[..., i] - centre[i]) for i in range(self.dim)))
        return jnp.clip((0.5 - distance * 2.0**level) / (0.5 - self.eta), 0, 1)

    def exact_value(self, path: Any, x: Floats) -> Fraction:
        """A task's value in exact arithmetic."""
        half, value = Fraction(1, 2), Fraction(0)
        for level, centre in enumerate(self.centres(path), start=1):
            distance = max(abs(Fraction(a) - Fraction(c)) for a, c in zip(x, centre, strict=True))
            value += min(max((half - distance * 2**level) / (half - Fraction(self.eta)), 0), 1)
        return value

    def queries_for(self, levels: int, *, adaptive: bool) -> int:
        """How many queries it takes to know the first `levels` cubes of every path.

        An answer tells only how far the query's own path follows the hidden one, so a query rules
        out one child. An agent needs that in one parent for each level, fixed queries in all.
        """
        if adaptive or not levels:
            return (self.children - 1) * levels
        return (self.children - 1) << self.dim * (levels - 1)

    def levels_found(self, queries: int, *, adaptive: bool) -> int:
        levels = range(1, self.depth + 1)
        return sum(self.queries_for(level, adaptive=adaptive) <= queries for level in levels)

    def best_error(self, queries: int, *, adaptive: bool) -> tuple[float, float]:
        """The ends of the staircase: each unknown level costs 1/2.

        The ends meet if all the bumps of a path can be 1 at one point, which takes eta >= 1/6.
        """
        unknown = self.depth - self.levels_found(queries, adaptive=adaptive)
        stacks = Fraction(self.eta) >= Fraction(1, 6)
        return (unknown if stacks else min(unknown, 1)) / 2, unknown / 2
