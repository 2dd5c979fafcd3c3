"""Equations that only call another jaxpr, which every interpreter looks through."""

from typing import Any

import numpy as np

from jaxadapt.runtime.compiling import compiled

_BODIES = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def callee(eqn: Any) -> Any:
    """The jaxpr that computes an equation's results from its operands, or None if it is basic."""
    if (name := eqn.primitive.name) in _BODIES:
        return eqn.params[_BODIES[name]]
    if name != "call_hi_primitive":
        return None
    # An operation that JAX itself defines by simpler ones, such as `searchsorted`.
    call = compiled(lambda *values: eqn.primitive.bind(*values, **eqn.params))
    examples = [np.zeros(atom.aval.shape, atom.aval.dtype) for atom in eqn.invars]
    return call.trace(*examples).lojax.jaxpr  # type: ignore[attr-defined]
