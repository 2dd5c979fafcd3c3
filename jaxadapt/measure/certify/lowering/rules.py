"""The table of rules: what each JAX primitive means, as a formula on a tape."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxadapt.measure.certify.arithmetic import curves, jumps
from jaxadapt.measure.certify.lowering import indexing
from jaxadapt.measure.certify.lowering.algebra import Algebra
from jaxadapt.measure.certify.tape import Cells

Rule = Callable[..., Any]
"""`rule(tape, *operands, **the primitive's parameters)` gives the cells of the result."""


class NoRuleError(TypeError):
    """The family or the learner uses something that `certify` cannot bound."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"certify has no rule for {what}. Write it with the operations that its manual page "
            "lists, or use worst_case, which needs no rules and gives a lower bound."
        )


def _plain(formula: Rule) -> Rule:
    """A rule that no parameter changes in real arithmetic."""
    return lambda t, *operands, **_: formula(t, *operands)


def _curve(name: str) -> Rule:
    return _plain(lambda t, a: t.curve(name, a))


def _staircase(function: Callable[[Any], Any], below: float, above: float) -> Rule:
    settings = function, (below, above)
    return _plain(lambda t, a: t.elementwise(jumps.staircase, a, settings=settings))


def _on_integers(function: Callable[[Any, Any], Any]) -> Rule:
    return _plain(lambda t, a, b: t.elementwise(jumps.integer_function, a, b, settings=(function,)))


def _reduction(combine: Rule, empty: float) -> Rule:
    return lambda t, a, *, axes, **_: t.reduce(partial(combine, t), a, axes, empty)


def _running(combine: Rule) -> Rule:
    return lambda t, a, *, axis, reverse: t.accumulate(partial(combine, t), a, axis, reverse)


def _scatter(combine: Rule) -> Rule:
    return lambda t, *operands, **p: indexing.scatter(t, partial(combine, t), *operands, **p)


def _set(t: Algebra, *operands: Cells, update_jaxpr: Any, **params: Any) -> Cells:
    if update_jaxpr is not None and update_jaxpr.outvars[0] is not update_jaxpr.invars[1]:
        raise NoRuleError("`scatter` with a function to apply")
    return indexing.scatter(t, lambda _, new: new, *operands, **params)


def _half_away(x: Any) -> Any:
    return np.trunc(x) + np.sign(x) * (abs(x - np.trunc(x)) >= 0.5)


def _round(t: Algebra, a: Cells, *, rounding_method: Any) -> Cells:
    return _staircase(
        np.rint if rounding_method.name == "TO_NEAREST_EVEN" else _half_away, 0.5, 0.5
    )(t, a)


def _hyperbolic(t: Algebra, a: Cells, combine: Rule) -> Cells:
    return t.times(combine(t, t.curve("exp", a), t.curve("exp", t.negate(a))), 0.5)


def _polynomial(t: Algebra, x: Cells, *coefficients: Cells) -> Cells:
    """Horner's rule. The constant coefficient comes first."""
    x, *lower, total = np.broadcast_arrays(x, *coefficients)
    for coefficient in reversed(lower):
        total = t.add(t.multiply(total, x), coefficient)
    return total


def _of_half_turns(name: str) -> Rule:
    return _plain(lambda t, a: t.curve(name, t.times(a, curves.PI)))


def _reduce_precision(t: Algebra, a: Cells, *, exponent_bits: int, mantissa_bits: int) -> Cells:
    return t.rounded(a, exponent_bits, mantissa_bits)


def _top(t: Algebra, a: Cells, *, k: int, axis: int = -1, **_: Any) -> list[Cells]:
    axis %= a.ndim
    order = t.constant(np.indices(a.shape)[axis])
    values, order = indexing.sort(t, t.negate(a), order, dimension=axis, num_keys=1)
    return [t.negate(values.take(range(k), axis)), order.take(range(k), axis)]


truncate = _staircase(np.trunc, 1, 1)

MOVES: dict[str, Rule] = {
    "broadcast_in_dim": indexing.broadcast,
    "concatenate": lambda _, *arrays, dimension: np.concatenate(arrays, dimension),
    "stack": lambda _, *arrays, axis: np.stack(arrays, axis),
    "unstack": lambda _, a, *, axis: list(np.moveaxis(a, axis, 0)),
    "split": lambda _, a, *, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
    "tile": lambda _, a, *, reps: np.tile(a, reps),
    "reshape": lambda _, a, **p: a.transpose(p["dimensions"] or range(a.ndim)).reshape(
        p["new_sizes"]
    ),
    "squeeze": lambda _, a, *, dimensions: a.squeeze(tuple(dimensions)),
    "transpose": lambda _, a, *, permutation: a.transpose(permutation),
    "rev": lambda _, a, *, dimensions: np.flip(a, tuple(dimensions)),
    "slice": lambda _, a, *, start_indices, limit_indices, strides: a[
        *map(slice, start_indices, limit_indices, strides or [1] * a.ndim)
    ],
    "pad": indexing.pad,
    "iota": lambda t, *, shape, dimension, **_: t.constant(np.indices(shape)[dimension]),
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update,
    "gather": indexing.gather,
    "scatter": _set,
    "sort": indexing.sort,
    "top_k": _top,
    "select_n": _plain(Algebra.choose),
    **dict.fromkeys(["copy", "stop_gradient", "name"], _plain(lambda _, a: a)),
    **dict.fromkeys(["device_put", "optimization_barrier"], _plain(lambda _, *a: list(a))),
}
"""Rules that only rearrange values, so that their results need no integer wrap-around."""

RULES: dict[str, Rule] = {
    **MOVES,
    **{name: _curve(name) for name in curves.CURVES},
    "add": _plain(Algebra.add),
    "add_any": _plain(Algebra.add),
    "sub": _plain(Algebra.subtract),
    "neg": _plain(Algebra.negate),
    "mul": _plain(Algebra.multiply),
    "div": _plain(Algebra.divide),
    "rem": _plain(lambda t, a, b: t.subtract(a, t.multiply(b, truncate(t, t.divide(a, b))))),
    "dot_general": indexing.dot,
    "square": _plain(lambda t, a: t.multiply(a, a)),
    "one_minus_square": _plain(lambda t, a: t.subtract(t.one, t.multiply(a, a))),
    **dict.fromkeys(["fma", "fmuladd"], _plain(lambda t, a, b, c: t.add(t.multiply(a, b), c))),
    "polynomial": _plain(_polynomial),
    "integer_pow": lambda t, a, *, y: t.whole_power(a, y),
    "pow": _plain(Algebra.power),
    "rsqrt": _plain(lambda t, a: t.divide(t.one, t.curve("sqrt", a))),
    "exp2": _plain(lambda t, a: t.power(t.constant(2.0), a)),
    "log2": _plain(lambda t, a: t.divide(t.curve("log", a), t.curve("log", t.constant(2.0)))),
    "sinpi": _of_half_turns("sin"),
    "cospi": _of_half_turns("cos"),
    "atanpi": _plain(lambda t, a: t.divide(t.curve("atan", a), t.constant(curves.PI))),
    "erfc": _plain(lambda t, a: t.subtract(t.one, t.curve("erf", a))),
    "tan": _plain(lambda t, a: t.divide(t.curve("sin", a), t.curve("cos", a))),
    "sinh": _plain(partial(_hyperbolic, combine=Algebra.subtract)),
    "cosh": _plain(partial(_hyperbolic, combine=Algebra.add)),
    "abs": _plain(Algebra.absolute),
    "max": _plain(Algebra.maximum),
    "min": _plain(Algebra.minimum),
    "clamp": _plain(Algebra.clamp),
    "sign": _plain(lambda t, a: t.subtract(t.less(t.zero, a), t.less(a, t.zero))),
    "floor": _staircase(np.floor, 0, 1),
    "ceil": _staircase(np.ceil, 1, 0),
    "round": _round,
    "reduce_precision": _reduce_precision,
    "truncate_mantissa": lambda t, a, *, bits: t.elementwise(
        jumps.reduce_precision, a, settings=(11, bits, np.trunc)
    ),
    **dict.fromkeys(["lt", "lt_to"], _plain(Algebra.less)),
    **dict.fromkeys(["le", "le_to"], _plain(Algebra.at_most)),
    "eq": _plain(Algebra.equal),
    "gt": _plain(lambda t, a, b: t.less(b, a)),
    "ge": _plain(lambda t, a, b: t.at_most(b, a)),
    "ne": _plain(lambda t, a, b: t.opposite(t.equal(a, b))),
    "is_finite": _plain(lambda t, a: t.less(t.absolute(a), t.constant(np.inf))),
    "reduce_sum": _reduction(Algebra.add, 0),
    "reduce_prod": _reduction(Algebra.multiply, 1),
    "reduce_max": _reduction(Algebra.maximum, -np.inf),
    "reduce_min": _reduction(Algebra.minimum, np.inf),
    "argmax": lambda t, a, *, axes, **_: indexing.first_largest(t, a, *axes),
    "argmin": lambda t, a, *, axes, **_: indexing.first_largest(t, t.negate(a), *axes),
    "cumsum": _running(Algebra.add),
    "cumprod": _running(Algebra.multiply),
    "cummax": _running(Algebra.maximum),
    "cummin": _running(Algebra.minimum),
    "scatter-add": _scatter(Algebra.add),
    "scatter-sub": _scatter(Algebra.subtract),
    "scatter-mul": _scatter(Algebra.multiply),
    "scatter-max": _scatter(Algebra.maximum),
    "scatter-min": _scatter(Algebra.minimum),
}

INTEGER_RULES: dict[str, Rule] = {
    "div": _on_integers(lambda a, b: np.where(b != 0, (a - np.fmod(a, b)) // b, np.nan)),
    "rem": _on_integers(lambda a, b: np.where(b != 0, np.fmod(a, b), np.nan)),
    "and": _on_integers(np.bitwise_and),
    "or": _on_integers(np.bitwise_or),
    "xor": _on_integers(np.bitwise_xor),
    "not": _plain(lambda t, a: t.subtract(t.negate(a), t.one)),
    "shift_right_arithmetic": _on_integers(lambda a, b: np.where(b >= 0, a >> b, np.nan)),
    "shift_right_logical": _on_integers(lambda a, b: np.where((a | b) >= 0, a >> b, np.nan)),
    "shift_left": _plain(lambda t, a, b: t.multiply(a, t.elementwise(jumps.power_of_two, b))),
}
"""These take precedence where the result is an integer."""

BOOLEAN_RULES: dict[str, Rule] = {
    "not": _plain(Algebra.opposite),
    "and": _plain(Algebra.both),
    "or": _plain(Algebra.either),
    "xor": _plain(lambda t, a, b: t.where(a, t.opposite(b), b)),
    "reduce_and": _reduction(Algebra.both, 1),
    "reduce_or": _reduction(Algebra.either, 0),
    "dot_general": lambda t, a, b, **p: t.less(t.constant(0.5), indexing.dot(t, a, b, **p)),
}
"""These take precedence where the result is a boolean."""
