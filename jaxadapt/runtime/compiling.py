"""The one place where functions are compiled, and where compiled code is kept."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, wraps
from threading import Lock
from typing import Any, TypeVar, cast

import jax

from jaxadapt.runtime.compiler_options import cpu_options
from jaxadapt.runtime.settings import active_device

Function = TypeVar("Function", bound=Callable[..., Any])

_KEPT = 128
"""Compiled programs. Each holds up to some hundred memory mappings, and Linux allows 65,530."""


def compiled(function: Function) -> Function:
    """`jax.jit` with the options that keep XLA correct. They bind only as the outermost jit.

    Only the most recently used programs are kept. Static arguments go in a pytree's structure.
    """
    return cast(Function, _Compiled(function))


@dataclass(frozen=True)
class _Compiled:
    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        types = tuple((getattr(a, "shape", None), getattr(a, "dtype", None)) for a in leaves)
        with _lock:  # threads that meet a new program together must compile it once
            jitted = _kept(self.function, active_device().platform, structure, types)
        return jitted(*arguments)

    def trace(self, *arguments: Any) -> Any:
        """As `jax.jit(function).trace`. Nothing is kept."""
        return _jit(self.function, active_device().platform).trace(*arguments)


def _jit(function: Callable[..., Any], platform: str, *signature: Hashable) -> Any:
    # JAX keeps compiled code for as long as its function lives, so each gets a function of its own.
    @wraps(function)
    def own(*arguments: Any) -> Any:
        return function(*arguments)

    return jax.jit(own, compiler_options=cpu_options() if platform == "cpu" else None)


_lock = Lock()
_kept = lru_cache(maxsize=_KEPT)(_jit)
