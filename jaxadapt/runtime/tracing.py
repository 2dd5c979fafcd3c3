"""Snapshots of users' functions: the program as a cache key, what it captured as arguments."""

import gc
import pickle
import random
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain, islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxadapt.runtime.compiling import compiled
from jaxadapt.runtime.errors import explained
from jaxadapt.runtime.precision import Precision, PrecisionError, caller_has_x64, under_transform
from jaxadapt.runtime.programs import Program, as_numpy
from jaxadapt.runtime.promotion import (
    Narrowing,
    captured_constants,
    promoted,
    promoting_operands,
    widened,
)
from jaxadapt.runtime.settings import STANDARD_PROMOTION, using

# JAX caches the traces of jitted functions and loop bodies by identity, so it misses a weight that
# changed since. A context value is part of every such key, and a new one defeats them all.
_trace_epoch = jax.make_user_context()

_confirmed: deque[int] = deque(maxlen=256)
"""Hashes of the latest snapshots that came out twice, so that a warm call traces only once."""
_TRACES_AFTER_A_DRAW = 48
"""A coin that the function tosses may well fall the same way twice."""
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_MOST_REFERENCES = 512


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

    Narrower floats in it are rewritten as `promotion` describes. It is refused if it changes from
    one trace to the next.
    """
    try:
        traced, in_float32 = _reproduced(function, examples)
    except Exception as error:
        if (retold := explained(error)) is None:
            raise
        raise retold from None

    hidden = list(captured_constants(traced.program.jaxpr))  # by a jit inside the function
    captured = [*traced.captured, *hidden, *([np.float32(0)] if in_float32 else [])]
    narrowing = Narrowing.of(traced.program.jaxpr, captured)
    if not (narrowing.dtypes or hidden):
        return traced

    # What was captured goes in as arguments, or a scalar weight would become part of the program.
    weights = [promoted(constant, narrowing.dtypes) for constant in traced.captured]
    types = tuple(map(jax.typeof, [*weights, *jax.tree.leaves(examples)]))
    wide = _widened(traced.program, narrowing, types)
    return Traced([*wide.captured, *weights], wide.program, traced.results)


@lru_cache(maxsize=32)
def _widened(program: Program, narrowing: Narrowing, types: tuple[Any, ...]) -> Traced:
    shapes = [jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types]
    return _traced(partial(widened, program.jaxpr, narrowing), shapes)


def _reproduced(function: Callable[..., Any], examples: Any) -> tuple[Traced, bool]:
    """A trace that a second one confirms. Tracing freezes a random draw, or a counter's value."""
    generators = _generators(function)
    before = _states(generators)
    traced, in_float32 = _traced_somehow(function, examples)
    drew, constants = _states(generators) != before, _checksums(traced)
    if (key := hash((traced.program, *constants))) in _confirmed and not drew:
        return traced, in_float32
    for _ in range(_TRACES_AFTER_A_DRAW if drew else 1):
        again, _ = _traced_somehow(function, examples)
        if _checksums(again) != constants or not _same_text(traced.program, again.program):
            raise ValueError(
                "the family or the learner changes from one trace to the next, as it does when it "
                "draws from numpy.random or reads a counter or the clock. It must be one fixed "
                "function: draw outside it, or make the draw a part of the task."
            )
    _confirmed.append(key)
    return traced, in_float32


def _generators(function: Callable[..., Any]) -> list[Any]:
    """The random generators that `function` refers to, as far as a bounded walk finds them."""
    reached: list[Any] = [function]
    seen = {id(function)}
    for item in islice(reached, _MOST_REFERENCES):  # the list grows, breadth first
        if isinstance(item, FunctionType):
            referents = [item.__closure__, item.__defaults__, *_globals(item.__code__, item)]
        else:
            referents = [] if isinstance(item, ModuleType | type) else gc.get_referents(item)
        for referent in referents[:_MOST_REFERENCES]:
            if id(referent) not in seen and gc.is_tracked(referent):
                seen.add(id(referent))
                reached.append(referent)
    return [item for item in reached if type(item) in _GENERATORS]


def _globals(code: CodeType, function: FunctionType) -> list[Any]:
    if (function.__module__ or "").partition(".")[0] in ("jax", "jaxadapt", "numpy"):
        return []
    inner = [_globals(const, function) for const in code.co_consts if isinstance(const, CodeType)]
    return [*map(function.__globals__.get, code.co_names), *chain(*inner)]


def _states(generators: list[Any]) -> bytes:
    shared = random.getstate(), np.random.get_state()  # noqa: NPY002 (it is the user's generator)
    return pickle.dumps([shared, generators])


def _checksums(traced: Traced) -> list[int]:
    constants = [*traced.captured, *captured_constants(traced.program.jaxpr)]
    return [zlib.crc32(as_numpy(constant).tobytes()) for constant in constants]


def _same_text(one: Program, other: Program) -> bool:
    """Programs that differ only in a callback's address, or in a function's name, print alike."""
    texts = (re.sub(r"0x[0-9a-f]+|name=\S+", "", str(program.jaxpr)) for program in (one, other))
    return one == other or len(set(texts)) == 1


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
    integers = [
        leaf for leaf in map(np.asarray, jax.tree.leaves(examples)) if leaf.dtype.kind == "i"
    ]
    if any(leaf.max(initial=0) >= 2**31 for leaf in integers):
        raise PrecisionError(
            "this function traces only with 32-bit types, as it draws from a JAX key or has a "
            "32-bit carry, and so cannot count past 2^31. Draw outside it, or use a 64-bit carry."
        )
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


@using(STANDARD_PROMOTION)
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
