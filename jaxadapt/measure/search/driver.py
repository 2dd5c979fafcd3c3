"""The loop of the search."""

from collections import deque
from typing import NamedTuple

import numpy as np

from jaxadapt.core.region import Region
from jaxadapt.measure.grid import Grid
from jaxadapt.measure.search.landscape import Landscape, Objective
from jaxadapt.measure.search.moves import KINDS, leaps_from, propose
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.precision import Precision
from jaxadapt.runtime.progress import progress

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
