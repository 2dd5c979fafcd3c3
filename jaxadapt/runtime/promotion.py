"""One meaning for narrow floats: a program in float64 alone, which every engine then reads.

A model with narrow weights has them promoted exactly, and its arithmetic on them widened. All other
float32, such as a cast or the mean of booleans, rounds as it was written: each operation is done in
float64 and followed by an explicit `reduce_precision`. A Python number that meets such a value has
been rounded by JAX already, so only the rounded value compares with it as its author meant.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    Literal,
    set_current_trace,
    take_current_trace,
)

from jaxadapt.runtime.programs import all_equations, callee

Dtypes = frozenset[np.dtype[Any]]

FLOAT32_BITS = 8, 23
"""Of the exponent and of the mantissa, as `reduce_precision` takes them."""

# What these compute depends on the width of their floats, so they run as they were written.
_AS_WRITTEN = ("bitcast_convert_type", "nextafter", "callback", "ffi_call", "pallas_call")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class Narrowing(NamedTuple):
    """The float types of a function that are narrower than the active precision's."""

    dtypes: Dtypes
    weights: bool
    """Whether it captured floats of such a type, which makes it a model to be widened."""

    @classmethod
    def of(cls, jaxpr: Jaxpr, captured: Sequence[Any]) -> "Narrowing":
        dtypes = {dtype for array in captured if _is_narrow(dtype := jax.typeof(array).dtype)}
        single = np.dtype(np.float32)
        # A 16-bit model does some of its work in float32.
        in_use = _is_narrow(single) and (dtypes or single in _dtypes(jaxpr.eqns))
        return cls(frozenset(dtypes | {single} if in_use else dtypes), bool(dtypes))


def promoted(array: Any, narrow: Dtypes) -> Any:
    """`array` in the active precision, exactly, if its type is one of the `narrow` ones."""
    return _cast(array, _promoted_dtype(jax.typeof(array).dtype, narrow))


def captured_constants(value: Any) -> Iterator[Any]:
    """The arrays that a jaxpr captured, and those of every jaxpr inside it."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from captured_constants(item)
    elif isinstance(value, ClosedJaxpr | Jaxpr):
        yield from getattr(value, "consts", ())
        for eqn in getattr(value, "jaxpr", value).eqns:
            yield from captured_constants(list(eqn.params.values()))


@contextmanager
def promoting_operands() -> Iterator[None]:
    """While tracing, promote the operands of primitives such as convolution, which will not."""
    with take_current_trace() as parent, set_current_trace(_Promoting(parent)):
        yield


class _Promoting(jax.core.Trace):
    def __init__(self, parent: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.parent = parent
        for name in dir(jax.core.Trace):
            if name.startswith(("process_", "stage_")) and name != "process_primitive":
                setattr(self, name, getattr(parent, name))

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        dtypes = [jax.typeof(operand).dtype for operand in operands]
        # A call's body is traced already, for the types that its operands have.
        if _wide() in dtypes and not any(map(_holds_jaxpr, params.values())):
            with set_current_trace(self.parent):
                operands = [
                    jax.lax.convert_element_type(operand, _wide()) if _is_narrow(dtype) else operand
                    for operand, dtype in zip(operands, dtypes, strict=True)
                ]
        return self.parent.process_primitive(primitive, operands, params)


def widened(jaxpr: Any, narrowing: Narrowing, *arguments: Any, inline: bool = True) -> list[Any]:
    """Evaluate `jaxpr` with the active precision's floats wherever it has narrow ones."""
    operands = [_Value(argument, rounded=False) for argument in arguments]
    return [result.array for result in _evaluated(jaxpr, narrowing, operands, inline)]


class _Value(NamedTuple):
    array: Any
    rounded: bool
    """Whether it has only the bits of its type as written. Integers do."""


def _evaluated(
    jaxpr: Any, narrowing: Narrowing, arguments: list[_Value], inline: bool
) -> list[_Value]:
    constants, body = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    given = [*(_Value(constant, rounded=False) for constant in constants), *arguments]
    values = dict(zip([*body.constvars, *body.invars], given, strict=True))

    def read(atom: Any) -> _Value:
        array, rounded = (atom.val, True) if isinstance(atom, Literal) else values[atom]
        dtype = atom.aval.dtype
        whole = not jnp.issubdtype(dtype, jnp.inexact)
        return _Value(_cast(array, _promoted_dtype(dtype, narrowing.dtypes)), rounded or whole)

    for eqn in body.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if (inner := _inlined(eqn, narrowing, inline)) is not None:
            results = _evaluated(inner, narrowing, operands, inline)
        else:
            results = _applied(eqn, narrowing, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in body.outvars]


def _inlined(eqn: Any, narrowing: Narrowing, inline: bool) -> Any:
    """The body of a call whose derivative rule expects narrow floats, or that hides constants."""
    if eqn.primitive.name == "jit":
        return callee(eqn) if inline else None
    params = list(eqn.params.values())
    affected = narrowing.dtypes & _dtypes([eqn]) or any(True for _ in captured_constants(params))
    return callee(eqn) if affected else None


def _applied(eqn: Any, narrowing: Narrowing, operands: list[_Value]) -> list[_Value]:
    primitive, params = eqn.primitive, eqn.params
    arrays = [operand.array for operand in operands]
    if primitive.name in _COMPARISONS and eqn.invars[0].aval.dtype == np.float32:
        arrays = _alike(eqn, operands)
    if primitive.name.endswith(_AS_WRITTEN):
        arrays = list(map(_cast, arrays, (atom.aval.dtype for atom in eqn.invars)))
    elif not primitive.name.startswith("custom_") or narrowing.dtypes & _dtypes([eqn]):
        params = {key: _widened_setting(value, narrowing) for key, value in params.items()}
    results = primitive.bind(*arrays, **primitive.get_bind_params(params))

    rounds = not narrowing.weights or all(operand.rounded for operand in operands)
    looped = primitive.name in ("scan", "while", "cond", "jit")  # its body has done the rounding

    def value(result: Any, var: Any) -> _Value:
        if rounds and not looped and var.aval.dtype == np.float32:
            return _Value(jax.lax.reduce_precision(result, *FLOAT32_BITS), rounded=True)
        return _Value(result, rounded=False)

    return list(map(value, results if primitive.multiple_results else [results], eqn.outvars))


def _alike(eqn: Any, operands: list[_Value]) -> list[Any]:
    """A widened value is rounded to meet a rounded one, such as a Python number other than 0."""
    zero = any(isinstance(atom, Literal) and not np.any(atom.val) for atom in eqn.invars)
    if zero or not any(operand.rounded for operand in operands):
        return [operand.array for operand in operands]
    return [x if rounded else jax.lax.reduce_precision(x, *FLOAT32_BITS) for x, rounded in operands]


def _widened_setting(value: Any, narrowing: Narrowing) -> Any:
    """A primitive's parameter: a dtype, the body of a loop or a branch, or something to keep."""
    if isinstance(value, np.dtype):
        return _promoted_dtype(value, narrowing.dtypes)
    if not _holds_jaxpr(value):
        return value
    if isinstance(value, tuple):
        make: Callable[[Sequence[Any]], Any] = getattr(value, "_make", tuple)
        return make([_widened_setting(item, narrowing) for item in value])
    shapes = [
        jax.ShapeDtypeStruct(var.aval.shape, _promoted_dtype(var.aval.dtype, narrowing.dtypes))
        for var in getattr(value, "jaxpr", value).invars
    ]
    closed = jax.make_jaxpr(partial(widened, value, narrowing, inline=False))(*shapes)
    return closed if isinstance(value, ClosedJaxpr) else closed.jaxpr


def _dtypes(eqns: Sequence[Any]) -> set[Any]:
    """The types that these equations read and write, and those of every jaxpr inside them."""
    atoms = (atom for eqn in all_equations(eqns) for atom in (*eqn.invars, *eqn.outvars))
    return {getattr(atom.aval, "dtype", None) for atom in atoms}


def _holds_jaxpr(value: Any) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    return any(isinstance(item, ClosedJaxpr | Jaxpr) for item in items)


def _is_narrow(dtype: Any) -> bool:
    """Whether `dtype` is a float with fewer bits than the active precision's."""
    return bool(jnp.issubdtype(dtype, jnp.floating)) and dtype.itemsize < _wide().itemsize


def _wide() -> np.dtype[Any]:
    return np.dtype(jnp.result_type(float))


def _promoted_dtype(dtype: Any, narrow: Dtypes) -> Any:
    if dtype == np.complex64 and np.dtype(np.float32) in narrow:
        return np.dtype(np.complex128)
    return _wide() if dtype in narrow else dtype


def _cast(value: Any, dtype: Any) -> Any:
    if jax.typeof(value).dtype == dtype:
        return value
    if isinstance(value, jax.Array):
        return jax.lax.convert_element_type(value, dtype)
    return np.asarray(value, jax.typeof(value).dtype).astype(dtype)
