"""A predictor network cut by what each neuron depends on: the context, the input, or both.

Only the mixed neurons must be computed for every pair. What one of them reads from either side
is summed beforehand into one number, its tap.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxadapt.core.context import Context
from jaxadapt.measure.kernels.affine import Affine
from jaxadapt.measure.kernels.sparsity import Mask, Sparsity
from jaxadapt.nets.relu_net import rectify
from jaxadapt.runtime.arguments import Floats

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
