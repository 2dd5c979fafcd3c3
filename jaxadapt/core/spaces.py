"""The sets that tasks and inputs range over, and a pytree of them as one flat box."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxadapt.runtime.arguments import Floats, Mask, PyTree, finite_array, whole_number
from jaxadapt.runtime.precision import array_module, under_transform

MAX_COUNT = 2**53
"""Integers travel as floats in grids and searches, where they are exact up to here."""


class Box:
    """A closed box of real arrays, for tasks or inputs to range over.

    Args:
        lower, upper: The ends, which may be equal: arrays of one shape, or a scalar for either.

    Attributes:
        lower, upper: The ends as float64 arrays.
        shape: The shape of a point.

    Raises:
        TypeError: An end is not made of real numbers.
        ValueError: The ends are not finite, differ in shape, cross, or are too far apart.

    >>> Box(0, [1, 2])
    Box([0.0, 0.0], [1.0, 2.0])
    """

    def __init__(self, lower: ArrayLike, upper: ArrayLike) -> None:
        ends = finite_array("lower", lower), finite_array("upper", upper)
        if ends[0].shape != ends[1].shape and all(end.ndim for end in ends):
            raise ValueError(
                f"lower and upper must have one shape, got {ends[0].shape} and {ends[1].shape}"
            )
        self.lower: Floats
        self.upper: Floats
        self.lower, self.upper = (np.array(end) for end in np.broadcast_arrays(*ends))
        self.shape: tuple[int, ...] = self.lower.shape
        if (self.lower > self.upper).any():
            raise ValueError(f"lower must not exceed upper, got {lower!s} and {upper!s}")
        if (self.upper / 2 - self.lower / 2 > np.finfo(float).max / 2).any():
            raise ValueError("upper - lower must fit in a float64")

    def __repr__(self) -> str:
        return f"Box({self.lower.tolist()}, {self.upper.tolist()})"


class Integers:
    """Integer arrays with entries 0, ..., count - 1, for tasks or inputs to range over.

    Args:
        count: How many values each entry takes, from 1 to 2^53.
        shape: The shape of a point. By default it is a scalar.

    Raises:
        TypeError, ValueError: `count` or a size is not a whole number in its range.

    >>> Integers(2, 8)  # strings of 8 bits
    Integers(2, shape=(8,))
    """

    def __init__(self, count: int, shape: int | tuple[int, ...] = ()) -> None:
        self.count = whole_number("count", count, 1, MAX_COUNT)
        sizes = shape if isinstance(shape, tuple | list) else (shape,)
        self.shape = tuple(whole_number("shape", size) for size in sizes)
        self.lower: Floats = np.zeros(self.shape)
        self.upper: Floats = np.full(self.shape, self.count - 1.0)

    def __repr__(self) -> str:
        return f"Integers({self.count}, shape={self.shape})"


Space = Box | Integers


def as_point(name: str, space: Space, value: ArrayLike) -> Any:
    """`value` as an array of the space's shape and kind."""
    array = array_module().asarray(value) if under_transform() else finite_array(name, value)
    if array.shape != space.shape:
        raise ValueError(f"{name} must have shape {space.shape}, got {array.shape}")
    if isinstance(space, Box):
        return array.astype(float)
    # JAX would clamp a bad index and answer for some other task.
    if not under_transform() and (array != np.clip(array.round(), 0, space.count - 1)).any():
        raise ValueError(f"{name} must hold integers from 0 to {space.count - 1}, got {value!s}")
    return array.astype(int)


_ALL_DIGITS: Any = {"all": str}
_ROUNDING_ULPS = 64
_LEAST_SLACK = 1e-100
"""An enclosure of 0 is a little wider than that."""
_MOST_SLACK = 2.0**-12
"""The share of its width by which rounding may carry a point past an end, however large that is."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Region:
    """Points are float vectors, called rows here; integer coordinates hold whole numbers."""

    lower: Floats
    upper: Floats
    structure: Any = field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = field(metadata={"static": True})
    integer_leaves: tuple[bool, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, spaces: PyTree) -> "Region":
        leaves, structure = jax.tree.flatten(spaces)
        return cls(
            np.concatenate([[], *(space.lower.ravel() for space in leaves)]),
            np.concatenate([[], *(space.upper.ravel() for space in leaves)]),
            structure,
            tuple(space.shape for space in leaves),
            tuple(isinstance(space, Integers) for space in leaves),
        )

    def times(self, other: "Region") -> "Region":
        """The region of pairs (a point of this one, a point of `other`)."""
        xp = array_module()
        return Region(
            xp.concatenate([self.lower, other.lower]),
            xp.concatenate([self.upper, other.upper]),
            jax.tree_util.treedef_tuple([self.structure, other.structure]),
            self.shapes + other.shapes,
            self.integer_leaves + other.integer_leaves,
        )

    @property
    def dim(self) -> int:
        return len(self.lower)

    @property
    def integer(self) -> Mask:
        """Which coordinates are integers."""
        sizes = [math.prod(shape) for shape in self.shapes]
        return np.repeat(np.array(self.integer_leaves, bool), sizes)

    @property
    def count(self) -> int | None:
        """The number of points, or None if there are infinitely many."""
        if (self.lower < self.upper)[~self.integer].any():
            return None
        return math.prod(int(width) + 1 for width in self.upper - self.lower)

    def point(self, rows: np.ndarray | jax.Array) -> PyTree:
        """The pytree that a row stands for. Leading axes are kept."""
        leaves, start = [], 0
        for shape, integer in zip(self.shapes, self.integer_leaves, strict=True):
            stop = start + math.prod(shape)
            leaf = rows[..., start:stop].reshape(rows.shape[:-1] + shape)
            leaves.append((leaf.astype(int) if integer else leaf)[()])
            start = stop
        return jax.tree.unflatten(self.structure, leaves)

    def rows(self, name: str, stacked: PyTree) -> Floats:
        """The rows of explicit points, stacked on a first axis. All must lie in the region."""
        try:
            parts = self.structure.flatten_up_to(stacked)
        except ValueError as error:
            layout = self.structure.unflatten(f"shape (n, *{shape})" for shape in self.shapes)
            raise ValueError(
                f"{name} must be a count, or n points stacked in one pytree: {layout}"
            ) from error
        leaves = [finite_array(name, leaf) for leaf in parts]
        count = len(leaves[0]) if leaves and leaves[0].ndim else 1
        found, expected = [leaf.shape for leaf in leaves], [(count, *s) for s in self.shapes]
        if found != expected or count == 0:
            raise ValueError(
                f"{name} must be a whole number or at least one point, stacked on a first axis: "
                f"expected shapes {expected}, got {found}"
            )
        rows = np.hstack([np.empty((count, 0)), *(leaf.reshape(count, -1) for leaf in leaves)])
        if not (inside := self.contains(rows)).all():
            index = int(np.argmin(inside))
            raise ValueError(f"{name}[{index}] = {rows[index].tolist()} is outside {self}")
        return self.nearest(rows)

    def contains(self, rows: Floats) -> Mask:
        """Whether each row is in the region up to rounding. NaN is not."""
        inside: Mask = (self.excess(rows, rounding_in(rows.dtype)) <= 0).all(axis=-1)
        return inside

    def excess(self, rows: Any, error: float) -> Any:
        """For each row, numbers that are at most 0 if it is inside up to this relative error."""
        lower, upper = self._widened(error)
        parts = [rows - upper, lower - rows]
        if self.integer.any():
            parts.append(abs(rows - rows.round()) * self.integer)
        return array_module().concatenate(parts, axis=-1)

    def _widened(self, error: float) -> tuple[Any, Any]:
        xp: Any = np if isinstance(self.lower, np.ndarray) else jnp
        width, slack = self.upper - self.lower, error * xp.maximum(abs(self.lower), abs(self.upper))
        most = xp.where(self.integer, 0, xp.where(width > 0, _MOST_SLACK * width, xp.inf))

        def reach(end: Any, outwards: int) -> Any:
            # JAX's default arrays are float32, so an end such as 0.1 may arrive rounded outwards.
            copied = outwards * (_in_float32(end) - end)
            moved = xp.maximum(slack, xp.where(xp.isfinite(copied) & (copied <= most), copied, 0))
            return end + outwards * (xp.minimum(moved, most) + _LEAST_SLACK)

        return reach(self.lower, -1), reach(self.upper, 1)

    def nearest(self, rows: Floats) -> Floats:
        """The closest points of the region."""
        return np.clip(np.where(self.integer, rows.round(), rows), self.lower, self.upper)

    def from_unit(self, fractions: Floats) -> Floats:
        """Map the unit cube onto the region, giving each integer an equal share."""
        spread = fractions * (self.upper - self.lower + self.integer)
        if self.integer.any():
            np.floor(spread, out=spread, where=self.integer)
        spread += self.lower
        np.copyto(spread, self.upper, where=(fractions >= 1) | (spread > self.upper))
        return spread

    def __repr__(self) -> str:
        lower, upper = (
            np.array2string(end, formatter=_ALL_DIGITS) for end in (self.lower, self.upper)
        )
        return f"the box from {lower} to {upper}"


def rounding_in(dtype: np.dtype[Any]) -> float:
    """The relative error by which a computed point may miss a region."""
    return _ROUNDING_ULPS * float(np.finfo(dtype).eps)


def widths(region: Region) -> jax.Array:
    """How far each coordinate can move continuously."""
    return jnp.where(region.integer, 0, region.upper - region.lower)


def per_width(slopes: jax.Array, region: Region) -> jax.Array:
    """Slopes as changes across the region: 0 where there is none, and finite past an overflow."""
    return jnp.nan_to_num(jnp.where(jnp.isfinite(slopes), slopes, 0) * widths(region))


def _in_float32(values: Any) -> Any:
    if not isinstance(values, np.ndarray):
        return jax.lax.reduce_precision(values, exponent_bits=8, mantissa_bits=23)
    with np.errstate(over="ignore"):
        return values.astype(np.float32)
