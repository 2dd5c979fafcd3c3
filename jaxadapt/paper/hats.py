"""What the two families of hats share: where the hats stand, and networks that draw them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxadapt.core.learners import returned
from jaxadapt.core.spaces import Box, Region
from jaxadapt.nets.building import Signal, network, relu, total
from jaxadapt.nets.gadgets import absolute, product
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.paper.hard import HardFunction
from jaxadapt.runtime.arguments import Floats
from jaxadapt.runtime.tracing import evaluate
from jaxadapt.solvers.sampling import Grid

MAX_QUERIES = 1024
_ADDRESS_STEP = Fraction(1, 2**36)
"""Chosen addresses are multiples of this, so that their preimages are exact floats."""

Formula = Callable[[Sequence[Signal], Sequence[Signal]], Signal]
"""From each hat's height, and the distance of x from it in half-widths, to the prediction."""


@dataclass(frozen=True)
class Hats:
    """The layout for a budget of `queries`, equations (7) and (8)."""

    queries: int

    @property
    def delta(self) -> float:
        """The half-width: the largest power of two below 1/(6N), so dividing by it is exact."""
        return 0.5 ** (6 * self.queries).bit_length()

    @property
    def nodes(self) -> Floats:
        """q_1, ..., q_N. The last carries no hat."""
        return np.arange(self.queries) / (2 * (self.queries - 1))

    @property
    def disjoint(self) -> bool:
        """Whether no two hats can overlap, which every argument about these families needs."""
        centres = [*map(Fraction, self.nodes[:-1]), Fraction(2 / 3)]
        return all(right - left >= 2 * Fraction(self.delta) for left, right in pairwise(centres))

    def can_dodge(self, queries: int) -> bool:
        """Whether the moving hat can avoid any `queries` fixed points: they cover too little."""
        return 2 * Fraction(self.delta) * queries < Fraction(1, 3)

    def value(self, heights: Any, address: Any, height: Any, x: jax.Array) -> jax.Array:
        """Static hats of `heights`, and one of `height` at `address`."""

        def hat(centre: Any) -> jax.Array:
            return jnp.maximum(1 - abs(x - centre) / self.delta, 0)

        value: jax.Array = heights @ hat(self.nodes[:-1]) + height * hat(address)
        return value

    def unvisited(self, points: Floats) -> list[int]:
        """The static hats that are 0 at all of `points`, decided exactly."""
        nearest = np.clip(np.rint(points * 2 * (self.queries - 1)), 0, self.queries - 2).astype(int)
        nodes = self.nodes
        visited = {
            hat
            for hat, point in zip(nearest.tolist(), points, strict=True)
            if abs(Fraction(point) - Fraction(nodes[hat])) < self.delta
        }
        return [hat for hat in range(self.queries - 1) if hat not in visited]

    def free_addresses(self, points: Floats) -> list[float]:
        """In order, the ends of the stretches of addresses whose hat is 0 at all of `points`."""
        delta, free = Fraction(self.delta), []
        fences = [Fraction(2, 3) - delta, *sorted(map(Fraction, points)), 1 + delta]
        for left, right in pairwise(fences):
            first = math.ceil(max(left + delta, Fraction(2, 3)) / _ADDRESS_STEP)
            last = math.floor(min(right - delta, Fraction(1)) / _ADDRESS_STEP)
            free += [float(n * _ADDRESS_STEP) for n in (first, last) if first <= last]
        return sorted(free)


def checked_hard(hard: Callable[[jax.Array], Any], dim: int) -> Callable[[Any], Any]:
    """`hard`, checked to return a scalar and, on a sample of the unit cube, one in [0, 1]."""
    if not callable(hard):
        raise TypeError(f"hard must be a function of the unit cube, such as Tent(12), got {hard!r}")

    def scalar(u: jax.Array) -> Any:
        return returned("hard", hard, hard(u), ())

    if not isinstance(hard, HardFunction):
        points = Grid.spread(Region.of(Box(0, np.ones(dim))), 1024).all_rows()
        values = evaluate(jax.vmap(scalar), points)
        if (outside := ~(abs(values - 0.5) <= 0.5 + 1e-12)).any():
            point, value = points[outside][0], values[outside][0]
            raise ValueError(f"hard must map into [0, 1], but gives {value} at {point}")
    return scalar


def predictor(hats: Hats, formula: Formula) -> ReluNet:
    """For a context that visits the static hats in order, and last the moving one's centre."""

    def from_context(inputs: list[Signal]) -> Signal:
        *_, address, _, x = inputs
        distances = [x, *(absolute(x - centre) for centre in [*hats.nodes[1:-1], address])]
        return formula(inputs[1::2], [distance / hats.delta for distance in distances])

    return network(from_context, 2 * hats.queries + 1, nonnegative=True)


def multiplier_each(heights: Sequence[Signal], distances: Sequence[Signal], folds: int) -> Signal:
    """The paper's, equation (20). Supports are disjoint, so its error is one product's."""
    return total([product(y, relu(1 - r), folds) for y, r in zip(heights, distances, strict=True)])


def multiplier_shared(heights: Sequence[Signal], distances: Sequence[Signal], folds: int) -> Signal:
    """One product, of the only hat that is not 0 and its height. The others' heights are gated."""
    gated = [relu(y - relu(r - 1)) for y, r in zip(heights, distances, strict=True)]
    return product(relu(total(gated)), relu(total([relu(1 - r) for r in distances])), folds)


def multiplier_free(heights: Sequence[Signal], distances: Sequence[Signal]) -> Signal:
    """Cones of slope 1 for hats of slope y: error 1/4, in 9N - 5 parameters."""
    return total([relu(y - r) for y, r in zip(heights, distances, strict=True)])
