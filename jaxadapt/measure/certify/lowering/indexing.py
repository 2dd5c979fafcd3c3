"""Rules that move values about: by constant positions for free, by computed ones as look-ups."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxadapt.measure.certify.arithmetic import jumps
from jaxadapt.measure.certify.lowering.algebra import Algebra, Combine
from jaxadapt.measure.certify.tape import Cells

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


def dot(t: Algebra, a: Cells, b: Cells, *, dimension_numbers: Any, **_: Any) -> Cells:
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
    return t.elementwise(jumps.wrap, positions, settings=(0, 2**53))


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
    return t.apply(jumps.look_up, [a, positions], positions.size).reshape(positions.shape)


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
