"""An objective on every pair of two grids, in tiles, so that memory does not grow with them."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt.runtime.arguments import Floats, Indices
from jaxadapt.runtime.clock import out_of_time
from jaxadapt.runtime.devices import map_calls, power_of_two
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.progress import progress
from jaxadapt.solvers.objective import TwoStages, as_fault
from jaxadapt.solvers.sampling import Grid, Maxima

_CPU_TILE = 2**14
"""Numbers in a tile's widest array. A CPU wants them in cache, an accelerator wants many."""
_ACCELERATOR_TILE = 2**24
_FEWEST_PAIRS = 256
"""Matrix products need this many, so a wide kernel gets them unless it is very wide."""
_TILES_IN_A_CALL = 256
_NUMBERS_IN_A_CALL = 2**20


@dataclass(frozen=True)
class Tiling:
    """How many outer and inner points a tile has, and how many inner tiles one call can take."""

    outer: int
    inner: int
    tiles: int

    @classmethod
    def of(cls, stages: TwoStages, outer: int, inner: int, platform: str) -> "Tiling":
        """Sizes are powers of two, so that grids of about one size share their compiled code."""
        width, outer_width, inner_width = map(power_of_two, stages.footprint)
        pairs = (_CPU_TILE if platform == "cpu" else _ACCELERATOR_TILE) // width
        pairs = max(pairs, min(_FEWEST_PAIRS, _ACCELERATOR_TILE // 4 // width), 1)
        # Few inner points and many outer ones: a narrow slab of inputs leaves most gadgets idle.
        most = max(pairs // min(power_of_two(inner), 32), min(pairs, 32))
        outer = 1 if outer < 8 else min(power_of_two(outer), most, 2**12)
        # What reads only one point of a pair may be far wider than what the pair needs.
        outer = min(outer, max(_ACCELERATOR_TILE // outer_width, 1))
        inner = min(pairs // outer, max(pairs // 8, 256), power_of_two(inner))
        inner = min(inner, max(_ACCELERATOR_TILE // inner_width, 1))
        tiles = _NUMBERS_IN_A_CALL // (inner * max(stages.inner.dim, 1))
        return cls(outer, inner, min(max(tiles, 1), _TILES_IN_A_CALL))


class Peaks(NamedTuple):
    """Outer points, each with its best inner one, as positions in their grids."""

    values: Floats
    outer: Indices
    inner: Indices


def best_pairs(
    stages: TwoStages,
    outer: Grid,
    inner: Grid,
    keep: int,
    precision: Precision,
    *,
    per_outer: Floats | None = None,
    tile_for: int | None = None,
    distinct: bool = False,
) -> Maxima:
    """The `keep` highest pairs, best first. It stops at the first fault, or when time runs out.

    `per_outer` is raised in place to each outer point's highest value. Tiles are sized for
    `tile_for` outer points, so that several grids can share their compiled code. With
    `distinct`, no two pairs have the same outer point.
    """
    kept = Peaks(np.zeros(0), np.zeros(0, np.int64), np.zeros(0, np.int64))
    for peaks in _stream(stages, outer, inner, tile_for or outer.count, precision):
        if per_outer is not None:
            per_outer[peaks.outer] = np.maximum(per_outer[peaks.outer], peaks.values)
        if len(kept.values) == keep and peaks.values.max() < kept.values[-1]:
            continue
        merged = jax.tree.map(np.append, kept, peaks)
        # Ties go to the earliest pair, so the answer does not depend on tiles or devices.
        order = np.lexsort((merged.inner, merged.outer, -merged.values))
        if distinct:
            order = order[np.sort(np.unique(merged.outer[order], return_index=True)[1])]
        kept = jax.tree.map(itemgetter(order[:keep]), merged)
        if kept.values[0] == np.inf:
            break
    return Maxima(np.hstack([outer.at(kept.outer), inner.at(kept.inner)]), kept.values)


def _stream(
    stages: TwoStages, outer: Grid, inner: Grid, tile_for: int, precision: Precision
) -> Iterator[Peaks]:
    tiling = Tiling.of(stages, tile_for, inner.count, precision.device.platform)
    firsts = range(0, outer.count, tiling.outer)
    starts = range(0, inner.count, tiling.tiles * tiling.inner)

    def calls() -> Iterator[tuple[Any, ...]]:
        for start in starts:
            filled = min(tiling.tiles, -(-(inner.count - start) // tiling.inner))
            tiles = np.zeros((tiling.tiles, tiling.inner, stages.inner.dim))
            rows = inner.rows(start, start + filled * tiling.inner)
            tiles[:filled] = rows.reshape(tiles[:filled].shape)
            for first in firsts:
                if (start or first) and out_of_time():
                    return
                yield outer.rows(first, first + tiling.outer), tiles, np.int32(filled)

    corners = ((first, start) for start in starts for first in firsts)
    results = map_calls(best_inner, stages, calls(), precision)
    total = len(starts) * len(firsts)
    for (values, where), (first, start) in zip(
        progress(results, "sweep", total), corners, strict=False
    ):
        real = min(tiling.outer, outer.count - first)
        yield Peaks(values[:real], first + np.arange(real), start + where[:real].astype(np.int64))


def best_inner(
    stages: TwoStages, outer_rows: Array, inner_tiles: Array, filled: Array
) -> tuple[Array, Array]:
    """Each outer point's highest value on the first `filled` tiles, and where it first has it."""
    prepared, sound = stages.prepare(stages.outer.point(outer_rows), len(outer_rows))
    shape = (inner_tiles.shape[1], len(outer_rows))

    def values_on(tile: Array) -> Array:
        values = stages.values(prepared, stages.inner.point(inner_tiles[tile]))
        return jnp.broadcast_to(as_fault(values), shape)

    def recorded(tile: Array, values: Array, highest: Array, where: Array) -> tuple[Array, Array]:
        """Elementwise; reducing once at the end is much cheaper than in every tile."""
        return jnp.maximum(values, highest), jnp.where(values > highest, tile, where)

    def visit(tile: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # Values are recorded a step late. Otherwise XLA computes them once for each of their uses.
        return values_on(tile), *recorded(tile - 1, *state)

    start = jnp.full(shape, -jnp.inf), jnp.full(shape, -jnp.inf), jnp.zeros(shape, jnp.int32)
    highest, where = recorded(filled - 1, *jax.lax.fori_loop(jnp.int32(0), filled, visit, start))
    best = highest.max(axis=0)
    index = where * shape[0] + jnp.arange(shape[0], dtype=jnp.int32)[:, None]
    first = jnp.where(highest == best, index, 2**31 - 1).min(axis=0)
    return jnp.where(sound, best, jnp.inf), first
