"""The trainable networks: their shapes under a budget, their values, and their exported form.

A network is a list of matrices whose last column is the bias. Values are laid out with the batch
last, which is what vectorises when layers are this narrow.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.nets.transformer import Transformer, TransformerPredictor
from jaxadapt.regimes.training.scaled import Units

Mask = NDArray[np.bool_]

MAX_WIDTH = 24
"""Wider layers cost more time than they gain, so a huge budget is left partly unspent."""
_PRUNED_WIDTH = 12
_HEADS, _KEY_WIDTH = 2, 2


@dataclass(frozen=True)
class Perceptron:
    """A ReLU network, by the widths of its layers from inputs to outputs."""

    widths: tuple[int, ...]

    @classmethod
    def within(cls, budget: int, inputs: int, outputs: int, most_hidden: int = 3) -> "Perceptron":
        """The widest that fits. If that would be very narrow, a wider one that must be pruned."""
        spare = budget - outputs
        hidden = min(most_hidden, sum(spare >= least for least in (9, 40, 160)))
        width = min(_PRUNED_WIDTH, spare // (4 * max(hidden, 1)))

        def shaped(width: int) -> "Perceptron":
            return cls((inputs, *[width] * hidden, outputs))

        while width < MAX_WIDTH and _count(shaped(width + 1).masks()) <= budget:
            width += 1
        return shaped(width)

    def masks(self) -> list[Mask]:
        return [np.ones((after, before + 1), bool) for before, after in pairwise(self.widths)]

    def __call__(self, matrices: list[Any], shared: Any, x: Any = None) -> Any:
        """Map `shared` (features, tasks), then `x` (dim, sets, tasks) if any, to the outputs."""
        first, *others = matrices
        values = first[:, : len(shared)] @ shared + first[:, -1:]  # once for each task
        if x is not None:
            values = values[:, None] + jnp.tensordot(first[:, len(shared) : -1], x, 1)
        for matrix in others:
            values = _affine(matrix, jax.nn.relu(values))
        return values

    def export(self, matrices: list[Any], columns: Any, reads: Units, gives: Units) -> ReluNet:
        """The same map in raw units. Of the inputs that `reads` describes it uses `columns`."""
        first, *others = (np.array(matrix, np.float64) for matrix in matrices)
        spread = np.zeros((len(first), len(reads.centre) + 1))
        spread[:, [*columns, -1]] = first[:, [*range(len(columns)), -1]]
        *hidden, last = _reading(reads, spread), *others
        return ReluNet.from_layers(map(_split, [*hidden, _giving(gives, last)]))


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

    def __call__(self, matrices: list[Any], context: Any, x: Any) -> Any:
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

    def export(self, matrices: list[Any], reads: Units, gives: Units) -> TransformerPredictor:
        """The same map in raw units."""
        *hidden, readout = (np.array(matrix, np.float64) for matrix in matrices)
        layers = []
        for start in range(0, len(hidden), 3):
            query, key, value = hidden[start : start + 3]
            if start == 0:
                query, key, value = (_reading(reads, matrix) for matrix in (query, key, value))
            # The softmax cancels a shift of all keys, and passes on a shift of all values.
            bias = value[:, -1].copy()
            key[:, -1] = value[:, -1] = 0
            used = slice(None if start == 0 else -1)
            split = (np.split(matrix[:, used], _HEADS) for matrix in (query, key, value))
            layers.append((list(zip(*split, strict=True)), bias))
        last = _split(_giving(gives, readout))
        return TransformerPredictor(Transformer.from_layers(layers, last))


def _count(masks: list[Mask]) -> int:
    return sum(int(mask.sum()) for mask in masks)


def _affine(matrix: Any, values: Any) -> Any:
    flat = matrix[:, :-1] @ values.reshape(len(values), -1) + matrix[:, -1:]
    return flat.reshape(-1, *values.shape[1:])


def _split(matrix: Any) -> tuple[Any, Any]:
    return matrix[:, :-1], matrix[:, -1]


def _reading(units: Units, matrix: Any) -> Any:
    """`matrix` for raw inputs. Only its biases can turn non-zero, and those are always counted."""
    weights = matrix[:, :-1] * units.gain
    return np.column_stack([weights, matrix[:, -1] - weights @ units.centre])


def _giving(units: Units, matrix: Any) -> Any:
    return np.column_stack([matrix[:, :-1] * units.radius[:, None], units.raw(matrix[:, -1])])
