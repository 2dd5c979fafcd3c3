"""Snapshots of users' functions: the program as a cache key, what it captured as arguments."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxadapt.runtime.compiling import compiled
from jaxadapt.runtime.precision import Precision, under_transform
from jaxadapt.runtime.programs import Program

# JAX caches the traces of jitted functions and loop bodies by identity, so it misses a weight that
# changed since. A context value is part of every such key, and a new one defeats them all.
_trace_epoch = jax.make_user_context()  # type: ignore[no-untyped-call]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traced:
    """A function as it was when traced. Pass it to a compiled function as an argument."""

    captured: list[Any]
    program: Program = field(metadata={"static": True})
    results: Any = field(metadata={"static": True})

    def __call__(self, *arguments: Any) -> Any:
        outputs = self.program(*self.captured, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.results, outputs)


def trace(function: Callable[..., Any], *examples: Any) -> Traced:
    """Trace `function` afresh, in the active precision, on arguments shaped like `examples`."""
    try:
        with _trace_epoch(object()):
            closed, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*examples)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(
            f"JAX cannot trace the family or the learner: {str(error).splitlines()[0]} "
            "Use jax.numpy for NumPy and math, jnp.where for `if`, and jnp.asarray(table)[i] "
            "to index a list or a NumPy array."
        ) from error
    jaxpr = closed.jaxpr
    opened = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    return Traced(jax.device_get(list(closed.consts)), Program(opened), jax.tree.structure(shapes))


def evaluate(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in float64 and return NumPy, or follow the caller's transform if any."""
    if under_transform():
        return function(*arguments)
    with Precision.host().active():
        return run(trace(function, *arguments), *arguments)


def run(function: Callable[..., Any], *arguments: Any) -> Any:
    """One compiled call of a pytree function in the active precision, as NumPy values."""
    return jax.tree.map(lambda leaf: leaf[()], jax.device_get(_call(function, *arguments)))


@compiled
def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
