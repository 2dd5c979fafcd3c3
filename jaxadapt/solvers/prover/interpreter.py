"""Walk a jaxpr, inlining calls and unrolling loops, and apply the rule of each primitive."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Primitive

from jaxadapt.runtime.programs import callee
from jaxadapt.solvers.prover import rules
from jaxadapt.solvers.prover.algebra import Algebra
from jaxadapt.solvers.prover.enclosures import discrete
from jaxadapt.solvers.prover.rules import NoRuleError
from jaxadapt.solvers.prover.tape import Cells

_TRUNCATE_MANTISSA = Primitive("truncate_mantissa")
_MASKS = {-(2**cleared): 52 - cleared for cleared in range(53)}
_MASKED_TYPES = ["float64", "int64", "float64"]


def record(t: Algebra, program: Any, arguments: Sequence[Cells]) -> list[Cells]:
    """Put a jaxpr, open or closed, on the tape, and return the cells of its results."""
    jaxpr = getattr(program, "jaxpr", program)
    captured = [_constant(t, value) for value in getattr(program, "consts", ())]
    given = [*captured, *map(np.asarray, arguments)]
    cells = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> Cells:
        return _constant(t, atom.val) if isinstance(atom, Literal) else cells[atom]

    for eqn in _needed(jaxpr):
        results = _equation(t, eqn, list(map(read, eqn.invars)))
        cells.update(zip(eqn.outvars, map(np.asarray, results), strict=True))
    return list(map(read, jaxpr.outvars))


def _constant(t: Algebra, value: Any) -> Cells:
    _kind(dtype := getattr(value, "dtype", np.result_type(type(value))), narrow=True)
    return t.constant(np.asarray(value, float if jnp.issubdtype(dtype, jnp.floating) else None))


def _needed(jaxpr: Any) -> list[Any]:
    """The equations that the results depend on. The rest, such as printing, need no rule."""
    wanted = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    needed = []
    makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    for eqn in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(eqn.outvars):
            eqn = _as_truncation(eqn, makers) or eqn
            needed.append(eqn)
            wanted.update(atom for atom in eqn.invars if not isinstance(atom, Literal))
    return needed[::-1]


def _as_truncation(eqn: Any, makers: dict[Any, Any]) -> Any:
    """One equation for the three that mask a float64's low bits, as JAX's `erf` gradient does."""

    def made_by(name: str, atom: Any) -> Any:
        maker = None if isinstance(atom, Literal) else makers.get(atom)
        return maker if maker and maker.primitive.name == name else None

    cast = "bitcast_convert_type"
    masking = eqn.primitive.name == cast and made_by("and", eqn.invars[0])
    if not (masking and (opening := made_by(cast, masking.invars[0]))):
        return None
    source, mask = opening.invars[0], masking.invars[1]
    avals = source.aval, mask.aval, eqn.outvars[0].aval
    if not isinstance(mask, Literal) or [a.dtype.name for a in avals] != _MASKED_TYPES:
        return None
    if (kept := _MASKS.get(int(mask.val))) is None:
        return None
    return eqn.replace(primitive=_TRUNCATE_MANTISSA, invars=[source], params={"bits": kept})


def _equation(t: Algebra, eqn: Any, operands: list[Cells]) -> Sequence[Cells]:
    name, params = eqn.primitive.name, eqn.params
    t.charge()
    if all(0 in getattr(var.aval, "shape", ()) for var in eqn.outvars):
        return [np.empty(var.aval.shape, np.intp) for var in eqn.outvars]
    if (body := callee(eqn)) is not None:
        return record(t, body, operands)
    if name in _CONTROL:
        return _CONTROL[name](t, eqn, operands)

    dtype: Any = getattr(eqn.outvars[0].aval, "dtype", None)
    if not hasattr(dtype, "kind"):  # a random key, say
        raise NoRuleError(f"`{name}`")
    kind = _kind(dtype, narrow=name in rules.MOVES)
    if name == "convert_element_type":
        result = _convert(t, operands[0], eqn.invars[0].aval.dtype, dtype)
    else:
        if name == "shift_right_arithmetic" and dtype.kind == "u":
            raise NoRuleError(f"`{name}` of unsigned integers")
        special = {"integer": rules.INTEGER_RULES, "boolean": rules.BOOLEAN_RULES}.get(kind, {})
        if not (rule := special.get(name) or rules.RULES.get(name)):
            raise NoRuleError(f"`{name}`")
        result = rule(t, *operands, **params)
    if kind == "integer" and name not in rules.MOVES:
        limits = np.iinfo(dtype)
        result = t.elementwise(discrete.wrap, result, settings=(limits.min, limits.max))
    return result if eqn.primitive.multiple_results else [result]


def _kind(dtype: Any, narrow: bool) -> str:
    """Narrow floats can be stored. Tracing has made float32's rounding explicit, and no other."""
    if jnp.issubdtype(dtype, jnp.floating) and (narrow or dtype == np.float64):
        return "float"
    if getattr(dtype, "kind", "") in ("b", "i", "u"):
        return "boolean" if dtype.kind == "b" else "integer"
    raise NoRuleError(f"values of type {dtype}")


def _convert(t: Algebra, a: Cells, old: Any, new: Any) -> Cells:
    kinds = _kind(old, narrow=True), _kind(new, narrow=False)
    if kinds in (("float", "boolean"), ("integer", "boolean")):
        return t.opposite(t.equal(a, t.zero))
    if kinds == ("float", "integer"):  # XLA saturates
        limits = np.iinfo(new)
        return t.clamp(t.constant(limits.min), rules.truncate(t, a), t.constant(limits.max))
    return a


def _scan(t: Algebra, eqn: Any, operands: list[Cells]) -> list[Cells]:
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    t.charge(ahead=length * max(len(_needed(getattr(body, "jaxpr", body))), 1))
    # The operands are constants, state, then inputs. Only inputs and outputs have an extra axis.
    carried = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.outvars, body.out_avals, strict=True))
    whole = sum(x.ndim == a.ndim for x, a in zip(operands, body.in_avals, strict=True))
    fixed, state = operands[: whole - carried], operands[whole - carried : whole]
    outputs = [np.empty(var.aval.shape, np.intp) for var in eqn.outvars[carried:]]
    for turn in range(length)[:: -1 if eqn.params["reverse"] else 1]:
        results = record(t, body, [*fixed, *state, *(x[turn, ...] for x in operands[whole:])])
        state = results[:carried]
        for stacked, result in zip(outputs, results[carried:], strict=True):
            stacked[turn] = result
    return [*state, *outputs]


def _while(t: Algebra, eqn: Any, operands: list[Cells]) -> list[Cells]:
    test, body, tested = (eqn.params[key] for key in ("cond_jaxpr", "body_jaxpr", "cond_nconsts"))
    fixed = tested + eqn.params["body_nconsts"]
    state = operands[fixed:]
    while not t.equals(more := record(t, test, [*operands[:tested], *state])[0], 0).all():
        t.charge()
        if not t.equals(more, 1).all():
            raise NoRuleError("a `while` loop whose length depends on the task or the input")
        state = record(t, body, [*operands[tested:fixed], *state])
    return state


def _cond(t: Algebra, eqn: Any, operands: list[Cells]) -> list[Cells]:
    (which, *arguments), branches = operands, eqn.params["branches"]
    for number, branch in enumerate(branches):
        if t.equals(which, number):
            return record(t, branch, arguments)
    results = [record(t, branch, arguments) for branch in branches]
    return [t.choose(which, *cases) for cases in zip(*results, strict=True)]


_CONTROL = {"scan": _scan, "while": _while, "cond": _cond}
