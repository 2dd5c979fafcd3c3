"""The geometry of dyadic paths, and the learners that follow one down from the root."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxadapt.core.learners import Agent, Context, InContext
from jaxadapt.nets.building import NetworkTooLarge, Signal, network, relu, total, weighted_sum
from jaxadapt.nets.gadgets import bump
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.clock import require_time
from jaxadapt.runtime.precision import array_module

MAX_NETWORKS = 1024
MAX_FIXED_QUERIES = 2**20
_ALWAYS_BUILT = 32
"""An agent of so few queries takes a moment to build, so the clock does not stop it."""


@dataclass(frozen=True)
class Cubes:
    """Paths of `depth` nested cubes. Bit i of a child's index selects the upper half of axis i."""

    dim: int
    depth: int
    eta: float

    @property
    def children(self) -> int:
        return 1 << self.dim

    def directions(self, child: Any) -> Any:
        """The signs of a child's centre, seen from its parent's, on a new last axis."""
        return 2.0 * (array_module().asarray(child)[..., None] >> np.arange(self.dim) & 1) - 1

    def centres(self, path: Any) -> Any:
        """The centre of each cube of a path, of shape (..., levels, dim). Exact in floats."""
        quarter_sides = 0.5 ** np.arange(2, np.shape(path)[-1] + 2)
        return 0.5 + (self.directions(path) * quarter_sides[:, None]).cumsum(axis=-2)

    def bump(self, level: int, centre: Any, x: Any) -> Any:
        """The bump of the cube at `level` around `centre`."""
        # Written out by axis, it fuses into one loop with the other levels.
        distance = reduce(jnp.maximum, (abs(x[..., i] - centre[i]) for i in range(self.dim)))
        return jnp.clip((0.5 - distance * 2.0**level) / (0.5 - self.eta), 0, 1)

    def exact_value(self, path: Any, x: Floats) -> Fraction:
        """A task's value in exact arithmetic."""
        half, value = Fraction(1, 2), Fraction(0)
        for level, centre in enumerate(self.centres(path), start=1):
            distance = max(abs(Fraction(a) - Fraction(c)) for a, c in zip(x, centre, strict=True))
            value += min(max((half - distance * 2**level) / (half - Fraction(self.eta)), 0), 1)
        return value

    def queries_for(self, levels: int, *, adaptive: bool) -> int:
        """How many queries it takes to know the first `levels` cubes of every path.

        An answer tells only how far the query's own path follows the hidden one, so a query rules
        out one child. An agent needs that in one parent for each level, fixed queries in all.
        """
        if adaptive or not levels:
            return (self.children - 1) * levels
        return (self.children - 1) << self.dim * (levels - 1)

    def levels_found(self, queries: int, *, adaptive: bool) -> int:
        levels = range(1, self.depth + 1)
        return sum(self.queries_for(level, adaptive=adaptive) <= queries for level in levels)

    def best_error(self, queries: int, *, adaptive: bool) -> tuple[float, float]:
        """The ends of the staircase: each unknown level costs 1/2.

        The ends meet if all the bumps of a path can be 1 at one point, which takes eta >= 1/6.
        """
        unknown = self.depth - self.levels_found(queries, adaptive=adaptive)
        stacks = Fraction(self.eta) >= Fraction(1, 6)
        return (unknown if stacks else min(unknown, 1)) / 2, unknown / 2


def descending_agent(cubes: Cubes, levels: int, *, frugal: bool) -> Agent:
    """Query the centres of the current cube's children; if `frugal`, all but the last."""
    if cubes.children * levels > MAX_NETWORKS:
        raise NetworkTooLarge(
            f"this agent takes {cubes.children * levels:,} query networks; "
            f"the limit is {MAX_NETWORKS:,}"
        )
    probes = cubes.children - frugal
    budget = probes * levels

    def net(formula: Callable[[_Formulas], Any], answered: int, extra: int = 0) -> ReluNet:
        if budget > _ALWAYS_BUILT:
            require_time()
        inputs = answered * (cubes.dim + 1) + extra
        return network(lambda v: formula(_Formulas(cubes, probes, v)), inputs, nonnegative=True)

    # The predictor is the largest, so it comes first: a refusal wastes no work.
    predict = net(partial(_Formulas.prediction, levels=levels), budget, cubes.dim)
    query = [net(partial(_Formulas.query, position=n), n) for n in range(1, budget)]
    return Agent(0.5 + cubes.directions(0) / 4, query, predict, budget)


class _Formulas:
    """The agent's formulas. Its only memory is the context: past queries reveal past centres."""

    def __init__(self, cubes: Cubes, probes: int, inputs: Sequence[Signal]) -> None:
        self.cubes, self.probes, self.inputs = cubes, probes, inputs

    def query(self, position: int) -> list[Signal]:
        level, child = divmod(position, self.probes)
        parent = self._recalled(level) if child else self._decoded(level)
        offsets = self.cubes.directions(child) * 0.5 ** (level + 2)
        return [c + offset for c, offset in zip(parent, offsets, strict=True)]

    def prediction(self, levels: int) -> Signal:
        x = self.inputs[-self.cubes.dim :]
        # The ReLU changes nothing, but finishes the centre, exactly, before x meets it.
        last = self._bump(levels, [relu(c) for c in self._decoded(levels)], x)
        return self._ancestors(levels, x) + last + (self.cubes.depth - levels) / 2

    def _row(self, position: int) -> tuple[Sequence[Signal], Signal]:
        *point, answer = self.inputs[position * (self.cubes.dim + 1) :][: self.cubes.dim + 1]
        return point, answer

    def _recalled(self, level: int) -> list[Signal]:
        """The centre at `level`, from the query of its first child."""
        if level == 0:
            return [total([0.5])] * self.cubes.dim
        return [coordinate + 0.5 ** (level + 2) for coordinate in self._row(level * self.probes)[0]]

    def _decoded(self, level: int) -> list[Signal]:
        """The centre at `level`, from the answers at that level: the last child unless one is 1."""
        gates = []
        for child in range(self.probes):
            point, answer = self._row((level - 1) * self.probes + child)
            # Flat around 0 and 1, so that rounding cannot pile up from level to level.
            gates.append(relu(1 - relu(1.5 - 2 * (answer - self._ancestors(level, point)))))
        steps = self.cubes.directions(np.arange(self.cubes.children)) * 0.5 ** (level + 1)
        default = steps[-1] * (self.probes < self.cubes.children)
        return [
            parent + default[i] + weighted_sum(steps[: self.probes, i] - default[i], gates)
            for i, parent in enumerate(self._recalled(level - 1))
        ]

    def _ancestors(self, level: int, x: Sequence[Signal]) -> Signal:
        return total([self._bump(above, self._recalled(above), x) for above in range(1, level)])

    def _bump(self, level: int, centre: Sequence[Signal], x: Sequence[Signal]) -> Signal:
        return bump(x, centre, 0.5**level, self.cubes.eta)


def covering_learner(cubes: Cubes, levels: int) -> InContext | None:
    """Fixed queries in all but the last child of every cube above `levels`; None if too many."""
    if cubes.queries_for(levels, adaptive=False) > MAX_FIXED_QUERIES:
        return None
    if levels == 0:
        return InContext([], lambda context, x: cubes.depth / 2)
    numbers = np.arange(cubes.children**levels)
    paths = numbers[:, None] >> cubes.dim * np.arange(levels)[::-1] & cubes.children - 1
    paths = paths[paths[:, -1] < cubes.children - 1]

    def predict(context: Context, x: jax.Array) -> ArrayLike:
        residuals, centre, value = context.y, 0.5, (cubes.depth - levels) / 2
        for level in range(1, levels + 1):
            # Only queries in the hidden cube have a residual, and the nearest has at least 1/2.
            largest = jnp.asarray(paths[:, level - 1])[residuals.argmax()]
            child = jnp.where(residuals.max() > 0.25, largest, cubes.children - 1)
            centre += cubes.directions(child) * 0.5 ** (level + 1)
            residuals -= cubes.bump(level, centre, context.x)
            value += cubes.bump(level, centre, x)
        return value

    return InContext(cubes.centres(paths)[:, -1], predict)
