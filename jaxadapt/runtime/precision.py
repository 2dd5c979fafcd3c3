"""Which floats a computation uses and where it runs. No global JAX setting is ever changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike
from numpy.typing import DTypeLike

from jaxadapt.runtime.hosts import spans_hosts
from jaxadapt.runtime.settings import STANDARD, active_device, host_device, using

_callers_x64: ContextVar[bool | None] = ContextVar("callers_x64", default=None)


def caller_has_x64() -> bool:
    """Whether the user's own code runs with 64-bit types, whatever a `Precision` has set since."""
    recorded = _callers_x64.get()
    return jax.dtypes.canonicalize_dtype(float) == np.float64 if recorded is None else recorded


class PrecisionError(ValueError):
    """The working precision cannot represent what it was asked to compute. It is a `ValueError`.

    Leave out `dtype="float32"`, or enter `jax.enable_x64(True)` around your own transform.

    >>> try:
    ...     require_bits(np.float32(0.5), 30, "a narrow spike")
    ... except PrecisionError as error:
    ...     print(str(error).partition(".")[0])
    a narrow spike needs 30 bits of precision and float32 has 23
    """


@dataclass(frozen=True)
class Precision:
    """A float type and the device that computes in it."""

    dtype: np.dtype[Any]
    device: Any

    @classmethod
    def host(cls) -> "Precision":
        """Float64 on the CPU, where every witness is confirmed. Without a CPU backend, a GPU."""
        device = host_device() or active_device()
        if device.platform not in ("cpu", "gpu"):
            raise PrecisionError(
                f"a {device.platform} has no float64, and JAX was started without the CPU. "
                f"Unset JAX_PLATFORMS, or set JAX_PLATFORMS={device.platform},cpu."
            )
        return cls(np.dtype(np.float64), device)

    @classmethod
    def choose(cls, dtype: DTypeLike | None) -> "Precision":
        """What `dtype=` asks for. A TPU has no float64, so there it means the host."""
        default = active_device()
        on_tpu = default.platform == "tpu"
        if dtype is None:
            dtype = np.float32 if on_tpu else np.float64
        try:
            chosen = np.dtype(dtype)
        except TypeError:
            chosen = np.dtype(object)
        if chosen not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, got {dtype!r}")
        return cls.host() if on_tpu and chosen == np.float64 else cls(chosen, default)

    @property
    def devices(self) -> list[Any]:
        """All devices of its kind, on every host, unless the user has set a default device."""
        chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
        if chosen is not None and not isinstance(chosen, str):
            return [self.device]
        listed = jax.devices if spans_hosts() else jax.local_devices
        return list(listed(backend=self.device.platform))

    @contextmanager
    def active(self) -> Iterator[None]:
        """Compute in this precision, with the standard settings. Only this thread is affected."""
        token = _callers_x64.set(caller_has_x64())
        try:
            with (
                jax.enable_x64(self.dtype == np.float64),
                jax.default_matmul_precision("highest"),  # accelerators default to fewer bits
                jax.default_device(self.device),
                using(STANDARD),
            ):
                yield
        finally:
            _callers_x64.reset(token)


def under_transform() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or another JAX transform."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(current != get_opaque_trace_state())


def array_module() -> Any:
    """`jax.numpy` under a transform, else NumPy, which keeps float64 whatever JAX's settings."""
    return jnp if under_transform() else np


def require_bits(x: ArrayLike, bits: int, what: str) -> None:
    """Refuse to compute in too narrow a float type.

    Call it in a task function whose features are finer than float32 can resolve.

    Args:
        x: An array or a tracer in the working precision, such as the task function's input.
        bits: How many bits it must carry after the leading one: float32 has 23, and float64 52.
        what: What needs them, for the message.

    Raises:
        PrecisionError: `x` has fewer.

    >>> require_bits(np.float64(0.5), 30, "a narrow spike")
    """
    dtype = jnp.result_type(x, float) if isinstance(x, jax.Array) else np.result_type(x, 0.0)
    available = jnp.finfo(dtype).nmant  # type: ignore[no-untyped-call]
    if bits > available:
        raise PrecisionError(
            f"{what} needs {bits} bits of precision and {dtype} has {available}. Use float64: "
            "leave out dtype=, or enter jax.enable_x64(True) around your own transform."
        )
