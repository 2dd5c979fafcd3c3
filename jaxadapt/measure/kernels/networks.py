"""A predictor network cut by what each neuron depends on, and the kernel for dense ones.

Only the neurons that read both the context and the input must be computed for every pair. What one
of them reads from either side is summed beforehand into one number, its tap.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxadapt.core.learners import Context
from jaxadapt.nets.relu_net import ReluNet, rectify
from jaxadapt.runtime.arguments import Floats, Mask
from jaxadapt.solvers.objective import Footprint

DENSE_SHARE = 0.9
"""Above this share of non-zero weights the zeros are ignored, so new weights never recompile."""

cached_by_weights = lru_cache(maxsize=8)


@dataclass(frozen=True, eq=False)
class Sparsity:
    """Layers `(weights, bias, pattern)`, where `pattern` marks the weights that are read.

    Two of these are equal when their weights are, which makes them a key that is never stale.
    """

    layers: list[tuple[Floats, Floats, Mask]]
    dense: bool

    @classmethod
    def of(cls, net: ReluNet) -> "Sparsity":
        layers = [(np.asarray(w, np.float64), np.asarray(b, np.float64)) for w, b in net.layers]
        patterns = [weights != 0 for weights, _ in layers]
        dense = sum(map(np.count_nonzero, patterns)) > DENSE_SHARE * sum(p.size for p in patterns)
        if dense:
            patterns = [np.ones_like(pattern) for pattern in patterns]
        return cls([(*layer, p) for layer, p in zip(layers, patterns, strict=True)], dense)

    def needed(self) -> list[Mask]:
        """For each layer, the neurons from which a path leads to the output."""
        masks: list[Mask] = [np.ones(1, bool)]
        for _, _, pattern in self.layers[:0:-1]:
            masks.append(np.count_nonzero(pattern[masks[-1]], axis=0) > 0)
        return masks[::-1]

    @cached_property
    def _key(self) -> tuple[object, ...]:
        places = [np.flatnonzero(pattern) for _, _, pattern in self.layers]
        return tuple(
            (weights.shape, at.tobytes(), weights.take(at).tobytes(), bias.tobytes())
            for (weights, bias, _), at in zip(self.layers, places, strict=True)
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sparsity) and self._key == other._key


_GATHER_COST = 8
"""Gathering one term takes about as long as this many terms of a matrix product."""
_MAX_GATHERS = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Affine:
    """A matrix product, or, if every row reads only a few `columns`, a sum of gathered rows."""

    weights: Any
    bias: Any
    columns: Any

    @classmethod
    def of(cls, weights: Floats, bias: Floats, pattern: Mask) -> "Affine":
        fan_in = int(pattern.sum(axis=1).max(initial=0))
        if fan_in > _MAX_GATHERS or fan_in * _GATHER_COST > weights.shape[1]:
            return cls(weights, bias, None)
        columns = np.argsort(~pattern, axis=1, kind="stable")[:, :fan_in]
        return cls(np.take_along_axis(weights, columns, axis=1), bias, columns.astype(np.int32))

    def __call__(self, values: jax.Array) -> jax.Array:
        """Map `(in, batch)` to `(out, batch)`."""
        result: jax.Array = jnp.broadcast_to(self.bias[:, None], (len(self.bias), values.shape[1]))
        if self.columns is None and len(values) > 2:
            return jnp.matmul(self.weights, values) + result
        for term in range(self.weights.shape[1]):
            read = values[term] if self.columns is None else values[self.columns[:, term]]
            result += self.weights[:, term, None] * read
        return result

    def on_rows(self, values: jax.Array) -> jax.Array:
        """Map `(batch, in)` to `(batch, out)`, the faster way round for a matrix product."""
        if self.columns is None and values.shape[1] > 2:
            return jnp.matmul(values, self.weights.T) + jnp.asarray(self.bias)
        return self(values.T).T


Taps = list[jax.Array | None]
"""For each layer, an array of shape (mixed neurons, batch), or None if none of them has a tap."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Side:
    """The neurons that read only the context, or only the input."""

    neurons: list[Affine | None]
    taps: list[Affine | None]

    @property
    def width(self) -> int:
        """The numbers held for one context or input: its widest layer, and all its taps."""
        widest = max((len(layer.bias) for layer in self.neurons if layer), default=0)
        return widest + sum(len(tap.bias) for tap in self.taps if tap)

    def __call__(self, values: jax.Array) -> Taps:
        """The taps, for `values` of shape (features, batch)."""
        taps: Taps = []
        for neurons, tap in zip(self.neurons, self.taps, strict=True):
            taps.append(tap(values) if tap else None)
            values = rectify(neurons(values)) if neurons else values[:0]
        return taps

    def of_contexts(self, contexts: Context) -> Taps:
        return self(jax.vmap(Context.flat, out_axes=-1)(contexts))

    def of_inputs(self, inputs: jax.Array) -> Taps:
        return self(inputs.reshape(len(inputs), -1).astype(float).T)


class MixedLayer(NamedTuple):
    """Mixed neurons: their weights on the mixed neurons before them, and which have taps."""

    weights: Floats
    bias: Floats
    pattern: Mask
    context_tapped: Mask
    input_tapped: Mask


@dataclass(frozen=True, eq=False)
class SplitNet:
    """The output counts as mixed, whatever it reads."""

    context_side: Side
    input_side: Side
    mixed: list[MixedLayer]

    @classmethod
    def of(cls, net: Sparsity, input_dim: int) -> "SplitNet":
        width = net.layers[0][0].shape[1]
        of_input = np.arange(width) >= width - input_dim
        of_context, mixed = ~of_input, np.zeros(width, bool)
        split = cls(Side([], []), Side([], []), [])
        for index, (layer, needed) in enumerate(zip(net.layers, net.needed(), strict=True)):
            weights, bias, pattern = layer
            from_context, from_input, from_mixed = (
                pattern[:, kind].any(axis=1) & needed for kind in (of_context, of_input, mixed)
            )
            now_mixed = from_mixed | (from_context & from_input) | (index == len(net.layers) - 1)
            now_input = from_input & ~now_mixed
            now_context = needed & ~now_mixed & ~now_input  # constants too

            # A bias joins the context's tap where there is one, and so costs nothing for a pair.
            tap_bias = np.where(from_context, bias, 0)
            for side, before, now, tapped, offset in (
                (split.context_side, of_context, now_context, from_context, tap_bias),
                (split.input_side, of_input, now_input, from_input, 0 * bias),
            ):
                side.neurons.append(Affine.of(*_part(layer, now, before)) if now.any() else None)
                tap = _part((weights, offset, pattern), now_mixed, before)
                side.taps.append(Affine.of(*tap) if tapped[now_mixed].any() else None)
            own = _part((weights, bias - tap_bias, pattern), now_mixed, mixed)
            split.mixed.append(MixedLayer(*own, from_context[now_mixed], from_input[now_mixed]))
            of_context, of_input, mixed = now_context, now_input, now_mixed
        return split


def _part(
    layer: tuple[Floats, Floats, Mask], rows: Mask, columns: Mask
) -> tuple[Floats, Floats, Mask]:
    weights, bias, pattern = layer
    return weights[np.ix_(rows, columns)], bias[rows], pattern[np.ix_(rows, columns)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LayeredKernel:
    """The mixed neurons, a layer at a time."""

    context_side: Side
    input_side: Side
    mixed: list[Affine]

    @classmethod
    def of(cls, net: SplitNet) -> "LayeredKernel":
        mixed = [Affine.of(layer.weights, layer.bias, layer.pattern) for layer in net.mixed]
        return cls(net.context_side, net.input_side, mixed)

    @property
    def footprint(self) -> Footprint:
        widest = max(len(layer.bias) for layer in self.mixed)
        return Footprint(widest, self.context_side.width, self.input_side.width)

    def per_task(self, stacked: Context) -> tuple[int, Taps]:
        return len(stacked.y), self.context_side.of_contexts(stacked)

    def per_pair(self, shared: tuple[int, Taps], inputs: jax.Array) -> jax.Array:
        tasks, context_taps = shared
        input_taps = self.input_side.of_inputs(inputs)
        values = jnp.zeros((len(inputs), tasks, 0))
        for layer, of_task, of_input in zip(self.mixed, context_taps, input_taps, strict=True):
            before = rectify(values).reshape(len(inputs) * tasks, values.shape[-1])
            values = layer.on_rows(before).reshape(len(inputs), tasks, len(layer.bias))
            if of_task is not None:
                values += of_task.T
            if of_input is not None:
                values += of_input.T[:, None]
        return values[..., 0]
