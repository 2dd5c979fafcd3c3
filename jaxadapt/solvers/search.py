"""Global maximisation: basin hopping with projected Adam, grids, and an evolution strategy.

Gradients find the broad maxima of a trained model within a few hundred evaluations, so they come
first. Grids and a scatter then look for narrow ones, as far as the objective's cost allows. Rounds
are proposed on the host and evaluated in batches, which keeps compilation short.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxadapt.core.spaces import Region, per_width, widths
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.clock import out_of_time, time_limit
from jaxadapt.runtime.devices import map_calls, power_of_two, tiles
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.progress import progress
from jaxadapt.solvers.grid import best_pairs
from jaxadapt.solvers.objective import Objective, Separable
from jaxadapt.solvers.sampling import Grid, Maxima, random_rows

NOISE_ULPS = 256
"""Plain rounding moves a value by no more."""
RUNNERS_UP = 8
"""How many of the best rows a replay may try."""
MOVES = 8
"""The kinds of move that `propose` makes."""

_FEW_DIMENSIONS = 4
"""Up to this many real coordinates a grid resolves features; beyond, gradients do more."""
_GRID_PAIRS, _EXHAUSTIVE_PAIRS = 2**22, 2**24
_GRID_WORK = 2**36
"""What a grid may cost in few dimensions. In more it gets a sixteenth."""
_FEWEST_PAIRS = 2**18
"""A smaller grid is not worth its compilation."""
_ENUMERATED = 2**18
"""A finite outer or inner region up to this size is swept whole."""
_NARROW_SIDE = 64
_CHEAP_WORK = 2**10
"""Each doubling of an objective's cost past this halves the samples, down to a floor."""
_SCATTER, _STARTS, _POPULATION = 2**18, 768, 64
_NUMBERS_IN_A_SCATTER = 2**21
_GAIN = 1e-6
"""A record that rises by a smaller share has stalled."""
_NEW_PEAK = 1e-3
"""A rise by a smaller share is the same peak, which the last stage refines."""
_MAX_ROUNDS = 400
_FINEST = 1e-9
"""The shortest move, as a share of the region's width."""

Neighbours = Callable[[Floats, Floats], Maxima]
"""From a population's rows and where each was a while ago, to proposals on a new first axis."""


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
    """The highest rows found, best first; with `top`, distinct local maxima. A fault ends it.

    `reference` is the objective in float64, if it is in another precision itself.
    """
    grids, keep = _grid_counts(objective), max(32, top)

    def sides(counts: tuple[int, int]) -> tuple[Grid, Grid]:
        outer, inner = map(Grid.spread, objective.factors, counts, (2 * seed, 2 * seed + 1))
        return outer, inner

    if grids == [tuple(region.count for region in objective.factors)]:
        stages = objective.in_two_stages()
        with time_limit(None) as clock:
            peaks = best_pairs(stages, *sides(grids[0]), keep, precision, distinct=top > 1)
        peaks = peaks.best(max(int((peaks.values > objective.least).sum()), 1))
        return Found(peaks, not clock.cut_short, f"a grid of {math.prod(grids[0]):,} pairs")

    run, swept = _Search(objective, precision, seed, reference), 0
    run.hop()
    for outer, inner in map(sides, grids):
        if run.over:
            break
        stages, narrowest = objective.in_two_stages(), min(count for count, _ in grids)
        with time_limit(None) as clock:
            peaks = best_pairs(stages, outer, inner, keep, precision, tile_for=narrowest)
        run.found = run.found.joined(peaks)
        swept += 0 if clock.cut_short else outer.count * inner.count
    run.scatter_and_refine()
    source = f"a grid of {swept:,} pairs and a search" if swept else "a search"
    return Found(run.found.best() if top == 1 else run.local_maxima(top), False, source)


def search(objective: Objective, precision: Precision, *, seed: int, starts: Floats) -> Maxima:
    """The same without grids, and with rows that are known to be promising."""
    run = _Search(objective, precision, seed)
    run.found = run.scored(starts)
    run.hop()
    run.scatter_and_refine()
    return run.found.best()


def replayed_best(objective: Objective, found: Maxima, top: int) -> Maxima:
    """The `top` best of `found` by a float64 replay, which is what a result reports."""
    values: list[float] = []
    # At a jump, rounding may decide the side. Then a runner-up may hold where the first does not.
    for row, read in zip(found.rows[: top - 1 + RUNNERS_UP], found.values, strict=False):
        if len(values) >= top and read <= max(values) + 1e-9 * abs(max(values)):
            break
        values.append(objective.replay(row).value)
    return Maxima(objective.region.nearest(found.rows[: len(values)]), np.array(values)).best(top)


def _grid_counts(objective: Separable) -> list[tuple[int, int]]:
    """How many outer and inner points each grid has."""
    outer, inner = (region.count for region in objective.factors)
    if outer and inner and outer * inner <= _EXHAUSTIVE_PAIRS:
        return [(outer, inner)]
    few = _reals(objective.region) <= _FEW_DIMENSIONS
    affordable = _GRID_WORK // (1 if few else 16) // objective.work_in_a_grid
    pairs = _GRID_PAIRS * (4 if objective.work <= _CHEAP_WORK // 16 else 1)
    if (pairs := min(pairs, power_of_two(affordable + 1) // 2)) < _FEWEST_PAIRS:
        return []
    if outer and outer <= _ENUMERATED:
        # Many tasks tend to differ in fine detail, so they get as many inputs as is affordable.
        detailed = min(4 * outer, affordable // 2 // outer)
        return [(outer, min(max(pairs // outer, detailed, _NARROW_SIDE), 2**20))]
    if inner and inner <= _ENUMERATED:
        return [(min(max(pairs // inner, _NARROW_SIDE), 2**16), inner)]
    # A square grid suits few dimensions. One with many inner points sees what is narrow in them.
    narrow = _NARROW_SIDE, pairs // _NARROW_SIDE
    return [(math.isqrt(pairs), math.isqrt(pairs)), narrow] if few else [narrow]


def _reals(region: Region) -> int:
    return int(((region.lower < region.upper) & ~region.integer).sum())


class _Search:
    """The stages of one search. `found` holds the best rows so far.

    Rows go to the devices in batches of fixed sizes, so each function compiles once. When time runs
    out, the rows that were not reached get minus infinity.
    """

    def __init__(
        self,
        objective: Objective,
        precision: Precision,
        seed: int,
        reference: Objective | None = None,
    ) -> None:
        self.objective, self.reference = objective, reference or objective
        self.precision, self.region, self.seed = precision, objective.region, seed
        self.rng = np.random.default_rng(seed)
        self.cost = 1 << (objective.work // _CHEAP_WORK).bit_length()
        self.size = max(_POPULATION // self.cost, 16)
        self.repeats = max(4 * _POPULATION // self.cost // self.size, 1)
        self.found = Maxima(np.zeros((0, self.region.dim)), np.zeros(0))
        self.hopped = False
        self.noise = 0.0
        """Values up to this are rounding, which has no gradient worth compiling."""

    @property
    def over(self) -> bool:
        return bool(len(self.found.rows)) and (self.found.values.max() == np.inf or out_of_time())

    def hop(self) -> None:
        """Basin hopping: climb from points between the best maxima and random rows.

        The maxima of a model tend to lie at corners, where a gradient leads nowhere. A point drawn
        inwards keeps part of what made its corner high, and lets the climb choose the rest anew.
        """
        region, rng, count = self.region, self.rng, 2 * self.size
        found = self.scored(random_rows(region, rng, MOVES * self.repeats * self.size))
        self._keep(found)
        if self.over or (reals := _reals(region)) <= _FEW_DIMENSIONS or not self._climbable(found):
            return
        found = self._climb(found.best(count).rows, np.full(count, 0.3), 10, 0.2).best()
        records = deque[float](maxlen=min(reals, 24))
        for _ in progress(range(_MAX_ROUNDS), "basin hopping"):
            if _stalled(records, found.values[0], _NEW_PEAK, self.noise) or out_of_time():
                break
            leaders = found.rows[(rng.random(count) ** 2 * len(found.rows)).astype(int)]
            fresh = random_rows(region, rng, count)
            starts = region.nearest(leaders + rng.uniform(0.4, 1, (count, 1)) * (fresh - leaders))
            rates = rng.uniform(0.15, 0.35, count)
            starts[:2], rates[:2] = found.rows[0], 10 ** rng.uniform([-3.5, -2], [-2, -1])  # polish
            # One row for each orthant, or the variants of one maximum would crowd out the others.
            found = found.joined(self._climb(starts, rates, 16, 0.25))
            found = _distinct_best(found, region, 3 * count, cells=2)
        self.found, self.hopped = self.found.joined(found.best(count)), True

    def scatter_and_refine(self) -> None:
        """Climb from the best of many rows, then evolve a population until the record stands."""
        if self.over:
            return
        region, rng = self.region, self.rng
        fitting = max(_NUMBERS_IN_A_SCATTER // max(region.dim, 1), _STARTS)
        grid = Grid.spread(region, min(_SCATTER // min(self.cost, 64), fitting), self.seed)
        scatter = self.scored(grid.all_rows())
        self._keep(scatter)
        if grid.complete or self.over:
            return
        # The foot of a narrow peak is lower than a broad hill, but steeper, so steep rows stay.
        steep = self._steepest(scatter, self.size // 4)
        found = self.found.joined(_promising(scatter, _STARTS // min(self.cost, 16), rng))
        if self._climbable(found):
            found = self._climbed(found)
        found = _distinct_best(found, region, self.size - len(steep.rows)).joined(steep)

        def neighbours(rows: Floats, anchors: Floats) -> Maxima:
            return self.scored(propose(region, rows, anchors, self.repeats, rng))

        patience = 12 + min(region.dim, 8 if self.hopped else 32)
        found = evolve(found, neighbours, patience=patience, noise=self.noise, restart=self._leapt)
        self.found = found.joined(self.found)

    def local_maxima(self, count: int) -> Maxima:
        """Up to `count` rows, best first, each on a peak of its own."""
        region, best = self.region, self.found.best(1)
        found = self.found
        if not self.over:
            sample = self.scored(random_rows(region, self.rng, 64 * count + 1024))
            found = found.joined(_promising(sample, 6 * count + 96, self.rng))
            found = self._polished(_distinct_best(found, region, 8 * count + 128))
        found = best.joined(found.at(found.values > self.objective.least + self.noise)).best()
        peaks = found.at(slice(1))
        # The hill-valley test: two rows are on different peaks if the line between them dips.
        shares = np.geomspace(2**-7, 0.5, 5)
        shares = np.append(shares, 1 - shares[:-1])[:, None, None]
        while len(peaks.rows) < count and len(found.rows) > 1 and not self.over:
            peak, found = found.rows[0], found.at(slice(1, None))
            between = self.scored(region.nearest(peak + shares * (found.rows - peak))).values
            dips = (
                between.min(axis=0) < found.values - _NEW_PEAK / 10 * abs(found.values) - self.noise
            )
            found = found.at(dips | (found.rows != peak)[:, region.integer].any(axis=1))
            if not self.over:
                peaks = peaks.joined(found.at(slice(1)))
        return peaks

    def scored(self, rows: Floats) -> Maxima:
        """Rows with any leading axes, and their values."""
        flat = rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])
        batches = zip(tiles(flat, MOVES * self.repeats * self.size))
        done, values = np.concatenate(self._mapped(_values, batches)), np.full(len(flat), -np.inf)
        values[: len(done)] = done[: len(flat)]
        return Maxima(rows, values.reshape(rows.shape[:-1]))

    def _keep(self, sample: Maxima) -> None:
        self.found = self.found.joined(sample.best(RUNNERS_UP))
        if (best := self.found.best(1)).values[0] < np.inf:
            scale = self.reference.replay(best.rows[0]).scale
            self.noise = NOISE_ULPS * float(np.finfo(self.precision.dtype).eps) * scale

    def _climbable(self, found: Maxima) -> bool:
        sizes = abs(found.values[np.isfinite(found.values)])
        return sizes.max(initial=0) > self.noise and not out_of_time() and self._has_gradient

    @cached_property
    def _has_gradient(self) -> bool:
        if not _reals(self.region):
            return False
        try:
            self._climb(self.region.lower[None], np.zeros(1), 0, 1)
        except (ValueError, NotImplementedError):  # a while loop or a callback has no reverse mode
            return False
        return True

    def _climb(self, rows: Floats, rates: Floats, steps: int, decay: float) -> Maxima:
        """The best row that Adam visits from each start, as its rate falls by `decay`."""
        size = self.size * (2 if self.cost < 16 else 1)
        batches = zip(tiles(rows, size), tiles(rates, size), strict=True)
        calls = ((*batch, np.int32(steps), np.float64(decay)) for batch in batches)
        parts = zip(*self._mapped(_projected_adam, calls), strict=True)
        ends, heights = (np.concatenate(part)[: len(rows)] for part in parts)
        best, values = rows.copy(), np.full(len(rows), -np.inf)
        best[: len(ends)], values[: len(ends)] = ends, heights
        return Maxima(self.region.nearest(best), values)

    def _climbed(self, found: Maxima, longest: float = -0.5) -> Maxima:
        """Peaks come in all widths, so each row climbs with long steps and then short ones."""
        for exponents in (-2.5, longest), (-4.5, -2.0):
            rates = 10 ** self.rng.uniform(*exponents, len(found.rows))
            rows, values = self._climb(found.rows, rates, 16, 1e-3)
            better = (values > found.values)[:, None]
            found = Maxima(np.where(better, rows, found.rows), np.maximum(values, found.values))
        return found

    def _polished(self, found: Maxima) -> Maxima:
        """Each row moved up its own peak, by steps too short to leave it, until few still gain."""
        region, rng, rising = self.region, self.rng, np.arange(len(found.rows))
        found = found.at(rising)
        for _ in range(_MAX_ROUNDS // 16):
            before = found.at(rising)
            after = self._climbed(before, longest=-1.2) if self._climbable(before) else before
            lengths = 10 ** rng.uniform(-6, -1.5, (2 * MOVES, len(rising), 1))
            steps = lengths * rng.uniform(-1, 1, (2 * MOVES, *after.rows.shape))
            steps[0] = 0
            steps *= (region.upper - region.lower) * ~region.integer
            rows, values = self.scored(region.nearest(after.rows + steps))
            if out_of_time():
                break
            pick = values.argmax(axis=0), np.arange(len(rising))
            found.rows[rising], found.values[rising] = rows[pick], values[pick]
            rising = rising[values[pick] > before.values + _GAIN * abs(before.values) + self.noise]
            if not len(rising):
                break
        return found

    def _steepest(self, found: Maxima, count: int) -> Maxima:
        region, shift = self.region, 1e-7 if self.precision.dtype == np.float64 else 1e-4
        step = shift * (region.upper - region.lower) * self.rng.uniform(-1, 1, region.dim)
        shifted = self.scored(region.nearest(found.rows + step * ~region.integer))
        with np.errstate(invalid="ignore"):
            return found.at(np.argpartition(-abs(shifted.values - found.values), count)[:count])

    def _leapt(self, found: Maxima) -> Maxima:
        """Climb from each row, and from a long step off one of the best that may replace it.

        A jump to another basin rarely lands on its peak, so it is judged only after a climb.
        """
        if not self._climbable(found):
            return found
        region, rng, rows, count = self.region, self.rng, found.rows, len(found.rows)
        leaders = rows[(rng.random(count) ** 3 * count).astype(int)]
        # Peaks often repeat, so the step between two of them leads to a third.
        repeated = rows[rng.integers(count, size=count)] - rows[rng.integers(count, size=count)]
        lengths = 10 ** rng.uniform(-1.6, -0.6, (count, 1)) * (region.upper - region.lower)
        steps = np.where(
            rng.random((count, 1)) < 0.3, repeated, lengths * rng.normal(size=rows.shape)
        )
        leaps = Maxima(region.nearest(leaders + steps), np.full(count, -np.inf))
        both, half = self._climbed(found.joined(leaps)), count // 2
        # The lower half keeps its own rows, which may be on the way up a narrow peak.
        best = _distinct_best(both.at(np.r_[:half, count : 2 * count]), region, half)
        return best.joined(both.at(np.arange(half, count)))

    def _mapped(self, function: Callable[..., Any], calls: Iterable[Any]) -> list[Any]:
        """The results of the first call, and of as many more as time allows."""
        timely = takewhile(lambda call: not (call[0] and out_of_time()), enumerate(calls))
        return list(map_calls(function, self.objective, (c for _, c in timely), self.precision))


def evolve(
    found: Maxima,
    neighbours: Neighbours,
    *,
    patience: int,
    noise: float = 0.0,
    gain: float = _GAIN,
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
        if _stalled(records, values[0], gain, noise) or values[0] >= enough or out_of_time():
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


def _stalled(records: deque[float], best: float, gain: float, noise: float) -> bool:
    """Enter a round's best value. A fault ends the search too."""
    records.append(best)
    full = len(records) == records.maxlen
    return best == np.inf or (full and best <= records[0] + gain * abs(best) + noise)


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


def _promising(found: Maxima, count: int, rng: np.random.Generator) -> Maxima:
    """The highest rows of a scatter, the highest of each of its slabs, and some at random."""
    share, values = count // 3, found.values
    slab = len(values) // share
    leaders = values[: share * slab].reshape(share, slab).argmax(axis=1) + slab * np.arange(share)
    highest = np.argpartition(-values, share)[:share]
    return found.at(np.unique([highest, leaders, rng.integers(len(values), size=share)]))


def _distinct_best(found: Maxima, region: Region, count: int, cells: int = 16) -> Maxima:
    """The best rows, with those in one of `cells` along each axis, or on one plateau, as one."""
    rows, values = found.best()
    width = np.where(region.upper > region.lower, region.upper - region.lower, 1)
    places = np.minimum((rows - region.lower) / width * cells, cells - 1).astype(np.uint8)
    repeated = np.ones(len(rows), bool)
    repeated[np.unique(places, axis=0, return_index=True)[1]] = False
    repeated[1:] |= values[1:] == values[:-1]
    chosen = np.sort(np.argsort(repeated, kind="stable")[:count])
    return Maxima(rows[chosen], values[chosen])


def _values(objective: Objective, rows: Array) -> Array:
    return jax.vmap(objective)(rows)


def _projected_adam(
    objective: Objective, rows: Array, rates: Array, steps: Array, decay: Array
) -> tuple[Array, Array]:
    """`rates` are the first steps, as shares of the region's width."""
    region = objective.region
    width = widths(region)
    adam = optax.scale_by_adam(b1=0.7, b2=0.9)

    def step(index: Array, state: Any) -> Any:
        rows, moments, best, record = state
        values, slopes = jax.vmap(jax.value_and_grad(objective))(rows)
        better = values > record
        best, record = jnp.where(better[:, None], rows, best), jnp.where(better, values, record)
        # Only the direction counts, so an error of 1e-12 climbs as one of 1 does.
        slopes = per_width(slopes, region)
        slopes /= jnp.maximum(abs(slopes).max(axis=1, keepdims=True), np.finfo(rows.dtype).tiny)
        direction, moments = adam.update(slopes, moments)
        rate = rates[:, None] * decay ** (index.astype(rows.dtype) / steps)
        rows = jnp.clip(rows + rate * width * direction, region.lower, region.upper)
        return rows, moments, best, record

    start = rows, adam.init(rows), rows, jnp.full(len(rows), -jnp.inf)
    _, _, best, record = jax.lax.fori_loop(jnp.int32(0), steps, step, start)
    return best, record
