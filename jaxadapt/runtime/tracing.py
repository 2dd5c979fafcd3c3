"""Snapshots of users' functions: the program as a cache key, what it captured as arguments."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxadapt.runtime.blame import blamed
from jaxadapt.runtime.compiling import compiled
from jaxadapt.runtime.precision import Precision, PrecisionError, caller_has_x64, under_transform
from jaxadapt.runtime.programs import Program
from jaxadapt.runtime.promotion import (
    captured_constants,
    narrow_dtypes,
    promoted,
    promoting_operands,
    widened,
)

# JAX caches the traces of jitted functions and loop bodies by identity, so it misses a weight that
# changed since. A context value is part of every such key, and a new one defeats them all.
_trace_epoch = jax.make_user_context()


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
    """Trace `function` afresh, in the active precision, on arguments shaped like `examples`.

    If it captures narrower floats, as a float32 model does, they are promoted exactly and all its
    arithmetic in their type is widened.
    """
    try:
        traced, in_float32 = _traced_somehow(function, examples)
    except Exception as error:
        if (retold := blamed(error)) is None:
            raise
        raise retold from None

    hidden = list(captured_constants(traced.program.jaxpr))  # by a jit inside the function
    narrow = narrow_dtypes([*traced.captured, *hidden, *([np.float32(0)] if in_float32 else [])])
    if not (narrow or hidden):
        return traced

    def widen(captured: list[Any], arguments: Any) -> Any:
        outputs = widened(traced.program.jaxpr, narrow, *captured, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(traced.results, outputs)

    # What was captured goes in as arguments, or a scalar weight would become part of the program.
    weights = [promoted(constant, narrow) for constant in traced.captured]
    wide = _traced(widen, (weights, examples))
    return replace(wide, captured=[*wide.captured, *weights])


def _traced_somehow(function: Callable[..., Any], examples: Any) -> tuple[Traced, bool]:
    """A trace, and whether it had to be taken in float32."""
    for variant in (function, promoting_operands()(function)):
        with _unless_dtypes_clash():
            traced = _traced(variant, examples)
            # With 64-bit types a key gives other numbers, and so another function than the user's.
            if "random_bits" in traced.program.primitives and not caller_has_x64():
                break
            return traced, False
    # Or a loop has a 32-bit carry, say. Such a function runs only in JAX's default configuration.
    with jax.enable_x64(False):
        return _traced(function, examples), True


@contextmanager
def _unless_dtypes_clash() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        named = set(re.findall(r"(?:float|int)(16|32|64)", str(error)))
        if len(named) < 2 or isinstance(error, PrecisionError):
            raise


def _traced(function: Callable[..., Any], examples: Any) -> Traced:
    with _trace_epoch(object()):
        closed, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*examples)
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
