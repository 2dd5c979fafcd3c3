"""The sets that tasks and inputs range over."""

from typing import Any

import numpy as np

from jaxadapt.runtime.arguments import Floats, finite_array, whole_number
from jaxadapt.runtime.precision import array_module, under_transform

MAX_COUNT = 2**53
"""Integers travel as floats in grids and searches, where they are exact up to here."""


class Box:
    """A closed box. The ends are scalars or arrays of one shape, and may be equal.

    >>> Box(0, [1, 2]).shape
    (2,)
    """

    def __init__(self, lower: Any, upper: Any) -> None:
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
            raise ValueError(f"lower must not exceed upper, got {lower} and {upper}")
        if (self.upper / 2 - self.lower / 2 > np.finfo(float).max / 2).any():
            raise ValueError("upper - lower must fit in a float64")

    def __repr__(self) -> str:
        return f"Box({self.lower.tolist()}, {self.upper.tolist()})"


class Integers:
    """Arrays of the given shape with entries 0, ..., count - 1."""

    def __init__(self, count: int, shape: int | tuple[int, ...] = ()) -> None:
        self.count = whole_number("count", count, 1, MAX_COUNT)
        sizes = shape if isinstance(shape, tuple | list) else (shape,)
        self.shape = tuple(whole_number("shape", size) for size in sizes)
        self.lower: Floats = np.zeros(self.shape)
        self.upper: Floats = np.full(self.shape, self.count - 1.0)

    def __repr__(self) -> str:
        return f"Integers({self.count}, shape={self.shape})"


Space = Box | Integers


def as_point(name: str, space: Space, value: Any) -> Any:
    """`value` as an array of the space's shape and kind."""
    array = array_module().asarray(value) if under_transform() else finite_array(name, value)
    if array.shape != space.shape:
        raise ValueError(f"{name} must have shape {space.shape}, got {array.shape}")
    if isinstance(space, Box):
        return array.astype(float)
    # JAX would clamp a bad index and answer for some other task.
    if not under_transform() and (array != np.clip(array.round(), 0, space.count - 1)).any():
        raise ValueError(f"{name} must hold integers from 0 to {space.count - 1}, got {value}")
    return array.astype(int)
