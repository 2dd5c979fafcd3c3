"""Samples of a region. Any stretch of a grid is made on demand, so a grid takes no memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import count as naturals
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxadapt.core.spaces import Region
from jaxadapt.runtime.arguments import Floats, Indices, whole_number

MAX_POINTS = 2**40
_IN_CACHE = 2**13
_ON_FACES = 0.2
"""The share of random coordinates that are put on an end, where extremes like to sit."""


class Maxima(NamedTuple):
    """Rows and their values."""

    rows: Floats
    values: Floats

    def best(self, count: int | None = None) -> "Maxima":
        """The highest, in order."""
        kept = np.arange(len(self.values))
        if count and count < len(kept):  # sorting only these is much faster
            kept = kept[self.values >= np.partition(self.values, -count)[-count]]
        return self.at(kept[np.argsort(-self.values[kept], kind="stable")[:count]])

    def at(self, positions: Any) -> "Maxima":
        return Maxima(self.rows[positions], self.values[positions])

    def joined(self, other: "Maxima") -> "Maxima":
        return Maxima(*map(np.concatenate, zip(self, other, strict=True)))


def random_unit(rng: np.random.Generator, *shape: int) -> Floats:
    """Random coordinates in [0, 1], uniform but for those on an end."""
    return ((rng.random(shape) - _ON_FACES / 2) / (1 - _ON_FACES)).clip(0, 1)


def random_rows(region: Region, rng: np.random.Generator, *shape: int) -> Floats:
    """Random rows of a region, with these leading axes."""
    return region.from_unit(random_unit(rng, *shape, region.dim))


@dataclass(frozen=True, eq=False)
class Grid:
    """`count` rows of a region. `complete` says that they are all of its points."""

    count: int
    at: Callable[[Indices], Floats]
    complete: bool = False

    @classmethod
    def of(
        cls, name: str, region: Region, points: Any, seed: int = 0, *, any_order: bool = False
    ) -> "Grid":
        """The grid that an argument asks for: a count, or explicit points, stacked."""
        if np.isscalar(points) or getattr(points, "shape", None) == ():
            return cls.spread(region, whole_number(name, points, 1, MAX_POINTS), seed)
        rows = region.rows(name, points)
        if any_order and region.dim:  # neighbours share a tile, where few gadgets are active
            rows = rows[np.argsort(rows[:, 0], kind="stable")]
        return cls(len(rows), rows.__getitem__)

    @classmethod
    def spread(cls, region: Region, count: int, seed: int = 0) -> "Grid":
        """All of a finite region if it fits, else corners and then evenly spread points."""
        if (size := region.count) is not None and size <= count:
            return cls(size, partial(_enumerated, region), complete=True)
        shifts = np.random.default_rng(seed).integers(2**64, size=region.dim, dtype=np.uint64)
        return cls(count, partial(_spread, region, count, shifts))

    def all_rows(self) -> Floats:
        return self.rows(0, self.count)

    def rows(self, start: int, stop: int) -> Floats:
        """The rows `start` to `stop`. The last one repeats past the end, which fills a tile."""
        indices = np.minimum(np.arange(start, stop), self.count - 1)
        return np.vstack(
            [self.at(part) for part in np.array_split(indices, len(indices) // _IN_CACHE + 1)]
        )


def _enumerated(region: Region, indices: Indices) -> Floats:
    """Counting in mixed radix, the last coordinate fastest."""
    radices = (region.upper - region.lower + 1).astype(np.int64)
    strides = np.cumprod(radices[::-1])[::-1] // radices
    return region.lower + indices[:, None] // strides % radices


def _spread(region: Region, count: int, shifts: NDArray[np.uint64], indices: Indices) -> Floats:
    free = np.flatnonzero(region.lower < region.upper)
    corners = min(2 ** len(free), max(count // 2, min(count, 2)))

    # A Kronecker sequence in 64-bit fixed point: its low bits never fall into a dyadic pattern.
    fixed_point = _steps(region.dim)[:, None] * indices.astype(np.uint64)
    fixed_point += shifts[:, None]
    fixed_point >>= np.uint64(1)
    fractions: np.ndarray = fixed_point.view(np.int64) * 2.0**-63
    if corners < count and len(continuous := free[~region.integer[free]]):
        # One point in each of equal strata, in order, so that a tile of inputs is a narrow slab.
        axis = continuous[0]
        fractions[axis] = (indices - corners + fractions[axis]) / (count - corners)

    if (is_corner := indices < corners).any():
        number = indices[is_corner]
        if corners == 2 ** len(free):
            high = number >> np.arange(len(free))[:, None] & 1
        else:  # the two extreme corners, then a sample of the others
            high = np.where(number < 2, number, fractions[free][:, is_corner] * count % 1 < 0.5)
        fractions[np.ix_(free, is_corner)] = high
    return region.from_unit(fractions.T)


@cache
def _steps(dim: int) -> NDArray[np.uint64]:
    """The fractional parts of the square roots of primes, which are rationally independent."""
    primes = (n for n in naturals(2) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return np.array([math.isqrt(p << 128) % 2**64 | 1 for p in islice(primes, dim)], np.uint64)
