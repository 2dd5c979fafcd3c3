"""Where each seed's queries begin. No one start suits every family, so the seeds take turns."""

from collections.abc import Iterator
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from jaxadapt.regimes.training.blueprint import Blueprint
from jaxadapt.regimes.training.scaled import ScaledFamily
from jaxadapt.runtime.arguments import Floats


class Start(NamedTuple):
    """Scaled query points, and the largest half-width that their central differences may have."""

    points: Floats
    widest_blur: float = 1.0


def starts(
    rng: np.random.Generator, family: ScaledFamily, blueprint: Blueprint, seeds: int
) -> Iterator[Start]:
    shape = blueprint.dim, blueprint.queries

    def spread() -> Start:
        """A Latin hypercube."""
        strata = rng.permuted(np.indices(shape)[1], axis=1) + rng.random(shape)
        return Start(2 * strata.T / max(blueprint.queries, 1) - 1)

    def central() -> Start:
        """Close together, for queries that must learn to fan out."""
        return Start(spread().points / 10)

    def telling() -> Start:
        """On narrow features that every task has in one place. A wide blur would lose them."""
        return Start(family.telling_points(rng, blueprint.queries), widest_blur=0.01)

    turns = (central, spread, central, spread, telling, spread)
    for kind in islice(cycle(turns if blueprint.query_map else (spread, telling, spread)), seeds):
        yield kind()
