"""A learner as arrays to train, and the way back to an `InContext` or an `Agent`."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxadapt.core.learners import Agent, InContext, Learner
from jaxadapt.nets.algebra import compose
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.regimes.training.networks import Attention, Perceptron
from jaxadapt.regimes.training.scaled import ScaledFamily, Units

CLAMP_COST = 4
"""The parameters, for each coordinate, that keep a query in the domain."""


class Parameters(NamedTuple):
    """The opening queries, the query maps' matrices stacked over the maps, and the predictor's."""

    opening: Any
    maps: list[Any]
    predictor: list[Any]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Blueprint:
    """The shape of a learner. It is in-context if it has no `query_map`."""

    queries: int
    dim: int
    predictor: Perceptron | Attention
    query_map: Perceptron | None

    @classmethod
    def within(
        cls, queries: int, weights: int, dim: int, *, adaptive: bool, transformer: bool
    ) -> "Blueprint":
        query_map = None
        if adaptive:
            reads = len(_varying(queries - 1, 1, dim))
            query_map = Perceptron.within(weights - CLAMP_COST * dim, reads, dim, most_hidden=1)
        if transformer:
            return cls(queries, dim, Attention.within(weights, 2 * dim + 1), query_map)
        reads = len(_varying(queries, 1 if adaptive else queries, dim)) + dim
        return cls(queries, dim, Perceptron.within(weights, reads, 1), query_map)

    @property
    def openings(self) -> int:
        return 1 if self.query_map else self.queries

    def masks(self) -> Parameters:
        """Which entries exist. A query map sees only the answers before its own."""
        maps = []
        if self.query_map:
            maps = [np.stack([mask] * (self.queries - 1)) for mask in self.query_map.masks()]
            for seen, mask in enumerate(maps[0], start=1):
                mask[:, len(_varying(seen, 1, self.dim)) : -1] = False
        return Parameters(np.ones((self.openings, self.dim), bool), maps, self.predictor.masks())

    def initial(self, rng: np.random.Generator, points: Any) -> Parameters:
        """Random weights that ask, at first, near the scaled `points`."""
        _, map_masks, predictor_masks = self.masks()
        maps, predictor = _random(rng, map_masks, 0.02), _random(rng, predictor_masks, 0.3)
        if maps:
            maps[-1][..., -1] = points[1:]
        return Parameters(points[: self.openings].astype(np.float32), maps, predictor)

    def errors(
        self, parameters: Parameters, family: ScaledFamily, tasks: Any, x: Any, blur: Any = None
    ) -> Any:
        """Scaled errors of shape (tasks, inputs), for rows `x` of shape (tasks, inputs, dim)."""
        context = self._context(parameters, family, tasks, blur)
        scaled = family.x.scaled(x).T
        if isinstance(self.predictor, Attention):
            predictions = self.predictor(parameters.predictor, context.swapaxes(0, 1), scaled)
        else:
            predictions = self.predictor(parameters.predictor, self._features(context), scaled)
        # The targets are made to wait for the context: XLA would compute both at once, and two
        # batched LAPACK calls in a family then deadlock.
        tasks = jnp.where(jnp.isnan(context.sum(axis=(0, 1)))[:, None], family.tasks.lower, tasks)
        return abs(predictions[0] - family.targets(tasks, x.swapaxes(0, 1))).T

    def _context(self, parameters: Parameters, family: ScaledFamily, tasks: Any, blur: Any) -> Any:
        """The scaled context, of shape (queries, dim + 1, tasks)."""

        def ask(points: Any) -> Any:
            return family.ask(tasks, jnp.broadcast_to(points, (len(tasks), self.dim)), blur).T

        context = jax.vmap(ask)(parameters.opening)
        if (query_map := self.query_map) is None:
            return context

        def step(context: Any, scanned: tuple[Any, list[Any]]) -> tuple[Any, None]:
            n, matrices = scanned
            return context.at[n].set(ask(query_map(matrices, self._features(context[:-1])).T)), None

        context = jnp.pad(context, [(0, self.queries - 1), (0, 0), (0, 0)])
        return jax.lax.scan(step, context, (np.arange(1, self.queries), parameters.maps))[0]

    def _features(self, context: Any) -> Any:
        """The entries that `_varying` lists."""
        later = context[self.openings :].reshape(-1, context.shape[-1])
        return jnp.concatenate([context[: self.openings, -1], later])

    def export(self, parameters: Parameters, family: ScaledFamily) -> Learner:
        """The learner that computes in the family's own units what `errors` does in scaled ones."""
        predict: Any
        if isinstance(self.predictor, Attention):
            reads = _joined(family.x, family.y, family.x)
            predict = self.predictor.export(parameters.predictor, reads, family.y)
        else:
            reads = _joined(*[family.x, family.y] * self.queries, family.x)
            inputs = np.arange(len(reads.centre))
            columns = [*_varying(self.queries, self.openings, self.dim), *inputs[-self.dim :]]
            predict = self.predictor.export(parameters.predictor, columns, reads, family.y)
        opening = family.nearest(parameters.opening)
        if self.query_map is None:
            return InContext(opening, predict)

        maps, unit_cube = [], Units.spanning(np.zeros(self.dim), np.ones(self.dim))
        for seen in range(1, self.queries):
            matrices = [stacked[seen - 1] for stacked in parameters.maps]
            reads = _joined(*[family.x, family.y] * seen)
            net = self.query_map.export(matrices, _varying(seen, 1, self.dim), reads, unit_cube)
            maps.append(compose(_clamp(family), net))
        return Agent(opening[0], maps, predict, self.queries)


def _varying(queries: int, openings: int, dim: int) -> list[int]:
    """The entries of a flat context worth a weight: all but the constant opening points."""
    answers = range(dim, openings * (dim + 1), dim + 1)
    return [*answers, *range(openings * (dim + 1), queries * (dim + 1))]


def _random(rng: np.random.Generator, masks: list[Any], output_scale: float) -> list[Any]:
    matrices = []
    for mask in masks:
        fan_in = np.maximum(mask[..., :-1].sum(axis=-1, keepdims=True), 1)
        matrix = rng.normal(size=mask.shape) * np.sqrt(1.5 / fan_in)
        # Narrow layers cannot spare a neuron that starts dead.
        matrix[..., -1] = rng.normal(0.5, 0.3, mask.shape[:-1])
        scale = output_scale if mask is masks[-1] else 1.0
        matrices.append((scale * matrix * mask).astype(np.float32))
    return matrices


def _joined(*units: Units) -> Units:
    joined: Units = jax.tree.map(lambda *parts: np.concatenate(parts), *units)
    return joined


def _clamp(family: ScaledFamily) -> ReluNet:
    """t -> upper - width relu(1 - relu(t)): the unit cube onto the domain, and all else into it."""
    lower, upper, eye = family.domain.lower, family.domain.upper, np.eye(family.domain.dim)
    # A width that was rounded up would reach just outside, where the family may be undefined.
    width = upper - lower
    outside = [math.fsum(terms) > 0 for terms in zip(width, lower, -upper, strict=True)]
    width = np.where(outside, np.nextafter(width, 0), width)
    zeros, ones = np.zeros_like(lower), np.ones_like(lower)
    return ReluNet.from_layers([(eye, zeros), (-eye, ones), (np.diag(-width), upper)])
