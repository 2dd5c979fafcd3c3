"""Checks of what users' functions return."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def returned(role: str, function: Callable[..., Any], value: Any, shape: tuple[int, ...]) -> Any:
    """`value` as a float array of `shape`. A single number may come in any shape."""
    name = f"{role} ({getattr(function, '__name__', type(function).__name__)})"
    wanted = f"a point of shape {shape}" if shape else "a real scalar"
    try:
        if value is None or jnp.iscomplexobj(array := jnp.asarray(value)):
            raise TypeError(type(value))
    except (TypeError, ValueError) as error:
        kind = value.dtype if isinstance(value, jax.Array | np.ndarray) else type(value).__name__
        raise TypeError(f"{name} must return {wanted}, got {kind}") from error
    if array.shape != shape and not array.size == math.prod(shape) == 1:
        raise ValueError(f"{name} must return {wanted}, got shape {array.shape}")
    return array.reshape(shape).astype(float)
