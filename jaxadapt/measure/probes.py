"""Values and errors on a sample, and the sizes that rounding errors are relative to."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jaxadapt.core.family import Family
from jaxadapt.core.region import Region
from jaxadapt.core.rollout import traced_family
from jaxadapt.measure.grid import Grid
from jaxadapt.measure.problem import Problem
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.compiling import compiled
from jaxadapt.runtime.devices import tiles
from jaxadapt.runtime.precision import Precision

_PROBES = 2**14
_MOST_NUMBERS = 2**22
_MOST_WORK = 2**28
_BATCH = 2**10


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


def probes(pairs: Region, work: int = 1) -> Floats:
    """A sample of pairs, which is smaller if each takes much `work`."""
    count = min(_PROBES, _MOST_NUMBERS // max(pairs.dim, 1), max(_MOST_WORK // work, _BATCH))
    return Grid.spread(pairs, count).all_rows()


def values_at(answer: Any, pairs: Region, rows: Floats, precision: Precision) -> np.ndarray:
    return _on_rows(Partial(_value, answer, pairs), rows, precision)


def errors_at(problem: Problem, rows: Floats, precision: Precision) -> np.ndarray:
    return _on_rows(Partial(Problem.error, problem), rows, precision)


def _value(answer: Any, pairs: Region, row: Any) -> Any:
    return answer(*pairs.point(row))


def _on_rows(function: Any, rows: Floats, precision: Precision) -> np.ndarray:
    with precision.active():
        parts = [_mapped(function, batch) for batch in tiles(rows, min(len(rows), _BATCH))]
        return np.concatenate(parts, dtype=np.float64)[: len(rows)]


@compiled
def _mapped(function: Any, rows: Any) -> Any:
    return jax.vmap(function)(rows)
