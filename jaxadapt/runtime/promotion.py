"""Running a float32 model in float64: its weights promoted exactly, its arithmetic widened."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, set_current_trace, take_current_trace

Dtypes = frozenset[np.dtype[Any]]

# What these compute depends on the width of their floats, so they run as they were written.
_AS_WRITTEN = ("bitcast_convert_type", "nextafter", "callback", "ffi_call", "pallas_call")
# A derivative rule would still expect narrow floats, and a call would hide its constants.
_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")


def narrow_dtypes(arrays: Sequence[Any]) -> Dtypes:
    """The float types to widen in a function that captured `arrays`; none if none is narrow."""
    dtypes = [dtype for array in arrays if _is_narrow(dtype := jax.typeof(array).dtype)]
    # A 16-bit model does some of its work in float32.
    return frozenset(filter(_is_narrow, [*dtypes, np.dtype(np.float32)] if dtypes else []))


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


def widened(jaxpr: Any, narrow: Dtypes, *arguments: Any, inline: bool = True) -> list[Any]:
    """Evaluate `jaxpr` with the active precision's floats wherever it has `narrow` ones."""
    constants, body = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    values: dict[Any, Any] = {}

    def read(atom: Any) -> Any:
        value = atom.val if isinstance(atom, Literal) else values[atom]
        return _cast(value, _promoted_dtype(atom.aval.dtype, narrow))

    values.update(zip([*body.constvars, *body.invars], [*constants, *arguments], strict=True))
    for eqn in body.eqns:
        name, operands = eqn.primitive.name, [read(atom) for atom in eqn.invars]
        if name in _CALLS and (inline or name != "jit"):
            callee = eqn.params.get("call_jaxpr", eqn.params.get("jaxpr"))
            results = widened(callee, narrow, *operands, inline=inline)
        else:
            params = eqn.params
            if name.endswith(_AS_WRITTEN):
                operands = list(map(_cast, operands, (atom.aval.dtype for atom in eqn.invars)))
            else:
                params = {key: _widened_setting(value, narrow) for key, value in params.items()}
            results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
            results = results if eqn.primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in body.outvars]


def _widened_setting(value: Any, narrow: Dtypes) -> Any:
    """A primitive's parameter: a dtype, the body of a loop or a branch, or something to keep."""
    if isinstance(value, np.dtype):
        return _promoted_dtype(value, narrow)
    if not _holds_jaxpr(value):
        return value
    if isinstance(value, tuple):
        make: Callable[[Sequence[Any]], Any] = getattr(value, "_make", tuple)
        return make([_widened_setting(item, narrow) for item in value])
    avals = [var.aval for var in getattr(value, "jaxpr", value).invars]
    shapes = [
        jax.ShapeDtypeStruct(aval.shape, _promoted_dtype(aval.dtype, narrow)) for aval in avals
    ]
    closed = jax.make_jaxpr(partial(widened, value, narrow, inline=False))(*shapes)
    return closed if isinstance(value, ClosedJaxpr) else closed.jaxpr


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
