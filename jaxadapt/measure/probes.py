"""A family's values on a sample, and the sizes that its rounding errors are relative to."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxadapt.core.family import Family
from jaxadapt.core.region import Region
from jaxadapt.core.rollout import traced_family
from jaxadapt.measure.grid import Grid
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.compiling import compiled
from jaxadapt.runtime.precision import Precision

_PROBES = 2**14
_MOST_NUMBERS = 2**22


class Sizes(NamedTuple):
    """Both are taken on a sample, over its finite values."""

    magnitude: float
    """The largest absolute value."""
    variation: float
    """The largest difference between two tasks at one input."""

    @classmethod
    def of(cls, family: Family) -> "Sizes":
        host, pairs = Precision.host(), Region.of((family.tasks, family.domain))
        with host.active():
            answer = traced_family(family)
        rows, cut = probes(pairs), Region.of(family.tasks).dim
        others = np.hstack([np.random.default_rng(0).permutation(rows[:, :cut]), rows[:, cut:]])
        values, other_values = (values_at(answer, pairs, part, host) for part in (rows, others))
        with np.errstate(invalid="ignore"):
            samples = values, values - other_values
        return cls(*(float(abs(v[np.isfinite(v)]).max(initial=0)) for v in samples))


def probes(pairs: Region) -> Floats:
    count = min(_PROBES, _MOST_NUMBERS // max(pairs.dim, 1))
    return Grid.spread(pairs, count).all_rows()


def values_at(answer: Any, pairs: Region, rows: Floats, precision: Precision) -> np.ndarray:
    with precision.active():
        return np.asarray(_values(answer, pairs, rows))


@compiled
def _values(answer: Any, pairs: Region, rows: Any) -> Any:
    return jax.vmap(answer, axis_size=len(rows))(*pairs.point(rows))
