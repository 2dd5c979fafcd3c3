"""The types and the checks of the arguments that many functions share."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxadapt.runtime.precision import under_transform

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
PyTree = Any
"""Arrays, or spaces, in any nest of containers that JAX knows."""


def _unwrapped(value: Any) -> object:
    return value.item() if getattr(value, "shape", None) == () and not _is_key(value) else value


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def require_outside_transform(name: str) -> None:
    if under_transform():
        raise TypeError(f"{name} returns Python values; call it outside jit, vmap or grad")


def whole_number(name: str, value: object, least: int = 0, most: int | None = None) -> int:
    """`value` as a Python int, or an error that names the argument."""
    scalar = _unwrapped(value)
    if isinstance(scalar, bool) or not isinstance(scalar, int):
        got = "a JAX key" if _is_key(value) else " ".join(repr(value).split())
        raise TypeError(f"{name} must be a whole number, got {got}")
    if scalar < least or (most is not None and scalar > most):
        allowed = f"at least {least}" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be {allowed}, got {scalar:,}")
    return scalar


def number_between(name: str, value: object, above: float, below: float) -> float:
    """`value` as a Python float strictly between two ends."""
    value = _unwrapped(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not above < float(value) < below:
        raise ValueError(f"{name} must lie strictly between {above} and {below}, got {value}")
    return float(value)


def finite_array(name: str, value: Any) -> Floats:
    """A float64 copy of `value`. Narrower floats are promoted exactly."""
    try:
        array = np.asarray(value)
        if array.dtype.kind in "cSU" or value is None:
            raise TypeError(array.dtype)
        array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be real numbers in a regular array, got {value!r}") from error
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but holds {array[~np.isfinite(array)][0]}")
    return array
