"""Global maximisation: grids, multistart projected Adam, and an evolution strategy.

Rounds are proposed on the host and evaluated in batches, which keeps compilation short.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxadapt.core.spaces import Region, widths
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.clock import out_of_time, time_limit
from jaxadapt.runtime.devices import map_calls, tiles
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.progress import progress
from jaxadapt.solvers.grid import best_pairs
from jaxadapt.solvers.objective import Objective, Separable
from jaxadapt.solvers.sampling import Grid, Maxima, random_rows

NOISE_ULPS = 256
"""Plain rounding moves a value by no more."""
RUNNERS_UP = 8
MOVES = 8
"""The kinds of move that `propose` makes."""

Neighbours = Callable[[Floats, Floats], Maxima]
"""From a population's rows and where each was a while ago, to proposals on a new first axis."""

_PAIRS = 2**22
_ENUMERATED = 2**18
_EXHAUSTED = 2**24
_MOST_WORK = 2**35
_FEWEST = 64
_SCATTER = 2**18
_STARTS = 768
_SURVIVORS = 64
_CLIMB_STEPS = 16
_STEP_EXPONENTS = (-2.5, -0.5), (-4.5, -2.0)
_REPEATS = 4
_MAX_ROUNDS = 400
_PATIENCE = 12
_CHEAP_WORK = 2**10
_NUMBERS_IN_A_SCATTER = 2**21
_RATE_DECAY = 1e-3
_FINEST = 1e-9
"""The shortest move, as a share of the region's width."""


class Found(NamedTuple):
    maxima: Maxima
    exhaustive: bool
    source: str
    """How they were found, in words."""


def sweep_and_search(
    objective: Separable,
    precision: Precision,
    *,
    seed: int,
    top: int = 1,
    reference: Objective | None = None,
) -> Found:
    found, swept = Maxima(np.zeros((0, objective.region.dim)), np.zeros(0)), 0
    if counts := _grid_counts(objective):
        stages, narrowest = objective.in_two_stages(), min(outer for outer, _ in counts)
    for outer_count, inner_count in counts:
        outer = Grid.spread(stages.outer, outer_count, 2 * seed)
        inner = Grid.spread(stages.inner, inner_count, 2 * seed + 1)
        with time_limit(None) as clock:
            peaks = best_pairs(stages, outer, inner, max(32, top), precision, tile_for=narrowest)
        found, swept = found.joined(peaks), swept + outer.count * inner.count
        exhaustive = outer.complete and inner.complete and not clock.cut_short
        if exhaustive or clock.cut_short or peaks.values[0] == math.inf:
            return Found(found.best(), exhaustive, f"a grid of {swept:,} pairs")
    maxima = search(objective, precision, seed=seed, starts=found.rows, reference=reference)
    return Found(maxima, False, f"a grid of {swept:,} pairs and a search")


def _grid_counts(objective: Separable) -> list[tuple[int, int]]:
    tasks, inputs = (region.count for region in objective.factors)
    pairs = _PAIRS * (4 if objective.work <= 2**6 else 1)
    if tasks and inputs and tasks * inputs <= _EXHAUSTED:
        return [(tasks, inputs)]
    if tasks and tasks <= _ENUMERATED:
        detailed = min(4 * tasks, _MOST_WORK // objective.work_in_a_grid // tasks)
        return [(tasks, min(max(pairs // tasks, detailed, _FEWEST), 2**20))]
    if inputs and inputs <= _ENUMERATED:
        return [(min(max(pairs // inputs, _FEWEST), 2**16), inputs)]
    return [(math.isqrt(pairs), math.isqrt(pairs)), (_FEWEST, pairs // _FEWEST)]


def replayed_best(objective: Objective, found: Maxima, top: int) -> Maxima:
    """The `top` best of `found` by a float64 replay, which is what a result reports."""
    values: list[float] = []
    # At a jump, rounding may decide the side. Then a runner-up may hold where the first does not.
    for row, read in zip(found.rows[: top - 1 + RUNNERS_UP], found.values, strict=False):
        if len(values) >= top and read <= max(values) + 1e-9 * abs(max(values)):
            break
        values.append(objective.replay(row).value)
    return Maxima(objective.region.nearest(found.rows[: len(values)]), np.array(values)).best(top)


def search(
    objective: Objective,
    precision: Precision,
    *,
    seed: int,
    starts: Floats,
    reference: Objective | None = None,
) -> Maxima:
    region = objective.region
    thrift = 1 << min((objective.work // _CHEAP_WORK).bit_length(), 4)
    survivors = max(_SURVIVORS // thrift, 16)
    repeats = max(_REPEATS * _SURVIVORS // thrift // survivors, 1)
    land = _Landscape(objective, precision, MOVES * repeats * survivors, 2 * survivors)
    rng = np.random.default_rng(seed)

    points = min(_SCATTER // thrift, max(_NUMBERS_IN_A_SCATTER // max(region.dim, 1), _STARTS))
    grid = Grid.spread(region, points, seed)
    given = land.scored(starts) if len(starts) else Maxima(starts, np.zeros(0))
    found = land.scored(grid.all_rows())
    leader = given.joined(found).best(survivors)
    if grid.complete or leader.values[0] == np.inf or out_of_time():
        return leader
    scale = (reference or objective).replay(leader.rows[0]).scale
    noise = NOISE_ULPS * float(np.finfo(precision.dtype).eps) * scale

    # The foot of a narrow peak is lower than a broad hill, but steeper, so the steepest rows stay.
    steep = _steepest(land, found, survivors // 4, rng)
    found = given.joined(_promising(found, _STARTS // thrift, rng))
    if abs(found.values).max() > noise and not out_of_time() and land.smooth:
        found = _climbed(land, found, rng)
    found = _distinct_best(found, region, survivors - len(steep.rows)).joined(steep)

    def neighbours(rows: Floats, anchors: Floats) -> Maxima:
        return land.scored(propose(region, rows, anchors, repeats, rng))

    def restart(found: Maxima) -> Maxima:
        climbable = abs(found.values).max() > noise and land.smooth
        return _hopped(land, found, rng) if climbable else found

    patience = _PATIENCE + min(region.dim, 32)
    return evolve(found, neighbours, patience=patience, noise=noise, restart=restart)


def evolve(
    found: Maxima,
    neighbours: Neighbours,
    *,
    patience: int,
    noise: float = 0.0,
    gain: float = 1e-6,
    enough: float = math.inf,
    restart: Callable[[Maxima], Maxima] | None = None,
    restart_every: int = 5,
) -> Maxima:
    """A (1 + lambda) evolution strategy for each row of a population. The result is best first.

    It ends at a value of `enough`, or after `patience` rounds in which the record rose by no more
    than `noise` and the share `gain`. Now and then `restart` may replace rows.
    """
    rows, values = found.best()
    anchors, members = rows, np.arange(len(rows))
    records: deque[float] = deque(maxlen=patience)
    for round_number in progress(range(1, _MAX_ROUNDS + 1), "search"):
        records.append(values[0])
        stalled = values[0] <= records[0] + gain * abs(values[0]) + noise
        if (stalled and len(records) == patience) or values[0] >= enough or out_of_time():
            break
        proposals, scores = neighbours(rows, anchors)
        pick = scores.argmax(axis=0)
        moved = (scores[pick, members] >= values)[:, None]  # a tie moves, to cross plateaus
        anchors = np.where(moved, (anchors + rows) / 2, anchors)
        rows = np.where(moved, proposals[pick, members], rows)
        values = np.maximum(values, scores[pick, members])
        if restart and round_number % restart_every == 0 and not out_of_time():
            rows, values = restart(Maxima(rows, values))
        order = np.argsort(-values, kind="stable")
        rows, values, anchors = rows[order], values[order], anchors[order]
    return Maxima(rows, values)


def propose(
    region: Region, rows: Floats, anchors: Floats, repeats: int, rng: np.random.Generator
) -> Floats:
    """`MOVES * repeats` neighbours of each of `rows`, which come best first, on a new first axis.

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

    anywhere = random_rows(region, rng, repeats, count)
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


@dataclass(frozen=True, eq=False)
class _Landscape:
    """Rows go to the devices in batches of fixed sizes, so each function compiles once."""

    objective: Objective
    precision: Precision
    value_batch: int
    climb_batch: int

    @cached_property
    def region(self) -> Region:
        return self.objective.region

    def scored(self, rows: Floats) -> Maxima:
        """Rows with any leading axes. Those that time does not allow for get minus infinity."""
        flat = rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])
        values = np.full(len(flat), -np.inf)
        done = np.concatenate(self._mapped(_values, zip(tiles(flat, self.value_batch))))
        values[: len(done)] = done[: len(flat)]
        return Maxima(rows, values.reshape(rows.shape[:-1]))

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

    def climb(self, rows: Floats, rates: Floats, steps: int) -> Maxima:
        """The best row that Adam visits from each start. `rates` are shares of the width."""
        batches = zip(tiles(rows, self.climb_batch), tiles(rates, self.climb_batch), strict=True)
        parts = self._mapped(_climb, ((*batch, np.int32(steps)) for batch in batches))
        ends, heights = (np.concatenate(part)[: len(rows)] for part in zip(*parts, strict=True))
        best, values = rows.copy(), np.full(len(rows), -np.inf)
        best[: len(ends)], values[: len(ends)] = ends, heights
        return Maxima(self.region.nearest(best), values)

    def _mapped(self, function: Callable[..., Any], calls: Any) -> list[Any]:
        """The results of the first call, and of as many more as time allows."""
        timely = takewhile(lambda call: not (call[0] and out_of_time()), enumerate(calls))
        return list(map_calls(function, self.objective, (c for _, c in timely), self.precision))


def _values(objective: Objective, rows: Array) -> Array:
    return jax.vmap(objective)(rows)


def _climb(objective: Objective, rows: Array, rates: Array, steps: Array) -> tuple[Array, Array]:
    region = objective.region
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


def _steepest(land: _Landscape, found: Maxima, count: int, rng: np.random.Generator) -> Maxima:
    region, shift = land.region, 1e-7 if land.precision.dtype == np.float64 else 1e-4
    step = shift * (region.upper - region.lower) * rng.uniform(-1, 1, region.dim) * ~region.integer
    shifted = land.scored(np.clip(found.rows + step, region.lower, region.upper)).values
    with np.errstate(invalid="ignore"):
        return found.at(np.argpartition(-abs(shifted - found.values), count)[:count])


def _promising(found: Maxima, count: int, rng: np.random.Generator) -> Maxima:
    """The highest rows of a scatter, the highest of each of its slabs, and some at random."""
    share, values = count // 3, found.values
    slab = len(values) // share
    leaders = values[: share * slab].reshape(share, slab).argmax(axis=1) + slab * np.arange(share)
    highest = np.argpartition(-values, share)[:share]
    return found.at(np.unique([highest, leaders, rng.integers(len(values), size=share)]))


def _climbed(land: _Landscape, found: Maxima, rng: np.random.Generator) -> Maxima:
    """Peaks come in all widths, so each row climbs with long steps and again with short ones."""
    for shortest, longest in _STEP_EXPONENTS:
        rates = 10 ** rng.uniform(shortest, longest, len(found.rows))
        rows, values = land.climb(found.rows, rates, _CLIMB_STEPS)
        better = (values > found.values)[:, None]
        found = Maxima(np.where(better, rows, found.rows), np.maximum(values, found.values))
    return found


def _distinct_best(found: Maxima, region: Region, count: int) -> Maxima:
    """The best rows, with those of one neighbourhood, and of one plateau, counted once."""
    rows, values = found.best()
    width = np.where(region.upper > region.lower, region.upper - region.lower, 1)
    cells = np.floor((rows - region.lower) / width * 16)
    repeated = np.ones(len(rows), bool)
    repeated[np.unique(cells, axis=0, return_index=True)[1]] = False
    repeated[1:] |= values[1:] == values[:-1]
    chosen = np.sort(np.argsort(repeated, kind="stable")[:count])
    return Maxima(rows[chosen], values[chosen])


def _hopped(land: _Landscape, found: Maxima, rng: np.random.Generator) -> Maxima:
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
