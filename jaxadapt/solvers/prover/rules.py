"""What each JAX primitive means, as a formula on a tape."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxadapt.solvers.prover.algebra import Algebra, Combine
from jaxadapt.solvers.prover.enclosures import discrete, smooth
from jaxadapt.solvers.prover.enclosures.intervals import SMALLEST, Interval
from jaxadapt.solvers.prover.tape import Cells

_CLIP = jax.lax.GatherScatterMode.CLIP


def broadcast(_: Algebra, a: Cells, *, shape: Any, broadcast_dimensions: Any, **__: Any) -> Cells:
    sizes = dict(zip(broadcast_dimensions, a.shape, strict=True))
    order = np.argsort(broadcast_dimensions).tolist()
    spread = a.transpose(order).reshape([sizes.get(axis, 1) for axis in range(len(shape))])
    return np.broadcast_to(spread, shape)


def pad(_: Algebra, a: Cells, filler: Cells, *, padding_config: Any) -> Cells:
    for axis, (before, after, between) in enumerate(padding_config):
        rows = np.moveaxis(a, axis, 0)
        places = before + np.arange(len(rows)) * (between + 1)
        length = before + after + len(rows) + max(len(rows) - 1, 0) * between
        padded = np.full((length, *rows.shape[1:]), filler)
        kept = (places >= 0) & (places < length)
        padded[places[kept]] = rows[kept]
        a = np.moveaxis(padded, 0, axis)
    return a


def dot(
    t: Algebra, a: Cells, b: Cells, *, dimension_numbers: Any, precision: Any, **_: Any
) -> Cells:
    if isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        raise NoRuleError(f"a product by the algorithm {precision}")

    def stacked(x: Cells, summed: Any, batch: Any) -> tuple[Cells, list[int]]:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        sizes = [math.prod(x.shape[axis] for axis in group) for group in (batch, free, summed)]
        return x.transpose(*batch, *free, *summed).reshape(sizes), [x.shape[axis] for axis in free]

    summed, batch = dimension_numbers
    (left, rows), (right, columns) = map(stacked, (a, b), summed, batch)
    products = [t.matmul(x, y.T) for x, y in zip(left, right, strict=True)]
    return np.array(products, np.intp).reshape([a.shape[i] for i in batch[0]] + rows + columns)


def dynamic_slice(t: Algebra, a: Cells, *starts: Cells, slice_sizes: Any) -> Cells:
    offsets = np.indices(slice_sizes, np.intp)
    return _read(t, a, _positions(t, a.shape, dict(enumerate(starts)), offsets, slice_sizes))


def dynamic_update(t: Algebra, a: Cells, new: Cells, *starts: Cells) -> Cells:
    offsets = np.indices(new.shape, np.intp)
    positions = _positions(t, a.shape, dict(enumerate(starts)), offsets, new.shape)
    return _write(t, a, positions, new, lambda _, value: value)


def gather(
    t: Algebra, a: Cells, indices: Cells, *, dimension_numbers: Any, slice_sizes: Any, **rest: Any
) -> Cells:
    windows, dropped, indexed, *batches = dimension_numbers
    kept = [size for axis, size in enumerate(slice_sizes) if axis not in (*dropped, *batches[0])]
    shape = list(indices.shape[:-1])
    for axis, size in zip(windows, kept, strict=True):
        shape.insert(axis, size)
    starts, offsets = _windows(a.ndim, indices, shape, windows, dropped, indexed, *batches)
    found = _read(t, a, _positions(t, a.shape, starts, offsets, slice_sizes))
    if rest["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        return found
    return t.where(_inside(t, a.shape, starts, slice_sizes), found, t.constant(rest["fill_value"]))


def scatter(
    t: Algebra, combine: Combine, a: Cells, indices: Cells, new: Cells, **params: Any
) -> Cells:
    windows, dropped, indexed, *batches = params["dimension_numbers"]
    starts, offsets = _windows(a.ndim, indices, new.shape, windows, dropped, indexed, *batches)
    spanned = iter(new.shape[axis] for axis in windows)
    sizes = [1 if axis in (*dropped, *batches[0]) else next(spanned) for axis in range(a.ndim)]
    positions = _positions(t, a.shape, starts, offsets, sizes)
    if params["mode"] != _CLIP:
        positions = t.where(_inside(t, a.shape, starts, sizes), positions, t.constant(-1))
    return _write(t, a, positions, new, combine)


def sort(t: Algebra, *arrays: Cells, dimension: int, num_keys: int, **_: Any) -> list[Cells]:
    """Odd-even transposition, which is stable. Values alone need only `minimum` and `maximum`."""
    keys = t.value(np.array(arrays[:num_keys]))
    if (keys.lo == keys.hi).all():
        order = np.lexsort(keys.lo[::-1], axis=dimension)
        return [np.take_along_axis(array, order, dimension) for array in arrays]
    rows = np.moveaxis(np.array(arrays), dimension + 1, 1).copy()
    count = rows.shape[1]
    for turn in range(count):
        left, right = rows[:, turn % 2 : count - 1 : 2], rows[:, turn % 2 + 1 :: 2]
        swap = t.zero
        for a, b in zip(left[:num_keys][::-1], right[:num_keys][::-1], strict=True):
            swap = t.less(b, a) if swap is t.zero else t.where(t.equal(a, b), swap, t.less(b, a))
        for a, b in zip(left, right, strict=True):
            a[:], b[:] = t.where(swap, b, a), t.where(swap, a, b)
    return list(np.moveaxis(rows, 1, dimension + 1))


def first_largest(t: Algebra, a: Cells, axis: int) -> Cells:
    """`argmax`, as a tournament between neighbours."""
    a = np.moveaxis(a, axis, 0)
    index = t.constant(np.indices(a.shape)[0])
    while paired := len(a) // 2 * 2:
        later = t.less(a[:paired:2], a[1:paired:2])
        a, index = (
            np.concatenate([t.where(later, x[1:paired:2], x[:paired:2]), x[paired:]])
            for x in (a, index)
        )
    return index[0, ...]


def _windows(
    ndim: int, indices: Cells, shape: Sequence[int], *numbers: Sequence[int]
) -> tuple[dict[int, Cells], Any]:
    """For each element gathered or scattered, its window's start and its offset in the window."""
    windows, dropped, indexed, operand_batches, index_batches = numbers
    grid = np.indices(shape, np.intp)
    entry = [grid[axis] for axis in range(len(shape)) if axis not in windows]
    offsets = np.zeros((ndim, *shape), np.intp)
    offsets[[a for a in range(ndim) if a not in (*dropped, *operand_batches)]] = grid[list(windows)]
    for axis, source in zip(operand_batches, index_batches, strict=True):
        offsets[axis] = entry[source]
    return {axis: indices[*entry, n] for n, axis in enumerate(indexed)}, offsets


def _positions(t: Algebra, shape: Any, starts: dict[int, Cells], offsets: Any, sizes: Any) -> Cells:
    """Flat positions, with each window moved inside the array as XLA does."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    positions = t.constant(np.tensordot(np.array(strides, np.intp), offsets, 1))
    for axis, start in starts.items():
        if room := shape[axis] - sizes[axis]:
            start = t.clamp(t.zero, start, t.constant(room))
            positions = t.add(positions, t.times(start, strides[axis]))
    return t.elementwise(discrete.wrap, positions, settings=(0, 2**53))


def _inside(t: Algebra, shape: Any, starts: dict[int, Cells], sizes: Any) -> Cells:
    inside = t.one
    for axis, start in starts.items():
        last = t.constant(shape[axis] - sizes[axis])
        inside = t.both(inside, t.both(t.at_most(t.zero, start), t.at_most(start, last)))
    return inside


def _read(t: Algebra, a: Cells, positions: Cells) -> Cells:
    known = t.value(positions)
    if (known.lo == known.hi).all():
        return a.ravel()[known.lo.astype(int)]
    return t.apply(discrete.look_up, [a, positions], positions.size).reshape(positions.shape)


def _write(t: Algebra, a: Cells, positions: Cells, new: Cells, combine: Combine) -> Cells:
    """Updates land in order. One at position -1 is dropped."""
    result, known, new = a.flatten(), t.value(positions.ravel()), new.ravel()
    if (known.lo == known.hi).all():
        places, new = known.lo[known.lo >= 0].astype(int), new[known.lo >= 0]
        while len(places):
            targets, first = np.unique(places, return_index=True)
            result[targets] = combine(result[targets], new[first])
            places, new = np.delete(places, first), np.delete(new, first)
    else:
        every = t.constant(np.arange(a.size))
        for position, value in zip(positions.ravel(), new, strict=True):
            result = t.where(t.equal(every, position), combine(result, value), result)
    return result.reshape(a.shape)


Rule = Callable[..., Any]
"""`rule(tape, *operands, **the primitive's parameters)` gives the cells of the result."""


class NoRuleError(TypeError):
    """The family or the learner uses something that `certify` cannot bound.

    The message names the operation. The manual's page on certifying lists those that are covered.

    >>> import jaxadapt as ja
    >>> ja.maximize(jax.lax.lgamma, ja.Box(1, 2), prove=True)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    jaxadapt.solvers.prover.rules.NoRuleError: certify has no rule for `lgamma`. ...
    """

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
    return _plain(lambda t, a: t.elementwise(discrete.staircase, a, settings=settings))


def _on_integers(function: Callable[[Any, Any], Any]) -> Rule:
    return _plain(
        lambda t, a, b: t.elementwise(discrete.integer_function, a, b, settings=(function,))
    )


def _reduction(combine: Rule, empty: float) -> Rule:
    return lambda t, a, *, axes, **_: t.reduce(partial(combine, t), a, axes, empty)


def _running(combine: Rule) -> Rule:
    return lambda t, a, *, axis, reverse: t.accumulate(partial(combine, t), a, axis, reverse)


def _scatter(combine: Rule) -> Rule:
    return lambda t, *operands, **p: scatter(t, partial(combine, t), *operands, **p)


def _set(t: Algebra, *operands: Cells, update_jaxpr: Any, **params: Any) -> Cells:
    if update_jaxpr is not None and update_jaxpr.outvars[0] is not update_jaxpr.invars[1]:
        raise NoRuleError("`scatter` with a function to apply")
    return scatter(t, lambda _, new: new, *operands, **params)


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
    return _plain(lambda t, a: t.curve(name, t.times(a, smooth.PI)))


def _reduce_precision(t: Algebra, a: Cells, *, exponent_bits: int, mantissa_bits: int) -> Cells:
    if not mantissa_bits:  # XLA then breaks ties by the exponent
        raise NoRuleError("`reduce_precision` to no mantissa")
    return t.rounded(a, exponent_bits, mantissa_bits)


def _top(t: Algebra, a: Cells, *, k: int, axis: int = -1, **__: Any) -> list[Cells]:
    axis %= a.ndim
    order = t.constant(np.indices(a.shape)[axis])
    (values,) = sort(t, t.negate(a), dimension=axis, num_keys=1)
    # XLA ranks -0.0 below 0.0 here, and enclosures do not know the sign of a zero.
    either_zero = t.constant(Interval(np.full(a.shape, -SMALLEST), np.full(a.shape, SMALLEST)))
    keys = t.where(t.equal(a, t.zero), either_zero, a)
    _, order = sort(t, t.negate(keys), order, dimension=axis, num_keys=1)
    return [t.negate(values.take(range(k), axis)), order.take(range(k), axis)]


truncate = _staircase(np.trunc, 1, 1)

MOVES: dict[str, Rule] = {
    "broadcast_in_dim": broadcast,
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
    "pad": pad,
    "iota": lambda t, *, shape, dimension, **_: t.constant(np.indices(shape)[dimension]),
    "dynamic_slice": dynamic_slice,
    "dynamic_update_slice": dynamic_update,
    "gather": gather,
    "scatter": _set,
    "sort": sort,
    "top_k": _top,
    "select_n": _plain(Algebra.choose),
    **dict.fromkeys(["copy", "stop_gradient", "name"], _plain(lambda _, a: a)),
    **dict.fromkeys(["device_put", "optimization_barrier"], _plain(lambda _, *a: list(a))),
}
"""Rules that only rearrange values, so that their results need no integer wrap-around."""

RULES: dict[str, Rule] = {
    **MOVES,
    **{name: _curve(name) for name in smooth.CURVES},
    "add": _plain(Algebra.add),
    "add_any": _plain(Algebra.add),
    "sub": _plain(Algebra.subtract),
    "neg": _plain(Algebra.negate),
    "mul": _plain(Algebra.multiply),
    "div": _plain(Algebra.divide),
    "rem": _plain(lambda t, a, b: t.subtract(a, t.multiply(b, truncate(t, t.divide(a, b))))),
    "dot_general": dot,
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
    "atanpi": _plain(lambda t, a: t.divide(t.curve("atan", a), t.constant(smooth.PI))),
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
        discrete.reduce_precision, a, settings=(11, bits, np.trunc)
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
    "argmax": lambda t, a, *, axes, **_: first_largest(t, a, *axes),
    "argmin": lambda t, a, *, axes, **_: first_largest(t, t.negate(a), *axes),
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
    "shift_left": _plain(lambda t, a, b: t.multiply(a, t.elementwise(discrete.power_of_two, b))),
}
"""These take precedence where the result is an integer."""

BOOLEAN_RULES: dict[str, Rule] = {
    "not": _plain(Algebra.opposite),
    "and": _plain(Algebra.both),
    "or": _plain(Algebra.either),
    "xor": _plain(lambda t, a, b: t.where(a, t.opposite(b), b)),
    "reduce_and": _reduction(Algebra.both, 1),
    "reduce_or": _reduction(Algebra.either, 0),
    "dot_general": lambda t, a, b, **p: t.less(t.constant(0.5), dot(t, a, b, **p)),
}
"""These take precedence where the result is a boolean."""
