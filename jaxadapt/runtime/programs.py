"""Traced programs that compare by what they compute, and what can be read off them."""

import hashlib
import math
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxprs_in_params

from jaxadapt.runtime.compiling import compiled
from jaxadapt.runtime.lapack import LAPACK, unbatched
from jaxadapt.runtime.settings import active_device

_COSTLY = {"sin", "cos", "tan", "atan2", "exp", "log", "log1p", "pow", "tanh", "logistic", "erf"}

_STEPS = {"floor", "ceil", "round", "sign", "rem", "reduce_precision"}
"""The jumps that give floats. The others give booleans or integers."""


class Program:
    """A jaxpr with no constants of its own. Equal programs share their compiled code."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.jaxpr = jaxpr
        self._structure = _structure(jaxpr)
        self._hash = hash(self._structure)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Program) or self._hash != other._hash:
            return False
        # Every call of compiled code compares programs. Sharing one structure makes that instant.
        mine, theirs = self._structure, other._structure
        if equal := mine is theirs or mine == theirs:
            self._structure = theirs
        return equal

    def __call__(self, *arguments: Any) -> list[Any]:
        function = partial(jax.core.eval_jaxpr, self.jaxpr, ())
        if self.primitives & LAPACK and active_device().platform == "cpu":
            return unbatched(function)(*arguments)
        return function(*arguments)

    @cached_property
    def work(self) -> int:
        """A rough count of the arithmetic in one call."""
        return _work(self.jaxpr)

    @cached_property
    def primitives(self) -> set[str]:
        """The names of all the operations in it."""
        return {eqn.primitive.name for eqn in all_equations(self.jaxpr.eqns)}

    @cached_property
    def divides(self) -> bool:
        """Whether it divides floats by anything but a power of two."""
        return any(map(_divides, all_equations(self.jaxpr.eqns)))

    @cached_property
    def jumps(self) -> bool:
        """Whether it has a discontinuous operation on floats, such as `floor` or a comparison."""
        return any(map(_jumps, all_equations(self.jaxpr.eqns)))

    def footprint(self, *groups: slice) -> int:
        """The size of the largest value that depends on each of these groups of arguments."""
        affected = [_affected(self.jaxpr, group) for group in groups]
        eqns = self.jaxpr.eqns
        return _largest_value([e for e in eqns if all(_writes(e, values) for values in affected)])

    def outputs_that_vary(self, group: slice) -> list[bool]:
        """Which results depend on this group of arguments."""
        affected = _affected(self.jaxpr, group)
        return [isinstance(atom, Var) and atom in affected for atom in self.jaxpr.outvars]

    def split(self, varying: int) -> tuple["Program", "Program"]:
        """The part that does not need the last `varying` arguments, and the rest.

        The first takes the other arguments. The second takes its results, then the varying ones.
        """
        jaxpr = self.jaxpr
        cut = len(jaxpr.invars) - varying
        affected = _affected(jaxpr, slice(cut, None))
        early = [eqn for eqn in jaxpr.eqns if eqn.outvars and not _writes(eqn, affected)]
        late = [eqn for eqn in jaxpr.eqns if not eqn.outvars or _writes(eqn, affected)]
        known = {*jaxpr.invars[:cut], *(var for eqn in early for var in eqn.outvars)}
        read = [*(atom for eqn in late for atom in eqn.invars), *jaxpr.outvars]
        handed = list(dict.fromkeys(a for a in read if isinstance(a, Var) and a in known))
        return (
            Program(jaxpr.replace(invars=jaxpr.invars[:cut], outvars=handed, eqns=early)),
            Program(jaxpr.replace(invars=[*handed, *jaxpr.invars[cut:]], eqns=late)),
        )


def _affected(jaxpr: Jaxpr, arguments: slice) -> set[Var]:
    """These arguments and every value that depends on them."""
    affected = set(jaxpr.invars[arguments])
    for eqn in jaxpr.eqns:
        if any(isinstance(atom, Var) and atom in affected for atom in eqn.invars):
            affected.update(eqn.outvars)
    return affected


def _writes(eqn: Any, values: set[Var]) -> bool:
    return not values.isdisjoint(eqn.outvars)


def all_equations(eqns: Sequence[Any]) -> Iterator[Any]:
    """These equations, and those of their calls, loops and branches."""
    for eqn in eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from all_equations(inner.eqns)


def _is_float(atom: Any) -> bool:
    return bool(jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.floating))


def _divides(eqn: Any) -> bool:
    if eqn.primitive.name != "div" or not _is_float(divisor := eqn.invars[1]):
        return False
    return isinstance(divisor, Var) or bool(np.any(abs(np.frexp(divisor.val)[0]) != 0.5))


def _jumps(eqn: Any) -> bool:
    discrete = not all(map(_is_float, eqn.outvars)) and not any(jaxprs_in_params(eqn.params))
    return (discrete or eqn.primitive.name in _STEPS) and any(map(_is_float, eqn.invars))


def _shape(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def _size(var: Any) -> int:
    return math.prod(_shape(var))


def _largest_value(eqns: Sequence[Any]) -> int:
    return max([1, *(_size(var) for eqn in all_equations(eqns) for var in eqn.outvars)])


def _work(jaxpr: Jaxpr) -> int:
    total = 0
    for eqn in jaxpr.eqns:
        written = sum(map(_size, eqn.outvars))
        if eqn.primitive.name == "dot_general":
            (contracted, _), _ = eqn.params["dimension_numbers"]
            terms = math.prod(_shape(eqn.invars[0])[axis] for axis in contracted)
            written *= 1 + terms // 8  # a multiply-add in a matrix product is that much cheaper
        elif eqn.primitive.name in _COSTLY:
            written *= 16
        inner = sum(map(_work, jaxprs_in_params(eqn.params)))
        total += written + inner * eqn.params.get("length", 1)
    return total


def _structure(value: Any) -> Hashable:
    """A hashable value that is equal for two jaxprs only if they compute the same thing."""
    if isinstance(value, ClosedJaxpr | Jaxpr):
        constants = tuple(map(_digest, getattr(value, "consts", ())))
        return constants, _equations(value.jaxpr if isinstance(value, ClosedJaxpr) else value)
    if isinstance(value, tuple | list):
        return tuple(map(_structure, value))
    if isinstance(value, np.ndarray | jax.Array):
        return _digest(value)
    # What cannot be compared gets a token that equals nothing, which only costs a compilation.
    return value if isinstance(value, Hashable) else object()


def _equations(jaxpr: Jaxpr) -> Hashable:
    numbers: dict[Var, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, _digest(atom.val)
        return numbers.setdefault(atom, len(numbers))

    def settings(eqn: Any) -> Hashable:
        params = eqn.params
        if eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")):
            # Their derivative rules are new objects on every trace, and steer only the search.
            params = {"call_jaxpr": params["call_jaxpr"]}
        return tuple((key, _structure(value)) for key, value in params.items())

    return (
        tuple((name(var), var.aval) for var in (*jaxpr.constvars, *jaxpr.invars)),
        tuple(
            (eqn.primitive, settings(eqn), *map(name, (*eqn.invars, *eqn.outvars)))
            for eqn in jaxpr.eqns
        ),
        tuple(map(name, jaxpr.outvars)),
    )


def as_numpy(value: Any) -> np.ndarray:
    """An array's numbers; for a random key, its bits."""
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(value)


def _digest(value: Any) -> Hashable:
    array = as_numpy(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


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
