"""The guard against LAPACK's deadlock on the CPU.

A batched LAPACK call waits on the thread pool that it runs in, so two at once can take every
thread and wait for ever. Within a program they are unbatched, and such programs take turns.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero

from jaxadapt.runtime.compiling import programs_in

LAPACK = frozenset(
    getattr(jax.lax.linalg, name).name for name in dir(jax.lax.linalg) if name.endswith("_p")
)

_NOT_CONCURRENT = LAPACK | {"fft", "pure_callback", "io_callback"}
"""FFT uses the same pool, and a user's callback need not be safe in threads."""

ArrayFunction = Callable[..., list[Any]]


def runs_alone(shared: Any) -> bool:
    """Whether the traced functions in a pytree must not be called from two threads at once."""
    return any(program.primitives & _NOT_CONCURRENT for program in programs_in(shared))


def unbatched(function: ArrayFunction) -> ArrayFunction:
    """`function`, from arrays to a list of arrays, in a form that is never vectorised."""
    wrapped: Any = jax.custom_jvp(sequential_vmap(function))

    def derivative(primals: Any, tangents: Any) -> Any:
        # Through the Jacobian, since a loop made by `sequential_vmap` cannot be run in reverse.
        moving = tuple(i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero))
        outputs = wrapped(*primals)

        def change(index: int, output: Any) -> Any:
            if not jnp.issubdtype(output.dtype, jnp.inexact):
                return np.zeros(output.shape, jax.dtypes.float0)
            slopes = sequential_vmap(jax.jacrev(lambda *a: function(*a)[index], moving))(*primals)
            pairs = zip(slopes, (tangents[i] for i in moving), strict=True)
            return sum(jnp.tensordot(slope, tangent, tangent.ndim) for slope, tangent in pairs)

        return outputs, [change(index, output) for index, output in enumerate(outputs)]

    wrapped.defjvp(derivative, symbolic_zeros=True)
    return lambda *arguments: list(wrapped(*map(jnp.asarray, arguments)))
