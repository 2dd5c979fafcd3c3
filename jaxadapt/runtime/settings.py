"""JAX's thread-local settings: the active device, those that we fix, and passing them on."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from typing import Any, TypeVar

import jax

Result = TypeVar("Result")

STANDARD_PROMOTION = {"numpy_rank_promotion": "allow", "numpy_dtype_promotion": "standard"}
STANDARD = STANDARD_PROMOTION | {
    # Infinity marks a fault, and a fault is reported with its task and input.
    "debug_nans": False,
    "debug_infs": False,
    # One operation at a time, nothing would have the compiler options.
    "disable_jit": False,
    # Arguments and results are NumPy.
    "transfer_guard_host_to_device": "allow",
    "transfer_guard_device_to_device": "allow",
    "transfer_guard_device_to_host": "allow",
}
"""What our own code needs, whatever the user has chosen for theirs."""

_INHERITED = (
    *STANDARD,
    *("default_device", "enable_x64", "default_matmul_precision"),
    *("default_prng_impl", "threefry_partitionable"),  # these decide what a key draws
)


@contextmanager
def using(settings: Mapping[str, Any]) -> Iterator[None]:
    """Enter `jax.<name>(value)` for each setting that has another value in this thread."""
    with ExitStack() as stack:
        for name, value in settings.items():
            if _current(name) != value:
                stack.enter_context(getattr(jax, name)(value))
        yield


def active_device() -> Any:
    """Where this thread computes. `jax.default_backend()` would ignore `jax.default_device`."""
    chosen = _current("default_device")
    if chosen is not None and not isinstance(chosen, str):
        return chosen
    try:
        return jax.local_devices(backend=chosen)[0]
    except (RuntimeError, AssertionError) as error:  # JAX asserts that some backend has started
        if chosen or not (platforms := _current("platforms")):
            raise
        raise OSError(
            f"JAX cannot start with JAX_PLATFORMS={platforms}. Unset it, or set JAX_PLATFORMS=cpu."
        ) from error


def host_device() -> Any | None:
    """The CPU, unless `JAX_PLATFORMS` leaves it out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except (RuntimeError, AssertionError):
        return None


class ThreadPool(ThreadPoolExecutor):
    """Each job runs with the JAX settings and context variables of the thread that submits it."""

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        settings = {name: _current(name) for name in _INHERITED}
        return super().submit(copy_context().run, using(settings)(fn), *args, **kwargs)


def _current(name: str) -> Any:
    return getattr(jax.config, f"jax_{name}")
