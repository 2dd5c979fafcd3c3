"""A learner as arrays to train, and the way back to an `InContext` or an `Agent`."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt.core.family import error_of
from jaxadapt.core.learners import Agent, InContext, Learner
from jaxadapt.nets.building import compose
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.nets.transformer import Transformer, TransformerPredictor
from jaxadapt.regimes.training.scaling import AffineScaling, ScaledFamily, Stencil
from jaxadapt.runtime.arguments import Floats, Mask

Matrices = list[np.ndarray]
"""A network's layers on the host, each with its biases as a last column."""

MAX_WIDTH = 24
"""Wider layers cost more time than they gain, so a huge budget is left partly unspent."""
_PRUNED_WIDTH = 12
_WEIGHTS_FOR_DEPTH = 9, 40, 160
"""The least budgets for one, two and three hidden layers: a deeper network prunes too thin."""
_HEADS, _KEY_WIDTH = 2, 2


@dataclass(frozen=True)
class Perceptron:
    """A ReLU network, by the widths of its layers from inputs to outputs."""

    widths: tuple[int, ...]

    @classmethod
    def within(cls, budget: int, inputs: int, outputs: int, most_hidden: int = 3) -> "Perceptron":
        """The widest that fits. If that would be very narrow, a wider one that must be pruned."""
        spare = budget - outputs
        hidden = min(most_hidden, sum(spare >= least for least in _WEIGHTS_FOR_DEPTH))
        width = min(_PRUNED_WIDTH, spare // (4 * max(hidden, 1)))

        def shaped(width: int) -> "Perceptron":
            return cls((inputs, *[width] * hidden, outputs))

        while width < MAX_WIDTH and _count(shaped(width + 1).masks()) <= budget:
            width += 1
        return shaped(width)

    def masks(self) -> list[Mask]:
        return [np.ones((after, before + 1), bool) for before, after in pairwise(self.widths)]

    def __call__(self, matrices: list[Array], shared: Array, x: Array | None = None) -> Array:
        """Map `shared` (features, tasks), then `x` (dim, sets, tasks) if any, to the outputs."""
        first, *others = matrices
        values = first[:, : len(shared)] @ shared + first[:, -1:]  # once for each task
        if x is not None:
            values = values[:, None] + jnp.tensordot(first[:, len(shared) : -1], x, 1)
        for matrix in others:
            values = _affine(matrix, jax.nn.relu(values))
        return values

    def export(
        self, matrices: Matrices, columns: list[int], reads: AffineScaling, gives: AffineScaling
    ) -> ReluNet:
        """The same map in raw units. Of the inputs that `reads` describes it uses `columns`."""
        first, *others = (np.array(matrix, np.float64) for matrix in matrices)
        spread = np.zeros((len(first), len(reads.centre) + 1))
        spread[:, [*columns, -1]] = first[:, [*range(len(columns)), -1]]
        *hidden, last = _with_raw_inputs(reads, spread), *others
        return ReluNet.from_layers(map(_split, [*hidden, _with_raw_outputs(gives, last)]))


@dataclass(frozen=True)
class Attention:
    """A transformer on the tokens (x_n, y_n, x), as queries, keys and values for each layer."""

    widths: tuple[int, ...]

    @classmethod
    def within(cls, budget: int, inputs: int) -> "Attention":
        """The widest with two attention layers that fits, or else a narrow one to prune."""
        width = 2 * _HEADS
        while width < MAX_WIDTH:
            if _count(cls((inputs, width + _HEADS, width + _HEADS)).masks()) > budget:
                break
            width += _HEADS
        return cls((inputs, width, width))

    def masks(self) -> list[Mask]:
        masks = []
        for index, (before, after) in enumerate(pairwise(self.widths)):
            query, key = np.ones((2, _HEADS * _KEY_WIDTH, before + 1), bool)
            # Definition A.2 has no bias here. The first queries read the tokens' constant entry.
            query[:, -1], key[:, -1] = index == 0, False
            masks += [query, key, np.ones((after, before + 1), bool)]
        return [*masks, np.ones((1, self.widths[-1] + 1), bool)]

    def __call__(self, matrices: list[Array], context: Array, x: Array) -> Array:
        """Map `context` (dim + 1, queries, tasks) and `x` (dim, sets, tasks) to predictions."""
        grid = (context.shape[1], *x.shape[1:])
        parts = context[:, :, None], x[:, None]
        tokens = jnp.concatenate([jnp.broadcast_to(part, (len(part), *grid)) for part in parts])
        tokens = tokens.reshape(*tokens.shape[:2], -1)
        for start in range(0, len(matrices) - 1, 3):
            # Only the last token is read out, so only it attends in the last layer.
            askers = tokens[:, -1:] if start + 4 == len(matrices) else tokens
            queries, keys, values = (
                _affine(matrix, source).reshape(_HEADS, -1, *source.shape[1:])
                for matrix, source in zip(matrices[start:], (askers, tokens, tokens), strict=False)
            )
            scores = (queries[:, :, :, None] * keys[:, :, None]).sum(1) / math.sqrt(_KEY_WIDTH)
            mixed = (jax.nn.softmax(scores, axis=2)[:, None] * values[:, :, None]).sum(3)
            tokens = jax.nn.relu(mixed.reshape(-1, *askers.shape[1:]))
        return _affine(matrices[-1], tokens[:, -1]).reshape(1, *grid[1:])

    def export(
        self, matrices: Matrices, reads: AffineScaling, gives: AffineScaling
    ) -> TransformerPredictor:
        """The same map in raw units."""
        *hidden, readout = (np.array(matrix, np.float64) for matrix in matrices)
        layers = []
        for start in range(0, len(hidden), 3):
            query, key, value = hidden[start : start + 3]
            if start == 0:
                query, key, value = (
                    _with_raw_inputs(reads, matrix) for matrix in (query, key, value)
                )
            # The softmax cancels a shift of all keys, and passes on a shift of all values.
            bias = value[:, -1].copy()
            key[:, -1] = value[:, -1] = 0
            used = slice(None if start == 0 else -1)
            split = (np.split(matrix[:, used], _HEADS) for matrix in (query, key, value))
            layers.append((list(zip(*split, strict=True)), bias))
        last = _split(_with_raw_outputs(gives, readout))
        return TransformerPredictor(Transformer.from_layers(layers, last))


def _count(masks: list[Mask]) -> int:
    return sum(int(mask.sum()) for mask in masks)


def _affine(matrix: Array, values: Array) -> Array:
    flat = matrix[:, :-1] @ values.reshape(len(values), -1) + matrix[:, -1:]
    return flat.reshape(-1, *values.shape[1:])


def _split(matrix: Floats) -> tuple[Floats, Floats]:
    return matrix[:, :-1], matrix[:, -1]


def _with_raw_inputs(scaling: AffineScaling, matrix: Floats) -> Floats:
    """`matrix` for raw inputs. Only its biases can turn non-zero, and those are always counted."""
    weights = matrix[:, :-1] * scaling.gain
    return np.column_stack([weights, matrix[:, -1] - weights @ scaling.centre])


def _with_raw_outputs(scaling: AffineScaling, matrix: Floats) -> Floats:
    return np.column_stack([matrix[:, :-1] * scaling.radius[:, None], scaling.raw(matrix[:, -1])])


CLAMP_COST = 4
"""The parameters, for each coordinate, that keep a query in the domain."""


class Parameters(NamedTuple):
    """The opening queries, the query maps' matrices stacked over the maps, and the predictor's.

    The leaves are NumPy arrays on the host, and JAX's in a compiled step. Masks take this form too.
    """

    opening: Any
    maps: list[Any]
    predictor: list[Any]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Architecture:
    """The shape of a learner. It is in-context if it has no `query_map`."""

    queries: int
    dim: int
    predictor: Perceptron | Attention
    query_map: Perceptron | None

    @classmethod
    def within(
        cls, queries: int, weights: int, dim: int, *, adaptive: bool, transformer: bool
    ) -> "Architecture":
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

    def pruned(
        self, masks: Parameters, saliences: Parameters, weights: int, share: float
    ) -> Parameters:
        """`masks` once `share` of the pruning to `weights` is done.

        The schedule is cubic (Zhu and Gupta, 2017): fastest at first, while there is most to spare.
        """

        def prune(part: str, budget: int) -> list[Mask]:
            full = sum(mask.sum(axis=(-2, -1)) for mask in getattr(self.masks(), part))
            allowed = np.minimum(full, budget) + np.maximum(full - budget, 0) * (1 - share) ** 3
            return most_salient(getattr(masks, part), getattr(saliences, part), np.floor(allowed))

        maps = prune("maps", weights - CLAMP_COST * self.dim) if self.query_map else []
        return Parameters(masks.opening, maps, prune("predictor", weights))

    def initial(self, rng: np.random.Generator, points: Floats) -> Parameters:
        """Random weights that ask, at first, near the scaled `points`."""
        _, map_masks, predictor_masks = self.masks()
        maps, predictor = _random(rng, map_masks, 0.02), _random(rng, predictor_masks, 0.3)
        if maps:
            maps[-1][..., -1] = points[1:]
        return Parameters(points[: self.openings].astype(np.float32), maps, predictor)

    def errors(
        self,
        parameters: Parameters,
        family: ScaledFamily,
        tasks: Array,
        x: Array,
        stencil: Stencil | None = None,
    ) -> Array:
        """Scaled errors of shape (tasks, inputs), for rows `x` of shape (tasks, inputs, dim)."""
        context = self._context(parameters, family, tasks, stencil)
        scaled = family.x.scaled(x).T
        if isinstance(self.predictor, Attention):
            predictions = self.predictor(parameters.predictor, context.swapaxes(0, 1), scaled)
        else:
            predictions = self.predictor(parameters.predictor, self._features(context), scaled)
        return error_of(predictions[0], family.targets(tasks, x.swapaxes(0, 1))).T

    def _context(
        self, parameters: Parameters, family: ScaledFamily, tasks: Array, stencil: Stencil | None
    ) -> Array:
        """The scaled context, of shape (queries, dim + 1, tasks)."""

        def ask(points: Array) -> Array:
            return family.ask(tasks, jnp.broadcast_to(points, (len(tasks), self.dim)), stencil).T

        context = jax.vmap(ask)(parameters.opening)
        if (query_map := self.query_map) is None:
            return context

        def step(context: Array, scanned: tuple[Any, list[Array]]) -> tuple[Array, None]:
            n, matrices = scanned
            return context.at[n].set(ask(query_map(matrices, self._features(context[:-1])).T)), None

        context = jnp.pad(context, [(0, self.queries - 1), (0, 0), (0, 0)])
        return jax.lax.scan(step, context, (np.arange(1, self.queries), parameters.maps))[0]

    def _features(self, context: Array) -> Array:
        """The entries that `_varying` lists."""
        later = context[self.openings :].reshape(-1, context.shape[-1])
        return jnp.concatenate([context[: self.openings, -1], later])

    def export(self, parameters: Parameters, family: ScaledFamily) -> Learner:
        """The learner that computes in the family's own units what `errors` does in scaled ones."""
        predict: ReluNet | TransformerPredictor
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

        maps, unit_cube = [], AffineScaling.spanning(np.zeros(self.dim), np.ones(self.dim))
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


def _random(rng: np.random.Generator, masks: list[Mask], output_scale: float) -> Matrices:
    matrices = []
    for mask in masks:
        fan_in = np.maximum(mask[..., :-1].sum(axis=-1, keepdims=True), 1)
        matrix = rng.normal(size=mask.shape) * np.sqrt(1.5 / fan_in)
        # Narrow layers cannot spare a neuron that starts dead.
        matrix[..., -1] = rng.normal(0.5, 0.3, mask.shape[:-1])
        scale = output_scale if mask is masks[-1] else 1.0
        matrices.append((scale * matrix * mask).astype(np.float32))
    return matrices


def _joined(*scalings: AffineScaling) -> AffineScaling:
    joined: AffineScaling = jax.tree.map(lambda *parts: np.concatenate(parts), *scalings)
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


def most_salient(masks: list[Mask], saliences: Matrices, allowed: Floats) -> list[Mask]:
    """Keep the `allowed` most salient entries of each network; leading axes run over networks.

    Biases always stay, because returning to the family's units can make any of them non-zero.
    """
    scores = []
    for mask, salience in zip(masks, saliences, strict=True):
        score = np.array(salience)
        score[..., -1] = np.inf
        scores.append(np.where(mask, score, -1).reshape(*mask.shape[:-2], -1))
    ranks = np.argsort(np.argsort(-np.concatenate(scores, -1), kind="stable"), kind="stable")
    kept = ranks < np.asarray(allowed)[..., None]
    parts = np.split(kept, np.cumsum([score.shape[-1] for score in scores[:-1]]), axis=-1)
    return [mask & part.reshape(mask.shape) for mask, part in zip(masks, parts, strict=True)]
