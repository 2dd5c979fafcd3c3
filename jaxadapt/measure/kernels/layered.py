"""The kernel for dense networks, and for sparse ones without repeated structure."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxadapt.core.context import Context
from jaxadapt.measure.kernels.affine import Affine
from jaxadapt.measure.kernels.footprint import Footprint
from jaxadapt.measure.kernels.split import Side, SplitNet, Taps
from jaxadapt.nets.relu_net import rectify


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
