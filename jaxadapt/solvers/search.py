"""Global maximisation over a region."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxadapt.core.spaces import Region, widths
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.devices import map_calls, tiles
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.progress import progress
from jaxadapt.solvers.sampling import Grid

KINDS = 8
_FINEST = 1e-9
"""The shortest move, as a share of the region's width."""


def propose(
    region: Region, rows: Floats, anchors: Floats, repeats: int, rng: np.random.Generator
) -> Floats:
    """`KINDS * repeats` neighbours of each of `rows`, which come best first, on a new first axis.

    `anchors` holds where each row was a while ago.
    """
    count, dim = rows.shape
    shape, width = (repeats, count, dim), region.upper - region.lower
    free = np.flatnonzero(width > 0)

    def lengths(shortest: float, longest: float) -> Floats:
        return np.exp(rng.uniform(np.log(shortest), np.log(longest), (repeats, count, 1)))

    def one_axis() -> np.ndarray:
        return np.asarray(np.arange(dim) == rng.choice(free, (repeats, count, 1)))

    def others() -> Floats:
        """Other rows, more often the better ones."""
        ranks = (rng.random((repeats, count)) ** 2 * count).astype(int)
        return np.asarray(rows[ranks])

    def jitter(scale: Floats) -> Floats:
        return scale * width * rng.uniform(-1, 1, shape)

    # A fifth of the draws land on a face, where maxima like to sit.
    anywhere = region.from_unit(np.clip(rng.uniform(-0.125, 1.125, shape), 0, 1))
    nudge = jitter(lengths(_FINEST, 0.5))
    if region.integer.any():
        nudge = np.where(region.integer, np.sign(nudge) * np.ceil(abs(nudge)), nudge)
    travelled = rows - anchors
    pace = np.maximum(abs(travelled[:, free] / width[free]).max(axis=1, keepdims=True), _FINEST)
    proposals = [
        rows + jitter(lengths(_FINEST, 0.5)),
        rows + jitter(pace * lengths(0.03, 3)),
        rows + nudge * one_axis(),
        np.where(one_axis(), anywhere, rows),
        np.where(rng.random(shape) < lengths(0.5 / len(free), 0.5), others(), rows),
        # Rows on one ridge differ along it, and a row that has moved knows where it leads.
        rows + lengths(1e-3, 1.5) * (others() - others()),
        rows + lengths(0.1, 1.5) * (others() - rows),
        rows + lengths(0.1, 30) * travelled,
    ]
    return region.nearest(np.concatenate(proposals))


def leaps_from(region: Region, rows: Floats, rng: np.random.Generator) -> Floats:
    """As many points as `rows`, each a long step from one of the best few."""
    count, width = len(rows), region.upper - region.lower
    leaders = rows[(rng.random(count) ** 3 * count).astype(int)]
    # Peaks often repeat, so the step between two of them leads to a third.
    repeated = rows[rng.integers(count, size=count)] - rows[rng.integers(count, size=count)]
    fresh = 10 ** rng.uniform(-1.6, -0.6, (count, 1)) * width * rng.normal(size=rows.shape)
    return region.nearest(leaders + np.where(rng.random((count, 1)) < 0.3, repeated, fresh))


Objective = Callable[[Any], Any]
"""A pytree that maps a row to a scalar, such as a `jax.tree_util.Partial`."""

_RATE_DECAY = 1e-3
"""Over one climb, the step shrinks by this factor."""


@dataclass(frozen=True, eq=False)
class Landscape:
    """Rows go to the devices in batches of fixed sizes, so each function compiles once."""

    objective: Objective
    region: Region
    precision: Precision
    value_batch: int
    climb_batch: int

    def values(self, rows: Floats) -> Floats:
        batches = ((batch,) for batch in tiles(rows, self.value_batch))
        results = map_calls(_values, self.objective, batches, self.precision)
        return np.concatenate(list(results), dtype=np.float64)[: len(rows)]

    @cached_property
    def smooth(self) -> bool:
        """Whether there is a gradient to climb."""
        region = self.region
        if not (region.lower < region.upper)[~region.integer].any():
            return False
        try:
            self.climb(region.lower[None], np.zeros(1), steps=0)
        except (ValueError, NotImplementedError):  # a while loop or a callback has no reverse mode
            return False
        return True

    def climb(self, rows: Floats, rates: Floats, steps: int) -> tuple[Floats, Floats]:
        """The best row that Adam visits from each start, and its value.

        `rates` are the first steps, as shares of the region's width.
        """
        size, shared = self.climb_batch, (self.objective, self.region)
        batches = zip(tiles(rows, size), tiles(rates, size), strict=True)
        calls = ((*batch, np.int32(steps)) for batch in batches)
        parts = zip(*map_calls(_climb, shared, calls, self.precision), strict=True)
        best, values = (np.concatenate(part, dtype=np.float64)[: len(rows)] for part in parts)
        return self.region.nearest(best), values


def _values(objective: Objective, rows: Any) -> Any:
    values = jax.vmap(objective)(rows)
    return jnp.where(values == values, values, -jnp.inf)


def _climb(shared: tuple[Objective, Region], rows: Any, rates: Any, steps: Any) -> tuple[Any, Any]:
    objective, region = shared
    width = widths(region)
    adam = optax.scale_by_adam(b1=0.7, b2=0.9)

    def step(index: Any, state: Any) -> Any:
        rows, moments, best, record = state
        values, slopes = jax.vmap(jax.value_and_grad(objective))(rows)
        better = values > record
        best, record = jnp.where(better[:, None], rows, best), jnp.where(better, values, record)
        # Only the direction counts, so an error of 1e-12 climbs as one of 1 does.
        slopes = jnp.where(jnp.isfinite(slopes), slopes, 0) * width
        slopes /= jnp.maximum(abs(slopes).max(axis=1, keepdims=True), np.finfo(rows.dtype).tiny)
        direction, moments = adam.update(slopes, moments)
        rate = rates[:, None] * _RATE_DECAY ** (index.astype(rows.dtype) / steps)
        rows = jnp.clip(rows + rate * width * direction, region.lower, region.upper)
        return rows, moments, best, record

    start = rows, adam.init(rows), rows, jnp.full(len(rows), -jnp.inf)
    _, _, best, record = jax.lax.fori_loop(jnp.int32(0), steps, step, start)
    return best, record


_SCATTER = 2**18
_STARTS = 768
_SURVIVORS = 64
_CLIMB_STEPS = 16
_STEP_EXPONENTS = (-2.5, -0.5), (-4.5, -2.0)
_REPEATS = 4
_ROUNDS_BETWEEN_CLIMBS = 5
_MAX_ROUNDS = 400
_PATIENCE = 12
"""Stop after this many rounds without a gain, and one more for each dimension."""
_GAIN = 1e-6
_CHEAP_WORK = 2**10
"""An objective that costs more than this gets fewer points, down to a sixteenth."""
_NUMBERS_IN_A_SCATTER = 2**21


class Maxima(NamedTuple):
    """Rows and their values."""

    rows: Floats
    values: Floats

    @classmethod
    def best(cls, rows: Floats, values: Floats, count: int) -> "Maxima":
        return cls(rows, values).at(np.argsort(-values, kind="stable")[:count])

    def at(self, positions: np.ndarray) -> "Maxima":
        return Maxima(self.rows[positions], self.values[positions])

    def joined(self, other: "Maxima") -> "Maxima":
        return Maxima(*map(np.concatenate, zip(self, other, strict=True)))


def maximise(
    objective: Objective,
    region: Region,
    *,
    seed: int = 0,
    starts: Floats | None = None,
    work: int = 0,
    noise: float = 0.0,
    precision: Precision | None = None,
) -> Maxima:
    """The highest points of `objective` that a search finds, best first. Infinity ends it.

    `starts` are rows known to be promising, and `work` the rough cost of one evaluation.
    Values up to `noise` are rounding, which has no gradient worth compiling.
    """
    thrift = 1 << min((work // _CHEAP_WORK).bit_length(), 4)
    survivors = max(_SURVIVORS // thrift, 16)
    repeats = max(_REPEATS * _SURVIVORS // thrift // survivors, 1)
    precision = precision or Precision.choose(np.float64)
    land = Landscape(objective, region, precision, KINDS * repeats * survivors, 2 * survivors)
    rng = np.random.default_rng(seed)

    points = min(_SCATTER // thrift, max(_NUMBERS_IN_A_SCATTER // max(region.dim, 1), _STARTS))
    grid = Grid.spread(region, points, seed)
    rows = grid.all_rows()
    found = Maxima(rows, land.values(rows))
    if grid.complete or found.values.max() == np.inf:
        return Maxima.best(*found, survivors)

    # The foot of a narrow peak is lower than a broad hill, but steeper, so the steepest rows stay.
    steep = _steepest(land, found, survivors // 4, rng)
    found = _promising(found, _STARTS // thrift, rng)
    if starts is not None:
        found = Maxima(starts, land.values(starts)).joined(found)
    if abs(found.values).max() > noise and land.smooth:
        found = _climbed(land, found, rng)
    found = _distinct_best(found, region, survivors - len(steep.rows)).joined(steep)
    return _refined(land, Maxima.best(*found, survivors), repeats, noise, rng)


def _steepest(land: Landscape, found: Maxima, count: int, rng: np.random.Generator) -> Maxima:
    region, shift = land.region, 1e-7 if land.precision.dtype == np.float64 else 1e-4
    step = shift * (region.upper - region.lower) * rng.uniform(-1, 1, region.dim) * ~region.integer
    shifted = land.values(np.clip(found.rows + step, region.lower, region.upper))
    with np.errstate(invalid="ignore"):
        return found.at(np.argpartition(-abs(shifted - found.values), count)[:count])


def _promising(found: Maxima, count: int, rng: np.random.Generator) -> Maxima:
    """The highest rows of a scatter, the highest of each of its slabs, and some at random."""
    share, values = count // 3, found.values
    slab = len(values) // share
    leaders = values[: share * slab].reshape(share, slab).argmax(axis=1) + slab * np.arange(share)
    highest = np.argpartition(-values, share)[:share]
    return found.at(np.unique([highest, leaders, rng.integers(len(values), size=share)]))


def _climbed(land: Landscape, found: Maxima, rng: np.random.Generator) -> Maxima:
    """Peaks come in all widths, so each row climbs with long steps and again with short ones."""
    for shortest, longest in _STEP_EXPONENTS:
        rates = 10 ** rng.uniform(shortest, longest, len(found.rows))
        rows, values = land.climb(found.rows, rates, _CLIMB_STEPS)
        better = (values > found.values)[:, None]
        found = Maxima(np.where(better, rows, found.rows), np.maximum(values, found.values))
    return found


def _distinct_best(found: Maxima, region: Region, count: int) -> Maxima:
    """The best rows, with those of one neighbourhood, and of one plateau, counted once."""
    rows, values = Maxima.best(*found, len(found.rows))
    width = np.where(region.upper > region.lower, region.upper - region.lower, 1)
    cells = np.floor((rows - region.lower) / width * 16)
    repeated = np.ones(len(rows), bool)
    repeated[np.unique(cells, axis=0, return_index=True)[1]] = False
    repeated[1:] |= values[1:] == values[:-1]
    chosen = np.sort(np.argsort(repeated, kind="stable")[:count])
    return Maxima(rows[chosen], values[chosen])


def _refined(
    land: Landscape, found: Maxima, repeats: int, noise: float, rng: np.random.Generator
) -> Maxima:
    """Let each row take its best proposal, and climb now and then, until the record stands."""
    region, (rows, values) = land.region, found
    anchors, members = rows, np.arange(len(rows))
    records: deque[float] = deque(maxlen=_PATIENCE + min(region.dim, 32))
    for round_number in progress(range(1, _MAX_ROUNDS + 1), "search"):
        records.append(values[0])
        stalled = values[0] <= records[0] + _GAIN * abs(values[0]) + noise
        if (stalled and len(records) == records.maxlen) or values[0] == np.inf:
            break
        proposals = propose(region, rows, anchors, repeats, rng)
        scores = land.values(proposals.reshape(-1, region.dim)).reshape(proposals.shape[:2])
        pick = scores.argmax(axis=0)
        moved = (scores[pick, members] >= values)[:, None]  # a tie moves, to cross plateaus
        anchors = np.where(moved, (anchors + rows) / 2, anchors)
        rows = np.where(moved, proposals[pick, members], rows)
        values = np.maximum(values, scores[pick, members])
        if round_number % _ROUNDS_BETWEEN_CLIMBS == 0 and abs(values).max() > noise and land.smooth:
            rows, values = _hopped(land, Maxima(rows, values), rng)
        order = np.argsort(-values, kind="stable")
        rows, values, anchors = rows[order], values[order], anchors[order]
    return Maxima(rows, values)


def _hopped(land: Landscape, found: Maxima, rng: np.random.Generator) -> Maxima:
    """Climb from each row, and from a point near the best ones that may replace it.

    A jump to another basin rarely lands on its peak, so it is judged only after a climb.
    """
    count, leaps = len(found.rows), leaps_from(land.region, found.rows, rng)
    both = _climbed(land, found.joined(Maxima(leaps, np.full(len(leaps), -np.inf))), rng)
    # The lower half keeps its own rows, which may be on the way up a narrow peak.
    leaders = _distinct_best(
        both.at(np.r_[: count // 2, count : 2 * count]), land.region, count // 2
    )
    return leaders.joined(both.at(np.arange(count // 2, count)))
