"""Proposals that need no gradient: for plateaus, jumps, ridges, integers and far-off peaks."""

import numpy as np

from jaxadapt.core.region import Region
from jaxadapt.runtime.arguments import Floats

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
