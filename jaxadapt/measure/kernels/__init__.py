"""Fast ways to evaluate a function on every pair of a tile of tasks and a tile of inputs."""

from typing import Any, Protocol

import jax

from jaxadapt.measure.kernels.blocks import BlockKernel
from jaxadapt.measure.kernels.footprint import Footprint
from jaxadapt.measure.kernels.function import FunctionKernel
from jaxadapt.measure.kernels.layered import LayeredKernel
from jaxadapt.measure.kernels.sparsity import Sparsity, cached_by_weights
from jaxadapt.measure.kernels.split import SplitNet
from jaxadapt.nets.relu_net import ReluNet
from jaxadapt.runtime.tracing import Traced


class Kernel(Protocol):
    """A function of (a task or its context, an input), in two stages. It is a pytree.

    Tasks run along the last axis of every result, where the processor's vector lanes are.
    """

    @property
    def footprint(self) -> Footprint:
        """How many numbers it holds at once."""

    def per_task(self, stacked: Any) -> Any:
        """Everything that does not need the input, for tasks or contexts stacked on axis 0."""

    def per_pair(self, shared: Any, inputs: jax.Array) -> jax.Array:
        """The values, of shape (inputs, tasks), from what `per_task` gave."""


def kernel_for(function: Traced | ReluNet, input_dim: int) -> Kernel:
    """The fastest kernel for a function whose last argument, or last inputs, are the input."""
    if isinstance(function, Traced):
        return FunctionKernel(function.captured, function.program)
    return _network_kernel(Sparsity.of(function), input_dim)


@cached_by_weights
def _network_kernel(net: Sparsity, input_dim: int) -> Kernel:
    split = SplitNet.of(net, input_dim)
    return (None if net.dense else BlockKernel.of(split)) or LayeredKernel.of(split)
